//! Applies CUDA's calls and the reports of PyTorch's cache to their process.

use memtrace_ebpf::event::{CacheReport, Call, CudaCall, Header};

use super::process::GpuProcess;
use crate::blocks::{Freed, Owner, TrackId, Tracks};
use crate::engine::Engine;
use crate::probes::cuda::{Act, Effect};
use crate::probes::table::{Role, Row, Schedule, TABLE};
use crate::series::{Bin, Device, MemoryKind, Pool, Sort, Totals};

/// The library of PyTorch's cache.
const CACHE_LIBRARY: &str = "libc10_cuda";

fn row_of(header: &Header) -> Option<&'static Row> {
    TABLE.get(usize::from(header.row))
}

pub fn pool_of(owner: &Owner) -> Option<Pool> {
    let row = TABLE.get(usize::from(owner.row)).filter(|row| row.schedule() == Schedule::GpuBursts)?;
    match row.role {
        Role::Cuda(Effect::ReportsTensor) => owner.device.map(Pool::Tensors),
        _ => Some(Pool::Async),
    }
}

/// One event, with the index of its process.
#[derive(Clone, Copy)]
pub struct Caller<'a> {
    pub index: usize,
    pub call: &'a Call,
}

impl Engine {
    /// `None` also for the events that were on their way when their burst ended.
    fn caller<'a>(&mut self, call: &'a Call) -> Option<Caller<'a>> {
        let is_late = row_of(&call.header)?.schedule() == Schedule::GpuBursts && !self.gpu.bursts.is_on();
        Some(Caller { index: self.enter_gpu_process(call.header.pid).filter(|_| !is_late)?, call })
    }

    fn process_of(&mut self, caller: Caller) -> (&mut GpuProcess, &mut Tracks) {
        (self.gpu.processes.entry(caller.index).or_default(), &mut self.tracks)
    }

    fn gpu_owner(&mut self, caller: Caller, memory: MemoryKind, device: Option<Device>) -> Option<Owner> {
        let owner = self.owner(caller.call, memory, caller.call.header.row)?;
        let (process, _) = self.process_of(caller);
        let chosen = process.choices.of(caller.call.header.tid).or_else(|| process.usual_device(&owner));
        Some(Owner { device: device.or(chosen).filter(|_| memory == MemoryKind::Gpu), ..owner })
    }

    pub(super) fn is_from_cache(&self, owner: &Owner) -> bool {
        let mut libraries =
            self.code(owner.native).map(|(binary, _)| &self.catalogue.binaries.get(binary).name);
        let caller = libraries.find(|name| !name.starts_with("libcuda"));
        owner.memory == MemoryKind::Gpu
            && pool_of(owner).is_none()
            && caller.is_some_and(|it| it.starts_with(CACHE_LIBRARY))
    }

    /// The track of a block that a CUDA call has made.
    fn grant(
        &mut self,
        caller: Caller,
        memory: MemoryKind,
        device: Option<Device>,
        bytes: u64,
    ) -> Option<TrackId> {
        let owner = self.gpu_owner(caller, memory, device)?;
        self.gpu.refusals.grant(caller, &owner, bytes, self.steps.now());
        let is_from_cache = self.is_from_cache(&owner);
        let (process, tracks) = self.process_of(caller);
        let track = process.track(tracks, owner);
        if owner.memory == MemoryKind::Gpu && pool_of(&owner).is_none() {
            process.note_block(tracks, track, bytes, is_from_cache);
        }
        Some(track)
    }

    pub(in crate::engine) fn begin_cuda_free(&mut self, header: &Header) {
        if let Some(index) = self.enter_gpu_process(header.pid) {
            self.gpu.processes.entry(index).or_default().blocks.begin_free(header.tid);
        }
    }

    pub(in crate::engine) fn cuda_call(&mut self, cuda: &CudaCall) -> Option<()> {
        let (row, thread) = (row_of(&cuda.call.header)?, cuda.call.header.tid);
        let caller = self.caller(&cuda.call)?;
        let is_async = row.schedule() == Schedule::GpuBursts;
        let (process, tracks) = self.process_of(caller);
        let newest = process.blocks.end_free(thread);
        match Act::of(row, cuda)? {
            Act::Allocate { memory, address, bytes } => {
                let track = self.grant(caller, memory, None, bytes)?;
                if is_async {
                    self.catch(caller, (Pool::Async, address), bytes, track);
                } else {
                    let (process, tracks) = self.process_of(caller);
                    process.blocks.allocate(tracks, address, bytes, track);
                }
            }
            Act::Register { address, bytes } => {
                let track = self.grant(caller, MemoryKind::Pinned, None, bytes)?;
                let host = &mut self.running.get_mut(&cuda.call.header.pid)?.blocks;
                host.lend(&mut self.tracks, address..address.saturating_add(bytes));
                self.bursts.survivors.free(caller.index as u32, address, self.steps.now());
                let (process, tracks) = self.process_of(caller);
                process.blocks.allocate(tracks, address, bytes, track);
            }
            Act::Create { memory, device, handle, bytes } => {
                let track = self.grant(caller, memory, device, bytes)?;
                let (process, tracks) = self.process_of(caller);
                process.blocks.create(tracks, handle, bytes, track);
            }
            Act::Free { memory, address } => self.free_gpu_block(caller, memory, (address, newest), is_async),
            Act::Map { addresses, handle } => process.blocks.map(tracks, addresses, handle),
            Act::Unmap { addresses } => process.blocks.unmap(tracks, addresses, newest),
            Act::Retain { handle } => process.blocks.retain(handle),
            Act::Release { handle } if process.blocks.release(tracks, handle, newest) => {}
            Act::Release { .. } => self.count_old_gpu_free(caller, MemoryKind::Gpu, None, 0),
            Act::Refuse { memory, device, bytes } => {
                let owner = self.gpu_owner(caller, memory, device)?;
                self.refuse(caller, owner, bytes, false);
            }
            Act::Select(selection) => process.choices.apply(thread, selection),
            Act::Reset => {
                let device = process.choices.of(thread);
                let is_lost = |tracks: &Tracks, track| {
                    tracks.owner(track).device.zip(device).is_none_or(|(a, b)| a == b)
                };
                process.blocks.reset(tracks, is_lost);
            }
        }
        Some(())
    }

    /// Either kind of call may free either kind of block.
    fn free_gpu_block(
        &mut self,
        caller: Caller,
        memory: MemoryKind,
        (address, newest): (u64, u64),
        is_async: bool,
    ) {
        let (now, has_gaps) = (self.now_in_burst(), self.gpu.bursts.has_gaps());
        let (process, tracks) = self.process_of(caller);
        let freed = match process.blocks.free(tracks, address, newest) {
            Freed::Unknown => {
                let freed = process.blocks.pooled.free(tracks, (Pool::Async, address), newest, now);
                process.mixes_frees |= !is_async && freed != Freed::Unknown;
                freed
            }
            known => known,
        };
        match freed {
            Freed::Followed(track) if is_async => _ = process.freed_in_bursts.insert(track),
            Freed::Early => self.gpu.bursts.count_old_free((caller.index, Pool::Async, Bin::FOREIGN), 0),
            Freed::Unknown if is_async || (memory == MemoryKind::Gpu && process.mixes_frees && has_gaps) => {
                self.count_old_gpu_free(caller, memory, Some(Pool::Async), 0);
            }
            Freed::Unknown => self.count_old_gpu_free(caller, memory, None, 0),
            _ => {}
        }
        if let Some(traced) =
            self.running.get_mut(&caller.call.header.pid).filter(|_| memory == MemoryKind::Pinned)
        {
            traced.blocks.take_back(&mut self.tracks, address);
        }
    }

    /// `bytes` is zero where the call does not tell them.
    fn count_old_gpu_free(&mut self, caller: Caller, memory: MemoryKind, pool: Option<Pool>, bytes: u64) {
        let bin = if bytes == 0 { Bin::FOREIGN } else { Bin::of_chunk(bytes) };
        if let Some(pool) = pool {
            self.gpu.bursts.count_old_free((caller.index, pool, bin), bytes);
        }
        if let Some(traced) = self.running.get_mut(&caller.call.header.pid) {
            traced.blocks.count_old_free(Sort { memory, pool, bin }, bytes);
        }
    }

    fn now_in_burst(&self) -> (f64, u32) {
        (self.timeline.now().seconds, self.gpu.bursts.step_ends())
    }

    fn catch(&mut self, caller: Caller, place: (Pool, u64), bytes: u64, track: TrackId) {
        let (born, step_ends) = (self.timeline.now(), self.gpu.bursts.step_ends());
        let (process, tracks) = self.process_of(caller);
        let serial = process.blocks.next_serial();
        process.blocks.pooled.catch(tracks, place, (bytes, track), (born, step_ends, serial));
    }

    pub(in crate::engine) fn cache_report(&mut self, report: &CacheReport) -> Option<()> {
        let (caller, now) = (self.caller(&report.call)?, self.now_in_burst());
        // PyTorch writes -1 for no index.
        let device = Device::try_from(report.device as i8).ok()?;
        let (Call { header, address, size, .. }, pool) = (report.call, Pool::Tensors(device));
        let is_refusal = matches!(row_of(&header)?.role, Role::Cuda(Effect::ReportsRefusal));
        let (process, tracks) = self.process_of(caller);
        let totals = Totals { allocated: report.allocated, reserved: report.reserved };
        process.note_report(tracks, device, totals, (!is_refusal).then_some((address, size as i64)));
        match size as i64 {
            0 => {}
            ..0 => {
                let bytes = size.wrapping_neg();
                match process.blocks.pooled.free(tracks, (pool, address), u64::MAX, now) {
                    Freed::Unknown => self.count_old_gpu_free(caller, MemoryKind::Gpu, Some(pool), bytes),
                    Freed::Early => {
                        self.gpu.bursts.count_old_free((caller.index, pool, Bin::of_chunk(bytes)), bytes)
                    }
                    _ => {}
                }
            }
            _ => {
                let owner = self.gpu_owner(caller, MemoryKind::Gpu, Some(device))?;
                if is_refusal {
                    self.refuse(caller, owner, size, true);
                } else {
                    let (process, tracks) = self.process_of(caller);
                    let track = process.track(tracks, owner);
                    self.catch(caller, (pool, address), size, track);
                }
            }
        }
        Some(())
    }
}
