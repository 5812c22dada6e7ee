//! Sets a report against an earlier one: did the fix work?

use schemars::JsonSchema;
use serde::Serialize;

use super::finding::{Finding, Place, Reason};
use super::units::counted;
use super::words::Tone;
use super::{Report, Steps, fold};
use crate::series::{Basis, Frame};
use crate::verdicts::{LEAST_LEAK_BYTES, Verdict, leading_frame};

/// Rates within this factor of each other are the same.
const SAME_WITHIN: f64 = 1.5;
/// A watch must have had room for this many of a leak's periods, and for this many times the least leak.
const MARGIN: f64 = 5.0;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Status {
    New,
    Faster,
    Same,
    Slower,
    /// It was not found again, but the later watch cannot rule it out.
    Unproven,
    Gone,
}

#[derive(Serialize, JsonSchema)]
pub struct Change {
    pub status: Status,
    verdict: Verdict,
    #[serde(flatten)]
    place: Place,
    site: Option<String>,
    baseline_site: Option<String>,
    bytes_per_step: Option<f64>,
    baseline_bytes_per_step: Option<f64>,
    pub text: String,
}

impl Status {
    pub fn label(self) -> (Tone, &'static str) {
        match self {
            Self::New => (Tone::Bad, "New"),
            Self::Faster => (Tone::Bad, "Faster"),
            Self::Same => (Tone::Bad, "Same"),
            Self::Slower => (Tone::Doubtful, "Slower"),
            Self::Unproven => (Tone::Doubtful, "Unproven"),
            Self::Gone => (Tone::Good, "Gone"),
        }
    }
}

/// Each stack begins at its leading frame.
type Likeness = fn(&[Frame], &[Frame]) -> bool;

/// A fix moves lines, and a checkout may lie elsewhere. So sites in one function match by their text and
/// caller, then by their text, then by their number, and at last in any case.
const LIKENESSES: [Likeness; 4] = [
    |a, b| {
        a[0].source.is_some()
            && a[0].source == b[0].source
            && a.get(1).map(fold::name) == b.get(1).map(fold::name)
    },
    |a, b| a[0].source.is_some() && a[0].source == b[0].source,
    |a, b| a[0].line == b[0].line,
    |_, _| true,
];

fn are_alike(a: &[Frame], b: &[Frame], likeness: Likeness) -> bool {
    let home = |frame: &Frame| {
        (frame.file.as_deref().map(fold::base_name).map(str::to_owned), frame.function.clone())
    };
    match [a, b].map(|frames| leading_frame(frames).map(|index| &frames[index..])) {
        [Some(a), Some(b)] => home(&a[0]) == home(&b[0]) && likeness(a, b),
        [None, None] => fold::site(a) == fold::site(b),
        _ => false,
    }
}

impl Report {
    pub fn compare_with(&mut self, baseline: &Self) {
        let mut unmatched: Vec<&Finding> = self.serious().collect();
        let mut pairs: Vec<(&Finding, Option<&Finding>)> = baseline.serious().map(|it| (it, None)).collect();
        for likeness in LIKENESSES {
            for (before, after) in pairs.iter_mut().filter(|(_, after)| after.is_none()) {
                let is_its = |it: &&Finding| {
                    (it.verdict, it.place) == (before.verdict, before.place)
                        && are_alike(&it.frames, &before.frames, likeness)
                };
                *after = unmatched.iter().position(is_its).map(|index| unmatched.remove(index));
            }
        }
        let known = pairs.into_iter().map(|(before, after)| self.change(baseline, Some(before), after));
        let new = unmatched.into_iter().map(|after| self.change(baseline, None, Some(after)));
        let mut changes: Vec<Change> = known.chain(new).flatten().collect();
        changes.sort_by_key(|change| change.status);
        self.comparison = Some(changes);
        if baseline.too_short {
            self.notes.push(
                "the baseline is too short for any verdict, so whatever grows here counts as new.".into(),
            );
        }
    }

    fn change(&self, baseline: &Self, before: Option<&Finding>, after: Option<&Finding>) -> Option<Change> {
        let finding = after.or(before)?;
        let rate =
            |report: &Self, it: &Finding| format!("{} a {}", it.amount(it.amount_per_step()), report.unit());
        let (status, detail) = match (before, after) {
            (Some(before), Some(after)) => {
                let status = match self.pace(after, baseline) / baseline.pace(before, self) {
                    ratio if ratio > SAME_WITHIN => Status::Faster,
                    ratio if ratio < 1.0 / SAME_WITHIN => Status::Slower,
                    _ => Status::Same,
                };
                let moved = before.site.as_ref().filter(|_| before.site != after.site);
                let moved = moved.map_or(String::new(), |site| format!(" at {site}"));
                (status, format!("{}, was {}{moved}", rate(self, after), rate(baseline, before)))
            }
            (Some(before), None) => match self.doubt(baseline, before) {
                Some(doubt) => (Status::Unproven, format!("was {}; {doubt}", rate(baseline, before))),
                None => (Status::Gone, format!("was {}", rate(baseline, before))),
            },
            _ => (Status::New, rate(self, finding)),
        };
        Some(Change {
            status,
            verdict: finding.verdict,
            place: finding.place,
            site: after.and_then(|it| it.site.clone()),
            baseline_site: before.and_then(|it| it.site.clone()),
            bytes_per_step: after.map(|it| it.bytes_per_step),
            baseline_bytes_per_step: before.map(|it| it.bytes_per_step),
            text: format!("{}: {detail}", finding.title()),
        })
    }

