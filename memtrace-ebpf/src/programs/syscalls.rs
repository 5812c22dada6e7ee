//! The mapping syscalls. Every syscall on the machine passes here, so strangers leave early.

use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use memtrace_ebpf::PAGE;
use memtrace_ebpf::event::{Call, Caller, Range, kind, mapping};
use memtrace_ebpf::settings::Process;

use crate::thread::{Ids, Thread};
use crate::{output, read, ring, task};

const WRITE: u64 = 1;
const MMAP: u64 = 9;
const MUNMAP: u64 = 11;
const BRK: u64 = 12;
const WRITEV: u64 = 20;
const MREMAP: u64 = 25;

const PROT_WRITE: u64 = 2;
const PROT_EXEC: u64 = 4;
const MAP_SHARED: u64 = 1;
const MAP_ANONYMOUS: u64 = 0x20;
const MAP_STACK: u64 = 0x2_0000;
const MREMAP_DONTUNMAP: u64 = 4;
const LOWEST_ERROR: u64 = -4095i64 as u64;

/// The address of the registers that the kernel saved on entry from user space.
#[derive(Clone, Copy)]
pub struct Registers(pub u64);

macro_rules! register {
    ($registers:expr, $name:ident) => {
        read::kernel_word($registers.0 + core::mem::offset_of!(aya_ebpf::bindings::pt_regs, $name) as u64)
    };
}

impl Registers {
    #[inline(always)]
    pub fn caller(self) -> Caller {
        Caller { ip: register!(self, rip), sp: register!(self, rsp), bp: register!(self, rbp) }
    }
}

#[inline(always)]
fn whole_pages(bytes: u64) -> u64 {
    bytes.wrapping_add(PAGE - 1) & !(PAGE - 1)
}

#[raw_tracepoint(tracepoint = "sys_enter")]
pub fn sys_enter(context: RawTracePointContext) -> i32 {
    let (registers, number) = (Registers(context.arg(0)), context.arg::<u64>(1));
    if !matches!(number, MUNMAP | MREMAP | BRK) {
        return 0;
    }
    let Some(thread) = Thread::current() else { return 0 };
    let address = register!(registers, rdi);
    let size = match number {
        BRK => {
            thread.old_break = task::memory_word(kernel!(mm_brk));
            if address == 0 { 0 } else { thread.old_break.saturating_sub(address) }
        }
        MREMAP if register!(registers, r10) & MREMAP_DONTUNMAP != 0 => 0,
        _ => whole_pages(register!(registers, rsi)),
    };
    if size != 0 {
        // Once the call has run, another thread may already have mapped these addresses.
        thread.unmapping = 1;
        let row = if number == BRK { mapping::BREAK } else { mapping::PRIVATE };
        ring::send(Range { header: Ids::current().header(kind::UNMAP_BEGINS, row, 0), address, size });
    }
    0
}

#[raw_tracepoint(tracepoint = "sys_exit")]
pub fn sys_exit(context: RawTracePointContext) -> i32 {
    let ids = Ids::current();
    let Some(process) = ids.process() else { return 0 };
    let (registers, result) = (Registers(context.arg(0)), context.arg::<u64>(1));
    match register!(registers, orig_rax) {
        number @ (MMAP | MUNMAP | MREMAP | BRK) => mapping_changed(ids, process, number, registers, result),
        number @ (WRITE | WRITEV) if process.wants_output != 0 && result < LOWEST_ERROR => {
            let (descriptor, buffer) = (register!(registers, rdi), register!(registers, rsi));
            if matches!(descriptor, 1 | 2) {
                let header = ids.header(kind::OUTPUT, descriptor as u16, 0);
                if number == WRITE {
                    output::send(&header, buffer, result);
                } else {
                    output::send_vectors(&header, buffer, result);
                }
            }
        }
        _ => {}
    }
    0
}

#[inline(always)]
fn mapping_changed(ids: Ids, process: &Process, number: u64, registers: Registers, result: u64) {
    let Some(thread) = Thread::in_burst(process) else { return };
    // A failed `brk` returns the old break, not an error.
    let succeeded = if number == BRK { result == register!(registers, rdi) } else { result < LOWEST_ERROR };
    if core::mem::take(&mut thread.unmapping) != 0 {
        ring::send(ids.header(kind::SETTLE, 0, succeeded.into()));
    }
    let old_break = core::mem::take(&mut thread.old_break);
    if !succeeded {
        return;
    }
    let (row, address, size) = match number {
        MMAP => {
            let (protection, flags) = (register!(registers, rdx), register!(registers, r10));
            if protection & PROT_EXEC != 0 && flags & MAP_ANONYMOUS == 0 {
                ring::send(ids.header(kind::CODE_MAPPED, 0, 0));
            }
            (kind_of_mapping(protection, flags), result, whole_pages(register!(registers, rsi)))
        }
        MREMAP => (mapping::MOVED, result, whole_pages(register!(registers, rdx))),
        BRK if old_break != 0 && result > old_break => (mapping::BREAK, old_break, result - old_break),
        _ => return,
    };
    let caller = registers.caller();
    if thread.reports_pages(process, caller.sp, size) {
        let call = Call { header: ids.header(kind::MAP, row, 0), address, size, python: 0 };
        thread.send_with_stacks(process, call, &caller);
    }
}

#[inline(always)]
fn kind_of_mapping(protection: u64, flags: u64) -> u16 {
    match (flags & MAP_SHARED != 0, flags & MAP_ANONYMOUS != 0) {
        (false, true) if flags & MAP_STACK != 0 => mapping::STACK,
        (false, true) if protection == 0 => mapping::RESERVED,
        (false, true) => mapping::PRIVATE,
        (true, true) => mapping::SHARED,
        (true, false) if protection & PROT_WRITE != 0 => mapping::SHARED,
        (_, false) => mapping::FILE,
    }
}
