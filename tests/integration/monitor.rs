//! `monitor` finds jobs, warns of their leaks, and keeps their recordings. It is always confined to a test's own.

use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::support::*;

const NOBODY: u32 = 65534;

fn report_as(user: u32, recording: &Path) -> Outcome {
    // The build folder may be closed to other users.
    let folder = open_folder();
    let binary = folder.path().join("memtrace");
    assert!(Command::new("cp").arg(provided("BINARY")).arg(&binary).status().unwrap().success());
    Outcome::of(Command::new(binary).uid(user).gid(user).args(["report", "--format", "json"]).arg(recording))
}

fn has_leak(report: &Value, site: &str) -> bool {
    report["findings"].as_array().unwrap().iter().any(|it| it["verdict"] == "leak" && it["site"] == site)
}

#[test]
fn a_leak_is_logged_served_and_recorded_for_its_owner_and_outlasts_a_restart() {
    needs_tracing!();
    let (program, state) = (Program::build(&["node_job.c"], &[]), open_folder());
    let site = format!("node_job.c:{}", marked_line("node_job.c", "/* leaks */"));
    let job = Job::start(Command::new(&program.path).arg("4000").env("RANK", "3").uid(NOBODY).gid(NOBODY));
    let start = || Monitor::under(job.pid(), program.folder.path(), state.path(), &[]);
    let mut monitor = start();
    let opened = monitor.wait_for_one("finding_opened", |line| line["verdict"] == "leak");
    assert!(opened["site"] == site && opened["memory"] == "heap" && opened["job"]["user"] == "nobody");
    assert_eq!(monitor.wait_for("holder_sought")["hold"]["end"], "nothing");
    assert!(opened["seconds_left"].as_f64().unwrap() > 0.0);
    let leak = &monitor.samples("memtrace_leak_bytes_per_second")[0];
    assert_eq!(
        ["site", "memory", "user", "rank"].map(|it| &*leak.labels[it]),
        [&*site, "heap", "nobody", "3"]
    );
    assert_near(&leak.value.into(), 200e3);
    assert!(
        monitor.sum("memtrace_job_memory_bytes") > 8e6 && monitor.sum("memtrace_time_to_limit_seconds") > 0.0
    );

    let recording = recording_of(&opened);
    let file = recording.metadata().unwrap();
    assert_eq!((file.uid(), file.mode() & 0o777), (NOBODY, 0o400));
    let running = report_as(NOBODY, &recording).json;
    assert!(running["finished"] == false && running["job"]["uid"] == NOBODY);
    assert!(report_as(NOBODY - 1, &recording).stderr.contains("Permission denied"));

    for with in [libc::SIGTERM, libc::SIGKILL] {
        wait_until("the finding is recorded", || report_as(0, &recording).stdout.contains("opened"));
        let steps = monitor.sum("memtrace_job_steps_total");
        assert_eq!(monitor.stop(with), (with == libc::SIGTERM).then_some(0));
        job.assert_goes_on();
        monitor = start();
        let started = monitor.wait_for("job_started");
        assert!(started["resumed"] == true && recording_of(&started) == recording);
        wait_until("the watch goes on", || monitor.sum("memtrace_job_steps_total") > steps + 500.0);
        assert_near(&monitor.sum("memtrace_leak_bytes_per_second").into(), 200e3);
        assert!(monitor.events("finding_opened").is_empty() && monitor.events("finding_closed").is_empty());
    }

    drop(job);
    monitor.wait_for("job_ended");
    assert_eq!(monitor.wait_for("finding_closed")["site"], site);
    wait_until("the job is forgotten", || !monitor.page().contains("job_id"));
    let ended = report_as(NOBODY, &recording).json;
    assert!(
        ended["finished"] == true && has_leak(&ended, &site) && ended["started_at"] == running["started_at"]
    );
    assert_eq!(
        (ended["processes"].as_array().unwrap().len(), std::fs::read_dir(&state).unwrap().count()),
        (1, 1)
    );
}

