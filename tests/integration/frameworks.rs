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

fn top_leak<'a>(outcome: &'a Outcome, script: &str) -> &'a Value {
    // What keeps a block alive is a Python object, which may be a second finding at the same line.
    let leaks = outcome.with_verdict("leak");
    let site = format!("{script}:{}", marked_line(script, "# leak"));
    assert!(
        leaks
            .iter()
            .all(|leak| leak["site"] == site || (leak["memory"] == "python" && leak["site"].is_null()))
    );
    assert_eq!(leaks[0]["memory"], "heap");
    leaks[0]
}

#[test]
fn a_kept_tensor_is_one_finding_at_its_line() {
    needs_tracing!();
    let job = start("torch_job.py", "leak");
    let outcome = Tracer::attach(&job, &["--duration", "10s"]).finish();
    assert_eq!(outcome.json["steps"]["source"], "torch-backward");
    // Were the checkpoint's own backward pass a step, these would be half as much.
    let leak = top_leak(&outcome, "torch_job.py");
    assert_eq!(leak["count_per_step"].as_f64().unwrap().round(), 4.0);
    assert!((4096.0..4800.0).contains(&leak["bytes_per_step"].as_f64().unwrap()));
    assert!(has_function(leak, "c10::alloc_cpu") && has_function(leak, "at::native::clone"));
    assert!(outcome.quality("incomplete_stacks") <= outcome.quality("stacks_taken") / 100.0);
    job.assert_goes_on();
}

#[test]
fn a_healthy_pytorch_job_gets_one_line() {
    needs_tracing!();
    let outcome = Tracer::attach(&start("torch_job.py", "healthy"), &["--duration", "20s"]).finish();
    // On a busy machine there may be a note that the ledger had too few rounds.
    let lines: Vec<&str> =
        outcome.stdout.lines().filter(|line| !line.starts_with("Note: the watch was too short")).collect();
    assert!(matches!(lines[..], [only] if only.starts_with("No leak: nothing kept growing")));
}

#[test]
fn tensorflows_session_is_a_clock() {
    needs_tracing!();
    let outcome = Tracer::attach(&start("tensorflow_job.py", "leak"), &["--steps", "400"]).finish();
    assert_eq!(outcome.json["steps"]["source"], "tensorflow-session-run");
    let rate = top_leak(&outcome, "tensorflow_job.py")["bytes_per_step"].as_f64().unwrap();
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

fn assert_healthy(outcome: &Outcome) {
    assert!(outcome.stdout.contains("No leak") && outcome.with_verdict("leak").is_empty());
}

#[test]
fn a_keras_job_and_its_healthy_twin() {
    needs_tracing!();
    let watch = |argument| {
        Tracer::attach(&start("keras_job.py", argument), &["--steps", "300", "--step-on", STEP_LINES])
            .finish()
    };
    let rate = top_leak(&watch("leak"), "keras_job.py")["bytes_per_step"].as_f64().unwrap();
    assert!((16_384.0..18_000.0).contains(&rate), "{rate}");
    assert_healthy(&watch("healthy"));
}

#[test]
fn torchrun_with_one_leaking_rank_and_its_healthy_twin() {
    needs_tracing!();
    let watch = |argument| {
        let mut torchrun = Command::new(provided("PYTHON_ML"));
        torchrun.args(["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]);
        let port = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        torchrun.arg(format!("--master-port={port}")).arg(source("ranks.py")).arg(argument);
        let job = Job::start(torchrun.env("GLOO_SOCKET_IFNAME", "lo").env("OMP_NUM_THREADS", "1"));
        Tracer::attach(&job, &["--steps", "800"]).finish()
    };
    let outcome = watch("leak");
    let named =
        |name: &str| outcome.list("processes").iter().filter(|it| it["name"] == name).collect::<Vec<_>>();
    assert_eq!(["launcher", "rank 0", "rank 1"].map(|name| named(name).len()), [1; 3]);
    assert!(named("loader worker of rank 1").len() >= 6);
    let (leak, odd) = (top_leak(&outcome, "ranks.py"), serde_json::json!([named("rank 1")[0]["pid"]]));
    assert_eq!((&leak["pids"], &leak["odd_pids"]), (&odd, &odd));
    assert_healthy(&watch("healthy"));
}
