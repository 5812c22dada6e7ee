//! What to do about a finding, where that is known.

use crate::series::{Frame, HoldEnd, Language, MemoryKind};
use crate::verdicts::{Judgement, Outcome, Verdict};

const ONEDNN: [&str; 3] = ["dnnl::", "dnnl_", "ideep::"];
/// Only the building of an autograd graph allocates directly from these.
const GRAPH_BUILDERS: [&str; 4] = [
    "torch::autograd::collect_next_edges",
    "torch::autograd::detail::MakeNextFunctionList",
    "torch::autograd::SavedVariable",
    "torch::autograd::VariableType::",
];
/// `malloc`, `operator new`, and a container or two between them and the builder.
const INNER_FRAMES: usize = 3;

fn passes_through(frames: &[std::sync::Arc<Frame>], names: &[&str]) -> bool {
    let native = frames.iter().take_while(|frame| frame.language == Language::Native);
    native
        .filter_map(|frame| frame.function.as_ref())
        .any(|name| names.iter().any(|start| name.starts_with(start)))
}

pub fn remedy(judgement: &Judgement) -> Option<&'static str> {
    let is_graph = |frames: &[_]| passes_through(&frames[..frames.len().min(INNER_FRAMES)], &GRAPH_BUILDERS);
    Some(match judgement.outcome {
        _ if judgement.hold().is_some_and(|hold| hold.end == HoldEnd::Cycle) => {
            "Nothing else needs them: cut one link of the cycle when it has served, or make it weak. For a tensor, detach() does."
        }
        Outcome::Verdict(Verdict::Leak) if passes_through(judgement.frames, &ONEDNN) => {
            "oneDNN keeps code for each shape: pad inputs to a few shapes, or lower ONEDNN_PRIMITIVE_CACHE_CAPACITY."
        }
        Outcome::Verdict(Verdict::Leak)
            if judgement.memory == MemoryKind::Heap
                && judgement.stacks.iter().any(|(stack, _)| is_graph(&stack.frames)) =>
        {
            "An autograd graph is kept alive: call detach() on tensors that outlive their step."
        }
        Outcome::Verdict(Verdict::PoolGrowth) if judgement.is_expandable => {
            "It has expandable segments already: pad or bucket the batches to fewer shapes."
        }
        Outcome::Verdict(Verdict::PoolGrowth) => {
            "Start the job with PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True, or pad the batches to fewer shapes."
        }
        Outcome::Verdict(Verdict::Fragmentation) if judgement.is_across_arenas => {
            "Free memory is stranded in the arenas of threads: start the job with MALLOC_ARENA_MAX=1."
        }
        Outcome::Verdict(Verdict::Fragmentation) => {
            "Small blocks pin the holes of large ones: start the job with MALLOC_MMAP_THRESHOLD_=16384, at some cost in speed."
        }
        Outcome::Verdict(Verdict::CopyOnWrite)
            if judgement.frames.iter().any(|it| it.language == Language::Python) =>
        {
            "Reading a Python object writes its reference count: give forked workers numpy arrays in place of lists."
        }
        _ => return None,
    })
}
