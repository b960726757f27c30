//! Counts and finds bits in a string. Bit 0 is the most significant bit of the first byte.

use std::ops::Range;

use crate::store::{StringRef, run_with_simd};

/// Bytes read per search step, so that a search can stop before the end of a large string.
const SEARCH_STEP_BYTES: usize = 128 * crate::memory::KIB;

/// Returns the byte at `index`, or 0 if `index` is out of bounds.
pub fn get_byte(bitmap: StringRef, index: usize) -> u8 {
    read_padded_bytes::<1>(bitmap, index)[0]
}

/// Returns `N` bytes from `start_offset`, zero-padded past the end of `bitmap`.
pub fn read_padded_bytes<const N: usize>(bitmap: StringRef, start_offset: usize) -> [u8; N] {
    let mut bytes = [0; N];
    let mut filled_bytes = 0;
    bitmap.visit_range(start_offset.min(bitmap.len())..bitmap.len().min(start_offset + N), |chunk| {
        bytes[filled_bytes..][..chunk.len()].copy_from_slice(chunk);
        filled_bytes += chunk.len();
    });
    bytes
}

pub fn get_bit_mask(bit_offset: usize) -> u8 {
    0x80 >> (bit_offset % 8)
}

pub fn count_ones(bitmap: StringRef, bit_range: Range<usize>) -> usize {
    let (leading_bits, byte_range, trailing_bits) = split_bit_range(bit_range);
    let mut one_count =
        leading_bits.chain(trailing_bits).filter(|bit_offset| is_bit_set(bitmap, *bit_offset)).count();
    bitmap.visit_range(byte_range, |chunk| {
        one_count += run_with_simd(
            #[inline(always)]
            || count_ones_in_bytes(chunk),
        )
    });
    one_count
}

#[inline(always)]
fn count_ones_in_bytes(bytes: &[u8]) -> usize {
    let (words, remainder) = bytes.as_chunks();
    let mut one_count = 0;
    for word in words {
        one_count += u64::from_ne_bytes(*word).count_ones() as usize;
    }
    one_count + remainder.iter().map(|byte| byte.count_ones() as usize).sum::<usize>()
}

/// Returns the offset of the first bit in `bit_range` that equals `target_bit`.
pub fn find_bit(bitmap: StringRef, bit_range: Range<usize>, target_bit: bool) -> Option<usize> {
    let (leading_bits, byte_range, trailing_bits) = split_bit_range(bit_range);
    let find_in_range = |mut bit_range: Range<usize>| {
        bit_range.find(|bit_offset| is_bit_set(bitmap, *bit_offset) == target_bit)
    };
    let skip_byte = if target_bit { 0 } else { u8::MAX };
    find_in_range(leading_bits)
        .or_else(|| {
            find_differing_byte(bitmap, byte_range, skip_byte)
                .and_then(|byte_index| find_in_range(8 * byte_index..8 * byte_index + 8))
        })
        .or_else(|| find_in_range(trailing_bits))
}

fn find_differing_byte(bitmap: StringRef, byte_range: Range<usize>, skip_byte: u8) -> Option<usize> {
    let mut offset = byte_range.start;
    let mut found_offset = None;
    while found_offset.is_none() && offset < byte_range.end {
        bitmap.visit_range(
            offset..byte_range.end.min((offset + 1).next_multiple_of(SEARCH_STEP_BYTES)),
            |chunk| {
                let skipped_bytes =
                    32 * chunk.as_chunks().0.iter().take_while(|block| **block == [skip_byte; 32]).count();
                let index = chunk[skipped_bytes..].iter().position(|byte| *byte != skip_byte);
                found_offset = found_offset.or(index.map(|index| offset + skipped_bytes + index));
                offset += chunk.len();
            },
        );
    }
    found_offset
}

pub fn is_bit_set(bitmap: StringRef, bit_offset: usize) -> bool {
    get_byte(bitmap, bit_offset / 8) & get_bit_mask(bit_offset) != 0
}

/// Splits `bit_range` into leading unaligned bits, a range of whole bytes, and trailing unaligned bits.
fn split_bit_range(bit_range: Range<usize>) -> (Range<usize>, Range<usize>, Range<usize>) {
    let start_byte_index = bit_range.start.div_ceil(8);
    let end_byte_index = bit_range.end / 8;
    if start_byte_index > end_byte_index {
        (bit_range, 0..0, 0..0)
    } else {
        (
            bit_range.start..8 * start_byte_index,
            start_byte_index..end_byte_index,
            8 * end_byte_index..bit_range.end,
        )
    }
}
