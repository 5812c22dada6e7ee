//! The search for one leak's holder, from scan to scan.

use std::time::{Duration, Instant};

use rustc_hash::FxHashMap;

use super::chain::Chain;
use super::changes::Changes;
use super::graph::{DOUBTFUL, Edge, Graph, NodeId, Source};
use super::heads::{self, Catch, Goals};
use super::index::Pointer;
use super::links;
use super::terrain::{Node, Terrain};
use super::trail::{End, MOST_NODES, Tracker, Trail};
use super::vote::{self, Ballot};
use crate::census::Spot;
use crate::series::{Hold, HoldEnd, Lead, LeadKind};

/// A trail counts only if its pointers are still there after this.
const PAUSE: Duration = Duration::from_millis(60);
const MOST_TRIES: usize = 3;
/// Of a long trail, so many at each end are read again.
const CHECKED_POINTERS: usize = 64;
/// Of a page of Python objects.
const BLOCKS_A_PAGE: usize = 2;
/// Of a chain: a way forwards from its head meets one of these first.
const LAST_NODES: usize = 512;
/// Each has thousands of links to pass.
const BLOCKS_A_CHAIN: usize = 7;
const MOST_WATCHED_A_TRAIL: usize = 64;

pub struct Inquiry<'a> {
    leads: &'a [Lead],
    /// Of the last scan.
    reports: Vec<Report>,
    hold: Option<Hold>,
    has_seemed_lost: bool,
    pub is_on_a_chain: bool,
    pub is_settled: bool,
}

/// A ballot, and what it rests on.
struct Report {
    address: u64,
    ballot: Ballot,
    /// Those that are to be read again.
    pointers: Vec<Pointer>,
    /// For a trail without a root, the addresses of its nodes.
    loose_ends: Vec<u64>,
}

impl<'a> Inquiry<'a> {
    pub fn new(leads: &'a [Lead]) -> Self {
        Self {
            leads,
            reports: Vec::new(),
            hold: None,
            has_seemed_lost: false,
            is_on_a_chain: false,
            is_settled: false,
        }
    }

    pub fn into_hold(self, had_time: bool) -> Hold {
        let hold = self.hold.unwrap_or_default();
        if self.is_settled || hold.chain_length.is_some() && hold.end == HoldEnd::Unknown {
            return hold;
        }
        let end = if had_time { HoldEnd::Unknown } else { HoldEnd::OutOfTime };
        Hold { end, blocks_followed: hold.blocks_followed, ..Hold::default() }
    }

    pub fn watched(&self) -> impl Iterator<Item = u64> {
        self.reports.iter().filter(|_| !self.is_settled).flat_map(|report| &report.loose_ends).copied()
    }

    /// Whether a quick try is worth it, while the scan is fresh.
    pub fn may_be_easy(&self) -> bool {
        self.hold.as_ref().is_none_or(|hold| hold.chain_length.is_none())
    }

    /// The oldest shows which holder lasts. In a chain, the youngest is the likeliest to reach its head.
    fn blocks(&self, graph: &mut Graph) -> Vec<NodeId> {
        let (terrain, mut blocks) = (graph.terrain, Vec::new());
        for node in self.leads.iter().flat_map(|lead| nodes(terrain, lead)) {
            let node = graph.owners.whole(node);
            blocks.extend(Some(graph.add(node)).filter(|id| !blocks.contains(id)));
        }
        blocks.get_mut(1..).unwrap_or_default().reverse();
        blocks
    }