    /// How many of its steps one unit of the comparison has. That is a second where the clocks differ.
    fn steps_a_unit(&self, other: &Self) -> f64 {
        let is_same = self.steps.source == other.steps.source || self.steps.source == Steps::TIME;
        if is_same { 1.0 } else { self.steps.count as f64 / self.seconds }
    }

    fn pace(&self, finding: &Finding, other: &Self) -> f64 {
        finding.amount_per_step() * self.steps_a_unit(other)
    }

    /// Why it may still be there, although it was not found.
    fn doubt(&self, baseline: &Self, before: &Finding) -> Option<&'static str> {
        let steps = self.steps.count as f64 / self.steps_a_unit(baseline) * baseline.steps_a_unit(self);
        // What only the census shows takes about as long to show again.
        let needed = match before.evidence.basis {
            Basis::Blocks if !self.is_sampled => MARGIN * LEAST_LEAK_BYTES / before.bytes_per_step,
            _ => before.evidence.to_step.saturating_sub(before.evidence.from_step) as f64 / 2.0,
        };
        let needed = needed
            .min(baseline.steps.count as f64 * 0.9)
            .max(MARGIN * before.period_steps.unwrap_or(0) as f64);
        let may_be_it = |place: Place, frames: &[Frame]| {
            let is_unnamed = frames.is_empty() || before.frames.is_empty();
            place.memory == before.place.memory
                && (is_unnamed || are_alike(frames, &before.frames, |_, _| true))
        };
        let mut undecided = self.other_growth.iter().filter(|it| it.reason == Reason::Undecided);
        let is_other_cause = |it: &&Finding| {
            [it.verdict, before.verdict].iter().any(|it| !matches!(it, Verdict::Leak | Verdict::Unexplained))
        };
        let mut others = self
            .serious()
            .filter(|it| !is_other_cause(it) && (it.frames.is_empty() || before.frames.is_empty()));
        if self.too_short
            || steps < needed
            || (baseline.covers_ledger && !self.covers_ledger && before.evidence.basis != Basis::Blocks)
        {
            Some("this watch is too short to show it")
        } else if undecided.any(|it| may_be_it(it.place, &it.frames))
            || others.any(|it| may_be_it(it.place, &it.frames))
        {
            Some("something still grows that may be the same")
        } else {
            self.has_doubts().then_some("this watch has gaps")
        }
    }

    pub(super) fn comparison_sentence(&self) -> (Tone, String) {
        let changes = self.comparison.as_deref().unwrap_or_default();
        let count = |statuses: &[Status]| changes.iter().filter(|it| statuses.contains(&it.status)).count();
        let (gone, new, unproven) =
            (count(&[Status::Gone]), count(&[Status::New]), count(&[Status::Unproven]));
        let (earlier, left) = (changes.len() - new, changes.len() - new - gone - unproven);
        if earlier == 0 && new == 0 {
            return (
                Tone::Plain,
                "Neither this watch nor its baseline has a finding that needs action.".into(),
            );
        } else if gone == changes.len() {
            return (Tone::Good, "Fixed: all that grew in the baseline has stopped.".into());
        }
        let parts = [(gone, "gone"), (left, "still there"), (unproven, "not proven gone"), (new, "new")];
        let parts: Vec<String> =
            parts.iter().filter(|it| it.0 > 0).map(|(count, what)| format!("{count} {what}")).collect();
        let tone = if left + new > 0 { Tone::Bad } else { Tone::Doubtful };
        (
            tone,
            format!("Against the baseline's {}: {}.", counted(earlier as f64, "finding"), parts.join(", ")),
        )
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::verdicts::synthetic::Watch;

    /// Each leak has a line, its text, its bytes a step and its period.
    fn report(steps: u64, leaks: &[(u32, &str, f64, f64)]) -> Report {
        let mut watch = Watch::new(steps);
        for &(line, source, rate, period) in leaks {
            let function = source.split('.').next().unwrap();
            let frame =
                Frame { source: Some(source.into()), ..Frame::python(function, "train.py", Some(line)) };
            watch.add(line, 100, |step| rate * period * (step / period).floor()).frames =
                [Arc::new(frame)].into();
        }
        Report::new(&watch.observation, None)
    }

    fn compare(before: &Report, mut after: Report) -> Vec<(Status, Option<String>)> {
        after.compare_with(before);
        after.comparison.unwrap().into_iter().map(|change| (change.status, change.baseline_site)).collect()
    }

    #[test]
    fn findings_are_followed_across_a_fix_that_moves_their_lines() {
        let before = report(
            800,
            &[(10, "a.fixed", 9000.0, 1.0), (11, "a.moved", 5000.0, 1.0), (20, "b.before", 4000.0, 1.0)],
        );
        let after = report(
            800,
            &[(10, "a.moved", 5000.0, 1.0), (22, "b.edited", 1000.0, 1.0), (30, "c.new", 700.0, 1.0)],
        );
        let site = |line| Some(format!("train.py:{line}"));
        assert_eq!(
            compare(&before, after),
            [
                (Status::New, None),
                (Status::Same, site(11)),
                (Status::Slower, site(20)),
                (Status::Gone, site(10))
            ]
        );
    }

    #[test]
    fn a_watch_that_could_not_have_shown_a_leak_does_not_prove_it_gone() {
        let before = report(2000, &[(10, "a.rare", 9000.0, 200.0)]);
        let status = |steps, leaks| compare(&before, report(steps, leaks))[0].0;
        assert_eq!(
            [status(10, &[]), status(300, &[]), status(1200, &[])],
            [Status::Unproven, Status::Unproven, Status::Gone]
        );
        assert_eq!(status(1200, &[(10, "a.rare", 9000.0, 380.0)]), Status::Unproven);
    }
}
