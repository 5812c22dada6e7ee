//! Attaches the uprobe programs, always scoped to one process.

use std::io;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;
use std::sync::{Arc, Mutex};

use aya::Ebpf;
use aya::programs::UProbe;
use aya::programs::uprobe::{UProbeAttachPoint, UProbeLink, UProbeScope};
use memtrace_ebpf::recipe::flag;

use super::multi::{self, When};
use super::plan::{PlannedFunction, Point};
use super::table::Role;
use crate::sync::lock;
use crate::target::Pid;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Entry(Family),
    Return(Family),
    Ret(Family),
    /// Both `Entry` and `Return`.
    Session(Family),
    SelfTest,
    SelfTestReturn,
    SelfTestSession,
}

/// CUDA's functions have programs of their own, which keeps those of `malloc` short.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Family {
    Host,
    Cuda,
}

/// How to see a function's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Exits {
    ReturnProbes,
    /// Several times as slow, but it leaves the stack alone.
    RetInstructions,
}

/// The probes stay until this is dropped, or memtrace dies.
#[derive(Default)]
pub struct Links {
    multi: Vec<OwnedFd>,
    perf: Vec<UProbeLink>,
}

impl Drop for Links {
    fn drop(&mut self) {
        // Each close waits for the kernel's readers to finish, and those waits can overlap.
        // Perf links take turns, so the newest, which are hit the most, go first.
        std::thread::scope(|scope| {
            let multi = self.multi.drain(..).map(|link| Box::new(link) as Box<dyn Send>);
            for link in multi.chain(self.perf.drain(..).rev().map(|link| Box::new(link) as _)) {
                // If no thread can be had, the link is dropped here.
                let _ = std::thread::Builder::new().spawn_scoped(scope, move || drop(link));
            }
        });
    }
}

impl Links {
    pub fn is_empty(&self) -> bool {
        self.multi.is_empty() && self.perf.is_empty()
    }

    pub fn absorb(&mut self, mut other: Self) {
        self.multi.append(&mut other.multi);
        self.perf.append(&mut other.perf);
    }
}

/// Its clones share the programs.
#[derive(Clone)]
pub struct Attacher {
    ebpf: Arc<Mutex<Ebpf>>,
    linked: Option<Arc<multi::Linked>>,
    /// Programs are loaded on first use, because the verifier takes its time.
    multi_programs: Vec<(Program, Arc<OwnedFd>)>,
    pub has_sessions: bool,
}

impl Attacher {
    /// Uses multi links if there is a `linked`, and perf links otherwise.
    pub(super) fn new(ebpf: Ebpf, linked: Option<multi::Linked>) -> Self {
        let (ebpf, linked) = (Arc::new(Mutex::new(ebpf)), linked.map(Arc::new));
        Self { ebpf, linked, multi_programs: Vec::new(), has_sessions: false }
    }

    pub fn uses_multi_links(&self) -> bool {
        self.linked.is_some()
    }

    pub(super) fn use_perf_links(&mut self) {
        self.linked = None;
    }

