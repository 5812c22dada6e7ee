//! The report: one model, and the formats in which it is written. `docs/reference.md` describes its fields.

mod bulletin;
mod comparison;
mod curves;
mod digest;
mod finding;
mod fold;
mod gpu;
pub mod html;
mod job;
mod kill;
pub mod pprof;
pub mod profile;
mod recent;
mod remedy;
mod scope;
pub mod text;
pub mod units;
mod words;

use std::time::{Duration, UNIX_EPOCH};

use schemars::JsonSchema;
use serde::Serialize;

pub use self::bulletin::{Bulletin, Change};
pub use self::digest::{Prospects, Readings};
use self::finding::{Distribution, Finding, OtherGrowth, Outstanding};
pub use self::kill::{OomKill, diagnose};
pub use self::recent::for_each_judgement;
pub use self::scope::Scope;
use crate::series::{Event, Job, MemoryKind, Moment, Observation, ObservedProcess, Quality, Refusal};
use crate::verdicts::{self, Outlook, Verdict};

const SCHEMA: u32 = 1;
/// The last second of the year 9999, beyond which RFC 3339 has no dates.
const LAST_SECOND: u64 = 253_402_300_799;

/// What memtrace has found. Sizes are in bytes. Later versions may add fields and values.
#[derive(Default, Serialize, JsonSchema)]
pub struct Report {
    schema: u32,
    /// When the watch began, as in RFC 3339.
    started_at: String,
    /// Where a monitor has found it, and else null.
    job: Option<Job>,
    /// False if the recording is still being written, or its writer was killed.
    finished: bool,
    /// The part of the watch that is reported, or null for all of it.
    scope: Option<Scope>,
    steps: Steps,
    /// The length of the watch.
    seconds: f64,
    /// The watch was too short for any verdict.
    too_short: bool,
    processes: Vec<job::Process>,
    /// How much the job grew, as the kernel counts it.
    ledger: Option<job::Sum>,
    /// The tightest limit on the host's memory.
    limit: Option<Outlook>,
    devices: Vec<gpu::DeviceReport>,
    /// Requests for which CUDA had no memory.
    out_of_memory: Vec<gpu::OutOfMemory>,
    /// What the kernel has killed for want of memory, in order.
    oom_kills: Vec<OomKill>,
    /// Those that need action come first, the fastest on top.
    findings: Vec<Finding>,
    /// Growth without a verdict.
    other_growth: Vec<OtherGrowth>,
    /// With --top: the stacks that hold the most.
    #[serde(skip_serializing_if = "Option::is_none")]
    outstanding: Option<Vec<Outstanding>>,
    /// With --baseline: what became of each finding that needs action.
    #[serde(skip_serializing_if = "Option::is_none")]
    comparison: Option<Vec<comparison::Change>>,
    /// The findings that opened or were withdrawn while the watch went on.
    events: Vec<Event>,
    quality: Quality,
    /// What limited this watch.
    notes: Vec<String>,
    /// Whether bursts stood in for probes that stay on.
    #[serde(skip)]
    is_sampled: bool,
    #[serde(skip)]
    covers_ledger: bool,
    #[serde(skip)]
    covers_gpus: bool,
    #[serde(skip)]
    curves: curves::Curves,
    #[serde(skip)]
    profile: Vec<profile::Weighed>,
}

#[derive(Default, Serialize, JsonSchema)]
struct Steps {
    /// The step clock. Where it is `time`, a step is one second.
    source: String,
    #[serde(skip)]
    setting: String,
    count: u64,
    /// How long steps took.
    seconds: Option<Distribution>,
}

impl Steps {
    /// The source where seconds stand in for steps.
    const TIME: &str = "time";

    fn new(observation: &Observation) -> Self {
        let times = observation.clock.iter().flat_map(|_| observation.step_times.iter().copied());
        Self {
            source: observation.clock.clone().unwrap_or(Self::TIME.into()),
            setting: observation.clock_setting.clone(),
            count: observation.last_step(),
            seconds: Distribution::of_counts(times, 1e6),
        }
    }
}

impl Report {
    /// `top` is how many of the stacks that hold the most to list.
    pub fn new(observation: &Observation, top: Option<usize>) -> Self {
        Self::within(observation, top, &Scope::default())
    }

    /// The observation must have been cut to the scope's steps.
    pub fn within(observation: &Observation, top: Option<usize>, scope: &Scope) -> Self {
        let mut report = Self::of_whole(observation, top, scope);
        if scope.steps.is_none() {
            report.add_recent(observation, scope);
        }
        report
    }

