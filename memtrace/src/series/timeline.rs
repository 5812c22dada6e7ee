//! When samples were taken. Samples are kept in buckets, which widen as the watch goes on.

use std::ops::Range;

const MOST_BUCKETS: usize = 1024;

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Moment {
    /// Since the attach.
    pub step: u64,
    pub seconds: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Bucket {
    pub start: Moment,
    pub lost_events: bool,
}

/// Where one sample belongs.
#[derive(Clone, Copy, Debug)]
pub struct Sample {
    pub number: u64,
    pub moment: Moment,
    /// Buckets hold two to the power of this many samples.
    pub width: u32,
}

#[derive(Clone, Default)]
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
