//! Sets a report against an earlier one: did the fix work?

#[cfg(test)]
mod tests;

use schemars::JsonSchema;
use serde::Serialize;

use super::finding::{Evidence, Finding, OtherGrowth, Place, Reason};
use super::units::counted;
use super::words::Tone;
use super::{Report, Steps, fold};
use crate::series::{Basis, Frame, MemoryKind, base_name};
use crate::verdicts::{LEAST_LEAK_BYTES, Verdict, leading_frame};

/// Rates within this factor of each other are the same.
const SAME_WITHIN: f64 = 1.5;
/// A watch must have had room for this many of a leak's periods, and for this many times the least leak.
const MARGIN: f64 = 5.0;
/// Undecided growth without a line is something else, if it is below this share of a leak's rate.
const LEAST_REMNANT: f64 = 0.02;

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

/// A fix moves lines and renames functions, and a checkout may lie elsewhere. The surest likeness comes first.
const LIKENESSES: [Likeness; 5] = [
    |a, b| same_text(a, b) && same_function(a, b) && a.get(1).map(fold::name) == b.get(1).map(fold::name),
    |a, b| same_text(a, b) && same_function(a, b),
    same_text,
    |a, b| same_function(a, b) && a[0].line == b[0].line,
    same_function,
];

fn same_text(a: &[Frame], b: &[Frame]) -> bool {
    a[0].source.is_some() && a[0].source == b[0].source
}

fn same_function(a: &[Frame], b: &[Frame]) -> bool {
    let [a, b] = [&a[0], &b[0]].map(|frame| (frame.file.as_deref().map(base_name), &frame.function));
    a == b
}

fn are_alike(a: &[Frame], b: &[Frame], likeness: Likeness) -> bool {
    match [a, b].map(|frames| leading_frame(frames).map(|index| &frames[index..])) {
        [Some(a), Some(b)] => likeness(a, b),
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
        let [own, other] =
            [&*self, baseline].map(|report| report.processes.first().map(|it| it.command.clone()));
        if let Some(command) = other.filter(|other| own.as_ref() != Some(other)) {
            self.notes.push(format!("the baseline has run another command: {command}"));
        }
        if baseline.too_short {
            self.notes.push(
                "the baseline is too short for any verdict, so whatever grows here counts as new.".into(),
            );
        }
    }

    fn change(&self, baseline: &Self, before: Option<&Finding>, after: Option<&Finding>) -> Option<Change> {
        let finding = after.or(before)?;
        let rate = |report: &Self, it: &Finding| match self.has_clock_of(baseline) {
            true => format!("{} a {}", it.amount(it.amount_per_step()), report.unit()),
            false => format!("{} a second", it.amount(it.amount_per_step() * report.steps_a_second())),
        };
        let (status, detail) = match (before, after) {
            (Some(before), Some(after)) => {
                let status = match self.pace(after, baseline) / baseline.pace(before, self) {
                    ratio if ratio > SAME_WITHIN => Status::Faster,
                    ratio if ratio < 1.0 / SAME_WITHIN => Status::Slower,
                    _ => Status::Same,
                };
                let moved = before.site.as_ref().filter(|_| before.site != after.site);
                let moved = moved.map_or(String::new(), |site| format!(" at {site}"));
                let is_same_line =
                    are_alike(&before.frames, &after.frames, |a, b| a[0].source == b[0].source);
                let guess = if is_same_line { "" } else { ", another line of this function" };
                (status, format!("{}, was {}{moved}{guess}", rate(self, after), rate(baseline, before)))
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

    fn has_clock_of(&self, other: &Self) -> bool {
        (&self.steps.source, &self.steps.setting) == (&other.steps.source, &other.steps.setting)
    }

    fn steps_a_second(&self) -> f64 {
        if self.steps.source == Steps::TIME { 1.0 } else { self.steps.count as f64 / self.seconds }
    }

    /// How many of its steps one unit of the comparison has. That is a second where the clocks differ.
    fn steps_a_unit(&self, other: &Self) -> f64 {
        if self.has_clock_of(other) { 1.0 } else { self.steps_a_second() }
    }

    fn pace(&self, finding: &Finding, other: &Self) -> f64 {
        finding.amount_per_step() * self.steps_a_unit(other)
    }

    fn in_steps_of(&self, baseline: &Self, steps: u64) -> f64 {
        steps as f64 / self.steps_a_unit(baseline) * baseline.steps_a_unit(self)
    }

    /// Whether this watch has gone on for long enough to show a finding of the baseline's.
    fn could_show(&self, baseline: &Self, before: &Finding) -> bool {
        let [length, start] =
            [self.steps.count, self.curves.first_step].map(|it| self.in_steps_of(baseline, it));
        let Evidence { basis, from_step, to_step, .. } = before.evidence;
        // What only the census shows takes about as long to show again.
        let needed = match basis {
            Basis::Blocks if !self.is_sampled => MARGIN * LEAST_LEAK_BYTES / before.bytes_per_step,
            _ => to_step.saturating_sub(from_step) as f64 / 2.0,
        };
        let (held, onset) = (to_step.saturating_sub(from_step) as f64, from_step as f64);
        // A leak that began late may begin as late again.
        let wait = if onset > held / 10.0 { (onset + held / 2.0 - start).max(0.0) } else { 0.0 };
        let periods = MARGIN * before.period_steps.unwrap_or(0) as f64;
        let lacks_ledger = baseline.covers_ledger && !self.covers_ledger && basis != Basis::Blocks;
        !self.too_short && !lacks_ledger && length >= needed.min(0.9 * held).max(periods).max(wait)
    }

    /// Why it may still be there, although it was not found.
    fn doubt(&self, baseline: &Self, before: &Finding) -> Option<&'static str> {
        let may_be_it = |place: Place, frames: &[Frame]| {
            let is_unnamed = frames.is_empty() || before.frames.is_empty();
            let is_alike = are_alike(frames, &before.frames, |a, b| same_text(a, b) || same_function(a, b));
            place.memory == before.place.memory && (is_unnamed || is_alike)
        };
        let is_far_smaller = |it: &OtherGrowth| {
            let steps = self.in_steps_of(baseline, it.evidence.to_step.saturating_sub(it.evidence.from_step));
            it.frames.is_empty()
                && (it.evidence.change_bytes as f64) < LEAST_REMNANT * before.bytes_per_step * steps
        };
        let mut undecided =
            self.other_growth.iter().filter(|it| it.reason == Reason::Undecided && !is_far_smaller(it));
        // A leak may have lost its line or gained one, or have moved to another device.
        let is_leak = |it: &Finding| matches!(it.verdict, Verdict::Leak | Verdict::Unexplained);
        let has_changed =
            |it: &Finding| it.frames.is_empty() || before.frames.is_empty() || it.place != before.place;
        let is_its_kind = |it: &Finding| it.verdict == before.verdict || (is_leak(it) && is_leak(before));
        let mut others = self.serious().filter(|it| is_its_kind(it) && has_changed(it));
        if !self.could_show(baseline, before) {
            Some("this watch is too short to show it")
        } else if before.place.memory == MemoryKind::Gpu && self.devices.is_empty() {
            Some("this watch has seen no GPU memory")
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
