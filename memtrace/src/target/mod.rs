//! What can be learnt about a process from `/proc`. Nothing here changes the target.

pub mod files;
pub mod memory;
pub mod modules;

use std::ffi::OsStr;
use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, FromRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::sync::LazyLock;

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use procfs::process::Process;

use crate::elf::Binary;
use crate::series::Birth;

pub type Pid = u32;

/// Where launchers put a process's rank, the most specific first.
const RANK_VARIABLES: [&str; 5] = ["RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", "LOCAL_RANK"];
const EXITING: u32 = 0x4;
const FORKED_WITHOUT_EXEC: u32 = 0x40;
pub const KERNEL_THREAD: u32 = 0x0020_0000;
/// The kernel's `PROC_PID_INIT_INO`.
const INITIAL_PID_NAMESPACE: u64 = 0xefff_fffc;
const WHERE_PIDS_COUNT: &str = "where memtrace runs: inside a container, a process has another PID";

#[derive(Debug, thiserror::Error)]
pub enum TargetError {
    #[error("no process has PID {0}; find the job's with `pgrep -af python`, {WHERE_PIDS_COUNT}")]
    Missing(Pid),
    #[error("process {0} has already ended; attach while the job runs, or start it with `memtrace run`")]
    Ended(Pid),
    #[error("{0} is a thread of process {1}; give PID {1}")]
    Thread(Pid, Pid),
    #[error("PID {0} is a kernel thread, which has no memory to trace; find your job's {WHERE_PIDS_COUNT}")]
    KernelThread(Pid),
    #[error("PID {0} is memtrace itself; give the PID of your job")]
    Ourselves(Pid),
    #[error("process {0} is not a 64-bit x86 program; memtrace traces only those")]
    Architecture(Pid),
    #[error(
        "process {0} is in a PID namespace below memtrace's, where memtrace's probes cannot tell it from others; \
         run memtrace on the host, in a container with the host's PIDs, or in the job's own container"
    )]
    NestedNamespace(Pid),
    #[error(
        "/proc belongs to another PID namespace than memtrace, so its PIDs mean other processes; mount a fresh one"
    )]
    ForeignProc,
    #[error("cannot read process {0}: {1}; run memtrace with sudo")]
    Unreadable(Pid, io::Error),
}

pub fn parse_pid(text: &str) -> Result<Pid, &'static str> {
    text.parse().ok().filter(|pid| *pid > 0).ok_or("not a process id; find the job's with `pgrep -af python`")
}

