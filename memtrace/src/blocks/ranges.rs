//! Mappings, which unlike other blocks can be released in part.

use std::collections::BTreeMap;
use std::ops::Range;

use super::{Block, TrackId, Tracks};

#[derive(Clone, Copy)]
struct Mapping {
    block: Block,
    resident: u64,
}

#[derive(Default)]
pub struct Ranges {
    by_start: BTreeMap<u64, Mapping>,
    unmeasured: Vec<u64>,
    /// Where the round of measurements goes on.
    cursor: u64,
}

/// The mappings that a range touched, as they were, and the pieces of them that are left.
pub struct Cut {
    removed: Vec<(u64, Mapping)>,
    left: Vec<(u64, Mapping)>,
}

impl Ranges {
    pub fn insert(&mut self, start: u64, block: Block) {
        self.by_start.insert(start, Mapping { block, resident: 0 });
        self.unmeasured.push(start);
    }

    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        self.by_address().map(|(_, block)| block)
    }

    pub fn by_address(&self) -> impl Iterator<Item = (&u64, &Block)> {
        self.by_start.iter().map(|(start, mapping)| (start, &mapping.block))
    }

    /// Takes `range` out of the table. The tracks are unchanged until the cut is committed.
    pub fn cut(&mut self, range: &Range<u64>) -> Cut {
        let before_end = self.by_start.range(..range.end).rev().map(|(start, mapping)| (*start, *mapping));
        let removed: Vec<_> =
            before_end.take_while(|(start, it)| start + it.block.bytes > range.start).collect();
        let mut left = Vec::new();
        for (start, mapping) in &removed {
            self.by_start.remove(start);
            let pieces = [*start..range.start, range.end..start + mapping.block.bytes];
            for piece in pieces.into_iter().filter(|piece| !piece.is_empty()) {
                let bytes = piece.end - piece.start;
                let resident = (mapping.resident as f64 * bytes as f64 / mapping.block.bytes as f64) as u64;
                left.push((piece.start, Mapping { block: Block { bytes, ..mapping.block }, resident }));
            }
        }
        self.by_start.extend(left.iter().copied());
        Cut { removed, left }
    }

    pub fn restore(&mut self, cut: Cut, tracks: &mut Tracks) {
        let removed = cut.removed.clone();
        // Other threads may have changed the pieces meanwhile, so settle the books before undoing.
        cut.commit(tracks);
        for (start, mapping) in removed {
            self.cut(&(start..start + mapping.block.bytes)).commit(tracks);
            mapping.add_to(tracks);
            self.by_start.insert(start, mapping);
        }
    }

    pub fn measure(
        &mut self,
        tracks: &mut Tracks,
        mut resident_bytes: impl FnMut(&Range<u64>) -> Option<u64>,
    ) {
        let mut measure = |start: u64, mapping: &mut Mapping| {
            let resident = resident_bytes(&(start..start + mapping.block.bytes))?;
            tracks.change_resident(
                mapping.block.track,
                std::mem::replace(&mut mapping.resident, resident),
                resident,
            );
            Some(())
        };
        self.unmeasured.retain(|start| {
            self.by_start.get_mut(start).is_some_and(|mapping| measure(*start, mapping).is_none())
        });
        let mut round = self.by_start.range_mut(self.cursor..);
        self.cursor = round
            .find_map(|(start, mapping)| measure(*start, mapping).is_none().then_some(*start))
            .unwrap_or(0);
    }
}

impl Cut {
    /// Returns the track of one of the mappings that were cut.
    pub fn commit(self, tracks: &mut Tracks) -> Option<TrackId> {
        self.left.iter().for_each(|(_, piece)| piece.add_to(tracks));
        for (_, mapping) in &self.removed {
            tracks.change_resident(mapping.block.track, mapping.resident, 0);
            tracks.remove(mapping.block);
        }
        self.removed.first().map(|(_, mapping)| mapping.block.track)
    }
}

impl Mapping {
    fn add_to(&self, tracks: &mut Tracks) {
        tracks.add(self.block.track, self.block.bytes);
        tracks.change_resident(self.block.track, 0, self.resident);
    }
}
