use std::ffi::OsStr;
use std::io::{BufRead, BufReader, Read};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, ChildStderr, Command, Stdio};

use serde_json::Value;
use tempfile::TempDir;

use super::{Job, is_in_guest, memtrace, signal, wait_until};

/// A running memtrace whose probes are on.
pub struct Tracer {
    child: Child,
    stderr: BufReader<ChildStderr>,
    folder: TempDir,
    /// The flags with which its recording must give the same report.
    replay: Option<Vec<String>>,
}

pub struct Outcome {
    pub status: Option<i32>,
    pub stdout: String,
    pub stderr: String,
    pub json: Value,
}

impl Tracer {
    /// Every probe stays on, unless the flags give a budget.
    pub fn attach(job: &Job, flags: &[&str]) -> Self {
        Self::attach_with(job, flags, &[])
    }

    pub fn attach_with(job: &Job, flags: &[&str], variables: &[(&str, &Path)]) -> Self {
        Self::attach_to(job.pid(), flags, variables)
    }

    pub fn attach_to(pid: u32, flags: &[&str], variables: &[(&str, &Path)]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let mut command = memtrace();
        command.envs(variables.iter().copied());
        command.args(["attach", &pid.to_string()]).args(flags);
        if !flags.contains(&"--overhead") {
            command.args(["--overhead", "full"]);
        }
        // A busy machine must not change what a test finds.
        if !flags.iter().any(|flag| flag.contains("holder")) {
            command.args(["--holder-time", "30s"]);
        }
        let top = flags.iter().skip_while(|flag| **flag != "--top").take(2).map(|word| word.to_string());
        let replay = (!flags.contains(&"--record") && !is_in_guest()).then(|| top.collect());
        if replay.is_some() {
            command.arg("--record").arg(folder.path().join("recording"));
        }
        // Under nohup, memtrace would inherit and honour an ignored hang-up.
        // SAFETY: `signal` is async-signal-safe.
        unsafe {
            command.pre_exec(|| {
                libc::signal(libc::SIGHUP, libc::SIG_DFL);
                Ok(())
            })
        };
        // Ctrl-Z does nothing to a group that has no parent outside it.
        command.process_group(0).arg("--json").arg(folder.path().join("json")).stderr(Stdio::piped());
        let mut child =
            command.stdout(std::fs::File::create(folder.path().join("text")).unwrap()).spawn().unwrap();
        let mut tracer = Self { stderr: BufReader::new(child.stderr.take().unwrap()), child, folder, replay };
        let line = tracer.next_line();
        assert!(line.contains("watching"), "{line}");
        tracer
    }

    /// Of its stderr.
    pub fn next_line(&mut self) -> String {
        let mut line = String::new();
        assert!(self.stderr.read_line(&mut line).unwrap() > 0, "memtrace has ended");
        line
    }

    /// Lets a waiting job go, and returns the report at the end of the watch.
    pub fn watch(job: &Job, flags: &[&str]) -> Outcome {
        let tracer = Self::attach(job, flags);
        job.proceed();
        tracer.finish()
    }

    /// Lets a waiting job do its work, and returns what it left outstanding.
    pub fn until_done(job: &Job, flags: &[&str]) -> Outcome {
        Self::until_done_with(job, flags, |_| ())
    }

    pub fn until_done_with(job: &Job, flags: &[&str], meanwhile: impl FnOnce(&Self)) -> Outcome {
        let tracer = Self::attach(job, &[flags, &["--top", "10000"]].concat());
        job.proceed();
        meanwhile(&tracer);
        job.wait_for("done");
        tracer.stop(libc::SIGINT)
    }

    /// For a job that has paused: memtrace sleeps only when its ring is empty.
    pub fn wait_until_idle(&self) {
        let sleeps = || {
            let status = std::fs::read_to_string(format!("/proc/{}/status", self.pid())).unwrap();
            let count = status.lines().find_map(|line| line.strip_prefix("voluntary_ctxt_switches:"));
            count.unwrap().trim().parse::<u64>().unwrap()
        };
        let before = sleeps();
        wait_until("memtrace has caught up", || sleeps() > before + 3);
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn stop(self, with: i32) -> Outcome {
        signal(self.pid(), with);
        self.finish()
    }

    pub fn finish(mut self) -> Outcome {
        wait_until("memtrace ends", || self.child.try_wait().unwrap().is_some());
        let mut stderr = String::new();
        self.stderr.read_to_string(&mut stderr).unwrap();
        let read = |name| std::fs::read_to_string(self.folder.path().join(name)).unwrap_or_default();
        let json: Value = serde_json::from_str(&read("json")).unwrap_or_default();
        // Shown if the test fails.
        println!("{}{stderr}", read("text").chars().take(4000).collect::<String>());
        if let Some(flags) = self.replay.as_ref().filter(|_| json != Value::Null) {
            let replayed = report(
                &self.folder.path().join("recording"),
                &[&["--format".into(), "json".into()], &flags[..]].concat(),
            );
            assert!(
                replayed.stdout == read("json"),
                "its recording gives another report. {}",
                replayed.stderr
            );
        }
        Outcome { status: self.child.wait().unwrap().code(), stdout: read("text"), stderr, json }
    }
}

impl Drop for Tracer {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

impl Outcome {
    /// Runs a command to its end. Its stdout is the JSON, if it is JSON.
    pub fn of(command: &mut Command) -> Self {
        let output = command.output().unwrap();
        let [stdout, stderr] = [output.stdout, output.stderr].map(|bytes| String::from_utf8(bytes).unwrap());
        Self {
            status: output.status.code(),
            json: serde_json::from_str(&stdout).unwrap_or_default(),
            stdout,
            stderr,
        }
    }

    pub fn list(&self, field: &str) -> &[Value] {
        self.json[field].as_array().unwrap_or_else(|| panic!("no {field}: {}", self.stderr))
    }

    pub fn with_verdict(&self, verdict: &str) -> Vec<&Value> {
        self.list("findings").iter().filter(|finding| finding["verdict"] == verdict).collect()
    }

    pub fn leak_in(&self, function: &str) -> &Value {
        let leak = self.with_verdict("leak").into_iter().find(|leak| has_function(leak, function));
        leak.unwrap_or_else(|| panic!("no leak in {function}:\n{}{}", self.stdout, self.stderr))
    }

    /// The blocks and bytes of one kind of memory that are outstanding under `function`.
    pub fn outstanding(&self, function: &str, memory: &str) -> (u64, u64) {
        let stacks =
            self.list("outstanding").iter().filter(|it| it["memory"] == memory && has_function(it, function));
        let sum = |field: &str| stacks.clone().map(|stack| stack[field].as_u64().unwrap()).sum();
        (sum("blocks"), sum("bytes"))
    }

    pub fn assert_growth_is_explained(&self) {
        let [grew, unexplained] =
            ["grew_bytes", "unexplained_bytes"].map(|it| self.json["ledger"][it].as_i64().unwrap());
        assert!(unexplained.abs() * 10 < grew, "{}", self.json["ledger"]);
    }

    pub fn quality(&self, field: &str) -> f64 {
        self.json["quality"][field].as_f64().unwrap()
    }
}

pub fn report(recording: &Path, flags: &[impl AsRef<OsStr>]) -> Outcome {
    Outcome::of(memtrace().arg("report").arg(recording).args(flags))
}

pub fn frames(stack: &Value) -> &[Value] {
    stack["frames"].as_array().unwrap()
}

pub fn has_function(stack: &Value, function: &str) -> bool {
    frames(stack).iter().any(|frame| frame["function"] == function)
}
