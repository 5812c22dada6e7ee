//! Page faults: the only sign of copy-on-write, and of growth in an allocator that has no symbols.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use memtrace_ebpf::PAGE;
use memtrace_ebpf::event::{Call, Caller, fault, kind};
use memtrace_ebpf::settings::Faults;

use crate::syscalls::Registers;
use crate::thread::{Ids, Thread};

const PRESENT: u64 = 1;
const WRITE: u64 = 2;
/// A new pymalloc pool is first written in its header.
const POOL_HEADER_BYTES: u64 = 48;

#[inline(always)]
fn is_within(range: &[u64; 2], address: u64) -> bool {
    address.wrapping_sub(range[0]) < range[1].wrapping_sub(range[0])
}

#[inline(always)]
fn wanted_as(faults: &Faults, address: u64, error: u64, caller: &Caller) -> Option<u16> {
    if error & PRESENT != 0 {
        (faults.copies != 0).then_some(fault::COPY)
    } else if faults.stretches.iter().any(|stretch| is_within(stretch, address)) {
        Some(fault::FRESH)
    } else {
        (address % PAGE < POOL_HEADER_BYTES && is_within(&faults.pool_code, caller.ip)).then_some(fault::POOL)
    }
}

#[raw_tracepoint(tracepoint = "page_fault_user")]
pub fn page_fault_user(context: RawTracePointContext) -> i32 {
    let (address, error) = (context.arg::<u64>(0), context.arg::<u64>(2));
    let ids = Ids::current();
    let Some(process) = ids.process().filter(|_| error & WRITE != 0) else { return 0 };
    let mut caller = Registers(context.arg(1)).caller();
    // The unwinder looks one byte before a return address, and this one is the instruction itself.
    caller.ip += 1;
    if let Some(row) = wanted_as(&process.faults, address, error, &caller)
        && let Some(thread) = Thread::in_burst(process)
        && thread.reports_pages(process, caller.sp, PAGE)
    {
        let call = Call { header: ids.header(kind::FAULT, row, 0), address, size: PAGE, python: 0 };
        thread.send_with_stacks(process, call, &caller);
    }
    0
}
