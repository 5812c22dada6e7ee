//! Keeps one watch on each of the node's jobs, and shares the budget out among them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{Receiver, RecvTimeoutError};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::config::{Config, Confinement, Flags};
use super::find::{Finder, Found, Key, Scope};
use super::log::Level;
use super::watch::{Commons, Watch};
use crate::engine::Allotment;
use crate::probes::hub::Hub;

/// Each of these chores comes this often at most, and takes no more than its share of a core.
const SCAN_EVERY: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(30)];
const SCANNING_SHARE: f64 = 0.01;
const TIDY_EVERY: [Duration; 2] = [Duration::from_secs(5), Duration::from_secs(60)];
const TIDYING_SHARE: f64 = 0.002;
/// After a restart, running jobs get this long to claim their recordings.
const FIRST_TIDY: Duration = Duration::from_secs(6);
/// A job that cannot be watched is tried again ever more rarely.
const RETRY_AFTER: [Duration; 2] = [Duration::from_secs(10), Duration::from_hours(1)];
/// A job in which something grows gets this many times the budget of one in which nothing does.
const HUNGER: f64 = 8.0;
const LAST_PATIENCE: Duration = Duration::from_secs(20);

pub struct Reload;

struct Setback {
    failures: u32,
    retry_at: Instant,
}

pub struct Node {
    flags: Flags,
    config: Config,
    hub: Hub,
    finder: Finder,
    commons: Commons,
    watches: BTreeMap<Key, Watch>,
    setbacks: BTreeMap<Key, Setback>,
    /// Those that there was no room for.
    skipped: BTreeSet<Key>,
    is_scope_gone: bool,
}

fn pause([least, most]: [Duration; 2], share: f64, began: Duration) -> Duration {
    thread_time().saturating_sub(began).div_f64(share).clamp(least, most)
}

