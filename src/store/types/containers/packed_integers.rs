//! The packed encoding of an integer set: the width in bytes, a marker, then big-endian integers in ascending order.

use super::packed::{PACKED_HEADER_BYTES, PackedEntries, resize_gap};
use crate::store::types::PackedBytes;

/// Occupies the offset of the high byte of a [`PackedEntries`] count, which is never this large.
const INTEGER_SET_MARKER: u8 = 0xff;

#[derive(Clone, Copy)]
pub struct PackedIntegers<'a> {
    width_bytes: usize,
    bytes: &'a [u8],
}

impl<'a> PackedIntegers<'a> {
    /// Returns `None` if `bytes` does not start with an integer set header.
    #[inline]
    pub fn from_bytes(bytes: &'a [u8]) -> Option<Self> {
        let [width_bytes @ 1..=8, INTEGER_SET_MARKER, payload @ ..] = bytes else { return None };
        Some(Self { width_bytes: usize::from(*width_bytes), bytes: payload })
    }

    #[inline]
    pub fn len(self) -> usize {
        self.bytes.len() / self.width_bytes
    }

    pub fn is_valid(self) -> bool {
        self.bytes.len().is_multiple_of(self.width_bytes) && self.iter().is_sorted_by(|a, b| a < b)
    }

    #[inline]
    pub fn get(self, index: usize) -> i64 {
        let start_offset = index * self.width_bytes;
        match self.bytes[start_offset..].first_chunk() {
            Some(word) => i64::from_be_bytes(*word) >> (64 - 8 * self.width_bytes),
            None => {
                let bytes = &self.bytes[start_offset..][..self.width_bytes];
                bytes[1..].iter().fold(i64::from(bytes[0] as i8), |value, byte| value << 8 | i64::from(*byte))
            }
        }
    }

    pub fn iter(self) -> impl Iterator<Item = i64> {
        (0..self.len()).map(move |index| self.get(index))
    }

    /// Returns the index of `value`, or its insertion index as the error.
    pub fn binary_search(self, value: i64) -> Result<usize, usize> {
        let mut low_index = 0;
        let mut range_len = self.len();
        // A branchless search avoids mispredictions.
        while range_len > 1 {
            let middle_index = low_index + range_len / 2;
            low_index =
                std::hint::select_unpredictable(self.get(middle_index) <= value, middle_index, low_index);
            range_len -= range_len / 2;
        }
        match (range_len == 1).then(|| self.get(low_index)) {
            Some(found_value) if found_value == value => Ok(low_index),
            found_value => {
                Err(low_index + usize::from(found_value.is_some_and(|found_value| found_value < value)))
            }
        }
    }
}

/// Returns the number of bytes needed to store `value` in two's complement.
fn compute_width_bytes(value: i64) -> usize {
    (65 - (value ^ value >> 63).leading_zeros()).div_ceil(8) as usize
}

impl PackedEntries<'_> {
    /// Packs `values`, which must be distinct and ascending.
    pub fn from_integers(values: &[i64]) -> Self {
        let width_bytes =
            values.first().into_iter().chain(values.last()).map(|value| compute_width_bytes(*value)).max();
        let width_bytes = width_bytes.unwrap_or(1);
        let mut bytes = Vec::with_capacity(PACKED_HEADER_BYTES + width_bytes * values.len());
        bytes.extend([width_bytes as u8, INTEGER_SET_MARKER]);
        for value in values {
            bytes.extend_from_slice(&value.to_be_bytes()[8 - width_bytes..]);
        }
        Self::from_bytes(PackedBytes::Owned(bytes))
    }

    #[inline]
    pub fn as_integers(&self) -> Option<PackedIntegers<'_>> {
        PackedIntegers::from_bytes(self.bytes())
    }

    /// Inserts `value` at `index`, widening all integers if needed. The set must be empty or an integer set.
    pub fn insert_integer(&mut self, index: usize, value: i64) {
        let Some(PackedIntegers { width_bytes, .. }) =
            self.as_integers().filter(|integers| integers.width_bytes >= compute_width_bytes(value))
        else {
            let mut values: Vec<_> = self.as_integers().into_iter().flat_map(PackedIntegers::iter).collect();
            values.insert(index, value);
            *self = Self::from_integers(&values);
            return;
        };
        let offset = PACKED_HEADER_BYTES + index * width_bytes;
        self.rewrite_bytes(|bytes| {
            resize_gap(bytes, offset..offset, width_bytes)
                .copy_from_slice(&value.to_be_bytes()[8 - width_bytes..]);
        });
    }

    pub fn remove_integer(&mut self, index: usize) {
        let width_bytes = self.as_integers().map_or(0, |integers| integers.width_bytes);
        self.rewrite_bytes(|bytes| {
            _ = bytes.drain(
                PACKED_HEADER_BYTES + index * width_bytes..PACKED_HEADER_BYTES + (index + 1) * width_bytes,
            )
        });
    }
}
