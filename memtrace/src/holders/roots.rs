//! Where a trail can end: what stays alive by itself.

use std::rc::Rc;

use rustc_hash::{FxHashMap, FxHashSet};

use super::index::Pointer;
use super::native::{self, Stack};
use super::python::{Local, Variable};
use super::terrain::Terrain;
use crate::series::Origin;
use crate::target::Pid;
use crate::target::modules::module_around;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Root {
    Local {
        local: Rc<Local>,
        is_lasting: bool,
    },
    /// By its file or its name.
    Module(Rc<str>),
    Class,
    /// By its address.
    Global(u64),
    Thread(Pid),
    /// The interpreter or an allocator, which is nothing that the user can change.
    Runtime,
}

impl Root {
    /// In the unit of the edges' costs. Of several holders, that which the user knows best wins.
    pub fn cost(&self) -> u32 {
        let by_author = |file: &str| if Origin::of_python(file) == Origin::User { 0 } else { 3 };
        match self {
            Self::Local { local, is_lasting } => by_author(&local.file) + if *is_lasting { 0 } else { 6 },
            Self::Module(file) => by_author(file),
            Self::Class => 1,
            Self::Global(_) => 30,
            Self::Thread(_) => 60,
            Self::Runtime => 90,
        }
    }

    pub fn is_python(&self) -> bool {
        matches!(self, Self::Local { .. } | Self::Module(_) | Self::Class)
    }
}

pub struct Roots {
    /// By their values.
    locals: FxHashMap<u64, Vec<(Pointer, Root)>>,
    stacks: Vec<Stack>,
}

impl Roots {
    /// A function that also ran at the `earlier` look counts as lasting.
    pub fn new(terrain: &Terrain, pid: Pid, mut stacks: Vec<Stack>, earlier: &[Variable]) -> Self {
        let mut locals: FxHashMap<u64, Vec<_>> = FxHashMap::default();
        if let Some(python) = terrain.python {
            let lasting: FxHashSet<_> = earlier.iter().map(|it| (it.slot, &*it.local)).collect();
            for Variable { local, slot, value } in python.variables() {
                let is_lasting = lasting.contains(&(slot, &*local));
                locals
                    .entry(value)
                    .or_default()
                    .push((Pointer { slot, value }, Root::Local { local, is_lasting }));
            }
            // What the interpreter has on its own stack is in passing, or left over.
            let threads = python.threads();
            let is_pythons = |stack: &&mut Stack| {
                stack.thread == pid || threads.iter().any(|it| stack.in_use.contains(it))
            };
            stacks.iter_mut().filter(is_pythons).for_each(|stack| stack.in_use = 0..0);
        }
        Self { locals, stacks }
    }

    pub fn locals_with(&self, value: u64) -> &[(Pointer, Root)] {
        self.locals.get(&value).map_or(&[], Vec::as_slice)
    }

    pub fn locals(&self) -> impl Iterator<Item = &(Pointer, Root)> {
        self.locals.values().flatten()
    }

    pub fn is_in_stack(&self, slot: u64) -> bool {
        self.stacks.iter().any(|stack| stack.whole.contains(&slot))
    }

    /// For a slot that is in no allocator's block.
    pub fn at(&self, terrain: &Terrain, slot: u64) -> Option<Root> {
        match module_around(terrain.pages.modules, slot) {
            Some(module) if native::is_runtime(module) => Some(Root::Runtime),
            Some(_) => Some(Root::Global(slot)),
            None => self
                .stacks
                .iter()
                .find(|stack| stack.in_use.contains(&slot))
                .map(|it| Root::Thread(it.thread)),
        }
    }
}
