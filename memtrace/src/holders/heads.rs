//! Catches a holder that changes with every step, as the head of a chain does.
//!
//! By the time a search has come back to the head, the head has moved on. So this goes the other way:
//! from each pointer that changes, forwards and at once, until it meets what the search has found.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use rustc_hash::{FxHashMap, FxHashSet};

use super::changes::{Changes, PAUSE};
use super::graph::{Edge, Graph, Home, NodeId, Source};
use super::python::{Label, Role};
use super::roots::Root;
use super::terrain::{Kind, Node};

/// So far may it be from a variable to the first link, and so many blocks may lie around each link.
const MOST_HOPS: usize = 6;
const MOST_BLOCKS_A_LINK: usize = 96;
const MOST_LINKS: usize = 20_000;
/// A walk that has passed so many and met no goal is on another chain.
const LINKS_OF_ANOTHER: usize = 32;
const MOST_HEADS: usize = 64;
/// Of a large block, only these are followed further. All others may still be goals.
const MOST_FOLLOWED_WORDS: usize = 64;
const MOST_WORDS: usize = 1 << 20;
const MOST_REFERENCES: u64 = 4;
const LEAST_MOVED_ITEMS: u64 = 4;
/// A pointer may take turns between two values, and so look the same at half of them.
const LOOKS_FOR_CHANGES: usize = 3;
const LEAST_LOOKS: usize = 2;
/// Padding that points to a link by chance does not do so every time.
const TRIES: usize = 8;
const MOST_MISSES: usize = 2;
const LONGEST_WAIT: Duration = Duration::from_secs(4);

/// What the search has found.
#[derive(Default)]
pub struct Goals {
    /// By their addresses. Of a chain, its last links.
    pub nodes: FxHashMap<u64, NodeId>,
    /// The kind of a chain's links.
    pub link: Option<Kind>,
    /// Other blocks lie between them, so that a pointer straight from one to another is stale.
    pub are_apart: bool,
}

struct Anchor {
    slot: u64,
    source: Source,
    label: Label,
    misses: usize,
    is_confirmed: bool,
}

/// Forwards from an anchor. Each node comes with how the one before holds it.
struct Way {
    nodes: Vec<(Node, Label)>,
    /// Those that the last node holds.
    goals: Vec<(NodeId, Label)>,
}

#[derive(PartialEq, Eq)]
pub enum Catch {
    /// It is in the graph now.
    Something,
    Nothing,
    OutOfTime,
}

/// Adds what it finds to the graph.
pub fn catch(graph: &mut Graph, goals: &Goals, changes: &mut Changes, deadline: Instant) -> Catch {
    let (mut seen, mut caught, mut has_adopted) = (FxHashSet::default(), Vec::new(), false);
    let mut has_tried = false;
    let patience = deadline.min(Instant::now() + LONGEST_WAIT);
    // Only a chain is sure to have a head, so that it is worth more time, and waiting for the next steps.
    let deadline = if goals.link.is_some() { deadline } else { patience };
    loop {
        // Another leak's looks may be enough.
        if std::mem::replace(&mut has_tried, true) || changes.looks < LEAST_LOOKS {
            changes.look(graph.index, graph.terrain.pages, deadline);
        }
        let (anchors, moved) = anchors(graph, changes, &mut seen, deadline);
        log::debug!("{} pointers change", anchors.len());
        has_adopted |=
            moved.into_iter().filter(|it| Instant::now() < deadline && adopt(graph, goals, it)).count() > 0;
        // A stale pointer may have been seen to change before the real one, which then refutes it.
        let had_some = !caught.is_empty() || changes.looks >= LEAST_LOOKS;
        caught.extend(anchors);
        // Python's names win anyway, and a framework has many native globals that change.
        let is_native = |it: &Anchor| matches!(&it.source, Source::Root(root) if !root.is_python());
        let (native, named) = caught.into_iter().partition(is_native);
        caught = confirmed(graph, goals, named, deadline);
        if caught.is_empty() {
            caught = confirmed(graph, goals, native, deadline);
        }
        let may_show_more = goals.link.is_some() || changes.looks < LOOKS_FOR_CHANGES;
        if (had_some && !caught.is_empty()) || !may_show_more || Instant::now() >= patience {
            break;
        }
    }
    let is_late = Instant::now() >= deadline;
    match caught.into_iter().take(MOST_HEADS).filter_map(|anchor| add_way(graph, goals, anchor)).count() {
        0 if is_late && !has_adopted => Catch::OutOfTime,
        0 if !has_adopted => Catch::Nothing,
        _ => Catch::Something,
    }
}

