//! Recognises a native stack by its return addresses, or copies it for user space to unwind.

use aya_ebpf::macros::map;
use aya_ebpf::maps::{HashMap, LruHashMap, PerCpuArray};
use memtrace_ebpf::event::{COPIED_STACK, Caller, Header, NO_STACK, StackCopy, kind};
use memtrace_ebpf::recipe::layer;
use memtrace_ebpf::settings::Process;
use memtrace_ebpf::stack_tree::{MAX_DEPTH, MAX_NODES, MAX_SLOTS, NEAR_WORDS, Node, root_key};
use memtrace_ebpf::{PAGE, mix};

use crate::thread::{Pending, Thread};
use crate::{read, ring};

#[map]
static STACK_TREE: HashMap<u64, Node> = HashMap::with_max_entries(MAX_NODES, 0);

#[map]
static COPIED_ROOTS: LruHashMap<u64, u8> = LruHashMap::with_max_entries(1 << 13, 0);

/// Uprobe programs can be preempted, so another thread may overwrite this in mid-use.
/// The hash then differs, and the stack is copied as if it were new.
#[map]
static NEAR_STACK: PerCpuArray<[u64; NEAR_WORDS]> = PerCpuArray::with_max_entries(1, 0);

/// Farther than this from its top, a stack pointer is taken to be on another stack.
const LARGEST_STACK: u64 = 64 << 20;
/// How much to copy of a stack whose top is unknown, such as a fiber's.
const UNKNOWN_DEPTH: u64 = 60 << 10;

#[inline(always)]
fn depth(thread: &mut Thread, sp: u64) -> u64 {
    // glibc and musl put a thread's control block just above its stack, except for the main thread.
    let below_control_block = thread.control_block().wrapping_sub(sp);
    let below_main_top = thread.main_stack_top.wrapping_sub(sp);
    let nearest = below_control_block.min(below_main_top);
    if nearest < LARGEST_STACK { nearest } else { UNKNOWN_DEPTH }
}

/// The number of the thread's native stack, or `COPIED_STACK`.
#[unsafe(no_mangle)]
#[inline(never)]
pub fn identify_native_stack(
    header: &Header,
    process: &Process,
    thread: &mut Thread,
    caller: &Caller,
) -> u32 {
    non_null!(header, process, caller; mut thread);
    let depth = depth(thread, caller.sp);
    let [gpu, heap, python] =
        [layer::GPU, layer::HEAP, layer::PYTHON].map(|layer| &thread.pending[layer as usize]);
    let outer = if gpu.slot != 0 {
        gpu
    } else if heap.slot >= caller.sp {
        heap
    } else {
        python
    };
    let root = root_key(process.address_space, caller.ip, depth, outer.return_address);
    match recognise(root, caller.sp) {
        NO_STACK => copy_stack(header, caller, outer, root, depth),
        known => known,
    }
}

#[inline(always)]
fn recognise(mut key: u64, sp: u64) -> u32 {
    let mut leaf = None;
    for _ in 0..MAX_DEPTH {
        // SAFETY: the map is preallocated, so the memory stays valid even if the entry is replaced.
        let Some(node) = (unsafe { STACK_TREE.get(key) }) else { return NO_STACK };
        if node.stack != NO_STACK {
            leaf = Some(node);
            break;
        }
        key = mix(node.hash, read::user_word(sp.wrapping_add(u64::from(node.slots[0]) * 8)));
    }
    match leaf {
        Some(leaf) if hash_of_slots(leaf, sp) == leaf.hash => leaf.stack,
        _ => NO_STACK,
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub fn hash_of_slots(leaf: &Node, sp: u64) -> u64 {
    non_null!(leaf);
    let Some(near) = NEAR_STACK.get_ptr_mut(0) else { return 0 };
    let mut near_words = u64::from(leaf.near_words).min(NEAR_WORDS as u64);
    // SAFETY: `near_words` is within the buffer. The read fails over a page that was never touched.
    if !unsafe { read::user_bytes(near.cast(), near_words as u32 * 8, sp) } {
        near_words = 0;
    }
    // Each of these would otherwise make the verifier walk the loop once more.
    let near_words = read::opaque(near_words);
    let mut hash = 0;
    for index in 0..MAX_SLOTS {
        if index >= usize::from(leaf.slot_count) {
            break;
        }
        let slot = u64::from(leaf.slots[index]);
        let value = if slot < near_words {
            // SAFETY: the index is masked to the buffer.
            unsafe { (*near)[slot as usize % NEAR_WORDS] }
        } else {
            read::user_word(sp.wrapping_add(slot * 8))
        };
        hash = mix(hash, value);
    }
    hash
}

#[unsafe(no_mangle)]
#[inline(never)]
pub fn copy_stack(header: &Header, caller: &Caller, outer: &Pending, root_key: u64, depth: u64) -> u32 {
    non_null!(header, caller, outer);
    let head = StackCopy {
        header: Header { kind: kind::STACK_COPY, detail: 0, ..*header },
        caller: *caller,
        root_key,
        hidden_slot: outer.slot,
        hidden_return: outer.return_address,
    };
    let is_first = COPIED_ROOTS.get_ptr(root_key).is_none();
    // A reservation's size must be a constant.
    let was_sent = match (caller.sp % PAGE + depth).div_ceil(PAGE) {
        pages @ ..=2 => copy_pages::<2>(&head, pages, is_first),
        pages @ ..=4 => copy_pages::<4>(&head, pages, is_first),
        pages @ ..=8 => copy_pages::<8>(&head, pages, is_first),
        pages @ ..=20 => copy_pages::<20>(&head, pages, is_first),
        pages => copy_pages::<120>(&head, pages, is_first),
    };
    if !was_sent {
        ring::send(head);
    } else if is_first {
        let _ = COPIED_ROOTS.insert(root_key, 0, 0);
    }
    COPIED_STACK
}

#[inline(never)]
fn copy_pages<const ROOM: usize>(head: &StackCopy, pages: u64, is_first: bool) -> bool {
    const HEAD: usize = size_of::<StackCopy>();
    let Some(mut record) = ring::reserve_spare(HEAD + ROOM * PAGE as usize, is_first) else { return false };
    let start = record.as_mut_ptr();
    let first_page = head.caller.sp & !(PAGE - 1);
    let mut copied = 0;
    while copied < ROOM as u64 * PAGE && copied < read::opaque(pages) * PAGE {
        // SAFETY: the record has room for `ROOM` pages after its head.
        unsafe { read::user_bytes(start.add(HEAD + copied as usize), PAGE as u32, first_page + copied) };
        copied += PAGE;
    }
    let header = Header { detail: copied as u32, ..head.header };
    // SAFETY: a record is aligned to eight bytes and has room for its head.
    unsafe { start.cast::<StackCopy>().write(StackCopy { header, ..*head }) };
    record.submit(ring::AT_ONCE);
    true
}
