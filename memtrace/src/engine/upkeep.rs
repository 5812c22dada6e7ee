//! Keeps the watch in step with the job: new children, new libraries, processes that end.

use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use memtrace_ebpf::event::{Header, RING_BYTES};
use memtrace_ebpf::settings::Process;

use super::Engine;
use super::steps::is_clock;
use super::traced::{Image, Traced};
use crate::blocks::Blocks;
use crate::clock::{StepSource, Ticker};
use crate::probes::links::{Exits, Links};
use crate::probes::switchboard::Switchboard;
use crate::probes::table::Schedule;
use crate::stacks::python::Unsupported;
use crate::target::files::FileView;
use crate::target::modules::Module;
use crate::target::{Pid, Target, TargetError};

/// Most children are gone by then, and a vfork child no longer shares its parent's memory.
const CHILD_AGE_SECONDS: f64 = 0.1;
const MOST_EVENTS_IN_RING: u64 = RING_BYTES as u64 / size_of::<Header>() as u64;
const MEASURE_EVERY_SECONDS: f64 = 0.1;
/// For a monitor, which has many processes, reading `/proc/PID/stat` is the dearest part of that.
const SHARED_STAT_EVERY_SECONDS: f64 = 3.0;
/// For all processes together, since a measurement holds the target's mmap lock.
const MEASURE_FOR: Duration = Duration::from_millis(1);

impl Engine {
    pub(super) fn adopt(&mut self, target: Target, since: f64) -> Result<()> {
        let pid = target.pid;
        if self.running.contains_key(&pid) {
            return Ok(());
        }
        target.check_namespace()?;
        let image = match self.new_image(&target) {
            Ok(_) if self.settings.allotment.is_some() && target.is_private() => {
                self.kernel.stop_tracing(pid);
                return Ok(());
            }
            Ok(image) => image,
            Err(error) => {
                self.kernel.stop_tracing(pid);
                ensure!(target.is_ending(), TargetError::Unreadable(pid, error));
                return Ok(());
            }
        };
        let cpu_seconds = target.cpu_seconds().unwrap_or(0.0);
        let index = self.enter_process(&target, since);
        let mut process = Traced {
            target,
            ticker: Ticker { rank: 0, process: index },
            blocks: Blocks::with_old_frees(std::mem::take(&mut self.processes[index].0.old_frees)),
            image,
            output: Default::default(),
            visible_gpus: None,
            may_have_new_children: true,
            has_forked: false,
            ended_at_event: None,
            cpu_seconds_before: cpu_seconds,
            cpu_seconds,
        };
        if self.bursts.since.is_some() {
            process.blocks.leave_to_bursts(&mut self.tracks);
        } else {
            self.cost.switch_on(&process.target);
        }
        self.running.insert(pid, process);
        self.begin_program(pid)
    }

    fn new_image(&mut self, target: &Target) -> std::io::Result<Image> {
        // A process can install a seccomp filter at any time, so an unsafe kernel gets no return probes at all.
        let is_safe = self.kernel.features.safe_return_probes && !target.has_shadow_stack();
        let exits = if is_safe && self.settings.allow_return_probes {
            Exits::ReturnProbes
        } else {
            Exits::RetInstructions
        };
        // From here on an exec is reported, so the memory that is opened next cannot go stale unnoticed.
        let (address_space, sampling) = (
            self.kernel.maps.new_address_space(),
            self.bursts.sampling_of(target.pid, self.gpu.bursts.number()),
        );
        self.kernel.trace(target.pid, Process { address_space, sampling, ..Process::default() });
        Image::new(target, address_space, exits)
    }

    /// Describes the program that a process runs now, and puts probes on it.
    fn begin_program(&mut self, pid: Pid) -> Result<()> {
        let has_parent =
            self.running.get(&pid).is_some_and(|it| self.running.contains_key(&it.target.parent()));
        let Some(process) = self.running.get_mut(&pid) else { return Ok(()) };
        let (record, files) = &mut self.processes[process.ticker.process];
        (record.command, record.rank) = (process.target.command(), process.target.rank());
        // A fork whose parent is not watched shares nothing with the job.
        record.traits.is_fork = process.target.is_fork() && has_parent;
        // Each view holds a descriptor, and workers come by the thousand.
        let view = FileView::of(&process.target);
        let same = self.views.iter().find(|known| Some(&***known) == view.as_ref()).cloned();
        *files = same.or_else(|| view.map(Arc::new).inspect(|view| self.views.push(view.clone())));
        process.visible_gpus = process.target.visible_gpus();
        process.ticker.rank = record.rank.unwrap_or(0);
        process.may_have_new_children = true;
        self.next_stat = 0.0;
        // Events are on before the mappings are read, so that no library slips in between.
        self.publish_settings(pid);
        self.refresh_modules(pid);
        self.connect_runtimes(pid);
        self.probe_new_modules(pid)
    }

