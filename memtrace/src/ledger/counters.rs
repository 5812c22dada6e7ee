//! What the kernel counts for one process.

use std::os::unix::fs::MetadataExt;

use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use procfs::process::{MemoryMap, Process};
use rustc_hash::FxHashSet;

use crate::series::Counters;
use crate::target::Pid;

/// The number after `name` in a file of such lines, in bytes if it is given in kB.
pub fn field(text: &str, name: &str) -> Option<u64> {
    text.lines().find_map(|line| {
        let mut words = line.split_whitespace();
        words.next().filter(|first| first.trim_end_matches(':') == name)?;
        let number: u64 = words.next()?.parse().ok()?;
        Some(if words.next() == Some("kB") { number << 10 } else { number })
    })
}

pub fn read(pid: Pid, maps: &[MemoryMap]) -> Option<Counters> {
    let (descriptors, unmapped_shared) = descriptors(pid, maps)?;
    let stat = Process::new(pid as i32).ok()?.stat().ok()?;
    let status = String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/status")).ok()?).into_owned();
    let rollup = std::fs::read_to_string(format!("/proc/{pid}/smaps_rollup")).ok()?;
    let summed = |name| field(&rollup, name);
    Some(Counters {
        rss: summed("Rss")?,
        pss: summed("Pss")?,
        uss: summed("Private_Clean")? + summed("Private_Dirty")?,
        anonymous: summed("Anonymous")?,
        file: field(&status, "RssFile")?,
        shared: field(&status, "RssShmem")?,
        swapped: summed("SwapPss")?,
        threads: stat.num_threads as u64,
        descriptors,
        pss_anonymous: summed("Pss_Anon")?,
        pss_file: summed("Pss_File")?,
        pss_shared: summed("Pss_Shmem")?,
        unmapped_shared,
        major_faults: stat.majflt,
    })
}

/// Their number, and the sizes by inode of the files in memory (`/dev/shm`, memfd) that are open but not mapped.
fn descriptors(pid: Pid, maps: &[MemoryMap]) -> Option<(u64, Vec<(u64, u64)>)> {
    let mapped: FxHashSet<u64> = maps.iter().map(|map| map.inode).collect();
    let (mut count, mut files) = (0, Vec::new());
    for entry in std::fs::read_dir(format!("/proc/{pid}/fd")).ok()?.flatten() {
        count += 1;
        // Only these are looked at, because a `stat` on a network file system can hang.
        let link = std::fs::read_link(entry.path()).unwrap_or_default();
        let may_be_in_memory = link.starts_with("/dev/shm") || link.to_string_lossy().starts_with("/memfd:");
        if may_be_in_memory
            && let Ok(file) = std::fs::metadata(entry.path())
            && !mapped.contains(&file.ino())
            && statfs(&entry.path()).is_ok_and(|system| system.filesystem_type() == TMPFS_MAGIC)
        {
            files.push((file.ino(), file.blocks() * 512));
        }
    }
    Some((count, files))
}
