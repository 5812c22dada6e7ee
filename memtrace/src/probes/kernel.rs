//! Loads the embedded object, and owns its maps.

use std::error::Error;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use aya::maps::{HashMap, Map, MapData, MapError, PerCpuArray, RingBuf};
use aya::programs::RawTracePoint;
use aya::{Ebpf, EbpfLoader};
use aya_log::EbpfLogger;
use memtrace_ebpf::settings::Process;
use memtrace_ebpf::stack_tree::Node;
use nix::sys::resource::{Resource, getrlimit, setrlimit};

use super::features::{self, Features};
use super::links::{Attacher, Family, Program};
use super::meter::Meter;
use super::{btf, multi};
use crate::target::Pid;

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

#[derive(Clone, Copy)]
#[repr(transparent)]
struct Plain<T>(T);

// SAFETY: the two traits promise the same.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

pub struct Counters(PerCpuArray<MapData, u64>);

impl Counters {
    pub fn get(&self, counter: u32) -> u64 {
        self.0.get(&counter, 0).map_or(0, |values| values.iter().sum())
    }
}

/// The kernel's copy of the tree of known stacks.
pub struct StackTreeMap(HashMap<MapData, u64, Plain<Node>>);

impl StackTreeMap {
    /// A failure is harmless: the probes go on copying that stack.
    pub fn set(&mut self, key: u64, node: Option<Node>) {
        let _ = match node {
            Some(node) => self.0.insert(key, Plain(node), 0),
            None => self.0.remove(&key),
        };
    }
}

pub struct Kernel {
    pub attacher: Attacher,
    pub features: Features,
    pub sees_faults: bool,
    pub counters: Arc<Counters>,
    pub stack_tree: StackTreeMap,
    processes: HashMap<MapData, u32, Plain<Process>>,
    logger: Option<EbpfLogger<&'static dyn log::Log>>,
}

pub type Ring = RingBuf<MapData>;

impl Kernel {
    pub fn load(allow_multi_links: bool) -> Result<(Self, Ring), KernelError> {
        let btf_path = std::env::var_os("MEMTRACE_BTF").map_or(btf::KERNEL_BTF.into(), PathBuf::from);
        let description = Plain(btf::describe_kernel(&btf_path)?);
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
        let counters = Arc::new(Counters(take(&mut ebpf, "COUNTERS").map_err(|error| no_maps(&error))?));
        let stack_tree = StackTreeMap(take(&mut ebpf, "STACK_TREE").map_err(|error| no_maps(&error))?);
        let processes = take(&mut ebpf, "PROCESSES").map_err(|error| no_maps(&error))?;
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
        Ok((Self { attacher, features, sees_faults, counters, stack_tree, processes, logger }, ring))
    }

    pub fn meter(&self) -> Meter {
        Meter { counters: self.counters.clone(), features: self.features, first_counter: 0 }
    }

    /// Starts tracing a process, or changes how. `false` if the table of processes is full.
    pub fn trace(&mut self, pid: Pid, settings: Process) -> bool {
        self.processes.insert(pid, Plain(settings), 0).is_ok()
    }

    pub fn stop_tracing(&mut self, pid: Pid) {
        let _ = self.processes.remove(&pid);
    }

    pub fn flush_log(&mut self) {
        if let Some(logger) = &mut self.logger {
            logger.flush();
        }
    }
}

/// Each library and link takes a descriptor, and a job can have a thousand of them.
pub fn allow_many_descriptors() {
    if let Ok((_, most)) = getrlimit(Resource::RLIMIT_NOFILE) {
        let _ = setrlimit(Resource::RLIMIT_NOFILE, most, most);
    }
}

fn take<T: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<T, MapError> {
    ebpf.take_map(name).ok_or_else(|| MapError::InvalidName { name: name.to_owned() })?.try_into()
}

fn attach_tracepoint(ebpf: &mut Ebpf, name: &str) -> io::Result<()> {
    let program = ebpf.program_mut(name).ok_or(io::ErrorKind::NotFound)?;
    let program: &mut RawTracePoint = program.try_into().map_err(io::Error::other)?;
    program.load().and_then(|()| program.attach(name)).map(drop).map_err(io::Error::other)
}
