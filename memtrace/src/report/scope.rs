//! The part of a watch that a report is about.

use schemars::JsonSchema;
use serde::Serialize;

use crate::series::{Basis, Level, MemoryKind, Observation, ObservedProcess, ObservedStack, Track};
use crate::verdicts::Judgement;

/// An empty list stands for all.
#[derive(Clone, Default, PartialEq, Serialize, JsonSchema)]
pub struct Scope {
    /// The first and the last step.
    pub steps: Option<(u64, u64)>,
    pub pids: Vec<u32>,
    pub memory: Vec<MemoryKind>,
}

impl Scope {
    pub(super) fn is_whole(&self) -> bool {
        *self == Self::default()
    }

    pub(super) fn is_whole_job(&self) -> bool {
        self.pids.is_empty() && self.memory.is_empty()
    }

    pub(super) fn holds_process(&self, pid: u32) -> bool {
        self.pids.is_empty() || self.pids.contains(&pid)
    }

    fn holds_memory(&self, memory: MemoryKind) -> bool {
        self.memory.is_empty() || self.memory.contains(&memory)
    }

    pub(super) fn holds(&self, pid: u32, memory: MemoryKind) -> bool {
        self.holds_process(pid) && self.holds_memory(memory)
    }

    /// Returns how many that need action it has dropped. The whole job is judged first, since the census
    /// that supports a verdict is the whole job's.
    pub(super) fn narrow(&self, judgements: &mut Vec<Judgement>, processes: &[ObservedProcess]) -> usize {
        let serious = |judgements: &[Judgement]| judgements.iter().filter(|it| it.needs_action()).count();
        let before = serious(judgements);
        judgements.retain(|judgement| self.holds_memory(judgement.memory));
        if !self.pids.is_empty() {
            judgements.retain_mut(|it| it.keep_processes(|index| self.holds_process(processes[index].pid)));
            judgements.sort_by(Judgement::by_urgency);
        }
        before - serious(judgements)
    }

    /// Each stack that holds blocks, with what it holds.
    pub(super) fn holdings<'a>(
        &self,
        observation: &'a Observation,
        held: fn(&ObservedStack, &Track) -> Level,
    ) -> impl Iterator<Item = (&'a ObservedStack, Level)> {
        let of_blocks =
            observation.stacks.iter().filter(|it| matches!(it.basis, Basis::Blocks | Basis::Survivors));
        let holdings = of_blocks.map(move |stack| {
            let tracks = stack
                .tracks
                .iter()
                .filter(|it| self.holds(observation.processes[it.process].pid, stack.memory));
            (stack, tracks.fold(Level::default(), |sum, track| sum + held(stack, track)))
        });
        holdings.filter(|(_, level)| level.blocks > 0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::report::Report;
    use crate::verdicts::synthetic::Watch;

    #[test]
    fn a_process_gets_its_own_bytes_and_blocks_and_a_word_on_what_is_left_out() {
        let mut watch = Watch::new(500);
        watch.observation.processes.extend([7, 8].map(|pid| ObservedProcess { pid, ..Default::default() }));
        watch.add(1, 40_000, |step| 40_000.0 * step);
        watch.add(1, 4000, |step| 4000.0 * step).tracks[0].process = 1;
        let of =
            |pid| Report::within(&watch.observation, None, &Scope { pids: vec![pid], ..Scope::default() });
        let leak = &of(7).findings[0];
        assert_eq!([leak.bytes_per_step, leak.count_per_step].map(f64::round), [4000.0, 1.0]);
        assert!(
            of(8).findings.is_empty() && of(8).notes == ["this selection leaves out 1 finding to act on."]
        );
    }
}
