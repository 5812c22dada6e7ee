//! Where a watch gets its events: from a ring of its own, or from its branch of a shared one.

use std::ops::ControlFlow;
use std::os::fd::AsFd;

use nix::poll::{PollFd, PollFlags, poll};

use super::kernel::Ring;

pub trait Feed {
    /// Hands out records in their order, and returns whether it got to their end.
    fn drain(&mut self, take: impl FnMut(&[u8]) -> ControlFlow<()>) -> bool;
    /// Returns early for a stack that is new.
    fn wait(&mut self, milliseconds: u16);
}

impl Feed for Ring {
    fn drain(&mut self, mut take: impl FnMut(&[u8]) -> ControlFlow<()>) -> bool {
        while let Some(record) = self.next() {
            if take(&record).is_break() {
                return false;
            }
        }
        true
    }

    fn wait(&mut self, milliseconds: u16) {
        let _ = poll(&mut [PollFd::new(self.as_fd(), PollFlags::POLLIN)], milliseconds);
    }
}
