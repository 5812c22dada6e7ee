//! The kernel's own records of the running task.

use aya_ebpf::helpers::generated::bpf_get_current_task;
use memtrace_ebpf::PAGE;
use memtrace_ebpf::settings::Kernel;

use crate::read;

#[unsafe(no_mangle)]
// SAFETY: it is plain numbers.
pub static KERNEL: Kernel = unsafe { core::mem::zeroed() };

/// One field of `KERNEL`. A copy of it all would take much of the programs' stack.
macro_rules! kernel {
    ($field:ident) => {
        $crate::task::setting(&$crate::task::KERNEL.$field)
    };
}

#[inline(always)]
pub fn setting(field: &u64) -> u64 {
    // SAFETY: a read through a reference, volatile because the loader overwrites the static.
    unsafe { core::ptr::read_volatile(field) }
}

#[inline(always)]
pub fn word(offset: u64) -> u64 {
    // SAFETY: the helper has no preconditions.
    read::kernel_word(unsafe { bpf_get_current_task() }.wrapping_add(offset))
}

/// A word of its address space's record.
#[inline(always)]
pub fn memory_word(offset: u64) -> u64 {
    read::kernel_word(word(kernel!(task_mm)).wrapping_add(offset))
}

/// A word of the record that all threads of its process share.
#[inline(always)]
pub fn process_word(offset: u64) -> u64 {
    read::kernel_word(word(kernel!(task_signal)).wrapping_add(offset))
}

/// The return address in `slot`, also if another tracer's return probe has replaced it.
#[inline(always)]
pub fn return_address(slot: u64) -> u64 {
    let found = read::user_word(slot);
    // The kernel's trampoline begins a page.
    if !found.is_multiple_of(PAGE) {
        return found;
    }
    let innermost = read::kernel_word(word(kernel!(task_uprobes)).wrapping_add(kernel!(uprobes_returns)));
    if read::kernel_word(innermost.wrapping_add(kernel!(return_slot))) != slot {
        return found;
    }
    read::kernel_word(innermost.wrapping_add(kernel!(return_address)))
}
