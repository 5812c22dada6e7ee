//! Who is running, and what the programs remember about it.

use aya_ebpf::bindings::bpf_pidns_info;
use aya_ebpf::helpers::generated::bpf_get_ns_current_pid_tgid;
use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_ktime_get_ns};
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use bytemuck::Zeroable;
use memtrace_ebpf::event::{Call, Caller, CudaCall, Header};
use memtrace_ebpf::recipe::{Recipe, flag, layer};
use memtrace_ebpf::settings::{Process, counter};

use crate::hit::Hit;
use crate::thread_cache::ThreadCache;
use crate::{native_stack, python_stack, ring, task};

#[map]
static PROCESSES: HashMap<u32, Process> = HashMap::with_max_entries(4096, 0);

/// By the kernel's own thread id.
#[map]
static THREADS: HashMap<u32, Thread> = HashMap::with_max_entries(1 << 15, 0);

/// One stack in this many is timed.
const TIMING_SAMPLE: u64 = 61;
/// The stack of a mapping this large costs nothing beside its page faults, and may explain an OOM.
const NEVER_MUTED_BYTES: u64 = 16 << 20;

/// An allocator call that has begun and not yet returned.
#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub struct Pending {
    /// The slot of its return address, or zero if no call is pending.
    pub slot: u64,
    pub return_address: u64,
    /// The instruction at which it was seen to begin.
    pub entry: u64,
    pub size: u64,
    pub old_block: u64,
    pub out_pointer: u64,
    /// What the call was foreseen to return, or zero.
    pub forecast: u64,
    pub recipe: Recipe,
}

#[repr(C)]
#[derive(Clone, Copy, Zeroable)]
pub struct Thread {
    pub pending: [Pending; layer::COUNT],
    /// The address of the thread's control block (`pthread_self`).
    control_block: u64,
    pub main_stack_top: u64,
    /// The program break when the running `brk` call began.
    pub old_break: u64,
    /// Nonzero while a syscall owes user space a `SETTLE`.
    pub unmapping: u64,
    pub cache: ThreadCache,
    stacks_taken: u64,
    /// The burst in which its pending calls began.
    burst: u64,
    gpu_burst: u64,
    /// The pending call of the GPU's layer. It is too large for the programs' stack.
    pub cuda: CudaCall,
}

/// A process and thread id, as user space numbers them.
#[derive(Clone, Copy)]
pub struct Ids {
    pub pid: u32,
    pub tid: u32,
}

/// The account of the running process.
#[unsafe(no_mangle)]
#[inline(never)]
pub fn current_account() -> u32 {
    Ids::current().process().map_or(0, |process| process.account)
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper has no preconditions.
    unsafe { bpf_ktime_get_ns() }
}

impl Pending {
    /// An exception leaves a call without passing its exit. The next call then overwrites its return address.
    #[inline(always)]
    pub fn is_running(&self) -> bool {
        !self.recipe.has(flag::MAY_THROW) || task::return_address(self.slot) == self.return_address
    }

    /// An allocator calls or jumps to another. Any other pending call is one whose exit was missed.
    #[inline(always)]
    pub fn encloses(&self, entry: &Hit) -> bool {
        let slot = entry.return_slot();
        (slot < self.slot || (slot == self.slot && entry.registers.rip != self.entry)) && self.is_running()
    }

    #[inline(always)]
    pub fn clear(&mut self) {
        (self.slot, self.return_address) = (0, 0);
    }
}

impl Ids {
    #[inline(always)]
    pub fn current() -> Self {
        let (device, inode) = (kernel!(pid_namespace_device), kernel!(pid_namespace_inode));
        if inode == 0 {
            let both = bpf_get_current_pid_tgid();
            return Self { pid: (both >> 32) as u32, tid: both as u32 };
        }
        let mut ids = bpf_pidns_info { pid: 0, tgid: 0 };
        // SAFETY: the size is that of `ids`. A task of another namespace leaves it zero.
        unsafe { bpf_get_ns_current_pid_tgid(device, inode, &raw mut ids, 8) };
        Self { pid: ids.tgid, tid: ids.pid }
    }

    #[inline(always)]
    pub fn header(self, kind: u16, row: u16, detail: u32) -> Header {
        Header { kind, row, detail, pid: self.pid, tid: self.tid }
    }

