//! Finds what keeps a leak's blocks alive, by following pointers backwards. `docs/holders.md` has the method.
//!
//! The target keeps running, so anything read here may be stale or torn, and no single trail is believed.

mod chain;
mod changes;
mod graph;
mod heads;
mod index;
mod inquiry;
mod links;
mod native;
mod owners;
mod pages;
mod python;
mod roots;
mod terrain;
mod trail;
mod vote;

use std::sync::Arc;
use std::time::{Duration, Instant};

use self::changes::Changes;
use self::graph::Graph;
use self::index::{Index, Scan};
use self::inquiry::Inquiry;
use self::pages::Pages;
use self::python::Python;
#[cfg(test)]
pub use self::python::tests::walk_corrupt_objects;
use self::roots::Roots;
use self::terrain::Terrain;
use crate::census::{self, Image};
use crate::ledger::areas;
use crate::series::{Hold, Lead};
use crate::stacks::python::Anatomy;
use crate::target::Pid;
use crate::target::memory::Memory;
use crate::target::modules::{Module, mappings};

const LONGEST_LIMIT: Duration = Duration::from_hours(24);
/// What moves, and that nothing points to a block, shows only from one scan to the next.
const FEWEST_SCANS: usize = 2;
const MOST_SCANS: usize = 5;

/// All that a search needs of a process.
#[derive(Clone)]
pub struct Subject {
    pub pid: Pid,
    pub memory: Arc<Memory>,
    pub modules: Vec<Module>,
    pub python: Option<Anatomy>,
}

/// One answer for each leak, whose leads come oldest first. `None` if the process has gone.
pub fn search(subject: &Subject, leaks: &[Vec<Lead>], limit: Duration) -> Option<Vec<Hold>> {
    let (began, memory) = (Instant::now(), &*subject.memory);
    let pages = Pages::new(memory, &subject.modules);
    let python = subject.python.map(|anatomy| Python::new(&pages, anatomy));
    let mut inquiries: Vec<Inquiry> = leaks.iter().map(|leads| Inquiry::new(leads)).collect();
    let wanted: Vec<_> = leaks.iter().flatten().map(Lead::addresses).collect();
    let (mut changes, mut scans, deadline) = (Changes::new(memory), 0, began + limit.min(LONGEST_LIMIT));
    while scans < MOST_SCANS {
        let (scan_began, variables) =
            (Instant::now(), python.as_ref().map(Python::variables).unwrap_or_default());
        let maps = mappings(subject.pid);
        let areas = areas(&maps, &[]);
        let Some(atlas) = census::chart(memory, &areas, deadline) else { break };
        let watched: Vec<u64> = inquiries.iter().flat_map(Inquiry::watched).collect();
        let scan = Scan { areas: &areas, atlas: &atlas, wanted: &wanted, watched: &watched, deadline };
        let Some(mut index) = Index::new(memory, &scan) else { break };
        index.is_complete &= !has_swapped(subject.pid);
        let (stacks, scan_took) = (native::stacks(subject.pid, &maps), scan_began.elapsed());
        pages.forget();
        let terrain = Terrain::new(&pages, python.as_ref(), &atlas);
        let roots = Roots::new(&terrain, subject.pid, stacks, &variables);
        let mut chains = Graph::new(&terrain, &index, &roots);
        for is_quick in [true, false] {
            let open = inquiries.iter_mut().filter(|it| !it.is_settled && (!is_quick || it.may_be_easy()));
            let mut open: Vec<_> = open.collect();
            // The first leak on a chain does most of the others' work, so those come last and do not divide the time.
            open.sort_by_key(|it| it.is_on_a_chain);
            for (left, inquiry) in (1..=open.len() as u32).rev().zip(&mut open) {
                let sharers = if inquiry.is_on_a_chain && !is_quick { 1 } else { left.min(2) };
                // Most leaks need far less than their share, and some time is kept for later scans.
                let share = deadline.saturating_duration_since(Instant::now()).mul_f64(0.75) / sharers;
                inquiry.pursue(&mut chains, &mut changes, is_quick, Instant::now() + share);
            }
        }
        scans += 1;
        log::debug!(
            "pid {}: a scan took {scan_took:?}, and with its trails {:?}",
            subject.pid,
            scan_began.elapsed()
        );
        if inquiries.iter().all(|it| it.is_settled) || Instant::now() + scan_took > deadline {
            break;
        }
        changes.looks = 0;
    }
    memory.is_alive().then(|| inquiries.into_iter().map(|it| it.into_hold(scans >= FEWEST_SCANS)).collect())
}

/// Pages in swap are not read.
fn has_swapped(pid: Pid) -> bool {
    let status = procfs::process::Process::new(pid.cast_signed()).and_then(|process| process.status());
    status.is_ok_and(|status| status.vmswap.is_some_and(|swapped| swapped > 0))
}
