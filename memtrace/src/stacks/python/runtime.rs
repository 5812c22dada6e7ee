//! Recognises CPython in a module, and finds the way from a thread to its frames.

use std::ops::Range;

use memtrace_ebpf::settings::{PythonWalk, WINDOW_WORDS};

use super::code::CodeReader;
use super::layout::Layout;
use super::layouts::LAYOUTS;
use super::{Anatomy, Interpreter};
use crate::elf::Symbols;
use crate::target::memory::Memory;
use crate::target::modules::Module;

const LOOP: &str = "_PyEval_EvalFrameDefault";
/// Before `Py_Version` (3.11), the functions that a release added tell its minor version.
const FIRST_SEEN_IN: [(&str, u8); 3] =
    [("Py_NewRef", 10), ("PyFrame_GetCode", 9), ("PyCode_NewWithPosOnlyArgs", 8)];
const WANTED: [&str; 6] =
    [LOOP, "_PyRuntime", "PyCode_Type", "Py_Version", "Py_GetVersion", "PyPy_GetVersion"];

/// The size of glibc's `struct pthread`.
const CONTROL_BLOCK_WORDS: usize = 288;
/// glibc keeps thread-specific values in 32 tables, each of 32 pairs of words.
const GLIBC_TABLES: usize = 32;
const TABLE_WORDS: usize = 64;
/// Where musl 1.2's `struct pthread` points to its one table of 128 words.
const MUSL_TABLE_WORD: usize = 16;
const MOST_THREADS: usize = 4096;

/// An interpreter whose frames memtrace cannot read, by name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Unsupported(pub String);

/// The interpreter's code and data in a binary. Addresses are those of the file.
pub struct Runtime {
    /// The interpreter loop, and the parts of it that the compiler moved away.
    pub loop_code: Vec<Range<u64>>,
    state: u64,
    code_type: u64,
    version: Version,
}

enum Version {
    Minor(u8),
    StoredAt(u64),
}

impl Runtime {
    /// `None` if the module is no Python interpreter.
    pub fn find(module: &Module) -> Option<Result<Self, Unsupported>> {
        let binary = &module.binary;
        let which = if module.is_main { Symbols::All } else { Symbols::Exported };
        let is_wanted =
            |name: &str| WANTED.contains(&name) || FIRST_SEEN_IN.iter().any(|(it, _)| *it == name);
        let symbols = binary.symbols(which, is_wanted);
        let symbol = |name: &str| symbols.iter().find(|symbol| symbol.name == name);
        // A launcher of libpython can hold copies of its data symbols, but not its functions.
        symbol("Py_GetVersion").or(symbol("PyPy_GetVersion")).or(symbol(LOOP))?;
        let runtime = || {
            let by_functions = FIRST_SEEN_IN.iter().find(|(name, _)| symbol(name).is_some());
            let stored = symbol("Py_Version").map(|version| Version::StoredAt(version.address));
            let hot = symbol(LOOP)?.addresses();
            Some(Self {
                loop_code: binary.continuations(&hot).into_iter().chain([hot]).collect(),
                state: symbol("_PyRuntime")?.address,
                code_type: symbol("PyCode_Type")?.address,
                version: stored.or(by_functions.map(|(_, minor)| Version::Minor(*minor)))?,
            })
        };
        Some(runtime().ok_or_else(|| Unsupported(binary.name.clone())))
    }

    fn minor_version(&self, memory: &Memory, bias: u64) -> Option<u8> {
        match self.version {
            Version::Minor(minor) => Some(minor),
            Version::StoredAt(address) => Some((memory.read::<u64>(address.wrapping_add(bias))? >> 16) as u8),
        }
    }

