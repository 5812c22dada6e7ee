//! Stacks in the text report.

use console::Style;

use super::Page;
use crate::report::fold;
use crate::series::{Frame, Language, Origin};
use crate::verdicts::{backward_node, leading_frame};

const MOST_CALLERS: usize = 3;
const LONGEST_SOURCE: usize = 100;

impl Page<'_> {
    pub(super) fn stack(&mut self, frames: &[Frame]) {
        let leading = leading_frame(frames);
        if let Some((frame, outer)) = leading.and_then(|index| frames[index..].split_first()) {
            let source =
                frame.source.as_deref().map(|source| console::truncate_str(source, LONGEST_SOURCE, "…"));
            let source = source.map_or(String::new(), |source| format!("    {source}"));
            self.line(Style::new().bold(), &format!("  {}{source}", located(frame)));
            let is_caller = |it: &&Frame| {
                let is_start_up = it.language == Language::Native && it.function.as_deref() == Some("_start");
                it.origin != Origin::Framework
                    && it.language == frame.language
                    && it.line.is_some() >= frame.line.is_some()
                    && !is_start_up
            };
            let callers: Vec<String> =
                outer.iter().filter(is_caller).take(MOST_CALLERS).map(located).collect();
            if !callers.is_empty() && !self.options.all_frames {
                self.plain(&format!("  called from {}", callers.join(", ")));
            }
        }
        let chain = fold::chain(&frames[..leading.unwrap_or(frames.len())]);
        if !chain.is_empty() && !self.options.all_frames {
            self.line(Style::new().dim(), &format!("  {}", chain.join(" < ")));
        }
        self.all_frames(frames);
    }

    pub(super) fn all_frames(&mut self, frames: &[Frame]) {
        for frame in frames.iter().filter(|_| self.options.all_frames).collect::<Vec<_>>() {
            let name = frame.function.clone().unwrap_or_else(|| fold::name(frame));
            let line = frame.line.map_or(String::new(), |line| format!(":{line}"));
            let place = frame
                .file
                .as_ref()
                .or(frame.module.as_ref())
                .map_or(String::new(), |it| format!("  {it}{line}"));
            self.plain(&format!("    {name}{place}"));
        }
    }
}

fn located(frame: &Frame) -> String {
    match (frame.line, &frame.module) {
        _ if let Some(node) = backward_node(frame) => format!("{node}, in the backward pass"),
        (Some(_), _) => format!("{} in {}", fold::place(frame), fold::name(frame)),
        (None, Some(module)) if frame.function.is_some() => format!("{} in {module}", fold::name(frame)),
        _ => fold::name(frame),
    }
}