    fn of_whole(observation: &Observation, top: Option<usize>, scope: &Scope) -> Self {
        let verdicts::Verdicts { judgements, covers_ledger, covers_gpus, outlook } =
            verdicts::judge(observation);
        let (too_short, mut judgements) = (judgements.is_none(), judgements.unwrap_or_default());
        let devices = gpu::devices(observation, &judgements);
        let hidden = scope.narrow(&mut judgements, &observation.processes);
        let refusals = observation.gpus.refusals.iter();
        let started_at = UNIX_EPOCH + Duration::from_secs(observation.started_at.min(LAST_SECOND));
        let mut report = Self {
            schema: SCHEMA,
            started_at: humantime::format_rfc3339_seconds(started_at).to_string(),
            job: observation.job.clone(),
            oom_kills: observation.kills.iter().map(OomKill::new).collect(),
            finished: observation.is_finished,
            scope: (!scope.is_whole()).then(|| scope.clone()),
            steps: Steps::new(observation),
            seconds: observation.seconds,
            too_short,
            processes: job::processes(observation),
            ledger: job::sum(observation),
            limit: outlook,
            devices,
            out_of_memory: refusals.map(|it| gpu::OutOfMemory::new(it, &observation.processes)).collect(),
            outstanding: top.map(|count| finding::outstanding(observation, scope, count)),
            events: observation.events.iter().filter(|_| scope.is_whole_job()).cloned().collect(),
            quality: observation.quality,
            notes: observation.notes.clone(),
            is_sampled: observation.sampling.is_some(),
            covers_ledger,
            covers_gpus,
            curves: curves::Curves::new(observation),
            profile: profile::weigh(observation, scope, &judgements),
            ..Self::default()
        };
        judgements.iter().for_each(|judgement| report.add(judgement));
        report.devices.retain(|it| scope.holds(it.memory.pid, MemoryKind::Gpu));
        report.out_of_memory.retain(|it| scope.holds(it.place.pid, it.memory));
        report.note_gaps();
        if hidden > 0 {
            report.notes.push(format!(
                "this selection leaves out {} to act on.",
                units::counted(hidden as f64, "finding")
            ));
        }
        if scope.memory.contains(&MemoryKind::Gpu) && observation.gpus.uses.is_empty() {
            report.notes.push("this watch has seen no GPU memory at all.".into());
        }
        report.count_from(observation.origin);
        report
    }

    /// What is said at once of a request for which there was no memory.
    pub fn of_refusal(refusal: &Refusal, processes: &[ObservedProcess]) -> Self {
        Self {
            processes: processes.iter().map(job::Process::new).collect(),
            out_of_memory: vec![gpu::OutOfMemory::new(refusal, processes)],
            ..Self::default()
        }
    }

    /// The first request for which there was no memory: in words, and its fields.
    pub fn refusal_summary(&self) -> Option<(String, serde_json::Value)> {
        let refusal = self.out_of_memory.first()?;
        Some((self.refusal_sentence(refusal).2, serde_json::to_value(refusal).ok()?))
    }

    pub fn json(&self) -> serde_json::Result<String> {
        Ok(units::inert_json(&serde_json::to_string_pretty(self)?) + "\n")
    }

    pub fn json_schema() -> serde_json::Result<String> {
        let generator = schemars::generate::SchemaSettings::draft2020_12().for_serialize().into_generator();
        Ok(serde_json::to_string_pretty(&generator.into_root_schema_for::<Self>())? + "\n")
    }

    pub fn is_too_short(&self) -> bool {
        self.too_short
    }

    /// Of the findings that need action.
    pub fn titles(&self) -> Vec<String> {
        self.serious().map(Finding::title).collect()
    }

    pub fn has_leak(&self) -> bool {
        self.findings.iter().any(|finding| finding.verdict == Verdict::Leak)
    }

    /// The findings that need action.
    fn serious(&self) -> impl Iterator<Item = &Finding> + Clone {
        self.findings.iter().filter(|finding| finding.verdict.needs_action())
    }

    fn needs_action(&self) -> bool {
        self.serious().next().is_some()
    }

    fn note_gaps(&mut self) {
        if !self.covers_gpus && !self.too_short {
            let note = "too few steps were probed on the GPU to rule a leak out. Watch for longer, or raise --overhead.";
            self.notes.push(note.into());
        }
        if !self.covers_ledger && !self.too_short && self.ledger.is_some() {
            let blocks = if self.is_sampled { "small heap blocks, " } else { "" };
            self.notes.push(format!(
                "the watch was too short to judge {blocks}Python objects, fragmentation and copied pages."
            ));
        }
        if !self.finished {
            self.notes.push(
                "this recording has no end: it is still being written, or its writing was cut off.".into(),
            );
        }
    }

    /// Gives a part of a watch the step numbers of the whole.
    fn count_from(&mut self, origin: Moment) {
        let first = if self.steps.source == Steps::TIME { origin.seconds as u64 } else { origin.step };
        let evidence = self.findings.iter_mut().map(|it| &mut it.evidence);
        let evidence = evidence.chain(self.other_growth.iter_mut().map(|it| &mut it.evidence));
        let history = self.devices.iter_mut().flat_map(|device| &mut device.history);
        let steps = evidence
            .flat_map(|it| [&mut it.from_step, &mut it.to_step, &mut it.first_step])
            .chain(history.map(|it| &mut it.step));
        steps.for_each(|step| *step = step.saturating_add(first));
        for refusal in &mut self.out_of_memory {
            (refusal.step, refusal.seconds) =
                (refusal.step.saturating_add(origin.step), refusal.seconds + origin.seconds);
        }
        for kill in &mut self.oom_kills {
            (kill.step, kill.seconds) =
                (kill.step.saturating_add(origin.step), kill.seconds + origin.seconds);
        }
        let ends = self.processes.iter_mut().filter_map(|process| process.ended_after_seconds.as_mut());
        ends.for_each(|seconds| *seconds += origin.seconds);
        self.curves.first_step = first;
    }
}
