//! What a CUDA call has done, by its row and the words that the probe has sent.

use std::ops::Range;

use memtrace_ebpf::event::{CUDA_OUT_OF_MEMORY, CudaCall};

use super::{Effect, Size};
use crate::probes::table::{Role, Row};
use crate::series::{Device, MemoryKind};

/// Of `CUmemLocationType`. The host's are it and its two NUMA forms.
pub(super) const ON_DEVICE: u32 = 1;
pub(super) const ON_HOST: Range<u32> = 2..5;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Act {
    Allocate { memory: MemoryKind, address: u64, bytes: u64 },
    Register { address: u64, bytes: u64 },
    Free { memory: MemoryKind, address: u64 },
    Create { memory: MemoryKind, device: Option<Device>, handle: u64, bytes: u64 },
    Map { addresses: Range<u64>, handle: u64 },
    Unmap { addresses: Range<u64> },
    Retain { handle: u64 },
    Release { handle: u64 },
    Refuse { memory: MemoryKind, device: Option<Device>, bytes: u64 },
    Select(Selection),
    Reset,
}

/// A change to the device that a thread's later calls go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Selection {
    Device(Option<Device>),
    Context(u64),
    Push(u64),
    Pop,
    /// A context is made known, and pushed too if it is new.
    Open {
        context: u64,
        device: Option<Device>,
        is_pushed: bool,
    },
}

fn as_device(word: u64) -> Option<Device> {
    Device::try_from(word as u32).ok()
}

impl Act {
    /// `None` for a call that has changed nothing.
    pub fn of(row: &Row, cuda: &CudaCall) -> Option<Self> {
        let Role::Cuda(effect) = row.role else { return None };
        let (status, [first, second, _, fourth, _]) = (cuda.call.size, cuda.arguments);
        let mask = if row.is_narrow { u32::MAX.into() } else { u64::MAX };
        let (stored, addresses) = (cuda.call.address, first..first.saturating_add(second));
        let (memory, device, bytes) = match effect {
            Effect::Allocates(memory, size) => (memory, None, bytes(size, cuda, mask)),
            Effect::Creates if ON_HOST.contains(&(cuda.described[1] as u32)) => {
                (MemoryKind::Pinned, None, second)
            }
            Effect::Creates => {
                let is_named = cuda.described[1] as u32 == ON_DEVICE;
                (MemoryKind::Gpu, as_device(cuda.described[1] >> 32).filter(|_| is_named), second)
            }
            Effect::Registers => (MemoryKind::Pinned, None, second),
            _ => (MemoryKind::Gpu, None, 0),
        };
        if status != 0 {
            return (status == CUDA_OUT_OF_MEMORY && bytes > 0).then_some(Self::Refuse {
                memory,
                device,
                bytes,
            });
        }
        let open = |position: u8, is_pushed| {
            let device = as_device(cuda.arguments[usize::from(position)]);
            Self::Select(Selection::Open { context: stored, device, is_pushed })
        };
        Some(match effect {
            Effect::Allocates(..) | Effect::Creates | Effect::Registers if bytes == 0 => return None,
            Effect::Allocates(MemoryKind::Pinned, _) => Self::Allocate { memory, address: stored, bytes },
            Effect::Allocates(..) => Self::Allocate { memory, address: stored & mask, bytes },
            Effect::Registers => Self::Register { address: first, bytes },
            Effect::Frees(_) if first & mask == 0 => return None,
            Effect::Frees(memory) => Self::Free { memory, address: first & mask },
            Effect::Creates => Self::Create { memory, device, handle: stored, bytes },
            Effect::Maps => Self::Map { addresses, handle: fourth },
            Effect::Unmaps => Self::Unmap { addresses },
            Effect::Retains => Self::Retain { handle: stored },
            Effect::Releases => Self::Release { handle: first },
            Effect::SetsDevice => Self::Select(Selection::Device(as_device(first))),
            Effect::SetsContext => Self::Select(Selection::Context(first)),
            Effect::PushesContext => Self::Select(Selection::Push(first)),
            Effect::PopsContext => Self::Select(Selection::Pop),
            Effect::RetainsContext(position) => open(position, false),
            Effect::CreatesContext(position) => open(position, true),
            Effect::ResetsDevice => Self::Reset,
            Effect::ReportsTensor | Effect::ReportsRefusal => return None,
        })
    }
}

fn bytes(size: Size, cuda: &CudaCall, mask: u64) -> u64 {
    let [_, second, third, fourth, _] = cuda.arguments.map(|argument| argument & mask);
    // A dimension that is not used is zero.
    let volume = |sides: [u64; 3]| sides.into_iter().fold(1u64, |all, side| all.saturating_mul(side.max(1)));
    let padded = |width: u64, pitch: u64| if cuda.call.size == 0 { pitch & mask } else { width };
    let channel_bits = cuda.described.iter().map(|two| (two & 0xff) + (two >> 32 & 0xff));
    let (element, [width, height, depth]) = (channel_bits.sum::<u64>() / 8, cuda.stacked);
    match size {
        Size::Bytes => second,
        Size::Pitched => padded(third, cuda.described[0]).saturating_mul(fourth),
        Size::PitchedExtent => padded(width, cuda.described[1]).saturating_mul(height).saturating_mul(depth),
        Size::Array => volume([third, fourth, 0]).saturating_mul(element),
        Size::ArrayExtent => volume(cuda.stacked).saturating_mul(element),
        Size::Mipmaps => {
            let most = (width | height | depth | 1).ilog2() + 1;
            let levels =
                (0..(third as u32).clamp(1, most)).map(|level| volume(cuda.stacked.map(|it| it >> level)));
            levels.fold(0, u64::saturating_add).saturating_mul(element)
        }
    }
}
