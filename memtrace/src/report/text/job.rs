//! The lines of the text report that speak of the whole job.

use console::Style;

use super::Page;
use crate::report::units::{bytes, duration};
use crate::series::{Gauge, LimitSource};

/// A job without findings whose memory moved by less than this gets no sum.
const LEAST_CHANGE: u64 = 8_000_000;
const MOST_NAMED: usize = 3;

fn row_name(gauge: Gauge) -> &'static str {
    match gauge {
        Gauge::LiveHeap => "live heap",
        Gauge::FreeHeap => "free heap",
        Gauge::PythonObjects => "Python objects",
        Gauge::FreePython => "free Python pools",
        Gauge::Shared => "shared",
        Gauge::File => "file pages",
        Gauge::Copied => "copied pages",
        Gauge::Swapped => "swapped",
        Gauge::Processes => "new processes",
        _ => "other mappings",
    }
}

impl Page<'_> {
    pub(super) fn sum(&mut self) {
        let Some(sum) = self.report.ledger.as_ref().filter(|_| !self.report.too_short) else { return };
        if !self.report.needs_action() && sum.grew_bytes.unsigned_abs() < LEAST_CHANGE {
            return;
        }
        let mut rows: Vec<(i64, &str)> = sum.rows.iter().map(|row| (row.bytes, row_name(row.kind))).collect();
        rows.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
        rows.push((sum.unexplained_bytes, "unexplained"));
        let least = rows.iter().map(|(bytes, _)| bytes.abs()).max().unwrap_or(0) / 100;
        let rows = rows
            .iter()
            .filter(|(size, _)| size.abs() > least)
            .map(|(size, name)| format!("{} {name}", bytes(*size as f64)));
        let verb = if sum.grew_bytes < 0 { "shrank" } else { "grew" };
        let line = format!(
            "The job {verb} {}: {}",
            bytes(sum.grew_bytes.abs() as f64),
            rows.collect::<Vec<_>>().join(", ")
        );
        self.line(Style::new().bold(), line.trim_end_matches(": "));
    }

    pub(super) fn grew_unjudged(&self) -> bool {
        !self.report.covers_ledger
            && self.report.ledger.as_ref().is_some_and(|sum| sum.grew_bytes >= LEAST_CHANGE as i64)
    }

    pub(super) fn limit(&mut self) {
        let Some(outlook) = &self.report.limit else { return };
        let whose =
            if outlook.limit.source == LimitSource::Machine { "the machine's" } else { "its cgroup's" };
        let limit = format!("{whose} {}", bytes(outlook.limit.bytes as f64));
        if outlook.crawling {
            let line =
                format!("CRAWLING  The job has filled {limit}, and spends its time reclaiming or swapping.");
            self.line(Style::new().red().bold(), &line);
        } else if let Some(left) = outlook.seconds_left {
            let [expected, earliest, latest] = [left.expected, left.earliest, left.latest].map(duration);
            let used = bytes(outlook.limit.used_bytes as f64);
            let line = format!(
                "At this rate it fills {limit} ({used} used) in about {expected} ({earliest} to {latest})."
            );
            self.line(Style::new().bold(), &line);
        }
    }

    /// By their roles, where the job has more than one process.
    pub(super) fn processes(&self, pids: &[u32]) -> String {
        let all = &self.report.processes;
        let name = |pid: &u32| {
            all.iter().rfind(|process| process.observed.pid == *pid).map_or("", |process| &process.name)
        };
        match pids {
            [] => "the job".into(),
            [pid] if all.len() == 1 => format!("pid {pid}"),
            _ if pids.len() > MOST_NAMED => format!("{} processes", pids.len()),
            _ => pids.iter().map(|pid| format!("{} (pid {pid})", name(pid))).collect::<Vec<_>>().join(", "),
        }
    }
}
