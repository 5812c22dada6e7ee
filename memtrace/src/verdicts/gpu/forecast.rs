//! How long it is until a device is full.

use crate::series::{DeviceUse, MemoryKind, Observation};
use crate::verdicts::outlook::{Forecast, LEAST_MARGIN};
use crate::verdicts::{Judgement, Outcome, Verdict};

/// `None` without a card's size, or without growth.
pub fn device_forecast(
    observation: &Observation,
    judgements: &[Judgement],
    of: &DeviceUse,
) -> Option<Forecast> {
    let card = of.holding.card.as_ref()?;
    let is_on_card =
        |other: &&DeviceUse| other.holding.card.as_ref().is_some_and(|it| it.index == card.index);
    let (mut taken, mut slack, mut speed, mut pool_speed) = (0.0, 0.0, 0.0, 0.0);
    for DeviceUse { holding, cache } in observation.gpus.uses.iter().filter(is_on_card) {
        let is_here = |it: &&Judgement| {
            it.needs_action() && it.memory == MemoryKind::Gpu && it.device == holding.device
        };
        let causes: Vec<&Judgement> = judgements.iter().filter(is_here).collect();
        let speed_of = |it: &&Judgement| it.bytes_an_hour / 3600.0 * it.share_of(holding.process);
        let is_pool = |it: &&&Judgement| it.outcome == Outcome::Verdict(Verdict::PoolGrowth);
        speed += causes.iter().map(speed_of).sum::<f64>();
        pool_speed += causes.iter().filter(is_pool).map(speed_of).sum::<f64>();
        let reserved = holding.totals.map_or(0, |totals| totals.reserved);
        taken += reserved as f64 + holding.outside_bytes as f64;
        // Tensors that leak fill the room in their own cache first.
        if let Some(cache) = cache.as_ref().filter(|_| causes.iter().any(|it| it.is_leak())) {
            slack += reserved.saturating_sub(cache.peak_allocated) as f64;
        }
    }
    let free = (card.bytes as f64 - taken.max(card.used_bytes as f64)).max(0.0);
    let at_most = (free + slack) / speed;
    (speed > 0.0).then_some(Forecast {
        expected: if pool_speed > 0.0 { free / speed } else { at_most },
        earliest: free / speed * (1.0 - LEAST_MARGIN),
        latest: at_most * (1.0 + LEAST_MARGIN),
    })
}
