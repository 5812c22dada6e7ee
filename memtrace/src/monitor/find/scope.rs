//! Lists the processes among which the monitor may look. Nothing else in it names a process.

use std::path::{Path, PathBuf};

use anyhow::{Result, anyhow, ensure};
use procfs::process::{Process, Stat};

use crate::monitor::config::Confinement;
use crate::target::{KERNEL_THREAD, Pid, Target, TargetError, children_of};

pub enum Scope {
    Node,
    Under(Target),
    /// One cgroup's folder in each hierarchy that has it.
    Cgroups(Vec<PathBuf>),
}

#[derive(Clone)]
pub struct Sighting {
    pub pid: Pid,
    /// In clock ticks since the boot.
    pub born: u64,
    pub parent: Pid,
    /// It changes with an exec.
    pub name: String,
}

impl Scope {
    pub fn open(confinement: &Confinement) -> Result<Self> {
        Ok(match confinement {
            Confinement::None => Self::Node,
            Confinement::Under(pid) => Self::Under(Target::open(*pid).map_err(|error| match error {
                TargetError::Missing(_) | TargetError::Ended(_) => {
                    anyhow!("no running process has PID {pid}; give --under the PID of what starts the jobs")
                }
                error => error.into(),
            })?),
            Confinement::Cgroup(path) => Self::Cgroups(folders_of(path)?),
        })
    }

    /// Whether nothing can ever be in it again.
    pub fn is_gone(&self) -> bool {
        matches!(self, Self::Under(root) if root.has_ended())
    }

    /// Without memtrace and its children.
    pub fn list(&self) -> Vec<Sighting> {
        let stats: Vec<Stat> = match self {
            Self::Node => procfs::process::all_processes()
                .into_iter()
                .flatten()
                .filter_map(|it| it.ok()?.stat().ok())
                .collect(),
            Self::Under(root) => descendants(&root.proc),
            Self::Cgroups(folders) => {
                let mut pids = Vec::new();
                folders.iter().for_each(|folder| add_members(folder, &mut pids));
                pids.sort_unstable();
                pids.dedup();
                pids.into_iter().filter_map(|pid| Process::new(pid).ok()?.stat().ok()).collect()
            }
        };
        let us = std::process::id() as i32;
        let is_listed =
            |it: &Stat| it.pid != us && it.ppid != us && it.flags & KERNEL_THREAD == 0 && it.state != 'Z';
        let sighting = |it: Stat| Sighting {
            pid: it.pid as Pid,
            born: it.starttime,
            parent: it.ppid as Pid,
            name: it.comm,
        };
        stats.into_iter().filter(is_listed).map(sighting).collect()
    }
}

fn descendants(root: &Process) -> Vec<Stat> {
    let Ok(first) = root.stat() else { return Vec::new() };
    let with_parent = |parent: &Process| {
        let pid = parent.pid;
        children_of(parent).into_iter().map(move |child| (child, pid))
    };
    let (mut stats, mut waiting): (_, Vec<_>) = (vec![first], with_parent(root).collect());
    while let Some((pid, parent)) = waiting.pop() {
        // By now the PID may be a stranger's.
        if pid != std::process::id()
            && let Ok(process) = Process::new(pid as i32)
            && let Some(stat) = process.stat().ok().filter(|stat| stat.ppid == parent)
        {
            stats.push(stat);
            waiting.extend(with_parent(&process));
        }
    }
    stats
}

fn add_members(folder: &Path, pids: &mut Vec<i32>) {
    let members = std::fs::read_to_string(folder.join("cgroup.procs")).unwrap_or_default();
    // A process of another PID namespace stands there as 0.
    pids.extend(members.lines().filter_map(|pid| pid.parse::<i32>().ok()).filter(|pid| *pid > 0));
    let entries = std::fs::read_dir(folder).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())) {
        add_members(&entry.path(), pids);
    }
}

fn folders_of(path: &Path) -> Result<Vec<PathBuf>> {
    ensure!(!path.as_os_str().is_empty(), "the cgroup's path is empty; write / for all cgroups");
    let mounts = Process::myself()?.mountinfo()?.into_iter().filter(|it| it.fs_type.starts_with("cgroup"));
    let mounts: Vec<PathBuf> = mounts.map(|mount| mount.mount_point).collect();
    let is_cgroup = |folder: &PathBuf| folder.join("cgroup.procs").is_file();
    if let Ok(folder) = path.canonicalize()
        && mounts.iter().any(|mount| folder.starts_with(mount))
        && is_cgroup(&folder)
    {
        return Ok(vec![folder]);
    }
    let inside = path.strip_prefix("/").unwrap_or(path);
    let folders: Vec<PathBuf> = mounts.iter().map(|mount| mount.join(inside)).filter(is_cgroup).collect();
    ensure!(
        !folders.is_empty(),
        "there is no cgroup {}; give --cgroup a folder under /sys/fs/cgroup, or a path from /proc/PID/cgroup",
        path.display()
    );
    Ok(folders)
}
