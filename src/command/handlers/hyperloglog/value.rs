//! The string format of a HyperLogLog: a header, followed by 16,384 registers in the dense or the sparse encoding.
//!
//! | Offset | Content |
//! |---|---|
//! | 0 | `HYLL` |
//! | 4 | The encoding, and 3 unused bytes |
//! | 8 | The cached count, as a little-endian `i64`. It is stale if its sign bit is set |
//!
//! An element's hash selects a register and gives a *rank*. A register holds the highest rank of its elements.

use std::ops::Deref;

use super::dense::{self, Registers};
use super::estimate::{self, RankHistogram};
use super::sparse::{self, SparseUpdate};
use crate::store::types::PackedBytes;

pub const INDEX_BITS: u32 = 14;
pub const REGISTER_COUNT: usize = 1 << INDEX_BITS;
pub const HEADER_BYTES: usize = 16;
pub const CACHED_COUNT_OFFSET: usize = 8;
/// The size of a sparse value that has a 2-byte run for each register. Any longer value is corrupt.
pub const MAX_VALUE_BYTES: usize = HEADER_BYTES + 2 * REGISTER_COUNT;

const ENCODING_OFFSET: usize = 4;
const DENSE_ENCODING: u8 = 0;
const SPARSE_ENCODING: u8 = 1;
const DENSE_VALUE_BYTES: usize = HEADER_BYTES + dense::ENCODED_BYTES;
/// A sparse value with one run of 16,384 zeros.
const EMPTY_VALUE: &[u8] = b"HYLL\x01\0\0\0\0\0\0\0\0\0\0\0\x7f\xff";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FormatError {
    InvalidHeader,
    /// The runs of a sparse value do not cover exactly all registers.
    InvalidRuns,
}

/// A value with a valid header. The runs of a sparse value are validated only as far as an operation reads them.
pub struct HyperLogLog<B>(B);

impl<B: Deref<Target = [u8]>> HyperLogLog<B> {
    #[inline]
    pub fn from_bytes(bytes: B) -> Result<Self, FormatError> {
        match (bytes.len(), &*bytes) {
            (DENSE_VALUE_BYTES, [b'H', b'Y', b'L', b'L', DENSE_ENCODING, ..])
            | (HEADER_BYTES.., [b'H', b'Y', b'L', b'L', SPARSE_ENCODING, ..]) => Ok(Self(bytes)),
            _ => Err(FormatError::InvalidHeader),
        }
    }

    pub fn into_bytes(self) -> B {
        self.0
    }

    #[inline]
    pub fn is_dense(&self) -> bool {
        self.0[ENCODING_OFFSET] == DENSE_ENCODING
    }

    pub fn get_cached_count(&self) -> Option<i64> {
        Some(i64::from_le_bytes(*self.0[CACHED_COUNT_OFFSET..].first_chunk()?)).filter(|count| *count >= 0)
    }

    pub fn estimate_count(&self) -> Result<i64, FormatError> {
        if self.is_dense() {
            return Ok(self.decode_registers()?.estimate_count());
        }
        let mut histogram: RankHistogram = [0; _];
        sparse::visit_nonzero_runs(&self.0, |indexes, rank| {
            histogram[usize::from(rank)] += indexes.len() as u32
        })?;
        histogram[0] = REGISTER_COUNT as u32 - histogram.iter().sum::<u32>();
        Ok(estimate::estimate_count(&histogram))
    }

    /// Raises each of `registers` to the rank that it has in this value.
    pub fn merge_into(&self, registers: &mut Registers) -> Result<(), FormatError> {
        if self.is_dense() {
            registers.merge_dense(&self.0[HEADER_BYTES..]);
            return Ok(());
        }
        sparse::visit_nonzero_runs(&self.0, |indexes, rank| {
            indexes.for_each(|index| registers.raise_register(index, rank))
        })
    }

    fn decode_registers(&self) -> Result<Box<Registers>, FormatError> {
        let mut registers = Box::default();
        self.merge_into(&mut registers)?;
        Ok(registers)
    }
}

/// A dense value is edited in place, which cannot fail. A sparse value is copied at its first change.
impl HyperLogLog<PackedBytes<'_>> {
    pub fn new() -> Self {
        Self(PackedBytes::Shared(EMPTY_VALUE))
    }

    /// Adds `element`. Returns true if a register changed.
    #[inline]
    pub fn insert(&mut self, element: &[u8]) -> Result<bool, FormatError> {
        let (index, rank) = estimate::hash_element(element);
        self.raise_register(index, rank)
    }

    /// Sets register `index` to `rank` if that is higher. Returns true if it changed.
    #[inline]
    pub fn raise_register(&mut self, index: usize, rank: u8) -> Result<bool, FormatError> {
        if !self.is_dense() {
            match sparse::raise_register(&mut self.0, index, rank)? {
                SparseUpdate::Unchanged => return Ok(false),
                SparseUpdate::Raised => return Ok(true),
                SparseUpdate::RequiresDense => self.replace_with_dense(&*self.decode_registers()?),
            }
        }
        Ok(dense::raise_register(&mut self.0[HEADER_BYTES..], index, rank))
    }

    pub fn replace_with_dense(&mut self, registers: &Registers) {
        if !self.is_dense() {
            self.0.to_mut().resize(DENSE_VALUE_BYTES, 0);
            self.0[ENCODING_OFFSET] = DENSE_ENCODING;
        }
        registers.encode_dense(&mut self.0[HEADER_BYTES..]);
    }

    pub fn invalidate_cached_count(&mut self) {
        self.0[HEADER_BYTES - 1] |= 0x80;
    }
}
