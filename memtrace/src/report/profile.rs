//! Every stack with what it holds and how fast it grows: for flame graphs, pprof and folded stacks.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::finding::Place;
use super::units::inert;
use super::{Report, Scope, fold, words};
use crate::series::{Basis, Frame, Frames, Level, MemoryKind, Observation, ObservedStack, Track};
use crate::verdicts::{Judgement, Outcome};

pub struct Weighed {
    pub frames: Frames,
    pub place: Place,
    pub site: Option<String>,
    pub in_use: Level,
    /// Of the findings that need action, in whole bytes.
    pub growth_per_step: u64,
    pub growth_per_hour: u64,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
pub enum Weight {
    /// Bytes a step, of the findings that need action
    Growth,
    /// Bytes that were allocated since the attach and are still held
    InUse,
}

impl Weighed {
    fn new(frames: Frames, place: Place) -> Self {
        Self {
            site: fold::site(&frames),
            frames,
            place,
            in_use: Level::default(),
            growth_per_step: 0,
            growth_per_hour: 0,
        }
    }

    pub fn bytes(&self, weight: Weight) -> u64 {
        if weight == Weight::Growth { self.growth_per_step } else { self.in_use.bytes }
    }
}

fn resident(stack: &ObservedStack, track: &Track) -> Level {
    match stack.memory {
        MemoryKind::Mapping | MemoryKind::Shared => {
            Level { bytes: track.history.series.last().bytes, ..track.outstanding }
        }
        _ => track.outstanding,
    }
}

pub(super) fn weigh(observation: &Observation, scope: &Scope, judgements: &[Judgement]) -> Vec<Weighed> {
    let mut stacks: BTreeMap<u32, Weighed> = BTreeMap::new();
    // Clean file pages are the kernel's to drop.
    for (stack, in_use) in
        scope.holdings(observation, resident).filter(|(it, _)| it.memory != MemoryKind::File)
    {
        stacks.insert(
            stack.id,
            Weighed { in_use, ..Weighed::new(stack.frames.clone(), Place::new(stack.memory, stack.device)) },
        );
    }
    let mut without_stack = Vec::new();
    for judgement in judgements.iter().filter(|it| it.needs_action() && it.bytes_rate > 0.0) {
        let place = Place::new(judgement.memory, judgement.device);
        let grow = |weighed: &mut Weighed, shares: [f64; 2]| {
            // Rounding the running sum keeps the total exact.
            let part = |whole: f64| ((whole * shares[1]).round() - (whole * shares[0]).round()) as u64;
            weighed.growth_per_step = weighed.growth_per_step.saturating_add(part(judgement.bytes_rate));
            weighed.growth_per_hour = weighed.growth_per_hour.saturating_add(part(judgement.bytes_an_hour));
        };
        if let (Outcome::Verdict(verdict), []) = (judgement.outcome, &judgement.stacks[..]) {
            let name = format!("[{}]", words::title(verdict, None, place));
            let mut weighed = Weighed {
                site: Some(name.clone()),
                ..Weighed::new([Arc::new(Frame::placeholder(&name))].into(), place)
            };
            grow(&mut weighed, [0.0, 1.0]);
            without_stack.push(weighed);
        }
        let mut so_far = 0.0;
        for (stack, share) in &judgement.stacks {
            let weighed = stacks.entry(stack.id).or_insert_with(|| Weighed::new(stack.frames.clone(), place));
            grow(weighed, [so_far, so_far + share]);
            so_far += share;
            if stack.basis == Basis::Survivors || (stack.basis == Basis::Blocks && observation.has_ended()) {
                // Survivors are only a sample of what it holds, and a job that shuts down frees what it has leaked.
                weighed.in_use = judgement.last.scaled(*share);
            }
        }
    }
    stacks.into_values().chain(without_stack).collect()
}

/// How a frame stands in a flame graph.
pub fn flame_name(frame: &Frame) -> String {
    inert(&match frame.line {
        Some(_) if frame.file.is_some() => format!("{} ({})", fold::name(frame), fold::place(frame)),
        _ => fold::name(frame),
    })
}

/// One line for each stack: its frames from the outermost on, with semicolons between, and its bytes.
pub fn folded(report: &Report, weight: Weight) -> String {
    let mut lines: BTreeMap<String, u64> = BTreeMap::new();
    for stack in report.profile.iter().filter(|stack| stack.bytes(weight) > 0) {
        let names = stack.frames.iter().rev().map(|frame| flame_name(frame).replace(';', "\\u{3b}"));
        let names: Vec<String> = std::iter::once(words::memory(stack.place)).chain(names).collect();
        let bytes = lines.entry(names.join(";")).or_default();
        *bytes = bytes.saturating_add(stack.bytes(weight));
    }
    lines.iter().map(|(stack, bytes)| format!("{stack} {bytes}\n")).collect()
}
