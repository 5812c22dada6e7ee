//! A sample of each stack's live blocks, from which to look for their holder.

use rustc_hash::FxHashMap;

use super::{Block, Owner, Tracks};
use crate::series::{Lead, LeadKind};

pub(super) const MOST_A_TRACK: usize = 64;

/// Each stack's sample, with how many blocks it was drawn from.
#[derive(Default)]
pub struct Leads(FxHashMap<Owner, (u64, Vec<Lead>)>);

impl Leads {
    pub fn add(&mut self, owner: Owner, lead: Lead) {
        let (seen, sample) = self.0.entry(owner).or_default();
        *seen += 1;
        if sample.len() < MOST_A_TRACK {
            sample.push(lead);
        } else if let Some(earlier) =
            sample.get_mut((memtrace_ebpf::mix(memtrace_ebpf::mix(1, lead.address), *seen) % *seen) as usize)
        {
            *earlier = lead;
        }
    }

    pub(super) fn add_block(&mut self, tracks: &Tracks, address: u64, block: &Block, kind: LeadKind) {
        self.add(
            tracks.owner(block.track),
            Lead { address, bytes: block.bytes, born: f64::from(block.born) / 1e3, kind },
        );
    }

    pub(super) fn add_all(&mut self, others: &Self) {
        others.iter().for_each(|(owner, leads)| leads.iter().for_each(|lead| self.add(*owner, *lead)));
    }

    pub fn iter(&self) -> impl Iterator<Item = (&Owner, &[Lead])> {
        self.0.iter().map(|(owner, (_, sample))| (owner, &sample[..]))
    }
}
