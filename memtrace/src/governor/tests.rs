//! The governor against a simulated job.

use proptest::prelude::*;

use super::*;

#[derive(Default)]
struct Outcome {
    slowdown: f64,
    worst_delay: f64,
    is_continuous: bool,
    /// The steps that a burst saw whole.
    probed: Vec<u64>,
}

/// A step takes `step_seconds`, and `factor` times as much more under probes. They close after `lag`.
fn simulate(
    budget: f64,
    step_seconds: f64,
    factor: f64,
    lag: f64,
    is_wanted: bool,
    rhythm: Option<Rhythm>,
) -> Outcome {
    const TURN: f64 = 0.002;
    let (mut governor, mut now, mut outcome) = (Governor::new(budget), Now::default(), Outcome::default());
    let (mut work, mut closed_at, mut spent_before, mut is_whole) = (0.0, 0.0, 0.0, false);
    let aim = Aim { bytes_a_second: 1e6, is_rare: rhythm.is_some(), rhythm };
    while now.seconds < 300.0 {
        now.is_closing = governor.phase() == Phase::Idle && now.seconds < closed_at;
        let phase = governor.advance(now, is_wanted, &aim);
        assert!(!governor.must_mute());
        let factor = match phase {
            Phase::Continuous | Phase::Burst => factor,
            Phase::Tail => factor / 3.0,
            Phase::Idle => {
                if now.seconds < closed_at {
                    factor / 3.0
                } else {
                    0.0
                }
            }
        };
        closed_at = if phase == Phase::Idle { closed_at } else { now.seconds + lag };
        is_whole &= phase == Phase::Burst;
        work += TURN / (1.0 + factor);
        (now.seconds, now.spent) = (now.seconds + TURN, now.spent + TURN * factor / (1.0 + factor));
        while work >= (now.step + 1) as f64 * step_seconds {
            outcome
                .probed
                .extend(std::mem::replace(&mut is_whole, phase == Phase::Burst).then_some(now.step));
            outcome.worst_delay =
                outcome.worst_delay.max(now.spent - std::mem::replace(&mut spent_before, now.spent));
            (now.step, now.ticks) = (now.step + 1, now.ticks + 1);
        }
    }
    Outcome {
        slowdown: now.seconds / work - 1.0,
        is_continuous: governor.phase() == Phase::Continuous,
        ..outcome
    }
}

proptest! {
    #![proptest_config(ProptestConfig::with_cases(60))]
    #[test]
    fn the_budget_holds_for_any_job_even_if_probes_are_slow_to_close(
        budget in 0.005..0.2f64, step_exponent in -3.0..1.0f64, factor_exponent in -2.5..1.2f64, lag in 0.0..0.4f64
    ) {
        let outcome = simulate(budget, 10f64.powf(step_exponent), 10f64.powf(factor_exponent), lag, true, None);
        prop_assert!(outcome.slowdown <= budget, "{}", outcome.slowdown);
    }

    #[test]
    fn no_step_of_up_to_two_seconds_loses_a_quarter_of_one(step_seconds in 0.001..2.0f64, factor in 0.01..15.0f64) {
        let outcome = simulate(0.05, step_seconds, factor, 0.005, true, None);
        prop_assert!(outcome.worst_delay < 0.25, "{}", outcome.worst_delay);
    }
}

#[test]
fn probes_that_fit_stay_on_and_a_job_that_does_not_grow_is_left_alone() {
    assert!(simulate(0.05, 0.03, 0.035, 0.0, false, None).is_continuous);
    let healthy = simulate(0.05, 0.008, 6.0, 0.0, false, None);
    assert!(healthy.probed.is_empty() && healthy.slowdown < 0.001);
}

#[test]
fn aimed_bursts_catch_what_chance_would_miss() {
    let hits = |rhythm| {
        simulate(0.05, 0.008, 6.0, 0.005, true, rhythm).probed.iter().filter(|it| *it % 500 == 77).count()
    };
    assert!(hits(None) <= 2 && hits(Some(Rhythm { period: 500, window: 77..=77 })) >= 25);
}

#[test]
fn mappings_that_cost_too_much_are_traced_by_turns() {
    let (mut governor, mut now, mut traced) = (Governor::new(0.05), Now::default(), 0);
    for _ in 0..30_000 {
        governor.advance(now, false, &Aim::default());
        traced += u32::from(!governor.must_mute());
        now.spent += if governor.must_mute() { 0.0 } else { 0.003 };
        now.seconds += 0.01;
    }
    assert!(now.spent < 0.025 * now.seconds && traced > 1500);
}

#[test]
fn a_quiet_hour_of_mappings_leaves_no_debt() {
    let (mut governor, mut now) = (Governor::new(0.05), Now::default());
    governor.interrupt();
    let slow = Aim { bytes_a_second: 500.0, ..Aim::default() };
    let mut bursts = [0, 0];
    for turn in 0..400_000 {
        let before = governor.phase();
        let phase = governor.advance(now, !(1000..360_000).contains(&turn), &slow);
        bursts[usize::from(turn >= 360_000)] += u32::from(before == Phase::Idle && phase == Phase::Burst);
        now.spent += if phase == Phase::Idle { 0.00014 } else { 0.005 };
        (now.seconds, now.step, now.ticks) = (now.seconds + 0.01, turn, turn);
    }
    // Slow growth gets a part of the budget only.
    assert!(bursts[0] > 0 && (20..100).contains(&bursts[1]), "{bursts:?}");
}

#[test]
fn censuses_are_paid_for_by_later_bursts_unless_the_leak_is_rare() {
    let burst_starts = |census_seconds, is_rare| {
        let (mut governor, mut now, mut starts) = (Governor::new(0.05), Now::default(), Vec::new());
        let aim = Aim { bytes_a_second: 1e6, is_rare, rhythm: None };
        governor.interrupt();
        governor.book_census(census_seconds);
        while now.seconds < 120.0 {
            let (before, phase) = (governor.phase(), governor.advance(now, true, &aim));
            starts.extend((before == Phase::Idle && phase == Phase::Burst).then_some(now.seconds));
            now.spent += if phase == Phase::Idle { 0.0 } else { 0.008 };
            (now.seconds, now.step, now.ticks) = (now.seconds + 0.01, now.step + 1, now.ticks + 1);
        }
        (starts, now.spent)
    };
    let ((free, free_cost), (indebted, cost)) = (burst_starts(0.0, false), burst_starts(5.0, false));
    assert_eq!(free[..6], indebted[..6]);
    assert!((free_cost - cost - 1.5).abs() < 0.1, "{free_cost} and {cost}");
    assert_eq!(burst_starts(0.0, true), burst_starts(5.0, true));
}
