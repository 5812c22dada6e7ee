//! Gives stacks their names. Reading a library's symbols can take seconds, so the engine's thread never does.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;
use std::time::Instant;

use rustc_hash::FxHashMap;

use super::Subjects;
use super::gpu::pool_of;
use crate::blocks::Owner;
use crate::elf::demangle;
use crate::probes::table::{Name, TABLE};
use crate::series::{
    Frame, Frames, Kill, Language, Observation, ObservedProcess, ObservedStack, Origin, Refusal, Track,
};
use crate::stacks::python::{Place, PythonFrame};
use crate::stacks::store::StackId;
use crate::stacks::symbols::Names;
use crate::stacks::unwind::NativeFrame;
use crate::stacks::weave::weave;
use crate::target::files::FileView;
use crate::target::modules::Binaries;

const LONGEST_SOURCE_LINE: usize = 400;
const MOST_SOURCE_BYTES: usize = 16 << 20;

/// The allocator's row of the probe table, the native stack and the Python stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct StackKey(u16, StackId, StackId);

impl StackKey {
    pub fn of(owner: &Owner) -> Self {
        Self(owner.row, owner.native, owner.python)
    }
}

pub struct RawStack {
    pub key: StackKey,
    /// Each with whether it is the interpreter's loop.
    pub native: Vec<(NativeFrame, bool)>,
    pub python: Vec<PythonFrame>,
    pub view: Option<Arc<FileView>>,
}

/// Each stack is handed over once, so one [`Namer`] must get every snapshot and alarm of a watch.
pub struct NewStacks {
    pub stacks: Vec<RawStack>,
    pub binaries: Binaries,
}

/// A watch so far.
pub struct Snapshot {
    /// Without stacks, refusals and kills.
    pub(super) observation: Observation,
    pub(super) tracks: BTreeMap<Owner, Vec<Track>>,
    pub(super) refusals: Vec<Refusal<Owner>>,
    pub(super) kills: Vec<Kill<Owner>>,
    pub subjects: Subjects,
    pub taken_at: Instant,
    pub(super) new_stacks: NewStacks,
}

/// A request for which CUDA had no memory.
pub struct Alarm {
    pub(super) refusal: Refusal<Owner>,
    pub(super) processes: Vec<ObservedProcess>,
    pub(super) new_stacks: NewStacks,
}

#[derive(Default)]
pub struct Namer {
    names: Names,
    stacks: FxHashMap<StackKey, Frames>,
    ids: FxHashMap<Owner, u32>,
    python_frames: FxHashMap<Option<Place>, Arc<Frame>>,
    allocators: FxHashMap<u16, Arc<Frame>>,
    with_source: FxHashMap<Arc<Frame>, Arc<Frame>>,
    files: FxHashMap<String, Option<String>>,
}

impl Namer {
    pub fn observation(&mut self, snapshot: Snapshot) -> Observation {
        let Snapshot { mut observation, tracks, refusals, kills, new_stacks, .. } = snapshot;
        self.learn(new_stacks);
        for (owner, tracks) in tracks {
            let (Owner { memory, basis, device, .. }, next_id) = (owner, self.ids.len() as u32);
            let (id, frames) = (*self.ids.entry(owner).or_insert(next_id), self.frames(&owner));
            observation.stacks.push(ObservedStack {
                id,
                memory,
                basis,
                device,
                pool: pool_of(&owner),
                frames,
                hold: None,
                tracks,
            });
        }
        observation.stacks.sort_by_key(|stack| stack.id);
        observation.gpus.refusals =
            refusals.iter().map(|it| it.map_stacks(|owner| self.frames(owner))).collect();
        observation.kills = kills.iter().map(|it| it.map_stacks(|owner| self.frames(owner))).collect();
        observation
    }

    pub fn refusal(&mut self, alarm: Alarm) -> (Refusal, Vec<ObservedProcess>) {
        self.learn(alarm.new_stacks);
        (alarm.refusal.map_stacks(|owner| self.frames(owner)), alarm.processes)
    }

    fn frames(&self, owner: &Owner) -> Frames {
        self.stacks.get(&StackKey::of(owner)).cloned().unwrap_or_default()
    }

    fn learn(&mut self, NewStacks { stacks, binaries }: NewStacks) {
        let frames =
            stacks.iter().flat_map(|it| it.native.iter().map(|(frame, _)| (*frame, it.view.as_deref())));
        self.names.resolve(frames, &binaries);
        for stack in stacks {
            let frames = self.name(&stack);
            self.stacks.insert(stack.key, frames);
        }
        self.files.clear();
    }

    fn name(&mut self, stack: &RawStack) -> Frames {
        let mut native: Vec<(Arc<Frame>, bool)> =
            self.allocator(stack.key.0).map(|frame| (frame, false)).into_iter().collect();
        for (frame, is_loop) in &stack.native {
            let named = self.names.get(frame);
            // What was inlined into the loop goes with it.
            let inlined = if *is_loop { named.len().saturating_sub(1) } else { 0 };
            native.extend(named[inlined..].iter().map(|frame| (frame.clone(), *is_loop)));
        }
        let python: Vec<(Arc<Frame>, bool)> =
            stack.python.iter().map(|frame| (self.python_frame(frame), frame.is_entry)).collect();
        let is_whole = stack.native.iter().all(|(frame, _)| matches!(frame, NativeFrame::Code(..)))
            && python.last().is_some_and(|(frame, is_entry)| *is_entry && frame.function.is_some());
        weave(&native, &python, is_whole)
            .into_iter()
            .map(|it| self.add_source(it, stack.view.as_deref()))
            .collect()
    }

    /// Stacks are taken as the allocator returns, so its own frame comes from the probe table.
    fn allocator(&mut self, row: u16) -> Option<Arc<Frame>> {
        let Name::Exact(name) = TABLE.get(usize::from(row))?.name else { return None };
        Some(
            self.allocators
                .entry(row)
                .or_insert_with(|| Arc::new(Frame::placeholder(&demangle(name))))
                .clone(),
        )
    }

    fn python_frame(&mut self, frame: &PythonFrame) -> Arc<Frame> {
        let named = self.python_frames.entry(frame.place.clone()).or_insert_with(|| match &frame.place {
            Some(place) => Arc::new(Frame::python(&place.function, &place.file, place.line)),
            None => Arc::new(Frame::unnamed(Language::Python)),
        });
        named.clone()
    }

    fn add_source(&mut self, frame: Arc<Frame>, view: Option<&FileView>) -> Arc<Frame> {
        let (Some(file), Some(line), Some(view)) = (&frame.file, frame.line, view) else { return frame };
        if frame.origin == Origin::Framework {
            return frame;
        }
        let with_source = self.with_source.entry(frame.clone()).or_insert_with(|| {
            if self.files.values().flatten().map(String::len).sum::<usize>() > MOST_SOURCE_BYTES {
                self.files.clear();
            }
            let text = self.files.entry(file.clone()).or_insert_with(|| view.read_source(Path::new(file)));
            let source = text.as_ref().and_then(|text| text.lines().nth((line as usize).checked_sub(1)?));
            let source = source.map(|source| source.trim().chars().take(LONGEST_SOURCE_LINE).collect());
            Arc::new(Frame { source, ..Frame::clone(&frame) })
        });
        with_source.clone()
    }
}
