//! Attaches the uprobe programs, always scoped to one process.

use std::io;
use std::num::NonZeroU32;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use aya::Ebpf;
use aya::programs::UProbe;
use aya::programs::uprobe::{UProbeAttachPoint, UProbeLink, UProbeScope};
use memtrace_ebpf::recipe::flag;

use super::multi::{self, When};
use super::plan::{Plan, Point};
use crate::target::Pid;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Program {
    Entry,
    Return,
    Ret,
    /// Both `Entry` and `Return`.
    Session,
    SelfTest,
    SelfTestReturn,
    SelfTestSession,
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
        std::thread::scope(|scope| {
            let multi = self.multi.drain(..).map(|link| Box::new(link) as Box<dyn Send>);
            for link in multi.chain(self.perf.drain(..).map(|link| Box::new(link) as _)) {
                // If no thread can be had, the link is dropped here.
                let _ = std::thread::Builder::new().spawn_scoped(scope, move || drop(link));
            }
        });
    }
}

impl Links {
    pub fn absorb(&mut self, mut other: Self) {
        self.multi.append(&mut other.multi);
        self.perf.append(&mut other.perf);
    }
}

pub struct Attacher {
    ebpf: Ebpf,
    linked: Option<multi::Linked>,
    /// Programs are loaded on first use, because the verifier takes its time.
    multi_programs: Vec<(Program, OwnedFd)>,
    pub has_sessions: bool,
}

impl Attacher {
    /// Uses multi links if there is a `linked`, and perf links otherwise.
    pub(super) fn new(ebpf: Ebpf, linked: Option<multi::Linked>) -> Self {
        Self { ebpf, linked, multi_programs: Vec::new(), has_sessions: false }
    }

    pub fn uses_multi_links(&self) -> bool {
        self.linked.is_some()
    }

    pub(super) fn use_perf_links(&mut self) {
        self.linked = None;
    }

    pub fn attach_plan(&mut self, plan: &Plan, file: &Path, pid: Pid, exits: Exits) -> io::Result<Links> {
        let with_exits = plan.iter().filter(|function| function.row.needs_exit());
        let entries: Vec<Point> = plan.iter().map(|function| function.entry).collect();
        // Exits come first, so that no call begins whose end would be missed.
        let mut links = match exits {
            // A function that may throw gets no session, whatever the program would answer.
            Exits::ReturnProbes if self.has_sessions => {
                let is_marker = |point: &Point| point.recipe.has(flag::MARKS_STEP);
                let (markers, allocators): (Vec<Point>, Vec<Point>) =
                    entries.into_iter().partition(is_marker);
                let mut links = self.attach(Program::Session, file, &allocators, pid)?;
                links.absorb(self.attach(Program::Entry, file, &markers, pid)?);
                return Ok(links);
            }
            Exits::ReturnProbes => {
                let entries: Vec<Point> = with_exits.map(|function| function.entry).collect();
                self.attach(Program::Return, file, &entries, pid)?
            }
            Exits::RetInstructions => {
                let mut returns: Vec<Point> = with_exits.flat_map(|it| it.returns.iter().copied()).collect();
                returns.sort_by_key(|point| point.offset);
                returns.dedup_by_key(|point| point.offset);
                self.attach(Program::Ret, file, &returns, pid)?
            }
        };
        links.absorb(self.attach(Program::Entry, file, &entries, pid)?);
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
        let probe = self.perf_program(program)?;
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
            Some(linked) => self.multi_programs.push((program, linked.load(program.name(), program.when())?)),
            None => {
                let probe = self.perf_program(program)?;
                if probe.fd().is_err() {
                    probe.load().map_err(io::Error::other)?;
                }
            }
        }
        Ok(())
    }

    fn perf_program(&mut self, program: Program) -> io::Result<&mut UProbe> {
        self.ebpf
            .program_mut(program.name())
            .ok_or(io::ErrorKind::NotFound)?
            .try_into()
            .map_err(io::Error::other)
    }
}

impl Program {
    fn when(self) -> When {
        match self {
            Self::Entry | Self::Ret | Self::SelfTest => When::AtInstruction,
            Self::Return | Self::SelfTestReturn => When::OnReturn,
            Self::Session | Self::SelfTestSession => When::Session,
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::Entry => "call_entry",
            Self::Return => "call_return",
            Self::Ret => "call_ret",
            Self::Session => "call_session",
            Self::SelfTest | Self::SelfTestSession => "self_test",
            Self::SelfTestReturn => "self_test_return",
        }
    }
}
