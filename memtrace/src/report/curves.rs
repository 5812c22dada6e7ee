//! The job's memory along the steps, thinned to what a chart can show.

use std::collections::BTreeMap;
use std::ops::Range;

use super::job;
use crate::series::{Gauge, Moment, Observation, Role};

const MOST_POINTS: usize = 200;
const FEWEST_STARTING_ROUNDS: usize = 3;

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
    /// The indices of the processes that have one name, and the floors of their sum.
    pub processes: Vec<(Vec<usize>, Vec<f64>)>,
    /// The job's start, before its first step, is left out.
    pub skips_start: bool,
}

impl Curves {
    /// The bytes a second by which the floor has risen, from the third quarter of the watch to the last.
    pub fn late_speed(&self) -> Option<f64> {
        let lowest = |quarter: usize| {
            let points = (self.total.len() * quarter / 4..self.total.len() * (quarter + 1) / 4)
                .map(|it| self.total[it]);
            Some((points.reduce(f64::min)?, self.seconds[self.total.len() * quarter / 4]))
        };
        let (earlier, later) = (lowest(2)?, lowest(3)?);
        (later.1 > earlier.1).then(|| (later.0 - earlier.0) / (later.1 - earlier.1))
    }

    pub fn new(observation: &Observation) -> Self {
        let ledger = &observation.ledger;
        let buckets = ledger.timeline.buckets();
        let step_of =
            |moment: Moment| if observation.clock.is_some() { moment.step as f64 } else { moment.seconds };
        let Some(last) = buckets.last().filter(|_| ledger.series(Gauge::Unreclaimable).is_some()) else {
            return Self::default();
        };
        let (gap, mut groups) = (step_of(last.start) / MOST_POINTS as f64, Vec::<Range<usize>>::new());
        let before_steps = buckets.partition_point(|it| it.start.step == 0 && observation.clock.is_some());
        let first = if before_steps > FEWEST_STARTING_ROUNDS && before_steps < buckets.len() {
            before_steps
        } else {
            0
        };
        for (index, bucket) in buckets.iter().enumerate().skip(first) {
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
        let mut named: BTreeMap<_, (Vec<usize>, Vec<f64>)> = BTreeMap::new();
        for (index, process) in observation.processes.iter().enumerate() {
            let own = matches!(process.role, Role::Rank | Role::Main).then_some(index);
            let (members, sums) =
                named.entry((own.is_none(), process.rank, job::name(process), own)).or_default();
            let floors =
                ledger.processes.get(&index).map(|it| it.total.floors(&ledger.timeline)).unwrap_or_default();
            members.push(index);
            sums.resize(buckets.len(), 0.0);
            sums.iter_mut().zip(floors).for_each(|(sum, floor)| *sum += floor.bytes as f64);
        }
        let processes = named.into_values().map(|(members, sums)| (members, thinned(&sums, f64::min)));
        let (floors, peaks) = ledger.readings(Gauge::Unreclaimable);
        Self {
            first_step: 0,
            skips_start: first > 0,
            steps: groups.iter().map(|group| step_of(buckets[group.start].start)).collect(),
            seconds: groups.iter().map(|group| buckets[group.start].start.seconds).collect(),
            rows: Gauge::ROWS.map(gain).into(),
            total: thinned(&floors, f64::min),
            peaks: thinned(&peaks, f64::max),
            processes: processes.collect(),
        }
    }
}
