//! The sections that speak of the whole job: its memory and its GPUs.

use anyhow::Result;
use maud::{Markup, html};

use super::capitalised;
use super::findings::curve;
use super::plot::{Chart, Colour, LOW, Look, TALL, Trace, Unit, value_at};
use crate::report::Report;
use crate::report::finding::Finding;
use crate::report::gpu::{DeviceReport, Point};
use crate::report::units::bytes;
use crate::report::words::{row_name, time_left};
use crate::series::{Gauge, MemoryKind};
use crate::verdicts::Verdict;

/// A cause with less than this share of the largest one is left out.
const LEAST_SHARE: f64 = 0.01;

impl Report {
    pub(super) fn along_steps(&self, values: &[f64]) -> Vec<(f64, f64)> {
        self.curves
            .steps
            .iter()
            .map(|step| step + self.curves.first_step as f64)
            .zip(values.iter().copied())
            .collect()
    }
}

/// The row of the ledger that a finding's bytes are a part of.
fn row_of(finding: &Finding) -> Option<Gauge> {
    match (finding.verdict, finding.place.memory) {
        (Verdict::Leak, MemoryKind::Heap) => Some(Gauge::LiveHeap),
        (Verdict::Leak, MemoryKind::Python) => Some(Gauge::PythonObjects),
        (Verdict::Leak, MemoryKind::Mapping) => Some(Gauge::Mappings),
        (Verdict::Leak, MemoryKind::Shared) => Some(Gauge::Shared),
        _ => None,
    }
}

/// What a leak has gained by each of the job's steps.
fn gains_of(leak: &Finding, steps: &[(f64, f64)]) -> Vec<(f64, f64)> {
    let curve = curve(leak);
    let ((_, first), (end, last)) = curve.first().copied().zip(curve.last().copied()).unwrap_or_default();
    // Its curve ends where its last window begins.
    let held = |step: f64| value_at(&curve, step).unwrap_or(last + leak.bytes_per_step * (step - end));
    steps.iter().map(|(step, _)| (*step, (held(*step) - first).max(0.0))).collect()
}

/// The ledger's rows, with the largest leaks taken out of theirs.
fn causes(report: &Report) -> Vec<Trace> {
    let named = report.serious().filter(|it| it.site.is_some() && row_of(it).is_some());
    let (named, mut leaks, mut rows): (Vec<_>, _, _) =
        (named.zip(Colour::HOT).collect(), Vec::new(), Vec::new());
    let trace = |name, colour, points| Trace { name, colour, look: Look::Stacked, points };
    for (index, (gauge, floors)) in report.curves.rows.iter().enumerate() {
        let mut rest = report.along_steps(floors);
        let its = named.iter().filter(|(leak, _)| row_of(leak) == Some(*gauge));
        let mut its: Vec<Trace> =
            its.map(|(leak, colour)| trace(leak.title(), *colour, gains_of(leak, &rest))).collect();
        for (point, (_, row)) in rest.iter_mut().enumerate() {
            // Pages that were never written are not resident, so leaks can hold more than their row.
            let held: f64 = its.iter().map(|leak| leak.points[point].1).sum();
            its.iter_mut().for_each(|leak| leak.points[point].1 *= (*row / held.max(1.0)).clamp(0.0, 1.0));
            *row = (*row - held).max(0.0);
        }
        let other = if its.is_empty() || *gauge == Gauge::Mappings { "" } else { "other " };
        rows.push(trace(format!("{other}{}", row_name(*gauge)), Colour::cool(index), rest));
        leaks.append(&mut its);
    }
    leaks.append(&mut rows);
    let height = |trace: &Trace| trace.points.iter().map(|point| point.1).fold(0.0, f64::max);
    let least = LEAST_SHARE * leaks.iter().map(height).fold(0.0, f64::max);
    leaks.into_iter().filter(|trace| height(trace) > least).collect()
}

