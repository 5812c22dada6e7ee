//! Opens the files that a target names, with no more rights than the target has.

use std::fs::File;
use std::io::Read;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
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

    pub fn read_source(&self, path: &Path) -> Option<String> {
        let (file, mut bytes) = (self.open(path)?, Vec::new());
        let size = Some(file.metadata().ok()?.len()).filter(|size| *size <= LARGEST_SOURCE)?;
        file.take(size).read_to_end(&mut bytes).ok()?;
        Some(String::from_utf8_lossy(&bytes).into_owned())
    }

    /// A regular file, if the target's user may read it.
    pub fn open(&self, path: &Path) -> Option<File> {
        // A thread of its own takes the borrowed identity with it when it ends.
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, || self.open_as_user(path)).ok()?.join().ok()?
        })
    }

    fn open_as_user(&self, path: &Path) -> Option<File> {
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
        open_if_regular(openat2(&self.root, &self.working_folder.join(path), how).ok()?)
    }
}

/// `handle` is an `O_PATH` descriptor. Opening a FIFO would wait, and opening a device can have side effects.
pub(super) fn open_if_regular(handle: OwnedFd) -> Option<File> {
    let handle = Some(File::from(handle)).filter(|handle| handle.metadata().is_ok_and(|it| it.is_file()))?;
    // A lease on the file would hold the call up too.
    let path = format!("/proc/self/fd/{}", handle.as_raw_fd());
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path).ok()
}
