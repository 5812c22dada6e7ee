//! Walks the thread's Python frames, which are gone a moment after the probe.

use aya_ebpf::macros::map;
use aya_ebpf::maps::LruHashMap;
use memtrace_ebpf::event::{Header, MAX_PYTHON_FRAMES, PythonFrame, PythonStack, kind};
use memtrace_ebpf::mix;
use memtrace_ebpf::settings::{PYTHON_FRAME_WORDS, Process, PythonWalk};

use crate::{read, ring};

#[map]
static SENT_PYTHON_STACKS: LruHashMap<u64, u8> = LruHashMap::with_max_entries(1 << 15, 0);

/// The hash of the thread's Python frames, or zero. The frames themselves are sent once for each hash.
#[inline(never)]
pub fn identify(header: &Header, process: &Process, control_block: u64) -> u64 {
    let walk = &process.python;
    if walk.frame_bytes == 0 {
        return 0;
    }
    let innermost = innermost_frame(walk, control_block);
    if innermost == 0 {
        return 0;
    }
    let hash = hash_frames(walk, innermost, mix(1, process.address_space));
    if SENT_PYTHON_STACKS.get_ptr(hash).is_none() {
        send_frames(header, walk, innermost, hash);
    }
    hash
}

/// Goes by the thread-specific value that `PyGILState_Ensure` uses, which stays set without the GIL.
#[inline(always)]
fn innermost_frame(walk: &PythonWalk, control_block: u64) -> u64 {
    let field = |base: u64, offset: u32| match base {
        // A failed read takes a page fault, which costs more than the whole probe.
        0 => 0,
        _ => read::user_word(base.wrapping_add(offset.into())),
    };
    let state = field(field(control_block, walk.table_offset), walk.state_offset);
    let frame = field(state, walk.frame_offset);
    if walk.through_cframe == 0 { frame } else { field(frame, walk.cframe_offset) }
}

/// Calls `visit` for each frame, and returns how many there were.
#[inline(always)]
fn for_each_frame(walk: &PythonWalk, mut address: u64, mut visit: impl FnMut(usize, PythonFrame)) -> usize {
    let mut words = [0u64; PYTHON_FRAME_WORDS];
    for index in 0..MAX_PYTHON_FRAMES {
        let bytes = (walk.frame_bytes.wrapping_sub(1) % size_of_val(&words) as u32) + 1;
        // SAFETY: `bytes` is at most the size of `words`.
        if address == 0 || !unsafe { read::user_bytes(words.as_mut_ptr().cast(), bytes, address) } {
            return index;
        }
        let word = |position: u16| words[usize::from(position) % PYTHON_FRAME_WORDS];
        let position = word(walk.position_word) & walk.position_mask;
        visit(index, PythonFrame { code: word(walk.code_word), position, kind: word(walk.kind_word) });
        address = word(walk.previous_word);
    }
    MAX_PYTHON_FRAMES
}

#[inline(never)]
fn hash_frames(walk: &PythonWalk, innermost: u64, mut hash: u64) -> u64 {
    for_each_frame(walk, innermost, |_, frame| hash = mix(mix(hash, frame.code), frame.position));
    hash
}

#[inline(never)]
fn send_frames(header: &Header, walk: &PythonWalk, innermost: u64, hash: u64) {
    let Some(mut record) = ring::reserve_spare(size_of::<PythonStack>()) else { return };
    // SAFETY: the record has this size and alignment, and any bytes are a valid value.
    let stack = unsafe { &mut *record.as_mut_ptr().cast::<PythonStack>() };
    let count = for_each_frame(walk, innermost, |index, frame| stack.frames[index] = frame);
    stack.header = Header { kind: kind::PYTHON_STACK, detail: count as u32, ..*header };
    stack.hash = hash;
    record.submit(ring::QUIETLY);
    let _ = SENT_PYTHON_STACKS.insert(hash, 0, 0);
}