    pub fn attach_plan<'a>(
        &mut self,
        plan: impl IntoIterator<Item = &'a PlannedFunction>,
        file: &Path,
        pid: Pid,
        exits: Exits,
    ) -> io::Result<Links> {
        // When memtrace is killed, perf links close one by one, the newest first.
        let goes_first = |function: &&PlannedFunction| function.row.is_rare && !self.uses_multi_links();
        let plan = plan.into_iter().filter(|function| self.uses_multi_links() || !function.is_dispensable);
        let (cuda, host): (Vec<_>, Vec<_>) =
            plan.partition(|function| matches!(function.row.role, Role::Cuda(_)));
        let (rare, rest): (Vec<_>, Vec<_>) = host.into_iter().partition(goes_first);
        let mut links = Links::default();
        for (family, functions) in [(Family::Cuda, cuda), (Family::Host, rare), (Family::Host, rest)] {
            links.absorb(self.attach_functions(family, &functions, file, pid, exits)?);
        }
        Ok(links)
    }

    fn attach_functions(
        &mut self,
        family: Family,
        plan: &[&PlannedFunction],
        file: &Path,
        pid: Pid,
        exits: Exits,
    ) -> io::Result<Links> {
        let mut points: [(Program, Vec<Point>); 4] =
            // Exits and frees come first, so that no block is seen to begin whose end would be missed.
            [Program::Ret, Program::Return, Program::Entry, Program::Session].map(|program| (program(family), Vec::new()));
        let [(_, rets), (_, returns), (_, entries), (_, sessions)] = &mut points;
        for function in plan {
            match if function.entry.recipe.has(flag::MAY_THROW) { Exits::RetInstructions } else { exits } {
                _ if !function.row.needs_exit() => entries.push(function.entry),
                Exits::ReturnProbes if self.has_sessions => sessions.push(function.entry),
                Exits::ReturnProbes => {
                    [&mut *returns, entries].into_iter().for_each(|list| list.push(function.entry))
                }
                Exits::RetInstructions => {
                    entries.push(function.other_entry);
                    rets.extend(&function.returns);
                }
            }
        }
        rets.sort_by_key(|point| point.offset);
        rets.dedup_by_key(|point| point.offset);
        let mut links = Links::default();
        for (program, points) in &points {
            links.absorb(self.attach(*program, file, points, pid)?);
        }
        Ok(links)
    }

    pub(super) fn attach(
        &mut self,
        program: Program,
        file: &Path,
        points: &[Point],
        pid: Pid,
    ) -> io::Result<Links> {
        // To the kernel, PID 0 means every process that maps the file.
        let scope = UProbeScope::OneProcess(NonZeroU32::new(pid).ok_or(io::ErrorKind::InvalidInput)?);
        let mut links = Links::default();
        if points.is_empty() {
            return Ok(links);
        }
        self.load(program)?;
        if self.uses_multi_links() {
            for (_, loaded) in self.multi_programs.iter().filter(|(which, _)| *which == program) {
                links.multi.push(multi::attach(loaded.as_fd(), file, points, pid, program.when())?);
            }
            return Ok(links);
        }
        let mut ebpf = lock(&self.ebpf);
        let probe = perf_program(&mut ebpf, program)?;
        for point in points {
            let place = UProbeAttachPoint {
                location: point.offset.into(),
                cookie: Some(bytemuck::cast(point.recipe)),
            };
            let id = probe.attach(place, file, scope).map_err(io::Error::other)?;
            links.perf.push(probe.take_link(id).map_err(io::Error::other)?);
        }
        Ok(links)
    }

    pub(super) fn load(&mut self, program: Program) -> io::Result<()> {
        match &self.linked {
            Some(_) if self.multi_programs.iter().any(|(which, _)| *which == program) => {}
            Some(linked) => {
                self.multi_programs.push((program, linked.load(program.name(), program.when())?.into()))
            }
            None => {
                let mut ebpf = lock(&self.ebpf);
                let probe = perf_program(&mut ebpf, program)?;
                if probe.fd().is_err() {
                    probe.load().map_err(io::Error::other)?;
                }
            }
        }
        Ok(())
    }
}

fn perf_program(ebpf: &mut Ebpf, program: Program) -> io::Result<&mut UProbe> {
    ebpf.program_mut(program.name()).ok_or(io::ErrorKind::NotFound)?.try_into().map_err(io::Error::other)
}

impl Program {
    fn when(self) -> When {
        match self {
            Self::Entry(_) | Self::Ret(_) | Self::SelfTest => When::AtInstruction,
            Self::Return(_) | Self::SelfTestReturn => When::OnReturn,
            Self::Session(_) | Self::SelfTestSession => When::Session,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Entry(Family::Host) => "call_entry",
            Self::Return(Family::Host) => "call_return",
            Self::Ret(Family::Host) => "call_ret",
            Self::Session(Family::Host) => "call_session",
            Self::Entry(Family::Cuda) => "cuda_entry",
            Self::Return(Family::Cuda) => "cuda_return",
            Self::Ret(Family::Cuda) => "cuda_ret",
            Self::Session(Family::Cuda) => "cuda_session",
            Self::SelfTest | Self::SelfTestSession => "self_test",
            Self::SelfTestReturn => "self_test_return",
        }
    }
}
