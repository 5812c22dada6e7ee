//! Shows memtrace at work on a small leaking job.

use std::ffi::OsStr;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::tools;

pub fn run(shell: &Shell) -> Result<()> {
    tools::system_programs(shell, &[("cc", "gcc"), ("python3", "python3")])?;
    cmd!(shell, "cargo build --release --locked").run()?;
    let memtrace = tools::target_folder(shell).join("release/memtrace");
    watch(shell, &memtrace, &shell.current_dir().join("examples/leaky_job.py"), &[])
}

pub fn watch(shell: &Shell, memtrace: &Path, script: &Path, flags: &[&OsStr]) -> Result<()> {
    let sudo = tools::sudo(shell)?;
    let job = Command::new("python3").arg(script).stdout(Stdio::null()).spawn();
    let mut job = job.context("cannot start python3")?;
    let pid = job.id().to_string();
    let clock = r"output:^step (\d+)";
    let attached =
        cmd!(shell, "env {sudo...} {memtrace} attach {pid} --steps 800 --step-on {clock} {flags...}").run();
    job.kill()?;
    job.wait()?;
    Ok(attached?)
}
