//! Which device each thread's CUDA calls go to. The calls themselves do not say.

use rustc_hash::FxHashMap;

use crate::probes::cuda::Selection;
use crate::series::Device;

/// Bounds each table, in a job that keeps making threads or contexts.
const MOST_REMEMBERED: usize = 1 << 16;
const DEEPEST_STACK: usize = 64;

#[derive(Default)]
pub struct Choices {
    contexts: FxHashMap<u64, Device>,
    /// Each thread's stack of contexts, as far as it has been seen.
    threads: FxHashMap<u32, Vec<Option<Device>>>,
}

impl Choices {
    pub fn of(&self, thread: u32) -> Option<Device> {
        *self.threads.get(&thread)?.last()?
    }

    pub fn apply(&mut self, thread: u32, selection: Selection) {
        if self.threads.len().max(self.contexts.len()) >= MOST_REMEMBERED {
            *self = Self::default();
        }
        let stack = self.threads.entry(thread).or_default();
        if matches!(selection, Selection::Device(_) | Selection::Context(_) | Selection::Pop) {
            stack.pop();
        }
        match selection {
            Selection::Device(device) => stack.push(device),
            // A null context pops the stack.
            Selection::Pop | Selection::Context(0) => {}
            Selection::Context(context) | Selection::Push(context) => {
                stack.push(self.contexts.get(&context).copied())
            }
            Selection::Open { context, device, is_pushed } => {
                self.contexts.remove(&context);
                self.contexts.extend(device.map(|device| (context, device)));
                stack.extend(is_pushed.then_some(device));
            }
        }
        stack.drain(..stack.len().saturating_sub(DEEPEST_STACK));
    }

    /// For when the next choices will go unseen.
    pub fn forget_threads(&mut self) {
        self.threads.clear();
    }
}
