//! Compresses the entries of a [`PageDeque`] in place.
//!
//! Each entry's body is a frame of its own, so reading or replacing one entry never decodes another. A dictionary
//! supplies what the entries have in common. A *pass* visits the pages in steps of bounded cost, between which the
//! deque may be edited. A page that an edit moves behind the pass stays dirty until the next one.

use std::ops::Range;
use std::sync::Arc;

use super::{PageDeque, StoredEntry};
use crate::codec::{self, CodecContext, CompressionMode, FrameSet, SharedCodecState};
use crate::memory::KIB;
use crate::store::types::containers::footprint;
use crate::store::types::containers::packed::split_length_prefixed;
use crate::store::types::containers::page::EntryPage;

/// A shorter body, such as a UUID, saves too little for the cost that decoding adds to a lookup.
const MIN_COMPRESSED_BODY_BYTES: usize = 40;
/// The bytes that one pass submits to dictionary training. A dictionary needs samples from at least five keys, so one
/// collection must not fill a sampling window.
const MAX_SAMPLED_BYTES_PER_PASS: usize = 32 * KIB;
/// The cost of visiting a page or an entry without compressing it.
const VISIT_COST_BYTES: usize = 16;
/// A frame that is re-encoded may grow to this percentage, because that releases a retired dictionary.
const MAX_REENCODED_SIZE_PERCENT: usize = 110;

/// The state of a deque that has been compressed.
#[derive(Clone)]
pub(super) struct CompressionState {
    pub frames: FrameSet,
    /// The codec generation at the start of the latest pass.
    codec_generation: u32,
    pass: Option<Box<CompressionPass>>,
}

#[derive(Clone, Copy, Default)]
struct CompressionPass {
    page_index: usize,
    slot_index: usize,
    /// True if the codecs have changed since the previous pass, so that clean pages are visited too.
    is_outdated: bool,
    sampled_bytes: usize,
    initial_page_bytes: usize,
}

/// The inputs of one step of a pass.
pub struct EntryCompressor<'a> {
    pub codecs: &'a Arc<SharedCodecState>,
    pub codec_context: &'a mut CodecContext,
    pub frame_buffer: &'a mut Vec<u8>,
    /// The hash of the collection's key. All its entries count as one value when a dictionary is trained.
    pub key_hash: u64,
    /// The dictionaries whose frames must be replaced, even by larger ones or by raw bytes.
    pub retired_mask: u64,
}

/// The result of one step of a pass.
#[derive(Clone, Copy, Default)]
pub struct CompressionProgress {
    /// The cost of the step, in uncompressed bytes.
    pub scanned_bytes: usize,
    pub is_unfinished: bool,
    /// Once the pass has finished, the percentage of the pages' memory that it freed.
    pub saved_percent: usize,
}

impl CompressionState {
    pub fn get_heap_bytes(&self) -> usize {
        footprint::get_box_bytes::<Self>() + footprint::get_box_bytes::<(u8, usize)>()
    }
}

impl PageDeque {
    /// Returns the frames of the compressed entries, or `None` if no pass has run.
    #[inline]
    pub fn get_frames(&self) -> Option<&FrameSet> {
        self.compression.as_ref().map(|state| &state.frames)
    }

    /// Returns the bytes of the compressible entries that were written since the latest pass started.
    #[inline]
    pub fn pending_bytes(&self) -> usize {
        self.pending_bytes as usize
    }

    /// Returns true if [`compress_entries`](Self::compress_entries) has work to do.
    pub fn needs_compression(&self, codecs: &SharedCodecState, retired_mask: u64) -> bool {
        let has_new_work = self.pending_bytes > 0
            || self.compression.as_ref().is_some_and(|state| {
                state.pass.is_some() || state.codec_generation != codecs.get_generation()
            });
        has_new_work && codecs.mode() != CompressionMode::None || self.has_frames_in_mask(retired_mask)
    }

