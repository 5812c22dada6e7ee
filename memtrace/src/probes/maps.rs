//! The maps that steer the programs, and their counters. Watches share them, each under its own account.

use std::os::fd::{AsFd, AsRawFd};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use aya::Ebpf;
use aya::maps::{HashMap, Map, MapData, MapError, PerCpuArray};
use aya_obj::generated::bpf_cmd;
use memtrace_ebpf::settings::{Process, counter};
use memtrace_ebpf::stack_tree::Node;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::sync::lock;
use crate::target::Pid;

pub type Account = u32;

#[derive(Clone, Copy)]
#[repr(transparent)]
pub(super) struct Plain<T>(pub T);

// SAFETY: the two traits promise the same.
unsafe impl<T: bytemuck::Pod> aya::Pod for Plain<T> {}

pub struct Maps {
    counters: PerCpuArray<MapData, u64>,
    stack_tree: Mutex<HashMap<MapData, u64, Plain<Node>>>,
    processes: Mutex<HashMap<MapData, u32, Plain<Process>>>,
    threads: Map,
    /// Unlike the kernel's table, this keeps a process through its exec and beyond its end.
    pub(super) accounts: Mutex<FxHashMap<Pid, Account>>,
    address_spaces: AtomicU64,
}

impl Maps {
    pub(super) fn take_from(ebpf: &mut Ebpf) -> Result<Self, MapError> {
        Ok(Self {
            counters: take(ebpf, "COUNTERS")?,
            stack_tree: Mutex::new(take(ebpf, "STACK_TREE")?),
            processes: Mutex::new(take(ebpf, "PROCESSES")?),
            threads: take_map(ebpf, "THREADS")?,
            accounts: Mutex::default(),
            address_spaces: AtomicU64::new(1),
        })
    }

    /// Never the same twice.
    pub fn new_address_space(&self) -> u64 {
        self.address_spaces.fetch_add(1, Ordering::Relaxed)
    }

    /// A failure is harmless: the probes go on copying that stack.
    pub fn set_stack_node(&self, key: u64, node: Option<Node>) {
        let mut tree = lock(&self.stack_tree);
        let _ = match node {
            Some(node) => tree.insert(key, Plain(node), 0),
            None => tree.remove(&key),
        };
    }

    pub(super) fn trace(&self, pid: Pid, settings: Process) -> bool {
        let mut accounts = lock(&self.accounts);
        accounts.insert(pid, settings.account);
        lock(&self.processes).insert(pid, Plain(settings), 0).is_ok()
    }

    /// Leaves a PID alone that has passed to another watch.
    pub(super) fn stop_tracing(&self, account: Account, is_meant: impl Fn(Pid) -> bool) {
        for (pid, _) in lock(&self.accounts).extract_if(|pid, owner| *owner == account && is_meant(*pid)) {
            let _ = lock(&self.processes).remove(&pid);
        }
    }

    /// As the kernel counts them, by the name of the map.
    pub fn entries(&self) -> [(&'static str, usize); 3] {
        let stacks = lock(&self.stack_tree).keys().count();
        let threads = if let Map::HashMap(threads) = &self.threads { count_ids(threads) } else { 0 };
        [("processes", lock(&self.processes).keys().count()), ("stacks", stacks), ("threads", threads)]
    }
}

/// One account's counters, from the moment that this was made.
pub struct Counters {
    maps: Arc<Maps>,
    account: Account,
    before: [u64; counter::COUNT as usize],
    /// Events that were lost in user space.
    pub(super) dropped: AtomicU64,
}

impl Counters {
    pub(super) fn new(maps: Arc<Maps>, account: Account) -> Self {
        let counters = Self { maps, account, before: Default::default(), dropped: AtomicU64::new(0) };
        Self { before: std::array::from_fn(|counter| counters.get(counter as u32)), ..counters }
    }

    pub fn get(&self, counter: u32) -> u64 {
        let values = self.maps.counters.get(&(self.account * counter::COUNT + counter), 0);
        values.map_or(0, |values| values.iter().sum::<u64>().wrapping_sub(self.before[counter as usize]))
    }

    pub fn lost_events(&self) -> u64 {
        self.get(counter::LOST_EVENTS) + self.dropped.load(Ordering::Relaxed)
    }
}

pub(super) fn take<T: TryFrom<Map, Error = MapError>>(ebpf: &mut Ebpf, name: &str) -> Result<T, MapError> {
    take_map(ebpf, name)?.try_into()
}

fn take_map(ebpf: &mut Ebpf, name: &str) -> Result<Map, MapError> {
    ebpf.take_map(name).ok_or_else(|| MapError::InvalidName { name: name.to_owned() })
}

/// Of a map whose keys are `u32`. aya lists keys only for those who know the type of the values.
fn count_ids(map: &MapData) -> usize {
    let next = |id: &u32| {
        let mut next = 0u32;
        let attributes =
            [map.fd().as_fd().as_raw_fd() as u64, std::ptr::from_ref(id) as u64, (&raw mut next) as u64];
        let command = bpf_cmd::BPF_MAP_GET_NEXT_KEY as u32;
        // SAFETY: the kernel reads one key and writes one, and both outlive the call.
        let outcome =
            unsafe { libc::syscall(libc::SYS_bpf, command, attributes.as_ptr(), size_of_val(&attributes)) };
        (outcome == 0).then_some(next)
    };
    // A key that has gone makes the kernel start again, so the walk needs a bound.
    std::iter::successors(next(&u32::MAX), next).take(1 << 15).collect::<FxHashSet<u32>>().len()
}