    /// A quick try counts only if it finds a name or a cycle.
    ///
    /// A retained graph leaks at many lines, so those share what is known of `chains` and their heads.
    pub fn pursue(&mut self, chains: &mut Graph, changes: &mut Changes, is_quick: bool, deadline: Instant) {
        let began = Instant::now();
        chains.terrain.pages.forget();
        let mut own = chains.blank();
        let (mut blocks, mut graph) = (self.blocks(&mut own), &mut own);
        self.is_on_a_chain =
            blocks.first().is_some_and(|oldest| Tracker::new(graph, deadline).is_on_a_chain(*oldest));
        if self.is_on_a_chain {
            if is_quick {
                return;
            } else if chains.vertices.len() > MOST_NODES / 2 {
                *chains = chains.blank();
            }
            (blocks, graph) = (self.blocks(chains), chains);
            blocks.truncate(BLOCKS_A_CHAIN);
        }
        let (mut reports, goals) = settle(graph, &blocks, deadline);
        let mut hold = self.count(&reports);
        if is_quick && !matches!(hold.end, HoldEnd::Name | HoldEnd::Cycle) {
            return;
        }
        let is_rooted = |it: &&Report| {
            matches!(&it.ballot.end, End::Root(root) if root.is_python()) && it.ballot.chain_length.is_none()
        };
        let is_split = reports.iter().filter(is_rooted).count() * 4 > reports.len() * 3;
        if matches!(hold.end, HoldEnd::Unknown | HoldEnd::Nothing)
            && !is_split
            && (self.hold.is_some() || goals.link.is_some())
        {
            match heads::catch(graph, &goals, changes, deadline) {
                Catch::Something => {
                    (reports, _) = settle(graph, &blocks, deadline);
                    hold = self.count(&reports);
                }
                Catch::OutOfTime if hold.end == HoldEnd::Nothing => {
                    hold = Hold { blocks_followed: reports.len(), ..Hold::default() }
                }
                Catch::OutOfTime | Catch::Nothing => {}
            }
        }
        reports.iter().for_each(|it| log::trace!("{:#x}: {:?}", it.address, it.ballot));
        log::debug!("{} nodes in {:?}: {hold:?}", graph.vertices.len(), began.elapsed());
        let is_repeated = self.hold.as_ref().is_some_and(|last| last.end == hold.end);
        self.is_settled = match hold.end {
            // A stack is full of what is left over.
            HoldEnd::Name => is_repeated || !reports.iter().any(|it| it.ballot.ends_in_a_stack()),
            HoldEnd::Cycle => true,
            // A Python object's count says that something holds it, so that takes more to refute.
            HoldEnd::Nothing => std::mem::replace(&mut self.has_seemed_lost, true) || hold.links.is_empty(),
            HoldEnd::Unknown | HoldEnd::OutOfTime => blocks.is_empty() || is_split,
        };
        (self.hold, self.reports) = (Some(hold), reports);
    }

    fn count(&self, reports: &[Report]) -> Hold {
        let ballot = |Report { address, ballot, .. }: &Report| {
            let may_be_gone =
                self.leads.iter().any(|lead| lead.address == *address && lead.kind == LeadKind::Unchecked);
            let is_as_before = ballot.fingerprint.is_none()
                || self
                    .reports
                    .iter()
                    .any(|last| (last.address, last.ballot.fingerprint) == (*address, ballot.fingerprint));
            let is_sure = ballot.end == End::Unfinished
                || (is_as_before && !(may_be_gone && ballot.end == End::Nothing));
            Ballot { end: if is_sure { ballot.end.clone() } else { End::Unsure }, ..ballot.clone() }
        };
        vote::count(&reports.iter().map(ballot).collect::<Vec<_>>())
    }
}

/// None if it has been freed.
fn nodes(terrain: &Terrain, lead: &Lead) -> Vec<Node> {
    if lead.kind == LeadKind::Page {
        let blocks = terrain.pool_blocks(lead.address);
        let spread = blocks.iter().step_by(blocks.len().div_ceil(BLOCKS_A_PAGE).max(1));
        return spread.map(|block| terrain.node(block.clone())).collect();
    }
    // A mapping of glibc's begins with a header.
    let block = match terrain.locate(lead.address + lead.bytes.saturating_sub(1).min(16)) {
        Spot::Block(block) => block,
        Spot::Free => return Vec::new(),
        Spot::Foreign => lead.addresses(),
    };
    Some(terrain.node(block))
        .filter(|node| node.block.start == lead.address || node.begins_at(lead.address + 16))
        .into_iter()
        .collect()
}

