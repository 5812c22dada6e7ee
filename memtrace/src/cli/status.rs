//! The live line on a terminal.

use console::Term;

use crate::engine::Status;
use crate::report::units::{bytes, counted, duration, number};

/// The terminal echoes a Ctrl-C after the line. If that wrapped, the line could no longer be cleared.
const ROOM_FOR_ECHO: usize = 6;

/// Draws nothing unless stderr is a terminal.
pub struct StatusLine {
    terminal: Option<Term>,
    wanted_steps: Option<u64>,
}

impl StatusLine {
    pub fn new(wanted_steps: Option<u64>) -> Self {
        let can_clear = std::env::var_os("TERM").is_some_and(|name| name != "dumb");
        Self { terminal: Some(Term::buffered_stderr()).filter(|it| can_clear && it.is_term()), wanted_steps }
    }

    /// Until the next status.
    pub fn clear(&self) {
        self.draw("");
    }

    fn draw(&self, text: &str) {
        let Some(terminal) = &self.terminal else { return };
        let text =
            console::truncate_str(text, usize::from(terminal.size().1).saturating_sub(ROOM_FOR_ECHO), "…");
        let _ =
            terminal.clear_line().and_then(|()| terminal.write_str(&text)).and_then(|()| terminal.flush());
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
        self.draw(&parts.join(", "));
    }
}

impl Drop for StatusLine {
    fn drop(&mut self) {
        self.clear();
    }
}
