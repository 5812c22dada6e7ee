//! One running process under watch: its probes, its code and its interpreter.

use std::io;
use std::sync::Arc;

use memtrace_ebpf::settings::{Process, Sampling};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Catalogue;
use super::suspicions::Suspicions;
use crate::blocks::{Blocks, RecentGrowth};
use crate::clock::{Lines, Ticker};
use crate::probes::links::{Attacher, Exits, Links};
use crate::probes::plan::{Plan, PlannedFunction};
use crate::probes::switchboard::{Group, Switchboard};
use crate::probes::table::{Role, Schedule};
use crate::series::MemoryKind;
use crate::stacks::python::{Interpreter, Unsupported};
use crate::stacks::store::StackId;
use crate::target::memory::Memory;
use crate::target::modules::{BinaryId, Module};
use crate::target::{Pid, Target};

pub struct Traced {
    pub target: Target,
    pub ticker: Ticker,
    pub blocks: Blocks,
    pub image: Image,
    /// Its stdout and stderr.
    pub output: [Lines; 2],
    pub visible_gpus: Option<String>,
    pub may_have_new_children: bool,
    /// How many events the watch had handled when it was first seen to have ended.
    pub ended_at_event: Option<u64>,
    pub has_forked: bool,
    pub cpu_seconds_before: f64,
    pub cpu_seconds: f64,
}

/// All that an exec makes void.
pub struct Image {
    /// Unlike `address_space`, it never changes.
    pub program: u64,
    pub memory: Arc<Memory>,
    pub suspicions: Suspicions,
    /// The pages whose first write has been counted.
    pub faulted_pages: FxHashSet<u64>,
    pub recent_growth: RecentGrowth,
    /// In the order of their addresses.
    pub modules: Vec<Module>,
    pub address_space: u64,
    pub modules_changed: bool,
    thread_cache_offset: u64,
    pub interpreter: Option<Interpreter>,
    pub python_stacks: FxHashMap<u64, StackId>,
    /// The stack that each thread has just sent a copy of.
    pub copied: FxHashMap<u32, StackId>,
    /// The kind of the mapping that each thread has just given up, for `mremap`.
    pub unmapped: FxHashMap<u32, MemoryKind>,
    pub exits: Exits,
    /// The probes that stay on. The switchboard has the allocators'.
    pub links: Links,
    /// The interpreter and pymalloc's functions, once its pools have grown.
    pub pool_probes: Option<(Module, Plan)>,
    pub resists_bursts: bool,
    probed: Vec<BinaryId>,
    skips_cuda: bool,
}

impl Image {
    pub fn new(target: &Target, address_space: u64, exits: Exits) -> io::Result<Self> {
        Ok(Self {
            program: address_space,
            memory: Arc::new(Memory::open(target.pid)?),
            suspicions: Suspicions::default(),
            faulted_pages: FxHashSet::default(),
            recent_growth: RecentGrowth::default(),
            modules: Vec::new(),
            address_space,
            modules_changed: true,
            thread_cache_offset: 0,
            interpreter: None,
            python_stacks: FxHashMap::default(),
            copied: FxHashMap::default(),
            unmapped: FxHashMap::default(),
            exits,
            links: Links::default(),
            pool_probes: None,
            resists_bursts: false,
            probed: Vec::new(),
            skips_cuda: false,
        })
    }

    pub fn settings(&self, wants_output: bool, sampling: Sampling) -> Process {
        let python = self.interpreter.as_ref().map(|interpreter| interpreter.walk).unwrap_or_default();
        Process {
            address_space: self.address_space,
            wants_output: wants_output.into(),
            account: 0,
            thread_cache_offset: self.thread_cache_offset,
            faults: self.suspicions.faults,
            sampling,
            python,
        }
    }

    fn attach(
        &self,
        (pid, module): (Pid, &Module),
        schedule: Schedule,
        catalogue: &Catalogue,
        attacher: &mut Attacher,
    ) -> io::Result<Links> {
        let is_meant = |function: &&PlannedFunction| {
            function.row.schedule() == schedule
                && !(self.skips_cuda && matches!(function.row.role, Role::Cuda(_)))
        };
        let functions = catalogue.functions(module.id).iter().filter(is_meant);
        attacher.attach_plan(functions, &module.binary.open_path(), pid, self.exits)
    }

    /// Each binary once.
    fn distinct_modules(&self) -> impl Iterator<Item = &Module> {
        let mut seen = FxHashSet::default();
        self.modules.iter().filter(move |module| seen.insert(module.id))
    }

    /// Locates glibc's thread cache once the loader has relocated it, and says whether it just did.
    pub fn locate_thread_cache(&mut self, catalogue: &mut Catalogue) -> bool {
        if self.thread_cache_offset != 0 {
            return false;
        }
        let offset = self.modules.iter().find_map(|module| {
            let word = catalogue.entry(module).plan.iter().find_map(|function| function.thread_cache_word)?;
            self.memory.read::<u64>(word.wrapping_add(module.bias))
        });
        self.thread_cache_offset = offset.unwrap_or(0);
        self.thread_cache_offset != 0
    }

