//! Python frames, in every version and kind of build.

use std::path::PathBuf;
use std::process::Command;

use serde_json::Value;

use crate::support::*;

fn check(python: PathBuf) {
    needs_tracing!();
    let outcome = Tracer::until_done(&Job::start(Command::new(python).arg(source("frames.py"))), &[]);
    let stack_of = |bytes: u64| {
        let stack = outcome.list("outstanding").iter().find(|stack| stack["bytes"] == bytes);
        frames(stack.unwrap_or_else(|| panic!("no block of {bytes} bytes")))
    };
    let is_python = |frame: &&Value| frame["language"] == "python";
    let place =
        |frame: &Value| (frame["function"].as_str().unwrap().to_owned(), frame["line"].as_u64().unwrap());
    let marked =
        |function: &str, mark: &str| (function.to_owned(), marked_line("frames.py", &format!("# {mark}")));
    // A bytearray takes one byte more than its length.
    for (bytes, function, mark, caller) in [
        (70_002, "__init__", "in_init", Some("main")),
        (70_003, "with_the_gil", "with_gil", Some("main")),
        (80_003, "without_the_gil", "without_gil", Some("run")),
        (70_005, "généré_数", "in_generator", Some("main")),
        (80_005, "compare", "in_callback", Some("main")),
        (80_006, "in_a_native_thread", "in_native_thread", None),
        (80_007, "recurse", "deep", Some("recurse")),
    ] {
        let python: Vec<&Value> = stack_of(bytes).iter().filter(is_python).collect();
        assert_eq!(place(python[0]), marked(function, mark));
        assert_eq!(python[0]["file"], source("frames.py").to_str().unwrap());
        assert_eq!(python.get(1).map(|frame| frame["function"].as_str().unwrap()), caller);
    }
    let callers: Vec<_> = stack_of(70_003).iter().filter(is_python).map(place).collect();
    assert_eq!(
        (&callers[1], callers[2].0.as_str(), callers.len()),
        (&marked("main", "calls_with_gil"), "<module>", 3)
    );

    let position = |part: &str| {
        let is_it = |frame: &Value| frame["function"].as_str().is_some_and(|name| name.contains(part));
        stack_of(80_005).iter().position(is_it).unwrap_or_else(|| panic!("no frame {part}"))
    };
    let order = ["malloc", "compare", "qsort", "main", "<module>", "__libc_start"].map(position);
    assert!(order.is_sorted(), "{order:?}");
    assert_eq!(outcome.quality("incomplete_stacks"), 0.0);
}

in_each_interpreter!(check);

#[test]
fn a_double_of_an_unknown_interpreter_gets_native_stacks_and_a_note() {
    needs_tracing!();
    let program = Program::build(&["steps.c", "python_double.c"], &[]);
    let outcome = Tracer::watch(&program.start(&["leak"]), &["--steps", "400", "--step-on", STEP_LINES]);
    outcome.leak_in("steady_leak");
    assert!(outcome.stdout.contains("Note: Python 3.99 is not CPython 3.8 to 3.14"));
}
