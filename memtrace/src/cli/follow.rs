//! Follows a watch on a thread of its own: names its stacks, keeps its recording, and says what changes.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use console::Style;
use tokio::sync::mpsc::UnboundedSender;

use crate::engine::{Alarm, Namer, Snapshot};
use crate::recording::{Writer, Written};
use crate::report::units::{counted, duration};
use crate::report::{Bulletin, Report, text};
use crate::series::{Event, Moment, Observation};

const RECORD_EVERY: Duration = Duration::from_secs(2);
/// Looks at the findings come this often at first, and then every twentieth of the watch.
const FIRST_LOOK: Duration = Duration::from_secs(15);
const LOOK_EVERY: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];
/// A look takes at most this share of a core.
const LOOKING_SHARE: f64 = 0.02;

enum News {
    Snapshot(Box<Snapshot>),
    Alarm(Box<Alarm>),
}

/// The engine's end. Nothing here waits.
pub struct Follower {
    news: Sender<News>,
    wants_snapshot: Arc<AtomicBool>,
    thread: JoinHandle<Option<Observation>>,
}

impl Follower {
    /// `lines` gets what is to be written to stderr at once.
    pub fn spawn(writer: Option<Writer>, lines: UnboundedSender<String>, style: text::Options) -> Self {
        let ((news, inbox), wants_snapshot) = (channel(), Arc::<AtomicBool>::default());
        let (namer, bulletin, events, notes) = Default::default();
        let (now, wish) = (Instant::now(), wants_snapshot.clone());
        let (next_write, next_look) = (now + RECORD_EVERY / 2, now + FIRST_LOOK);
        let desk = Desk {
            namer,
            bulletin,
            writer,
            is_held_up: false,
            events,
            notes,
            lines,
            style,
            next_write,
            next_look,
        };
        Self { news, wants_snapshot, thread: std::thread::spawn(move || desk.work(&inbox, &wish)) }
    }

    pub fn offer(&self, take: &mut dyn FnMut() -> Snapshot) {
        if self.wants_snapshot.swap(false, Ordering::Relaxed) {
            let _ = self.news.send(News::Snapshot(Box::new(take())));
        }
    }

    pub fn raise(&self, alarm: Alarm) {
        let _ = self.news.send(News::Alarm(Box::new(alarm)));
    }

    /// Takes the last snapshot, if the watch has come to one, and returns it with its names.
    pub fn finish(self, last: Option<Snapshot>) -> Option<Observation> {
        last.into_iter().for_each(|last| _ = self.news.send(News::Snapshot(Box::new(last))));
        drop(self.news);
        self.thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    }
}

struct Desk {
    namer: Namer,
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

impl Desk {
    fn work(mut self, inbox: &Receiver<News>, wants_snapshot: &AtomicBool) -> Option<Observation> {
        loop {
            let due = if self.writer.is_some() { self.next_write } else { self.next_look };
            let news = inbox.recv_timeout(due.saturating_duration_since(Instant::now())).or_else(|_| {
                wants_snapshot.store(true, Ordering::Relaxed);
                inbox.recv()
            });
            match news {
                Ok(News::Alarm(alarm)) => {
                    let (refusal, processes) = self.namer.refusal(*alarm);
                    let _ = self
                        .lines
                        .send(text::render_refusals(&Report::of_refusal(&refusal, &processes), self.style));
                }
                Ok(News::Snapshot(snapshot)) => match self.take(*snapshot) {
                    last if last.is_finished => return Some(last),
                    _ => {}
                },
                Err(_) => {
                    self.writer.into_iter().for_each(Writer::remove_if_empty);
                    return None;
                }
            }
        }
    }

    fn take(&mut self, snapshot: Snapshot) -> Observation {
        self.next_write = Instant::now() + RECORD_EVERY;
        let mut observation = self.namer.observation(snapshot);
        if observation.is_finished && self.bulletin.has_open() {
            self.look(&observation);
        }
        observation.events = self.events.clone();
        self.record(&observation);
        if !observation.is_finished && Instant::now() >= self.next_look {
            self.look(&observation);
        }
        observation.notes.extend(self.notes.iter().cloned());
        observation
    }

    fn look(&mut self, observation: &Observation) {
        let (began, now) =
            (Instant::now(), Moment { seconds: observation.seconds, ..observation.timeline.now() });
        for event in self.bulletin.update(&Report::new(observation, None), now) {
            let style = if event.kind == "opened" { Style::new().red() } else { Style::new().green() };
            let steps = observation.clock.as_ref().map(|_| format!(", {}", counted(now.step as f64, "step")));
            let when = duration(now.seconds) + &steps.unwrap_or_default();
            self.say(style, &format!("{} after {when}: {}", event.kind, event.text));
            self.events.push(event);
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
