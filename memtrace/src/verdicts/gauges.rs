//! Judges the job as a whole, by the ledger: the growth that no site's blocks account for.

use super::axis::{Axis, Stretch};
use super::growth::{self, FEWEST_POINTS, Growth};
use super::site::Judge;
use super::{FALSE_ALARMS, Judgement, LEAST_LEAK_BYTES_AN_HOUR, Outcome, Verdict, shapes};
use crate::series::{
    Account, Basis, Bin, Gauge, Level, MemoryKind, Observation, ObservedStack, PYTHON_CLASSES, Series,
    shutdown_start,
};

/// The survey is eager at first. This many of its rounds are kept, however crowded.
const EVEN_POINTS: usize = 28;
const GAUGES_TESTED: f64 = 8.0;
/// The census is noisier than the probes, so its growth must be larger to matter.
const LEAST_BYTES: f64 = 1e6;
const LEAST_PYTHON_BYTES: f64 = 128e3;
const LEAST_COPIED_BYTES: f64 = 4e6;
const LEAST_UNPROVEN_BYTES: f64 = 8e6;
const LEAST_COUNT: f64 = 16.0;
/// Free heap must grow this many times as fast as live heap to be a cause of its own.
const FRAGMENTATION_FACTOR: f64 = 3.0;
/// Headers and alignment can make a leak of tiny blocks cost this many times its bytes.
const OVERHEAD_FACTOR: f64 = 2.5;
const BYTES_A_BLOCK: f64 = 16.0;

pub struct Gauges<'a> {
    observation: &'a Observation,
    axis: Axis<'a>,
}

/// Growth of a gauge, or of a sum of them.
pub struct Rise {
    curve: Vec<f64>,
    growth: Growth,
    pub rate: f64,
}

impl<'a> Gauges<'a> {
    pub fn new(observation: &'a Observation) -> Self {
        let mut axis = Axis::new(&observation.ledger.timeline, observation.clock.is_some());
        let last =
            observation.ledger.before_shutdown(observation.has_ended()).last().map(|it| it.moment.seconds);
        axis.points.retain(|point| Some(point.seconds) <= last);
        let mut gauges = Self { observation, axis };
        if observation.has_ended() {
            gauges.drop_last_frees();
        }
        gauges.axis.even_out(EVEN_POINTS);
        gauges
    }

    /// What a job frees as it ends may stay resident, so the kernel's count does not show that it has begun to.
    fn drop_last_frees(&mut self) {
        let live = self.sum(&[Gauge::LiveHeap, Gauge::PythonObjects]);
        let seconds = self.observation.seconds;
        let shutdown = self.axis.points.partition_point(|point| point.seconds < shutdown_start(0.0, seconds));
        let peak = (shutdown.max(FEWEST_POINTS) - 1..live.len()).max_by(|a, b| live[*a].total_cmp(&live[*b]));
        self.axis.points.truncate(peak.map_or(usize::MAX, |peak| peak + 1));
    }

    pub fn are_enough(&self) -> bool {
        self.axis.points.len() >= FEWEST_POINTS
    }

    /// From zero at the first point.
    fn curve(&self, all: impl IntoIterator<Item = Option<&'a Series>>) -> Vec<f64> {
        let curve = self.axis.curve(all.into_iter().flatten()).bytes;
        let lowest = curve.iter().copied().fold(f64::INFINITY, f64::min);
        curve.iter().map(|value| value - lowest).collect()
    }

    fn sum(&self, gauges: &[Gauge]) -> Vec<f64> {
        self.curve(gauges.iter().map(|gauge| self.observation.ledger.series(*gauge)))
    }

    fn over<'c>(&'c self, y: &'c [f64]) -> Stretch<'c> {
        Stretch { points: &self.axis.points, y }
    }

    fn late_slope(&self, curve: &[f64]) -> f64 {
        growth::slope(self.over(curve).from(self.axis.points.len() / 2))
    }

    /// Over the later half, whether it is significant or not.
    pub fn rate(&self, gauges: &[Gauge]) -> f64 {
        self.late_slope(&self.sum(gauges))
    }

