//! The unit of storage and transfer: the content's length, its CRC-32, and the content.

use super::CorruptDataError;
use super::chunk_entry::{ChunkEntry, EntryType};
use crate::memory::{KIB, MIB};

pub const HEADER_BYTES: usize = 8;
/// A chunk is closed when it reaches this size.
pub const TARGET_BYTES: usize = 128 * KIB;
/// The maximum size of a chunk, including its header.
pub const MAX_BYTES: usize = MIB;

/// Returns the total size of the chunk that starts with `header`.
pub fn parse_length(header: &[u8; HEADER_BYTES]) -> Result<usize, CorruptDataError> {
    let content_bytes = u64::from_le_bytes(*header) as u32 as usize;
    Some(HEADER_BYTES + content_bytes)
        .filter(|&chunk_bytes| chunk_bytes <= MAX_BYTES)
        .ok_or(CorruptDataError::Malformed)
}

pub fn encode_chunk(content: &[u8]) -> Vec<u8> {
    [&compute_header(content), content].concat()
}

/// Writes the header into the first [`HEADER_BYTES`] of `chunk`, which the caller has reserved.
pub fn write_header(chunk: &mut [u8]) {
    let (header, content) = chunk.split_at_mut(HEADER_BYTES);
    header.copy_from_slice(&compute_header(content));
}

/// Returns the content of `chunk` if its length and checksum match the header.
pub fn verify_chunk(chunk: &[u8]) -> Result<&[u8], CorruptDataError> {
    let (header, content) = chunk.split_first_chunk().ok_or(CorruptDataError::Malformed)?;
    if *header == compute_header(content) { Ok(content) } else { Err(CorruptDataError::ChecksumMismatch) }
}

/// Returns the header and payload of each effect record in `chunk`, without verifying the checksum.
pub fn iter_effects(chunk: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    let mut content = chunk.get(HEADER_BYTES..).unwrap_or_default();
    std::iter::from_fn(move || ChunkEntry::read_entry(&mut content).ok())
        .filter(|entry| entry.entry_type == EntryType::Effect)
        .map(|entry| (entry.key, entry.payload))
}

fn compute_header(content: &[u8]) -> [u8; HEADER_BYTES] {
    (content.len() as u64 | u64::from(crc32fast::hash(content)) << 32).to_le_bytes()
}
