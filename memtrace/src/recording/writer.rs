//! Brings a recording up to date, in one transaction that writes only what has changed.
//!
//! It uses SQLite's rollback journal. Unlike a write-ahead log, that leaves one whole file between
//! writes, and works for a reader on another host of a network file system.

use std::collections::{BTreeMap, HashMap};
use std::fs::Permissions;
use std::io::ErrorKind;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, anyhow, bail, ensure};
use rusqlite::config::DbConfig;
use rusqlite::{Connection, ErrorCode, OpenFlags, Transaction, TransactionBehavior, params};
use rustc_hash::FxHashMap;
use serde_plain::to_string as name_of;

use super::parts::{self, Key, Part};
use super::samples::{self, CHUNK_LENGTH};
use super::{APPLICATION_ID, SCHEMA, VERSION, crc, journal_of};
use crate::series::{Change, Event, Frame, Frames, Observation};

/// How long a write waits for readers, while the watch goes on and at its end.
const PATIENCE: Duration = Duration::from_secs(2);
const LAST_PATIENCE: Duration = Duration::from_secs(15);

/// What a writer that was killed may have left behind.
pub const DRAFT_PREFIX: &str = ".memtrace";
pub const DRAFT_EXTENSION: &str = "draft";

pub struct Writer {
    pub path: PathBuf,
    connection: Connection,
    frames: FrameTable,
    /// What the file holds.
    parts: BTreeMap<Key, Part>,
    written_frames: usize,
    written_events: usize,
}

#[derive(Debug, PartialEq, Eq)]
pub enum Written {
    Yes,
    /// A reader holds the file. The next write makes up for this one.
    NotYet,
}

#[derive(Default)]
struct FrameTable {
    all: Vec<Arc<Frame>>,
    ids: HashMap<Arc<Frame>, u32>,
    /// By the address of a stack, which its clone here keeps from being used again.
    stacks: FxHashMap<usize, (Frames, Vec<u32>)>,
}

impl FrameTable {
    fn ids_of(&mut self, frames: &Frames) -> Vec<u32> {
        let mut id_of = |frame: &Arc<Frame>| {
            *self.ids.entry(frame.clone()).or_insert_with(|| {
                self.all.push(frame.clone());
                self.all.len() as u32 - 1
            })
        };
        let known = self.stacks.entry(frames.as_ptr().addr());
        known.or_insert_with(|| (frames.clone(), frames.iter().map(&mut id_of).collect())).1.clone()
    }
}

impl Writer {
    /// The file appears whole or not at all, and never takes the place of another. `owner` is a user and a group.
    pub fn create(path: &Path, owner: Option<(u32, u32)>) -> Result<Self> {
        let connection = create_file(path, 0o666, owner).map_err(|error| match error.downcast_ref::<std::io::Error>() {
            Some(error) if error.kind() == ErrorKind::AlreadyExists => anyhow!(
                "{} exists, and a recording never overwrites a file; remove it, or give --record another name",
                path.display()
            ),
            _ => anyhow!(
                "cannot record to {}: {}; give --record a new file in a writable folder with free space",
                path.display(),
                // tempfile adds the path of the draft.
                error.to_string().split(" at path ").next().unwrap_or_default()
            ),
        })?;
        Ok(Self::new(path, connection))
    }

    fn new(path: &Path, connection: Connection) -> Self {
        let (frames, parts) = Default::default();
        Self { path: path.to_owned(), connection, frames, parts, written_frames: 0, written_events: 0 }
    }

    /// A file that only `user` and root may read. It takes the place of one of that name when it is whole.
    pub fn replace(path: &Path, user: u32, observation: &Observation) -> Result<Self> {
        let draft = tempfile::TempPath::try_from_path(path.with_extension(DRAFT_EXTENSION))?;
        let _ = std::fs::remove_file(&draft);
        let mut writer = Self::new(path, create_file(&draft, 0o400, Some((user, 0)))?);
        writer.connection.execute_batch("PRAGMA journal_mode = OFF")?;
        ensure!(writer.write(observation)? == Written::Yes, "another program has locked it");
        let _ = std::fs::remove_file(journal_of(path));
        draft.persist(path).map_err(|error| error.error)?;
        // SQLite names a journal after the path that it opened.
        writer.connection = Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?;
        // Its owner can change the schema, and must not get root to run it.
        writer.connection.set_db_config(DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)?;
        writer.connection.execute_batch("PRAGMA trusted_schema = OFF; PRAGMA cell_size_check = ON;")?;
        Ok(writer)
    }

    /// After an error the file holds what it did before.
    pub fn write(&mut self, observation: &Observation) -> Result<Written> {
        let parts = parts::split(observation, |frames| self.frames.ids_of(frames))?;
        self.connection.busy_timeout(if observation.is_finished { LAST_PATIENCE } else { PATIENCE })?;
        match self.commit(&parts, &observation.events) {
            Err(error) if is_busy(&error) && !observation.is_finished => return Ok(Written::NotYet),
            outcome => outcome?,
        }
        (self.parts, self.written_frames, self.written_events) =
            (parts, self.frames.all.len(), observation.events.len());
        Ok(Written::Yes)
    }

