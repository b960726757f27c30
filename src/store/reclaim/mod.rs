//! Frees memory by compaction, compression, expiry and, as a last resort, demotion or eviction.
//!
//! Writers do this work incrementally through [`reserve_memory`], in proportion to the bytes that they write.
//! The [`MaintenanceThreads`] do the rest.

mod admission;
mod background_compression;
mod collection_compression;
mod demotion;
mod dictionary_gc;
mod disk_gc;
mod evictor;
mod flush_gc;
mod limit_change;
mod maintenance;
mod segment_scan;
mod sweeper;

pub use admission::{reserve_for_command, reserve_memory};
pub use demotion::force_demote_value;
pub use maintenance::MaintenanceThreads;
