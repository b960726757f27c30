//! Per-thread compression and decompression state.

use std::sync::Arc;

use super::compressibility::{FailureBackoff, MIN_RAW_BYTES, has_high_entropy};
use super::dictionary::{DictionaryRegistry, EncoderDictionary};
use super::formats::{FormatContexts, FrameEncoding};
use super::frame::FrameHeader;
use super::{CompressionMode, CorruptFrameError, MAX_RAW_BYTES, SharedCodecState};
use crate::memory::{MemoryCategory, MemoryCharge};

/// Below this length, compression costs the most per byte, and wrongly skipping a value wastes the least memory.
const SHORT_VALUE_BYTES: usize = 512;

/// How a compression attempt uses dictionaries in `auto` mode.
#[derive(Clone, Copy, PartialEq, Eq)]
enum DictionaryUsage {
    Ignore,
    Use,
    UseAndSample { key_hash: u64 },
}

pub struct CodecContext {
    codecs: Arc<SharedCodecState>,
    encoder: ValueEncoder,
    /// Backoff for high-entropy values. They are still probed, because a repeated random string compresses well.
    high_entropy_backoff: FailureBackoff,
    charge: MemoryCharge,
}

struct ValueEncoder {
    contexts: FormatContexts,
    /// Backoff for short values whose class has no dictionary, such as tokens.
    unclassified_backoff: FailureBackoff,
}

impl CodecContext {
    pub fn new(codecs: Arc<SharedCodecState>) -> Self {
        Self {
            encoder: ValueEncoder {
                contexts: FormatContexts::default(),
                unclassified_backoff: FailureBackoff::new(),
            },
            high_entropy_backoff: FailureBackoff::new(),
            charge: codecs.budget.charge_bytes(MemoryCategory::Compression, 0),
            codecs,
        }
    }

    /// Compresses `raw` into `frame`, replacing its content. Returns false if the saving is too small or `raw` exceeds
    /// [`MAX_RAW_BYTES`]. The caller must eventually pass the frame to [`SharedCodecState::release_frame`].
    ///
    /// `key_hash` identifies the value's key, whose versions count as one value when a dictionary is trained.
    pub fn compress_value(&mut self, key_hash: u64, raw: &[u8], frame: &mut Vec<u8>) -> bool {
        self.try_compress_value(raw, frame, DictionaryUsage::UseAndSample { key_hash })
    }

    /// Compresses `raw` like [`compress_value`](Self::compress_value) but does not sample it, because a value that
    /// was compressed before is not new traffic.
    pub fn recompress_value(&mut self, raw: &[u8], frame: &mut Vec<u8>) -> bool {
        self.try_compress_value(raw, frame, DictionaryUsage::Use)
    }

    /// Compresses one block of a large value into `frame`. It uses no dictionary, so the frame needs no release.
    pub fn compress_block(&mut self, raw: &[u8], frame: &mut Vec<u8>) -> bool {
        self.try_compress_value(raw, frame, DictionaryUsage::Ignore)
    }

    /// Returns true if `raw` is worth queuing for background compression. A high-entropy block is tested on this
    /// thread, which is cheap, with `frame` as the scratch buffer.
    pub fn is_likely_compressible(&mut self, raw: &[u8], frame: &mut Vec<u8>) -> bool {
        !has_high_entropy(raw) || self.compress_block(raw, frame)
    }

    /// Returns true if `raw` has high entropy and recent high-entropy values failed to compress. Periodic probes
    /// use `frame` as the scratch buffer.
    #[inline]
    pub fn should_skip_compression(&mut self, key_hash: u64, raw: &[u8], frame: &mut Vec<u8>) -> bool {
        let prefix = &raw[..raw.len().min(MAX_RAW_BYTES)];
        if !(self.high_entropy_backoff.is_exhausted() && has_high_entropy(prefix)) {
            return false;
        }
        let is_compressed =
            self.try_compress_high_entropy_value(prefix, frame, DictionaryUsage::UseAndSample { key_hash });
        if is_compressed {
            self.codecs.release_frame(frame);
        }
        !is_compressed
    }

