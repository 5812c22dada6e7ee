//! Thirty days of one job on a made-up clock, through the engine's books, the desk and the recording.

use std::sync::Arc;
use std::time::SystemTime;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::board::Board;
use super::desk::JobDesk;
use super::find::Key;
use super::log::Log;
use super::state::State;
use crate::blocks::{Blocks, Owner, Tracks};
use crate::engine::oldest_ended;
use crate::follow::Desk;
use crate::report::Report;
use crate::series::{
    Account, Basis, Frame, Gauge, Job, MemoryKind, Moment, Observation, ObservedProcess, ObservedStack, Track,
};
use crate::stacks::store::StackId;

const MINUTES_A_DAY: u64 = 24 * 60;
const LEAKING_LINE: u32 = 9;

struct Simulation {
    observation: Observation,
    tracks: Tracks,
    main: Blocks,
    /// With its index.
    worker: Option<(usize, Blocks)>,
    leaked: u64,
    minute: u64,
    chance: ChaCha8Rng,
}

fn allocate(
    blocks: &mut Blocks,
    tracks: &mut Tracks,
    (process, line): (usize, u32),
    address: u64,
    bytes: u64,
) {
    let (memory, basis, native, python) = (MemoryKind::Heap, Basis::Blocks, StackId::EMPTY, StackId(line));
    let track =
        tracks.find(Owner { process: process as u32, memory, basis, device: None, row: 0, native, python });
    blocks.allocate(tracks, memory, address, bytes, track);
}

impl Simulation {
    fn new() -> Self {
        let processes = vec![ObservedProcess { pid: 1, ..ObservedProcess::default() }];
        let observation = Observation { clock: Some("output".into()), processes, ..Observation::default() };
        let ((tracks, main), chance) = (Default::default(), ChaCha8Rng::seed_from_u64(3));
        Self { observation, tracks, main, worker: None, leaked: 0, minute: 0, chance }
    }

    fn replace_worker(&mut self, now: f64) {
        let processes = &mut self.observation.processes;
        if let Some((index, mut blocks)) = self.worker.take() {
            processes[index].until = Some(now);
            blocks.clear(&mut self.tracks);
            self.tracks.forget_small(index as u32);
        }
        let record = ObservedProcess {
            pid: 2 + self.minute as u32,
            parent: 1,
            since: now,
            ..ObservedProcess::default()
        };
        let index = oldest_ended(processes.iter().enumerate()).unwrap_or(processes.len());
        self.tracks.forget(index as u32);
        processes.splice(index..(index + 1).min(processes.len()), [record]);
        let mut blocks = Blocks::default();
        allocate(&mut blocks, &mut self.tracks, (index, 3), 1, 50_000_000);
        self.worker = Some((index, blocks));
    }

    fn run(&mut self, minutes: u64, leak_a_minute: u64) -> Observation {
        for _ in 0..minutes {
            self.minute += 1;
            let moment = Moment { step: 600 * self.minute, seconds: 60.0 * self.minute as f64 };
            if self.minute % 10 == 1 {
                self.replace_worker(moment.seconds);
            }
            let batch = self.chance.random_range(1_000_000..20_000_000);
            allocate(&mut self.main, &mut self.tracks, (0, 1), 1, batch);
            if leak_a_minute > 0 {
                allocate(&mut self.main, &mut self.tracks, (0, LEAKING_LINE), 1 + self.minute, leak_a_minute);
                self.leaked += leak_a_minute;
            }
            self.tracks.sample(self.observation.timeline.add(moment));
            let mut account = Account::default();
            account[Gauge::LiveHeap] = (batch + self.leaked) as f64;
            account[Gauge::Unreclaimable] = 1e9 + account[Gauge::LiveHeap];
            self.observation.ledger.add(moment, account, None);
            self.observation.seconds = moment.seconds;
        }
        let mut stacks: Vec<ObservedStack> = Vec::new();
        for (owner, outstanding, history) in self.tracks.histories(|_, _| true, std::iter::empty()) {
            let (id, track) = (
                owner.python.0,
                Track { process: owner.process as usize, outstanding, history, ..Track::default() },
            );
            let frames = [Arc::new(Frame::python("main", "/job/train.py", Some(id)))].into();
            match stacks.iter_mut().find(|stack| stack.id == id) {
                Some(stack) => stack.tracks.push(track),
                None => stacks.push(ObservedStack {
                    id,
                    memory: owner.memory,
                    basis: owner.basis,
                    device: None,
                    pool: None,
                    frames,
                    hold: None,
                    tracks: vec![track],
                }),
            }
        }
        stacks.sort_by_key(|stack| stack.id);
        Observation { stacks, ..self.observation.clone() }
    }
}

#[test]
fn thirty_days_stay_bounded_and_a_leak_that_begins_after_them_is_found() {
    let folder = tempfile::tempdir().unwrap();
    let (state, key) =
        (Arc::new(State::open(folder.path()).unwrap()), Key { name: "slurm-1".into(), uid: 0 });
    let claim = state.claim_new(&key, SystemTime::now());
    let (path, mut simulation) = (claim.path.clone(), Simulation::new());
    let mut desk =
        JobDesk::new(key, Job::default(), claim, Arc::<Board>::default(), Log::to(std::io::sink()));
    let mut sizes = Vec::new();
    for day in 1..=30 {
        let mut observation = simulation.run(MINUTES_A_DAY, 0);
        assert_eq!(Report::new(&observation, None).titles(), [""; 0], "day {day}");
        desk.take(&mut observation, std::time::Instant::now());
        sizes.push(path.metadata().unwrap().len());
        assert!(observation.processes.len() <= 257 && simulation.tracks.count_of_tracks() <= 257);
    }
    assert!(sizes[29] <= sizes[4] + sizes[4] / 10 && sizes[29] < 2_000_000, "{sizes:?}");
    assert_eq!(crate::recording::read(&path).unwrap().seconds, 30.0 * 86400.0);

    let observation = simulation.run(2 * MINUTES_A_DAY, 1_000_000);
    assert_eq!(Report::new(&observation, None).titles(), [format!("leak at train.py:{LEAKING_LINE} (heap)")]);
}
