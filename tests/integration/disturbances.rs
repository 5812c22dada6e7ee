//! Whatever befalls memtrace, the job goes on as it was, and keeps no probe.

use std::io::{BufRead, BufReader, Write};
use std::os::fd::AsRawFd;
use std::process::Stdio;
use std::time::Duration;

use crate::support::*;

const FLAGS: [&[&str]; 5] = [
    &["--overhead", "full"],
    &["--overhead", "20%"],
    &["--overhead", "full", "--no-return-probes"],
    &["--overhead", "5%", "--step-on", STEP_LINES],
    &["--overhead", "full", "--no-children"],
];
const SEEDS: usize = 16;

/// `MEMTRACE_TEST_CYCLES` says how many.
#[test]
fn cycles_of_attach_and_detach_change_nothing_in_the_job() {
    needs_tracing!();
    let cycles = std::env::var("MEMTRACE_TEST_CYCLES").map_or(15, |count| count.parse().unwrap());
    let (program, doubles) = (Program::build_with("c++", &["restless.cpp"], &["-ldl"]), Doubles::build());
    let job = program.start(&[&doubles.runtime]);
    let checksum = |line: String| line.rsplit(' ').next().unwrap().to_owned();
    let untraced: Vec<String> = (0..SEEDS).map(|_| checksum(job.next_line())).collect();
    let code = || ["/libc.so", "/libstdc++.so"].map(|library| job.code_of(library).0);
    let (original, mut step, mut probed_cycles) = (code(), SEEDS, 0);
    for cycle in 0..cycles {
        let mut command = memtrace();
        command.args(["attach", &job.pid().to_string(), "--no-holders"]).args(FLAGS[cycle % FLAGS.len()]);
        // Perf links take seconds to close.
        command.args((cycle % 50 == 7).then_some("--perf-links"));
        let mut tracer = command.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
        let ending = [libc::SIGINT, libc::SIGKILL, libc::SIGTERM][cycle % 3];
        // Some are killed on their way in.
        let (mut stderr, mut greeting) = (BufReader::new(tracer.stderr.take().unwrap()), String::new());
        if cycle % 12 != 4 {
            stderr.read_line(&mut greeting).unwrap();
            assert!(greeting.contains("watching"), "cycle {cycle}: {greeting}");
            probed_cycles += usize::from(code() != original);
        }
        std::thread::sleep(Duration::from_millis(cycle as u64 * 37 % 250));
        signal(tracer.id(), ending);
        assert_eq!(tracer.wait().unwrap().code(), (ending != libc::SIGKILL).then_some(0), "cycle {cycle}");
        if code() != original {
            assert_eq!(ending, libc::SIGKILL, "cycle {cycle} left a probe");
            // On a busy machine, a killed process's links can close a moment after its end.
            let killed = std::time::Instant::now();
            wait_until(&format!("the probes of cycle {cycle} are off"), || code() == original);
            println!("the probes of cycle {cycle} outlasted the kill by {:?}", killed.elapsed());
        }
        for line in std::iter::once(job.next_line()).chain(job.lines_so_far()) {
            assert_eq!(line, format!("step {step} {}", untraced[step % SEEDS]), "cycle {cycle}");
            step += 1;
        }
    }
    job.assert_goes_on();
    println!("{cycles} cycles, {probed_cycles} of them seen with breakpoints, over {step} steps");
    assert!(probed_cycles * 2 > cycles);
}

fn is_stopped(pid: u32) -> bool {
    std::fs::read_to_string(format!("/proc/{pid}/stat")).unwrap().contains(") T ")
}

fn busy_leaker() -> Job {
    Program::build(&["churn.c"], &[]).start(&["leak", "pause=10000"])
}

