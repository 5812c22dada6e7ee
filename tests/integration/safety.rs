//! The target is never harmed, and its user learns nothing through memtrace's rights.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::process::Command;

use crate::support::*;

#[test]
fn probes_touch_only_the_target_and_go_when_memtrace_is_killed() {
    needs_tracing!();
    let program = Program::build(&["steps.c"], &[]);
    for flags in [&[][..], &["--perf-links"]] {
        let (job, bystander) = (program.start(&[]), program.start(&[]));
        let original = job.libc_code();
        let tracer = Tracer::attach(&job, flags);
        job.proceed();
        assert!(job.libc_code() != original && bystander.libc_code() == original);
        assert_eq!(tracer.stop(libc::SIGKILL).status, None);
        wait_until("the probes are gone", || job.libc_code() == original);
        job.assert_goes_on();
    }
}

#[test]
fn a_stopped_tracer_does_not_hold_the_job_up_and_invents_no_leak() {
    needs_tracing!();
    let script = "import time\nprint('ready', flush=True); input(); old = []\nfor step in range(10**9):\n \
        old = [bytes(999) for _ in range(3000)]; print('step', step, flush=True); time.sleep(0.01)";
    let job = Job::start(Command::new(provided("PYTHON_3_12")).args(["-c", script]));
    let tracer = Tracer::attach(&job, &["--step-on", STEP_LINES]);
    job.proceed();
    job.wait_for("step 50");
    signal(tracer.pid(), libc::SIGSTOP);
    job.wait_for("step 250");
    signal(tracer.pid(), libc::SIGCONT);
    job.wait_for("step 350");
    let outcome = tracer.stop(libc::SIGINT);
    assert!(outcome.quality("lost_events") > 0.0 && outcome.stdout.contains("events were lost"));
    assert!(outcome.with_verdict("leak").is_empty());
}

#[test]
fn a_job_under_a_strict_seccomp_filter_survives() {
    needs_tracing!();
    let job = Program::build(&["steps.c"], &[]).start(&["leak", "seccomp"]);
    Tracer::watch(&job, &["--steps", "400", "--step-on", STEP_LINES]).leak_in("steady_leak");
    job.assert_goes_on();
}

#[test]
fn return_addresses_are_left_alone_beside_a_double_of_go_and_on_request() {
    needs_tracing!();
    let (doubles, go) = (Doubles::build(), Program::build(&["go_double.c"], &["-shared", "-fPIC"]));
    let (cuda, go) = (&*doubles.runtime, go.path.to_str().unwrap());
    let are_safe = Outcome::of(memtrace().arg("doctor")).stdout.contains("return probes are safe");
    for (libraries, flags, expected) in [
        (&[cuda][..], &[][..], if are_safe { "return address replaced" } else { "return address intact" }),
        (&[go, cuda], &[], "return address intact"),
        (&[cuda], &["--no-return-probes"], "return address intact"),
    ] {
        let (outcome, said) = trace_cuda_malloc(libraries, flags);
        assert_eq!(said, [expected]);
        assert_eq!(outcome.outstanding("site_kept", "gpu"), (10, 10_000));
    }
}

#[test]
fn a_source_line_is_shown_only_if_the_jobs_user_may_read_it() {
    needs_tracing!();
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    for (name, mode) in [("public.py", 0o644), ("secret.py", 0o640)] {
        std::fs::write(folder.path().join(name), format!("the text of {name}")).unwrap();
        std::fs::set_permissions(folder.path().join(name), Permissions::from_mode(mode)).unwrap();
    }
    assert!(Command::new("mkfifo").arg(folder.path().join("fifo.py")).status().unwrap().success());
    let script = "print('ready', flush=True); input()\n\
        codes = [compile('kept.append(bytes(99999))', n, 'exec') for n in ('public.py', 'secret.py', 'fifo.py')]\n\
        kept = []\nfor code in codes: exec(code)\nprint('done', flush=True); input()";
    let job = Job::start(
        Command::new("/usr/bin/python3").args(["-c", script]).current_dir(&folder).uid(65534).gid(65534),
    );
    let text = Tracer::until_done(&job, &[]).stdout;
    assert!(text.contains("the text of public.py") && !text.contains("the text of secret.py"));
    assert!(text.contains("secret.py:1") && text.contains("fifo.py:1"));
}

#[test]
fn a_program_that_is_overwritten_gets_fresh_probes() {
    needs_tracing!();
    let first = Program::build(&["known_answer.c"], &["-static"]);
    let second = Program::build(&["steps.c"], &["-static"]);
    let script =
        r#"echo ready; read line; (sleep 1; echo) | "$0" >/dev/null; cat "$1" > "$0"; echo | "$0" leak"#;
    let job = Job::start(Command::new("sh").args(["-c", script]).args([&first.path, &second.path]));
    Tracer::watch(&job, &["--steps", "500", "--step-on", STEP_LINES]).leak_in("steady_leak");
    job.assert_goes_on();
}

#[test]
fn made_up_unwind_rules_and_dwarf_cost_only_their_own_details() {
    needs_tracing!();
    let program = Program::build(&["odd_frames.c"], &[]);
    let garbage = format!("--update-section=.debug_abbrev={}", source("odd_frames.c").display());
    assert!(Command::new("objcopy").arg(garbage).arg(&program.path).status().unwrap().success());
    let outcome = Tracer::until_done(&program.start(&[]), &[]);
    assert_eq!(outcome.outstanding("under_endless_rule", "heap"), (1, 1000));
    assert_eq!(outcome.outstanding("signal_oneself", "heap"), (1, 3000));
    let mut stacks = outcome.list("outstanding").iter();
    assert!(stacks.any(|it| has_function(it, "in_realigned_frame") && has_function(it, "_start")));
}

#[test]
fn a_report_does_not_follow_another_users_link() {
    needs_tracing!();
    let folder = open_folder();
    let (precious, link) = (folder.path().join("precious"), folder.path().join("report.json"));
    std::fs::write(&precious, "root's").unwrap();
    std::os::unix::fs::symlink(&precious, &link).unwrap();
    for (owner, is_refused) in [(65534, true), (0, false)] {
        std::os::unix::fs::lchown(&link, Some(owner), None).unwrap();
        let outcome = Outcome::of(memtrace().args(["run", "--json"]).arg(&link).arg("true"));
        assert_eq!(outcome.stderr.contains("another user's symbolic link"), is_refused);
        assert_eq!(std::fs::read_to_string(&precious).unwrap() == "root's", is_refused);
    }
}

#[test]
fn the_monitor_records_no_program_whose_memory_its_user_may_not_read() {
    needs_tracing!();
    let (program, state) = (Program::build(&["node_job.c"], &[]), open_folder());
    let script = r#"install -m 711 "$0" "$0-closed"; run() { exec setpriv --reuid 65534 sh -c 'exec "$0" 0' "$1"; }
        run "$0-closed" >/dev/null & sleep 2; run "$0" & wait"#;
    let shell = Job::start(Command::new("sh").args(["-c", script]).arg(&program.path));
    let monitor = Monitor::under(shell.pid(), program.folder.path(), state.path(), &[]);
    wait_until("the open one is watched", || monitor.sum("memtrace_job_steps_total") > 100.0);
    assert_eq!(monitor.events("job_started").len(), 1);
}
