//! Starts the command of `memtrace run`, as the user who called sudo.

use std::ffi::{CString, OsString};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};

use anyhow::{Result, anyhow};
use nix::unistd::{Gid, Uid, User, getgrouplist, setgid, setgroups, setuid};

/// The user and group that called sudo.
pub fn caller() -> Option<(Uid, Gid)> {
    let id = |name| std::env::var(name).ok()?.parse().ok();
    let caller = (Uid::from_raw(id("SUDO_UID")?), Gid::from_raw(id("SUDO_GID")?));
    Uid::effective().is_root().then_some(caller)
}

pub fn spawn(words: &[OsString]) -> Result<Child> {
    let mut command = Command::new(&words[0]);
    command.args(&words[1..]);
    if let Some((uid, gid)) = caller() {
        let mut groups = vec![gid];
        if let Ok(Some(user)) = User::from_uid(uid) {
            groups = getgrouplist(&CString::new(user.name.as_str())?, gid).unwrap_or(groups);
            command.env("HOME", &user.dir).env("USER", &user.name).env("LOGNAME", &user.name);
        }
        let drop_root =
            move || Ok(setgroups(&groups).and_then(|()| setgid(gid)).and_then(|()| setuid(uid))?);
        // SAFETY: the closure only makes syscalls, and allocates nothing.
        unsafe { command.pre_exec(drop_root) };
    }
    command.spawn().map_err(|error| {
        anyhow!(
            "cannot start {}: {error}; give its full path, since sudo has its own PATH",
            words[0].display()
        )
    })
}

/// As a shell reports it.
pub fn exit_code(status: ExitStatus) -> u8 {
    status.code().or(status.signal().map(|signal| 128 + signal)).unwrap_or(1) as u8
}
