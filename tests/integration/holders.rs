//! What keeps each leak alive.

use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;

use crate::support::*;

const FLAGS: [&str; 4] = ["--step-on", STEP_LINES, "--duration", "5s"];

/// The hold of the heap's leak in `function`, with N for each number.
fn hold(outcome: &Outcome, function: &str) -> (String, String) {
    let is_it = |leak: &&Value| leak["memory"] != "python" && has_function(leak, function);
    let leak = outcome
        .with_verdict("leak")
        .into_iter()
        .find(is_it)
        .unwrap_or_else(|| panic!("no leak in {function}"));
    let links = leak["held_by"].as_array().into_iter().flatten().map(|link| link.as_str().unwrap());
    let words = links.collect::<Vec<_>>().join(" < ");
    let words = words.split(' ').map(|word| if word.parse::<u64>().is_ok() { "N" } else { word });
    (leak["hold"]["end"].as_str().unwrap_or("none").into(), words.collect::<Vec<_>>().join(" "))
}

/// Compares all at once, so that a failure shows each difference.
fn assert_holds(outcome: &Outcome, expected: &[(&str, &str, &str)]) {
    let found = expected.iter().map(|(function, end, links)| {
        (function, hold(outcome, function), (end.to_string(), links.to_string()))
    });
    let wrong: Vec<_> = found.filter(|(_, found, expected)| found != expected).collect();
    assert!(wrong.is_empty(), "{wrong:#?}");
}

fn python_leaks(python: &Path, way: &str, preloaded: &str) -> Outcome {
    let job =
        Job::start(Command::new(python).arg(source("holders.py")).arg(way).env("LD_PRELOAD", preloaded));
    let outcome = Tracer::watch(&job, &FLAGS);
    assert!(!outcome.json.to_string().contains("patient_smith") && !outcome.stdout.contains("patient_smith"));
    job.assert_goes_on();
    outcome
}

fn check_names(python: &Path, preloaded: &str) {
    let outcome = python_leaks(python, "named", preloaded);
    let in_list = |name: &str| format!("bytearray < list of N < {name}");
    let far = in_list("list of N < nested, a global of holders.py");
    assert_holds(
        &outcome,
        &[
            ("to_paused_stack", "name", &far),
            ("to_ended_generator", "name", &far),
            ("to_raised_stack", "name", &far),
            ("to_local", "name", &in_list("kept in main (holders.py)")),
            ("to_global", "name", &in_list("in_global, a global of holders.py")),
            ("to_attribute", "name", &in_list("rows of Log < log in main (holders.py)")),
            ("to_dict_value", "name", "bytearray < dict of N < dict of N < by_key, a global of holders.py"),
            (
                "to_closure",
                "name",
                &in_list("memo in the closure of to_closure < remember in main (holders.py)"),
            ),
            ("to_class", "name", &in_list("shared of class Log")),
            (
                "to_deque",
                "name",
                "bytearray < payload of Record < deque of N < queue of Log < log in main (holders.py)",
            ),
            (
                "to_set",
                "name",
                "bytearray < payload of Record < set of N < members of Slotted < slotted in main (holders.py)",
            ),
            (
                "to_default",
                "name",
                &in_list("a default argument of to_default < to_default, a global of holders.py"),
            ),
            (
                "to_generator",
                "name",
                &in_list("batches in to_generator (holders.py) < batches in main (holders.py)"),
            ),
            ("to_thread", "name", &in_list("inbox in to_thread (holders.py)")),
        ],
    );
    // Up to 3.10, a frame comes before the generator.
    let (_, links) = hold(&outcome, "to_live_stack");
    assert!(links.ends_with(" < generator < list of N < frames in main (holders.py)"), "{links}");
    assert!(outcome.stdout.contains(" < `inbox` in to_thread (holders.py)."));
}

fn check_shapes(python: &Path) {
    let outcome = python_leaks(python, "shapes", "");
    assert_holds(
        &outcome,
        &[
            (
                "to_traceback",
                "name",
                "bytearray < batch in to_traceback (holders.py) < traceback < ValueError < list of N < errors in main (holders.py)",
            ),
            ("to_chain", "name", "chain of N Record < head in main (holders.py)"),
            ("to_rebuilt_list", "name", "bytearray < list of N < rebuilt of Log < log in main (holders.py)"),
            (
                "to_cycle",
                "cycle",
                "bytearray < payload of Record < other of Record < a reference cycle through Record",
            ),
            ("to_nowhere", "nothing", ""),
            ("to_many_lists", "unknown", ""),
            ("to_short_deques", "name", "bytearray < deque of N < list of N < windows in main (holders.py)"),
            ("to_roomy_deque", "name", "bytearray < deque of N < roomy in main (holders.py)"),
            ("to_fast_deque", "name", "bytearray < deque of N < fast in main (holders.py)"),
            ("to_stray_array", "unknown", ""),
        ],
    );
    assert!(outcome.stdout.contains("Nothing points to the bytearray that has its blocks"));
}

