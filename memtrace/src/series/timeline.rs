//! When samples were taken. Samples are kept in buckets, which widen as the watch goes on.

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
        self.last = Some(sample);
        sample
    }

    /// Marks all buckets from `since` on.
    pub fn mark_loss(&mut self, since: f64) {
        let first = self.buckets.partition_point(|bucket| bucket.start.seconds <= since).saturating_sub(1);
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
