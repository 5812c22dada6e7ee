//! The sections that speak of single sites.

use std::collections::BTreeMap;

use anyhow::Result;
use maud::{Markup, html};

use super::plot::{Chart, Colour, LOW, Look, Trace, Unit};
use super::{badge, capitalised};
use crate::report::finding::{Distribution, Finding, Reason};
use crate::report::units::{binary_bytes, bytes, counted, duration, inert, number};
use crate::report::words::{Tone, label, memory};
use crate::report::{Report, fold};
use crate::series::{Basis, Frame, Origin};
use crate::verdicts::{Verdict, leading_frame};

const MOST_FINDINGS: usize = 50;
const MOST_BARS: usize = 6;

/// Its floors along the steps.
pub fn curve(finding: &Finding) -> Vec<(f64, f64)> {
    let (floors, first) = (&finding.evidence.floors, finding.evidence.first_step as f64);
    // Each is the floor of a window, and so stands at that window's start.
    let window = (finding.evidence.to_step as f64 - first) / floors.len() as f64;
    let (lowest, highest) =
        (*floors.iter().min().unwrap_or(&0) as f64, *floors.iter().max().unwrap_or(&0) as f64);
    // After bursts they are of all blocks of its sizes, and not all of those are its own.
    let own = match finding.evidence.basis {
        Basis::Blocks | Basis::Ledger => 1.0,
        _ => (finding.bytes_per_step * window * floors.len() as f64 / (highest - lowest)).min(1.0),
    };
    let base = if finding.evidence.basis == Basis::Blocks { 0.0 } else { lowest };
    (0..)
        .zip(floors)
        .map(|(index, floor)| (first + window * f64::from(index), (*floor as f64 - base) * own))
        .collect()
}

/// The user's line with its text, the folded stack, and all frames on request.
fn stack(frames: &[Frame]) -> Markup {
    let leading = leading_frame(frames);
    let chain = fold::chain(&frames[..leading.unwrap_or(frames.len())]);
    html! {
        @if let Some((frame, outer)) = leading.and_then(|index| frames[index..].split_first()) {
            .source {
                .where title=(inert(&fold::full_place(frame).unwrap_or_default())) { (inert(&fold::located(frame))) }
                @if let Some(source) = &frame.source { code { (inert(source)) } }
            }
            @let callers = fold::callers(frame, outer);
            @if !callers.is_empty() { p .chain { span .quiet { "called from " } (inert(&callers.join(", "))) } }
        }
        @if !chain.is_empty() { p .chain { span .quiet { "allocates through " } (inert(&chain.join(" › "))) } }
        (all_frames(frames))
    }
}

fn all_frames(frames: &[Frame]) -> Markup {
    html! {
        @if !frames.is_empty() {
            details {
                summary { "Full stack, " (counted(frames.len() as f64, "frame")) }
                ol .frames {
                    @for frame in frames {
                        li .own[frame.origin != Origin::Framework] {
                            (inert(&fold::full_name(frame))) " "
                            span .quiet { (inert(&fold::full_place(frame).unwrap_or_default())) }
                        }
                    }
                }
            }
        }
    }
}

/// Single values where there are few, and else ranges that are equally wide on a logarithmic scale.
fn histogram(title: &str, distribution: &Distribution, describe: fn(f64) -> String) -> Markup {
    let Distribution { counts, max, .. } = distribution;
    let least = counts.iter().map(|it| it.0).find(|value| *value > 0.0).unwrap_or(1.0).max(max / 1e3);
    let mut bars: BTreeMap<usize, (f64, f64, f64)> = BTreeMap::new();
    for (index, (value, count)) in counts.iter().enumerate() {
        let range =
            (((value / least).ln() / (max / least).ln() * MOST_BARS as f64) as usize).min(MOST_BARS - 1);
        let bar =
            bars.entry(if counts.len() <= MOST_BARS { index } else { range }).or_insert((*value, 0.0, 0.0));
        *bar = (bar.0, *value, bar.2 + *count as f64);
    }
    let mut bars: Vec<_> = bars.into_values().collect();
    bars.dedup_by(|later, earlier| {
        let looks_same = describe(later.0) == describe(earlier.1);
        *earlier = if looks_same { (earlier.0, later.1, earlier.2 + later.2) } else { *earlier };
        looks_same
    });
    let all: f64 = bars.iter().map(|bar| bar.2).sum();
    html! {
        table .bars {
            caption { (title) }
            @for (from, to, count) in &bars {
                tr {
                    td .number { (describe(*from)) @if describe(*from) != describe(*to) { " to " (describe(*to)) } }
                    td .bar { i style={ "width:" (format!("{:.1}", 100.0 * count / all)) "%" } {} }
                    td .number { (number(100.0 * count / all)) "%" }
                }
            }
        }
    }
}

