//! Reads the source files that a target names, with no more rights than the target has.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::fcntl::{OFlag, OpenHow, ResolveFlag, open, openat2};
use nix::sys::stat::Mode;
use nix::unistd::{Gid, Uid, setfsgid, setfsuid};

use super::Target;

const LARGEST_SOURCE: u64 = 8 << 20;

/// A process's view of the file system. It outlives the process.
pub struct FileView {
    root: OwnedFd,
    /// The mount namespace, and the root's device and inode.
    root_identity: (PathBuf, u64, u64),
    working_folder: PathBuf,
    user: u32,
    group: u32,
    groups: Vec<u32>,
}

impl PartialEq for FileView {
    fn eq(&self, other: &Self) -> bool {
        (&self.root_identity, &self.working_folder, self.user, self.group, &self.groups)
            == (&other.root_identity, &other.working_folder, other.user, other.group, &other.groups)
    }
}

impl FileView {
    pub fn of(target: &Target) -> Option<Self> {
        let status = target.proc.status().ok()?;
        let root = std::fs::metadata(target.path("root")).ok()?;
        Some(Self {
            root_identity: (std::fs::read_link(target.path("ns/mnt")).ok()?, root.dev(), root.ino()),
            root: open(target.path("root").as_str(), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty()).ok()?,
            working_folder: target.proc.cwd().unwrap_or_default(),
            user: status.fuid,
            group: status.fgid,
            groups: status.groups,
        })
    }

    /// The text of a regular file, if the target's user may read it.
    pub fn read(&self, path: &Path) -> Option<String> {
        // A thread of its own takes the borrowed identity with it when it ends.
        std::thread::scope(|scope| scope.spawn(|| self.read_as_user(path)).join().ok())?
    }

    fn read_as_user(&self, path: &Path) -> Option<String> {
        // SAFETY: the pointer and length are a live slice's. libc's wrapper would change every thread.
        let changed = unsafe { libc::syscall(libc::SYS_setgroups, self.groups.len(), self.groups.as_ptr()) };
        let (user, group) = (Uid::from_raw(self.user), Gid::from_raw(self.group));
        setfsgid(group);
        setfsuid(user);
        // These calls report failure only by the identity that a second call finds.
        if changed != 0 || setfsgid(group) != group || setfsuid(user) != user {
            return None;
        }
        let resolve = ResolveFlag::RESOLVE_IN_ROOT | ResolveFlag::RESOLVE_NO_MAGICLINKS;
        let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(resolve);
        let handle = File::from(openat2(&self.root, &self.working_folder.join(path), how).ok()?);
        let size = handle.metadata().ok().filter(|it| it.is_file() && it.len() <= LARGEST_SOURCE)?.len();
        let mut bytes = Vec::new();
        let file = File::open(format!("/proc/self/fd/{}", handle.as_raw_fd())).ok()?;
        file.take(size).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }
}
