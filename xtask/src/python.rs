//! The interpreters and Python packages that tests and generators use.

use std::path::{Path, PathBuf};

use anyhow::Result;
use xshell::{Shell, cmd};

use crate::tools;

pub const VERSIONS: [&str; 7] = ["3.8", "3.9", "3.10", "3.11", "3.12", "3.13", "3.14"];

/// CPython `version` from pyenv, or else from conda-forge.
pub fn interpreter(shell: &Shell, version: &str) -> Result<PathBuf> {
    let pyenv = shell.var_os("PYENV_ROOT").map_or(tools::home()?.join(".pyenv"), PathBuf::from);
    let installed = shell.read_dir(pyenv.join("versions")).unwrap_or_default().into_iter().find(|folder| {
        let name = folder.file_name().unwrap_or_default().to_string_lossy();
        name.strip_prefix(&format!("{version}.")).is_some_and(|patch| patch.parse::<u8>().is_ok())
    });
    match installed {
        Some(prefix) => Ok(prefix.join("bin/python")),
        None => conda_interpreter(shell, version),
    }
}

/// conda-forge links its interpreters statically, with link-time optimisation.
pub fn conda_interpreter(shell: &Shell, version: &str) -> Result<PathBuf> {
    let prefix = tools::cache()?.join(format!("python-{version}"));
    let python = prefix.join("bin/python");
    if !python.exists() {
        tools::conda_package(shell, &prefix, &format!("python={version}"))?;
    }
    Ok(python)
}

/// The interpreter of a virtual environment that holds exactly what `requirements` lists.
pub fn environment(shell: &Shell, requirements: &str) -> Result<PathBuf> {
    let name = Path::new(requirements).file_stem().unwrap_or_default().to_string_lossy();
    let folder = tools::cache()?.join(format!("venv-{name}"));
    let (python, stamp) = (folder.join("bin/python"), folder.join("requirements.txt"));
    let wanted = shell.read_file(requirements)?;
    if shell.read_file(&stamp).ok().as_ref() != Some(&wanted) {
        let base = interpreter(shell, "3.11")?;
        cmd!(shell, "{base} -m venv --clear {folder}").run()?;
        cmd!(shell, "{python} -m pip install --quiet --no-compile --only-binary :all: -r {requirements}")
            .run()?;
        shell.write_file(stamp, wanted)?;
    }
    Ok(python)
}
