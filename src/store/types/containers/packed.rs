//! The packed encoding: a two-byte entry count followed by length-prefixed entries.
//!
//! Length prefixes compress better than a table of offsets. Bytes freed by a removal remain as padding for later
//! insertions: while the total length is unchanged, the record is edited in place and produces no garbage to
//! compact. Padding consists of zeros, so it takes almost no space when compressed.

use std::ops::Range;

use arrayvec::ArrayVec;

use super::packed_integers::PackedIntegers;
use crate::memory::KIB;
use crate::store::types::PackedBytes;

pub const MAX_PACKED_BYTES: usize = 8 * KIB;
pub const PACKED_HEADER_BYTES: usize = 2;
/// Set in the count if there is padding. The padding length is the last byte or, if that is zero, the preceding two.
const PADDED_FLAG: u16 = 1 << 15;

/// Packed entries. For a set in the [`PackedIntegers`] layout, only `len` and `bytes` are meaningful.
#[derive(Clone, Default)]
pub struct PackedEntries<'a> {
    bytes: PackedBytes<'a>,
    len: usize,
    /// The offset where the entries end and the padding starts.
    end_offset: usize,
}

/// The byte range of zero or more consecutive entries.
#[derive(Clone, Copy)]
pub struct EntrySpan {
    start_offset: usize,
    end_offset: usize,
    entry_count: usize,
}

impl<'a> PackedEntries<'a> {
    #[inline]
    pub fn from_bytes(bytes: PackedBytes<'a>) -> Self {
        if let Some(integers) = PackedIntegers::from_bytes(&bytes) {
            return Self { len: integers.len(), end_offset: bytes.len(), bytes };
        }
        let header = bytes.first_chunk().map_or(0, |header| u16::from_le_bytes(*header));
        let padding_bytes = match *bytes {
            _ if header & PADDED_FLAG == 0 => 0,
            [.., low_byte, high_byte, 0] => u16::from_le_bytes([low_byte, high_byte]),
            [.., last_byte] => last_byte.into(),
            [] => 0,
        };
        Self {
            len: usize::from(header & !PADDED_FLAG),
            end_offset: bytes.len().saturating_sub(padding_bytes.into()),
            bytes,
        }
    }

