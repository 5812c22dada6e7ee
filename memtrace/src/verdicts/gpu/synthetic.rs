//! Made-up caches with a known answer, seen in bursts, and the tests of the verdicts on them.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::blocks::{BurstEnd, Freed, GpuBlocks, Owner, Tracks};
use crate::series::{
    Basis, Bin, Cache, Card, DeviceUse, Frame, GpuBurst, GpuSampling, Holding, Level, MemoryKind, Moment,
    ObservedStack, Pool, Totals, Track,
};
use crate::stacks::store::StackId;
use crate::verdicts::synthetic::{STEP_SECONDS, Watch};
use crate::verdicts::{Judgement, Outcome, Verdict, device_forecast, judge};

/// They hold about 35 bursts, and about 12.
const STEPS: u64 = 2000;
const FEW_STEPS: u64 = 700;
const POOL: Pool = Pool::Tensors(0);
const LEAKING_LINE: u32 = 99;

/// One line's tensors, the oldest of which is freed first.
#[derive(Clone, Copy, Debug)]
enum Habit {
    /// It holds this many, and did so before the attach.
    Ring(usize),
    FillsUpTo(usize),
    ClearedEvery(u64),
    KeepsEvery(u64),
    KeepsByChance(f64),
}

struct Line {
    habit: Habit,
    /// The sizes vary between these, in units of 512 bytes.
    sizes: (u64, u64),
    held: VecDeque<(u64, u64)>,
}

/// Hands an address out again only for the same size, which proves fewer survivors gone than PyTorch would.
#[derive(Default)]
struct Job {
    free: BTreeMap<u64, Vec<u64>>,
    totals: Totals,
    floor: u64,
    blocks: GpuBlocks,
    tracks: Tracks,
    /// With the steps that have ended in it.
    burst: Option<(GpuBurst, u32)>,
    now: Moment,
}

impl Job {
    fn allocate(&mut self, line: u32, bytes: u64) -> (u64, u64) {
        let address = self.free.get_mut(&bytes).and_then(Vec::pop).unwrap_or_else(|| {
            self.totals.reserved += bytes;
            self.totals.reserved - bytes
        });
        self.totals.allocated += bytes;
        if let Some((_, step_ends)) = self.burst {
            let (native, python) = (StackId(line), StackId::EMPTY);
            let owner = Owner {
                process: 0,
                memory: MemoryKind::Gpu,
                basis: Basis::Blocks,
                device: Some(0),
                row: 0,
                native,
                python,
            };
            let track = self.tracks.find(owner);
            self.blocks.pooled.catch(
                &mut self.tracks,
                (POOL, address),
                (bytes, track),
                (self.now, step_ends, 0),
            );
        }
        (address, bytes)
    }

    fn free(&mut self, (address, bytes): (u64, u64)) {
        self.free.entry(bytes).or_default().push(address);
        self.totals.allocated -= bytes;
        self.floor = self.floor.min(self.totals.allocated);
        if let Some((burst, step_ends)) = &mut self.burst
            && self.blocks.pooled.free(&mut self.tracks, (POOL, address), 0, (self.now.seconds, *step_ends))
                != Freed::Other
            && *step_ends >= 2
        {
            let freed = burst.old_frees.entry((0, POOL, Bin::of_chunk(bytes))).or_default();
            *freed = *freed + Level::block(bytes);
        }
    }

    fn run(&mut self, number: u32, line: &mut Line, chance: &mut ChaCha8Rng) {
        let step = self.now.step;
        let (adds, most) = match line.habit {
            Habit::Ring(length) | Habit::FillsUpTo(length) => (true, length),
            Habit::ClearedEvery(period) => (true, if step % period == period - 1 { 0 } else { usize::MAX }),
            Habit::KeepsEvery(period) => (step.is_multiple_of(period), usize::MAX),
            Habit::KeepsByChance(share) => (chance.random_bool(share), usize::MAX),
        };
        if adds {
            line.held
                .push_back(self.allocate(number, 512 * chance.random_range(line.sizes.0..=line.sizes.1)));
        }
        while line.held.len() > most {
            self.free(line.held.pop_front().unwrap());
        }
    }
}

