//! The verdicts on made-up watches that saw only bursts and a few dozen censuses.

use std::collections::VecDeque;
use std::sync::Arc;

use memtrace_ebpf::size_class;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::synthetic::{STEP_SECONDS, Shape, Watch, healthy, leaking, seeds_of};
use super::*;
use crate::series::{
    Account, Bin, Burst, Frame, Moment, ObservedStack, ProcessLedger, Sampling, Survivor, Track,
};

const STEPS: u64 = 3000;

struct Site {
    bin: Bin,
    /// Its live bytes at each step.
    shape: Shape,
    /// Whether it frees its oldest blocks first, and how many bytes of them it replaces at each step.
    is_queue: bool,
    replaced: f64,
}

fn moment(step: u64) -> Moment {
    Moment { step, seconds: step as f64 * STEP_SECONDS }
}

/// What a site allocates in one step is one block.
fn play(site: &mut Site, bursts: &[Burst], levels: &mut [f64]) -> Vec<Survivor> {
    let (mut survivors, mut live) = (Vec::<Survivor>::new(), VecDeque::<(f64, Option<usize>)>::new());
    let mut level = (site.shape)(0.0).max(0.0);
    live.push_back((level, None));
    for step in 0..STEPS {
        levels[step as usize] += level;
        let change = (site.shape)(step as f64 + 1.0).max(0.0) - level;
        let (mut freed, new) = ((-change).max(0.0) + site.replaced, change.max(0.0) + site.replaced);
        while let Some((bytes, survivor)) = if site.is_queue { live.front_mut() } else { live.back_mut() }
            && freed > 0.0
        {
            survivor.take().into_iter().for_each(|index| survivors[index].died = Some(moment(step).seconds));
            (*bytes, freed) = (*bytes - freed, freed - *bytes);
            if *bytes <= 0.0 {
                _ = if site.is_queue { live.pop_front() } else { live.pop_back() };
            }
        }
        let burst = bursts.iter().find(|burst| burst.whole_steps.contains(&step)).filter(|_| new >= 1.0);
        live.push_back((new, burst.map(|_| survivors.len())));
        survivors.extend(burst.map(|burst| Survivor {
            burst: burst.number,
            address: 0,
            born: moment(step),
            died: None,
            asked_bytes: new as u64,
            held_bytes: new as u64,
            bin: site.bin,
            weight: 1.0,
            is_measured: true,
        }));
        level += change;
    }
    survivors
}

/// Each site's outcome and rate, by its index. Growth without a site comes under `None`.
fn outcomes(mut sites: Vec<Site>, rng: &mut ChaCha8Rng) -> Vec<(Option<u32>, Outcome, f64)> {
    let mut watch = Watch::new(STEPS);
    let bursts: Vec<Burst> = (0..28)
        .map(|number| {
            let step = 150 + u64::from(number) * 100 + rng.random_range(0..90);
            let (start, sizes) = (moment(step), size_class::Set::ALL);
            Burst {
                number,
                start,
                whole_steps: step..step + 2,
                steps: 2.0,
                coverage: 1.0,
                sizes,
                ..Burst::default()
            }
        })
        .collect();
    let mut levels = vec![vec![0.0; STEPS as usize]; Bin::COUNT];
    for (site, line) in sites.iter_mut().zip(0..) {
        let survivors = play(site, &bursts, &mut levels[site.bin.0]);
        watch.observation.stacks.push(ObservedStack {
            id: watch.observation.stacks.len() as u32,
            memory: MemoryKind::Heap,
            basis: Basis::Survivors,
            device: None,
            pool: None,
            frames: [Arc::new(Frame::python("main", "/job/train.py", Some(line)))].into(),
            hold: None,
            tracks: vec![Track { survivors, ..Track::default() }],
        });
    }
    let ledger = &mut watch.observation.ledger;
    let mut process = ProcessLedger::new(&Default::default(), &Account::default());
    let spacing = if rng.random() { 24 } else { 10 };
    // As the survey goes at 5% and at 1%: eagerly at first, then ever more rarely.
    let next = |step: &u64| Some(step + (step / spacing).max(12) + rng.random_range(0..5));
    for step in std::iter::successors(Some(0), next).take_while(|step| *step < STEPS).chain([STEPS - 1]) {
        let mut account = Account::default();
        Bin::all().for_each(|bin| account.bins[bin] = levels[bin.0][step as usize] - levels[bin.0][0]);
        process.update(&Default::default(), &account);
        ledger.add(moment(step), account, None);
    }
    ledger.processes.insert(0, process);
    watch.observation.sampling = Some(Sampling { since: 0.1, bursts });
    let judgements = judge(&watch.observation).judgements.unwrap();
    judgements
        .iter()
        .map(|it| (it.frames.first().and_then(|frame| frame.line), it.outcome, it.bytes_rate))
        .collect()
}

