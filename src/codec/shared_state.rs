//! The codec state that all threads share: the mode, the dictionaries and the counters.

use std::sync::Arc;
use std::sync::atomic::{AtomicU8, AtomicU32, Ordering::Relaxed};
use std::time::Duration;

use super::dictionary::{DictionaryRegistry, DictionaryTrainer};
use super::formats::{FormatContexts, FrameEncoding};
use super::frame::{CompressionMethod, DICTIONARY_SLOT_COUNT, FrameHeader, get_dictionary_slot};
use super::timer::{CodecTimers, OperationTimer};
use super::{CompressionMode, CorruptFrameError};
use crate::memory::MemoryBudget;
use crate::util::striped::StripedValue;

/// Statistics since startup, for `INFO compression`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct CompressionStats {
    /// Active dictionaries, plus retired ones that a stored value still references.
    pub dictionary_count: usize,
    /// The memory of those dictionaries, including their prepared tables.
    pub dictionary_bytes: usize,
    pub training_count: u64,
    /// The number of trainings whose candidate was installed.
    pub adopted_count: u64,
    pub compression_count: u64,
    pub decompression_count: u64,
    /// Extrapolated from a sample for small values; measured for every large value.
    pub compress_time: Duration,
    pub decompress_time: Duration,
    pub training_time: Duration,
}

pub struct SharedCodecState {
    pub(super) budget: Arc<MemoryBudget>,
    pub(super) registry: DictionaryRegistry,
    trainer: DictionaryTrainer,
    mode: AtomicU8,
    mode_change_count: AtomicU32,
    pub(super) timers: StripedValue<CodecTimers>,
}

impl SharedCodecState {
    pub fn new(mode: CompressionMode, budget: Arc<MemoryBudget>) -> Arc<Self> {
        Arc::new(Self {
            registry: DictionaryRegistry::new(Arc::clone(&budget)),
            trainer: DictionaryTrainer::default(),
            budget,
            mode: (mode as u8).into(),
            mode_change_count: 0.into(),
            timers: Default::default(),
        })
    }

    pub fn mode(&self) -> CompressionMode {
        CompressionMode::ALL[usize::from(self.mode.load(Relaxed))]
    }

    /// Sets the mode. Changing it retires all dictionaries.
    pub fn set_mode(&self, mode: CompressionMode) {
        if self.mode.swap(mode as u8, Relaxed) != mode as u8 {
            self.registry.retire_all_dictionaries();
            self.mode_change_count.fetch_add(1, Relaxed);
        }
    }

    /// Returns a counter that increments when a dictionary is adopted or the mode changes.
    pub fn get_generation(&self) -> u32 {
        self.mode_change_count.load(Relaxed).wrapping_add(self.trainer.adopted_count() as u32)
    }

    /// Releases the dictionary reference of `frame`. Must be called once for each frame from
    /// [`compress_value`](super::CodecContext::compress_value) when it is no longer stored.
    pub fn release_frame(&self, frame: &[u8]) {
        if let Some(slot) = get_dictionary_slot(frame) {
            self.registry.release_dictionary(slot, 1);
        }
    }

    /// Adds a dictionary reference for a copy of a stored `frame`. The copy must also be [released](Self::release_frame).
    pub fn retain_frame(&self, frame: &[u8]) {
        if let Some(slot) = get_dictionary_slot(frame) {
            self.registry.retain_dictionary(slot, 1);
        }
    }

    /// Returns true if recompressing `frame` might shrink it, release a retired dictionary or convert it to the
    /// current mode. Reads only the header.
    pub fn should_recompress_frame(&self, frame: &[u8]) -> bool {
        let Ok((FrameHeader { method, raw_len }, _)) = FrameHeader::parse_header(frame) else { return false };
        match (self.mode(), method) {
            (CompressionMode::Auto, CompressionMethod::Zstd) => {
                self.registry.load_snapshot().iter_encoder_dictionaries().next().is_some()
            }
            (CompressionMode::Auto, CompressionMethod::Dictionary(slot)) => {
                self.registry.load_snapshot().is_retired_or_poor_fit(slot, raw_len, frame.len())
            }
            _ => self.get_plain_encoding().is_none_or(|encoding| encoding.to_method() != method),
        }
    }

