//! What a watch that is taken up again keeps of the earlier one, beyond what its engine does.

use crate::engine::MOST_KILLS;
use crate::report::for_each_judgement;
use crate::series::{Birth, Holding, Kill, Observation, ObservedStack, Refusal, Track};
use crate::verdicts::Outcome;

const MOST_STACKS: usize = 4096;
const MOST_REFUSALS: usize = 16;

#[derive(Default)]
pub struct Heritage {
    /// They stand still from now on, and the new watch's stacks at their sites add to them.
    stacks: Vec<ObservedStack>,
    refusals: Vec<Refusal>,
    kills: Vec<Kill>,
    /// By their indices then, which other processes may get.
    processes: Vec<(u32, Birth)>,
}

impl Heritage {
    pub fn new(earlier: &Observation) -> Self {
        // The releases of older blocks go unseen, so only sites that keep theirs stay true.
        let mut ids: Vec<u32> = Vec::new();
        for_each_judgement(earlier, |it| {
            if it.needs_action() || it.outcome == Outcome::Undecided {
                ids.extend(it.stacks.iter().map(|(stack, _)| stack.id));
            }
        });
        ids.truncate(MOST_STACKS);
        ids.sort_unstable();
        let kept = earlier.stacks.iter().filter(|stack| ids.binary_search(&stack.id).is_ok());
        let newest = earlier.gpus.refusals.len().saturating_sub(MOST_REFUSALS);
        Self {
            stacks: kept.zip(0..).map(|(stack, id)| ObservedStack { id, ..stack.clone() }).collect(),
            refusals: earlier.gpus.refusals[newest..].to_vec(),
            kills: earlier.kills.clone(),
            processes: earlier.processes.iter().map(|process| (process.pid, process.birth)).collect(),
        }
    }

    fn is_there(&self, observation: &Observation, index: usize) -> bool {
        observation.processes.get(index).is_some_and(|now| (now.pid, now.birth) == self.processes[index])
    }

    pub(super) fn add_stacks(&self, observation: &mut Observation) {
        let on_host: Vec<u32> =
            observation.sampling.iter().flat_map(|it| &it.bursts).map(|it| it.number).collect();
        let on_gpus: Vec<u32> =
            observation.gpus.sampling.iter().flat_map(|it| &it.bursts).map(|it| it.number).collect();
        let mut stacks = Vec::new();
        for stack in &self.stacks {
            let bursts = if stack.pool.is_some() { &on_gpus } else { &on_host };
            let tracks = stack.tracks.iter().filter(|track| self.is_there(observation, track.process));
            let tracks: Vec<Track> =
                tracks.filter_map(|track| thinned(track, bursts, observation.seconds)).collect();
            stacks.extend((!tracks.is_empty()).then(|| ObservedStack {
                tracks,
                frames: stack.frames.clone(),
                hold: stack.hold.clone(),
                ..*stack
            }));
        }
        observation.stacks.iter_mut().for_each(|stack| stack.id += self.stacks.len() as u32);
        observation.stacks.splice(..0, stacks);
    }

    pub(super) fn add_alarms(&self, observation: &mut Observation) {
        let is_there = |holding: &Holding| self.is_there(observation, holding.process);
        let refusals =
            self.refusals.iter().filter(|it| is_there(&it.holding) && it.others.iter().all(is_there));
        let refusals: Vec<Refusal> = refusals.cloned().collect();
        observation.gpus.refusals.splice(..0, refusals);
        let room = MOST_KILLS.saturating_sub(observation.kills.len());
        observation.kills.splice(..0, self.kills.iter().take(room).cloned());
    }
}

/// Without the survivors of the bursts that have been forgotten since.
fn thinned(track: &Track, bursts: &[u32], now: f64) -> Option<Track> {
    if track.survivors.is_empty() {
        return Some(track.clone());
    }
    let survivors = track.survivors.iter().filter(|survivor| bursts.binary_search(&survivor.burst).is_ok());
    let survivors: Vec<_> = survivors.copied().collect();
    (!survivors.is_empty()).then(|| Track::of_survivors(track.process, survivors, now))
}
