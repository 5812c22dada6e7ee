//! What each process is to the job.

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::ObservedProcess;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    Launcher,
    /// The one process that trains.
    #[default]
    Main,
    /// One of several that train.
    Rank,
    LoaderWorker,
    Worker,
    Helper,
}

/// What a watch has noticed of a process.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Traits {
    pub has_ticked: bool,
    pub has_interpreter: bool,
    /// It has not called exec since it was forked.
    pub is_fork: bool,
    /// By the name that PyTorch gives its workers.
    pub is_loader_worker: bool,
}

/// Of processes that came at the same moment, parents must stand before their children.
pub fn assign_roles(processes: &mut [ObservedProcess]) {
    let mut by_age: Vec<&mut ObservedProcess> = processes.iter_mut().collect();
    by_age.sort_by(|a, b| a.since.total_cmp(&b.since));
    assign_in_order(&mut by_age);
}

fn assign_in_order(processes: &mut [&mut ObservedProcess]) {
    let parents: Vec<Option<usize>> = (0..processes.len())
        .map(|index| processes[..index].iter().rposition(|parent| parent.pid == processes[index].parent))
        .collect();
    let trains = |index: usize| {
        let (process, parent) = (&processes[index], parents[index].map(|parent| &processes[parent]));
        let has_own_rank = process.rank.is_some() && parent.is_none_or(|parent| parent.rank != process.rank);
        let is_first_python =
            process.traits.has_interpreter && parent.is_some_and(|it| !it.traits.has_interpreter);
        !process.traits.is_loader_worker && (process.traits.has_ticked || has_own_rank || is_first_python)
    };
    let trains: Vec<bool> = (0..processes.len()).map(trains).collect();
    let mut launches = vec![false; processes.len()];
    for (index, parent) in parents.iter().enumerate().rev() {
        if let Some(parent) = parent.filter(|parent| !processes[*parent].traits.has_ticked) {
            launches[parent] |= trains[index] || launches[index];
        }
    }
    let several_tick = processes.iter().filter(|process| process.traits.has_ticked).count() > 1;
    for (index, process) in processes.iter_mut().enumerate() {
        process.role = match process.traits {
            _ if launches[index] => Role::Launcher,
            Traits { is_loader_worker: true, .. } => Role::LoaderWorker,
            _ if trains[index] && (process.rank.is_some() || several_tick) => Role::Rank,
            _ if trains[index] || parents[index].is_none() => Role::Main,
            Traits { is_fork, .. } if is_fork || process.command.contains("--multiprocessing-fork") => {
                Role::Worker
            }
            _ => Role::Helper,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_script_that_starts_torchrun_with_two_ranks() {
        let python = Traits { has_interpreter: true, ..Traits::default() };
        let job = [
            (0, None, Traits::default(), Role::Launcher),
            (1, None, python, Role::Launcher),
            (2, Some(0), Traits { has_ticked: true, ..python }, Role::Rank),
            (2, Some(1), python, Role::Rank),
            (4, Some(1), Traits { is_fork: true, is_loader_worker: true, ..python }, Role::LoaderWorker),
            (3, Some(0), Traits { is_fork: true, ..python }, Role::Worker),
            (3, Some(0), python, Role::Helper),
        ];
        let process = |(&(parent, rank, traits, _), pid)| ObservedProcess {
            pid,
            parent,
            rank,
            traits,
            ..Default::default()
        };
        let mut processes: Vec<ObservedProcess> = job.iter().zip(1..).map(process).collect();
        assign_roles(&mut processes);
        assert_eq!(processes.iter().map(|process| process.role).collect::<Vec<_>>(), job.map(|it| it.3));
    }
}