    /// Starts or continues a pass, and stops after about `max_scan_bytes` uncompressed bytes.
    pub fn compress_entries(
        &mut self,
        compressor: &mut EntryCompressor,
        max_scan_bytes: usize,
    ) -> CompressionProgress {
        let mut pass = self.take_or_start_pass(compressor.codecs);
        let visits_clean_pages = pass.is_outdated || self.has_frames_in_mask(compressor.retired_mask);
        let mut scanned_bytes = 0;
        while scanned_bytes < max_scan_bytes
            && let Some(page) = self.pages.get_mut(pass.page_index)
        {
            scanned_bytes += VISIT_COST_BYTES;
            if pass.slot_index == 0 && !std::mem::take(&mut page.is_dirty) && !visits_clean_pages {
                pass.page_index += 1;
                continue;
            }
            if !visits_clean_pages {
                pass.slot_index += page.count_leading_frames(pass.slot_index);
            }
            if pass.slot_index < page.len() {
                scanned_bytes += self.compress_entry(compressor, &mut pass);
                pass.slot_index += 1;
            } else {
                self.edit_page(pass.page_index, EntryPage::shrink_to_fit);
                (pass.page_index, pass.slot_index) = (pass.page_index + 1, 0);
            }
        }
        let is_unfinished = pass.page_index < self.pages.len();
        self.get_or_create_state(compressor.codecs).pass = is_unfinished.then(|| Box::new(pass));
        let saved_bytes =
            if is_unfinished { 0 } else { pass.initial_page_bytes.saturating_sub(self.page_bytes) };
        CompressionProgress {
            scanned_bytes,
            is_unfinished,
            saved_percent: 100 * saved_bytes / pass.initial_page_bytes.max(1),
        }
    }

    /// Returns the body of the entry at `index` if it is compressed.
    pub fn get_frame(&self, index: usize) -> Option<&[u8]> {
        let (page_index, slot_index) = self.locate_entry(index);
        let body = self.get_body(page_index, slot_index);
        body.is_compressed().then(|| body.as_stored_bytes())
    }

    /// Replaces the body of the last entry with its `frame`, and takes ownership of the dictionary reference.
    pub fn set_last_frame(&mut self, codecs: &Arc<SharedCodecState>, frame: &[u8]) {
        self.get_or_create_state(codecs);
        let (page_index, slot_index) = self.locate_entry(self.len - 1);
        self.replace_body(page_index, slot_index, frame, true);
    }

    /// Frees the spare capacity of the pages from the one that holds entry `start_index`, if that exists.
    pub fn shrink_pages_from(&mut self, start_index: usize) {
        if start_index < self.len {
            for page_index in self.locate_entry(start_index).0..self.pages.len() {
                self.edit_page(page_index, EntryPage::shrink_to_fit);
            }
        }
    }

    /// Stores every entry uncompressed.
    pub fn decompress_entries(&mut self) {
        for page_index in 0..self.pages.len() {
            for slot_index in 0..self.pages[page_index].len() {
                let body = self.get_body(page_index, slot_index);
                if body.is_compressed() {
                    let raw_body = body.decode().into_owned();
                    self.replace_body(page_index, slot_index, &raw_body, false);
                    self.mark_entry_pending(page_index, raw_body.len());
                }
            }
        }
        self.compression = None;
    }

    /// Releases the frames in `slot_indexes` of a page, before those entries are removed or replaced.
    #[inline]
    pub(super) fn release_frames(&mut self, page_index: usize, slot_indexes: Range<usize>) {
        let Some(state) = &mut self.compression else { return };
        for (entry, _) in self.pages[page_index].iter_range(slot_indexes).filter(|(_, is_frame)| *is_frame) {
            state.frames.release_frame(split_entry(entry, self.has_prefixes).1);
        }
    }

    /// Records that a raw entry of `entry_bytes` was written to a page.
    #[inline]
    pub(super) fn mark_entry_pending(&mut self, page_index: usize, entry_bytes: usize) {
        if (MIN_COMPRESSED_BODY_BYTES..=2 * codec::MAX_RAW_BYTES).contains(&entry_bytes) {
            self.pages[page_index].is_dirty = true;
            self.pending_bytes = self.pending_bytes.saturating_add(entry_bytes as u32);
        }
    }

    /// Returns true if a frame references a dictionary in `dictionary_mask`.
    pub fn has_frames_in_mask(&self, dictionary_mask: u64) -> bool {
        self.get_frames().is_some_and(|frames| frames.get_dictionary_mask() & dictionary_mask != 0)
    }

