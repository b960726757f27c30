//! Gzip members (RFC 1952) on reusable contexts: flate2's own gzip types allocate a new one each time.

use flate2::{Compress, Compression, Decompress, FlushCompress, FlushDecompress, Status};

use super::append_output;
use crate::codec::MAX_RAW_BYTES;
use crate::memory::KIB;

/// The size of zlib-rs's window, hash chains and buffers. It has no API that reports this.
pub const ENCODER_BYTES: usize = 384 * KIB;
pub const DECODER_BYTES: usize = 48 * KIB;

/// A gzip header with the deflate method, no flags, no timestamp and an unknown operating system.
pub const HEADER: [u8; 10] = [0x1f, 0x8b, 8, 0, 0, 0, 0, 0, 0, 0xff];
pub const TRAILER_BYTES: usize = 8;
/// A full block of a large value ends with this marker and [`EMPTY_FINAL_BLOCK`]. Removing the latter allows
/// the next block to be concatenated.
pub const SYNC_FLUSH_MARKER: [u8; 4] = [0, 0, 0xff, 0xff];
pub const EMPTY_FINAL_BLOCK: [u8; 2] = [3, 0];

pub struct GzipEncoder(Compress);

impl Default for GzipEncoder {
    fn default() -> Self {
        Self(Compress::new(Compression::default(), false))
    }
}

impl GzipEncoder {
    pub fn encode_member(&mut self, raw_value: &[u8], output: &mut Vec<u8>) -> bool {
        self.0.reset();
        output.extend_from_slice(&HEADER);
        let is_full_block = raw_value.len() == MAX_RAW_BYTES;
        let is_encoded = append_output(output, raw_value.len(), |buffer| {
            self.0
                .compress(
                    raw_value,
                    buffer,
                    if is_full_block { FlushCompress::Sync } else { FlushCompress::Finish },
                )
                .ok()?;
            // A full output buffer means that deflate may not have finished.
            Some(self.0.total_out() as usize).filter(|&written_bytes| written_bytes < buffer.len())
        });
        if is_full_block {
            output.extend(EMPTY_FINAL_BLOCK);
        }
        output.extend(encode_trailer(crc32fast::hash(raw_value), raw_value.len()));
        is_encoded
    }
}

pub struct GzipDecoder(Decompress);

impl Default for GzipDecoder {
    fn default() -> Self {
        Self(Decompress::new(false))
    }
}

impl GzipDecoder {
    pub fn decode_member(&mut self, member: &[u8], raw_len: usize, output: &mut Vec<u8>) -> bool {
        self.0.reset(false);
        append_output(output, raw_len, |buffer| {
            let (deflated_bytes, trailer) = member.strip_prefix(&HEADER)?.split_last_chunk()?;
            let status = self.0.decompress(deflated_bytes, buffer, FlushDecompress::Finish).ok()?;
            (status == Status::StreamEnd && *trailer == encode_trailer(crc32fast::hash(buffer), raw_len))
                .then(|| self.0.total_out() as usize)
        })
    }
}

pub fn encode_trailer(checksum: u32, raw_len: usize) -> [u8; TRAILER_BYTES] {
    (u64::from(checksum) | (raw_len as u64) << 32).to_le_bytes()
}
