//! The command line: thin drivers of the engine.

mod arguments;
mod desk;
mod doctor;
mod launch;
mod manual;
mod output;
mod report;
mod status;
mod watch;

use std::process::ExitCode;
use std::time::Instant;

use clap::error::ErrorKind;

use self::arguments::{Arguments, Command};
use crate::monitor;
use crate::report::units::inert;
use crate::stacks::dwarf;

const FAILED: u8 = 1;
const WRONG_USAGE: u8 = 2;
const LEAK_FOUND: u8 = 3;

#[derive(Debug, thiserror::Error)]
#[error("{0}")]
struct WrongUsage(String);

pub fn main() -> ExitCode {
    if dwarf::is_asked_for() {
        return dwarf::serve().map_or(FAILED.into(), |()| ExitCode::SUCCESS);
    }
    let launched = Instant::now();
    env_logger::Builder::from_env(env_logger::Env::new().filter_or("MEMTRACE_LOG", "off")).init();
    let outcome = match Arguments::from_environment().map(|arguments| arguments.command) {
        Ok(Command::Attach { pids, pid, options }) => {
            watch::attach(&[pids, pid].concat(), &options, launched)
        }
        Ok(Command::Run { command, options }) => watch::run(&command, &options, launched),
        Ok(Command::Monitor(flags)) => monitor(&flags),
        Ok(Command::Doctor { pid }) => doctor::run(pid),
        Ok(Command::Report(options)) => report::run(&options),
        Ok(Command::Completions { shell }) => manual::completions(shell),
        Ok(Command::Manpage) => manual::manpage(),
        Ok(Command::Schema) => manual::schema(),
        Err(error) if error.kind() == ErrorKind::ValueValidation => {
            say(error.to_string().split("\n\n").next().unwrap_or_default().trim_start_matches("error: "));
            Ok(WRONG_USAGE)
        }
        Err(error) => error.exit(),
    };
    ExitCode::from(outcome.unwrap_or_else(|error| {
        say(&error.to_string());
        if error.is::<WrongUsage>() { WRONG_USAGE } else { FAILED }
    }))
}

fn monitor(flags: &monitor::Flags) -> anyhow::Result<u8> {
    let config = flags.config().map_err(WrongUsage)?;
    monitor::run(flags, config).map(|()| 0)
}

/// One line on stderr. Unlike `eprintln!`, it does not panic when the terminal has gone.
fn say(message: &str) {
    use std::io::Write;
    let _ = writeln!(std::io::stderr(), "memtrace: {}", inert(message));
}
