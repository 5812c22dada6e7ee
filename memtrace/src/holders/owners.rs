//! Finds the Python container whose items a block holds.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::index::Index;
use super::python::{DEQUE_BLOCK_BYTES, MOST_DEQUE_BLOCKS, Python, Role};
use super::terrain::{Kind, Node, Terrain};

/// So many blocks that a deque has given up may still be linked to each of its ends.
const MOST_SPARES: usize = 16;
/// An instance's values begin after a prefix.
const LONGEST_PREFIX: u64 = 64;

pub struct Owners<'a> {
    terrain: &'a Terrain<'a>,
    index: &'a Index,
    by_block: FxHashMap<u64, Option<Node>>,
    /// The deques at the ends of the row that each block is in.
    deques: FxHashMap<u64, Rc<[Node]>>,
}

impl<'a> Owners<'a> {
    pub fn new(terrain: &'a Terrain<'a>, index: &'a Index) -> Self {
        Self { terrain, index, by_block: FxHashMap::default(), deques: FxHashMap::default() }
    }

    /// The container, for a block that holds the items of one.
    pub fn whole(&mut self, node: Node) -> Node {
        match self.terrain.python {
            Some(python) if matches!(node.kind, Kind::Bytes(_)) => {
                self.of(python, &node.block).unwrap_or(node)
            }
            _ => node,
        }
    }

    fn of(&mut self, python: &Python, block: &Range<u64>) -> Option<Node> {
        if let Some(owner) = self.by_block.get(&block.start) {
            return owner.clone();
        }
        let bytes = block.end - block.start;
        let owns = |node: &Node| node.object.as_ref().is_some_and(|it| python.owns(it, block));
        let mut owner = self.pointing_into(block.start..block.start + bytes.min(LONGEST_PREFIX)).find(owns);
        // malloc does not split off a rest of 16 bytes.
        if owner.is_none() && (DEQUE_BLOCK_BYTES..=DEQUE_BLOCK_BYTES + 16).contains(&bytes) {
            owner = self.deques_around(python, block.start).iter().find(|it| owns(it)).cloned();
        }
        self.by_block.insert(block.start, owner.clone());
        owner
    }

    /// The end at which a deque grows may be newer than the scan, and then only the other leads to it.
    fn deques_around(&mut self, python: &Python, block: u64) -> Rc<[Node]> {
        if let Some(deques) = self.deques.get(&block) {
            return deques.clone();
        }
        let row = python.deque_row(block);
        let ends = row.iter().enumerate().filter(|(at, _)| *at.min(&(row.len() - 1 - at)) <= MOST_SPARES);
        let deques: Rc<[Node]> = ends
            .flat_map(|(_, end)| self.pointing_into(*end..end.saturating_add(1)))
            .filter(|node| node.object.as_ref().is_some_and(|it| it.class.role == Role::Deque))
            .collect();
        if self.deques.len() > 2 * MOST_DEQUE_BLOCKS {
            self.deques.clear();
        }
        self.deques.extend(row.iter().map(|block| (*block, deques.clone())));
        deques
    }

    fn pointing_into(&self, addresses: Range<u64>) -> impl Iterator<Item = Node> + use<'a> {
        let terrain = self.terrain;
        let pointers = self.index.pointers_into(terrain.pages, &addresses);
        pointers.into_iter().filter_map(|pointer| terrain.node_around(pointer.slot))
    }
}
