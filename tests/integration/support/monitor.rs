use std::collections::BTreeMap;
use std::fs::Permissions;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};

use serde_json::Value;
use tempfile::TempDir;

use super::{PATIENCE, STEP_LINES, memtrace, signal, wait_until};

/// A running `memtrace monitor`.
pub struct Monitor {
    child: Child,
    log: Arc<Mutex<Vec<Value>>>,
    pub address: String,
}

pub struct Sample {
    pub labels: BTreeMap<String, String>,
    pub value: f64,
}

/// Other users can reach it.
pub fn open_folder() -> TempDir {
    let folder = tempfile::tempdir().unwrap();
    std::fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
    folder
}

pub fn deployed(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("deploy").join(name)
}

/// The whole answer, which is empty if the server just hangs up.
pub fn request(address: &str, request: &[u8]) -> String {
    let (mut stream, mut answer) = (TcpStream::connect(address).unwrap(), Vec::new());
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    let _ = stream.write_all(request);
    let _ = stream.read_to_end(&mut answer);
    String::from_utf8_lossy(&answer).into_owned()
}

pub fn get(address: &str, path: &str) -> Option<String> {
    let answer = request(address, format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes());
    answer.split_once("\r\n\r\n").filter(|(head, _)| head.contains(" 200 ")).map(|(_, body)| body.to_owned())
}

impl Monitor {
    /// It looks for the programs in `folder`, among the descendants of `root`.
    pub fn under(root: u32, folder: &Path, state: &Path, flags: &[&str]) -> Self {
        Self::start(Self::flags_under(memtrace().arg("monitor"), root, folder, state).args(flags))
    }

    pub fn flags_under<'a>(
        command: &'a mut Command,
        root: u32,
        folder: &Path,
        state: &Path,
    ) -> &'a mut Command {
        command.args(["--under", &root.to_string(), "--step-on", STEP_LINES, "--overhead", "5%", "--find"]);
        command.arg("--command").arg(format!("^{}/", folder.display())).arg("--state-dir").arg(state)
    }

    /// The command must confine it.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.args(["--listen", "127.0.0.1:0"]).stderr(Stdio::piped()).spawn().unwrap();
        let (log, lines) =
            (Arc::<Mutex<Vec<Value>>>::default(), BufReader::new(child.stderr.take().unwrap()).lines());
        let shared = log.clone();
        std::thread::spawn(move || {
            for line in lines.map_while(Result::ok) {
                // Shown if the test fails.
                println!("{line}");
                shared.lock().unwrap().push(serde_json::from_str(&line).unwrap_or(line.into()));
            }
        });
        let mut monitor = Self { child, log, address: String::new() };
        monitor.address = monitor.wait_for("monitor_started")["listen"].as_str().unwrap().to_owned();
        monitor
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    pub fn events(&self, event: &str) -> Vec<Value> {
        let log = self.log.lock().unwrap().clone();
        assert!(log.iter().all(Value::is_object), "a line of the log is not JSON");
        log.into_iter().filter(|line| line["event"] == event).collect()
    }

    pub fn wait_for(&self, event: &str) -> Value {
        self.wait_for_one(event, |_| true)
    }

    pub fn wait_for_one(&self, event: &str, is_meant: impl Fn(&Value) -> bool) -> Value {
        wait_until(&format!("the monitor logs {event}"), || self.events(event).iter().any(&is_meant));
        self.events(event).into_iter().find(is_meant).unwrap()
    }

    pub fn page(&self) -> String {
        get(&self.address, "/metrics").unwrap()
    }

    /// The values of labels must hold no comma or quote.
    pub fn samples(&self, name: &str) -> Vec<Sample> {
        // Scrapes that come closer together get the same page.
        std::thread::sleep(std::time::Duration::from_millis(260));
        let sample = |line: &str| {
            let (labels, value) =
                line.strip_prefix(name).filter(|rest| rest.starts_with(['{', ' ']))?.rsplit_once(' ')?;
            let labels = labels.trim_matches(['{', '}']).split(',').filter_map(|label| label.split_once('='));
            let labels = labels.map(|(name, value)| (name.to_owned(), value.trim_matches('"').to_owned()));
            Some(Sample { labels: labels.collect(), value: value.parse().unwrap() })
        };
        self.page().lines().filter_map(sample).collect()
    }

    pub fn sum(&self, name: &str) -> f64 {
        self.samples(name).iter().map(|sample| sample.value).sum()
    }

    /// Returns its exit status, once all of its log has been read.
    pub fn stop(&mut self, with: i32) -> Option<i32> {
        signal(self.pid(), with);
        wait_until("the monitor ends", || {
            self.child.try_wait().unwrap().is_some() && Arc::strong_count(&self.log) == 1
        });
        self.child.wait().unwrap().code()
    }
}

impl Drop for Monitor {
    fn drop(&mut self) {
        let _ = self.child.kill();
        self.child.wait().unwrap();
    }
}

pub fn recording_of(line: &Value) -> PathBuf {
    line["recording"].as_str().unwrap().into()
}
