//! Made-up watches with a known answer, and the tests of the verdicts on them.

use std::sync::Arc;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use rand_distr::StandardNormal;

use super::*;
use crate::series::{
    Account, Bin, Frame, Gauge, History, Level, Limit, LimitSource, Moment, ObservedProcess, ObservedStack,
    Sample, Series, Sort, Timeline, Track,
};

pub const STEP_SECONDS: f64 = 0.05;

pub struct Watch {
    pub observation: Observation,
    samples: Vec<Sample>,
}

impl Watch {
    pub fn new(steps: u64) -> Self {
        let mut timeline = Timeline::default();
        let samples = (0..=steps)
            .map(|step| timeline.add(Moment { step, seconds: step as f64 * STEP_SECONDS }))
            .collect();
        let observation = Observation {
            timeline,
            clock: Some("torch-backward".into()),
            seconds: steps as f64 * STEP_SECONDS,
            processes: vec![ObservedProcess {
                pid: 4242,
                command: "python train.py".into(),
                ..Default::default()
            }],
            is_finished: true,
            ..Observation::default()
        };
        Self { observation, samples }
    }

    fn history(&self, block_bytes: u64, mut bytes_at: impl FnMut(f64) -> f64) -> History {
        let mut history = History::default();
        for sample in &self.samples {
            let bytes = bytes_at(sample.moment.step as f64).max(0.0) as u64;
            history.record(*sample, Level { bytes, blocks: bytes / block_bytes }, bytes);
        }
        history.count_block(block_bytes, 1000);
        history
    }

    /// Adds a stack through `line` of `train.py`.
    pub fn add(
        &mut self,
        line: u32,
        block_bytes: u64,
        bytes_at: impl FnMut(f64) -> f64,
    ) -> &mut ObservedStack {
        let history = self.history(block_bytes, bytes_at);
        self.observation.stacks.push(ObservedStack {
            id: self.observation.stacks.len() as u32,
            memory: MemoryKind::Heap,
            basis: Basis::Blocks,
            device: None,
            pool: None,
            frames: [Arc::new(Frame::python("main", "/job/train.py", Some(line)))].into(),
            hold: None,
            tracks: vec![Track {
                process: 0,
                outstanding: history.series.last(),
                history,
                ..Track::default()
            }],
        });
        self.observation.stacks.last_mut().unwrap()
    }

    /// Fills the ledger with a round at every tenth step.
    pub fn keep_ledger(&mut self, rows_at: impl FnMut(f64) -> Vec<(Gauge, f64)>) {
        self.keep_ledger_at((0..self.samples.len()).step_by(10), rows_at);
    }

    pub fn keep_ledger_at(
        &mut self,
        steps: impl IntoIterator<Item = usize>,
        mut rows_at: impl FnMut(f64) -> Vec<(Gauge, f64)>,
    ) {
        for sample in steps.into_iter().map(|step| &self.samples[step]) {
            let mut account = Account::default();
            for (gauge, value) in rows_at(sample.moment.step as f64) {
                account[gauge] = value;
                account[Gauge::Unreclaimable] +=
                    if Gauge::ROWS.contains(&gauge) && gauge != Gauge::File { value } else { 0.0 };
            }
            let used_bytes = 1_000_000_000 + account[Gauge::Unreclaimable] as u64;
            let (source, bytes) = (LimitSource::CgroupV2, 8_000_000_000);
            let limit =
                Limit { source, bytes, used_bytes, used_with_cache: used_bytes, stalled_seconds: None };
            self.observation.ledger.add(sample.moment, account, Some(limit));
        }
        self.observation.ledger.job_counters = Some(Default::default());
    }

    fn free_old_blocks(&mut self, block_bytes: u64, bytes_at: impl FnMut(f64) -> f64) {
        let series: Series = self.history(block_bytes, bytes_at).series;
        let sort = Sort { memory: MemoryKind::Heap, pool: None, bin: Bin::of_request(block_bytes) };
        self.observation.processes[0].old_frees.push((sort, series));
    }

    pub fn outcomes(&self) -> Vec<(u32, Outcome)> {
        judge(&self.observation)
            .judgements
            .unwrap()
            .iter()
            .map(|it| (it.frames[0].line.unwrap(), it.outcome))
            .collect()
    }
}

pub type Shape = Box<dyn FnMut(f64) -> f64>;

