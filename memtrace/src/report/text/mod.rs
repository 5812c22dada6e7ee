//! The report for a terminal.

mod gpu;
mod kill;
mod stack;

use console::Style;

use super::Report;
use super::finding::{Finding, OtherGrowth, Reason};
use super::units::{bytes, counted, inert, sparkline};
use super::words::{Tone, label, memory};
use crate::verdicts::Verdict;

const MOST_LEAKS: usize = 8;
const MOST_OF_A_KIND: usize = 3;

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub all_frames: bool,
    pub colour: bool,
    /// Of a terminal. Lines that go anywhere else stay whole, for grep.
    pub width: Option<usize>,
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

/// One line, made safe and fitted as those of a report are.
pub fn render_line(style: Style, text: &str, options: Options) -> String {
    let text = inert(text);
    let indent = " ".repeat(text.len() - text.trim_start_matches(' ').len() + 4);
    let wrap = |width| {
        let whole_words = textwrap::Options::new(width).word_splitter(textwrap::WordSplitter::NoHyphenation);
        textwrap::wrap(&text, whole_words.subsequent_indent(&indent))
    };
    let (lines, style) =
        (options.width.map_or(vec![text.as_str().into()], wrap), style.force_styling(options.colour));
    lines.iter().map(|line| format!("{}\n", style.apply_to(line))).collect()
}

pub fn render(report: &Report, options: Options) -> String {
    let mut page = Page { report, options, text: String::new() };
    report.job_sentence().iter().for_each(|job| page.line(Style::new().dim(), job));
    report.scope_sentence().iter().for_each(|scope| page.line(Style::new().cyan(), scope));
    page.comparison();
    page.kills();
    page.refusals();
    report.sum_sentence().iter().for_each(|sum| page.line(Style::new().bold(), sum));
    report.headline().into_iter().for_each(|headline| page.say(headline));
    let of = |verdict| report.findings.iter().filter(|it| it.verdict == verdict).collect::<Vec<_>>();
    let with = |reason| report.other_growth.iter().filter(|it| it.reason == reason).collect::<Vec<_>>();
    let causes = with_twins(report.serious());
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
    report.method().iter().for_each(|line| page.line(Style::new().dim(), line));
    report.notes.iter().for_each(|note| page.say((Tone::Doubtful, format!("Note: {note}"))));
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
        self.text += &render_line(style, text, self.options);
    }

    fn plain(&mut self, text: &str) {
        self.line(Style::new(), text);
    }

    fn say(&mut self, (tone, text): (Tone, String)) {
        let style = match tone {
            Tone::Bad => Style::new().red().bold(),
            Tone::Doubtful => Style::new().yellow(),
            Tone::Good => Style::new().green(),
            Tone::Plain => Style::new(),
        };
        self.line(style, &text);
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
        let (report, evidence) = (self.report, &finding.evidence);
        let held = counted(evidence.to_step.saturating_sub(evidence.from_step) as f64, report.unit());
        let size = match finding.verdict {
            _ if finding.is_counted() => String::new(),
            Verdict::Fragmentation | Verdict::CopyOnWrite => {
                format!(" ({} an hour)", bytes(finding.bytes_per_hour))
            }
            _ => format!(" ({} an hour), {}", bytes(finding.bytes_per_hour), memory(finding.place)),
        };
        let (label, rate) = (label(finding.verdict).to_uppercase(), report.rate(finding));
        let (whose, curve) = (report.names(&finding.pids), sparkline(&evidence.floors));
        self.say((Tone::Bad, format!("{label}  +{rate}{size}, {whose} {curve} over {held}")));
        self.stack(&finding.frames);
        for line in report.explanations(finding).iter().map(String::as_str).chain(finding.remedy) {
            self.plain(&format!("  {line}"));
        }
    }

    fn limit(&mut self) {
        match self.report.limit_sentence() {
            Some((Tone::Bad, sentence)) => self.say((Tone::Bad, format!("CRAWLING  {sentence}"))),
            Some((_, sentence)) => self.line(Style::new().bold(), &sentence),
            None => {}
        }
    }

    fn harmless(&mut self, finding: &Finding) {
        self.plain(&self.report.harmless(finding));
        self.all_frames(&finding.frames);
    }

    fn other_growth(&mut self, growth: &OtherGrowth) {
        self.say(growth.sentence(&format!(" {}", sparkline(&growth.evidence.floors))));
        self.all_frames(&growth.frames);
    }

    fn comparison(&mut self) {
        let Some(changes) = &self.report.comparison else { return };
        self.line(Style::new().bold(), &self.report.comparison_sentence().1);
        for change in changes {
            let (tone, label) = change.status.label();
            self.say((tone, format!("  {:<9} {}", label.to_uppercase(), change.text)));
        }
        self.plain("");
    }

    fn outstanding(&mut self) {
        for stack in self.report.outstanding.iter().flatten() {
            let (size, blocks) = (bytes(stack.bytes as f64), counted(stack.blocks as f64, "block"));
            self.plain(&format!("Outstanding: {size} in {blocks}, {}", memory(stack.place)));
            self.stack(&stack.frames);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::Arc;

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
        watch.add(33, 1225, |step| 4900.0 * step).frames = frames.map(Arc::new).collect();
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
    fn a_narrow_terminal_gets_whole_words_and_loses_none() {
        let watch = leaking_watch("history.append(错误.clone())");
        let narrow =
            render(&Report::new(&watch.observation, None), Options { width: Some(40), ..Options::default() });
        assert!(narrow.lines().all(|line| console::measure_text_width(line) <= 40), "{narrow}");
        assert!(narrow.split_whitespace().eq(text(&watch).split_whitespace()), "{narrow}");
    }

    #[test]
    fn a_source_line_cannot_act_on_the_terminal() {
        let text = text(&leaking_watch("x\x1b[2J\ry"));
        assert!(text.contains(r"x\u{1b}[2J\ry") && !text.contains(['\x1b', '\r']), "{text}");
    }
}
