//! Validates packed bytes from external sources, because the collections assume that their bytes are well formed.

use super::PackedBytes;
use super::containers::packed::{MAX_PACKED_BYTES, PackedEntries, PackedEntryIter};
use super::containers::packed_integers::PackedIntegers;
use super::large_sorted_set::decode_score;
use super::stream::is_valid_packed_stream;

pub fn is_valid_list(bytes: &[u8]) -> bool {
    parse_entries(bytes, 1).is_some()
}

pub fn is_valid_set(bytes: &[u8]) -> bool {
    match PackedIntegers::from_bytes(bytes) {
        Some(integers) => (3..=MAX_PACKED_BYTES).contains(&bytes.len()) && integers.is_valid(),
        None => parse_entries(bytes, 1).is_some_and(|members| are_entries_distinct(members.into_iter())),
    }
}

pub fn is_valid_hash(bytes: &[u8]) -> bool {
    parse_entries(bytes, 2).is_some_and(|entries| are_entries_distinct(entries.into_iter().step_by(2)))
}

pub fn is_valid_sorted_set(bytes: &[u8]) -> bool {
    parse_entries(bytes, 2).is_some_and(|entries| {
        let pairs = entries.as_chunks::<2>().0.iter();
        pairs.clone().all(|[_, score]| score.len() <= 8 && !decode_score(score).is_nan())
            && pairs.clone().map(|[member, score]| (decode_score(score), member)).is_sorted()
            && are_entries_distinct(pairs.map(|[member, _]| *member))
    })
}

pub fn is_valid_stream(bytes: &[u8]) -> bool {
    parse_entries(bytes, 1).is_some_and(|entries| is_valid_packed_stream(&entries))
}

/// Returns the entries if they fill `bytes` up to the padding and their count matches the header and is a
/// nonzero multiple of `group_size`.
fn parse_entries(bytes: &[u8], group_size: usize) -> Option<Vec<&[u8]>> {
    if bytes.len() > MAX_PACKED_BYTES || PackedIntegers::from_bytes(bytes).is_some() {
        return None;
    }
    let packed = PackedEntries::from_bytes(PackedBytes::Shared(bytes));
    let entry_count = packed.len();
    let mut entry_iter = PackedEntryIter(bytes.get(packed.get_entry_byte_range())?);
    let entries: Vec<_> = entry_iter.by_ref().collect();
    (entry_count > 0
        && entry_count == entries.len()
        && entry_count.is_multiple_of(group_size)
        && entry_iter.0.is_empty())
    .then_some(entries)
}

fn are_entries_distinct<'a>(entries: impl Iterator<Item = &'a [u8]>) -> bool {
    let mut sorted_entries: Vec<_> = entries.collect();
    sorted_entries.sort_unstable();
    sorted_entries.is_sorted_by(|a, b| a < b)
}
