//! Who points to a block. The edges are found when they are first asked for.

use std::cell::LazyCell;

use memtrace_ebpf::PAGE;
use rustc_hash::FxHashMap;

use super::index::{Index, Pointer};
use super::owners::Owners;
use super::python::{Label, Role};
use super::roots::{Root, Roots};
use super::terrain::{Kind, Node, Terrain};
use crate::census::Spot;

/// The costs of edges, by how often such a one is false.
const REFERENCE: u32 = 1;
const POINTER: u32 = 2;
pub const DOUBTFUL: u32 = 12;
const LEAST_BUFFER: u64 = 512;
/// How far back to look for the start of another allocator's block, in pages and in pointers.
const MOST_PAGES_BACK: u64 = 4096;
const MOST_POINTERS_BACK: usize = 2048;

pub type NodeId = usize;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    Node(NodeId),
    Root(Root),
}

#[derive(Clone)]
pub struct Edge {
    pub from: Source,
    pub label: Label,
    /// `None` for one that cannot be read again.
    pub pointer: Option<Pointer>,
    pub cost: u32,
}

pub struct Vertex {
    pub node: Node,
    edges: Option<Vec<Edge>>,
    /// Something may point to it that has no edge: a pointer has moved, or lies in unknown memory.
    pub is_unsure: bool,
    /// The sum of the slots that point to it from free memory.
    stale_slots: u64,
}

impl Vertex {
    fn new(node: Node, edges: Option<Vec<Edge>>) -> Self {
        Self { node, edges, is_unsure: false, stale_slots: 0 }
    }

    /// An array that moves leaves its stale pointers in another place each time.
    pub fn fingerprint(&self) -> u64 {
        self.node.block.start.wrapping_add(self.stale_slots)
    }
}

pub struct Graph<'a> {
    pub terrain: &'a Terrain<'a>,
    pub index: &'a Index,
    pub roots: &'a Roots,
    pub vertices: Vec<Vertex>,
    pub owners: Owners<'a>,
    by_start: FxHashMap<u64, NodeId>,
}

/// What a slot is a part of.
pub enum Home {
    Known(Source, Label),
    /// Of a block whose start is a guess.
    Guessed(NodeId),
    Stale,
    Unknown,
}

impl<'a> Graph<'a> {
    pub fn new(terrain: &'a Terrain<'a>, index: &'a Index, roots: &'a Roots) -> Self {
        Self {
            terrain,
            index,
            roots,
            vertices: Vec::new(),
            owners: Owners::new(terrain, index),
            by_start: FxHashMap::default(),
        }
    }

    /// Another of the same scan.
    pub fn blank(&self) -> Self {
        Self::new(self.terrain, self.index, self.roots)
    }

    pub fn node(&self, id: NodeId) -> &Node {
        &self.vertices[id].node
    }

    pub fn add(&mut self, node: Node) -> NodeId {
        *self.by_start.entry(node.block.start).or_insert_with(|| {
            self.vertices.push(Vertex::new(node, None));
            self.vertices.len() - 1
        })
    }

    /// For a block that has gone by now, so that its address says nothing.
    pub fn add_passing(&mut self, node: Node, edge: Edge) -> NodeId {
        self.vertices.push(Vertex::new(node, Some(vec![edge])));
        self.vertices.len() - 1
    }

    pub fn add_edge(&mut self, to: NodeId, edge: Edge) {
        self.edges(to);
        self.vertices[to].edges.get_or_insert_default().push(edge);
    }

    /// The edges that lead to a node.
    pub fn edges(&mut self, id: NodeId) -> &[Edge] {
        if self.vertices[id].edges.is_none() {
            self.vertices[id].edges = Some(self.find_edges(id));
        }
        self.vertices[id].edges.as_deref().unwrap_or_default()
    }

    /// A leak's holder stays, and a block of the running step whose padding points to it does not.
    pub fn drop_changed_edges(&mut self) {
        for Vertex { edges, is_unsure, .. } in &mut self.vertices {
            let Some(edges) = edges else { continue };
            let before = edges.len();
            edges.retain(|edge| edge.pointer.is_none_or(|pointer| pointer.is_still_in(self.terrain.pages)));
            *is_unsure |= edges.len() < before;
        }
    }