/// Keeps the anchors that lead to the goals time after time.
fn confirmed(graph: &mut Graph, goals: &Goals, mut anchors: Vec<Anchor>, deadline: Instant) -> Vec<Anchor> {
    anchors.iter_mut().for_each(|anchor| anchor.misses = 0);
    let mut passed = FxHashSet::default();
    for attempt in 0..TRIES {
        anchors.retain_mut(|anchor| {
            if Instant::now() >= deadline {
                return anchor.is_confirmed;
            }
            graph.terrain.pages.forget();
            let way = walk(graph, goals, anchor.slot, &passed);
            log::trace!("from {:?}: {:?}", anchor.label, way.as_ref().map(|way| way.nodes.len()));
            let way = match way {
                Err(LINKS_OF_ANOTHER..) => return false,
                way => way.ok(),
            };
            // Even one way is enough to doubt that nothing holds them.
            way.iter()
                .flat_map(|way| &way.goals)
                .for_each(|(goal, _)| graph.vertices[*goal].is_unsure = true);
            anchor.misses +=
                usize::from(!way.is_some_and(|way| begins_at_the_head(graph, goals, &way, &mut passed)));
            anchor.is_confirmed |= attempt + 1 == TRIES;
            anchor.misses <= MOST_MISSES
        });
        if anchors.is_empty() {
            break;
        } else if attempt % 2 == 1 {
            std::thread::sleep(PAUSE);
        }
    }
    anchors
}

/// A link that an earlier way has merely passed is not the head. Adds those that this one passes.
fn begins_at_the_head(graph: &Graph, goals: &Goals, way: &Way, passed: &mut FxHashSet<u64>) -> bool {
    let nodes =
        way.nodes.iter().map(|(node, _)| node).chain(way.goals.iter().map(|(goal, _)| graph.node(*goal)));
    let mut links = nodes.filter(|node| goals.link.as_ref() == Some(&node.kind)).map(|node| node.block.start);
    let is_head = links.next().is_none_or(|first| !passed.contains(&first));
    passed.extend(links);
    is_head
}

fn add_way(graph: &mut Graph, goals: &Goals, Anchor { mut source, label, slot, .. }: Anchor) -> Option<()> {
    let Way { nodes, goals } = (0..=MOST_MISSES).find_map(|_| {
        graph.terrain.pages.forget();
        walk(graph, goals, slot, &FxHashSet::default()).ok()
    })?;
    let mut first_label = Some(label);
    let mut edge = |from: Source, label| {
        let cost = if let Source::Root(root) = &from { root.cost() } else { 1 };
        Edge { from, label: first_label.take().unwrap_or(label), pointer: None, cost }
    };
    for (node, label) in nodes {
        source = Source::Node(graph.add_passing(node, edge(source, label)));
    }
    goals.into_iter().for_each(|(goal, label)| graph.add_edge(goal, edge(source.clone(), label)));
    Some(())
}

