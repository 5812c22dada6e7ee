//! Growth that only the ledger, the census and page faults can see.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::support::*;

const WATCH: [&str; 4] = ["--duration", "22s", "--step-on", STEP_LINES];
const STRIDE: f64 = 32768.0;

fn watch(arguments: &[&str]) -> Outcome {
    Tracer::watch(&Program::build(&["growth.c"], &[]).start(arguments), &WATCH)
}

/// The one finding, after checking that `row` holds the job's growth.
fn only_finding<'a>(outcome: &'a Outcome, verdict: &str, row: &str) -> &'a Value {
    let ledger = &outcome.json["ledger"];
    let row = ledger["rows"].as_array().unwrap().iter().find(|it| it["kind"] == row).unwrap();
    assert_near(&row["bytes"], ledger["grew_bytes"].as_f64().unwrap());
    outcome.assert_growth_is_explained();
    let [finding] = outcome.list("findings") else { panic!("not exactly one finding") };
    assert_eq!(finding["verdict"], verdict);
    assert_near(&finding["bytes_per_step"], STRIDE);
    finding
}

#[test]
fn fragmentation_in_the_main_heap_and_in_a_threads_arena() {
    needs_tracing!();
    for arguments in [&["fragment"][..], &["fragment", "on a thread"]] {
        let outcome = watch(arguments);
        let remedy = &only_finding(&outcome, "fragmentation", "free_heap")["remedy"];
        assert!(remedy.as_str().unwrap().contains("MALLOC_MMAP_THRESHOLD_"));
        assert!(
            outcome.stdout.starts_with("The job grew ") && outcome.stdout.contains("At this rate it fills")
        );
    }
}

#[test]
fn free_heap_across_many_arenas_gets_a_remedy_that_works() {
    needs_tracing!();
    let program = Program::build(&["growth.c"], &[]);
    let watch = |arenas| {
        let job = Job::start(Command::new(&program.path).arg("arenas").env("MALLOC_ARENA_MAX", arenas));
        Tracer::watch(&job, &["--steps", "1500", "--step-on", STEP_LINES])
    };
    assert!(
        watch("64").with_verdict("fragmentation")[0]["remedy"]
            .as_str()
            .unwrap()
            .contains("MALLOC_ARENA_MAX=1")
    );
    assert!(watch("1").with_verdict("fragmentation").is_empty());
}

#[test]
fn copied_pages_are_blamed_on_the_fork_that_writes_them() {
    needs_tracing!();
    let outcome = watch(&["copy"]);
    let finding = only_finding(&outcome, "copy_on_write", "copied");
    let worker = &outcome.list("processes")[1];
    assert!(has_function(finding, "fill_pool") && finding["pids"] == serde_json::json!([worker["pid"]]));
}

#[test]
fn page_faults_name_the_user_of_an_allocator_without_symbols() {
    needs_tracing!();
    let outcome = watch(&["pool"]);
    let finding = only_finding(&outcome, "leak", "mappings");
    assert!(has_function(finding, "fill_pool") && finding["evidence"]["basis"] == "fresh_faults");
}

#[test]
fn file_pages_are_harmless() {
    needs_tracing!();
    let outcome = watch(&["file"]);
    only_finding(&outcome, "file_cache", "file");
    assert!(outcome.stdout.contains("No leak") && outcome.json["limit"]["seconds_left"].is_null());
}

#[test]
fn a_file_in_memory_counts_although_nobody_maps_it() {
    needs_tracing!();
    assert_eq!(only_finding(&watch(&["memfd"]), "unexplained", "shared")["memory"], "shared");
}

#[test]
fn threads_and_descriptors_that_pile_up_are_findings() {
    needs_tracing!();
    let of_kind = |outcome: &Outcome, memory: &str| {
        (*outcome.with_verdict("leak").iter().find(|leak| leak["memory"] == memory).unwrap()).clone()
    };
    assert_near(&of_kind(&watch(&["descriptors"]), "descriptors")["count_per_step"], 0.125);
    let outcome = watch(&["threads"]);
    assert_near(&of_kind(&outcome, "threads")["count_per_step"], 0.25);
    // A thread's stack is megabytes long, and two pages of it are resident.
    let stacks = of_kind(&outcome, "mapping");
    assert!(
        has_function(&stacks, "start_thread_for_good") && stacks["bytes_per_step"].as_f64().unwrap() < 8192.0
    );
}