pub fn normal(rng: &mut ChaCha8Rng) -> f64 {
    rng.sample(StandardNormal)
}

pub fn log_uniform(rng: &mut ChaCha8Rng, low: f64, high: f64) -> f64 {
    rng.random_range(low.ln()..high.ln()).exp()
}

pub fn healthy(kind: u32, steps: f64, mut rng: ChaCha8Rng) -> Shape {
    let size = log_uniform(&mut rng, 1e4, 1e8);
    let (period, phase) = (log_uniform(&mut rng, 2.0, steps / 2.2).round(), rng.random::<f64>());
    let full_at = rng.random_range(0.01..0.85) * steps;
    let noise = if rng.random() { log_uniform(&mut rng, 1e-3, 0.1) * size } else { 0.0 };
    let (stride, chance) = (size * log_uniform(&mut rng, 1e-3, 0.2), log_uniform(&mut rng, 0.005, 1.0));
    let mut level = size * phase;
    match kind % 8 {
        0 => Box::new(move |_| size),
        1 => Box::new(move |step| if step % period < 1.0 { 2.0 * size } else { size }),
        2 => Box::new(move |_| size + size / 5.0 * normal(&mut rng)),
        3 => Box::new(move |step| size * (step / full_at).min(1.0) + noise * normal(&mut rng)),
        // A cache that fills ever more slowly.
        4 => Box::new(move |step| size * (1.0 - (-4.0 * step / full_at).exp())),
        5 => Box::new(move |step| size * (step / period + phase).fract() + noise * normal(&mut rng)),
        6 => Box::new(move |_| {
            level = (level + stride * normal(&mut rng)).clamp(0.0, size);
            level
        }),
        // A walk that moves rarely, by whole blocks.
        _ => Box::new(move |_| {
            if rng.random_bool(chance) {
                level = (level + if rng.random() { stride } else { -stride }).clamp(0.0, size);
            }
            level
        }),
    }
}

const LEAK_KINDS: u32 = 8;

pub fn leaking(kind: u32, steps: f64, mut rng: ChaCha8Rng) -> Shape {
    let rate = log_uniform(&mut rng, 300.0, 1e6);
    let gain = rate * steps;
    let period = log_uniform(&mut rng, 2.0, steps / 10.0).round();
    let noise = gain * log_uniform(&mut rng, 1e-3, 0.03);
    let (chance, start) = (log_uniform(&mut rng, 0.05, 1.0), rng.random_range(0.1..0.6) * steps);
    let mut level = 0.0;
    match kind % LEAK_KINDS {
        0 => Box::new(move |step| rate * step),
        1 => Box::new(move |step| rate * period * (step / period).floor()),
        2 => Box::new(move |step| rate * step + noise * (5.0 + normal(&mut rng))),
        // At random steps, by random amounts.
        3 => Box::new(move |_| {
            level += if rng.random_bool(chance) { rate / chance * rng.random_range(0.2..1.8) } else { 0.0 };
            level
        }),
        4 => Box::new(move |step| rate * (step - start).max(0.0)),
        // After a warm-up that is ten times its size.
        5 => Box::new(move |step| rate * step + 10.0 * gain * (2.0 * step / start).min(1.0)),
        // Under a buffer that is cleared every epoch.
        6 => Box::new(move |step| rate * step + 5.0 * rate * (step % period)),
        // In a vector that grows by an eighth.
        _ => Box::new(move |step| rate * 1.125f64.powf((step + 20.0).log(1.125).ceil())),
    }
}

/// All of them take several minutes.
pub fn seeds_of(all: u64) -> u64 {
    if std::env::var_os("MEMTRACE_TEST_ALL_SEEDS").is_some() { all } else { all / 4 }
}

/// Returns how many healthy sites were called leaks, and the leaking kinds that were missed.
fn run(seed: u64, sites: u32, leaks: u32) -> (usize, Vec<u32>) {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let steps = log_uniform(&mut rng, 400.0, 3000.0).round();
    let mut watch = Watch::new(steps as u64);
    for line in 0..sites {
        let shape = if line < leaks { leaking } else { healthy };
        watch.add(line, 64, shape(line, steps, ChaCha8Rng::from_rng(&mut rng)));
    }
    let mut called = watch.outcomes();
    called.retain(|(_, outcome)| *outcome == Outcome::Verdict(Verdict::Leak));
    let false_lines: Vec<u32> = called.iter().map(|(line, _)| *line).filter(|line| *line >= leaks).collect();
    if !false_lines.is_empty() {
        println!(
            "seed {seed}: false leaks of the kinds {:?}",
            false_lines.iter().map(|it| it % 8).collect::<Vec<_>>()
        );
    }
    let missed = (0..leaks).filter(|line| called.iter().all(|(found, _)| found != line));
    (false_lines.len(), missed.map(|line| line % LEAK_KINDS).collect())
}

