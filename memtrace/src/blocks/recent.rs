//! The latest pieces by which allocators have grown their heaps. Between bursts, only these show who asked.

use std::collections::VecDeque;
use std::ops::Range;

use super::Owner;
use crate::series::Level;

const MOST_PIECES: usize = 256;
const MERGE_SECONDS: f64 = 1.0;

struct Piece {
    addresses: Range<u64>,
    calls: u64,
    owner: Owner,
    seconds: f64,
}

#[derive(Default)]
pub struct RecentGrowth(VecDeque<Piece>);

impl RecentGrowth {
    pub fn add(&mut self, owner: Owner, addresses: Range<u64>, seconds: f64) {
        match self.0.back_mut() {
            Some(last)
                if (last.owner, last.addresses.end) == (owner, addresses.start)
                    && seconds - last.seconds < MERGE_SECONDS =>
            {
                (last.addresses.end, last.calls) = (addresses.end, last.calls + 1);
            }
            _ => self.0.push_back(Piece { addresses, calls: 1, owner, seconds }),
        }
        if self.0.len() > MOST_PIECES {
            self.0.pop_front();
        }
    }

    /// A piece loses all from the start of the range on, which is how heaps shrink.
    pub fn release(&mut self, range: &Range<u64>) {
        self.0.retain_mut(|Piece { addresses, .. }| {
            if addresses.start < range.end {
                addresses.end = addresses.end.min(range.start);
            }
            !addresses.is_empty()
        });
    }

    pub fn since(&self, seconds: f64) -> impl Iterator<Item = (Owner, Level)> {
        let pieces = self.0.iter().filter(move |piece| piece.seconds >= seconds);
        pieces.map(|it| (it.owner, Level { bytes: it.addresses.end - it.addresses.start, blocks: it.calls }))
    }
}
