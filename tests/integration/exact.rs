//! Outstanding blocks and bytes are exact, for every function and every way of attaching.

use std::process::Command;

use crate::support::*;

const THREADS: u64 = 4;
const CALLS: u64 = THREADS * 500;
const PAGE: u64 = 4096;

/// A site, its memory, and the blocks and bytes that it leaves.
type Answer = (&'static str, &'static str, u64, u64);

const fn each_call(site: &'static str, blocks: u64, bytes: u64) -> Answer {
    (site, "heap", blocks * CALLS, bytes * CALLS)
}

const IN_ANY_LIBC: &[Answer] = &[
    each_call("site_malloc", 1, 100),
    each_call("site_calloc", 1, 210),
    each_call("site_before_realloc", 0, 0),
    each_call("site_realloc", 1, 300),
    each_call("site_realloc_of_null", 1, 33),
    each_call("site_reallocarray", 1, 350),
    each_call("site_posix_memalign", 1, 90),
    each_call("site_aligned_alloc", 1, 128),
    each_call("site_memalign", 2, 100),
    each_call("site_valloc", 1, 70),
    each_call("site_large", 0, 0),
    each_call("site_survives_failures", 1, 55),
    each_call("site_failures", 0, 0),
    each_call("site_twin_that_keeps", 1, 200),
    each_call("site_twin_that_frees", 0, 0),
    ("site_far_twin_that_keeps", "heap", THREADS * 5, THREADS * 5 * 11),
    ("site_far_twin_that_frees", "heap", 0, 0),
    ("site_cross_thread", "heap", CALLS / 2, CALLS / 2 * 77),
    ("site_huge", "heap", THREADS, THREADS * (80 << 20)),
    ("site_partial_munmap", "mapping", 2 * CALLS, 4 * PAGE * CALLS),
    ("site_before_mremap", "mapping", 0, 0),
    ("site_mremap", "mapping", CALLS, 3 * PAGE * CALLS),
];

const IN_GLIBC: &[Answer] = &[
    each_call("site_pvalloc", 1, PAGE),
    each_call("site_realloc_to_nothing", 0, 0),
    ("site_brk", "mapping", 1, 3 * PAGE),
];

const IN_CPP: &[Answer] = &[
    each_call("site_new", 1, 48),
    each_call("site_aligned_new", 1, 256),
    each_call("site_vector", 2, 24 + 512),
    each_call("site_exception", 0, 0),
];

fn assert_exact(outcome: &Outcome, answers: &[Answer]) {
    for &(site, memory, blocks, bytes) in answers {
        assert_eq!(outcome.outstanding(site, memory), (blocks, bytes), "{site}; {}", outcome.json["quality"]);
        let other = if memory == "heap" { "mapping" } else { "heap" };
        assert_eq!(outcome.outstanding(site, other), (0, 0), "{site} counts twice");
    }
    assert_eq!(outcome.quality("lost_events"), 0.0);
}

/// Each call copies its stack until memtrace knows it. Without the pause, a starved memtrace would have to skip some.
fn with_a_pause(command: &mut Command, flags: &[&str]) -> Outcome {
    let job = Job::start(command.arg("pause"));
    Tracer::until_done_with(&job, flags, |tracer| {
        job.wait_for("paused");
        tracer.wait_until_idle();
        job.proceed();
    })
}

fn check_glibc(link_flags: &[&str], tracer_flags: &[&str]) {
    needs_tracing!();
    let program =
        Program::build(&["known_answer.c", "known_answer.cpp"], &[&["-lstdc++"], link_flags].concat());
    let outcome = with_a_pause(&mut Command::new(&program.path), tracer_flags);
    assert_exact(&outcome, &[IN_ANY_LIBC, IN_GLIBC, IN_CPP].concat());
    assert_eq!(outcome.quality("incomplete_stacks"), 0.0);
}

