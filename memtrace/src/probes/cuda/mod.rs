//! The rows of the probe table for CUDA's driver and runtime, and for PyTorch's cache.

mod acts;
#[cfg(test)]
mod signatures;

use memtrace_ebpf::recipe::{flag, layer};

pub use self::acts::{Act, Selection};
use super::table::{Home, Name, Role, Row, row};
use crate::series::MemoryKind;

/// What a function does. Its recipe says which arguments it does that with.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Effect {
    Allocates(MemoryKind, Size),
    /// Pins memory that the caller already has.
    Registers,
    Frees(MemoryKind),
    /// These five work on physical memory, which has handles in place of addresses.
    Creates,
    Maps,
    Unmaps,
    Retains,
    Releases,
    SetsDevice,
    SetsContext,
    PushesContext,
    PopsContext,
    /// With the position of the argument that names the device.
    RetainsContext(u8),
    CreatesContext(u8),
    ResetsDevice,
    ReportsTensor,
    ReportsRefusal,
}

/// How the bytes follow from the arguments.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Size {
    Bytes,
    /// A width, which the call pads to its pitch, and then a height.
    Pitched,
    /// As `Pitched`, by an extent on the stack.
    PitchedExtent,
    /// A width and a height, in elements of a format. The driver's padding is not known.
    Array,
    ArrayExtent,
    /// As `ArrayExtent`, in levels that each halve it.
    Mipmaps,
}

const fn call(name: &'static str, effect: Effect) -> Row {
    row(Name::Exact(name), Home::Anywhere, Role::Cuda(effect), layer::GPU, flag::RETURNS_STATUS)
}

const fn device(name: &'static str) -> Row {
    call(name, Effect::Allocates(MemoryKind::Gpu, Size::Bytes)).stores_at(0).size(1)
}

const fn pinned(name: &'static str) -> Row {
    call(name, Effect::Allocates(MemoryKind::Pinned, Size::Bytes)).stores_at(0).size(1)
}

const fn shaped(name: &'static str, size: Size) -> Row {
    call(name, Effect::Allocates(MemoryKind::Gpu, size)).stores_at(0).count(1).size(2)
}

const fn free(name: &'static str) -> Row {
    call(name, Effect::Frees(MemoryKind::Gpu)).frees(0)
}

const fn unpin(name: &'static str) -> Row {
    call(name, Effect::Frees(MemoryKind::Pinned)).frees(0)
}

/// Some frameworks choose the device anew for every kernel that they launch.
const fn choice(name: &'static str, effect: Effect) -> Row {
    call(name, effect).with(HOT).rare()
}

const fn new_context(name: &'static str, device: u8) -> Row {
    call(name, Effect::CreatesContext(device)).stores_at(0).rare()
}

const fn hook(name: &'static str, effect: Effect) -> Row {
    row(Name::Prefix(name), Home::Anywhere, Role::Cuda(effect), layer::GPU, flag::IS_CACHE_HOOK)
}

const HOT: u16 = flag::IN_GPU_BURSTS;

pub(super) const ROWS: &[Row] = &[
    free("cuMemFree").narrow(),
    free("cuMemFree_v2"),
    unpin("cuMemFreeHost"),
    unpin("cuMemHostUnregister"),
    free("cuMemFreeAsync").with(HOT),
    free("cuMemFreeAsync_ptsz").with(HOT),
    call("cuMemUnmap", Effect::Unmaps).frees(0),
    call("cuMemRelease", Effect::Releases).frees(0),
    call("cuMemRetainAllocationHandle", Effect::Retains).stores_at(0),
    call("cuMemMap", Effect::Maps),
    call("cuMemCreate", Effect::Creates).stores_at(0).size(1).count(2),
    device("cuMemAlloc").narrow(),
    device("cuMemAlloc_v2"),
    device("cuMemAllocManaged"),
    shaped("cuMemAllocPitch", Size::Pitched).narrow(),
    shaped("cuMemAllocPitch_v2", Size::Pitched),
    device("cuMemAllocAsync").with(HOT),
    device("cuMemAllocAsync_ptsz").with(HOT),
    device("cuMemAllocFromPoolAsync").with(HOT),
    device("cuMemAllocFromPoolAsync_ptsz").with(HOT),
    pinned("cuMemAllocHost").narrow(),
    pinned("cuMemAllocHost_v2"),
    pinned("cuMemHostAlloc"),
    call("cuMemHostRegister", Effect::Registers).size(1).rare(),
    call("cuMemHostRegister_v2", Effect::Registers).size(1),
    call("cuDevicePrimaryCtxRetain", Effect::RetainsContext(1)).stores_at(0).rare(),
    new_context("cuCtxCreate", 2),
    new_context("cuCtxCreate_v2", 2),
    new_context("cuCtxCreate_v3", 4),
    new_context("cuCtxCreate_v4", 3),
    choice("cuCtxSetCurrent", Effect::SetsContext),
    choice("cuCtxPushCurrent", Effect::PushesContext),
    choice("cuCtxPushCurrent_v2", Effect::PushesContext),
    choice("cuCtxPopCurrent", Effect::PopsContext),
    choice("cuCtxPopCurrent_v2", Effect::PopsContext),
    free("cudaFree"),
    unpin("cudaFreeHost"),
    unpin("cudaHostUnregister"),
    free("cudaFreeArray").rare(),
    free("cudaFreeMipmappedArray").rare(),
    free("cudaFreeAsync").with(HOT),
    free("cudaFreeAsync_ptsz").with(HOT),
    call("cudaDeviceReset", Effect::ResetsDevice).rare(),
    device("cudaMalloc"),
    device("cudaMallocManaged"),
    shaped("cudaMallocPitch", Size::Pitched),
    shaped("cudaMalloc3D", Size::PitchedExtent).count(0).with(flag::HAS_STACKED),
    shaped("cudaMallocArray", Size::Array).rare(),
    shaped("cudaMalloc3DArray", Size::ArrayExtent).with(flag::HAS_STACKED).rare(),
    shaped("cudaMallocMipmappedArray", Size::Mipmaps).with(flag::HAS_STACKED).rare(),
    device("cudaMallocAsync").with(HOT),
    device("cudaMallocAsync_ptsz").with(HOT),
    device("cudaMallocFromPoolAsync").with(HOT),
    device("cudaMallocFromPoolAsync_ptsz").with(HOT),
    pinned("cudaMallocHost"),
    pinned("cudaHostAlloc"),
    call("cudaHostRegister", Effect::Registers).size(1),
    choice("cudaSetDevice", Effect::SetsDevice),
    // The names go on to the last parameter that is read, since PyTorch 1.9's hook has no totals.
    // They are signed in PyTorch 1, and unsigned in PyTorch 2.
    hook("_ZN3c1027reportOutOfMemoryToProfilerElllNS_6DeviceE", Effect::ReportsRefusal).size(0),
    hook("_ZN3c1027reportOutOfMemoryToProfilerElmmNS_6DeviceE", Effect::ReportsRefusal).size(0),
    hook("_ZN3c1027reportMemoryUsageToProfilerEPvlllNS_6DeviceE", Effect::ReportsTensor).size(1).with(HOT),
    hook("_ZN3c1027reportMemoryUsageToProfilerEPvlmmNS_6DeviceE", Effect::ReportsTensor).size(1).with(HOT),
];
