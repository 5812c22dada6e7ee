//! Says while a watch goes on which findings have opened, and which no longer hold.

use super::Report;
use super::finding::{Finding, Place, Reason};
use super::words::{label, title};
use crate::series::{Event, Frame, Moment};
use crate::verdicts::{Verdict, site_key};

/// Each look gives chance another try, so a change is told only once this many in a row agree.
const AGREEING_LOOKS: u32 = 2;

struct Entry {
    verdict: Verdict,
    place: Place,
    site: Option<String>,
    frames: Vec<Frame>,
    is_open: bool,
    /// The looks in a row that have contradicted `is_open`.
    dissent: u32,
}

impl Entry {
    fn is(&self, finding: &Finding) -> bool {
        (self.verdict, self.place) == (finding.verdict, finding.place) && self.is_at(&finding.frames)
    }

    fn is_at(&self, frames: &[Frame]) -> bool {
        site_key(&self.frames) == site_key(frames)
    }

    fn why_withdrawn(&self, report: &Report) -> String {
        let here = || report.findings.iter().filter(|it| it.place == self.place);
        let is_undecided = (report.other_growth.iter())
            .any(|it| (it.reason, it.place) == (Reason::Undecided, self.place) && self.is_at(&it.frames));
        match here().find(|it| self.is_at(&it.frames)) {
            Some(finding) => format!("its verdict is now \"{}\"", label(finding.verdict).to_lowercase()),
            None if is_undecided => "it is now undecided".into(),
            None if self.site.is_none() && here().any(|it| it.verdict == Verdict::Leak) => {
                "a line was found".into()
            }
            None => "the evidence no longer shows it".into(),
        }
    }
}

#[derive(Default)]
pub struct Bulletin(Vec<Entry>);

impl Bulletin {
    pub fn has_open(&self) -> bool {
        self.0.iter().any(|entry| entry.is_open)
    }

    /// Takes the report of the watch so far. The final one needs no second to withdraw a finding.
    pub fn update(&mut self, report: &Report, now: Moment) -> Vec<Event> {
        if report.too_short {
            return Vec::new();
        }
        for finding in report.serious() {
            if !self.0.iter().any(|entry| entry.is(finding)) {
                let Finding { verdict, place, .. } = *finding;
                let (site, frames) = (finding.site.clone(), finding.frames.clone());
                self.0.push(Entry { verdict, place, site, frames, is_open: false, dissent: 0 });
            }
        }
        let mut events = Vec::new();
        for entry in &mut self.0 {
            let finding = report.serious().find(|finding| entry.is(finding));
            entry.dissent = if finding.is_some() == entry.is_open { 0 } else { entry.dissent + 1 };
            if entry.dissent == AGREEING_LOOKS || (report.finished && entry.is_open && finding.is_none()) {
                (entry.is_open, entry.dissent) = (finding.is_some(), 0);
                let (kind, detail) = match finding {
                    Some(finding) => ("opened", format!("+{}", report.rate(finding))),
                    None => ("withdrawn", entry.why_withdrawn(report)),
                };
                let text = format!("{}: {detail}", title(entry.verdict, entry.site.as_deref(), entry.place));
                events.push(Event { step: now.step, seconds: now.seconds, kind: kind.into(), text });
            }
        }
        self.0.retain(|entry| entry.is_open || entry.dissent > 0);
        events
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::verdicts::synthetic::Watch;

    /// The events of looks after these steps, at a buffer that is full after 500.
    fn events(looks: &[u64]) -> Vec<String> {
        let mut bulletin = Bulletin::default();
        let look = |steps: &u64| {
            let mut watch = Watch::new(*steps);
            watch.observation.is_finished = *steps == 2000;
            watch.add(7, 5000, |step| 5000.0 * step.min(500.0));
            bulletin.update(&Report::new(&watch.observation, None), watch.observation.timeline.now())
        };
        looks.iter().flat_map(look).map(|it| format!("{} {} {}", it.step, it.kind, it.text)).collect()
    }

    #[test]
    fn a_buffer_that_fills_opens_once_and_is_withdrawn_once() {
        assert_eq!(
            events(&[10, 200, 300, 400, 800, 900, 1000]),
            [
                "300 opened leak at train.py:7 (heap): +5 KB and 1 block a step",
                "900 withdrawn leak at train.py:7 (heap): its verdict is now \"levelled off\""
            ]
        );
    }

    #[test]
    fn one_look_is_not_enough() {
        assert_eq!(events(&[400, 800, 400, 900]), [""; 0]);
    }

    #[test]
    fn the_end_of_the_watch_withdraws_what_its_report_does_not_hold() {
        assert!(events(&[200, 300, 2000])[1].starts_with("2000 withdrawn"));
    }
}
