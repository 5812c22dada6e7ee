//! The probes on the host's allocators and on step markers. The same few programs serve all their rows.

use core::ffi::c_void;

use aya_ebpf::helpers::generated::bpf_get_func_ip;
use aya_ebpf::macros::{uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use memtrace_ebpf::event::{Call, Caller, Release, kind};
use memtrace_ebpf::recipe::{LARGEST_POOLED, Recipe, flag, layer};
use memtrace_ebpf::settings::{Sampling, counter};
use memtrace_ebpf::{PAGE, size_class};

use crate::hit::{Exit, Hit};
use crate::thread::{self, Ids, Pending, Thread};
use crate::{read, ring, task};

impl Hit {
    #[inline(always)]
    fn size(&self) -> u64 {
        let (size, count) = (self.argument(self.recipe.size, 0), self.argument(self.recipe.count, 1));
        if self.recipe.has(flag::WHOLE_PAGES) {
            size.wrapping_add(PAGE - 1) & !(PAGE - 1)
        } else if count > 1 && size > read::opaque(u64::MAX / count) {
            // An overflow must not look like `realloc(block, 0)`, which frees.
            u64::MAX
        } else {
            size.wrapping_mul(count)
        }
    }

    #[inline(always)]
    fn send_release(&self, kind: u16, address: u64) {
        let has_header = self.recipe.has(flag::SIZE_HEADER);
        let size = if has_header { read::user_word(address.wrapping_sub(8)) & !0xf } else { 0 };
        let header = Ids::current().header(kind, self.recipe.row.into(), size.min(u32::MAX.into()) as u32);
        ring::send(Release { header, address });
    }
}

#[inline(always)]
fn is_wanted(sampling: &Sampling, recipe: Recipe, size: u64) -> bool {
    match recipe.layer {
        _ if sampling.is_selective == 0 => true,
        layer::HEAP => sampling.sizes.contains(read::opaque(size_class::of_request(size) as u64) as usize),
        _ => sampling.wants_objects != 0,
    }
}

#[uprobe]
pub fn call_entry(context: ProbeContext) -> u32 {
    enter(&Hit::new(&context), false);
    0
}

/// Runs at the entry, and at the return too unless it answers 1 at the entry (Linux 6.13).
/// `#[uprobe]` would discard that answer.
#[unsafe(no_mangle)]
#[unsafe(link_section = "uprobe")]
pub fn call_session(context: *mut c_void) -> u32 {
    let hit = Hit::new(&ProbeContext::new(context));
    // SAFETY: the helper takes the program's context.
    if unsafe { bpf_get_func_ip(context) } == hit.registers.rip {
        return u32::from(enter(&hit, true) == Exit::NotNeeded);
    }
    ring::count(counter::TRAPS, 1);
    end_call(&hit, &hit.caller_after_return());
    0
}

#[inline(always)]
fn enter(hit: &Hit, may_skip_exit: bool) -> Exit {
    hit.count_trap();
    let old_block = hit.argument(hit.recipe.old_block, 0);
    let size = hit.size();
    let goes_to_malloc = hit.recipe.has(flag::POOLED_ONLY) && size.wrapping_sub(1) >= LARGEST_POOLED;
    if hit.recipe.has(flag::FREES_AT_ONCE) || goes_to_malloc {
        if old_block != 0 {
            hit.send_release(kind::FREE, old_block);
        }
        return Exit::NotNeeded;
    }
    let ids = Ids::current();
    let Some(process) = ids.process() else { return Exit::NotNeeded };
    let is_allocation = !hit.recipe.has(flag::MARKS_STEP);
    if may_skip_exit && is_allocation && old_block == 0 && !is_wanted(&process.sampling, hit.recipe, size) {
        return Exit::NotNeeded;
    }
    let Some(thread) = Thread::in_burst(process) else { return Exit::NotNeeded };
    let (kind, address, size) = if !is_allocation {
        (kind::STEP, 0, thread::now())
    } else {
        let pending = &thread.pending[usize::from(hit.recipe.layer) % layer::COUNT];
        if pending.encloses(hit) {
            return Exit::NotNeeded;
        }
        let mut forecast = 0;
        if may_skip_exit && hit.recipe.has(flag::USES_THREAD_CACHE) && process.thread_cache_offset != 0 {
            let variable = thread.control_block().wrapping_add(process.thread_cache_offset);
            forecast = thread.cache.forecast(variable, size);
        }
        if forecast == 0 || !thread.cache.is_trusted() {
            begin_call(hit, thread, &process.sampling, size, forecast);
            return Exit::Needed;
        }
        (kind::ALLOCATE, forecast, size)
    };
    let call = Call { header: ids.header(kind, hit.recipe.row.into(), 0), address, size, python: 0 };
    thread.send_with_stacks(process, call, &hit.caller_before_return());
    Exit::NotNeeded
}

#[inline(always)]
fn begin_call(hit: &Hit, thread: &mut Thread, sampling: &Sampling, size: u64, forecast: u64) {
    let (recipe, slot) = (hit.recipe, hit.return_slot());
    let missed = &thread.pending[usize::from(recipe.layer) % layer::COUNT];
    if missed.slot != 0 && missed.old_block != 0 {
        // Taking its release as done can miss a block, but not invent a leak.
        ring::send(Ids::current().header(kind::SETTLE, 0, 1));
    }
    // Only in bursts is a stack ever taken inside a call of the heap layer.
    let is_needed =
        recipe.layer != layer::HEAP || recipe.has(flag::EXITS_BY_RET) || sampling.is_selective != 0;
    let return_address = if is_needed { task::return_address(slot) } else { 0 };
    let (old_block, out_pointer) = (hit.argument(recipe.old_block, 0), hit.argument(recipe.out_pointer, 0));
    thread.pending[usize::from(recipe.layer) % layer::COUNT] = Pending {
        slot,
        return_address,
        entry: hit.registers.rip,
        size,
        old_block,
        out_pointer,
        forecast,
        recipe,
    };
    if old_block != 0 {
        // Once the call has run, another thread may already have been given this address.
        hit.send_release(kind::FREE_BEGINS, old_block);
    }
}

#[uretprobe]
pub fn call_return(context: RetProbeContext) -> u32 {
    let hit = Hit::new(&context);
    ring::count(counter::TRAPS, 1);
    end_call(&hit, &hit.caller_after_return());
    0
}

/// Sits on each `ret` instruction, where return probes are unsafe.
#[uprobe]
pub fn call_ret(context: ProbeContext) -> u32 {
    let hit = Hit::new(&context);
    ring::count(counter::STEPPED_TRAPS, 1);
    let Some(thread) = Thread::known() else { return 0 };
    let pending = &thread.pending[usize::from(hit.recipe.layer) % layer::COUNT];
    // Functions share their tails, so this may be the end of one that has a return probe.
    if pending.recipe.has(flag::EXITS_BY_RET) {
        let (ip, sp) = (pending.return_address, hit.registers.rsp.wrapping_add(8));
        end_call(&hit, &Caller { ip, sp, bp: hit.registers.rbp });
    }
    0
}

#[inline(always)]
fn end_call(hit: &Hit, caller: &Caller) {
    let Some(thread) = Thread::known() else { return };
    let pending = &mut thread.pending[usize::from(hit.recipe.layer) % layer::COUNT];
    if pending.slot != caller.sp.wrapping_sub(8) {
        return;
    }
    pending.clear();
    let Pending { size, old_block, out_pointer, forecast, recipe, .. } = *pending;
    let result = if hit.recipe.has(flag::BEFORE_MEMSET) { hit.arguments[0] } else { hit.result };
    if forecast != 0 {
        thread.cache.check(forecast, result);
    }
    let (succeeded, address) = if !recipe.has(flag::RETURNS_STATUS) {
        (result != 0 || size == 0, result)
    } else if result as u32 == 0 && out_pointer != 0 {
        (true, read::user_word(out_pointer))
    } else {
        (result as u32 == 0, 0)
    };
    let ids = Ids::current();
    if old_block != 0 {
        ring::send(ids.header(kind::SETTLE, recipe.row.into(), succeeded.into()));
    }
    if address != 0
        && let Some(process) = ids.process()
        && is_wanted(&process.sampling, recipe, size)
    {
        let header = ids.header(kind::ALLOCATE, recipe.row.into(), 0);
        thread.send_with_stacks(process, Call { header, address, size, python: 0 }, caller);
    }
}

/// Counts its hits, for memtrace to try the kernel's features on itself.
#[uprobe]
pub fn self_test(_: ProbeContext) -> u32 {
    ring::count(counter::SELF_TEST_HITS, 1);
    0
}

#[uretprobe]
pub fn self_test_return(_: RetProbeContext) -> u32 {
    ring::count(counter::SELF_TEST_HITS, 1);
    0
}
