//! The binary layout of one entry in a chunk.
//!
//! ```text
//! tag       1 byte    has expiry:1  lock:1  frequency:2  entry type:4
//! location  1 byte    database:4  value type:4
//! expiry    8 bytes   Unix milliseconds; present if the tag's flag is set
//! key       length-prefixed
//! payload   length-prefixed
//! ```

use super::CorruptDataError;
use crate::store::raw::{EvictionMetadata, MAX_KEY_BYTES};
use crate::store::types::{encode_length_prefix, split_length_prefixed};
use crate::store::value::ValueType;

const FREQUENCY_SHIFT: u8 = 4;
const LOCK_KEY_FLAG: u8 = 1 << 6;
const HAS_EXPIRY_FLAG: u8 = 1 << 7;
/// The key of an [`EntryType::StringMetadata`] entry whose string has [`EvictionMetadata::is_edited`] set.
pub const EDITED_STRING_KEY: &[u8] = &[1];
/// A longer string is not presumed to be a counter.
const MAX_COUNTER_BYTES: usize = 40;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EntryType {
    /// A key with a string or a packed collection.
    Raw,
    /// Like `Raw`, with the value in a compressed frame.
    Frame,
    /// A key whose value follows in parts. The payload is the value's size in memory.
    LargeValueStart,
    /// A block of a large string, or the next bytes of a large collection's elements.
    Part,
    CompressedPart,
    /// Completes a large value.
    LargeValueEnd,
    /// A key that does not exist.
    Tombstone,
    /// A dictionary for the frames that follow. The key is its registry slot.
    Dictionary,
    /// The metadata of the next string, possibly empty. The key indicates whether that string was edited.
    StringMetadata,
    /// A key whose value stays in the disk tier. The payload is its stub.
    OnDisk,
    /// A record of the effect log, which defines its key and payload. In a snapshot, it is a function library.
    Effect,
}

impl EntryType {
    const ALL: [Self; 11] = [
        Self::Raw,
        Self::Frame,
        Self::LargeValueStart,
        Self::Part,
        Self::CompressedPart,
        Self::LargeValueEnd,
        Self::Tombstone,
        Self::Dictionary,
        Self::StringMetadata,
        Self::OnDisk,
        Self::Effect,
    ];
}

#[derive(Clone, Copy, Debug)]
pub struct ChunkEntry<'a> {
    pub entry_type: EntryType,
    pub database: u8,
    pub value_type: ValueType,
    pub eviction: EvictionMetadata,
    pub expires_at_unix_ms: Option<i64>,
    pub key: &'a [u8],
    pub payload: &'a [u8],
}

impl<'a> ChunkEntry<'a> {
    /// Creates an entry with the default database, value type, eviction metadata and expiry.
    pub fn new(entry_type: EntryType, key: &'a [u8], payload: &'a [u8]) -> Self {
        Self {
            entry_type,
            database: 0,
            value_type: ValueType::String,
            eviction: EvictionMetadata::default(),
            expires_at_unix_ms: None,
            key,
            payload,
        }
    }

    /// Returns the value of [`EvictionMetadata::is_edited`] for a key that no [`EntryType::StringMetadata`] precedes.
    /// The tag has no bit for it, and this rule also recognizes counters in streams written without that flag.
    pub fn is_presumed_counter(&self) -> bool {
        let digits = self.payload.strip_prefix(b"-").unwrap_or(self.payload);
        (self.entry_type, self.value_type, self.eviction.is_lock_key)
            == (EntryType::Raw, ValueType::String, false)
            && self.payload.len() <= MAX_COUNTER_BYTES
            && digits
                .splitn(2, |&byte| byte == b'.')
                .all(|part| !part.is_empty() && part.iter().all(u8::is_ascii_digit))
    }

    pub fn write_entry(&self, output: &mut Vec<u8>) {
        let tag = self.entry_type as u8
            | self.eviction.frequency.min(EvictionMetadata::MAX_FREQUENCY) << FREQUENCY_SHIFT
            | if self.eviction.is_lock_key { LOCK_KEY_FLAG } else { 0 }
            | if self.expires_at_unix_ms.is_some() { HAS_EXPIRY_FLAG } else { 0 };
        output.extend_from_slice(&[tag, self.database << 4 | self.value_type as u8]);
        output.extend(self.expires_at_unix_ms.iter().flat_map(|unix_ms| unix_ms.to_le_bytes()));
        for field in [self.key, self.payload] {
            output.extend_from_slice(&encode_length_prefix(field.len()));
            output.extend_from_slice(field);
        }
    }

    /// Parses the entry at the start of `bytes`, and advances `bytes` past it.
    pub fn read_entry(bytes: &mut &'a [u8]) -> Result<Self, CorruptDataError> {
        let entry;
        (entry, *bytes) = Self::parse_entry(bytes).ok_or(CorruptDataError::Malformed)?;
        Ok(entry)
    }

    fn parse_entry(bytes: &'a [u8]) -> Option<(Self, &'a [u8])> {
        let (&[tag, location_byte], rest) = bytes.split_first_chunk()?;
        let (expires_at_unix_ms, rest) = match tag & HAS_EXPIRY_FLAG {
            0 => (None, rest),
            _ => rest
                .split_first_chunk()
                .map(|(expiry_bytes, rest)| (Some(i64::from_le_bytes(*expiry_bytes)), rest))?,
        };
        let (key, rest) = split_length_prefixed(rest).filter(|(key, _)| key.len() <= MAX_KEY_BYTES)?;
        let (payload, rest) = split_length_prefixed(rest)?;
        let (entry_type, value_type) = (
            *EntryType::ALL.get(usize::from(tag & 15))?,
            *ValueType::ALL.get(usize::from(location_byte & 15))?,
        );
        let eviction = EvictionMetadata {
            frequency: tag >> FREQUENCY_SHIFT & EvictionMetadata::MAX_FREQUENCY,
            is_lock_key: tag & LOCK_KEY_FLAG != 0,
            is_edited: false,
        };
        Some((
            Self {
                entry_type,
                database: location_byte >> 4,
                value_type,
                eviction,
                expires_at_unix_ms,
                key,
                payload,
            },
            rest,
        ))
    }
}
