//! Adds the readings of all processes up to the job's account.
//!
//! A process enters each row with what it has gained since its first reading, since a fork begins with a
//! heap that costs nothing. What an unrelated process first held goes to the row of processes.

use rustc_hash::FxHashMap;

use super::{Reading, Round};
use crate::census::TypeCounts;
use crate::series::{Account, Baseline, Counters, Gauge, Ledger, Level, Moment, ProcessLedger, TypeGrowth};

struct Entry {
    /// `None` for one from an earlier watch, until its first reading in this one.
    program: Option<u64>,
    first: Baseline,
    first_types: Option<(Moment, TypeCounts)>,
}

#[derive(Default)]
pub struct Books {
    pub ledger: Ledger,
    /// Of the processes that are running.
    entries: FxHashMap<usize, Entry>,
    /// Below zero only if the job began by sharing pages with a process that is not watched.
    least_copied: Option<f64>,
}

/// The gauges that one process contributes to as a difference.
fn own_account(reading: &Reading) -> Account {
    let Reading { census, counters, .. } = reading;
    let mut account = Account::default();
    for (gauge, value) in [
        (Gauge::LiveHeap, census.live_heap),
        (Gauge::FreeHeap, census.free_heap),
        (Gauge::StrandedFree, census.stranded_free()),
        (Gauge::PythonObjects, census.bins.python_bytes() as u64),
        (Gauge::FreePython, census.free_python),
        (Gauge::Mappings, census.other),
        (Gauge::Threads, counters.threads),
        (Gauge::Descriptors, counters.descriptors),
        (Gauge::MajorFaults, counters.major_faults),
    ] {
        account[gauge] = value as f64;
    }
    account.bins = census.bins.clone();
    account
}

impl Books {
    pub fn resume(ledger: Ledger) -> Self {
        let running = ledger.processes.iter().filter(|(_, it)| it.total.last().bytes > 0);
        let entries = running.filter_map(|(process, it)| {
            Some((*process, Entry { program: None, first: it.baseline.clone()?, first_types: None }))
        });
        Self { entries: entries.collect(), ledger, least_copied: None }
    }

    pub fn forget(&mut self, process: usize) {
        self.entries.remove(&process);
        self.ledger.processes.remove(&process);
    }

    pub fn enter(&mut self, round: &Round) {
        if round.readings.is_empty() {
            return;
        }
        let is_present = |process: &usize, program: Option<u64>| {
            let mut subjects = round.readings.iter().map(|it| &it.subject);
            subjects.any(|it| it.process == *process && program.is_none_or(|program| program == it.program))
        };
        let gone = self.entries.extract_if(|process, entry| !is_present(process, entry.program));
        let mut totals: FxHashMap<usize, f64> = gone.map(|(process, _)| (process, 0.0)).collect();
        let mut job = Account::default();
        let (mut largest_file_gain, mut all_file_gains) = (f64::NEG_INFINITY, 0.0);
        for reading in &round.readings {
            let account = self.enter_reading(reading, round.moment);
            job.add(&account, 1.0);
            // A parent's share of its own pages would move with each fork that comes or goes.
            let lent = reading.counters.anonymous.saturating_sub(reading.counters.pss_anonymous);
            let lent = if reading.subject.is_fork { 0.0 } else { lent as f64 };
            totals.insert(reading.subject.process, account[Gauge::Unreclaimable] + lent);
            let first = &self.entries[&reading.subject.process].first;
            job[Gauge::File] +=
                reading.counters.pss_file as f64 - first.pss_file as f64 - account[Gauge::File];
            largest_file_gain = largest_file_gain.max(account[Gauge::File]);
            all_file_gains += account[Gauge::File];
        }
        // A file's share also changes when strangers map it, so the processes' own gains bound it.
        job[Gauge::File] = job[Gauge::File]
            .clamp(largest_file_gain.min(all_file_gains), largest_file_gain.max(all_file_gains));
        // A fork that was not read, being too new or just gone, has taken its share of its parent's pages with it.
        let missing =
            (*self.least_copied.get_or_insert(job[Gauge::Copied].min(0.0)) - job[Gauge::Copied]).max(0.0);
        job[Gauge::Copied] += missing;
        job[Gauge::Unreclaimable] += missing;
        let unmapped: FxHashMap<u64, u64> =
            round.readings.iter().flat_map(|it| it.counters.unmapped_shared.clone()).collect();
        let unmapped = unmapped.values().sum::<u64>() as f64;
        job[Gauge::Shared] += unmapped;
        job[Gauge::Unreclaimable] += unmapped;
        let counters =
            round.readings.iter().map(|reading| &reading.counters).fold(Counters::default(), Counters::plus);
        let first = self.ledger.job_counters.take().map_or(counters.clone(), |(first, _)| first);
        self.ledger.job_counters = Some((first, counters));
        let sample = self.ledger.add(round.moment, job, round.limit);
        for (process, bytes) in totals {
            let level = Level { bytes: bytes as u64, blocks: 0 };
            self.ledger.processes.entry(process).and_modify(|it| it.total.record(sample, level));
        }
    }

