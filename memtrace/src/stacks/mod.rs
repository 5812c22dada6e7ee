//! From the raw stacks that probes send to frames with names.

mod debug_file;
pub mod dwarf;
pub mod known;
pub mod python;
pub mod store;
pub mod symbols;
pub mod unwind;
pub mod weave;
