//! The job's memory along the steps, thinned to what a chart can show.

use std::ops::Range;

use crate::series::{Gauge, Moment, Observation};

const MOST_POINTS: usize = 200;
const MOST_PROCESSES: usize = 32;

/// Each curve has a value for each of `steps`.
#[derive(Default)]
pub struct Curves {
    /// `steps` count from here.
    pub first_step: u64,
    pub steps: Vec<f64>,
    pub seconds: Vec<f64>,
    /// The floor of each of the ledger's rows, less its first.
    pub rows: Vec<(Gauge, Vec<f64>)>,
    /// What the kernel cannot drop: its floors and its peaks.
    pub total: Vec<f64>,
    pub peaks: Vec<f64>,
    /// Of the processes that were watched the longest, by their index. It is zero where one did not run.
    pub processes: Vec<(usize, Vec<f64>)>,
}

impl Curves {
    pub fn new(observation: &Observation) -> Self {
        let ledger = &observation.ledger;
        let buckets = ledger.timeline.buckets();
        let step_of =
            |moment: Moment| if observation.clock.is_some() { moment.step as f64 } else { moment.seconds };
        let Some(last) = buckets.last().filter(|_| ledger.series(Gauge::Unreclaimable).is_some()) else {
            return Self::default();
        };
        let (gap, mut groups) = (step_of(last.start) / MOST_POINTS as f64, Vec::<Range<usize>>::new());
        for (index, bucket) in buckets.iter().enumerate() {
            match groups.last_mut() {
                Some(group) if step_of(bucket.start) - step_of(buckets[group.start].start) <= gap => {
                    group.end += 1
                }
                _ => groups.push(index..index + 1),
            }
        }
        let thinned = |values: &[f64], pick: fn(f64, f64) -> f64| -> Vec<f64> {
            groups.iter().filter_map(|group| values[group.clone()].iter().copied().reduce(pick)).collect()
        };
        let gain = |gauge: Gauge| {
            let floors = thinned(&ledger.readings(gauge).0, f64::min);
            (gauge, floors.iter().map(|floor| floor - floors[0]).collect())
        };
        let mut processes: Vec<_> = ledger.processes.iter().collect();
        processes.sort_by_cached_key(|(index, _)| {
            let process = &observation.processes[**index];
            ((process.since - process.until.unwrap_or(observation.seconds)) * 10.0 / observation.seconds)
                as i64
        });
        let processes = processes.into_iter().take(MOST_PROCESSES).map(|(index, process)| {
            let floors: Vec<f64> =
                process.total.floors(&ledger.timeline).iter().map(|it| it.bytes as f64).collect();
            (*index, thinned(&floors, f64::min))
        });
        let (floors, peaks) = ledger.readings(Gauge::Unreclaimable);
        Self {
            first_step: 0,
            steps: groups.iter().map(|group| step_of(buckets[group.start].start)).collect(),
            seconds: groups.iter().map(|group| buckets[group.start].start.seconds).collect(),
            rows: Gauge::ROWS.map(gain).into(),
            total: thinned(&floors, f64::min),
            peaks: thinned(&peaks, f64::max),
            processes: processes.collect(),
        }
    }
}
