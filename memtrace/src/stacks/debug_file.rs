//! Finds a stripped binary's separate debug file where gdb would, among the files that the job may read.

use std::ffi::CStr;
use std::path::{Path, PathBuf};

use crate::elf::Binary;
use crate::target::files::FileView;

const DEBUG_FOLDER: &str = "/usr/lib/debug";
/// A note's three numbers, and "GNU".
const NOTE_HEADER_BYTES: usize = 16;
const LONGEST_BUILD_ID: usize = 64;
const LONGEST_LINK: usize = 256;
const MOST_SUMMED_BYTES: usize = 1 << 30;

fn build_id(binary: &Binary) -> Option<&[u8]> {
    let id = binary.build_id_note.as_ref()?.get(NOTE_HEADER_BYTES..)?;
    (2..=LONGEST_BUILD_ID).contains(&id.len()).then_some(id)
}

/// A file's name and its CRC.
fn link(binary: &Binary) -> Option<(&str, u32)> {
    let (name, crc) = binary.debug_link.as_ref().filter(|it| it.len() <= LONGEST_LINK)?.split_last_chunk()?;
    Some((CStr::from_bytes_until_nul(name).ok()?.to_str().ok()?, u32::from_le_bytes(*crc)))
}

fn places(binary: &Binary) -> Vec<PathBuf> {
    let by_id = build_id(binary).map(|id| {
        let rest: String = id[1..].iter().map(|byte| format!("{byte:02x}")).collect();
        PathBuf::from(format!("{DEBUG_FOLDER}/.build-id/{:02x}/{rest}.debug", id[0]))
    });
    let by_link = link(binary).zip(Path::new(&binary.path).parent()).map(|((name, _), folder)| {
        let mirror = PathBuf::from(format!("{DEBUG_FOLDER}{}", folder.display()));
        [folder.to_owned(), folder.join(".debug"), mirror].map(|folder| folder.join(name))
    });
    by_id.into_iter().chain(by_link.into_iter().flatten()).collect()
}

/// One from another build would name the wrong lines.
fn belongs_to(candidate: &Binary, binary: &Binary) -> bool {
    let has_its_crc = |(_, expected)| {
        let mut crc = flate2::Crc::new();
        crc.update(&candidate.bytes()[..candidate.bytes().len().min(MOST_SUMMED_BYTES)]);
        crc.sum() == expected
    };
    match build_id(binary) {
        Some(id) => build_id(candidate) == Some(id),
        None => link(binary).is_some_and(has_its_crc),
    }
}

pub fn find(binary: &Binary, view: &FileView) -> Option<Binary> {
    let mut candidates =
        places(binary).into_iter().filter_map(|path| Binary::new(view.open(&path)?, &binary.path));
    // A link may have the binary's own name.
    candidates.find(|it| (it.has_dwarf || it.debug_link.is_none()) && belongs_to(it, binary))
}
