//! The commands and their flags.

use std::ffi::OsString;
use std::ops::RangeInclusive;
use std::path::PathBuf;
use std::time::Duration;

use clap::{Args, Parser, Subcommand, ValueEnum, ValueHint};

use crate::clock::{StepSource, parse_duration};
use crate::governor::Overhead;
use crate::monitor;
use crate::report::profile::Weight;
use crate::series::MemoryKind;
use crate::target::{Pid, parse_pid};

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
        /// The processes, such as a job's launcher
        #[arg(value_name = "PID", required_unless_present = "pid", value_parser = parse_pid)]
        pids: Vec<Pid>,
        /// The same, as bcc's memleak takes it. memleak's INTERVAL and COUNT become --duration
        #[arg(short, long, value_parser = parse_pid, conflicts_with = "pids")]
        pid: Vec<Pid>,
        #[command(flatten)]
        options: WatchOptions,
    },
    /// Start a command, as the user who called sudo, and watch it
    Run {
        #[command(flatten)]
        options: WatchOptions,
        /// The command and its arguments
        #[arg(value_name = "CMD", value_hint = ValueHint::CommandWithArguments, required = true, trailing_var_arg = true)]
        command: Vec<OsString>,
    },
    /// Watch the jobs of a node for good, and serve metrics for Prometheus
    Monitor(monitor::Flags),
    /// Report from a recording. It needs no root, job or binaries
    Report(ReportOptions),
    /// Say what works on this machine or for this process, and how to mend the rest
    Doctor {
        /// Also list the probes, the interpreter and the clock of this process
        #[arg(value_parser = parse_pid)]
        pid: Option<Pid>,
    },
    /// Print completions for a shell
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, for `man -l -`
    Manpage,
    /// Print the JSON Schema of the JSON report
    Schema,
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
    #[arg(long, value_name = "N%|full", default_value = "5%", allow_hyphen_values = true)]
    pub overhead: Overhead,
    /// Watch only the named processes
    #[arg(long)]
    pub no_children: bool,
    /// Skip the search for what keeps each leak alive
    #[arg(long)]
    pub no_holders: bool,
    /// The longest that this search may take. A job with tens of gigabytes may need more [default: 8s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration, allow_hyphen_values = true, conflicts_with = "no_holders")]
    pub holder_time: Option<Duration>,
    /// Also write the report as JSON. With -, it goes to stdout and the text to stderr
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Also write the report as one self-contained HTML page. With -, it goes to stdout and the text to stderr
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// Keep a recording for `memtrace report` in this new file, written as the watch goes on
    #[arg(long, value_name = "FILE")]
    pub record: Option<PathBuf>,
    #[command(flatten)]
    pub view: ViewOptions,
    /// Leave return addresses alone, which is slower. For jobs whose fibers move or copy their stacks
    #[arg(long)]
    pub no_return_probes: bool,
    /// Attach as on kernels before 6.6, with one perf link for each probe
    #[arg(long)]
    pub perf_links: bool,
}

#[derive(Args, Clone)]
pub struct ViewOptions {
    /// Exit with status 3 if there is a leak
    #[arg(long)]
    pub fail_on_leak: bool,
    /// Show every finding with every frame of its stack
    #[arg(long)]
    pub all_frames: bool,
    /// Also list the N stacks that hold the most memory allocated since the attach
    #[arg(long, value_name = "N", value_parser = parse_count, allow_negative_numbers = true)]
    pub top: Option<u64>,
}

#[derive(Args)]
pub struct ReportOptions {
    /// A recording, which may still be being written
    pub file: PathBuf,
    /// The report's format [default: by the extension of --output, or else text]
    #[arg(long, value_enum)]
    pub format: Option<Format>,
    /// Write it to this file, and not to stdout
    #[arg(short, long, value_name = "FILE")]
    pub output: Option<PathBuf>,
    /// Compare with an earlier recording, such as one from before a fix
    #[arg(long, value_name = "FILE", alias = "compare", conflicts_with = "pid")]
    pub baseline: Option<PathBuf>,
    /// Judge only these steps, counted from the attach, such as 500..2000, 500.. or ..2000
    #[arg(long, value_name = "FROM..TO", value_parser = parse_steps, allow_hyphen_values = true)]
    pub steps: Option<RangeInclusive<u64>>,
    /// Only what grows in these processes
    #[arg(short, long, value_parser = parse_pid, value_delimiter = ',')]
    pub pid: Vec<Pid>,
    /// Only these kinds of memory
    #[arg(long, value_name = "KIND", value_enum, value_delimiter = ',')]
    pub memory: Vec<MemoryKind>,
    /// What folded stacks are weighted by
    #[arg(long, value_enum, default_value = "growth")]
    pub weight: Weight,
    #[command(flatten)]
    pub view: ViewOptions,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Format {
    Text,
    Json,
    Html,
    Pprof,
    Folded,
}

impl Arguments {
    /// `memtrace -p PID` means `memtrace attach -p PID`.
    pub fn from_environment() -> Result<Self, clap::Error> {
        let mut words: Vec<OsString> = std::env::args_os().collect();
        let starts = |word: &OsString, start: &str| word.as_encoded_bytes().starts_with(start.as_bytes());
        let has_pid = words.iter().skip(1).any(|word| starts(word, "-p") || starts(word, "--pid"));
        if has_pid && starts(&words[1], "-") {
            words.insert(1, "attach".into());
        }
        Self::try_parse_from(words)
    }
}

fn parse_count(text: &str) -> Result<u64, &'static str> {
    text.parse().ok().filter(|count| *count > 0).ok_or("not a count; write a whole number from 1 up")
}

fn parse_steps(text: &str) -> Result<RangeInclusive<u64>, &'static str> {
    let end = |text: &str, open: u64| if text.is_empty() { Some(open) } else { text.parse().ok() };
    let ends = ["..=", "..", ":"].into_iter().find_map(|dots| text.split_once(dots));
    let steps = ends.and_then(|(from, to)| Some(end(from, 0)?..=end(to, u64::MAX)?));
    steps.filter(|steps| !steps.is_empty()).ok_or("not a range of steps; write 500..2000, 500.. or ..2000")
}