fn toward_the_limit(report: &Report) -> Chart {
    let curves = &report.curves;
    let trace = |name: &str, colour, look, points| Trace { name: name.into(), colour, look, points };
    let (Some(limit), Some(now)) = (&report.limit, curves.total.last()) else {
        return in_all(report);
    };
    let Some(left) = limit.seconds_left.filter(|_| !report.was_killed()) else { return in_all(report) };
    // The limit counts all that shares it with the job.
    let (full, used) = (limit.bytes as f64, limit.used_bytes as f64);
    let past =
        curves.seconds.iter().zip(&curves.total).map(|(at, total)| (at - report.seconds, total - now + used));
    let end = left.latest.min(2.0 * left.expected);
    let zone = vec![
        (0.0, used),
        (left.earliest, full),
        (end, full),
        (end, used + (full - used) * end / left.latest.max(1e-9)),
    ];
    let traces = vec![
        trace("", Colour::BAD, Look::Zone, zone),
        trace(
            &format!("in use, {}", bytes(used)),
            Colour::cool(0),
            Look::Shaded,
            past.chain([(0.0, used)]).collect(),
        ),
        trace(
            &format!("full {}", time_left(left)),
            Colour::BAD,
            Look::Dashed,
            vec![(0.0, used), (left.expected, full)],
        ),
        trace(
            &format!("limit, {}", bytes(full)),
            Colour::INK,
            Look::Line,
            vec![(-report.seconds, full), (end, full)],
        ),
    ];
    Chart {
        title: "Toward the limit, from the end of the watch".into(),
        units: (Unit::Seconds, Unit::Bytes),
        height: TALL,
        traces,
    }
}

/// Where there is no forecast.
fn in_all(report: &Report) -> Chart {
    let curves = &report.curves;
    let trace = |name: &str, colour, look, values: &[f64]| Trace {
        name: name.into(),
        colour,
        look,
        points: report.along_steps(values),
    };
    let mut traces = vec![trace("floor", Colour::cool(0), Look::Shaded, &curves.total)];
    traces.extend(
        (curves.peaks != curves.total).then(|| trace("peak", Colour::QUIET, Look::Line, &curves.peaks)),
    );
    let limit = report.limit.as_ref().map(|limit| vec![limit.bytes as f64; curves.steps.len()]);
    traces.extend(limit.map(|limit| trace("limit", Colour::INK, Look::Line, &limit)));
    let title = format!("In use without the file cache, by {}", report.unit());
    Chart { title, units: (Unit::Steps(report.unit()), Unit::Bytes), height: TALL, traces }
}

pub fn memory(report: &Report) -> Result<Markup> {
    let title = match report.curves.skips_start {
        true => "Resident growth by cause, from the first step on".into(),
        false => format!("Resident growth by cause, by {}", report.unit()),
    };
    let by_cause = Chart {
        title,
        units: (Unit::Steps(report.unit()), Unit::Bytes),
        height: TALL,
        traces: causes(report),
    };
    let sentences = [report.sum_sentence().map(|sum| sum + "."), report.limit_sentence().map(|it| it.1)];
    Ok(html! {
        @if report.curves.steps.len() > 1 {
            section #memory {
                h2 { "The job's memory" }
                p { @for sentence in sentences.iter().flatten() { (sentence) " " } }
                .panels { (by_cause.render()?) (toward_the_limit(report).render()?) }
            }
        }
    })
}

fn device(report: &Report, device: &DeviceReport) -> Result<Markup> {
    let trace = |name: &str, colour, look, bytes: &dyn Fn(&Point) -> u64| {
        let points = device.history.iter().map(|point| (point.step as f64, bytes(point) as f64)).collect();
        Trace { name: name.into(), colour, look, points }
    };
    let mut traces = vec![
        trace("allocated", Colour::cool(0), Look::Stacked, &|point| point.allocated_bytes),
        trace("reserved but unused", Colour::cool(1), Look::Stacked, &|it| {
            it.reserved_bytes.saturating_sub(it.allocated_bytes)
        }),
    ];
    traces.extend(
        device.memory.card.as_ref().map(|card| trace("card", Colour::INK, Look::Line, &|_| card.bytes)),
    );
    let title = format!("PyTorch's cache, by {}", report.unit());
    Ok(html! {
        div {
            h3 { (report.place(&device.memory)) }
            p {
                (capitalised(&device.memory.figures())) "."
                @if let Some(left) = device.seconds_left { " " b { "At this rate it is full " (time_left(left)) "." } }
            }
            (Chart { title, units: (Unit::Steps(report.unit()), Unit::BinaryBytes), height: LOW, traces }.render()?)
        }
    })
}

pub fn devices(report: &Report) -> Result<Markup> {
    Ok(html! {
        @if !report.devices.is_empty() {
            section #devices {
                h2 { "GPUs" }
                .panels { @for it in &report.devices { (device(report, it)?) } }
            }
        }
    })
}
