//! The board in Prometheus's text format. `docs/monitor.md` lists the metrics.

use std::collections::BTreeMap;
use std::time::UNIX_EPOCH;

use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use serde::Serialize;

use super::board::{Figures, JobFigures};
use crate::report::units::inert;
use crate::series::{Cause, Device, Job};
use crate::verdicts::Verdict;

/// These bound the series of one job.
const MOST_LEAKS: usize = 32;
const MOST_RANKS: usize = 16;
const MOST_DEVICES: usize = 16;
const LONGEST_LABEL: usize = 200;

type Labels = Vec<(&'static str, String)>;

/// How samples with the same labels become one.
#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Counter,
    Sum,
    Lowest,
    Highest,
}

struct Family {
    name: &'static str,
    kind: Kind,
    help: &'static str,
}

macro_rules! families {
    ($($constant:ident: $name:literal, $kind:ident, $help:literal;)*) => {
        $(const $constant: Family = Family { name: $name, kind: Kind::$kind, help: $help };)*
    };
}

families! {
    MEMORY: "memtrace_job_memory_bytes", Sum, "What the job holds on the host. Pages that processes share count once.";
    RANK_MEMORY: "memtrace_rank_memory_bytes", Sum, "What a rank and its workers hold on the host.";
    GROWTH: "memtrace_job_growth_bytes_per_second", Sum, "How fast the job's floor has risen in the later half of the watch.";
    LIMIT: "memtrace_job_limit_bytes", Lowest, "The limit that the job will meet first.";
    LIMIT_USED: "memtrace_job_limit_used_bytes", Highest, "How much of that limit is used, without the cache that the kernel can drop.";
    TIME_LEFT: "memtrace_time_to_limit_seconds", Lowest, "When the job will fill its limit. Only while a finding is open.";
    CRAWLING: "memtrace_job_crawling", Highest, "Whether the job is at its limit and spends its time reclaiming or swapping.";
    OPEN: "memtrace_open_findings", Sum, "The findings that need action.";
    LEAK: "memtrace_leak_bytes_per_second", Sum, "The rate of each open leak.";
    STEPS: "memtrace_job_steps_total", Counter, "The job's steps since its watch began.";
    PROCESSES: "memtrace_job_processes", Sum, "The job's processes that are watched.";
    OVERHEAD: "memtrace_job_overhead_ratio", Highest, "The estimated share by which probes have slowed the job.";
    GPU_MEMORY: "memtrace_gpu_memory_bytes", Sum, "What a rank holds on a device.";
    GPU_CAPACITY: "memtrace_gpu_capacity_bytes", Lowest, "The size of a device.";
    GPU_TIME_LEFT: "memtrace_gpu_time_to_full_seconds", Lowest, "When a device will be full. Only while a finding is open.";
    JOB_GPU_OOMS: "memtrace_job_gpu_ooms_total", Counter, "The job's distinct requests for which CUDA had no memory.";
    LAST_KILL: "memtrace_job_last_oom_kill_timestamp_seconds", Highest, "When the kernel last killed a process of the job. It stays for 15 minutes.";
    KILLS: "memtrace_oom_kills_total", Counter, "The kernel's OOM kills in watched jobs.";
    GPU_OOMS: "memtrace_gpu_ooms_total", Counter, "Distinct requests of watched jobs for which CUDA had no memory.";
    JOBS: "memtrace_jobs", Sum, "The jobs that have been found.";
    BUDGET: "memtrace_budget_ratio", Sum, "The share by which the node's jobs may be slowed, all added up.";
    LOST_EVENTS: "memtrace_lost_events_total", Counter, "Events of the kernel's that found no room.";
    LOST_LINES: "memtrace_lost_log_lines_total", Counter, "Log lines that stderr did not take.";
    FAILURES: "memtrace_recording_failures_total", Counter, "Writes of recordings that failed, or that the cap on their size held back.";
    RECORDINGS: "memtrace_recordings", Sum, "The recordings in the state folder.";
    RECORDING_BYTES: "memtrace_recordings_bytes", Sum, "Their size.";
    MAP_ENTRIES: "memtrace_map_entries", Sum, "The entries of memtrace's maps in the kernel.";
    CONFIG: "memtrace_config_last_reload_successful", Sum, "Whether the settings were accepted when they were last read.";
    BUILD: "memtrace_build_info", Sum, "The version of memtrace.";
    CPU: "process_cpu_seconds_total", Counter, "The monitor's CPU time.";
    RESIDENT: "process_resident_memory_bytes", Sum, "The monitor's resident memory.";
    DESCRIPTORS: "process_open_fds", Sum, "The monitor's open descriptors.";
}

