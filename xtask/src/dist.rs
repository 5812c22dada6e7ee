//! Packs a release, and checks that each way of installing memtrace gives one that finds a leak.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use object::read::elf::{ElfFile64, ProgramHeader};
use serde_json::Value;
use xshell::{Shell, cmd};

use crate::{demo, tools};

const TARGET: &str = "x86_64-unknown-linux-gnu";
const VERSION: &str = env!("CARGO_PKG_VERSION");
const COMPLETIONS: [(&str, &str); 3] = [
    ("bash", "share/bash-completion/completions/memtrace"),
    ("zsh", "share/zsh/site-functions/_memtrace"),
    ("fish", "share/fish/vendor_completions.d/memtrace.fish"),
];
const SYSTEM_PATH: &str = "/usr/bin:/bin";

/// Returns the tarball, whose folders are those of `/usr/local`.
pub fn pack(shell: &Shell) -> Result<PathBuf> {
    tools::system_programs(shell, &[("cc", "gcc")])?;
    let (target, name) = (tools::target_folder(shell), format!("memtrace-{VERSION}-x86_64-linux"));
    // Messages of panics name source files, which must not tell where it was built.
    let flags = format!("-Ctarget-feature=+crt-static\x1f--remap-path-prefix={}=~", tools::home()?.display());
    cmd!(shell, "cargo build --release --locked --target {TARGET}")
        .env("CARGO_ENCODED_RUSTFLAGS", flags)
        .run()?;
    let (built, dist) = (target.join(TARGET).join("release/memtrace"), target.join("dist"));
    ensure!(is_static(&shell.read_binary_file(&built)?)?, "{} needs a dynamic loader", built.display());
    let root = dist.join(&name);
    shell.remove_path(&root)?;
    let (documents, deploy) =
        (shell.create_dir(root.join("share/doc/memtrace"))?, shell.create_dir(root.join("share/memtrace"))?);
    shell.copy_file(&built, shell.create_dir(root.join("bin"))?)?;
    shell.copy_file("deploy/memtrace.service", shell.create_dir(root.join("lib/systemd/system"))?)?;
    cmd!(
        shell,
        "cp deploy/monitor.toml deploy/alerts.yml deploy/slurm-epilog.sh deploy/daemonset.yml {deploy}"
    )
    .run()?;
    cmd!(shell, "cp -r README.md LICENSE-MIT LICENSE-APACHE docs {documents}").run()?;
    shell.write_file(documents.join("THIRD-PARTY"), notices(shell)?)?;
    shell.write_file(
        root.join("share/man/man1/memtrace.1"),
        cmd!(shell, "{built} manpage").output()?.stdout,
    )?;
    for (language, path) in COMPLETIONS {
        shell.write_file(root.join(path), cmd!(shell, "{built} completions {language}").output()?.stdout)?;
    }
    let _inside = shell.push_dir(&dist);
    cmd!(
        shell,
        "tar --sort=name --owner=0 --group=0 --numeric-owner --mode=a+rX,go-w -czf {name}.tar.gz {name}"
    )
    .run()?;
    shell.write_file(
        format!("{name}.tar.gz.sha256"),
        cmd!(shell, "sha256sum {name}.tar.gz").output()?.stdout,
    )?;
    Ok(dist.join(format!("{name}.tar.gz")))
}

fn is_static(bytes: &[u8]) -> Result<bool> {
    let elf = ElfFile64::<object::LittleEndian>::parse(bytes)?;
    Ok(elf.elf_program_headers().iter().all(|it| it.p_type(elf.endian()) != object::elf::PT_INTERP))
}