    pub(super) fn begin_after_exec(&mut self, pid: Pid) {
        let Some(mut process) = self.running.remove(&pid) else { return };
        process.blocks.clear(&mut self.tracks);
        // Two links on one function would count each call twice, so the old ones close first.
        process.image.links = Links::default();
        self.switchboards().into_iter().for_each(|board| drop(board.take(|owner, _| owner == pid)));
        self.forget_gpu_blocks(process.index());
        self.bursts.survivors.clear(process.index() as u32, self.steps.now());
        if let Ok(image) = self.new_image(&process.target) {
            process.image = image;
        }
        // Its user may read a monitor's recording, but not the memory of a setuid program.
        let is_private = self.settings.allotment.is_some() && process.target.is_private();
        self.running.insert(pid, process);
        if is_private {
            self.retire(pid, self.steps.now());
        } else if let Err(error) = self.begin_program(pid) {
            self.note(format!("{error}."));
        }
    }

    pub(super) fn switchboards(&self) -> [&Switchboard; 2] {
        [&self.switchboard, &self.gpu.bursts.switchboard]
    }

    pub(super) fn publish_settings(&mut self, pid: Pid) {
        let sampling = self.bursts.sampling_of(pid, self.gpu.bursts.number());
        let wants_output = matches!(self.settings.step_source, StepSource::Output(_));
        // The PID of one that has ended may be another's by now.
        let process = self.running.get(&pid).filter(|process| !process.target.has_ended());
        if process
            .is_some_and(|process| !self.kernel.trace(pid, process.image.settings(wants_output, sampling)))
        {
            self.note("the job has more processes than memtrace can trace; attach to a part of it.".into());
        }
    }

    pub(super) fn refresh_modules(&mut self, pid: Pid) {
        let Some(process) = self.running.get_mut(&pid).filter(|process| process.image.modules_changed) else {
            return;
        };
        process.image.modules_changed = false;
        let modules = self.catalogue.binaries.modules_of(&process.target);
        if modules.is_empty() {
            return;
        }
        let is_kept = |old: &Module| modules.iter().any(|new| (new.id, new.bias) == (old.id, old.bias));
        let code_was_unloaded = !process.image.modules.iter().all(is_kept);
        process.image.modules = modules;
        if code_was_unloaded {
            // Known stacks may now mean other code.
            process.image.address_space = self.kernel.maps.new_address_space();
            self.publish_settings(pid);
        }
    }

    fn connect_runtimes(&mut self, pid: Pid) {
        if self
            .running
            .get_mut(&pid)
            .is_some_and(|process| process.image.locate_thread_cache(&mut self.catalogue))
        {
            self.publish_settings(pid);
        }
        match self.running.get_mut(&pid).map(|process| process.image.connect_interpreter(&mut self.catalogue))
        {
            Some(Ok(true)) => self.publish_settings(pid),
            Some(Err(Unsupported(name))) => {
                self.note(format!(
                    "{name} is not CPython 3.8 to 3.14 with a GIL, so its stacks are native only."
                ));
            }
            _ => {}
        }
    }

    fn probe_new_modules(&mut self, pid: Pid) -> Result<()> {
        let is_in_gpu_burst = self.running.get(&pid).is_some_and(|it| self.is_in_gpu_burst(it));
        let Some(process) = self.running.get_mut(&pid) else { return Ok(()) };
        let exits = process.image.exits;
        let boards = [
            (Schedule::Bursts, &self.switchboard, self.bursts.since.is_none()),
            (Schedule::GpuBursts, &self.gpu.bursts.switchboard, is_in_gpu_burst),
        ];
        let outcomes = process.probe_new_modules(&mut self.catalogue, &mut self.kernel.attacher, boards);
        let is_ending = outcomes.iter().any(|(_, it)| it.is_err()) && process.target.is_ending();
        if process.image.exits != exits {
            self.abandon_burst();
            self.abandon_gpu_burst();
        }
        if is_ending {
            return Ok(());
        }
        for (module, outcome) in outcomes {
            let (entry, name) = (self.catalogue.entry(&module), &module.binary.name);
            self.steps.clock.has_source |=
                entry.plan.iter().any(|function| is_clock(function.row, &self.settings.step_source));
            if let Err(error) = outcome {
                bail!("cannot probe {name} in process {pid}: {error}; `memtrace doctor {pid}` may say why");
            }
        }
        Ok(())
    }

    pub(super) fn note_ended_processes(&mut self) {
        for process in self.running.values_mut().filter(|process| process.target.has_ended()) {
            process.ended_at_event.get_or_insert(self.events);
        }
    }

