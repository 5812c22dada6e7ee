//! The monitor among cgroups, the OOM killer and reused PIDs. These tests run only in the test guest.

use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use serde_json::Value;

use crate::guest::cgroup;
use crate::support::*;

const LIMIT: u64 = 80 << 20;
/// Each step keeps 12,000 bytes, and those pin another 3,000 of free heap.
const BYTES_A_SECOND: f64 = 15_000.0 * 50.0;
const POD: &str = "6f1b2c3d-0a1b-4c2d-8e3f-123456789abc";

fn monitor_of(cgroup: &Path, state: &Path) -> Monitor {
    let flags = ["monitor", "--step-on", STEP_LINES, "--overhead", "10%", "--no-holders", "--cgroup"];
    Monitor::start(memtrace().args(flags).arg(cgroup).arg("--state-dir").arg(state))
}

fn start_in(cgroup: &Path, program: &Program, arguments: &[&str]) -> Job {
    std::fs::create_dir_all(cgroup).unwrap();
    let script = r#"echo $$ > "$0/cgroup.procs" && exec setpriv --reuid 65534 "$@""#;
    Job::start(Command::new("sh").args(["-c", script]).arg(cgroup).arg(&program.path).args(arguments))
}

/// `below` is the job's cgroup, whose first folder has the limit.
fn start_limited(root: &Path, below: &str, program: &Program, arguments: &[&str]) -> Job {
    std::fs::write(root.join("cgroup.subtree_control"), "+memory").unwrap();
    let limited = root.join(below.split('/').next().unwrap());
    std::fs::create_dir(&limited).unwrap();
    std::fs::write(limited.join("memory.max"), LIMIT.to_string()).unwrap();
    start_in(&root.join(below), program, arguments)
}

fn site(mark: &str) -> String {
    format!("node_job.c:{}", marked_line("node_job.c", mark))
}

#[test]
#[ignore = "needs the test guest"]
fn a_leak_is_foreseen_and_both_it_and_a_spike_get_their_post_mortem() {
    needs_tracing!();
    let (root, program, state) = (cgroup(2, "node"), Program::build(&["node_job.c"], &[]), open_folder());
    // The guest's /var is read-only.
    let container = format!("/run/log/containers/bert-0_ml_trainer-{}.log", "ab".repeat(32));
    std::fs::create_dir_all(container).unwrap();
    assert!(Command::new("mount").args(["--bind", "/run/log", "/var/log"]).status().unwrap().success());
    let monitor = monitor_of(&root, state.path());
    let outside = program.start(&["12000"]);
    let began = Instant::now();
    let leaker = start_limited(&root, "slurmstepd.scope/job_42/step_0/user/task_0", &program, &["12000"]);
    let in_pod = format!(
        "kubepods.slice/kubepods-pod{}.slice/cri-containerd-{}.scope",
        POD.replace('-', "_"),
        "ab".repeat(32)
    );
    let spiker = start_limited(&root, &in_pod, &program, &["0", "with a worker"]);

    let lifetime = (LIMIT - (9 << 20)) as f64 / BYTES_A_SECOND;
    std::thread::sleep(Duration::from_secs_f64(lifetime / 2.0).saturating_sub(began.elapsed()));
    // On a slow machine it comes later, which leaves less room for an error.
    wait_until("there is a forecast", || !monitor.samples("memtrace_time_to_limit_seconds").is_empty());
    let (forecasts, halfway) = (monitor.samples("memtrace_time_to_limit_seconds"), Instant::now());
    let labels =
        |labels: &[&str]| labels.iter().map(|it| forecasts[0].labels[*it].clone()).collect::<Vec<_>>();
    assert!(forecasts.len() == 1 && labels(&["job_id", "user", "pod"]) == ["42", "nobody", ""]);

    spiker.proceed();
    let spike = monitor.wait_for("oom_kill");
    let names = ["id", "namespace", "pod", "container"].map(|it| spike["job"][it].as_str().unwrap());
    assert_eq!(names, [POD, "ml", "bert-0", "trainer"]);
    assert!(
        spike["cause"] == "spike"
            && spike["site"] == site("/* spikes */")
            && spike["limit"]["bytes"] == LIMIT
    );
    assert!(
        spike["victims"] == serde_json::json!([spiker.pid()])
            && spike["processes"].as_array().unwrap().len() == 2
    );
    assert_near(&spike["bytes"], LIMIT as f64);
    assert_near(&spike["before_bytes"], 13e6);

    let members = root.join("slurmstepd.scope/job_42/step_0/user/task_0/cgroup.procs");
    wait_until("the job is killed", || std::fs::read(&members).unwrap().is_empty());
    let ratio = forecasts[0].value / halfway.elapsed().as_secs_f64();
    eprint_in_guest(&format!(
        "after {:.1} s: forecast {:.1} s, killed after {:.1} s",
        (halfway - began).as_secs_f64(),
        forecasts[0].value,
        halfway.elapsed().as_secs_f64()
    ));
    assert!((0.8..1.2).contains(&ratio), "it was foreseen to take {ratio} times as long");
    let leak = monitor.wait_for_one("oom_kill", |line| line["job"]["id"] == "42");
    assert!(
        leak["cause"] == "leak" && leak["site"] == site("/* leaks */") && leak["victims"][0] == leaker.pid()
    );
    assert_near(&leak["bytes_per_hour"], BYTES_A_SECOND * 3600.0);

    monitor.wait_for("job_ended");
    assert!(report(&recording_of(&leak), &[""; 0]).stdout.contains("It kept growing"));
    let text = report(&recording_of(&spike), &[""; 0]).stdout;
    assert!(text.contains("A spike on a plateau") && text.contains("in gather_parameters"), "{text}");
    assert_eq!(
        [monitor.sum("memtrace_oom_kills_total"), monitor.events("job_started").len() as f64],
        [2.0; 2]
    );
    outside.assert_goes_on();
}