fn finding(report: &Report, number: usize, finding: &Finding) -> Result<Markup> {
    let is_estimate = !matches!(finding.evidence.basis, Basis::Blocks | Basis::Ledger);
    let trace =
        Trace { name: "floor".into(), colour: Colour::BAD, look: Look::Shaded, points: curve(finding) };
    let chart = Chart {
        title: format!(
            "What it holds{}, by {}",
            if is_estimate { " (estimated)" } else { "" },
            report.unit()
        ),
        units: (Unit::Steps(report.unit()), if finding.is_counted() { Unit::Count } else { Unit::Bytes }),
        height: LOW,
        traces: vec![trace],
    };
    Ok(html! {
        section .finding id={ "finding-" (number) } {
            h2 { span .mark { (number) } (badge(Tone::Bad, label(finding.verdict))) "+" (report.rate(finding)) }
            p .quiet {
                @if !finding.is_counted() { (bytes(finding.bytes_per_hour)) " an hour · " (memory(finding.place)) " · " }
                (report.names(&finding.pids)) " · " (report.unit()) "s "
                (finding.evidence.from_step) " to " (finding.evidence.to_step)
            }
            (stack(&finding.frames))
            @for line in report.explanations(finding) { p { (inert(&line)) } }
            @if let Some(remedy) = finding.remedy { p .remedy { (remedy) } }
            .panels {
                (chart.render()?)
                div {
                    @if let Some(sizes) = &finding.block_sizes { (histogram("Block sizes", sizes, bytes)) }
                    @if let Some(ages) = &finding.lifetime_seconds { (histogram("Lifetimes so far", ages, duration)) }
                }
            }
        }
    })
}

fn and_more(count: usize) -> Markup {
    html! { @if count > MOST_FINDINGS { p .quiet { "And " (count - MOST_FINDINGS) " smaller, which the JSON report lists." } } }
}

/// Leaks come first. Fragmentation may be faster, but it is often a leak that pins it.
pub fn numbered(report: &Report) -> impl Iterator<Item = (usize, &Finding)> {
    let is_named_leak = |finding: &&Finding| finding.verdict == Verdict::Leak && finding.site.is_some();
    let (leaks, others): (Vec<_>, Vec<_>) = report.serious().partition(is_named_leak);
    (1..=MOST_FINDINGS).zip(leaks.into_iter().chain(others))
}

pub fn serious(report: &Report) -> Result<Markup> {
    Ok(html! {
        @for (number, it) in numbered(report) { (finding(report, number, it)?) }
        (and_more(report.serious().count()))
    })
}

/// What needs no action, the undecided first.
pub fn others(report: &Report) -> Markup {
    let mut growths: Vec<_> = report.other_growth.iter().collect();
    growths.sort_by_key(|growth| growth.reason != Reason::Undecided);
    let mut rows: Vec<_> = growths.into_iter().map(|growth| (growth.sentence(""), &growth.frames)).collect();
    let harmless = report.findings.iter().filter(|finding| !finding.verdict.needs_action());
    let undecided = rows.partition_point(|((tone, _), _)| *tone == Tone::Doubtful);
    rows.splice(undecided..undecided, harmless.map(|it| ((Tone::Good, report.harmless(it)), &it.frames)));
    html! {
        @if !rows.is_empty() {
            section #others {
                h2 { "Also seen" }
                ul .rows {
                    @for ((tone, sentence), frames) in rows.iter().take(MOST_FINDINGS) {
                        @let (kind, rest) = sentence.split_once(": ").unwrap_or(("", sentence));
                        li { (badge(*tone, kind)) div { (inert(rest)) (all_frames(frames)) } }
                    }
                }
                (and_more(rows.len()))
            }
        }
        @if let Some(stacks) = &report.outstanding {
            section #outstanding {
                h2 { "Outstanding" }
                @for it in stacks {
                    h3 { (bytes(it.bytes as f64)) " in " (counted(it.blocks as f64, "block")) ", " (memory(it.place)) }
                    (stack(&it.frames))
                }
            }
        }
    }
}

pub fn kills(report: &Report) -> Markup {
    html! {
        @for kill in report.oom_kills.iter().rev() {
            section .refusal {
                h2 { (badge(Tone::Bad, "OOM kill")) (capitalised(&kill.sentence())) }
                p { (inert(&kill.explanation())) " " (kill.growth("").unwrap_or_default()) }
                .scrolls {
                    table { @for (size, text) in kill.shares() { tr { td .number { (size) } td .wide { (text) } } } }
                }
                @for allocation in &kill.last_allocations {
                    h3 { (kill.last_allocation(allocation)) }
                    (stack(&allocation.frames))
                }
            }
        }
    }
}

/// The latest first, since that is the one that may have ended the job.
pub fn refusals(report: &Report) -> Markup {
    html! {
        @for refusal in report.out_of_memory.iter().rev() {
            @let (tone, label, sentence) = report.refusal_sentence(refusal);
            section .refusal {
                h2 { (badge(tone, label)) (sentence) }
                (stack(&refusal.frames))
                p { (capitalised(&refusal.place.figures())) }
                .scrolls {
                    table {
                        @for (size, text) in refusal.shares(usize::MAX) {
                            tr { td .number { (binary_bytes(size)) } td .wide { (inert(&text)) } }
                        }
                    }
                }
                @for other in &refusal.other_devices { p .quiet { (report.place(other)) ": " (other.figures()) } }
                @if let Some(aftermath) = report.aftermath(refusal) { p { (aftermath) } }
                @if let Some(remedy) = refusal.remedy { p .remedy { (remedy) } }
            }
        }
    }
}
