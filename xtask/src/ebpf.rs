//! Builds the eBPF object with stable Rust, and compares it with the committed one.

use std::collections::BTreeMap;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use object::{Object, ObjectSection, ObjectSymbol};
use xshell::{Cmd, Shell, cmd};

use crate::tools;

/// Another compiler emits other code, so the committed object is tied to this one.
const RUST: &str = "1.95.0";
const BPF_LINKER: &str = "0.13.0";
const LLVM: &str = "22";
const COMMITTED: &str = "memtrace/src/probes/programs.bpf.o";

pub struct Toolchain<'a> {
    shell: &'a Shell,
    name: Option<&'static str>,
    linker: PathBuf,
    library_source: PathBuf,
}

impl<'a> Toolchain<'a> {
    /// Finds or fetches the compiler, the source of `core` and the linker.
    pub fn fetch(shell: &'a Shell) -> Result<Self> {
        let is_pinned = cmd!(shell, "rustc --version").read()?.starts_with(&format!("rustc {RUST} "));
        let name = (!is_pinned).then_some(RUST);
        if !is_pinned {
            cmd!(shell, "rustup toolchain install {RUST} --profile minimal --component clippy")
                .run()
                .with_context(|| format!("the eBPF object is built with Rust {RUST}; install it"))?;
        }
        let sysroot = cmd!(shell, "rustc --print sysroot").envs(name.map(|name| ("RUSTUP_TOOLCHAIN", name)));
        let sysroot = PathBuf::from(sysroot.read()?);
        let folder = tools::cache()?.join(format!("ebpf-tools-{RUST}"));
        let library_source = library_source(shell, &sysroot, &folder)?;
        Ok(Self { shell, name, linker: linker(shell, &sysroot, &folder)?, library_source })
    }

    fn cargo(&self, subcommand: &str) -> Result<Cmd<'a>> {
        let cargo_home = std::env::var_os("CARGO_HOME").map_or(tools::home()?.join(".cargo"), PathBuf::from);
        let mut flags = vec![
            r#"--cfg=bpf_target_arch="x86_64""#.to_owned(),
            "-Ctarget-cpu=v3".to_owned(),
            "-Cdebuginfo=2".to_owned(),
            "-Clink-arg=--btf".to_owned(),
            format!("-Clinker={}", self.linker.display()),
            format!("--remap-path-prefix={}=project", self.shell.current_dir().display()),
            format!("--remap-path-prefix={}=library", self.library_source.display()),
        ];
        // BTF names each source file, and a registry's folder is named after its host.
        let registries = self.shell.read_dir(cargo_home.join("registry/src"))?;
        flags.extend(
            registries.iter().map(|folder| format!("--remap-path-prefix={}=crates", folder.display())),
        );
        let target = tools::target_folder(self.shell).join("ebpf-build");
        Ok(cmd!(self.shell, "cargo {subcommand} --locked --package memtrace-ebpf --features programs")
            .args(["--profile=ebpf", "--target=bpfel-unknown-none", "-Zbuild-std=core"])
            .envs(self.name.map(|name| ("RUSTUP_TOOLCHAIN", name)))
            .env("CARGO_TARGET_DIR", target)
            .env("RUSTC_BOOTSTRAP", "1")
            .env("__CARGO_TESTS_ONLY_SRC_ROOT", &self.library_source)
            .env("CARGO_ENCODED_RUSTFLAGS", flags.join("\x1f")))
    }

    fn build(&self) -> Result<Vec<u8>> {
        self.cargo("build")?.run()?;
        let built = "ebpf-build/bpfel-unknown-none/ebpf/memtrace-programs";
        without_dwarf(&self.shell.read_binary_file(tools::target_folder(self.shell).join(built))?)
    }

    pub fn update(&self) -> Result<()> {
        Ok(self.shell.write_file(COMMITTED, self.build()?)?)
    }

    pub fn check(&self) -> Result<()> {
        ensure!(
            essence(&self.build()?)? == essence(&self.shell.read_binary_file(COMMITTED)?)?,
            "{COMMITTED} does not match its source; run `cargo xtask build-ebpf` and commit the result"
        );
        Ok(())
    }

    pub fn clippy(&self) -> Result<()> {
        Ok(self.cargo("clippy")?.args(["--", "-Dwarnings"]).run()?)
    }
}

