//! Drives one watch: takes the kernel's events and the passing time, and gives snapshots of what it has seen.

mod aim;
mod bursts;
mod catalogue;
mod cost;
mod gpu;
mod handle;
mod kills;
mod leads;
mod mappings;
mod naming;
mod observe;
mod sharing;
mod steps;
mod survey;
pub mod suspension;
mod suspicions;
mod traced;
mod upkeep;

use std::ops::ControlFlow;
use std::sync::Arc;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use self::bursts::Bursts;
pub use self::catalogue::Catalogue;
use self::cost::Cost;
use self::gpu::Gpu;
use self::kills::Kills;
pub use self::kills::MOST_KILLS;
pub use self::leads::Subjects;
use self::naming::StackKey;
pub use self::naming::{Alarm, Namer, Snapshot};
#[cfg(test)]
pub use self::sharing::oldest_ended;
pub use self::sharing::{Allotment, Orders};
use self::steps::Steps;
use self::suspension::Delay;
use self::traced::Traced;
use crate::blocks::Tracks;
use crate::clock::StepSource;
use crate::governor::Phase;
use crate::ledger::Surveyor;
use crate::ledger::books::Books;
use crate::probes::events;
use crate::probes::feed::Feed;
use crate::probes::kernel::Kernel;
use crate::probes::switchboard::Switchboard;
use crate::series::{Level, ObservedProcess, Quality, Timeline};
use crate::stacks::known::KnownStacks;
use crate::stacks::python::PythonFrame;
use crate::stacks::store::Store;
use crate::stacks::unwind::{NativeFrame, Unwinder};
use crate::target::files::FileView;
use crate::target::{Pid, Target};

/// The ring holds about half a second of the busiest job's events.
const POLL_MS: u16 = 5;
const URGENT_POLL_MS: u16 = 1;
const IDLE_POLL_MS: u16 = 20;
/// A monitor has many watches, and its hub wakes one whose events pile up.
const SHARED_POLL_MS: u16 = 250;
const SHARED_IDLE_POLL_MS: u16 = 750;
const MOST_NOTES: usize = 32;
/// About 400 MB. A monitor renews its watches long before.
const MOST_STACK_NODES: usize = 8 << 20;
const UPKEEP_SECONDS: f64 = 0.02;
/// Upkeep gets its turn after this many events, even if more are waiting.
const MOST_EVENTS_A_TURN: u64 = 20_000;

#[derive(Clone)]
pub struct Settings {
    pub step_source: StepSource,
    /// The share by which the job may be slowed. Without one, every probe stays on.
    pub budget: Option<f64>,
    pub follow_children: bool,
    pub allow_return_probes: bool,
    pub duration: Option<Duration>,
    pub steps: Option<u64>,
    /// The start of the command, from which the wait for the first step counts.
    pub launched: Instant,
    /// For one of a monitor's watches.
    pub allotment: Option<Allotment>,
}

#[derive(Clone, Copy, Default)]
pub struct Status {
    pub seconds: f64,
    pub steps: u64,
    pub processes: usize,
    pub calls: u64,
    pub outstanding: Level,
    pub lost_events: u64,
    /// `None` while the allocators' probes stay on.
    pub bursts: Option<u32>,
    pub overhead: f64,
    /// It has a use for more of a node's budget.
    pub is_hungry: bool,
    /// It should make way for a new engine, which takes its history up.
    pub is_overgrown: bool,
}

/// Whoever drives a watch. It is asked between events, so it must never make the engine wait.
pub trait Driver {
    fn should_go_on(&mut self, status: &dyn Fn() -> Status) -> bool;
    /// An urgent one must be taken.
    fn offer_snapshot(&mut self, is_urgent: bool, take: &mut dyn FnMut() -> Snapshot);
    fn next_orders(&mut self) -> Option<Orders> {
        None
    }
    fn raise(&mut self, alarm: Alarm);
}

