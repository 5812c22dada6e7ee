//! Says why the kernel had to kill: a leak, a spike on a plateau, or something outside the job.

use super::Judgement;
use crate::series::{Cause, Diagnosis, Gauge, Kill, MemoryKind, Observation, last_moments};

/// Shares of the limit below which growth, and a spike, explain nothing.
const LEAST_LEAK: f64 = 0.02;
const LEAST_SPIKE: f64 = 0.05;
/// A job that holds less of the limit than this has not filled it alone.
const NEARLY_ALL: f64 = 0.8;
/// Earlier growth is to blame from this share of the last rise on.
const SHARE_OF_RISE: f64 = 0.25;
const FEWEST_ROUNDS: usize = 4;
const DRAWN_FLOORS: usize = 32;

/// The job's floors and peaks up to the kill, by the second at which each begins.
struct Past(Vec<(f64, f64, f64)>);

impl Past {
    fn new(observation: &Observation, until: f64) -> Self {
        let (floors, peaks) = observation.ledger.readings(Gauge::Unreclaimable);
        let buckets = observation.ledger.timeline.buckets().iter().zip(floors).zip(peaks);
        let all = buckets.map(|((bucket, floor), peak)| (bucket.start.seconds, floor, peak));
        Self(all.filter(|(seconds, ..)| *seconds <= until).collect())
    }

    /// From the last reading before `from` on.
    fn floor(&self, from: f64, to: f64) -> f64 {
        let first = self.0.partition_point(|it| it.0 <= from).saturating_sub(1);
        let later = self.0[first + 1..].iter().take_while(|it| it.0 < to);
        later.map(|it| it.1).fold(self.0[first].1, f64::min)
    }

    /// The most that it rose above its floor and came back from, before this second.
    fn highest_spike(&self, before: f64) -> f64 {
        let (mut later_floor, mut highest) = (f64::INFINITY, 0f64);
        for (_, floor, peak) in self.0.iter().rev().filter(|it| it.0 < before) {
            later_floor = later_floor.min(*floor);
            highest = highest.max(peak - later_floor);
        }
        highest
    }
}

/// Also returns the finding that has gained the most. `judgements` are of the watch up to the kill.
pub fn diagnose<'j, 'a>(
    observation: &Observation,
    judgements: &'j [Judgement<'a>],
    kill: &Kill,
) -> (Diagnosis, Option<&'j Judgement<'a>>) {
    let end = kill.moment.seconds;
    let past = Past::new(observation, end);
    if past.0.is_empty() {
        return Default::default();
    }
    let causes = || judgements.iter().filter(|it| it.needs_action() && it.memory != MemoryKind::Gpu);
    let leaked: f64 = causes().map(|it| it.amount).sum();
    let moments_begin = end - last_moments(end).max(end / 10.0);
    let (middle, before) = (past.floor(end / 2.0, moments_begin), past.floor(moments_begin, end));
    let (held, late_gain) = (kill.bytes() as f64, before - middle);
    let limit = kill.limit.map_or(held, |limit| limit.bytes as f64);
    let others = kill.limit.map_or(0, |limit| limit.used_bytes.saturating_sub(kill.last_read_bytes)) as f64;
    let spike = (held - before).max(0.0);
    let rise = spike.max(limit - others - before);
    // A spike that has fitted before is too much only because of what has leaked since.
    let is_leak = leaked >= (SHARE_OF_RISE * rise).min(rise - past.highest_spike(moments_begin));
    let cause = match () {
        () if is_leak && leaked >= LEAST_LEAK * limit => Cause::Leak,
        () if past.0.len() < FEWEST_ROUNDS || late_gain >= (SHARE_OF_RISE * rise).max(LEAST_LEAK * limit) => {
            Cause::Unknown
        }
        () if spike >= (LEAST_SPIKE * limit).max(rise / 2.0) => Cause::Spike,
        () if held < NEARLY_ALL * limit => Cause::Outside,
        () => Cause::Unknown,
    };
    let edge = |part: usize| end * part as f64 / DRAWN_FLOORS as f64;
    let diagnosis = Diagnosis {
        cause,
        before_bytes: before as u64,
        bytes_an_hour: late_gain / (moments_begin - end / 2.0).max(1e-3) * 3600.0,
        leaked_bytes: leaked as u64,
        finding: None,
        floors: (0..DRAWN_FLOORS).map(|part| past.floor(edge(part), edge(part + 1)) as u64).collect(),
    };
    // Fragmentation may be faster, but it is often a leak that pins it.
    let weight = |it: &Judgement| it.amount * if it.is_leak() { 4.0 } else { 1.0 };
    (diagnosis, causes().max_by(|a, b| weight(a).total_cmp(&weight(b))))
}