#[test]
fn fewer_than_one_healthy_run_in_a_hundred_reports_a_leak() {
    let runs = seeds_of(200);
    let alarms = (0..runs).filter(|seed| run(*seed, 5000, 0).0 > 0).count();
    println!("{alarms} of {runs} healthy runs reported a leak");
    assert!(alarms * 100 < runs as usize);
}

#[test]
fn at_least_95_percent_of_leaks_are_found_among_healthy_sites() {
    let runs = seeds_of(25);
    const LEAKS: u32 = 40;
    let missed: Vec<u32> = (0..runs).flat_map(|seed| run(1000 + seed, 5000, LEAKS).1).collect();
    println!("{} of {} leaks were missed, of the kinds {missed:?}", missed.len(), runs * u64::from(LEAKS));
    assert!(missed.len() * 20 <= runs as usize * LEAKS as usize);
}

#[test]
fn each_shape_gets_its_verdict_rate_and_period() {
    let mut watch = Watch::new(3000);
    watch.add(1, 1250, |step| 5000.0 * step);
    watch.add(2, 1 << 20, |step| 1048576.0 * (step / 20.0).floor());
    watch.add(3, 65536, |step| 65536.0 * step.min(100.0));
    watch.add(4, 15000, |step| 15000.0 * (step % 200.0));
    watch.add(5, 4096, |_| 1e9);
    let judgements = judge(&watch.observation).judgements.unwrap();
    let [periodic, steady, plateau, sawtooth] = &judgements[..] else { panic!("{:?}", watch.outcomes()) };
    assert!(periodic.is_leak() && steady.is_leak());
    assert_eq!((periodic.period, periodic.bytes_rate.round()), (Some(20.0), 52429.0));
    assert_eq!((steady.period, steady.bytes_rate, steady.blocks_rate), (None, 5000.0, 4.0));
    assert!((steady.bytes_an_hour - 360e6).abs() < 1.0);
    assert_eq!((plateau.outcome, plateau.held.0), (Outcome::Verdict(Verdict::LevelledOff), 100.0));
    assert_eq!((sawtooth.outcome, sawtooth.period), (Outcome::Verdict(Verdict::Sawtooth), Some(200.0)));
}

#[test]
fn a_few_even_rises_are_a_leak_and_a_few_uneven_ones_are_undecided() {
    let mut watch = Watch::new(1000);
    watch.add(1, 1 << 20, |step| 1e7 * (step / 190.0).floor());
    watch.add(2, 1 << 20, |step| {
        1e6 * [100.0, 610.0, 640.0, 850.0].iter().filter(|at| step > **at).count() as f64
    });
    watch.add(3, 1 << 20, |step| 1000.0 * 2f64.powf((step + 20.0).log2().ceil()));
    let leak = Outcome::Verdict(Verdict::Leak);
    assert_eq!(watch.outcomes(), [(1, leak), (3, leak), (2, Outcome::Undecided)]);
}

#[test]
fn a_small_leak_is_found_beside_a_large_sawtooth_of_the_same_line() {
    let mut watch = Watch::new(1000);
    watch.add(1, 1 << 20, |step| 1e6 * (step % 370.0));
    watch.add(1, 200, |step| 200.0 * step);
    let judgements = judge(&watch.observation).judgements.unwrap();
    assert!(judgements[0].is_leak() && judgements[0].bytes_rate == 200.0 && judgements.len() == 1);
}

#[test]
fn a_full_cache_whose_entries_change_their_stack_is_no_leak() {
    let mut watch = Watch::new(1000);
    watch.add(1, 1000, |step| 1e4 * step.min(200.0) - 1e3 * (step - 200.0).max(0.0));
    watch.add(1, 1000, |step| 1e3 * (step - 200.0).max(0.0));
    assert_eq!(watch.outcomes(), [(1, Outcome::Verdict(Verdict::LevelledOff))]);
}

