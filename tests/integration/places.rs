//! Jobs in containers, on other C libraries, and with files that have gone or lie apart.

use std::fs::Permissions;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;

use crate::support::*;

const WATCH: [&str; 4] = ["--steps", "400", "--step-on", STEP_LINES];
const SYSTEM: &str = "--ro-bind /usr /usr --symlink usr/lib /lib --symlink usr/lib64 /lib64 --symlink usr/bin /bin --proc /proc";

/// With a root of its own, in which `folder` is `/job`.
fn container(folder: &Path) -> Command {
    let mut command = Command::new("bwrap");
    command.args(SYSTEM.split(' ')).arg("--ro-bind").arg(folder).args(["/job", "--die-with-parent"]);
    command
}

fn shell(script: &str, folder: &Path) {
    assert!(
        Command::new("sh").args(["-ec", script]).current_dir(folder).status().unwrap().success(),
        "{script}"
    );
}

fn line_of_the_leak(outcome: &Outcome) -> Option<u64> {
    frames(outcome.leak_in("steady_leak")).iter().find(|it| it["function"] == "steady_leak").unwrap()["line"]
        .as_u64()
}

fn leaking_line() -> Option<u64> {
    Some(marked_line("steps.c", "{ return malloc(3000); }"))
}

#[test]
fn a_job_in_an_unprivileged_container_gets_its_lines_and_its_holder() {
    needs_tracing!();
    let folder = open_folder();
    let script = "import time\nprint('ready', flush=True); input(); history = []\nfor step in range(10**9):\n \
        history.append(bytes(9000) + b'x')\n print('step', step, flush=True); time.sleep(0.01)";
    std::fs::write(folder.path().join("train.py"), script).unwrap();
    let mut command = container(folder.path());
    let job = Job::start(
        command
            .args(["--unshare-all", "--uid", "0", "python3", "/job/train.py"])
            .env("PATH", "/usr/bin")
            .uid(65534)
            .gid(65534),
    );
    let outcome = Tracer::watch(&job, &WATCH);
    let leak = outcome.leak_in("<module>");
    assert_eq!(leak["pids"], serde_json::json!([job.innermost_pid()]));
    assert!(outcome.stdout.contains("train.py:4") && outcome.stdout.contains("history.append(bytes(9000)"));
    assert!(leak["held_by"].to_string().contains("history"));
    job.assert_goes_on();
}

#[test]
fn memtrace_in_a_container_with_the_hosts_pids_reaches_files_that_it_does_not_have() {
    needs_tracing!();
    let job = Program::build(&["steps.c"], &[]).start(&["leak"]);
    job.proceed();
    let mut command = container(provided("BINARY").parent().unwrap());
    command.args([
        "--ro-bind",
        "/sys",
        "/sys",
        "--dev",
        "/dev",
        "--unshare-net",
        "--cap-add",
        "ALL",
        "/job/memtrace",
    ]);
    let outcome = Outcome::of(command.args(["attach", &job.pid().to_string(), "--json", "-"]).args(WATCH));
    assert_eq!(line_of_the_leak(&outcome), leaking_line());
}

