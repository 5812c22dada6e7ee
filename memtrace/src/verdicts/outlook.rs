//! How long the job has, and whether it is already crawling at its limit.

use schemars::JsonSchema;
use serde::Serialize;

use super::Judgement;
use super::gauges::Gauges;
use super::statistics::mean;
use crate::series::{Gauge, LimitSource, MemoryKind, Observation};

const NEARLY_FULL: f64 = 0.95;
const STALLED_SHARE: f64 = 0.1;
const MAJOR_FAULTS_A_SECOND: f64 = 50.0;
const SHORTEST_LOOK_SECONDS: f64 = 2.0;
/// A job's growth that is so many times its findings' needs no proof of its own.
const PLAUSIBLE_FACTORS: std::ops::Range<f64> = 1.0..2.0;
/// Rates that agree perfectly still do not promise the future.
pub const LEAST_MARGIN: f64 = 0.1;

#[derive(Clone, Debug, Serialize, JsonSchema)]
pub struct Outlook {
    pub source: LimitSource,
    pub bytes: u64,
    /// Without the cache that the kernel can drop.
    pub used_bytes: u64,
    /// It is at its limit, and spends its time reclaiming or swapping.
    pub crawling: bool,
    pub seconds_left: Option<Forecast>,
}

#[derive(Clone, Copy, Debug, Serialize, JsonSchema)]
pub struct Forecast {
    pub expected: f64,
    pub earliest: f64,
    pub latest: f64,
}

pub fn outlook(observation: &Observation, gauges: &Gauges, judgements: &[Judgement]) -> Option<Outlook> {
    let rounds = observation.ledger.before_shutdown(observation.has_ended());
    let (first, last) = (rounds.first()?, rounds.last()?);
    let limit = last.limit?;
    let seconds = last.moment.seconds - first.moment.seconds;
    let stalled = limit
        .stalled_seconds
        .zip(first.limit.and_then(|it| it.stalled_seconds))
        .map(|(now, then)| now - then);
    let major_faults = last.account[Gauge::MajorFaults] - first.account[Gauge::MajorFaults];
    // A job that reads its data through the cache is always at its limit and faults a lot, at no loss.
    let is_full = |bytes: u64| bytes as f64 >= NEARLY_FULL * limit.bytes as f64;
    let is_squeezed =
        limit.used_bytes > limit.bytes / 4 * 3 && major_faults >= MAJOR_FAULTS_A_SECOND * seconds;
    let is_slowed = is_squeezed || stalled.is_some_and(|stalled| stalled >= STALLED_SHARE * seconds);
    let crawling = seconds >= SHORTEST_LOOK_SECONDS && is_full(limit.used_with_cache) && is_slowed;
    let room = limit.bytes.saturating_sub(limit.used_bytes) as f64;
    Some(Outlook {
        source: limit.source,
        bytes: limit.bytes,
        used_bytes: limit.used_bytes,
        crawling,
        seconds_left: forecast(observation, gauges, judgements, room).filter(|_| !crawling),
    })
}

fn forecast(
    observation: &Observation,
    gauges: &Gauges,
    judgements: &[Judgement],
    room: f64,
) -> Option<Forecast> {
    let causes = judgements.iter().filter(|it| it.needs_action() && it.memory != MemoryKind::Gpu);
    let by_findings = causes.map(|it| it.bytes_an_hour / 3600.0).sum::<f64>();
    if by_findings <= 0.0 {
        return None;
    }
    // A job speeds up when the watch ends, but a monitor's watch lasts as long as its job.
    let overhead = if observation.job.is_some() { 0.0 } else { observation.quality.estimated_overhead };
    // A leak can fill free heap for a while, or pin much more than its own size.
    let mut speeds = gauges.recent_speeds(Gauge::Unreclaimable);
    let is_plausible =
        speeds.iter().all(|speed| *speed > 0.0) && PLAUSIBLE_FACTORS.contains(&(mean(&speeds) / by_findings));
    if !is_plausible && gauges.rise(&[Gauge::Unreclaimable], 0.0).is_none() {
        speeds.clear();
    }
    speeds.iter_mut().for_each(|speed| *speed *= 1.0 + overhead);
    let expected = Some(mean(&speeds)).filter(|speed| *speed > 0.0).unwrap_or(by_findings);
    let speeds = speeds.into_iter().filter(|speed| *speed > 0.0).chain([by_findings, expected]);
    let (slowest, fastest) =
        speeds.fold((f64::INFINITY, 0f64), |(low, high), speed| (low.min(speed), high.max(speed)));
    // The overhead is an estimate, and a low one: the job's true speed may lie on either side.
    let (slowest, fastest) = (slowest / (1.0 + overhead), fastest * (1.0 + overhead));
    Some(Forecast {
        expected: room / expected,
        earliest: room / fastest * (1.0 - LEAST_MARGIN),
        latest: room / slowest * (1.0 + LEAST_MARGIN),
    })
}
