//! Finds the node's jobs: lists the processes in scope, examines each now and then, and sorts them into jobs.

mod facts;
pub(super) mod placement;
mod roster;
mod scope;

use anyhow::Result;

use self::facts::Examiner;
use self::roster::Roster;
pub use self::roster::{Found, Key, Member};
pub use self::scope::Scope;
use super::config::{Confinement, Rules};

pub struct Finder {
    pub scope: Scope,
    roster: Roster,
    examiner: Examiner,
}

impl Finder {
    pub fn new(confinement: &Confinement) -> Result<Self> {
        let own_placement = placement::of_process("/proc/self/cgroup");
        Ok(Self {
            scope: Scope::open(confinement)?,
            roster: Roster::new(own_placement),
            examiner: Examiner::default(),
        })
    }

    /// For when the rules have changed.
    pub fn sort_anew(&mut self) {
        self.roster.sort_anew();
    }

    /// `now` is in seconds, from any fixed time.
    pub fn jobs(&mut self, rules: &Rules, now: f64) -> Vec<Found> {
        let due = self.roster.update(self.scope.list(), now);
        for (member, facts) in self.examiner.examine(due) {
            self.roster.learn(member, facts);
        }
        self.roster.jobs(rules, now)
    }
}
