//! What a report says of a kill by the kernel.

use super::{limit_name, memory};
use crate::report::finding::Place;
use crate::report::kill::{LastAllocation, OomKill};
use crate::report::units::{bytes, counted, duration, number};
use crate::series::Cause;

const MOST_VICTIMS: usize = 3;

impl OomKill {
    /// Who died, when, and at which limit.
    pub fn sentence(&self) -> String {
        let killed =
            self.processes.iter().filter(|it| it.killed).map(|it| format!("{} (pid {})", it.name, it.pid));
        let victims = match self.victims.len() {
            ..=MOST_VICTIMS => killed.collect::<Vec<_>>().join(", "),
            count => format!("{count} processes"),
        };
        let step =
            if self.step > 0 { format!(" and {}", counted(self.step as f64, "step")) } else { String::new() };
        let limit =
            self.limit.as_ref().map(|limit| format!(", at {}", limit_name(limit.source, limit.bytes)));
        format!(
            "the kernel killed {victims} after {}{step}{}",
            duration(self.seconds),
            limit.unwrap_or_default()
        )
    }

    pub fn explanation(&self) -> String {
        let [before, held, leaked] =
            [self.before_bytes, self.bytes, self.leaked_bytes].map(|it| bytes(it as f64));
        let rise = bytes(self.bytes.saturating_sub(self.before_bytes) as f64);
        let finding = self.finding.as_deref().unwrap_or_default();
        let beside = self.finding.as_ref().map(|it| format!(" The {it} had taken only {leaked}."));
        let beside = beside.unwrap_or_default();
        match self.cause {
            Cause::Leak => {
                format!(
                    "It kept growing: the {finding} had taken {leaked} since the watch began, and the job held {held}."
                )
            }
            Cause::Spike => {
                let site = self.site.as_ref().map_or(String::new(), |site| format!(" at {site}"));
                format!(
                    "A spike on a plateau, not a leak: the job was level at {before}, and then took {rise} more{site}.{beside}"
                )
            }
            Cause::Outside => format!(
                "The job held only {held}. Other processes, or files in memory such as those in /dev/shm, took the rest.{beside}"
            ),
            Cause::Unknown if self.floors.is_empty() => {
                "It died before its first reading, so the cause is unknown.".into()
            }
            Cause::Unknown => format!(
                "The cause is not clear: the job held {before} before its last moments, and {held} at the end.{beside}"
            ),
        }
    }

    /// `None` if it died before its first reading. `curve` is drawn into the sentence.
    pub fn growth(&self, curve: &str) -> Option<String> {
        let (first, before) = (bytes(*self.floors.first()? as f64), bytes(self.before_bytes as f64));
        let sign = if self.bytes_per_hour < 0.0 { "" } else { "+" };
        Some(format!(
            "Before it: {first}{curve} to {before}, lately {sign}{} an hour.",
            bytes(self.bytes_per_hour)
        ))
    }

    /// Each process's bytes, and who it is.
    pub fn shares(&self) -> impl Iterator<Item = (String, String)> {
        self.processes.iter().map(|it| {
            let share = number(100.0 * it.bytes as f64 / self.bytes.max(1) as f64);
            let fate = if it.killed { ", killed" } else { "" };
            (bytes(it.bytes as f64), format!("{share}% in {} (pid {}){fate}", it.name, it.pid))
        })
    }

    pub fn last_allocation(&self, it: &LastAllocation) -> String {
        let (size, calls) = (bytes(it.bytes as f64), counted(it.blocks as f64, "piece"));
        let kind = memory(Place::new(it.memory, None));
        format!("In the last {}: {size} in {calls}, {kind}", duration(self.last_seconds))
    }
}
