//! Groups stacks under the line of the user's code that they pass through.

use std::borrow::Borrow;
use std::sync::Arc;

use rustc_hash::FxHashMap;

use crate::series::{Frame, Language, ObservedStack, Origin};

/// The frame that a user would want to see first.
pub fn leading_frame(frames: &[impl Borrow<Frame>]) -> Option<usize> {
    let innermost = |language, origin: Option<Origin>| {
        frames.iter().map(Borrow::borrow).position(|frame: &Frame| {
            let is_known = frame.file.is_some() || frame.module.is_some();
            is_known && frame.language == language && origin.is_none_or(|origin| frame.origin == origin)
        })
    };
    (innermost(Language::Python, Some(Origin::User)))
        .or_else(|| innermost(Language::Python, Some(Origin::Package)))
        // In a static program, only debug information tells the user's code from the C library's.
        .or_else(|| {
            frames
                .iter()
                .position(|frame| frame.borrow().origin == Origin::User && frame.borrow().line.is_some())
        })
        .or_else(|| innermost(Language::Native, Some(Origin::User)))
        .or_else(|| innermost(Language::Python, None))
        .or_else(|| frames.iter().position(|frame| backward_node(frame.borrow()).is_some()))
        .or_else(|| innermost(Language::Native, Some(Origin::Package)))
}

/// The node of the autograd graph that a frame runs, such as `MulBackward0`. It stands in for a line on
/// the engine's own threads, which have no Python frames.
pub fn backward_node(frame: &Frame) -> Option<&str> {
    let class = frame.function.as_deref()?.strip_suffix("::apply")?;
    let node = class.strip_prefix("torch::autograd::")?;
    let custom = node.strip_prefix("CppNode<").and_then(|node| node.strip_suffix('>'));
    let is_forward = node.starts_with("Function<");
    (!is_forward).then(|| custom.unwrap_or(node).trim().rsplit("::").next())?
}

/// A source line, or an instruction where there is no debug information.
type Line<'a> = (Option<&'a str>, Option<u64>);

fn line(frame: &Frame) -> Line<'_> {
    match frame.line {
        Some(line) => (frame.file.as_deref(), Some(line.into())),
        None => (frame.module.as_deref().or(frame.file.as_deref()), frame.offset),
    }
}

pub fn key(frames: &[impl Borrow<Frame>]) -> Vec<Line<'_>> {
    let all = frames.iter().map(Borrow::borrow);
    let Some(index) = leading_frame(frames) else { return all.map(line).collect() };
    let leading: &Frame = frames[index].borrow();
    if let Some(node) = backward_node(leading) {
        return vec![(Some(node), None)];
    }
    // Native programs allocate through wrappers of their own, so the caller tells their causes apart.
    let depth = if leading.language == Language::Native { 2 } else { 1 };
    all.skip(index).filter(|frame| frame.origin == leading.origin).take(depth).map(line).collect()
}

/// Whether the stack fills a framework's own buffer that is known to have a bound, but takes long to reach it.
pub fn is_bounded(frames: &[Arc<Frame>]) -> bool {
    // PyTorch's record of its last 2,000 collectives (`TORCH_FR_BUFFER_SIZE`).
    const BOUNDED: [&str; 1] = ["c10d::FlightRecorder"];
    let mut functions = frames.iter().filter_map(|frame| frame.function.as_ref());
    functions.any(|function| BOUNDED.iter().any(|start| function.starts_with(start)))
}

/// Each site's stacks, in the order in which the sites first appear.
pub fn group(stacks: &[ObservedStack]) -> Vec<Vec<&ObservedStack>> {
    let mut numbers: FxHashMap<_, usize> = FxHashMap::default();
    let mut sites: Vec<Vec<&ObservedStack>> = Vec::new();
    for stack in stacks {
        let number = *numbers
            .entry((
                stack.memory,
                stack.basis,
                stack.device,
                stack.pool,
                is_bounded(&stack.frames),
                key(&stack.frames),
            ))
            .or_insert(sites.len());
        if number == sites.len() {
            sites.push(Vec::new());
        }
        sites[number].push(stack);
    }
    sites
}
