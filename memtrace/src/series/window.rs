//! Cuts a range of steps out of a watch, to be judged as if it had been the whole.

use std::ops::{Range, RangeInclusive};

use super::{Gpus, Moment, Observation, Track};

struct Window {
    origin: Moment,
    /// It ends in infinity if it reaches the end of the watch.
    seconds: Range<f64>,
}

impl Window {
    fn holds(&self, moment: Moment) -> bool {
        self.seconds.contains(&moment.seconds)
    }

    fn shift(&self, seconds: f64) -> f64 {
        (seconds.min(self.seconds.end) - self.origin.seconds).max(0.0)
    }

    /// What came to an end only later is still there.
    fn shift_end(&self, end: Option<f64>) -> Option<f64> {
        end.filter(|end| *end < self.seconds.end).map(|end| self.shift(end))
    }
}

impl Observation {
    /// The last step, or the last second where time stands in for the steps.
    pub fn last_step(&self) -> u64 {
        if self.clock.is_some() { self.timeline.now().step } else { self.seconds as u64 }
    }

    /// Keeps the buckets that begin in these steps, and returns whether there are any. What a watch
    /// keeps only as a whole stays as it is: counters, block sizes, lifetimes and its quality.
    pub fn cut(&mut self, steps: &RangeInclusive<u64>) -> bool {
        let all = self.timeline.buckets();
        let step_of = |moment: Moment| if self.clock.is_some() { moment.step } else { moment.seconds as u64 };
        let buckets = all.partition_point(|it| step_of(it.start) < *steps.start())
            ..all.partition_point(|it| step_of(it.start) <= *steps.end());
        if buckets.is_empty() || buckets.len() == all.len() {
            return !buckets.is_empty();
        }
        let origin = if buckets.start == 0 { Moment::default() } else { all[buckets.start].start };
        let end = all.get(buckets.end).map_or(f64::INFINITY, |next| next.start.seconds);
        let window = Window { origin, seconds: origin.seconds..end.max(origin.seconds) };
        self.cut_bursts(&window);
        (self.origin, self.seconds) = (origin, window.shift(self.seconds));
        self.cut_tracks(&window, &buckets);
        self.cut_processes(&window, &buckets);
        self.timeline.cut(&buckets, origin);
        self.ledger.cut(&window.seconds, origin);
        self.gpus.cut(&window);
        self.kills.retain(|kill| window.holds(kill.moment));
        self.kills.iter_mut().for_each(|kill| kill.moment = kill.moment.since(origin));
        self.events.retain(|event| window.seconds.contains(&event.seconds));
        true
    }

    fn cut_bursts(&mut self, window: &Window) {
        let Some(sampling) = &mut self.sampling else { return };
        // A watch that is judged by its bursts has not kept the blocks from before them.
        sampling.since = if sampling.came_late(self.seconds) { window.shift(sampling.since) } else { 0.0 };
        sampling.bursts.retain(|burst| window.holds(burst.start));
        for burst in &mut sampling.bursts {
            let shift = |step: u64| step.saturating_sub(window.origin.step);
            burst.start = burst.start.since(window.origin);
            burst.whole_steps = shift(burst.whole_steps.start)..shift(burst.whole_steps.end);
        }
    }

    fn cut_tracks(&mut self, window: &Window, buckets: &Range<usize>) {
        for track in self.stacks.iter_mut().flat_map(|stack| &mut stack.tracks) {
            if !track.survivors.is_empty() {
                let mut survivors = std::mem::take(&mut track.survivors);
                survivors.retain(|survivor| window.holds(survivor.born));
                for survivor in &mut survivors {
                    survivor.born = survivor.born.since(window.origin);
                    survivor.died = window.shift_end(survivor.died);
                }
                *track = Track::of_survivors(track.process, survivors, self.seconds);
                continue;
            }
            let history = &mut track.history;
            history.series.cut(&self.timeline, buckets);
            history.last_rise = history.last_rise.since(window.origin);
            history.rises.retain(|rise| window.holds(*rise));
            history.rises.iter_mut().for_each(|rise| *rise = rise.since(window.origin));
            if window.seconds.end.is_finite() {
                track.outstanding = history.series.last();
            }
        }
    }

    fn cut_processes(&mut self, window: &Window, buckets: &Range<usize>) {
        for process in &mut self.processes {
            (process.since, process.until) = (window.shift(process.since), window.shift_end(process.until));
            process.old_frees.iter_mut().for_each(|(_, series)| series.cut(&self.timeline, buckets));
        }
    }
}

impl Gpus {
    fn cut(&mut self, window: &Window) {
        for cache in self.uses.iter_mut().filter_map(|it| it.cache.as_mut()) {
            let buckets = cache.timeline.buckets_within(&window.seconds);
            cache.allocated.cut(&cache.timeline, &buckets);
            cache.reserved.cut(&cache.timeline, &buckets);
            cache.timeline.cut(&buckets, window.origin);
        }
        if window.seconds.end.is_finite() {
            // How full the cards were then is not known.
            self.uses.iter_mut().for_each(|it| it.holding.card = None);
        }
        if let Some(sampling) = &mut self.sampling {
            sampling.longest = window.shift(sampling.longest.start)..window.shift(sampling.longest.end);
            sampling.bursts.retain(|burst| window.holds(burst.start));
            sampling.bursts.iter_mut().for_each(|burst| burst.start = burst.start.since(window.origin));
        }
        self.refusals.retain(|refusal| window.holds(refusal.moment));
        self.refusals.iter_mut().for_each(|refusal| refusal.moment = refusal.moment.since(window.origin));
    }
}

#[cfg(test)]
mod tests {
    use crate::report::{Report, text};
    use crate::series::Gauge;
    use crate::verdicts::synthetic::Watch;

    /// A job that leaks only from step 2,000 to step 4,000 of 6,000.
    fn report_of(first: u64, last: u64) -> String {
        let (mut watch, leak) = (Watch::new(6000), |step: f64| 5000.0 * (step - 2000.0).clamp(0.0, 2000.0));
        watch.add(7, 5000, leak);
        watch.keep_ledger(|step| vec![(Gauge::LiveHeap, leak(step))]);
        assert!(watch.observation.cut(&(first..=last)));
        text::render(&Report::new(&watch.observation, None), text::Options::default())
    }

    #[test]
    fn a_range_is_judged_by_itself_and_keeps_its_step_numbers() {
        let during = report_of(2000, 3999);
        assert!(during.starts_with("The job grew 10 MB") && during.contains("LEAK  +5 KB"), "{during}");
        assert!(!during.contains("At this rate"), "{during}");
        assert!(
            report_of(0, 1999).starts_with("No leak") && report_of(4100, u64::MAX).starts_with("No leak")
        );
        assert!(report_of(3000, u64::MAX).contains("flat since step 39"), "{}", report_of(3000, u64::MAX));
        assert!(report_of(3000, 3020).starts_with("Too short"));
        assert!(!Watch::new(6000).observation.cut(&(7000..=8000)));
    }
}
