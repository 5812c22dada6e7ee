//! Teaches the probes the stacks that have been unwound, so that each is copied only when it is new.
//!
//! Stacks under one root key form a Patricia tree over their return addresses. A branch names the first
//! slot in which its stacks differ, and a leaf lists all slots of one stack for the probe to verify.

use std::rc::Rc;

use bytemuck::Zeroable;
use memtrace_ebpf::mix;
use memtrace_ebpf::stack_tree::{MAX_DEPTH, MAX_NODES, MAX_SLOTS, NEAR_WORDS, Node};
use rustc_hash::FxHashMap;

use super::store::StackId;
use super::unwind::Words;

#[derive(Clone)]
struct Entry {
    /// One stack that lies under this entry. All others agree with it up to the branch's slot.
    slots: Rc<[u16]>,
    values: Rc<[u64]>,
    kind: Kind,
}

#[derive(Clone, Copy)]
enum Kind {
    Leaf(StackId),
    /// On `slots[index]`.
    Branch {
        index: usize,
        salt: u64,
    },
}

enum Search {
    Found(StackId),
    Vacant(u64),
    /// The entry at this key differs in `slots[index]`.
    Differs {
        key: u64,
        index: usize,
    },
    TooDeep,
}

pub struct KnownStacks {
    /// Its part of the kernel's table.
    pub capacity: usize,
    entries: FxHashMap<u64, Entry>,
    branches_made: u64,
}

impl Default for KnownStacks {
    fn default() -> Self {
        Self { capacity: MAX_NODES as usize, entries: FxHashMap::default(), branches_made: 0 }
    }
}

impl KnownStacks {
    pub fn forget_all(&mut self, mut remove: impl FnMut(u64)) {
        self.entries.drain().for_each(|(key, _)| remove(key));
    }

    /// The probes keep sending copies of a new stack until they have been taught it.
    pub fn find(&self, root_key: u64, words: Words) -> Option<StackId> {
        match self.search(root_key, words) {
            Search::Found(stack) => Some(stack),
            _ => None,
        }
    }

    /// The stack under this root, as long as only one is known.
    pub fn only_stack(&self, root_key: u64) -> Option<StackId> {
        match self.entries.get(&root_key)?.kind {
            Kind::Leaf(stack) => Some(stack),
            Kind::Branch { .. } => None,
        }
    }

    fn search(&self, mut key: u64, words: Words) -> Search {
        for _ in 1..MAX_DEPTH {
            let Some(entry) = self.entries.get(&key) else { return Search::Vacant(key) };
            let differs = (entry.slots.iter().zip(&*entry.values))
                .position(|(slot, value)| words.get(*slot) != Some(*value));
            match (entry.kind, differs) {
                (Kind::Leaf(stack), None) => return Search::Found(stack),
                (Kind::Branch { index, salt }, _) if differs.is_none_or(|first| first >= index) => {
                    key = mix(salt, words.get(entry.slots[index]).unwrap_or(0));
                }
                (_, first) => return Search::Differs { key, index: first.unwrap_or(0) },
            }
        }
        Search::TooDeep
    }

    /// `publish` sets or removes one node of the kernel's copy.
    pub fn learn(
        &mut self,
        root_key: u64,
        words: Words,
        slots: &[u16],
        stack: StackId,
        mut publish: impl FnMut(u64, Option<Node>),
    ) {
        if self.entries.len() + 2 > self.capacity {
            // Most stacks of a start-up never come again, and those that do are soon relearnt.
            self.forget_all(|key| publish(key, None));
        }
        let slots = &slots[..slots.len().min(MAX_SLOTS)];
        let values = slots.iter().map(|slot| words.get(*slot).unwrap_or(0)).collect();
        let leaf = Entry { slots: slots.into(), values, kind: Kind::Leaf(stack) };
        let changes = match self.search(root_key, words) {
            Search::Found(_) | Search::TooDeep => return,
            Search::Vacant(key) => vec![(key, leaf)],
            Search::Differs { key, index } => {
                let old = self.entries[&key].clone();
                self.branches_made += 1;
                let salt = mix(key, self.branches_made);
                let branch = Entry { kind: Kind::Branch { index, salt }, ..old.clone() };
                let new_value = words.get(old.slots[index]).unwrap_or(0);
                // The children come first, so that a probe never meets a branch without them.
                vec![(mix(salt, old.values[index]), old), (mix(salt, new_value), leaf), (key, branch)]
            }
        };
        for (key, entry) in changes {
            publish(key, Some(entry.node()));
            self.entries.insert(key, entry);
        }
    }
}

