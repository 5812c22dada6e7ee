//! Survives a mapped file that is cut short, which its owner can do at any time.

use std::ffi::{c_int, c_void};
use std::sync::Once;

use memtrace_ebpf::PAGE;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

/// From now on, what lies past the end of a mapped file reads as zeroes, and raises no SIGBUS.
pub fn read_zeroes_past_the_end() {
    static ONCE: Once = Once::new();
    ONCE.call_once(|| {
        let action = SigAction::new(SigHandler::SigAction(map_zeroes), SaFlags::SA_ONSTACK, SigSet::empty());
        // SAFETY: the handler only makes syscalls.
        let _ = unsafe { sigaction(Signal::SIGBUS, &action) };
    });
}

extern "C" fn map_zeroes(signal: c_int, details: *mut libc::siginfo_t, _: *mut c_void) {
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_FIXED;
    // SAFETY: the kernel passes the details. The page has no content to lose, and a write to it still faults.
    unsafe {
        let page = (*details).si_addr().map_addr(|address| address & !(PAGE as usize - 1));
        let is_past_the_end = (*details).si_code == libc::BUS_ADRERR;
        if !is_past_the_end || libc::mmap(page, PAGE as usize, libc::PROT_READ, flags, -1, 0) != page {
            libc::signal(signal, libc::SIG_DFL);
            libc::raise(signal);
        }
    }
}
