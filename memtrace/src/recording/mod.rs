//! A watch as one SQLite file. `docs/recordings.md` describes the format.

mod parts;
mod reader;
mod samples;
mod soundness;
#[cfg(test)]
mod tests;
mod writer;

use std::io::Read;
use std::path::{Path, PathBuf};

pub use self::reader::{ReadError, read};
pub use self::writer::{DRAFT_EXTENSION, DRAFT_PREFIX, Writer, Written};

/// A change that an older memtrace would misread needs a new version, and a fixture in `tests/recordings`.
const VERSION: i32 = 1;
const APPLICATION_ID: [u8; 4] = *b"mtrc";
const SQLITE_MAGIC: &[u8] = b"SQLite format 3\0";
/// Where SQLite's header has the version and the application's id.
const VERSION_AT: usize = 60;
const APPLICATION_ID_AT: usize = 68;

const SCHEMA: &str = "
    CREATE TABLE frames (id INTEGER PRIMARY KEY, function TEXT, module TEXT, file TEXT, line INTEGER,
        language TEXT NOT NULL, offset INTEGER, source TEXT, origin TEXT NOT NULL);
    CREATE TABLE events (id INTEGER PRIMARY KEY, step INTEGER NOT NULL, seconds REAL NOT NULL,
        kind TEXT NOT NULL, text TEXT NOT NULL);
    CREATE TABLE parts (kind TEXT NOT NULL, owner INTEGER NOT NULL, position INTEGER NOT NULL,
        crc INTEGER NOT NULL, data BLOB NOT NULL, UNIQUE (kind, owner, position));
    CREATE TABLE samples (chunk INTEGER, kind TEXT, owner INTEGER, position INTEGER, series INTEGER,
        crc INTEGER NOT NULL, data BLOB NOT NULL, PRIMARY KEY (chunk, kind, owner, position, series)) WITHOUT ROWID;
";

/// The format version, if the file begins as a recording does.
fn version_of(header: &[u8]) -> Option<i32> {
    let word = |at: usize| header.get(at..)?.first_chunk::<4>().copied();
    let is_ours = header.starts_with(SQLITE_MAGIC) && word(APPLICATION_ID_AT)? == APPLICATION_ID;
    word(VERSION_AT).map(i32::from_be_bytes).filter(|_| is_ours)
}

fn header(path: &Path) -> std::io::Result<Vec<u8>> {
    let mut header = Vec::new();
    std::fs::File::open(path)?.take(100).read_to_end(&mut header)?;
    Ok(header)
}

pub fn is_recording(path: &Path) -> bool {
    path.is_file() && header(path).is_ok_and(|header| version_of(&header).is_some())
}

/// Where SQLite keeps what a write that is under way has replaced.
pub fn journal_of(path: &Path) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push("-journal");
    name.into()
}

fn crc(data: &[u8]) -> u32 {
    let mut crc = flate2::Crc::new();
    crc.update(data);
    crc.sum()
}