    fn commit(&mut self, parts: &BTreeMap<Key, Part>, events: &[Event]) -> Result<()> {
        let transaction = self.connection.transaction_with_behavior(TransactionBehavior::Exclusive)?;
        for (id, frame) in (0u32..).zip(&self.frames.all).skip(self.written_frames) {
            let Frame { function, module, file, line, language, offset, source, origin } = &**frame;
            let (language, offset, origin) =
                (name_of(language)?, offset.map(u64::cast_signed), name_of(origin)?);
            (transaction.prepare_cached("INSERT INTO frames VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)")?)
                .execute(params![id, function, module, file, line, language, offset, source, origin])?;
        }
        for Event { step, seconds, kind, text } in events.iter().skip(self.written_events) {
            let values = params![step.cast_signed(), seconds, kind, text];
            transaction.execute("INSERT INTO events VALUES (NULL, ?, ?, ?, ?)", values)?;
        }
        let nothing = Part::default();
        for (key, old) in self.parts.iter().filter(|(key, _)| !parts.contains_key(key)) {
            update(&transaction, key, old, &nothing)?;
        }
        for (key, new) in parts {
            update(&transaction, key, self.parts.get(key).unwrap_or(&nothing), new)?;
        }
        Ok(transaction.commit()?)
    }

    /// For a watch that has failed to begin.
    pub fn remove_if_empty(self) {
        if self.parts.is_empty() {
            let _ = std::fs::remove_file(&self.path);
        }
    }
}

fn is_busy(error: &anyhow::Error) -> bool {
    error.downcast_ref().and_then(rusqlite::Error::sqlite_error_code) == Some(ErrorCode::DatabaseBusy)
}

fn create_file(path: &Path, mode: u32, owner: Option<(u32, u32)>) -> Result<Connection> {
    if path.symlink_metadata().is_ok() {
        bail!(std::io::Error::from(ErrorKind::AlreadyExists));
    }
    // An absolute path cannot be one of SQLite's special names.
    let path = std::path::absolute(path)?;
    let mut builder = tempfile::Builder::new();
    let draft = builder.prefix(DRAFT_PREFIX).permissions(Permissions::from_mode(mode));
    let draft = draft.tempfile_in(path.parent().unwrap_or(&path))?;
    if let Some((user, group)) = owner {
        // Some file systems have no owners.
        let _ = std::os::unix::fs::fchown(draft.as_file(), Some(user), Some(group));
    }
    let id = i32::from_be_bytes(APPLICATION_ID);
    Connection::open(draft.path())?.execute_batch(&format!(
        "PRAGMA journal_mode = OFF; BEGIN; PRAGMA application_id = {id}; PRAGMA user_version = {VERSION}; {SCHEMA} COMMIT;"
    ))?;
    // SQLite would play the journal of an earlier file of this name back into the new one.
    let _ = std::fs::remove_file(journal_of(&path));
    draft.persist_noclobber(&path).map_err(|error| error.error)?;
    Ok(Connection::open_with_flags(path, OpenFlags::SQLITE_OPEN_READ_WRITE)?)
}

fn update(transaction: &Transaction, key: &Key, old: &Part, new: &Part) -> Result<()> {
    let (kind, Key { owner, position, .. }) = (name_of(&key.kind)?, key);
    if new.data.is_empty() {
        (transaction.prepare_cached("DELETE FROM parts WHERE (kind, owner, position) = (?, ?, ?)")?)
            .execute(params![kind, owner, position])?;
    } else if new.data != old.data {
        let upsert =
            "INSERT INTO parts VALUES (?, ?, ?, ?4, ?5) ON CONFLICT DO UPDATE SET crc = ?4, data = ?5";
        transaction.prepare_cached(upsert)?.execute(params![
            kind,
            owner,
            position,
            crc(&new.data),
            new.data
        ])?;
    }
    for series in 0..old.series.len().max(new.series.len()) {
        let [old, new] = [old, new].map(|part| part.series.get(series).map_or(&[][..], |changes| changes));
        let chunks = if std::ptr::eq(old, new) { 0 } else { old.len().max(new.len()).div_ceil(CHUNK_LENGTH) };
        for chunk in 0..chunks {
            let [old, new]: [Option<&[Change]>; 2] = [old, new].map(|it| it.chunks(CHUNK_LENGTH).nth(chunk));
            let (chunk, series) = (chunk as u32, series as u32);
            match new {
                _ if old == new => {}
                Some(changes) => {
                    let data = samples::encode(changes)?;
                    (transaction.prepare_cached("REPLACE INTO samples VALUES (?, ?, ?, ?, ?, ?, ?)")?)
                        .execute(params![chunk, kind, owner, position, series, crc(&data), data])?;
                }
                None => {
                    let delete =
                        "DELETE FROM samples WHERE (chunk, kind, owner, position, series) = (?, ?, ?, ?, ?)";
                    transaction
                        .prepare_cached(delete)?
                        .execute(params![chunk, kind, owner, position, series])?;
                }
            }
        }
    }
    Ok(())
}
