//! Long chains of like nodes, such as a retained autograd graph.
//!
//! Among thousands of links, stale pointers lead to some from anywhere. What holds a chain holds its head.

use std::ops::Range;

use rustc_hash::{FxHashMap, FxHashSet};

use super::graph::{Edge, Graph, NodeId, Source};
use super::terrain::Kind;
use super::trail::Trail;

/// Nested modules have a dozen dicts.
const LEAST_LINKS: usize = 32;
const LEAST_REPEATS: usize = 3;

/// The kinds of what is held and of its holder, and the offset of the pointer.
type Joint = (Kind, Kind, u64);

pub struct Chain {
    pub kind: Kind,
    pub length: usize,
    /// Of its trail's nodes, from its first link to its last.
    pub steps: Range<usize>,
}

impl Chain {
    /// The commonest kind on a trail, or a more telling one that is a third as common.
    pub fn on(graph: &Graph, trail: &Trail) -> Option<Self> {
        let mut kinds: FxHashMap<&Kind, (usize, Range<usize>, bool)> = FxHashMap::default();
        for (index, node) in trail.nodes().map(|id| graph.node(id)).enumerate() {
            let is_telling = !matches!(node.kind, Kind::Bytes(_)) && node.count.is_none();
            let (length, steps, _) = kinds.entry(&node.kind).or_insert((0, index..index, is_telling));
            (*length, steps.end) = (*length + 1, index + 1);
        }
        let long = kinds.into_iter().filter(|(_, (length, ..))| *length >= LEAST_LINKS);
        let best = long.max_by_key(|(_, (length, steps, is_telling))| {
            (length * if *is_telling { 3 } else { 1 }, steps.end)
        });
        best.map(|(kind, (length, steps, _))| Self { kind: kind.clone(), length, steps })
    }
}

/// The ways in which one chain's nodes hold each other.
pub struct Joints(FxHashSet<Joint>);

impl Joints {
    pub fn on(graph: &Graph, trail: &Trail) -> Self {
        let mut counts: FxHashMap<Joint, usize> = FxHashMap::default();
        let joints = trail.nodes().zip(&trail.edges).filter_map(|(held, edge)| joint(graph, held, edge));
        joints.for_each(|joint| *counts.entry(joint).or_default() += 1);
        Self(
            counts.into_iter().filter(|(_, count)| *count >= LEAST_REPEATS).map(|(joint, _)| joint).collect(),
        )
    }

    /// An edge without a pointer was found forwards from the head.
    pub fn include(&self, graph: &Graph, held: NodeId, edge: &Edge) -> bool {
        edge.pointer.is_none() || joint(graph, held, edge).is_some_and(|joint| self.0.contains(&joint))
    }
}

fn joint(graph: &Graph, held: NodeId, edge: &Edge) -> Option<Joint> {
    let (Source::Node(holder), Some(pointer)) = (&edge.from, edge.pointer) else { return None };
    let holder = graph.node(*holder);
    // Python's references are known to be real, wherever they lie.
    let offset = if holder.object.is_some() { 0 } else { pointer.slot.wrapping_sub(holder.block.start) };
    // malloc may add 16 bytes to a block.
    let rough = |kind: &Kind| if let Kind::Bytes(_) = kind { Kind::Bytes(0) } else { kind.clone() };
    Some((rough(&graph.node(held).kind), rough(&holder.kind), offset))
}
