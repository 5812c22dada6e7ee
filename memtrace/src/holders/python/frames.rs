//! The variables of Python's frames and closures.

use std::ops::Range;
use std::rc::Rc;

use rustc_hash::FxHashSet;

use super::{Object, Python, Role};
use crate::stacks::python::FrameKind;

const LOOKS: usize = 4;
const MOST_THREADS: usize = 1024;
/// Of all threads together.
const MOST_FRAMES: usize = 4096;
const MOST_VARIABLES: u64 = 512;

#[derive(Debug, PartialEq, Eq, Hash)]
pub struct Local {
    pub name: String,
    pub function: String,
    pub file: String,
}

/// A variable of a running function.
pub struct Variable {
    pub local: Rc<Local>,
    pub slot: u64,
    pub value: u64,
}

impl Python<'_> {
    fn thread_states(&self) -> impl Iterator<Item = u64> {
        let layout = &self.anatomy.layout;
        let interpreter = self.pages.pointer(self.anatomy.runtime, layout.runtime_interpreters);
        let newest =
            interpreter.and_then(|interpreter| self.pages.pointer(interpreter, layout.interpreter_threads));
        std::iter::successors(newest, |state| self.pages.pointer(*state, layout.thread_next))
            .take(MOST_THREADS)
    }

    /// Their control blocks, which lie at the top of their stacks.
    pub fn threads(&self) -> Vec<u64> {
        self.thread_states()
            .filter_map(|state| self.pages.pointer(state, self.anatomy.layout.thread_id))
            .collect()
    }

    /// In each thread, the outermost frame's come first. A walk from a frame that has just returned may go astray.
    pub fn variables(&self) -> Vec<Variable> {
        let mut seen = FxHashSet::default();
        let looks = (0..LOOKS).flat_map(|_| {
            self.pages.forget();
            self.look_at_frames()
        });
        looks.filter(|variable| seen.insert(variable.slot)).collect()
    }

    fn look_at_frames(&self) -> Vec<Variable> {
        let layout = &self.anatomy.layout;
        // A corrupt list may be a cycle.
        let (mut variables, mut seen) = (Vec::new(), FxHashSet::default());
        for state in self.thread_states() {
            let field = self.pages.pointer(state, layout.thread_frame);
            let innermost = layout.cframe_frame.map_or(field, |offset| self.pages.pointer(field?, offset));
            let frames =
                std::iter::successors(innermost, |frame| self.pages.pointer(*frame, layout.frame_previous));
            let is_shim = |frame: u64| {
                let owner = self.pages.bytes(frame.wrapping_add(layout.frame_kind), 1);
                matches!(layout.kind, FrameKind::ShimFromOwner(first) if owner.first() >= Some(&first))
            };
            let frames: Vec<u64> = frames
                .take_while(|frame| seen.len() < MOST_FRAMES && seen.insert(*frame))
                .filter(|frame| !is_shim(*frame))
                .collect();
            variables.extend(
                frames.into_iter().rev().flat_map(|frame| self.variables_of(frame).unwrap_or_default()),
            );
        }
        variables
    }

    fn variables_of(&self, frame: u64) -> Option<Vec<Variable>> {
        let layout = &self.anatomy.layout;
        // 3.14 tags references in their low bits.
        let code = self.pages.pointer(frame, layout.frame_code)? & !7;
        let (function, file) = self.place_of(code)?;
        let slots = (0..).map(|index: u64| frame.wrapping_add(layout.objects.frame_locals + index * 8));
        let variables = self.names_of(code).into_iter().zip(slots).filter_map(|(name, slot)| {
            let value = self.pages.pointer(slot, 0)? & !7;
            let local = Local { name: self.name(name)?, function: function.clone(), file: file.clone() };
            Some(Variable { local: Rc::new(local), slot, value })
        });
        Some(variables.collect())
    }

    /// Its function and its file.
    fn place_of(&self, code: u64) -> Option<(String, String)> {
        self.class_of(code).filter(|class| &*class.name == "code")?;
        let text = |offset| self.name(self.pages.pointer(code, offset)?);
        text(self.anatomy.layout.code_name).zip(text(self.anatomy.layout.code_file))
    }

    /// Of its locals, its cells and then its free variables.
    fn names_of(&self, code: u64) -> Vec<u64> {
        let layout = &self.anatomy.layout.objects;
        let tuples = layout.code_variables.iter().filter_map(|offset| self.pages.pointer(code, *offset));
        let slots = tuples.flat_map(|tuple| {
            (0..self.length(tuple).min(MOST_VARIABLES))
                .map(move |index| tuple.wrapping_add(layout.tuple_items + index * 8))
        });
        slots.map(|slot| self.pages.word(slot).unwrap_or(0)).collect()
    }

    /// The words of a frame or a generator that are in use. The others keep whatever was there last.
    pub(super) fn frame_words(&self, object: &Object) -> Vec<Range<u64>> {
        let (minor, layout, address) =
            (self.anatomy.layout.minor, &self.anatomy.layout.objects, object.address);
        let state = || self.pages.bytes(address + layout.frame_state, 1).first().map(|it| it.cast_signed());
        let is_running = || state() == Some(i8::from(minor <= 9));
        let (fields_end, stack) = match (object.class.role, minor) {
            (Role::Frame, ..=10) => (layout.frame_fields_end, Some((address, is_running()))),
            // Until its function ends, it only points to the data.
            (Role::Frame, _) => {
                let own = address + layout.frame_fields_end;
                let is_own = self.pages.pointer(address, layout.frame_data) == Some(own);
                (layout.frame_fields_end, is_own.then_some((own, false)))
            }
            (_, ..=10) => (object.class.bytes, None),
            _ => {
                let has_not_ended = state().is_some_and(|state| state <= 0);
                (
                    layout.generator_frame,
                    has_not_ended.then(|| (address + layout.generator_frame, is_running())),
                )
            }
        };
        let in_use = stack.map(|(frame, is_running)| {
            let start = if minor <= 10 { frame + layout.frame_locals } else { frame };
            // The top of a running frame's stack is in a register.
            start..if is_running { object.end } else { self.stack_top(frame).unwrap_or(0).min(object.end) }
        });
        std::iter::once(address + 16..object.end.min(address + fields_end)).chain(in_use).collect()
    }

    fn stack_top(&self, frame: u64) -> Option<u64> {
        let layout = &self.anatomy.layout.objects;
        let above = |bottom: u64| {
            let count = i32::from_le_bytes(self.pages.bytes(frame + layout.frame_top, 4).try_into().ok()?);
            bottom.checked_add(u64::try_from(count).unwrap_or(0) * 8)
        };
        let (top, bottom) = (self.pages.pointer(frame, layout.frame_top), layout.frame_stack);
        match self.anatomy.layout.minor {
            ..=9 => top.or_else(|| self.pages.pointer(frame, bottom)),
            10 => above(self.pages.pointer(frame, bottom)?),
            11..=13 => above(frame + layout.frame_locals),
            _ => top,
        }
    }

    /// Of a generator, or of a frame that a traceback keeps.
    pub(super) fn resting_local(&self, object: &Object, slot: u64) -> Option<Rc<Local>> {
        let layout = &self.anatomy.layout;
        let frame = match (object.class.role, layout.minor) {
            (Role::Frame, ..=10) => object.address,
            (Role::Frame, _) => self.pages.pointer(object.address, layout.objects.frame_data)?,
            (_, ..=10) => return None,
            _ => object.address + layout.objects.generator_frame,
        };
        Some(self.variables_of(frame)?.into_iter().find(|variable| variable.slot == slot)?.local)
    }

    /// The function's name, and that of the variable in this cell of its closure.
    pub fn function_names(&self, function: &Object, cell: Option<u64>) -> Option<(String, Option<String>)> {
        let layout = &self.anatomy.layout.objects;
        let code = self.pages.pointer(function.address, layout.function_code)?;
        let variable = cell.and_then(|cell| {
            let cells = self.length(self.pages.pointer(function.address, layout.function_closure)?);
            let names = self.names_of(code);
            self.name(*names.get((names.len() as u64 + cell).checked_sub(cells)? as usize)?)
        });
        Some((self.place_of(code)?.0, variable))
    }
}
