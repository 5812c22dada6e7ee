//! The post-mortem of a kill by the kernel's OOM killer.

use schemars::JsonSchema;
use serde::Serialize;

use super::finding::Place;
use super::{fold, job, recent, words};
use crate::series::{
    Cause, Diagnosis, Frame, Frames, Kill, LastBlocks, Level, LimitSource, MemoryKind, Observation,
    last_moments,
};
use crate::verdicts::{self, Judgement, Outcome};

const MOST_SITES: usize = 8;

#[derive(Serialize, JsonSchema)]
pub struct OomKill {
    pub cause: Cause,
    pub step: u64,
    pub seconds: f64,
    /// The PIDs of those that the kernel killed.
    pub victims: Vec<u32>,
    /// Null if the job died before its first reading.
    pub limit: Option<KillLimit>,
    /// What the job held, of what the kernel cannot drop. An estimate, like each process's share.
    pub bytes: u64,
    /// The largest first.
    pub processes: Vec<ProcessShare>,
    /// The job's floor before its last moments.
    pub before_bytes: u64,
    /// How fast that floor had risen in the later half of the watch.
    pub bytes_per_hour: f64,
    /// What the findings that needed action had gained.
    pub leaked_bytes: u64,
    /// The largest of those, in words.
    pub finding: Option<String>,
    /// The line to blame, by the cause.
    pub site: Option<String>,
    /// The job's lowest bytes in up to 32 windows of the watch.
    pub floors: Vec<u64>,
    /// The length of the last moments.
    pub last_seconds: f64,
    /// What was asked for in them and not released, the largest first.
    pub last_allocations: Vec<LastAllocation>,
}

#[derive(Serialize, JsonSchema)]
pub struct KillLimit {
    pub source: LimitSource,
    pub bytes: u64,
}

#[derive(Serialize, JsonSchema)]
pub struct ProcessShare {
    pub pid: u32,
    pub name: String,
    pub command: String,
    pub rank: Option<u32>,
    pub bytes: u64,
    pub killed: bool,
}

#[derive(Serialize, JsonSchema)]
pub struct LastAllocation {
    pub site: Option<String>,
    pub memory: MemoryKind,
    pub pids: Vec<u32>,
    /// As asked for. Not all of it need have been written to.
    pub bytes: u64,
    pub blocks: u64,
    pub frames: Vec<Frame>,
}

/// From a snapshot that was taken just after the kill.
pub fn diagnose(observation: &Observation, kill: &Kill) -> Diagnosis {
    // The verdicts leave the shutdown of a job out, and so what the kill has freed.
    let mut ended = observation.clone();
    for process in &mut ended.processes {
        process.until = process.until.or(Some(observation.seconds));
    }
    let diagnose = |judgements: Option<Vec<Judgement>>| {
        let judgements = judgements.unwrap_or_default();
        let (diagnosis, largest) = verdicts::diagnose(&ended, &judgements, kill);
        let finding = largest.and_then(|it| {
            let (Outcome::Verdict(verdict), site) = (it.outcome, fold::site(it.frames)) else { return None };
            Some((words::title(verdict, site.as_deref(), Place::new(it.memory, None)), site))
        });
        Diagnosis { finding, ..diagnosis }
    };
    let whole = diagnose(verdicts::judge(&ended).judgements);
    let parts = recent::parts(&ended).filter(|_| whole.cause != Cause::Leak);
    let leak =
        parts.map(|part| diagnose(verdicts::judge(&part).judgements)).find(|it| it.cause == Cause::Leak);
    leak.unwrap_or(whole)
}

impl OomKill {
    pub fn new(kill: &Kill) -> Self {
        let Diagnosis { cause, before_bytes, bytes_an_hour, leaked_bytes, finding, floors } =
            kill.diagnosis.clone();
        let processes = kill.shares.iter().map(|share| ProcessShare {
            pid: share.process.pid,
            name: job::name(&share.process),
            command: share.process.command.clone(),
            rank: share.process.rank,
            bytes: share.bytes,
            killed: share.is_victim,
        });
        let (last_allocations, (finding, leak_site)) = (by_site(&kill.last_blocks), finding.unzip());
        let spike = kill.bytes().saturating_sub(before_bytes);
        let site = match cause {
            Cause::Leak => leak_site.flatten(),
            Cause::Spike => {
                last_allocations.first().filter(|it| it.bytes >= spike / 4).and_then(|it| it.site.clone())
            }
            Cause::Outside | Cause::Unknown => None,
        };
        Self {
            cause,
            step: kill.moment.step,
            seconds: kill.moment.seconds,
            victims: kill.shares.iter().filter(|share| share.is_victim).map(|it| it.process.pid).collect(),
            limit: kill.limit.map(|limit| KillLimit { source: limit.source, bytes: limit.bytes }),
            bytes: kill.bytes(),
            processes: processes.collect(),
            before_bytes,
            bytes_per_hour: bytes_an_hour,
            leaked_bytes,
            finding,
            site,
            floors,
            last_seconds: last_moments(kill.moment.seconds),
            last_allocations,
        }
    }
}

