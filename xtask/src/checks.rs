//! The tests and the linters.

use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::guest::{self, Guest};
use crate::{cuda, ebpf, python, python_layouts, tools};

const SYSTEM_PROGRAMS: [(&str, &str); 16] = [
    ("/usr/lib/x86_64-linux-gnu/libjemalloc_pic.a", "libjemalloc-dev"),
    ("/usr/lib/x86_64-linux-gnu/libtcmalloc_minimal.so.4", "libtcmalloc-minimal4"),
    ("/usr/lib/x86_64-linux-gnu/libmimalloc.so.2", "libmimalloc-dev"),
    ("cc", "gcc"),
    ("c++", "g++"),
    ("musl-gcc", "musl-tools"),
    ("/usr/bin/python3", "python3"),
    ("tmux", "tmux"),
    ("unshare", "util-linux"),
    ("mount", "mount"),
    ("bwrap", "bubblewrap"),
    ("chromium", "chromium"),
    // For its pprof.
    ("go", "golang-go"),
    ("groff", "groff-base"),
    ("zsh", "zsh"),
    ("systemd-analyze", "systemd"),
];

/// Emulation is twenty times as slow, so by default the guests run only these.
const GUEST_TESTS: [&str; 8] = [
    "with_the_kernels_best_links",
    "a_job_under_a_strict_seccomp_filter",
    "probes_touch_only_the_target",
    "bursts_name_each_leak",
    "a_cgroup_v1_limit",
    "a_job_that_is_throttled",
    "post_mortems::",
    "the_units_capabilities",
];

const BUILD_TESTS: [&str; 3] = ["--workspace", "--locked", "--profile=checked"];

type Provided = Vec<(String, PathBuf)>;

/// Builds and fetches what the tests run, and returns the variables that tell them where it is.
fn provide(shell: &Shell) -> Result<Provided> {
    tools::system_programs(shell, &[("cc", "gcc")])?;
    // Fetched first, or two threads might both do so.
    python::interpreter(shell, "3.11")?;
    // The downloads take as long as the build.
    let downloads = [frameworks, system_tools].map(|fetch| {
        let shell = shell.clone();
        std::thread::spawn(move || fetch(&shell))
    });
    // With the same targets as the tests, so that the dependencies get the same features and are built once.
    cmd!(shell, "cargo build {BUILD_TESTS...} --bins --tests").run()?;
    let mut programs = vec![("BINARY".to_owned(), tools::target_folder(shell).join("checked/memtrace"))];
    for download in downloads {
        programs.extend(download.join().ok().context("a download panicked")??);
    }
    Ok(programs.into_iter().map(|(name, path)| (format!("MEMTRACE_TEST_{name}"), path)).collect())
}

fn frameworks(shell: &Shell) -> Result<Provided> {
    Ok(vec![
        ("PYTHON_ML".into(), python::environment(shell, "tests/requirements/ml.txt")?),
        ("PYTHON_READERS".into(), python::environment(shell, "tests/requirements/readers.txt")?),
    ])
}

/// In one thread, since apt and conda each take a lock.
fn system_tools(shell: &Shell) -> Result<Provided> {
    tools::system_programs(shell, &SYSTEM_PROGRAMS)?;
    let prometheus = tools::unpacked(shell, "prometheus", || Ok(vec!["prometheus".into()]))?;
    let mut programs = vec![
        ("PROMETHEUS".into(), prometheus.join("usr/bin")),
        ("PYTHON_CONDA".into(), python::conda_interpreter(shell, "3.10")?),
        ("CET_LIBC".into(), libc_with_endbr64(shell)?),
        ("CUDA".into(), cuda::libraries(shell)?),
    ];
    for version in python::VERSIONS {
        let name = format!("PYTHON_{}", version.replace('.', "_"));
        programs.push((name, python::interpreter(shell, version)?));
    }
    Ok(programs)
}

/// The folder of a glibc that is built for Intel's CET, as those of Ubuntu and Red Hat are.
fn libc_with_endbr64(shell: &Shell) -> Result<PathBuf> {
    let prefix = tools::cache()?.join("cet-libc");
    let folder = prefix.join("x86_64-conda-linux-gnu/sysroot/lib64");
    if !folder.join("libc.so.6").exists() {
        tools::conda_package(shell, &prefix, "sysroot_linux-64=2.34")?;
    }
    Ok(folder)
}

