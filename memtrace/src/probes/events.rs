//! Decodes the records in the ring.

use bytemuck::Pod;
use memtrace_ebpf::PAGE;
use memtrace_ebpf::event::{
    CacheReport, Call, CudaCall, Header, Output, PythonFrame, PythonStack, Range, Release, StackCopy, kind,
};

pub enum Event<'a> {
    Allocate(&'a Call),
    Free(&'a Release),
    FreeBegins(&'a Release),
    Settle { took_place: bool },
    Map(&'a Call),
    UnmapBegins(&'a Range),
    Fault(&'a Call),
    Step(&'a Call),
    Cuda(&'a CudaCall),
    CudaFreeBegins,
    Cache(&'a CacheReport),
    Output { nanoseconds: u64, text: &'a [u8] },
    StackCopy(&'a StackCopy, &'a [u8]),
    PythonStack { hash: u64, frames: &'a [PythonFrame] },
    Fork,
    Exec,
    CodeMapped,
    OomKilled { peak_bytes: u64 },
}

fn head<T: Pod>(record: &[u8]) -> Option<&T> {
    bytemuck::try_from_bytes(record.get(..size_of::<T>())?).ok()
}

fn head_and_bytes<T: Pod>(record: &[u8], bytes: u32) -> Option<(&T, &[u8])> {
    Some((head(record)?, record.get(size_of::<T>()..)?.get(..bytes as usize)?))
}

pub fn decode(record: &[u8]) -> Option<(&Header, Event<'_>)> {
    let header: &Header = head(record)?;
    let event = match header.kind {
        kind::ALLOCATE => Event::Allocate(head(record)?),
        kind::FREE => Event::Free(head(record)?),
        kind::FREE_BEGINS => Event::FreeBegins(head(record)?),
        kind::SETTLE => Event::Settle { took_place: header.detail != 0 },
        kind::MAP => Event::Map(head(record)?),
        kind::UNMAP_BEGINS => Event::UnmapBegins(head(record)?),
        kind::FAULT => Event::Fault(head(record)?),
        kind::STEP => Event::Step(head(record)?),
        kind::CUDA_CALL => Event::Cuda(head(record)?),
        kind::CUDA_FREE_BEGINS => Event::CudaFreeBegins,
        kind::CACHE_REPORT => Event::Cache(head(record)?),
        kind::OUTPUT => {
            let (output, text) = head_and_bytes::<Output>(record, header.detail)?;
            Event::Output { nanoseconds: output.nanoseconds, text }
        }
        kind::STACK_COPY => {
            let (copy, pages) = head_and_bytes(record, header.detail)?;
            Event::StackCopy(copy, pages)
        }
        kind::PYTHON_STACK => {
            let stack: &PythonStack = head(record)?;
            Event::PythonStack { hash: stack.hash, frames: stack.frames.get(..header.detail as usize)? }
        }
        kind::FORK => Event::Fork,
        kind::EXEC => Event::Exec,
        kind::CODE_MAPPED => Event::CodeMapped,
        kind::OOM_KILLED => Event::OomKilled { peak_bytes: u64::from(header.detail) * PAGE },
        _ => return None,
    };
    Some((header, event))
}
