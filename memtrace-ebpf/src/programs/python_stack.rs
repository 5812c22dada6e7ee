//! Walks the thread's Python frames, which are gone a moment after the probe.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{LruHashMap, PerCpuArray};
use memtrace_ebpf::event::{Header, MAX_PYTHON_FRAMES, PythonFrame, PythonStack, kind};
use memtrace_ebpf::settings::{Process, PythonWalk, WINDOW_WORDS};
use memtrace_ebpf::{PAGE, mix};

use crate::{read, ring};

#[map]
static SENT_PYTHON_STACKS: LruHashMap<u64, u8> = LruHashMap::with_max_entries(1 << 15, 0);

/// A preempting thread may overwrite this in mid-walk. The hash is then one that no other stack has.
#[map]
static FRAME_WINDOW: PerCpuArray<[u64; WINDOW_WORDS]> = PerCpuArray::with_max_entries(1, 0);

/// The hash of the thread's Python frames, or zero. The frames themselves are sent once for each hash.
#[unsafe(no_mangle)]
#[inline(never)]
pub fn identify_python_stack(header: &Header, process: &Process, control_block: u64) -> u64 {
    non_null!(header, process);
    let walk = &process.python;
    if walk.frame_bytes == 0 {
        return 0;
    }
    let innermost = innermost_frame(walk, control_block);
    if innermost == 0 {
        return 0;
    }
    let salt = mix(1, process.address_space);
    let hash = hash_frames(walk, innermost, salt);
    if SENT_PYTHON_STACKS.get_ptr(hash).is_none() {
        send_frames(header, walk, innermost, salt, hash);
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

/// A copy of the memory that ends with one frame, and often holds its callers too.
struct Window<'a> {
    walk: &'a PythonWalk,
    words: *mut [u64; WINDOW_WORDS],
    start: u64,
    /// The address of the last frame that lies wholly in the window.
    last_frame: u64,
}

impl Window<'_> {
    #[inline(always)]
    fn fetch(&mut self, frame: u64) -> bool {
        (self.start, self.last_frame) =
            (fetch_window(frame, self.walk.bytes_before_frame, self.walk.frame_bytes.into()), frame);
        self.start != 0
    }

    #[inline(always)]
    fn word(&self, frame: u64, position: u16) -> u64 {
        let index = frame.wrapping_sub(self.start) as usize / 8 + usize::from(position);
        // SAFETY: the index is masked to the buffer.
        unsafe { (*self.words)[index % WINDOW_WORDS] }
    }
}

/// Returns the address of the window, or zero if it cannot be read.
#[unsafe(no_mangle)]
#[inline(never)]
pub fn fetch_window(frame: u64, most_before: u64, frame_bytes: u64) -> u64 {
    let Some(words) = FRAME_WINDOW.get_ptr_mut(0) else { return 0 };
    // What lies before the frame's own page may not be mapped.
    let before = (frame % PAGE).min(most_before);
    let bytes = read::opaque(before + frame_bytes).min(WINDOW_WORDS as u64 * 8);
    // SAFETY: `bytes` is at most the size of `words`.
    if unsafe { read::user_bytes(words.cast(), bytes as u32, frame - before) } { frame - before } else { 0 }
}

/// Calls `visit` for each frame, and returns how many there were.
#[inline(always)]
fn for_each_frame(walk: &PythonWalk, mut frame: u64, mut visit: impl FnMut(usize, PythonFrame)) -> usize {
    let Some(words) = FRAME_WINDOW.get_ptr_mut(0) else { return 0 };
    let mut window = Window { walk, words, start: 0, last_frame: 0 };
    for index in 0..MAX_PYTHON_FRAMES {
        let is_in_window = frame.wrapping_sub(window.start) <= window.last_frame.wrapping_sub(window.start);
        if frame == 0 || !(is_in_window || window.fetch(frame)) {
            return index;
        }
        let word = |position| window.word(frame, position);
        let position = word(walk.position_word) & walk.position_mask;
        visit(index, PythonFrame { code: word(walk.code_word), position, kind: word(walk.kind_word) });
        frame = word(walk.previous_word);
    }
    MAX_PYTHON_FRAMES
}

#[unsafe(no_mangle)]
#[inline(never)]
pub fn hash_frames(walk: &PythonWalk, innermost: u64, mut hash: u64) -> u64 {
    non_null!(walk);
    for_each_frame(walk, innermost, |_, frame| hash = mix(mix(hash, frame.code), frame.position));
    hash
}

#[unsafe(no_mangle)]
#[inline(never)]
pub fn send_frames(header: &Header, walk: &PythonWalk, innermost: u64, salt: u64, hash: u64) -> u32 {
    non_null!(header, walk);
    let Some(mut record) = ring::reserve_spare(size_of::<PythonStack>(), true) else { return 0 };
    // SAFETY: the record has this size and alignment, and any bytes are a valid value.
    let stack = unsafe { &mut *record.as_mut_ptr().cast::<PythonStack>() };
    let mut check = salt;
    let count = for_each_frame(walk, innermost, |index, frame| {
        stack.frames[index] = frame;
        check = mix(mix(check, frame.code), frame.position);
    });
    if check != hash {
        // One of the two walks was disturbed.
        record.discard(ring::QUIETLY);
        return 0;
    }
    stack.header = Header { kind: kind::PYTHON_STACK, detail: count as u32, ..*header };
    stack.hash = hash;
    record.submit(ring::QUIETLY);
    let _ = SENT_PYTHON_STACKS.insert(hash, 0, 0);
    count as u32
}
