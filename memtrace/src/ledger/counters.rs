//! What the kernel counts for one process.

use std::os::unix::fs::MetadataExt;

use nix::sys::statfs::{TMPFS_MAGIC, statfs};
use procfs::process::{MemoryMap, Process};
use rustc_hash::FxHashSet;

use crate::series::Counters;
use crate::target::Pid;

const MOST_READINGS: usize = 3;
/// The kernel's running count of resident bytes lags by about this much.
const COUNT_LAG: u64 = 1 << 20;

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
    let text = |name: &str| {
        Some(String::from_utf8_lossy(&std::fs::read(format!("/proc/{pid}/{name}")).ok()?).into_owned())
    };
    let (status, rollup) = status_and_rollup(text)?;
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

/// Some kernels, such as 6.1, leave a mapping out of the sums each time that they yield its lock to the job.
/// So sums that fall short of the running count are read again, until they meet it or repeat themselves.
fn status_and_rollup(mut text: impl FnMut(&str) -> Option<String>) -> Option<(String, String)> {
    let mut status = text("status")?;
    let mut short: Vec<(u64, String)> = Vec::new();
    while short.len() < MOST_READINGS {
        let (before, rollup) = (field(&status, "VmRSS"), text("smaps_rollup")?);
        status = text("status")?;
        let (counted, summed) = (before.min(field(&status, "VmRSS"))?, field(&rollup, "Rss")?);
        let repeats = short.iter().map(|it| it.0).max().is_some_and(|most| most.abs_diff(summed) < COUNT_LAG);
        if summed + COUNT_LAG >= counted || repeats {
            return Some((status, rollup));
        }
        short.push((summed, rollup));
    }
    Some((status, short.into_iter().max()?.1))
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sums_that_lack_a_mapping_are_read_again() {
        // The megabytes in each reading of a process of 40, the one that is taken, and how many are read.
        let cases = [
            ([40, 0, 0], 40, 1),
            ([32, 40, 0], 40, 2),
            ([30, 30, 0], 30, 2),
            ([32, 8, 20], 32, 3),
            ([32, 8, 8], 32, 3),
        ];
        for (readings, taken, count) in cases {
            let mut unread = readings.iter();
            let texts = status_and_rollup(|name| match name {
                "status" => Some(format!("VmRSS: {} kB", 40 << 10)),
                _ => Some(format!("Rss: {} kB", unread.next()? << 10)),
            });
            assert_eq!((field(&texts.unwrap().1, "Rss"), 3 - unread.len()), (Some(taken << 20), count));
        }
    }
}
