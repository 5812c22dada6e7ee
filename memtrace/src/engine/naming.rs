//! Makes one list of named frames from a native and a Python stack.

use std::path::Path;
use std::rc::Rc;

use rustc_hash::FxHashMap;

use super::Catalogue;
use crate::blocks::Owner;
use crate::elf::demangle;
use crate::probes::table::{Name, TABLE};
use crate::series::{Frame, Language, Origin};
use crate::stacks::python::{Place, PythonFrame};
use crate::stacks::store::Store;
use crate::stacks::symbols::Names;
use crate::stacks::unwind::NativeFrame;
use crate::stacks::weave::weave;
use crate::target::source::FileView;

const LONGEST_SOURCE_LINE: usize = 400;

pub struct Namer<'a> {
    catalogue: &'a Catalogue,
    names: &'a Names,
    native: &'a Store<NativeFrame>,
    python: &'a Store<PythonFrame>,
    python_frames: FxHashMap<&'a Option<Place>, Rc<Frame>>,
    allocators: FxHashMap<u16, Rc<Frame>>,
    with_source: FxHashMap<Rc<Frame>, Rc<Frame>>,
    files: FxHashMap<String, Option<String>>,
}

impl<'a> Namer<'a> {
    pub fn new(
        catalogue: &'a Catalogue,
        names: &'a Names,
        native: &'a Store<NativeFrame>,
        python: &'a Store<PythonFrame>,
    ) -> Self {
        Self {
            catalogue,
            names,
            native,
            python,
            python_frames: FxHashMap::default(),
            allocators: FxHashMap::default(),
            with_source: FxHashMap::default(),
            files: FxHashMap::default(),
        }
    }

    /// Innermost first.
    pub fn frames(&mut self, owner: Owner, view: Option<&FileView>) -> Vec<Rc<Frame>> {
        let mut native: Vec<(Rc<Frame>, bool)> =
            self.allocator(owner.row).map(|frame| (frame, false)).into_iter().collect();
        let mut is_whole = true;
        for frame in self.native.frames(owner.native) {
            let named = self.names.get(frame);
            match *frame {
                // What was inlined into the loop goes with it.
                NativeFrame::Code(binary, address) if self.catalogue.is_interpreter_loop(binary, address) => {
                    native.extend(named.last().map(|frame| (frame.clone(), true)));
                }
                _ => native.extend(named.iter().map(|frame| (frame.clone(), false))),
            }
            is_whole &= matches!(frame, NativeFrame::Code(..));
        }
        let python = self.python.frames(owner.python).map(|frame| (self.python_frame(frame), frame.is_entry));
        let python: Vec<(Rc<Frame>, bool)> = python.collect();
        is_whole &= python.last().is_some_and(|(frame, is_entry)| *is_entry && frame.function.is_some());
        weave(&native, &python, is_whole).into_iter().map(|frame| self.add_source(frame, view)).collect()
    }

    /// Stacks are taken as the allocator returns, so its own frame comes from the probe table.
    fn allocator(&mut self, row: u16) -> Option<Rc<Frame>> {
        let Name::Exact(name) = TABLE.get(usize::from(row))?.name else { return None };
        Some(
            self.allocators
                .entry(row)
                .or_insert_with(|| Rc::new(Frame::placeholder(&demangle(name))))
                .clone(),
        )
    }

    fn python_frame(&mut self, frame: &'a PythonFrame) -> Rc<Frame> {
        let named = self.python_frames.entry(&frame.place).or_insert_with(|| match &frame.place {
            Some(place) => Rc::new(Frame::python(&place.function, &place.file, place.line)),
            None => Rc::new(Frame::unnamed(Language::Python)),
        });
        named.clone()
    }

    fn add_source(&mut self, frame: Rc<Frame>, view: Option<&FileView>) -> Rc<Frame> {
        let (Some(file), Some(line), Some(view)) = (&frame.file, frame.line, view) else { return frame };
        if frame.origin == Origin::Framework {
            return frame;
        }
        let with_source = self.with_source.entry(frame.clone()).or_insert_with(|| {
            let text = self.files.entry(file.clone()).or_insert_with(|| view.read(Path::new(file)));
            let source = text.as_ref().and_then(|text| text.lines().nth((line as usize).checked_sub(1)?));
            let source = source.map(|source| source.trim().chars().take(LONGEST_SOURCE_LINE).collect());
            Rc::new(Frame { source, ..Frame::clone(&frame) })
        });
        with_source.clone()
    }
}
