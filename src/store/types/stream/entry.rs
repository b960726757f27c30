//! The bytes of a stream entry: its length-prefixed ID as two varints, then its body. The body is the number of field
//! names and values as a varint, and each of them with a length prefix.

use std::borrow::Cow;

use arrayvec::ArrayVec;

use super::StreamId;
use crate::store::types::StoredEntry;
use crate::store::types::containers::packed::{PackedEntryIter, encode_length_prefix};

const MAX_VARINT_BYTES: usize = 10;
/// The most varints that [`encode_varints`] takes.
const MAX_VARINT_COUNT: usize = 6;

#[derive(Clone, Copy)]
pub struct StreamEntry<'a> {
    pub id: StreamId,
    pub(super) body: StoredEntry<'a>,
}

/// The field names and values of an entry.
pub struct EntryFields<'a>(Cow<'a, [u8]>);

impl<'a> StreamEntry<'a> {
    /// Parses `bytes` from [`encode_entry`]. Returns `None` if they have no ID.
    #[inline]
    pub(super) fn parse(bytes: impl Into<StoredEntry<'a>>) -> Option<Self> {
        let (mut id_bytes, body) = bytes.into().split_prefix()?;
        let [time_ms, sequence] = read_varints(&mut id_bytes)?;
        Some(Self { id: StreamId::new(time_ms, sequence), body })
    }

    #[inline]
    pub fn decode_fields(self) -> EntryFields<'a> {
        EntryFields(self.body.decode())
    }
}

impl<'a> EntryFields<'a> {
    /// Returns true if `body`, which is from an external source, has at least one field and is well formed.
    pub(super) fn is_valid_body(body: &'a [u8]) -> bool {
        let fields = Self(Cow::Borrowed(body));
        let (string_count, mut strings) = fields.iter_strings();
        string_count > 0
            && string_count.is_multiple_of(2)
            && strings.by_ref().count() == string_count
            && strings.0.is_empty()
    }

    /// Returns the number of names and values, and an iterator that alternates them.
    #[inline]
    pub fn iter_strings(&self) -> (usize, PackedEntryIter<'_>) {
        let mut bytes = &*self.0;
        let [string_count] = read_varints(&mut bytes).unwrap_or_default();
        (string_count as usize, PackedEntryIter(bytes))
    }
}

/// Encodes an entry whose `strings` alternate field names and values.
pub(super) fn encode_entry<'s>(
    id: StreamId,
    strings: impl ExactSizeIterator<Item = &'s [u8]> + Clone,
) -> Vec<u8> {
    let prefix = encode_prefix(id);
    let string_bytes: usize = strings.clone().map(|string| MAX_VARINT_BYTES + string.len()).sum();
    let mut bytes = Vec::with_capacity(prefix.len() + MAX_VARINT_BYTES + string_bytes);
    bytes.extend_from_slice(&prefix);
    bytes.extend(encode_length_prefix(strings.len()));
    for string in strings {
        bytes.extend(encode_length_prefix(string.len()));
        bytes.extend_from_slice(string);
    }
    bytes
}

type VarintBuffer = ArrayVec<u8, { MAX_VARINT_COUNT * MAX_VARINT_BYTES }>;

/// Returns the bytes that precede the body of the entry `id`.
#[inline]
pub(super) fn encode_prefix(id: StreamId) -> VarintBuffer {
    let mut prefix = encode_varints(&[0, id.time_ms, id.sequence]);
    prefix[0] = prefix.len() as u8 - 1;
    prefix
}

#[inline]
pub(super) fn encode_varints(numbers: &[u64]) -> VarintBuffer {
    let mut bytes = ArrayVec::new();
    for &number in numbers {
        bytes.extend(encode_length_prefix(number as usize));
    }
    bytes
}

/// Parses `N` LEB128 numbers, and advances `bytes` past them.
#[inline]
pub(super) fn read_varints<const N: usize>(bytes: &mut &[u8]) -> Option<[u64; N]> {
    let mut numbers = [0; N];
    for number in &mut numbers {
        let mut shift = 0;
        loop {
            let byte = *bytes.split_off_first()?;
            *number |= u64::from(byte & 0x7f).checked_shl(shift)?;
            shift += 7;
            if byte < 0x80 {
                break;
            }
        }
    }
    Some(numbers)
}
