use std::fs::{File, Permissions};
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};

use tempfile::TempDir;

use super::{PATIENCE, source, wait_until};

/// Optimised and without frame pointers, as real libraries are; but every call is really made.
const FLAGS: [&str; 7] = [
    "-O2",
    "-g",
    "-fomit-frame-pointer",
    "-fno-builtin",
    "-fno-optimize-sibling-calls",
    "-fno-ipa-icf",
    "-w",
];

pub struct Program {
    pub path: PathBuf,
    pub folder: TempDir,
}

impl Program {
    pub fn build(sources: &[&str], flags: &[&str]) -> Self {
        Self::build_with("cc", sources, flags)
    }

    pub fn build_with(compiler: &str, sources: &[&str], flags: &[&str]) -> Self {
        let folder = tempfile::tempdir().unwrap();
        std::fs::set_permissions(&folder, Permissions::from_mode(0o755)).unwrap();
        let path = folder.path().join("program");
        let mut command = Command::new(compiler);
        command.args(FLAGS).args(sources.iter().map(|name| source(name))).args(flags).arg("-pthread");
        assert!(command.arg("-o").arg(&path).status().unwrap().success());
        Self { path, folder }
    }

    pub fn start(&self, arguments: &[&str]) -> Job {
        Job::start(Command::new(&self.path).args(arguments))
    }
}

/// A process that has said `ready`. It is killed with its children when dropped.
pub struct Job {
    child: Child,
    lines: Receiver<String>,
}

impl Job {
    pub fn start(command: &mut Command) -> Self {
        let mut child =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).process_group(0).spawn().unwrap();
        let (sender, lines) = channel();
        let output = BufReader::new(child.stdout.take().unwrap());
        std::thread::spawn(move || {
            output.lines().map_while(Result::ok).try_for_each(|line| sender.send(line))
        });
        let job = Self { child, lines };
        job.wait_for("ready");
        job
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// The process at the end of the line of first children, as under `unshare` or `bwrap`.
    pub fn innermost_pid(&self) -> u32 {
        let first_child = |pid: &u32| {
            let children = std::fs::read_to_string(format!("/proc/{pid}/task/{pid}/children")).ok()?;
            children.split_whitespace().next()?.parse().ok()
        };
        std::iter::successors(Some(self.pid()), first_child).last().unwrap()
    }

    pub fn proceed(&self) {
        self.child.stdin.as_ref().unwrap().write_all(b"\n").unwrap();
    }

    /// Returns the lines before the first that starts so.
    pub fn wait_for(&self, start: &str) -> Vec<String> {
        let mut before = Vec::new();
        loop {
            match self.lines.recv_timeout(PATIENCE) {
                Ok(line) if line.starts_with(start) => return before,
                Ok(line) => before.push(line),
                Err(error) => {
                    panic!("the job never said {start} ({error}); it ended with {:?}", before.last())
                }
            }
        }
    }

    pub fn next_line(&self) -> String {
        self.lines.recv_timeout(PATIENCE).expect("the job has ended or hangs")
    }

    pub fn lines_so_far(&self) -> Vec<String> {
        self.lines.try_iter().collect()
    }

    pub fn assert_goes_on(&self) {
        self.lines.try_iter().for_each(drop);
        (0..3).for_each(|_| _ = self.wait_for("step"));
    }

    pub fn read_memory(&self, address: u64, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        File::open(format!("/proc/{}/mem", self.pid())).unwrap().read_exact_at(&mut bytes, address).unwrap();
        bytes
    }

    /// The code of a library, in which probes show as breakpoints, and its offset in the file.
    pub fn code_of(&self, library: &str) -> (Vec<u8>, u64) {
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", self.pid())).unwrap();
        let line = maps.lines().find(|line| line.contains("r-xp") && line.contains(library)).unwrap();
        let field = |index| {
            u64::from_str_radix(line.replace("r-xp ", "").split(['-', ' ']).nth(index).unwrap(), 16).unwrap()
        };
        (self.read_memory(field(0), (field(1) - field(0)) as usize), field(2))
    }

    pub fn libc_code(&self) -> Vec<u8> {
        self.code_of("/libc.so").0
    }

    pub fn wait_for_breakpoints(&self, library: &str) {
        let (path, file) = (std::fs::canonicalize(library).unwrap(), std::fs::read(library).unwrap());
        wait_until("the library is probed", || {
            let (code, offset) = self.code_of(path.to_str().unwrap());
            code.iter().zip(&file[offset as usize..]).any(|(running, stored)| running != stored)
        });
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        // torchrun gives each rank a session of its own.
        let children =
            std::fs::read_to_string(format!("/proc/{0}/task/{0}/children", self.pid())).unwrap_or_default();
        for child in children.split_whitespace() {
            // SAFETY: the call takes no pointers. If there is such a group, the job's child leads it.
            unsafe { libc::kill(-child.parse::<i32>().unwrap(), libc::SIGKILL) };
        }
        // SAFETY: the call takes no pointers. The group is the job's own, and its leader is not yet reaped.
        unsafe { libc::kill(-(self.pid() as i32), libc::SIGKILL) };
        self.child.wait().unwrap();
    }
}