    /// `Ok(None)` until the interpreter has started. `main` is the program, which may embed it.
    pub fn connect(
        &self,
        memory: &Memory,
        bias: u64,
        main: Option<&Module>,
    ) -> Result<Option<Interpreter>, Unsupported> {
        let Some(minor) = self.minor_version(memory, bias) else { return Ok(None) };
        let layout = LAYOUTS.iter().find(|layout| layout.minor == minor);
        let layout = layout.ok_or_else(|| Unsupported(format!("Python 3.{minor}")))?;
        // The loader moves a library's variable into a program that refers to it directly.
        let address_of = |name: &str, in_file: u64| {
            let copy = main.and_then(|main| {
                let copies = main.binary.symbols(Symbols::Exported, |symbol| symbol == name);
                Some(copies.first()?.address.wrapping_add(main.bias))
            });
            copy.unwrap_or(in_file.wrapping_add(bias))
        };
        let state = address_of("_PyRuntime", self.state);
        let published = |offset: u64| memory.read::<u64>(state.wrapping_add(offset));
        if layout.free_threaded_flag.and_then(published) == Some(1) {
            return Err(Unsupported(format!("free-threaded Python 3.{minor}")));
        }
        Ok(layout.resolve(published).and_then(|layout| {
            let code = CodeReader::new(address_of("PyCode_Type", self.code_type));
            Some(Interpreter {
                walk: walk(memory, state, &layout)?,
                anatomy: Anatomy { runtime: state, layout },
                code,
            })
        }))
    }
}

pub(super) fn walk(memory: &Memory, runtime: u64, layout: &Layout<u64>) -> Option<PythonWalk> {
    let field = |base: u64, offset: u64| memory.read::<u64>(base.wrapping_add(offset)).filter(|it| *it != 0);
    let newest = field(field(runtime, layout.runtime_interpreters)?, layout.interpreter_threads);
    let states = std::iter::successors(newest, |state| field(*state, layout.thread_next)).take(MOST_THREADS);
    // The oldest thread is the least likely to end, or to hold its state in some other place.
    let (table_offset, state_offset) = (states.collect::<Vec<_>>().into_iter().rev().take(8))
        .find_map(|state| path_to_state(memory, field(state, layout.thread_id)?, state))?;
    let fields = [layout.frame_previous, layout.frame_code, layout.frame_position, layout.frame_kind];
    let [previous_word, code_word, position_word, kind_word] = fields.map(|offset| (offset / 8) as u16);
    let words = fields.iter().max().map(|last| last / 8 + 1).filter(|words| *words <= WINDOW_WORDS as u64)?;
    Some(PythonWalk {
        table_offset,
        state_offset,
        frame_offset: layout.thread_frame as u32,
        cframe_offset: layout.cframe_frame.unwrap_or(0) as u32,
        through_cframe: layout.cframe_frame.is_some().into(),
        frame_bytes: words as u32 * 8,
        previous_word,
        code_word,
        position_word,
        kind_word,
        bytes_before_frame: if layout.minor >= 11 { (WINDOW_WORDS as u64 - words) * 8 } else { 0 },
        // Before 3.11 the position is an `int`.
        position_mask: if layout.minor >= 11 {
            u64::MAX
        } else {
            0xffff_ffff << (layout.frame_position % 8 * 8)
        },
    })
}

/// Looks for the thread-specific value that holds `state`. The path to it is the same in every thread,
/// and finding `state` at its end proves it right without knowing the key's number.
fn path_to_state(memory: &Memory, control_block: u64, state: u64) -> Option<(u32, u32)> {
    let words: Vec<u64> = memory.read_many(control_block, CONTROL_BLOCK_WORDS);
    // glibc keeps its first table just before the pointers to all of them.
    let follows_its_table = |index: &usize| {
        words[*index].wrapping_add(TABLE_WORDS as u64 * 8) == control_block.wrapping_add(*index as u64 * 8)
    };
    let (candidates, table_words) = match (0..words.len()).find(follows_its_table) {
        Some(first) => (first..first + GLIBC_TABLES, TABLE_WORDS),
        None => (MUSL_TABLE_WORD..MUSL_TABLE_WORD + 1, TABLE_WORDS * 2),
    };
    candidates.into_iter().find_map(|index| {
        let table = memory.read_many::<u64>(*words.get(index)?, table_words);
        Some((index as u32 * 8, table.iter().position(|word| *word == state)? as u32 * 8))
    })
}
