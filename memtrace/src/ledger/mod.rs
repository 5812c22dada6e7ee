//! Surveys the whole job on a thread of its own: the kernel's counters, the census, and the limit.

pub mod books;
pub mod cards;
mod counters;
mod image;
mod limit;
mod pace;

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use nix::time::{ClockId, clock_gettime};
use rustc_hash::FxHashMap;

pub use self::image::areas;
use self::pace::Effort;
pub use self::pace::Pace;
use crate::census::{self, Census, Image};
use crate::series::{Counters, Limit, Moment};
use crate::sync::{lock, spawn};
use crate::target::Pid;
use crate::target::memory::Memory;
use crate::target::modules::mappings;

/// A helper whose anonymous memory has moved by less than this keeps its census, for some rounds.
const STILL_BYTES: u64 = 64 << 10;
const MOST_REUSES: u32 = 7;
/// Counting types triples the time of a census.
const TYPES_EVERY: u32 = 16;
const LONGEST_WAIT: Duration = Duration::from_secs(10);

/// A process to survey.
#[derive(Clone)]
pub struct Subject {
    pub pid: Pid,
    /// Its index in the watch.
    pub process: usize,
    /// Changes when it calls exec.
    pub program: u64,
    pub is_fork: bool,
    /// Others do the steps.
    pub is_helper: bool,
    pub wants_types: bool,
    /// Its libraries' variables, which need not be searched for allocators.
    pub variables: Vec<Range<u64>>,
    pub memory: Arc<Memory>,
}

pub struct Reading {
    pub subject: Subject,
    pub counters: Counters,
    pub census: Census,
}

/// What is remembered of one program from round to round.
#[derive(Default)]
struct Memo {
    /// Its last census, without types, and its anonymous bytes then.
    census: Option<(Census, u64)>,
    reuses: u32,
    rounds_until_types: u32,
}

type Memos = FxHashMap<u64, Memo>;

pub struct Round {
    pub moment: Moment,
    pub took: Duration,
    pub readings: Vec<Reading>,
    pub limit: Option<Limit>,
}

struct Shared {
    subjects: Mutex<Vec<Subject>>,
    step: AtomicU64,
    pace: Mutex<Pace>,
}

pub struct Surveyor {
    shared: Arc<Shared>,
    rounds: Receiver<Round>,
    keep_going: Sender<()>,
}

impl Surveyor {
    /// `start` is the beginning of the watch.
    pub fn spawn(start: Instant, step: u64, subjects: Vec<Subject>, pace: Pace) -> Self {
        let shared = Arc::new(Shared { subjects: subjects.into(), step: step.into(), pace: pace.into() });
        let ((sender, rounds), (keep_going, stop)) = (channel(), channel());
        let ours = shared.clone();
        spawn("survey", move || {
            let mut memos = Memos::default();
            for number in 0u64.. {
                let ran_before = time_run();
                let round = survey(&ours, start, &mut memos);
                let effort = Effort { took: round.took, ran: time_run().saturating_sub(ran_before) };
                let pause = lock(&ours.pace).pause(number, start.elapsed(), effort);
                let _ = sender.send(round);
                if stop.recv_timeout(pause) != Err(RecvTimeoutError::Timeout) {
                    let _ = sender.send(survey(&ours, start, &mut Memos::default()));
                    break;
                }
            }
        });
        Self { shared, rounds, keep_going }
    }

    pub fn set_step(&self, step: u64) {
        self.shared.step.store(step, Ordering::Relaxed);
    }

    pub fn set_subjects(&self, subjects: Vec<Subject>) {
        *lock(&self.shared.subjects) = subjects;
    }

    pub fn set_pace(&self, pace: Pace) {
        *lock(&self.shared.pace) = pace;
    }

    /// Takes a last round, and returns all that have not been fetched.
    pub fn finish(self) -> Vec<Round> {
        drop(self.keep_going);
        // A read of a job that is thrashing can take very long, and the report must still come.
        std::iter::from_fn(|| self.rounds.recv_timeout(LONGEST_WAIT).ok()).collect()
    }

    pub fn next_round(&self) -> Option<Round> {
        self.rounds.try_recv().ok()
    }
}

fn time_run() -> Duration {
    clock_gettime(ClockId::CLOCK_THREAD_CPUTIME_ID).map(Duration::from).unwrap_or_default()
}

fn survey(shared: &Shared, start: Instant, memos: &mut Memos) -> Round {
    let began = Instant::now();
    let subjects = lock(&shared.subjects).clone();
    let moment = Moment { step: shared.step.load(Ordering::Relaxed), seconds: start.elapsed().as_secs_f64() };
    memos.retain(|program, _| subjects.iter().any(|subject| subject.program == *program));
    let readings: Vec<Reading> = subjects
        .into_iter()
        .filter_map(|subject| read(memos.entry(subject.program).or_default(), subject))
        .collect();
    // A launcher may lie outside its ranks' cgroup, and a process that has ended shows none.
    let largest = readings.iter().max_by_key(|it| it.counters.anonymous).map(|it| &it.subject);
    let limit = largest.and_then(|it| limit::read(it.pid).filter(|_| it.memory.is_alive()));
    Round { moment, took: began.elapsed(), limit, readings }
}

fn read(memo: &mut Memo, subject: Subject) -> Option<Reading> {
    let began = Instant::now();
    let maps = mappings(subject.pid);
    let counters = counters::read(subject.pid, &maps)?;
    if let Some((census, anonymous)) =
        memo.census.as_ref().filter(|_| subject.is_helper && memo.reuses < MOST_REUSES)
        && anonymous.abs_diff(counters.anonymous) < STILL_BYTES
    {
        memo.reuses += 1;
        return subject.memory.is_alive().then(|| Reading { census: census.clone(), subject, counters });
    }
    let with_types = subject.wants_types && memo.rounds_until_types == 0;
    memo.rounds_until_types =
        if with_types { TYPES_EVERY } else { memo.rounds_until_types.saturating_sub(1) };
    let mut census = census::take(&*subject.memory, &areas(&maps, &subject.variables), with_types)?;
    log::debug!("pid {}: a census of {} chunks took {:?}", subject.pid, census.chunks, began.elapsed());
    let types = census.types.take();
    (memo.census, memo.reuses) = (Some((census.clone(), counters.anonymous)), 0);
    census.types = types;
    Some(Reading { subject, counters, census })
}
