//! A target controls every word that is read here.

use proptest::prelude::*;

use super::*;
use crate::stacks::python::fixed_layouts;
use crate::target::memory::Memory;

const WORDS: usize = 1024;
/// In words: `type`, a class, its name, and an instance of it.
const TYPE: usize = 0;
const CLASS: usize = 128;
const NAME: usize = 256;
const INSTANCE: usize = 264;
const NAMES: [&str; 7] = ["collections.deque", "set", "function", "frame", "generator", "code", "x"];

#[derive(Clone, Copy, Debug)]
enum Word {
    Pointer(usize),
    Number(u64),
}

fn word() -> impl Strategy<Value = Word> {
    prop_oneof![
        4 => (0..WORDS).prop_map(Word::Pointer),
        2 => prop::sample::select(vec![CLASS, INSTANCE]).prop_map(Word::Pointer),
        3 => (0..40u64).prop_map(Word::Number),
        1 => prop::sample::select(vec![u64::MAX, u64::MAX - 7, 1 << 39, 1 << 63]).prop_map(Word::Number),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), ..ProptestConfig::with_cases(200) })]
    #[test]
    fn corrupt_objects_cause_no_panic_and_no_endless_walk(
        words in prop::collection::vec(word(), WORDS),
        (family, low_flags, name, version) in (23..33u32, 0..32u64, 0..NAMES.len(), 0..5usize),
    ) {
        let mut heap = vec![0u64; WORDS];
        let (base, layout) = (heap.as_ptr() as u64, fixed_layouts().nth(version).unwrap());
        let address = |index: usize| base + index as u64 * 8;
        for (slot, word) in heap.iter_mut().zip(words) {
            *slot = match word { Word::Pointer(index) => address(index), Word::Number(number) => number };
        }
        let fields = &layout.objects;
        for (object, offset, value) in [
            (TYPE, 8, address(TYPE)),
            (TYPE, fields.type_flags, 1 << 31),
            (CLASS, 8, address(TYPE)),
            (CLASS, fields.type_flags, 1 << 12 | 1 << 14 | 1 << family | low_flags),
            (CLASS, fields.type_name, address(NAME)),
            (CLASS, fields.type_bytes, 64),
            (INSTANCE, 0, 1),
            (INSTANCE, 8, address(CLASS)),
        ] {
            heap[object + offset as usize / 8] = value;
        }
        let text = format!("{}\0", NAMES[name]);
        bytemuck::cast_slice_mut(&mut heap[NAME..])[..text.len()].copy_from_slice(text.as_bytes());
        let memory = Memory::open(std::process::id()).unwrap();
        let pages = Pages::new(&memory, &[]);
        let python = Python::new(&pages, Anatomy { runtime: address(512), layout });
        let block = address(INSTANCE) - python.class(address(CLASS)).unwrap().prefix..address(INSTANCE + 32);
        let object = python.object_in(&block);
        prop_assume!(object.as_ref().is_some_and(|it| it.address == address(INSTANCE)));
        let object = object.unwrap();
        let slots: Vec<u64> = python.words(&object).into_iter().take(4).flat_map(|it| it.step_by(8).take(8)).collect();
        slots.iter().for_each(|slot| _ = python.label(&object, *slot));
        let _ = (python.module_of(&object), python.function_names(&object, Some(3)), python.name(object.address));
        prop_assert!(python.deque_ends(address(INSTANCE)).len() < 32 && python.variables().len() <= WORDS * 2);
        std::hint::black_box(&heap);
    }
}