/// Every site has a bin of its own.
fn healthy_run(seed: u64) -> Vec<(Option<u32>, Outcome, f64)> {
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let site = |line: u32| {
        let (is_queue, shape) = (rng.random(), healthy(line, STEPS as f64, ChaCha8Rng::from_rng(&mut rng)));
        Site { bin: Bin(16 + line as usize), shape, is_queue, replaced: 0.0 }
    };
    let sites = (0..80).map(site).collect();
    outcomes(sites, &mut rng)
}

const NOISY: usize = 2;
const LEAK: Outcome = Outcome::Verdict(Verdict::Leak);

#[test]
fn fewer_than_one_healthy_run_in_a_hundred_raises_an_alarm() {
    let runs = seeds_of(1000);
    let is_alarm = |it: &(_, Outcome, _)| matches!(it.1, Outcome::Verdict(verdict) if verdict.needs_action());
    let alarms: Vec<_> = (0..runs)
        .filter_map(|seed| healthy_run(seed).into_iter().find(is_alarm).map(|it| (seed, it)))
        .collect();
    println!("{} of {runs} healthy runs raised an alarm: {alarms:?}", alarms.len());
    assert!(alarms.len() * 100 < runs as usize);
}

#[test]
fn a_leak_is_mostly_named_and_hardly_ever_passes_in_silence() {
    const RUNS: usize = 400;
    let (mut named, mut silent) = ([0; 8], [0; 8]);
    for (seed, kind) in (0..RUNS).map(|seed| (seed as u64, seed % 8)) {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let shape = leaking(kind as u32, STEPS as f64, ChaCha8Rng::from_rng(&mut rng));
        let site = |shape| Site { bin: Bin(90), shape, is_queue: false, replaced: 0.0 };
        // To a census, noise is other sites' scratch blocks of the same size: here up to 3% of the leak's gain.
        let (mut scratch, height) = (ChaCha8Rng::from_rng(&mut rng), rng.random_range(1e3..3e5));
        let sites = match kind {
            NOISY => vec![
                site(Box::new(|step| 3000.0 * step)),
                site(Box::new(move |_| scratch.random_range(0.0..height))),
            ],
            _ => vec![site(shape)],
        };
        let found = outcomes(sites, &mut rng);
        named[kind] += usize::from(found.iter().any(|it| (it.0, it.1) == (Some(0), LEAK)));
        let is_warning =
            |outcome| matches!(outcome, LEAK | Outcome::Undecided | Outcome::Verdict(Verdict::Unexplained));
        silent[kind] += usize::from(!found.iter().any(|it| is_warning(it.1)));
    }
    println!("of {RUNS} leaks, by kind, {named:?} were named and {silent:?} passed in silence");
    assert!(named.iter().sum::<usize>() * 2 > RUNS && silent.iter().sum::<usize>() * 50 <= RUNS);
}

#[test]
fn a_full_cache_that_creeps_is_not_taken_to_climb_on() {
    for seed in 0..100 {
        let full_at = (0.7 + 0.001 * seed as f64) * STEPS as f64;
        let shape = Box::new(move |step: f64| 2e4 * step.min(full_at) + 100.0 * step);
        let cache = Site { bin: Bin(90), shape, is_queue: false, replaced: 0.0 };
        let found = outcomes(vec![cache], &mut ChaCha8Rng::seed_from_u64(seed));
        assert!(found.iter().all(|(_, _, rate)| *rate < 200.0), "{seed}: {found:?}");
    }
}

#[test]
fn buffers_that_turn_over_are_not_blamed_for_a_leak_of_their_size() {
    let site = |bin, replaced, shape: Shape| Site { bin: Bin(bin), shape, is_queue: true, replaced };
    let leak = || site(90, 0.0, Box::new(|step| 3000.0 * step));
    let mut rng = ChaCha8Rng::seed_from_u64(1);
    // The short queue's survivors die. The long one's do not, but its bin stays level.
    let sites = vec![leak(), site(90, 3000.0, Box::new(|_| 3e5)), site(99, 8000.0, Box::new(|_| 1e9))];
    assert_eq!(outcomes(sites, &mut rng), [(Some(0), LEAK, 3000.0), (Some(2), Outcome::Turnover, 0.0)]);
    // A long queue of the leak's own size looks just like it, so both are only suspects.
    let found = outcomes(vec![leak(), site(90, 3000.0, Box::new(|_| 1e9))], &mut rng);
    let undecided = |line| (Some(line), Outcome::Undecided, 0.0);
    assert_eq!(found, [(None, Outcome::Verdict(Verdict::Unexplained), 3000.0), undecided(0), undecided(1)]);
}

#[test]
fn a_trickle_of_mappings_does_not_vouch_for_a_heap_that_no_census_has_judged() {
    let mut watch = Watch::new(STEPS);
    watch.add(1, 1, |step| step).memory = MemoryKind::Mapping;
    watch.observation.sampling = Some(Sampling::default());
    assert!(judge(&watch.observation).judgements.is_none());
}
