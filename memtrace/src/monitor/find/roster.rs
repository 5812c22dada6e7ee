//! Remembers the processes in scope, and sorts them into jobs. Nothing here reads `/proc` or a clock.

use std::collections::{BTreeMap, BTreeSet};

use regex::Regex;
use rustc_hash::FxHashMap;

use super::facts::Facts;
use super::placement::{Placement, short};
use super::scope::Sighting;
use crate::monitor::config::{Finder, Rules};
use crate::series::Job;
use crate::target::Pid;

/// Most processes are gone before their first examination.
const FIRST_LOOK_SECONDS: f64 = 0.5;
/// A process may load its libraries at any age, so it is examined again after a quarter of that.
const LOOK_EVERY_SECONDS: [f64; 2] = [2.0, 60.0];
const SETTLE_SECONDS: f64 = 2.5;
/// Most jobs without a library are chores, which end before any watch could judge them.
const CHORE_SECONDS: f64 = 5.5;
/// A listing can miss a process while its neighbours come and go.
const MOST_ABSENCES: u32 = 1;
const DEEPEST_TREE: usize = 256;

/// One process, and no heir to its PID.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Member {
    pub born: u64,
    pub pid: Pid,
}

/// Names a job, also after a restart. Each user's processes are a job of their own, since they may read its file.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Key {
    /// Letters, digits and hyphens.
    pub name: String,
    pub uid: u32,
}

pub struct Found {
    pub key: Key,
    /// Without its user's name.
    pub job: Job,
    pub members: BTreeSet<Member>,
    /// It has been there for long enough to be worth a watch.
    pub is_settled: bool,
    pub has_library: bool,
}

struct Known {
    sighting: Sighting,
    first_seen: f64,
    program_since: f64,
    next_look: f64,
    absences: u32,
    facts: Option<Facts>,
    /// With its id. It stays when the parent that gave it ends.
    job: Option<(Key, String)>,
}

pub struct Roster {
    known: FxHashMap<Pid, Known>,
    /// The monitor's own job or pod is no job to it.
    own_placement: Option<Placement>,
}

impl Known {
    fn member(&self) -> Member {
        Member { born: self.sighting.born, pid: self.sighting.pid }
    }
}

impl Roster {
    pub fn new(own_placement: Option<Placement>) -> Self {
        Self { known: FxHashMap::default(), own_placement }
    }

    /// Returns the processes that are due to be examined.
    pub fn update(&mut self, sightings: Vec<Sighting>, now: f64) -> Vec<Member> {
        self.known.values_mut().for_each(|known| known.absences += 1);
        let mut due = Vec::new();
        for sighting in sightings {
            match self.known.get_mut(&sighting.pid).filter(|known| known.sighting.born == sighting.born) {
                Some(known) => {
                    if known.sighting.name != sighting.name {
                        (known.program_since, known.next_look) = (now, now);
                    }
                    if now >= known.next_look {
                        let [least, most] = LOOK_EVERY_SECONDS;
                        known.next_look = now + ((now - known.program_since) / 4.0).clamp(least, most);
                        due.push(known.member());
                    }
                    (known.sighting, known.absences) = (sighting, 0);
                }
                None => {
                    let next_look = now + FIRST_LOOK_SECONDS;
                    let known = Known {
                        sighting,
                        first_seen: now,
                        program_since: now,
                        next_look,
                        absences: 0,
                        facts: None,
                        job: None,
                    };
                    self.known.insert(known.sighting.pid, known);
                }
            }
        }
        self.known.retain(|_, known| known.absences <= MOST_ABSENCES);
        due
    }

    pub fn learn(&mut self, member: Member, mut facts: Facts) {
        let Some(known) = self.known.get_mut(&member.pid).filter(|known| known.member() == member) else {
            return;
        };
        facts.placement.take_if(|placement| is_same_place(placement, self.own_placement.as_ref()));
        if known.facts.as_ref().is_some_and(|old| (old.uid, &old.placement) != (facts.uid, &facts.placement))
        {
            known.job = None;
        }
        known.facts = Some(facts);
    }

    pub fn sort_anew(&mut self) {
        self.known.values_mut().for_each(|known| known.job = None);
    }

    fn ancestors(&self, pid: Pid) -> impl Iterator<Item = &Known> {
        let parent = |known: &&Known| {
            self.known.get(&known.sighting.parent).filter(|it| it.sighting.born <= known.sighting.born)
        };
        std::iter::successors(self.known.get(&pid), parent).take(DEEPEST_TREE)
    }

