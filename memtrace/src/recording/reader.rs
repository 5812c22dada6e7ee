//! Reads a recording, also one that is being written or whose writer was killed.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use rusqlite::{Connection, ErrorCode, OpenFlags, Row, Transaction};
use serde_plain::from_str as named;

use super::parts::{self, Key, Part};
use super::{SQLITE_MAGIC, VERSION, crc, header, journal_of, samples, soundness, version_of};
use crate::series::{Event, Frame, Observation};

/// How long to wait for a write that is under way.
const PATIENCE: Duration = Duration::from_secs(30);
/// Bounds what a damaged number can make the reader allocate.
const MOST_SERIES_A_PART: usize = 1 << 12;
const MAKE_ONE: &str = "`memtrace attach PID --record FILE` makes one";

#[derive(Debug, thiserror::Error)]
pub enum ReadError {
    #[error("cannot read {0}: {1}; give the path of a recording that you may read")]
    Unreadable(PathBuf, std::io::Error),
    #[error("{0} is not a regular file; save the recording to one, and give its path")]
    NoFile(PathBuf),
    #[error("{0} is empty, so it is no recording; {MAKE_ONE}")]
    Empty(PathBuf),
    #[error("{0} is {1}, not a recording; {MAKE_ONE}")]
    Foreign(PathBuf, &'static str),
    #[error(
        "{0} has format version {1}, and this memtrace reads only up to {VERSION}; install a newer memtrace"
    )]
    TooNew(PathBuf, i32),
    #[error(
        "{0} is cut short or damaged: {1}; copy it again from where it was recorded, with its -journal file if there is one"
    )]
    Damaged(PathBuf, String),
    #[error("{0} is locked by another program; close that, or report from a copy")]
    Locked(PathBuf),
}

pub fn read(path: &Path) -> Result<Observation, ReadError> {
    check_header(path)?;
    let has_journal = || journal_of(path).exists();
    let outcome = load(path).or_else(|error| match code(&error) {
        // A write that was cut off must be undone first, which takes the right to write.
        Some(ErrorCode::ReadOnly | ErrorCode::CannotOpen | ErrorCode::SystemIoFailure) if has_journal() => {
            load_copy(path)
        }
        _ => Err(error),
    });
    outcome.map_err(|error| match code(&error) {
        Some(ErrorCode::DatabaseBusy) => ReadError::Locked(path.to_owned()),
        Some(_) => ReadError::Damaged(path.to_owned(), error.to_string()),
        None => ReadError::Damaged(path.to_owned(), format!("{error:#}")),
    })
}

fn code(error: &anyhow::Error) -> Option<ErrorCode> {
    error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code)
}

fn check_header(path: &Path) -> Result<(), ReadError> {
    let unreadable = |error| ReadError::Unreadable(path.to_owned(), error);
    if !path.metadata().map_err(unreadable)?.is_file() {
        return Err(ReadError::NoFile(path.to_owned()));
    }
    let (header, path) = (header(path).map_err(unreadable)?, path.to_owned());
    let is_sqlite = header.iter().zip(SQLITE_MAGIC).all(|(byte, expected)| byte == expected);
    Err(match version_of(&header) {
        Some(version) if version > VERSION => ReadError::TooNew(path, version),
        Some(1..) => return Ok(()),
        _ if header.is_empty() => ReadError::Empty(path),
        Some(_) => ReadError::Damaged(path, "it has no format version".into()),
        None if is_sqlite && header.len() < 100 => {
            ReadError::Damaged(path, "it ends within its header".into())
        }
        None if is_sqlite => ReadError::Foreign(path, "another program's SQLite file"),
        None if header.starts_with(b"{") => ReadError::Foreign(path, "JSON"),
        None if header.starts_with(b"\x1f\x8b") => ReadError::Foreign(path, "a gzip file"),
        None => ReadError::Foreign(path, "some other kind of file"),
    })
}

