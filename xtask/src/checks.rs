//! The tests and the linters.

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::{ebpf, python, python_layouts, tools};

const SYSTEM_PROGRAMS: [(&str, &str); 9] = [
    ("/usr/lib/x86_64-linux-gnu/libjemalloc_pic.a", "libjemalloc-dev"),
    ("/usr/lib/x86_64-linux-gnu/libtcmalloc_minimal.so.4", "libtcmalloc-minimal4"),
    ("/usr/lib/x86_64-linux-gnu/libmimalloc.so.2", "libmimalloc-dev"),
    ("cc", "gcc"),
    ("c++", "g++"),
    ("musl-gcc", "musl-tools"),
    ("/usr/bin/python3", "python3"),
    ("tmux", "tmux"),
    ("unshare", "util-linux"),
];

pub fn test(shell: &Shell, arguments: &[String]) -> Result<()> {
    tools::system_programs(shell, &SYSTEM_PROGRAMS)?;
    cmd!(shell, "cargo build --release --locked").run()?;
    let mut programs = vec![("BINARY".to_owned(), tools::target_folder(shell).join("release/memtrace"))];
    for version in python::VERSIONS {
        programs
            .push((format!("PYTHON_{}", version.replace('.', "_")), python::interpreter(shell, version)?));
    }
    programs.push(("PYTHON_CONDA".to_owned(), python::conda_interpreter(shell, "3.10")?));
    programs.push(("PYTHON_ML".to_owned(), python::environment(shell, "tests/requirements/ml.txt")?));
    // Only the test programs run as root, so that no build output belongs to root.
    let runner = (!tools::sudo(shell)?.is_empty())
        .then_some(("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", "sudo --preserve-env"));
    cmd!(shell, "cargo test --workspace --locked --no-fail-fast {arguments...}")
        .envs(programs.into_iter().map(|(name, path)| (format!("MEMTRACE_TEST_{name}"), path)))
        .envs(runner)
        .run()?;
    Ok(())
}

pub fn lint(shell: &Shell) -> Result<()> {
    tools::system_programs(shell, &[("cc", "gcc")])?;
    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(shell, "cargo clippy --workspace --all-targets --locked -- -Dwarnings").run()?;
    let toolchain = ebpf::Toolchain::fetch(shell)?;
    toolchain.clippy()?;
    toolchain.check()?;
    python_layouts::check(shell)?;
    let python = python::environment(shell, "tests/requirements/lint.txt")?;
    cmd!(shell, "{python} -m ruff check .").run()?;
    cmd!(shell, "{python} -m ruff format --check .").run()?;
    Ok(cmd!(shell, "{python} -m mypy --strict examples").run()?)
}
