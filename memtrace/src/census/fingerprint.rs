//! Tells whether a block is still the one that a burst saw, although no probe has watched for its release.

use memtrace_ebpf::PAGE;

use super::Image;
use super::glibc::{IS_MAPPED, PREVIOUS_IN_USE};

const MOST_WORDS: usize = 32;
/// Numbers below this are taken for counters, which change in a block that lives on.
const COUNTER: u64 = 1 << 12;
/// From this many words on, one may change.
const FORGIVING_WORDS: usize = 8;
/// Its type is one of them.
const TELLING_WORDS: usize = 3;
/// What a header and an alignment can add to a request.
const MOST_SLACK: u64 = 96;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Home {
    /// In one of glibc's arenas, in a chunk of this size.
    Chunk(u64),
    /// In a mapping that glibc made for it alone.
    OwnMapping,
    Pool,
    Foreign,
}

#[derive(Clone, Debug)]
pub struct Fingerprint {
    pub home: Home,
    address: u64,
    bytes: u64,
    /// A short hash of each of its first words.
    words: Vec<u16>,
}

/// The words from `address` on, as far as they are resident: a read would fault others in.
fn resident_words(image: &impl Image, address: u64, count: usize) -> Vec<u64> {
    let in_first_page = ((PAGE - address % PAGE) / 8) as usize;
    let count = match count {
        _ if !image.is_resident(address) => 0,
        _ if count > in_first_page && !image.is_resident(address.saturating_add(PAGE)) => in_first_page,
        _ => count,
    };
    let mut words = vec![0; count];
    let count = if count == 0 { 0 } else { image.read_words(address, &mut words) };
    words.truncate(count);
    words
}

fn hash(word: u64) -> u16 {
    (memtrace_ebpf::mix(0, if word < COUNTER { word.min(1) } else { word }) >> 48) as u16
}

impl Fingerprint {
    /// The block must be known to be live.
    pub fn take(image: &impl Image, address: u64, bytes: u64, is_pooled: bool) -> Self {
        let home = match resident_words(image, address.wrapping_sub(8), 1)[..] {
            _ if is_pooled => Home::Pool,
            [header] if header & IS_MAPPED != 0 && (header & !7).wrapping_sub(bytes) <= 2 * PAGE => {
                Home::OwnMapping
            }
            [header]
                if header & (IS_MAPPED | 8) == 0
                    && (header & !7).wrapping_sub(bytes).wrapping_sub(8) <= MOST_SLACK =>
            {
                Home::Chunk(header & !7)
            }
            _ => Home::Foreign,
        };
        let mut print = Self { home, address, bytes, words: Vec::new() };
        print.words = print.read(image);
        print
    }

    fn read(&self, image: &impl Image) -> Vec<u16> {
        let mut words = resident_words(image, self.address, (self.bytes as usize / 8).min(MOST_WORDS));
        // The collector's links change freely. They precede an object's reference count and type.
        let is_object = |start: &usize| {
            matches!(words.get(*start..*start + 2), Some([1..0x1_0000_0000, 0x1_0000..=u64::MAX]))
        };
        if let Some(start @ 2..) = [0, 2, 4].into_iter().find(is_object).filter(|_| self.home == Home::Pool) {
            words[start - 2..start].fill(0);
        }
        words.into_iter().map(hash).collect()
    }

    /// A block that is in swap counts as unchanged.
    pub fn still_fits(&self, image: &impl Image) -> bool {
        let now = self.read(image);
        if now.is_empty() && !self.words.is_empty() {
            return !image.is_given_back(self.address);
        }
        let differs = |(before, now): &(&u16, &u16)| before != now;
        let changes = self.words.iter().zip(&now).filter(differs).count();
        // Every free list links through the first word.
        let is_linked = self.words.iter().zip(&now).next().is_some_and(|first| differs(&first));
        let is_forgiven =
            changes == 1 && now.len() >= FORGIVING_WORDS && !is_linked && !self.may_be_a_sibling(&now);
        // The neighbours may change in mid-look.
        (changes == 0 || is_forgiven) && (0..2).any(|_| self.has_its_chunk(image))
    }

