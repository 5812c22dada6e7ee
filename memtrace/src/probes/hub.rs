//! Shares one set of programs among many watches, and sorts the ring's events by whose they are.
//!
//! A watch that falls behind loses its own events, and nobody else's.

use std::ops::ControlFlow;
use std::os::fd::AsFd;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use memtrace_ebpf::event::kind;
use memtrace_ebpf::settings::counter;
use nix::poll::{PollFd, PollFlags, poll};
use rustc_hash::FxHashMap;

use super::events;
use super::feed::Feed;
use super::kernel::{Kernel, KernelError, Ring};
use super::maps::{Account, Counters, Maps};
use crate::sync::{lock, spawn};

pub const MOST_BRANCHES: usize = counter::ACCOUNTS as usize - 1;
const POLL_MS: u8 = 100;
/// A branch is woken at the first, and loses events beyond the second.
const CROWDED_WORDS: usize = 1 << 15;
const MOST_WORDS: usize = 1 << 21;
const MOST_RECORDS_A_TURN: usize = 20_000;

/// Records, each after a word with its length in bytes.
type Queue = Vec<u64>;

struct Inbox {
    queue: Queue,
    is_urgent: bool,
    bell: Arc<Condvar>,
    counters: Arc<Counters>,
}

struct Router {
    ring: Ring,
    maps: Arc<Maps>,
    inboxes: FxHashMap<Account, Inbox>,
}

impl Inbox {
    fn add(&mut self, record: &[u8], is_urgent: bool) {
        let (start, words) = (self.queue.len() + 1, record.len().div_ceil(8));
        if start + words > MOST_WORDS {
            self.counters.dropped.fetch_add(1, Ordering::Relaxed);
            return;
        }
        self.queue.push(record.len() as u64);
        self.queue.resize(start + words, 0);
        bytemuck::cast_slice_mut(&mut self.queue[start..])[..record.len()].copy_from_slice(record);
        if (is_urgent || start > CROWDED_WORDS) && !std::mem::replace(&mut self.is_urgent, true) {
            self.bell.notify_one();
        }
    }
}

impl Router {
    /// Whether it got to the end of the ring.
    fn sort(&mut self) -> bool {
        let (accounts, mut records) = (lock(&self.maps.accounts), 0);
        self.ring.drain(|record| {
            if let Some((header, _)) = events::decode(record)
                && let Some(inbox) = accounts.get(&header.pid).and_then(|it| self.inboxes.get_mut(it))
            {
                inbox.add(record, matches!(header.kind, kind::STACK_COPY | kind::OOM_KILLED));
            }
            records += 1;
            if records < MOST_RECORDS_A_TURN { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
        })
    }
}

pub struct Hub {
    pub kernel: Kernel,
    router: Arc<Mutex<Router>>,
}

impl Hub {
    pub fn load() -> Result<Self, KernelError> {
        let (kernel, ring) = Kernel::load_with(true, true)?;
        let bell = ring.as_fd().try_clone_to_owned();
        let bell = bell.map_err(|error| KernelError::new(&error, "share its ring", "more descriptors"))?;
        let router = Router { ring, maps: kernel.maps.clone(), inboxes: FxHashMap::default() };
        let router = Arc::new(Mutex::new(router));
        let weak = Arc::downgrade(&router);
        spawn("hub", move || {
            while weak.upgrade().map(|router| lock(&router).sort()).is_some() {
                let _ = poll(&mut [PollFd::new(bell.as_fd(), PollFlags::POLLIN)], POLL_MS);
            }
        });
        Ok(Self { kernel, router })
    }

    /// `None` if every account is taken.
    pub fn branch(&self) -> Option<(Kernel, Branch)> {
        let inboxes = &mut lock(&self.router).inboxes;
        let account = (1..counter::ACCOUNTS).find(|account| !inboxes.contains_key(account))?;
        let (kernel, bell) = (self.kernel.with_account(account), Arc::<Condvar>::default());
        let counters = kernel.counters.clone();
        inboxes
            .insert(account, Inbox { queue: Queue::new(), is_urgent: false, bell: bell.clone(), counters });
        Some((kernel, Branch { router: self.router.clone(), account, bell, taken: Queue::new(), next: 0 }))
    }
}

/// Its account is free again when this is dropped, so it must outlive its [`Kernel`].
pub struct Branch {
    router: Arc<Mutex<Router>>,
    account: Account,
    bell: Arc<Condvar>,
    taken: Queue,
    next: usize,
}

impl Feed for Branch {
    fn drain(&mut self, mut take: impl FnMut(&[u8]) -> ControlFlow<()>) -> bool {
        let mut is_current = false;
        loop {
            while let Some((&bytes, rest)) = self.taken[self.next..].split_first() {
                self.next += 1 + (bytes as usize).div_ceil(8);
                if take(&bytemuck::cast_slice(rest)[..bytes as usize]).is_break() {
                    return false;
                }
            }
            if is_current {
                return true;
            }
            let mut router = lock(&self.router);
            is_current = router.sort();
            let Some(inbox) = router.inboxes.get_mut(&self.account) else { return true };
            (self.taken, self.next, inbox.is_urgent) = (std::mem::take(&mut inbox.queue), 0, false);
            if self.taken.is_empty() {
                return is_current;
            }
        }
    }

    fn wait(&mut self, milliseconds: u16) {
        let is_calm = |router: &mut Router| router.inboxes.get(&self.account).is_none_or(|it| !it.is_urgent);
        drop(self.bell.wait_timeout_while(
            lock(&self.router),
            Duration::from_millis(milliseconds.into()),
            is_calm,
        ));
    }
}

impl Drop for Branch {
    fn drop(&mut self) {
        lock(&self.router).inboxes.remove(&self.account);
    }
}
