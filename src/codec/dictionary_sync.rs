//! Transfers frames to another process. A frame refers to its dictionary by slot, so the dictionary is sent before
//! the frame, and the receiver rewrites the frame's header with its local slot.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use super::dictionary::DecoderDictionary;
use super::formats::FormatContexts;
use super::formats::zstd::DecodingTables;
use super::frame::{CompressionMethod, DICTIONARY_SLOT_COUNT, FrameHeader};
use super::{CorruptFrameError, MAX_RAW_BYTES, SharedCodecState};

/// The dictionary most recently sent for each slot on one stream.
pub struct SentDictionaries([Weak<DecoderDictionary>; DICTIONARY_SLOT_COUNT]);

impl Default for SentDictionaries {
    fn default() -> Self {
        Self([const { Weak::new() }; DICTIONARY_SLOT_COUNT])
    }
}

impl SentDictionaries {
    /// Calls `send` with the slot and serialized form of each dictionary in `dictionary_mask` that was not sent yet.
    /// Stored frames must reference those dictionaries.
    pub fn send_new_dictionaries(
        &mut self,
        codecs: &SharedCodecState,
        mut dictionary_mask: u64,
        mut send: impl FnMut(u8, &[u8]),
    ) {
        while dictionary_mask != 0 {
            self.send_dictionary_if_needed(codecs, dictionary_mask.trailing_zeros() as u8, &mut send);
            dictionary_mask &= dictionary_mask - 1;
        }
    }

    fn send_dictionary_if_needed(
        &mut self,
        codecs: &SharedCodecState,
        slot: u8,
        send: impl FnOnce(u8, &[u8]),
    ) {
        let sent_dictionary = &mut self.0[usize::from(slot)];
        // A referenced dictionary is still in its slot, so the registry lookup can be skipped.
        if sent_dictionary.upgrade().is_none_or(|dictionary| dictionary.ref_count.is_zero())
            && let Some(dictionary) = codecs.registry.load_snapshot().get_dictionary(slot)
        {
            *sent_dictionary = Arc::downgrade(dictionary);
            let mean_value_len = (dictionary.mean_value_len as u32).to_le_bytes();
            send(slot, &[&mean_value_len, dictionary.tables.dictionary()].concat());
        }
    }
}

/// The dictionaries received on one stream, indexed by the sender's slots.
pub struct ReceivedDictionaries {
    codecs: Arc<SharedCodecState>,
    /// Each dictionary with its local slot, if one was free. In that case this stream holds one reference to it.
    slots: [Option<(Arc<DecoderDictionary>, Option<u8>)>; DICTIONARY_SLOT_COUNT],
    contexts: FormatContexts,
}

impl ReceivedDictionaries {
    pub fn new(codecs: &Arc<SharedCodecState>) -> Self {
        Self {
            codecs: Arc::clone(codecs),
            slots: [const { None }; DICTIONARY_SLOT_COUNT],
            contexts: FormatContexts::default(),
        }
    }

    pub fn codecs(&self) -> &Arc<SharedCodecState> {
        &self.codecs
    }

    pub fn receive_dictionary(&mut self, slot: u8, bytes: &[u8]) -> Result<(), CorruptFrameError> {
        let (mean_value_len, bytes) = bytes.split_first_chunk().ok_or(CorruptFrameError)?;
        let mean_value_len = (u32::from_le_bytes(*mean_value_len) as usize).min(MAX_RAW_BYTES);
        let tables = DecodingTables::new(bytes.into())
            .filter(|_| usize::from(slot) < DICTIONARY_SLOT_COUNT)
            .ok_or(CorruptFrameError)?;
        self.release_slot(slot.into());
        let dictionary = DecoderDictionary::from_received_tables(tables, mean_value_len, &self.codecs.budget);
        self.slots[usize::from(slot)] = Some(match self.codecs.registry.register_dictionary(&dictionary) {
            Some((local_slot, registered_dictionary)) => {
                registered_dictionary.import_stream_count.fetch_add(1, Relaxed);
                (registered_dictionary, Some(local_slot))
            }
            None => (dictionary, None),
        });
        Ok(())
    }

    /// Decodes the sender's `frame` into `raw_value`, replacing its content.
    pub fn decode_frame(&mut self, frame: &[u8], raw_value: &mut Vec<u8>) -> Result<(), CorruptFrameError> {
        let (header, payload) = FrameHeader::parse_header(frame)?;
        let dictionary = match header.method {
            CompressionMethod::Dictionary(slot) => self.slots[usize::from(slot)].as_ref(),
            _ => None,
        };
        raw_value.clear();
        self.contexts.decode_frame(
            header,
            payload,
            dictionary.map(|(dictionary, _)| &dictionary.tables),
            raw_value,
        )
    }

    /// Copies `frame` into `local_frame` with its dictionary's local slot. Returns false if there is no such slot.
    /// The caller must eventually [release](SharedCodecState::release_frame) `local_frame`.
    pub fn remap_frame(&self, frame: &[u8], local_frame: &mut Vec<u8>) -> bool {
        let Ok((mut header, payload)) = FrameHeader::parse_header(frame) else { return false };
        if let CompressionMethod::Dictionary(slot) = &mut header.method {
            let Some((dictionary, Some(local_slot))) = &self.slots[usize::from(*slot)] else { return false };
            dictionary.ref_count.increment_count();
            *slot = *local_slot;
        }
        header.write_header(local_frame);
        local_frame.extend_from_slice(payload);
        true
    }

    fn release_slot(&mut self, slot: usize) {
        if let Some((dictionary, Some(local_slot))) = self.slots[slot].take() {
            dictionary.import_stream_count.fetch_sub(1, Relaxed);
            self.codecs.registry.release_dictionary(local_slot, 1);
        }
    }
}

impl Drop for ReceivedDictionaries {
    fn drop(&mut self) {
        for slot in 0..DICTIONARY_SLOT_COUNT {
            self.release_slot(slot);
        }
    }
}
