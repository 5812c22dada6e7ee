//! Says what lies at an address.

use std::cell::RefCell;
use std::ops::Range;
use std::rc::Rc;

use memtrace_ebpf::PAGE;
use rustc_hash::FxHashMap;

use super::native;
use super::pages::Pages;
use super::python::{Label, Object, Python};
use crate::census::{Atlas, Spot};
use crate::target::modules::module_around;

/// Nodes of one kind are alike.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kind {
    Python(Rc<str>),
    /// A C++ class.
    Class(Rc<str>),
    Bytes(u64),
}

/// A live block, as it was when it was met.
#[derive(Clone)]
pub struct Node {
    pub block: Range<u64>,
    pub object: Option<Object>,
    pub kind: Kind,
    /// Of a container's items.
    pub count: Option<u64>,
}

impl Node {
    /// Where its owners point to.
    pub fn address(&self) -> u64 {
        self.object.as_ref().map_or(self.block.start, |object| object.address)
    }

    /// A pointer to anywhere else in it is more likely one that was left by an earlier block there.
    pub fn begins_at(&self, value: u64) -> bool {
        // In a mapping, a header or an alignment may come first.
        let is_mapping =
            self.block.start % PAGE <= 16 && self.block.end.is_multiple_of(PAGE) && self.object.is_none();
        value == self.address() || (is_mapping && value.wrapping_sub(self.block.start) <= PAGE)
    }
}

pub struct Terrain<'a> {
    pub pages: &'a Pages<'a>,
    pub python: Option<&'a Python<'a>>,
    atlas: &'a Atlas,
    classes: RefCell<FxHashMap<u64, Option<Rc<str>>>>,
}

impl<'a> Terrain<'a> {
    pub fn new(pages: &'a Pages<'a>, python: Option<&'a Python<'a>>, atlas: &'a Atlas) -> Self {
        Self { pages, python, atlas, classes: RefCell::default() }
    }

    pub fn locate(&self, address: u64) -> Spot {
        self.atlas.locate(&|address| self.pages.word(address), address)
    }

    pub fn pool_blocks(&self, page: u64) -> Vec<Range<u64>> {
        Atlas::pool_blocks(&|address| self.pages.word(address), page)
    }

    pub fn node(&self, block: Range<u64>) -> Node {
        if let Some((python, object)) =
            self.python.and_then(|python| Some((python, python.object_in(&block)?)))
        {
            let (kind, count) = (Kind::Python(object.class.name.clone()), python.count(&object));
            return Node { block, object: Some(object), kind, count };
        }
        let table =
            self.pages.word(block.start).filter(|table| module_around(self.pages.modules, *table).is_some());
        let class = table.and_then(|table| {
            let name = || native::class_name(self.pages, table).map(Rc::from);
            self.classes.borrow_mut().entry(table).or_insert_with(name).clone()
        });
        let kind = class.map_or(Kind::Bytes(block.end - block.start), Kind::Class);
        Node { block, object: None, kind, count: None }
    }

    /// `None` if `slot` holds no reference of the node's.
    pub fn label(&self, node: &Node, slot: u64) -> Option<Label> {
        match self.python.zip(node.object.as_ref()) {
            Some((python, object)) => python.label(object, slot),
            None => Some(Label::Field),
        }
    }

    pub fn node_around(&self, address: u64) -> Option<Node> {
        if let Spot::Block(block) = self.locate(address) { Some(self.node(block)) } else { None }
    }
}
