//! The verdicts on made-up ledgers.

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use super::synthetic::*;
use super::*;
use crate::series::Gauge;

fn ledger_verdicts(rows_at: impl FnMut(f64) -> Vec<(Gauge, f64)>) -> Vec<(Outcome, MemoryKind)> {
    let mut watch = Watch::new(1000);
    watch.keep_ledger(rows_at);
    judge(&watch.observation).judgements.unwrap().iter().map(|it| (it.outcome, it.memory)).collect()
}

#[test]
fn each_row_that_grows_alone_gets_its_verdict() {
    for (gauge, verdict, memory) in [
        (Gauge::FreeHeap, Verdict::Fragmentation, MemoryKind::Heap),
        (Gauge::Copied, Verdict::CopyOnWrite, MemoryKind::Mapping),
        (Gauge::File, Verdict::FileCache, MemoryKind::File),
        (Gauge::PythonObjects, Verdict::Leak, MemoryKind::Python),
        (Gauge::Mappings, Verdict::Unexplained, MemoryKind::Mapping),
        (Gauge::Shared, Verdict::Unexplained, MemoryKind::Shared),
        (Gauge::Descriptors, Verdict::Leak, MemoryKind::Descriptors),
    ] {
        assert_eq!(
            ledger_verdicts(|step| vec![(gauge, 9000.0 * step)]),
            [(Outcome::Verdict(verdict), memory)]
        );
    }
}

#[test]
fn free_heap_that_grows_beside_a_leak_is_part_of_it() {
    let mut watch = Watch::new(1000);
    watch.add(1, 9000, |step| 9000.0 * step);
    watch.keep_ledger(|step| vec![(Gauge::LiveHeap, 9016.0 * step), (Gauge::FreeHeap, 12000.0 * step)]);
    assert_eq!(watch.outcomes(), [(1, Outcome::Verdict(Verdict::Leak))]);
}

#[test]
fn noisy_and_torn_rounds_make_no_finding() {
    for seed in 0..500 {
        let mut rng = ChaCha8Rng::seed_from_u64(seed);
        let mut free = 5e7;
        let verdicts = ledger_verdicts(|_| {
            free = (free + 1e6 * normal(&mut rng)).clamp(0.0, 1e8);
            let torn = if rng.random_bool(0.3) { rng.random_range(0.0..1e8) } else { 0.0 };
            vec![
                (Gauge::FreeHeap, free),
                (Gauge::LiveHeap, 1e8 - torn),
                (Gauge::Mappings, torn * rng.random::<f64>()),
            ]
        });
        assert_eq!(verdicts, [], "seed {seed}");
    }
}

#[test]
fn the_forecast_brackets_the_time_at_which_the_limit_is_reached() {
    let mut watch = Watch::new(1000);
    watch.add(1, 1 << 20, |step| 1e6 * step);
    watch.keep_ledger(|step| vec![(Gauge::LiveHeap, 1e6 * step)]);
    let left = judge(&watch.observation).outlook.unwrap().seconds_left.unwrap();
    // Six of eight gigabytes are left, and twenty megabytes go each second.
    assert!((left.expected - 300.0).abs() < 1.0 && left.earliest < 300.0 && 300.0 < left.latest, "{left:?}");
}

#[test]
fn an_early_forecast_counts_the_free_heap_that_a_leak_pins_but_not_a_warm_up() {
    for (free_a_step, seconds) in [(5e5, 5.5e9 / 3e7), (3e6, 3e9 / 2e7)] {
        let mut watch = Watch::new(1000);
        watch.add(1, 1 << 20, |step| 1e6 * step);
        let rows = |step| vec![(Gauge::LiveHeap, 1e6 * step), (Gauge::FreeHeap, free_a_step * step)];
        watch.keep_ledger_at((0..=1000).step_by(50), rows);
        let verdicts = judge(&watch.observation);
        let left = verdicts.outlook.unwrap().seconds_left.unwrap();
        assert!(!verdicts.covers_ledger && (left.expected - seconds).abs() < 1.0, "{left:?}");
    }
}

