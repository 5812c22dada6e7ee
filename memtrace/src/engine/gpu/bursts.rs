//! Puts the probes of the GPU's pools on and off, in all processes together, and books each burst.

use crate::blocks::BurstEnd;
use crate::engine::Engine;
use crate::engine::cost::SWITCHING_SECONDS;
use crate::engine::traced::Traced;
use crate::governor::GpuGovernor;
use crate::probes::meter::Meter;
use crate::probes::switchboard::Switchboard;
use crate::series::{Bin, GpuBurst, GpuSampling, Level, Moment, Pool};

const MOST_SURVIVORS: usize = 200_000;
const MOST_BURSTS: usize = 1024;

#[derive(Default)]
struct Open {
    record: GpuBurst,
    lost_events: u64,
    step_ends: u32,
    /// The first end of a step, and the last two.
    ends: [Moment; 3],
    /// Some of its steps were ended by time or by cost, and not by a tick.
    has_parts: bool,
}

pub struct GpuBursts {
    pub switchboard: Switchboard,
    /// `None` where every probe is to stay on.
    governor: Option<GpuGovernor>,
    meter: Meter,
    metered: f64,
    /// What the job has lost to these probes, in seconds.
    pub cost: f64,
    open: Option<Open>,
    /// Of the bursts that have ended.
    past: GpuSampling,
    last_governed: f64,
}

impl GpuBursts {
    pub fn new(budget: Option<f64>, meter: Meter) -> Self {
        Self {
            switchboard: Switchboard::new(budget.map(|_| meter.clone())),
            governor: budget.map(GpuGovernor::new),
            meter,
            metered: 0.0,
            cost: 0.0,
            open: Some(Open::default()),
            past: GpuSampling::default(),
            last_governed: 0.0,
        }
    }

    pub fn resume(&mut self, past: GpuSampling, now: Moment, lost_events: u64) {
        self.open.iter_mut().for_each(|open| open.lost_events = lost_events);
        if past.count > 0 {
            let record = GpuBurst { number: past.count, start: now, ..GpuBurst::default() };
            self.open = Some(Open { record, lost_events, ..Open::default() });
        }
        (self.past, self.last_governed) = (past, now.seconds);
    }

    pub fn set_budget(&mut self, budget: f64) {
        self.governor.iter_mut().for_each(|governor| governor.set_budget(budget));
    }

    pub fn is_on(&self) -> bool {
        self.open.is_some()
    }

    pub fn has_gaps(&self) -> bool {
        self.past.count > 0
    }

    /// Whether the next tick may end the burst.
    pub fn is_urgent(&self) -> bool {
        self.is_on() && self.governor.as_ref().is_some_and(GpuGovernor::is_spent)
    }

    /// As the kernel programs know it.
    pub fn number(&self) -> u64 {
        if self.is_on() { u64::from(self.past.count) + 1 } else { 0 }
    }

    pub fn step_ends(&self) -> u32 {
        self.open.as_ref().map_or(0, |open| open.step_ends)
    }

    /// For a block from before the first whole step, in which the scratch blocks of that time are freed.
    pub fn count_old_free(&mut self, sort: (usize, Pool, Bin), bytes: u64) {
        if let Some(open) = self.open.as_mut().filter(|open| open.step_ends >= 2) {
            let total = open.record.old_frees.entry(sort).or_default();
            *total = *total + Level::block(bytes);
        }
    }

    /// The past bursts, with the time of the running one.
    fn until(&self, now: f64) -> GpuSampling {
        let mut sampling =
            GpuSampling { bursts: Vec::new(), longest: self.past.longest.clone(), ..self.past };
        if let Some(open) = &self.open {
            let (start, longest) = (open.record.start.seconds, &sampling.longest);
            if now - start > longest.end - longest.start {
                sampling.longest = start..now;
            }
            sampling.probed_seconds += now - start;
            sampling.count += 1;
        }
        sampling
    }

    fn close(&mut self, now: f64) -> Option<Open> {
        let sampling = self.until(now);
        self.past = GpuSampling { bursts: std::mem::take(&mut self.past.bursts), ..sampling };
        self.open.take()
    }