#[test]
fn blocks_that_replace_older_ones_are_no_leak() {
    let mut watch = Watch::new(1000);
    watch.add(1, 8192, |step| 8192.0 * step);
    watch.add(2, 3000, |step| 3000.0 * step);
    watch.free_old_blocks(8192, |step| 8208.0 * step);
    assert_eq!(watch.outcomes(), [(2, Outcome::Verdict(Verdict::Leak)), (1, Outcome::Turnover)]);
}

#[test]
fn growth_while_events_were_lost_is_undecided() {
    let mut watch = Watch::new(1000);
    watch.add(1, 8192, |step| 8192.0 * step);
    watch.observation.timeline.mark_loss(1.0..50.0);
    assert_eq!(watch.outcomes(), [(1, Outcome::Undecided)]);
}

#[test]
fn a_job_that_frees_everything_as_it_ends_has_still_leaked() {
    let mut watch = Watch::new(1000);
    watch.add(1, 8192, |step| if step < 950.0 { 8192.0 * step } else { 0.0 });
    watch.observation.processes[0].until = Some(50.0);
    assert_eq!(watch.outcomes(), [(1, Outcome::Verdict(Verdict::Leak))]);
}

#[test]
fn a_trickle_does_not_matter_and_a_glance_decides_nothing() {
    let mut watch = Watch::new(1000);
    watch.add(1, 8, |step| 8.0 * step);
    assert_eq!(watch.outcomes(), [(1, Outcome::Negligible)]);
    let mut glance = Watch::new(20);
    glance.add(1, 8, |step| 1e6 * step);
    assert!(judge(&glance.observation).judgements.is_none());
}

#[test]
fn a_few_python_objects_that_no_census_confirms_get_no_line() {
    let mut watch = Watch::new(1000);
    watch.add(1, 16, |step| 16.0 * step).memory = MemoryKind::Python;
    watch.add(2, 64, |step| 640.0 * step).memory = MemoryKind::Python;
    assert_eq!(watch.outcomes(), [(2, Outcome::Undecided)]);
}

#[test]
fn one_late_jump_does_not_make_a_trickle_a_leak() {
    let mut watch = Watch::new(1000);
    watch.add(1, 8, |step| 8.0 * step + if step > 800.0 { 1e7 } else { 0.0 });
    assert_eq!(watch.outcomes(), [(1, Outcome::Negligible)]);
}

#[test]
fn pytorchs_record_of_collectives_is_bounded() {
    let mut watch = Watch::new(1000);
    let recorder = Frame::placeholder("c10d::FlightRecorder<c10::Event>::record");
    let stack = watch.add(1, 300, |step| 1300.0 * step);
    stack.frames = [stack.frames[0].clone(), Arc::new(recorder)].into();
    watch.add(1, 300, |step| 600.0 * step);
    assert_eq!(watch.outcomes(), [(1, Outcome::Verdict(Verdict::Leak)), (1, Outcome::Bounded)]);
}

#[test]
fn a_leak_is_found_after_a_higher_peak_and_after_a_peer_has_ended() {
    let mut watch = Watch::new(1000);
    watch.add(1, 1000, |step| if step == 1.0 { 5e8 } else { 1e4 * step });
    let ended = watch.history(1000, |step| if step < 800.0 { 2e4 * step } else { 0.0 });
    watch.add(2, 1000, |step| 2e4 * step).tracks.push(Track {
        process: 1,
        history: ended,
        ..Track::default()
    });
    watch.observation.processes.push(ObservedProcess { until: Some(40.0), ..Default::default() });
    assert_eq!(watch.outcomes(), [2, 1].map(|line| (line, Outcome::Verdict(Verdict::Leak))));
}

#[test]
fn a_buffer_that_another_line_has_filled_only_turns_over() {
    let outcomes = |memory, old_size| {
        let mut watch = Watch::new(1000);
        watch.add(1, 7000, |step| 7000.0 * step).memory = memory;
        watch.add(2, old_size, |step| 7000.0 * (5000.0 - step)).memory = memory;
        watch.outcomes()
    };
    assert_eq!(
        [MemoryKind::Heap, MemoryKind::Gpu].map(|memory| outcomes(memory, 7000)),
        [[(1, Outcome::Turnover)]; 2]
    );
    assert_eq!(outcomes(MemoryKind::Heap, 70_000), [(1, Outcome::Verdict(Verdict::Leak))]);
}
