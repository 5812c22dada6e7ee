//! What is known about each binary, worked out once however many processes map it.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Mutex, Weak};

use memtrace_ebpf::recipe::flag;
use rustc_hash::FxHashMap;

use crate::elf::Stamp;
use crate::probes::plan::{Plan, PlannedFunction, plan};
use crate::series::MemoryKind;
use crate::stacks::python::{Runtime, Unsupported};
use crate::sync::{lock, turn_at_large_files};
use crate::target::Target;
use crate::target::modules::{Binaries, BinaryId, Module};

pub struct Entry {
    pub plan: Plan,
    pub python: Option<Result<Runtime, Unsupported>>,
}

/// All that an entry depends on: the file, its name, whether it is the program, and the chosen function.
type Key = (Stamp, String, bool, Option<String>);

/// A monitor's jobs mostly map the same libraries. A catalogue keeps its files open, so no inode here is reused.
static SHARED: Mutex<BTreeMap<Key, Weak<Entry>>> = Mutex::new(BTreeMap::new());

pub struct Catalogue {
    pub binaries: Binaries,
    /// The function that marks the steps, if the user named one.
    chosen: Option<String>,
    entries: FxHashMap<BinaryId, Arc<Entry>>,
}

impl Catalogue {
    pub fn new(chosen: Option<String>) -> Self {
        Self { binaries: Binaries::default(), chosen, entries: FxHashMap::default() }
    }

    pub fn prepare(&mut self, target: &Target, with_children: bool) {
        for module in self.binaries.modules_of(target) {
            let _turn = turn_at_large_files();
            self.entry(&module);
            // Later, it would hold up the first stack while the ring fills.
            module.binary.own_frame_index();
        }
        let children = if with_children { target.children() } else { Vec::new() };
        children
            .into_iter()
            .filter_map(|pid| Target::open(pid).ok())
            .for_each(|child| self.prepare(&child, true));
    }

    pub fn entry(&mut self, module: &Module) -> &Entry {
        self.entries.entry(module.id).or_insert_with(|| {
            let key = (module.binary.stamp, module.binary.name.clone(), module.is_main, self.chosen.clone());
            if let Some(entry) = lock(&SHARED).get(&key).and_then(Weak::upgrade) {
                return entry;
            }
            let entry = Entry { plan: plan(module, self.chosen.as_deref()), python: Runtime::find(module) };
            module.binary.release_pages();
            let (entry, mut shared) = (Arc::new(entry), lock(&SHARED));
            shared.retain(|_, entry| entry.strong_count() > 0);
            shared.insert(key, Arc::downgrade(&entry));
            entry
        })
    }

    pub fn functions(&self, binary: BinaryId) -> &[PlannedFunction] {
        self.entries.get(&binary).map_or(&[], |entry| &entry.plan)
    }

    pub fn heap_functions(&self, binary: BinaryId) -> impl Iterator<Item = &PlannedFunction> {
        self.functions(binary).iter().filter(|function| function.row.memory() == Some(MemoryKind::Heap))
    }

    /// Whether it holds a heap allocator whose blocks the census cannot tell apart.
    pub fn has_rival_heap(&self, binary: BinaryId) -> bool {
        self.heap_functions(binary).any(|function| !function.entry.recipe.has(flag::SIZE_HEADER))
    }

    pub fn runtime(&self, binary: BinaryId) -> Option<&Runtime> {
        self.entries.get(&binary)?.python.as_ref()?.as_ref().ok()
    }

    pub fn is_interpreter_loop(&self, binary: BinaryId, address: u64) -> bool {
        self.runtime(binary)
            .is_some_and(|runtime| runtime.loop_code.iter().any(|code| code.contains(&address)))
    }

    /// The code from inside which a step marker does not count.
    pub fn nesting_code(&self, binary: BinaryId) -> impl Iterator<Item = &Range<u64>> {
        self.functions(binary).iter().filter_map(|function| function.nested_under.as_ref())
    }
}
