//! What a report says of GPUs. Their sizes are binary, as in PyTorch's own messages.

use super::{Tone, device_name};
use crate::report::gpu::{DeviceMemory, OutOfMemory, SiteHolder};
use crate::report::units::{binary_bytes, counted, duration};
use crate::report::{Report, Steps, fold};
use crate::series::MemoryKind;
use crate::verdicts::leading_frame;

const LONGEST_SOURCE: usize = 70;

impl DeviceMemory {
    /// Every figure that is known of it.
    pub fn figures(&self) -> String {
        let of =
            |bytes: Option<u64>, what: &str| bytes.map(|bytes| format!("{} {what}", binary_bytes(bytes)));
        let outside =
            if self.reserved_bytes.is_some() { "outside the cache" } else { "allocated since the attach" };
        let parts = [
            of(self.allocated_bytes, "allocated"),
            of(self.reserved_bytes, "reserved"),
            of(self.unused_bytes, "of that unused"),
            of(Some(self.outside_cache_bytes).filter(|bytes| *bytes > 0), outside),
            self.card.as_ref().and_then(|card| {
                of(
                    Some(card.bytes - card.used_bytes),
                    &format!("of the card's {} free", binary_bytes(card.bytes)),
                )
            }),
        ];
        parts.into_iter().flatten().collect::<Vec<_>>().join(", ")
    }
}

impl Report {
    pub(in crate::report) fn place(&self, memory: &DeviceMemory) -> String {
        match (&memory.card, memory.device) {
            (Some(card), None) if memory.outside_cache_bytes == 0 => format!("Card {}", card.index),
            _ if self.processes.len() == 1 => device_name(memory.device),
            _ => format!("{} in {}", device_name(memory.device), self.names(&[memory.pid])),
        }
    }

    /// `None` unless the job has gone on in spite of it.
    pub(in crate::report) fn aftermath(&self, refusal: &OutOfMemory) -> Option<String> {
        let later = self.curves.first_step.saturating_add(self.steps.count).saturating_sub(refusal.step);
        (!refusal.granted && later > 1 && self.steps.source != Steps::TIME)
            .then(|| format!("The job went on for {later} more steps, so it has handled this."))
    }

    /// With its label.
    pub(in crate::report) fn refusal_sentence(&self, refusal: &OutOfMemory) -> (Tone, &'static str, String) {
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
        let (size, whose) = (binary_bytes(refusal.requested_bytes), self.names(&[refusal.place.pid]));
        let line = format!("{size} {what}, {whose}, {when}{attempts}");
        match refusal.granted {
            true => (Tone::Doubtful, "Nearly full", format!("{line}; a retry was granted")),
            false => (Tone::Bad, "Out of memory", line),
        }
    }
}

impl OutOfMemory {
    /// Who held how much, with up to `most` sites.
    pub fn shares(&self, most: usize) -> Vec<(u64, String)> {
        let mut rows: Vec<_> =
            self.holders.iter().take(most).map(|it| (it.bytes, describe_holder(it))).collect();
        let before = if self.partial { "at most, from before the attach" } else { "from before the attach" };
        rows.push((self.unseen_bytes, "or more, allocated between bursts".into()));
        rows.extend(self.before_attach_bytes.map(|bytes| (bytes, before.into())));
        rows.retain(|(bytes, _)| *bytes > 0);
        rows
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
