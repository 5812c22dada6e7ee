//! The folder of recordings: their names, and the caps on their age and size.

use std::collections::BTreeSet;
use std::fs::{DirBuilder, File, Permissions, TryLockError};
use std::os::unix::fs::{DirBuilderExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock, Mutex};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use anyhow::{Result, anyhow, bail};
use regex::Regex;

use super::find::Key;
use crate::recording::{DRAFT_EXTENSION, DRAFT_PREFIX, journal_of};
use crate::sync::lock;

/// A job's key, the second at which its watch began, and the extension. Other files are never touched.
static NAME: LazyLock<Regex> = LazyLock::new(|| {
    Regex::new(r"^((?:slurm|pod|ranks|pid)-[0-9A-Za-z-]+-u[0-9]+)\.([0-9]+)\.([a-z]+)$")
        .expect("the pattern is right")
});

pub struct State {
    folder: PathBuf,
    _lock: File,
    in_use: Mutex<BTreeSet<PathBuf>>,
    is_full: AtomicBool,
}

/// Keeps a recording from being removed.
pub struct Claim {
    pub path: PathBuf,
    state: Arc<State>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub recordings: usize,
    pub bytes: u64,
}

struct Listed {
    path: PathBuf,
    stem: String,
    started_at: u64,
    extension: String,
}

impl State {
    pub fn open(folder: &Path) -> Result<Self> {
        let unusable = |error: std::io::Error| {
            // tempfile adds the path of its file.
            let cause = error.to_string().split(" at path ").next().unwrap_or_default().to_owned();
            anyhow!(
                "cannot keep recordings in {}: {cause}; give --state-dir a writable folder",
                folder.display()
            )
        };
        if !folder.exists() {
            DirBuilder::new().recursive(true).mode(0o755).create(folder).map_err(unusable)?;
            // Owners must reach their files, whatever the umask.
            std::fs::set_permissions(folder, Permissions::from_mode(0o755)).map_err(unusable)?;
        }
        let handle = File::open(folder.join(".")).map_err(unusable)?;
        // Some file systems have no locks.
        if let Err(TryLockError::WouldBlock) = handle.try_lock() {
            bail!("another monitor uses {}; stop it, or give --state-dir another folder", folder.display());
        }
        match tempfile::Builder::new().prefix(DRAFT_PREFIX).tempfile_in(folder) {
            // Room may come back, and until then the metrics work.
            Err(error) if error.kind() != std::io::ErrorKind::StorageFull => return Err(unusable(error)),
            _ => {}
        }
        let folder = std::path::absolute(folder).map_err(unusable)?;
        let state = Self { folder, _lock: handle, in_use: Mutex::default(), is_full: false.into() };
        state.remove_drafts();
        Ok(state)
    }

    fn entries(&self) -> impl Iterator<Item = (String, PathBuf)> {
        let entries = std::fs::read_dir(&self.folder).into_iter().flatten().flatten();
        let files = entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()));
        files.filter_map(|entry| Some((entry.file_name().into_string().ok()?, entry.path())))
    }

    fn files(&self, extension: &str) -> impl Iterator<Item = Listed> {
        let listed = self.entries().filter_map(|(name, path)| {
            let (_, [stem, started_at, extension]) = NAME.captures(&name)?.extract();
            Some(Listed {
                path,
                stem: stem.into(),
                started_at: started_at.parse().ok()?,
                extension: extension.into(),
            })
        });
        listed.filter(move |it| it.extension == extension)
    }

    fn remove_drafts(&self) {
        let is_early_draft =
            |name: &str| name.strip_prefix(DRAFT_PREFIX).is_some_and(|random| random.len() == 6);
        let early = self.entries().filter(|(name, _)| is_early_draft(name)).map(|(_, path)| path);
        early
            .chain(self.files(DRAFT_EXTENSION).map(|it| it.path))
            .for_each(|path| _ = std::fs::remove_file(path));
    }

    pub fn claim_latest(self: &Arc<Self>, key: &Key) -> Option<Claim> {
        let stem = stem_of(key);
        let latest = self.files("db").filter(|it| it.stem == stem).max_by_key(|it| it.started_at)?;
        Some(self.claim(latest.path))
    }

    pub fn claim_new(self: &Arc<Self>, key: &Key, now: SystemTime) -> Claim {
        let path = |second: u64| self.folder.join(format!("{}.{second}.db", stem_of(key)));
        let mut second = now.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs();
        while path(second).symlink_metadata().is_ok() {
            second += 1;
        }
        self.claim(path(second))
    }

    fn claim(self: &Arc<Self>, path: PathBuf) -> Claim {
        lock(&self.in_use).insert(path.clone());
        Claim { path, state: self.clone() }
    }

    /// Removes the recordings of ended jobs that are too old, and then the oldest until all fit.
    pub fn tidy(&self, now: SystemTime, max_age: Duration, max_size: u64) -> Usage {
        let mut files: Vec<(SystemTime, u64, PathBuf)> = (self.files("db"))
            .filter_map(|it| {
                let file = it.path.symlink_metadata().ok()?;
                Some((file.modified().ok()?, file.len(), it.path))
            })
            .collect();
        files.sort();
        let bytes = files.iter().fold(0u64, |sum, (_, bytes, _)| sum.saturating_add(*bytes));
        let mut usage = Usage { recordings: files.len(), bytes };
        for (written, bytes, path) in files {
            let must_go =
                usage.bytes > max_size || now.duration_since(written).is_ok_and(|age| age > max_age);
            if must_go && !lock(&self.in_use).contains(&path) && std::fs::remove_file(&path).is_ok() {
                let _ = std::fs::remove_file(journal_of(&path));
                usage = Usage { recordings: usage.recordings - 1, bytes: usage.bytes.saturating_sub(bytes) };
            }
        }
        self.is_full.store(usage.bytes > max_size, Ordering::Relaxed);
        usage
    }
}