    /// Decompresses `frame` and appends the value to `out`, regardless of the current mode.
    pub fn decompress_frame(&mut self, frame: &[u8], out: &mut Vec<u8>) -> Result<(), CorruptFrameError> {
        let result = self.codecs.decode_frame(&mut self.encoder.contexts, frame, out);
        self.update_memory_charge();
        result
    }

    fn try_compress_value(
        &mut self,
        raw: &[u8],
        frame: &mut Vec<u8>,
        dictionary_usage: DictionaryUsage,
    ) -> bool {
        match raw.len() {
            MIN_RAW_BYTES..=MAX_RAW_BYTES if has_high_entropy(raw) => {
                self.try_compress_high_entropy_value(raw, frame, dictionary_usage)
            }
            MIN_RAW_BYTES..=MAX_RAW_BYTES => self.encode_value(raw, frame, dictionary_usage),
            _ => false,
        }
    }

    fn try_compress_high_entropy_value(
        &mut self,
        raw: &[u8],
        frame: &mut Vec<u8>,
        dictionary_usage: DictionaryUsage,
    ) -> bool {
        if !self.high_entropy_backoff.allows_attempt() {
            return false;
        }
        let is_compressed = self.encode_value(raw, frame, dictionary_usage);
        self.high_entropy_backoff.record_attempt(is_compressed);
        is_compressed
    }

    fn encode_value(&mut self, raw: &[u8], frame: &mut Vec<u8>, dictionary_usage: DictionaryUsage) -> bool {
        let Some(plain_encoding) = self.codecs.get_plain_encoding() else { return false };
        let is_compressed =
            self.codecs.timers.get_local_stripe().compression.measure_operation(raw.len(), || {
                if dictionary_usage != DictionaryUsage::Ignore && self.codecs.mode() == CompressionMode::Auto
                {
                    self.encoder.encode_by_class(&self.codecs.registry, raw, frame, dictionary_usage)
                } else {
                    self.encoder.contexts.encode_frame(plain_encoding, raw, frame)
                }
            });
        self.update_memory_charge();
        is_compressed
    }

    fn update_memory_charge(&mut self) {
        let memory_bytes = self.encoder.contexts.get_memory_bytes();
        if memory_bytes != self.charge.size_bytes() {
            // A resized context frees its old buffers, which the allocator retains temporarily, so report them as freed.
            self.charge.set_size(0);
            self.charge.set_size(memory_bytes);
        }
    }
}

impl ValueEncoder {
    fn encode_by_class(
        &mut self,
        registry: &DictionaryRegistry,
        raw: &[u8],
        frame: &mut Vec<u8>,
        dictionary_usage: DictionaryUsage,
    ) -> bool {
        let snapshot = registry.load_snapshot();
        let class = snapshot.classify_value(raw);
        let is_short_and_unclassified = raw.len() < SHORT_VALUE_BYTES && class.encoder_dictionary.is_none();
        let mut is_compressed = false;
        if !is_short_and_unclassified || self.unclassified_backoff.allows_attempt() {
            let dictionary = snapshot.select_dictionary(class);
            // Retaining fails if the dictionary was retired and freed after the snapshot was loaded.
            is_compressed = self.contexts.encode_frame(
                dictionary.map_or(FrameEncoding::Zstd, EncoderDictionary::as_encoding),
                raw,
                frame,
            ) && dictionary.is_none_or(EncoderDictionary::retain_dictionary);
            if is_short_and_unclassified {
                self.unclassified_backoff.record_attempt(is_compressed);
            }
        }
        if let DictionaryUsage::UseAndSample { key_hash } = dictionary_usage {
            snapshot.record_value(class, key_hash, raw, if is_compressed { frame.len() } else { raw.len() });
        }
        is_compressed
    }
}

/// Decompresses a `frame` from [`CodecContext::compress_block`] and appends it to `out`. Needs no [`CodecContext`].
pub fn decompress_block(frame: &[u8], out: &mut Vec<u8>) -> Result<(), CorruptFrameError> {
    let (header, payload) = FrameHeader::parse_header(frame)?;
    FormatContexts::default().decode_frame(header, payload, None, out)
}
