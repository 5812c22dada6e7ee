//! Follows one block backwards to its likeliest holder.

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BinaryHeap, VecDeque};
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::chain::{Chain, Joints};
use super::graph::{DOUBTFUL, Edge, Graph, NodeId, Source};
use super::python::Label;
use super::roots::Root;
use super::terrain::Kind;

const MOST_NODES_A_TRAIL: usize = 50_000;
pub const MOST_NODES: usize = 120_000;
/// Enough to tell whether C++ objects form a chain.
const MOST_NODES_A_PROBE: usize = 500;
const MOST_NODES_BY_A_CHAIN: usize = 100;
/// A cycle is looked for through so many of the nodes nearest to the block, and among so many others.
const CYCLE_CANDIDATES: usize = 8;
const MOST_NODES_A_CYCLE: usize = 1000;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum End {
    Root(Root),
    /// The last step's node is that of this earlier one.
    Cycle(usize),
    /// All that leads to the block has been seen.
    Nothing,
    Unsure,
    Unfinished,
}

pub struct Trail {
    pub first: NodeId,
    /// Each holds the one before.
    pub edges: Vec<Edge>,
    pub end: End,
    /// For an end that may be wrong because something has moved: a hash of what it rests on.
    pub fingerprint: Option<u64>,
}

impl Trail {
    pub fn nodes(&self) -> impl Iterator<Item = NodeId> {
        let others = self
            .edges
            .iter()
            .filter_map(|edge| if let Source::Node(id) = edge.from { Some(id) } else { None });
        std::iter::once(self.first).chain(others)
    }

    fn cycle_members(&self) -> Vec<NodeId> {
        if let End::Cycle(start) = self.end { self.nodes().skip(start + 1).collect() } else { Vec::new() }
    }
}

/// For each node that was reached: the node that it holds, and how.
#[derive(Default)]
struct Tree(FxHashMap<NodeId, (NodeId, Edge)>);

impl Tree {
    fn path(&self, from: NodeId, mut to: NodeId) -> Vec<Edge> {
        let mut edges = Vec::new();
        while let Some((held, edge)) = self.0.get(&to).filter(|_| to != from) {
            edges.push(edge.clone());
            to = *held;
        }
        edges.reverse();
        edges
    }
}

struct Search {
    tree: Tree,
    /// The cheapest first.
    reached: Vec<NodeId>,
    /// The node at which the best trail ends, with its last edge unless it joins an earlier one.
    best: Option<(NodeId, Option<Edge>)>,
    is_finished: bool,
}

/// Follows the blocks of one leak.
pub struct Tracker<'a, 'g> {
    graph: &'a mut Graph<'g>,
    /// How the trails that found a name go on. What holds one of the blocks is likeliest to hold the others.
    onward: FxHashMap<NodeId, Edge>,
    deadline: Instant,
}

impl<'a, 'g> Tracker<'a, 'g> {
    pub fn new(graph: &'a mut Graph<'g>, deadline: Instant) -> Self {
        Self { graph, onward: FxHashMap::default(), deadline }
    }

