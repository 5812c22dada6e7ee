//! The job's memory as the kernel and the census count it, round by round.

use std::collections::{BTreeMap, VecDeque};
use std::ops::{Index, IndexMut, Range};

use schemars::JsonSchema;
use serde::{Deserialize, Serialize};

use super::{Bin, Bins, Level, Moment, Sample, Series, Timeline, shutdown_start};

/// Gauges can be negative and series cannot, so they are stored this much higher.
const STORED_ZERO: f64 = (1u64 << 48) as f64;
/// The sum runs between the lowest of this many rounds at each end, so that a step's own churn cancels.
const ROUNDS_AT_AN_END: usize = 4;
const SHARE_AT_AN_END: f64 = 0.02;
const RECENT_SECONDS: f64 = 15.0;

/// Only the changes of a gauge have a meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum Gauge {
    LiveHeap,
    FreeHeap,
    PythonObjects,
    FreePython,
    Mappings,
    Shared,
    File,
    Copied,
    Swapped,
    Processes,
    /// The kernel's own count of all rows but `File`.
    Unreclaimable,
    StrandedFree,
    Threads,
    Descriptors,
    MajorFaults,
}

const GAUGES: usize = Gauge::MajorFaults as usize + 1;

impl Gauge {
    /// The rows of the sum. Each is measured on its own.
    pub const ROWS: [Self; 10] = [
        Self::LiveHeap,
        Self::FreeHeap,
        Self::PythonObjects,
        Self::FreePython,
        Self::Mappings,
        Self::Shared,
        Self::File,
        Self::Copied,
        Self::Swapped,
        Self::Processes,
    ];
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(from = "Vec<(usize, f64)>", into = "Vec<(usize, f64)>")]
pub struct Account {
    gauges: [f64; GAUGES],
    pub bins: Bins,
}

impl Index<Gauge> for Account {
    type Output = f64;

    fn index(&self, gauge: Gauge) -> &f64 {
        &self.gauges[gauge as usize]
    }
}

impl IndexMut<Gauge> for Account {
    fn index_mut(&mut self, gauge: Gauge) -> &mut f64 {
        &mut self.gauges[gauge as usize]
    }
}

// Most of its values are zero, so a recording lists the others by their position.
impl From<Account> for Vec<(usize, f64)> {
    fn from(account: Account) -> Self {
        account.values().copied().enumerate().filter(|(_, value)| *value != 0.0).collect()
    }
}

impl From<Vec<(usize, f64)>> for Account {
    fn from(values: Vec<(usize, f64)>) -> Self {
        let (mut account, values) = (Self::default(), BTreeMap::from_iter(values));
        account
            .values_mut()
            .zip(0..)
            .for_each(|(value, position)| *value = *values.get(&position).unwrap_or(&0.0));
        account
    }
}

impl Account {
    fn values(&self) -> impl Iterator<Item = &f64> {
        self.gauges.iter().chain(&self.bins.0)
    }

    fn values_mut(&mut self) -> impl Iterator<Item = &mut f64> {
        self.gauges.iter_mut().chain(&mut self.bins.0)
    }

    pub fn add(&mut self, other: &Self, factor: f64) {
        self.values_mut().zip(other.values()).for_each(|(ours, theirs)| *ours += factor * theirs);
    }

    pub fn total(&self) -> f64 {
        self[Gauge::Unreclaimable] + self[Gauge::File]
    }
}

/// One process's counters, in bytes.
#[derive(Clone, Debug, Default, Serialize, Deserialize, JsonSchema)]
pub struct Counters {
    pub rss: u64,
    pub pss: u64,
    pub uss: u64,
    pub anonymous: u64,
    pub file: u64,
    pub shared: u64,
    pub swapped: u64,
    pub threads: u64,
    pub descriptors: u64,
    #[serde(skip)]
    pub pss_anonymous: u64,
    #[serde(skip)]
    pub pss_file: u64,
    #[serde(skip)]
    pub pss_shared: u64,
    /// Files in memory that it has open but not mapped: inode and size.
    #[serde(skip)]
    pub unmapped_shared: Vec<(u64, u64)>,
    #[serde(skip)]
    pub major_faults: u64,
}