/// Of a process that started this many clock ticks after the boot.
pub fn birth(ticks: u64) -> Birth {
    static BOOT: LazyLock<u64> = LazyLock::new(|| {
        let id = std::fs::read("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        id.into_iter().map(u64::from).fold(0, memtrace_ebpf::mix)
    });
    (*BOOT, ticks)
}

/// memtrace's own, unless that is the host's.
pub fn inner_pid_namespace() -> Option<Metadata> {
    std::fs::metadata("/proc/self/ns/pid").ok().filter(|it| it.ino() != INITIAL_PID_NAMESPACE)
}

pub fn check_proc() -> Result<(), TargetError> {
    let is_ours = std::fs::read_link("/proc/self").is_ok_and(|it| it == std::process::id().to_string());
    if is_ours { Ok(()) } else { Err(TargetError::ForeignProc) }
}

/// A handle on one process, which stays true when its PID is reused.
pub struct Target {
    pub pid: Pid,
    pub proc: Process,
    pub birth: Birth,
    handle: OwnedFd,
}

impl Target {
    pub fn open(pid: Pid) -> Result<Self, TargetError> {
        check_proc()?;
        let missing = |_| TargetError::Missing(pid);
        let proc = Process::new(pid.try_into().map_err(|_| TargetError::Missing(pid))?).map_err(missing)?;
        let (stat, status) = (proc.stat().map_err(missing)?, proc.status().map_err(missing)?);
        if status.tgid != proc.pid {
            return Err(TargetError::Thread(pid, status.tgid as Pid));
        } else if pid == std::process::id() {
            return Err(TargetError::Ourselves(pid));
        } else if stat.flags & KERNEL_THREAD != 0 {
            return Err(TargetError::KernelThread(pid));
        }
        // SAFETY: the call takes no pointers.
        let descriptor = unsafe { libc::syscall(libc::SYS_pidfd_open, pid, 0) };
        if descriptor < 0 {
            let error = io::Error::last_os_error();
            return Err(match error.raw_os_error() {
                Some(libc::ESRCH) => TargetError::Missing(pid),
                _ => TargetError::Unreadable(pid, error),
            });
        }
        // SAFETY: the descriptor is new, and nothing else owns it.
        let handle = unsafe { OwnedFd::from_raw_fd(descriptor as i32) };
        let target = Self { pid, proc, birth: birth(stat.starttime), handle };
        // `proc` stays with the first process, so this shows that the handle is not of an heir.
        if target.has_ended() || target.proc.stat().is_err() {
            Err(TargetError::Ended(pid))
        } else {
            Ok(target)
        }
    }

    /// Passes if the program cannot be read: that has a better message elsewhere.
    pub fn check_architecture(&self) -> Result<(), TargetError> {
        let is_foreign = |file| Binary::new(file, "").is_none();
        if File::open(self.path("exe")).is_ok_and(is_foreign) {
            Err(TargetError::Architecture(self.pid))
        } else {
            Ok(())
        }
    }

    /// Outside the host's namespace, the kernel tells the probes only the PIDs of processes in that very one.
    pub fn check_namespace(&self) -> Result<(), TargetError> {
        let is_other =
            |ours: Metadata| std::fs::metadata(self.path("ns/pid")).is_ok_and(|it| it.ino() != ours.ino());
        if inner_pid_namespace().is_some_and(is_other) {
            Err(TargetError::NestedNamespace(self.pid))
        } else {
            Ok(())
        }
    }

    /// Whether its own user may not read its memory, as with a setuid program or one that may only be run.
    pub fn is_private(&self) -> bool {
        let (status, memory) = (self.proc.status(), std::fs::metadata(self.path("mem")));
        let is_closed = status.ok().zip(memory.ok()).is_some_and(|(it, memory)| {
            [it.euid, it.suid, memory.uid()] != [it.ruid; 3]
                || (it.ruid != 0 && [it.egid, it.sgid] != [it.rgid; 2])
        });
        // The files of a process without memory are root's too.
        is_closed && !self.is_ending()
    }

    /// Its memory goes a moment before it has ended. A main thread that has ended alone does not count.
    pub fn is_ending(&self) -> bool {
        self.proc.stat().is_ok_and(|stat| stat.flags & EXITING != 0 && stat.state != 'Z') || self.has_ended()
    }

    pub fn has_ended(&self) -> bool {
        poll(&mut [PollFd::new(self.handle.as_fd(), PollFlags::POLLIN)], PollTimeout::ZERO) == Ok(1)
    }

    pub fn path(&self, file: &str) -> String {
        format!("/proc/{}/{file}", self.pid)
    }

    pub fn parent(&self) -> Pid {
        self.proc.stat().map_or(0, |stat| stat.ppid as Pid)
    }

    pub fn command(&self) -> String {
        let words = std::fs::read(self.path("cmdline")).unwrap_or_default();
        match String::from_utf8_lossy(&words).replace('\0', " ").trim_end() {
            "" => self.proc.stat().map(|stat| stat.comm).unwrap_or_default(),
            command => command.to_owned(),
        }
    }

    pub fn rank(&self) -> Option<u32> {
        self.number_in_environment(&RANK_VARIABLES)
    }

    /// Of the first of these variables that holds one.
    pub fn number_in_environment(&self, names: &[&str]) -> Option<u32> {
        let environment = self.proc.environ().ok()?;
        names.iter().find_map(|name| environment.get(OsStr::new(name))?.to_str()?.parse().ok())
    }

    pub fn visible_gpus(&self) -> Option<String> {
        Some(
            self.proc.environ().ok()?.get(OsStr::new("CUDA_VISIBLE_DEVICES"))?.to_string_lossy().into_owned(),
        )
    }

    pub fn is_fork(&self) -> bool {
        self.proc.stat().is_ok_and(|stat| stat.flags & FORKED_WITHOUT_EXEC != 0)
    }

    pub fn is_loader_worker(&self) -> bool {
        self.proc.stat().is_ok_and(|stat| stat.comm == "pt_data_worker")
    }

    /// Unlike a reading for the ledger, this waits for no lock of the target's.
    pub fn anonymous_bytes(&self) -> Option<u64> {
        let pages = self.proc.statm().ok().filter(|pages| pages.resident > 0)?;
        Some(pages.resident.saturating_sub(pages.shared) * memtrace_ebpf::PAGE)
    }

    pub fn cpu_seconds(&self) -> Option<f64> {
        let stat = self.proc.stat().ok()?;
        Some((stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64)
    }

    /// Whether the CPU checks its return addresses, which a return probe changes.
    pub fn has_shadow_stack(&self) -> bool {
        let text =
            |file| String::from_utf8_lossy(&std::fs::read(self.path(file)).unwrap_or_default()).into_owned();
        // A process that is starting gets it from the loader a moment later.
        let will_have =
            text("environ").split('\0').any(|it| it.starts_with("GLIBC_TUNABLES=") && it.contains("SHSTK"));
        will_have
            || text("status")
                .lines()
                .any(|line| line.starts_with("x86_Thread_features:") && line.contains("shstk"))
    }

    pub fn children(&self) -> Vec<Pid> {
        children_of(&self.proc)
    }
}

pub fn children_of(parent: &Process) -> Vec<Pid> {
    static IS_LISTED: LazyLock<bool> =
        LazyLock::new(|| std::fs::exists("/proc/thread-self/children").unwrap_or(false));
    if *IS_LISTED {
        let tasks = parent.tasks().into_iter().flatten().flatten();
        return tasks.flat_map(|task| task.children().unwrap_or_default()).collect();
    }
    // A kernel without CONFIG_PROC_CHILDREN only tells each process's parent.
    let all = procfs::process::all_processes().into_iter().flatten().flatten();
    all.filter(|other| other.stat().is_ok_and(|stat| stat.ppid == parent.pid))
        .map(|child| child.pid as Pid)
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_process_whose_memory_has_gone_is_ending() {
        for _ in 0..200 {
            let mut child = std::process::Command::new("sleep").arg("60").spawn().unwrap();
            let target = Target::open(child.id()).unwrap();
            assert!(!target.is_ending());
            child.kill().unwrap();
            while std::fs::read_link(target.path("exe")).is_ok() {}
            assert!(target.is_ending());
            child.wait().unwrap();
        }
    }
}
