//! Reads code objects: a frame's function, file and line.

use std::sync::Arc;

use memtrace_ebpf::event::PythonFrame as RawFrame;
use rustc_hash::{FxHashMap, FxHashSet};

use super::layout::Layout;
use super::{Place, lines};
use crate::target::memory::Memory;

const HEADER_BYTES: usize = 256;
const LONGEST_NAME: u64 = 4096;
const LONGEST_LINE_TABLE: u64 = 1 << 20;
const MOST_CACHED_BYTES: usize = 16 << 20;
/// Stacks keep their names for good. Beyond this, new functions of the process get none.
const MOST_NAME_BYTES: usize = 16 << 20;
/// What an entry takes besides its text.
const ENTRY_BYTES: usize = 128;

struct Code {
    /// The fields that were followed. They differ if the address now holds another code object.
    identity: [u64; 4],
    function: Arc<str>,
    file: Arc<str>,
    line_table: Vec<u8>,
}

#[derive(Default)]
pub struct CodeReader {
    code_type: u64,
    cache: FxHashMap<u64, Code>,
    cached_bytes: usize,
    names: FxHashSet<Arc<str>>,
    name_bytes: usize,
}

impl CodeReader {
    pub fn new(code_type: u64) -> Self {
        Self { code_type, ..Self::default() }
    }

    pub fn place(&mut self, memory: &Memory, layout: &Layout<u64>, frame: &RawFrame) -> Option<Place> {
        // 3.14 tags references in their low bits.
        let address = frame.code & !7;
        // A process that has just ended cannot be read, but its code was what it last was.
        if let Some(identity) = self.identity(memory, layout, address)
            && self.cache.get(&address).is_none_or(|code| code.identity != identity)
        {
            if self.cached_bytes >= MOST_CACHED_BYTES {
                (self.cache, self.cached_bytes) = Default::default();
            }
            let code = self.read_code(memory, layout, identity)?;
            self.cached_bytes += ENTRY_BYTES + code.line_table.capacity();
            self.cache.insert(address, code);
        }
        let code = self.cache.get(&address)?;
        let index = i64::from((frame.position >> (layout.frame_position % 8 * 8)) as i32);
        let byte_offset = match layout.minor {
            ..=9 => index,
            10 => index * 2,
            _ => frame.position.wrapping_sub(address.wrapping_add(layout.code_instructions)) as i64,
        };
        let line = lines::line_at(layout.minor, &code.line_table, code.identity[3] as u32, byte_offset);
        Some(Place { function: code.function.clone(), file: code.file.clone(), line })
    }

    fn identity(&self, memory: &Memory, layout: &Layout<u64>, address: u64) -> Option<[u64; 4]> {
        let header: Vec<u8> = memory.read_many(address, HEADER_BYTES);
        let word = |offset: u64| Some(u64::from_le_bytes(*header.get(offset as usize..)?.first_chunk()?));
        let first_line = word(layout.code_first_line)? & 0xffff_ffff;
        let identity =
            [word(layout.code_name)?, word(layout.code_file)?, word(layout.code_lines)?, first_line];
        (word(layout.object_type)? == self.code_type).then_some(identity)
    }

    fn read_code(&mut self, memory: &Memory, layout: &Layout<u64>, identity: [u64; 4]) -> Option<Code> {
        let [name, file, lines, _] = identity;
        let length = memory.read::<u64>(lines.wrapping_add(layout.bytes_length))?.min(LONGEST_LINE_TABLE);
        let read = |address, count| memory.read_many(address, count);
        Some(Code {
            identity,
            function: self.intern(&read_string(read, layout, name)?)?,
            file: self.intern(&read_string(read, layout, file)?)?,
            line_table: memory.read_many(lines.wrapping_add(layout.bytes_data), length as usize),
        })
    }

    fn intern(&mut self, name: &str) -> Option<Arc<str>> {
        if !self.names.contains(name) && self.name_bytes < MOST_NAME_BYTES {
            self.name_bytes += ENTRY_BYTES + name.len();
            self.names.insert(name.into());
        }
        self.names.get(name).cloned()
    }
}

/// `read` gives up to so many bytes from an address on.
pub fn read_string(
    read: impl Fn(u64, usize) -> Vec<u8>,
    layout: &Layout<u64>,
    address: u64,
) -> Option<String> {
    let length = u64::from_le_bytes(*read(address.wrapping_add(layout.string_length), 8).first_chunk()?);
    let state = *read(address.wrapping_add(layout.string_state), 1).first()?;
    let (width, is_compact, is_ascii) = (usize::from(state >> 2 & 7), state & 0x20 != 0, state & 0x40 != 0);
    if !is_compact || !matches!(width, 1 | 2 | 4) || length > LONGEST_NAME {
        return None;
    }
    let data = address.wrapping_add(if is_ascii { layout.ascii_data } else { layout.unicode_data });
    let bytes = read(data, length as usize * width);
    let code_points =
        bytes.chunks_exact(width).map(|unit| unit.iter().rfold(0, |sum, byte| sum << 8 | u32::from(*byte)));
    Some(code_points.map(|point| char::from_u32(point).unwrap_or(char::REPLACEMENT_CHARACTER)).collect())
}