/// Past the capture of a test's output.
fn eprint_in_guest(text: &str) {
    std::io::Write::write_all(&mut std::io::stderr(), format!("({text}) ").as_bytes()).unwrap();
}

/// For a hierarchy of cgroup v1 that has just been mounted.
pub fn check_labels_and_kill_in_v1(root: &Path) {
    let (program, state) = (Program::build(&["node_job.c"], &[]), open_folder());
    let (in_slurm, in_pod) = (
        root.join("slurm/uid_65534/job_7"),
        root.join(format!("kubepods/burstable/pod{POD}/{}", "cd".repeat(32))),
    );
    let jobs = [&in_slurm, &in_pod].map(|cgroup| start_in(cgroup, &program, &["0"]));
    std::fs::write(in_slurm.join("memory.limit_in_bytes"), LIMIT.to_string()).unwrap();
    let monitor = monitor_of(root, state.path());
    let pod = monitor.wait_for_one("job_started", |line| line["job"]["id"] == POD);
    assert!(pod["job"]["pod"] == POD && pod["job"]["container"] == "cdcdcdcdcdcd");
    wait_until("both have run for a while", || monitor.sum("memtrace_job_steps_total") > 600.0);
    jobs[0].proceed();
    let kill = monitor.wait_for("oom_kill");
    assert!(kill["job"]["id"] == "7" && kill["cause"] == "spike" && kill["limit"]["source"] == "cgroup_v1");
}

#[test]
#[ignore = "needs the test guest"]
fn an_heir_to_a_pid_is_watched_only_in_scope_and_from_nothing() {
    needs_tracing!();
    let (root, program, state) = (cgroup(2, "heirs"), Program::build(&["node_job.c"], &[]), open_folder());
    let in_job = root.join("slurm/job_1");
    let (_keeper, first) = (start_in(&in_job, &program, &["0"]), start_in(&in_job, &program, &["50000"]));
    let (monitor, pid) = (monitor_of(&root, state.path()), first.pid());
    let processes = || {
        let all =
            report(&recording_of(&monitor.wait_for("job_started")), &["--format", "json"]).json["processes"]
                .clone();
        all.as_array()
            .into_iter()
            .flatten()
            .filter(|it| it["pid"] == pid && it["memory"].is_object())
            .cloned()
            .collect::<Vec<Value>>()
    };
    let heir_to = |dead: Job, cgroup: &Path| {
        drop(dead);
        // Another thread of the guest may take the PID first.
        let mut attempts = std::iter::repeat_with(|| {
            std::fs::write("/proc/sys/kernel/ns_last_pid", (pid - 1).to_string()).unwrap();
            start_in(cgroup, &program, &["0"])
        });
        attempts.by_ref().take(20).find(|heir| heir.pid() == pid).unwrap()
    };
    wait_until("the first is recorded", || processes().len() == 1);
    let second = heir_to(first, &in_job);
    wait_until("the heir is recorded", || processes().len() == 2);
    let [old, new] = &processes()[..] else { panic!() };
    assert!(old["ended_after_seconds"].is_f64() && old["command"].as_str().unwrap().ends_with(" 50000"));
    assert!(
        new["ended_after_seconds"].is_null() && new["memory"]["first"]["anonymous"].as_u64() < Some(10 << 20)
    );

    let _third = heir_to(second, &cgroup(2, "outside"));
    let is_traced = || {
        monitor
            .samples("memtrace_map_entries")
            .iter()
            .any(|it| it.labels["map"] == "processes" && it.value == 1.0)
    };
    wait_until("only the keeper is traced", || is_traced() && monitor.sum("memtrace_job_processes") == 1.0);
    assert_eq!(processes().len(), 2);
}
