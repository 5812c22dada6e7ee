//! The real libraries and headers that the probe table is checked against. None of them needs a GPU.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use xshell::{Shell, cmd};

use crate::{python, tools};

/// Each folder, its wheel, and the parts of paths that are worth keeping.
const WHEELS: [(&str, &str, &[&str]); 3] = [
    ("cuda-11", "nvidia-cuda-runtime-cu11==11.8.89", &["/lib/libcudart.so", "/include/"]),
    ("cuda-12", "nvidia-cuda-runtime-cu12==12.9.79", &["/lib/libcudart.so", "/include/"]),
    ("torch-1", "torch==1.13.1", &["/lib/libc10", "/lib/libgomp", "/include/c10/core/"]),
];
/// NVIDIA's packages for forward compatibility hold a whole libcuda.
const DRIVERS: [(&str, &str); 2] = [("driver-12", "cuda-compat=12.9.1"), ("driver-13", "cuda-compat=13.2.0")];
const UNZIP: &str = "import sys, zipfile; _, wheel, to, *parts = sys.argv; wheel = zipfile.ZipFile(wheel); \
                     wheel.extractall(to, [name for name in wheel.namelist() if any(p in name for p in parts)])";

/// A folder with one link for each release. The newest come with the tests' PyTorch.
pub fn libraries(shell: &Shell) -> Result<PathBuf> {
    let root = shell.create_dir(tools::cache()?.join("cuda"))?;
    let python = python::interpreter(shell, "3.11")?;
    for (name, requirement, parts) in WHEELS {
        let (folder, inside) =
            (root.join(requirement), if name.starts_with("torch") { "torch" } else { "nvidia/cuda_runtime" });
        if !folder.exists() {
            let (download, unpacked) = (shell.create_temp_dir()?, root.join("partial"));
            let download = download.path();
            cmd!(
                shell,
                "{python} -m pip download --quiet --no-deps --only-binary :all: -d {download} {requirement}"
            )
            .run()?;
            let wheel = shell.read_dir(download)?.pop().context("pip has left no wheel")?;
            shell.remove_path(&unpacked)?;
            cmd!(shell, "{python} -c {UNZIP} {wheel} {unpacked} {parts...}").quiet().run()?;
            std::fs::rename(unpacked, &folder)?;
        }
        link(&folder.join(inside), &root.join(name))?;
    }
    for (name, package) in DRIVERS {
        let prefix = root.join(package.replace('=', "-"));
        if !prefix.join("cuda-compat/libcuda.so.1").exists() {
            tools::conda_package(shell, &prefix, package)?;
        }
        link(&prefix.join("cuda-compat"), &root.join(name))?;
    }
    let packages = tools::cache()?.join("venv-ml/lib/python3.11/site-packages");
    link(&packages.join("nvidia/cu13"), &root.join("cuda-13"))?;
    link(&packages.join("torch"), &root.join("torch-2"))?;
    Ok(root)
}

fn link(target: &Path, link: &Path) -> Result<()> {
    if std::fs::read_link(link).ok().as_deref() != Some(target) {
        let _ = std::fs::remove_file(link);
        std::os::unix::fs::symlink(target, link)?;
    }
    Ok(())
}
