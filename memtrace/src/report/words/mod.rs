//! What a report says, in the same sentences in every format.

mod gpu;
pub(super) mod hold;
mod kill;

use super::finding::{Distribution, Finding, OtherGrowth, Place, Reason};
use super::units::{bytes, counted, duration, number};
use super::{Report, Steps};
use crate::series::{Basis, Device, Gauge, LimitSource, MemoryKind, Quality};
use crate::verdicts::{FEWEST_POINTS, FEWEST_SECONDS, FEWEST_STEPS, Forecast, Verdict};

const NOT_CAUGHT: &str = "Its line was not caught. Watch for longer, or raise --overhead.";
/// A job without findings whose memory moved by less than this gets no sum.
const LEAST_CHANGE: u64 = 8_000_000;
const MOST_NAMED: usize = 3;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tone {
    Bad,
    Doubtful,
    Good,
    Plain,
}

pub fn label(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Leak => "Leak",
        Verdict::LevelledOff => "Levelled off",
        Verdict::Sawtooth => "Sawtooth",
        Verdict::Fragmentation => "Fragmentation",
        Verdict::CopyOnWrite => "Copy-on-write",
        Verdict::FileCache => "File cache",
        Verdict::PoolGrowth => "Pool growth",
        Verdict::Unexplained => "Unexplained",
    }
}

pub fn row_name(gauge: Gauge) -> &'static str {
    match gauge {
        Gauge::LiveHeap => "live heap",
        Gauge::FreeHeap => "free heap",
        Gauge::PythonObjects => "Python objects",
        Gauge::FreePython => "free Python pools",
        Gauge::Shared => "shared",
        Gauge::File => "file pages",
        Gauge::Copied => "copied pages",
        Gauge::Swapped => "swapped",
        Gauge::Processes => "new processes",
        _ => "other mappings",
    }
}

pub fn device_name(device: Option<Device>) -> String {
    device.map_or("GPU".into(), |device| format!("GPU {device}"))
}

pub fn memory(place: Place) -> String {
    let name = match place.memory {
        MemoryKind::Heap => "heap",
        MemoryKind::Python => "Python objects",
        MemoryKind::Mapping => "mappings",
        MemoryKind::Shared => "shared memory",
        MemoryKind::File => "mapped files",
        MemoryKind::Gpu => return device_name(place.device.flatten()),
        MemoryKind::Pinned => "pinned memory",
        MemoryKind::Threads => "threads",
        MemoryKind::Descriptors => "descriptors",
    };
    name.into()
}

/// As in "leak at train.py:33 (heap)".
pub fn title(verdict: Verdict, site: Option<&str>, place: Place) -> String {
    let growth = if verdict == Verdict::Unexplained { " growth" } else { "" };
    let site = site.map_or(String::new(), |site| format!(" at {site}"));
    format!("{}{growth}{site} ({})", label(verdict).to_lowercase(), memory(place))
}

pub fn limit_name(source: LimitSource, limit: u64) -> String {
    let whose = if source == LimitSource::Machine { "the machine's" } else { "its cgroup's" };
    format!("{whose} {}", bytes(limit as f64))
}

pub fn time_left(left: Forecast) -> String {
    let [expected, earliest, latest] = [left.expected, left.earliest, left.latest].map(duration);
    format!("in about {expected} ({earliest} to {latest})")
}

fn blocks_of(sizes: &Distribution) -> String {
    match (bytes(sizes.min), bytes(sizes.max)) {
        (least, most) if least == most => format!("blocks of about {least}"),
        (least, most) => format!("blocks of {least} to {most}"),
    }
}

fn site(site: Option<&str>, place: Place) -> String {
    let site =
        if place.is_reserve { "the reserve of PyTorch's cache" } else { site.unwrap_or("an unknown stack") };
    if place.memory == MemoryKind::Heap { site.to_owned() } else { format!("{site} ({})", memory(place)) }
}

impl Finding {
    pub fn title(&self) -> String {
        title(self.verdict, self.site.as_deref(), self.place)
    }

    /// Threads and descriptors have no bytes.
    pub fn is_counted(&self) -> bool {
        matches!(self.place.memory, MemoryKind::Threads | MemoryKind::Descriptors)
    }

    /// An amount of what it leaks.
    pub fn amount(&self, amount: f64) -> String {
        match self.place.memory {
            MemoryKind::Threads => counted(amount, "thread"),
            MemoryKind::Descriptors => counted(amount, "open descriptor"),
            _ => bytes(amount),
        }
    }

