//! The probes on CUDA's driver and runtime, and on the hooks of PyTorch's cache.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::bpf_get_func_ip;
use aya_ebpf::macros::{uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use memtrace_ebpf::event::{CUDA_OUT_OF_MEMORY, CacheReport, Call, Caller, CudaCall, kind};
use memtrace_ebpf::recipe::{NO_ARGUMENT, flag, layer};
use memtrace_ebpf::settings::{Process, counter};

use crate::hit::{Exit, Hit};
use crate::thread::{Ids, Thread};
use crate::{read, ring, task};

const GPU: usize = layer::GPU as usize;
/// `c10::DeviceType::CUDA`. A `c10::Device` is this byte and then the index.
const CUDA_DEVICE: u8 = 1;

#[uprobe]
pub fn cuda_entry(context: ProbeContext) -> u32 {
    enter(&Hit::new(&context));
    0
}

/// As `call_session`.
#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe")]
pub fn cuda_session(context: *mut c_void) -> u32 {
    let hit = Hit::new(&ProbeContext::new(context));
    // SAFETY: the helper takes the program's context.
    if unsafe { bpf_get_func_ip(context) } == hit.registers.rip {
        return u32::from(enter(&hit) == Exit::NotNeeded);
    }
    leave_by_return(&hit);
    0
}

#[uretprobe]
pub fn cuda_return(context: RetProbeContext) -> u32 {
    leave_by_return(&Hit::new(&context));
    0
}

#[uprobe]
pub fn cuda_ret(context: ProbeContext) -> u32 {
    let hit = Hit::new(&context);
    ring::count(hit.counter(counter::STEPPED_TRAPS), 1);
    leave(&hit, hit.registers.rsp);
    0
}

#[inline(always)]
fn leave_by_return(hit: &Hit) {
    ring::count(hit.counter(counter::TRAPS), 1);
    leave(hit, hit.registers.rsp.wrapping_sub(8));
}

#[inline(always)]
fn enter(hit: &Hit) -> Exit {
    hit.count_trap();
    let (ids, recipe) = (Ids::current(), hit.recipe);
    let is_off = |process: &&Process| recipe.has(flag::IN_GPU_BURSTS) && process.sampling.gpu_burst == 0;
    let Some(process) = ids.process().filter(|process| !is_off(process)) else { return Exit::NotNeeded };
    let Some(thread) = Thread::in_burst(process) else { return Exit::NotNeeded };
    if recipe.has(flag::IS_CACHE_HOOK) {
        report(hit, ids, process, thread);
        return Exit::NotNeeded;
    }
    let (pending, slot) = (&mut thread.pending[GPU], hit.return_slot());
    if pending.encloses(hit) {
        return Exit::NotNeeded;
    }
    (pending.slot, pending.return_address) = (slot, task::return_address(slot));
    (pending.entry, pending.recipe) = (hit.registers.rip, recipe);
    let [first, second, third, fourth] = hit.arguments;
    thread.cuda.arguments = [first, second, third, fourth, hit.registers.r8];
    if recipe.has(flag::HAS_STACKED) {
        thread.cuda.stacked = [8, 16, 24].map(|offset| read::user_word(slot.wrapping_add(offset)));
    }
    if recipe.old_block != NO_ARGUMENT {
        // Once the call has run, another thread may already have been given its address.
        ring::send(ids.header(kind::CUDA_FREE_BEGINS, recipe.row.into(), 0));
    }
    Exit::Needed
}

/// The arguments from the size on are: size, allocated, reserved, device.
#[inline(always)]
fn report(hit: &Hit, ids: Ids, process: &Process, thread: &mut Thread) {
    let [first, second, third, fourth] = hit.arguments;
    let fifth = read::opaque(hit.registers.r8);
    let [address, size, allocated, reserved, device] = match hit.recipe.size {
        0 => [0, first, second, third, fourth],
        _ => [first, second, third, fourth, fifth],
    };
    // The hook also fires for tensors in shared memory.
    if device as u8 != CUDA_DEVICE {
        return;
    }
    let header = ids.header(kind::CACHE_REPORT, hit.recipe.row.into(), 0);
    let mut call = Call { header, address, size, python: 0 };
    if size as i64 >= 0 {
        let timer = hit.counter(counter::STACK_NANOSECONDS);
        thread.add_stacks(process, &mut call, &hit.caller_before_return(), timer);
    }
    ring::send(CacheReport { call, allocated, reserved, device: device >> 8 & 0xff });
}

/// `slot` is where the return address was.
#[inline(always)]
fn leave(hit: &Hit, slot: u64) {
    let ids = Ids::current();
    let (Some(thread), Some(process)) = (Thread::known(), ids.process()) else { return };
    let pending = &mut thread.pending[GPU];
    if pending.slot != slot {
        return;
    }
    let recipe = pending.recipe;
    let caller = Caller { ip: pending.return_address, sp: slot.wrapping_add(8), bp: hit.registers.rbp };
    pending.clear();
    let (status, cuda) = (u64::from(hit.result as u32), &mut thread.cuda);
    let pointer = |position: u8| (position != NO_ARGUMENT).then(|| cuda.arguments[usize::from(position) % 4]);
    let address = pointer(recipe.out_pointer).filter(|_| status == 0).map_or(0, read::user_word);
    if let Some(start) = pointer(recipe.count) {
        cuda.described = [read::user_word(start), read::user_word(start.wrapping_add(8))];
    }
    let header = ids.header(kind::CUDA_CALL, recipe.row.into(), 0);
    let mut call = Call { header, address, size: status, python: 0 };
    if recipe.size != NO_ARGUMENT && matches!(status, 0 | CUDA_OUT_OF_MEMORY) {
        thread.add_stacks(process, &mut call, &caller, hit.counter(counter::STACK_NANOSECONDS));
    }
    ring::send(CudaCall { call, ..thread.cuda });
}