    fn enter_reading(&mut self, reading: &Reading, moment: Moment) -> Account {
        let (counters, subject) = (&reading.counters, &reading.subject);
        let mut account = own_account(reading);
        let entry = self.entries.entry(subject.process).or_insert_with(|| Entry {
            program: None,
            first: Baseline {
                account: account.clone(),
                anonymous: counters.anonymous,
                file: counters.file,
                pss_file: counters.pss_file,
            },
            first_types: None,
        });
        let (is_new, first) = (entry.program.replace(subject.program).is_none(), &entry.first);
        account.add(&first.account, -1.0);
        // Pages that are shared with a fork count in part, and each copy makes one of them whole.
        account[Gauge::Copied] = counters.pss_anonymous as f64 - counters.anonymous as f64;
        account[if subject.is_fork { Gauge::Copied } else { Gauge::Processes }] += first.anonymous as f64;
        account[Gauge::File] = counters.file as f64 - first.file as f64;
        account[Gauge::Shared] = counters.pss_shared as f64;
        account[Gauge::Swapped] = counters.swapped as f64;
        account[Gauge::Unreclaimable] =
            (counters.pss_anonymous + counters.pss_shared + counters.swapped) as f64;

        let record = self
            .ledger
            .processes
            .entry(subject.process)
            .or_insert_with(|| ProcessLedger::new(counters, &account));
        record.update(counters, &account);
        if is_new {
            record.baseline = Some(first.clone());
        }
        if let Some(types) = &reading.census.types {
            let (since, before) = entry.first_types.get_or_insert_with(|| (moment, types.clone()));
            let growth = types.iter().filter_map(|(key, count)| {
                let gained =
                    count.checked_sub(before.get(key).copied().unwrap_or(0)).filter(|gained| *gained > 0)?;
                Some(TypeGrowth { name: key.0.clone(), class: key.1, gained, between: (*since, moment) })
            });
            let growth: Vec<TypeGrowth> = growth.collect();
            // A job that shuts down frees what it leaked.
            let total = |types: &[TypeGrowth]| types.iter().map(|it| it.gained).sum::<u64>();
            if total(&growth) >= total(&record.types) {
                record.types = growth;
            }
        }
        account
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;
    use std::time::Duration;

    use super::*;
    use crate::ledger::Subject;
    use crate::target::memory::Memory;

    #[test]
    fn a_fork_that_a_round_misses_does_not_shrink_the_job() {
        let (mut books, memory) = (Books::default(), Arc::new(Memory::open(std::process::id()).unwrap()));
        for (step, pss_anonymous) in [(0, 800), (1, 400)] {
            let subject = Subject {
                pid: 1,
                process: 0,
                program: 1,
                is_fork: false,
                is_helper: false,
                wants_types: false,
                variables: Vec::new(),
                memory: memory.clone(),
            };
            let counters = Counters { anonymous: 800, pss_anonymous, ..Counters::default() };
            let readings = vec![Reading { subject, counters, census: Default::default() }];
            let moment = Moment { step, seconds: step as f64 };
            books.enter(&Round { moment, took: Duration::ZERO, readings, limit: None });
        }
        let change = books.ledger.change(false).unwrap();
        assert_eq!([change.total(), change[Gauge::Copied]], [0.0; 2]);
        assert_eq!(books.ledger.processes[&0].total.last().bytes, 800);
    }
}