    /// `None` if the probes have stayed on.
    pub fn sampling(&self) -> Option<GpuSampling> {
        self.has_gaps()
            .then(|| GpuSampling { bursts: self.past.bursts.clone(), ..self.until(self.last_governed) })
    }
}

impl Engine {
    /// Ranks run side by side and are probed together, so the job loses what one of them does.
    fn gpu_ranks(&self) -> f64 {
        let is_rank = |traced: &&Traced| {
            self.gpu.processes.contains_key(&traced.index())
                && self.processes[traced.index()].0.traits.has_ticked
        };
        self.running.values().filter(is_rank).count().clamp(1, self.cost.cores) as f64
    }

    fn charge_gpu_bursts(&mut self, unmetered: f64) {
        let (ranks, now, bursts) = (self.gpu_ranks(), self.steps.now(), &mut self.gpu.bursts);
        let metered = bursts.meter.spent();
        let cost = (metered - std::mem::replace(&mut bursts.metered, metered) + unmetered) / ranks;
        bursts.cost += cost;
        if let Some(governor) = &mut bursts.governor {
            governor.book(now, cost, bursts.open.is_some());
            bursts.switchboard.set_limit(metered + ranks * governor.allowance());
        }
        self.bursts.governor.iter_mut().for_each(|governor| governor.book_gpu(cost));
    }

    /// `is_current` says whether all events so far have been handled.
    pub(in crate::engine) fn govern_gpu(&mut self, is_current: bool) {
        self.charge_gpu_bursts(0.0);
        let (now, bursts) = (self.steps.now(), &mut self.gpu.bursts);
        let last_governed = std::mem::replace(&mut bursts.last_governed, now);
        let Some(governor) = &bursts.governor else { return };
        let has_tripped = bursts.switchboard.has_tripped();
        match &bursts.open {
            // A job without a GPU has no release to miss.
            Some(open)
                if has_tripped
                    || (open.lost_events != self.quality.lost_events && !self.gpu.processes.is_empty()) =>
            {
                self.end_gpu_burst(last_governed, false);
            }
            Some(_) if is_current && governor.must_split_step() => {
                self.end_gpu_step(Moment { seconds: now, ..self.timeline.now() }, false);
            }
            None if is_current
                && !bursts.switchboard.is_closing()
                && governor.may_begin(bursts.past.count) =>
            {
                self.begin_gpu_burst();
            }
            _ => {}
        }
    }

    /// Forks are mostly a loader's workers, which have the hook and no use for it.
    pub(in crate::engine) fn is_in_gpu_burst(&self, traced: &Traced) -> bool {
        let traits = self.processes[traced.index()].0.traits;
        let may_use_gpu =
            !traits.is_fork || traits.has_ticked || self.gpu.processes.contains_key(&traced.index());
        self.gpu.bursts.is_on() && (may_use_gpu || !self.gpu.bursts.has_gaps())
    }

    fn begin_gpu_burst(&mut self) {
        let record = GpuBurst { number: self.gpu.bursts.past.count, ..GpuBurst::default() };
        self.gpu.bursts.open =
            Some(Open { record, lost_events: self.quality.lost_events, ..Open::default() });
        let pids: Vec<_> =
            self.running.values().filter(|it| self.is_in_gpu_burst(it)).map(|it| it.target.pid).collect();
        let mut switched = 0.0;
        for pid in pids {
            let (traced, switchboard) = (&self.running[&pid], &self.gpu.bursts.switchboard);
            let outcome = traced.probe_gpu_pools(&self.catalogue, &mut self.kernel.attacher, switchboard);
            switched += if switchboard.has(pid) { SWITCHING_SECONDS } else { 0.0 };
            if let Some(error) = outcome.err().filter(|_| !traced.target.is_ending()) {
                // Half of its probes would show blocks without their releases.
                drop(switchboard.take(|owner, _| owner == pid));
                self.note(format!("some bursts could not probe the tensors of process {pid}: {error}."));
            }
        }
        self.publish_to_all();
        self.charge_gpu_bursts(switched);
        let start = Moment { seconds: self.steps.now(), ..self.timeline.now() };
        self.gpu.bursts.open.iter_mut().for_each(|open| open.record.start = start);
    }

