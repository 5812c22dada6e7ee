//! A target controls every word that is read here.

use memtrace_ebpf::event::PythonFrame as RawFrame;

use super::*;
use crate::stacks::python::{fixed_layouts, read_frames};
use crate::target::memory::Memory;

const WORDS: usize = 1024;
/// In words: `type`, a class, its name, and an instance of it.
const TYPE: usize = 0;
const CLASS: usize = 128;
const NAME: usize = 256;
const INSTANCE: usize = 264;
const NAMES: [&str; 7] = ["collections.deque", "set", "function", "frame", "generator", "code", "x"];

/// The first bytes choose the instance's class, and each pair after them is a word of the heap.
pub fn walk_corrupt_objects(bytes: &[u8]) {
    let Some(([family, low_flags, name, version], pairs)) = bytes.split_first_chunk() else { return };
    let mut heap = vec![0u64; WORDS];
    let (base, layout) = (heap.as_ptr() as u64, fixed_layouts().nth(usize::from(version % 5)).unwrap());
    let address = |index: usize| base + index as u64 * 8;
    for (slot, [kind, value]) in heap.iter_mut().zip(pairs.as_chunks().0) {
        *slot = match kind % 12 {
            page @ 0..4 => address(usize::from(page) * 256 + usize::from(*value)),
            4 => address(CLASS),
            5 => address(INSTANCE),
            6..10 => u64::from(*value),
            10 => 1 << (value % 64),
            _ => u64::MAX - u64::from(*value),
        };
    }
    let fields = &layout.objects;
    for (object, offset, value) in [
        (TYPE, 8, address(TYPE)),
        (TYPE, fields.type_flags, 1 << 31),
        (CLASS, 8, address(TYPE)),
        (CLASS, fields.type_flags, 1 << 12 | 1 << 14 | 1 << (23 + family % 10) | u64::from(low_flags % 32)),
        (CLASS, fields.type_name, address(NAME)),
        (CLASS, fields.type_bytes, 64),
        (INSTANCE, 0, 1),
        (INSTANCE, 8, address(CLASS)),
    ] {
        heap[object + offset as usize / 8] = value;
    }
    let text = format!("{}\0", NAMES[usize::from(*name) % NAMES.len()]);
    bytemuck::cast_slice_mut(&mut heap[NAME..])[..text.len()].copy_from_slice(text.as_bytes());
    let memory = Memory::open(std::process::id()).unwrap();
    let anatomy = Anatomy { runtime: address(512), layout };
    let frame =
        RawFrame { code: address(INSTANCE), position: heap[WORDS - 1], ..bytemuck::Zeroable::zeroed() };
    assert!(read_frames(&memory, anatomy, address(CLASS), &[frame]).len() <= 1);
    let pages = Pages::new(&memory, &[]);
    let python = Python::new(&pages, anatomy);
    let block = address(INSTANCE) - python.class(address(CLASS)).unwrap().prefix..address(INSTANCE + 32);
    if let Some(object) = python.object_in(&block) {
        let slots = python.words(&object).into_iter().take(4).flat_map(|it| it.step_by(8).take(8));
        slots.for_each(|slot| _ = python.label(&object, slot));
        let _ =
            (python.module_of(&object), python.function_names(&object, Some(3)), python.name(object.address));
    }
    assert!(python.deque_row(address(INSTANCE)).len() < 2 * MOST_DEQUE_BLOCKS);
    std::hint::black_box((python.variables(), &heap));
}
