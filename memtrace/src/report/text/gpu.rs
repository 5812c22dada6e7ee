//! The lines of the text report that speak of GPUs.

use console::Style;

use super::Page;
use crate::report::gpu::{DeviceReport, OutOfMemory};
use crate::report::units::{binary_bytes, sparkline_of_range};
use crate::report::words::time_left;

const MOST_DEVICES: usize = 8;
const MOST_HOLDERS: usize = 5;
const MOST_REFUSALS: usize = 3;

impl Page<'_> {
    pub(super) fn devices(&mut self) {
        let mut devices: Vec<&DeviceReport> = self.report.devices.iter().collect();
        // The first to be full must not be among those that are left out.
        let left = |it: &DeviceReport| it.seconds_left.map_or(f64::INFINITY, |left| left.expected);
        devices.sort_by(|a, b| left(a).total_cmp(&left(b)));
        self.list(&devices, MOST_DEVICES, Self::device);
    }

    fn device(&mut self, device: &DeviceReport) {
        self.plain(&format!("{}: {}", self.report.place(&device.memory), device.memory.figures()));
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
            self.line(Style::new().bold(), &format!("  At this rate it is full {}.", time_left(left)));
        }
    }

    /// The latest first, since that is the one that may have ended the job.
    pub(super) fn refusals(&mut self) {
        let mut refusals: Vec<&OutOfMemory> = self.report.out_of_memory.iter().collect();
        refusals.sort_by(|a, b| a.granted.cmp(&b.granted).then(b.seconds.total_cmp(&a.seconds)));
        self.list(&refusals, MOST_REFUSALS, Self::refusal);
    }

    fn refusal(&mut self, refusal: &OutOfMemory) {
        let (tone, label, line) = self.report.refusal_sentence(refusal);
        self.say((tone, format!("{}  {line}", label.to_uppercase())));
        self.stack(&refusal.frames);
        let own = refusal.place.figures();
        if !own.is_empty() {
            self.plain(&format!("  {own}"));
        }
        self.holders(refusal);
        for other in
            refusal.other_devices.iter().take(if self.options.all_frames { usize::MAX } else { MOST_DEVICES })
        {
            self.plain(&format!("  {}: {}", self.report.place(other), other.figures()));
        }
        refusal.remedy.iter().for_each(|remedy| self.plain(&format!("  {remedy}")));
        self.report.aftermath(refusal).iter().for_each(|sentence| self.plain(&format!("  {sentence}")));
    }

    fn holders(&mut self, refusal: &OutOfMemory) {
        for (bytes, text) in refusal.shares(if self.options.all_frames { usize::MAX } else { MOST_HOLDERS }) {
            self.plain(&format!("  {:>10} {text}", binary_bytes(bytes)));
        }
    }
}
