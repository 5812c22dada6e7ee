//! The report for people.

mod gpu;
mod job;
mod stack;

use console::Style;

use super::units::{bytes, counted, duration, inert, number, sparkline};
use super::{Distribution, Finding, OtherGrowth, Place, Reason, Report, Steps};
use crate::series::{Basis, MemoryKind, Quality};
use crate::verdicts::{FEWEST_POINTS, FEWEST_SECONDS, FEWEST_STEPS, Verdict};

const MOST_LEAKS: usize = 8;
const MOST_OF_A_KIND: usize = 3;
const NOT_CAUGHT: &str = "Its line was not caught. Watch for longer, or raise --overhead.";

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub all_frames: bool,
    pub colour: bool,
}

struct Page<'a> {
    report: &'a Report,
    options: Options,
    text: String,
}

/// Only the requests for which there was no memory.
pub fn render_refusals(report: &Report, options: Options) -> String {
    let mut page = Page { report, options, text: String::new() };
    page.refusals();
    page.text
}

pub fn render(report: &Report, options: Options) -> String {
    let mut page = Page { report, options, text: String::new() };
    page.refusals();
    page.sum();
    page.headline();
    let of = |verdict| report.findings.iter().filter(|it| it.verdict == verdict).collect::<Vec<_>>();
    let with = |reason| report.other_growth.iter().filter(|it| it.reason == reason).collect::<Vec<_>>();
    let serious = report.findings.iter().filter(|it| it.verdict.needs_action());
    let causes = with_twins(serious);
    page.list(&causes.iter().collect::<Vec<_>>(), MOST_LEAKS, |page, findings| page.cause(findings));
    page.limit();
    page.devices();
    page.list(&of(Verdict::FileCache), 1, Page::harmless);
    page.list(&with(Reason::Undecided), MOST_OF_A_KIND, Page::other_growth);
    page.list(&of(Verdict::LevelledOff), MOST_OF_A_KIND, Page::harmless);
    page.list(&of(Verdict::Sawtooth), MOST_OF_A_KIND, Page::harmless);
    page.list(&with(Reason::Turnover), MOST_OF_A_KIND, Page::other_growth);
    page.list(&with(Reason::Bounded), 1, Page::other_growth);
    page.list(&with(Reason::Negligible), 1, Page::other_growth);
    page.outstanding();
    page.footer();
    page.text
}

/// Each finding with those of the same cause on other devices.
fn with_twins<'a>(findings: impl Iterator<Item = &'a Finding>) -> Vec<Vec<&'a Finding>> {
    let mut causes: Vec<Vec<&Finding>> = Vec::new();
    for finding in findings {
        let is_its = |cause: &&mut Vec<&Finding>| {
            let on_other_device =
                |it: &&Finding| it.place.device.is_some() && it.place.device != finding.place.device;
            finding.place.device.is_some()
                && cause.iter().all(on_other_device)
                && (cause[0].verdict, &cause[0].site) == (finding.verdict, &finding.site)
        };
        match causes.iter_mut().find(is_its) {
            Some(cause) => cause.push(finding),
            None => causes.push(vec![finding]),
        }
    }
    causes
}