fn check(python: PathBuf) {
    needs_tracing!();
    check_names(&python, "");
}

#[test]
fn tracebacks_chains_cycles_and_lost_references() {
    needs_tracing!();
    ["PYTHON_3_8", "PYTHON_3_13"].into_iter().for_each(|python| check_shapes(&provided(python)));
}

in_each_interpreter!(check);

#[test]
fn python_under_jemalloc() {
    needs_tracing!();
    check_names(&provided("PYTHON_3_12"), "libjemalloc.so.2");
}

#[test]
fn native_globals_threads_chains_cycles_and_lost_blocks() {
    needs_tracing!();
    let program = Program::build_with("c++", &["holders.cpp"], &[]);
    let outcome = Tracer::watch(&program.start(&[]), &FLAGS);
    assert_holds(
        &outcome,
        &[
            ("to_vector", "name", "Sample < app::samples, a global of program"),
            ("to_map", "name", "by_step, a global of program"),
            ("to_chain", "name", "chain of N like blocks < newest, a global of program"),
            ("to_cycle", "cycle", "Peer < a reference cycle through Peer"),
            ("to_nowhere", "nothing", ""),
            ("to_thread", "name", "the stack of thread N"),
        ],
    );
    assert!(
        outcome.leak_in("to_nowhere")["held_by"].is_null() && outcome.stdout.contains("a free is missing")
    );
}

#[test]
fn pytorchs_cycles_graphs_and_shared_tensors() {
    needs_tracing!();
    let job = Job::start(Command::new(provided("PYTHON_ML")).arg(source("torch_holders.py")));
    let outcome = Tracer::watch(&job, &[&FLAGS[..2], &["--steps", "400"]].concat());
    assert_holds(
        &outcome,
        &[
            (
                "to_graph",
                "name",
                "chain of N MulBackward0 < Tensor < trend of Smooth < model in main (torch_holders.py)",
            ),
            ("to_shared", "name", "Tensor < list of N < masks in main (torch_holders.py)"),
        ],
    );
    let (end, links) = hold(&outcome, "to_cycle");
    assert!(
        end == "cycle" && links.split("a reference cycle through").nth(1).unwrap().contains("Trellis"),
        "{links}"
    );
}

#[test]
fn interleaved_chains_lead_to_the_buffer_that_every_layer_has() {
    needs_tracing!();
    let job = Job::start(Command::new(provided("PYTHON_ML")).arg(source("moving_averages.py")));
    let outcome = Tracer::watch(&job, &[&FLAGS[..2], &["--steps", "300"]].concat());
    let held: Vec<String> = outcome.with_verdict("leak").iter().map(|it| it["held_by"].to_string()).collect();
    let is_named = |links: &String| links.contains("LerpBackward0") && links.contains("average of Centre");
    assert!(
        is_named(&held[0]) && held.iter().all(|it| is_named(it) || !it.contains(" of Centre")),
        "{held:?}"
    );
}

#[test]
fn no_holders_skips_the_search() {
    needs_tracing!();
    let program = Program::build_with("c++", &["holders.cpp"], &[]);
    let outcome = Tracer::watch(&program.start(&[]), &[&FLAGS[..], &["--no-holders"]].concat());
    assert_holds(&outcome, &[("to_vector", "none", "")]);
}

#[test]
fn a_search_without_time_says_so() {
    needs_tracing!();
    let program = Program::build_with("c++", &["holders.cpp"], &[]);
    let outcome = Tracer::watch(&program.start(&[]), &[&FLAGS[..], &["--holder-time", "1ms"]].concat());
    assert_holds(&outcome, &[("to_vector", "out_of_time", "")]);
    assert!(outcome.stdout.contains("a longer --holder-time"));
}

#[test]
fn a_job_that_ends_under_watch_has_had_its_search() {
    needs_tracing!();
    let job = Job::start(Command::new(provided("PYTHON_3_11")).arg(source("holders.py")).arg("named"));
    let mut tracer = Tracer::attach(&job, &FLAGS[..2]);
    job.proceed();
    wait_until("the holder is told", || tracer.next_line().contains("`kept` in main"));
    drop(job);
    assert_holds(
        &tracer.finish(),
        &[("to_local", "name", "bytearray < list of N < kept in main (holders.py)")],
    );
}
