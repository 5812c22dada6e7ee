//! A deque's blocks. A replay buffer has thousands, so they are walked once and not for each pointer.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::Python;

/// `_collectionsmodule.c` has no header. A block is a link to the left, the items, and a link to the right.
const ITEMS: u64 = 64;
pub const DEQUE_BLOCK_BYTES: u64 = (ITEMS + 2) * 8;
const LEFT: u64 = 0;
const RIGHT: u64 = DEQUE_BLOCK_BYTES - 8;
const FIRST_BLOCK: u64 = 24;
const FIRST_INDEX: u64 = 40;
pub const MOST_DEQUE_BLOCKS: usize = 1 << 17;

/// The items of each block, by address.
type Items = Rc<[Range<u64>]>;

/// The deques that have been walked since the pages were last forgotten.
#[derive(Default)]
pub(super) struct Walked {
    reading: u64,
    blocks: usize,
    items: FxHashMap<u64, Items>,
}

impl Python<'_> {
    /// Those of each block that has some among `addresses`.
    pub(super) fn deque_items(&self, deque: u64, addresses: &Range<u64>) -> Vec<Range<u64>> {
        let (mut walked, reading) = (self.deques.borrow_mut(), self.pages.reading());
        if walked.reading != reading || walked.blocks > 2 * MOST_DEQUE_BLOCKS {
            *walked = Walked { reading, ..Walked::default() };
        }
        let Walked { blocks, items, .. } = &mut *walked;
        let items = items.entry(deque).or_insert_with(|| {
            let items = self.walk_deque(deque);
            *blocks += items.len() + 1;
            items
        });
        let later = items.iter().skip(items.partition_point(|it| it.end <= addresses.start));
        later.take_while(|it| it.start < addresses.end).cloned().collect()
    }

    fn walk_deque(&self, deque: u64) -> Items {
        let (mut index, mut left) =
            (self.pages.word(deque + FIRST_INDEX).unwrap_or(0) % ITEMS, self.length(deque));
        let next = |block: &u64| self.pages.pointer(*block, RIGHT);
        let blocks = std::iter::successors(self.pages.pointer(deque, FIRST_BLOCK), next);
        let items = blocks.take(MOST_DEQUE_BLOCKS).map_while(|block| {
            let (start, count) = (block.wrapping_add(8 + index * 8), left.min(ITEMS - index));
            (index, left) = (0, left - count);
            (count > 0).then(|| start..start.saturating_add(count * 8))
        });
        let mut items: Vec<_> = items.collect();
        items.sort_unstable_by_key(|it| it.start);
        items.into()
    }

    /// The blocks that are linked with one of a deque's, from right to left. Those at the ends may be spares.
    pub fn deque_row(&self, block: u64) -> Vec<u64> {
        let side = |onward, back| {
            let next = move |block: &u64| {
                self.pages
                    .pointer(*block, onward)
                    .filter(|next| self.pages.pointer(*next, back) == Some(*block))
            };
            std::iter::successors(Some(block), next).take(MOST_DEQUE_BLOCKS)
        };
        let mut row: Vec<u64> = side(RIGHT, LEFT).collect();
        row.reverse();
        row.extend(side(LEFT, RIGHT).skip(1));
        row
    }
}