pub struct Engine {
    settings: Settings,
    kernel: Kernel,
    catalogue: Catalogue,
    steps: Steps,
    timeline: Timeline,
    tracks: Tracks,
    /// From the start of the watch on.
    surveyor: Option<Surveyor>,
    books: Books,
    running: FxHashMap<Pid, Traced>,
    /// Every process of the watch, with its view of the file system.
    processes: Vec<(ObservedProcess, Option<Arc<FileView>>)>,
    /// The indices of those that an earlier watch left running, and that have not turned up yet.
    absent: Vec<usize>,
    views: Vec<Arc<FileView>>,
    events: u64,
    /// Children that are not traced yet, and when they were first seen.
    newborn: FxHashMap<Pid, f64>,
    native_stacks: Store<NativeFrame>,
    python_stacks: Store<PythonFrame>,
    /// By the number of each native stack that was unwound: whether it is cut short.
    is_cut: Vec<bool>,
    known_stacks: KnownStacks,
    unwinder: Unwinder,
    /// How many binaries the job began with.
    first_binaries: usize,
    quality: Quality,
    cost: Cost,
    bursts: Bursts,
    switchboard: Switchboard,
    gpu: Gpu,
    kills: Kills,
    /// The stacks that have gone out to be named.
    handed_over: FxHashSet<StackKey>,
    started_at: u64,
    notes: Vec<String>,
    last_upkeep: f64,
    last_measurement: f64,
    next_stat: f64,
}

impl Engine {
    pub fn new(kernel: Kernel, settings: Settings) -> anyhow::Result<Self> {
        Ok(Self {
            catalogue: Catalogue::new(match &settings.step_source {
                StepSource::Symbol(name) => Some(name.clone()),
                _ => None,
            }),
            steps: Steps::new(&settings.step_source)?,
            cost: Cost::new(kernel.meter()),
            bursts: Bursts::new(settings.budget),
            switchboard: Switchboard::new(settings.budget.map(|_| kernel.meter())),
            gpu: Gpu::new(settings.budget, kernel.meter()),
            handed_over: FxHashSet::default(),
            started_at: 0,
            quality: Quality { budget: settings.budget, ..Quality::default() },
            settings,
            kernel,
            timeline: Timeline::default(),
            tracks: Tracks::default(),
            surveyor: None,
            books: Books::default(),
            running: FxHashMap::default(),
            processes: Vec::new(),
            views: Vec::new(),
            events: 0,
            newborn: FxHashMap::default(),
            native_stacks: Store::default(),
            python_stacks: Store::default(),
            is_cut: Vec::new(),
            known_stacks: KnownStacks::default(),
            unwinder: Unwinder::default(),
            first_binaries: 0,
            absent: Vec::new(),
            kills: Kills::default(),
            notes: Vec::new(),
            last_upkeep: 0.0,
            last_measurement: 0.0,
            next_stat: 0.0,
        })
    }

