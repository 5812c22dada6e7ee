//! One JSON object a line on stderr. A reader that stalls loses lines, and never holds a watch up.

use std::io::Write;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::time::{Duration, Instant, SystemTime};

use serde::Serialize;
use serde_json::Value;

use crate::report::units::inert_json;
use crate::series::Job;

const MOST_WAITING_LINES: usize = 2048;
const LAST_PATIENCE: Duration = Duration::from_secs(2);

#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Level {
    Info,
    Warning,
    Error,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    level: Level,
    event: &'a str,
    message: &'a str,
    #[serde(skip_serializing_if = "Option::is_none")]
    job: Option<&'a Job>,
    #[serde(flatten)]
    fields: Value,
}

#[derive(Clone)]
pub struct Log {
    lines: SyncSender<String>,
    waiting: Arc<AtomicU64>,
    lost: Arc<AtomicU64>,
    job: Option<Job>,
}

impl Log {
    pub fn to(mut output: impl Write + Send + 'static) -> Self {
        let ((lines, inbox), waiting) =
            (sync_channel::<String>(MOST_WAITING_LINES), Arc::<AtomicU64>::default());
        let (left, lost) = (waiting.clone(), Arc::<AtomicU64>::default());
        let failed = lost.clone();
        std::thread::spawn(move || {
            for line in inbox {
                failed.fetch_add(output.write_all(line.as_bytes()).is_err().into(), Ordering::Relaxed);
                left.fetch_sub(1, Ordering::Relaxed);
            }
        });
        Self { lines, waiting, lost, job: None }
    }

    /// Each of its lines names the job.
    pub fn of_job(&self, job: &Job) -> Self {
        Self { job: Some(job.clone()), ..self.clone() }
    }

    /// `fields` is an object, or null.
    pub fn say(&self, level: Level, event: &str, message: &str, fields: Value) {
        let time = humantime::format_rfc3339_millis(SystemTime::now()).to_string();
        let line =
            serde_json::to_string(&Line { time, level, event, message, job: self.job.as_ref(), fields });
        self.waiting.fetch_add(1, Ordering::Relaxed);
        if line.ok().is_none_or(|line| self.lines.try_send(inert_json(&line) + "\n").is_err()) {
            self.waiting.fetch_sub(1, Ordering::Relaxed);
            self.lost.fetch_add(1, Ordering::Relaxed);
        }
    }

    pub fn lost_lines(&self) -> u64 {
        self.lost.load(Ordering::Relaxed)
    }

    pub fn flush(&self) {
        let deadline = Instant::now() + LAST_PATIENCE;
        while self.waiting.load(Ordering::Relaxed) > 0 && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(5));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader};

    use super::*;

    #[test]
    fn a_stalled_reader_loses_lines_and_gets_whole_ones() {
        let (reader, writer) = std::io::pipe().unwrap();
        let log = Log::to(writer);
        (0..10_000).for_each(|_| log.say(Level::Info, "test", "a\nb\u{9b}", Value::Null));
        let lost = log.lost_lines() as usize;
        drop(log);
        let lines: Vec<String> = BufReader::new(reader).lines().map(Result::unwrap).collect();
        assert!(lost > 0 && lines.len() + lost == 10_000 && lines.iter().all(|line| line.is_ascii()));
        assert_eq!(serde_json::from_str::<Value>(&lines[0]).unwrap()["message"], "a\nb\u{9b}");
    }
}
