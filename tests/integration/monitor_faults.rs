//! Nothing that befalls one job, the disk or the HTTP port stops the monitor's watch of the others.

use std::io::Write;
use std::net::TcpStream;
use std::process::Command;

use crate::support::*;

fn wait_for_steps(monitor: &Monitor) {
    let steps = monitor.sum("memtrace_job_steps_total");
    wait_until("more steps are counted", || monitor.sum("memtrace_job_steps_total") > steps);
}

#[test]
fn slow_huge_and_malformed_requests_stop_neither_scrapes_nor_the_watch() {
    needs_tracing!();
    let (program, state) = (Program::build(&["node_job.c"], &[]), open_folder());
    let job = program.start(&["0"]);
    let monitor = Monitor::under(job.pid(), program.folder.path(), state.path(), &[]);
    let stall = |_| {
        let mut stream = TcpStream::connect(&monitor.address).unwrap();
        let _ = stream.write_all(b"GET /metrics HTTP/1.1\r\nHost: ");
        stream
    };
    let stalled: Vec<TcpStream> = (0..300).map(stall).collect();
    let huge = format!("GET /metrics HTTP/1.1\r\nFiller: {}\r\n\r\n", "x".repeat(20 << 20));
    for (text, statuses) in [
        (&b"GET /healthz HTTP/1.1\r\n\r\n"[..], &["200"][..]),
        (b"HEAD /metrics?x=1 HTTP/1.1\r\n\r\n", &["200"]),
        (b"GET / HTTP/1.1\r\n\r\n", &["404"]),
        (b"GET /metrics/../../etc/passwd HTTP/1.1\r\n\r\n", &["404"]),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n", &["405"]),
        (b"\x16\x03\x01\xff\x00 \r\n\r\n", &["400"]),
        // The unread rest may reset the connection before the answer is read.
        (huge.as_bytes(), &["431", ""]),
        (b"GET /metr", &["408", ""]),
    ] {
        let answer = request(&monitor.address, text);
        assert!(statuses.contains(&answer.split(' ').nth(1).unwrap_or_default()), "{answer}");
    }
    wait_for_steps(&monitor);
    assert!(monitor.sum("process_open_fds") < stalled.len() as f64 / 2.0);
}

#[test]
fn a_full_disk_is_told_once_and_the_recording_catches_up() {
    needs_tracing!();
    let (program, state) = (Program::build(&["node_job.c"], &[]), open_folder());
    let job = program.start(&["4000"]);
    let script =
        r#"mount -t tmpfs -o size=4m tmpfs "$0" && cat /dev/zero >"$0/filler" 2>/dev/null; exec "$@""#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "sh", "-c", script]).arg(state.path()).arg(provided("BINARY")).arg("monitor");
    let monitor =
        Monitor::start(Monitor::flags_under(&mut command, job.pid(), program.folder.path(), state.path()));
    let inside = |path: &std::path::Path| format!("/proc/{}/root{}", monitor.pid(), path.display());
    let (recording, filler) =
        (inside(&recording_of(&monitor.wait_for("recording_failed"))), inside(&state.path().join("filler")));
    monitor.wait_for_one("finding_opened", |line| line["verdict"] == "leak");
    assert!(
        monitor.events("recording_failed").len() == 1
            && monitor.sum("memtrace_recording_failures_total") > 1.0
    );

    for round in 1..=2 {
        std::fs::remove_file(&filler).unwrap();
        wait_until("it records again", || monitor.events("recording_resumed").len() == round);
        wait_until("it fails again", || {
            let _ = std::fs::File::options()
                .create(true)
                .append(true)
                .open(&filler)
                .unwrap()
                .write_all(&[0; 1 << 20]);
            monitor.events("recording_failed").len() == round + 1
        });
    }
    let copy = program.folder.path().join("copy.db");
    std::fs::copy(recording, &copy).unwrap();
    assert_eq!(report(&copy, &["--fail-on-leak"]).status, Some(3));
}

#[test]
fn a_job_that_cannot_be_read_or_is_stopped_leaves_the_others_watched() {
    needs_tracing!();
    let (program, state) = (Program::build(&["node_job.c"], &[]), open_folder());
    let script =
        r#"setpriv --reuid 65534 "$0" 0 >/dev/null & "$0" 0 >/dev/null & sleep 1; kill -STOP $!; "$0" 0; :"#;
    let shell = Job::start(Command::new("sh").args(["-c", script]).arg(&program.path));
    // Without this right it can read only the processes of its own user that have no more rights than it has.
    let mut command = Command::new("setpriv");
    command.args(["--bounding-set", "-dac_override,-dac_read_search"]).arg(provided("BINARY")).arg("monitor");
    let monitor =
        Monitor::start(Monitor::flags_under(&mut command, shell.pid(), program.folder.path(), state.path()));
    let refusal = monitor.wait_for("job_unreadable");
    assert!(
        refusal["job"]["uid"] == 65534
            && refusal["message"].as_str().unwrap().contains("cannot read process")
    );
    wait_until("the others are watched", || monitor.events("job_started").len() == 2);
    wait_for_steps(&monitor);
    let jobs = monitor.samples("memtrace_jobs");
    assert!(jobs.iter().any(|it| it.labels["state"] == "unreadable" && it.value == 1.0));
    assert!(get(&monitor.address, "/healthz").is_some());
}