#[derive(Default)]
struct Page(BTreeMap<&'static str, (Family, BTreeMap<Labels, f64>)>);

pub fn render(figures: &Figures, lost_lines: u64) -> prometheus::Result<String> {
    let mut page = Page::default();
    figures.jobs.values().for_each(|job| page.job(job));
    page.node(figures, lost_lines);
    page.own_cost();
    page.encode()
}

fn word(value: impl Serialize) -> String {
    serde_plain::to_string(&value).unwrap_or_default()
}

fn of_job(job: &Job, more: &[(&'static str, String)]) -> Labels {
    let Job { id, user, namespace, pod, container, .. } = job.clone();
    let in_pod = [("namespace", namespace), ("pod", pod), ("container", container)];
    let in_pod = in_pod.map(|(name, value)| (name, value.unwrap_or_default()));
    [("job_id", id), ("user", user)].into_iter().chain(in_pod).chain(more.iter().cloned()).collect()
}

fn of_device(rank: Option<u32>, device: Option<Device>) -> [(&'static str, String); 2] {
    [("rank", word(rank)), ("device", word(device))]
}

impl Page {
    fn add(&mut self, family: Family, labels: Labels, value: f64) {
        let plain = |(name, text): (_, String)| (name, inert(&text).chars().take(LONGEST_LABEL).collect());
        let (kind, labels) = (family.kind, labels.into_iter().map(plain).collect());
        let (_, samples) = self.0.entry(family.name).or_insert((family, BTreeMap::new()));
        let merge = |known: &mut f64| match kind {
            Kind::Counter | Kind::Sum => *known += value,
            Kind::Lowest => *known = known.min(value),
            Kind::Highest => *known = known.max(value),
        };
        samples.entry(labels).and_modify(merge).or_insert(value);
    }

    fn job(&mut self, JobFigures { job, status, readings, prospects, looked_at }: &JobFigures) {
        // Looks can be a minute apart, and the job does not wait for them.
        let by_now = |left: f64| (left - looked_at.map_or(0.0, |it| it.elapsed().as_secs_f64())).max(0.0);
        let mut add = |family, more: &[(&'static str, String)], value: Option<f64>| {
            if let Some(value) = value {
                self.add(family, of_job(job, more), value);
            }
        };
        add(PROCESSES, &[], Some(status.processes as f64));
        add(OVERHEAD, &[], Some(status.overhead));
        add(STEPS, &[], readings.steps.map(|steps| steps as f64));
        add(GROWTH, &[], prospects.bytes_a_second);
        add(TIME_LEFT, &[], prospects.seconds_left.map(by_now));
        add(CRAWLING, &[], Some(prospects.is_crawling.into()));
        for (kind, bytes) in &readings.memory {
            add(MEMORY, &[("kind", word(kind))], Some(*bytes as f64));
        }
        for (rank, bytes) in readings.ranks.iter().take(MOST_RANKS) {
            add(RANK_MEMORY, &[("rank", word(rank))], Some(*bytes as f64));
        }
        if let Some((source, bytes, used)) = readings.limit {
            add(LIMIT, &[("source", word(source))], Some(bytes as f64));
            add(LIMIT_USED, &[("source", word(source))], Some(used as f64));
        }
        for verdict in Verdict::NEED_ACTION {
            let count = prospects.open.iter().filter(|it| it.verdict == verdict).count();
            add(OPEN, &[("verdict", word(verdict))], Some(count as f64));
        }
        let mut leaks: Vec<_> = prospects.open.iter().filter(|it| it.verdict == Verdict::Leak).collect();
        leaks.sort_by(|a, b| b.bytes_per_second.total_cmp(&a.bytes_per_second));
        for leak in leaks.into_iter().take(MOST_LEAKS) {
            let (site, memory) = (leak.site.clone().unwrap_or("unknown".into()), word(leak.place.memory));
            let [rank, device] = of_device(leak.rank, leak.place.device.flatten());
            add(LEAK, &[("site", site), ("memory", memory), rank, device], Some(leak.bytes_per_second));
        }
        for it in readings.devices.iter().take(MOST_DEVICES) {
            let [rank, device] = of_device(it.rank, it.device);
            for (kind, bytes) in &it.memory {
                add(GPU_MEMORY, &[rank.clone(), device.clone(), ("kind", word(kind))], Some(*bytes as f64));
            }
            add(GPU_CAPACITY, &[rank, device], it.capacity.map(|bytes| bytes as f64));
        }
        for (rank, device, seconds) in prospects.seconds_left_on_gpus.iter().take(MOST_DEVICES) {
            add(GPU_TIME_LEFT, &of_device(*rank, *device), Some(by_now(*seconds)));
        }
        let uses_gpu = !readings.devices.is_empty() || readings.gpu_refusals > 0;
        add(JOB_GPU_OOMS, &[], uses_gpu.then_some(readings.gpu_refusals as f64));
    }

    fn node(&mut self, figures: &Figures, lost_lines: u64) {
        for kill in &figures.last_kills {
            let labels = of_job(&kill.job, &[("cause", word(kill.cause)), ("site", word(&kill.site))]);
            self.add(
                LAST_KILL,
                labels,
                kill.time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64(),
            );
        }
        for (cause, count) in Cause::ALL.into_iter().zip(figures.kills) {
            self.add(KILLS, vec![("cause", word(cause))], count as f64);
        }
        let jobs = [
            ("watched", figures.jobs.len()),
            ("unreadable", figures.unreadable_jobs),
            ("skipped", figures.skipped_jobs),
        ];
        for (state, count) in jobs {
            self.add(JOBS, vec![("state", state.into())], count as f64);
        }
        for (map, entries) in &figures.map_entries {
            self.add(MAP_ENTRIES, vec![("map", word(map))], *entries as f64);
        }
        self.add(BUILD, vec![("version", env!("CARGO_PKG_VERSION").into())], 1.0);
        if let Some(budget) = figures.budget {
            self.add(BUDGET, Vec::new(), budget);
        }
        for (family, value) in [
            (GPU_OOMS, figures.gpu_refusals),
            (LOST_EVENTS, figures.lost_events),
            (LOST_LINES, lost_lines),
            (FAILURES, figures.recording_failures),
            (RECORDINGS, figures.usage.recordings as u64),
            (RECORDING_BYTES, figures.usage.bytes),
            (CONFIG, (!figures.is_config_rejected).into()),
        ] {
            self.add(family, Vec::new(), value as f64);
        }
    }

    fn own_cost(&mut self) {
        let Ok(us) = procfs::process::Process::myself() else { return };
        if let Ok(stat) = us.stat() {
            self.add(CPU, Vec::new(), (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64);
            self.add(RESIDENT, Vec::new(), (stat.rss * procfs::page_size()) as f64);
        }
        if let Ok(count) = us.fd_count() {
            self.add(DESCRIPTORS, Vec::new(), count as f64);
        }
    }

    /// A new registry for each scrape holds nothing of a job that has ended.
    fn encode(self) -> prometheus::Result<String> {
        let registry = Registry::new();
        for (Family { name, kind, help }, samples) in self.0.into_values() {
            let names: Vec<&str> = samples.keys().take(1).flatten().map(|(name, _)| *name).collect();
            let samples = samples
                .iter()
                .map(|(labels, value)| (labels.iter().map(|it| &it.1).collect::<Vec<_>>(), *value));
            if kind == Kind::Counter {
                let counters = CounterVec::new(Opts::new(name, help), &names)?;
                for (labels, value) in samples {
                    counters.get_metric_with_label_values(&labels)?.inc_by(value);
                }
                registry.register(Box::new(counters))?;
            } else {
                let gauges = GaugeVec::new(Opts::new(name, help), &names)?;
                for (labels, value) in samples {
                    gauges.get_metric_with_label_values(&labels)?.set(value);
                }
                registry.register(Box::new(gauges))?;
            }
        }
        TextEncoder::new().encode_to_string(&registry.gather())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::monitor::find::Key;
    use crate::report::{Bulletin, Prospects, Readings, Report};
    use crate::verdicts::synthetic::Watch;

    #[test]
    fn a_job_with_endless_leaks_ranks_and_names_has_few_series_of_one_line_each() {
        let mut watch = Watch::new(1000);
        (1..100).for_each(|line| _ = watch.add(line, 5000, |step| 5000.0 * step * f64::from(line)));
        let (report, mut bulletin) = (Report::new(&watch.observation, None), Bulletin::default());
        (0..2).for_each(|_| _ = bulletin.update(&report));
        let job = JobFigures {
            job: Job { user: "a\"} 1\nforged 2\x1b\\".repeat(100), ..Job::default() },
            readings: Readings { ranks: (0..500).map(|rank| (rank, 1)).collect(), ..Readings::default() },
            looked_at: None,
            prospects: Prospects::new(&report, &watch.observation, bulletin.open().cloned().collect()),
            ..JobFigures::default()
        };
        let figures =
            Figures { jobs: [(Key { name: String::new(), uid: 0 }, job)].into(), ..Figures::default() };
        let text = render(&figures, 0).unwrap();
        let of = |name: &str| text.lines().filter(|line| line.starts_with(name)).collect::<Vec<_>>();
        assert_eq!([of(LEAK.name).len(), of(RANK_MEMORY.name).len(), of("forged").len()], [32, 16, 0]);
        assert!(of(LEAK.name).iter().any(|line| line.contains(r#"site="train.py:99""#)));
        assert!(of(OPEN.name).iter().any(|line| line.ends_with(r#"verdict="leak"} 99"#)));
        assert!(text.lines().all(|line| line.len() < 500 && !line.contains('\x1b')));
    }
}
