//! The lines of the text report that speak of kills by the kernel.

use super::Page;
use crate::report::kill::OomKill;
use crate::report::units::sparkline_of_range;
use crate::report::words::Tone;

const MOST_KILLS: usize = 3;
const MOST_SHARES: usize = 8;
const MOST_ALLOCATIONS: usize = 3;

impl Page<'_> {
    /// The latest first, since that is the one that may have ended the job.
    pub(super) fn kills(&mut self) {
        self.list(&self.report.oom_kills.iter().rev().collect::<Vec<_>>(), MOST_KILLS, Self::kill);
    }

    fn kill(&mut self, kill: &OomKill) {
        let most = |usual: usize| if self.options.all_frames { usize::MAX } else { usual };
        let (most_shares, most_allocations) = (most(MOST_SHARES), most(MOST_ALLOCATIONS));
        self.say((Tone::Bad, format!("OOM KILL  {}", kill.sentence())));
        self.plain(&format!("  {}", kill.explanation()));
        let curve = format!(" {}", sparkline_of_range(&kill.floors, kill.bytes / 4));
        kill.growth(&curve).iter().for_each(|growth| self.plain(&format!("  {growth}")));
        kill.shares().take(most_shares).for_each(|(size, text)| self.plain(&format!("  {size:>8} {text}")));
        for allocation in kill.last_allocations.iter().take(most_allocations) {
            self.plain(&format!("  {}", kill.last_allocation(allocation)));
            self.stack(&allocation.frames);
        }
    }
}