fn load_copy(path: &Path) -> Result<Observation> {
    let folder = tempfile::tempdir()?;
    let copy = folder.path().join("recording");
    for (from, to) in [(journal_of(path), journal_of(&copy)), (path.to_owned(), copy.clone())] {
        // Unlike `fs::copy`, this leaves the copy writable.
        std::io::copy(&mut std::fs::File::open(from)?, &mut std::fs::File::create(to)?)?;
    }
    load(&copy)
}

fn load(path: &Path) -> Result<Observation> {
    // SQLite opens it for reading only where it may not write.
    let mut connection =
        Connection::open_with_flags(std::path::absolute(path)?, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
    connection.busy_timeout(PATIENCE)?;
    connection
        .execute_batch("PRAGMA query_only = ON; PRAGMA trusted_schema = OFF; PRAGMA cell_size_check = ON;")?;
    let transaction = connection.transaction()?;
    let count = |what: &str| transaction.query_row(&format!("SELECT {what}"), [], |row| row.get::<_, i64>(0));
    ensure!(
        count("count(*) FROM sqlite_schema WHERE type = 'view'")? == 0,
        "it has views in place of tables"
    );
    // SQLite takes the missing end of a last page for zeroes.
    let length = count("page_count * page_size FROM pragma_page_count, pragma_page_size")?;
    ensure!(path.metadata()?.len() >= length.cast_unsigned(), "its last page is incomplete");
    let frames = rows(&transaction, "frames ORDER BY id", frame)?;
    let events = rows(&transaction, "events ORDER BY id", event)?;
    let parts =
        rows(&transaction, "parts", |row| Ok((key(row)?, Part { data: data(row)?, series: Vec::new() })))?;
    let chunk = |row: &Row| Ok((key(row)?, row.get::<_, u32>("series")? as usize, data(row)?));
    let chunks = rows(&transaction, "samples ORDER BY chunk", chunk)?;
    // The writer waits for this.
    drop(transaction);

    let mut parts = BTreeMap::from_iter(parts);
    for (key, series, data) in chunks {
        let part =
            parts.get_mut(&key).filter(|_| series < MOST_SERIES_A_PART).context("a series has no owner")?;
        part.series.resize_with(part.series.len().max(series + 1), Arc::default);
        samples::decode(&data, Arc::make_mut(&mut part.series[series]))?;
    }
    let observation = Observation { events, ..parts::join(parts, &frames)? };
    soundness::check(&observation)?;
    Ok(observation)
}

fn rows<T>(transaction: &Transaction, table: &str, read: impl Fn(&Row) -> Result<T>) -> Result<Vec<T>> {
    transaction.prepare(&format!("SELECT * FROM {table}"))?.query_and_then([], read)?.collect()
}

fn key(row: &Row) -> Result<Key> {
    Ok(Key {
        kind: named(row.get_ref("kind")?.as_str()?)?,
        owner: row.get("owner")?,
        position: row.get("position")?,
    })
}

fn data(row: &Row) -> Result<Vec<u8>> {
    let data: Vec<u8> = row.get("data")?;
    ensure!(crc(&data) == row.get::<_, u32>("crc")?, "a checksum is wrong");
    Ok(data)
}

fn frame(row: &Row) -> Result<Arc<Frame>> {
    Ok(Arc::new(Frame {
        function: row.get("function")?,
        module: row.get("module")?,
        file: row.get("file")?,
        line: row.get("line")?,
        language: named(row.get_ref("language")?.as_str()?)?,
        offset: row.get::<_, Option<i64>>("offset")?.map(i64::cast_unsigned),
        source: row.get("source")?,
        origin: named(row.get_ref("origin")?.as_str()?)?,
    }))
}

fn event(row: &Row) -> Result<Event> {
    let step = row.get::<_, i64>("step")?.cast_unsigned();
    Ok(Event { step, seconds: row.get("seconds")?, kind: row.get("kind")?, text: row.get("text")? })
}
