//! Copies what the target writes to stdout and stderr, for the step clock.

use memtrace_ebpf::event::{Header, Output};

use crate::{read, ring, thread};

const SHORT: usize = 256;
const LONG: usize = 16 << 10;
const MOST_PIECES: u64 = 8;
const MOST_VECTORS: u64 = 16;

/// Sends the last 128 KiB of one write: the newest lines matter most.
#[inline(never)]
pub fn send(header: &Header, buffer: u64, bytes: u64) {
    let end = buffer.wrapping_add(bytes);
    let mut left = bytes.min(MOST_PIECES * LONG as u64);
    for _ in 0..MOST_PIECES {
        if left == 0 {
            return;
        }
        let piece = left.min(LONG as u64);
        send_piece(header, end.wrapping_sub(left), piece);
        left = read::opaque(left - piece);
    }
}

#[inline(never)]
pub fn send_vectors(header: &Header, vectors: u64, mut bytes: u64) {
    for index in 0..MOST_VECTORS {
        if bytes == 0 {
            return;
        }
        let vector = vectors.wrapping_add(index * 16);
        let length = read::user_word(vector.wrapping_add(8)).min(bytes);
        send_piece(header, read::user_word(vector), length);
        bytes = read::opaque(bytes - length);
    }
}

#[unsafe(no_mangle)]
#[inline(never)]
pub fn send_piece(header: &Header, address: u64, bytes: u64) -> u32 {
    non_null!(header);
    if bytes <= SHORT as u64 {
        send_in::<SHORT>(header, address, bytes);
    } else {
        send_in::<LONG>(header, address, bytes);
    }
    0
}

#[inline(never)]
fn send_in<const ROOM: usize>(header: &Header, address: u64, bytes: u64) {
    let Some(mut record) = ring::reserve(size_of::<Output>() + ROOM) else { return };
    let bytes = read::opaque(bytes).min(ROOM as u64);
    let start = record.as_mut_ptr();
    let head = Output { header: Header { detail: bytes as u32, ..*header }, nanoseconds: thread::now() };
    // SAFETY: a record is aligned to eight bytes, and has room for its head and `ROOM` bytes.
    unsafe {
        start.cast::<Output>().write(head);
        read::user_bytes(start.add(size_of::<Output>()), bytes as u32, address);
    }
    record.submit(ring::QUIETLY);
}