    pub fn python_class_rate(&self, class: usize) -> f64 {
        self.bin_rate(Bin::of_python_class(class))
    }

    fn sum_of_bins(&self, bins: &[Bin]) -> Vec<f64> {
        self.curve(bins.iter().map(|bin| self.observation.ledger.bin(*bin)))
    }

    pub fn bin_rate(&self, bin: Bin) -> f64 {
        self.late_slope(&self.sum_of_bins(&[bin]))
    }

    pub fn floors_of_bins(&self, bins: &[Bin]) -> Vec<f64> {
        self.over(&self.sum_of_bins(bins)).drawn_floors(32)
    }

    pub fn rise_of_bins(&self, bins: &[Bin], alpha: f64) -> Option<Rise> {
        let curve = self.sum_of_bins(bins);
        let growth = self.are_enough().then(|| growth::find(self.over(&curve), alpha))??;
        let rate = growth.rate(self.over(&curve));
        (rate > 0.0 && !growth::ends_level(self.over(&curve), rate)).then_some(Rise { curve, growth, rate })
    }

    pub fn late_gain_of_bins(&self, bins: &[Bin]) -> f64 {
        ongoing_gain(self.over(&self.sum_of_bins(bins)))
    }

    /// Where it was reached, and its height.
    pub fn plateau_of_bins(&self, bins: &[Bin]) -> Option<(f64, f64)> {
        let curve = self.sum_of_bins(bins);
        shapes::plateau(self.over(&curve)).map(|plateau| (self.axis.points[plateau.start].x, plateau.gain))
    }

    /// For each process that ran in the later half.
    pub fn gains_of_bins(&self, bins: &[Bin]) -> Vec<(usize, f64)> {
        self.gains(|account| bins.iter().map(|bin| account.bins[*bin]).sum())
    }

    fn gains(&self, of: impl Fn(&Account) -> f64) -> Vec<(usize, f64)> {
        let middle = self.axis.points[self.axis.points.len() / 2].seconds;
        let ledgers = self.observation.ledger.processes.iter();
        let late = ledgers.filter(|(process, _)| {
            self.observation.processes[**process].until.is_none_or(|until| until >= middle)
        });
        late.map(|(process, ledger)| (*process, of(&ledger.gains))).collect()
    }

    fn shares(&self, gauge: Gauge) -> Vec<(usize, f64)> {
        as_shares(self.gains(|account| account[gauge]))
    }

    /// The first and the last point of the axis.
    pub fn span(&self) -> (f64, f64) {
        (self.axis.points[0].x, self.axis.points[self.axis.points.len() - 1].x)
    }

    pub fn set_growth(&self, judgement: &mut Judgement, rise: &Rise) {
        judgement.set_growth(&rise.growth, self.over(&rise.curve), self.observation);
    }

    /// The bytes by which the interpreter's free lists grow, by size class.
    pub fn dead_object_rates(&self) -> [f64; PYTHON_CLASSES] {
        let mut rates = [0.0; PYTHON_CLASSES];
        let types = self.observation.ledger.processes.values().flat_map(|process| &process.types);
        for dead in types.filter(|growth| growth.name.is_none()) {
            rates[dead.class] += dead.rate(self.axis.by_steps) * (dead.class + 1) as f64 * 16.0;
        }
        rates
    }

    /// Bytes a second in each third of the later half of the watch.
    pub fn recent_speeds(&self, gauge: Gauge) -> Vec<f64> {
        let curve = self.sum(&[gauge]);
        let late = self.over(&curve).from(self.axis.points.len() / 2);
        let floors = late.window_floors(4);
        let seconds =
            |x: f64| late.points.iter().find(|point| point.x == x).map_or(0.0, |point| point.seconds);
        floors
            .windows(2)
            .map(|pair| (pair[1].1 - pair[0].1) / (seconds(pair[1].0) - seconds(pair[0].0)))
            .collect()
    }

