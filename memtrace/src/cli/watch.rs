//! `attach` and `run`. The engine has a thread of its own, so that a stalled terminal never holds it up.

use std::ffi::OsString;
use std::io::Write;
use std::path::Path;
use std::process::Child;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use console::Term;
use signal_hook::flag;
use tokio::sync::{mpsc, watch};

use super::arguments::WatchOptions;
use super::desk::TerminalDesk;
use super::output::{self, Outputs};
use super::status::StatusLine;
use super::{LEAK_FOUND, WrongUsage, launch, say};
use crate::engine::{Alarm, Driver, Engine, Settings, Snapshot, Status, suspension};
use crate::follow::{Follower, Heritage, Searches, TIME_LIMIT};
use crate::probes::kernel::{self, Kernel};
use crate::recording::Writer;
use crate::report::Report;
use crate::target::{Pid, Target, TargetError};

const STATUS_EVERY: Duration = Duration::from_millis(200);
/// How long a command that shares our Ctrl-C gets to end before we leave it.
const GRACE: Duration = Duration::from_secs(3);
const LONGEST_COMMAND: usize = 60;

enum Job {
    Running(Vec<Target>),
    Command(Vec<OsString>),
}

pub fn attach(pids: &[Pid], options: &WatchOptions, launched: Instant) -> Result<u8> {
    let targets = pids.iter().map(|pid| Target::open(*pid)).collect::<Result<Vec<_>, _>>()?;
    targets.iter().try_for_each(|target| target.check_architecture().and(target.check_namespace()))?;
    drive(Job::Running(targets), options, launched)
}

pub fn run(command: &[OsString], options: &WatchOptions, launched: Instant) -> Result<u8> {
    drive(Job::Command(command.to_vec()), options, launched)
}

#[tokio::main(flavor = "current_thread")]
async fn drive(job: Job, options: &WatchOptions, launched: Instant) -> Result<u8> {
    // A file size limit must fail a write, and not end the watch. A command gets the default action back.
    flag::register(libc::SIGXFSZ, Arc::default())?;
    let (writer, outputs) = open_files(options)?;
    let stop = stop_flag()?;
    suspension::delay_stop_signals()?;
    let (status_sender, mut statuses) = watch::channel(Status::default());
    let (line_sender, mut lines) = mpsc::unbounded_channel::<String>();
    let desk = TerminalDesk::new(writer, line_sender, output::style(Term::stderr(), &options.view));
    // A watch without a limit may end only with its job, when it is too late to search.
    let is_open_ended = options.steps.is_none() && options.duration.is_none();
    let searches = Searches {
        time_limit: options.holder_time.unwrap_or(TIME_LIMIT),
        for_new_leaks: is_open_ended && !options.no_holders,
        at_the_end: !options.no_holders,
    };
    let follower = Follower::spawn(desk, Heritage::default(), searches);
    // A command's own output shares the terminal, and the line would garble it.
    let status_line = matches!(job, Job::Running(_)).then(|| StatusLine::new(options.steps));
    let greeting = greeting(&job);
    let mut link =
        Link { stop: stop.clone(), statuses: status_sender, next_status: Instant::now(), follower };
    let engine_options = options.clone();
    let mut engine = tokio::task::spawn_blocking(move || {
        let (last, command) = match trace(job, &engine_options, launched, &mut link) {
            Ok((last, command)) => (Some(last), Ok(command)),
            Err(error) => (None, Err(error)),
        };
        let (observation, command) = (link.follower.finish(last), command?);
        let observation = observation.context("memtrace has a bug: the watch has no end")?;
        anyhow::Ok((Report::new(&observation, engine_options.view.top.map(|top| top as usize)), command))
    });
    let mut has_begun = false;
    let (report, command) = loop {
        tokio::select! {
            outcome = &mut engine => break outcome.context("memtrace has a bug; please report the lines above")??,
            Some(line) = lines.recv() => {
                status_line.iter().for_each(StatusLine::clear);
                let _ = std::io::stderr().write_all(line.as_bytes());
            }
            Ok(()) = statuses.changed() => {
                if !std::mem::replace(&mut has_begun, true) {
                    say(&greeting);
                }
                let status = *statuses.borrow();
                status_line.iter().for_each(|line| line.show(&status));
            }
        }
    };
    drop(status_line);
    std::iter::from_fn(|| lines.try_recv().ok())
        .for_each(|line| _ = std::io::stderr().write_all(line.as_bytes()));
    let written = outputs.write(&report, &options.view);
    let command_status = match command {
        Some(child) => wait_for(child, &stop)?,
        None => 0,
    };
    written?;
    Ok(if command_status == 0 && options.view.fail_on_leak && report.has_leak() {
        LEAK_FOUND
    } else {
        command_status
    })
}

