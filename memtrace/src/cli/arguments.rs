//! The commands and their flags.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand};

use crate::clock::{StepSource, parse_duration};
use crate::target::Pid;

/// Finds the line that leaks memory in a running training job
#[derive(Parser)]
#[command(name = "memtrace", version)]
pub struct Arguments {
    #[command(subcommand)]
    pub command: Command,
}

#[derive(Subcommand)]
pub enum Command {
    /// Watch running processes and their children, then report
    Attach {
        #[arg(value_name = "PID", required = true, value_parser = parse_pid)]
        pids: Vec<Pid>,
        #[command(flatten)]
        options: WatchOptions,
    },
    /// Start a command, as the user who called sudo, and watch it
    Run {
        #[command(flatten)]
        options: WatchOptions,
        #[arg(value_name = "CMD", required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Say what works on this machine or for this process, and how to mend the rest
    Doctor {
        #[arg(value_parser = parse_pid)]
        pid: Option<Pid>,
    },
}

#[derive(Args, Clone)]
pub struct WatchOptions {
    /// Stop after this long, such as 90s or 10m
    #[arg(long, value_parser = parse_duration, allow_hyphen_values = true)]
    pub duration: Option<Duration>,
    /// Stop after this many steps
    #[arg(long, value_name = "N", value_parser = parse_count, allow_negative_numbers = true)]
    pub steps: Option<u64>,
    /// What a step is: auto, output:REGEX, file:PATH:REGEX, symbol:NAME or every:DURATION
    ///
    /// auto counts PyTorch's backward passes or TensorFlow's session runs, and else seconds. output reads
    /// the job's stdout and stderr. A regex's capture group is the step's number.
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    pub step_on: StepSource,
    /// The most that the job's steps may be slowed, or full to keep every probe on
    #[arg(long, value_name = "N%|full", value_parser = parse_overhead, default_value = "5%", allow_hyphen_values = true)]
    pub overhead: Overhead,
    /// Watch only the named processes
    #[arg(long)]
    pub no_children: bool,
    /// Also write the report as JSON. With -, it goes to stdout and the text to stderr
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Exit with status 3 if there is a leak
    #[arg(long)]
    pub fail_on_leak: bool,
    /// Show every finding with every frame of its stack
    #[arg(long)]
    pub all_frames: bool,
    /// Also list the N stacks that hold the most memory allocated since the attach
    #[arg(long, value_name = "N", value_parser = parse_count, allow_negative_numbers = true)]
    pub top: Option<u64>,
    /// Leave return addresses alone, which is slower. For jobs whose fibers move or copy their stacks
    #[arg(long)]
    pub no_return_probes: bool,
    /// Attach as on kernels before 6.6, with one perf link for each probe
    #[arg(long)]
    pub perf_links: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Overhead {
    Full,
    Percent(f64),
}

fn parse_overhead(text: &str) -> Result<Overhead, &'static str> {
    match text.strip_suffix('%').map(str::parse::<f64>) {
        None if text == "full" => Ok(Overhead::Full),
        Some(Ok(percent)) if percent > 0.0 && percent.is_finite() => Ok(Overhead::Percent(percent)),
        _ => Err("not a budget; write a positive percentage such as 5%, or full"),
    }
}

fn parse_count(text: &str) -> Result<u64, &'static str> {
    text.parse().ok().filter(|count| *count > 0).ok_or("not a count; write a whole number from 1 up")
}

fn parse_pid(text: &str) -> Result<Pid, &'static str> {
    text.parse().ok().filter(|pid| *pid > 0).ok_or("not a process id; find the job's with `pgrep -af python`")
}
