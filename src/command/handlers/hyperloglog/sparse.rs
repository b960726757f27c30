//! The sparse encoding: *runs* of consecutive registers that have the same rank. Offsets include the value's header.
//!
//! | Bits | Run |
//! |---|---|
//! | `00nnnnnn` | `n + 1` zeros |
//! | `01nnnnnn nnnnnnnn` | A *long run* of `n + 1` zeros |
//! | `1rrrrrnn` | `n + 1` registers of rank `r + 1` |

use std::ops::Range;

use arrayvec::ArrayVec;

use super::value::{FormatError, HEADER_BYTES, REGISTER_COUNT};
use crate::store::run_with_simd;
use crate::store::types::PackedBytes;

/// The default of Redis's `hll-sparse-max-bytes`.
const MAX_SPARSE_BYTES: usize = 3000;
const MAX_SPARSE_RANK: u8 = 32;
const MAX_NONZERO_RUN_LEN: usize = 4;
const MAX_SHORT_ZERO_RUN_LEN: usize = 64;
const LONG_RUN_TAG: u8 = 0x40;
const NONZERO_RUN_TAG: u8 = 0x80;
/// The number of steps after an update in which Redis joins adjacent runs. It determines the encoded bytes.
const JOIN_STEP_COUNT: usize = 5;
const SEARCH_BLOCK_BYTES: usize = 32;

pub enum SparseUpdate {
    Unchanged,
    Raised,
    /// The rank or the new size is too large for this encoding. Nothing was changed.
    RequiresDense,
}

#[derive(Clone, Copy)]
struct Run {
    rank: u8,
    len: usize,
    size_bytes: usize,
}

/// Returns the run at the start of `bytes`, or `None` if it is missing or truncated.
#[inline]
fn decode_run(bytes: &[u8]) -> Option<Run> {
    let (rank, len_minus_one, size_bytes) = match *bytes {
        [byte @ NONZERO_RUN_TAG..=u8::MAX, ..] => ((byte >> 2 & 31) + 1, u16::from(byte & 3), 1),
        [byte @ 0..LONG_RUN_TAG, ..] => (0, u16::from(byte), 1),
        [high, low, ..] => (0, u16::from_be_bytes([high - LONG_RUN_TAG, low]), 2),
        _ => return None,
    };
    Some(Run { rank, len: usize::from(len_minus_one) + 1, size_bytes })
}

fn encode_nonzero_run(rank: u8, len: usize) -> u8 {
    NONZERO_RUN_TAG | (rank - 1) << 2 | (len - 1) as u8
}

/// Calls `visit` with the register indexes and the rank of each nonzero run of the value `bytes`.
#[inline]
pub fn visit_nonzero_runs(bytes: &[u8], mut visit: impl FnMut(Range<usize>, u8)) -> Result<(), FormatError> {
    let mut offset = HEADER_BYTES;
    let mut first_index = 0;
    while let Some(run) = decode_run(&bytes[offset..]).filter(|run| first_index + run.len <= REGISTER_COUNT) {
        if run.rank > 0 {
            visit(first_index..first_index + run.len, run.rank);
        }
        offset += run.size_bytes;
        first_index += run.len;
    }
    if (offset, first_index) == (bytes.len(), REGISTER_COUNT) {
        Ok(())
    } else {
        Err(FormatError::InvalidRuns)
    }
}

/// Sets register `index` of the value `bytes` to `rank` if that is higher, by splitting its run.
pub fn raise_register(bytes: &mut PackedBytes, index: usize, rank: u8) -> Result<SparseUpdate, FormatError> {
    if rank > MAX_SPARSE_RANK {
        return Ok(SparseUpdate::RequiresDense);
    }
    let (mut offset, mut first_index) = run_with_simd(
        #[inline(always)]
        || skip_blocks(bytes, index),
    );
    let mut previous_offset = offset;
    let runs: &[u8] = bytes;
    let run = loop {
        let run = decode_run(&runs[offset..]).ok_or(FormatError::InvalidRuns)?;
        if index < first_index + run.len {
            break run;
        }
        previous_offset = offset;
        offset += run.size_bytes;
        first_index += run.len;
    };
    if rank <= run.rank {
        return Ok(SparseUpdate::Unchanged);
    }
    let mut replacement = ArrayVec::<u8, 5>::new();
    let leading_len = index - first_index;
    for (rank, len) in [(run.rank, leading_len), (rank, 1), (run.rank, run.len - leading_len - 1)] {
        match (rank, len) {
            (_, 0) => {}
            (0, ..=MAX_SHORT_ZERO_RUN_LEN) => replacement.push((len - 1) as u8),
            (0, _) => replacement.extend([LONG_RUN_TAG | ((len - 1) >> 8) as u8, (len - 1) as u8]),
            _ => replacement.push(encode_nonzero_run(rank, len)),
        }
    }
    if bytes.len() - run.size_bytes + replacement.len() > MAX_SPARSE_BYTES.max(bytes.len()) {
        return Ok(SparseUpdate::RequiresDense);
    }
    let bytes = bytes.to_mut();
    bytes.splice(offset..offset + run.size_bytes, replacement);
    join_runs(bytes, previous_offset);
    Ok(SparseUpdate::Raised)
}

