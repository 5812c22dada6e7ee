//! Runs the benchmarks and the soak in `bench/`, and fetches the tracers to compare with.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{python, tools};

pub fn run(shell: &Shell, arguments: &[String]) -> Result<()> {
    let programs =
        [("cc", "gcc"), ("c++", "g++"), ("gdb", "gdb"), ("heaptrack", "heaptrack"), ("bpftrace", "bpftrace")];
    tools::system_programs(shell, &programs)?;
    run_script(shell, "bench/compare.py", arguments)
}

pub fn soak(shell: &Shell, arguments: &[String]) -> Result<()> {
    run_script(shell, "bench/soak.py", arguments)
}

pub fn holders(shell: &Shell, arguments: &[String]) -> Result<()> {
    run_script(shell, "bench/holders.py", arguments)
}

fn run_script(shell: &Shell, script: &str, arguments: &[String]) -> Result<()> {
    cmd!(shell, "cargo build --release --locked").run()?;
    let memtrace = tools::target_folder(shell).join("release/memtrace");
    let (python, sudo) = (python::environment(shell, "tests/requirements/ml.txt")?, tools::sudo(shell)?);
    Ok(cmd!(shell, "env {sudo...} {python} -B {script} --memtrace {memtrace} {arguments...}").run()?)
}
