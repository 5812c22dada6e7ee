//! Keeps one job's recording and its figures on the board, and logs what changes.

use std::sync::Arc;
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Result, anyhow};
use serde_json::{Value, json};

use super::board::{Board, LastKill};
use super::find::Key;
use super::log::{Level, Log};
use super::state::Claim;
use crate::follow::Desk;
use crate::recording::{Writer, Written};
use crate::report::units::duration;
use crate::report::{Bulletin, Change, OomKill, Prospects, Readings, Report};
use crate::series::{Event, Job, Kill, Moment, Observation};

/// Writes and looks come every twentieth of the watch so far, within these.
const WRITE_EVERY: [Duration; 2] = [Duration::from_secs(2), Duration::from_secs(30)];
const LOOK_EVERY: [Duration; 2] = [Duration::from_secs(4), Duration::from_secs(60)];
/// The shares of a core that the looks at all jobs may take, and those at one whose findings are in doubt.
const LOOKING_SHARE: f64 = 0.01;
const DOUBTING_SHARE: f64 = 0.02;
/// Until then, one slow look on a busy node must not put the next off for minutes: a fast leak has no more.
const YOUTH: Duration = Duration::from_mins(5);
const MOST_EVENTS: usize = 1000;

pub struct JobDesk {
    key: Key,
    job: Job,
    claim: Claim,
    board: Arc<Board>,
    log: Log,
    /// From the first write that succeeds on.
    writer: Option<Writer>,
    is_failing: bool,
    bulletin: Bulletin,
    events: Vec<Event>,
    notes: Vec<String>,
    began: Instant,
    next_write: Instant,
    next_look: Instant,
}

impl JobDesk {
    pub fn new(key: Key, job: Job, claim: Claim, board: Arc<Board>, log: Log) -> Self {
        let ((bulletin, events, notes), began) = (Default::default(), Instant::now());
        let (next_write, next_look) = (began + WRITE_EVERY[0] / 2, began + LOOK_EVERY[0]);
        Self {
            key,
            job,
            claim,
            board,
            log,
            writer: None,
            is_failing: false,
            bulletin,
            events,
            notes,
            began,
            next_write,
            next_look,
        }
    }

    /// What was open stays so, and is not told again.
    pub fn resume(&mut self, earlier: &Observation) {
        let report = Report::new(earlier, None);
        self.bulletin = Bulletin::resume(&report);
        self.events = earlier.events[earlier.events.len().saturating_sub(MOST_EVENTS / 2)..].to_vec();
        self.notes.push(format!(
            "the watch was interrupted after {}. What was allocated before that counts as kept.",
            duration(earlier.seconds)
        ));
        let prospects = Prospects::new(&report, earlier, self.bulletin.open().cloned().collect());
        self.board.change_job(&self.key, |figures| figures.prospects = prospects);
    }

    fn pause(&self, [least, most]: [Duration; 2]) -> Duration {
        (self.began.elapsed() / 20).clamp(least, most)
    }

    fn look(&mut self, observation: &Observation, taken_at: Instant) -> Report {
        let (began, report) = (Instant::now(), Report::new(observation, None));
        let mut changes = self.bulletin.update(&report);
        let prospects = Prospects::new(&report, observation, self.bulletin.open().cloned().collect());
        if observation.is_finished {
            changes.extend(self.bulletin.close_all("the job has ended"));
        }
        let jobs = self.board.change(|figures| figures.jobs.len().max(1));
        self.board.change_job(&self.key, |figures| {
            (figures.prospects, figures.looked_at) = (prospects.clone(), Some(taken_at))
        });
        changes.iter().for_each(|change| self.tell_change(change, &prospects, observation));
        for notice in self.bulletin.new_holds() {
            let mut fields = json!(notice);
            fields["recording"] = self.recording();
            self.log.say(Level::Info, "holder_sought", &notice.hold_text().unwrap_or_default(), fields);
        }
        let share = if self.bulletin.is_in_doubt() { DOUBTING_SHARE } else { LOOKING_SHARE / jobs as f64 };
        let (age, affordable) = (self.began.elapsed(), began.elapsed().div_f64(share));
        let affordable = if age < YOUTH { affordable.min(age / 5) } else { affordable };
        self.next_look = began + self.pause(LOOK_EVERY).max(affordable);
        report
    }