    pub fn amount_per_step(&self) -> f64 {
        if self.is_counted() { self.count_per_step } else { self.bytes_per_step }
    }
}

impl OtherGrowth {
    /// `curve` is drawn into the sentence, and begins with a space.
    pub fn sentence(&self, curve: &str) -> (Tone, String) {
        let is_of_job = self.evidence.basis == Basis::Ledger;
        let site = site(if is_of_job { Some("the job") } else { self.site.as_deref() }, self.place);
        let gain = bytes(self.evidence.change_bytes as f64);
        let sentence = match self.reason {
            Reason::Undecided if let Some(sizes) = self.block_sizes.as_ref().filter(|_| is_of_job) => {
                format!("Growth: {}{curve} gained {gain}. {NOT_CAUGHT}", blocks_of(sizes))
            }
            Reason::Undecided if self.evidence.basis == Basis::Survivors => {
                format!(
                    "Undecided: {site} keeps blocks of a size that grows{curve}, perhaps {gain}. Watch for longer."
                )
            }
            Reason::Undecided => {
                format!(
                    "Undecided: {site}{curve} gained {gain} in the later half, not steadily. Watch for longer."
                )
            }
            Reason::Turnover => {
                format!(
                    "Turnover, not a leak: {site} kept {gain}, as blocks of the same size from before were freed"
                )
            }
            Reason::Bounded => {
                format!(
                    "Still filling, not a leak: {site} gained {gain} in a bounded buffer of Python's or PyTorch's own"
                )
            }
            Reason::Negligible => format!("Too little to matter: {site} gained {gain}"),
        };
        (if self.reason == Reason::Undecided { Tone::Doubtful } else { Tone::Plain }, sentence)
    }
}

