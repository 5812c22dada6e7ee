//! Tells a leak from a buffer that was full before the attach and only turns over.
//!
//! Every block that such a buffer takes in stays, but each pushes out an old block of about its size.

use std::collections::BTreeMap;

use super::axis::{Axis, Stretch};
use crate::series::{ObservedProcess, SizeClass, Track};

/// Sizes that vary do not match class by class.
const SLACK: f64 = 1.25;

/// For each process and size class, the rate at which old blocks were freed and that no site has claimed.
pub struct OldFrees(BTreeMap<(usize, SizeClass), f64>);

impl OldFrees {
    /// `rate` reads the rate off a curve.
    pub fn new(axis: &Axis, processes: &[ObservedProcess], rate: impl Fn(usize, Stretch) -> f64) -> Self {
        let mut rates = BTreeMap::new();
        for (index, process) in processes.iter().enumerate() {
            for (class, series) in &process.old_frees {
                let curve = axis.curve([series]);
                rates.insert((index, *class), rate(index, Stretch { points: &axis.points, y: &curve.bytes }));
            }
        }
        Self(rates)
    }

    /// Claims old frees for tracks that grow at the given rates, and returns how much they cover.
    pub fn claim(&mut self, tracks: &[(&Track, f64)]) -> f64 {
        let mut needs: BTreeMap<(usize, SizeClass), f64> = BTreeMap::new();
        for (track, rate) in tracks {
            let sizes = &track.history.sizes;
            let total: f64 = sizes.iter().map(|(bytes, count)| bytes as f64 * count as f64).sum();
            for (bytes, count) in sizes.iter().filter(|(bytes, _)| *bytes > 0) {
                let share = bytes as f64 * count as f64 / total;
                *needs.entry((track.process, SizeClass::of_request(bytes))).or_default() +=
                    rate.max(0.0) * share;
            }
        }
        let mut covered = 0.0;
        for ((process, class), need) in needs {
            let mut found = 0.0;
            // Aligned and mapped chunks are a little larger than their requests imply.
            for class in [class, SizeClass(class.0 + 1)] {
                if let Some(left) = self.0.get_mut(&(process, class)).filter(|left| **left > 0.0) {
                    let taken = left.min((need - found).max(0.0));
                    found += *left;
                    *left -= taken;
                }
            }
            covered += found.min(need * SLACK);
        }
        covered
    }
}