    pub(super) fn upkeep(&mut self, is_ring_empty: bool) {
        let now = self.steps.now();
        self.count_losses();
        self.last_upkeep = now;
        self.charge_strays();
        self.tend_gpus();
        self.follow_children(now, CHILD_AGE_SECONDS);
        // All events of a process are in once the ring has been empty, or has turned over, since its end.
        let is_complete = |event: u64| is_ring_empty || self.events - event > MOST_EVENTS_IN_RING;
        let ended =
            self.running.iter().filter(|(_, process)| process.ended_at_event.is_some_and(is_complete));
        ended.map(|(pid, _)| *pid).collect::<Vec<_>>().into_iter().for_each(|pid| self.retire(pid, now));
        for pid in self.running.keys().copied().collect::<Vec<_>>() {
            self.refresh_modules(pid);
            self.connect_runtimes(pid);
            if let Err(error) = self.probe_new_modules(pid) {
                self.note(format!("{error}."));
            }
        }
        if now - self.last_measurement >= MEASURE_EVERY_SECONDS {
            self.last_measurement = now;
            self.measure_processes();
            self.take_rounds();
        }
        if self.bursts.is_muted {
            self.note(
                "the job maps memory so often that some mappings went untraced, and their rates are too low."
                    .into(),
            );
        }
        self.kernel.flush_log();
    }

    pub(super) fn count_losses(&mut self) {
        let lost = self.cost.earlier_losses + self.kernel.counters.lost_events();
        if std::mem::replace(&mut self.quality.lost_events, lost) < lost {
            self.timeline.mark_loss(self.last_upkeep..self.steps.now());
        }
    }

    /// The children that are there at the attach belong to the job's first reading.
    pub(super) fn adopt_descendants(&mut self) {
        while self.settings.follow_children
            && self.running.values().any(|process| process.may_have_new_children)
        {
            self.follow_children(0.0, 0.0);
        }
    }

    fn follow_children(&mut self, now: f64, least_age: f64) {
        if !self.settings.follow_children {
            return;
        }
        let parents = self
            .running
            .values_mut()
            .filter_map(|it| std::mem::take(&mut it.may_have_new_children).then_some(&it.target));
        for child in parents.flat_map(Target::children).collect::<Vec<_>>() {
            if !self.running.contains_key(&child) {
                self.newborn.entry(child).or_insert(now);
            }
        }
        let grown: Vec<_> = self.newborn.extract_if(|_, seen| now - *seen >= least_age).collect();
        let mut grown: Vec<Target> =
            grown.into_iter().filter_map(|(pid, _)| Target::open(pid).ok()).collect();
        grown.sort_by_key(|target| target.pid);
        for target in grown {
            if let Err(error) = self.adopt(target, now) {
                self.note(format!("{error}."));
            }
        }
    }

    fn measure_processes(&mut self) {
        let allowed =
            MEASURE_FOR.mul_f64(self.settings.budget.map_or(1.0, |budget| (20.0 * budget).min(1.0)));
        self.look_at_survivors(Some(Instant::now() + allowed));
        let is_stat_due = self.last_measurement >= self.next_stat;
        if is_stat_due && self.settings.allotment.is_some() {
            self.next_stat = self.last_measurement + SHARED_STAT_EVERY_SECONDS;
        }
        let share = allowed / self.running.len().max(1) as u32;
        for Traced { target, ticker, blocks, image, cpu_seconds, .. } in self.running.values_mut() {
            if is_stat_due {
                *cpu_seconds = target.cpu_seconds().unwrap_or(*cpu_seconds);
            }
            let traits = &mut self.processes[ticker.process].0.traits;
            traits.has_interpreter |= image.interpreter.is_some();
            traits.is_loader_worker = traits.is_loader_worker
                || (is_stat_due && traits.has_interpreter && target.is_loader_worker());
            let deadline = Instant::now() + share;
            let in_time =
                |range: &_| (Instant::now() < deadline).then(|| image.memory.resident_bytes(range))?;
            blocks.measure_mappings(&mut self.tracks, in_time);
        }
    }

    pub(super) fn retire(&mut self, pid: Pid, now: f64) {
        let Some(mut process) = self.running.remove(&pid) else { return };
        self.kernel.stop_tracing(pid);
        self.cost.past_cpu_seconds += process.cpu_seconds - process.cpu_seconds_before;
        self.bursts.survivors.clear(process.index() as u32, now);
        let (record, _) = &mut self.processes[process.index()];
        (record.until, record.old_frees) = (Some(now), process.blocks.old_frees());
        self.close_gpu_books(process.index());
        if self.running.is_empty() && self.newborn.is_empty() {
            // The watch ends here, and what the job left behind is worth reporting.
            self.count_live_blocks(&process);
        } else {
            self.forget_gpu_blocks(process.index());
            process.blocks.clear(&mut self.tracks);
            self.tracks.forget_small(process.index() as u32);
        }
        for board in self.switchboards() {
            process.image.links.absorb(board.take(|owner, _| owner == pid));
        }
        self.switchboard.close_later(process.image.links);
    }
}
