//! Real PyTorch and TensorFlow jobs, on the automatic clock.

use std::process::Command;

use serde_json::Value;

use crate::support::*;

fn start(script: &str, argument: &str) -> Job {
    Job::start(
        Command::new(provided("PYTHON_ML"))
            .arg(source(script))
            .arg(argument)
            .env("TF_CPP_MIN_LOG_LEVEL", "3"),
    )
}

fn only_leak<'a>(outcome: &'a Outcome, script: &str) -> &'a Value {
    let [leak] = outcome.with_verdict("leak")[..] else { panic!("not exactly one leak") };
    assert_eq!(leak["site"], format!("{script}:{}", marked_line(script, "# leak")));
    leak
}

#[test]
fn a_kept_tensor_is_one_finding_at_its_line() {
    needs_tracing!();
    let job = start("torch_job.py", "leak");
    let outcome = Tracer::attach(&job, &["--duration", "10s"]).finish();
    assert_eq!(outcome.json["steps"]["source"], "torch-backward");
    // Were the checkpoint's own backward pass a step, these would be half as much.
    let leak = only_leak(&outcome, "torch_job.py");
    assert_eq!(leak["count_per_step"].as_f64().unwrap().round(), 4.0);
    assert!((4096.0..4800.0).contains(&leak["bytes_per_step"].as_f64().unwrap()));
    assert!(has_function(leak, "c10::alloc_cpu") && has_function(leak, "at::native::clone"));
    assert!(outcome.quality("incomplete_stacks") <= outcome.quality("stacks_taken") / 100.0);
    job.assert_goes_on();
}

#[test]
fn a_healthy_pytorch_job_gets_one_line() {
    needs_tracing!();
    let outcome = Tracer::attach(&start("torch_job.py", "healthy"), &["--duration", "10s"]).finish();
    assert!(
        outcome.stdout.starts_with("No leak: nothing kept growing") && outcome.stdout.lines().count() == 1
    );
}

#[test]
fn tensorflows_session_is_a_clock() {
    needs_tracing!();
    let outcome = Tracer::attach(&start("tensorflow_job.py", "leak"), &["--steps", "400"]).finish();
    assert_eq!(outcome.json["steps"]["source"], "tensorflow-session-run");
    let rate = only_leak(&outcome, "tensorflow_job.py")["bytes_per_step"].as_f64().unwrap();
    assert!((16_384.0..17_000.0).contains(&rate), "{rate}");
}

#[test]
fn doctor_describes_a_pytorch_job() {
    needs_tracing!();
    let job = start("torch_job.py", "healthy");
    let outcome = Outcome::of(memtrace().args(["doctor", &job.pid().to_string()]));
    assert_eq!(outcome.status, Some(0));
    for line in ["probes in libc.so.6: free+", "Python frames: CPython 3.11", "step clock: torch-backward"] {
        assert!(outcome.stdout.contains(line), "{}", outcome.stdout);
    }
}
