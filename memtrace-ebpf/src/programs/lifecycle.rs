//! Threads and processes that begin and end.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::debug;
use memtrace_ebpf::event::kind;

use crate::ring;
use crate::thread::{Ids, Thread};

#[raw_tracepoint(tracepoint = "sched_process_fork")]
pub fn sched_process_fork(_: RawTracePointContext) -> i32 {
    let ids = Ids::current();
    if ids.process().is_some() {
        ring::send(ids.header(kind::FORK, 0, 0));
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exec")]
pub fn sched_process_exec(context: RawTracePointContext) -> i32 {
    // A thread that calls exec takes over the main thread's id; the argument is the id that it had.
    Thread::forget(context.arg::<u64>(1) as u32);
    let ids = Ids::current();
    if ids.process().is_some() {
        // Its settings describe a program that is gone.
        ids.stop_tracing();
        ring::send(ids.header(kind::EXEC, 0, 0));
        debug!(&context, "pid {} runs a new program", ids.pid);
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
pub fn sched_process_exit(_: RawTracePointContext) -> i32 {
    Thread::forget(bpf_get_current_pid_tgid() as u32);
    0
}
