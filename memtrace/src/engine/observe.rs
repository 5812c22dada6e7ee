//! Turns what has been counted into plain data, at any moment of a watch and at its end.

use std::collections::BTreeMap;
use std::time::{Instant, SystemTime, UNIX_EPOCH};

use super::naming::{Alarm, NewStacks, RawStack, Snapshot, StackKey};
use super::traced::Traced;
use super::{Engine, Subjects};
use crate::blocks::{Leads, Owner};
use crate::ledger::Surveyor;
use crate::probes::links::Links;
use crate::series::{
    Observation, ObservedProcess, Quality, Refusal, Sampling, Survivor, Track, assign_roles,
};
use crate::stacks::unwind::NativeFrame;

/// While the watch goes on, only so many live blocks are looked at for their sizes and ages.
const SAMPLED_BLOCKS: usize = 50_000;

pub(super) fn seconds_since_1970() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

impl Engine {
    pub(super) fn observed_processes(&self) -> Vec<ObservedProcess> {
        let mut processes: Vec<_> = self.processes.iter().map(|(record, _)| record.clone()).collect();
        self.running.values().for_each(|it| processes[it.index()].old_frees = it.blocks.old_frees());
        assign_roles(&mut processes);
        processes
    }

    /// The frames of those stacks that have not been handed over yet. Each comes with a process that has it.
    fn new_stacks(&mut self, owners: impl Iterator<Item = (Owner, usize)>) -> NewStacks {
        let is_loop = |frame: &NativeFrame| matches!(*frame, NativeFrame::Code(binary, address) if self.catalogue.is_interpreter_loop(binary, address));
        let new = owners.filter(|(owner, _)| self.handed_over.insert(StackKey::of(owner)));
        let stacks = new.map(|(owner, process)| RawStack {
            key: StackKey::of(&owner),
            native: self.native_stacks.frames(owner.native).map(|frame| (*frame, is_loop(frame))).collect(),
            python: self.python_stacks.frames(owner.python).cloned().collect(),
            view: self.processes[process].1.clone(),
        });
        NewStacks { stacks: stacks.collect(), binaries: self.catalogue.binaries.clone() }
    }

    pub(super) fn next_alarm(&mut self) -> Option<Alarm> {
        let refusal = self.gpu.next_alarm()?;
        let new_stacks = self.new_stacks(stacks_of(&refusal));
        Some(Alarm { refusal, processes: self.observed_processes(), new_stacks })
    }

    pub(super) fn count_live_blocks(&mut self, process: &Traced) {
        let blocks = process.blocks.live(usize::MAX).chain(self.gpu.live_blocks(process.index()));
        blocks.for_each(|block| self.tracks.count(block));
    }

    /// Takes the probes off.
    pub(super) fn finish(mut self) -> Snapshot {
        let seconds = self.steps.now();
        self.count_losses();
        self.end_last_gpu_burst(seconds);
        self.switchboard.close_later(self.switchboard.take(|_, _| true));
        self.look_at_survivors(None);
        let (leads, mut links) = (self.leads(usize::MAX), Links::default());
        for (pid, process) in std::mem::take(&mut self.running) {
            self.kernel.stop_tracing(pid);
            self.count_live_blocks(&process);
            self.close_gpu_books(process.index());
            self.cost.past_cpu_seconds += process.cpu_seconds - process.cpu_seconds_before;
            self.processes[process.index()].0.old_frees = process.blocks.old_frees();
            links.absorb(process.image.links);
        }
        self.switchboard.close_all(links);
        self.gpu.bursts.switchboard.close_all(Links::default());
        let rounds = self.surveyor.take().into_iter().flat_map(Surveyor::finish);
        rounds.for_each(|round| self.books.enter(&round));
        self.catalogue.binaries.release_pages();
        self.kills.settle(f64::INFINITY);
        let mut snapshot = self.snapshot_with(seconds, leads);
        snapshot.observation.is_finished = true;
        snapshot
    }

    pub(super) fn snapshot(&mut self, seconds: f64) -> Snapshot {
        self.snapshot_with(seconds, self.leads(SAMPLED_BLOCKS.div_ceil(self.running.len().max(1))))
    }

