//! When samples were taken. Samples are kept in buckets, which widen as the watch goes on.

use std::ops::Range;

use serde::{Deserialize, Serialize};

const MOST_BUCKETS: usize = 1024;
/// A process may spend this long on freeing everything before it ends.
const SHUTDOWN_SECONDS: f64 = 10.0;

/// From when on a process that was watched between these seconds may have been shutting down.
pub fn shutdown_start(since: f64, until: f64) -> f64 {
    until - SHUTDOWN_SECONDS.min((until - since) / 4.0)
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(from = "(u64, f64)", into = "(u64, f64)")]
pub struct Moment {
    /// Since the attach.
    pub step: u64,
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[serde(from = "(Moment, bool)", into = "(Moment, bool)")]
pub struct Bucket {
    pub start: Moment,
    pub lost_events: bool,
}

/// Where one sample belongs.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Sample {
    pub number: u64,
    pub moment: Moment,
    /// Buckets hold two to the power of this many samples.
    pub width: u32,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Timeline {
    buckets: Vec<Bucket>,
    last: Option<Sample>,
    lossy_until: Option<f64>,
}

impl Timeline {
    pub fn add(&mut self, moment: Moment) -> Sample {
        let mut sample =
            Sample { number: self.last.map_or(0, |last| last.number + 1), moment, width: self.width() };
        if sample.bucket() == MOST_BUCKETS as u64 {
            sample.width += 1;
            let merge = |[a, b]: &[Bucket; 2]| Bucket { lost_events: a.lost_events || b.lost_events, ..*a };
            self.buckets = self.buckets.as_chunks().0.iter().map(merge).collect();
        }
        if sample.opens_bucket() {
            self.buckets.push(Bucket { start: moment, lost_events: false });
        }
        if let Some(bucket) = self.buckets.last_mut() {
            bucket.lost_events |= self.lossy_until.is_some();
        }
        self.lossy_until.take_if(|until| moment.seconds > *until);
        self.last = Some(sample);
        sample
    }

    /// Marks the buckets of these seconds, also those whose samples are still waiting in the ring.
    pub fn mark_loss(&mut self, seconds: Range<f64>) {
        self.lossy_until = Some(seconds.end);
        let first =
            self.buckets.partition_point(|bucket| bucket.start.seconds <= seconds.start).saturating_sub(1);
        self.buckets[first..].iter_mut().for_each(|bucket| bucket.lost_events = true);
    }

    pub fn buckets(&self) -> &[Bucket] {
        &self.buckets
    }

    pub fn width(&self) -> u32 {
        self.last.map_or(0, |last| last.width)
    }

    pub fn now(&self) -> Moment {
        self.last.map(|last| last.moment).unwrap_or_default()
    }

    /// The buckets that begin in these seconds.
    pub fn buckets_within(&self, seconds: &Range<f64>) -> Range<usize> {
        let index = |seconds: f64| self.buckets.partition_point(|bucket| bucket.start.seconds < seconds);
        index(seconds.start)..index(seconds.end)
    }

    /// Keeps these buckets, and counts from `origin`.
    pub fn cut(&mut self, buckets: &Range<usize>, origin: Moment) {
        let end = self.buckets.get(buckets.end).map_or(self.now(), |next| next.start).since(origin);
        let shifted = |bucket: &Bucket| Bucket { start: bucket.start.since(origin), ..*bucket };
        self.buckets = self.buckets[buckets.clone()].iter().map(shifted).collect();
        let number = ((buckets.len() as u64) << self.width()).saturating_sub(1);
        self.last = self.last.map(|last| Sample { number, moment: end, ..last });
    }

    /// Whether it can have been recorded.
    pub fn is_sound(&self) -> bool {
        let moments = || self.buckets.iter().map(|bucket| bucket.start).chain([self.now()]);
        self.buckets.len() <= MOST_BUCKETS
            && self.width() < u64::BITS - MOST_BUCKETS.ilog2()
            && moments().all(|moment| moment.seconds.is_finite())
            && moments().is_sorted_by_key(|moment| moment.step)
    }
}

impl Moment {
    /// What lies before `origin` comes to lie on it.
    pub fn since(self, origin: Self) -> Self {
        Self {
            step: self.step.saturating_sub(origin.step),
            seconds: (self.seconds - origin.seconds).max(0.0),
        }
    }
}

// A recording holds thousands of moments and buckets, so it leaves the names of their fields out.
impl From<(u64, f64)> for Moment {
    fn from((step, seconds): (u64, f64)) -> Self {
        Self { step, seconds }
    }
}

impl From<Moment> for (u64, f64) {
    fn from(moment: Moment) -> Self {
        (moment.step, moment.seconds)
    }
}

impl From<(Moment, bool)> for Bucket {
    fn from((start, lost_events): (Moment, bool)) -> Self {
        Self { start, lost_events }
    }
}

impl From<Bucket> for (Moment, bool) {
    fn from(bucket: Bucket) -> Self {
        (bucket.start, bucket.lost_events)
    }
}

impl Sample {
    pub fn bucket(self) -> u64 {
        self.number >> self.width
    }

    pub fn opens_bucket(self) -> bool {
        self.bucket() << self.width == self.number
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_loss_marks_the_samples_that_arrive_after_it_was_noticed() {
        let mut timeline = Timeline::default();
        timeline.add(Moment::default());
        timeline.mark_loss(1.5..2.5);
        (1..5).for_each(|step| _ = timeline.add(Moment { step, seconds: step as f64 }));
        let marks: Vec<bool> = timeline.buckets().iter().map(|bucket| bucket.lost_events).collect();
        assert_eq!(marks, [true, true, true, true, false]);
    }
}