impl Page<'_> {
    /// Every line goes through here, so that no text of the target's can act on the terminal.
    fn line(&mut self, style: Style, text: &str) {
        self.text += &format!("{}\n", style.force_styling(self.options.colour).apply_to(inert(text)));
    }

    fn plain(&mut self, text: &str) {
        self.line(Style::new(), text);
    }

    fn unit(&self) -> &'static str {
        if self.report.steps.source == Steps::TIME { "second" } else { "step" }
    }

    fn watched(&self) -> String {
        let Report { steps, seconds, .. } = self.report;
        match steps.source.as_str() {
            Steps::TIME => duration(*seconds),
            source => {
                format!("{} ({}, clock: {source})", counted(steps.count as f64, "step"), duration(*seconds))
            }
        }
    }

    fn headline(&mut self) {
        let (report, watched) = (self.report, self.watched());
        let is_undecided = report.other_growth.iter().any(|growth| growth.reason == Reason::Undecided);
        if report.too_short {
            let needed = match report.is_sampled {
                true => format!(
                    "at least {FEWEST_STEPS} logged steps and about {} censuses, or --overhead full",
                    FEWEST_POINTS + 3
                ),
                false => format!("at least {FEWEST_STEPS} logged steps and {FEWEST_SECONDS} s"),
            };
            self.line(
                Style::new().yellow(),
                &format!("Too short to tell: watched {watched}. A verdict needs {needed}."),
            );
        } else if report.needs_action() || report.limit.as_ref().is_some_and(|limit| limit.crawling) {
            // The findings themselves are the headline.
        } else if is_undecided
            || report.quality.lost_events > 0
            || self.grew_unjudged()
            || !report.covers_gpus
        {
            self.line(Style::new().yellow(), &format!("No leak proven in {watched}, but see below."));
        } else {
            self.line(Style::new().green(), &format!("No leak: nothing kept growing in {watched}."));
        }
    }

    fn list<T>(&mut self, items: &[&T], most: usize, show: fn(&mut Self, &T)) {
        let shown = if self.options.all_frames { items.len() } else { items.len().min(most) };
        items[..shown].iter().for_each(|item| show(self, item));
        if shown < items.len() {
            let rest = format!("  and {} smaller like it: see --all-frames or --json", items.len() - shown);
            self.line(Style::new().dim(), &rest);
        }
    }

    fn cause(&mut self, findings: &[&Finding]) {
        self.growing(findings[0]);
        let twins =
            findings[1..].iter().map(|it| format!("{} (+{})", memory(it.place), bytes(it.bytes_per_step)));
        if findings.len() > 1 {
            self.plain(&format!("  Also on {}.", twins.collect::<Vec<_>>().join(", ")));
        }
    }

    fn growing(&mut self, finding: &Finding) {
        let (unit, evidence) = (self.unit(), &finding.evidence);
        let amount = |steps: f64| match finding.count_per_step * steps {
            count if finding.place.memory == MemoryKind::Threads => counted(count, "thread"),
            count if finding.place.memory == MemoryKind::Descriptors => counted(count, "open descriptor"),
            ..0.001 => bytes(finding.bytes_per_step * steps),
            blocks => format!("{} and {}", bytes(finding.bytes_per_step * steps), counted(blocks, "block")),
        };
        let rate = match finding.period_steps {
            Some(period) => format!("{} every {period} {unit}s", amount(period as f64)),
            None => format!("{} a {unit}", amount(1.0)),
        };
        let held = counted((evidence.to_step - evidence.from_step) as f64, unit);
        let label = match finding.verdict {
            Verdict::Fragmentation => "FRAGMENTATION",
            Verdict::CopyOnWrite => "COPY-ON-WRITE",
            Verdict::PoolGrowth => "POOL GROWTH",
            Verdict::Unexplained => "UNEXPLAINED",
            _ => "LEAK",
        };
        let size = match (finding.verdict, finding.place.memory) {
            (_, MemoryKind::Threads | MemoryKind::Descriptors) => String::new(),
            (Verdict::Fragmentation | Verdict::CopyOnWrite, _) => {
                format!(" ({} an hour)", bytes(finding.bytes_per_hour))
            }
            _ => format!(" ({} an hour), {}", bytes(finding.bytes_per_hour), memory(finding.place)),
        };
        let (whose, curve) = (self.processes(&finding.pids), sparkline(&evidence.floors));
        self.line(Style::new().red().bold(), &format!("{label}  +{rate}{size}, {whose} {curve} over {held}"));
        self.stack(&finding.frames);
        self.details(finding);
    }

    fn details(&mut self, finding: &Finding) {
        let explanation = match (finding.verdict, finding.evidence.basis, finding.place.memory) {
            (Verdict::Fragmentation, ..) if self.report.has_leak() => {
                "The heap's free space grows far faster than its live blocks. A leak may pin it: mend that first."
            }
            (Verdict::Fragmentation, ..) => "The heap's free space grows, and its live blocks do not.",
            (Verdict::Unexplained, _, MemoryKind::Heap) if self.report.is_sampled => NOT_CAUGHT,
            (Verdict::Unexplained, _, MemoryKind::Heap) => {
                "No line keeps new blocks: older ones may be filling up."
            }
            (Verdict::Unexplained, ..) => "No traced call or page fault goes with this growth.",
            (Verdict::PoolGrowth, ..) => {
                "PyTorch's cache reserves ever more, and its tensors do not grow with it. This is no leak."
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
            .then(|| format!("Far more in {} than in its peers.", self.processes(&finding.odd_pids)));
        let sizes = finding.block_sizes.as_ref().filter(|_| finding.frames.is_empty());
        let sizes = sizes.map(|sizes| format!("What grows: {}.", blocks_of(sizes)));
        let lines = [Some(explanation), sizes.as_deref(), types.as_deref(), odd.as_deref(), finding.remedy];
        lines
            .into_iter()
            .flatten()
            .filter(|line| !line.is_empty())
            .for_each(|line| self.plain(&format!("  {line}")));
    }

    fn harmless(&mut self, finding: &Finding) {
        let (site, unit) = (site(finding.site.as_deref(), finding.place), self.unit());
        let evidence = &finding.evidence;
        let line = if finding.verdict == Verdict::FileCache {
            format!(
                "File cache, not a leak: +{} a {unit} of clean pages, which the kernel can drop",
                bytes(finding.bytes_per_step)
            )
        } else if finding.verdict == Verdict::LevelledOff {
            let level = bytes(finding.bytes as f64);
            format!("Levelled off, not a leak: {site}, {level}, flat since {unit} {}", evidence.from_step)
        } else {
            let period =
                finding.period_steps.map_or(String::new(), |period| format!(" about every {period} {unit}s"));
            format!(
                "Sawtooth, not a leak: {site}, builds up {} and is released{period}",
                bytes(evidence.change_bytes as f64)
            )
        };
        self.plain(&line);
        self.all_frames(&finding.frames);
    }

    fn other_growth(&mut self, growth: &OtherGrowth) {
        let is_of_job = growth.evidence.basis == Basis::Ledger;
        let site = site(if is_of_job { Some("the job") } else { growth.site.as_deref() }, growth.place);
        let (gain, curve) = (bytes(growth.evidence.change_bytes as f64), sparkline(&growth.evidence.floors));
        let (style, line) = match growth.reason {
            Reason::Undecided if let Some(sizes) = growth.block_sizes.as_ref().filter(|_| is_of_job) => {
                let blocks = blocks_of(sizes);
                (Style::new().yellow(), format!("Growth: {blocks} {curve} gained {gain}. {NOT_CAUGHT}"))
            }
            Reason::Undecided if growth.evidence.basis == Basis::Survivors => (
                Style::new().yellow(),
                format!(
                    "Undecided: {site} keeps blocks of a size that grows {curve}, perhaps {gain}. Watch for longer."
                ),
            ),
            Reason::Undecided => (
                Style::new().yellow(),
                format!(
                    "Undecided: {site} {curve} gained {gain} in the later half, not steadily. Watch for longer."
                ),
            ),
            Reason::Turnover => (
                Style::new(),
                format!(
                    "Turnover, not a leak: {site} kept {gain}, as blocks of the same size from before were freed"
                ),
            ),
            Reason::Bounded => (
                Style::new(),
                format!(
                    "Still filling, not a leak: {site} gained {gain} in a bounded buffer of Python's or PyTorch's own"
                ),
            ),
            Reason::Negligible => (Style::new(), format!("Too little to matter: {site} gained {gain}")),
        };
        self.line(style, &line);
        self.all_frames(&growth.frames);
    }

    fn outstanding(&mut self) {
        for stack in self.report.outstanding.iter().flatten() {
            let (size, blocks) = (bytes(stack.bytes as f64), counted(stack.blocks as f64, "block"));
            self.plain(&format!("Outstanding: {size} in {blocks}, {}", memory(stack.place)));
            self.stack(&stack.frames);
        }
    }

    fn footer(&mut self) {
        let report = self.report;
        let Quality { estimated_overhead, probed_share, bursts, gpu_probed_share, gpu_bursts, .. } =
            report.quality;
        let (slowdown, share) = (number(100.0 * estimated_overhead), number(100.0 * probed_share));
        let mut sentences = Vec::new();
        sentences.extend(report.needs_action().then(|| format!("Watched {}.", self.watched())));
        if report.is_sampled {
            let (unit, bursts) = (self.unit(), counted(bursts.into(), "burst"));
            sentences.push(format!(
                "Probed {share}% of the {unit}s ({bursts}), which slowed the job by about {slowdown}%."
            ));
        } else if report.needs_action() || gpu_bursts > 0 {
            let what = if gpu_bursts > 0 { "Every allocation on the host" } else { "Every allocation" };
            sentences.push(format!("{what} was probed, which slowed the job by about {slowdown}%."));
        }
        if gpu_bursts > 0 {
            let (share, bursts) = (number(100.0 * gpu_probed_share), counted(gpu_bursts.into(), "burst"));
            sentences.push(format!("That includes the GPU's tensors, for {share}% of the time ({bursts})."));
        } else if report.is_sampled && !report.devices.is_empty() {
            sentences.push("That includes every block on the GPU.".into());
        }
        if !sentences.is_empty() {
            self.line(Style::new().dim(), &sentences.join(" "));
        }
        if report.is_sampled && !report.too_short {
            let missed = "Between bursts, a rare leak can go unnamed, and a tiny one can hide among busy blocks of its size.";
            self.line(Style::new().dim(), missed);
        }
        report.notes.iter().for_each(|note| self.line(Style::new().yellow(), &format!("Note: {note}")));
    }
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

fn memory(place: Place) -> String {
    let name = match place.memory {
        MemoryKind::Heap => "heap",
        MemoryKind::Python => "Python objects",
        MemoryKind::Mapping => "mappings",
        MemoryKind::Shared => "shared memory",
        MemoryKind::File => "mapped files",
        MemoryKind::Gpu => return gpu::device_name(place.device.flatten()),
        MemoryKind::Pinned => "pinned memory",
        MemoryKind::Threads => "threads",
        MemoryKind::Descriptors => "descriptors",
    };
    name.into()
}

#[cfg(test)]
mod tests {
    use std::rc::Rc;

    use super::*;
    use crate::series::{Frame, Gauge};
    use crate::verdicts::synthetic::Watch;

    fn text(watch: &Watch) -> String {
        render(&Report::new(&watch.observation, None), Options::default())
    }

    fn leaking_watch(source: &str) -> Watch {
        let mut watch = Watch::new(800);
        let native = [
            "posix_memalign",
            "c10::alloc_cpu",
            "c10::DefaultCPUAllocator::allocate",
            "at::detail::empty_strided_generic",
            "at::empty_strided",
            "at::_ops::clone::redispatch",
            "at::native::clone",
            "c10::impl::wrap_kernel_functor_unboxed_<c10::impl::detail::Wrap<int>>::call",
            "torch::autograd::THPVariable_clone",
        ];
        let line = Frame { source: Some(source.into()), ..Frame::python("main", "/job/train.py", Some(33)) };
        let frames = native.into_iter().map(Frame::placeholder).chain([line]);
        watch.add(33, 1225, |step| 4900.0 * step).frames = frames.map(Rc::new).collect();
        watch
    }

    #[test]
    fn a_leak_leads_with_the_users_line() {
        let mut watch = leaking_watch("history.append(errors.clone())");
        watch.add(27, 66000, |step| 66000.0 * step.min(100.0));
        watch.add(29, 15000, |step| 15000.0 * (step % 200.0));
        watch.keep_ledger(|step| {
            vec![
                (Gauge::LiveHeap, 4964.0 * step + 66000.0 * step.min(100.0)),
                (Gauge::FreeHeap, 2000.0 * step),
            ]
        });
        insta::assert_snapshot!(text(&watch), @r"
        The job grew 12 MB: 11 MB live heap, 1.6 MB free heap
        LEAK  +4.9 KB and 4 blocks a step (353 MB an hour), heap, pid 4242 ▁▁▂▂▃▃▄▄▅▅▆▆▆▇▇█ over 797 steps
          train.py:33 in main    history.append(errors.clone())
          at::native::clone < at::empty_strided < c10::alloc_cpu < posix_memalign
        At this rate it fills its cgroup's 8 GB (1 GB used) in about 14 h (13 h to 22 h).
        Levelled off, not a leak: train.py:27, 6.6 MB, flat since step 99
        Sawtooth, not a leak: train.py:29, builds up 3 MB and is released about every 200 steps
        Watched 800 steps (40 s, clock: torch-backward). Every allocation was probed, which slowed the job by about 0%.
        ");
    }

    #[test]
    fn a_healthy_job_and_a_short_watch_get_one_line_each() {
        assert_eq!(
            text(&Watch::new(800)),
            "No leak: nothing kept growing in 800 steps (40 s, clock: torch-backward).\n"
        );
        assert!(text(&Watch::new(9)).starts_with("Too short to tell: watched 9 steps (450 ms"));
    }

    #[test]
    fn growth_that_too_few_rounds_have_seen_is_no_all_clear() {
        let mut watch = Watch::new(100);
        watch.keep_ledger(|step| vec![(Gauge::Copied, 1e6 * step)]);
        assert!(text(&watch).contains("No leak proven in 100 steps"), "{}", text(&watch));
    }

    #[test]
    fn growth_that_passes_no_test_is_no_all_clear() {
        let mut watch = Watch::new(1000);
        let jumps = |step| [100.0, 560.0, 600.0, 850.0].iter().filter(|jump| step >= **jump).count() as f64;
        watch.keep_ledger(|step| vec![(Gauge::FreeHeap, 2e7 * jumps(step))]);
        let text = text(&watch);
        assert!(text.contains("No leak proven") && text.contains("Undecided: the job "), "{text}");
    }

    #[test]
    fn a_source_line_cannot_act_on_the_terminal() {
        let text = text(&leaking_watch("x\x1b[2J\ry"));
        assert!(text.contains(r"x\u{1b}[2J\ry") && !text.contains(['\x1b', '\r']), "{text}");
    }
}