    fn find_edges(&mut self, id: NodeId) -> Vec<Edge> {
        let node = self.node(id).clone();
        let to_root = |root: Root, pointer| Edge {
            cost: root.cost(),
            from: Source::Root(root),
            label: Label::Field,
            pointer,
        };
        if let Some(root) = self.root_in(&node) {
            return vec![to_root(root, None)];
        }
        let locals = self.roots.locals_with(node.address()).iter().filter(|_| node.object.is_some());
        let mut edges: Vec<Edge> =
            locals.map(|(pointer, root)| to_root(root.clone(), Some(*pointer))).collect();
        let mut references = edges.len() as u64;
        let mut is_unsure = self.index.has_lost_a_pointer(self.terrain.pages, node.address());
        // Only a pointer to its very start owns a Python object.
        let targets = node.object.as_ref().map_or(node.block.clone(), |it| it.address..it.address + 1);
        // Items whose container has not been found have moved since the scan, over old blocks and their pointers.
        let python = self.terrain.python.filter(|_| matches!(node.kind, Kind::Bytes(LEAST_BUFFER..)));
        let is_items = LazyCell::new(|| python.is_some_and(|python| python.is_array_of_objects(&node.block)));
        for pointer in self.index.pointers_into(self.terrain.pages, &targets) {
            let is_exact = node.begins_at(pointer.value);
            // The index may remember it from before its block went to another container.
            if !pointer.is_still_in(self.terrain.pages) || (!is_exact && *is_items) {
                is_unsure = true;
                continue;
            }
            let (from, label, is_guessed) = match self.home_of(pointer.slot) {
                Home::Known(Source::Node(from), _)
                    if node.object.is_some() && self.is_padding(from, pointer.slot) =>
                {
                    continue;
                }
                Home::Known(from, label) => (from, label, false),
                Home::Guessed(from) => (Source::Node(from), Label::Field, true),
                home => {
                    is_unsure |= is_exact && matches!(home, Home::Unknown);
                    let stale_slots = &mut self.vertices[id].stale_slots;
                    *stale_slots = stale_slots.wrapping_add(if is_exact { pointer.slot } else { 0 });
                    continue;
                }
            };
            let is_reference = self.is_object(&from);
            let cost = match &from {
                Source::Node(from) if *from == id && label == Label::Field => continue,
                Source::Root(root) => root.cost() + if is_exact { 0 } else { DOUBTFUL },
                _ if is_reference && (is_exact || label != Label::Field) => REFERENCE,
                _ if is_exact => POINTER + u32::from(is_guessed),
                _ => DOUBTFUL,
            };
            is_unsure |= is_guessed;
            references += u64::from(is_reference);
            edges.push(Edge { from, label, pointer: Some(pointer), cost });
        }
        // Once its count is explained, other pointers to it are weak, as is a tensor's back to its wrapper.
        if node.object.as_ref().is_some_and(|object| references >= object.references) {
            edges.retain(|edge| {
                self.is_object(&edge.from) || matches!(&edge.from, Source::Root(root) if root.is_python())
            });
            is_unsure = false;
        }
        self.vertices[id].is_unsure |= is_unsure;
        edges
    }

    /// malloc rounds a buffer up, and its last words keep what an array of objects had there.
    fn is_padding(&self, id: NodeId, slot: u64) -> bool {
        let node = self.node(id);
        matches!(node.kind, Kind::Bytes(LEAST_BUFFER..))
            && slot + 16 >= node.block.end
            && self.terrain.python.is_some_and(|python| !python.has_objects_before(node.block.end - 24))
    }

    fn is_object(&self, source: &Source) -> bool {
        matches!(source, Source::Node(id) if self.node(*id).object.is_some())
    }

    fn root_in(&self, node: &Node) -> Option<Root> {
        let (python, object) = self.terrain.python.zip(node.object.as_ref())?;
        match object.class.role {
            Role::Class => Some(Root::Class),
            _ => python.module_of(object).map(|module| Root::Module(module.into())),
        }
    }

    pub fn home_of(&mut self, slot: u64) -> Home {
        let block = match self.terrain.locate(slot) {
            Spot::Block(block) => block,
            Spot::Free => return Home::Stale,
            Spot::Foreign => {
                return match self.roots.at(self.terrain, slot) {
                    Some(root) => Home::Known(Source::Root(root), Label::Field),
                    None if self.roots.is_in_stack(slot) => Home::Stale,
                    None => self.guess_home(slot),
                };
            }
        };
        let node = self.owners.whole(self.terrain.node(block));
        self.home_in(node, slot)
    }

    fn home_in(&mut self, node: Node, slot: u64) -> Home {
        let label = self.terrain.label(&node, slot);
        label.map_or(Home::Stale, |label| Home::Known(Source::Node(self.add(node)), label))
    }

    /// jemalloc and its like have no headers, so a block is taken to start at the nearest address that is pointed to.
    fn guess_home(&mut self, slot: u64) -> Home {
        let pages = (slot / PAGE).saturating_sub(MOST_PAGES_BACK)..=slot / PAGE;
        let (index, terrain) = (self.index, self.terrain);
        let pointers =
            pages.rev().take_while(|page| terrain.pages.page(page * PAGE).is_some()).flat_map(|page| {
                index
                    .pointers_into(terrain.pages, &(page * PAGE..(page * PAGE + PAGE).min(slot + 1)))
                    .into_iter()
                    .rev()
            });
        let mut nearest = None;
        for pointer in pointers.filter(|it| it.value.is_multiple_of(16)).take(MOST_POINTERS_BACK) {
            let start = *nearest.get_or_insert(pointer.value);
            let Some(python) = terrain.python else { break };
            if let Some(block) = python.block_of(pointer.value).filter(|block| block.contains(&slot)) {
                return self.home_in(terrain.node(block), slot);
            }
            let owner = terrain.node_around(pointer.slot);
            if let Some(owner) =
                owner.filter(|it| it.object.as_ref().is_some_and(|it| python.is_among_items(it, slot)))
            {
                return self.home_in(owner, slot);
            }
            // Only an array of items lies this far from its start.
            if start - pointer.value > PAGE && !python.has_objects_before(slot) {
                break;
            }
        }
        match nearest.map(|start| terrain.node(start..slot + 8)) {
            Some(node) if node.object.is_some() => Home::Unknown,
            Some(node) => {
                Home::Guessed(self.add(Node { block: node.block.start..node.block.start + 8, ..node }))
            }
            None => Home::Unknown,
        }
    }
}