    pub fn jobs(&mut self, rules: &Rules, now: f64) -> Vec<Found> {
        // The command that started the monitor holds its patterns.
        let own_parent = std::os::unix::process::parent_id();
        let starters: Vec<Member> = self.ancestors(own_parent).map(Known::member).collect();
        let mut members: Vec<Member> = self.known.values().map(Known::member).collect();
        members.sort_unstable();
        let mut jobs: BTreeMap<Key, Found> = BTreeMap::new();
        for member in members {
            let job = self.job_of(&self.known[&member.pid], rules, starters.contains(&member));
            let Some(known) = self.known.get_mut(&member.pid) else { continue };
            known.job = job;
            let Some(((key, id), facts)) = known.job.as_ref().zip(known.facts.as_ref()) else { continue };
            let found = jobs.entry(key.clone()).or_insert_with(|| Found {
                key: key.clone(),
                job: labels(id, facts),
                members: BTreeSet::new(),
                is_settled: false,
                has_library: false,
            });
            found.members.insert(member);
            found.has_library |= facts.has_library;
            found.is_settled |=
                now - known.first_seen >= if facts.has_library { SETTLE_SECONDS } else { CHORE_SECONDS };
        }
        jobs.into_values().collect()
    }

    fn job_of(&self, known: &Known, rules: &Rules, is_starter: bool) -> Option<(Key, String)> {
        let facts = known.facts.as_ref()?;
        let is_matched = |patterns: &[Regex]| patterns.iter().any(|it| it.is_match(&facts.command));
        if facts.is_private || is_matched(&rules.excluded) || is_infrastructure(facts, &known.sighting.name) {
            return None;
        }
        if known.job.is_some() {
            return known.job.clone();
        }
        let elders = self.ancestors(known.sighting.parent).filter(|it| it.job.is_some()).take(1);
        let mut kin = elders.filter(|it| {
            it.facts.as_ref().is_some_and(|it| (it.uid, &it.placement) == (facts.uid, &facts.placement))
        });
        if let Some(elder) = kin.next() {
            return elder.job.clone();
        }
        let finds = |finder| rules.finders.contains(&finder);
        let is_job =
            (facts.has_library && finds(Finder::Libraries)) || (!is_starter && is_matched(&rules.commands));
        let is_of_system =
            facts.pod.as_ref().is_some_and(|it| it.namespace.as_deref() == Some("kube-system"));
        let Sighting { pid, born, parent, .. } = known.sighting;
        let (name, id) = match &facts.placement {
            Some(Placement::Slurm { job, .. }) if is_job || finds(Finder::Slurm) => {
                let id = facts.slurm_job.map_or(job.clone(), |id| id.to_string());
                (format!("slurm-{id}"), id)
            }
            Some(Placement::Container { pod_uid, id })
                if is_job || (finds(Finder::Kubernetes) && !is_of_system) =>
            {
                (format!("pod-{pod_uid}-{}", short(id)), pod_uid.clone())
            }
            // Such as mpirun, which loads no library itself.
            None if is_job && facts.has_rank && parent > 1 => (format!("ranks-{parent}"), parent.to_string()),
            None if is_job => (format!("pid-{pid}-{born}"), pid.to_string()),
            _ => return None,
        };
        Some((Key { name, uid: facts.uid }, id))
    }
}

fn is_same_place(placement: &Placement, other: Option<&Placement>) -> bool {
    match (placement, other) {
        (Placement::Slurm { job, .. }, Some(Placement::Slurm { job: other, .. })) => job == other,
        _ => Some(placement) == other,
    }
}

fn is_infrastructure(facts: &Facts, name: &str) -> bool {
    match facts.placement {
        Some(Placement::Daemon) => true,
        Some(Placement::Slurm { is_extern, .. }) => name == "slurmstepd" || (is_extern && facts.uid == 0),
        Some(Placement::Container { .. }) => facts.command == "/pause",
        None => false,
    }
}

fn labels(id: &str, facts: &Facts) -> Job {
    let uid = match facts.placement {
        Some(Placement::Slurm { uid: Some(owner), .. }) if facts.uid == 0 => owner,
        _ => facts.uid,
    };
    let pod = facts.pod.as_ref().filter(|_| facts.placement.is_some());
    Job {
        id: id.to_owned(),
        user: String::new(),
        uid,
        namespace: pod.and_then(|it| it.namespace.clone()),
        pod: pod.map(|it| it.pod.clone()),
        container: pod.map(|it| it.container.clone()).filter(|name| !name.is_empty()),
    }
}

#[cfg(test)]
mod tests;
