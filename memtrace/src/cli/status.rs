//! The live line on a terminal.

use indicatif::{ProgressBar, ProgressStyle};

use crate::engine::Status;
use crate::report::units::{bytes, counted, duration, number};

/// Draws nothing unless stderr is a terminal.
pub struct StatusLine {
    bar: ProgressBar,
    wanted_steps: Option<u64>,
}

impl StatusLine {
    pub fn new(wanted_steps: Option<u64>) -> Self {
        let style = ProgressStyle::with_template("{spinner} {wide_msg}").expect("the template is valid");
        Self { bar: ProgressBar::new_spinner().with_style(style), wanted_steps }
    }

    /// Lets `write` have the terminal.
    pub fn make_way(&self, write: impl FnOnce()) {
        self.bar.suspend(write);
    }

    pub fn show(&self, status: &Status) {
        let mut parts = vec![duration(status.seconds.floor().max(1.0))];
        parts.push(match (status.steps, self.wanted_steps) {
            (0, _) => "no steps yet".into(),
            (steps, Some(wanted)) => format!("step {steps} of {wanted}"),
            (steps, None) => format!("step {steps}"),
        });
        parts.extend((status.processes > 1).then(|| format!("{} processes", status.processes)));
        let held = status.outstanding;
        match status.bursts {
            Some(0) => parts.push("nothing grows so far".into()),
            Some(bursts) => parts.push(format!("looking into growth: {}", counted(bursts.into(), "burst"))),
            None => parts.extend([
                format!("{} held in {}", bytes(held.bytes as f64), counted(held.blocks as f64, "new block")),
                format!("{}k calls/s", number(status.calls as f64 / status.seconds.max(0.1) / 1e3)),
            ]),
        }
        parts.push(format!("{}% slower", number(100.0 * status.overhead)));
        parts.extend((status.lost_events > 0).then(|| format!("{} events lost", status.lost_events)));
        self.bar.set_message(parts.join(", "));
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.bar.finish_and_clear();
    }
}
