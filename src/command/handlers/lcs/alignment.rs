//! Bit-parallel longest common subsequence: one bit per matrix cell, 64 cells per operation.

use std::ops::Range;

/// A contiguous substring that is common to both strings.
pub struct MatchRange {
    pub first_range: Range<usize>,
    pub second_range: Range<usize>,
}

/// Returns an upper bound on the memory that [`find_match_ranges`] allocates for strings of `first_len` and
/// `second_len` bytes.
pub fn estimate_scratch_bytes(first_len: usize, second_len: usize) -> usize {
    (first_len + 2 + first_len.min(256)) * second_len.div_ceil(64) * 8
        + first_len.min(second_len) * size_of::<MatchRange>()
}

/// Returns the contiguous ranges of the subsequence in reverse order. Ties are broken as in Redis.
pub fn find_match_ranges(first_text: &[u8], second_text: &[u8]) -> Vec<MatchRange> {
    let words_per_row = second_text.len().div_ceil(64);
    let bit_matrix = build_bit_matrix(first_text, second_text, words_per_row);
    let mut row_index = first_text.len();
    let mut column_index = second_text.len();
    let mut ranges = Vec::<MatchRange>::new();
    while row_index > 0 && column_index > 0 {
        if first_text[row_index - 1] == second_text[column_index - 1] {
            match ranges.last_mut().filter(|range| {
                (range.first_range.start, range.second_range.start) == (row_index, column_index)
            }) {
                Some(range) => {
                    (range.first_range.start, range.second_range.start) = (row_index - 1, column_index - 1)
                }
                None => ranges.push(MatchRange {
                    first_range: row_index - 1..row_index,
                    second_range: column_index - 1..column_index,
                }),
            }
            row_index -= 1;
            column_index -= 1;
        } else if bit_matrix[row_index * words_per_row + (column_index - 1) / 64] >> ((column_index - 1) % 64)
            & 1
            == 0
        {
            row_index -= 1;
        } else {
            column_index -= 1;
        }
    }
    ranges
}

/// Builds the LCS matrix. Bit `j` of row `i` is clear if byte `j` of `second_text` extends its LCS with
/// `first_text[..i]`.
fn build_bit_matrix(first_text: &[u8], second_text: &[u8], words_per_row: usize) -> Vec<u64> {
    // One mask per distinct byte of `first_text` marks its indexes in `second_text`. Other bytes share mask 0.
    let mut mask_indexes = [0u16; 256];
    let mut mask_count = 1;
    for byte in first_text.iter().map(|byte| usize::from(*byte)) {
        if mask_indexes[byte] == 0 {
            mask_indexes[byte] = mask_count;
            mask_count += 1;
        }
    }
    let get_mask_offset = |byte: &u8| usize::from(mask_indexes[usize::from(*byte)]) * words_per_row;
    let mut match_masks = vec![0u64; usize::from(mask_count) * words_per_row];
    for (column_index, byte) in second_text.iter().enumerate() {
        match_masks[get_mask_offset(byte) + column_index / 64] |= 1 << (column_index % 64);
    }
    let mut bit_matrix = Vec::with_capacity((first_text.len() + 1) * words_per_row);
    bit_matrix.resize(words_per_row, u64::MAX);
    for byte in first_text {
        let mut carry = false;
        for match_mask in &match_masks[get_mask_offset(byte)..][..words_per_row] {
            let previous_row_word = bit_matrix[bit_matrix.len() - words_per_row];
            let sum;
            (sum, carry) = previous_row_word.carrying_add(previous_row_word & match_mask, carry);
            bit_matrix.push(sum | previous_row_word & !match_mask);
        }
    }
    bit_matrix
}