/// Each with the frames of its largest stack.
fn by_site(last_blocks: &[LastBlocks<Frames>]) -> Vec<LastAllocation> {
    let mut sites: Vec<(_, LastAllocation)> = Vec::new();
    for &LastBlocks { ref stack, pid, memory, held: Level { bytes, blocks } } in last_blocks {
        let key = (memory, verdicts::site_key(stack));
        match sites.iter_mut().find(|(known, _)| *known == key) {
            Some((_, site)) => {
                (site.bytes, site.blocks) =
                    (site.bytes.saturating_add(bytes), site.blocks.saturating_add(blocks));
                site.pids.extend((!site.pids.contains(&pid)).then_some(pid));
            }
            None => {
                let (site, frames) = (fold::site(stack), fold::owned(stack));
                sites.push((key, LastAllocation { site, memory, pids: vec![pid], bytes, blocks, frames }));
            }
        }
    }
    sites.sort_by_key(|(_, site)| std::cmp::Reverse(site.bytes));
    sites.into_iter().take(MOST_SITES).map(|(_, site)| site).collect()
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

    use super::*;
    use crate::report::{Report, html, text};
    use crate::series::{Gauge, Share};
    use crate::verdicts::synthetic::Watch;

    /// A job whose limit is 8 GB, of which others use 1, and which holds `at_kill` after 2,000 steps.
    fn killed(leak_a_step: f64, rest_at: impl Fn(f64) -> f64, at_kill: f64) -> Observation {
        let mut watch = Watch::new(2000);
        watch.add(7, 1000, |step| leak_a_step * step);
        watch.keep_ledger(|step| {
            vec![(Gauge::LiveHeap, leak_a_step * step), (Gauge::Mappings, rest_at(step))]
        });
        let mut observation = watch.observation;
        observation.processes[0].until = Some(observation.seconds);
        let last = observation.ledger.recent.back().unwrap();
        let stack: Frames = [Arc::new(Frame::python("sync", "/job/train.py", Some(9)))].into();
        let mut kill = Kill {
            moment: last.moment,
            limit: last.limit,
            last_read_bytes: last.account[Gauge::Unreclaimable] as u64,
            shares: vec![Share {
                process: observation.processes[0].clone(),
                bytes: at_kill as u64,
                is_victim: true,
            }],
            last_blocks: vec![LastBlocks {
                stack,
                pid: 4242,
                memory: MemoryKind::Heap,
                held: Level::block(4 << 30),
            }],
            diagnosis: Diagnosis::default(),
        };
        kill.diagnosis = diagnose(&observation, &kill);
        Observation { kills: vec![kill], ..observation }
    }

    fn verdict(observation: &Observation) -> (Cause, Option<String>) {
        let kill = OomKill::new(&observation.kills[0]);
        (kill.cause, kill.site)
    }

    #[test]
    fn each_story_gets_its_cause() {
        let (leak, spike) =
            ((Cause::Leak, Some("train.py:7".into())), (Cause::Spike, Some("train.py:9".into())));
        let syncs = |step: f64| 2.5e9 + if step % 400.0 == 200.0 { 4e9 } else { 0.0 };
        let warms_up = |step: f64| 3e9 * (step / 500.0).min(1.0);
        let jumps = |step: f64| if step > 1200.0 { 6e9 } else { 1e9 };
        assert_eq!(verdict(&killed(3e6, |_| 1e9, 7e9)), leak);
        assert_eq!(verdict(&killed(0.0, |_| 3e9, 7e9)), spike);
        assert_eq!(verdict(&killed(0.0, warms_up, 7e9)), spike);
        assert_eq!(verdict(&killed(5e3, |_| 3e9, 7e9)), spike, "a tiny leak is not to blame");
        assert_eq!(verdict(&killed(3e5, syncs, 7e9)), leak, "the spike has fitted before");
        assert_eq!(verdict(&killed(0.0, |_| 2e9, 2e9)), (Cause::Outside, None));
        assert_eq!(verdict(&killed(0.0, jumps, 7e9)), (Cause::Unknown, None));
    }

    #[test]
    fn a_post_mortem_survives_its_recording_and_leads_every_format() {
        let (observation, folder) = (killed(0.0, |_| 3e9, 7e9), tempfile::tempdir().unwrap());
        let path = folder.path().join("job.db");
        crate::recording::Writer::create(&path, None).unwrap().write(&observation).unwrap();
        let report = Report::new(&crate::recording::read(&path).unwrap(), None);
        assert_eq!(report.json().unwrap(), Report::new(&observation, None).json().unwrap());
        assert!(
            html::render(&report).unwrap().contains("<h1>Killed for want of memory. A spike on a plateau")
        );
        insta::assert_snapshot!(text::render(&report, text::Options::default()), @r"
        OOM KILL  the kernel killed main (pid 4242) after 100 s and 2000 steps, at its cgroup's 8 GB
          A spike on a plateau, not a leak: the job was level at 3 GB, and then took 4 GB more at train.py:9.
          Before it: 3 GB ▁▁▁▁▁▁▁▁▁▁▁▁▁▁▁▁ to 3 GB, lately +0 B an hour.
              7 GB 100% in main (pid 4242), killed
          In the last 25 s: 4.3 GB in 1 piece, heap
          train.py:9 in sync
        ");
    }
}