    /// Connects to the interpreter once it has started, and says whether it just did.
    pub fn connect_interpreter(&mut self, catalogue: &mut Catalogue) -> Result<bool, Unsupported> {
        let modules = &self.modules;
        for module in modules.iter().filter(|_| self.interpreter.is_none()).collect::<Vec<_>>() {
            if let Some(runtime) = &catalogue.entry(module).python {
                let main = modules.iter().find(|module| module.is_main);
                self.interpreter =
                    runtime.as_ref().map_err(Clone::clone)?.connect(&self.memory, module.bias, main)?;
                if self.interpreter.is_some() {
                    return Ok(true);
                }
            }
        }
        Ok(false)
    }
}

impl Traced {
    pub fn index(&self) -> usize {
        self.ticker.process
    }

    /// By their index in the watch.
    pub fn memories(running: &FxHashMap<Pid, Self>) -> FxHashMap<u32, &Memory> {
        running.values().map(|process| (process.index() as u32, &*process.image.memory)).collect()
    }

    /// Probes the modules that have none yet, and returns them. Each board says whether its probes are on now.
    pub fn probe_new_modules(
        &mut self,
        catalogue: &mut Catalogue,
        attacher: &mut Attacher,
        boards: [(Schedule, &Switchboard, bool); 2],
    ) -> Vec<(Module, io::Result<()>)> {
        let (image, pid) = (&mut self.image, self.target.pid);
        let modules = &image.modules;
        // Go moves its stacks, and crashes on a return address that it does not know.
        if image.exits == Exits::ReturnProbes && modules.iter().any(|module| module.binary.is_go) {
            (image.exits, image.links) = (Exits::RetInstructions, Links::default());
            boards.iter().for_each(|(_, board, _)| drop(board.take(|owner, _| owner == pid)));
            image.probed.clear();
            // The next round puts the probes of its pools back.
            image.suspicions.has_probed_pools = false;
        }
        // CUDA does not work in a fork of a process that has used it, and perf links are slow to close.
        if image.probed.is_empty() && !attacher.uses_multi_links() {
            let has_driver = modules.iter().any(|module| module.binary.name.starts_with("libcuda.so"));
            image.skips_cuda = has_driver && self.target.is_fork();
        }
        let mut outcomes = Vec::new();
        for module in modules {
            if !image.probed.contains(&module.id) {
                image.probed.push(module.id);
                catalogue.entry(module);
                let lasting = image.attach((pid, module), Schedule::Always, catalogue, attacher);
                let mut outcome = lasting.map(|links| image.links.absorb(links));
                for (schedule, board, _) in boards.into_iter().filter(|(.., is_on)| *is_on) {
                    let links =
                        outcome.and_then(|()| image.attach((pid, module), schedule, catalogue, attacher));
                    outcome = links.map(|links| board.add(pid, Group::Releases, links));
                }
                outcomes.push((module.clone(), outcome));
            }
        }
        outcomes
    }

    pub fn probe_gpu_pools(
        &self,
        catalogue: &Catalogue,
        attacher: &mut Attacher,
        board: &Switchboard,
    ) -> io::Result<()> {
        let (image, pid) = (&self.image, self.target.pid);
        // The others will get theirs with the rest of their probes.
        for module in image.distinct_modules().filter(|module| image.probed.contains(&module.id)) {
            board.add(
                pid,
                Group::Releases,
                image.attach((pid, module), Schedule::GpuBursts, catalogue, attacher)?,
            );
        }
        Ok(())
    }

    /// Puts the probes of one burst on.
    pub fn probe_allocators(
        &self,
        with_objects: bool,
        catalogue: &Catalogue,
        attacher: &mut Attacher,
        switchboard: &Switchboard,
    ) -> io::Result<()> {
        let (image, pid) = (&self.image, self.target.pid);
        let has_go = image.modules.iter().any(|module| module.binary.is_go);
        let exits = if has_go { Exits::RetInstructions } else { image.exits };
        let modules = image.distinct_modules();
        let pools =
            image.pool_probes.iter().filter(|_| with_objects).map(|(module, plan)| (module, &plan[..]));
        for (module, plan) in modules.map(|module| (module, catalogue.functions(module.id))).chain(pools) {
            // Perf links close one after another, and a tail must not wait for its turn.
            let is_late =
                |function: &&PlannedFunction| function.row.releases() || !attacher.uses_multi_links();
            let (late, early): (Vec<_>, Vec<_>) =
                plan.iter().filter(|function| function.row.schedule() == Schedule::Bursts).partition(is_late);
            for (group, functions) in [(Group::Releases, late), (Group::Allocations, early)] {
                if !functions.is_empty() {
                    switchboard.add(
                        pid,
                        group,
                        attacher.attach_plan(functions, &module.binary.open_path(), pid, exits)?,
                    );
                }
            }
        }
        Ok(())
    }
}
