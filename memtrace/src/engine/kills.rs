//! Notes what there is to know at the moment when the kernel kills a process for want of memory.

use rustc_hash::FxHashMap;

use super::Engine;
use super::traced::Traced;
use crate::blocks::Owner;
use crate::series::{
    Diagnosis, Gauge, Kill, LastBlocks, Level, MemoryKind, Moment, ObservedProcess, Share, last_moments,
};
use crate::target::Pid;

/// A kill is told after this long, so that the processes that die with its first victim are in it.
const SETTLE_SECONDS: f64 = 0.5;
const SAME_KILL_SECONDS: f64 = 5.0;
/// Beyond this many, the oldest but the first are dropped.
pub const MOST_KILLS: usize = 16;
const MOST_SHARES: usize = 256;
const MOST_STACKS: usize = 64;
const LEAST_STACK_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub struct Kills {
    all: Vec<Kill<Owner>>,
    is_last_unsettled: bool,
}

impl Kills {
    /// Whether a kill has just become ready to be told.
    pub fn settle(&mut self, now: f64) -> bool {
        let is_due = self.all.last().is_some_and(|last| now - last.moment.seconds >= SETTLE_SECONDS);
        is_due && std::mem::take(&mut self.is_last_unsettled)
    }

    pub fn settled(&self) -> &[Kill<Owner>] {
        &self.all[..self.all.len() - usize::from(self.is_last_unsettled)]
    }
}

impl Engine {
    pub(super) fn note_kill(&mut self, pid: Pid, peak_bytes: u64) {
        let now = self.steps.now();
        if self.kills.all.last().is_none_or(|last| now - last.moment.seconds >= SAME_KILL_SECONDS) {
            let kill = self.describe_kill(now);
            if self.kills.all.len() == MOST_KILLS {
                self.kills.all.remove(1);
            }
            self.kills.all.push(kill);
            self.kills.is_last_unsettled = true;
        }
        let Some(victim) = self.running.get(&pid) else { return };
        let own =
            self.share_of(victim, self.observed_processes().swap_remove(victim.index()), Some(peak_bytes));
        let Some(kill) = self.kills.all.last_mut() else { return };
        kill.shares.retain(|share| share.process.pid != pid);
        // Its peak may be of an earlier time.
        let room = kill
            .limit
            .map_or(u64::MAX, |limit| limit.bytes.saturating_sub(kill.bytes()).max(limit.bytes / 8));
        kill.shares.push(Share { bytes: own.bytes.min(room), ..own });
        kill.shares.sort_by_key(|share| std::cmp::Reverse(share.bytes));
        kill.shares.truncate(MOST_SHARES);
    }

    fn describe_kill(&self, now: f64) -> Kill<Owner> {
        let (records, ledger) = (self.observed_processes(), &self.books.ledger);
        let shares = self.running.values().map(|it| self.share_of(it, records[it.index()].clone(), None));
        let last_round = ledger.recent.iter().rfind(|entry| entry.limit.is_some());
        Kill {
            moment: Moment { seconds: now, ..self.timeline.now() },
            limit: last_round.and_then(|entry| entry.limit),
            last_read_bytes: last_round.map_or(0, |it| it.account[Gauge::Unreclaimable] as u64),
            shares: shares.collect(),
            last_blocks: self.last_blocks(now),
            diagnosis: Diagnosis::default(),
        }
    }

    /// Of a victim, only its peak of resident bytes is left to read.
    fn share_of(&self, process: &Traced, record: ObservedProcess, peak_bytes: Option<u64>) -> Share {
        let last =
            self.books.ledger.processes.get(&process.index()).map(|it| it.last.clone()).unwrap_or_default();
        let anonymous = match peak_bytes {
            Some(peak) => peak.saturating_sub(last.file + last.shared).max(last.anonymous),
            None => process.target.anonymous_bytes().unwrap_or(last.anonymous),
        };
        Share {
            process: ObservedProcess { old_frees: Vec::new(), ..record },
            bytes: (last.pss_anonymous + last.pss_shared + anonymous).saturating_sub(last.anonymous),
            is_victim: peak_bytes.is_some(),
        }
    }

    fn last_blocks(&self, now: f64) -> Vec<LastBlocks<Owner>> {
        let (seconds, mut last_blocks) = (last_moments(now), Vec::new());
        for process in self.running.values() {
            let live = process.blocks.live(usize::MAX).chain(self.gpu.live_blocks(process.index()));
            let young = live.filter_map(|block| self.tracks.if_young(block, seconds));
            let mut stacks: FxHashMap<Owner, Level> = FxHashMap::default();
            for (owner, level) in young.chain(process.image.recent_growth.since(now - seconds)) {
                stacks.entry(owner).and_modify(|sum| *sum = *sum + level).or_insert(level);
            }
            stacks.retain(|owner, held| {
                held.bytes >= LEAST_STACK_BYTES && !matches!(owner.memory, MemoryKind::Gpu | MemoryKind::File)
            });
            let pid = process.target.pid;
            last_blocks.extend(stacks.into_iter().map(|(stack, held)| LastBlocks {
                stack,
                pid,
                memory: stack.memory,
                held,
            }));
        }
        last_blocks.sort_by_key(|it| (std::cmp::Reverse(it.held.bytes), it.stack));
        last_blocks.truncate(MOST_STACKS);
        last_blocks
    }
}
