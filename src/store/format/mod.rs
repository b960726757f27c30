//! The byte format of keys outside memory, shared by snapshots, replication and the disk tier.
//!
//! A stream is a sequence of checksummed [chunks](chunk) of bounded size, each containing complete entries.
//! `docs/snapshot-format.md` has the layout.

pub mod chunk;
pub mod chunk_entry;
pub mod large_value;
pub mod single_value;

/// The input is not a valid chunk stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CorruptDataError {
    #[error("a checksum does not match")]
    ChecksumMismatch,
    #[error("a record is malformed")]
    Malformed,
}

impl From<crate::codec::CorruptFrameError> for CorruptDataError {
    fn from(_: crate::codec::CorruptFrameError) -> Self {
        Self::Malformed
    }
}
