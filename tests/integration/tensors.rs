//! PyTorch's cache, replayed through the real libc10's hooks and a double of the rest, at the default budget.

use serde_json::Value;

use crate::support::*;

const GIB: f64 = (1u64 << 30) as f64;
/// The scratch tensors of a step: so few that the hook's probe fits the budget, and so many that it cannot.
const FEW: &str = "1";
const MANY: &str = "400";

struct Story {
    job: Job,
    tracer: Tracer,
    _doubles: Doubles,
}

fn tell(story: &str, scratch: &str, torch: &str, steps: &str) -> Story {
    let doubles = Doubles::build();
    let libc10 = real(&format!("{torch}/lib/libc10.so"));
    let job = python_job("gpu_stories.py", &[story, scratch, &libc10, &doubles.cache, &doubles.runtime]);
    let flags = ["--overhead", "5%", "--step-on", STEP_LINES, "--steps", steps];
    let tracer = Tracer::attach_with(&job, &flags, &[("LD_LIBRARY_PATH", doubles.folder.path())]);
    job.proceed();
    Story { job, tracer, _doubles: doubles }
}

fn watch(story: &str, scratch: &str, torch: &str) -> Outcome {
    let story = tell(story, scratch, torch, if scratch == FEW { "800" } else { "1800" });
    let outcome = story.tracer.finish();
    assert!(scratch == FEW || outcome.quality("gpu_bursts") > 1.0, "{}", outcome.json["quality"]);
    outcome
}

/// The findings of CUDA's memory that need action.
fn serious(outcome: &Outcome) -> Vec<&Value> {
    let findings = ["leak", "pool_growth"].into_iter().flat_map(|verdict| outcome.with_verdict(verdict));
    findings.filter(|it| it["memory"] == "gpu" || it["memory"] == "pinned").collect()
}

fn site(mark: &str) -> String {
    format!("gpu_stories.py:{}", marked_line("gpu_stories.py", mark))
}

fn device(outcome: &Outcome, number: u64) -> &Value {
    outcome.list("devices").iter().find(|device| device["device"] == number).unwrap()
}

fn check_kept(scratch: &str, torch: &str) {
    needs_tracing!();
    let outcome = watch("kept", scratch, torch);
    let [leak] = serious(&outcome)[..] else { panic!("{}", outcome.stdout) };
    assert_eq!([&leak["verdict"], &leak["site"]], ["leak", &site("# kept")]);
    assert_eq!(leak["device"], 1);
    assert_eq!(
        [&leak["held_by"][0], &leak["held_by"][2]],
        ["c_void_p", "history, a global of gpu_stories.py"]
    );
    assert_near(&leak["bytes_per_step"], 51_200.0);
    let (leaking, other) = (device(&outcome, 1), device(&outcome, 0));
    let room = 24.0 * GIB - leaking["allocated_bytes"].as_f64().unwrap();
    assert_near(
        &leaking["seconds_left"]["expected"],
        3600.0 * room / leak["bytes_per_hour"].as_f64().unwrap(),
    );
    assert!(other["seconds_left"].is_null() && leaking["outside_cache_bytes"] == 0, "{leaking}\n{other}");
}

#[test]
fn a_tensor_that_is_kept_each_batch_is_a_leak_at_its_line() {
    check_kept(FEW, "torch-1");
}

#[test]
fn bursts_name_a_kept_tensor_too() {
    check_kept(MANY, "torch-2");
}

#[test]
fn full_buffers_and_cleared_ones_are_no_leak() {
    needs_tracing!();
    for scratch in [FEW, MANY] {
        let outcome = watch("healthy", scratch, "torch-2");
        assert_eq!(serious(&outcome), [] as [&Value; 0]);
        assert_eq!(outcome.json["too_short"], false);
    }
}

#[test]
fn a_cache_that_grows_over_level_tensors_is_pool_growth() {
    needs_tracing!();
    let outcome = watch("longer_batches", MANY, "torch-2");
    let [growth] = serious(&outcome)[..] else { panic!("{}", outcome.stdout) };
    assert_eq!([&growth["verdict"], &growth["memory"]], ["pool_growth", "gpu"]);
    assert!(growth["device"] == 1 && growth["remedy"].as_str().unwrap().contains("expandable_segments"));
    let history = device(&outcome, 1)["history"].as_array().unwrap();
    let (first, last) = (&history[0], &history[history.len() - 1]);
    assert!(
        first["allocated_bytes"] == last["allocated_bytes"]
            && first["unused_bytes"].as_u64() < last["unused_bytes"].as_u64()
    );
}

