//! Exports keys to a stream of [chunks](chunk) and imports them, for snapshots, replication and slot migration.
//!
//! A [`KeyExporter`] produces the chunks, and one [`KeyImporter`] consumes them in the same order. Compressed values
//! stay compressed, and are preceded by their dictionaries.

mod export;
mod import;
mod snapshot_export;
#[cfg(test)]
mod tests;

pub use super::format::{CorruptDataError, chunk};
pub use export::KeyExporter;
pub use import::{ImportStats, KeyImporter};
pub use snapshot_export::SnapshotExport;
