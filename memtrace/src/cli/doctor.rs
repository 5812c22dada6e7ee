//! `memtrace doctor`: tries each feature, and prints the result in a form fit for a bug report.

use anyhow::Result;

use super::{FAILED, output};
use crate::engine::Catalogue;
use crate::ledger::cards::Source;
use crate::probes::cuda::Effect;
use crate::probes::kernel::Kernel;
use crate::probes::plan::PlannedFunction;
use crate::probes::table::Role;
use crate::report::units::{binary_bytes, inert};
use crate::series::MemoryKind;
use crate::stacks::python::Unsupported;
use crate::target::memory::Memory;
use crate::target::modules::{Module, unopened_libraries};
use crate::target::{Pid, Target, TargetError};

#[derive(Clone, Copy, PartialEq, Eq)]
enum Grade {
    Ok,
    /// memtrace works, but less well.
    Limited,
    Failed,
}

#[derive(Default)]
struct Checks(Vec<(Grade, String)>);

pub fn run(pid: Option<Pid>) -> Result<u8> {
    let mut checks = Checks::default();
    checks.machine();
    if let Some(Err(error)) = pid.map(|pid| checks.process(pid)) {
        checks.add(Grade::Failed, error.to_string());
    }
    let line = |(grade, text): &(Grade, String)| {
        let label = match grade {
            Grade::Ok => "ok",
            Grade::Limited => "limited",
            Grade::Failed => "FAILED",
        };
        format!("{label:8}{}\n", inert(text))
    };
    output::print(checks.0.iter().map(line).collect::<String>())?;
    Ok(if checks.0.iter().any(|(grade, _)| *grade == Grade::Failed) { FAILED } else { 0 })
}

impl Checks {
    fn add(&mut self, grade: Grade, text: impl Into<String>) {
        self.0.push((grade, text.into()));
    }

    fn either(&mut self, is_ok: bool, good: &str, limited: &str) {
        if is_ok { self.add(Grade::Ok, good) } else { self.add(Grade::Limited, limited) }
    }

    fn machine(&mut self) {
        let release = nix::sys::utsname::uname().map(|name| name.release().display().to_string());
        self.add(
            Grade::Ok,
            format!("memtrace {} on Linux {}", env!("CARGO_PKG_VERSION"), release.unwrap_or_default()),
        );
        self.cards();
        let kernel = match Kernel::load(true) {
            Ok((kernel, _)) => kernel,
            Err(error) => return self.add(Grade::Failed, error.to_string()),
        };
        self.add(Grade::Ok, "the eBPF programs load, and BTF, tracepoints and uprobes work");
        self.either(
            kernel.attacher.uses_multi_links(),
            "uprobe_multi links work",
            "no working uprobe_multi links, so detaching takes longer; Linux 6.10 has them",
        );
        self.either(
            kernel.attacher.has_sessions,
            "uprobe sessions work, so most mallocs need no return probe",
            "no uprobe sessions, so each malloc takes one more trap; Linux 6.13 has them",
        );
        self.either(
            kernel.features.safe_return_probes,
            "return probes are safe under seccomp",
            "return probes can kill a job under seccomp, so slower probes are used; update the kernel",
        );
        self.either(
            kernel.sees_faults,
            "page faults can be traced",
            "no page_fault_user tracepoint, so copied pages and unknown allocators get no line",
        );
        let [emulated, stepped] =
            [kernel.features.trap_seconds, kernel.features.stepped_trap_seconds].map(|it| it * 1e9);
        self.add(
            Grade::Ok,
            format!("a probe costs {emulated:.0} ns, or {stepped:.0} ns if it is single-stepped"),
        );
    }

