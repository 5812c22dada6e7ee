//! Generates the offsets of CPython's structures from each version's own headers.

use anyhow::{Result, ensure};
use xshell::{Shell, cmd};

use crate::{python, tools};

const COMMITTED: &str = "memtrace/src/stacks/python/layouts.rs";
const PREAMBLE: &str = "\
//! Generated from CPython's headers by `cargo xtask python-layouts`. Do not edit.

use super::layout::Offset::{Fixed, Published};
use super::layout::{FrameKind, Layout, Objects, Offset};

#[rustfmt::skip]
pub const LAYOUTS: &[Layout<Offset>] = &[
";

fn generate(shell: &Shell) -> Result<String> {
    let program = shell.create_dir(tools::target_folder(shell))?.join("python-layout");
    let mut text = PREAMBLE.to_owned();
    for version in python::VERSIONS {
        let python = python::interpreter(shell, version)?;
        let ask = "import sysconfig; print(sysconfig.get_path('include'))";
        let headers = cmd!(shell, "{python} -c {ask}").read()?;
        cmd!(shell, "cc -I{headers} -I{headers}/internal -o {program} xtask/python_layout.c")
            .quiet()
            .run()?;
        text += &(cmd!(shell, "{program}").read()? + "\n");
    }
    Ok(text + "];\n")
}

pub fn update(shell: &Shell) -> Result<()> {
    Ok(shell.write_file(COMMITTED, generate(shell)?)?)
}

pub fn check(shell: &Shell) -> Result<()> {
    ensure!(
        generate(shell)? == shell.read_file(COMMITTED)?,
        "{COMMITTED} does not match CPython's headers; run `cargo xtask python-layouts`"
    );
    Ok(())
}
