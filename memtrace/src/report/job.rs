//! The parts of the report that speak of the whole job: its processes, and the sum of its growth.

use schemars::JsonSchema;
use serde::Serialize;

use crate::series::{Counters, Gauge, Observation, ObservedProcess, Role};
use crate::verdicts::Judgement;

/// A rank stands out if it grows this many times as fast as most of its peers.
const ODD_FACTOR: f64 = 2.0;

#[derive(Serialize, JsonSchema)]
pub struct Process {
    pub pid: u32,
    parent: u32,
    pub command: String,
    pub rank: Option<u32>,
    pub role: Role,
    pub ended_after_seconds: Option<f64>,
    pub name: String,
    pub memory: Option<Readings>,
}

#[derive(Serialize, JsonSchema)]
pub struct Readings {
    pub first: Counters,
    pub last: Counters,
}

#[derive(Serialize, JsonSchema)]
pub struct Sum {
    /// Over the processes that ran at each end of the watch.
    memory: Readings,
    pub grew_bytes: i64,
    pub rows: Vec<Row>,
    pub unexplained_bytes: i64,
}

#[derive(Serialize, JsonSchema)]
pub struct Row {
    pub kind: Gauge,
    pub bytes: i64,
}

impl Process {
    pub fn new(observed: &ObservedProcess) -> Self {
        let ObservedProcess { pid, parent, rank, role, until: ended_after_seconds, .. } = *observed;
        let (command, name) = (observed.command.clone(), name(observed));
        Self { pid, parent, command, rank, role, ended_after_seconds, name, memory: None }
    }
}

pub fn processes(observation: &Observation) -> Vec<Process> {
    let describe = |(index, observed): (usize, &ObservedProcess)| {
        let ledger = observation.ledger.processes.get(&index);
        let memory = ledger.map(|ledger| Readings { first: ledger.first.clone(), last: ledger.last.clone() });
        Process { memory, ..Process::new(observed) }
    };
    observation.processes.iter().enumerate().map(describe).collect()
}

pub fn name(process: &ObservedProcess) -> String {
    let role = match process.role {
        Role::Launcher => return "launcher".into(),
        Role::Rank => return process.rank.map_or("rank".into(), |rank| format!("rank {rank}")),
        Role::Main => "main",
        Role::LoaderWorker => "loader worker",
        Role::Worker => "worker",
        Role::Helper => "helper",
    };
    process.rank.map_or(role.into(), |rank| format!("{role} of rank {rank}"))
}

pub fn sum(observation: &Observation) -> Option<Sum> {
    let change = observation.ledger.change(observation.has_ended())?;
    let rows = Gauge::ROWS.map(|kind| Row { kind, bytes: change[kind] as i64 });
    let grew_bytes = change.total() as i64;
    let (first, last) = observation.ledger.job_counters.clone()?;
    let unexplained_bytes = rows.iter().fold(grew_bytes, |rest, row| rest.saturating_sub(row.bytes));
    Some(Sum { memory: Readings { first, last }, grew_bytes, rows: rows.into(), unexplained_bytes })
}

/// The ranks in which a finding grows much faster than in the others. A worker counts for its rank.
pub fn odd_ranks(judgement: &Judgement, processes: &[Process]) -> Vec<u32> {
    let ranks = processes.iter().filter(|process| process.role == Role::Rank);
    let share_of = |rank: &Process| -> f64 {
        let is_its = |it: &Process| it.pid == rank.pid || (it.parent == rank.pid && it.role != Role::Rank);
        judgement.shares.iter().filter(|(index, _)| is_its(&processes[*index])).map(|(_, share)| share).sum()
    };
    let mut shares: Vec<(u32, f64)> = ranks.map(|rank| (rank.pid, share_of(rank))).collect();
    shares.sort_by(|a, b| a.1.total_cmp(&b.1));
    let Some(&(_, usual)) = shares.get(shares.len().saturating_sub(1) / 2) else { return Vec::new() };
    shares
        .into_iter()
        .filter(|(_, share)| *share > (ODD_FACTOR * usual).max(0.05))
        .map(|(pid, _)| pid)
        .collect()
}
