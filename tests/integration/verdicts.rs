//! From a running job to its verdicts.

use serde_json::json;

use crate::support::*;

const WATCH: [&str; 5] = ["--steps", "600", "--step-on", STEP_LINES, "--fail-on-leak"];

#[test]
fn each_site_gets_its_verdict_and_rate() {
    needs_tracing!();
    let program = Program::build(&["steps.c"], &[]);
    let job = program.start(&["leak"]);
    let outcome = Tracer::watch(&job, &WATCH);
    assert_eq!((outcome.status, outcome.with_verdict("leak").len()), (Some(3), 3));

    let steady = outcome.leak_in("steady_leak");
    let fields = ["memory", "pids", "bytes_per_step", "count_per_step", "period_steps", "held_by"];
    assert_eq!(
        json!(fields.map(|field| &steady[field])),
        json!(["heap", [job.pid()], 3000.0, 1.0, null, ["kept, a global of program"]])
    );
    assert_eq!(steady["block_sizes"]["median"], 3000.0);
    let periodic = outcome.leak_in("periodic_leak");
    assert_eq!((&periodic["period_steps"], &periodic["bytes_per_step"]), (&json!(20), &json!(5000.0)));
    // Of each megabyte that it maps, it touches two pages.
    let mapped = outcome.leak_in("mapping_leak");
    assert!(
        (7000.0..9500.0).contains(&mapped["bytes_per_step"].as_f64().unwrap())
            && mapped["memory"] == "mapping"
    );
    assert!(outcome.stdout.contains("LEAK  +100 KB and 1 block every 20 steps"));
    assert!(outcome.stdout.contains("in steady_leak    SITE static void *steady_leak(void)"));
    job.assert_goes_on();
}

#[test]
fn a_healthy_job_has_only_harmless_shapes() {
    needs_tracing!();
    let program = Program::build(&["steps.c"], &[]);
    let outcome = Tracer::watch(&program.start(&[]), &WATCH);
    assert_eq!((outcome.status, outcome.list("findings").len()), (Some(0), 2));
    assert!(outcome.stdout.starts_with("No leak: nothing kept growing in 600 steps"));
    assert!(has_function(outcome.with_verdict("levelled_off")[0], "fill_cache"));
    let sawtooth = outcome.with_verdict("sawtooth")[0];
    assert!(has_function(sawtooth, "fill_epoch") && sawtooth["period_steps"] == 40);
    let turnover = &outcome.list("other_growth")[0];
    assert!(has_function(turnover, "turn_ring_over") && turnover["reason"] == "turnover");
}

#[test]
fn too_short_a_watch_says_so() {
    needs_tracing!();
    let program = Program::build(&["steps.c"], &[]);
    let outcome = Tracer::watch(&program.start(&["leak"]), &["--steps", "10", "--step-on", STEP_LINES]);
    assert!(outcome.stdout.starts_with("Too short to tell: watched 10 steps"));
    assert!(outcome.json["too_short"] == true && outcome.list("findings").is_empty());
}