    #[inline]
    pub fn into_owned(self) -> PackedEntries<'static> {
        PackedEntries { bytes: self.bytes.into_owned(), len: self.len, end_offset: self.end_offset }
    }

    /// Calls `edit` on an owned copy of the bytes, then parses the header again.
    pub fn rewrite_bytes(&mut self, edit: impl FnOnce(&mut Vec<u8>)) {
        edit(self.bytes.to_mut());
        *self = Self::from_bytes(std::mem::take(&mut self.bytes));
    }

    #[inline]
    pub fn bytes(&self) -> &PackedBytes<'a> {
        &self.bytes
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    /// Returns an upper bound on the memory needed to convert to the large encoding.
    pub fn estimate_growth_bytes(&self) -> usize {
        4 * KIB + 2 * self.end_offset + 48 * self.len()
    }

    /// Returns the byte range of the entries, between the count and the padding.
    #[inline]
    pub fn get_entry_byte_range(&self) -> Range<usize> {
        PACKED_HEADER_BYTES..self.end_offset
    }

    #[inline]
    pub fn iter(&self) -> PackedEntryIter<'_> {
        PackedEntryIter(self.bytes.get(self.get_entry_byte_range()).unwrap_or_default())
    }

    pub fn iter_pairs(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        let mut entries = self.iter();
        std::iter::from_fn(move || Some((entries.next()?, entries.next()?)))
    }

    /// Returns the empty span after the last entry.
    #[inline]
    pub fn get_end_span(&self) -> EntrySpan {
        let end_offset = self.end_offset.max(PACKED_HEADER_BYTES);
        EntrySpan { start_offset: end_offset, end_offset, entry_count: 0 }
    }

    pub fn find_span(&self, indexes: Range<usize>) -> EntrySpan {
        if indexes.start == self.len {
            self.get_end_span()
        } else if indexes.end == self.len {
            let EntrySpan { start_offset, .. } =
                self.find_span_from(PACKED_HEADER_BYTES, indexes.start..indexes.start);
            EntrySpan { start_offset, end_offset: self.end_offset, entry_count: indexes.len() }
        } else {
            self.find_span_from(PACKED_HEADER_BYTES, indexes)
        }
    }

    /// Returns the span of `indexes`, which are relative to the entry at byte `offset`.
    #[inline]
    fn find_span_from(&self, offset: usize, indexes: Range<usize>) -> EntrySpan {
        let mut entries = PackedEntryIter(&self.bytes[offset..self.end_offset]);
        let mut skip_entries = |skip_count| {
            entries.by_ref().take(skip_count).for_each(drop);
            self.get_iterator_offset(&entries)
        };
        EntrySpan {
            start_offset: skip_entries(indexes.start),
            end_offset: skip_entries(indexes.len()),
            entry_count: indexes.len(),
        }
    }

    pub fn iter_span(&self, span: EntrySpan) -> PackedEntryIter<'_> {
        PackedEntryIter(self.bytes.get(span.start_offset..span.end_offset).unwrap_or_default())
    }

    /// Reads the entries in groups of `N`, and returns the span and entries of the group that starts with `key`.
    #[inline]
    pub fn find_group<const N: usize>(&self, key: &[u8]) -> Option<(EntrySpan, [&[u8]; N])> {
        let mut entries = self.iter();
        loop {
            let start_offset = self.get_iterator_offset(&entries);
            let mut group = [&[][..]; N];
            for entry in &mut group {
                *entry = entries.next()?;
            }
            if are_bytes_equal(group[0], key) {
                return Some((
                    EntrySpan {
                        start_offset,
                        end_offset: self.get_iterator_offset(&entries),
                        entry_count: N,
                    },
                    group,
                ));
            }
        }
    }

    /// Returns the empty span before the first pair that matches `predicate`, or at the end if none does.
    pub fn find_insertion_point(&self, predicate: impl Fn(&[u8], &[u8]) -> bool) -> EntrySpan {
        let mut entries = self.iter();
        loop {
            let start_offset = self.get_iterator_offset(&entries);
            if entries
                .next()
                .zip(entries.next())
                .is_none_or(|(first_entry, second_entry)| predicate(first_entry, second_entry))
            {
                return EntrySpan { start_offset, end_offset: start_offset, entry_count: 0 };
            }
        }
    }

    /// Replaces `old_span` with `new_entries`. Returns false, changing nothing, if the result would exceed
    /// `max_entry_count` or [`MAX_PACKED_BYTES`].
    #[must_use]
    pub fn try_replace_span(
        &mut self,
        old_span: EntrySpan,
        new_entries: &[&[u8]],
        max_entry_count: usize,
    ) -> bool {
        let new_size_bytes: usize =
            new_entries.iter().map(|entry| encode_length_prefix(entry.len()).len() + entry.len()).sum();
        let new_entry_count = self.len() - old_span.entry_count + new_entries.len();
        if new_entry_count > max_entry_count
            || self.get_end_span().end_offset - (old_span.end_offset - old_span.start_offset) + new_size_bytes
                > MAX_PACKED_BYTES
        {
            return false;
        }
        let mut gap = self.resize_span(old_span, new_size_bytes, new_entry_count);
        for entry in new_entries {
            gap = copy_parts(gap, &[&encode_length_prefix(entry.len()), entry]);
        }
        true
    }

    pub fn remove(&mut self, span: EntrySpan) {
        self.resize_span(span, 0, self.len - span.entry_count);
    }

    /// Removes the entries at `indexes`, which must be ascending, in one pass.
    pub fn remove_indexes(&mut self, indexes: &[usize]) {
        let Some(&first_index) = indexes.first() else { return };
        let mut gap_span = self.find_span(first_index..first_index + 1);
        let mut index = first_index;
        for &next_index in &indexes[1..] {
            let next_span =
                self.find_span_from(gap_span.end_offset, next_index - index - 1..next_index - index);
            self.bytes.copy_within(gap_span.end_offset..next_span.start_offset, gap_span.start_offset);
            gap_span = EntrySpan {
                start_offset: gap_span.start_offset + next_span.start_offset - gap_span.end_offset,
                end_offset: next_span.end_offset,
                entry_count: gap_span.entry_count + 1,
            };
            index = next_index;
        }
        self.remove(gap_span);
    }

    /// Removes the group of `N` entries that starts with `key`. Returns true if it existed.
    pub fn remove_group<const N: usize>(&mut self, key: &[u8]) -> bool {
        let Some((span, _)) = self.find_group::<N>(key) else { return false };
        self.remove(span);
        true
    }

    /// Resizes `old_span` to `new_size_bytes`, stores `entry_count`, and returns the span's bytes for writing.
    #[inline]
    fn resize_span(&mut self, old_span: EntrySpan, new_size_bytes: usize, entry_count: usize) -> &mut [u8] {
        let old_end_offset = self.get_end_span().end_offset;
        let new_end_offset = old_end_offset - (old_span.end_offset - old_span.start_offset) + new_size_bytes;
        let total_len = self.compute_padded_length(new_end_offset);
        if total_len > self.bytes.len() {
            self.bytes.to_mut().resize(total_len, 0);
        }
        if new_end_offset != old_end_offset {
            self.bytes
                .copy_within(old_span.end_offset..old_end_offset, old_span.start_offset + new_size_bytes);
        }
        if total_len < self.bytes.len() {
            self.bytes.to_mut().truncate(total_len);
        }
        self.len = entry_count;
        self.end_offset = new_end_offset;
        let bytes = &mut *self.bytes;
        bytes[new_end_offset..old_end_offset.clamp(new_end_offset, total_len)].fill(0);
        match (total_len - new_end_offset) as u16 {
            0 => {}
            padding_bytes @ ..256 => bytes[total_len - 1] = padding_bytes as u8,
            padding_bytes => {
                bytes[total_len - 3..].copy_from_slice(&u32::from(padding_bytes).to_le_bytes()[..3])
            }
        }
        bytes[..PACKED_HEADER_BYTES].copy_from_slice(
            &(entry_count as u16 | if total_len > new_end_offset { PADDED_FLAG } else { 0 }).to_le_bytes(),
        );
        &mut bytes[old_span.start_offset..][..new_size_bytes]
    }

    /// Returns the total length for entries that end at `new_end_offset`. The current length is kept while the
    /// entries fill at least about half of it.
    #[inline]
    fn compute_padded_length(&self, new_end_offset: usize) -> usize {
        let stored_len = self.bytes.len();
        if new_end_offset <= stored_len {
            return if stored_len <= 2 * new_end_offset + 32 { stored_len } else { new_end_offset };
        }
        // Pad a large record that grows in small increments, which would otherwise be copied on every insertion.
        let is_growing_slowly = self.bytes.is_in_record()
            && stored_len >= KIB
            && new_end_offset - self.end_offset <= new_end_offset / 16;
        if is_growing_slowly {
            MAX_PACKED_BYTES.min(new_end_offset + new_end_offset / 8)
        } else {
            new_end_offset
        }
    }

    #[inline]
    fn get_iterator_offset(&self, entries: &PackedEntryIter) -> usize {
        self.get_end_span().end_offset - entries.0.len()
    }
}

