//! Takes the ledger's rounds in, and turns on the dearer probes where they show growth.

use std::ops::Range;

use memtrace_ebpf::settings::{Faults, MOST_STRETCHES};

use super::Engine;
use crate::governor::Trend;
use crate::ledger::{Reading, Subject};
use crate::probes::plan;
use crate::probes::switchboard::Group;
use crate::series::Moment;
use crate::stacks::python::pymalloc;
use crate::target::Pid;
use crate::target::modules::{Module, mappings, module_at};

/// Pools are probed once their floor has set this many new highs, and gained this much.
const POOL_HIGHS: u32 = 3;
const POOL_GAIN: u64 = 16 << 10;
const READINGS_A_FLOOR: usize = 3;
/// A stretch's faults are traced once it has grown at this many readings.
const STRETCH_RISES: u32 = 3;
/// A job that has a clock gets this long to reach its first step.
const START_SECONDS: f64 = 30.0;

/// What the readings of one process have shown so far.
#[derive(Default)]
pub struct Suspicions {
    pub faults: Faults,
    pub pools_grow: bool,
    pub trend: Trend,
    last_step: u64,
    pool_readings: Vec<u64>,
    /// The first floor, the highest, and how often that was raised.
    pool_floors: Option<(u64, u64, u32)>,
    /// With their resident bytes, and how often those rose.
    stretches: Vec<(Range<u64>, u64, u32)>,
}

impl Suspicions {
    /// Whether the pools have just been found to grow.
    fn note_pools(&mut self, bytes: u64) -> bool {
        self.pool_readings.push(bytes);
        if self.pool_readings.len() < READINGS_A_FLOOR {
            return false;
        }
        let floor = self.pool_readings.drain(..).min().unwrap_or(bytes);
        let (first, highest, highs) = self.pool_floors.get_or_insert((floor, floor, 0));
        *highs += u32::from(floor > *highest);
        *highest = floor.max(*highest);
        *highs >= POOL_HIGHS
            && *highest - *first >= POOL_GAIN
            && !std::mem::replace(&mut self.pools_grow, true)
    }

    fn note_stretches(&mut self, stretches: &[(Range<u64>, u64)]) {
        let before = std::mem::take(&mut self.stretches);
        for (range, resident) in stretches {
            let same = before.iter().find(|(old, ..)| old.start == range.start || old.end == range.end);
            let rises = same.map_or(0, |(_, before, rises)| rises + u32::from(resident > before));
            self.stretches.push((range.clone(), *resident, rises));
        }
        self.stretches.sort_by_key(|(.., rises)| std::cmp::Reverse(*rises));
        let mut growing = self.stretches.iter().filter(|(.., rises)| *rises >= STRETCH_RISES);
        self.faults.stretches =
            [(); MOST_STRETCHES].map(|()| growing.next().map_or([0, 0], |(it, ..)| [it.start, it.end]));
    }
}

/// A program's own variables may hold a pool of its own, whose page faults are worth tracing.
fn large_variables(module: &Module) -> Option<Range<u64>> {
    let Range { start, end } = module.binary.variables;
    (!module.is_main && end - start >= 1 << 20)
        .then(|| start.wrapping_add(module.bias)..end.wrapping_add(module.bias))
}

impl Engine {
    pub(super) fn subjects(&self) -> Vec<Subject> {
        let has_ticked = |process: &super::Traced| self.processes[process.index()].0.traits.has_ticked;
        let any_ticks = self.running.values().any(has_ticked);
        let subjects = self.running.values().map(|process| Subject {
            pid: process.target.pid,
            process: process.index(),
            program: process.image.program,
            is_fork: self.processes[process.index()].0.traits.is_fork,
            is_helper: any_ticks && !has_ticked(process),
            wants_types: process.image.suspicions.pools_grow,
            variables: process.image.modules.iter().filter_map(large_variables).collect(),
            memory: process.image.memory.clone(),
        });
        let mut subjects: Vec<Subject> = subjects.collect();
        subjects.sort_by_key(|subject| subject.process);
        subjects
    }

    pub(super) fn take_rounds(&mut self) {
        while let Some(round) = self.surveyor.as_ref().and_then(|surveyor| surveyor.next_round()) {
            self.bursts.governor.iter_mut().for_each(|it| it.book_census(round.took.as_secs_f64()));
            self.books.enter(&round);
            let has_forks = round.readings.iter().any(|reading| reading.subject.is_fork);
            round.readings.iter().for_each(|reading| self.follow_up(reading, round.moment, has_forks));
            self.aim();
        }
        if let Some(surveyor) = &self.surveyor {
            surveyor.set_subjects(self.subjects());
        }
    }

    fn follow_up(&mut self, reading: &Reading, moment: Moment, has_forks: bool) {
        let (pid, step) = (reading.subject.pid, moment.step);
        let Some(process) =
            self.running.get_mut(&pid).filter(|it| it.image.program == reading.subject.program)
        else {
            return;
        };
        let suspicions = &mut process.image.suspicions;
        let faults_before = suspicions.faults;
        suspicions.faults.copies = has_forks.into();
        suspicions.note_stretches(&reading.census.stretches);
        // A job's imports grow the pools too, but they come before its steps.
        let has_stepped = std::mem::replace(&mut suspicions.last_step, step) != step;
        let counts = has_stepped || self.steps.clock.name(self.steps.now()).is_none();
        let is_starting = step == 0 && self.steps.clock.has_source && self.steps.now() < START_SECONDS;
        let must_probe =
            counts && !is_starting && suspicions.note_pools(reading.census.bins.python_bytes() as u64);
        if counts && !is_starting && self.settings.budget.is_some() {
            suspicions.trend.add(moment, &reading.census.bins);
        }
        let faults_changed = suspicions.faults != faults_before;
        if must_probe {
            self.probe_pools(pid);
        }
        if must_probe || faults_changed {
            self.publish_settings(pid);
        }
    }

    fn probe_pools(&mut self, pid: Pid) {
        let Some(image) = self.running.get_mut(&pid).map(|process| &mut process.image) else { return };
        let Some(module) = image.modules.iter().find(|it| self.catalogue.runtime(it.id).is_some()).cloned()
        else {
            return;
        };
        let maps = mappings(pid);
        let inode = maps
            .iter()
            .find(|map| module_at(std::slice::from_ref(&module), map.address.0).is_some())
            .map(|it| it.inode);
        let data = maps.iter().filter(|map| Some(map.inode) == inode && map.perms.as_str() == "rw-p");
        let data: Vec<Range<u64>> = data.map(|map| map.address.0..map.address.1).collect();
        let entries = pymalloc::entries(&module, &image.memory, &data);
        let Some(plan) = entries.and_then(|entries| plan::for_pymalloc(&module.binary, entries)) else {
            image.suspicions.faults.pool_code = [module.addresses.start, module.addresses.end];
            return;
        };
        if self.bursts.since.is_none()
            && let Ok(links) =
                self.kernel.attacher.attach_plan(&plan, &module.binary.open_path(), pid, image.exits)
        {
            self.switchboard.add(pid, Group::Releases, links);
        }
        image.pool_probes = Some((module, plan));
    }
}
