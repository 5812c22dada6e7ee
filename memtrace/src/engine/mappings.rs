//! Decides whose a new mapping or a faulted page is.

use memtrace_ebpf::PAGE;
use memtrace_ebpf::event::{Call, Range, fault, mapping};

use super::Engine;
use crate::blocks::Owner;
use crate::census::Pool;
use crate::series::{Basis, MemoryKind};
use crate::stacks::store::StackId;
use crate::stacks::unwind::NativeFrame;
use crate::target::modules::BinaryId;

/// pymalloc's arenas, up to CPython 3.9 and from 3.10 on.
const ARENA_BYTES: [u64; 2] = [256 << 10, 1 << 20];
const MOST_REMEMBERED_PAGES: usize = 1 << 20;
/// No allocator is deeper than this above its syscall.
const ALLOCATOR_FRAMES: usize = 24;

/// Whether an unmapping may be the release of a block that glibc had mapped by itself.
pub fn may_be_block(unmapped: &Range) -> bool {
    unmapped.header.row != mapping::BREAK && !ARENA_BYTES.contains(&unmapped.size)
}

impl Engine {
    pub(super) fn map(&mut self, call: &Call) {
        let Some(mut owner) = self.owner(call, MemoryKind::Mapping, Owner::NO_ROW) else { return };
        let row = call.header.row;
        let is_arena = row == mapping::PRIVATE
            && ARENA_BYTES.contains(&call.size)
            && self
                .code(owner.native)
                .nth(1)
                .is_some_and(|(binary, _)| self.catalogue.runtime(binary).is_some());
        let allocator = self.bursts.since.and_then(|_| self.allocator_behind(call, owner.native));
        let is_glibc = allocator.is_some_and(|binary| !self.catalogue.has_rival_heap(binary));
        let Some(process) = self.running.get_mut(&call.header.pid) else { return };
        let (addresses, now) = (call.address..call.address.saturating_add(call.size), self.timeline.now());
        let in_heap = Owner { memory: MemoryKind::Heap, ..owner };
        match row {
            mapping::SHARED => owner.memory = MemoryKind::Shared,
            mapping::FILE => owner.memory = MemoryKind::File,
            mapping::STACK => {}
            // glibc maps a large block by itself, so those are all seen, probes or none.
            mapping::PRIVATE | mapping::MOVED if is_glibc => owner.memory = MemoryKind::Heap,
            mapping::BREAK if is_glibc => {
                process.image.suspicions.trend.note_break(now.step, addresses.end);
                return process.image.recent_growth.add(in_heap, addresses, now.seconds);
            }
            // An arena serves every line. The census counts what is in it.
            _ if is_arena => {
                let in_pools = Owner { memory: MemoryKind::Python, ..owner };
                return process.image.recent_growth.add(in_pools, addresses, now.seconds);
            }
            _ if allocator.is_some() => {
                return process.image.recent_growth.add(in_heap, addresses, now.seconds);
            }
            mapping::MOVED => {
                owner.memory = process.image.unmapped.remove(&call.header.tid).unwrap_or(owner.memory)
            }
            _ => {}
        }
        let track = self.tracks.find(owner);
        process.blocks.map(&mut self.tracks, addresses, track);
    }

    /// A stack's binaries and addresses, innermost first.
    pub(super) fn code(&self, stack: StackId) -> impl Iterator<Item = (BinaryId, u64)> {
        self.native_stacks.frames(stack).filter_map(|frame| match frame {
            NativeFrame::Code(binary, address) => Some((*binary, *address)),
            NativeFrame::Cut(_) => None,
        })
    }

    /// The binary of the heap allocator that made a syscall, if one did.
    fn allocator_behind(&self, call: &Call, stack: StackId) -> Option<BinaryId> {
        let is_inside = |(binary, address): &(BinaryId, u64)| {
            self.catalogue.heap_functions(*binary).any(|function| function.addresses.contains(address))
        };
        // Tail calls hide an allocator's entry, so it is enough that its library calls `mmap` or `sbrk`.
        let modules = &self.running.get(&call.header.pid)?.image.modules;
        let is_its_library = |(binary, _): &(BinaryId, u64)| {
            self.catalogue.heap_functions(*binary).next().is_some()
                && modules.iter().any(|module| module.id == *binary && !module.is_main)
        };
        let caller = self.code(stack).nth(if call.header.row == mapping::BREAK { 2 } else { 1 });
        let found = self.code(stack).take(ALLOCATOR_FRAMES).find(is_inside).or(caller.filter(is_its_library));
        found.map(|(binary, _)| binary)
    }

    pub(super) fn fault(&mut self, call: &Call) {
        let owner = self.owner(call, MemoryKind::Mapping, Owner::NO_ROW);
        let Some((mut owner, process)) = owner.zip(self.running.get_mut(&call.header.pid)) else { return };
        let (image, page) = (&mut process.image, call.address & !(PAGE - 1));
        (owner.memory, owner.basis) = match call.header.row {
            fault::COPY => (MemoryKind::Mapping, Basis::CopyFaults),
            fault::FRESH => (MemoryKind::Mapping, Basis::FreshFaults),
            _ if image.memory.read(page).and_then(|head| Pool::parse(page, &head)).is_none() => return,
            _ => (MemoryKind::Python, Basis::PoolFaults),
        };
        if image.faulted_pages.len() >= MOST_REMEMBERED_PAGES {
            image.faulted_pages.clear();
        }
        // An allocator gives pages back and takes them again, which is no growth.
        if owner.basis == Basis::CopyFaults || image.faulted_pages.insert(page) {
            let track = self.tracks.find(owner);
            process.blocks.fault(&mut self.tracks, track, call.size);
            if owner.basis == Basis::PoolFaults {
                process.blocks.note_pool_page(track, page, self.timeline.now().seconds);
            }
        }
    }
}