/// The licences of all that is linked in. Each distinct text stands once.
fn notices(shell: &Shell) -> Result<String> {
    let linked = cmd!(shell, "cargo tree --locked --edges=normal,no-proc-macro --prefix=none").read()?;
    let metadata =
        cmd!(shell, "cargo metadata --locked --format-version=1 --filter-platform={TARGET}").read()?;
    let metadata: Value = serde_json::from_str(&metadata)?;
    let mut list = "This binary holds the GNU C Library (LGPL-2.1-or-later), Rust's standard library and these crates.\n\
        To link it with other versions of them, run `cargo xtask dist` in memtrace's source.\n\n"
        .to_owned();
    let mut texts = BTreeSet::from_iter(shell.read_file("/usr/share/common-licenses/LGPL-2.1"));
    for package in metadata["packages"].as_array().into_iter().flatten().filter(|it| it["source"].is_string())
    {
        let [name, version, licence, manifest] = ["name", "version", "license", "manifest_path"]
            .map(|it| package[it].as_str().unwrap_or_default());
        if linked.lines().any(|line| line.split(' ').take(2).eq([name, &format!("v{version}")])) {
            list += &format!("{name} {version}: {licence}\n");
            let is_licence = |path: &PathBuf| {
                let name = path.file_name().unwrap_or_default().to_string_lossy().to_uppercase();
                ["LICEN", "COPYING", "NOTICE"].iter().any(|start| name.starts_with(start))
            };
            let files =
                shell.read_dir(Path::new(manifest).with_file_name(""))?.into_iter().filter(is_licence);
            texts.extend(files.filter_map(|path| shell.read_file(path).ok()));
        }
    }
    Ok(texts.into_iter().fold(list, |all, text| format!("{all}\n{}\n\n{text}", "-".repeat(80))))
}

/// From the tarball, and from the last commit by way of git and of `cargo package`.
pub fn check_installs(shell: &Shell, tarball: &Path) -> Result<()> {
    let (project, target, folder) =
        (shell.current_dir(), tools::target_folder(shell), shell.create_temp_dir()?);
    cmd!(shell, "cargo package --locked --no-verify --package memtrace-ebpf --package memtrace").run()?;
    let job = folder.path().join("leaky_job.py");
    shell.copy_file("examples/leaky_job.py", &job)?;
    let compiler = PathBuf::from(cmd!(shell, "rustc --print sysroot").read()?).join("bin");
    let _outside = shell.push_dir(folder.path());
    let _no_toolchain = shell.push_env("PATH", format!("{}:{SYSTEM_PATH}", compiler.display()));
    // In the checkout's own folder, cargo would take the checkout's build for that of the commit.
    let _fresh_builds = shell.push_env("CARGO_TARGET_DIR", folder.path().join("target"));
    ensure!(cmd!(shell, "sh -c 'command -v bpf-linker'").read().is_err(), "bpf-linker is in {SYSTEM_PATH}");

    let from_tarball = shell.create_dir("tarball")?;
    cmd!(shell, "tar -xf {tarball} -C {from_tarball} --strip-components=1").run()?;
    finds_the_leak(shell, &from_tarball, &job)?;

    let url = format!("file://{}", project.display());
    cmd!(shell, "cargo install --locked --git {url} memtrace --root git").run()?;
    finds_the_leak(shell, &folder.path().join("git"), &job)?;

    for name in ["memtrace", "memtrace-ebpf"] {
        cmd!(shell, "tar -xf {target}/package/{name}-{VERSION}.crate").run()?;
    }
    // It stands in for the registry, which does not have this version yet.
    let patch = format!("patch.crates-io.memtrace-ebpf.path='memtrace-ebpf-{VERSION}'");
    cmd!(shell, "cargo install --locked --path memtrace-{VERSION} --config {patch} --root package").run()?;
    finds_the_leak(shell, &folder.path().join("package"), &job)
}

fn finds_the_leak(shell: &Shell, root: &Path, job: &Path) -> Result<()> {
    let json = root.join("report.json");
    demo::watch(shell, &root.join("bin/memtrace"), job, &["--json".as_ref(), json.as_os_str()])?;
    let report: Value = serde_json::from_str(&shell.read_file(json)?)?;
    let leak = report["findings"].as_array().and_then(|all| all.iter().find(|it| it["verdict"] == "leak"));
    let frames = leak.context("it found no leak")?["frames"].to_string();
    ensure!(frames.contains("leaky_job.py"), "it did not name the line");
    Ok(())
}
