//! The records in the ring. One ring serves all CPUs, so their order is the order of what happened:
//! a release is sent before the allocator gets the block back, and an allocation after it has returned.

use bytemuck::{Pod, Zeroable};

pub const RING_BYTES: u32 = 32 << 20;

/// The values of [`Header::kind`], each with its record and the meaning of [`Header::detail`].
pub mod kind {
    /// [`Call`](super::Call); the native stack.
    pub const ALLOCATE: u16 = 1;
    /// [`Release`](super::Release); the block's size by its header, or zero.
    pub const FREE: u16 = 2;
    /// As `FREE`, but the call may yet fail. `SETTLE` follows.
    pub const FREE_BEGINS: u16 = 3;
    /// [`Header`](super::Header); nonzero if the thread's last release took place.
    pub const SETTLE: u16 = 4;
    /// [`Call`](super::Call), whose row is a [`mapping`](super::mapping); the native stack.
    pub const MAP: u16 = 5;
    /// [`Range`](super::Range), whose row is `BREAK` for `brk`. `SETTLE` follows.
    pub const UNMAP_BEGINS: u16 = 6;
    /// [`Call`](super::Call), whose size is the monotonic time; the native stack.
    pub const STEP: u16 = 7;
    /// [`Output`](super::Output), whose row is the descriptor; the length of the text that follows.
    pub const OUTPUT: u16 = 8;
    /// [`StackCopy`](super::StackCopy); the length of the bytes that follow.
    pub const STACK_COPY: u16 = 9;
    /// [`PythonStack`](super::PythonStack); the number of frames.
    pub const PYTHON_STACK: u16 = 10;
    /// [`Header`](super::Header): the thread has started a thread or a process.
    pub const FORK: u16 = 11;
    /// [`Header`](super::Header): the process runs a new program, and is silent until it is set up again.
    pub const EXEC: u16 = 12;
    /// [`Header`](super::Header): the process has mapped code from a file.
    pub const CODE_MAPPED: u16 = 13;
    /// [`Call`](super::Call), whose row is a [`fault`](super::fault); the native stack.
    pub const FAULT: u16 = 14;
    /// [`CudaCall`](super::CudaCall); the native stack, if it has allocated or found no memory.
    pub const CUDA_CALL: u16 = 15;
    /// [`Header`](super::Header): a CUDA call that may give up addresses has begun.
    pub const CUDA_FREE_BEGINS: u16 = 16;
    /// [`CacheReport`](super::CacheReport); the native stack, unless it is of a release.
    pub const CACHE_REPORT: u16 = 17;
    /// [`Header`](super::Header): the kernel has killed the process for want of memory; its peak of resident pages.
    pub const OOM_KILLED: u16 = 18;
}

/// The rows of a `FAULT` event, as in [`Faults`](crate::settings::Faults).
pub mod fault {
    pub const COPY: u16 = 0;
    pub const FRESH: u16 = 1;
    pub const POOL: u16 = 2;
}

/// The rows of a `MAP` event.
pub mod mapping {
    pub const PRIVATE: u16 = 0;
    pub const SHARED: u16 = 1;
    pub const FILE: u16 = 2;
    /// By `mremap`: of the same kind as the range that it replaces.
    pub const MOVED: u16 = 3;
    pub const BREAK: u16 = 4;
    /// Private, for a thread's stack.
    pub const STACK: u16 = 5;
    /// Private, and not yet to be touched.
    pub const RESERVED: u16 = 6;
}

/// No native stack has this number.
pub const NO_STACK: u32 = 0;
/// In place of a native stack: it is the copy that this thread has just sent.
pub const COPIED_STACK: u32 = u32::MAX;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Header {
    pub kind: u16,
    pub row: u16,
    pub detail: u32,
    pub pid: u32,
    pub tid: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Call {
    pub header: Header,
    pub address: u64,
    pub size: u64,
    /// The hash of the Python frames, or zero if there are none.
    pub python: u64,
}

/// The driver's and the runtime's status for want of memory.
pub const CUDA_OUT_OF_MEMORY: u64 = 2;

/// A CUDA call that has returned. The probe table says what its words mean.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CudaCall {
    /// Its address is what the call has stored at its out pointer, and its size the status.
    pub call: Call,
    pub arguments: [u64; 5],
    /// The first words of a structure that was passed on the stack.
    pub stacked: [u64; 3],
    /// The first words at the recipe's `count` argument.
    pub described: [u64; 2],
}

/// A word from PyTorch's cache on one of its CUDA devices.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct CacheReport {
    /// Its size is negative for a release. A refusal has no address.
    pub call: Call,
    pub allocated: u64,
    pub reserved: u64,
    pub device: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Release {
    pub header: Header,
    pub address: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Range {
    pub header: Header,
    pub address: u64,
    pub size: u64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Output {
    pub header: Header,
    pub nanoseconds: u64,
}

/// Where a call came from: the caller's registers.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct Caller {
    pub ip: u64,
    pub sp: u64,
    pub bp: u64,
}

/// Precedes the pages of a stack, from the one that holds the stack pointer. Unreadable pages are zeroes.
/// It comes without pages when the ring is crowded.
#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct StackCopy {
    pub header: Header,
    pub caller: Caller,
    /// The root of the tree in which the probe looked for this stack.
    pub root_key: u64,
    /// The slot where a pending return probe has replaced a return address, or zero; and that address.
    pub hidden_slot: u64,
    pub hidden_return: u64,
}

pub const MAX_PYTHON_FRAMES: usize = 128;

#[repr(C)]
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
pub struct PythonFrame {
    pub code: u64,
    pub position: u64,
    /// The word that tells whether native code called this frame.
    pub kind: u64,
}

/// Sent once for each hash, innermost frame first.
#[repr(C)]
#[derive(Clone, Copy, Pod, Zeroable)]
pub struct PythonStack {
    pub header: Header,
    pub hash: u64,
    pub frames: [PythonFrame; MAX_PYTHON_FRAMES],
}
