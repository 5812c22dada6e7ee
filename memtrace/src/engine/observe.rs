//! Ends a watch: takes the probes off, and turns what was counted into plain data with names.

use std::collections::BTreeMap;

use super::Engine;
use super::gpu::{Gpu, pool_of};
use super::naming::Namer;
use crate::blocks::{Owner, Survivors, Tracks};
use crate::ledger::Surveyor;
use crate::probes::links::Links;
use crate::series::{
    Level, Observation, ObservedProcess, ObservedStack, Refusal, Sampling, Track, assign_roles,
};

impl Engine {
    pub(super) fn observed_processes(&self) -> Vec<ObservedProcess> {
        let mut processes: Vec<_> = self.processes.iter().map(|(record, _)| record.clone()).collect();
        assign_roles(&mut processes);
        processes
    }

    pub(super) fn name_refusal(&mut self, refusal: &Refusal<Owner>) -> Refusal {
        let frames = refusal.stacks().flat_map(|owner| self.native_stacks.frames(owner.native));
        self.names.resolve(frames, &self.catalogue.binaries);
        let mut namer = Namer::new(&self.catalogue, &self.names, &self.native_stacks, &self.python_stacks);
        let view = self.processes[refusal.holding.process].1.as_deref();
        refusal.map_stacks(|owner| namer.frames(*owner, view))
    }

    pub(super) fn finish(mut self) -> Observation {
        let seconds = self.steps.now();
        self.count_losses();
        self.end_last_gpu_burst(seconds);
        self.quality.estimated_overhead = self.estimate_overhead(seconds);
        self.switchboard.close_later(self.switchboard.take(|_, _| true));
        self.look_at_survivors(None);
        let mut links = Links::default();
        for (pid, process) in std::mem::take(&mut self.running) {
            self.kernel.stop_tracing(pid);
            process.blocks.count_live(&mut self.tracks);
            self.count_live_gpu_blocks(process.index());
            self.close_gpu_books(process.index());
            self.processes[process.index()].0.old_frees = process.blocks.old_frees();
            links.absorb(process.image.links);
        }
        self.switchboard.close_all(links);
        self.gpu.bursts.switchboard.close_all(Links::default());
        self.surveyor
            .take()
            .into_iter()
            .flat_map(Surveyor::finish)
            .for_each(|round| self.books.enter(&round));

        let clock = self.steps.clock.name(seconds);
        self.notes.extend(clock.is_none().then(|| self.explain_fallback()).flatten());
        self.quality.probed_share = self.probed_share(clock.is_some(), seconds);
        if self.quality.lost_events > 0 {
            let lost = self.quality.lost_events;
            self.note(format!("{lost} events were lost, and growth at those times was not counted as evidence. Leave memtrace a free core."));
        }
        let refusals: Vec<_> = self.gpu.refusals().cloned().collect();
        let refusals = refusals.iter().map(|refusal| self.name_refusal(refusal)).collect();
        let processes = self.observed_processes();
        drop((self.kernel, self.known_stacks));
        self.catalogue.binaries.release_pages();

        let bursts = std::mem::take(&mut self.bursts.survivors.bursts);
        let sampling = self.bursts.since.map(|since| Sampling { since: since.seconds, bursts });
        let is_exact = sampling.as_ref().is_none_or(|sampling| sampling.came_late(seconds));
        let survivors = Some(&self.bursts.survivors).filter(|_| !is_exact);
        let by_stack = tracks_by_stack(self.tracks, survivors, &self.gpu, seconds);
        self.names.resolve(
            by_stack.keys().flat_map(|owner| self.native_stacks.frames(owner.native)),
            &self.catalogue.binaries,
        );
        let mut namer = Namer::new(&self.catalogue, &self.names, &self.native_stacks, &self.python_stacks);
        let stacks = by_stack.into_iter().map(|(owner, tracks)| {
            let frames = namer.frames(owner, self.processes[tracks[0].process].1.as_deref());
            let Owner { memory, basis, device, .. } = owner;
            ObservedStack { memory, basis, device, pool: pool_of(&owner), frames, tracks }
        });
        let stacks = stacks.collect();
        Observation {
            stacks,
            ledger: self.books.ledger,
            sampling,
            gpus: self.gpu.into_gpus(refusals),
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

/// Where there are `survivors`, they stand in for the tracks that needed every call.
fn tracks_by_stack(
    tracks: Tracks,
    survivors: Option<&Survivors>,
    gpu: &Gpu,
    seconds: f64,
) -> BTreeMap<Owner, Vec<Track>> {
    let mut by_owner: BTreeMap<Owner, Track> = BTreeMap::new();
    for (owner, survivor) in survivors.into_iter().flat_map(Survivors::iter).chain(gpu.survivors()) {
        let track = by_owner.entry(owner).or_default();
        let lifetime = survivor.died.unwrap_or(seconds) - survivor.born.seconds;
        track.history.count_block(survivor.asked_bytes, (lifetime * 1e3) as u64);
        track.survivors.push(*survivor);
        if survivor.died.is_none() {
            track.outstanding = track.outstanding + Level::block(survivor.asked_bytes);
        }
    }
    let followed =
        tracks.into_histories().filter(|(owner, ..)| survivors.is_none() || !owner.needs_every_call());
    let followed = followed
        .map(|(owner, outstanding, history)| (owner, Track { outstanding, history, ..Track::default() }));
    let mut by_stack: BTreeMap<Owner, Vec<Track>> = BTreeMap::new();
    for (owner, track) in followed.chain(by_owner) {
        by_stack
            .entry(Owner { process: 0, ..gpu.place(owner) })
            .or_default()
            .push(Track { process: owner.process as usize, ..track });
    }
    // Tracks that bursts have cut out of one stack's rise only in their own turns, which is no period.
    for tracks in by_stack.values_mut() {
        tracks.sort_by_key(|track| track.process);
        let pieces = tracks.chunk_by_mut(|a, b| a.process == b.process).filter(|pieces| pieces.len() > 1);
        pieces.flatten().for_each(|track| track.history.rises.clear());
    }
    by_stack
}
