//! The few figures of a watch that a monitor serves as metrics.

use std::collections::BTreeMap;

use super::Report;
use super::bulletin::Notice;
use crate::series::{Counters, Device, LimitSource, Observation, Role};

/// What the last readings show, without a verdict.
#[derive(Clone, Default)]
pub struct Readings {
    /// By kind. Pages that processes share count once.
    pub memory: Vec<(&'static str, u64)>,
    /// What each rank and its workers hold.
    pub ranks: BTreeMap<u32, u64>,
    /// With its size, and how much of it is used.
    pub limit: Option<(LimitSource, u64, u64)>,
    pub steps: Option<u64>,
    pub devices: Vec<DeviceReading>,
    pub gpu_refusals: usize,
}

#[derive(Clone)]
pub struct DeviceReading {
    pub rank: Option<u32>,
    pub device: Option<Device>,
    pub memory: Vec<(&'static str, u64)>,
    pub capacity: Option<u64>,
}

/// What the last look at the findings shows.
#[derive(Clone, Default)]
pub struct Prospects {
    /// `None` while the watch is too short.
    pub bytes_a_second: Option<f64>,
    pub open: Vec<Notice>,
    pub is_crawling: bool,
    pub seconds_left: Option<f64>,
    /// With the rank and the device.
    pub seconds_left_on_gpus: Vec<(Option<u32>, Option<Device>, f64)>,
}

impl Readings {
    pub fn new(observation: &Observation) -> Self {
        let (ledger, processes) = (&observation.ledger, &observation.processes);
        let memory = ledger.job_counters.iter().flat_map(|(_, last)| {
            let Counters { pss_anonymous, pss_shared, pss_file, swapped, .. } = *last;
            [("anonymous", pss_anonymous), ("shared", pss_shared), ("file", pss_file), ("swapped", swapped)]
        });
        let mut ranks = BTreeMap::new();
        for (process, ledger) in ledger.processes.iter().map(|(index, it)| (&processes[*index], it)) {
            if let Some(rank) =
                process.rank.filter(|_| process.until.is_none() && process.role != Role::Launcher)
            {
                *ranks.entry(rank).or_default() += ledger.last.pss;
            }
        }
        let uses = observation.gpus.uses.iter().filter(|it| processes[it.holding.process].until.is_none());
        let devices = uses.map(|it| {
            let holding = &it.holding;
            let in_cache =
                holding.totals.iter().flat_map(|it| [("allocated", it.allocated), ("reserved", it.reserved)]);
            let in_all = holding.process_bytes.map(|bytes| ("total", bytes));
            DeviceReading {
                rank: processes[holding.process].rank,
                device: holding.device,
                memory: in_cache.chain([("outside_cache", holding.outside_bytes)]).chain(in_all).collect(),
                capacity: holding.card.as_ref().map(|card| card.bytes),
            }
        });
        let limit = ledger.recent.iter().rev().find_map(|entry| entry.limit);
        Self {
            memory: memory.collect(),
            ranks,
            limit: limit.map(|it| (it.source, it.bytes, it.used_bytes)),
            steps: observation.clock.as_ref().map(|_| observation.last_step()),
            devices: devices.collect(),
            gpu_refusals: observation.gpus.refusals.iter().filter(|it| !it.was_granted).count(),
        }
    }
}

impl Prospects {
    /// A forecast is given only with a finding that is open, since one look can be wrong.
    pub fn new(report: &Report, observation: &Observation, open: Vec<Notice>) -> Self {
        let is_open_on = |gpu: bool| open.iter().any(|it| it.place.device.is_some() == gpu);
        // The room that is left was read at the last round.
        let age = observation.seconds - observation.ledger.timeline.now().seconds;
        let on_host =
            report.limit.as_ref().and_then(|limit| limit.seconds_left).filter(|_| is_open_on(false));
        let rank_of =
            |pid: u32| observation.processes.iter().rfind(|it| it.pid == pid).and_then(|it| it.rank);
        let on_gpus = report.devices.iter().filter(|_| is_open_on(true));
        let on_gpus = on_gpus
            .filter_map(|it| Some((rank_of(it.memory.pid), it.memory.device, it.seconds_left?.expected)));
        Self {
            bytes_a_second: report.curves.late_speed().filter(|_| !report.too_short),
            is_crawling: report.limit.as_ref().is_some_and(|limit| limit.crawling),
            seconds_left: on_host.map(|left| (left.expected - age).max(0.0)),
            seconds_left_on_gpus: on_gpus.collect(),
            open,
        }
    }
}