/// Adds the edges of a container whose items have moved since the scan, and says whether it holds any goal.
fn adopt(graph: &mut Graph, goals: &Goals, container: &Node) -> bool {
    graph.terrain.pages.forget();
    let Some(container) =
        graph.terrain.node_around(container.address()).filter(|now| now.kind == container.kind)
    else {
        return false;
    };
    let held = goals_among(graph, goals, &container, &pointers_in(graph, &container));
    let id = graph.add(container);
    // It may be the running step's, and gone before its own holder is looked for.
    graph.vertices[id].is_unsure = true;
    let from = Source::Node(id);
    let edges = held
        .into_iter()
        .map(|(goal, label)| (goal, Edge { from: from.clone(), label, pointer: None, cost: 1 }));
    edges.map(|(goal, edge)| graph.add_edge(goal, edge)).count() > 0
}

fn goals_among(graph: &Graph, goals: &Goals, holder: &Node, pointers: &[(u64, u64)]) -> Vec<(NodeId, Label)> {
    pointers
        .iter()
        .filter_map(|(slot, value)| Some((*goals.nodes.get(value)?, graph.terrain.label(holder, *slot)?)))
        .collect()
}

/// The slots that change in what stays, and the containers whose items have moved. None that has been `seen`.
fn anchors(
    graph: &mut Graph,
    changes: &Changes,
    seen: &mut FxHashSet<u64>,
    deadline: Instant,
) -> (Vec<Anchor>, Vec<Node>) {
    let (terrain, mut moved) = (graph.terrain, Vec::new());
    terrain.pages.forget();
    let anchor = |slot, source, label| Anchor { slot, source, label, misses: 0, is_confirmed: false };
    let locals = graph.roots.locals().filter(|(pointer, root)| {
        let has_changed = changes.slots.contains(&pointer.slot) || !pointer.is_still_in(terrain.pages);
        matches!(root, Root::Local { is_lasting: true, .. }) && has_changed && seen.insert(pointer.slot)
    });
    let mut anchors: Vec<_> =
        locals.map(|(it, root)| anchor(it.slot, Source::Root(root.clone()), Label::Field)).collect();
    for slot in changes.slots.iter().copied().take_while(|_| Instant::now() < deadline) {
        let Some(value) = terrain.pages.pointer(slot, 0).filter(|_| seen.insert(slot)) else { continue };
        let is_container = |node: &Node| slot >= node.address() && node.count >= Some(LEAST_MOVED_ITEMS);
        moved.extend(
            terrain.node_around(slot).filter(|node| is_container(node) && seen.insert(node.address())),
        );
        let is_plausible = terrain.python.is_none_or(|python| python.block_of(value).is_some())
            || matches!(graph.roots.at(terrain, slot), Some(Root::Global(_)));
        match is_plausible.then(|| graph.home_of(slot)) {
            Some(Home::Known(Source::Root(Root::Runtime), _)) => {}
            // Those are the leak's own items, or a buffer's.
            Some(Home::Known(Source::Node(id), Label::Item(_)))
                if graph.node(id).count > Some(MOST_FOLLOWED_WORDS as u64) => {}
            // The blocks of a step take each other's addresses, so a plain field is no place to come back to.
            Some(Home::Known(Source::Node(id), Label::Field))
                if terrain.python.is_some()
                    && graph.node(id).object.as_ref().is_none_or(|it| it.class.role != Role::Cell) => {}
            Some(Home::Known(source, label)) => anchors.push(anchor(slot, source, label)),
            _ => {}
        }
    }
    (anchors, moved)
}

/// It ends early, and without goals, at a link that has been `passed` before. The error is how far it came.
fn walk(graph: &Graph, goals: &Goals, slot: u64, passed: &FxHashSet<u64>) -> Result<Way, usize> {
    let value = graph.terrain.pages.word(slot).unwrap_or(0) & !7;
    if let Some(goal) = goals.nodes.get(&value) {
        return Ok(Way { goals: vec![(*goal, Label::Field)], nodes: Vec::new() });
    }
    let mut last = graph.terrain.node_around(value).ok_or(0usize)?;
    let (mut way, mut seen) = (vec![(last.clone(), Label::Field)], FxHashSet::default());
    for links in 0..MOST_LINKS {
        let Way { nodes, goals } = to_next_link(graph, goals, last.clone(), &mut seen).ok_or(links)?;
        last = nodes.last().map_or(last, |(node, _)| node.clone());
        way.extend(nodes);
        if !goals.is_empty() || passed.contains(&last.block.start) {
            return Ok(Way { nodes: way, goals });
        }
    }
    Err(MOST_LINKS)
}

