//! The parts of the report that speak of GPUs: each device's memory, and the requests that found none.

use schemars::JsonSchema;
use serde::Serialize;

use super::fold;
use crate::series::{
    Card, Device, DeviceUse, Frame, Frames, Holder, Holding, Level, MemoryKind, Observation, ObservedProcess,
    Pool, Refusal, Totals,
};
use crate::verdicts::{self, CacheCurves, Forecast, Judgement};

const HISTORY_POINTS: usize = 32;
const MOST_HOLDERS: usize = 20;
const FRAGMENTED: &str = "The cache has enough room, but in pieces: start the job with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True.";

#[derive(Serialize, JsonSchema)]
pub struct DeviceMemory {
    pub pid: u32,
    pub device: Option<Device>,
    pub card: Option<Card>,
    pub allocated_bytes: Option<u64>,
    pub reserved_bytes: Option<u64>,
    pub unused_bytes: Option<u64>,
    pub outside_cache_bytes: u64,
    process_bytes: Option<u64>,
}

#[derive(Serialize, JsonSchema)]
pub struct DeviceReport {
    #[serde(flatten)]
    pub memory: DeviceMemory,
    pub peak_allocated_bytes: Option<u64>,
    pub history: Vec<Point>,
    pub seconds_left: Option<Forecast>,
}

#[derive(Serialize, JsonSchema)]
pub struct Point {
    pub step: u64,
    pub allocated_bytes: u64,
    pub reserved_bytes: u64,
    unused_bytes: u64,
}

#[derive(Serialize, JsonSchema)]
pub struct OutOfMemory {
    #[serde(flatten)]
    pub place: DeviceMemory,
    pub memory: MemoryKind,
    pub requested_bytes: u64,
    pub step: u64,
    pub seconds: f64,
    source: &'static str,
    pub attempts: u32,
    pub granted: bool,
    site: Option<String>,
    pub frames: Vec<Frame>,
    pub holders: Vec<SiteHolder>,
    pub before_attach_bytes: Option<u64>,
    /// Of the cache's tensors, those that came between bursts.
    pub unseen_bytes: u64,
    pub partial: bool,
    pub other_devices: Vec<DeviceMemory>,
    pub remedy: Option<&'static str>,
}

#[derive(Serialize, JsonSchema)]
pub struct SiteHolder {
    pub site: Option<String>,
    pub bytes: u64,
    pub blocks: u64,
    pub in_cache: bool,
    pub partial: bool,
    pub frames: Vec<Frame>,
}

impl DeviceMemory {
    fn new(holding: &Holding, processes: &[ObservedProcess]) -> Self {
        let totals = holding.totals;
        Self {
            pid: processes[holding.process].pid,
            device: holding.device,
            card: holding.card.clone(),
            allocated_bytes: totals.map(|it| it.allocated),
            reserved_bytes: totals.map(|it| it.reserved),
            unused_bytes: totals.map(|it| it.reserved.saturating_sub(it.allocated)),
            outside_cache_bytes: holding.outside_bytes,
            process_bytes: holding.process_bytes,
        }
    }
}

pub fn devices(observation: &Observation, judgements: &[Judgement]) -> Vec<DeviceReport> {
    let describe = |of: &DeviceUse| {
        let point = |(step, allocated, reserved): (f64, f64, f64)| Point {
            step: step as u64,
            allocated_bytes: allocated as u64,
            reserved_bytes: reserved as u64,
            unused_bytes: (reserved - allocated) as u64,
        };
        let curves = CacheCurves::new(observation, of);
        let history: Vec<Point> =
            curves.iter().flat_map(|it| it.outline(HISTORY_POINTS)).map(point).collect();
        // The watch may have ended anywhere in a step, or after the job has freed everything.
        let floor =
            history.last().map(|it| Totals { allocated: it.allocated_bytes, reserved: it.reserved_bytes });
        let holding = Holding { totals: floor.or(of.holding.totals), ..of.holding.clone() };
        DeviceReport {
            memory: DeviceMemory::new(&holding, &observation.processes),
            peak_allocated_bytes: of.cache.as_ref().map(|cache| cache.peak_allocated),
            history,
            seconds_left: verdicts::device_forecast(observation, judgements, of),
        }
    };
    observation.gpus.uses.iter().map(describe).collect()
}

impl OutOfMemory {
    pub fn new(refusal: &Refusal, processes: &[ObservedProcess]) -> Self {
        let (place, mut holders) = (DeviceMemory::new(&refusal.holding, processes), by_site(refusal));
        let tensors =
            holders.iter().filter(|it| it.in_cache).fold(0u64, |sum, it| sum.saturating_add(it.bytes));
        let known = tensors.saturating_add(refusal.before_attach_bytes.unwrap_or(0));
        holders.truncate(MOST_HOLDERS);
        let is_fragmented = refusal.is_from_cache && place.unused_bytes >= Some(refusal.bytes);
        Self {
            memory: refusal.memory,
            requested_bytes: refusal.bytes,
            step: refusal.moment.step,
            seconds: refusal.moment.seconds,
            source: if refusal.is_from_cache { "pytorch" } else { "cuda" },
            attempts: refusal.attempts,
            granted: refusal.was_granted,
            site: fold::site(&refusal.stack),
            frames: fold::owned(&refusal.stack),
            holders,
            before_attach_bytes: refusal.before_attach_bytes,
            unseen_bytes: place
                .allocated_bytes
                .filter(|_| refusal.is_partial)
                .unwrap_or(0)
                .saturating_sub(known),
            partial: refusal.is_partial,
            other_devices: refusal.others.iter().map(|other| DeviceMemory::new(other, processes)).collect(),
            remedy: is_fragmented.then_some(FRAGMENTED),
            place,
        }
    }
}

/// The largest first, each with the frames of its largest stack.
fn by_site(refusal: &Refusal) -> Vec<SiteHolder> {
    let mut sites: Vec<(_, &Holder<_>, Level)> = Vec::new();
    for holder in &refusal.holders {
        let key = (holder.pool, verdicts::site_key(&holder.stack));
        match sites.iter_mut().find(|(known, ..)| *known == key) {
            Some((.., held)) => *held = *held + holder.held,
            None => sites.push((key, holder, holder.held)),
        }
    }
    sites.sort_by_key(|(.., held)| std::cmp::Reverse(held.bytes));
    let describe = |(_, largest, Level { bytes, blocks }): (_, &Holder<Frames>, Level)| SiteHolder {
        site: fold::site(&largest.stack),
        bytes,
        blocks,
        in_cache: matches!(largest.pool, Some(Pool::Tensors(_))),
        partial: refusal.is_partial && largest.pool.is_some(),
        frames: fold::owned(&largest.stack),
    };
    sites.into_iter().map(describe).collect()
}
