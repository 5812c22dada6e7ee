//! `cargo xtask`: every task fetches what it needs.

mod bench;
mod checks;
mod cuda;
mod demo;
mod dist;
mod ebpf;
mod fuzz;
mod guest;
mod python;
mod python_layouts;
mod tools;

use std::process::ExitCode;

use anyhow::Result;
use clap::Parser;
use xshell::Shell;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Build memtrace, start a small leaking job, attach to it and print the report
    Demo,
    /// Run all tests
    Test {
        /// Passed on to `cargo test`, such as a part of a test's name
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run the integration tests on Debian's kernels, in an emulated guest
    TestVm {
        /// Only this kernel
        #[arg(long, value_parser = guest::KERNELS.map(|(version, _)| version))]
        kernel: Option<String>,
        /// Run this shell command in place of the tests
        #[arg(long, conflicts_with = "tests")]
        command: Option<String>,
        /// Parts of test names [default: the tests that depend on the kernel most]
        tests: Vec<String>,
    },
    /// Measure what memtrace costs, beside memray, heaptrack and memleak's probes. Keep the machine idle
    #[command(disable_help_flag = true)]
    Bench {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Check for 30 minutes that the monitor stays small and raises no false alarm. Keep the machine idle
    #[command(disable_help_flag = true)]
    Soak {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Measure the search for holders in targets of 1 GB
    #[command(disable_help_flag = true)]
    BenchHolders {
        #[arg(allow_hyphen_values = true)]
        arguments: Vec<String>,
    },
    /// Run libFuzzer on the parsers of what a target controls
    Fuzz {
        /// For each target
        #[arg(long, default_value_t = 300, value_parser = clap::value_parser!(u32).range(1..))]
        seconds: u32,
        /// [default: all]
        #[arg(value_parser = fuzz::TARGETS)]
        targets: Vec<String>,
    },
    /// Pack a static binary with its unit, manual page and completions into target/dist
    Dist {
        /// Then install from the tarball, from git and from `cargo package`, and find a leak with each
        #[arg(long)]
        check: bool,
    },
    /// Run rustfmt, clippy, ruff and mypy, and check that generated files match their sources
    Lint,
    /// Rebuild the committed eBPF object
    BuildEbpf,
    /// Regenerate the offsets of CPython's structures from its headers
    PythonLayouts,
}

fn main() -> ExitCode {
    // Not as `{:?}`, whose backtrace would push the failed test out of the end of a CI log.
    let outcome = run(Task::parse()).inspect_err(|error| eprintln!("xtask: {error:#}"));
    if outcome.is_ok() { ExitCode::SUCCESS } else { ExitCode::FAILURE }
}

fn run(task: Task) -> Result<()> {
    let shell = Shell::new()?;
    shell.change_dir(tools::project());
    match task {
        Task::Demo => demo::run(&shell),
        Task::Test { arguments } => checks::test(&shell, &arguments),
        Task::TestVm { kernel, command, tests } => checks::test_in_guests(&shell, kernel, command, &tests),
        Task::Bench { arguments } => bench::run(&shell, &arguments),
        Task::Soak { arguments } => bench::soak(&shell, &arguments),
        Task::BenchHolders { arguments } => bench::holders(&shell, &arguments),
        Task::Fuzz { seconds, targets } => fuzz::run(&shell, &targets, seconds),
        Task::Dist { check } => {
            let tarball = dist::pack(&shell)?;
            println!("{}", tarball.display());
            if check { dist::check_installs(&shell, &tarball) } else { Ok(()) }
        }
        Task::Lint => checks::lint(&shell),
        Task::BuildEbpf => ebpf::Toolchain::fetch(&shell)?.update(),
        Task::PythonLayouts => python_layouts::update(&shell),
    }
}
