//! `report`: the same verdicts as at the end of a watch, from its recording.

use std::io::IsTerminal;
use std::path::Path;

use anyhow::{Result, bail, ensure};

use super::arguments::{Format, ReportOptions};
use super::output::{self, Output};
use super::{LEAK_FOUND, WrongUsage, say};
use crate::recording;
use crate::report::profile::Weight;
use crate::report::{Report, Scope, html, pprof, profile, text};
use crate::series::{Observation, ObservedProcess};

const MOST_LISTED_PIDS: usize = 20;

pub fn run(options: &ReportOptions) -> Result<u8> {
    let path = options.output.as_deref().unwrap_or(Path::new("-"));
    let format = options.format.unwrap_or_else(|| format_of(path));
    check_usage(options, format, path)?;
    let mut observation = recording::read(&options.file)?;
    let scope = narrow(&mut observation, options)?;
    let mut report = Report::within(&observation, options.view.top.map(|top| top as usize), &scope);
    if let Some(baseline) = &options.baseline {
        // Its steps are not those of the later run.
        let scope = Scope { memory: scope.memory, ..Scope::default() };
        report.compare_with(&Report::within(&recording::read(baseline)?, None, &scope));
    }
    let mut output = Output::open(path, "--output")?;
    let style = match output {
        Output::Stdout => output::style(console::Term::stdout(), &options.view),
        Output::File(_) => text::Options { all_frames: options.view.all_frames, ..text::Options::default() },
    };
    let content = match format {
        Format::Text => text::render(&report, style).into_bytes(),
        Format::Json => report.json()?.into_bytes(),
        Format::Html => html::render(&report)?.into_bytes(),
        Format::Pprof => pprof::render(&report)?,
        Format::Folded => profile::folded(&report, options.weight).into_bytes(),
    };
    output.write(&content)?;
    if content.is_empty() && options.weight == Weight::Growth {
        let why = if report.is_too_short() { "too short for a verdict" } else { "no finding needs action" };
        say(&format!("{why}, so no stack has any growth; --weight in-use gives those that hold memory"));
    }
    Ok(if options.view.fail_on_leak && report.has_leak() { LEAK_FOUND } else { 0 })
}

fn format_of(path: &Path) -> Format {
    match path.extension().and_then(|it| it.to_str()).map(str::to_ascii_lowercase).as_deref() {
        Some("json") => Format::Json,
        Some("html" | "htm") => Format::Html,
        Some("pprof" | "pb" | "gz") => Format::Pprof,
        Some("folded") => Format::Folded,
        _ => Format::Text,
    }
}

fn check_usage(options: &ReportOptions, format: Format, path: &Path) -> Result<()> {
    let problem = match format {
        Format::Pprof | Format::Folded if options.baseline.is_some() => {
            "a profile cannot hold a comparison; use text, json or html, or give two profiles to `pprof -diff_base`"
        }
        Format::Pprof if path == Path::new("-") && std::io::stdout().is_terminal() => {
            "a pprof profile is binary; write it to a file, as with -o memory.pb.gz"
        }
        _ => return Ok(()),
    };
    bail!(WrongUsage(problem.into()))
}

fn narrow(observation: &mut Observation, options: &ReportOptions) -> Result<Scope> {
    let (file, pids) = (options.file.display(), || observation.processes.iter().map(|process| process.pid));
    if let Some(unknown) = options.pid.iter().find(|wanted| !pids().any(|pid| pid == **wanted)) {
        let known: Vec<String> = pids().take(MOST_LISTED_PIDS).map(|pid| pid.to_string()).collect();
        let more = if known.len() < pids().count() { " and more, which --format json lists" } else { "" };
        bail!(WrongUsage(format!(
            "{file} has no process {unknown}; give --pid one of {}{more}",
            known.join(", ")
        )));
    }
    let mut scope = Scope { steps: None, pids: options.pid.clone(), memory: options.memory.clone() };
    if let Some(steps) = &options.steps {
        let (last, width) = (observation.last_step(), 1u64 << observation.timeline.width());
        let problem = format!(
            "{file} has steps 0 to {last}, counted from the attach and kept {width} at a time; give --steps a range that holds some"
        );
        ensure!(observation.cut(steps), WrongUsage(problem));
        let first = if observation.clock.is_some() {
            observation.origin.step
        } else {
            observation.origin.seconds as u64
        };
        scope.steps = Some((first, first.saturating_add(observation.last_step())));
    }
    let has_run = |it: &ObservedProcess| it.since < it.until.unwrap_or(observation.seconds);
    let ran = |pid: &u32| observation.processes.iter().any(|it| it.pid == *pid && has_run(it));
    if let Some(absent) = options.pid.iter().find(|pid| options.steps.is_some() && !ran(pid)) {
        bail!(WrongUsage(format!("process {absent} did not run in these steps; give --steps another range")));
    }
    Ok(scope)
}
