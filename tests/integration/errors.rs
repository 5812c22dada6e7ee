//! Each mistake gets one line, with its cause and its cure.

use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::*;

fn assert_refused(command: &mut Command, status: i32, cause: &str, cure: &str) {
    let Outcome { status: actual, stdout, stderr, .. } = Outcome::of(command);
    assert_eq!((actual, stdout.as_str(), stderr.lines().count()), (Some(status), "", 1), "{stderr}");
    assert!(stderr.contains(cause) && stderr.contains(cure), "{stderr}");
}

fn attach(job: &Job) -> Command {
    let mut command = memtrace();
    command.args(["attach", &job.pid().to_string(), "--duration", "1s"]);
    command
}

fn idle_job() -> Job {
    Job::start(Command::new("sh").args(["-c", "echo ready; read line"]))
}

#[test]
fn no_such_process() {
    assert_refused(memtrace().args(["attach", "4194305"]), 1, "no process has PID 4194305", "pgrep");
    assert_refused(memtrace().args(["attach", "python"]), 2, "not a process id", "pgrep");
    assert_refused(memtrace().args(["attach", "0"]), 2, "not a process id", "pgrep");
}

#[test]
fn a_process_that_has_ended() {
    let job = idle_job();
    job.proceed();
    let stat = format!("/proc/{}/stat", job.pid());
    wait_until("it is a zombie", || std::fs::read_to_string(&stat).unwrap().contains(") Z "));
    assert_refused(&mut attach(&job), 1, "has already ended", "memtrace run");
}

#[test]
fn bad_values() {
    for (flag, value, cause, cure) in [
        ("--step-on", "output:step (", "unclosed group", r"'step (\d+)'"),
        ("--step-on", "output:a\n(", "unclosed group", r"'step (\d+)'"),
        ("--step-on", "file:train.log", "a path and a regex", "file:train.log:step"),
        ("--step-on", "sometimes", "unknown source", "every:DURATION"),
        ("--step-on", "every:1ns", "too short", "10ms"),
        ("--duration", "soon", "not a positive duration", "90s"),
        ("--duration", "-5s", "not a positive duration", "90s"),
        ("--steps", "0", "not a count", "from 1"),
        ("--overhead", "5", "not a budget", "5%"),
    ] {
        assert_refused(memtrace().args(["attach", "4194305", flag, value]), 2, cause, cure);
    }
}

#[test]
fn an_unwritable_output_is_found_before_the_command_starts() {
    let folder = tempfile::tempdir().unwrap();
    let mark = folder.path().join("started");
    let mut command = memtrace();
    command.args(["run", "--json", "/no/such/folder.json", "--", "touch"]).arg(&mark);
    assert_refused(&mut command, 1, "cannot write /no/such/folder.json", "writable folder");
    assert!(!mark.exists());
}

#[test]
fn a_kernel_without_btf_leaves_the_outputs_as_they_were() {
    let (job, folder) = (idle_job(), tempfile::tempdir().unwrap());
    let (old, new) = (folder.path().join("old.json"), folder.path().join("new.json"));
    std::fs::write(&old, "an earlier report").unwrap();
    for path in [&old, &new] {
        let mut command = attach(&job);
        command.env("MEMTRACE_BTF", folder.path().join("vmlinux")).arg("--json").arg(path);
        assert_refused(&mut command, 1, "cannot use the kernel's BTF", "CONFIG_DEBUG_INFO_BTF");
    }
    assert!(std::fs::read_to_string(old).unwrap() == "an earlier report" && !new.exists());
}

#[test]
fn a_kernel_without_ebpf() {
    let (job, without_bpf) = (idle_job(), Program::build(&["without_bpf.c"], &[]));
    let mut command = Command::new(&without_bpf.path);
    command.arg(provided("BINARY")).args(attach(&job).get_args());
    assert_refused(&mut command, 1, "this kernel cannot make eBPF maps", "CONFIG_BPF_SYSCALL");
}

#[test]
fn no_privilege() {
    needs_tracing!();
    let (job, readable) = (idle_job(), Program::build(&["without_bpf.c"], &[]));
    let copy = readable.folder.path().join("memtrace");
    // A copy made by this process could still be open in another test's forked child.
    assert!(Command::new("cp").arg(provided("BINARY")).arg(&copy).status().unwrap().success());
    assert_refused(
        Command::new(copy).uid(65534).gid(65534).args(attach(&job).get_args()),
        1,
        "needs root",
        "sudo",
    );
}

#[test]
fn a_missing_command_or_log_folder() {
    needs_tracing!();
    assert_refused(memtrace().args(["run", "--", "no-such-command"]), 1, "cannot start", "full path");
    let source = "file:/no/such/train.log:step";
    assert_refused(attach(&idle_job()).args(["--step-on", source]), 1, "cannot follow", "the job's log");
}

#[test]
fn a_full_disk_still_leaves_the_text_report() {
    needs_tracing!();
    let outcome = Outcome::of(attach(&idle_job()).args(["--json", "/dev/full"]));
    assert!(outcome.status == Some(1) && outcome.stdout.starts_with("Too short to tell"));
    assert!(outcome.stderr.contains("cannot write /dev/full: No space left"));
}
