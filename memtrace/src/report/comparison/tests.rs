use std::sync::Arc;

use super::*;
use crate::verdicts::synthetic::Watch;

/// Each leak has a line, its text, its bytes a step and its period.
fn report(steps: u64, leaks: &[(u32, &str, f64, f64)]) -> Report {
    let mut watch = Watch::new(steps);
    for &(line, source, rate, period) in leaks {
        let function = source.split('.').next().unwrap();
        let frame = Frame { source: Some(source.into()), ..Frame::python(function, "train.py", Some(line)) };
        watch.add(line, 100, |step| rate * period * (step / period).floor()).frames =
            [Arc::new(frame)].into();
    }
    Report::new(&watch.observation, None)
}

fn compare(before: &Report, mut after: Report) -> Vec<(Status, Option<String>)> {
    after.compare_with(before);
    after.comparison.unwrap().into_iter().map(|change| (change.status, change.baseline_site)).collect()
}

#[test]
fn findings_are_followed_across_a_fix_that_moves_their_lines() {
    let before = report(
        800,
        &[(10, "a.fixed", 9000.0, 1.0), (11, "a.moved", 5000.0, 1.0), (20, "b.before", 4000.0, 1.0)],
    );
    let after = report(
        800,
        &[(10, "a.moved", 5000.0, 1.0), (22, "b.edited", 1000.0, 1.0), (30, "c.new", 700.0, 1.0)],
    );
    let site = |line| Some(format!("train.py:{line}"));
    assert_eq!(
        compare(&before, after),
        [(Status::New, None), (Status::Same, site(11)), (Status::Slower, site(20)), (Status::Gone, site(10))]
    );
}

#[test]
fn a_watch_that_could_not_have_shown_a_leak_does_not_prove_it_gone() {
    let before = report(2000, &[(10, "a.rare", 9000.0, 200.0)]);
    let status = |steps, leaks| compare(&before, report(steps, leaks))[0].0;
    assert_eq!(
        [status(10, &[]), status(300, &[]), status(1200, &[])],
        [Status::Unproven, Status::Unproven, Status::Gone]
    );
    assert_eq!(status(1200, &[(10, "a.rare", 9000.0, 380.0)]), Status::Unproven);
}

#[test]
fn a_trickle_without_a_line_does_not_keep_a_large_leak_from_being_gone() {
    let before = report(1000, &[(10, "a.fixed", 100_000.0, 1.0)]);
    let status = |change_bytes, from_step| {
        let mut after = report(1000, &[(30, "b.undecided", 9000.0, 380.0)]);
        let growth = &mut after.other_growth[0];
        assert!(growth.reason == Reason::Undecided);
        growth.frames.clear();
        growth.evidence =
            Evidence { from_step, to_step: 1000, change_bytes, floors: Vec::new(), ..growth.evidence };
        compare(&before, after)[0].0
    };
    assert_eq!(
        [status(120_000, 0), status(5_000_000, 0), status(120_000, 990)],
        [Status::Gone, Status::Unproven, Status::Unproven]
    );
}

fn statuses(before: &Watch, after: &Watch) -> Vec<Status> {
    let [before, after] = [before, after].map(|watch| Report::new(&watch.observation, None));
    compare(&before, after).into_iter().map(|(status, _)| status).collect()
}

#[test]
fn a_leak_that_began_late_is_gone_only_in_a_watch_that_has_come_as_far() {
    let mut before = Watch::new(2300);
    before.add(1, 30_000, |step| 30_000.0 * (step - 1500.0).max(0.0));
    assert_eq!(
        [400, 1400, 2300].map(|steps| statuses(&before, &Watch::new(steps))[0]),
        [Status::Unproven, Status::Unproven, Status::Gone]
    );
}

#[test]
fn a_renamed_function_keeps_its_leak() {
    let leak_in = |function| {
        let (mut watch, line) = (Watch::new(500), Frame::python(function, "train.py", Some(5)));
        let frame = Frame { source: Some("kept.append(x)".into()), ..line };
        watch.add(5, 100, |step| 9000.0 * step).frames = [Arc::new(frame)].into();
        watch
    };
    assert_eq!(statuses(&leak_in("work"), &leak_in("train_step")), [Status::Same]);
}

#[test]
fn steps_of_different_clocks_are_compared_by_the_second() {
    let every = |setting: &str, steps, rate: f64| {
        let mut watch = Watch::new(steps);
        watch.add(1, 100, |step| rate * step);
        (watch.observation.clock_setting, watch.observation.seconds) = (setting.into(), 100.0);
        watch
    };
    assert_eq!(statuses(&every("100ms", 1000, 2000.0), &every("500ms", 200, 10_000.0)), [Status::Same]);
    assert_eq!(statuses(&every("100ms", 1000, 2000.0), &every("100ms", 200, 10_000.0)), [Status::Faster]);
}

#[test]
fn a_watch_without_a_gpu_does_not_fix_a_leak_on_one() {
    let mut before = Watch::new(500);
    before.add(1, 100, |step| 9000.0 * step).memory = MemoryKind::Gpu;
    assert_eq!(statuses(&before, &Watch::new(500)), [Status::Unproven]);
}
