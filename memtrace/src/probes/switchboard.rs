//! Holds the links of the allocators' probes, and takes them off if the engine is too busy to.

use std::sync::{Arc, Mutex};
use std::thread::JoinHandle;
use std::time::Duration;

use super::links::Links;
use super::meter::Meter;
use crate::sync::lock;
use crate::target::Pid;

/// The longer pause is for probes that nothing hits, such as the GPU's in a job without one.
const GUARD_EVERY: [Duration; 2] = [Duration::from_millis(20), Duration::from_millis(320)];

/// When a probe comes off.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Group {
    /// At the end of a burst.
    Allocations,
    /// At the end of its tail.
    Releases,
}

struct State {
    open: Vec<(Pid, Group, Links)>,
    /// The reading of the meter at which the guard steps in.
    limit: f64,
    meter: Option<Meter>,
    has_guard: bool,
    has_tripped: bool,
    closers: Vec<JoinHandle<()>>,
}

impl State {
    /// Closing waits for the kernel, so it is done on a thread of its own.
    fn close_later(&mut self, links: Links) {
        self.closers.retain(|closer| !closer.is_finished());
        self.closers.extend(std::thread::Builder::new().spawn(move || drop(links)));
    }

    fn trip(&mut self) {
        let links = self.take(|_, _| true);
        self.has_tripped |= !links.is_empty();
        self.close_later(links);
    }

    fn take(&mut self, is_meant: impl Fn(Pid, Group) -> bool) -> Links {
        let mut links = Links::default();
        self.open.extract_if(.., |(pid, group, _)| is_meant(*pid, *group)).for_each(|it| links.absorb(it.2));
        links
    }
}

pub struct Switchboard(Arc<Mutex<State>>);

/// Runs for as long as any probes are on.
fn guard(state: &Mutex<State>, meter: &Meter) {
    let ([least, most], mut spent) = (GUARD_EVERY, meter.spent());
    let mut pause = least;
    loop {
        std::thread::sleep(pause);
        let before = std::mem::replace(&mut spent, meter.spent());
        pause = if spent > before { least } else { most.min(2 * pause) };
        let mut state = lock(state);
        if state.open.is_empty() {
            state.has_guard = false;
            return;
        }
        if spent > state.limit {
            state.trip();
        }
    }
}

impl Switchboard {
    /// Without a meter there is no guard.
    pub fn new(meter: Option<Meter>) -> Self {
        let (open, closers) = Default::default();
        let state =
            State { open, limit: f64::INFINITY, meter, has_guard: false, has_tripped: false, closers };
        Self(Arc::new(Mutex::new(state)))
    }

    pub fn add(&self, pid: Pid, group: Group, links: Links) {
        if links.is_empty() {
            return;
        }
        let mut state = lock(&self.0);
        state.open.push((pid, group, links));
        if let Some(meter) = state.meter.clone().filter(|_| !state.has_guard) {
            let shared = self.0.clone();
            state.has_guard = std::thread::Builder::new()
                .name("guard".into())
                .spawn(move || guard(&shared, &meter))
                .is_ok();
        }
    }

    pub fn set_limit(&self, spent: f64) {
        lock(&self.0).limit = spent;
    }

    /// Takes the probes off as the guard would, if there is one.
    pub fn trip(&self) {
        Some(lock(&self.0))
            .filter(|state| state.meter.is_some())
            .into_iter()
            .for_each(|mut state| state.trip());
    }

    /// Whether the guard has taken the probes off since this was last asked.
    pub fn has_tripped(&self) -> bool {
        std::mem::take(&mut lock(&self.0).has_tripped)
    }

    pub fn has(&self, pid: Pid) -> bool {
        lock(&self.0).open.iter().any(|(open, ..)| *open == pid)
    }

    pub fn take(&self, is_meant: impl Fn(Pid, Group) -> bool) -> Links {
        lock(&self.0).take(is_meant)
    }

    pub fn close_later(&self, links: Links) {
        lock(&self.0).close_later(links);
    }

    pub fn is_closing(&self) -> bool {
        let closers = &mut lock(&self.0).closers;
        closers.retain(|closer| !closer.is_finished());
        !closers.is_empty()
    }

    /// Closes these links with all of its own, and waits until they are gone.
    pub fn close_all(&self, others: Links) {
        let mut links = self.take(|_, _| true);
        links.absorb(others);
        drop(links);
        self.wait_until_closed();
    }

    pub fn wait_until_closed(&self) {
        let closers = std::mem::take(&mut lock(&self.0).closers);
        closers.into_iter().for_each(|closer| _ = closer.join());
    }
}

impl Drop for Switchboard {
    fn drop(&mut self) {
        self.close_all(Links::default());
    }
}