/// `reserve` gives the cache's reserve beyond its tensors, by the step.
fn watch(seed: u64, steps: u64, mut lines: Vec<(u32, Line)>, reserve: impl Fn(u64) -> u64) -> Watch {
    let (mut job, mut cache, mut bursts) = (Job::default(), Cache::default(), Vec::new());
    let chance = &mut ChaCha8Rng::seed_from_u64(seed);
    for (number, line) in &mut lines {
        let Habit::Ring(length) = line.habit else { continue };
        (0..length).for_each(|_| job.run(*number, line, chance));
    }
    let (mut next_switch, longest_burst) = (0, chance.random_range(4..12));
    for step in 0..=steps {
        job.now = Moment { step, seconds: step as f64 * STEP_SECONDS };
        if job.burst.is_none() && step >= next_switch {
            job.burst =
                Some((GpuBurst { number: bursts.len() as u32, start: job.now, ..GpuBurst::default() }, 0));
            next_switch = step + chance.random_range(3..longest_burst);
        }
        job.floor = job.totals.allocated;
        lines.iter_mut().for_each(|(number, line)| job.run(*number, line, chance));
        cache.peak_allocated = cache.peak_allocated.max(job.totals.allocated);
        let Some((burst, step_ends)) = &mut job.burst else { continue };
        *step_ends += 1;
        if *step_ends > 1 {
            cache.add(
                job.now,
                Totals { allocated: job.floor, reserved: cache.peak_allocated + reserve(step) },
            );
        }
        if step + 1 >= next_switch {
            job.blocks
                .pooled
                .end_burst(&mut job.tracks, Some(BurstEnd { number: burst.number, step_ends: *step_ends }));
            bursts.push(GpuBurst { steps: f64::from(*step_ends - 2), ..burst.clone() });
            (job.burst, next_switch) = (None, step + chance.random_range(30..70));
        }
    }
    let mut watch = Watch::new(steps);
    for (number, _) in &lines {
        let survivors = job.blocks.pooled.survivors().filter(|(owner, _)| owner.native.0 == *number);
        watch.observation.stacks.push(ObservedStack {
            id: watch.observation.stacks.len() as u32,
            memory: MemoryKind::Gpu,
            basis: Basis::Survivors,
            device: Some(0),
            pool: Some(POOL),
            frames: [Arc::new(Frame::python("main", "/job/train.py", Some(*number)))].into(),
            hold: None,
            tracks: vec![Track {
                survivors: survivors.map(|(_, survivor)| *survivor).collect(),
                ..Track::default()
            }],
        });
    }
    let totals = Some(Totals { reserved: cache.reserved.last().bytes, ..job.totals });
    let card = Some(Card { bytes: 8 << 30, ..Card::default() });
    let holding = Holding { device: Some(0), totals, card, ..Holding::default() };
    watch.observation.gpus.uses.push(DeviceUse { holding, cache: Some(cache) });
    watch.observation.gpus.sampling = Some(GpuSampling { bursts, ..GpuSampling::default() });
    watch
}

fn line(number: u32, habit: Habit, sizes: (u64, u64)) -> (u32, Line) {
    (number, Line { habit, sizes, held: VecDeque::new() })
}

fn healthy_lines(steps: u64, chance: &mut ChaCha8Rng) -> Vec<(u32, Line)> {
    let count = chance.random_range(2..10);
    let healthy = |number| {
        let habit = match chance.random_range(0..6) {
            0 | 1 => Habit::Ring(chance.random_range(0..6)),
            2 => Habit::Ring(chance.random_range(10..3000)),
            3 => Habit::FillsUpTo(chance.random_range(10..steps as usize * 2 / 5)),
            _ => Habit::ClearedEvery(chance.random_range(4..steps / 4)),
        };
        let size = 1 << chance.random_range(0..10);
        line(number, habit, (size, size + chance.random_range(0..2) * 7))
    };
    (1..=count).map(healthy).collect()
}

/// The line of each finding that needs action, or zero, and its rate.
fn alarms(watch: &Watch) -> Vec<(u32, f64)> {
    let judgements = judge(&watch.observation).judgements.unwrap();
    let serious = judgements.iter().filter(|it| it.needs_action());
    serious.map(|it| (it.frames.first().and_then(|frame| frame.line).unwrap_or(0), it.bytes_rate)).collect()
}

#[test]
fn healthy_caches_seldom_raise_an_alarm() {
    for steps in [STEPS, FEW_STEPS] {
        let has_alarm = |seed: &u64| {
            let lines = healthy_lines(steps, &mut ChaCha8Rng::seed_from_u64(*seed));
            !alarms(&watch(*seed, steps, lines, |_| 0)).is_empty()
        };
        let seeds: Vec<u64> = (0..1000).filter(has_alarm).collect();
        println!("in {steps} steps, {} of 1000 healthy caches raise an alarm: {seeds:?}", seeds.len());
        assert!(seeds.len() <= 10);
    }
}

/// What became of 300 leaks among healthy lines.
#[derive(Debug, Default)]
struct Score {
    named: u32,
    named_with_near_rate: u32,
    /// As undecided, or as a leak without a line.
    suspected: u32,
    missed: u32,
    with_other_line_blamed: u32,
}

