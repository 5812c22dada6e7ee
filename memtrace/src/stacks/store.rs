//! Keeps each distinct stack once. Stacks share their outer frames, so they are stored as a tree.

use std::hash::Hash;

use rustc_hash::FxHashMap;

/// A stack in one [`Store`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct StackId(pub u32);

impl StackId {
    pub const EMPTY: Self = Self(0);
}

pub struct Store<F> {
    frames: Vec<F>,
    frame_numbers: FxHashMap<F, u32>,
    /// For each stack but the empty one: its caller's stack and its innermost frame.
    stacks: Vec<(StackId, u32)>,
    stack_ids: FxHashMap<(StackId, u32), StackId>,
}

impl<F> Default for Store<F> {
    fn default() -> Self {
        Self {
            frames: Vec::new(),
            frame_numbers: FxHashMap::default(),
            stacks: Vec::new(),
            stack_ids: FxHashMap::default(),
        }
    }
}

impl<F: Clone + Eq + Hash> Store<F> {
    /// Takes the frames innermost first.
    pub fn intern(&mut self, frames: Vec<F>) -> StackId {
        frames.into_iter().rev().fold(StackId::EMPTY, |caller, frame| {
            let number = *self.frame_numbers.entry(frame).or_insert_with_key(|frame| {
                self.frames.push(frame.clone());
                self.frames.len() as u32 - 1
            });
            *self.stack_ids.entry((caller, number)).or_insert_with(|| {
                self.stacks.push((caller, number));
                StackId(self.stacks.len() as u32)
            })
        })
    }

    /// With the parts that stacks share.
    pub fn count(&self) -> usize {
        self.stacks.len()
    }

    /// Innermost first.
    pub fn frames(&self, mut stack: StackId) -> impl Iterator<Item = &F> {
        std::iter::from_fn(move || {
            let (caller, frame) = *self.stacks.get((stack.0 as usize).checked_sub(1)?)?;
            stack = caller;
            self.frames.get(frame as usize)
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equal_stacks_get_one_id_and_come_back_whole() {
        let mut store = Store::default();
        let (abc, xbc) = (store.intern(vec!['a', 'b', 'c']), store.intern(vec!['x', 'b', 'c']));
        assert_ne!(abc, xbc);
        assert_eq!(store.intern(vec!['a', 'b', 'c']), abc);
        assert_eq!(store.frames(xbc).collect::<String>(), "xbc");
        assert_eq!(store.intern(Vec::new()), StackId::EMPTY);
    }
}
