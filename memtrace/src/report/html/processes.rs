//! The section that sets ranks, and the job's other processes, side by side.

use anyhow::Result;
use maud::{Markup, html};

use super::findings::numbered;
use super::plot::{Chart, Colour, Look, TALL, Trace, Unit};
use crate::report::Report;
use crate::report::job::Process;
use crate::report::units::{bytes, duration, inert};
use crate::series::Role;

const MOST_LINES: usize = 10;
const MOST_ROWS: usize = 64;

/// One rank, or all processes that have one name.
struct Group<'a> {
    members: Vec<&'a Process>,
    gains: Vec<(f64, f64)>,
    /// If it is drawn.
    colour: Option<Colour>,
}

fn groups(report: &Report) -> Vec<Group<'_>> {
    let group = |(members, totals): &(Vec<usize>, Vec<f64>)| {
        let running: Vec<_> = report.along_steps(totals).into_iter().filter(|point| point.1 > 0.0).collect();
        let gains = running.iter().map(|(step, total)| (*step, total - running[0].1)).collect();
        Group {
            members: members.iter().map(|index| &report.processes[*index]).collect(),
            gains,
            colour: None,
        }
    };
    let is_in_scope = |it: &&Process| report.scope.as_ref().is_none_or(|scope| scope.holds_process(it.pid));
    report.curves.processes.iter().map(group).filter(|group| group.members.iter().any(is_in_scope)).collect()
}

fn row(report: &Report, group: &Group) -> Markup {
    let (last, count) = (group.members[group.members.len() - 1], group.members.len());
    let has = |pids: &[u32]| group.members.iter().any(|member| pids.contains(&member.pid));
    html! {
        tr {
            td title=(inert(&last.command)) {
                @if let Some(colour) = group.colour { (colour.swatch()) }
                (last.name)
                @match last.ended_after_seconds {
                    _ if count > 1 => span .quiet { " × " (count) },
                    Some(end) => span .quiet { ", ended after " (duration(end)) },
                    None => {}
                }
            }
            td .number { @if count == 1 { (last.pid) } }
            td .number { @if let Some(memory) = last.memory.as_ref().filter(|_| count == 1) { (bytes(memory.last.rss as f64)) } }
            td .number { @if let Some((_, gain)) = group.gains.last() { (bytes(*gain)) } }
            td {
                @for (number, finding) in numbered(report).filter(|(_, it)| has(&it.pids)) {
                    a .mark href={ "#finding-" (number) } title=(inert(&finding.title())) { (number) }
                }
            }
        }
    }
}

pub fn section(report: &Report) -> Result<Markup> {
    let mut groups = groups(report);
    let is_rank = |group: &Group| group.members[0].role == Role::Rank;
    // Ranks should all look alike, and nothing else should distract from one that does not.
    let has_ranks = groups.iter().filter(|group| is_rank(group)).count() > 1;
    let drawn = groups.iter_mut().filter(|group| !has_ranks || is_rank(group)).take(MOST_LINES);
    let traces = drawn.enumerate().map(|(index, group)| {
        // The strong colours come first.
        let colour = *group.colour.insert(Colour::cool([0, 7, 2, 4, 5, 8, 6, 1, 3, 9][index]));
        Trace { name: group.members[0].name.clone(), colour, look: Look::Line, points: group.gains.clone() }
    });
    let (title, units) = (format!("Growth, by {}", report.unit()), (Unit::Steps(report.unit()), Unit::Bytes));
    let chart = Chart { title, units, height: TALL, traces: traces.collect() };
    Ok(html! {
        @if groups.len() > 1 {
            section #processes {
                h2 { (if has_ranks { "Ranks side by side" } else { "Processes side by side" }) }
                .panels {
                    (chart.render()?)
                    .scrolls {
                        table {
                            tr { th { "Process" } th .number { "PID" } th .number { "RSS" } th .number { "Growth" } th { "Findings" } }
                            @for group in groups.iter().take(MOST_ROWS) { (row(report, group)) }
                        }
                        @if groups.len() > MOST_ROWS { p .quiet { "The JSON report lists the rest." } }
                    }
                }
            }
        }
    })
}