fn find_leaks(steps: u64) -> Score {
    let mut score = Score::default();
    for seed in 0..300 {
        let chance = &mut ChaCha8Rng::seed_from_u64(seed);
        let (habit, share) = [
            (Habit::KeepsEvery(1), 1.0),
            (Habit::KeepsEvery(7), 1.0 / 7.0),
            (Habit::KeepsByChance(0.3), 0.3),
        ][seed as usize % 3];
        let mut lines = healthy_lines(steps, chance);
        lines.push(line(LEAKING_LINE, habit, (100, 100)));
        let watch = watch(seed, steps, lines, |_| 0);
        let alarms = alarms(&watch);
        match alarms.iter().find(|(line, _)| *line == LEAKING_LINE) {
            Some((_, rate)) => {
                score.named += 1;
                score.named_with_near_rate += u32::from((0.67..1.5).contains(&(rate / (51_200.0 * share))));
            }
            None if judge(&watch.observation).judgements.unwrap().iter().any(Judgement::is_growing) => {
                score.suspected += 1;
            }
            None => score.missed += 1,
        }
        score.with_other_line_blamed +=
            u32::from(alarms.iter().any(|(line, _)| ![0, LEAKING_LINE].contains(line)));
    }
    println!("in {steps} steps: {score:?}");
    score
}

#[test]
fn a_leak_among_healthy_lines_is_named_and_no_other_line_is() {
    let score = find_leaks(STEPS);
    assert!(score.named >= 285 && score.named_with_near_rate >= 270 && score.with_other_line_blamed <= 3);
}

#[test]
fn a_few_bursts_name_a_leak_or_give_no_all_clear() {
    let score = find_leaks(FEW_STEPS);
    assert!(score.named >= 130 && score.missed <= 15 && score.with_other_line_blamed <= 9);
}

#[test]
fn a_leak_that_comes_every_so_many_steps_has_its_period() {
    let has_period = |seed: &u64| {
        let lines = vec![line(1, Habit::Ring(1), (9, 9)), line(2, Habit::KeepsEvery(20), (2000, 2000))];
        let watch = watch(*seed, STEPS, lines, |_| 0);
        let [leak] = &judge(&watch.observation).judgements.unwrap()[..] else { panic!("seed {seed}") };
        assert!(
            leak.is_leak() && (leak.bytes_rate / 51_200.0 - 1.0).abs() < 0.1,
            "seed {seed}: {}",
            leak.bytes_rate
        );
        assert!(leak.period.is_none_or(|period| period == 20.0), "seed {seed}: {:?}", leak.period);
        leak.period.is_some() && leak.frames[0].line == Some(2)
    };
    let named = (0..40).filter(has_period).count();
    assert!(named >= 28, "{named}");
}

#[test]
fn a_reserve_is_judged_by_what_it_gains_beyond_its_tensors() {
    let outcomes = |habit, reserve: fn(u64) -> u64| -> Vec<Outcome> {
        let watch = watch(1, STEPS, vec![line(1, habit, (100, 100))], reserve);
        judge(&watch.observation).judgements.unwrap().iter().map(|it| it.outcome).collect()
    };
    let [leak, pool_growth, levelled_off] =
        [Verdict::Leak, Verdict::PoolGrowth, Verdict::LevelledOff].map(Outcome::Verdict);
    assert_eq!(outcomes(Habit::Ring(1), |step| step / 90 * (20 << 20)), [pool_growth]);
    assert_eq!(outcomes(Habit::Ring(1), |step| step.min(500) / 90 * (20 << 20)), [levelled_off]);
    assert_eq!(outcomes(Habit::KeepsEvery(1), |_| 1 << 30), [leak]);
    assert_eq!(outcomes(Habit::KeepsEvery(1), |step| step << 20), [pool_growth, leak]);
}

#[test]
fn leaking_tensors_fill_their_cache_before_they_fill_the_card() {
    let watch = watch(1, STEPS, vec![line(1, Habit::KeepsEvery(1), (100, 100))], |_| 2 << 30);
    let (observation, speed) = (&watch.observation, 51_200.0 / STEP_SECONDS);
    let left =
        device_forecast(observation, &judge(observation).judgements.unwrap(), &observation.gpus.uses[0])
            .unwrap();
    let room = f64::from(1 << 30) * 8.0 - 51_200.0 * STEPS as f64;
    assert!(
        (left.expected * speed / room - 1.0).abs() < 0.02 && left.earliest * speed < room * 0.75,
        "{left:?}"
    );
}