pub fn test(shell: &Shell, arguments: &[String]) -> Result<()> {
    let variables = provide(shell)?;
    // Only the test programs run as root, so that no build output belongs to root.
    let runner = (!tools::sudo(shell)?.is_empty())
        .then_some(("CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUNNER", "sudo --preserve-env"));
    cmd!(shell, "cargo test {BUILD_TESTS...} --no-fail-fast {arguments...}")
        .envs(variables)
        .envs(runner)
        // Many containers set it, and then each job compiles PyTorch anew, for ten seconds.
        .env_remove("PYTHONDONTWRITEBYTECODE")
        // Most tests wait for a job that sleeps between its steps.
        .env("RUST_TEST_THREADS", shell.var_os("RUST_TEST_THREADS").unwrap_or("3".into()))
        .run()?;
    Ok(())
}

pub fn test_in_guests(
    shell: &Shell,
    kernel: Option<String>,
    command: Option<String>,
    tests: &[String],
) -> Result<()> {
    let script = command.map_or_else(|| guest_script(shell, tests), Ok)?;
    let versions = guest::KERNELS.map(|(version, _)| version);
    let versions = versions.into_iter().filter(|version| kernel.as_ref().is_none_or(|it| it == version));
    let guests =
        versions.map(|version| Ok((version, Guest::fetch(shell, version)?))).collect::<Result<Vec<_>>>()?;
    let outcomes: Vec<_> = std::thread::scope(|scope| {
        let running = guests.iter().map(|(_, guest)| scope.spawn(|| guest.run(&Shell::new()?, &script)));
        running.collect::<Vec<_>>().into_iter().map(|guest| guest.join()).collect()
    });
    let mut failed = Vec::new();
    for ((version, _), outcome) in guests.iter().zip(outcomes) {
        let (has_passed, output) = outcome.ok().context("the guest's thread panicked")??;
        println!("=== Linux {version}{output}");
        failed.extend((!has_passed).then_some(*version));
    }
    ensure!(failed.is_empty(), "it failed on Linux {}; see above", failed.join(" and "));
    Ok(())
}

fn guest_script(shell: &Shell, tests: &[String]) -> Result<String> {
    let quoted = |word: &str| format!("'{}'", word.replace('\'', r"'\''"));
    let variables = provide(shell)?.into_iter().map(|(name, path)| format!("{name}={}", path.display()));
    let built = cmd!(shell, "cargo test {BUILD_TESTS...} --no-run --message-format json-render-diagnostics")
        .read()?;
    let program = test_program(&built, "integration").context("cargo built no integration tests")?;
    let tests = if tests.is_empty() { GUEST_TESTS.map(str::to_owned).to_vec() } else { tests.to_vec() };
    let words = (["env", "CI=true", "MEMTRACE_TEST_GUEST=true"].map(str::to_owned).into_iter())
        .chain(variables)
        .chain([program, "--include-ignored".into(), "--test-threads=1".into(), "--color=never".into()])
        .chain(tests);
    Ok(words.map(|word| quoted(&word)).collect::<Vec<_>>().join(" "))
}

/// From cargo's JSON messages.
pub fn test_program(messages: &str, name: &str) -> Option<String> {
    let messages = messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    (messages.filter(|message| message["target"]["name"] == name && message["profile"]["test"] == true))
        .find_map(|message| Some(message["executable"].as_str()?.to_owned()))
}

pub fn lint(shell: &Shell) -> Result<()> {
    tools::system_programs(shell, &[("cc", "gcc")])?;
    cmd!(shell, "cargo fmt --all --check").run()?;
    cmd!(shell, "cargo clippy {BUILD_TESTS...} --all-targets -- -Dwarnings").run()?;
    let toolchain = ebpf::Toolchain::fetch(shell)?;
    toolchain.clippy()?;
    toolchain.check()?;
    python_layouts::check(shell)?;
    let python = python::environment(shell, "tests/requirements/lint.txt")?;
    cmd!(shell, "{python} -m ruff check .").run()?;
    cmd!(shell, "{python} -m ruff format --check .").run()?;
    let shellcheck = tools::conda_programs(shell, "shellcheck")?.join("shellcheck");
    cmd!(shell, "{shellcheck} .ci/run deploy/slurm-epilog.sh").run()?;
    Ok(cmd!(shell, "{python} -m mypy --strict examples bench").run()?)
}