    pub fn graph(&self) -> &Graph<'g> {
        self.graph
    }

    pub fn is_on_a_chain(&mut self, first: NodeId) -> bool {
        let (_, of_classes) = self.probe(first);
        let trail = self.beside(first, of_classes.as_ref());
        Chain::on(self.graph, &trail).is_some()
            || (of_classes.is_some() && !matches!(trail.end, End::Cycle(_)))
    }

    pub fn follow(&mut self, first: NodeId) -> Trail {
        let (probe, of_classes) = self.probe(first);
        let mut trail = self.beside(first, of_classes.as_ref());
        if matches!(trail.end, End::Cycle(_)) {
            return trail;
        }
        match (Chain::on(self.graph, &trail).filter(|_| of_classes.is_none()), of_classes) {
            (Some(chain), _) => trail = self.by_head(&trail, &chain),
            (None, Some(chain)) => trail = self.by_head(&probe, &chain),
            (None, None) => {}
        }
        if matches!(&trail.end, End::Root(root) if !matches!(root, Root::Runtime | Root::Thread(_)))
            && trail.fingerprint.is_none()
        {
            trail
                .nodes()
                .zip(trail.edges.iter().cloned())
                .for_each(|(id, edge)| _ = self.onward.entry(id).or_insert(edge));
        }
        trail
    }

    /// The cheapest trail, or only a short one where there is a chain: all that leads to a link is too much to search.
    fn beside(&mut self, first: NodeId, chain: Option<&Chain>) -> Trail {
        let most = if chain.is_some() { MOST_NODES_BY_A_CHAIN } else { MOST_NODES_A_TRAIL };
        self.shortest(first, &Tree::default(), most)
    }

    /// The longest way over native blocks that a short search finds, depth first, and its chain of C++ objects.
    fn probe(&mut self, first: NodeId) -> (Trail, Option<Chain>) {
        let (mut tree, mut open, mut deepest) = (Tree::default(), vec![(0, first)], (0, first));
        while let Some((depth, id)) = open.pop().filter(|_| tree.0.len() < MOST_NODES_A_PROBE) {
            deepest = deepest.max((depth, id));
            for edge in self.graph.edges(id).to_vec().into_iter().filter(|edge| edge.cost < DOUBTFUL) {
                if let Source::Node(from) = edge.from
                    && from != first
                    && !self.is_object(from)
                    && let Entry::Vacant(entry) = tree.0.entry(from)
                {
                    entry.insert((id, edge));
                    open.push((depth + 1, from));
                }
            }
        }
        let trail = Trail { first, edges: tree.path(first, deepest.1), end: End::Unsure, fingerprint: None };
        let of_classes = Chain::on(self.graph, &trail).filter(|chain| matches!(chain.kind, Kind::Class(_)));
        (trail, of_classes)
    }

    /// The trail that goes along a chain to its head, and on from there.
    fn by_head(&mut self, trail: &Trail, chain: &Chain) -> Trail {
        let (joints, first) = (Joints::on(self.graph, trail), trail.first);
        let start = trail.nodes().nth(chain.steps.start).unwrap_or(first);
        let (tree, reached, is_finished) = self.flood(start, &joints);
        let head = reached.into_iter().rfind(|id| self.graph.node(*id).kind == chain.kind).unwrap_or(start);
        let mut edges = [&trail.edges[..chain.steps.start], &tree.path(start, head)].concat();
        if !is_finished {
            return Trail { first, edges, end: End::Unfinished, fingerprint: None };
        }
        let was_caught = edges.last().is_some_and(|edge| edge.pointer.is_none());
        let rest = self.shortest(
            head,
            &Tree(tree.0.into_iter().filter(|(id, _)| self.graph.node(*id).kind == chain.kind).collect()),
            MOST_NODES_A_PROBE,
        );
        let end = if let End::Cycle(at) = rest.end { End::Cycle(edges.len() + at) } else { rest.end };
        edges.extend(rest.edges);
        let at_head = (!was_caught).then(|| self.graph.node(head).block.start);
        Trail { first, edges, end, fingerprint: rest.fingerprint.or(at_head) }
    }

    /// Breadth first, over a chain's joints. Also says whether that came to its end.
    fn flood(&mut self, start: NodeId, joints: &Joints) -> (Tree, Vec<NodeId>, bool) {
        let (mut tree, mut reached, mut next) = (Tree::default(), vec![start], 0);
        while let Some(&id) = reached.get(next).filter(|_| !self.is_exhausted(next, MOST_NODES_A_TRAIL)) {
            next += 1;
            for edge in self.graph.edges(id).to_vec() {
                if let Source::Node(from) = edge.from
                    && from != start
                    && joints.include(self.graph, id, &edge)
                    && let Entry::Vacant(entry) = tree.0.entry(from)
                {
                    entry.insert((id, edge));
                    reached.push(from);
                }
            }
        }
        let is_finished = next == reached.len();
        (tree, reached, is_finished)
    }

    fn is_exhausted(&self, reached: usize, most: usize) -> bool {
        reached >= most || self.graph.vertices.len() >= MOST_NODES || Instant::now() >= self.deadline
    }

    /// The cheapest trail that passes none of the `avoided` nodes.
    fn shortest(&mut self, first: NodeId, avoided: &Tree, most: usize) -> Trail {
        let search = self.search(first, avoided, most);
        let rooted = search
            .best
            .clone()
            .map(|(last, edge)| self.to_root(first, search.tree.path(first, last), last, edge));
        let cycle = self.cycle(first, &search).filter(|cycle| self.prevails(cycle, rooted.as_ref(), &search));
        let vertices = search.reached.iter().map(|id| &self.graph.vertices[*id]);
        let fingerprint = Some(vertices.clone().fold(0u64, |sum, it| sum.wrapping_add(it.fingerprint())));
        let end = match (cycle, rooted) {
            (Some(cycle), _) if self.is_beyond_collector(&cycle) => return cycle,
            (Some(cycle), _) => return Trail { fingerprint, ..cycle },
            (None, Some(trail)) => return trail,
            _ if !search.is_finished => End::Unfinished,
            _ if vertices.clone().any(|it| it.is_unsure) || !self.graph.index.is_complete => End::Unsure,
            _ => End::Nothing,
        };
        Trail {
            first,
            edges: search.tree.path(first, search.reached.last().copied().unwrap_or(first)),
            end,
            fingerprint,
        }
    }

    fn search(&mut self, first: NodeId, avoided: &Tree, most: usize) -> Search {
        let mut search = Search { tree: Tree::default(), reached: Vec::new(), best: None, is_finished: true };
        let (mut costs, mut best_cost) = (FxHashMap::from_iter([(first, 0)]), u32::MAX);
        let mut queue = BinaryHeap::from([Reverse((0, first))]);
        while let Some(Reverse((cost, id))) = queue.pop().filter(|Reverse((cost, _))| *cost <= best_cost) {
            if costs[&id] < cost {
                continue;
            } else if self.onward.contains_key(&id) {
                search.best = Some((id, None));
                break;
            } else if self.is_exhausted(search.reached.len(), most) {
                search.is_finished = false;
                break;
            }
            search.reached.push(id);
            for edge in self.graph.edges(id) {
                let cost = cost + edge.cost;
                match edge.from {
                    Source::Root(_) if cost < best_cost => {
                        (best_cost, search.best) = (cost, Some((id, Some(edge.clone()))))
                    }
                    Source::Node(from) if avoided.0.contains_key(&from) => {}
                    Source::Node(from) if costs.get(&from).is_none_or(|known| cost < *known) => {
                        costs.insert(from, cost);
                        search.tree.0.insert(from, (id, edge.clone()));
                        queue.push(Reverse((cost, from)));
                    }
                    _ => {}
                }
            }
        }
        search
    }

    fn to_root(&self, first: NodeId, mut edges: Vec<Edge>, last: NodeId, edge: Option<Edge>) -> Trail {
        let next = |edge: &&Edge| if let Source::Node(id) = edge.from { self.onward.get(&id) } else { None };
        edges.extend(
            std::iter::successors(edge.as_ref().or(self.onward.get(&last)), next).take(MOST_NODES).cloned(),
        );
        let end = match edges.last().map(|edge| &edge.from) {
            Some(Source::Root(root)) => End::Root(root.clone()),
            _ => End::Unfinished,
        };
        Trail { first, edges, end, fingerprint: None }
    }

    fn is_object(&self, id: NodeId) -> bool {
        self.graph.node(id).object.is_some()
    }

    /// The trail to a cycle near the block, and once round it.
    fn cycle(&mut self, first: NodeId, search: &Search) -> Option<Trail> {
        let near = &search.reached[..search.reached.len().min(MOST_NODES_A_CYCLE)];
        let has_objects = near.iter().any(|id| self.is_object(*id));
        let is_candidate = |id: &NodeId| self.is_object(*id) == has_objects;
        let candidates: Vec<NodeId> =
            near.iter().copied().filter(is_candidate).take(CYCLE_CANDIDATES).collect();
        candidates.into_iter().find_map(|start| {
            let mut edges = search.tree.path(first, start);
            let mut round =
                self.shortest_cycle(start).filter(|_| edges.iter().all(|edge| edge.cost < DOUBTFUL))?;
            // A wrapper and its native half point to each other, and neither keeps the other for good.
            let is_real = !has_objects || round.iter().any(|edge| edge.label != Label::Field);
            // The way there may have been a part of it already.
            let approach =
                std::iter::once(Source::Node(first)).chain(edges.iter().map(|edge| edge.from.clone()));
            let (length, at) = approach.enumerate().find_map(|(length, node)| {
                Some((length, round.iter().position(|edge| edge.from == node)?))
            })?;
            edges.truncate(length);
            round.rotate_left(at + 1);
            let end = End::Cycle(length);
            edges.extend(round);
            is_real.then_some(Trail { first, edges, end, fingerprint: None })
        })
    }

    fn shortest_cycle(&mut self, start: NodeId) -> Option<Vec<Edge>> {
        let (mut tree, mut queue) = (Tree::default(), VecDeque::from([start]));
        while let Some(id) =
            queue.pop_front().filter(|_| tree.0.len() < MOST_NODES_A_CYCLE && Instant::now() < self.deadline)
        {
            for edge in self.graph.edges(id).iter().filter(|edge| edge.cost < DOUBTFUL) {
                match edge.from {
                    Source::Node(from) if from == start => {
                        return Some([tree.path(start, id), vec![edge.clone()]].concat());
                    }
                    Source::Node(from) if let Entry::Vacant(entry) = tree.0.entry(from) => {
                        entry.insert((id, edge.clone()));
                        queue.push_back(from);
                    }
                    _ => {}
                }
            }
        }
        None
    }

    /// Python's collector cannot follow the pointers of C++ objects, so a cycle through both kinds is a leak by itself.
    fn is_beyond_collector(&self, cycle: &Trail) -> bool {
        let members = cycle.cycle_members();
        let has_class = members.iter().any(|id| matches!(self.graph.node(*id).kind, Kind::Class(_)));
        has_class && members.iter().any(|id| self.is_object(*id))
    }

    /// Objects that point to their parents form cycles too, so as a rule a holder wins.
    fn prevails(&self, cycle: &Trail, rooted: Option<&Trail>, search: &Search) -> bool {
        let (members, is_beyond_collector) = (cycle.cycle_members(), self.is_beyond_collector(cycle));
        let Some(rooted) = rooted else {
            let is_closed = || search.reached.iter().all(|id| !self.graph.vertices[*id].is_unsure);
            return is_beyond_collector
                || (search.is_finished && self.graph.index.is_complete && is_closed());
        };
        let exit = rooted.nodes().zip(&rooted.edges).filter(|(id, _)| members.contains(id)).last();
        let is_held_from_python = exit.is_some_and(|(_, edge)| match &edge.from {
            Source::Node(id) => self.is_object(*id),
            Source::Root(root) => root.is_python(),
        });
        is_beyond_collector && !is_held_from_python
    }
}