    fn tell_change(&mut self, change: &Change, prospects: &Prospects, observation: &Observation) {
        let (mut fields, mut message) = (json!(change.notice), change.text());
        fields["recording"] = self.recording();
        if change.is_open {
            let on_gpus = prospects.seconds_left_on_gpus.iter().map(|it| it.2).reduce(f64::min);
            let left = if change.notice.place.device.is_some() { on_gpus } else { prospects.seconds_left };
            fields["seconds_left"] = json!(left);
            message.extend(left.map(|left| format!("; out of memory in about {}", duration(left))));
            self.log.say(Level::Warning, "finding_opened", &message, fields);
        } else {
            self.log.say(Level::Info, "finding_closed", &message, fields);
        }
        // The report of a job that has ended still holds what was open.
        if self.events.len() < MOST_EVENTS && !observation.is_finished {
            self.events
                .push(change.event(Moment { seconds: observation.seconds, ..observation.timeline.now() }));
        }
    }

    fn recording(&self) -> Value {
        self.claim.path.to_string_lossy().into()
    }

    fn write(&mut self, observation: &Observation) -> Result<()> {
        if self.claim.is_folder_full() && !observation.is_finished {
            return Err(anyhow!("the recordings of running jobs alone are larger than max_size"));
        }
        // Somebody may have removed it, or tidied the folder away.
        self.writer.take_if(|writer| !writer.path.exists());
        match &mut self.writer {
            Some(writer) => match writer.write(observation)? {
                Written::Yes => {}
                Written::NotYet => return Err(anyhow!("another program has locked it")),
            },
            None => self.writer = Some(Writer::replace(&self.claim.path, self.key.uid, observation)?),
        }
        Ok(())
    }

    /// A failure is told once, and each write makes up for those before it.
    fn record(&mut self, observation: &Observation) {
        let (outcome, fields) = (self.write(observation), json!({ "recording": self.recording() }));
        self.board.change(|figures| figures.recording_failures += u64::from(outcome.is_err()));
        match (std::mem::replace(&mut self.is_failing, outcome.is_err()), outcome) {
            (false, Err(error)) => {
                // tempfile adds the path of its draft.
                let cause = error.to_string().split(" at path ").next().unwrap_or_default().to_owned();
                let message =
                    format!("cannot record: {cause}. The watch goes on, and catches up once that is mended");
                self.log.say(Level::Error, "recording_failed", &message, fields);
            }
            (true, Ok(())) => {
                self.log.say(Level::Info, "recording_resumed", "the recording has caught up", fields)
            }
            _ => {}
        }
    }
}

impl Desk for JobDesk {
    fn next_due(&self) -> Instant {
        self.next_write
    }

    fn tell_refusal(&mut self, report: &Report) {
        let Some((message, mut fields)) = report.refusal_summary() else { return };
        // Whole stacks are for the owner's eyes, and would fill a screen.
        without_frames(&mut fields);
        fields["recording"] = self.recording();
        let is_granted = fields["granted"] == true;
        self.board.change(|figures| figures.gpu_refusals += u64::from(!is_granted));
        let (level, event) =
            if is_granted { (Level::Warning, "gpu_nearly_full") } else { (Level::Error, "gpu_oom") };
        self.log.say(level, event, &message, fields);
    }

    fn tell_kill(&mut self, kill: &Kill) {
        let kill = OomKill::new(kill);
        let (job, time, site) = (self.job.clone(), SystemTime::now(), kill.site.clone());
        self.board.add_kill(LastKill { job, time, cause: kill.cause, site });
        let mut fields = json!(kill);
        without_frames(&mut fields);
        fields["recording"] = self.recording();
        self.log.say(
            Level::Error,
            "oom_kill",
            &format!("{}. {}", kill.sentence(), kill.explanation()),
            fields,
        );
    }

    fn has_new_leak(&mut self) -> bool {
        self.bulletin.has_new_leak()
    }

    fn take(&mut self, observation: &mut Observation, taken_at: Instant) {
        self.next_write = Instant::now() + self.pause(WRITE_EVERY);
        // A watch that ends before its job is taken up again.
        observation.is_finished &= observation.has_ended();
        observation.job = Some(self.job.clone());
        observation.notes.extend(self.notes.iter().cloned());
        self.board.change_job(&self.key, |figures| figures.readings = Readings::new(observation));
        let report = (observation.is_finished || Instant::now() >= self.next_look)
            .then(|| self.look(observation, taken_at));
        observation.events = self.events.clone();
        self.record(observation);
        if let Some(report) = report.filter(|_| observation.is_finished) {
            let fields = json!({ "seconds": observation.seconds, "findings": report.titles(), "recording": self.recording() });
            let message = format!("the job has ended, after a watch of {}", duration(observation.seconds));
            self.log.say(Level::Info, "job_ended", &message, fields);
        }
    }

    fn abandon(self) {}
}

fn without_frames(value: &mut Value) {
    match value {
        Value::Object(fields) => {
            fields.retain(|name, _| name != "frames" && name != "command");
            fields.values_mut().for_each(without_frames);
        }
        Value::Array(values) => values.iter_mut().for_each(without_frames),
        _ => {}
    }
}