    #[inline(always)]
    pub fn process(self) -> Option<&'static Process> {
        // SAFETY: the map is preallocated, so the memory stays valid even if the entry is replaced.
        unsafe { PROCESSES.get(self.pid) }
    }

    /// Whether it was traced until now.
    #[inline(always)]
    pub fn stop_tracing(self) -> bool {
        PROCESSES.remove(self.pid).is_ok()
    }
}

impl Thread {
    #[inline(always)]
    pub fn known() -> Option<&'static mut Self> {
        let thread = THREADS.get_ptr_mut(bpf_get_current_pid_tgid() as u32)?;
        // SAFETY: only its own thread uses an entry, and a thread runs one program at a time.
        Some(unsafe { &mut *thread })
    }

    /// The running thread's entry, made on first use if its process is traced.
    #[inline(always)]
    pub fn current() -> Option<&'static mut Self> {
        Self::known().or_else(|| {
            Self::add();
            Self::known()
        })
    }

    /// As `current`, without the calls whose exits were missed because their probes came off.
    #[inline(always)]
    pub fn in_burst(process: &Process) -> Option<&'static mut Self> {
        let thread = Self::current()?;
        if core::mem::replace(&mut thread.burst, process.sampling.burst) != thread.burst {
            for layer in [layer::HEAP, layer::PYTHON] {
                thread.pending[layer as usize].clear();
            }
        }
        let gpu = &mut thread.pending[layer::GPU as usize];
        if core::mem::replace(&mut thread.gpu_burst, process.sampling.gpu_burst) != thread.gpu_burst
            && gpu.recipe.has(flag::IN_GPU_BURSTS)
        {
            gpu.clear();
        }
        Some(thread)
    }

    #[inline(never)]
    fn add() {
        if Ids::current().process().is_none() {
            return;
        }
        // The whole chain of calls has 512 bytes of stack, which leaves no room for one of these.
        static BLANK: [u64; size_of::<Thread>() / 8] = [0; _];
        // SAFETY: it has the size and alignment of a `Thread`, and all zeroes are a valid one.
        let blank = unsafe { &*BLANK.as_ptr().cast::<Self>() };
        let _ = THREADS.insert(bpf_get_current_pid_tgid() as u32, blank, 0);
        match Self::known() {
            Some(thread) => {
                thread.main_stack_top = task::memory_word(kernel!(mm_start_stack));
            }
            None => ring::count(counter::LOST_EVENTS, 1),
        }
    }

    #[inline(always)]
    pub fn forget(kernel_tid: u32) {
        let _ = THREADS.remove(kernel_tid);
    }

    /// Whether to send a mapping or a page fault at this stack pointer. What an allocator maps is counted as
    /// the blocks that it hands out, unless bursts see only a few of those.
    #[inline(always)]
    pub fn reports_pages(&self, process: &Process, sp: u64, bytes: u64) -> bool {
        let is_inside = |call: &Pending| call.slot >= sp && call.is_running();
        if process.sampling.is_selective == 0 {
            !self.pending.iter().any(is_inside)
        } else {
            (process.sampling.is_muted == 0 || bytes >= NEVER_MUTED_BYTES)
                && !is_inside(&self.pending[layer::GPU as usize])
        }
    }

    #[inline(always)]
    pub fn control_block(&mut self) -> u64 {
        // It is zero until the loader has set the main thread up.
        if self.control_block == 0 {
            self.control_block = task::word(kernel!(task_fsbase));
        }
        self.control_block
    }

    /// Sends `call` with the thread's native and Python stacks.
    #[inline(always)]
    pub fn send_with_stacks(&mut self, process: &Process, mut call: Call, caller: &Caller) {
        self.add_stacks(process, &mut call, caller, counter::STACK_NANOSECONDS);
        ring::send(call);
    }

    #[inline(always)]
    pub fn add_stacks(&mut self, process: &Process, call: &mut Call, caller: &Caller, timer: u32) {
        self.stacks_taken = self.stacks_taken.wrapping_add(1);
        let start = if self.stacks_taken.is_multiple_of(TIMING_SAMPLE) { now() } else { 0 };
        call.header.detail = native_stack::identify_native_stack(&call.header, process, self, caller);
        call.python = python_stack::identify_python_stack(&call.header, process, self.control_block());
        if start != 0 {
            ring::count(timer, now().wrapping_sub(start).wrapping_mul(TIMING_SAMPLE));
        }
    }
}