/// Follows the blocks until their trails have held for a moment.
fn settle(graph: &mut Graph, blocks: &[NodeId], deadline: Instant) -> (Vec<Report>, Goals) {
    let pages = graph.terrain.pages;
    let (mut reports, mut goals) = (Vec::new(), Goals::default());
    for _ in 0..MOST_TRIES {
        (reports, goals) = follow_all(graph, blocks, deadline);
        if reports.iter().all(|it| it.pointers.is_empty()) {
            break;
        }
        std::thread::sleep(PAUSE);
        pages.forget();
        let broken = reports.iter_mut().filter(|it| !it.pointers.iter().all(|it| it.is_still_in(pages)));
        let broken = broken.map(|it| it.ballot.end = End::Unsure).count();
        if broken * 4 <= reports.len() || Instant::now() >= deadline {
            break;
        }
        graph.drop_changed_edges();
    }
    (reports, goals)
}

fn follow_all(graph: &mut Graph, blocks: &[NodeId], deadline: Instant) -> (Vec<Report>, Goals) {
    let (mut tracker, mut goals) = (Tracker::new(graph, deadline), Goals::default());
    let (mut longest_chain, mut links) = (0, FxHashMap::default());
    let reports = blocks.iter().map(|block| {
        let (trail, graph) = (tracker.follow(*block), tracker.graph());
        let chain = Chain::on(graph, &trail);
        let goal = |id: NodeId| (graph.node(id).address(), id);
        match &chain {
            Some(chain) => {
                let is_link = |id: &NodeId| graph.node(*id).kind == chain.kind;
                links.extend(
                    trail.nodes().skip(chain.steps.end.saturating_sub(LAST_NODES)).filter(is_link).map(goal),
                );
                if chain.length > longest_chain {
                    goals.are_apart = chain.steps.len() * 2 > chain.length * 3;
                    (longest_chain, goals.link) = (chain.length, Some(chain.kind.clone()));
                }
            }
            None => goals.nodes.extend(reliable_nodes(&trail).map(goal)),
        }
        report(graph, &trail, chain)
    });
    let reports: Vec<Report> = reports.collect();
    if reports.iter().filter(|it| it.ballot.chain_length.is_some()).count() * 2 >= reports.len() {
        goals.nodes = links;
    } else {
        goals.link = None;
    }
    (reports, goals)
}

fn reliable_nodes(trail: &Trail) -> impl Iterator<Item = NodeId> {
    trail.nodes().take(1 + trail.edges.iter().take_while(|edge| edge.cost < DOUBTFUL).count())
}

fn report(graph: &Graph, trail: &Trail, chain: Option<Chain>) -> Report {
    let edges = &trail.edges;
    let checked = edges.iter().take(CHECKED_POINTERS).chain(edges.iter().rev().take(CHECKED_POINTERS));
    let links = match trail.end {
        // Further on, such a trail may have left the block's owners for blocks that are merely lost too.
        End::Nothing if chain.is_none() => links::owner(graph, trail).into_iter().collect(),
        _ => links::links(graph, trail, chain.as_ref()),
    };
    let is_doubtful = edges.iter().any(|edge| edge.cost >= DOUBTFUL && matches!(edge.from, Source::Node(_)));
    // Python's references are known to be real.
    let is_guess = |edge: &&Edge| match &edge.from {
        Source::Node(id) => graph.node(*id).object.is_none(),
        Source::Root(root) => !root.is_python(),
    };
    let has_root = matches!(trail.end, End::Root(_));
    Report {
        address: graph.node(trail.first).block.start,
        ballot: Ballot {
            links,
            end: trail.end.clone(),
            chain_length: chain.map(|it| it.length),
            fingerprint: trail.fingerprint,
            is_doubtful,
        },
        pointers: checked.filter(is_guess).filter_map(|edge| edge.pointer).collect(),
        loose_ends: trail
            .nodes()
            .take(if has_root { 0 } else { MOST_WATCHED_A_TRAIL })
            .map(|id| graph.node(id).address())
            .collect(),
    }
}
