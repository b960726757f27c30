//! The frames of one value that is compressed in pieces, such as the elements of a collection.

use std::cell::RefCell;
use std::sync::Arc;

use super::SharedCodecState;
use super::formats::FormatContexts;
use super::formats::zstd::DECODING_PADDING_BYTES;
use super::frame::{get_dictionary_slot, read_raw_len};

thread_local! {
    /// A shared value is also read by threads that hold no [`CodecContext`](super::CodecContext), such as the saver.
    static DECODER_CONTEXTS: RefCell<FormatContexts> = RefCell::default();
}

/// Owns the dictionary references of frames that its owner stores, and counts their sizes.
pub struct FrameSet {
    codecs: Arc<SharedCodecState>,
    /// Each dictionary slot in use, and the number of frames that reference it.
    reference_counts: Vec<(u8, usize)>,
    raw_bytes: usize,
    frame_bytes: usize,
}

impl FrameSet {
    pub fn new(codecs: &Arc<SharedCodecState>) -> Self {
        Self { codecs: Arc::clone(codecs), reference_counts: Vec::new(), raw_bytes: 0, frame_bytes: 0 }
    }

    /// Returns the total uncompressed length of the frames.
    #[inline]
    pub fn raw_bytes(&self) -> usize {
        self.raw_bytes
    }

    #[inline]
    pub fn get_saved_bytes(&self) -> usize {
        self.raw_bytes.saturating_sub(self.frame_bytes)
    }

    /// Returns a [slot mask](super::get_dictionary_mask) of the dictionaries that the frames reference.
    pub fn get_dictionary_mask(&self) -> u64 {
        self.reference_counts.iter().map(|(slot, _)| 1 << slot).sum()
    }

    /// Adds `frame`, and takes ownership of its dictionary reference.
    pub fn add_frame(&mut self, frame: &[u8]) {
        self.raw_bytes += read_raw_len(frame);
        self.frame_bytes += frame.len();
        let Some(slot) = get_dictionary_slot(frame) else { return };
        match self.reference_counts.iter_mut().find(|(other_slot, _)| *other_slot == slot) {
            Some((_, frame_count)) => *frame_count += 1,
            None => {
                self.reference_counts.reserve_exact(1);
                self.reference_counts.push((slot, 1));
            }
        }
    }

    /// Removes a `frame` that was added, and releases its dictionary reference.
    pub fn release_frame(&mut self, frame: &[u8]) {
        self.raw_bytes -= read_raw_len(frame);
        self.frame_bytes -= frame.len();
        let Some(slot) = get_dictionary_slot(frame) else { return };
        self.reference_counts.retain_mut(|(other_slot, frame_count)| {
            *frame_count -= usize::from(*other_slot == slot);
            *frame_count > 0
        });
        self.codecs.registry.release_dictionary(slot, 1);
    }

    /// Decompresses a `frame` that was added.
    pub fn decode_frame(&self, frame: &[u8]) -> Vec<u8> {
        let mut raw_value = Vec::with_capacity(read_raw_len(frame) + DECODING_PADDING_BYTES);
        DECODER_CONTEXTS
            .with_borrow_mut(|contexts| self.codecs.decode_frame(contexts, frame, &mut raw_value))
            .expect("a stored frame is valid");
        raw_value
    }
}

impl Clone for FrameSet {
    fn clone(&self) -> Self {
        for &(slot, frame_count) in &self.reference_counts {
            self.codecs.registry.retain_dictionary(slot, frame_count);
        }
        Self { codecs: Arc::clone(&self.codecs), reference_counts: self.reference_counts.clone(), ..*self }
    }
}

impl Drop for FrameSet {
    fn drop(&mut self) {
        for &(slot, frame_count) in &self.reference_counts {
            self.codecs.registry.release_dictionary(slot, frame_count);
        }
    }
}
