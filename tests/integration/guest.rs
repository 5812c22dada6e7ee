//! Limits of memory cgroups. These tests change cgroups and get jobs killed, so they run only in the test guest.

use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use crate::support::*;

const LIMIT: u64 = 48 << 20;

/// A new cgroup, in the hierarchy of the given version.
pub fn cgroup(version: u32, name: &str) -> PathBuf {
    assert!(is_in_guest(), "run this with `cargo xtask test-vm`");
    let root = PathBuf::from(if version == 1 { "/run/cgroup-v1" } else { "/sys/fs/cgroup" });
    if version == 2 {
        std::fs::write(root.join("cgroup.subtree_control"), "+memory").unwrap();
    }
    std::fs::create_dir(root.join(name)).unwrap();
    root.join(name)
}

fn start_in(cgroup: &std::path::Path, program: &Program, way: &str) -> Job {
    let script = r#"echo $$ > "$0/cgroup.procs" && exec "$1" "$2""#;
    Job::start(Command::new("sh").args(["-c", script]).arg(cgroup).arg(&program.path).arg(way))
}

fn check_forecast(version: u32, limit_file: &str) {
    needs_tracing!();
    let (cgroup, program) = (cgroup(version, "forecast"), Program::build(&["growth.c"], &[]));
    std::fs::write(cgroup.join(limit_file), (2 * LIMIT).to_string()).unwrap();
    let job = start_in(&cgroup, &program, "fragment");
    let outcome = Tracer::watch(&job, &["--overhead", "5%", "--steps", "1500", "--step-on", STEP_LINES]);
    let reported = Instant::now();
    let limit = &outcome.json["limit"];
    assert!(limit["source"] == format!("cgroup_v{version}") && limit["bytes"] == 2 * LIMIT);
    wait_until("the job is killed", || std::fs::read(cgroup.join("cgroup.procs")).unwrap().is_empty());
    let ratio = reported.elapsed().as_secs_f64() / limit["seconds_left"]["expected"].as_f64().unwrap();
    assert!((0.5..2.0).contains(&ratio), "the kill took {ratio} times as long as foreseen");
}

/// The memory controller serves one hierarchy at a time, and this test's name sorts first.
#[test]
#[ignore = "needs the test guest"]
fn a_cgroup_v1_limit_is_foreseen() {
    assert!(is_in_guest(), "run this with `cargo xtask test-vm`");
    let succeeds = |script| Command::new("sh").args(["-c", script]).status().unwrap().success();
    if !succeeds("mkdir /run/cgroup-v1 && mount -t cgroup -o memory none /run/cgroup-v1") {
        let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
        return assert!(
            !release.starts_with("6.1."),
            "only Debian's 6.12 is built without the v1 controller"
        );
    }
    check_forecast(1, "memory.limit_in_bytes");
    crate::post_mortems::check_labels_and_kill_in_v1(&cgroup(1, "node"));
    assert!(succeeds("find /run/cgroup-v1 -mindepth 1 -type d -delete && sleep 2 && umount /run/cgroup-v1"));
    wait_until("v2 has the controller", || {
        std::fs::read_to_string("/sys/fs/cgroup/cgroup.controllers").unwrap().contains("memory")
    });
}

#[test]
#[ignore = "needs the test guest"]
fn a_limit_of_cgroup_v2_is_foreseen() {
    check_forecast(2, "memory.max");
}

#[test]
#[ignore = "needs the test guest"]
fn a_job_that_is_throttled_at_its_limit_is_crawling() {
    needs_tracing!();
    let (cgroup, program) = (cgroup(2, "crawl"), Program::build(&["growth.c"], &[]));
    std::fs::write(cgroup.join("memory.high"), (LIMIT / 4).to_string()).unwrap();
    let job = start_in(&cgroup, &program, "fragment");
    let outcome = Tracer::watch(&job, &["--overhead", "5%", "--duration", "20s", "--step-on", STEP_LINES]);
    assert!(outcome.json["limit"]["crawling"] == true && outcome.stdout.contains("CRAWLING"));
}
