//! The limit that a job will meet first: one of its cgroups', or the machine's memory.

use std::path::Path;

use procfs::process::Process;

use super::counters::field;
use crate::series::{Limit, LimitSource};
use crate::target::Pid;

/// The names that differ between cgroup v1 and v2.
struct Files {
    source: LimitSource,
    limits: &'static [&'static str],
    usage: &'static str,
    cache: [&'static str; 2],
}

const V1: Files = Files {
    source: LimitSource::CgroupV1,
    limits: &["memory.limit_in_bytes"],
    usage: "memory.usage_in_bytes",
    cache: ["total_active_file", "total_inactive_file"],
};
const V2: Files = Files {
    source: LimitSource::CgroupV2,
    limits: &["memory.max", "memory.high"],
    usage: "memory.current",
    cache: ["active_file", "inactive_file"],
};

pub fn read(pid: Pid) -> Option<Limit> {
    let machine = of_machine()?;
    let cgroups = of_cgroups(pid).unwrap_or_default();
    tightest(cgroups.into_iter().filter(|limit| limit.bytes < machine.bytes).chain([machine]))
}

fn tightest(limits: impl Iterator<Item = Limit>) -> Option<Limit> {
    limits.min_by_key(|limit| limit.bytes.saturating_sub(limit.used_bytes))
}

fn of_machine() -> Option<Limit> {
    let text = std::fs::read_to_string("/proc/meminfo").ok()?;
    let bytes = field(&text, "MemTotal")?;
    let used_bytes = bytes.saturating_sub(field(&text, "MemAvailable")?);
    let stalled_seconds = stalled_seconds(Path::new("/proc/pressure/memory"));
    Some(Limit {
        source: LimitSource::Machine,
        bytes,
        used_bytes,
        used_with_cache: used_bytes,
        stalled_seconds,
    })
}

fn of_cgroups(pid: Pid) -> Option<Vec<Limit>> {
    let groups = Process::new(pid as i32).ok()?.cgroups().ok()?;
    let mut limits = Vec::new();
    for mount in Process::myself().ok()?.mountinfo().ok()? {
        let (files, group) = match mount.fs_type.as_str() {
            "cgroup2" => (&V2, groups.0.iter().find(|group| group.hierarchy == 0)),
            "cgroup" if mount.super_options.contains_key("memory") => {
                (&V1, groups.0.iter().find(|group| group.controllers.iter().any(|name| name == "memory")))
            }
            _ => continue,
        };
        if let Some(inside) =
            group.and_then(|group| Path::new(&group.pathname).strip_prefix(&mount.root).ok())
        {
            limits.extend(along(&mount.mount_point, inside, files));
        }
    }
    Some(limits)
}

/// The limits of a cgroup and of those above it.
fn along(mount: &Path, group: &Path, files: &Files) -> Vec<Limit> {
    let of_folder = |folder: &Path| {
        let text = |name: &str| std::fs::read_to_string(folder.join(name)).ok();
        let number = |name: &str| text(name)?.trim().parse::<u64>().ok();
        let bytes = files.limits.iter().filter_map(|name| number(name)).min()?;
        let (used_with_cache, stat) = (number(files.usage)?, text("memory.stat")?);
        let used_bytes =
            used_with_cache.saturating_sub(files.cache.iter().filter_map(|name| field(&stat, name)).sum());
        let stalled_seconds = stalled_seconds(&folder.join("memory.pressure"));
        Some(Limit { source: files.source, bytes, used_bytes, used_with_cache, stalled_seconds })
    };
    group.ancestors().filter_map(|group| of_folder(&mount.join(group))).collect()
}

fn stalled_seconds(pressure: &Path) -> Option<f64> {
    let text = std::fs::read_to_string(pressure).ok()?;
    Some(text.lines().next()?.rsplit_once("total=")?.1.parse::<f64>().ok()? / 1e6)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Reads a test double of a cgroup file system.
    fn tightest_in(files: &Files, contents: &[(&str, &str)]) -> Option<(u64, u64, Option<f64>)> {
        let mount = tempfile::tempdir().unwrap();
        std::fs::create_dir_all(mount.path().join("job/step")).unwrap();
        contents.iter().for_each(|(name, text)| std::fs::write(mount.path().join(name), text).unwrap());
        let limit = tightest(along(mount.path(), Path::new("job/step"), files).into_iter())?;
        Some((limit.bytes, limit.used_bytes, limit.stalled_seconds))
    }

    #[test]
    fn a_v2_limit_may_sit_on_a_parent_and_cache_is_not_used_memory() {
        let contents = [
            ("job/step/memory.max", "max\n"),
            ("job/memory.max", "1000\n"),
            ("job/memory.high", "max\n"),
            ("job/memory.current", "900\n"),
            ("job/memory.stat", "anon 500\ninactive_file 300\nactive_file 50\n"),
            ("job/memory.pressure", "some avg10=0.00 avg60=0.00 avg300=0.00 total=2500000\n"),
        ];
        assert_eq!(tightest_in(&V2, &contents), Some((1000, 550, Some(2.5))));
        assert_eq!(tightest_in(&V2, &contents[..1]), None);
    }

    #[test]
    fn the_v1_limit_with_the_least_room_wins() {
        let contents = [
            ("job/step/memory.limit_in_bytes", "800\n"),
            ("job/step/memory.usage_in_bytes", "100\n"),
            ("job/step/memory.stat", "total_inactive_file 0\n"),
            ("job/memory.limit_in_bytes", "1000\n"),
            ("job/memory.usage_in_bytes", "900\n"),
            ("job/memory.stat", "inactive_file 7\ntotal_inactive_file 100\n"),
        ];
        assert_eq!(tightest_in(&V1, &contents), Some((1000, 800, None)));
    }
}
