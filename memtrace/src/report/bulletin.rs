//! Says while a watch goes on which findings have opened, and which no longer hold.

use serde::Serialize;

use super::Report;
use super::finding::{Finding, Place, Reason};
use super::words::{hold, label, title};
use crate::series::{Event, Frame, Hold, Moment};
use crate::verdicts::{Verdict, site_key};

/// Each look gives chance another try, so a change is told only once this many in a row agree.
const AGREEING_LOOKS: u32 = 2;
const OPENED: &str = "opened";

/// A finding, as it was last seen.
#[derive(Clone, Serialize)]
pub struct Notice {
    pub verdict: Verdict,
    #[serde(flatten)]
    pub place: Place,
    pub site: Option<String>,
    pub pids: Vec<u32>,
    /// If all of those are of one rank.
    pub rank: Option<u32>,
    pub bytes_per_second: f64,
    pub bytes_per_step: f64,
    pub remedy: Option<&'static str>,
    pub held_by: Option<Vec<String>>,
    pub hold: Option<Hold>,
    #[serde(skip)]
    frames: Vec<Frame>,
}

pub struct Change {
    pub is_open: bool,
    pub notice: Notice,
    /// Its rate, or why it no longer holds.
    pub detail: String,
}

struct Entry {
    notice: Notice,
    is_open: bool,
    /// The looks in a row that have contradicted `is_open`.
    dissent: u32,
    /// Its holder has been asked for, and has been told.
    is_sought: bool,
    is_hold_told: bool,
}

impl Entry {
    fn new(notice: Notice, is_open: bool) -> Self {
        let has_hold = notice.hold.is_some();
        Self { notice, is_open, dissent: 0, is_sought: has_hold, is_hold_told: has_hold && is_open }
    }
}

impl Change {
    pub fn text(&self) -> String {
        format!("{}: {}", self.notice.title(), self.detail)
    }

    pub fn event(&self, now: Moment) -> Event {
        let kind = if self.is_open { OPENED } else { "withdrawn" };
        Event { step: now.step, seconds: now.seconds, kind: kind.into(), text: self.text() }
    }
}

impl Notice {
    fn new(finding: &Finding, report: &Report) -> Self {
        let rank_of = |pid: &u32| report.processes.iter().rfind(|it| it.pid == *pid)?.rank;
        let rank = finding
            .pids
            .first()
            .and_then(rank_of)
            .filter(|rank| finding.pids.iter().all(|pid| rank_of(pid) == Some(*rank)));
        let Finding { verdict, place, bytes_per_step, bytes_per_hour, remedy, .. } = *finding;
        let (site, pids, frames) = (finding.site.clone(), finding.pids.clone(), finding.frames.clone());
        Self {
            verdict,
            place,
            site,
            pids,
            rank,
            bytes_per_second: bytes_per_hour / 3600.0,
            bytes_per_step,
            remedy,
            held_by: finding.held_by.clone(),
            hold: finding.hold.clone(),
            frames,
        }
    }

    fn title(&self) -> String {
        title(self.verdict, self.site.as_deref(), self.place)
    }

    pub fn hold_text(&self) -> Option<String> {
        Some(format!("{}. {}", self.title(), hold::sentence(self.hold.as_ref()?)))
    }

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
    /// With the findings open that an earlier watch has told of.
    pub fn resume(report: &Report) -> Self {
        let is_told = |notice: &Notice| {
            let last =
                report.events.iter().rfind(|event| event.text.starts_with(&format!("{}: ", notice.title())));
            last.is_some_and(|event| event.kind == OPENED)
        };
        let told = report.serious().map(|it| Notice::new(it, report)).filter(is_told);
        Self(told.map(|notice| Entry::new(notice, true)).collect())
    }

    pub fn open(&self) -> impl Iterator<Item = &Notice> {
        self.0.iter().filter(|entry| entry.is_open).map(|entry| &entry.notice)
    }

    pub fn close_all(&mut self, why: &str) -> Vec<Change> {
        let open = self.0.drain(..).filter(|entry| entry.is_open);
        open.map(|entry| Change { is_open: false, notice: entry.notice, detail: why.to_owned() }).collect()
    }

    /// Says so once for each leak that has a stack.
    pub fn has_new_leak(&mut self) -> bool {
        let leaks =
            self.0.iter_mut().filter(|it| it.notice.verdict == Verdict::Leak && !it.notice.frames.is_empty());
        leaks
            .map(|entry| std::mem::replace(&mut entry.is_sought, true))
            .filter(|was_sought| !was_sought)
            .count()
            > 0
    }

    /// Each open leak once, when its holder has been looked for.
    pub fn new_holds(&mut self) -> Vec<Notice> {
        let held = self.0.iter_mut().filter(|entry| entry.is_open && entry.notice.hold.is_some());
        held.filter_map(|entry| {
            (!std::mem::replace(&mut entry.is_hold_told, true)).then(|| entry.notice.clone())
        })
        .collect()
    }

    /// Whether the next look may bring a change.
    pub fn is_in_doubt(&self) -> bool {
        self.0.iter().any(|entry| entry.dissent > 0)
    }

    /// Takes the report of the watch so far. The final one needs no second to withdraw a finding.
    pub fn update(&mut self, report: &Report) -> Vec<Change> {
        if report.too_short {
            return Vec::new();
        }
        for finding in report.serious() {
            match self.0.iter_mut().find(|entry| entry.notice.is(finding)) {
                Some(entry) => entry.notice = Notice::new(finding, report),
                None => self.0.push(Entry::new(Notice::new(finding, report), false)),
            }
        }
        let mut changes = Vec::new();
        for entry in &mut self.0 {
            let finding = report.serious().find(|finding| entry.notice.is(finding));
            entry.dissent = if finding.is_some() == entry.is_open { 0 } else { entry.dissent + 1 };
            if entry.dissent == AGREEING_LOOKS || (report.finished && entry.is_open && finding.is_none()) {
                (entry.is_open, entry.dissent) = (finding.is_some(), 0);
                let detail = match finding {
                    Some(finding) => format!("+{}", report.rate(finding)),
                    None => entry.notice.why_withdrawn(report),
                };
                changes.push(Change { is_open: entry.is_open, notice: entry.notice.clone(), detail });
            }
        }
        self.0.retain(|entry| entry.is_open || entry.dissent > 0);
        changes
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
            let changes = bulletin.update(&Report::new(&watch.observation, None));
            changes.iter().map(|it| it.event(watch.observation.timeline.now())).collect::<Vec<_>>()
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
