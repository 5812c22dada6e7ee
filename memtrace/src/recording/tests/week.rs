//! A made-up job of 20 processes, whose every block is followed. Each process has 1,000 stacks that hold
//! memory, of which 100 move all the time and one leaks. Every row and bin of its ledger moves too.

use std::sync::Arc;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::series::{
    Account, Basis, Bin, Frame, Gauge, Level, MemoryKind, Moment, Observation, ObservedProcess,
    ObservedStack, ProcessLedger, Track,
};

const PROCESSES: usize = 20;
const STACKS: u32 = 1000;
const MOVING_STACKS: usize = 100;
const NATIVE_FRAMES: u32 = 60;
/// Each bucket of a week gets several samples, and more would change nothing in the file.
const SAMPLE_SECONDS: f64 = 150.0;
const STEPS_A_SECOND: f64 = 10.0;
/// In one sample only.
pub const SPIKE_BYTES: f64 = 5e11;

pub struct Job {
    observation: Observation,
    chance: ChaCha8Rng,
}

impl Job {
    pub fn new() -> Self {
        let process = |rank| ObservedProcess { pid: 100 + rank, rank: Some(rank), ..Default::default() };
        let stack = |id: u32| {
            let native = (0..NATIVE_FRAMES)
                .map(|depth| Frame::placeholder(&format!("at::native::kernel_{}", id % 300 * depth)));
            let frames =
                native.chain([Frame::python("main", "/job/train.py", Some(id + 1))]).map(Arc::new).collect();
            let tracks = (0..PROCESSES).map(|process| Track { process, ..Track::default() }).collect();
            ObservedStack {
                id,
                memory: MemoryKind::Heap,
                basis: Basis::Blocks,
                device: None,
                pool: None,
                frames,
                hold: None,
                tracks,
            }
        };
        let mut observation = Observation {
            clock: Some("torch-backward".into()),
            processes: (0..PROCESSES as u32).map(process).collect(),
            stacks: (0..STACKS).map(stack).collect(),
            ..Observation::default()
        };
        let ledger = ProcessLedger::new(&Default::default(), &Account::default());
        observation.ledger.processes = (0..PROCESSES).map(|process| (process, ledger.clone())).collect();
        Self { observation, chance: ChaCha8Rng::seed_from_u64(7) }
    }

    pub fn run_until(&mut self, seconds: f64) -> &Observation {
        while self.observation.seconds < seconds {
            self.sample();
        }
        &self.observation
    }

    fn sample(&mut self) {
        let Self { observation, chance } = self;
        observation.seconds += SAMPLE_SECONDS;
        let moment =
            Moment { step: (observation.seconds * STEPS_A_SECOND) as u64, seconds: observation.seconds };
        let sample = observation.timeline.add(moment);
        let moving = if sample.number == 0 { usize::MAX } else { MOVING_STACKS };
        for stack in observation.stacks.iter_mut().take(moving) {
            for track in &mut stack.tracks {
                let blocks = if stack.id == 0 { moment.step } else { chance.random_range(1..2000) };
                track.outstanding = Level { bytes: 1000 * blocks, blocks };
                track.history.record(sample, track.outstanding, 1000 * blocks);
                track.history.count_block(1000, chance.random_range(1..100_000));
            }
        }
        let mut account = Account::default();
        Bin::all().for_each(|bin| account.bins[bin] = chance.random_range(0.0..1e7));
        Gauge::ROWS.into_iter().for_each(|row| account[row] = chance.random_range(0.0..1e7));
        account[Gauge::LiveHeap] += 1000.0 * (moment.step * PROCESSES as u64) as f64;
        account[Gauge::Unreclaimable] =
            account[Gauge::LiveHeap] + if sample.number == 101 { SPIKE_BYTES } else { 0.0 };
        let round = observation.ledger.add(moment, account, None);
        for process in observation.ledger.processes.values_mut() {
            process.total.record(
                round,
                Level { bytes: 1000 * moment.step + chance.random_range(1..1 << 24), blocks: 0 },
            );
        }
    }
}