#[test]
fn with_the_kernels_best_links() {
    check_glibc(&[], &[]);
}

#[test]
fn with_perf_links() {
    check_glibc(&[], &["--perf-links"]);
}

#[test]
fn without_return_probes() {
    check_glibc(&[], &["--no-return-probes"]);
}

#[test]
fn in_a_static_program() {
    check_glibc(&["-static"], &[]);
}

#[test]
fn under_musl() {
    needs_tracing!();
    let program = Program::build_with("musl-gcc", &["known_answer.c"], &[]);
    // musl has no unwind information, so stacks that begin inside it, at a syscall, end there.
    let heap: Vec<Answer> = IN_ANY_LIBC.iter().copied().filter(|answer| answer.1 == "heap").collect();
    assert_exact(&with_a_pause(&mut Command::new(&program.path), &[]), &heap);
}

fn check_rival(link_flags: &[&str], preload: &str) {
    needs_tracing!();
    let flags = [&["-DRIVAL", "-lstdc++"], link_flags].concat();
    let program = Program::build(&["known_answer.c", "known_answer.cpp"], &flags);
    let outcome = with_a_pause(Command::new(&program.path).env("LD_PRELOAD", preload), &[]);
    assert_exact(&outcome, &[IN_ANY_LIBC, IN_CPP].concat());
}

#[test]
fn under_preloaded_jemalloc() {
    check_rival(&[], "libjemalloc.so.2");
}

#[test]
fn under_preloaded_tcmalloc() {
    check_rival(&[], "libtcmalloc_minimal.so.4");
}

#[test]
fn under_preloaded_mimalloc() {
    // Built as C, its `new` aborts where others throw.
    check_rival(&["-DNEVER_THROW"], "libmimalloc.so.2");
}

#[test]
fn under_a_jemalloc_that_a_library_hides_behind_a_prefix() {
    needs_tracing!();
    let folder = tempfile::tempdir().unwrap();
    let archive = folder.path().join("prefixed.a").display().to_string();
    let names = [
        "malloc",
        "calloc",
        "realloc",
        "free",
        "posix_memalign",
        "mallocx",
        "rallocx",
        "dallocx",
        "sdallocx",
    ];
    let mut objcopy = Command::new("objcopy");
    objcopy.args(names.map(|name| format!("--redefine-sym={name}=je_hidden_{name}")));
    assert!(
        objcopy.args(["/usr/lib/x86_64-linux-gnu/libjemalloc_pic.a", &archive]).status().unwrap().success()
    );
    let library = Program::build(
        &["hides_jemalloc.c"],
        &["-shared", "-fPIC", &archive, "-Wl,--exclude-libs,ALL", "-lm"],
    );
    let program = Program::build(&[], &[library.path.to_str().unwrap()]);
    let outcome = Tracer::until_done(&program.start(&[]), &[]);
    assert_exact(&outcome, &[("site_kept", "heap", 100, 100 * 5000), ("site_freed", "heap", 0, 0)]);
}

#[test]
fn a_native_stack_has_its_files_and_lines_down_to_the_first_frame() {
    needs_tracing!();
    let program = Program::build(&["known_answer.c", "known_answer.cpp"], &["-lstdc++"]);
    let outcome = Tracer::until_done(&program.start(&[]), &[]);
    let stack = outcome.list("outstanding").iter().find(|stack| has_function(stack, "site_new")).unwrap();
    let names: Vec<_> = frames(stack).iter().map(|frame| frame["function"].as_str()).collect();
    assert_eq!(names[..5], ["malloc", "operator new", "site_new", "cpp_sites", "work"].map(Some));
    assert_eq!(frames(stack)[2]["line"], marked_line("known_answer.cpp", "sink = new char[48]; }"));
    assert!(frames(stack)[2]["file"].as_str().unwrap().ends_with("programs/known_answer.cpp"));
    assert_eq!(frames(stack).last().unwrap()["module"], "libc.so.6");
}
