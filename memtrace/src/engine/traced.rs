//! One running process under watch: its probes, its code and its interpreter.

use std::io;
use std::sync::Arc;

use memtrace_ebpf::settings::Process;
use rustc_hash::{FxHashMap, FxHashSet};

use super::Catalogue;
use super::survey::Suspicions;
use crate::blocks::Blocks;
use crate::clock::{Lines, Ticker};
use crate::probes::links::{Attacher, Exits, Links};
use crate::series::MemoryKind;
use crate::stacks::python::{Interpreter, Unsupported};
use crate::stacks::store::StackId;
use crate::stacks::unwind::Unwinder;
use crate::target::Target;
use crate::target::memory::Memory;
use crate::target::modules::{BinaryId, Module};

pub struct Traced {
    pub target: Target,
    pub ticker: Ticker,
    pub blocks: Blocks,
    pub image: Image,
    /// Its stdout and stderr.
    pub output: [Lines; 2],
    pub may_have_new_children: bool,
    /// How many events the watch had handled when it was first seen to have ended.
    pub ended_at_event: Option<u64>,
    /// Probes hit so far.
    pub traps: u64,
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
    pub unwinder: Unwinder,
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
    pub links: Links,
    probed: Vec<BinaryId>,
}

impl Image {
    pub fn new(target: &Target, address_space: u64, exits: Exits) -> io::Result<Self> {
        Ok(Self {
            program: address_space,
            memory: Arc::new(Memory::open(target.pid)?),
            suspicions: Suspicions::default(),
            faulted_pages: FxHashSet::default(),
            unwinder: Unwinder::default(),
            address_space,
            modules_changed: true,
            thread_cache_offset: 0,
            interpreter: None,
            python_stacks: FxHashMap::default(),
            copied: FxHashMap::default(),
            unmapped: FxHashMap::default(),
            exits,
            links: Links::default(),
            probed: Vec::new(),
        })
    }

    pub fn settings(&self, wants_output: bool) -> Process {
        let python = self.interpreter.as_ref().map(|interpreter| interpreter.walk).unwrap_or_default();
        Process {
            address_space: self.address_space,
            wants_output: wants_output.into(),
            thread_cache_offset: self.thread_cache_offset,
            faults: self.suspicions.faults,
            python,
        }
    }

    /// Locates glibc's thread cache once the loader has relocated it, and says whether it just did.
    pub fn locate_thread_cache(&mut self, catalogue: &mut Catalogue) -> bool {
        if self.thread_cache_offset != 0 {
            return false;
        }
        let offset = self.unwinder.modules().iter().find_map(|module| {
            let word = catalogue.entry(module).plan.iter().find_map(|function| function.thread_cache_word)?;
            self.memory.read::<u64>(word.wrapping_add(module.bias))
        });
        self.thread_cache_offset = offset.unwrap_or(0);
        self.thread_cache_offset != 0
    }

    /// Connects to the interpreter once it has started, and says whether it just did.
    pub fn connect_interpreter(&mut self, catalogue: &mut Catalogue) -> Result<bool, Unsupported> {
        let modules = self.unwinder.modules();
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

    /// Probes the modules that have none yet, and returns them.
    pub fn probe_new_modules(
        &mut self,
        catalogue: &mut Catalogue,
        attacher: &mut Attacher,
    ) -> Vec<(Module, io::Result<()>)> {
        let image = &mut self.image;
        let modules = image.unwinder.modules();
        // Go moves its stacks, and crashes on a return address that it does not know.
        if image.exits == Exits::ReturnProbes && modules.iter().any(|module| module.binary.is_go) {
            (image.exits, image.links) = (Exits::RetInstructions, Links::default());
            image.probed.clear();
        }
        let mut outcomes = Vec::new();
        for module in modules {
            if !image.probed.contains(&module.id) {
                image.probed.push(module.id);
                let plan = &catalogue.entry(module).plan;
                let links =
                    attacher.attach_plan(plan, &module.binary.open_path(), self.target.pid, image.exits);
                outcomes.push((module.clone(), links.map(|links| image.links.absorb(links))));
            }
        }
        outcomes
    }
}
