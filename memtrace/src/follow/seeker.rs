//! Decides when to look for the holders of a watch's leaks, and from which blocks.

use std::collections::BTreeMap;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use crate::engine::Subjects;
use crate::holders;
use crate::report::for_each_judgement;
use crate::series::{Hold, HoldEnd, Lead, Observation};
use crate::sync::{lock, turn_at_large_files};
use crate::verdicts::Judgement;

pub const TIME_LIMIT: Duration = Duration::from_secs(8);
/// The fastest of a watch, and of each of those its fastest stacks.
const MOST_LEAKS: usize = 24;
const MOST_STACKS: usize = 3;
const BLOCKS_A_LEAK: f64 = 18.0;
const FEWEST_BLOCKS_A_STACK: usize = 4;
/// While a watch goes on, searches may take the budget's share of a core, and this much in advance.
const ADVANCE_SECONDS: f64 = 4.0;

/// The seconds of searching that the budget had yet to cover, and when. A monitor's watches share it.
static DEBT: Mutex<Option<(f64, Instant)>> = Mutex::new(None);

/// When to search, and for how long.
#[derive(Clone, Copy)]
pub struct Searches {
    /// For all leaks together.
    pub time_limit: Duration,
    pub for_new_leaks: bool,
    pub at_the_end: bool,
}

#[derive(Default)]
pub struct Seeker {
    /// By the ids of the leaks' stacks.
    holds: FxHashMap<u32, Hold>,
}

struct Leak {
    stacks: Vec<u32>,
    process: usize,
    leads: Vec<Lead>,
}

/// Adds to the debt, and returns it.
fn owe(seconds: f64, observation: &Observation) -> f64 {
    let (mut debt, share) = (lock(&DEBT), observation.quality.budget.unwrap_or(1.0));
    let left = debt.map_or(0.0, |(debt, since)| (debt - since.elapsed().as_secs_f64() * share).max(0.0));
    debt.insert((left + seconds, Instant::now())).0
}

impl Seeker {
    pub fn is_within_budget(observation: &Observation) -> bool {
        owe(0.0, observation) < ADVANCE_SECONDS
    }

    pub fn add_holds(&self, observation: &mut Observation) {
        for stack in &mut observation.stacks {
            stack.hold = self.holds.get(&stack.id).cloned().or(stack.hold.take());
        }
    }

    /// Until the watch has finished, only for the leaks that have had no search. `announce` is called if there are any.
    pub fn search(
        &mut self,
        observation: &mut Observation,
        subjects: &Subjects,
        limit: Duration,
        announce: impl FnOnce(),
    ) {
        let mut by_process: BTreeMap<usize, Vec<Leak>> = BTreeMap::new();
        leaks(observation, subjects)
            .into_iter()
            .for_each(|leak| by_process.entry(leak.process).or_default().push(leak));
        if by_process.is_empty() {
            return;
        }
        announce();
        let (_turn, began) = (turn_at_large_files(), Instant::now());
        for (left, (process, leaks)) in (1..=by_process.len() as u32).rev().zip(by_process) {
            let leads: Vec<Vec<Lead>> = leaks.iter().map(|leak| leak.leads.clone()).collect();
            let holds =
                holders::search(&subjects[&process], &leads, limit.saturating_sub(began.elapsed()) / left);
            leaks.iter().zip(holds.unwrap_or_default()).for_each(|(leak, hold)| self.keep(leak, &hold));
        }
        owe(began.elapsed().as_secs_f64(), observation);
        self.add_holds(observation);
    }

    /// A search that finds nothing leaves an earlier one's answer.
    fn keep(&mut self, leak: &Leak, hold: &Hold) {
        let is_answer = |hold: &Hold| !matches!(hold.end, HoldEnd::Unknown | HoldEnd::OutOfTime);
        if is_answer(hold) || !leak.stacks.iter().filter_map(|id| self.holds.get(id)).any(is_answer) {
            self.holds.extend(leak.stacks.iter().map(|id| (*id, hold.clone())));
        }
    }
}

fn leaks(observation: &Observation, subjects: &Subjects) -> Vec<Leak> {
    let mut leaks: Vec<Leak> = Vec::new();
    for_each_judgement(observation, |it| {
        if it.is_leak()
            && (observation.is_finished || it.hold().is_none())
            && let Some(leak) = Leak::new(it, subjects)
            && !leaks.iter().any(|known| known.stacks.contains(&leak.stacks[0]))
        {
            leaks.push(leak);
        }
    });
    leaks.truncate(MOST_LEAKS);
    leaks
}

impl Leak {
    /// In the running process that leaks the most, of those where enough blocks are known: bursts may have missed a rank.
    fn new(judgement: &Judgement, subjects: &Subjects) -> Option<Self> {
        let running = judgement.shares.iter().filter(|(process, _)| subjects.contains_key(process));
        let candidates =
            running.filter_map(|(process, share)| Some((Self::within(judgement, *process)?, *share)));
        let known = |leak: &Self| leak.leads.len().min(2 * FEWEST_BLOCKS_A_STACK);
        Some(candidates.max_by(|a, b| known(&a.0).cmp(&known(&b.0)).then(a.1.total_cmp(&b.1)))?.0)
    }

    fn within(judgement: &Judgement, process: usize) -> Option<Self> {
        let mut stacks = judgement.stacks.clone();
        stacks.sort_by(|a, b| b.1.total_cmp(&a.1));
        let whole: f64 = stacks.iter().map(|(_, share)| share).sum();
        let samples = stacks.iter().map(|(stack, share)| {
            let tracks = stack.tracks.iter().filter(|track| track.process == process);
            let count = ((BLOCKS_A_LEAK * share / whole) as usize).max(FEWEST_BLOCKS_A_STACK);
            spread(tracks.flat_map(|track| &track.leads).copied().collect(), count)
        });
        let mut leads: Vec<Lead> =
            samples.filter(|leads| !leads.is_empty()).take(MOST_STACKS).flatten().collect();
        leads.sort_by(|a, b| a.born.total_cmp(&b.born));
        (!leads.is_empty()).then(|| Self {
            stacks: stacks.iter().map(|(stack, _)| stack.id).collect(),
            process,
            leads,
        })
    }
}

/// Evenly over their ages. The youngest may be the running step's, and not leaked at all.
fn spread(mut leads: Vec<Lead>, count: usize) -> Vec<Lead> {
    leads.sort_by(|a, b| a.born.total_cmp(&b.born));
    leads.truncate(leads.len() - leads.len() / 8);
    let count = count.min(leads.len());
    (0..count).map(|index| leads[index * leads.len() / count]).collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::series::{LeadKind, Track};
    use crate::target::memory::Memory;
    use crate::verdicts::synthetic::Watch;

    #[test]
    fn the_search_goes_to_a_rank_whose_blocks_are_known() {
        for known in [0, 1] {
            let mut watch = Watch::new(1000);
            let tracks = &mut watch.add(7, 4000, |step| 4000.0 * step).tracks;
            tracks.push(Track { process: 1, ..tracks[0].clone() });
            tracks[known].leads = vec![Lead { address: 4096, bytes: 4000, born: 1.0, kind: LeadKind::Live }];
            watch.observation.processes.push(watch.observation.processes[0].clone());
            let pid = std::process::id();
            let memory = Memory::open(pid).unwrap().into();
            let subject = holders::Subject { pid, memory, modules: Vec::new(), python: None };
            let found =
                leaks(&watch.observation, &[(0, subject.clone()), (1, subject)].into_iter().collect());
            assert_eq!(found.iter().map(|leak| leak.process).collect::<Vec<_>>(), [known]);
        }
    }
}
