//! Runs the memtrace binary against real processes. Start these with `cargo xtask test`.

#[macro_use]
mod support;

mod bursts;
mod clocks;
mod cuda_calls;
mod errors;
mod exact;
mod frameworks;
mod guest;
mod ledger;
mod lifecycle;
mod python;
mod safety;
mod tensors;
mod verdicts;
