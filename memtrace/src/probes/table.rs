//! Every function that memtrace probes. A new allocator is a few rows here.

use memtrace_ebpf::recipe::{NO_ARGUMENT, Recipe, flag, layer};

use crate::series::MemoryKind;

/// Where to look for a function.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Home {
    /// The C library, or a program that is linked with it statically.
    CLibrary,
    /// Any module that defines it: wheels rename their libraries.
    Anywhere,
}

#[derive(Clone, Copy)]
pub enum Name {
    Exact(&'static str),
    /// The start of a mangled name, whose parameters change between releases.
    Prefix(&'static str),
    /// What `--step-on symbol:` names.
    Chosen,
}

#[derive(Clone, Copy)]
pub enum Role {
    /// It gets an exit probe unless it frees at once, so it must never throw.
    Allocator(MemoryKind),
    /// It gets an entry probe only, so it may throw.
    StepMarker {
        clock: &'static str,
        /// A call from inside this function belongs to the step that is already running.
        nested_under: Option<Name>,
    },
}

#[derive(Clone, Copy)]
pub struct Row {
    pub name: Name,
    pub home: Home,
    pub role: Role,
    pub recipe: Recipe,
    /// It may end by jumping to `memset`.
    pub clears: bool,
}

const fn row(name: Name, home: Home, role: Role, layer: u8, flags: u8) -> Row {
    const NONE: u8 = NO_ARGUMENT;
    let recipe = Recipe { row: 0, layer, flags, size: NONE, count: NONE, old_block: NONE, out_pointer: NONE };
    Row { name, home, role, recipe, clears: false }
}

const fn libc(name: &'static str) -> Row {
    row(Name::Exact(name), Home::CLibrary, Role::Allocator(MemoryKind::Heap), layer::HEAP, 0)
}

const fn cuda(name: &'static str) -> Row {
    row(Name::Exact(name), Home::Anywhere, Role::Allocator(MemoryKind::Gpu), layer::GPU, flag::RETURNS_STATUS)
}

const fn marker(clock: &'static str, name: Name, nested_under: Option<Name>) -> Row {
    row(name, Home::Anywhere, Role::StepMarker { clock, nested_under }, 0, flag::MARKS_STEP)
}

pub const TABLE: &[Row] = &[
    libc("free").frees(0).with(flag::FREES_AT_ONCE),
    libc("realloc").frees(0).size(1),
    libc("reallocarray").frees(0).count(1).size(2),
    libc("malloc").size(0).with(flag::USES_THREAD_CACHE),
    libc("calloc").count(0).size(1).clears(),
    libc("posix_memalign").stores_at(0).size(2).with(flag::RETURNS_STATUS),
    libc("aligned_alloc").size(1),
    libc("memalign").size(1),
    libc("valloc").size(0),
    libc("pvalloc").size(0).with(flag::WHOLE_PAGES),
    cuda("cudaFree").frees(0),
    cuda("cudaMalloc").stores_at(0).size(1),
    marker(
        "torch-backward",
        Name::Prefix("_ZN5torch8autograd6Engine7executeE"),
        Some(Name::Prefix("_ZN5torch8autograd6Engine11thread_mainE")),
    ),
    marker("tensorflow-session-run", Name::Exact("TF_SessionRun"), None),
    marker("tensorflow-session-run", Name::Prefix("_ZN10tensorflow21TF_SessionRunCallableE"), None),
    marker("symbol", Name::Chosen, None),
];

impl Row {
    const fn size(mut self, argument: u8) -> Self {
        self.recipe.size = argument;
        self
    }

    const fn count(mut self, argument: u8) -> Self {
        self.recipe.count = argument;
        self
    }

    const fn frees(mut self, argument: u8) -> Self {
        self.recipe.old_block = argument;
        self
    }

    const fn stores_at(mut self, argument: u8) -> Self {
        self.recipe.out_pointer = argument;
        self
    }

    const fn clears(mut self) -> Self {
        self.clears = true;
        self
    }

    const fn with(mut self, flags: u8) -> Self {
        self.recipe.flags |= flags;
        self
    }

    pub fn needs_exit(&self) -> bool {
        !self.recipe.has(flag::FREES_AT_ONCE | flag::MARKS_STEP)
    }

    pub fn memory(&self) -> Option<MemoryKind> {
        match self.role {
            Role::Allocator(memory) => Some(memory),
            Role::StepMarker { .. } => None,
        }
    }
}

impl Name {
    pub fn matches(self, symbol: &str) -> bool {
        match self {
            Self::Exact(name) => symbol == name,
            Self::Prefix(start) => symbol.starts_with(start) && !symbol.contains('.'),
            Self::Chosen => false,
        }
    }
}
