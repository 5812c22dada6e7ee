//! Builds and starts jobs, and runs memtrace on them.

mod cuda;
mod job;
mod monitor;
mod tracer;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use self::cuda::{Doubles, python_job, real, trace_cuda_malloc, trace_late_loader};
pub use self::job::{Job, Program};
pub use self::monitor::{Monitor, deployed, get, open_folder, recording_of, request};
pub use self::tracer::{Outcome, Tracer, frames, has_function, report};

pub const STEP_LINES: &str = r"output:^step (\d+)";
/// Only a hang gets near this.
const PATIENCE: Duration = Duration::from_secs(180);

/// Leaves the test, saying why, if this machine cannot trace. In CI that is a failure.
macro_rules! needs_tracing {
    () => {
        if !$crate::support::can_trace() {
            return;
        }
    };
}

/// A test for each version and kind of build, which calls `check` with the interpreter's path.
macro_rules! in_each_interpreter {
    ($check:ident) => {
        in_each_interpreter! {
            $check,
            cpython_3_8: provided("PYTHON_3_8"),
            cpython_3_9: provided("PYTHON_3_9"),
            cpython_3_10: provided("PYTHON_3_10"),
            cpython_3_11: provided("PYTHON_3_11"),
            cpython_3_12: provided("PYTHON_3_12"),
            cpython_3_13: provided("PYTHON_3_13"),
            cpython_3_14: provided("PYTHON_3_14"),
            condas_static_build: provided("PYTHON_CONDA"),
            the_systems_static_stripped_build: "/usr/bin/python3".into(),
        }
    };
    ($check:ident, $($test:ident: $python:expr,)*) => {$(
        #[test]
        fn $test() {
            $check($python);
        }
    )*};
}

pub fn can_trace() -> bool {
    static DOCTOR: LazyLock<Outcome> = LazyLock::new(|| Outcome::of(memtrace().arg("doctor")));
    if DOCTOR.status != Some(0) {
        assert!(std::env::var_os("CI").is_none(), "this machine cannot trace:\n{}", DOCTOR.stdout);
        let (test, why) = (std::thread::current(), DOCTOR.stdout.lines().last().unwrap_or_default());
        // `eprintln!` would be captured and never shown.
        let _ = writeln!(std::io::stderr(), "SKIPPED {}: {why}", test.name().unwrap_or_default());
    }
    DOCTOR.status == Some(0)
}

/// A program that `cargo xtask test` has provided.
pub fn provided(name: &str) -> PathBuf {
    let variable = format!("MEMTRACE_TEST_{name}");
    std::env::var_os(&variable)
        .unwrap_or_else(|| panic!("{variable} is not set; run `cargo xtask test`"))
        .into()
}

pub fn memtrace() -> Command {
    let mut command = Command::new(provided("BINARY"));
    command.env_remove("SUDO_UID");
    command
}

pub fn source(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("programs").join(name)
}

/// A recording that a release has written.
pub fn fixture(name: &str) -> PathBuf {
    source("../recordings").join(name).with_extension("db")
}

/// Runs a script of `tests/readers`, and returns the JSON that it prints.
pub fn read_with(script: &str, files: &[&Path]) -> serde_json::Value {
    let outcome = Outcome::of(
        Command::new(provided("PYTHON_READERS")).arg(source("../readers").join(script)).args(files),
    );
    assert_eq!(outcome.status, Some(0), "{}{}", outcome.stdout, outcome.stderr);
    outcome.json
}

/// The number of the one line of a program that ends with `mark`.
pub fn marked_line(name: &str, mark: &str) -> u64 {
    let text = std::fs::read_to_string(source(name)).unwrap();
    text.lines().position(|line| line.ends_with(mark)).unwrap_or_else(|| panic!("no {mark}")) as u64 + 1
}

pub fn wait_until(what: &str, mut is_so: impl FnMut() -> bool) {
    let deadline = Instant::now() + PATIENCE;
    while !is_so() {
        assert!(Instant::now() < deadline, "gave up waiting until {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

pub fn signal(pid: u32, signal: i32) {
    // SAFETY: the call takes no pointers.
    assert_eq!(unsafe { libc::kill(pid as i32, signal) }, 0);
}

pub fn is_in_guest() -> bool {
    std::env::var_os("MEMTRACE_TEST_GUEST").is_some()
}

pub fn assert_near(value: &serde_json::Value, expected: f64) {
    assert!((value.as_f64().unwrap() / expected - 1.0).abs() < 0.15, "{value} is not near {expected}");
}