impl Entry {
    fn node(&self) -> Node {
        let mut node = Node::zeroed();
        match self.kind {
            Kind::Branch { index, salt } => (node.hash, node.slots[0]) = (salt, self.slots[index]),
            Kind::Leaf(stack) => {
                node.hash = self.values.iter().copied().fold(0, mix);
                node.stack = stack.0;
                node.slot_count = self.slots.len() as u16;
                node.slots[..self.slots.len()].copy_from_slice(&self.slots);
                let near = self.slots.iter().filter(|slot| usize::from(**slot) < NEAR_WORDS).max();
                node.near_words = near.map_or(0, |slot| slot + 1);
            }
        }
        node
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    /// A double of the probe's search, over the published nodes.
    fn recognise(nodes: &FxHashMap<u64, Node>, words: &[u64]) -> Option<StackId> {
        let mut node = nodes.get(&0)?;
        while node.stack == 0 {
            node = nodes.get(&mix(node.hash, words[usize::from(node.slots[0])]))?;
        }
        let slots = &node.slots[..node.slot_count.into()];
        let hash = slots.iter().map(|slot| words[usize::from(*slot)]).fold(0, mix);
        (hash == node.hash).then_some(StackId(node.stack))
    }

    /// Function `n` has a frame of `n % 3 + 1` words, filled with locals that change from call to call.
    fn lay_out(functions: &[u64], noise: u64) -> (Vec<u64>, Vec<u16>) {
        let (mut words, mut slots) = (Vec::new(), Vec::new());
        for function in functions {
            slots.push(words.len() as u16);
            words.push(0x1000 + function);
            words.extend((0..function % 3).map(|local| mix(noise, local)));
        }
        words.resize(32, noise);
        (words, slots)
    }

    proptest! {
        #[test]
        fn each_stack_is_recognised_after_one_copy_and_never_as_another(
            stacks in prop::collection::hash_set(prop::collection::vec(0..5u64, 6), 1..200)
        ) {
            let (mut known, mut nodes) = (KnownStacks::default(), FxHashMap::default());
            for (functions, id) in stacks.iter().zip(1..) {
                let (words, slots) = lay_out(functions, id.into());
                prop_assert_eq!(recognise(&nodes, &words), None);
                known.learn(0, Words(&words), &slots, StackId(id), |key, node| {
                    nodes.insert(key, node.unwrap());
                });
            }
            for (functions, id) in stacks.iter().zip(1..) {
                let (words, _) = lay_out(functions, 1_000_000);
                prop_assert_eq!(recognise(&nodes, &words), Some(StackId(id)));
                prop_assert_eq!(known.find(0, Words(&words)), Some(StackId(id)));
            }
        }
    }

    #[test]
    fn a_full_tree_starts_again_and_the_kernel_follows() {
        let (mut known, mut published) = (KnownStacks::default(), 0i64);
        for root in 0..u64::from(MAX_NODES) * 2 {
            known.learn(root, Words(&[7]), &[0], StackId(1), |_, node| published += node.map_or(-1, |_| 1));
            assert!(published <= MAX_NODES.into());
            assert_eq!(known.find(root, Words(&[7])), Some(StackId(1)));
        }
    }
}
