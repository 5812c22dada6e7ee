//! Takes the ledger's rounds in, and turns on the dearer probes where they show growth.

use std::ops::Range;

use super::Engine;
use crate::ledger::{Reading, Subject};
use crate::probes::plan;
use crate::probes::switchboard::Group;
use crate::series::Moment;
use crate::stacks::python::pymalloc;
use crate::target::Pid;
use crate::target::modules::{Module, mappings, module_at};

/// A job that has a clock gets this long to reach its first step.
const START_SECONDS: f64 = 30.0;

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
            wants_types: process.image.suspicions.pools_grow(),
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
        let has_budget = self.settings.budget.is_some();
        if counts && !is_starting {
            suspicions.note_bins(&reading.census.bins);
            if has_budget {
                suspicions.trend.add(moment, &reading.census.bins);
            }
        }
        let must_probe = !suspicions.has_probed_pools && suspicions.pools_deserve_probes(has_budget);
        suspicions.has_probed_pools |= must_probe;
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
