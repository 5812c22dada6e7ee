//! What user space tells the kernel programs, and the counters that they keep.

use bytemuck::{Pod, Zeroable};

use crate::size_class;

/// Facts about the running kernel. Rust eBPF has no CO-RE, so offsets come from BTF at start.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Kernel {
    /// Our PID namespace, or zeroes in the initial one.
    pub pid_namespace_device: u64,
    pub pid_namespace_inode: u64,
    pub task_fsbase: u64,
    pub task_mm: u64,
    pub mm_brk: u64,
    pub mm_start_stack: u64,
    pub task_signal: u64,
    pub signal_live: u64,
    pub signal_oom_mm: u64,
    pub signal_maxrss: u64,
    pub task_uprobes: u64,
    pub uprobes_returns: u64,
    pub return_slot: u64,
    pub return_address: u64,
    /// Nonzero if several watches share the programs, and each has its own counters.
    pub has_accounts: u64,
}

/// One traced process.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct Process {
    /// Salts the keys of known stacks. It changes when code addresses change their meaning.
    pub address_space: u64,
    /// Nonzero to copy what the process writes to stdout and stderr.
    pub wants_output: u32,
    /// Whose counters it runs up.
    pub account: u32,
    /// Where glibc keeps its pointer to a thread's cache, from the thread's control block. Zero if unknown.
    pub thread_cache_offset: u64,
    pub python: PythonWalk,
    pub faults: Faults,
    pub sampling: Sampling,
}

/// Which allocations to send. All zeroes, while the allocators' probes stay on, mean every one.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Sampling {
    /// Changes when a burst begins or ends, which voids the calls that are pending.
    pub burst: u64,
    /// Nonzero if only `sizes` of the heap are wanted, and Python objects only with `wants_objects`.
    pub is_selective: u16,
    pub wants_objects: u16,
    /// Nonzero while even the stacks of page faults and of all but large mappings cost too much.
    pub is_muted: u32,
    pub sizes: size_class::Set,
    /// The number of the GPU's burst, from 1, or zero between two.
    pub gpu_burst: u64,
}

pub const MOST_STRETCHES: usize = 8;

/// Which page faults to send. Ranges are a start and an end.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Pod, Zeroable)]
pub struct Faults {
    /// Nonzero for writes to pages that are shared with a fork.
    pub copies: u64,
    /// First writes to these addresses.
    pub stretches: [[u64; 2]; MOST_STRETCHES],
    /// First writes by this code to what may be a pymalloc pool's header.
    pub pool_code: [u64; 2],
}

/// The most words of Python frames that the walk reads at once.
pub const WINDOW_WORDS: usize = 256;

/// How to get from a thread to its Python frames. All zeroes where there is no interpreter.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
pub struct PythonWalk {
    /// Where the thread's control block points to its table of thread-specific values.
    pub table_offset: u32,
    /// Where that table holds the thread state.
    pub state_offset: u32,
    /// Where the thread state points to its innermost frame, or to a `_PyCFrame`.
    pub frame_offset: u32,
    /// Where the `_PyCFrame` points to that frame, if `through_cframe` is set.
    pub cframe_offset: u32,
    pub through_cframe: u32,
    pub frame_bytes: u32,
    /// Positions within a frame, in words.
    pub previous_word: u16,
    pub code_word: u16,
    pub position_word: u16,
    pub kind_word: u16,
    /// The bits of the position word that hold the instruction pointer or index.
    pub position_mask: u64,
    /// How much to read before a frame. From 3.11 on its callers usually lie there, and one read gets many.
    pub bytes_before_frame: u64,
}

/// Indices into one account's part of the per-CPU array of counters.
pub mod counter {
    /// Events that did not fit in the ring, or whose thread did not fit in the thread table.
    pub const LOST_EVENTS: u32 = 0;
    pub const SELF_TEST_HITS: u32 = 1;
    /// Nanoseconds spent on identifying stacks, scaled up from a sample.
    pub const STACK_NANOSECONDS: u32 = 2;
    /// Hits of probes on emulated instructions, and of return probes.
    pub const TRAPS: u32 = 3;
    pub const STEPPED_TRAPS: u32 = 4;
    /// The last three stand again this much further on, for the probes of the GPU's bursts.
    pub const OF_GPU_BURSTS: u32 = 3;
    pub const COUNT: u32 = 8;
    /// The first is that of a lone watch, and of what belongs to no watch.
    pub const ACCOUNTS: u32 = 257;
}