/// Joins adjacent nonzero runs of equal rank, starting with the run at `offset`.
fn join_runs(bytes: &mut Vec<u8>, mut offset: usize) {
    for _ in 0..JOIN_STEP_COUNT {
        let Some(run) = decode_run(&bytes[offset..]) else { return };
        match decode_run(&bytes[offset + run.size_bytes..]) {
            Some(next_run)
                if run.rank > 0
                    && run.rank == next_run.rank
                    && run.len + next_run.len <= MAX_NONZERO_RUN_LEN =>
            {
                bytes[offset] = encode_nonzero_run(run.rank, run.len + next_run.len);
                bytes.remove(offset + 1);
            }
            _ => offset += run.size_bytes,
        }
    }
}

/// Returns the offset and the first register index of either the first run, or a run that ends shortly before
/// register `index`.
///
/// It sums the run lengths of whole blocks with vector instructions. That requires classifying each byte from the
/// two bytes before it, which is ambiguous only if three bytes in a row have the tag of a long run. That takes
/// adjacent long runs, which no encoder writes, so the search stops there.
#[inline(always)]
fn skip_blocks(bytes: &[u8], index: usize) -> (usize, usize) {
    let mut offset = HEADER_BYTES;
    let mut first_index = 0;
    if has_long_run_tag(bytes[HEADER_BYTES - 1]) {
        return (offset, first_index);
    }
    while let Some(window) = bytes[offset - 2..].first_chunk::<{ SEARCH_BLOCK_BYTES + 2 }>() {
        let mut low_sum = 0;
        let mut high_sum = 0;
        let mut ambiguous_count = 0;
        for position in 0..SEARCH_BLOCK_BYTES {
            let context = [window[position], window[position + 1], window[position + 2]];
            let [high, low] = count_byte_registers(context);
            low_sum += u16::from(low);
            high_sum += u16::from(high);
            ambiguous_count += u8::from(
                has_long_run_tag(context[0]) & has_long_run_tag(context[1]) & has_long_run_tag(context[2]),
            );
        }
        let next_index = first_index + (usize::from(high_sum) << 8) + usize::from(low_sum);
        if ambiguous_count > 0 || next_index > index {
            break;
        }
        offset += SEARCH_BLOCK_BYTES;
        first_index = next_index;
    }
    if offset > HEADER_BYTES {
        // Two bytes include the end of a run. A third is needed if the first of them is in the middle of one.
        let step_count = if starts_long_run(bytes[offset - 4], bytes[offset - 3]) { 3 } else { 2 };
        for _ in 0..step_count {
            offset -= 1;
            let context = [bytes[offset - 2], bytes[offset - 1], bytes[offset]];
            first_index -= usize::from(u16::from_be_bytes(count_byte_registers(context)));
        }
    }
    (offset, first_index)
}

/// Returns what the last of three consecutive bytes adds to the length of its run, as a big-endian `u16`.
#[inline(always)]
fn count_byte_registers([second_previous_byte, previous_byte, byte]: [u8; 3]) -> [u8; 2] {
    let is_second_byte = starts_long_run(second_previous_byte, previous_byte);
    let len_mask = if byte >= NONZERO_RUN_TAG { 3 } else { 63 };
    let high = if has_long_run_tag(byte) & !is_second_byte { byte & 63 } else { 0 };
    let low = if is_second_byte { byte } else { (byte & len_mask) - high + 1 };
    [high, low]
}

#[inline(always)]
fn starts_long_run(previous_byte: u8, byte: u8) -> bool {
    has_long_run_tag(byte) & !has_long_run_tag(previous_byte)
}

#[inline(always)]
fn has_long_run_tag(byte: u8) -> bool {
    byte & 0xc0 == LONG_RUN_TAG
}
