//! Folds a stack of ninety frames into the few that say something.

use std::borrow::Borrow;
use std::sync::Arc;

use crate::elf::without_templates;
use crate::series::{Frame, Language, Origin, base_name};
use crate::verdicts::{backward_node, leading_frame};

/// Dispatchers, wrappers and containers, which every stack has.
const NOISE: &[&str] = &[
    "std::",
    "__gnu_cxx::",
    "pybind11::",
    "c10::impl::",
    "c10::Dispatcher",
    "c10::KernelFunction",
    "c10::intrusive_ptr",
    "c10::make_intrusive",
    "c10::DefaultCPUAllocator",
    "c10::cuda::CUDACachingAllocator::",
    "at::_ops::",
    "at::detail::",
    "at::(anonymous namespace)::",
    "at::cpu::",
    "at::cuda::",
    "at::compositeexplicitautograd",
    "at::TensorIterator",
    "torch::autograd::VariableType::",
    "torch::ADInplaceOrView::",
    "torch::autograd::THPVariable_",
    "torch::autograd::Engine::",
    "torch::autograd::python::",
    "torch::autograd::Node::",
    "THPEngine_",
    "_PyEval_",
    "_PyObject_",
    "_PyMem_",
    "PyMem_",
    "PyObject_",
    "cfunction_",
    "method_vectorcall",
];
/// How many frames to keep at each end of a chain.
const OUTER_FRAMES: usize = 3;
const INNER_FRAMES: usize = 2;
const MOST_CALLERS: usize = 3;

pub fn owned(frames: &[Arc<Frame>]) -> Vec<Frame> {
    frames.iter().map(|frame| Frame::clone(frame)).collect()
}

/// `train.py:33`, or the backward node or the function where there is no line.
pub fn place(frame: &Frame) -> String {
    match (&frame.file, frame.line) {
        _ if let Some(node) = backward_node(frame) => node.to_owned(),
        (Some(file), Some(line)) => format!("{}:{line}", base_name(file)),
        _ => name(frame),
    }
}

pub fn site(frames: &[impl Borrow<Frame>]) -> Option<String> {
    let telling = || frames.iter().skip(1).map(Borrow::borrow).find(|frame| !is_noise(frame));
    leading_frame(frames).map(|index| frames[index].borrow()).or_else(telling).map(place)
}

/// The function without its template arguments, or the address where it has no name.
pub fn name(frame: &Frame) -> String {
    let Some(function) = &frame.function else {
        return frame
            .module
            .as_ref()
            .map_or("?".into(), |module| format!("{module}+{:#x}", frame.offset.unwrap_or(0)));
    };
    if frame.language == Language::Python || function.contains("operator<") || function.starts_with('<') {
        return function.clone();
    }
    without_templates(function).replace("(anonymous namespace)::", "").replace("__GI___", "")
}

fn is_noise(frame: &Frame) -> bool {
    let is_plumbing = |function: &String| NOISE.iter().any(|start| function.starts_with(start));
    frame.origin != Origin::User && frame.function.as_ref().is_none_or(is_plumbing)
}

fn is_of_runtime(frame: &Frame) -> bool {
    let runtimes = ["libpython", "python", "libc.so"];
    frame.module.as_ref().is_none_or(|module| runtimes.iter().any(|name| module.starts_with(name)))
}

/// Outermost first, without noise and without the interpreter's frames around Python's.
pub fn telling(frames: &[Arc<Frame>]) -> impl Iterator<Item = &Frame> {
    let python = frames.iter().position(|frame| frame.language == Language::Python).unwrap_or(frames.len());
    let is_telling = move |(index, frame): &(usize, &Arc<Frame>)| {
        let is_import = frame.file.as_deref().is_some_and(|file| file.starts_with("<frozen importlib"));
        !is_noise(frame)
            && !is_import
            && (*index < python || frame.language == Language::Python || !is_of_runtime(frame))
    };
    frames.iter().enumerate().rev().filter(is_telling).map(|(_, frame)| &**frame)
}

/// What `frames` (innermost first) called on the way to the allocator, outermost first.
pub fn chain(frames: &[Frame]) -> Vec<String> {
    let of = |language| frames.iter().filter(move |frame| frame.language == language && !is_noise(frame));
    let innermost_python = frames.iter().position(|frame| frame.language == Language::Python);
    let native = &frames[..innermost_python.unwrap_or(frames.len())];
    // The interpreter's own frames matter only if it is the one that allocates.
    let outermost_library = native.iter().rposition(|frame| !is_of_runtime(frame));
    let native = &native[..outermost_library.map_or(native.len(), |index| index + 1)];
    let mut names: Vec<String> = native.iter().rev().filter(|frame| !is_noise(frame)).map(name).collect();
    names.dedup();
    if names.len() > OUTER_FRAMES + INNER_FRAMES + 1 {
        names.splice(OUTER_FRAMES..names.len() - INNER_FRAMES, ["…".to_owned()]);
    }
    let library_line =
        of(Language::Python).next().map(|frame| format!("{} in {}", place(frame), name(frame)));
    library_line.into_iter().chain(names).collect()
}

pub fn located(frame: &Frame) -> String {
    match (frame.line, &frame.module) {
        _ if let Some(node) = backward_node(frame) => format!("{node}, in the backward pass"),
        (Some(_), _) => format!("{} in {}", place(frame), name(frame)),
        (None, Some(module)) if frame.function.is_some() => format!("{} in {module}", name(frame)),
        _ => name(frame),
    }
}

/// The user's own calls that led to `frame`, among the `outer` ones.
pub fn callers(frame: &Frame, outer: &[Frame]) -> Vec<String> {
    let is_caller = |it: &&Frame| {
        let is_start_up = it.language == Language::Native && it.function.as_deref() == Some("_start");
        it.origin != Origin::Framework
            && it.language == frame.language
            && it.line.is_some() >= frame.line.is_some()
            && !is_start_up
    };
    outer.iter().filter(is_caller).take(MOST_CALLERS).map(located).collect()
}

pub fn full_name(frame: &Frame) -> String {
    frame.function.clone().unwrap_or_else(|| name(frame))
}

/// The path of its file with the line, or else its module.
pub fn full_place(frame: &Frame) -> Option<String> {
    let line = frame.line.map_or(String::new(), |line| format!(":{line}"));
    frame.file.as_ref().or(frame.module.as_ref()).map(|place| format!("{place}{line}"))
}
