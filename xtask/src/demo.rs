//! Shows memtrace at work on a small leaking job.

use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::tools;

pub fn run(shell: &Shell) -> Result<()> {
    tools::system_programs(shell, &[("cc", "gcc"), ("python3", "python3")])?;
    cmd!(shell, "cargo build --release --locked").run()?;
    let memtrace = tools::target_folder(shell).join("release/memtrace");
    let sudo = tools::sudo(shell)?;
    let mut job = Command::new("python3")
        .arg(shell.current_dir().join("examples/leaky_job.py"))
        .stdout(Stdio::null())
        .spawn()
        .context("cannot start examples/leaky_job.py")?;
    let pid = job.id().to_string();
    let clock = r"output:^step (\d+)";
    let attached = cmd!(shell, "env {sudo...} {memtrace} attach {pid} --steps 800 --step-on {clock}").run();
    job.kill()?;
    job.wait()?;
    Ok(attached?)
}
