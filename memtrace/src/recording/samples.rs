//! The changes of a series, in chunks of small differences.

use anyhow::Result;

use crate::series::{Change, Level};

/// So few that a chunk never spills out of its page of the table.
pub const CHUNK_LENGTH: usize = 32;

type Differences = [i64; 6];

pub fn encode(changes: &[Change]) -> Result<Vec<u8>> {
    let befores = std::iter::once(Change::default()).chain(changes.iter().copied());
    let differences = changes.iter().zip(befores).map(|(change, before)| -> Differences {
        [
            (change.bucket, before.bucket),
            (change.floor.bytes, before.last.bytes),
            (change.floor.blocks, before.last.blocks),
            (change.last.bytes, change.floor.bytes),
            (change.last.blocks, change.floor.blocks),
            (change.peak_bytes, change.last.bytes),
        ]
        .map(|(value, base)| value.wrapping_sub(base) as i64)
    });
    Ok(rmp_serde::to_vec(&differences.collect::<Vec<_>>())?)
}

pub fn decode(data: &[u8], changes: &mut Vec<Change>) -> Result<()> {
    let plus = |base: Level, bytes, blocks| Level {
        bytes: base.bytes.wrapping_add_signed(bytes),
        blocks: base.blocks.wrapping_add_signed(blocks),
    };
    let mut change = Change::default();
    for [buckets, floor_bytes, floor_blocks, last_bytes, last_blocks, peak] in
        rmp_serde::from_slice::<Vec<Differences>>(data)?
    {
        let floor = plus(change.last, floor_bytes, floor_blocks);
        let last = plus(floor, last_bytes, last_blocks);
        let bucket = change.bucket.wrapping_add_signed(buckets);
        change = Change { bucket, floor, last, peak_bytes: last.bytes.wrapping_add_signed(peak) };
        changes.push(change);
    }
    Ok(())
}