fn library_source(shell: &Shell, sysroot: &Path, folder: &Path) -> Result<PathBuf> {
    const LIBRARY: &str = "lib/rustlib/src/rust/library";
    let (from_rustup, from_conda) = (sysroot.join(LIBRARY), folder.join("src").join(LIBRARY));
    if !from_rustup.exists() && !from_conda.exists() {
        let toolchain = sysroot.file_name().unwrap_or_default();
        if cmd!(shell, "rustup component add rust-src --toolchain {toolchain}").run().is_err() {
            tools::conda_package(shell, &folder.join("src"), &format!("rust-src={RUST}"))?;
        }
    }
    Ok(if from_rustup.exists() { from_rustup } else { from_conda })
}

/// Builds bpf-linker on rustc's own LLVM, so that no other LLVM is needed.
fn linker(shell: &Shell, sysroot: &Path, folder: &Path) -> Result<PathBuf> {
    let linker = folder.join("bin/bpf-linker");
    if linker.exists() {
        return Ok(linker);
    }
    let soname = format!("libLLVM.so.{LLVM}");
    let (llvm, name) = (shell.read_dir(sysroot.join("lib"))?.into_iter())
        .filter_map(|path| Some((path.clone(), path.file_name()?.to_str()?.to_owned())))
        .find(|(_, name)| name.starts_with(&soname))
        .with_context(|| format!("{} has no {soname}; use rustup's Rust {RUST}", sysroot.display()))?;
    let prefix = folder.join("llvm");
    shell.remove_path(&prefix)?;
    let libraries = shell.create_dir(prefix.join("lib"))?;
    for name in [name.as_str(), "libLLVM.so"] {
        symlink(&llvm, libraries.join(name))?;
    }
    cmd!(shell, "cargo install bpf-linker --version {BPF_LINKER} --locked --debug --root {folder}")
        .args(["--no-default-features", "--features", &format!("llvm-{LLVM}")])
        .env("LLVM_PREFIX", prefix)
        .run()?;
    Ok(linker)
}

/// BTF is made from DWARF, which is large and names this machine's folders.
fn without_dwarf(bytes: &[u8]) -> Result<Vec<u8>> {
    let mut file = object::build::elf::Builder::read(bytes)?;
    for section in &mut file.sections {
        section.delete = section.name.starts_with(b".debug") || section.name.starts_with(b".rel.debug");
    }
    file.delete_orphans();
    // LLVM keeps the sections' names with the symbols', and the writer wants a table for each.
    let names = file.sections.add();
    (names.name, names.sh_type) = (".shstrtab".into(), object::elf::SHT_STRTAB);
    names.data = object::build::elf::SectionData::SectionString;
    let mut stripped = Vec::new();
    file.write(&mut stripped)?;
    Ok(stripped)
}

/// All that the loader uses. Mangled names are left out: their hashes depend on where the source lies.
fn essence(bytes: &[u8]) -> Result<BTreeMap<String, Vec<u8>>> {
    let file = object::File::parse(bytes)?;
    let mut parts = BTreeMap::new();
    for section in file.sections().filter(|section| section.name() != Ok(".strtab")) {
        if section.name()? != ".symtab" {
            parts.insert(section.name()?.to_owned(), section.data()?.to_vec());
        }
    }
    for symbol in file.symbols().filter(ObjectSymbol::is_global) {
        let place = format!("{:?} {} {}", symbol.section_index(), symbol.address(), symbol.size());
        parts.insert(format!("symbol {}", symbol.name()?), place.into_bytes());
    }
    Ok(parts)
}
