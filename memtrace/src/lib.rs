//! memtrace attaches to a running ML training job and names the line that leaks memory.
//!
//! Its interface is the command line and the JSON report. `docs/architecture.md` explains the modules.

#[cfg(not(all(target_os = "linux", target_arch = "x86_64")))]
compile_error!("memtrace runs on x86-64 Linux only");

mod blocks;
mod census;
mod cli;
mod clock;
mod elf;
mod engine;
mod follow;
#[cfg(test)]
mod fuzz;
mod governor;
mod holders;
mod ledger;
mod monitor;
mod probes;
mod recording;
mod report;
mod series;
mod stacks;
mod sync;
mod target;
mod verdicts;

/// Runs the `memtrace` command with this process's arguments.
pub fn main() -> std::process::ExitCode {
    cli::main()
}
