//! How watches begin and end, and which processes they cover.

use std::os::unix::fs::MetadataExt;
use std::process::Command;

use crate::support::*;

fn leaking_job_after_400_steps() -> (Job, Tracer) {
    let job = Program::build(&["steps.c"], &[]).start(&["leak"]);
    let tracer = Tracer::attach(&job, &["--step-on", STEP_LINES]);
    job.proceed();
    job.wait_for("step 400");
    (job, tracer)
}

#[test]
fn each_signal_ends_the_watch_with_a_report() {
    needs_tracing!();
    for ending in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        let (job, tracer) = leaking_job_after_400_steps();
        let outcome = tracer.stop(ending);
        assert_eq!(outcome.status, Some(0));
        outcome.leak_in("steady_leak");
        job.assert_goes_on();
    }
}

#[test]
fn a_killed_job_whose_program_is_deleted_still_gets_its_report() {
    needs_tracing!();
    let (job, tracer) = leaking_job_after_400_steps();
    signal(job.pid(), libc::SIGKILL);
    let outcome = tracer.finish();
    assert!(outcome.status == Some(0) && outcome.list("processes")[0]["ended_after_seconds"].is_f64());
    outcome.leak_in("steady_leak");
}

#[test]
fn a_job_that_frees_everything_at_its_end_has_still_leaked() {
    needs_tracing!();
    for source in [STEP_LINES, "auto"] {
        let job = Program::build(&["steps.c"], &[]).start(&["leak", "end=800"]);
        Tracer::watch(&job, &["--step-on", source]).leak_in("steady_leak");
    }
}

/// A script that starts two leaking jobs a moment after it is let go.
fn launcher(program: &Program) -> Job {
    let script = r#"echo ready; read line; for rank in 1 0; do echo | RANK=$rank "$0" leak & done; wait"#;
    Job::start(Command::new("sh").args(["-c", script]).arg(&program.path))
}

#[test]
fn later_children_are_watched_and_share_a_finding_and_a_clock() {
    needs_tracing!();
    let program = Program::build(&["steps.c"], &[]);
    let outcome = Tracer::watch(&launcher(&program), &["--steps", "500", "--step-on", "symbol:end_step"]);
    let ranks = outcome.list("processes").iter().filter_map(|process| process["rank"].as_u64());
    assert_eq!(ranks.collect::<Vec<_>>(), [1, 0]);
    let leak = outcome.leak_in("steady_leak");
    assert_eq!(leak["pids"].as_array().unwrap().len(), 2);
    assert!((5000.0..7000.0).contains(&leak["bytes_per_step"].as_f64().unwrap()));
}

#[test]
fn no_children_means_none() {
    needs_tracing!();
    let program = Program::build(&["steps.c"], &[]);
    let outcome = Tracer::watch(&launcher(&program), &["--duration", "2s", "--no-children"]);
    assert_eq!(outcome.list("processes").len(), 1);
}

#[test]
fn a_watch_goes_on_after_exec() {
    needs_tracing!();
    let program = Program::build(&["steps.c"], &[]);
    let job = Job::start(
        Command::new("sh").args(["-c", r#"echo ready; read line; exec "$0" leak"#]).arg(&program.path),
    );
    let tracer = Tracer::attach(&job, &["--steps", "400", "--step-on", STEP_LINES]);
    job.proceed();
    job.wait_for("ready");
    job.proceed();
    let outcome = tracer.finish();
    assert_eq!(outcome.leak_in("steady_leak")["bytes_per_step"], 3000.0);
    assert!(outcome.list("processes")[0]["command"].as_str().unwrap().ends_with("program leak"));
}

#[test]
fn run_finds_the_line_in_a_python_job_from_its_start() {
    needs_tracing!();
    let script =
        "import time\nkept = []\nfor step in range(1200):\n kept.append(bytes(9000))\n time.sleep(0.01)";
    let mut command = memtrace();
    command
        .args(["run", "--json", "-", "--fail-on-leak", "--"])
        .arg(provided("PYTHON_3_12"))
        .args(["-c", script]);
    let outcome = Outcome::of(&mut command);
    assert_eq!(outcome.status, Some(3), "{}", outcome.stderr);
    assert_eq!(outcome.leak_in("<module>")["site"], "<string>:4");
}

#[test]
fn run_passes_on_a_failing_commands_status() {
    needs_tracing!();
    for (script, status) in [("exit 7", 7), ("kill -9 $$", 137), ("sleep 2; exit 5", 5), ("true", 0)] {
        let outcome = Outcome::of(memtrace().args(["run", "--duration", "0.5s", "--", "sh", "-c", script]));
        assert!(
            outcome.status == Some(status) && outcome.stdout.starts_with("Too short"),
            "{}",
            outcome.stderr
        );
    }
}

#[test]
fn run_gives_the_command_and_the_report_to_the_user_who_called_sudo() {
    needs_tracing!();
    let folder = tempfile::tempdir().unwrap();
    let json = folder.path().join("report.json");
    let mut command = memtrace();
    command.envs([("SUDO_UID", "65534"), ("SUDO_GID", "65534")]).args(["run", "--json"]).arg(&json);
    let outcome = Outcome::of(command.args(["--", "sh", "-c", "id -u; id -G"]));
    assert!(outcome.stdout.starts_with("65534\n65534\n"), "{}", outcome.stdout);
    assert_eq!(json.metadata().unwrap().uid(), 65534);
}

#[test]
fn memtrace_works_inside_a_pid_namespace() {
    needs_tracing!();
    let program = Program::build(&["steps.c"], &[]);
    let mut command = Command::new("unshare");
    command.args(["--pid", "--fork", "--mount-proc"]).arg(provided("BINARY")).env_remove("SUDO_UID");
    command
        .args(["run", "--json", "-", "--", "sh", "-c", r#"echo | "$0" leak end=1200 >/dev/null"#])
        .arg(&program.path);
    Outcome::of(&mut command).leak_in("steady_leak");
}