impl Counters {
    /// Sums the fields that reports and metrics show.
    pub fn plus(self, other: &Self) -> Self {
        Self {
            rss: self.rss + other.rss,
            pss: self.pss + other.pss,
            uss: self.uss + other.uss,
            anonymous: self.anonymous + other.anonymous,
            file: self.file + other.file,
            shared: self.shared + other.shared,
            swapped: self.swapped + other.swapped,
            threads: self.threads + other.threads,
            descriptors: self.descriptors + other.descriptors,
            pss_anonymous: self.pss_anonymous + other.pss_anonymous,
            pss_file: self.pss_file + other.pss_file,
            pss_shared: self.pss_shared + other.pss_shared,
            ..self
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct ProcessLedger {
    pub first: Counters,
    pub last: Counters,
    #[serde(default)]
    first_account: Account,
    /// Of the program that it runs now. A watch that is taken up again goes on from it.
    #[serde(default)]
    pub baseline: Option<Baseline>,
    /// What the kernel cannot drop, along the ledger's timeline. A fork counts shared pages in part.
    pub total: Series,
    /// The most that each gauge has stood above its first reading.
    pub gains: Account,
    pub types: Vec<TypeGrowth>,
}

/// The first reading of one program, from which its gains count.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Baseline {
    pub account: Account,
    pub anonymous: u64,
    pub file: u64,
    pub pss_file: u64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct TypeGrowth {
    /// `None` for dead objects on the interpreter's free lists, which are bounded.
    pub name: Option<String>,
    pub class: usize,
    pub gained: u64,
    pub between: (Moment, Moment),
}

impl TypeGrowth {
    /// Objects a step, or a second.
    pub fn rate(&self, by_steps: bool) -> f64 {
        let (from, to) = self.between;
        let span = if by_steps { (to.step - from.step) as f64 } else { to.seconds - from.seconds };
        if span > 0.0 { self.gained as f64 / span } else { 0.0 }
    }
}

impl ProcessLedger {
    pub fn new(counters: &Counters, account: &Account) -> Self {
        let (first, last) = (counters.clone(), counters.clone());
        let (total, gains, types) = Default::default();
        Self { first, last, first_account: account.clone(), baseline: None, total, gains, types }
    }

    pub fn update(&mut self, counters: &Counters, account: &Account) {
        self.last = counters.clone();
        for ((gain, now), first) in
            self.gains.values_mut().zip(account.values()).zip(self.first_account.values())
        {
            *gain = gain.max(now - first);
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
pub enum LimitSource {
    CgroupV1,
    CgroupV2,
    Machine,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limit {
    pub source: LimitSource,
    pub bytes: u64,
    /// Without the cache that the kernel can drop.
    pub used_bytes: u64,
    pub used_with_cache: u64,
    /// The running total of time that some task has waited for memory.
    pub stalled_seconds: Option<f64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Entry {
    pub moment: Moment,
    pub account: Account,
    pub limit: Option<Limit>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Ledger {
    /// Its samples are the rounds.
    pub timeline: Timeline,
    /// The gauges, and then the bins.
    pub series: Vec<Series>,
    earliest: Vec<Entry>,
    pub recent: VecDeque<Entry>,
    /// By the process's index in the watch.
    #[serde(skip)]
    pub processes: BTreeMap<usize, ProcessLedger>,
    /// Summed over the processes, in the first round and in the last.
    pub job_counters: Option<(Counters, Counters)>,
}

impl Ledger {
    pub fn add(&mut self, moment: Moment, account: Account, limit: Option<Limit>) -> Sample {
        let sample = self.timeline.add(moment);
        self.series.resize_with(GAUGES + Bin::COUNT, Series::default);
        for (series, value) in self.series.iter_mut().zip(account.values()) {
            series.record(sample, Level { bytes: (STORED_ZERO + value) as u64, blocks: 0 });
        }
        let entry = Entry { moment, account, limit };
        if self.earliest.len() < ROUNDS_AT_AN_END {
            self.earliest.push(entry.clone());
        }
        self.recent.push_back(entry);
        while self.recent.len() > ROUNDS_AT_AN_END
            && self.recent[1].moment.seconds < moment.seconds - RECENT_SECONDS
        {
            self.recent.pop_front();
        }
        sample
    }

    /// The lowest and the highest reading in each of the timeline's buckets.
    pub fn readings(&self, gauge: Gauge) -> (Vec<f64>, Vec<f64>) {
        let Some(series) = self.series(gauge) else { return Default::default() };
        let reading = |stored: u64| stored as f64 - STORED_ZERO;
        let floors = series.floors(&self.timeline).into_iter().map(|floor| reading(floor.bytes));
        (floors.collect(), series.peaks(&self.timeline).into_iter().map(reading).collect())
    }

    /// Keeps the rounds of these seconds, and counts from `origin`. Only the watch's own end has a limit.
    pub fn cut(&mut self, seconds: &Range<f64>, origin: Moment) {
        let buckets = self.timeline.buckets_within(seconds);
        if buckets.is_empty() {
            return *self = Self::default();
        }
        let totals = self.processes.values_mut().map(|process| &mut process.total);
        self.series.iter_mut().chain(totals).for_each(|series| series.cut(&self.timeline, &buckets));
        for entry in &mut self.recent {
            entry.moment.seconds -= origin.seconds;
            entry.moment.step = entry.moment.step.saturating_sub(origin.step);
        }
        self.recent.retain(|entry| entry.moment.seconds >= 0.0 && seconds.end.is_infinite());
        self.timeline.cut(&buckets, origin);
        self.earliest = vec![self.floors_of(0)];
        if self.recent.is_empty() {
            self.recent.push_back(self.floors_of(buckets.len() - 1));
        }
    }

    fn floors_of(&self, bucket: usize) -> Entry {
        let mut account = Account::default();
        for (value, series) in account.values_mut().zip(&self.series) {
            *value = series.floors(&self.timeline)[bucket].bytes as f64 - STORED_ZERO;
        }
        Entry { moment: self.timeline.buckets()[bucket].start, account, limit: None }
    }

    pub fn is_whole(&self) -> bool {
        self.series.len() == if self.timeline.buckets().is_empty() { 0 } else { GAUGES + Bin::COUNT }
    }

    /// Offset by a constant. `None` before the first round.
    pub fn series(&self, gauge: Gauge) -> Option<&Series> {
        self.series.get(gauge as usize)
    }

    pub fn bin(&self, bin: Bin) -> Option<&Series> {
        self.series.get(GAUGES + bin.0)
    }

    /// The recent rounds; for a job that has ended, only those up to the peak of its shutdown.
    pub fn before_shutdown(&self, has_ended: bool) -> Vec<&Entry> {
        let total = |index: &usize| self.recent[*index].account.total();
        let start = shutdown_start(0.0, self.timeline.now().seconds);
        let first = self.recent.partition_point(|entry| entry.moment.seconds < start).saturating_sub(1);
        let peak =
            (first..self.recent.len()).max_by(|a, b| total(a).total_cmp(&total(b))).filter(|_| has_ended);
        self.recent.iter().take(peak.map_or(usize::MAX, |peak| peak + 1)).collect()
    }

    /// How each gauge has changed over the watch.
    pub fn change(&self, has_ended: bool) -> Option<Account> {
        let lower = |a: &&Entry, b: &&Entry| a.account.total().total_cmp(&b.account.total());
        let reach = self.timeline.now().seconds * SHARE_AT_AN_END;
        let lowest_near = |rounds: Vec<&Entry>| {
            let end = rounds.first()?.moment.seconds;
            let near = rounds
                .into_iter()
                .take(ROUNDS_AT_AN_END)
                .filter(|it| (it.moment.seconds - end).abs() <= reach);
            near.min_by(lower).map(|entry| entry.account.clone())
        };
        let first = lowest_near(self.earliest.iter().collect())?;
        let mut change = lowest_near(self.before_shutdown(has_ended).into_iter().rev().collect())?;
        change.add(&first, -1.0);
        Some(change)
    }
}
