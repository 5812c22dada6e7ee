//! Counts the Python objects in pools by their type.
//!
//! It needs only the start of `PyObject` and `PyTypeObject`, which no supported version has changed.

use rustc_hash::FxHashMap;

use super::pools::Pool;
use super::region::{Image, Region};

/// In words: no prefix, the collector's header, and that after a managed dict's.
const OBJECT_STARTS: [u64; 3] = [0, 2, 4];
const TYPE_WORD: usize = 1;
const NAME_WORD: usize = 3;
const NAME_WORDS: usize = 8;
/// Bounds the reads that blocks which are no objects can cause.
const MOST_CANDIDATES: usize = 20_000;

/// By type and size class. Dead objects that the interpreter keeps for reuse have no type.
pub type TypeCounts = FxHashMap<(Option<String>, usize), u64>;

pub struct TypeReader<'a, I> {
    image: &'a I,
    is_type: FxHashMap<u64, bool>,
    counts: FxHashMap<(Option<u64>, usize), u64>,
}

impl<'a, I: Image> TypeReader<'a, I> {
    pub fn new(image: &'a I) -> Self {
        Self { image, is_type: FxHashMap::default(), counts: FxHashMap::default() }
    }

    pub fn count(&mut self, region: &mut Region<I>, pool: &Pool) {
        let (used, size) = (pool.used(), Pool::block_bytes(pool.class));
        let mut is_free = [false; 1024];
        let mut free = pool.first_free;
        // A torn list may be a cycle.
        while used.contains(&free)
            && !std::mem::replace(&mut is_free[((free - used.start) / size) as usize], true)
        {
            free = region.word(free).unwrap_or(0);
        }
        for (block, _) in used.step_by(size as usize).zip(is_free).filter(|(_, is_free)| !is_free) {
            for object in
                OBJECT_STARTS.map(|words| block + words * 8).into_iter().filter(|it| it + 16 <= block + size)
            {
                let references = region.word(object).unwrap_or(u64::MAX);
                // The long free lists are of tuples, which have the collector's header.
                let is_object =
                    (1..1 << 32).contains(&references) || (references == 0 && object == block + 16);
                if let Some(class) = region.word(object + 8).filter(|class| is_object && self.is_type(*class))
                {
                    *self.counts.entry(((references > 0).then_some(class), pool.class)).or_default() += 1;
                    break;
                }
            }
        }
    }

    fn words<const N: usize>(&self, address: u64) -> Option<[u64; N]> {
        let mut words = [0; N];
        let is_there =
            self.image.is_resident(address) && self.image.is_resident(address.checked_add(N as u64 * 8 - 1)?);
        (is_there && self.image.read_words(address, &mut words) == N).then_some(words)
    }

    /// `type` is its own type. It is the type of a type, or the type of that type's metaclass.
    fn is_type(&mut self, candidate: u64) -> bool {
        if let Some(known) = self.is_type.get(&candidate) {
            return *known;
        }
        if self.is_type.len() == MOST_CANDIDATES || candidate < 1 << 16 || !candidate.is_multiple_of(8) {
            return false;
        }
        let type_of = |object: &u64| Some(self.words::<2>(*object)?[TYPE_WORD]);
        let chain: Vec<u64> = std::iter::successors(Some(candidate), type_of).take(4).collect();
        let is_type = chain.len() == 4 && chain[2] == chain[3] && self.name(candidate).is_some();
        *self.is_type.entry(candidate).or_insert(is_type)
    }

    fn name(&self, class: u64) -> Option<String> {
        let head = self.words::<4>(class).filter(|head| head[NAME_WORD - 1] < 1 << 16)?;
        let text = self.words::<NAME_WORDS>(head[NAME_WORD])?;
        let name = bytemuck::bytes_of(&text).split(|byte| *byte == 0).next()?;
        let is_identifier =
            |name: &&str| !name.is_empty() && name.chars().all(|c| c.is_alphanumeric() || "._".contains(c));
        std::str::from_utf8(name).ok().filter(is_identifier).map(str::to_owned)
    }

    pub fn finish(self) -> TypeCounts {
        let mut by_name = TypeCounts::default();
        for ((class, size_class), count) in &self.counts {
            *by_name.entry((class.and_then(|class| self.name(class)), *size_class)).or_default() += count;
        }
        by_name
    }
}
