//! Encodes and decodes frames with lazily created, reusable library contexts.

mod gzip;
pub mod gzip_join;
pub mod zstd;

use super::CorruptFrameError;
use super::frame::{CompressionMethod, FrameHeader};
use crate::memory::KIB;

/// The hash table of a Snappy encoder.
const SNAPPY_ENCODER_BYTES: usize = 34 * KIB;

/// A [`CompressionMethod`] together with the tables needed for encoding.
#[derive(Clone, Copy)]
pub enum FrameEncoding<'a> {
    Snappy,
    Gzip,
    Zstd,
    Dictionary(u8, &'a zstd::EncodingTables),
}

impl FrameEncoding<'_> {
    pub fn to_method(self) -> CompressionMethod {
        match self {
            Self::Snappy => CompressionMethod::Snappy,
            Self::Gzip => CompressionMethod::Gzip,
            Self::Zstd => CompressionMethod::Zstd,
            Self::Dictionary(slot, _) => CompressionMethod::Dictionary(slot),
        }
    }
}

#[derive(Default)]
pub struct FormatContexts {
    snappy_encoder: Option<Box<snap::raw::Encoder>>,
    gzip_encoder: Option<gzip::GzipEncoder>,
    gzip_decoder: Option<gzip::GzipDecoder>,
    zstd_encoder: Option<zstd::ZstdEncoder>,
    zstd_decoder: Option<zstd::ZstdDecoder>,
}

impl FormatContexts {
    /// Encodes `raw_value` into `frame`, replacing its content. Returns false unless it saves at least 8 bytes and 1/16
    /// of `raw_value`, which justifies the decoding cost. `raw_value` must not exceed the maximum frame length.
    pub fn encode_frame(&mut self, encoding: FrameEncoding, raw_value: &[u8], frame: &mut Vec<u8>) -> bool {
        FrameHeader { method: encoding.to_method(), raw_len: raw_value.len() }.write_header(frame);
        let is_encoded = match encoding {
            FrameEncoding::Snappy => {
                let encoder = self.snappy_encoder.get_or_insert_with(|| Box::new(snap::raw::Encoder::new()));
                append_output(frame, snap::raw::max_compress_len(raw_value.len()), |buffer| {
                    encoder.compress(raw_value, buffer).ok()
                })
            }
            FrameEncoding::Gzip => self.gzip_encoder.get_or_insert_default().encode_member(raw_value, frame),
            FrameEncoding::Zstd => {
                self.zstd_encoder.get_or_insert_default().encode_block(raw_value, None, frame)
            }
            FrameEncoding::Dictionary(_, tables) => {
                self.zstd_encoder.get_or_insert_default().encode_block(raw_value, Some(tables), frame)
            }
        };
        is_encoded && frame.len() + (raw_value.len() / 16).max(8) <= raw_value.len()
    }

    /// Decodes `payload` and appends the value to `output`. On error, `output` is unchanged.
    pub fn decode_frame(
        &mut self,
        FrameHeader { method, raw_len }: FrameHeader,
        payload: &[u8],
        dictionary: Option<&zstd::DecodingTables>,
        output: &mut Vec<u8>,
    ) -> Result<(), CorruptFrameError> {
        let start_offset = output.len();
        let is_decoded = match method {
            CompressionMethod::Snappy => append_output(output, raw_len, |buffer| {
                snap::raw::Decoder::new().decompress(payload, buffer).ok()
            }),
            CompressionMethod::Gzip => {
                self.gzip_decoder.get_or_insert_default().decode_member(payload, raw_len, output)
            }
            CompressionMethod::Dictionary(_) if dictionary.is_none() => false,
            CompressionMethod::Zstd | CompressionMethod::Dictionary(_) => {
                self.zstd_decoder.get_or_insert_default().decode_block(payload, dictionary, raw_len, output)
            }
        };
        if is_decoded && output.len() == start_offset + raw_len {
            return Ok(());
        }
        output.truncate(start_offset);
        Err(CorruptFrameError)
    }

    /// Returns the memory of the contexts created so far.
    pub fn get_memory_bytes(&self) -> usize {
        self.snappy_encoder.as_ref().map_or(0, |_| SNAPPY_ENCODER_BYTES)
            + self.gzip_encoder.as_ref().map_or(0, |_| gzip::ENCODER_BYTES)
            + self.gzip_decoder.as_ref().map_or(0, |_| gzip::DECODER_BYTES)
            + self.zstd_encoder.as_ref().map_or(0, zstd::ZstdEncoder::get_memory_bytes)
            + self.zstd_decoder.as_ref().map_or(0, zstd::ZstdDecoder::get_memory_bytes)
    }
}

/// Calls `fill_buffer` with `max_bytes` at the end of `output`, and keeps the number of bytes that it returns.
/// Returns false if `fill_buffer` returns `None`.
fn append_output(
    output: &mut Vec<u8>,
    max_bytes: usize,
    fill_buffer: impl FnOnce(&mut [u8]) -> Option<usize>,
) -> bool {
    let start_offset = output.len();
    output.resize(start_offset + max_bytes, 0);
    let written_bytes = fill_buffer(&mut output[start_offset..]);
    output.truncate(start_offset + written_bytes.unwrap_or(0));
    written_bytes.is_some()
}
