//! The ID of a stream entry.

use std::fmt::NumBuffer;

use arrayvec::ArrayVec;

/// Two 64-bit numbers in decimal, and a hyphen.
const MAX_TEXT_BYTES: usize = 41;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct StreamId {
    pub time_ms: u64,
    pub sequence: u64,
}

impl StreamId {
    /// `0-0`, which no entry has.
    pub const MIN: Self = Self::new(0, 0);
    pub const MAX: Self = Self::new(u64::MAX, u64::MAX);

    pub const fn new(time_ms: u64, sequence: u64) -> Self {
        Self { time_ms, sequence }
    }

    pub fn get_successor(self) -> Option<Self> {
        self.to_number().checked_add(1).map(Self::from_number)
    }

    pub fn get_predecessor(self) -> Option<Self> {
        self.to_number().checked_sub(1).map(Self::from_number)
    }

    /// Returns the ID as clients see it, such as `1700000000000-0`.
    #[inline]
    pub fn to_text(self) -> ArrayVec<u8, MAX_TEXT_BYTES> {
        let mut text = ArrayVec::new();
        let mut digit_buffer = NumBuffer::new();
        _ = text.try_extend_from_slice(self.time_ms.format_into(&mut digit_buffer).as_bytes());
        text.push(b'-');
        _ = text.try_extend_from_slice(self.sequence.format_into(&mut digit_buffer).as_bytes());
        text
    }

    fn to_number(self) -> u128 {
        u128::from(self.time_ms) << 64 | u128::from(self.sequence)
    }

    fn from_number(number: u128) -> Self {
        Self::new((number >> 64) as u64, number as u64)
    }
}
