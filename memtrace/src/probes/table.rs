//! Every function that memtrace probes. A new allocator is a few rows here.

use std::sync::LazyLock;

use memtrace_ebpf::recipe::{NO_ARGUMENT, Recipe, flag, layer};

use super::cuda::{self, Effect};
use crate::series::MemoryKind;

/// Where to look for a function.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Home {
    /// The C library or one of its rivals, under the rival's prefix too.
    Malloc,
    /// One rival, under its prefix.
    Rival(Rival),
    /// A rival that replaces `malloc` itself. The C++ library's own operators just call that.
    Replacement,
    /// Found in the running interpreter, in the order of these rows.
    Pymalloc,
    /// Any module that defines it: wheels rename their libraries.
    Anywhere,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Rival {
    Jemalloc,
    Tcmalloc,
    Mimalloc,
}

impl Rival {
    /// The rival that defines `symbol`, if that is its telltale, and the prefix of its functions.
    pub fn recognise(symbol: &str) -> Option<(Self, &str)> {
        if let Some(prefix) = symbol.strip_suffix("sdallocx") {
            Some((Self::Jemalloc, prefix))
        } else if symbol.ends_with("tc_malloc") {
            Some((Self::Tcmalloc, symbol.strip_suffix("malloc")?))
        } else {
            Some((
                Self::Mimalloc,
                symbol.strip_suffix("malloc_aligned").filter(|prefix| prefix.ends_with("mi_"))?,
            ))
        }
    }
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
    /// It gets an exit probe unless it frees at once.
    Allocator(MemoryKind),
    Cuda(Effect),
    /// It gets an entry probe only, so it may throw.
    StepMarker {
        clock: &'static str,
        /// A call from inside this function belongs to the step that is already running.
        nested_under: Option<Name>,
    },
}

/// When a probe is on.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Schedule {
    Always,
    /// The function is called so often that it falls under the budget.
    Bursts,
    GpuBursts,
}

#[derive(Clone, Copy)]
pub struct Row {
    pub name: Name,
    pub home: Home,
    pub role: Role,
    pub recipe: Recipe,
    /// It may end by jumping to `memset`.
    pub clears: bool,
    /// Programs call it so rarely that it may be the last to be let go.
    pub is_rare: bool,
    /// Its sizes and device addresses have 32 bits, as before CUDA 3.2.
    pub is_narrow: bool,
}

pub(super) const fn row(name: Name, home: Home, role: Role, layer: u8, flags: u16) -> Row {
    const NONE: u8 = NO_ARGUMENT;
    let recipe = Recipe { row: 0, layer, flags, size: NONE, count: NONE, old_block: NONE, out_pointer: NONE };
    Row { name, home, role, recipe, clears: false, is_rare: false, is_narrow: false }
}

const fn heap(home: Home, name: &'static str) -> Row {
    row(Name::Exact(name), home, Role::Allocator(MemoryKind::Heap), layer::HEAP, 0)
}

const fn libc(name: &'static str) -> Row {
    heap(Home::Malloc, name)
}

const fn free(home: Home, name: &'static str) -> Row {
    heap(home, name).frees(0).with(flag::FREES_AT_ONCE)
}

const fn new(name: &'static str) -> Row {
    heap(Home::Replacement, name).size(0).with(flag::MAY_THROW)
}

const fn pymalloc(name: &'static str) -> Row {
    row(
        Name::Exact(name),
        Home::Pymalloc,
        Role::Allocator(MemoryKind::Python),
        layer::PYTHON,
        flag::POOLED_ONLY,
    )
}

const JEMALLOC: Home = Home::Rival(Rival::Jemalloc);
const TCMALLOC: Home = Home::Rival(Rival::Tcmalloc);
const MIMALLOC: Home = Home::Rival(Rival::Mimalloc);

const fn marker(clock: &'static str, name: Name, nested_under: Option<Name>) -> Row {
    row(name, Home::Anywhere, Role::StepMarker { clock, nested_under }, 0, flag::MARKS_STEP)
}

pub static TABLE: LazyLock<Vec<Row>> = LazyLock::new(|| [HOST_ROWS, cuda::ROWS].concat());