    fn get_or_create_state(&mut self, codecs: &Arc<SharedCodecState>) -> &mut CompressionState {
        self.compression.get_or_insert_with(|| {
            let codec_generation = codecs.get_generation();
            Box::new(CompressionState { frames: FrameSet::new(codecs), codec_generation, pass: None })
        })
    }

    fn take_or_start_pass(&mut self, codecs: &Arc<SharedCodecState>) -> CompressionPass {
        let state = self.get_or_create_state(codecs);
        if let Some(pass) = state.pass.take() {
            return *pass;
        }
        let codec_generation = codecs.get_generation();
        let is_outdated =
            std::mem::replace(&mut state.codec_generation, codec_generation) != codec_generation;
        self.pending_bytes = 0;
        CompressionPass { is_outdated, initial_page_bytes: self.page_bytes, ..CompressionPass::default() }
    }

    /// Compresses or re-encodes the entry that `pass` has reached. Returns the uncompressed bytes processed.
    fn compress_entry(&mut self, compressor: &mut EntryCompressor, pass: &mut CompressionPass) -> usize {
        let EntryCompressor { codecs, codec_context, frame_buffer, key_hash, retired_mask } = compressor;
        let (page_index, slot_index) = (pass.page_index, pass.slot_index);
        let body = self.get_body(page_index, slot_index);
        let (stored_bytes, raw_len) = (body.as_stored_bytes(), body.len());
        if !body.is_compressed() {
            if !(MIN_COMPRESSED_BODY_BYTES..=codec::MAX_RAW_BYTES).contains(&raw_len) {
                return 0;
            }
            let is_compressed = if pass.sampled_bytes < MAX_SAMPLED_BYTES_PER_PASS {
                pass.sampled_bytes += raw_len;
                codec_context.compress_value(*key_hash, stored_bytes, frame_buffer)
            } else {
                codec_context.recompress_value(stored_bytes, frame_buffer)
            };
            if is_compressed {
                self.replace_body(page_index, slot_index, frame_buffer, true);
            }
            return raw_len;
        }
        let is_retired = codec::get_dictionary_mask(stored_bytes) & *retired_mask != 0;
        if !(is_retired || pass.is_outdated && codecs.should_recompress_frame(stored_bytes)) {
            return 0;
        }
        let max_frame_bytes = stored_bytes.len() * MAX_REENCODED_SIZE_PERCENT / 100;
        let raw_body = body.decode().into_owned();
        match codec_context.recompress_value(&raw_body, frame_buffer) {
            true if is_retired || frame_buffer.len() <= max_frame_bytes => {
                self.replace_body(page_index, slot_index, frame_buffer, true)
            }
            true => codecs.release_frame(frame_buffer),
            false if is_retired => self.replace_body(page_index, slot_index, &raw_body, false),
            false => {}
        }
        raw_len
    }

    fn get_body(&self, page_index: usize, slot_index: usize) -> StoredEntry<'_> {
        let (entry, is_frame) = self.pages[page_index].get(slot_index);
        self.wrap_entry((split_entry(entry, self.has_prefixes).1, is_frame))
    }

    /// Replaces the body of an entry. If `is_frame`, the deque takes ownership of its dictionary reference.
    fn replace_body(&mut self, page_index: usize, slot_index: usize, body: &[u8], is_frame: bool) {
        self.release_frames(page_index, slot_index..slot_index + 1);
        if is_frame {
            self.compression
                .as_mut()
                .expect("the state exists before a frame is added")
                .frames
                .add_frame(body);
        }
        let header = split_entry(self.pages[page_index].get(slot_index).0, self.has_prefixes).0.to_vec();
        self.edit_page(page_index, |page| {
            page.replace(slot_index, &[&header, body]);
            page.set_frame_flag(slot_index, is_frame);
        });
    }
}

/// Splits `entry` into its encoded prefix, if `has_prefix`, and its body.
#[inline]
fn split_entry(entry: &[u8], has_prefix: bool) -> (&[u8], &[u8]) {
    let body = if has_prefix { split_length_prefixed(entry).unwrap_or_default().1 } else { entry };
    entry.split_at(entry.len() - body.len())
}
