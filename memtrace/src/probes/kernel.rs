//! Loads the embedded object, and attaches its tracepoints.

use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use aya::maps::{MapData, RingBuf};
use aya::programs::RawTracePoint;
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use memtrace_ebpf::settings::Process;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::features::{self, Features};
use super::links::{Attacher, Family, Program};
use super::maps::{Account, Counters, Maps, Plain, take};
use super::meter::Meter;
use super::{btf, multi};
use crate::target::{Pid, TargetError, check_proc};

static OBJECT: &[u8] = aya::include_bytes_aligned!("programs.bpf.o");
const TRACEPOINTS: [&str; 5] =
    ["sys_exit", "sys_enter", "sched_process_fork", "sched_process_exec", "sched_process_exit"];

#[derive(Debug, thiserror::Error)]
pub enum KernelError {
    #[error("tracing needs root, which this process lacks; run memtrace with sudo")]
    NotRoot,
    #[error(
        "the kernel denies eBPF even to root, as in an unprivileged container or under lockdown; \
         run memtrace on the host, or in a container with --privileged"
    )]
    Denied,
    #[error(
        "cannot use the kernel's BTF in {0} ({1}); \
         boot a kernel with CONFIG_DEBUG_INFO_BTF=y, or name a BTF file in MEMTRACE_BTF"
    )]
    NoBtf(PathBuf, String),
    #[error("this kernel cannot {0} ({1}); use Linux 5.15 or later with {2}")]
    Lacks(&'static str, String, &'static str),
    #[error(transparent)]
    Proc(#[from] TargetError),
}

impl KernelError {
    /// Tells a missing right from a missing feature, by the call that failed underneath.
    pub(super) fn new(error: &(dyn Error + 'static), action: &'static str, option: &'static str) -> Self {
        log::debug!("cannot {action}: {error}");
        let mut cause = error;
        while let Some(inner) = underlying(cause) {
            cause = inner;
        }
        match cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error) {
            Some(libc::EPERM) if nix::unistd::geteuid().is_root() => Self::Denied,
            Some(libc::EPERM) => Self::NotRoot,
            _ => Self::Lacks(action, cause.to_string().lines().next().unwrap_or_default().to_owned(), option),
        }
    }
}

fn underlying<'a>(error: &'a (dyn Error + 'static)) -> Option<&'a (dyn Error + 'static)> {
    match error.downcast_ref::<io::Error>() {
        Some(wrapper) => wrapper.get_ref().map(|inner| inner as _),
        None => error.source(),
    }
}

/// One watch's handle on the loaded programs.
pub struct Kernel {
    pub attacher: Attacher,
    pub features: Features,
    pub sees_faults: bool,
    pub counters: Arc<Counters>,
    pub maps: Arc<Maps>,
    pub(super) account: Account,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

pub type Ring = RingBuf<MapData>;

impl Kernel {
    /// For one watch.
    pub fn load(allow_multi_links: bool) -> Result<(Self, Ring), KernelError> {
        Self::load_with(allow_multi_links, false)
    }

    pub(super) fn load_with(
        allow_multi_links: bool,
        has_accounts: bool,
    ) -> Result<(Self, Ring), KernelError> {
        check_proc()?;
        let btf_path = std::env::var_os("MEMTRACE_BTF").map_or(btf::KERNEL_BTF.into(), PathBuf::from);
        let description = Plain(btf::describe_kernel(&btf_path, has_accounts)?);
        let no_maps =
            |error: &(dyn Error + 'static)| KernelError::new(error, "make eBPF maps", "CONFIG_BPF_SYSCALL=y");
        let mut ebpf =
            (EbpfLoader::new().btf(None).override_global("KERNEL", &description, true).load(OBJECT))
                .map_err(|error| no_maps(&error))?;
        for name in TRACEPOINTS {
            attach_tracepoint(&mut ebpf, name).map_err(|error| {
                KernelError::new(&error, "run eBPF on tracepoints", "CONFIG_BPF_EVENTS=y")
            })?;
        }
        let sees_faults = attach_tracepoint(&mut ebpf, "page_fault_user")
            .inspect_err(|error| log::debug!("{error:?}"))
            .is_ok();
        let linked = allow_multi_links.then(|| multi::Linked::new(OBJECT, &ebpf)).transpose();
        let linked = linked.map_err(|error| no_maps(&error))?;
        let ring = take(&mut ebpf, "EVENTS").map_err(|error| no_maps(&error))?;
        let maps = Arc::new(Maps::take_from(&mut ebpf).map_err(|error| no_maps(&error))?);
        let counters = Arc::new(Counters::new(maps.clone(), 0));
        let logger = EbpfLogger::init(&mut ebpf).ok();
        let mut attacher = Attacher::new(ebpf, linked);
        let no_uprobes = |error| KernelError::new(&error, "probe user functions", "CONFIG_UPROBE_EVENTS=y");
        let features = features::discover(&mut attacher, &counters).map_err(no_uprobes)?;
        let exit = match (features.safe_return_probes, attacher.has_sessions) {
            (true, true) => Program::Session,
            (true, false) => Program::Return,
            (false, _) => Program::Ret,
        };
        for family in [Family::Host, Family::Cuda] {
            let programs = [Program::Entry(family), exit(family)];
            programs.into_iter().try_for_each(|program| attacher.load(program)).map_err(no_uprobes)?;
        }
        Ok((Self { attacher, features, sees_faults, counters, maps, account: 0, logger }, ring))
    }

    pub(super) fn with_account(&self, account: Account) -> Self {
        let (attacher, maps) = (self.attacher.clone(), self.maps.clone());
        let counters = Arc::new(Counters::new(maps.clone(), account));
        Self { attacher, counters, maps, account, logger: None, ..*self }
    }

    pub fn meter(&self) -> Meter {
        Meter { counters: self.counters.clone(), features: self.features, first_counter: 0 }
    }

    /// Starts tracing a process, or changes how. `false` if the table of processes is full.
    pub fn trace(&self, pid: Pid, settings: Process) -> bool {
        self.maps.trace(pid, Process { account: self.account, ..settings })
    }

    pub fn stop_tracing(&self, pid: Pid) {
        self.maps.stop_tracing(self.account, |traced| traced == pid);
    }

    pub fn flush_log(&mut self) {
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
    }
}

impl Drop for Kernel {
    fn drop(&mut self) {
        self.maps.stop_tracing(self.account, |_| true);
    }
}

/// Each library and link takes a descriptor, and a job can have a thousand of them.
pub fn allow_many_descriptors() {
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
}

fn attach_tracepoint(ebpf: &mut Ebpf, name: &str) -> io::Result<()> {
    let program = ebpf.program_mut(name).ok_or(io::ErrorKind::NotFound)?;
    let program: &mut RawTracePoint = program.try_into().map_err(io::Error::other)?;
    program.load().and_then(|()| program.attach(name)).map(drop).map_err(io::Error::other)
}
