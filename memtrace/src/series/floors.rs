//! The lowest level and the peak in each bucket of the timeline. A level that does not change costs nothing.

use std::ops::{Add, Range, Sub};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::{Sample, Timeline};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Level {
    pub bytes: u64,
    pub blocks: u64,
}

impl Level {
    pub fn block(bytes: u64) -> Self {
        Self { bytes, blocks: 1 }
    }

    pub fn scaled(self, factor: f64) -> Self {
        let [bytes, blocks] = [self.bytes, self.blocks].map(|it| (it as f64 * factor).round() as u64);
        Self { bytes, blocks }
    }

    pub fn floor(self, other: Self) -> Self {
        Self { bytes: self.bytes.min(other.bytes), blocks: self.blocks.min(other.blocks) }
    }
}

impl Add for Level {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            bytes: self.bytes.saturating_add(other.bytes),
            blocks: self.blocks.saturating_add(other.blocks),
        }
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
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Change {
    pub bucket: u64,
    pub floor: Level,
    pub peak_bytes: u64,
    /// Holds until the next change.
    pub last: Level,
}

impl Change {
    fn to(level: Level, bucket: u64) -> Self {
        Self { bucket, floor: level, peak_bytes: level.bytes, last: level }
    }

    fn then(self, later: Self) -> Self {
        Self {
            floor: self.floor.floor(later.floor),
            peak_bytes: self.peak_bytes.max(later.peak_bytes),
            ..later
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Series {
    /// Shared with snapshots until it changes. A recording keeps it apart, to rewrite only its end.
    #[serde(skip)]
    pub changes: Arc<Vec<Change>>,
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

    pub fn record(&mut self, sample: Sample, level: Level) {
        let (new, before) = (Change::to(level, sample.bucket()), self.last());
        if level == before {
            return;
        }
        self.widen(sample.width);
        let changes = Arc::make_mut(&mut self.changes);
        match changes.last_mut() {
            Some(change) if change.bucket == new.bucket => *change = change.then(new),
            _ if sample.opens_bucket() => changes.push(new),
            _ => changes.push(Change::to(before, new.bucket).then(new)),
        }
    }

    fn widen(&mut self, width: u32) {
        let shift = width - std::mem::replace(&mut self.width, width);
        if shift == 0 {
            return;
        }
        let (changes, mut before) = (Arc::make_mut(&mut self.changes), Level::default());
        for change in changes.iter_mut() {
            if change.bucket.trailing_zeros() < shift {
                *change = Change::to(before, change.bucket).then(*change);
            }
            change.bucket >>= shift;
            before = change.last;
        }
        changes.dedup_by(|later, earlier| {
            let is_same = later.bucket == earlier.bucket;
            if is_same {
                *earlier = earlier.then(*later);
            }
            is_same
        });
    }

    fn for_each_bucket<T: Clone>(&self, timeline: &Timeline, pick: impl Fn(Change) -> T) -> Vec<T> {
        let mut series = self.clone();
        series.widen(timeline.width());
        let mut values = Vec::with_capacity(timeline.buckets().len());
        let mut level = Level::default();
        for change in series.changes.iter() {
            values.resize(change.bucket as usize, pick(Change::to(level, 0)));
            values.push(pick(*change));
            level = change.last;
        }
        values.resize(timeline.buckets().len(), pick(Change::to(level, 0)));
        values
    }

    /// One for each of the timeline's buckets.
    pub fn floors(&self, timeline: &Timeline) -> Vec<Level> {
        self.for_each_bucket(timeline, |change| change.floor)
    }

    pub fn peaks(&self, timeline: &Timeline) -> Vec<u64> {
        self.for_each_bucket(timeline, |change| change.peak_bytes)
    }

    /// Keeps these of the timeline's buckets, and numbers them from zero.
    pub fn cut(&mut self, timeline: &Timeline, buckets: &Range<usize>) {
        self.widen(timeline.width());
        let index = |bucket: usize| self.changes.partition_point(|change| change.bucket < bucket as u64);
        let (earlier, within) = self.changes[..index(buckets.end)].split_at(index(buckets.start));
        let is_level =
            !buckets.is_empty() && within.first().is_none_or(|it| it.bucket > buckets.start as u64);
        let carried = earlier.last().filter(|_| is_level).map(|change| Change::to(change.last, 0));
        let within = within.iter().map(|it| Change { bucket: it.bucket - buckets.start as u64, ..*it });
        self.changes = Arc::new(carried.into_iter().chain(within).collect());
    }

    /// Whether it can have been recorded along this timeline.
    pub fn fits(&self, timeline: &Timeline) -> bool {
        let last_bucket =
            |change: &Change| change.bucket.checked_shr(timeline.width().checked_sub(self.width)?);
        self.width <= timeline.width()
            && self.changes.is_sorted_by(|a, b| a.bucket < b.bucket)
            && self
                .changes
                .last()
                .is_none_or(|it| last_bucket(it).is_some_and(|it| it < timeline.buckets().len() as u64))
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
        fn floors_and_peaks_are_those_of_all_samples(runs in prop::collection::vec((0..9u64, 1..400usize), 1..40)) {
            let levels: Vec<Level> = runs.iter().flat_map(|&(bytes, length)| vec![Level::block(bytes); length]).collect();
            let (mut timeline, mut series) = (Timeline::default(), Series::default());
            for level in &levels {
                let sample = timeline.add(Moment::default());
                series.record(sample, *level);
            }
            let buckets = levels.chunks(1 << timeline.width());
            let peaks: Vec<u64> = buckets.clone().map(|bucket| bucket.iter().map(|it| it.bytes).max().unwrap()).collect();
            let expected: Vec<Level> = buckets.map(|bucket| bucket.iter().copied().reduce(Level::floor).unwrap()).collect();
            prop_assert!(expected.len() <= 1024);
            prop_assert!(series.fits(&timeline));
            prop_assert_eq!((series.floors(&timeline), series.peaks(&timeline)), (expected.clone(), peaks));
            let part = expected.len() / 3..expected.len() / 2;
            series.cut(&timeline, &part);
            prop_assert_eq!(&series.floors(&timeline)[..part.len()], &expected[part]);
        }
    }
}