    /// Watches until a limit is reached, every process has ended, or the driver says so.
    pub fn watch(
        mut self,
        feed: &mut impl Feed,
        targets: Vec<Target>,
        driver: &mut impl Driver,
    ) -> anyhow::Result<Snapshot> {
        // Libraries are read before the first probe is on, so that the ring does not fill meanwhile.
        targets.iter().for_each(|target| self.catalogue.prepare(target, self.settings.follow_children));
        let mut delay = Delay::new();
        self.steps.start();
        if self.processes.is_empty() {
            self.started_at = observe::seconds_since_1970() as u64;
        }
        if let Some(allotment) = self.settings.allotment {
            self.first_binaries = self.catalogue.binaries.count();
            self.bursts.begin_idle(self.steps.now());
            self.allot(allotment);
        }
        self.govern(false);
        self.govern_gpu(false);
        let start = Instant::now() - Duration::from_secs_f64(self.steps.now());
        self.adopt_first(targets)?;
        self.adopt_descendants();
        self.surveyor = Some(Surveyor::spawn(start, self.steps.clock.steps(), self.subjects(), self.pace()));
        loop {
            delay = self.allow_suspension(delay);
            let is_due = self.steps.now() - self.last_upkeep >= UPKEEP_SECONDS;
            if is_due {
                self.note_ended_processes();
            }
            let is_last = !driver.should_go_on(&|| self.status());
            let is_empty = self.drain(feed);
            if is_last || self.has_enough_steps() {
                break;
            }
            self.tick_by_time();
            self.govern_gpu(is_empty);
            self.govern(is_empty);
            while let Some(orders) = driver.next_orders() {
                self.obey(orders);
            }
            if is_due {
                self.upkeep(is_empty);
            }
            while let Some(alarm) = self.next_alarm() {
                driver.raise(alarm);
            }
            driver
                .offer_snapshot(self.kills.settle(self.steps.now()), &mut || self.snapshot(self.steps.now()));
            let is_time_up =
                self.settings.duration.is_some_and(|most| self.steps.now() >= most.as_secs_f64());
            if is_time_up
                || self.has_too_many_stacks()
                || (self.running.is_empty() && self.newborn.is_empty())
            {
                break;
            }
            if is_empty {
                let patience = match self.bursts.phase() {
                    _ if self.gpu.bursts.is_urgent() => URGENT_POLL_MS,
                    Phase::Continuous => POLL_MS,
                    _ if self.bursts.is_urgent() => URGENT_POLL_MS,
                    _ if self.gpu.is_in_use() && self.gpu.bursts.is_on() => POLL_MS,
                    _ if self.settings.allotment.is_none() => IDLE_POLL_MS,
                    _ if self.is_hungry() => SHARED_POLL_MS,
                    _ => SHARED_IDLE_POLL_MS,
                };
                feed.wait(patience);
            }
        }
        Ok(self.finish())
    }

    /// Whether it got to the end of the ring.
    fn drain(&mut self, feed: &mut impl Feed) -> bool {
        let last_event = self.events + MOST_EVENTS_A_TURN;
        feed.drain(|record| {
            let Some((header, event)) = events::decode(record) else { return ControlFlow::Continue(()) };
            let steps_before = self.steps.clock.steps();
            self.events += 1;
            self.handle(header, event);
            let is_done = self.steps.clock.steps() != steps_before && self.has_enough_steps();
            if is_done || self.events == last_event {
                ControlFlow::Break(())
            } else {
                ControlFlow::Continue(())
            }
        })
    }

    fn has_too_many_stacks(&mut self) -> bool {
        let is_so = self.native_stacks.count() + self.python_stacks.count() > MOST_STACK_NODES;
        if is_so {
            self.note(
                "the job has more distinct stacks than memtrace can keep, so the watch ended early.".into(),
            );
        }
        is_so
    }

    fn has_enough_steps(&self) -> bool {
        self.settings.steps.is_some_and(|wanted| self.steps.clock.progress(self.steps.now()) >= wanted)
    }

    fn is_hungry(&self) -> bool {
        !self.bursts.growing.is_empty() || self.bursts.is_muted || self.gpu.is_in_use()
    }

    fn status(&self) -> Status {
        Status {
            seconds: self.steps.now(),
            steps: self.steps.clock.steps(),
            processes: self.running.len(),
            calls: self.quality.stacks_taken,
            outstanding: self.tracks.total(),
            lost_events: self.quality.lost_events,
            bursts: self.bursts.since.map(|_| self.quality.bursts),
            overhead: self.estimate_overhead(self.steps.now()),
            is_hungry: self.is_hungry(),
            is_overgrown: self.is_overgrown(),
        }
    }

    fn note(&mut self, note: String) {
        if self.notes.len() < MOST_NOTES && !self.notes.contains(&note) {
            self.notes.push(note);
        }
    }
}
