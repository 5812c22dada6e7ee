//! The latest figures of each job and of the monitor itself. Watches write them, and scrapes read them.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant, SystemTime};

use super::find::Key;
use super::state::Usage;
use crate::engine::Status;
use crate::report::{Prospects, Readings};
use crate::series::{Cause, Job};
use crate::sync::lock;

/// A kill outlasts its job by this long, so that it is scraped and its alert is sent.
const LINGER: Duration = Duration::from_mins(15);
const MOST_KILLS: usize = 64;
/// The monitor is unwell if it has not looked for jobs for this long.
const LONGEST_SILENCE: Duration = Duration::from_mins(2);

#[derive(Clone, Default)]
pub struct JobFigures {
    pub job: Job,
    pub status: Status,
    pub readings: Readings,
    pub prospects: Prospects,
    /// When the watch was as `prospects` has it.
    pub looked_at: Option<Instant>,
}

#[derive(Clone)]
pub struct LastKill {
    pub job: Job,
    pub time: SystemTime,
    pub cause: Cause,
    pub site: Option<String>,
}

#[derive(Clone, Default)]
pub struct Figures {
    pub jobs: BTreeMap<Key, JobFigures>,
    pub last_kills: Vec<LastKill>,
    /// In the order of [`Cause::ALL`].
    pub kills: [u64; Cause::ALL.len()],
    pub gpu_refusals: u64,
    pub unreadable_jobs: usize,
    pub skipped_jobs: usize,
    pub lost_events: u64,
    pub recording_failures: u64,
    pub usage: Usage,
    pub map_entries: Vec<(&'static str, usize)>,
    pub budget: Option<f64>,
    pub is_config_rejected: bool,
    pub last_scan: Option<Instant>,
}

#[derive(Default)]
pub struct Board(Mutex<Figures>);

impl Board {
    pub fn change<T>(&self, change: impl FnOnce(&mut Figures) -> T) -> T {
        change(&mut lock(&self.0))
    }

    pub fn change_job(&self, key: &Key, change: impl FnOnce(&mut JobFigures)) {
        self.change(|figures| figures.jobs.get_mut(key).map(change));
    }

    pub fn add_kill(&self, kill: LastKill) {
        let figures = &mut lock(&self.0);
        figures.kills[kill.cause as usize] += 1;
        figures.last_kills.retain(|earlier| earlier.job != kill.job);
        figures.last_kills.insert(0, kill);
        figures.last_kills.truncate(MOST_KILLS);
    }

    pub fn figures(&self, now: SystemTime) -> Figures {
        let mut figures = lock(&self.0);
        figures.last_kills.retain(|kill| now.duration_since(kill.time).unwrap_or_default() < LINGER);
        figures.clone()
    }

    pub fn is_healthy(&self) -> bool {
        lock(&self.0).last_scan.is_none_or(|scan| scan.elapsed() < LONGEST_SILENCE)
    }
}