#[test]
fn a_census_of_a_forked_worker_adds_no_memory_to_it() {
    needs_tracing!();
    let job = Program::build(&["growth.c"], &[]).start(&["chunks"]);
    let outcome = Tracer::attach(&job, &["--duration", "10s"]).finish();
    let worker = outcome.list("processes")[1]["pid"].clone();
    let rollup = std::fs::read_to_string(format!("/proc/{worker}/smaps_rollup")).unwrap();
    let kilobytes = |name: &str| {
        rollup.split_once(name).unwrap().1.split_whitespace().next().unwrap().parse::<u64>().unwrap()
    };
    // It shares two gigabytes with its parent, and has a reserved area of 131 MB that it never touched.
    assert!(kilobytes("Private_Dirty:") < 1000 && kilobytes("Anonymous:") > 2_000_000, "{rollup}");
    assert!(
        kilobytes("Anonymous:") * 1024
            <= outcome.list("processes")[0]["memory"]["first"]["anonymous"].as_u64().unwrap() + 100_000
    );
    assert!(outcome.json["ledger"]["grew_bytes"].as_i64().unwrap().abs() < 1_000_000);
}

fn check_small_objects(python: PathBuf) {
    needs_tracing!();
    let job = Job::start(Command::new(python).arg(source("small_objects.py")));
    let outcome = Tracer::watch(&job, &["--duration", "20s", "--step-on", STEP_LINES]);
    let [leak] = outcome.with_verdict("leak")[..] else { panic!("not exactly one leak") };
    assert_eq!(leak["site"], format!("small_objects.py:{}", marked_line("small_objects.py", "# leak")));
    assert!(leak["memory"] == "python" && leak["types"][0]["name"] == "int");
    assert_eq!(
        leak["held_by"],
        serde_json::json!(["int", "list of 3000000", "kept, a global of small_objects.py"])
    );
    assert_near(&leak["types"][0]["count_per_step"], 300.0);
    assert_near(&leak["bytes_per_step"], 300.0 * 48.0);
    outcome.assert_growth_is_explained();
}

#[test]
fn small_objects_in_cpython_3_8() {
    check_small_objects(provided("PYTHON_3_8"));
}

#[test]
fn small_objects_in_cpython_3_13() {
    check_small_objects(provided("PYTHON_3_13"));
}

#[test]
fn small_objects_in_cpython_3_14() {
    check_small_objects(provided("PYTHON_3_14"));
}

#[test]
fn small_objects_in_the_systems_build_which_inlines_its_allocator() {
    check_small_objects("/usr/bin/python3".into());
}

#[test]
fn objects_that_the_heap_dwarfs_are_reported_without_their_probes() {
    needs_tracing!();
    let script = "import time\nsmall, large = [None] * 99_000, [None] * 9900\nprint('ready', flush=True); input()\n\
        for step in range(9900):\n small[step * 10 : step * 10 + 10] = [step / part for part in range(1, 11)]\n \
        large[step] = b'x' * (100_000 + step % 2)\n print('step', step, flush=True); time.sleep(0.01)";
    let job = Job::start(Command::new(provided("PYTHON_3_11")).args(["-c", script]));
    let outcome = Tracer::watch(&job, &["--steps", "1500", "--step-on", STEP_LINES, "--no-holders"]);
    let [large, small] = outcome.with_verdict("leak")[..] else { panic!("not exactly two leaks") };
    assert!(large["memory"] == "heap" && small["memory"] == "python");
    assert!(small["evidence"]["basis"] == "ledger" && small["types"][0]["name"] == "float");
    assert_near(&small["bytes_per_step"], 10.0 * 32.0);
    assert!(outcome.stdout.contains("so watch for longer") && !outcome.stdout.contains("raise --overhead"));
}

#[test]
fn the_interpreters_free_list_of_tuples_is_no_leak() {
    needs_tracing!();
    // Each tuple is made larger and then cut down, so it is never taken from the list that it ends on.
    let script = "import time\nprint('ready', flush=True); input()\nfor step in range(1900):\n \
        for size in (1, 2, 3, 4): tuple(x for x in range(size))\n print('step', step, flush=True); time.sleep(0.01)";
    let job = Job::start(Command::new(provided("PYTHON_3_11")).args(["-c", script]));
    let outcome = Tracer::watch(&job, &["--steps", "1500", "--step-on", STEP_LINES]);
    assert!(
        outcome.with_verdict("leak").is_empty() && outcome.list("other_growth")[0]["reason"] == "bounded"
    );
}
