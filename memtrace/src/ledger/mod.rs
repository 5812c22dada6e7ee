//! Surveys the whole job on a thread of its own: the kernel's counters, the census, and the limit.

pub mod books;
mod counters;
mod image;
mod limit;

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::census::{self, Census};
use crate::series::{Counters, Limit, Moment};
use crate::target::Pid;
use crate::target::memory::Memory;
use crate::target::modules::mappings;

const SHORTEST_PAUSE: Duration = Duration::from_millis(150);
/// Until there are enough rounds for a verdict the survey takes half of a core, and then a tenth.
const EAGER_ROUNDS: u32 = 48;
const PAUSE_FACTOR: u32 = 9;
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
    pub wants_types: bool,
    pub memory: Arc<Memory>,
}

pub struct Reading {
    pub subject: Subject,
    pub counters: Counters,
    pub census: Census,
}

pub struct Round {
    pub moment: Moment,
    pub readings: Vec<Reading>,
    pub limit: Option<Limit>,
}

#[derive(Default)]
struct Shared {
    subjects: Mutex<Vec<Subject>>,
    step: AtomicU64,
}

pub struct Surveyor {
    shared: Arc<Shared>,
    rounds: Receiver<Round>,
    keep_going: Sender<()>,
}

impl Surveyor {
    /// `start` is the beginning of the watch.
    pub fn spawn(start: Instant, subjects: Vec<Subject>) -> Self {
        let shared = Arc::new(Shared { subjects: Mutex::new(subjects), ..Shared::default() });
        let ((sender, rounds), (keep_going, stop)) = (channel(), channel());
        let ours = shared.clone();
        std::thread::spawn(move || {
            for number in 0u64.. {
                let began = Instant::now();
                let _ = sender.send(survey(&ours, start));
                let pause = began.elapsed() * if number < EAGER_ROUNDS.into() { 1 } else { PAUSE_FACTOR };
                if stop.recv_timeout(pause.max(SHORTEST_PAUSE)) != Err(RecvTimeoutError::Timeout) {
                    let _ = sender.send(survey(&ours, start));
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
        if let Ok(mut current) = self.shared.subjects.lock() {
            *current = subjects;
        }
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

fn survey(shared: &Shared, start: Instant) -> Round {
    let subjects = shared.subjects.lock().map(|subjects| subjects.clone()).unwrap_or_default();
    let moment = Moment { step: shared.step.load(Ordering::Relaxed), seconds: start.elapsed().as_secs_f64() };
    let limit = subjects.first().and_then(|subject| limit::read(subject.pid));
    Round { moment, limit, readings: subjects.into_iter().filter_map(read).collect() }
}

fn read(subject: Subject) -> Option<Reading> {
    let began = Instant::now();
    let maps = mappings(subject.pid);
    let counters = counters::read(subject.pid, &maps)?;
    let census = census::take(&*subject.memory, &image::areas(&maps), subject.wants_types)?;
    log::debug!("pid {}: a census of {} chunks took {:?}", subject.pid, census.chunks, began.elapsed());
    Some(Reading { subject, counters, census })
}
