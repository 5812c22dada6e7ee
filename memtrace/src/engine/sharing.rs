//! What differs for a watch that is one of a monitor's: it is told its processes and its part of the budget,
//! it can go on from an earlier one, and it must not grow for as long as its job lives.

use std::sync::Arc;

use anyhow::Result;
use memtrace_ebpf::stack_tree::MAX_NODES;

use super::Engine;
use crate::ledger::Pace;
use crate::ledger::books::Books;
use crate::series::{Moment, Observation, ObservedProcess, Quality};
use crate::target::{Pid, Target};

const MOST_ENDED_PROCESSES: usize = 256;
/// What only a new engine gets rid of.
const MOST_BINARIES: usize = 2000;
const MOST_STACKS: usize = 500_000;
const MOST_TRACKS: usize = 50_000;

/// One watch's part of the node.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Allotment {
    /// The shares by which this job may be slowed, and all together. `None` keeps every probe on.
    pub budgets: Option<(f64, f64)>,
    pub jobs: usize,
}

pub struct Orders {
    /// Those that are no longer of this job or in the monitor's scope, each with the tick of its birth.
    pub leavers: Vec<(Pid, u64)>,
    pub newcomers: Vec<Target>,
    pub allotment: Allotment,
}

/// The record whose place a new process takes: the one that ended first, once there are enough.
pub fn oldest_ended<'a>(records: impl Iterator<Item = (usize, &'a ObservedProcess)>) -> Option<usize> {
    let ended: Vec<(usize, f64)> = records.filter_map(|(index, it)| Some((index, it.until?))).collect();
    let oldest = ended.iter().min_by(|a, b| a.1.total_cmp(&b.1));
    oldest.filter(|_| ended.len() >= MOST_ENDED_PROCESSES).map(|(index, _)| *index)
}

impl Engine {
    /// Its stacks and refusals are not the engine's to keep, since they have their names.
    pub fn resume(&mut self, earlier: &Observation) {
        let wall_seconds = super::observe::seconds_since_1970() - earlier.started_at as f64;
        let now = wall_seconds.max(earlier.seconds + 0.1);
        (self.started_at, self.steps.earlier_seconds) = (earlier.started_at, now);
        self.steps.clock.resume(earlier, now);
        self.timeline = earlier.timeline.clone();
        self.books = Books::resume(earlier.ledger.clone());
        self.bursts.survivors.bursts = earlier.sampling.clone().unwrap_or_default().bursts;
        let Quality { probed_share, estimated_overhead, .. } = earlier.quality;
        self.bursts.seen =
            (probed_share * earlier.timeline.now().step as f64, probed_share * earlier.seconds);
        self.cost.earlier = (estimated_overhead / (1.0 + estimated_overhead), now);
        self.cost.earlier_losses = earlier.quality.lost_events;
        self.quality = Quality { budget: self.quality.budget, ..earlier.quality };
        self.gpu.resume(earlier, Moment { step: self.steps.clock.steps(), seconds: now });
        for (index, process) in earlier.processes.iter().enumerate() {
            self.absent.extend(process.until.is_none().then_some(index));
            let until = process.until.or(Some(earlier.seconds));
            self.processes.push((ObservedProcess { until, ..process.clone() }, None));
        }
    }

    /// Enters a process, and returns its index. One from an earlier watch gets its own record back.
    pub(super) fn enter_process(&mut self, target: &Target, since: f64) -> usize {
        let (pid, birth) = (target.pid, target.birth);
        let is_its = |index: &mut usize| {
            let known = &self.processes[*index].0;
            (known.pid, known.birth) == (pid, birth) && known.command == target.command()
        };
        let earlier = self.absent.extract_if(.., is_its).next();
        if let Some(index) = earlier {
            self.processes[index].0.until = None;
            return index;
        }
        let record =
            ObservedProcess { pid, birth, parent: target.parent(), since, ..ObservedProcess::default() };
        let records = self.processes.iter().map(|(record, _)| record).enumerate();
        let free = records.filter(|(index, _)| !self.gpu.names_in_refusal(*index));
        let Some(index) = self.settings.allotment.and_then(|_| oldest_ended(free)) else {
            self.processes.push((record, None));
            return self.processes.len() - 1;
        };
        self.absent.retain(|absent| *absent != index);
        self.tracks.forget(index as u32);
        self.bursts.survivors.forget(index as u32);
        self.books.forget(index);
        self.gpu.forget(index);
        self.processes[index] = (record, None);
        self.views.retain(|view| Arc::strong_count(view) > 1);
        index
    }

    pub(super) fn pace(&self) -> Pace {
        match self.settings.allotment {
            Some(Allotment { budgets, jobs }) => Pace::within(budgets.map(|(_, node)| node)).among(jobs),
            None => Pace::within(self.settings.budget),
        }
    }

    pub(super) fn obey(&mut self, Orders { leavers, newcomers, allotment }: Orders) {
        let now = self.steps.now();
        // One that has ended retires by itself, when all its events are in.
        for (pid, born) in leavers {
            if self.running.get(&pid).is_some_and(|it| it.target.birth.1 == born && !it.target.is_ending()) {
                self.retire(pid, now);
            }
        }
        for target in newcomers {
            if self.running.get(&target.pid).is_some_and(|known| known.target.birth != target.birth) {
                self.retire(target.pid, now);
            }
            // The watch has ended with its last process, whose blocks are kept for the report.
            if self.running.is_empty() {
                return;
            }
            if let Err(error) = self.adopt(target, now) {
                self.note(format!("{error}."));
            }
        }
        self.allot(allotment);
    }

    pub(super) fn allot(&mut self, allotment: Allotment) {
        self.settings.allotment = Some(allotment);
        self.known_stacks.capacity = MAX_NODES as usize / allotment.jobs.max(1);
        self.surveyor.iter().for_each(|surveyor| surveyor.set_pace(self.pace()));
        if let Some((own, node)) = allotment.budgets {
            (self.settings.budget, self.quality.budget) = (Some(own), Some(node));
            self.bursts.governor.iter_mut().for_each(|governor| governor.set_budget(own));
            self.gpu.bursts.set_budget(own);
        }
    }

    /// A monitor's job is watched as long as any of its processes can be.
    pub(super) fn adopt_first(&mut self, targets: Vec<Target>) -> Result<()> {
        let (since, mut failure) = (self.steps.earlier_seconds, None);
        for target in targets {
            match self.adopt(target, since) {
                Err(error) if self.settings.allotment.is_some() => {
                    self.note(format!("{error}."));
                    failure = Some(error);
                }
                outcome => outcome?,
            }
        }
        failure.filter(|_| self.running.is_empty()).map_or(Ok(()), Err)
    }

    pub(super) fn is_overgrown(&self) -> bool {
        self.catalogue.binaries.count() > MOST_BINARIES + self.first_binaries
            || self.native_stacks.count() + self.python_stacks.count() > MOST_STACKS
            || self.tracks.count_of_tracks() > MOST_TRACKS
    }
}

impl Drop for Engine {
    /// The kernel's table of stacks may outlive the watch.
    fn drop(&mut self) {
        if self.settings.allotment.is_some() {
            self.known_stacks.forget_all(|key| self.kernel.maps.set_stack_node(key, None));
        }
    }
}
