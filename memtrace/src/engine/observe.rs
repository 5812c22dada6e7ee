//! Ends a watch: takes the probes off, and turns what was counted into plain data with names.

use std::collections::BTreeMap;

use super::Engine;
use super::naming::Namer;
use crate::blocks::Owner;
use crate::ledger::Surveyor;
use crate::probes::links::Links;
use crate::series::{Observation, ObservedStack, Track, assign_roles};
use crate::stacks::symbols::Names;

impl Engine {
    pub(super) fn finish(mut self) -> Observation {
        let seconds = self.steps.now();
        self.count_losses();
        self.quality.estimated_overhead = self.estimate_overhead(seconds);
        let mut links = Links::default();
        for (pid, process) in std::mem::take(&mut self.running) {
            self.kernel.stop_tracing(pid);
            process.blocks.count_live(&mut self.tracks);
            self.processes[process.index()].0.old_frees = process.blocks.old_frees();
            links.absorb(process.image.links);
        }
        drop(links);
        self.surveyor
            .take()
            .into_iter()
            .flat_map(Surveyor::finish)
            .for_each(|round| self.books.enter(&round));
        self.closers.drain(..).for_each(|closer| _ = closer.join());
        let clock = self.steps.clock.name(seconds);
        self.notes.extend(clock.is_none().then(|| self.explain_fallback()).flatten());
        if self.quality.lost_events > 0 {
            let lost = self.quality.lost_events;
            self.note(format!("{lost} events were lost, and growth at those times was not counted as evidence. Leave memtrace a free core."));
        }
        drop((self.kernel, self.known_stacks));
        self.catalogue.binaries.release_pages();

        let mut by_stack: BTreeMap<Owner, Vec<Track>> = BTreeMap::new();
        for (owner, outstanding, history) in self.tracks.into_histories() {
            let track = Track { process: owner.process as usize, outstanding, history };
            by_stack.entry(Owner { process: 0, ..owner }).or_default().push(track);
        }
        let mut names = Names::default();
        names.resolve(
            by_stack.keys().flat_map(|owner| self.native_stacks.frames(owner.native)),
            &self.catalogue.binaries,
        );
        let mut namer = Namer::new(&self.catalogue, &names, &self.native_stacks, &self.python_stacks);
        let stacks = by_stack.into_iter().map(|(owner, tracks)| {
            let frames = namer.frames(owner, self.processes[tracks[0].process].1.as_deref());
            ObservedStack { memory: owner.memory, basis: owner.basis, frames, tracks }
        });
        let stacks = stacks.collect();
        let mut processes: Vec<_> = self.processes.into_iter().map(|(record, _)| record).collect();
        assign_roles(&mut processes);
        Observation {
            stacks,
            ledger: self.books.ledger,
            timeline: self.timeline,
            clock: clock.map(str::to_owned),
            step_times: self.steps.clock.step_times().clone(),
            seconds,
            processes,
            quality: self.quality,
            notes: self.notes,
        }
    }
}