#[test]
fn a_process_that_loads_pytorch_is_a_job_and_one_outside_the_scope_is_not() {
    needs_tracing!();
    let state = open_folder();
    let script = "import sys, torch; print('ready', flush=True)\nwhile True: torch.ones(9, requires_grad=True).sum().backward(); __import__('time').sleep(0.02)";
    let python = provided("PYTHON_ML");
    let outside = Job::start(Command::new(&python).args(["-c", script]));
    let shell = Job::start(
        Command::new("sh").args(["-c", r#"sleep 600 & "$0" -c "$1"; :"#]).arg(&python).arg(script),
    );
    let monitor = Monitor::start(
        memtrace().args(["monitor", "--under", &shell.pid().to_string(), "--state-dir"]).arg(state.path()),
    );
    let pids = monitor.wait_for("job_started")["pids"].clone();
    wait_until("its steps are counted", || monitor.sum("memtrace_job_steps_total") > 100.0);
    assert!(monitor.events("job_started").len() == 1 && pids.as_array().unwrap().len() == 1);
    assert!(pids[0] != outside.pid() && pids[0] != shell.pid());
    assert_eq!(monitor.sum("memtrace_budget_ratio"), 0.01);
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", monitor.pid())).unwrap().flatten();
    let opened: Vec<_> = descriptors.filter_map(|it| std::fs::read_link(it.path()).ok()).collect();
    let is_open = |pid: String| opened.iter().any(|path| path.starts_with(format!("/proc/{pid}")));
    assert!(is_open(pids[0].to_string()) && !is_open(outside.pid().to_string()));
}

#[test]
fn sighup_takes_a_good_file_and_keeps_the_old_settings_over_a_bad_one() {
    needs_tracing!();
    let (program, state) = (Program::build(&["node_job.c"], &[]), open_folder());
    let (job, file) = (program.start(&["0"]), program.folder.path().join("monitor.toml"));
    let write =
        |text: &str| std::fs::write(&file, format!("under = {}\nfind = []\n{text}\n", job.pid())).unwrap();
    write("overhead = '2%'");
    let monitor = Monitor::start(
        memtrace().arg("monitor").arg("--config").arg(&file).arg("--state-dir").arg(state.path()),
    );
    let reload = |text: &str| {
        write(text);
        signal(monitor.pid(), libc::SIGHUP);
    };
    reload("overhead = '3%'\ncommand = ['program']");
    monitor.wait_for("job_started");
    assert_eq!(monitor.sum("memtrace_budget_ratio"), 0.03);

    reload("overhead = '4%'\ncommand = ['(']");
    assert!(
        monitor.wait_for("config_rejected")["message"]
            .as_str()
            .unwrap()
            .contains("monitor.toml, line 4: bad regex")
    );
    assert_eq!(
        ["budget_ratio", "jobs", "config_last_reload_successful"]
            .map(|it| monitor.sum(&format!("memtrace_{it}"))),
        [0.03, 1.0, 0.0]
    );

    reload("command = ['program']\nexclude = [' 0$']");
    monitor.wait_for("job_ended");
    job.assert_goes_on();
    assert_eq!(monitor.sum("memtrace_config_last_reload_successful"), 1.0);
}

#[test]
fn on_doubles_a_gpu_leak_and_a_refusal_reach_the_metrics_and_the_leak_outlasts_a_restart() {
    needs_tracing!();
    let (doubles, state, libc10) = (Doubles::build(), open_folder(), real("torch-2/lib/libc10.so"));
    let tell = |story| python_job("gpu_stories.py", &[story, "1", &libc10, &doubles.cache, &doubles.runtime]);
    let watch = |job: &Job| {
        let (mut command, pid) = (memtrace(), job.pid().to_string());
        command.args([
            "monitor",
            "--under",
            &pid,
            "--overhead",
            "5%",
            "--step-on",
            STEP_LINES,
            "--state-dir",
        ]);
        let monitor =
            Monitor::start(command.arg(state.path().join(pid)).env("LD_LIBRARY_PATH", doubles.folder.path()));
        monitor.wait_for("job_started");
        monitor
    };
    let jobs = ["kept", "out_of_memory"].map(tell);
    let [mut leaking, refused] = jobs.each_ref().map(watch);
    jobs.iter().for_each(Job::proceed);
    assert_eq!(refused.wait_for("gpu_oom")["requested_bytes"], 3u64 << 30);
    wait_until("it is counted", || refused.sum("memtrace_job_gpu_ooms_total") == 1.0);
    assert_eq!(refused.sum("memtrace_gpu_ooms_total"), 1.0);

    let opened = leaking.wait_for_one("finding_opened", |line| line["memory"] == "gpu");
    assert!(
        opened["device"] == 1
            && opened["site"] == format!("gpu_stories.py:{}", marked_line("gpu_stories.py", "# kept"))
    );
    leaking.stop(libc::SIGTERM);
    let leaking = watch(&jobs[0]);
    wait_until("the watch goes on", || leaking.sum("memtrace_job_steps_total") > 0.0);
    let steps = leaking.sum("memtrace_job_steps_total");
    wait_until("it has looked again", || leaking.sum("memtrace_job_steps_total") > steps + 900.0);
    let is_on_second = |name, kind: &str| {
        leaking.samples(name).iter().any(|it| {
            it.labels["device"] == "1" && it.labels.get("kind").is_none_or(|it| it == kind) && it.value > 0.0
        })
    };
    assert!(
        is_on_second("memtrace_leak_bytes_per_second", "")
            && is_on_second("memtrace_gpu_time_to_full_seconds", "")
    );
    assert!(
        is_on_second("memtrace_gpu_memory_bytes", "reserved")
            && is_on_second("memtrace_gpu_capacity_bytes", "")
    );
}

#[test]
fn bad_settings_get_their_cause_and_cure() {
    needs_tracing!();
    let (folder, taken) = (open_folder(), std::net::TcpListener::bind("127.0.0.1:0").unwrap());
    let idle = Job::start(Command::new("sh").args(["-c", "echo ready; exec sleep 600"]));
    std::fs::write(folder.path().join("bad.toml"), "\nmax_jobs = 'many'").unwrap();
    let (under, taken) = (format!("--under {}", idle.pid()), taken.local_addr().unwrap());
    for (words, status, message) in [
        (format!("{under} --config bad.toml"), 2, "bad.toml, line 2: invalid type"),
        (format!("{under} --config none.toml"), 2, "cannot read none.toml"),
        (format!("{under} --max-size 3"), 2, "not a size"),
        (format!("{under} --listen nowhere"), 2, "not an address"),
        (format!("{under} --listen {taken}"), 1, "give --listen a free port"),
        (format!("{under} --listen 0 --state-dir bad.toml"), 1, "give --state-dir a writable folder"),
        ("--under 4194305".into(), 1, "no running process has PID 4194305"),
        ("--cgroup /no/such/group".into(), 1, "there is no cgroup /no/such/group"),
    ] {
        let outcome = Outcome::of(memtrace().arg("monitor").args(words.split(' ')).current_dir(&folder));
        assert!(
            outcome.status == Some(status) && outcome.stderr.contains(message),
            "{words}: {}",
            outcome.stderr
        );
    }
}
