//! memtrace's kernel programs. They only read the target, and never make it wait for user space.

#![no_std]
#![no_main]

#[macro_use]
mod global;
#[macro_use]
mod task;

mod calls;
mod cuda;
mod faults;
mod hit;
mod lifecycle;
mod native_stack;
mod output;
mod python_stack;
mod read;
mod ring;
mod syscalls;
mod thread;
mod thread_cache;

/// The helpers that read memory are open to GPL-compatible programs only.
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier rejects an endless loop, so no program that can panic ever loads.
    loop {}
}
