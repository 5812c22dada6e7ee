//! Reads a CPython interpreter from outside: where its frames are, and what they mean.

mod code;
mod layout;
mod layouts;
mod lines;
pub mod pymalloc;
mod runtime;

use std::sync::Arc;

use memtrace_ebpf::event::PythonFrame as RawFrame;
use memtrace_ebpf::settings::PythonWalk;

use self::code::CodeReader;
pub use self::code::read_string;
pub use self::layout::FrameKind;
use self::layout::Layout;
pub use self::runtime::{Runtime, Unsupported};
use crate::target::memory::Memory;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct PythonFrame {
    /// `None` if the code object was gone before it could be read.
    pub place: Option<Place>,
    /// Native code called this frame: it is the outermost of one run of the interpreter loop.
    pub is_entry: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub function: Arc<str>,
    pub file: Arc<str>,
    pub line: Option<u32>,
}

/// Where an interpreter keeps its state, and how that is laid out.
#[derive(Clone, Copy)]
pub struct Anatomy {
    pub runtime: u64,
    pub layout: Layout<u64>,
}

/// A running interpreter.
pub struct Interpreter {
    pub walk: PythonWalk,
    pub anatomy: Anatomy,
    code: CodeReader,
}

impl Interpreter {
    pub fn minor(&self) -> u8 {
        self.anatomy.layout.minor
    }

    /// Innermost first, as the probe sends them.
    pub fn frames(&mut self, memory: &Memory, raw: &[RawFrame]) -> Vec<PythonFrame> {
        let mut frames: Vec<PythonFrame> = Vec::with_capacity(raw.len());
        for frame in raw {
            let kind = frame.kind.to_le_bytes()[self.anatomy.layout.frame_kind as usize % 8];
            let is_entry = match self.anatomy.layout.kind {
                FrameKind::AlwaysEntry => true,
                FrameKind::EntryFlag => kind != 0,
                FrameKind::ShimFromOwner(first_shim) if kind >= first_shim => {
                    if let Some(callee) = frames.last_mut() {
                        callee.is_entry = true;
                    }
                    continue;
                }
                FrameKind::ShimFromOwner(_) => false,
            };
            let place = self.code.place(memory, &self.anatomy.layout, frame);
            // 3.13 runs `__init__` under a frame of its own making, which tracebacks hide too.
            if place.as_ref().is_none_or(|place| &*place.file != "__init__") {
                frames.push(PythonFrame { place, is_entry });
            }
        }
        frames
    }
}

/// Those of the versions that publish no offsets.
#[cfg(test)]
pub fn fixed_layouts() -> impl Iterator<Item = Layout<u64>> {
    layouts::LAYOUTS.iter().filter_map(|layout| layout.resolve(|_| None))
}

/// As an interpreter would whose way to its frames has been found.
#[cfg(test)]
pub fn read_frames(memory: &Memory, anatomy: Anatomy, code_type: u64, raw: &[RawFrame]) -> Vec<PythonFrame> {
    let walk = runtime::walk(memory, anatomy.runtime, &anatomy.layout).unwrap_or_default();
    Interpreter { walk, anatomy, code: CodeReader::new(code_type) }.frames(memory, raw)
}
