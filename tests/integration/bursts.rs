//! Under a budget, the same leaks are found by bursts and the census.

use std::process::Command;

use serde_json::json;

use crate::support::*;

/// The budget is generous, so that a busy machine still sees enough bursts.
fn flags<'a>(seconds: &'a str, more: &[&'a str]) -> Vec<&'a str> {
    let budget = if more.contains(&"--overhead") { &[][..] } else { &["--overhead", "10%"] };
    [&["--step-on", STEP_LINES, "--duration", seconds], budget, more].concat()
}

fn churn(arguments: &[&str]) -> Job {
    Program::build(&["churn.c"], &[]).start(arguments)
}

fn assert_in_bursts(outcome: &Outcome) {
    assert!(outcome.quality("bursts") >= 2.0 && outcome.quality("probed_share") < 1.0);
    assert!(outcome.stdout.contains("% of the steps ("));
}

fn check_leaks(seconds: &str, more: &[&str]) {
    needs_tracing!();
    let job = churn(&["leak", if is_in_guest() { "pairs=1000" } else { "pairs=3000" }, "pause=10000"]);
    let outcome = Tracer::watch(&job, &flags(seconds, more));
    assert_in_bursts(&outcome);
    let steady = outcome.leak_in("steady_leak");
    assert_eq!((&steady["evidence"]["basis"], &steady["pids"]), (&json!("survivors"), &json!([job.pid()])));
    assert_near(&steady["bytes_per_step"], 3000.0);
    outcome.leak_in("varied_leak");
    assert_eq!(outcome.with_verdict("leak").len(), 2);
    job.assert_goes_on();
}

#[test]
fn bursts_name_each_leak_and_no_buffer() {
    // On the guest's one core memtrace itself lengthens the steps, and then the probes would fit in 20% of them.
    let (seconds, budget) = if is_in_guest() { ("40s", "12%") } else { ("15s", "20%") };
    check_leaks(seconds, &["--overhead", budget]);
}

#[test]
fn bursts_on_perf_links() {
    check_leaks("30s", &["--perf-links", "--overhead", "20%"]);
}

#[test]
fn a_rare_leak_is_aimed_at_and_gets_its_period() {
    needs_tracing!();
    let outcome = Tracer::watch(&churn(&["rare=150"]), &flags("30s", &[]));
    assert_in_bursts(&outcome);
    let leak = outcome.leak_in("rare_leak");
    assert_eq!(leak["period_steps"], 150);
    assert_near(&leak["bytes_per_step"], 100_000.0 / 150.0);
}

#[test]
fn blocks_of_no_bytes_leak_too() {
    needs_tracing!();
    let outcome = Tracer::watch(&churn(&["empty=50"]), &flags("10s", &["--overhead", "20%"]));
    assert_near(&outcome.leak_in("empty_leak")["count_per_step"], 50.0);
}

#[test]
fn a_healthy_job_is_left_without_probes() {
    needs_tracing!();
    let job = churn(&[]);
    let original = job.libc_code();
    let tracer = Tracer::attach(&job, &flags("600s", &[]));
    job.proceed();
    job.wait_for("step 1500");
    assert!(job.libc_code() == original);
    let outcome = tracer.stop(libc::SIGINT);
    assert!(outcome.stdout.starts_with("No leak: nothing kept growing") && outcome.quality("bursts") == 0.0);
}

#[test]
fn probes_that_fit_the_budget_stay_on() {
    needs_tracing!();
    let outcome = Tracer::watch(&churn(&["leak", "pairs=5", "pause=20000"]), &flags("6s", &[]));
    assert_eq!(outcome.quality("probed_share"), 1.0);
    assert_eq!(outcome.leak_in("steady_leak")["bytes_per_step"], 3000.0);
}

#[test]
fn what_an_untraced_fork_pays_counts() {
    needs_tracing!();
    let job = churn(&["pairs=5", "pause=20000", "fork_at=10"]);
    let outcome = Tracer::watch(&job, &flags("6s", &["--no-children"]));
    assert!(outcome.quality("probed_share") < 0.5);
}

#[test]
fn growth_that_no_burst_could_pay_for_is_reported_with_its_sizes() {
    needs_tracing!();
    let outcome = Tracer::watch(&churn(&["leak", "pause=30000"]), &flags("25s", &["--overhead", "0.001%"]));
    let [growth] = outcome.list("findings") else { panic!("not exactly one finding") };
    assert!(growth["verdict"] == "unexplained" && growth["memory"] == "heap");
    assert_near(&growth["block_sizes"]["min"], 3000.0);
    assert!(
        outcome.stdout.contains("What grows: blocks of 2.8 KB to ") && !outcome.stdout.contains("No leak")
    );
}

#[test]
fn a_watch_with_too_few_censuses_does_not_call_the_job_healthy() {
    needs_tracing!();
    let outcome = Tracer::watch(&churn(&["leak"]), &flags("3.2s", &[]));
    assert!(outcome.stdout.starts_with("Too short to tell") && outcome.json["too_short"] == true);
}

#[test]
fn after_a_full_ring_the_watch_goes_on_in_bursts() {
    needs_tracing!();
    let job = churn(&["leak"]);
    let tracer = Tracer::attach(&job, &flags("600s", &["--overhead", "900%"]));
    signal(tracer.pid(), libc::SIGSTOP);
    job.proceed();
    job.wait_for("step 300");
    signal(tracer.pid(), libc::SIGCONT);
    job.wait_for("step 1800");
    let outcome = tracer.stop(libc::SIGINT);
    assert!(outcome.quality("lost_events") > 0.0 && outcome.stdout.contains("events were lost"));
    assert_eq!(outcome.leak_in("steady_leak")["evidence"]["basis"], "survivors");
    assert_eq!(outcome.with_verdict("leak").len(), 2);
}

#[test]
fn many_processes_take_turns_and_share_a_finding() {
    needs_tracing!();
    let outcome =
        Tracer::watch(&churn(&["leak", "processes=12", "pause=100000", "pairs=30000"]), &flags("25s", &[]));
    assert_eq!(outcome.leak_in("steady_leak")["pids"].as_array().unwrap().len(), 12);
}

#[test]
fn bursts_name_a_leak_in_a_rival_allocator() {
    needs_tracing!();
    let program = Program::build(&["churn.c"], &[]);
    let job = Job::start(Command::new(&program.path).arg("leak").env("LD_PRELOAD", "libjemalloc.so.2"));
    let outcome = Tracer::watch(&job, &flags("15s", &[]));
    assert_in_bursts(&outcome);
    assert_eq!(outcome.leak_in("varied_leak")["memory"], "heap");
}

#[test]
fn bursts_name_a_leak_of_python_objects() {
    needs_tracing!();
    let job = Job::start(Command::new(provided("PYTHON_3_12")).arg(source("small_objects.py")));
    let outcome = Tracer::watch(&job, &flags("25s", &["--overhead", "3%"]));
    let [leak] = outcome.with_verdict("leak")[..] else { panic!("not exactly one leak") };
    assert_eq!(leak["site"], format!("small_objects.py:{}", marked_line("small_objects.py", "# leak")));
    assert_near(&leak["bytes_per_step"], 300.0 * 48.0);
}

#[test]
fn bursts_name_a_kept_tensor() {
    needs_tracing!();
    let job = Job::start(Command::new(provided("PYTHON_ML")).arg(source("torch_job.py")).arg("leak"));
    let outcome = Tracer::attach(&job, &["--overhead", "5%", "--duration", "30s"]).finish();
    assert_in_bursts(&outcome);
    let leak = outcome.leak_in("at::native::clone");
    assert_eq!(leak["site"], format!("torch_job.py:{}", marked_line("torch_job.py", "# leak")));
    assert_near(&leak["bytes_per_step"], 4450.0);
}
