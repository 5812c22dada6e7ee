//! Runs the memtrace binary against real processes. Start these with `cargo xtask test`.

#[macro_use]
mod support;

mod bursts;
mod clocks;
mod cuda_calls;
mod deploy;
mod disturbances;
mod errors;
mod exact;
mod formats;
mod frameworks;
mod guest;
mod holders;
mod ledger;
mod lifecycle;
mod monitor;
mod monitor_faults;
mod places;
mod post_mortems;
mod python;
mod recordings;
mod replay;
mod safety;
mod tensors;
mod terminal;
mod verdicts;