fn stem_of(key: &Key) -> String {
    format!("{}-u{}", key.name, key.uid)
}

impl Claim {
    /// Whether the recordings of running jobs alone are above the cap.
    pub fn is_folder_full(&self) -> bool {
        self.state.is_full.load(Ordering::Relaxed)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        lock(&self.state.in_use).remove(&self.path);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DAY: Duration = Duration::from_hours(24);

    fn write(path: &Path, bytes: u64, at: SystemTime) {
        let file = File::create(path).unwrap();
        file.set_len(bytes).and_then(|()| file.set_modified(at)).unwrap();
    }

    fn key(job: u32) -> Key {
        Key { name: format!("slurm-{job}"), uid: 1000 }
    }

    #[test]
    fn thirty_days_of_jobs_stay_within_both_caps_and_spare_what_runs_or_is_foreign() {
        for (max_age, max_size, most) in [(14 * DAY, u64::MAX, 14 * 24 + 2), (14 * DAY, 50_000_000, 50)] {
            let folder = tempfile::tempdir().unwrap();
            let (state, mut now) = (Arc::new(State::open(folder.path()).unwrap()), UNIX_EPOCH + 20_000 * DAY);
            let (running, foreign) = (state.claim_new(&key(0), now), folder.path().join("notes.1.db"));
            [&running.path, &foreign].into_iter().for_each(|path| write(path, 1_000_000, now));
            let mut usage = Usage::default();
            for job in 1..=30 * 24 {
                now += DAY / 24;
                write(&state.claim_new(&key(job), now).path, 1_000_000, now);
                usage = state.tidy(now, max_age, max_size);
                assert!(usage.recordings <= most && usage.bytes <= max_size);
            }
            assert_eq!((usage.recordings, std::fs::read_dir(&folder).unwrap().count()), (most, most + 1));
            assert!(running.path.exists() && foreign.exists() && !running.is_folder_full());
            assert!(state.claim_latest(&key(30 * 24)).is_some() && state.claim_latest(&key(1)).is_none());
            state.tidy(now, max_age, 500_000);
            assert!(running.path.exists() && running.is_folder_full());
        }
    }

    #[test]
    fn a_folder_serves_one_monitor_and_a_name_one_watch() {
        let folder = tempfile::tempdir().unwrap();
        let draft = folder.path().join("pid-1-2-u0.3.draft");
        write(&draft, 1, UNIX_EPOCH);
        let state = Arc::new(State::open(folder.path()).unwrap());
        assert!(!draft.exists());
        assert!(State::open(folder.path()).err().unwrap().to_string().starts_with("another monitor uses"));
        let first = state.claim_new(&key(1), UNIX_EPOCH);
        write(&first.path, 1, UNIX_EPOCH);
        assert_ne!(state.claim_new(&key(1), UNIX_EPOCH).path, first.path);
    }
}