/// It names the process, since a PID from inside a container may be a stranger's here.
fn greeting(job: &Job) -> String {
    let mut text = "watching; Ctrl-C ends the watch and prints the report".to_owned();
    if let Job::Running(targets) = job
        && let Some(first) = targets.first()
    {
        let command = first.command();
        text +=
            &format!(". Process {} is {}", first.pid, console::truncate_str(&command, LONGEST_COMMAND, "…"));
    }
    text
}

/// Before the watch, so that a bad path is found early.
fn open_files(options: &WatchOptions) -> Result<(Option<Writer>, Outputs)> {
    let Some(path) = &options.record else { return Ok((None, Outputs::open(options)?)) };
    ensure!(
        path != Path::new("-"),
        WrongUsage("a recording cannot go to stdout; give --record a file".into())
    );
    let writer = Writer::create(path, launch::caller().map(|(user, group)| (user.as_raw(), group.as_raw())))?;
    match Outputs::open(options) {
        Ok(outputs) => Ok((Some(writer), outputs)),
        Err(error) => {
            writer.remove_if_empty();
            Err(error)
        }
    }
}

/// What the engine's thread shares with the others.
struct Link {
    stop: Arc<AtomicBool>,
    statuses: watch::Sender<Status>,
    next_status: Instant,
    follower: Follower,
}

impl Driver for Link {
    fn should_go_on(&mut self, status: &dyn Fn() -> Status) -> bool {
        if Instant::now() >= self.next_status {
            self.next_status = Instant::now() + STATUS_EVERY;
            self.statuses.send_replace(status());
        }
        !self.stop.load(Ordering::Relaxed)
    }

    fn offer_snapshot(&mut self, is_urgent: bool, take: &mut dyn FnMut() -> Snapshot) {
        self.follower.offer(is_urgent, take);
    }

    fn raise(&mut self, alarm: Alarm) {
        self.follower.raise(alarm);
    }
}

fn trace(
    job: Job,
    options: &WatchOptions,
    launched: Instant,
    link: &mut Link,
) -> Result<(Snapshot, Option<Child>)> {
    let settings = Settings {
        step_source: options.step_on.clone(),
        budget: options.overhead.budget(),
        follow_children: !options.no_children,
        allow_return_probes: !options.no_return_probes,
        duration: options.duration,
        steps: options.steps,
        launched,
        allotment: None,
    };
    // All that can fail does so before a command is started.
    let (kernel, mut ring) = Kernel::load(!options.perf_links)?;
    let engine = Engine::new(kernel, settings)?;
    let (targets, child) = match job {
        Job::Running(targets) => (targets, None),
        Job::Command(words) => {
            let child = launch::spawn(&words)?;
            match Target::open(child.id()) {
                Err(TargetError::Ended(_)) => (Vec::new(), Some(child)),
                target => (vec![target?], Some(child)),
            }
        }
    };
    // Only now, so that a command keeps the limit that its user set.
    kernel::allow_many_descriptors();
    Ok((engine.watch(&mut ring, targets, link)?, child))
}

/// The end of the watch is not the end of the job: the command is never signalled.
fn wait_for(mut child: Child, stop: &AtomicBool) -> Result<u8> {
    let mut deadline = None;
    if !stop.load(Ordering::Relaxed) && child.try_wait()?.is_none() {
        say(&format!("the probes are off; waiting for the command (pid {}) to end", child.id()));
    }
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(launch::exit_code(status));
        }
        if deadline.is_some_and(|deadline| Instant::now() >= deadline) {
            say(&format!("the command (pid {}) is still running", child.id()));
            return Ok(0);
        }
        if stop.load(Ordering::Relaxed) {
            deadline.get_or_insert(Instant::now() + GRACE);
        }
        std::thread::sleep(Duration::from_millis(50));
    }
}

/// It is set by the signal handler itself, so the watch ends even while stderr's reader stalls.
fn stop_flag() -> Result<Arc<AtomicBool>> {
    let stop = Arc::<AtomicBool>::default();
    let hangup = Some(libc::SIGHUP).filter(|signal| !suspension::is_ignored(*signal));
    for signal in [libc::SIGINT, libc::SIGTERM].into_iter().chain(hangup) {
        flag::register(signal, stop.clone())?;
    }
    Ok(stop)
}
