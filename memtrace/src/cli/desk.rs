//! Keeps the recording of `attach` and `run`, and says on stderr what changes.

use std::time::{Duration, Instant};

use console::Style;
use tokio::sync::mpsc::UnboundedSender;

use crate::follow::Desk;
use crate::recording::{Writer, Written};
use crate::report::units::{counted, duration};
use crate::report::{Bulletin, OomKill, Report, text};
use crate::series::{Event, Kill, Moment, Observation};

const RECORD_EVERY: Duration = Duration::from_secs(2);
/// Looks at the findings come this often at first, and then every twentieth of the watch.
const FIRST_LOOK: Duration = Duration::from_secs(15);
const LOOK_EVERY: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];
/// A look takes at most this share of a core.
const LOOKING_SHARE: f64 = 0.02;

pub struct TerminalDesk {
    bulletin: Bulletin,
    /// `None` also once the recording has failed.
    writer: Option<Writer>,
    is_held_up: bool,
    events: Vec<Event>,
    notes: Vec<String>,
    lines: UnboundedSender<String>,
    style: text::Options,
    next_write: Instant,
    next_look: Instant,
}

impl Desk for TerminalDesk {
    fn next_due(&self) -> Instant {
        if self.writer.is_some() { self.next_write } else { self.next_look }
    }

    fn tell_refusal(&mut self, report: &Report) {
        let _ = self.lines.send(text::render_refusals(report, self.style));
    }

    fn tell_kill(&mut self, kill: &Kill) {
        let kill = OomKill::new(kill);
        self.say(Style::new().red(), &format!("{}. {}", kill.sentence(), kill.explanation()));
    }

    fn has_new_leak(&mut self) -> bool {
        self.bulletin.has_new_leak()
    }

    fn tell_search(&mut self) {
        self.say(Style::new(), "the probes are off; looking for what holds the leaks");
    }

    fn take(&mut self, observation: &mut Observation, _: Instant) {
        self.next_write = Instant::now() + RECORD_EVERY;
        if observation.is_finished && self.bulletin.open().next().is_some() {
            self.look(observation);
        }
        observation.events = self.events.clone();
        self.record(observation);
        if !observation.is_finished && Instant::now() >= self.next_look {
            self.look(observation);
        }
        observation.notes.extend(self.notes.iter().cloned());
    }

    fn abandon(self) {
        self.writer.into_iter().for_each(Writer::remove_if_empty);
    }
}

impl TerminalDesk {
    /// `lines` gets what is to be written to stderr at once.
    pub fn new(writer: Option<Writer>, lines: UnboundedSender<String>, style: text::Options) -> Self {
        let ((bulletin, events, notes), now) = (Default::default(), Instant::now());
        let (next_write, next_look) = (now + RECORD_EVERY / 2, now + FIRST_LOOK);
        Self { bulletin, writer, is_held_up: false, events, notes, lines, style, next_write, next_look }
    }

    fn look(&mut self, observation: &Observation) {
        let (began, now) =
            (Instant::now(), Moment { seconds: observation.seconds, ..observation.timeline.now() });
        for change in self.bulletin.update(&Report::new(observation, None)) {
            let event = change.event(now);
            let style = if change.is_open { Style::new().red() } else { Style::new().green() };
            let steps = observation.clock.as_ref().map(|_| format!(", {}", counted(now.step as f64, "step")));
            let when = duration(now.seconds) + &steps.unwrap_or_default();
            self.say(style, &format!("{} after {when}: {}", event.kind, event.text));
            self.events.push(event);
        }
        for text in self
            .bulletin
            .new_holds()
            .iter()
            .filter(|_| !observation.is_finished)
            .filter_map(|it| it.hold_text())
        {
            self.say(Style::new(), &text);
        }
        let pause = Duration::from_secs_f64(now.seconds / 20.0).clamp(LOOK_EVERY[0], LOOK_EVERY[1]);
        self.next_look = began + pause.max(began.elapsed().div_f64(LOOKING_SHARE));
    }

    fn record(&mut self, observation: &Observation) {
        let Some(writer) = &mut self.writer else { return };
        let (outcome, path) = (writer.write(observation), writer.path.display().to_string());
        let was_held_up = std::mem::replace(&mut self.is_held_up, matches!(outcome, Ok(Written::NotYet)));
        if self.is_held_up && !was_held_up {
            self.say(
                Style::new().yellow(),
                &format!("another program has locked {path}; it catches up when that ends"),
            );
        }
        if let Err(error) = outcome {
            let (cause, when) = (error.to_string(), duration(observation.seconds));
            let cure = if cause.contains("locked") {
                "Close the program that holds it"
            } else {
                "Free some space there, or record elsewhere"
            };
            let note = format!(
                "the recording {path} has ended after {when}: {cause}. It keeps what came before. {cure}."
            );
            if !observation.is_finished {
                self.say(Style::new().yellow(), &format!("{note} The watch goes on."));
            }
            self.notes.push(note);
            self.writer = None;
        }
    }

    fn say(&self, style: Style, text: &str) {
        let _ = self.lines.send(text::render_line(style, &format!("memtrace: {text}"), self.style));
    }
}
