//! The layout of a compressed value: a header of two or three bytes, then the codec's payload.
//!
//! The header is a little-endian integer. From the least significant bit: a flag for a third header byte, six bits
//! for the [`CompressionMethod`], and the raw length minus 1. Values up to 512 bytes have a two-byte header.

use crate::memory::KIB;

/// The maximum raw length of a frame. Larger values are split into blocks of this size.
pub const MAX_RAW_BYTES: usize = 128 * KIB;

/// The number of dictionary slots that a header can address.
pub(super) const DICTIONARY_SLOT_COUNT: usize = (1 << METHOD_BITS) - FIRST_SLOT_CODE as usize;

const METHOD_BITS: u32 = 6;
const FIRST_SLOT_CODE: u8 = 3;

/// The bytes are not a frame, or its dictionary is missing.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("corrupt compressed frame")]
pub struct CorruptFrameError;

/// How a payload is encoded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum CompressionMethod {
    /// Snappy's raw format.
    Snappy,
    /// A whole gzip member.
    Gzip,
    /// The content of one compressed Zstandard block, without frame or block header.
    Zstd,
    /// Like `Zstd`, but compressed with the dictionary in this slot.
    Dictionary(u8),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct FrameHeader {
    pub method: CompressionMethod,
    /// From 1 to [`MAX_RAW_BYTES`].
    pub raw_len: usize,
}

impl FrameHeader {
    /// Clears `frame` and writes this header to it.
    pub fn write_header(self, frame: &mut Vec<u8>) {
        let method_code = match self.method {
            CompressionMethod::Snappy => 0,
            CompressionMethod::Gzip => 1,
            CompressionMethod::Zstd => 2,
            CompressionMethod::Dictionary(slot) => FIRST_SLOT_CODE + slot,
        };
        let header_bits = ((self.raw_len as u32 - 1) << METHOD_BITS | u32::from(method_code)) << 1;
        let has_third_byte = header_bits > u32::from(u16::MAX);
        frame.clear();
        frame.extend_from_slice(
            &(header_bits | u32::from(has_third_byte)).to_le_bytes()[..2 + usize::from(has_third_byte)],
        );
    }

    /// Splits a frame into its header and its payload.
    pub fn parse_header(frame: &[u8]) -> Result<(Self, &[u8]), CorruptFrameError> {
        let (header_bytes, payload) = match *frame {
            [low, middle, ref payload @ ..] if low & 1 == 0 => ([low, middle, 0, 0], payload),
            [low, middle, high, ref payload @ ..] => ([low, middle, high, 0], payload),
            _ => return Err(CorruptFrameError),
        };
        let header_bits = u32::from_le_bytes(header_bytes) >> 1;
        let method = match (header_bits % (1 << METHOD_BITS)) as u8 {
            0 => CompressionMethod::Snappy,
            1 => CompressionMethod::Gzip,
            2 => CompressionMethod::Zstd,
            method_code => CompressionMethod::Dictionary(method_code - FIRST_SLOT_CODE),
        };
        Ok((Self { method, raw_len: (header_bits >> METHOD_BITS) as usize + 1 }, payload))
    }
}

/// Returns the raw length of the value in `frame` without decoding it, or 0 if the header is truncated.
pub fn read_raw_len(frame: &[u8]) -> usize {
    FrameHeader::parse_header(frame).map_or(0, |(header, _)| header.raw_len)
}

/// Returns a bitmask with the slot of the dictionary that `frame` needs, or 0 if it needs none.
#[inline]
pub fn get_dictionary_mask(frame: &[u8]) -> u64 {
    get_dictionary_slot(frame).map_or(0, |slot| 1 << slot)
}

/// Returns the slot of the dictionary that `frame` needs, if any.
#[inline]
pub(super) fn get_dictionary_slot(frame: &[u8]) -> Option<u8> {
    match FrameHeader::parse_header(frame) {
        Ok((FrameHeader { method: CompressionMethod::Dictionary(slot), .. }, _)) => Some(slot),
        _ => None,
    }
}

/// Returns the gzip member in `frame`, suitable for `Content-Encoding: gzip`, or `None` for other methods.
pub fn get_gzip_member(frame: &[u8]) -> Option<&[u8]> {
    let (header, payload) = FrameHeader::parse_header(frame).ok()?;
    (header.method == CompressionMethod::Gzip).then_some(payload)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn header_round_trips_in_two_or_three_bytes() {
        let slots = (0..DICTIONARY_SLOT_COUNT as u8).map(CompressionMethod::Dictionary);
        let mut frame = Vec::new();
        for method in [CompressionMethod::Snappy, CompressionMethod::Gzip, CompressionMethod::Zstd]
            .into_iter()
            .chain(slots)
        {
            for (raw_len, header_len) in [(1, 2), (512, 2), (513, 3), (MAX_RAW_BYTES, 3)] {
                let header = FrameHeader { method, raw_len };
                header.write_header(&mut frame);
                assert_eq!(frame.len(), header_len);
                assert_eq!(FrameHeader::parse_header(&frame[..header_len - 1]), Err(CorruptFrameError));
                frame.push(7);
                assert_eq!(FrameHeader::parse_header(&frame), Ok((header, &[7][..])));
            }
        }
    }
}
