//! Finds the programs that tasks need, and installs those that are missing.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

pub fn project() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).with_file_name("")
}

pub fn home() -> Result<PathBuf> {
    std::env::home_dir().context("HOME is not set")
}

/// Where fetched tools are kept between checkouts.
pub fn cache() -> Result<PathBuf> {
    let base = std::env::var_os("XDG_CACHE_HOME").map_or(home()?.join(".cache"), PathBuf::from);
    Ok(base.join("memtrace"))
}

pub fn target_folder(shell: &Shell) -> PathBuf {
    shell.current_dir().join(shell.var_os("CARGO_TARGET_DIR").unwrap_or("target".into()))
}

pub fn on_path(program: &str) -> Option<PathBuf> {
    let path = std::env::var_os("PATH")?;
    std::env::split_paths(&path).map(|folder| folder.join(program)).find(|path| path.is_file())
}

/// The words that make a command run as root.
pub fn sudo(shell: &Shell) -> Result<&'static [&'static str]> {
    Ok(if cmd!(shell, "id -u").read()? == "0" { &[] } else { &["sudo"] })
}

/// Installs the Debian package of each program that is not on the PATH, or each full path that is missing.
pub fn system_programs(shell: &Shell, programs_and_packages: &[(&str, &str)]) -> Result<()> {
    let missing = programs_and_packages.iter().filter(|(program, _)| on_path(program).is_none());
    system_packages(shell, &missing.map(|(_, package)| *package).collect::<Vec<_>>())
}

pub fn system_packages(shell: &Shell, packages: &[&str]) -> Result<()> {
    if packages.is_empty() {
        return Ok(());
    }
    let sudo = sudo(shell)?;
    cmd!(shell, "env {sudo...} apt-get update -qq")
        .run()
        .and_then(|()| cmd!(shell, "env {sudo...} apt-get install -qq -y {packages...}").run())
        .with_context(|| format!("cannot install {}; use your system's package manager", packages.join(", ")))
}

pub fn conda_package(shell: &Shell, prefix: &Path, package: &str) -> Result<()> {
    let conda = (["micromamba", "mamba", "conda"].into_iter().find_map(on_path))
        .with_context(|| format!("{package} comes from conda-forge; install micromamba, mamba or conda"))?;
    Ok(cmd!(shell, "{conda} create -y -q -p {prefix} --override-channels -c conda-forge {package}").run()?)
}

/// The folder with a package's programs.
pub fn conda_programs(shell: &Shell, package: &str) -> Result<PathBuf> {
    let prefix = cache()?.join(package);
    if !prefix.join("bin").join(package).exists() {
        conda_package(shell, &prefix, package)?;
    }
    Ok(prefix.join("bin"))
}

/// The cached folder in which Debian packages are unpacked, not installed, so that none starts a service.
pub fn unpacked(shell: &Shell, name: &str, packages: impl Fn() -> Result<Vec<String>>) -> Result<PathBuf> {
    let folder = cache()?.join(name);
    let stamp = folder.join("complete");
    if !stamp.exists() {
        let (sudo, downloads) = (sudo(shell)?, shell.create_temp_dir()?);
        cmd!(shell, "env {sudo...} apt-get update -qq").run()?;
        let packages = packages().context("the tests need Debian 12's packages; run them there")?;
        let _inside = shell.push_dir(downloads.path());
        cmd!(shell, "apt-get download -qq -o APT::Sandbox::User=root {packages...}").run()?;
        shell.create_dir(&folder)?;
        for package in shell.read_dir(".")? {
            cmd!(shell, "dpkg -x {package} {folder}").quiet().run()?;
        }
        shell.write_file(stamp, "")?;
    }
    Ok(folder)
}
