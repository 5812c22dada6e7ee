//! Stacks in the text report.

use console::Style;

use super::Page;
use crate::report::fold;
use crate::series::Frame;
use crate::verdicts::leading_frame;

const LONGEST_SOURCE: usize = 100;

impl Page<'_> {
    pub(super) fn stack(&mut self, frames: &[Frame]) {
        let leading = leading_frame(frames);
        if let Some((frame, outer)) = leading.and_then(|index| frames[index..].split_first()) {
            let source =
                frame.source.as_deref().map(|source| console::truncate_str(source, LONGEST_SOURCE, "…"));
            let source = source.map_or(String::new(), |source| format!("    {source}"));
            self.line(Style::new().bold(), &format!("  {}{source}", fold::located(frame)));
            let callers = fold::callers(frame, outer);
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
            let place = fold::full_place(frame).map_or(String::new(), |place| format!("  {place}"));
            let name = fold::full_name(frame);
            self.plain(&format!("    {name}{place}"));
        }
    }
}