/// The shortest way from `start` to goals, or else to a link.
fn to_next_link(graph: &Graph, goals: &Goals, start: Node, seen: &mut FxHashSet<u64>) -> Option<Way> {
    // Each with the index of the one that holds it, and the slot there.
    let mut met: Vec<(Node, usize, u64)> = vec![(start, 0, 0)];
    let mut queue = VecDeque::from([(0, 0)]);
    let way_to = |met: &[(Node, usize, u64)], last: usize| {
        let indices =
            std::iter::successors(Some(last), |index| Some(met[*index].1)).take_while(|index| *index > 0);
        let steps = indices.map(|index| {
            (
                met[index].0.clone(),
                graph.terrain.label(&met[met[index].1].0, met[index].2).unwrap_or(Label::Field),
            )
        });
        let mut nodes: Vec<_> = steps.collect();
        nodes.reverse();
        nodes
    };
    while let Some((index, hops)) = queue.pop_front() {
        let holder = met[index].0.clone();
        let mut pointers = pointers_in(graph, &holder);
        if goals.are_apart && goals.link.as_ref() == Some(&holder.kind) {
            pointers.retain(|(_, value)| {
                graph.terrain.node_around(*value).is_none_or(|it| it.kind != holder.kind)
            });
        }
        let reached = goals_among(graph, goals, &holder, &pointers);
        if !reached.is_empty() {
            return Some(Way { nodes: way_to(&met, index), goals: reached });
        }
        for (slot, value) in
            pointers.into_iter().take(MOST_FOLLOWED_WORDS).filter(|(_, value)| seen.insert(*value))
        {
            let Some(node) =
                graph.terrain.node_around(value).filter(|node| is_worth_following(graph, node, value))
            else {
                continue;
            };
            let is_link = goals.link.as_ref() == Some(&node.kind);
            met.push((node, index, slot));
            if is_link {
                return Some(Way { nodes: way_to(&met, met.len() - 1), goals: Vec::new() });
            } else if hops < MOST_HOPS && met.len() < MOST_BLOCKS_A_LINK {
                queue.push_back((met.len() - 1, hops + 1));
            }
        }
    }
    None
}

/// Classes, functions, modules and what many share lead to everything.
fn is_worth_following(graph: &Graph, node: &Node, value: u64) -> bool {
    let Some((python, object)) = graph.terrain.python.zip(node.object.as_ref()) else {
        return node.begins_at(value);
    };
    node.begins_at(value)
        && !matches!(object.class.role, Role::Class | Role::Function)
        && (object.references <= MOST_REFERENCES)
        && python.module_of(object).is_none()
}

/// Each with its slot.
fn pointers_in(graph: &Graph, node: &Node) -> Vec<(u64, u64)> {
    let ranges = match graph.terrain.python.zip(node.object.as_ref()) {
        Some((python, object)) => python.words(object),
        // Tensors hold numbers, and are not worth reading.
        None => {
            let end = (node.block.end + 8).min(node.block.start + MOST_FOLLOWED_WORDS as u64 * 8);
            std::iter::once(node.block.start..end).collect()
        }
    };
    let slots = ranges.into_iter().flat_map(|range| range.step_by(8)).take(MOST_WORDS);
    let words = slots.map_while(|slot| Some((slot, graph.terrain.pages.word(slot)?)));
    words.filter(|(_, value)| (1 << 16..1 << 47).contains(value) && value.is_multiple_of(8)).collect()
}
