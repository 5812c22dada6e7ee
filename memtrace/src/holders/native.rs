//! The names that native code has at run time: of C++ classes, global variables and threads.

use std::ops::Range;
use std::time::Duration;

use procfs::process::{MMapPath, MemoryMap};

use super::pages::Pages;
use crate::elf::{demangle, without_templates};
use crate::target::Pid;
use crate::target::modules::{Module, module_around};

/// They keep a record of blocks that are not theirs.
const RUNTIMES: [&str; 9] = [
    "python",
    "libpython",
    "libcuda",
    "libc10_cuda",
    "libtorch_cuda",
    "libnvidia",
    "libjemalloc",
    "libtcmalloc",
    "libmimalloc",
];
/// A leaf function may use this much below the stack pointer.
const RED_ZONE: u64 = 128;
const MOST_THREADS: usize = 1024;
/// The kernel tells a stack pointer only while its thread waits.
const LOOKS_AT_THREADS: u32 = 20;

pub fn is_runtime(module: &Module) -> bool {
    RUNTIMES.iter().any(|name| module.binary.name.starts_with(name))
}

/// From the type information before a virtual table, which stripping leaves in place.
pub fn class_name(pages: &Pages, table: u64) -> Option<String> {
    let in_binary = |address: u64| module_around(pages.modules, address).map(|_| address);
    let information = in_binary(pages.word(in_binary(table)?.checked_sub(8)?)?)?;
    in_binary(pages.word(information)?)?;
    let mangled = pages.text(in_binary(pages.word(information + 8)?)?)?;
    let demangled = demangle(&format!("_ZTS{}", mangled.trim_start_matches('*')));
    let name = demangled.strip_prefix("typeinfo name for ")?;
    // `make_shared` puts the object into the block of its counts.
    let name = name.strip_prefix("std::_Sp_counted_ptr_inplace<").unwrap_or(name);
    let plain = without_templates(name);
    let plain = plain.split(',').next().filter(|plain| !plain.starts_with("std::_Sp_counted"))?;
    plain.rsplit("::").next().map(str::to_owned)
}

pub struct Stack {
    pub whole: Range<u64>,
    pub in_use: Range<u64>,
    pub thread: Pid,
}

impl Stack {
    fn new(map: &MemoryMap, pointer: u64, thread: Pid) -> Self {
        let (start, end) = map.address;
        Self { whole: start..end, in_use: pointer.saturating_sub(RED_ZONE).max(start)..end, thread }
    }
}

pub fn stacks(pid: Pid, maps: &[MemoryMap]) -> Vec<Stack> {
    let tasks = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let mut unknown: Vec<Pid> =
        tasks.filter_map(|task| task.file_name().to_str()?.parse().ok()).take(MOST_THREADS).collect();
    let mut stacks = Vec::new();
    for _ in 0..LOOKS_AT_THREADS {
        unknown.retain(|thread| {
            let Some(pointer) = stack_pointer(pid, *thread) else { return true };
            let map = maps.iter().find(|map| (map.address.0..map.address.1).contains(&pointer));
            stacks.extend(map.map(|map| Stack::new(map, pointer, *thread)));
            false
        });
        if unknown.is_empty() {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    let main = maps.iter().find(|map| map.pathname == MMapPath::Stack).filter(|_| unknown.contains(&pid));
    stacks.extend(main.map(|map| Stack::new(map, 0, pid)));
    stacks
}

fn stack_pointer(pid: Pid, thread: Pid) -> Option<u64> {
    let call = std::fs::read_to_string(format!("/proc/{pid}/task/{thread}/syscall")).ok()?;
    u64::from_str_radix(call.split_whitespace().nth_back(1)?.strip_prefix("0x")?, 16).ok()
}
