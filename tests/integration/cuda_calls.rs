//! Every entry point of CUDA's driver and runtime, through test doubles and through the real libraries without a GPU.

use std::collections::BTreeSet;

use serde_json::Value;

use crate::support::*;

/// The outstanding stacks of CUDA's memory under `function`.
fn under<'a>(outcome: &'a Outcome, function: &'a str) -> impl Iterator<Item = &'a Value> {
    let is_cuda = |stack: &&Value| stack["memory"] == "gpu" || stack["memory"] == "pinned";
    outcome.list("outstanding").iter().filter(is_cuda).filter(move |stack| has_function(stack, function))
}

/// The kind of memory, and the size of each block that `cuda_calls.py` gets from a function.
fn expected(function: &str) -> (&'static str, u64) {
    match function {
        "cudaMalloc3D" => ("gpu", 1024 * 3 * 2),
        "cudaMallocArray" => ("gpu", 100 * 4),
        "cudaMalloc3DArray" => ("gpu", 10 * 20 * 30 * 4),
        "cudaMallocMipmappedArray" => ("gpu", (16 * 8 + 8 * 4 + 4 * 2) * 4),
        _ if function.contains("Pitch") => ("gpu", 1024 * 3),
        _ if function.contains("Host") => ("pinned", 1000),
        _ => ("gpu", 1000),
    }
}

fn check_every_call(flags: &[&str]) -> Vec<String> {
    let doubles = Doubles::build();
    let libraries = [&*doubles.driver, &doubles.runtime];
    let (outcome, called) = trace_late_loader(&python_job("cuda_calls.py", &libraries), &libraries, flags);
    let allocates =
        |name: &&String| ["Alloc", "Malloc", "MemCreate", "HostRegister"].iter().any(|it| name.contains(it));
    let allocators: Vec<&String> =
        called.iter().filter(allocates).filter(|name| !name.contains("Retain")).collect();
    for function in &allocators {
        let stacks: Vec<&Value> = under(&outcome, "every_allocation")
            .filter(|it| frames(it)[0]["function"] == ***function)
            .collect();
        let sum = |field: &str| stacks.iter().map(|stack| stack[field].as_u64().unwrap()).sum::<u64>();
        let (memory, bytes) = expected(function);
        assert_eq!((sum("blocks"), sum("bytes")), (3, 3 * bytes), "{function}");
        assert!(stacks.iter().all(|stack| stack["memory"] == memory), "{function}");
    }
    let blocks = |function| under(&outcome, function).map(|it| it["blocks"].as_u64().unwrap()).sum::<u64>();
    assert_eq!(blocks("every_allocation"), 3 * allocators.len() as u64, "some are counted twice");
    assert_eq!(outcome.outstanding("every_allocation", "shared"), (0, 0));
    // Of each six buffers from malloc, three are registered.
    let on_the_heap = outcome
        .list("outstanding")
        .iter()
        .filter(|it| it["memory"] == "heap" && has_function(it, "exercise_registering"));
    assert_eq!(
        on_the_heap
            .filter(|it| it["bytes"] == 1000 * it["blocks"].as_u64().unwrap())
            .map(|it| it["blocks"].as_u64().unwrap())
            .sum::<u64>(),
        3 * 3
    );

    let left = ["released_but_mapped", "unmapped_but_retained", "released_and_unmapped", "lost_in_a_reset"]
        .map(blocks);
    assert_eq!(left, [1, 1, 0, 0]);
    assert_eq!(outcome.outstanding("created_on_the_host", "pinned"), (1, 4096));
    for (function, device, count) in [("on_zero", 0, 7), ("on_one", 1, 8), ("cuMemCreate", 1, 0)] {
        let stacks = || under(&outcome, function).filter(|it| count > 0 || has_function(it, "exercise"));
        assert!(stacks().all(|stack| stack["device"] == device), "{function}");
        assert!(count == 0 || blocks(function) == count, "{function}");
    }

    let [retried, granted] = outcome.list("out_of_memory") else { panic!("{}", outcome.stdout) };
    assert!(has_function(retried, "refused_and_retried") && has_function(granted, "refused_then_granted"));
    assert_eq!([&retried["requested_bytes"], &retried["attempts"], &retried["device"]], [30 << 30, 3u64, 0]);
    assert_eq!([&retried["granted"], &granted["granted"]], [false, true]);
    assert_eq!([&retried["source"], &granted["memory"]], ["cuda", "pinned"]);
    called
}

#[test]
fn each_call_of_the_late_doubles_is_counted_once_and_on_its_device() {
    needs_tracing!();
    let called: BTreeSet<String> = check_every_call(&[]).into_iter().collect();
    let job =
        python_job("cuda_calls.py", &[&real("driver-13/libcuda.so.1"), &real("cuda-13/lib/libcudart.so.13")]);
    job.proceed();
    job.wait_for("loaded");
    let doctor = Outcome::of(memtrace().args(["doctor", &job.pid().to_string()])).stdout;
    let lists = doctor.lines().filter_map(|line| line.split_once("probes in libcuda")?.1.split_once(": "));
    let probes =
        lists.flat_map(|(_, list)| list.split(", ")).map(|probe| probe.split(['+', ' ']).next().unwrap());
    assert_eq!(probes.map(str::to_owned).collect::<BTreeSet<_>>(), called);
}

#[test]
fn each_call_is_counted_without_return_probes() {
    needs_tracing!();
    check_every_call(&["--no-return-probes"]);
}

#[test]
fn what_the_runtime_allocates_on_the_host_has_its_whole_stack() {
    needs_tracing!();
    let doubles = Doubles::build();
    for flags in [&[][..], &["--perf-links"]] {
        let (outcome, _) = trace_cuda_malloc(&[&doubles.runtime], flags);
        assert_eq!(outcome.outstanding("site_kept", "gpu"), (10, 10_000));
        assert_eq!(outcome.outstanding("site_freed", "gpu"), (0, 0));
        assert_eq!(outcome.outstanding("site_refused", "gpu"), (0, 0));
        // These stacks pass through the return address that cudaMalloc's return probe has replaced.
        assert_eq!(outcome.outstanding("site_kept", "heap"), (10, 240));
    }
}

#[test]
fn the_real_libraries_fail_without_a_gpu_and_count_nothing() {
    needs_tracing!();
    if std::fs::exists("/dev/nvidiactl").unwrap() {
        return eprintln!("SKIPPED: these calls would succeed here");
    }
    for (driver, runtime) in [
        (12, "cuda-11/lib/libcudart.so.11.0"),
        (12, "cuda-12/lib/libcudart.so.12"),
        (13, "cuda-13/lib/libcudart.so.13"),
    ] {
        let libraries = [&*real(&format!("driver-{driver}/libcuda.so.1")), &real(runtime)];
        let (outcome, called) = trace_late_loader(&python_job("cuda_calls.py", &libraries), &libraries, &[]);
        assert!(called.len() > 50, "{called:?}");
        assert_eq!(under(&outcome, "<module>").count(), 0, "{runtime}");
        assert!(outcome.list("out_of_memory").is_empty() && outcome.list("devices").is_empty(), "{runtime}");
    }
}