    pub fn rise(&self, gauges: &[Gauge], least: f64) -> Option<Rise> {
        let (curve, alpha) = (self.sum(gauges), FALSE_ALARMS / GAUGES_TESTED);
        let whole = self.over(&curve);
        // Copying slows down as fewer shared pages are left, and is the same trouble all along.
        let may_slow = || (gauges == [Gauge::Copied]).then(|| growth::still_rising(whole, alpha)).flatten();
        let growth = self.are_enough().then(|| growth::find(whole, alpha).or_else(may_slow))??;
        let rate = growth.rate(whole);
        let goes_on = gauges == [Gauge::Copied] || !growth::ends_level(whole, rate);
        (goes_on && rate * whole.from(growth.start).span() >= least).then_some(Rise { curve, growth, rate })
    }

    /// A finding without a stack. `gauge` tells which processes have a part in it.
    fn judgement(&self, verdict: Verdict, memory: MemoryKind, gauge: Gauge, rise: &Rise) -> Judgement<'a> {
        let whole = self.over(&rise.curve);
        let mut judgement = Judgement {
            shares: self.shares(gauge),
            last: Level { bytes: rise.curve[whole.len() - 1] as u64, blocks: 0 },
            floors: whole.drawn_floors(32),
            ..Judgement::new(Outcome::Verdict(verdict), memory, Basis::Ledger)
        };
        judgement.set_growth(&rise.growth, whole, self.observation);
        judgement
    }

    /// Adds what the ledger shows to the judgements of the sites. `hints` are the sites of page faults.
    pub fn complete(
        &self,
        judgements: &mut Vec<Judgement<'a>>,
        judge: &Judge<'a, '_>,
        hints: &[Vec<&'a ObservedStack>],
    ) {
        let mut found = Vec::new();
        let mut add = |judgement: Judgement<'a>, hint: Basis| {
            let hints: Vec<_> = hints.iter().filter(|site| site[0].basis == hint).collect();
            found.extend(judge.share_among(judgement, &hints));
        };
        let explained = |kinds: &[MemoryKind]| -> f64 {
            let growing = judgements.iter().filter(|it| kinds.contains(&it.memory) && it.is_growing());
            growing.map(|it| it.bytes_rate + BYTES_A_BLOCK * it.blocks_rate).sum()
        };

        if let Some(rise) = self.rise(&[Gauge::PythonObjects], LEAST_PYTHON_BYTES) {
            let mut leak = self.judgement(Verdict::Leak, MemoryKind::Python, Gauge::PythonObjects, &rise);
            let is_named = |it: &&Judgement| it.is_leak() && it.memory == MemoryKind::Python;
            let named: f64 = judgements.iter().filter(is_named).map(|it| it.bytes_rate).sum();
            let named = named + self.dead_object_rates().iter().sum::<f64>();
            if rise.rate > OVERHEAD_FACTOR * named {
                leak.scale(1.0 - named / rise.rate);
                add(leak, Basis::PoolFaults);
            }
        }
        let live = self.rate(&[Gauge::LiveHeap]).max(explained(&[MemoryKind::Heap]));
        if let Some(rise) =
            self.rise(&[Gauge::FreeHeap], LEAST_BYTES).filter(|it| it.rate > FRAGMENTATION_FACTOR * live)
        {
            let mut judgement =
                self.judgement(Verdict::Fragmentation, MemoryKind::Heap, Gauge::FreeHeap, &rise);
            judgement.is_across_arenas = self.rate(&[Gauge::StrandedFree]) > rise.rate / 2.0;
            add(judgement, Basis::Ledger);
        }
        // A leak copies the shared free heap that it fills, which is no second cause.
        if let Some(rise) = self.rise(&[Gauge::Copied], LEAST_COPIED_BYTES).filter(|rise| rise.rate > live) {
            add(
                self.judgement(Verdict::CopyOnWrite, MemoryKind::Mapping, Gauge::Copied, &rise),
                Basis::CopyFaults,
            );
        }
        // The driver may map pinned memory from its device file, and the kernel cannot drop that.
        let pinned = explained(&[MemoryKind::Pinned]);
        if let Some(rise) =
            self.rise(&[Gauge::File], LEAST_BYTES).filter(|it| it.rate > OVERHEAD_FACTOR * pinned)
        {
            add(self.judgement(Verdict::FileCache, MemoryKind::File, Gauge::File, &rise), Basis::Ledger);
        }
        // A rival of malloc keeps its blocks in mappings, and swap can hide any row.
        let rows = [Gauge::LiveHeap, Gauge::Mappings, Gauge::Shared, Gauge::Processes, Gauge::Swapped];
        let named =
            explained(&[MemoryKind::Heap, MemoryKind::Mapping, MemoryKind::Shared, MemoryKind::Pinned]);
        if let Some(rise) = self.rise(&rows, LEAST_BYTES).filter(|rise| rise.rate > OVERHEAD_FACTOR * named) {
            let row = rows
                .into_iter()
                .max_by(|a, b| self.rate(&[*a]).total_cmp(&self.rate(&[*b])))
                .unwrap_or(rows[0]);
            let memory = memory_of(row);
            let hint = if memory == MemoryKind::Mapping { Basis::FreshFaults } else { Basis::Ledger };
            let mut judgement = self.judgement(Verdict::Unexplained, memory, row, &rise);
            judgement.scale(1.0 - named / rise.rate);
            add(judgement, hint);
        }
        found.retain(|judgement| judgement.bytes_an_hour >= LEAST_LEAK_BYTES_AN_HOUR);
        for (gauge, memory) in
            [(Gauge::Threads, MemoryKind::Threads), (Gauge::Descriptors, MemoryKind::Descriptors)]
        {
            found.extend(self.rise(&[gauge], LEAST_COUNT).map(|rise| Judgement {
                bytes_rate: 0.0,
                blocks_rate: rise.rate,
                bytes_an_hour: 0.0,
                last: Level { bytes: 0, blocks: rise.curve[self.axis.points.len() - 1] as u64 },
                amount: 0.0,
                ..self.judgement(Verdict::Leak, memory, gauge, &rise)
            }));
        }
        judgements.append(&mut found);
        judgements.extend(self.unproven(judgements));
    }

    /// Much growth in the later half that passed no test, and that the other judgements hardly touch.
    fn unproven(&self, judgements: &[Judgement]) -> Option<Judgement<'a>> {
        let curve = self.are_enough().then(|| self.sum(&[Gauge::Unreclaimable]))?;
        let (whole, middle) = (self.over(&curve), curve.len() / 2);
        let amount = ongoing_gain(whole);
        // One jump is something that was set up late.
        let largest_jump = curve[middle..].windows(2).map(|pair| pair[1] - pair[0]).fold(0.0, f64::max);
        let growing = judgements.iter().filter(|it| it.is_growing() || it.needs_action());
        let known: f64 = growing.filter(|it| it.memory != MemoryKind::Gpu).map(|it| it.amount).sum();
        if amount - largest_jump < LEAST_UNPROVEN_BYTES || known >= amount / 10.0 {
            return None;
        }
        let gain = |row: &Gauge| shapes::late_gain(self.over(&self.sum(&[*row])));
        let rows = Gauge::ROWS.into_iter().filter(|row| *row != Gauge::File);
        let row = rows.max_by(|a, b| gain(a).total_cmp(&gain(b)))?;
        Some(Judgement {
            amount,
            held: (whole.x(middle), self.span().1),
            shares: self.shares(row),
            floors: whole.drawn_floors(32),
            ..Judgement::new(Outcome::Undecided, memory_of(row), Basis::Ledger)
        })
    }
}

/// By how much its end lies above all of the earlier half, unless it has levelled off.
fn ongoing_gain(curve: Stretch) -> f64 {
    if shapes::plateau(curve).is_some() { 0.0 } else { shapes::late_gain(curve) }
}

pub fn as_shares(gains: Vec<(usize, f64)>) -> Vec<(usize, f64)> {
    let all = gains.iter().map(|(_, gain)| gain).sum::<f64>().max(1.0);
    gains.into_iter().map(|(process, gain)| (process, gain / all)).collect()
}

fn memory_of(row: Gauge) -> MemoryKind {
    match row {
        Gauge::LiveHeap | Gauge::FreeHeap => MemoryKind::Heap,
        Gauge::PythonObjects | Gauge::FreePython => MemoryKind::Python,
        Gauge::Shared => MemoryKind::Shared,
        _ => MemoryKind::Mapping,
    }
}
