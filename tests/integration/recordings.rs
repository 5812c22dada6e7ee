//! Recordings as they are written. Every other test's `Tracer` checks that its recording gives its report.

use std::fs::{File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::support::*;

const NOBODY: u32 = 65534;

/// A copy of memtrace that anybody can run.
struct Unprivileged(tempfile::TempDir);

impl Unprivileged {
    fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        // Written by another process, so that no fork of ours holds it open for writing.
        assert!(Command::new("cp").arg(provided("BINARY")).arg(folder.path()).status().unwrap().success());
        Self(folder)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    fn report(&self, recording: &Path, format: &str) -> Outcome {
        let mut command = Command::new(self.path("memtrace"));
        command.uid(NOBODY).gid(NOBODY).env_clear().arg("report").arg(recording).args(["--format", format]);
        let outcome = Outcome::of(&mut command);
        assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
        outcome
    }
}

#[test]
fn anybody_gets_the_live_report_during_the_watch_and_after_the_job_has_gone() {
    needs_tracing!();
    let (program, reader) = (Program::build(&["steps.c"], &[]), Unprivileged::new());
    let (job, recording, page) = (program.start(&["leak"]), reader.path("job.db"), reader.path("job.html"));
    let flags =
        ["--step-on", STEP_LINES, "--record", recording.to_str().unwrap(), "--html", page.to_str().unwrap()];
    let caller = Path::new("65534");
    let tracer = Tracer::attach_with(&job, &flags, &[("SUDO_UID", caller), ("SUDO_GID", caller)]);
    job.proceed();
    wait_until("the recording shows the leak", || {
        reader.report(&recording, "text").stdout.contains("in steady_leak")
    });
    assert_eq!(reader.report(&recording, "json").json["finished"], false);
    let live = tracer.stop(libc::SIGINT);
    drop((job, program));
    assert_eq!(reader.report(&recording, "text").stdout, live.stdout);
    assert_eq!(reader.report(&recording, "json").json, live.json);
    assert_eq!(reader.report(&recording, "html").stdout, std::fs::read_to_string(&page).unwrap());
    assert!(live.json["finished"] == true && live.stdout.contains("malloc(3000)"));
    assert_eq!([recording, page].map(|path| path.metadata().unwrap().uid()), [NOBODY; 2]);
}

/// SQLite gives a journal its magic number just before it begins to change the file.
fn is_hot(journal: &Path) -> bool {
    let mut first = [0];
    File::open(journal).and_then(|mut file| std::io::Read::read_exact(&mut file, &mut first)).is_ok()
        && first != [0]
}

#[test]
fn a_recording_opens_after_a_kill_at_its_start_and_in_the_middle_of_a_write() {
    needs_tracing!();
    let (program, reader) = (Program::build(&["steps.c"], &[]), Unprivileged::new());
    let (job, recording, journal) =
        (program.start(&["leak"]), reader.path("job.db"), reader.path("job.db-journal"));
    let attach = || Tracer::attach(&job, &["--step-on", STEP_LINES, "--record", recording.to_str().unwrap()]);
    job.proceed();
    attach().stop(libc::SIGKILL);
    assert_eq!(reader.report(&recording, "json").json["too_short"], true);

    std::fs::remove_file(&recording).unwrap();
    let (tracer, steps) = (attach(), |outcome: Outcome| outcome.json["steps"]["count"].as_u64().unwrap());
    wait_until("steps are recorded", || steps(reader.report(&recording, "json")) > 100);
    let before = steps(reader.report(&recording, "json"));
    // A write may be over within a millisecond, so it is caught by stopping the writer again and again.
    let deadline = std::time::Instant::now() + std::time::Duration::from_secs(120);
    loop {
        assert!(std::time::Instant::now() < deadline, "no write was caught");
        if journal.exists() {
            signal(tracer.pid(), libc::SIGSTOP);
            std::thread::sleep(std::time::Duration::from_millis(50));
            if is_hot(&journal) {
                break;
            }
            signal(tracer.pid(), libc::SIGCONT);
        }
        std::thread::sleep(std::time::Duration::from_micros(50));
    }
    tracer.stop(libc::SIGKILL);
    let (stale, by_anybody) = (std::fs::read(&journal).unwrap(), reader.report(&recording, "json"));
    assert_eq!(report(&recording, &["--format", "json"]).json, by_anybody.json);
    assert!(steps(by_anybody) >= before && !journal.exists());

    // A journal that has outlived its file must not get into the next one.
    std::fs::remove_file(&recording).unwrap();
    std::fs::write(&journal, stale).unwrap();
    let live = attach().stop(libc::SIGINT);
    assert_eq!(reader.report(&recording, "json").json, live.json);
}

#[test]
fn a_full_disk_ends_the_recording_and_not_the_watch() {
    needs_tracing!();
    let (program, folder) = (Program::build(&["steps.c"], &[]), tempfile::tempdir().unwrap());
    let job = program.start(&["leak"]);
    job.proceed();
    let script = r#"
        mount -t tmpfs -o size=2m tmpfs "$1" && cd "$1" || exit 9
        "$0" attach "$2" --step-on "$3" --steps 900 --overhead full --record job.db --json - &
        until "$0" report job.db 2>/dev/null | grep -q steps; do sleep 0.1; done
        while kill -0 $! 2>/dev/null; do cat /dev/zero >>filler 2>/dev/null; sleep 0.1; done
        wait $! && "$0" report job.db >&2"#;
    let mut command = Command::new("unshare");
    command.args(["--mount", "bash", "-c", script]).arg(provided("BINARY")).arg(folder.path());
    let outcome = Outcome::of(command.args([&job.pid().to_string(), STEP_LINES]));
    assert_eq!(outcome.status, Some(0), "{}", outcome.stderr);
    outcome.leak_in("steady_leak");
    assert!(outcome.list("notes")[0].as_str().unwrap().contains("disk is full"), "{}", outcome.stderr);
    assert!(
        outcome.stderr.contains("The watch goes on") && outcome.stderr.contains("this recording has no end")
    );
}

#[test]
fn no_file_is_overwritten_by_a_recording_nor_a_recording_by_a_report() {
    let folder = tempfile::tempdir().unwrap();
    let (old, whole) = (folder.path().join("old.db"), std::fs::read(fixture("v1-leaks")).unwrap());
    std::fs::write(&old, &whole).unwrap();
    std::os::unix::fs::symlink("nowhere", folder.path().join("link")).unwrap();
    for (words, status, message) in [
        ("run --record old.db -- touch ran", 1, "old.db exists"),
        ("run --record link -- touch ran", 1, "link exists"),
        ("run --json old.db -- touch ran", 1, "is a recording"),
        ("run --record new --html new -- touch ran", 1, "is a recording"),
        ("run --json new --html ./new -- touch ran", 2, "the same output"),
        ("run --record - -- touch ran", 2, "cannot go to stdout"),
        ("run --record no/new -- touch ran", 1, "cannot record to no/new"),
        ("run --record new -- ./missing", 1, "memtrace: "),
        ("report old.db -o old.db", 1, "is a recording"),
    ] {
        let outcome = Outcome::of(memtrace().current_dir(&folder).args(words.split(' ')));
        assert!(
            outcome.status == Some(status) && outcome.stderr.contains(message),
            "{words}: {}",
            outcome.stderr
        );
        assert!(
            std::fs::read(&old).unwrap() == whole && folder.path().read_dir().unwrap().count() == 2,
            "{words}"
        );
    }
}