    fn snapshot_with(&mut self, seconds: f64, (leads, subjects): (Leads, Subjects)) -> Snapshot {
        let clock = self.steps.clock.name(seconds).map(str::to_owned);
        let sampling = (self.bursts.since)
            .map(|since| Sampling { since: since.seconds, bursts: self.bursts.survivors.bursts.clone() });
        let is_exact = sampling.as_ref().is_none_or(|sampling| sampling.came_late(seconds));
        let (mut tracks, gpus) = (self.tracks_by_stack(is_exact, seconds), self.gpu.observe(&self.tracks));
        self.hand_out(&leads, &mut tracks);
        let refusals: Vec<_> = self.gpu.refusals().cloned().collect();
        let owners = tracks.iter().map(|(owner, tracks)| (*owner, tracks[0].process));
        let kills = self.kills.settled().to_vec();
        let of_kills =
            kills.iter().flat_map(|kill| &kill.last_blocks).map(|it| (it.stack, it.stack.process as usize));
        let new_stacks = self.new_stacks(owners.chain(refusals.iter().flat_map(stacks_of)).chain(of_kills));
        if self.settings.allotment.is_some() {
            self.catalogue.binaries.release_pages();
        }
        let quality = Quality {
            estimated_overhead: self.estimate_overhead(seconds),
            probed_share: self.probed_share(clock.is_some(), seconds),
            gpu_probed_share: gpus.sampling.as_ref().map_or(1.0, |it| (it.probed_seconds / seconds).min(1.0)),
            gpu_bursts: gpus.sampling.as_ref().map_or(0, |sampling| sampling.count),
            ..self.quality
        };
        let observation = Observation {
            started_at: self.started_at,
            timeline: self.timeline.clone(),
            clock_setting: clock.as_ref().map(|_| self.settings.step_source.setting()).unwrap_or_default(),
            step_times: self.steps.clock.step_times().collect(),
            seconds,
            processes: self.observed_processes(),
            ledger: self.books.ledger.clone(),
            sampling,
            gpus,
            quality,
            notes: self.all_notes(clock.is_some()),
            clock,
            ..Observation::default()
        };
        Snapshot { observation, tracks, refusals, kills, new_stacks, subjects, taken_at: Instant::now() }
    }

    fn all_notes(&self, has_clock: bool) -> Vec<String> {
        let lost = self.quality.lost_events;
        let loss = (lost > 0).then(|| {
            format!("{lost} events were lost, and growth at those times was not counted as evidence. Leave memtrace a free core.")
        });
        self.notes.iter().cloned().chain(self.explain_fallback().filter(|_| !has_clock)).chain(loss).collect()
    }

    /// Unless the watch is exact, survivors stand in for the tracks that needed every call.
    fn tracks_by_stack(&self, is_exact: bool, seconds: f64) -> BTreeMap<Owner, Vec<Track>> {
        let mut caught: BTreeMap<Owner, Vec<Survivor>> = BTreeMap::new();
        for (owner, survivor) in
            self.bursts.survivors.iter().filter(|_| !is_exact).chain(self.gpu.survivors())
        {
            caught.entry(owner).or_default().push(*survivor);
        }
        let caught = caught.into_iter().map(|(owner, mut survivors)| {
            // Like ones stand together, so that a recording can count them.
            survivors.sort_by_key(|it| (it.burst, it.born.step, it.asked_bytes, it.died.map(f64::to_bits)));
            (owner, Track::of_survivors(owner.process as usize, survivors, seconds))
        });
        let most = SAMPLED_BLOCKS.div_ceil(self.running.len().max(1));
        let live = (self.running.values())
            .flat_map(|it| it.blocks.live(most).chain(self.gpu.live_blocks(it.index()).take(most)));
        let is_wanted = |id, owner: &Owner| {
            (is_exact || !owner.needs_every_call()) && !self.gpu.has_missed_frees(id, owner)
        };
        let followed = self.tracks.histories(is_wanted, live).map(|(owner, outstanding, history)| {
            (owner, Track { process: owner.process as usize, outstanding, history, ..Track::default() })
        });
        let mut by_stack: BTreeMap<Owner, Vec<Track>> = BTreeMap::new();
        for (owner, track) in followed.chain(caught) {
            by_stack.entry(Owner { process: 0, ..self.gpu.place(owner) }).or_default().push(track);
        }
        // Tracks that bursts have cut out of one stack's rise only in their own turns, which is no period.
        for tracks in by_stack.values_mut() {
            tracks.sort_by_key(|track| track.process);
            let pieces = tracks.chunk_by_mut(|a, b| a.process == b.process).filter(|pieces| pieces.len() > 1);
            pieces.flatten().for_each(|track| track.history.rises.clear());
        }
        by_stack
    }
}

fn stacks_of(refusal: &Refusal<Owner>) -> impl Iterator<Item = (Owner, usize)> {
    refusal.stacks().map(|owner| (*owner, refusal.holding.process))
}
