//! Encodes one value in chunks of its own, for the disk tier. Its dictionary stays in memory.

use std::borrow::Cow;
use std::collections::VecDeque;
use std::sync::Arc;

use super::chunk_entry::{ChunkEntry, EntryType};
use super::large_value::{LargeValueDecoder, LargeValueEncoder};
use super::{CorruptDataError, chunk};
use crate::memory::MemoryBudget;
use crate::store::raw::{LockedRecord, StoredValue};
use crate::store::stub::DiskStub;
use crate::store::value::{HeapObject, HeapValue};
use crate::store::{MonotonicClock, ValueType};

/// A value read from disk, in its in-memory encoding.
pub enum LoadedValue {
    Raw(Vec<u8>),
    Frame(Vec<u8>),
    Heap(HeapValue),
}

/// Passes each chunk of `record` to `write_chunk`. Returns their combined checksum, or `None` if `write_chunk`
/// returns false or the value is already on disk.
pub fn encode_value(
    clock: &MonotonicClock,
    record: LockedRecord,
    mut write_chunk: impl FnMut(&[u8]) -> bool,
) -> Option<u32> {
    let version_bytes = match record.get_stored_value() {
        StoredValue::Object(HeapObject { value: HeapValue::String(blob), .. }) => {
            blob.version().to_le_bytes()
        }
        _ => [0; 8],
    };
    let (entry_type, payload, mut encoder) = match record.get_stored_value() {
        StoredValue::Raw(bytes) => (EntryType::Raw, bytes, None),
        StoredValue::Compressed(frame) => (EntryType::Frame, frame, None),
        StoredValue::Object(object) => (
            EntryType::LargeValueStart,
            &version_bytes[..],
            Some(LargeValueEncoder::new(object.value.clone())),
        ),
        StoredValue::OnDisk(_) => return None,
    };
    let mut bytes = Vec::with_capacity(record.get_size() + 32);
    let mut checksum_hasher = crc32fast::Hasher::new();
    bytes.resize(chunk::HEADER_BYTES, 0);
    ChunkEntry {
        value_type: record.get_value_type(),
        ..ChunkEntry::new(entry_type, record.get_key(), payload)
    }
    .write_entry(&mut bytes);
    loop {
        let has_more_parts =
            encoder.as_mut().is_some_and(|encoder| encoder.write_next_part(clock, &mut bytes));
        chunk::write_header(&mut bytes);
        checksum_hasher.update(&bytes[..chunk::HEADER_BYTES]);
        if !write_chunk(&bytes) {
            return None;
        }
        if !has_more_parts {
            return Some(checksum_hasher.finalize());
        }
        bytes.truncate(chunk::HEADER_BYTES);
    }
}

/// Decodes the value of `stub` from `input_slices`, which may be split at any offset.
pub fn decode_value(
    clock: &MonotonicClock,
    budget: &Arc<MemoryBudget>,
    input_slices: Vec<&[u8]>,
    stub: DiskStub,
    key: &[u8],
    value_type: ValueType,
) -> Result<LoadedValue, CorruptDataError> {
    let mut unread_slices = VecDeque::from(input_slices);
    let mut checksum_hasher = crc32fast::Hasher::new();
    let mut value = None;
    let mut decoder = None;
    while !unread_slices.is_empty() {
        let chunk = read_next_chunk(&mut unread_slices)?;
        checksum_hasher.update(&chunk[..chunk::HEADER_BYTES]);
        let mut content = chunk::verify_chunk(&chunk)?;
        while !content.is_empty() {
            let entry = ChunkEntry::read_entry(&mut content)?;
            match (entry.entry_type, &mut decoder) {
                (_, None) if (entry.key, entry.value_type) != (key, value_type) => {
                    return Err(CorruptDataError::ChecksumMismatch);
                }
                (EntryType::Raw, None) => value = Some(LoadedValue::Raw(entry.payload.into())),
                (EntryType::Frame, None) if let Some(frame_header) = stub.get_frame_header() => {
                    value = Some(LoadedValue::Frame(
                        [frame_header, entry.payload.get(frame_header.len()..).unwrap_or_default()].concat(),
                    ));
                }
                (EntryType::LargeValueStart, None) if let Ok(version_bytes) = entry.payload.try_into() => {
                    decoder
                        .insert(LargeValueDecoder::new(value_type, budget))
                        .set_blob_version(u64::from_le_bytes(version_bytes))
                }
                (EntryType::Part | EntryType::CompressedPart, Some(decoder)) => {
                    decoder.add_part(&entry, clock, None)?
                }
                (EntryType::LargeValueEnd, Some(_)) => {
                    value = decoder
                        .take()
                        .map(LargeValueDecoder::finish_value)
                        .transpose()?
                        .map(LoadedValue::Heap)
                }
                _ => return Err(CorruptDataError::Malformed),
            }
        }
    }
    value
        .filter(|_| checksum_hasher.finalize() == stub.get_checksum())
        .ok_or(CorruptDataError::ChecksumMismatch)
}

/// Removes the next chunk from `unread_slices`. The chunk is copied only if it spans several slices.
fn read_next_chunk<'a>(unread_slices: &mut VecDeque<&'a [u8]>) -> Result<Cow<'a, [u8]>, CorruptDataError> {
    let mut header = [0; chunk::HEADER_BYTES];
    for (header_byte, input_byte) in header.iter_mut().zip(unread_slices.iter().copied().flatten()) {
        *header_byte = *input_byte;
    }
    let chunk_bytes = chunk::parse_length(&header)?;
    let mut chunk = Cow::Borrowed(&[][..]);
    while chunk.len() < chunk_bytes {
        let next_slice = unread_slices.front_mut().ok_or(CorruptDataError::Malformed)?;
        match next_slice.split_off(..next_slice.len().min(chunk_bytes - chunk.len())).unwrap_or_default() {
            first_slice if chunk.is_empty() => chunk = first_slice.into(),
            continuation => chunk.to_mut().extend_from_slice(continuation),
        }
        unread_slices.pop_front_if(|next_slice| next_slice.is_empty());
    }
    Ok(chunk)
}
