//! Every source of `--step-on`.

use crate::support::*;

/// Returns the steady leak's bytes a step.
fn rate_by(source: &str, job_arguments: &[&str], steps: u64, name: &str) -> f64 {
    let program = Program::build(&["steps.c"], &[]);
    let job = program.start(&[&["leak"], job_arguments].concat());
    let outcome = Tracer::watch(&job, &["--steps", &steps.to_string(), "--step-on", source]);
    assert_eq!(outcome.json["steps"]["source"], name);
    assert!(outcome.json["steps"]["count"].as_u64().unwrap() >= steps);
    outcome.leak_in("steady_leak")["bytes_per_step"].as_f64().unwrap()
}

#[test]
fn lines_without_numbers() {
    needs_tracing!();
    assert_eq!(rate_by(r"output:^step \d+$", &[], 400, "output"), 3000.0);
}

#[test]
fn a_function() {
    needs_tracing!();
    assert_eq!(rate_by("symbol:end_step", &[], 400, "symbol"), 3000.0);
}

#[test]
fn a_log_file() {
    needs_tracing!();
    let folder = tempfile::tempdir().unwrap();
    let log = folder.path().join("train.log").display().to_string();
    let rate = rate_by(&format!(r"file:{log}:step (\d+)"), &[&format!("log={log}")], 600, "file");
    assert!((2700.0..3300.0).contains(&rate), "{rate}");
}

#[test]
fn a_timer() {
    needs_tracing!();
    // A step of the job takes 10 ms, or longer on a busy machine.
    assert!((3000.0..=15_000.0).contains(&rate_by("every:50ms", &[], 160, "every")));
}

#[test]
fn time_when_there_is_no_framework() {
    needs_tracing!();
    assert!((60_000.0..=300_000.0).contains(&rate_by("auto", &[], 8, "time")));
}

#[test]
fn time_when_the_source_goes_quiet() {
    needs_tracing!();
    let program = Program::build(&["steps.c"], &[]);
    let outcome =
        Tracer::watch(&program.start(&["leak", "quiet=50"]), &["--duration", "12s", "--step-on", STEP_LINES]);
    assert_eq!(outcome.json["steps"]["source"], "time");
    assert!(outcome.stdout.contains("Note: the steps stopped after"));
    outcome.leak_in("steady_leak");
}

#[test]
fn a_source_that_never_ticks_is_explained() {
    needs_tracing!();
    let program = Program::build(&["steps.c"], &[]);
    for (source, why) in [("symbol:nowhere", "has a function nowhere"), ("output:epoch", "matched 'epoch'")] {
        let outcome = Tracer::watch(&program.start(&[]), &["--duration", "1s", "--step-on", source]);
        assert!(outcome.json["steps"]["source"] == "time" && outcome.stdout.contains(why));
    }
}
