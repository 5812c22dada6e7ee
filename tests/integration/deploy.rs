//! The files in `deploy/`, in the real programs that read them.

use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};

use crate::support::*;

const NOBODY: u32 = 65534;

struct Server(Child);

impl Drop for Server {
    fn drop(&mut self) {
        let _ = self.0.kill();
        self.0.wait().unwrap();
    }
}

fn assert_succeeds(command: &mut Command) {
    let outcome = Outcome::of(command);
    assert_eq!(outcome.status, Some(0), "{}{}", outcome.stdout, outcome.stderr);
}

fn promtool() -> Command {
    Command::new(provided("PROMETHEUS").join("promtool"))
}

#[test]
fn prometheus_alerts_on_the_leaking_job_and_not_on_its_twin() {
    needs_tracing!();
    let (program, folder) = (Program::build(&["node_job.c"], &[]), open_folder());
    let jobs = ["4000", "0"].map(|bytes| program.start(&[bytes]));
    let monitors = jobs.each_ref().map(|job| {
        Monitor::under(job.pid(), program.folder.path(), &folder.path().join(job.pid().to_string()), &[])
    });
    let config = json!({
        "global": { "scrape_interval": "1s", "evaluation_interval": "1s" },
        "rule_files": [deployed("alerts.yml")],
        "scrape_configs": [{ "job_name": "memtrace", "static_configs": [{ "targets": monitors.each_ref().map(|it| &it.address) }] }],
    });
    std::fs::write(folder.path().join("prometheus.yml"), config.to_string()).unwrap();
    let address = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().to_string();
    let mut command = Command::new(provided("PROMETHEUS").join("prometheus"));
    command.args([
        "--config.file=prometheus.yml",
        "--storage.tsdb.path=data",
        "--web.listen-address",
        &address,
    ]);
    let _server = Server(command.current_dir(&folder).stderr(Stdio::null()).spawn().unwrap());
    wait_until("Prometheus listens", || std::net::TcpStream::connect(&address).is_ok());
    let query = |query: &str| {
        std::thread::sleep(std::time::Duration::from_millis(200));
        let answer = get(&address, &format!("/api/v1/query?query={query}")).unwrap_or("{}".into());
        serde_json::from_str::<Value>(&answer).unwrap()["data"]["result"]
            .as_array()
            .cloned()
            .unwrap_or_default()
    };
    // Only a job that has been judged has this metric.
    wait_until("both jobs are judged", || query("memtrace_job_growth_bytes_per_second").len() == 2);
    let is_leak =
        |it: &Value| it["metric"]["alertname"] == "MemtraceLeak" && it["metric"]["alertstate"] == "firing";
    wait_until("the alert fires", || query("ALERTS").iter().any(is_leak));
    for alert in query("ALERTS") {
        assert_eq!(alert["metric"]["job_id"], jobs[0].pid().to_string(), "{alert}");
    }
    assert!(monitors[1].events("finding_opened").is_empty());

    let page = folder.path().join("page");
    for monitor in &monitors {
        std::fs::write(&page, monitor.page()).unwrap();
        assert_succeeds(promtool().args(["check", "metrics"]).stdin(std::fs::File::open(&page).unwrap()));
    }
}

#[test]
fn promtool_accepts_the_rules_and_each_fires_when_it_should() {
    assert_succeeds(promtool().args(["check", "rules"]).arg(deployed("alerts.yml")));
    assert_succeeds(promtool().args(["test", "rules"]).arg(source("../readers/alerts_test.yml")));
}

#[test]
fn the_units_capabilities_are_enough_to_name_another_users_line() {
    needs_tracing!();
    let unit = std::fs::read_to_string(deployed("memtrace.service")).unwrap();
    let lists = unit.lines().filter_map(|line| line.strip_prefix("CapabilityBoundingSet="));
    let mut set: String =
        lists.flat_map(str::split_whitespace).map(|it| it.replace("CAP_", ",+").to_lowercase()).collect();
    if Outcome::of(memtrace().arg("doctor")).stdout.contains("no working uprobe_multi links") {
        set += ",+sys_admin";
    }
    let (program, state) = (Program::build(&["node_job.c"], &[]), open_folder());
    let job = Job::start(Command::new(&program.path).arg("4000").uid(NOBODY).gid(NOBODY));
    let mut command = Command::new("setpriv");
    command
        .args(["--no-new-privs", "--bounding-set", &format!("-all{set}")])
        .arg(provided("BINARY"))
        .arg("monitor");
    let monitor =
        Monitor::start(Monitor::flags_under(&mut command, job.pid(), program.folder.path(), state.path()));
    let recording = recording_of(&monitor.wait_for_one("finding_opened", |line| line["verdict"] == "leak"));
    drop(job);
    monitor.wait_for("job_ended");
    assert!(monitor.events("recording_failed").is_empty() && recording.metadata().unwrap().uid() == NOBODY);
    assert!(report(&recording, &[""; 0]).stdout.contains("keep_history"));
}

#[test]
fn the_epilog_leaves_the_report_to_the_owner_and_never_fails() {
    needs_tracing!();
    let (state, work, tools) = (open_folder(), open_folder(), open_folder());
    let recording = state.path().join("slurm-42-u65534.1700000000.db");
    std::fs::copy(fixture("v1-leaks"), &recording).unwrap();
    assert_succeeds(Command::new("cp").arg(provided("BINARY")).arg(tools.path()));
    let epilog = |job: &str| {
        let mut command = Command::new(deployed("slurm-epilog.sh"));
        command.env_clear().envs([
            ("SLURM_JOB_ID", job),
            ("SLURM_JOB_UID", "65534"),
            ("SLURM_JOB_GID", "65534"),
            ("SLURMD_NODENAME", "n7"),
        ]);
        command.env("SLURM_JOB_WORK_DIR", work.path()).env("MEMTRACE_STATE_DIR", state.path());
        assert_succeeds(command.env("MEMTRACE", tools.path().join("memtrace")));
        std::fs::read_dir(&work).unwrap().count()
    };
    assert_eq!(epilog("42"), 0, "it has written where the owner may not");
    std::os::unix::fs::chown(&work, Some(NOBODY), None).unwrap();
    assert_eq!([epilog("4"), epilog(""), epilog("42")], [0, 0, 2]);
    let text = work.path().join("memtrace-42-n7.txt");
    assert!(
        text.metadata().unwrap().uid() == NOBODY && std::fs::read_to_string(text).unwrap().contains("LEAK")
    );
    assert!(std::fs::read_to_string(work.path().join("memtrace-42-n7.html")).unwrap().contains(" leaks "));
}

#[test]
fn systemd_accepts_the_unit_and_rates_it_as_hardened() {
    let (unit, folder) = (std::fs::read_to_string(deployed("memtrace.service")).unwrap(), open_folder());
    let copy = folder.path().join("memtrace.service");
    std::fs::write(&copy, unit.replace("/usr/local/bin/memtrace", provided("BINARY").to_str().unwrap()))
        .unwrap();
    let verified = Outcome::of(Command::new("systemd-analyze").arg("verify").arg(&copy));
    assert!(
        verified.status == Some(0) && !verified.stderr.contains("memtrace.service"),
        "{}",
        verified.stderr
    );
    assert_succeeds(
        Command::new("systemd-analyze").args(["security", "--offline=true", "--threshold=50"]).arg(&copy),
    );
}

#[test]
fn the_daemonset_fits_the_schema_of_kubernetes() {
    let mut command = Command::new(provided("PYTHON_READERS"));
    assert_succeeds(command.args(["-m", "kubernetes_validate", "--strict"]).arg(deployed("daemonset.yml")));
}
