//! The lowest level in each bucket of the timeline. A level that does not change costs nothing.

use std::ops::{Add, Sub};

use super::{Sample, Timeline};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Level {
    pub bytes: u64,
    pub blocks: u64,
}

impl Level {
    pub fn block(bytes: u64) -> Self {
        Self { bytes, blocks: 1 }
    }

    pub fn floor(self, other: Self) -> Self {
        Self { bytes: self.bytes.min(other.bytes), blocks: self.blocks.min(other.blocks) }
    }
}

impl Add for Level {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { bytes: self.bytes.saturating_add(other.bytes), blocks: self.blocks + other.blocks }
    }
}

impl Sub for Level {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_sub(other.bytes),
            blocks: self.blocks.saturating_sub(other.blocks),
        }
    }
}

/// A bucket in which the level changed.
#[derive(Clone, Copy, Debug)]
struct Change {
    bucket: u64,
    floor: Level,
    /// Holds until the next change.
    last: Level,
}

#[derive(Clone, Debug, Default)]
pub struct Series {
    changes: Vec<Change>,
    /// The timeline's width when `changes` was last touched.
    width: u32,
}

impl Series {
    pub fn last(&self) -> Level {
        self.changes.last().map(|change| change.last).unwrap_or_default()
    }

    /// Whether a bucket's floor lies below an earlier one's.
    pub fn has_fallen(&self) -> bool {
        self.changes.windows(2).any(|pair| pair[1].floor.bytes < pair[0].floor.bytes)
    }

    /// Needs calling only for the samples at which the level differs from the one before.
    pub fn record(&mut self, sample: Sample, level: Level) {
        self.widen(sample.width);
        let (bucket, before) = (sample.bucket(), self.last());
        match self.changes.last_mut() {
            Some(change) if change.bucket == bucket => {
                *change = Change { bucket, floor: change.floor.floor(level), last: level }
            }
            _ => {
                let floor = if sample.opens_bucket() { level } else { before.floor(level) };
                self.changes.push(Change { bucket, floor, last: level });
            }
        }
    }

    fn widen(&mut self, width: u32) {
        let shift = width - std::mem::replace(&mut self.width, width);
        if shift == 0 {
            return;
        }
        let mut before = Level::default();
        for change in &mut self.changes {
            if change.bucket.trailing_zeros() < shift {
                change.floor = change.floor.floor(before);
            }
            change.bucket >>= shift;
            before = change.last;
        }
        self.changes.dedup_by(|later, earlier| {
            let is_same = later.bucket == earlier.bucket;
            if is_same {
                *earlier = Change { floor: earlier.floor.floor(later.floor), ..*later };
            }
            is_same
        });
    }

    /// One for each of the timeline's buckets.
    pub fn floors(&self, timeline: &Timeline) -> Vec<Level> {
        let mut series = self.clone();
        series.widen(timeline.width());
        let mut floors = Vec::with_capacity(timeline.buckets().len());
        let mut level = Level::default();
        for change in series.changes {
            floors.resize(change.bucket as usize, level);
            floors.push(change.floor);
            level = change.last;
        }
        floors.resize(timeline.buckets().len(), level);
        floors
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::series::Moment;

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]
        #[test]
        fn floors_are_those_of_all_samples(runs in prop::collection::vec((0..9u64, 1..400usize), 1..40)) {
            let levels: Vec<Level> = runs.iter().flat_map(|&(bytes, length)| vec![Level::block(bytes); length]).collect();
            let (mut timeline, mut series) = (Timeline::default(), Series::default());
            for level in &levels {
                let sample = timeline.add(Moment::default());
                if *level != series.last() {
                    series.record(sample, *level);
                }
            }
            let buckets = levels.chunks(1 << timeline.width());
            let expected: Vec<Level> = buckets.map(|bucket| bucket.iter().copied().reduce(Level::floor).unwrap()).collect();
            prop_assert!(expected.len() <= 1024);
            prop_assert_eq!(series.floors(&timeline), expected);
        }
    }
}