fn thread_time() -> Duration {
    nix::time::ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

/// The parts add up to the whole.
fn share_out(budget: f64, are_hungry: &[bool]) -> Vec<f64> {
    let weights = are_hungry.iter().map(|is_hungry| if *is_hungry { HUNGER } else { 1.0 });
    let all: f64 = weights.clone().sum();
    weights.map(|weight| budget * weight / all).collect()
}

impl Node {
    pub fn new(flags: Flags, config: Config, hub: Hub, finder: Finder, commons: Commons) -> Self {
        let (watches, setbacks, skipped) = Default::default();
        Self { flags, config, hub, finder, commons, watches, setbacks, skipped, is_scope_gone: false }
    }

    /// Until the sender is dropped.
    pub fn run(mut self, reloads: &Receiver<Reload>) {
        let start = Instant::now();
        let mut next_tidy = start + FIRST_TIDY;
        loop {
            let began = thread_time();
            self.scan(start.elapsed().as_secs_f64());
            let until_scan = pause(SCAN_EVERY, SCANNING_SHARE, began);
            if Instant::now() >= next_tidy {
                let began = thread_time();
                self.tidy();
                next_tidy = Instant::now() + pause(TIDY_EVERY, TIDYING_SHARE, began);
            }
            match reloads.recv_timeout(until_scan) {
                Ok(Reload) => self.reload(),
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => break,
            }
        }
        self.watches.values_mut().for_each(Watch::stop);
        let deadline = Instant::now() + LAST_PATIENCE;
        while !self.watches.values().all(Watch::has_ended) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(20));
        }
    }

    fn scan(&mut self, now: f64) {
        self.reap();
        let mut jobs = self.finder.jobs(&self.config.rules, now);
        // Where there is no room for all, training comes first.
        jobs.sort_by_key(|found| (!found.has_library, found.members.first().copied()));
        let is_found = |key: &Key| jobs.iter().any(|found| found.key == *key);
        self.setbacks.retain(|key, _| is_found(key));
        self.skipped.retain(is_found);
        for (_, watch) in self.watches.iter_mut().filter(|(key, _)| !is_found(key)) {
            watch.steer(&BTreeSet::new(), watch.allotment());
        }
        jobs.retain(|found| self.watches.contains_key(&found.key) || self.may_start(found));
        self.make_room(&mut jobs);
        for (found, allotment) in jobs.iter().zip(self.allotments(&jobs)) {
            match self.watches.get_mut(&found.key) {
                Some(watch) => watch.steer(&found.members, allotment),
                None => self.start(found, allotment),
            }
        }
        if self.finder.scope.is_gone() && !std::mem::replace(&mut self.is_scope_gone, true) {
            let message = "the process that --under names has ended, so no more jobs will be found";
            self.commons.log.say(Level::Warning, "scope_ended", message, Value::Null);
        }
        let unreadable = self.setbacks.keys().filter(|key| !self.watches.contains_key(key)).count();
        self.commons.board.change(|figures| {
            (figures.unreadable_jobs, figures.skipped_jobs) = (unreadable, self.skipped.len());
            (figures.budget, figures.last_scan) = (self.config.budget, Some(Instant::now()));
        });
    }

    fn may_start(&self, found: &Found) -> bool {
        found.is_settled && self.setbacks.get(&found.key).is_none_or(|it| Instant::now() >= it.retry_at)
    }

    fn make_room(&mut self, jobs: &mut Vec<Found>) {
        // A watch that runs keeps its place among its like.
        jobs.sort_by_key(|found| (!found.has_library, !self.watches.contains_key(&found.key)));
        for found in jobs.split_off(jobs.len().min(self.config.max_jobs)) {
            self.watches.get_mut(&found.key).into_iter().for_each(Watch::stop);
            if self.skipped.insert(found.key) {
                let message = format!("{} jobs are watched already; raise max_jobs", self.config.max_jobs);
                self.commons.log.of_job(&found.job).say(Level::Warning, "job_skipped", &message, Value::Null);
            }
        }
    }

    fn allotments(&self, jobs: &[Found]) -> Vec<Allotment> {
        let are_hungry: Vec<bool> = self.commons.board.change(|figures| {
            jobs.iter()
                .map(|found| figures.jobs.get(&found.key).is_some_and(|it| it.status.is_hungry))
                .collect()
        });
        let parts = share_out(self.config.budget.unwrap_or(0.0), &are_hungry).into_iter();
        parts
            .map(|own| Allotment { budgets: self.config.budget.map(|node| (own, node)), jobs: jobs.len() })
            .collect()
    }

    fn start(&mut self, found: &Found, allotment: Allotment) {
        self.skipped.remove(&found.key);
        let commons = self.commons.clone();
        let branch = self.hub.branch().context("too many watches are still ending");
        match branch.and_then(|branch| Watch::start(found, branch, &self.config, allotment, commons)) {
            Ok(watch) => _ = self.watches.insert(found.key.clone(), watch),
            Err(error) => self.set_back(&found.key, &error),
        }
    }

    fn reap(&mut self) {
        let ended: Vec<_> = self.watches.extract_if(.., |_, watch| watch.has_ended()).collect();
        for (key, watch) in ended {
            match watch.outcome() {
                Ok(()) => _ = self.setbacks.remove(&key),
                Err(error) => self.set_back(&key, &error),
            }
            self.commons.board.change(|figures| figures.jobs.remove(&key));
        }
    }

    fn set_back(&mut self, key: &Key, error: &anyhow::Error) {
        let failures = self.setbacks.get(key).map_or(0, |it| it.failures);
        let wait = RETRY_AFTER[0].saturating_mul(1 << failures.min(16)).min(RETRY_AFTER[1]);
        self.setbacks
            .insert(key.clone(), Setback { failures: failures + 1, retry_at: Instant::now() + wait });
        let job = self.commons.board.change(|figures| figures.jobs.get(key).map(|it| it.job.clone()));
        let log = job.map_or(self.commons.log.clone(), |job| self.commons.log.of_job(&job));
        log.say(
            Level::Error,
            "job_unreadable",
            &error.to_string(),
            json!({ "retry_after_seconds": wait.as_secs() }),
        );
    }

    fn tidy(&self) {
        let usage = self.commons.state.tidy(SystemTime::now(), self.config.max_age, self.config.max_size);
        let entries = self.hub.kernel.maps.entries().into();
        self.commons.board.change(|figures| (figures.usage, figures.map_entries) = (usage, entries));
        super::heap::give_back();
    }

    fn reload(&mut self) {
        let outcome = self.flags.config().map_err(anyhow::Error::msg).and_then(|config| self.apply(config));
        self.commons.board.change(|figures| figures.is_config_rejected = outcome.is_err());
        match outcome {
            Ok(kept) if kept.is_empty() => {
                self.commons.log.say(
                    Level::Info,
                    "config_reloaded",
                    "the settings are in force",
                    Value::Null,
                );
            }
            Ok(kept) => {
                let message = format!(
                    "the settings are in force, but {} changes only with a restart",
                    kept.join(" and ")
                );
                self.commons.log.say(Level::Warning, "config_reloaded", &message, Value::Null);
            }
            Err(error) => {
                let message = format!("{error}. The old settings stay in force");
                self.commons.log.say(Level::Error, "config_rejected", &message, Value::Null);
            }
        }
    }

    /// Returns the settings that it could not change.
    fn apply(&mut self, mut new: Config) -> Result<Vec<&'static str>> {
        let old = &self.config;
        if new.confinement != old.confinement {
            // A file that an editor has emptied must not open the whole node.
            ensure!(
                new.confinement != Confinement::None,
                "under or cgroup is no longer set; restart the monitor to watch the whole node"
            );
            (self.finder.scope, self.is_scope_gone) = (Scope::open(&new.confinement)?, false);
        }
        if new.rules != old.rules {
            self.finder.sort_anew();
        }
        if new.step_source != old.step_source || new.budget.is_some() != old.budget.is_some() {
            self.watches.values_mut().for_each(Watch::stop);
        }
        let kept = [("listen", new.listen != old.listen), ("state_dir", new.state_dir != old.state_dir)];
        (new.listen, new.state_dir) = (old.listen, old.state_dir.clone());
        self.config = new;
        self.setbacks.clear();
        Ok(kept.into_iter().filter(|(_, differs)| *differs).map(|(name, _)| name).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_jobs_budgets_add_up_to_the_nodes_and_favour_what_grows() {
        let parts = share_out(0.01, &[false, true, false]);
        assert!((parts.iter().sum::<f64>() - 0.01).abs() < 1e-12 && (parts[1] - 0.008).abs() < 1e-12);
    }
}
