//! Runs libFuzzer on the targets in `memtrace/src/fuzz.rs`, with stable Rust.

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{checks, tools};

pub const TARGETS: [&str; 4] = ["elf", "heap", "python", "text"];
const COVERAGE: [&str; 7] = [
    "--cfg=fuzzing",
    "-Cpasses=sancov-module",
    "-Cllvm-args=-sanitizer-coverage-level=3",
    "-Cllvm-args=-sanitizer-coverage-inline-8bit-counters",
    "-Cllvm-args=-sanitizer-coverage-pc-table",
    "-Cllvm-args=-sanitizer-coverage-trace-compares",
    "-ldylib=stdc++",
];

pub fn run(shell: &Shell, targets: &[String], seconds: u32) -> Result<()> {
    tools::system_programs(shell, &[("cc", "gcc"), ("c++", "g++")])?;
    let runtime = tools::unpacked(shell, "libfuzzer", || Ok(vec!["libfuzzer-14-dev".into()]))?
        .join("usr/lib/llvm-14/lib");
    let build = cmd!(
        shell,
        "cargo rustc --locked --profile=checked --package=memtrace --tests --message-format=json-render-diagnostics --
         {COVERAGE...} -L {runtime} -lstatic=Fuzzer"
    );
    let program = checks::test_program(&build.read()?, "memtrace").context("cargo built no tests")?;
    for target in TARGETS.into_iter().filter(|name| targets.is_empty() || targets.iter().any(|it| it == name))
    {
        let corpus = shell.create_dir(tools::target_folder(shell).join("fuzz").join(target))?;
        let corpus = corpus.display();
        let orders = format!(
            "{target}\n{corpus}\n-artifact_prefix={corpus}-\n-max_total_time={seconds}\n-timeout=10\n\
             -rss_limit_mb=1024\n-verbosity=0\n-print_final_stats=1\n-handle_bus=0"
        );
        println!("=== {target}");
        cmd!(shell, "{program} fuzz::campaign --nocapture").env("MEMTRACE_FUZZ", orders).quiet().run()?;
    }
    Ok(())
}