#[test]
fn ctrl_z_leaves_no_burst_on_and_the_watch_goes_on_after_it() {
    needs_tracing!();
    let job = busy_leaker();
    let original = job.libc_code();
    let mut tracer = Tracer::attach(&job, &["--overhead", "20%", "--step-on", STEP_LINES]);
    // The first stop meets the probes that are on from the start, and the others meet bursts.
    for stop in [libc::SIGTSTP, libc::SIGTSTP, libc::SIGTTOU, libc::SIGTSTP] {
        wait_until("probes are on", || job.libc_code() != original);
        signal(tracer.pid(), stop);
        wait_until("memtrace is stopped", || is_stopped(tracer.pid()));
        assert!(job.libc_code() == original);
        job.proceed();
        job.assert_goes_on();
        signal(tracer.pid(), libc::SIGCONT);
    }
    for _leak in 0..2 {
        while !tracer.next_line().contains("opened after") {}
    }
    let outcome = tracer.stop(libc::SIGINT);
    outcome.leak_in("steady_leak");
    let is_true =
        |leak: &&serde_json::Value| ["steady_leak", "varied_leak"].iter().any(|it| has_function(leak, it));
    assert!(outcome.with_verdict("leak").iter().all(is_true));
}

#[test]
fn a_reader_that_stalls_neither_prolongs_a_burst_nor_hides_ctrl_c() {
    needs_tracing!();
    let job = busy_leaker();
    let original = job.libc_code();
    let (_stalled, mut full) = std::io::pipe().unwrap();
    // SAFETY: the call takes no pointers.
    let capacity = unsafe { libc::fcntl(full.as_raw_fd(), libc::F_GETPIPE_SZ) };
    full.write_all(&vec![0; capacity as usize]).unwrap();
    for budget in ["20%", "full"] {
        let mut command = memtrace();
        command.args(["attach", &job.pid().to_string(), "--overhead", budget, "--step-on", STEP_LINES]);
        let mut tracer =
            command.stdout(full.try_clone().unwrap()).stderr(full.try_clone().unwrap()).spawn().unwrap();
        job.proceed();
        for _ in 0..if budget == "full" { 0 } else { 3 } {
            wait_until("a burst begins", || job.libc_code() != original);
            wait_until("it ends", || job.libc_code() == original);
        }
        wait_until("probes are on", || job.libc_code() != original);
        signal(tracer.id(), libc::SIGINT);
        wait_until("the probes are off", || job.libc_code() == original);
        job.assert_goes_on();
        assert!(tracer.try_wait().unwrap().is_none(), "its report cannot have been written");
        tracer.kill().unwrap();
        tracer.wait().unwrap();
    }
}

#[test]
fn two_tracers_on_one_job_both_name_its_leaks() {
    needs_tracing!();
    let program = Program::build(&["steps.c"], &[]);
    for flags in [&[][..], &["--no-return-probes"], &["--overhead", "10%"]] {
        let job = program.start(&["leak"]);
        let tracers = [&[], flags].map(|flags| {
            Tracer::attach(&job, &[flags, &["--steps", "600", "--step-on", STEP_LINES]].concat())
        });
        job.proceed();
        for outcome in tracers.map(Tracer::finish) {
            assert_near(&outcome.leak_in("steady_leak")["bytes_per_step"], 3000.0);
            assert!(has_function(outcome.leak_in("periodic_leak"), "main"));
            assert_eq!((outcome.with_verdict("leak").len(), outcome.quality("incomplete_stacks")), (3, 0.0));
        }
        job.assert_goes_on();
    }
}

#[test]
fn two_tracers_in_bursts_both_name_its_leaks() {
    needs_tracing!();
    let job = busy_leaker();
    let tracers = [(); 2]
        .map(|()| Tracer::attach(&job, &["--overhead", "20%", "--duration", "20s", "--step-on", STEP_LINES]));
    job.proceed();
    for outcome in tracers.map(Tracer::finish) {
        assert_near(&outcome.leak_in("steady_leak")["bytes_per_step"], 3000.0);
        outcome.leak_in("varied_leak");
        assert_eq!(outcome.with_verdict("leak").len(), 2);
    }
}
