//! Finds out what the kernel's uprobes can do, by trying them on memtrace itself.

use std::hint::black_box;
use std::io::{self, Read, Write};
use std::path::Path;
use std::time::Instant;

use bytemuck::Zeroable;
use memtrace_ebpf::recipe::Recipe;
use memtrace_ebpf::settings::counter;
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::{ForkResult, fork};

use super::links::{Attacher, Links, Program};
use super::maps::Counters;
use super::plan::Point;
use crate::target::Pid;

const TIMED_CALLS: u32 = 200;
const TIMED_ROUNDS: usize = 5;
const SYS_URETPROBE: u32 = 335;

#[derive(Clone, Copy, Debug)]
pub struct Features {
    /// Whether a process with a seccomp filter survives return probes.
    pub safe_return_probes: bool,
    /// What one hit of a probe on an emulated instruction costs.
    pub trap_seconds: f64,
    /// The same for an instruction that the kernel single-steps.
    pub stepped_trap_seconds: f64,
}

/// The offset of `guinea_pig`'s `ret`.
const STEPPED_INSTRUCTION: u64 = 2;

#[unsafe(naked)]
extern "C" fn guinea_pig() {
    std::arch::naked_asm!("push rbx", "pop rbx", "ret")
}

pub(super) fn discover(attacher: &mut Attacher, counters: &Counters) -> io::Result<Features> {
    let entry = own_offset(guinea_pig as *const () as u64)?;
    let us = std::process::id();
    let mut links = probe(attacher, Program::SelfTest, entry, us);
    // Up to Linux 6.9, a multi link's PID filter can miss every thread but the first.
    if attacher.uses_multi_links() && !(links.is_ok() && fires_in_another_thread(counters)) {
        attacher.use_perf_links();
        drop(links);
        links = probe(attacher, Program::SelfTest, entry, us);
    }
    let mut links = links?;
    if !fires_in_another_thread(counters) {
        return Err(io::Error::other("a probe was attached but did not fire"));
    }
    let trap_seconds = seconds_a_call();
    links.absorb(probe(attacher, Program::SelfTest, entry + STEPPED_INSTRUCTION, us)?);
    let stepped_trap_seconds = (seconds_a_call() - trap_seconds).max(trap_seconds);
    let safe_return_probes = filtered_child_survives(attacher, entry, &mut links)?;
    if attacher.uses_multi_links()
        && let Ok(session) = probe(attacher, Program::SelfTestSession, entry, us)
    {
        attacher.has_sessions = true;
        links.absorb(session);
    }
    Ok(Features { safe_return_probes, trap_seconds, stepped_trap_seconds })
}

fn probe(attacher: &mut Attacher, program: Program, offset: u64, pid: Pid) -> io::Result<Links> {
    attacher.attach(program, Path::new("/proc/self/exe"), &[Point { offset, recipe: Recipe::zeroed() }], pid)
}

fn own_offset(address: u64) -> io::Result<u64> {
    let maps = procfs::process::Process::myself().and_then(|us| us.maps()).map_err(io::Error::other)?;
    let map = maps.into_iter().find(|map| (map.address.0..map.address.1).contains(&address));
    map.map(|map| address - map.address.0 + map.offset).ok_or(io::ErrorKind::NotFound.into())
}

fn fires_in_another_thread(counters: &Counters) -> bool {
    let before = counters.get(counter::SELF_TEST_HITS);
    let _ = std::thread::spawn(|| black_box(guinea_pig as extern "C" fn())()).join();
    counters.get(counter::SELF_TEST_HITS) > before
}

fn seconds_a_call() -> f64 {
    let round = |_| {
        let start = Instant::now();
        (0..TIMED_CALLS).for_each(|_| black_box(guinea_pig as extern "C" fn())());
        start.elapsed() / TIMED_CALLS
    };
    (0..TIMED_ROUNDS).map(round).min().unwrap_or_default().as_secs_f64()
}

/// On Linux 6.11 to 6.13 a return probe makes a syscall, which a seccomp filter can answer with death.
fn filtered_child_survives(attacher: &mut Attacher, entry: u64, links: &mut Links) -> io::Result<bool> {
    let (mut wait, mut go) = io::pipe()?;
    // SAFETY: the child makes only async-signal-safe calls, and leaves by `_exit`.
    let ForkResult::Parent { child } = (unsafe { fork() })? else {
        drop(go);
        let is_ready = wait.read_exact(&mut [0]).is_ok() && die_on_uretprobe_syscall();
        black_box(guinea_pig as extern "C" fn())();
        // SAFETY: ends the child without running the parent's destructors.
        unsafe { libc::_exit(i32::from(!is_ready)) }
    };
    let attached = probe(attacher, Program::SelfTestReturn, entry, child.as_raw() as Pid);
    go.write_all(&[1])?;
    let status = waitpid(child, None)?;
    links.absorb(attached?);
    // A child that could not install its filter exits with 1: then no target can have one either.
    Ok(matches!(status, WaitStatus::Exited(..)))
}

fn die_on_uretprobe_syscall() -> bool {
    let statement = |code: u32, jf, k| libc::sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        statement(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        statement(libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, SYS_URETPROBE),
        statement(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_KILL_PROCESS),
        statement(libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
    // SAFETY: `program` and `filter` outlive the calls. The first keeps the death from dumping core.
    unsafe {
        libc::prctl(libc::PR_SET_DUMPABLE, 0, 0, 0, 0) == 0
            && libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) == 0
            && libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &raw const program) == 0
    }
}