#[test]
fn leaks_outside_the_cache_are_named_in_bursts_and_pinned_ones_fill_the_host() {
    needs_tracing!();
    let outcome = watch("outside_the_cache", MANY, "torch-2");
    let leaks = serious(&outcome);
    assert_eq!(leaks.len(), 3, "{}", outcome.stdout);
    for (leak, (mark, bytes)) in
        leaks.iter().zip([("# pinned", 40_960.0), ("# direct", 30_000.0), ("# async", 20_000.0)])
    {
        assert_eq!(leak["site"], site(mark));
        assert_near(&leak["bytes_per_step"], bytes);
    }
    assert!(leaks[0]["memory"] == "pinned" && leaks[1]["device"] == 1 && leaks[2]["device"] == 1);
    assert!(
        outcome.with_verdict("unexplained").is_empty() && outcome.json["limit"]["seconds_left"].is_object()
    );
}

/// Returns the report's one refusal.
fn check_refusal(scratch: &str) -> Value {
    let mut story = tell("out_of_memory", scratch, "torch-2", "3000");
    (0..2).for_each(|_| _ = story.job.wait_for("refused"));
    let alarm = story.tracer.next_line();
    assert!(alarm.starts_with("OUT OF MEMORY  3.0 GiB refused on GPU 0"), "{alarm}");
    story.job.assert_goes_on();
    let outcome = story.tracer.stop(libc::SIGINT);
    assert!(
        outcome.stderr.contains("16.9 GiB allocated, 21.0 GiB reserved")
            && !outcome.stderr.contains("OUT OF")
    );
    let [refusal] = outcome.list("out_of_memory") else { panic!("{}", outcome.stdout) };
    assert_eq!([&refusal["site"], &refusal["source"]], [&site("# refused"), "pytorch"]);
    assert_eq!([&refusal["requested_bytes"], &refusal["attempts"]], [3 << 30, 4u64]);
    assert!(refusal["remedy"].as_str().unwrap().contains("expandable_segments"));
    assert_eq!(
        [&refusal["other_devices"][0]["device"], &refusal["other_devices"][0]["card"]["index"]],
        [1, 1]
    );
    let parts = refusal["holders"].as_array().unwrap().iter().map(|holder| &holder["bytes"]);
    let parts = parts.chain([&refusal["before_attach_bytes"], &refusal["unseen_bytes"]]);
    assert_eq!(refusal["allocated_bytes"], parts.map(|bytes| bytes.as_u64().unwrap()).sum::<u64>());
    refusal.clone()
}

#[test]
fn a_refused_request_is_told_at_once_and_once_with_who_holds_what() {
    needs_tracing!();
    let refusal = check_refusal(FEW);
    let holder = &refusal["holders"][0];
    assert!(
        holder["site"] == site("# moments") && holder["blocks"] == 2 && holder["partial"] == false,
        "{holder}"
    );
    assert_eq!(refusal["before_attach_bytes"], 10u64 << 30);
}

#[test]
fn a_refusal_between_bursts_says_that_its_holders_are_partial() {
    needs_tracing!();
    let refusal = check_refusal("4000");
    assert_eq!(refusal["partial"], true);
    assert!(refusal["holders"].as_array().unwrap().iter().all(|holder| holder["partial"] == true));
}

#[test]
fn a_tensor_from_a_thread_without_python_frames_is_named_by_its_backward_node() {
    needs_tracing!();
    let doubles = Doubles::build();
    let job = Job::start(doubles.python_with_tensors_on_gpu().arg(source("backward_thread.py")));
    let outcome = Tracer::watch(&job, &["--overhead", "5%", "--step-on", STEP_LINES, "--steps", "400"]);
    let [leak] = serious(&outcome)[..] else { panic!("{}", outcome.stdout) };
    assert_eq!(leak["site"], "TanhBackward0");
    assert!(frames(leak).iter().all(|frame| frame["language"] == "native"));
    assert!(outcome.stdout.contains("TanhBackward0, in the backward pass"));
}

/// The other cases take minutes. Name them in `MEMTRACE_TEST_GPU_CASES` after a change to `tests/gpu`.
#[test]
fn the_checks_for_a_real_gpu_can_be_rehearsed_on_doubles() {
    needs_tracing!();
    let (doubles, cases) = (Doubles::build(), std::env::var("MEMTRACE_TEST_GPU_CASES"));
    let cases: Vec<&str> = cases.as_deref().unwrap_or("out_of_memory").split(' ').collect();
    let outcome = Outcome::of(
        (doubles.python_with_tensors_on_gpu().arg(source("../gpu/run.py")).arg(provided("BINARY")))
            .args(["--out", &doubles.folder.path().display().to_string(), "--only"])
            .args(&cases)
            .env("PYTHONPATH", source("site-packages/cuda_on_cpu"))
            .env("CUDART_DOUBLE", &doubles.runtime),
    );
    println!("{}{}", outcome.stdout, outcome.stderr);
    assert!(outcome.stdout.contains("on a test double") && outcome.stdout.contains("pass "));
    assert_eq!(outcome.status, Some(0));
}
