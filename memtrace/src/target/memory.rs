//! Reads a target's memory from outside.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::ops::Range;
use std::os::unix::fs::FileExt;

use bytemuck::Pod;
use memtrace_ebpf::PAGE;
use nix::sys::uio::{RemoteIoVec, process_vm_readv};

use super::Pid;

/// Bounds the time for which one read holds the target's mmap lock.
pub const PAGES_A_READ: u64 = 512;
/// Larger ranges, such as a runtime's reserved address space, are sampled.
const MOST_READS_A_RANGE: u64 = 2048;
/// Bits of a `pagemap` entry.
pub const PRESENT: u64 = 1 << 63;
pub const FILE_OR_SHARED: u64 = 1 << 61;
const PRESENT_AND_EXCLUSIVE: u64 = PRESENT | 1 << 56;
const PRESENT_OR_SWAPPED: u64 = 0b11 << 62;

/// Valid until the process calls exec.
pub struct Memory {
    pid: Pid,
    /// `process_vm_readv` un-shares the copy-on-write pages of a forked worker; this file does not.
    bytes: File,
    pagemap: File,
}

impl Memory {
    pub fn open(pid: Pid) -> io::Result<Self> {
        let open = |name| File::open(format!("/proc/{pid}/{name}"));
        Ok(Self { pid, bytes: open("mem")?, pagemap: open("pagemap")? })
    }

    pub fn read<T: Pod>(&self, address: u64) -> Option<T> {
        let mut value = T::zeroed();
        self.bytes.read_exact_at(bytemuck::bytes_of_mut(&mut value), address).ok()?;
        Some(value)
    }

    /// Up to `count` values: fewer where the mapping ends.
    pub fn read_many<T: Pod>(&self, address: u64, count: usize) -> Vec<T> {
        let mut values = vec![T::zeroed(); count];
        let count = self.read_into(address, &mut values);
        values.truncate(count);
        values
    }

    /// Returns how many values it got.
    pub fn read_into<T: Pod>(&self, address: u64, values: &mut [T]) -> usize {
        self.bytes.read_at(bytemuck::cast_slice_mut(values), address).unwrap_or(0) / size_of::<T>()
    }

    /// Twice as fast as `read_into`, for whole pages that are resident and that no fork shares; else `None`.
    pub fn read_exclusive(&self, address: u64, words: &mut [u64]) -> Option<usize> {
        let bytes: &mut [u8] = bytemuck::cast_slice_mut(words);
        let mut entries = vec![0; bytes.len().div_ceil(PAGE as usize)];
        // This also fails once the process has gone, so that no heir to its PID is read.
        self.page_entries(address, &mut entries)?;
        if !address.is_multiple_of(PAGE)
            || entries.iter().any(|entry| entry & PRESENT_AND_EXCLUSIVE != PRESENT_AND_EXCLUSIVE)
        {
            return None;
        }
        let (pid, from) = (
            nix::unistd::Pid::from_raw(self.pid as i32),
            RemoteIoVec { base: address as usize, len: bytes.len() },
        );
        process_vm_readv(pid, &mut [IoSliceMut::new(bytes)], &[from]).ok().map(|bytes| bytes / 8)
    }

    /// The `pagemap` entries of the pages from `address` on. `None` once the process has gone.
    pub fn page_entries(&self, address: u64, entries: &mut [u64]) -> Option<()> {
        self.pagemap.read_exact_at(bytemuck::cast_slice_mut(entries), address / PAGE * 8).ok()
    }

    /// How many bytes of `range` take up memory or swap. `None` once the process has gone.
    pub fn resident_bytes(&self, range: &Range<u64>) -> Option<u64> {
        let (first, end) = (range.start / PAGE, range.end.div_ceil(PAGE));
        let stride = (end - first).div_ceil(PAGES_A_READ * MOST_READS_A_RANGE).max(1);
        let mut entries = [0u64; PAGES_A_READ as usize];
        let mut pages = 0;
        for page in (first..end).step_by((stride * PAGES_A_READ) as usize) {
            let entries = &mut entries[..(end - page).min(PAGES_A_READ) as usize];
            self.page_entries(page * PAGE, entries)?;
            pages += entries.iter().filter(|entry| *entry & PRESENT_OR_SWAPPED != 0).count() as u64;
        }
        Some((pages * stride * PAGE).min(range.end - range.start))
    }
}