    /// Two Python objects of one type may differ in a single pointer, as two tensors do.
    fn may_be_a_sibling(&self, now: &[u16]) -> bool {
        let telling = self.words.iter().zip(now).filter(|(before, _)| ![0, 1].map(hash).contains(before));
        let kept = telling.clone().filter(|(before, now)| before == now).count();
        self.home == Home::Pool && kept < telling.count().min(TELLING_WORDS)
    }

    fn has_its_chunk(&self, image: &impl Image) -> bool {
        let (Home::Chunk(size), chunk) = (self.home, self.address.wrapping_sub(16)) else { return true };
        let [previous_size, header] = resident_words(image, chunk, 2)[..] else { return true };
        // A chunk that is merged into a free one before it keeps its header and its contents.
        let is_merged = header & PREVIOUS_IN_USE == 0
            && matches!(resident_words(image, chunk.wrapping_sub(previous_size).wrapping_add(8), 1)[..],
                [previous] if previous & !7 != previous_size);
        header & !7 == size && !is_merged
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::target::memory::Memory;

    /// Whether a chunk of 96 bytes, after a free one of 32, still fits once `word` holds `value`.
    fn fits_after(changes: &[(usize, u64)]) -> bool {
        let mut heap = vec![0, 32 | 1, 0, 0, 32, 96];
        heap.extend([0xaaaa_0000, 0xbbbb_0000, 7, 0xcccc_0000, 0, 0, 0, 0, 0, 0xdddd_0000]);
        let (memory, block) = (Memory::open(std::process::id()).unwrap(), &raw const heap[6] as u64);
        let print = Fingerprint::take(&memory, block, 80, false);
        assert_eq!(print.home, Home::Chunk(96));
        changes.iter().for_each(|(word, value)| heap[*word] = *value);
        std::hint::black_box(&heap);
        print.still_fits(&memory)
    }

    #[test]
    fn a_live_block_may_change_its_counters_and_one_field() {
        assert!(
            fits_after(&[]) && fits_after(&[(8, 9), (15, 0xeeee_0000)]) && fits_after(&[(5, 96 | 1), (4, 5)])
        );
    }

    #[test]
    fn a_python_object_may_gain_a_pointer_but_not_lose_the_only_one_that_tells_it_apart() {
        for (word, fits) in [(6, true), (4, false)] {
            let mut tensor: Vec<u64> =
                vec![0x7f00_5555_0000, 0x7f00_6666_0000, 1, 0xaaaa_0000, 0xbbbb_0000, 0, 0, 0];
            let memory = Memory::open(std::process::id()).unwrap();
            let print = Fingerprint::take(&memory, tensor.as_ptr() as u64, 64, true);
            tensor[word] = 0xcccc_0000;
            std::hint::black_box(&tensor);
            assert_eq!(print.still_fits(&memory), fits);
        }
    }

    #[test]
    fn a_block_whose_page_was_given_back_is_gone() {
        let mut page = memmap2::MmapMut::map_anon(PAGE as usize).unwrap();
        page.fill(0xaa);
        let memory = Memory::open(std::process::id()).unwrap();
        let print = Fingerprint::take(&memory, page.as_ptr() as u64 + 64, 80, false);
        assert!(print.home == Home::Foreign && print.still_fits(&memory));
        // SAFETY: the page is not read through its slice again.
        unsafe { page.unchecked_advise(memmap2::UncheckedAdvice::DontNeed) }.unwrap();
        assert!(!print.still_fits(&memory));
    }

    #[test]
    fn a_block_that_is_linked_merged_split_or_reused_is_gone() {
        for changes in
            [&[(6, 0x1234_5678)][..], &[(1, 128 | 1)], &[(5, 48)], &[(7, 0x1111_0000), (9, 0x2222_0000)]]
        {
            assert!(!fits_after(changes), "{changes:?}");
        }
    }
}