#[test]
fn a_flat_job_that_keeps_faulting_at_its_limit_is_crawling() {
    for (used, faults_a_step, is_crawling) in [(6.9e9, 100.0, true), (6.9e9, 0.0, false), (1e9, 100.0, false)]
    {
        let mut watch = Watch::new(1000);
        watch.keep_ledger(|step| vec![(Gauge::LiveHeap, used), (Gauge::MajorFaults, faults_a_step * step)]);
        assert_eq!(judge(&watch.observation).outlook.unwrap().crawling, is_crawling);
    }
}

/// Free heap that jumps 12 to 40 times, seen in rounds that are paced as the survey's are.
fn outcomes_of_jumps(seed: u64) -> Vec<Outcome> {
    const STEPS: usize = 1500;
    let mut rng = ChaCha8Rng::seed_from_u64(seed);
    let (period, phase) = (STEPS as f64 / log_uniform(&mut rng, 12.0, 40.0), rng.random::<f64>());
    // The rounds of a small job are cheap, and never thin out.
    let spacing = if rng.random() { 32 } else { STEPS };
    let next = |step: &usize| Some(step + (step / spacing).max(12) + rng.random_range(0..5));
    let rounds: Vec<usize> = std::iter::successors(Some(0), next).take_while(|step| *step < STEPS).collect();
    let mut watch = Watch::new(STEPS as u64);
    watch.keep_ledger_at(rounds.into_iter().chain([STEPS]), |step| {
        // A round that falls into a jump sees a part of it.
        let (jumps, since) = ((step / period + phase).floor(), (step / period + phase).fract() * period);
        vec![(Gauge::FreeHeap, 3e6 * (jumps + (since / 3.0).min(1.0)) + rng.random_range(0.0..3e4))]
    });
    judge(&watch.observation).judgements.unwrap().iter().map(|it| it.outcome).collect()
}

#[test]
fn growth_in_jumps_is_mostly_judged_and_never_passes_in_silence() {
    const RUNS: usize = 400;
    let all: Vec<_> = (0..RUNS).map(|seed| outcomes_of_jumps(seed as u64)).collect();
    let count = |outcome| all.iter().filter(|it| **it == [outcome]).count();
    let (judged, undecided) = (count(Outcome::Verdict(Verdict::Fragmentation)), count(Outcome::Undecided));
    println!("of {RUNS} ledgers that jump, {judged} were judged and {undecided} undecided");
    assert!(judged * 100 >= RUNS * 99 && judged + undecided == RUNS);
}

#[test]
fn regular_jumps_are_judged_wherever_the_watch_ends_between_two() {
    for steps in (1400..1600).step_by(15) {
        let mut watch = Watch::new(steps as u64);
        let ripple = |step: f64| if step == 300.0 { 288.0 } else { 0.0 };
        let free = |step: f64| vec![(Gauge::FreeHeap, 3e6 * (step / 100.0).floor() + ripple(step))];
        watch.keep_ledger_at((0..steps).step_by(15), free);
        let judgements = judge(&watch.observation).judgements.unwrap();
        assert_eq!(judgements[0].outcome, Outcome::Verdict(Verdict::Fragmentation), "after {steps} steps");
    }
}

#[test]
fn a_few_uneven_jumps_are_undecided_and_a_single_one_is_nothing() {
    let jumps_at = |jumps: &[f64]| {
        let level = |step| 2e7 * jumps.iter().filter(|jump| step >= **jump).count() as f64;
        ledger_verdicts(|step| vec![(Gauge::Shared, level(step))])
    };
    assert_eq!(jumps_at(&[100.0, 560.0, 600.0, 850.0]), [(Outcome::Undecided, MemoryKind::Shared)]);
    assert_eq!(jumps_at(&[700.0]), []);
    assert_eq!(jumps_at(&[520.0, 540.0, 560.0, 580.0]), []);
}

#[test]
fn what_a_job_frees_long_before_its_end_is_not_its_shutdown() {
    let mut watch = Watch::new(440);
    watch.keep_ledger_at(0..440, |step| {
        vec![(Gauge::LiveHeap, if step < 280.0 { 150e3 * step } else { 0.0 })]
    });
    watch.observation.processes[0].until = Some(watch.observation.seconds);
    assert!(!judge(&watch.observation).judgements.unwrap().iter().any(Judgement::needs_action));
    assert_eq!(watch.observation.ledger.change(true).unwrap().total(), 0.0);
}