impl Report {
    pub(super) fn unit(&self) -> &'static str {
        if self.steps.source == Steps::TIME { "second" } else { "step" }
    }

    pub(super) fn watched(&self) -> String {
        let seconds = duration(self.seconds);
        match self.steps.source.as_str() {
            Steps::TIME => seconds,
            source => format!("{} ({seconds}, clock: {source})", counted(self.steps.count as f64, "step")),
        }
    }

    /// By their roles, where the job has more than one process.
    pub(super) fn names(&self, pids: &[u32]) -> String {
        let name = |pid: &u32| self.processes.iter().rfind(|it| it.pid == *pid).map_or("", |it| &it.name);
        match pids {
            [] => "the job".into(),
            [pid] if self.processes.len() == 1 => format!("pid {pid}"),
            _ if pids.len() > MOST_NAMED => format!("{} processes", pids.len()),
            _ => pids.iter().map(|pid| format!("{} (pid {pid})", name(pid))).collect::<Vec<_>>().join(", "),
        }
    }

    pub(super) fn job_sentence(&self) -> Option<String> {
        let job = self.job.as_ref()?;
        let path: Vec<&str> =
            [&job.namespace, &job.pod, &job.container].into_iter().flatten().map(String::as_str).collect();
        let name =
            if path.is_empty() { format!("Job {}", job.id) } else { format!("Container {}", path.join("/")) };
        Some(format!("{name} of {}.", job.user))
    }

    pub(super) fn scope_sentence(&self) -> Option<String> {
        let scope = self.scope.as_ref()?;
        let steps = scope.steps.map(|(first, last)| format!("{}s {first} to {last}", self.unit()));
        let processes = (!scope.pids.is_empty()).then(|| self.names(&scope.pids));
        let kinds =
            scope.memory.iter().map(|kind| memory(Place::new(*kind, None))).collect::<Vec<_>>().join(" and ");
        let parts: Vec<String> =
            [steps, processes, Some(kinds).filter(|it| !it.is_empty())].into_iter().flatten().collect();
        let rest = if scope.steps.is_none() || parts.len() > 1 {
            " The sum and the forecast are the whole job's."
        } else {
            ""
        };
        Some(format!("Only {}.{rest}", parts.join(", ")))
    }

    /// `None` where the findings themselves are the headline.
    pub(super) fn headline(&self) -> Option<(Tone, String)> {
        let watched = self.watched();
        if self.too_short {
            let needed = match self.is_sampled {
                true => format!(" and about {} censuses, or --overhead full", FEWEST_POINTS + 3),
                false => format!(" and {FEWEST_SECONDS} s"),
            };
            let needs = match self.scope.as_ref().and_then(|scope| scope.steps) {
                Some(_) if self.is_sampled => {
                    format!("A range needs {FEWEST_POINTS} censuses, which grow rarer as a watch goes on")
                }
                Some(_) => format!(
                    "A range needs {FEWEST_STEPS} steps, {FEWEST_SECONDS} s and a twentieth of the watch"
                ),
                None => format!("A verdict needs at least {FEWEST_STEPS} logged steps{needed}"),
            };
            Some((Tone::Doubtful, format!("Too short to tell: watched {watched}. {needs}.")))
        } else if self.needs_action()
            || self.was_killed()
            || self.limit.as_ref().is_some_and(|limit| limit.crawling)
        {
            None
        } else if self.has_doubts() || self.other_growth.iter().any(|it| it.reason == Reason::Undecided) {
            Some((Tone::Doubtful, format!("No leak proven in {watched}, but see below.")))
        } else {
            Some((Tone::Good, format!("No leak: nothing kept growing in {watched}.")))
        }
    }

    /// Whether the kernel has killed it in its last moments.
    pub(super) fn was_killed(&self) -> bool {
        let has_ended = self.processes.iter().all(|process| process.ended_after_seconds.is_some());
        has_ended && self.oom_kills.last().is_some_and(|kill| self.seconds - kill.seconds < kill.last_seconds)
    }

    /// Whether something may have grown without a trace in the report.
    pub(super) fn has_doubts(&self) -> bool {
        let has_grown = self.ledger.as_ref().is_some_and(|sum| sum.grew_bytes >= LEAST_CHANGE as i64);
        self.quality.lost_events > 0 || (has_grown && !self.covers_ledger) || !self.covers_gpus
    }

    pub(super) fn sum_sentence(&self) -> Option<String> {
        let is_notable = |grew: i64| self.needs_action() || grew.unsigned_abs() >= LEAST_CHANGE;
        let sum = self.ledger.as_ref().filter(|sum| !self.too_short && is_notable(sum.grew_bytes))?;
        let mut rows: Vec<(i64, &str)> = sum.rows.iter().map(|row| (row.bytes, row_name(row.kind))).collect();
        rows.sort_by_key(|(bytes, _)| std::cmp::Reverse(*bytes));
        rows.push((sum.unexplained_bytes, "unexplained"));
        let least = rows.iter().map(|(bytes, _)| bytes.unsigned_abs()).max().unwrap_or(0) / 100;
        rows.retain(|(size, _)| size.unsigned_abs() > least);
        let rows: Vec<String> =
            rows.iter().map(|(size, name)| format!("{} {name}", bytes(*size as f64))).collect();
        let verb = if sum.grew_bytes < 0 { "shrank" } else { "grew" };
        let line =
            format!("The job {verb} {}: {}", bytes(sum.grew_bytes.unsigned_abs() as f64), rows.join(", "));
        Some(line.trim_end_matches(": ").into())
    }

    /// It is `Bad` if the job is crawling.
    pub(super) fn limit_sentence(&self) -> Option<(Tone, String)> {
        let outlook = self.limit.as_ref().filter(|_| !self.was_killed())?;
        let limit = limit_name(outlook.source, outlook.bytes);
        if outlook.crawling {
            return Some((
                Tone::Bad,
                format!("The job has filled {limit}, and spends its time reclaiming or swapping."),
            ));
        }
        let (used, left) = (bytes(outlook.used_bytes as f64), time_left(outlook.seconds_left?));
        Some((Tone::Plain, format!("At this rate it fills {limit} ({used} used) {left}.")))
    }

    /// As in "4.9 KB and 4 blocks a step".
    pub(super) fn rate(&self, finding: &Finding) -> String {
        let amount = |steps: f64| match (
            finding.amount(finding.amount_per_step() * steps),
            finding.count_per_step * steps,
        ) {
            (amount, blocks) if finding.is_counted() || blocks < 0.001 => amount,
            (amount, blocks) => format!("{amount} and {}", counted(blocks, "block")),
        };
        match finding.period_steps {
            Some(period) => format!("{} every {period} {}s", amount(period as f64), self.unit()),
            None => format!("{} a {}", amount(1.0), self.unit()),
        }
    }

    /// What a finding that needs action means. Its remedy is not among them.
    pub(super) fn explanations(&self, finding: &Finding) -> Vec<String> {
        let explanation = match (finding.verdict, finding.evidence.basis, finding.place.memory) {
            (Verdict::Fragmentation, ..) if self.has_leak() => {
                "The heap's free space grows far faster than its live blocks. A leak may pin it: mend that first."
            }
            (Verdict::Fragmentation, ..) => "The heap's free space grows, and its live blocks do not.",
            (Verdict::Unexplained, _, MemoryKind::Heap) if self.is_sampled => NOT_CAUGHT,
            (Verdict::Unexplained, _, MemoryKind::Heap) => {
                "No line keeps new blocks: older ones may be filling up."
            }
            (Verdict::Unexplained, ..) => "No traced call or page fault goes with this growth.",
            (Verdict::PoolGrowth, ..) => {
                "PyTorch's cache reserves ever more, and its tensors do not grow with it. This is no leak."
            }
            (_, Basis::Ledger, MemoryKind::Python) if !self.is_sampled => {
                "Its line was not caught. Objects are probed only once their growth stands out, so watch for longer."
            }
            (_, Basis::Ledger, MemoryKind::Python | MemoryKind::Gpu) => NOT_CAUGHT,
            (_, Basis::FreshFaults, _) => "This line writes to new pages. Their allocator cannot be traced.",
            (_, Basis::PoolFaults, _) => {
                "A likely line: it opens new pools. This build's small objects cannot be traced."
            }
            _ => "",
        };
        let types = finding.types.iter().map(|it| format!("{} {}", number(it.count_per_step), it.name));
        let types = types.collect::<Vec<_>>().join(", ");
        let types = (!types.is_empty()).then(|| format!("Types that grow: {types} a {}.", self.unit()));
        let odd = (!finding.odd_pids.is_empty())
            .then(|| format!("Far more in {} than in its peers.", self.names(&finding.odd_pids)));
        let sizes = finding.block_sizes.as_ref().filter(|_| finding.frames.is_empty());
        let sizes = sizes.map(|sizes| format!("What grows: {}.", blocks_of(sizes)));
        let hold = finding.hold.as_ref().map(hold::sentence);
        [Some(explanation.to_owned()).filter(|it| !it.is_empty()), hold, sizes, types, odd]
            .into_iter()
            .flatten()
            .collect()
    }

    /// For a finding that needs no action.
    pub(super) fn harmless(&self, finding: &Finding) -> String {
        let (site, unit, evidence) =
            (site(finding.site.as_deref(), finding.place), self.unit(), &finding.evidence);
        match finding.verdict {
            Verdict::FileCache => {
                let rate = bytes(finding.bytes_per_step);
                format!("File cache, not a leak: +{rate} a {unit} of clean pages, which the kernel can drop")
            }
            Verdict::LevelledOff => {
                let level = bytes(finding.bytes as f64);
                format!("Levelled off, not a leak: {site}, {level}, flat since {unit} {}", evidence.from_step)
            }
            _ => {
                let period =
                    finding.period_steps.map_or(String::new(), |it| format!(" about every {it} {unit}s"));
                let height = bytes(evidence.change_bytes as f64);
                format!("Sawtooth, not a leak: {site}, builds up {height} and is released{period}")
            }
        }
    }

    /// How the job was watched, and what that can miss.
    pub(super) fn method(&self) -> Vec<String> {
        let Quality { estimated_overhead, probed_share, bursts, gpu_probed_share, gpu_bursts, .. } =
            self.quality;
        let (slowdown, share) = (number(100.0 * estimated_overhead), number(100.0 * probed_share));
        let mut sentences =
            Vec::from_iter(self.needs_action().then(|| format!("Watched {}.", self.watched())));
        if self.is_sampled {
            let (unit, bursts) = (self.unit(), counted(bursts.into(), "burst"));
            sentences.push(format!(
                "Probed {share}% of the {unit}s ({bursts}), which slowed the job by about {slowdown}%."
            ));
        } else if self.needs_action() || gpu_bursts > 0 {
            let what = if gpu_bursts > 0 { "Every allocation on the host" } else { "Every allocation" };
            sentences.push(format!("{what} was probed, which slowed the job by about {slowdown}%."));
        }
        if gpu_bursts > 0 {
            let (share, bursts) = (number(100.0 * gpu_probed_share), counted(gpu_bursts.into(), "burst"));
            sentences.push(format!("That includes the GPU's tensors, for {share}% of the time ({bursts})."));
        } else if self.is_sampled && !self.devices.is_empty() {
            sentences.push("That includes every block on the GPU.".into());
        }
        let missed = "Between bursts, a rare leak can go unnamed, and a tiny one can hide among busy blocks of its size.";
        let missed = (self.is_sampled && !self.too_short).then(|| missed.to_owned());
        Some(sentences.join(" ")).filter(|it| !it.is_empty()).into_iter().chain(missed).collect()
    }
}
