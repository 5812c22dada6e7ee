//! Follows a watch on a thread of its own: names its stacks, explains its kills and leaks, and hands all that to a desk.

mod heritage;
mod seeker;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::Instant;

pub use self::heritage::Heritage;
use self::seeker::Seeker;
pub use self::seeker::{Searches, TIME_LIMIT};
use crate::engine::{Alarm, Namer, Snapshot};
use crate::report::{self, Report};
use crate::series::{Diagnosis, Kill, Observation};
use crate::sync::spawn;

/// Records a watch and says what changes. Unlike the engine, it may take its time.
pub trait Desk: Send + 'static {
    /// When it wants its next observation.
    fn next_due(&self) -> Instant;
    fn tell_refusal(&mut self, report: &Report);
    fn tell_kill(&mut self, kill: &Kill);
    /// Whether its looks have met a leak since it was last asked.
    fn has_new_leak(&mut self) -> bool;
    /// The search for holders at the end of a watch begins.
    fn tell_search(&mut self) {}
    /// The last one is finished. Naming its stacks may have taken long since `taken_at`.
    fn take(&mut self, observation: &mut Observation, taken_at: Instant);
    /// For a watch that has failed to begin.
    fn abandon(self);
}

enum News {
    Snapshot(Box<Snapshot>),
    Alarm(Box<Alarm>),
}

/// The engine's end. Nothing here waits.
pub struct Follower {
    news: Sender<News>,
    wants_snapshot: Arc<AtomicBool>,
    thread: JoinHandle<Option<Observation>>,
}

impl Follower {
    pub fn spawn(desk: impl Desk, heritage: Heritage, searches: Searches) -> Self {
        let ((news, inbox), wants_snapshot) = (channel(), Arc::<AtomicBool>::default());
        let wish = wants_snapshot.clone();
        Self {
            news,
            wants_snapshot,
            thread: spawn("follow", move || follow(desk, &heritage, searches, &inbox, &wish)),
        }
    }

    pub fn offer(&self, is_urgent: bool, take: &mut dyn FnMut() -> Snapshot) {
        if self.wants_snapshot.swap(false, Ordering::Relaxed) || is_urgent {
            let _ = self.news.send(News::Snapshot(Box::new(take())));
        }
    }

    pub fn raise(&self, alarm: Alarm) {
        let _ = self.news.send(News::Alarm(Box::new(alarm)));
    }

    /// Only a bug ends it before its watch.
    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    /// Takes the last snapshot, if the watch has come to one, and returns it with its names.
    pub fn finish(self, last: Option<Snapshot>) -> Option<Observation> {
        last.into_iter().for_each(|last| _ = self.news.send(News::Snapshot(Box::new(last))));
        drop(self.news);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

fn follow(
    mut desk: impl Desk,
    heritage: &Heritage,
    searches: Searches,
    inbox: &Receiver<News>,
    wants_snapshot: &AtomicBool,
) -> Option<Observation> {
    let (mut namer, mut seeker, mut diagnoses) = (Namer::default(), Seeker::default(), Vec::new());
    loop {
        let news =
            inbox.recv_timeout(desk.next_due().saturating_duration_since(Instant::now())).or_else(|_| {
                wants_snapshot.store(true, Ordering::Relaxed);
                inbox.recv()
            });
        match news {
            Ok(News::Alarm(alarm)) => {
                let (refusal, processes) = namer.refusal(*alarm);
                desk.tell_refusal(&Report::of_refusal(&refusal, &processes));
            }
            Ok(News::Snapshot(mut snapshot)) => {
                let (subjects, taken_at) = (std::mem::take(&mut snapshot.subjects), snapshot.taken_at);
                let mut observation = namer.observation(*snapshot);
                let kills = std::mem::take(&mut observation.kills);
                heritage.add_stacks(&mut observation);
                observation.kills = explain(kills, &observation, &mut diagnoses, &mut desk);
                heritage.add_alarms(&mut observation);
                let is_last = observation.is_finished;
                seeker.add_holds(&mut observation);
                if is_last && searches.at_the_end {
                    seeker.search(&mut observation, &subjects, searches.time_limit, || desk.tell_search());
                }
                desk.take(&mut observation, taken_at);
                if is_last {
                    return Some(observation);
                } else if searches.for_new_leaks
                    && Seeker::is_within_budget(&observation)
                    && desk.has_new_leak()
                {
                    seeker.search(&mut observation, &subjects, searches.time_limit, || ());
                }
            }
            Err(_) => {
                desk.abandon();
                return None;
            }
        }
    }
}

/// Gives each kill its diagnosis, and tells of those that are new. `known` are by the second of their kill.
fn explain(
    mut kills: Vec<Kill>,
    observation: &Observation,
    known: &mut Vec<(f64, Diagnosis)>,
    desk: &mut impl Desk,
) -> Vec<Kill> {
    for kill in &mut kills {
        match known.iter().find(|(seconds, _)| *seconds == kill.moment.seconds) {
            Some((_, diagnosis)) => kill.diagnosis = diagnosis.clone(),
            None => {
                kill.diagnosis = report::diagnose(observation, kill);
                desk.tell_kill(kill);
            }
        }
    }
    *known = kills.iter().map(|kill| (kill.moment.seconds, kill.diagnosis.clone())).collect();
    kills
}
