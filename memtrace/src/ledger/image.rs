//! A live process as the census sees it.

use std::ops::Range;
use std::sync::LazyLock;

use memtrace_ebpf::PAGE;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};

use crate::census::{Area, Image};
use crate::target::memory::{FILE_OR_SHARED, Memory, PAGES_A_READ, PRESENT};

const FRAME: u64 = (1 << 55) - 1;
/// A larger mapping is a reservation, such as a sanitiser's, whose page tables would take too long to read.
const LARGEST_AREA: u64 = 1 << 40;

/// The frame that stands in for every page that was read but never written. It is not resident.
static ZERO_FRAME: LazyLock<Option<u64>> = LazyLock::new(|| {
    let untouched = memmap2::MmapMut::map_anon(PAGE as usize).ok()?;
    std::hint::black_box(untouched[0]);
    let mut entry = [0];
    Memory::open(std::process::id()).ok()?.page_entries(untouched.as_ptr() as u64, &mut entry)?;
    // Without CAP_SYS_ADMIN all frames read as zero.
    Some(entry[0] & FRAME).filter(|frame| *frame != 0)
});

pub fn areas(maps: &[MemoryMap], variables: &[Range<u64>]) -> Vec<(Range<u64>, Area)> {
    let area = |map: &MemoryMap| match &map.pathname {
        _ if !map.perms.contains(MMPermissions::PRIVATE | MMPermissions::READ) => None,
        _ if map.address.1 - map.address.0 > LARGEST_AREA => None,
        MMapPath::Heap => Some(Area::MainHeap),
        MMapPath::Vdso | MMapPath::Vvar | MMapPath::Vsyscall => None,
        MMapPath::Path(_) => map.perms.contains(MMPermissions::WRITE).then_some(Area::Data),
        _ => Some(Area::Anonymous),
    };
    let mut areas: Vec<_> =
        maps.iter().filter_map(|map| Some((map.address.0..map.address.1, area(map)?))).collect();
    // `madvise` and fork split a mapping in the middle of a chunk.
    areas.dedup_by(|next, previous| {
        let continues = next.1 == previous.1 && next.0.start == previous.0.end;
        if continues {
            previous.0.end = next.0.end;
        }
        continues
    });
    let split = |(range, area): (Range<u64>, Area)| {
        let own = variables.iter().find(|it| area == Area::Anonymous && it.contains(&range.start));
        let edge = own.map_or(range.start, |it| (it.end & !(PAGE - 1)).min(range.end));
        [(range.start..edge, Area::Data), (edge..range.end, area)]
    };
    areas.into_iter().flat_map(split).filter(|(range, _)| !range.is_empty()).collect()
}

impl Image for Memory {
    fn anonymous_pages(&self, range: &Range<u64>) -> Option<Vec<u64>> {
        let zero_frame = *ZERO_FRAME;
        let counts =
            |entry: &u64| entry & (PRESENT | FILE_OR_SHARED) == PRESENT && Some(entry & FRAME) != zero_frame;
        let mut entries = [0; PAGES_A_READ as usize];
        let mut bits = Vec::new();
        for start in range.clone().step_by((PAGES_A_READ * PAGE) as usize) {
            let entries = &mut entries[..((range.end - start) / PAGE).min(PAGES_A_READ) as usize];
            self.page_entries(start, entries)?;
            bits.extend(
                entries
                    .chunks(64)
                    .map(|some| some.iter().rfold(0, |bits, it| bits << 1 | u64::from(counts(it)))),
            );
        }
        Some(bits)
    }

    fn read_words(&self, address: u64, words: &mut [u64]) -> usize {
        let is_long = words.len() as u64 * 8 >= 4 * PAGE;
        is_long
            .then(|| self.read_exclusive(address, words))
            .flatten()
            .unwrap_or_else(|| self.read_into(address, words))
    }

    fn is_resident(&self, address: u64) -> bool {
        let mut entry = [0];
        self.page_entries(address, &mut entry).is_some() && entry[0] & PRESENT != 0
    }

    fn is_given_back(&self, address: u64) -> bool {
        self.resident_bytes(&(address..address.saturating_add(1))) == Some(0)
    }

    fn is_alive(&self) -> bool {
        self.page_entries(0, &mut [0]).is_some()
    }
}