    pub(in crate::engine) fn end_gpu_step(&mut self, moment: Moment, is_tick: bool) {
        let bursts = &mut self.gpu.bursts;
        // Ticks that were on their way while the probes went on do not count.
        let Some(open) = bursts.open.as_mut().filter(|open| moment.seconds > open.record.start.seconds)
        else {
            return;
        };
        let is_whole = open.step_ends > 0;
        open.ends = if is_whole { [open.ends[0], open.ends[2], moment] } else { [moment; 3] };
        open.step_ends = open.step_ends.saturating_add(1);
        open.has_parts |= !is_tick;
        let caches = self.gpu.processes.values_mut().flat_map(|process| process.caches.values_mut());
        caches.for_each(|cache| cache.end_step(is_whole.then_some(moment)));
        if bursts.governor.as_mut().is_some_and(|governor| governor.end_step(open.step_ends)) {
            self.end_gpu_burst(moment.seconds, true);
        }
    }

    /// For when some of its probes have come off.
    pub(in crate::engine) fn abandon_gpu_burst(&mut self) {
        if self.gpu.bursts.governor.is_some() {
            self.end_gpu_burst(self.steps.now(), false);
        }
    }

    /// At the end of the watch, a burst that is long enough to be judged by itself keeps its blocks.
    pub(in crate::engine) fn end_last_gpu_burst(&mut self, now: f64) {
        self.charge_gpu_bursts(0.0);
        let bursts = &mut self.gpu.bursts;
        bursts.last_governed = now;
        if bursts.has_gaps() && bursts.until(now).unbroken(now).is_none_or(|seconds| seconds.end < now) {
            self.end_gpu_burst(now, true);
        }
        self.gpu.bursts.switchboard.close_later(self.gpu.bursts.switchboard.take(|_, _| true));
    }

    fn end_gpu_burst(&mut self, now: f64, is_whole: bool) {
        self.count_losses();
        let bursts = &mut self.gpu.bursts;
        let Some(Open { mut record, lost_events, step_ends, ends: [first, last, _], has_parts }) =
            bursts.close(now)
        else {
            return;
        };
        bursts.switchboard.close_later(bursts.switchboard.take(|_, _| true));
        record.seconds = last.seconds - first.seconds;
        record.steps = match has_parts {
            true => record.seconds / self.steps.clock.usual_step_seconds(),
            false => (last.step - first.step) as f64,
        };
        log::debug!(
            "GPU burst {} saw {:.1} steps; all have cost {:.3} s",
            record.number,
            record.steps,
            bursts.cost
        );
        let is_booked = is_whole && lost_events == self.quality.lost_events && record.seconds > 0.0;
        let end = is_booked.then_some(BurstEnd { number: record.number, step_ends });
        bursts.past.bursts.extend(is_booked.then_some(record));
        for process in self.gpu.processes.values_mut() {
            process.blocks.pooled.end_burst(&mut self.tracks, end);
            process.caches.values_mut().for_each(|cache| cache.end_burst());
            process.choices.forget_threads();
        }
        self.thin_out_gpu_bursts();
        self.publish_to_all();
    }

    /// Forgets every other burst, so that what is left is still a fair sample.
    fn thin_out_gpu_bursts(&mut self) {
        let survivors: usize = self.gpu.processes.values().map(|it| it.blocks.pooled.survivors().len()).sum();
        let bursts = &mut self.gpu.bursts.past.bursts;
        if bursts.len() > MOST_BURSTS || survivors > MOST_SURVIVORS {
            *bursts = bursts.drain(..).rev().step_by(2).rev().collect();
            let is_staying = |number| bursts.binary_search_by_key(&number, |burst| burst.number).is_ok();
            self.gpu
                .processes
                .values_mut()
                .for_each(|process| process.blocks.pooled.forget_bursts(is_staying));
        }
    }
}
