//! Joins the blocks of a large value into one gzip member, without decoding them.
//!
//! Gzip allows concatenated members, but browsers and curl read only the first.

use crc32fast::Hasher;

use super::gzip::{EMPTY_FINAL_BLOCK, HEADER, SYNC_FLUSH_MARKER, TRAILER_BYTES, encode_trailer};
use crate::codec::get_gzip_member;

/// The maximum payload of a stored (uncompressed) deflate block.
const MAX_STORED_BLOCK_BYTES: usize = u16::MAX as usize;
const STORED_BLOCK_HEADER_BYTES: usize = 5;

/// The part of the joined member that comes from one block.
pub struct GzipPart<'a> {
    content: GzipPartContent<'a>,
    is_first: bool,
    is_last: bool,
}

enum GzipPartContent<'a> {
    Raw(&'a [u8]),
    Deflated { bytes: &'a [u8], checksum: u32, raw_len: u32 },
}

/// The running checksum and length for the gzip trailer.
#[derive(Default)]
pub struct GzipJoiner {
    checksum: Hasher,
    raw_len: usize,
}

impl<'a> GzipPart<'a> {
    pub fn from_raw_bytes(bytes: &'a [u8], is_first: bool, is_last: bool) -> Self {
        Self { content: GzipPartContent::Raw(bytes), is_first, is_last }
    }

    /// Returns `None` if `frame` is not gzip, or if it lacks a sync flush marker and `is_last` is false.
    pub fn from_frame(frame: &'a [u8], is_first: bool, is_last: bool) -> Option<Self> {
        let (rest, raw_len) = get_gzip_member(frame)?.strip_prefix(&HEADER)?.split_last_chunk()?;
        let (mut bytes, checksum) = rest.split_last_chunk()?;
        if !is_last {
            bytes = bytes
                .strip_suffix(&EMPTY_FINAL_BLOCK)
                .filter(|unterminated| unterminated.ends_with(&SYNC_FLUSH_MARKER))?;
        }
        let [checksum, raw_len] = [*checksum, *raw_len].map(u32::from_le_bytes);
        Some(Self { content: GzipPartContent::Deflated { bytes, checksum, raw_len }, is_first, is_last })
    }

    /// Returns the number of bytes that [`GzipJoiner::encode_part`] produces for this part.
    pub fn compute_encoded_len(&self) -> usize {
        let content_len = match self.content {
            GzipPartContent::Raw(bytes) => {
                bytes.len() + STORED_BLOCK_HEADER_BYTES * bytes.len().div_ceil(MAX_STORED_BLOCK_BYTES)
            }
            GzipPartContent::Deflated { bytes, .. } => bytes.len(),
        };
        usize::from(self.is_first) * HEADER.len() + content_len + usize::from(self.is_last) * TRAILER_BYTES
    }
}

impl GzipJoiner {
    pub fn encode_part(&mut self, part: &GzipPart) -> Vec<u8> {
        let mut output = Vec::with_capacity(part.compute_encoded_len());
        if part.is_first {
            output.extend(HEADER);
        }
        match part.content {
            GzipPartContent::Raw(bytes) => {
                write_stored_blocks(bytes, part.is_last, &mut output);
                self.checksum.update(bytes);
                self.raw_len += bytes.len();
            }
            GzipPartContent::Deflated { bytes, checksum, raw_len } => {
                output.extend_from_slice(bytes);
                self.checksum.combine(&Hasher::new_with_initial_len(checksum, raw_len.into()));
                self.raw_len += raw_len as usize;
            }
        }
        if part.is_last {
            output.extend(encode_trailer(self.checksum.clone().finalize(), self.raw_len));
        }
        output
    }
}

fn write_stored_blocks(bytes: &[u8], is_last: bool, output: &mut Vec<u8>) {
    let mut blocks = bytes.chunks(MAX_STORED_BLOCK_BYTES).peekable();
    while let Some(block) = blocks.next() {
        output.push(u8::from(is_last && blocks.peek().is_none()));
        output.extend([block.len() as u16, !(block.len() as u16)].map(u16::to_le_bytes).as_flattened());
        output.extend_from_slice(block);
    }
}