#[test]
fn pids_that_mean_something_else_where_memtrace_runs_get_a_clear_message() {
    needs_tracing!();
    let refusal = |flags: &[&str], script: &str| {
        let mut command = Command::new("unshare");
        let outcome = Outcome::of(
            command.args(["--pid", "--fork"]).args(flags).args(["sh", "-c", script]).arg(provided("BINARY")),
        );
        assert_eq!(outcome.status, Some(1), "{}", outcome.stderr);
        outcome.stderr
    };
    assert!(
        refusal(&["--mount-proc"], r#""$0" attach 4242"#)
            .contains("inside a container, a process has another PID")
    );
    let nested = r#"unshare --pid --fork sleep 99 & until read child </proc/$!/task/$!/children; [ $child ]; do :; done
        "$0" attach $child"#;
    assert!(refusal(&["--mount-proc"], nested).contains("a PID namespace below memtrace's"));
    assert!(refusal(&[], r#""$0" run true"#).contains("/proc belongs to another PID namespace"));
}

#[test]
fn a_libc_whose_functions_begin_with_endbr64_is_probed_behind_it() {
    needs_tracing!();
    let libc = provided("CET_LIBC");
    let flags = format!("-Wl,-rpath,{0},--dynamic-linker,{0}/ld-linux-x86-64.so.2", libc.display());
    let job = Program::build(&["steps.c"], &[&flags, "-fcf-protection"]).start(&["leak"]);
    let doctor = Outcome::of(memtrace().args(["doctor", &job.pid().to_string()])).stdout;
    assert!(doctor.contains(" malloc+4") && doctor.contains(" free+13"), "{doctor}");
    let outcome = Tracer::watch(&job, &WATCH);
    assert_near(&outcome.leak_in("steady_leak")["bytes_per_step"], 3000.0);
    assert!(outcome.with_verdict("leak").iter().all(|leak| !has_function(leak, "turn_ring_over")));
    job.assert_goes_on();
}

#[test]
fn libraries_that_were_deleted_or_replaced_before_the_attach_are_still_probed_and_named() {
    needs_tracing!();
    for change in ["rm libc.so.6 program", "cp /bin/sh new; mv new program; cp /bin/ls new; mv new libc.so.6"]
    {
        let program = Program::build(&["steps.c"], &["-Wl,-rpath,$ORIGIN"]);
        shell("cp /lib/x86_64-linux-gnu/libc.so.6 .", program.folder.path());
        let job = program.start(&["leak"]);
        shell(change, program.folder.path());
        assert_eq!(line_of_the_leak(&Tracer::watch(&job, &WATCH)), leaking_line());
        job.assert_goes_on();
    }
}

#[test]
fn doctor_names_a_library_that_it_cannot_open() {
    needs_tracing!();
    let folder = open_folder();
    std::fs::write(folder.path().join("libbroken.so"), [7; 4096]).unwrap();
    let script = "import mmap\nfile = open('libbroken.so')\n\
        code = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ | mmap.PROT_EXEC)\nprint('ready', flush=True); input()";
    let job = Job::start(Command::new("/usr/bin/python3").args(["-c", script]).current_dir(&folder));
    let doctor = Outcome::of(memtrace().args(["doctor", &job.pid().to_string()])).stdout;
    assert!(
        doctor.contains("libbroken.so cannot be opened") && doctor.matches("cannot be opened").count() == 1
    );
}

const SPLIT: &str = "objcopy --only-keep-debug --compress-debug-sections program program.debug
    strip program; objcopy --add-gnu-debuglink=program.debug program";

#[test]
fn a_debug_file_is_found_by_its_link_or_its_build_id_in_the_jobs_root() {
    needs_tracing!();
    for (build_id, place) in
        [("none", ".debug/program.debug"), ("0xabcdef01", "debug/.build-id/ab/cdef01.debug")]
    {
        let program = Program::build(&["steps.c"], &[&format!("-Wl,--build-id={build_id}")]);
        shell(
            &format!("{SPLIT}; mkdir debug; install -D program.debug {place}; rm program.debug"),
            program.folder.path(),
        );
        let mut command = container(program.folder.path());
        command.args([
            "--tmpfs",
            "/usr/lib",
            "--ro-bind",
            "/usr/lib/x86_64-linux-gnu",
            "/usr/lib/x86_64-linux-gnu",
            "--ro-bind",
        ]);
        let job = Job::start(command.arg(program.folder.path().join("debug")).args([
            "/usr/lib/debug",
            "/job/program",
            "leak",
        ]));
        assert_eq!(line_of_the_leak(&Tracer::watch(&job, &WATCH)), leaking_line());
    }
}

#[test]
fn a_debug_file_is_not_used_if_it_is_roots_a_fifo_or_of_another_build() {
    needs_tracing!();
    let other = Program::build(&["steps.c"], &["-O1"]);
    let replace = format!("cp {} program.debug", other.path.display());
    for (change, is_used) in [
        (":", true),
        ("chmod 600 program.debug", false),
        ("rm program.debug; mkfifo program.debug", false),
        (&replace, false),
    ] {
        let program = Program::build(&["steps.c"], &[]);
        shell(&format!("{SPLIT}; chmod 644 program.debug; {change}"), program.folder.path());
        std::fs::set_permissions(&program.path, Permissions::from_mode(0o755)).unwrap();
        let job = Job::start(Command::new(&program.path).arg("leak").uid(65534).gid(65534));
        let outcome = Tracer::watch(&job, &WATCH);
        assert!(!outcome.with_verdict("leak").is_empty());
        assert_eq!(outcome.json.to_string().contains("steady_leak"), is_used, "{change}");
    }
}
