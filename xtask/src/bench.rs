//! Fetches the tracers to compare with, and runs the benchmarks in `bench/`.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{python, tools};

pub fn run(shell: &Shell, arguments: &[String]) -> Result<()> {
    let programs =
        [("cc", "gcc"), ("c++", "g++"), ("gdb", "gdb"), ("heaptrack", "heaptrack"), ("bpftrace", "bpftrace")];
    tools::system_programs(shell, &programs)?;
    cmd!(shell, "cargo build --release --locked").run()?;
    let memtrace = tools::target_folder(shell).join("release/memtrace");
    let (python, sudo) = (python::environment(shell, "tests/requirements/ml.txt")?, tools::sudo(shell)?);
    Ok(cmd!(shell, "env {sudo...} {python} -B bench/compare.py --memtrace {memtrace} {arguments...}")
        .run()?)
}