    /// Returns a [slot mask](super::get_dictionary_mask) of the retired dictionaries that should be freed.
    /// The caller should re-encode the values that still reference them.
    pub fn find_collectable_dictionaries(&self) -> u64 {
        self.registry.find_collectable_dictionaries()
    }

    /// Returns a [slot mask](super::get_dictionary_mask) of the dictionaries that may hold fragments of deleted values.
    pub fn get_legacy_dictionaries(&self) -> u64 {
        let snapshot = self.registry.load_snapshot();
        let is_legacy =
            |&slot: &u8| snapshot.get_dictionary(slot).is_some_and(|dictionary| dictionary.is_legacy());
        (0..DICTIONARY_SLOT_COUNT as u8).filter(is_legacy).map(|slot| 1 << slot).sum()
    }

    /// Returns true if a stored `frame` needs a dictionary that may hold fragments of deleted values.
    pub fn has_legacy_dictionary(&self, frame: &[u8]) -> bool {
        let Some(slot) = get_dictionary_slot(frame) else { return false };
        self.registry.load_snapshot().get_dictionary(slot).is_some_and(|dictionary| dictionary.is_legacy())
    }

    /// Counts a value that has a legacy dictionary as traffic, so that a replacement is trained. Without one, small
    /// values would be re-encoded to several times their size.
    pub fn sample_legacy_value(&self, key_hash: u64, raw_value: &[u8], frame_len: usize) {
        if self.mode() == CompressionMode::Auto {
            let snapshot = self.registry.load_snapshot();
            snapshot.record_value(snapshot.classify_value(raw_value), key_hash, raw_value, frame_len);
        }
    }

    /// Trains, evaluates, adopts and retires dictionaries when due, and is cheap otherwise. Call it frequently from
    /// a background thread. Returns true if it ran class discovery or training.
    ///
    /// `reserve_memory` receives the bytes that a training needs, and returns false to skip that training.
    pub fn train_dictionaries(&self, reserve_memory: &mut dyn FnMut(usize) -> bool) -> bool {
        self.mode() == CompressionMode::Auto && self.trainer.run_step(&self.registry, reserve_memory)
    }

    /// Discards the samples and retires every dictionary, including one that is still being trained.
    pub fn retire_all_dictionaries(&self) {
        self.registry.retire_all_dictionaries();
    }

    pub fn get_stats(&self) -> CompressionStats {
        let snapshot = self.registry.load_snapshot();
        let (compression_count, compress_time) =
            OperationTimer::sum_timers(self.timers.iter().map(|timers| &timers.compression));
        let (decompression_count, decompress_time) =
            OperationTimer::sum_timers(self.timers.iter().map(|timers| &timers.decompression));
        CompressionStats {
            dictionary_count: snapshot.iter_decoder_dictionaries().count(),
            dictionary_bytes: snapshot.get_memory_bytes(),
            training_count: self.trainer.training_count(),
            adopted_count: self.trainer.adopted_count(),
            compression_count,
            decompression_count,
            compress_time,
            decompress_time,
            training_time: self.trainer.get_cpu_time(),
        }
    }

    /// Decompresses `frame` with `contexts`, and appends the value to `output`.
    pub(super) fn decode_frame(
        &self,
        contexts: &mut FormatContexts,
        frame: &[u8],
        output: &mut Vec<u8>,
    ) -> Result<(), CorruptFrameError> {
        let (header, payload) = FrameHeader::parse_header(frame)?;
        self.timers.get_local_stripe().decompression.measure_operation(header.raw_len, || {
            let CompressionMethod::Dictionary(slot) = header.method else {
                return contexts.decode_frame(header, payload, None, output);
            };
            contexts.decode_frame(
                header,
                payload,
                self.registry.load_snapshot().get_decoding_tables(slot),
                output,
            )
        })
    }

    /// Returns the current mode's encoding without a dictionary, or `None` if compression is disabled.
    pub(super) fn get_plain_encoding(&self) -> Option<FrameEncoding<'static>> {
        match self.mode() {
            CompressionMode::None => None,
            CompressionMode::Snappy => Some(FrameEncoding::Snappy),
            CompressionMode::Gzip => Some(FrameEncoding::Gzip),
            CompressionMode::Zstd | CompressionMode::Auto => Some(FrameEncoding::Zstd),
        }
    }
}
