//! All that is remembered of a stack whose blocks have outlived a sample.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::{Level, Moment, Sample, Series};

const MOST_RISES: usize = 64;
const MOST_EXACT_VALUES: usize = 16;
const SIGNIFICANT_BITS: u32 = 4;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History {
    /// Mappings count by their resident bytes here.
    pub series: Series,
    /// When the latest runs of new highs began. Unlike the series, they keep single steps apart.
    pub rises: VecDeque<Moment>,
    /// When the sizes asked for last reached a new high.
    pub last_rise: Moment,
    pub peak_bytes: u64,
    /// Of the blocks that outlived a sample.
    pub sizes: Tally,
    pub lifetimes_ms: Tally,
    highest_asked: u64,
    sample_after_rise: Option<u64>,
}

impl History {
    /// `asked` differs from `level.bytes` for mappings, whose pages come in later.
    pub fn record(&mut self, sample: Sample, level: Level, asked: u64) {
        self.series.record(sample, level);
        self.peak_bytes = self.peak_bytes.max(level.bytes);
        if asked > self.highest_asked {
            (self.highest_asked, self.last_rise) = (asked, sample.moment);
            if self.sample_after_rise.replace(sample.number + 1) != Some(sample.number) {
                if self.rises.len() == MOST_RISES {
                    self.rises.pop_front();
                }
                self.rises.push_back(sample.moment);
            }
        }
    }

    pub fn count_block(&mut self, bytes: u64, lifetime_ms: u64) {
        self.sizes.add(bytes);
        self.lifetimes_ms.add(lifetime_ms);
    }
}

/// Counts of values, for histograms. There is one for each stack, so it is sparse, and rounds when it grows.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Tally(Vec<(u64, u64)>);

impl Tally {
    pub fn add(&mut self, exact: u64) {
        let place = |value| self.0.binary_search_by_key(&value, |(known, _)| *known);
        let dropped_bits = (u64::BITS - exact.leading_zeros()).saturating_sub(SIGNIFICANT_BITS);
        let has_room = self.0.len() < MOST_EXACT_VALUES || place(exact).is_ok();
        let value =
            if has_room { exact } else { exact >> dropped_bits << dropped_bits | 1 << dropped_bits >> 1 };
        match place(value) {
            Ok(index) => self.0[index].1 += 1,
            Err(index) => self.0.insert(index, (value, 1)),
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Each value with its count.
    pub fn iter(&self) -> impl Iterator<Item = (u64, u64)> {
        self.0.iter().copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tally_stays_small_and_keeps_its_sum() {
        let mut tally = Tally::default();
        (1..=100_000).for_each(|value| tally.add(value));
        let sum: u64 = tally.iter().map(|(value, count)| value * count).sum();
        assert!(tally.iter().count() < 150);
        assert!(sum.abs_diff(5_000_050_000) < 50_000_000, "{sum}");
    }
}
