//! Threads and processes that begin and end.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::raw_tracepoint;
use aya_ebpf::programs::RawTracePointContext;
use aya_log_ebpf::debug;
use memtrace_ebpf::event::kind;

use crate::thread::{Ids, Thread};
use crate::{ring, task};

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
    // Its settings describe a program that is gone.
    if ids.stop_tracing() {
        ring::send(ids.header(kind::EXEC, 0, 0));
        debug!(&context, "pid {} runs a new program", ids.pid);
    }
    0
}

#[raw_tracepoint(tracepoint = "sched_process_exit")]
pub fn sched_process_exit(_: RawTracePointContext) -> i32 {
    Thread::forget(bpf_get_current_pid_tgid() as u32);
    let ids = Ids::current();
    // With its last thread it leaves the table, so that an heir to its PID is not traced.
    if ids.process().is_some()
        && task::process_word(kernel!(signal_live)) as u32 == 0
        && ids.stop_tracing()
        && task::process_word(kernel!(signal_oom_mm)) != 0
    {
        ring::send(ids.header(kind::OOM_KILLED, 0, task::process_word(kernel!(signal_maxrss)) as u32));
    }
    0
}
