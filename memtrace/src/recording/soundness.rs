//! Checks what the verdicts take for granted of an observation, since a file can hold anything.

use anyhow::{Result, ensure};

use crate::series::{Bin, Observation, PYTHON_CLASSES, Track};

pub fn check(observation: &Observation) -> Result<()> {
    let Observation { timeline, ledger, processes, gpus, .. } = observation;
    let tracks = || observation.stacks.iter().flat_map(|stack| &stack.tracks);
    let caches = || gpus.uses.iter().filter_map(|it| it.cache.as_ref());

    let mut timelines = [timeline, &ledger.timeline].into_iter().chain(caches().map(|cache| &cache.timeline));
    ensure!(timelines.all(|it| it.is_sound()) && observation.seconds >= 0.0, "its steps are out of order");
    ensure!(ledger.is_whole(), "its ledger lacks rows");
    let old_frees = processes.iter().flat_map(|process| &process.old_frees).map(|(_, series)| series);
    let totals = ledger.processes.values().map(|process| &process.total);
    ensure!(
        tracks().map(|track| &track.history.series).chain(old_frees).all(|series| series.fits(timeline))
            && ledger.series.iter().chain(totals).all(|series| series.fits(&ledger.timeline))
            && caches().all(|it| it.allocated.fits(&it.timeline) && it.reserved.fits(&it.timeline)),
        "a series does not fit its steps"
    );

    let refused = gpus.refusals.iter().flat_map(|it| it.others.iter().chain([&it.holding]));
    let holdings = || gpus.uses.iter().map(|it| &it.holding).chain(refused.clone());
    let mut indices = tracks().map(|track| track.process).chain(holdings().map(|holding| holding.process));
    ensure!(indices.all(|index| index < processes.len()), "a process is missing");
    ensure!(observation.stacks.iter().all(|stack| !stack.tracks.is_empty()), "a stack has no blocks");

    let has_known_bins = |track: &Track| track.survivors.iter().all(|survivor| survivor.bin.0 < Bin::COUNT);
    let mut types = ledger.processes.values().flat_map(|process| &process.types);
    ensure!(
        tracks().all(has_known_bins)
            && types.all(|it| it.class < PYTHON_CLASSES && it.between.0.step <= it.between.1.step)
            && holdings().flat_map(|it| &it.card).all(|card| card.used_bytes <= card.bytes),
        "a size is out of range"
    );
    Ok(())
}
