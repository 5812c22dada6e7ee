//! Reads files, lines and inlined calls from DWARF, in a process of its own.
//!
//! DWARF can unpack to any size and nest to any depth. There the kernel bounds its time and memory,
//! and a crash costs only the lines.

use std::borrow::Cow;
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use anyhow::{Context, Result};
use gimli::{DwarfSections, EndianSlice, LittleEndian};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Gid, Uid, alarm, setgid, setgroups, setuid};
use object::read::elf::ElfFile64;
use object::{Object, ObjectSection};
use serde::{Deserialize, Serialize};

use crate::elf::Binary;

/// The name under which memtrace starts itself for this.
const PROGRAM_NAME: &str = "memtrace-read-dwarf";
const MOST_SECONDS: u32 = 30;
const MOST_BYTES: u64 = 1 << 30;
const LARGEST_ANSWER: u64 = 32 << 20;
const MOST_ADDRESSES: usize = 20_000;
const MOST_INLINED: usize = 64;
const LONGEST_TEXT: usize = 16 << 10;
const NOBODY: u32 = 65534;

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Call {
    /// Mangled.
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
}

/// For each address its calls, innermost first. There are none where the DWARF says nothing or is broken.
pub fn calls_at(binary: &Binary, addresses: &[u64]) -> Vec<Vec<Call>> {
    let mut calls = Vec::new();
    for some in addresses.chunks(MOST_ADDRESSES) {
        match ask(binary.file(), some) {
            Ok(answer) if answer.len() == some.len() => calls.extend(answer),
            answer => {
                log::debug!("no lines from {}: {:?}", binary.path, answer.err());
                break;
            }
        }
    }
    calls.resize(addresses.len(), Vec::new());
    calls
}

fn ask(file: &File, addresses: &[u64]) -> Result<Vec<Vec<Call>>> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0(PROGRAM_NAME).args(addresses.iter().map(u64::to_string)).env_clear();
    // The Ctrl-C that ends a watch must not reach it.
    command.process_group(0).stdin(file.try_clone()?).stdout(Stdio::piped()).stderr(Stdio::null());
    let (mut child, mut answer) = (command.spawn()?, Vec::new());
    let outcome = child.stdout.take().map(|output| output.take(LARGEST_ANSWER).read_to_end(&mut answer));
    let status = child.wait()?;
    outcome.transpose()?;
    serde_json::from_slice(&answer).context(status)
}

pub fn is_asked_for() -> bool {
    std::env::args_os().next().is_some_and(|name| name == PROGRAM_NAME)
}

/// The binary is its stdin, and the addresses are its arguments.
pub fn serve() -> Result<()> {
    let addresses = std::env::args().skip(1).map(|word| word.parse()).collect::<Result<Vec<u64>, _>>()?;
    alarm::set(MOST_SECONDS);
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    // This fails only where the limit is lower already.
    let _ = setrlimit(Resource::RLIMIT_DATA, MOST_BYTES, MOST_BYTES);
    // On a full node, the kernel must kill this and not the job.
    let _ = std::fs::write("/proc/self/oom_score_adj", "1000");
    // These fail only for one who is not root, or has no such user in its namespace.
    let _ = (setgroups(&[]), setgid(Gid::from_raw(NOBODY)), setuid(Uid::from_raw(NOBODY)));
    let binary = Binary::new(io::stdin().as_fd().try_clone_to_owned()?.into(), "");
    let calls = read(binary.context("stdin is no x86-64 ELF file")?.bytes(), &addresses)?;
    Ok(io::stdout().write_all(&serde_json::to_vec(&calls)?)?)
}

fn read(bytes: &[u8], addresses: &[u64]) -> Result<Vec<Vec<Call>>> {
    let elf = ElfFile64::<object::LittleEndian>::parse(bytes)?;
    let sections = DwarfSections::load(|id| match elf.section_by_name(id.name()) {
        // Those of variables are large, and of no use here.
        Some(section) if !id.name().starts_with(".debug_loc") => section.uncompressed_data(),
        _ => Ok(Cow::default()),
    })?;
    let context = addr2line::Context::from_dwarf(sections.borrow(|it| EndianSlice::new(it, LittleEndian)))?;
    let text = |text: &str| (text.len() <= LONGEST_TEXT).then(|| text.to_owned());
    let call = |function: Option<&str>, place: Option<addr2line::Location>| Call {
        function: function.and_then(text),
        file: place.as_ref().and_then(|place| text(place.file?)),
        line: place.and_then(|place| place.line),
    };
    let at = |address: &u64| -> Vec<Call> {
        let Ok(mut frames) = context.find_frames(*address).skip_all_loads() else {
            let place = context.find_location(*address).ok().flatten();
            return place.map(|place| call(None, Some(place))).into_iter().collect();
        };
        let frames = std::iter::from_fn(|| frames.next().ok()?).take(MOST_INLINED);
        frames
            .map(|it| call(it.function.as_ref().and_then(|it| it.raw_name().ok()).as_deref(), it.location))
            .collect()
    };
    Ok(addresses.iter().map(at).collect())
}