/// Of several names for one address the first wins, so those that may throw precede other allocations.
const HOST_ROWS: &[Row] = &[
    free(Home::Malloc, "free"),
    free(JEMALLOC, "dallocx"),
    free(JEMALLOC, "sdallocx"),
    free(JEMALLOC, "free_sized"),
    free(JEMALLOC, "free_aligned_sized"),
    free(TCMALLOC, "free_sized"),
    free(MIMALLOC, "free_size"),
    free(MIMALLOC, "free_aligned"),
    free(MIMALLOC, "free_size_aligned"),
    free(Home::Replacement, "_ZdlPv"),
    free(Home::Replacement, "_ZdlPvm"),
    free(Home::Replacement, "_ZdlPvSt11align_val_t"),
    free(Home::Replacement, "_ZdlPvmSt11align_val_t"),
    free(Home::Replacement, "_ZdlPvRKSt9nothrow_t"),
    free(Home::Replacement, "_ZdlPvSt11align_val_tRKSt9nothrow_t"),
    free(Home::Replacement, "_ZdaPv"),
    free(Home::Replacement, "_ZdaPvm"),
    free(Home::Replacement, "_ZdaPvSt11align_val_t"),
    free(Home::Replacement, "_ZdaPvmSt11align_val_t"),
    free(Home::Replacement, "_ZdaPvRKSt9nothrow_t"),
    free(Home::Replacement, "_ZdaPvSt11align_val_tRKSt9nothrow_t"),
    new("_Znwm"),
    new("_ZnwmSt11align_val_t"),
    new("_ZnwmRKSt9nothrow_t"),
    new("_ZnwmSt11align_val_tRKSt9nothrow_t"),
    new("_Znam"),
    new("_ZnamSt11align_val_t"),
    new("_ZnamRKSt9nothrow_t"),
    new("_ZnamSt11align_val_tRKSt9nothrow_t"),
    libc("realloc").frees(0).size(1),
    libc("reallocarray").frees(0).count(1).size(2).rare(),
    libc("malloc").size(0).with(flag::USES_THREAD_CACHE),
    libc("calloc").count(0).size(1).clears(),
    libc("posix_memalign").stores_at(0).size(2).with(flag::RETURNS_STATUS),
    libc("aligned_alloc").size(1).rare(),
    libc("memalign").size(1).rare(),
    libc("valloc").size(0).rare(),
    libc("pvalloc").size(0).with(flag::WHOLE_PAGES).rare(),
    heap(JEMALLOC, "rallocx").frees(0).size(1),
    heap(JEMALLOC, "mallocx").size(0),
    heap(MIMALLOC, "realloc_aligned").frees(0).size(1),
    heap(MIMALLOC, "reallocn").frees(0).count(1).size(2),
    heap(MIMALLOC, "rezalloc").frees(0).size(1),
    heap(MIMALLOC, "recalloc").frees(0).count(1).size(2),
    heap(MIMALLOC, "zalloc").size(0),
    heap(MIMALLOC, "mallocn").count(0).size(1),
    heap(MIMALLOC, "malloc_small").size(0),
    heap(MIMALLOC, "malloc_aligned").size(0),
    heap(MIMALLOC, "zalloc_aligned").size(0),
    heap(MIMALLOC, "calloc_aligned").count(0).size(1),
    pymalloc("_PyObject_Free").frees(1).with(flag::FREES_AT_ONCE),
    pymalloc("_PyObject_Realloc").frees(1).size(2),
    pymalloc("_PyObject_Calloc").count(1).size(2).clears(),
    pymalloc("_PyObject_Malloc").size(1),
    marker("symbol", Name::Chosen, None),
    marker(
        "torch-backward",
        Name::Prefix("_ZN5torch8autograd6Engine7executeE"),
        Some(Name::Prefix("_ZN5torch8autograd6Engine11thread_mainE")),
    ),
    marker("tensorflow-session-run", Name::Exact("TF_SessionRun"), None),
    marker("tensorflow-session-run", Name::Prefix("_ZN10tensorflow21TF_SessionRunCallableE"), None),
];

impl Row {
    pub(super) const fn size(mut self, argument: u8) -> Self {
        self.recipe.size = argument;
        self
    }

    pub(super) const fn count(mut self, argument: u8) -> Self {
        self.recipe.count = argument;
        self
    }

    pub(super) const fn frees(mut self, argument: u8) -> Self {
        self.recipe.old_block = argument;
        self
    }

    pub(super) const fn stores_at(mut self, argument: u8) -> Self {
        self.recipe.out_pointer = argument;
        self
    }

    const fn clears(mut self) -> Self {
        self.clears = true;
        self
    }

    pub(super) const fn rare(mut self) -> Self {
        self.is_rare = true;
        self
    }

    pub(super) const fn narrow(mut self) -> Self {
        self.is_narrow = true;
        self.rare()
    }

    pub(super) const fn with(mut self, flags: u16) -> Self {
        self.recipe.flags |= flags;
        self
    }

    pub fn needs_exit(&self) -> bool {
        !self.recipe.has(flag::FREES_AT_ONCE | flag::MARKS_STEP | flag::IS_CACHE_HOOK)
    }

    pub fn schedule(&self) -> Schedule {
        match self.role {
            Role::Allocator(_) => Schedule::Bursts,
            _ if self.recipe.has(flag::IN_GPU_BURSTS) => Schedule::GpuBursts,
            _ => Schedule::Always,
        }
    }

    pub fn releases(&self) -> bool {
        self.recipe.old_block != NO_ARGUMENT
    }

    pub fn memory(&self) -> Option<MemoryKind> {
        match self.role {
            Role::Allocator(memory) => Some(memory),
            Role::Cuda(_) => Some(MemoryKind::Gpu),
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
