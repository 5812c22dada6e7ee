//! Finds the functions of pymalloc, which have no symbols in a stripped interpreter.

use std::ops::Range;

use crate::target::memory::Memory;
use crate::target::modules::Module;

/// A build that only calls the allocator through its table mentions its address about ten times.
const MOST_MENTIONS: usize = 24;
const LARGEST_DATA: u64 = 16 << 20;

/// The file addresses of its malloc, calloc, realloc and free, if probes on them would see every call.
/// Builds with profile-guided optimisation inline them at hundreds of places.
pub fn entries(module: &Module, memory: &Memory, data: &[Range<u64>]) -> Option<[u64; 4]> {
    let entries = data.iter().find_map(|range| {
        let words = ((range.end - range.start).min(LARGEST_DATA) / 8) as usize;
        find_tables(&memory.read_many(range.start, words), &module.addresses)
    });
    let entries = entries?.map(|address| address.wrapping_sub(module.bias));
    entries
        .iter()
        .all(|entry| module.binary.mentions(*entry).is_some_and(|count| count <= MOST_MENTIONS))
        .then_some(entries)
}

/// `PyMem` and `PyObject` each have a table `{NULL, four functions}`: neighbours, and identical.
fn find_tables(words: &[u64], code: &Range<u64>) -> Option<[u64; 4]> {
    let is_table = |table: &[u64]| table[0] == 0 && table[1..].iter().all(|function| code.contains(function));
    // Before 3.12 they are variables of their own, each aligned to 32 bytes.
    [5, 8].into_iter().find_map(|stride| {
        let pair =
            words.windows(stride + 5).find(|pair| is_table(&pair[..5]) && pair[..5] == pair[stride..])?;
        pair[1..].first_chunk().copied()
    })
}
