//! The lines of the text report that speak of GPUs. Their sizes are binary, as in PyTorch's own messages.

use console::Style;

use super::{Page, Steps};
use crate::report::fold;
use crate::report::gpu::{DeviceMemory, DeviceReport, OutOfMemory, SiteHolder};
use crate::report::units::{binary_bytes, counted, duration, sparkline_of_range};
use crate::series::{Device, MemoryKind};
use crate::verdicts::leading_frame;

const MOST_DEVICES: usize = 8;
const MOST_HOLDERS: usize = 5;
const MOST_REFUSALS: usize = 3;
const LONGEST_SOURCE: usize = 70;

pub fn device_name(device: Option<Device>) -> String {
    device.map_or("GPU".into(), |device| format!("GPU {device}"))
}

/// Every figure that is known of it.
fn figures(memory: &DeviceMemory) -> String {
    let of = |bytes: Option<u64>, what: &str| bytes.map(|bytes| format!("{} {what}", binary_bytes(bytes)));
    let outside =
        if memory.reserved_bytes.is_some() { "outside the cache" } else { "allocated since the attach" };
    let parts = [
        of(memory.allocated_bytes, "allocated"),
        of(memory.reserved_bytes, "reserved"),
        of(memory.unused_bytes, "of that unused"),
        of(Some(memory.outside_cache_bytes).filter(|bytes| *bytes > 0), outside),
        memory.card.as_ref().and_then(|card| {
            of(
                Some(card.bytes - card.used_bytes),
                &format!("of the card's {} free", binary_bytes(card.bytes)),
            )
        }),
    ];
    parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
}

impl Page<'_> {
    fn place(&self, memory: &DeviceMemory) -> String {
        match (&memory.card, memory.device) {
            (Some(card), None) if memory.outside_cache_bytes == 0 => format!("Card {}", card.index),
            _ if self.report.processes.len() == 1 => device_name(memory.device),
            _ => format!("{} in {}", device_name(memory.device), self.processes(&[memory.pid])),
        }
    }

    pub(super) fn devices(&mut self) {
        let mut devices: Vec<&DeviceReport> = self.report.devices.iter().collect();
        // The first to be full must not be among those that are left out.
        let left = |it: &DeviceReport| it.seconds_left.map_or(f64::INFINITY, |left| left.expected);
        devices.sort_by(|a, b| left(a).total_cmp(&left(b)));
        self.list(&devices, MOST_DEVICES, Self::device);
    }

    fn device(&mut self, device: &DeviceReport) {
        self.plain(&format!("{}: {}", self.place(&device.memory), figures(&device.memory)));
        if let Some(peak) = device.peak_allocated_bytes.filter(|_| device.history.len() > 1) {
            let (allocated, reserved): (Vec<_>, Vec<_>) =
                device.history.iter().map(|it| (it.allocated_bytes, it.reserved_bytes)).unzip();
            let [allocated, reserved] = [allocated, reserved].map(|it| sparkline_of_range(&it, peak / 20));
            let peak = binary_bytes(peak);
            self.line(
                Style::new().dim(),
                &format!("  allocated {allocated}  reserved {reserved}  at the peak {peak} allocated"),
            );
        }
        if let Some(left) = device.seconds_left {
            let [expected, earliest, latest] = [left.expected, left.earliest, left.latest].map(duration);
            self.line(
                Style::new().bold(),
                &format!("  At this rate it is full in about {expected} ({earliest} to {latest})."),
            );
        }
    }

    /// The latest first, since that is the one that may have ended the job.
    pub(super) fn refusals(&mut self) {
        let mut refusals: Vec<&OutOfMemory> = self.report.out_of_memory.iter().collect();
        refusals.sort_by(|a, b| a.granted.cmp(&b.granted).then(b.seconds.total_cmp(&a.seconds)));
        self.list(&refusals, MOST_REFUSALS, Self::refusal);
    }

    fn refusal(&mut self, refusal: &OutOfMemory) {
        let what = match refusal.memory {
            MemoryKind::Pinned => "of pinned memory refused".into(),
            _ => format!(
                "refused on {}",
                refusal.place.device.map_or("a GPU".into(), |device| device_name(Some(device)))
            ),
        };
        let when = match refusal.step {
            0 => format!("after {}", duration(refusal.seconds)),
            step => format!("after {}", counted(step as f64, "step")),
        };
        let attempts =
            if refusal.attempts > 1 { format!(", {} times", refusal.attempts) } else { String::new() };
        let (size, whose) = (binary_bytes(refusal.requested_bytes), self.processes(&[refusal.place.pid]));
        let line = format!("{size} {what}, {whose}, {when}{attempts}");
        match refusal.granted {
            true => {
                self.line(Style::new().yellow().bold(), &format!("NEARLY FULL  {line}; a retry was granted"))
            }
            false => self.line(Style::new().red().bold(), &format!("OUT OF MEMORY  {line}")),
        }
        self.stack(&refusal.frames);
        let own = figures(&refusal.place);
        if !own.is_empty() {
            self.plain(&format!("  {own}"));
        }
        self.holders(refusal);
        for other in
            refusal.other_devices.iter().take(if self.options.all_frames { usize::MAX } else { MOST_DEVICES })
        {
            self.plain(&format!("  {}: {}", self.place(other), figures(other)));
        }
        refusal.remedy.iter().for_each(|remedy| self.plain(&format!("  {remedy}")));
        let later_steps = self.report.steps.count.saturating_sub(refusal.step);
        if !refusal.granted && later_steps > 1 && self.report.steps.source != Steps::TIME {
            self.plain(&format!("  The job went on for {later_steps} more steps, so it has handled this."));
        }
    }

    fn holders(&mut self, refusal: &OutOfMemory) {
        let shown =
            refusal.holders.iter().take(if self.options.all_frames { usize::MAX } else { MOST_HOLDERS });
        let mut rows: Vec<(u64, String)> =
            shown.map(|holder| (holder.bytes, describe_holder(holder))).collect();
        let before =
            if refusal.partial { "at most, from before the attach" } else { "from before the attach" };
        rows.push((refusal.unseen_bytes, "or more, allocated between bursts".into()));
        rows.extend(refusal.before_attach_bytes.map(|bytes| (bytes, before.into())));
        for (bytes, text) in rows.into_iter().filter(|(bytes, _)| *bytes > 0) {
            self.plain(&format!("  {:>10} {text}", binary_bytes(bytes)));
        }
    }
}

fn describe_holder(holder: &SiteHolder) -> String {
    let source = leading_frame(&holder.frames).and_then(|index| holder.frames[index].source.as_deref());
    let source =
        source.map_or(String::new(), |it| format!("    {}", console::truncate_str(it, LONGEST_SOURCE, "…")));
    let marks = [
        (!holder.in_cache).then(|| holder.frames.first().map(fold::name)).flatten(),
        holder.partial.then(|| "partial".into()),
    ];
    let marks: String = marks.into_iter().flatten().map(|mark| format!(", {mark}")).collect();
    let site = holder.site.as_deref().unwrap_or("an unknown stack");
    format!("held by {site} ({}{marks}){source}", counted(holder.blocks as f64, "block"))
}
