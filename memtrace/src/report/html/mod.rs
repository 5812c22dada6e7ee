//! The report as one page that needs no network. Its template escapes all text, and its script only adds
//! hovering, zooming and searching.

mod findings;
mod flame;
mod job;
mod plot;
mod processes;

use anyhow::Result;
use maud::{DOCTYPE, Markup, PreEscaped, html};

use super::Report;
use super::units::{counted, duration, inert};
use super::words::{self, Tone};
use crate::series::{MemoryKind, Role};
use crate::verdicts::Verdict;

const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; script-src 'unsafe-inline'; img-src data:";
const LONGEST_COMMAND: usize = 300;

impl Tone {
    fn class(self) -> &'static str {
        match self {
            Self::Bad => "bad",
            Self::Doubtful => "doubtful",
            Self::Good => "good",
            Self::Plain => "plain",
        }
    }
}

pub fn render(report: &Report) -> Result<String> {
    let (tone, verdict) = verdict(report);
    let (verdict, advice) = verdict
        .split_at(verdict.find(". A ").filter(|_| report.too_short).map_or(verdict.len(), |end| end + 1));
    let main = report.processes.iter().find(|it| matches!(it.role, Role::Main | Role::Rank));
    let command = main.or(report.processes.first()).map(|it| inert(&it.command)).unwrap_or_default();
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta http-equiv="Content-Security-Policy" content=(POLICY);
                meta name="viewport" content="width=device-width, initial-scale=1";
                link rel="icon" href="data:,";
                title { "memtrace: " (inert(verdict)) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header .(tone.class()) {
                    p .origin { b { "memtrace" } code { (console::truncate_str(&command, LONGEST_COMMAND, "…")) } }
                    h1 { (inert(verdict)) }
                    p .quiet {
                        @if report.needs_action() { (counted(report.serious().count() as f64, "finding")) " to act on. " }
                        "Watched " (report.watched()) " from " (report.started_at.replace('T', " ").replace('Z', " UTC"))
                        @if report.processes.len() > 1 { ", in " (report.processes.len()) " processes" } ". "
                        @if let Some(job) = report.job_sentence() { (inert(&job)) " " }
                        (report.scope_sentence().unwrap_or_default())
                    }
                    @if !advice.is_empty() { p .note { (advice) } }
                    @for note in &report.notes { p .note { "Note: " (inert(note)) } }
                }
                main {
                    (comparison(report))
                    (findings::kills(report))
                    (findings::refusals(report))
                    (job::memory(report)?)
                    (job::devices(report)?)
                    (findings::serious(report)?)
                    (processes::section(report)?)
                    (flame::section(report))
                    (findings::others(report))
                    (events(report))
                }
                footer .quiet {
                    @for line in report.method() { (line) " " }
                    "Written by memtrace " (env!("CARGO_PKG_VERSION")) "."
                }
                script { (PreEscaped(include_str!("page.js"))) }
            }
        }
    };
    Ok(page.into_string() + "\n")
}

fn capitalised(text: &str) -> String {
    text.chars().take(1).flat_map(char::to_uppercase).chain(text.chars().skip(1)).collect()
}

/// Leak or not, which line, and how long the job has.
fn verdict(report: &Report) -> (Tone, String) {
    if let Some(kill) = report.oom_kills.last().filter(|_| report.was_killed()) {
        return (Tone::Bad, format!("Killed for want of memory. {}", kill.explanation()));
    }
    if let Some(refusal) =
        report.out_of_memory.iter().rfind(|it| !it.granted && report.aftermath(it).is_none())
    {
        return (Tone::Bad, format!("Out of memory: {}.", report.refusal_sentence(refusal).2));
    }
    let Some((_, first)) = findings::numbered(report).next() else {
        return report.headline().or_else(|| report.limit_sentence()).unwrap_or((Tone::Plain, String::new()));
    };
    let amount = format!("{} a {}", first.amount(first.amount_per_step()), report.unit());
    let kind = match first.place.memory {
        MemoryKind::Heap | MemoryKind::Threads | MemoryKind::Descriptors => String::new(),
        _ => format!(" ({})", words::memory(first.place)),
    };
    let cause = match first.site.as_ref().filter(|_| first.verdict == Verdict::Leak) {
        Some(site) => format!("{site} leaks {amount}{kind}"),
        None => format!("{} takes {amount}", capitalised(&first.title())),
    };
    let host = report
        .limit
        .iter()
        .filter_map(|limit| Some((limit.seconds_left?, words::limit_name(limit.source, limit.bytes))));
    let devices =
        report.devices.iter().filter_map(|it| Some((it.seconds_left?, words::device_name(it.memory.device))));
    let soonest = host.chain(devices).min_by(|a, b| a.0.expected.total_cmp(&b.0.expected));
    let outlook = match soonest {
        _ if report.scope.as_ref().is_some_and(|scope| !scope.is_whole_job()) => String::new(),
        _ if report.limit.as_ref().is_some_and(|limit| limit.crawling) => {
            ", and the job is crawling at its limit".into()
        }
        Some((left, what)) => format!(", and the job fills {what} in about {}", duration(left.expected)),
        None => String::new(),
    };
    (Tone::Bad, format!("{cause}{outlook}."))
}

fn badge(tone: Tone, label: &str) -> Markup {
    html! { span .badge .(tone.class()) { (label) } }
}

fn comparison(report: &Report) -> Markup {
    html! {
        @if let Some(changes) = &report.comparison {
            section #comparison {
                h2 { (report.comparison_sentence().1) }
                ul .rows {
                    @for change in changes {
                        @let (tone, label) = change.status.label();
                        li { (badge(tone, label)) span { (inert(&capitalised(&change.text))) } }
                    }
                }
            }
        }
    }
}

fn events(report: &Report) -> Markup {
    html! {
        @if !report.events.is_empty() {
            section #events {
                h2 { "While it was watched" }
                ul .rows {
                    @for event in &report.events {
                        li {
                            (badge(Tone::Plain, &inert(&event.kind)))
                            span { "After " (duration(event.seconds)) ": " (inert(&event.text)) }
                        }
                    }
                }
            }
        }
    }
}