/// Compares the last byte first: elements often share a prefix, so this avoids most `memcmp` calls.
#[inline]
pub fn are_bytes_equal(left: &[u8], right: &[u8]) -> bool {
    left.last() == right.last() && left == right
}

pub struct PackedEntryIter<'a>(pub &'a [u8]);

impl<'a> Iterator for PackedEntryIter<'a> {
    type Item = &'a [u8];

    #[inline]
    fn next(&mut self) -> Option<&'a [u8]> {
        let entry;
        (entry, self.0) = split_length_prefixed(self.0)?;
        Some(entry)
    }
}

/// Encodes `length` as a LEB128 varint.
#[inline]
pub fn encode_length_prefix(mut length: usize) -> ArrayVec<u8, 10> {
    let mut prefix = ArrayVec::new();
    while length >= 0x80 {
        prefix.push(length as u8 | 0x80);
        length >>= 7;
    }
    prefix.push(length as u8);
    prefix
}

/// Splits `bytes` into the first [length-prefixed](encode_length_prefix) entry and the remainder.
#[inline]
pub fn split_length_prefixed(bytes: &[u8]) -> Option<(&[u8], &[u8])> {
    let (&first_byte, rest) = bytes.split_first()?;
    if first_byte < 0x80 {
        return rest.split_at_checked(first_byte.into());
    }
    let (prefix, rest) = bytes.split_at(bytes.iter().position(|byte| *byte < 0x80)? + 1);
    rest.split_at_checked(prefix.iter().rfold(0, |length, byte| length << 7 | usize::from(byte & 0x7f)))
}

/// Resizes `old_range` to `new_size_bytes`, shifting the following bytes, and returns the range for writing.
#[inline]
pub fn resize_gap(bytes: &mut Vec<u8>, old_range: Range<usize>, new_size_bytes: usize) -> &mut [u8] {
    let old_len = bytes.len();
    let new_end_offset = old_range.start + new_size_bytes;
    if new_end_offset != old_range.end {
        let new_len = old_len - old_range.len() + new_size_bytes;
        bytes.resize(old_len.max(new_len), 0);
        bytes.copy_within(old_range.end..old_len, new_end_offset);
        bytes.truncate(new_len);
    }
    &mut bytes[old_range.start..new_end_offset]
}

/// Copies `parts` to the start of `gap`, and returns the rest of it.
#[inline]
pub fn copy_parts<'a>(gap: &'a mut [u8], parts: &[&[u8]]) -> &'a mut [u8] {
    parts.iter().fold(gap, |gap, part| {
        let (destination, rest) = gap.split_at_mut(part.len());
        destination.copy_from_slice(part);
        rest
    })
}