    fn cards(&mut self) {
        let Some(source) = Source::open() else {
            return match std::fs::exists("/dev/nvidiactl").unwrap_or(false) {
                true => self.add(Grade::Limited, "neither NVML nor nvidia-smi answers, so GPUs get no forecast; install the driver's utilities"),
                false => self.add(Grade::Ok, "no NVIDIA GPU"),
            };
        };
        let by = if matches!(source, Source::Command) { "nvidia-smi" } else { "NVML" };
        for card in source.read().into_iter().map(|reading| reading.card) {
            self.add(
                Grade::Ok,
                format!("card {}: {} with {}, by {by}", card.index, card.name, binary_bytes(card.bytes)),
            );
        }
    }

    fn process(&mut self, pid: Pid) -> Result<(), TargetError> {
        let target = Target::open(pid)?;
        let memory = Memory::open(pid).map_err(|error| TargetError::Unreadable(pid, error))?;
        target.check_architecture().and(target.check_namespace())?;
        self.add(Grade::Ok, format!("process {pid} can be read: {}", target.command()));
        let mut catalogue = Catalogue::new(None);
        let mut modules = catalogue.binaries.modules_of(&target);
        for path in unopened_libraries(pid, &modules) {
            self.add(
                Grade::Limited,
                format!("{path} cannot be opened, so it gets no probes and no names; a FUSE mount needs allow_root"),
            );
        }
        modules.dedup_by_key(|module| module.id);
        let (mut has_heap, mut has_hook, mut clock) = (false, false, None);
        for module in &modules {
            let (entry, name) = (catalogue.entry(module), &module.binary.name);
            self.allocators(name, &entry.plan);
            for function in &entry.plan {
                match function.row.role {
                    Role::Allocator(memory) => has_heap |= memory == MemoryKind::Heap,
                    Role::Cuda(effect) => has_hook |= effect == Effect::ReportsTensor,
                    Role::StepMarker { clock: found, .. } => clock = clock.or(Some(found)),
                }
            }
            if module.binary.is_go {
                self.add(Grade::Limited, format!("{name} holds Go code, so slower probes are used"));
            }
            self.python(&mut catalogue, module, &modules, &memory);
        }
        if modules.iter().any(|module| module.binary.name.starts_with("libc10_cuda")) {
            self.either(
                has_hook,
                "tensors in PyTorch's GPU cache can be traced",
                "this PyTorch has no hook that memtrace knows, so only its cache's segments are seen; use 1.13 or later",
            );
        }
        if !has_heap {
            self.add(
                Grade::Limited,
                "no malloc was found, so only mappings are traced; use a build that is not stripped",
            );
        }
        self.either(
            clock.is_some(),
            &format!("step clock: {}", clock.unwrap_or_default()),
            r"no PyTorch or TensorFlow is loaded, so steps are seconds; try --step-on 'output:step (\d+)'",
        );
        Ok(())
    }

    fn allocators(&mut self, library: &str, plan: &[PlannedFunction]) {
        let describe = |function: &PlannedFunction| match function.emulated_at {
            Some(offset) => format!("{}+{offset}", function.name),
            None => format!("{} (single-stepped)", function.name),
        };
        let probes: Vec<String> = plan.iter().filter(|it| it.row.memory().is_some()).map(describe).collect();
        if !probes.is_empty() {
            self.add(Grade::Ok, format!("probes in {library}: {}", probes.join(", ")));
        }
    }

    fn python(&mut self, catalogue: &mut Catalogue, module: &Module, modules: &[Module], memory: &Memory) {
        let Some(runtime) = &catalogue.entry(module).python else { return };
        let main = modules.iter().find(|module| module.is_main);
        match runtime
            .as_ref()
            .map_err(Clone::clone)
            .and_then(|runtime| runtime.connect(memory, module.bias, main))
        {
            Ok(Some(interpreter)) => {
                self.add(
                    Grade::Ok,
                    format!("Python frames: CPython 3.{} in {}", interpreter.minor(), module.binary.name),
                );
            }
            Ok(None) => {
                self.add(Grade::Limited, "the interpreter is not running yet, so there are no Python frames")
            }
            Err(Unsupported(name)) => {
                self.add(
                    Grade::Limited,
                    format!("{name} gets native stacks only; use CPython 3.8 to 3.14 with a GIL"),
                );
            }
        }
    }
}
