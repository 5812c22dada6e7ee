//! What CPython's objects hold, and under which names.

mod classes;
mod contents;
mod deques;
mod frames;
#[cfg(test)]
pub mod tests;

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

pub use self::classes::{Class, Role};
pub use self::contents::Label;
pub use self::deques::{DEQUE_BLOCK_BYTES, MOST_DEQUE_BLOCKS};
pub use self::frames::{Local, Variable};
use super::pages::Pages;
use crate::stacks::python::{Anatomy, read_string};

/// In bytes: no prefix, the collector's header, and that after a managed dict's.
const PREFIXES: [u64; 3] = [0, 16, 32];

#[derive(Clone)]
pub struct Object {
    pub address: u64,
    pub class: Rc<Class>,
    pub references: u64,
    /// Where its block ends.
    end: u64,
}

pub struct Python<'a> {
    pages: &'a Pages<'a>,
    anatomy: Anatomy,
    classes: RefCell<FxHashMap<u64, Option<Rc<Class>>>>,
    deques: RefCell<deques::Walked>,
}

impl<'a> Python<'a> {
    pub fn new(pages: &'a Pages<'a>, anatomy: Anatomy) -> Self {
        Self { pages, anatomy, classes: RefCell::default(), deques: RefCell::default() }
    }

    /// Not a dead one: that may be what an earlier object has left in the unused part of some other block.
    pub fn object_in(&self, block: &Range<u64>) -> Option<Object> {
        PREFIXES.into_iter().filter(|prefix| prefix + 16 <= block.end - block.start).find_map(|prefix| {
            let address = block.start + prefix;
            let class = self.class_of(address).filter(|class| class.prefix == prefix)?;
            // From 3.14 on, free lists link through the count, and its top bits are flags.
            let references = self.pages.word(address)? & 0xffff_ffff_ffff;
            (1..1 << 32).contains(&references).then_some(Object {
                address,
                class,
                references,
                end: block.end,
            })
        })
    }

    /// The block of the object at `address`, as far as its class tells.
    pub fn block_of(&self, address: u64) -> Option<Range<u64>> {
        let class = self.class_of(address)?;
        Some(address - class.prefix..address + class.bytes)
    }

    fn class_of(&self, object: u64) -> Option<Rc<Class>> {
        self.class(self.pages.pointer(object, self.anatomy.layout.object_type)?)
    }

    /// Only for strings that are names: the others are the job's data.
    pub fn name(&self, string: u64) -> Option<String> {
        self.class_of(string).filter(|class| class.is_string)?;
        read_string(|address, count| self.pages.bytes(address, count), &self.anatomy.layout, string)
    }

    /// `ob_size`.
    fn length(&self, object: u64) -> u64 {
        self.pages.word(object.wrapping_add(16)).filter(|length| length >> 40 == 0).unwrap_or(0)
    }
}
