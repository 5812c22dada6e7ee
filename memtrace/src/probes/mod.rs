//! Puts the eBPF programs into the kernel and onto a target's functions, and reads their events.

mod btf;
pub mod cuda;
pub mod events;
pub mod features;
pub mod feed;
pub mod hub;
pub mod kernel;
pub mod links;
pub mod maps;
pub mod meter;
mod multi;
mod placement;
pub mod plan;
pub mod switchboard;
pub mod table;
