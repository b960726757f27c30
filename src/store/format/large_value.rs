//! Encodes a large value as parts of bounded size, and decodes it.
//!
//! A string's parts are its blocks. A collection is one byte sequence that is split at arbitrary offsets, because a
//! single element can exceed a part. An element has one to three length-prefixed fields: a member; a member and its
//! score; or a hash field, its value and its expiry time, which may be empty. In compressed parts, each element
//! starts with one more field, which is empty or holds the frame of its member or value. That field is then left empty.
//!
//! Elements are written in scan order, so a cursor stays valid after the value is demoted and promoted.

use std::sync::Arc;

use super::CorruptDataError;
use super::chunk_entry::{ChunkEntry, EntryType};
use crate::codec::{FrameSet, ReceivedDictionaries};
use crate::memory::{MemoryBudget, MemoryCategory, MemoryCharge};
use crate::store::MonotonicClock;
use crate::store::types::blob::{BLOB_BLOCK_BYTES, Blob};
use crate::store::types::stream::{StreamCursor, StreamDecoder};
use crate::store::types::{
    Collection, Hash, LargeEncoding, List, PageDeque, SequenceEnd, Set, SortedSet, StoredEntry,
    encode_length_prefix, split_length_prefixed,
};
use crate::store::value::{HeapValue, ValueType};

/// Encodes a large value one part at a time.
pub struct LargeValueEncoder {
    pub value: HeapValue,
    /// The index of the next block or element.
    next_index: usize,
    /// The number of bytes of the next element that earlier parts contain.
    element_offset: usize,
    /// Replaces `next_index` for a stream, whose elements have no indexes.
    stream_cursor: StreamCursor,
    /// True if compressed elements are written as frames.
    has_frames: bool,
}

impl LargeValueEncoder {
    /// Creates an encoder that decompresses elements, so that its parts need no dictionary.
    pub fn new(value: HeapValue) -> Self {
        Self {
            value,
            next_index: 0,
            element_offset: 0,
            stream_cursor: StreamCursor::default(),
            has_frames: false,
        }
    }

    /// Creates an encoder that leaves elements compressed. Their [dictionaries](Self::get_dictionary_mask) must precede
    /// its parts.
    pub fn with_frames(value: HeapValue) -> Self {
        let has_frames = value.get_frames().is_some_and(|frames| frames.raw_bytes() > 0);
        Self { has_frames, ..Self::new(value) }
    }

    pub fn get_dictionary_mask(&self) -> u64 {
        self.value.get_frames().map_or(0, FrameSet::get_dictionary_mask)
    }

    /// Appends the next part to `output`, and the end marker after the last part. Returns true if more parts follow.
    pub fn write_next_part(&mut self, clock: &MonotonicClock, output: &mut Vec<u8>) -> bool {
        let has_more_parts = if let HeapValue::String(blob) = &self.value {
            if let Some((stored_block, is_compressed)) = blob.get_stored_block(self.next_index) {
                ChunkEntry::new(
                    if is_compressed { EntryType::CompressedPart } else { EntryType::Part },
                    &[],
                    stored_block,
                )
                .write_entry(output);
            }
            self.next_index += 1;
            blob.get_stored_block(self.next_index).is_some()
        } else {
            let mut part = Vec::new();
            while part.len() < BLOB_BLOCK_BYTES {
                let (written_bytes, start_offset) = (self.element_offset, part.len());
                let Some(is_complete) = self.append_next_element(clock, &mut part) else { break };
                self.element_offset = if is_complete { 0 } else { written_bytes + part.len() - start_offset };
            }
            let entry_type = if self.has_frames { EntryType::CompressedPart } else { EntryType::Part };
            ChunkEntry::new(entry_type, &[], &part).write_entry(output);
            part.len() == BLOB_BLOCK_BYTES
        };
        if !has_more_parts {
            ChunkEntry::new(EntryType::LargeValueEnd, &[], &[]).write_entry(output);
        }
        has_more_parts
    }

    /// Appends the rest of the next element to `part`. Returns true if it fitted, or `None` after the last element.
    fn append_next_element(&mut self, clock: &MonotonicClock, part: &mut Vec<u8>) -> Option<bool> {
        let (has_frames, written_bytes) = (self.has_frames, self.element_offset);
        let mut append_fields = |frame: Option<&[u8]>, fields: &[&[u8]]| {
            let frame_field = has_frames.then(|| frame.unwrap_or_default());
            append_element(frame_field.iter().chain(fields).copied(), written_bytes, part)
        };
        let end_index = match &self.value {
            HeapValue::Stream(stream) => {
                return self.stream_cursor.visit_element(stream, |numbers: &[u8], bytes: StoredEntry| {
                    if has_frames && bytes.is_compressed() {
                        append_fields(Some(bytes.as_stored_bytes()), &[numbers, &[]])
                    } else {
                        append_fields(None, &[numbers, &bytes.decode()])
                    }
                });
            }
            HeapValue::SortedSet(set) => set.count_scan_positions(),
            value => value.count_elements(),
        };
        if self.next_index >= end_index {
            return None;
        }
        let frame =
            self.value.as_pages().filter(|_| has_frames).and_then(|pages| pages.get_frame(self.next_index));
        let is_complete = visit_element(&self.value, self.next_index, frame.is_some(), clock, |fields| {
            append_fields(frame, fields)
        });
        self.next_index += usize::from(is_complete);
        Some(is_complete)
    }
}

/// Calls `visit` with the fields of an element. If `omits_body`, its member or value is empty.
fn visit_element(
    value: &HeapValue,
    element_index: usize,
    omits_body: bool,
    clock: &MonotonicClock,
    visit: impl FnOnce(&[&[u8]]) -> bool,
) -> bool {
    match value {
        HeapValue::String(_) | HeapValue::Stream(_) => {
            unreachable!("strings and streams have no indexed elements")
        }
        HeapValue::List(_) | HeapValue::Set(_) if omits_body => visit(&[&[]]),
        HeapValue::SortedSet(set) if omits_body => {
            visit(&[&[], &set.get_score_at_scan_position(element_index).to_le_bytes()])
        }
        HeapValue::List(list) => visit(&[&list.get(element_index)]),
        HeapValue::Set(set) => visit(&[&set.get_element(element_index)]),
        HeapValue::SortedSet(set) => set
            .get_at_scan_position(element_index)
            .is_none_or(|(member, score)| visit(&[&member, &score.to_le_bytes()])),
        HeapValue::Hash(hash) => {
            let (field, value) = hash.get_element(element_index);
            let field_expiry =
                hash.get_field_expiry(field).map(|field_expiry| clock.to_unix_ms(field_expiry).to_le_bytes());
            let value = if omits_body { Default::default() } else { value.decode() };
            visit(&[field, &value, field_expiry.as_ref().map_or(&[], |bytes| bytes)])
        }
    }
}

/// Appends an element to `part`, omitting its first `skip_bytes`. Returns true if the remainder fitted.
fn append_element<'a>(
    mut fields: impl Iterator<Item = &'a [u8]>,
    mut skip_bytes: usize,
    part: &mut Vec<u8>,
) -> bool {
    fields.all(|field| {
        [&encode_length_prefix(field.len())[..], field].into_iter().all(|bytes| {
            let rest = bytes.get(skip_bytes..).unwrap_or_default();
            skip_bytes = skip_bytes.saturating_sub(bytes.len());
            let copy_bytes = rest.len().min(BLOB_BLOCK_BYTES - part.len());
            part.extend_from_slice(&rest[..copy_bytes]);
            copy_bytes == rest.len()
        })
    })
}

/// Builds a large value from its parts.
pub struct LargeValueDecoder {
    value: PartialValue,
    /// The start of an element that continues in the next part.
    partial_element: Vec<u8>,
    /// The memory of a collection. A blob holds its own charge.
    charge: MemoryCharge,
}

enum PartialValue {
    String(Blob),
    List(List<'static>),
    Set(Set<'static>),
    SortedSet(SortedSet<'static>),
    Hash(Hash<'static>),
    Stream(StreamDecoder),
}

impl LargeValueDecoder {
    pub fn new(value_type: ValueType, budget: &Arc<MemoryBudget>) -> Self {
        let value = match value_type {
            ValueType::String => PartialValue::String(Blob::new(budget, &[])),
            ValueType::List => PartialValue::List(List::default()),
            ValueType::Set => PartialValue::Set(Set::with_large_encoding()),
            ValueType::SortedSet => PartialValue::SortedSet(SortedSet::with_large_encoding()),
            ValueType::Hash => PartialValue::Hash(Hash::default()),
            ValueType::Stream => PartialValue::Stream(StreamDecoder::default()),
        };
        Self {
            value,
            partial_element: Vec::new(),
            charge: budget.charge_bytes(MemoryCategory::HeapObjects, 0),
        }
    }

    /// Restores the [version](Blob::version) of a string.
    pub fn set_blob_version(&mut self, version: u64) {
        if let PartialValue::String(blob) = &mut self.value {
            blob.set_version(version);
        }
    }

    /// Returns an estimate of the memory that adding `part` allocates.
    pub fn estimate_part_bytes(&self, part: &ChunkEntry) -> usize {
        2 * (part.payload.len() + self.partial_element.len()) + self.get_heap_and_growth_bytes().1
    }

    /// Adds `part`. A collection's compressed part is malformed without `dictionaries`.
    pub fn add_part(
        &mut self,
        part: &ChunkEntry,
        clock: &MonotonicClock,
        dictionaries: Option<&mut ReceivedDictionaries>,
    ) -> Result<(), CorruptDataError> {
        match &mut self.value {
            PartialValue::String(blob) => {
                return Ok(blob.push_block(part.payload, part.entry_type == EntryType::CompressedPart)?);
            }
            _ => self.partial_element.extend_from_slice(part.payload),
        }
        let mut rest = &self.partial_element[..];
        if part.entry_type == EntryType::CompressedPart {
            self.value.decode_compressed_elements(
                &mut rest,
                clock,
                dictionaries.ok_or(CorruptDataError::Malformed)?,
            )?;
        } else {
            while self.value.decode_element(&mut rest, None, clock)? {}
        }
        self.partial_element.drain(..self.partial_element.len() - rest.len());
        self.charge.set_size(self.get_heap_and_growth_bytes().0 + self.partial_element.capacity());
        Ok(())
    }

    pub fn finish_value(self) -> Result<HeapValue, CorruptDataError> {
        self.finish_value_with_charge().map(|(value, _)| value)
    }

    pub fn finish_value_with_charge(self) -> Result<(HeapValue, MemoryCharge), CorruptDataError> {
        let value = match self.value {
            PartialValue::String(blob) => HeapValue::String(Arc::new(blob)),
            PartialValue::List(list) => HeapValue::List(Arc::new(list)),
            PartialValue::Set(set) => HeapValue::Set(Arc::new(set)),
            PartialValue::SortedSet(set) => HeapValue::SortedSet(Arc::new(set)),
            PartialValue::Hash(hash) => HeapValue::Hash(Arc::new(hash)),
            PartialValue::Stream(decoder) => HeapValue::Stream(Arc::new(decoder.stream)),
        };
        let is_complete = self.partial_element.is_empty()
            && (value.get_value_type() == ValueType::String || value.count_elements() > 0);
        if is_complete { Ok((value, self.charge)) } else { Err(CorruptDataError::Malformed) }
    }

    /// Returns a collection's heap size, and the bytes that inserting one more element may allocate.
    fn get_heap_and_growth_bytes(&self) -> (usize, usize) {
        fn measure_collection(collection: &Collection<impl LargeEncoding>) -> (usize, usize) {
            (collection.get_heap_bytes(), collection.estimate_growth_bytes(1))
        }
        match &self.value {
            PartialValue::String(_) => (0, 0),
            PartialValue::List(list) => measure_collection(list),
            PartialValue::Set(set) => measure_collection(set),
            PartialValue::SortedSet(set) => measure_collection(set),
            PartialValue::Hash(hash) => measure_collection(hash),
            PartialValue::Stream(decoder) => measure_collection(&decoder.stream),
        }
    }
}

impl PartialValue {
    /// Inserts the complete elements at the start of `bytes`, each with its frame field, and advances past them.
    fn decode_compressed_elements(
        &mut self,
        bytes: &mut &[u8],
        clock: &MonotonicClock,
        dictionaries: &mut ReceivedDictionaries,
    ) -> Result<(), CorruptDataError> {
        let (mut raw_body, mut local_frame) = (Vec::new(), Vec::new());
        let initial_entry_count = self.convert_to_pages().len();
        let mut rest = *bytes;
        while let Some([frame]) = read_fields(&mut rest) {
            let has_frame = !frame.is_empty();
            if has_frame {
                dictionaries.decode_frame(frame, &mut raw_body)?;
            }
            let entry_count = if has_frame { self.convert_to_pages().len() } else { 0 };
            if !self.decode_element(&mut rest, has_frame.then_some(&raw_body), clock)? {
                break;
            }
            *bytes = rest;
            let pages = self.convert_to_pages();
            if has_frame && pages.len() == entry_count {
                return Err(CorruptDataError::Malformed);
            }
            if has_frame && dictionaries.remap_frame(frame, &mut local_frame) {
                pages.set_last_frame(dictionaries.codecs(), &local_frame);
            }
        }
        self.convert_to_pages().shrink_pages_from(initial_entry_count);
        Ok(())
    }

    fn convert_to_pages(&mut self) -> &mut PageDeque {
        match self {
            Self::String(_) => unreachable!("strings are decoded as blocks, not elements"),
            Self::List(list) => list.convert_to_pages(),
            Self::Set(set) => set.convert_to_pages(),
            Self::SortedSet(set) => set.convert_to_pages(),
            Self::Hash(hash) => hash.convert_to_pages(),
            Self::Stream(decoder) => decoder.stream.convert_to_pages(),
        }
    }

    /// Inserts the element at the start of `bytes` and advances past it. Returns false if it is incomplete. A `body`
    /// replaces the element's member or value.
    fn decode_element(
        &mut self,
        bytes: &mut &[u8],
        body: Option<&[u8]>,
        clock: &MonotonicClock,
    ) -> Result<bool, CorruptDataError> {
        let to_array = |field: &[u8]| <[u8; 8]>::try_from(field).map_err(|_| CorruptDataError::Malformed);
        match self {
            Self::List(list) if let Some([element]) = read_fields(bytes) => {
                list.push(SequenceEnd::Back, body.unwrap_or(element))
            }
            Self::Set(set) if let Some([member]) = read_fields(bytes) => {
                set.rebuild_full_index();
                set.insert(body.unwrap_or(member));
            }
            Self::SortedSet(set) if let Some([member, score]) = read_fields(bytes) => {
                let score = Some(f64::from_le_bytes(to_array(score)?)).filter(|score| !score.is_nan());
                set.rebuild_full_index();
                set.insert(body.unwrap_or(member), score.ok_or(CorruptDataError::Malformed)?);
            }
            Self::Hash(hash) if let Some([field, value, expiry_bytes]) = read_fields(bytes) => {
                hash.rebuild_full_index();
                hash.insert(field, body.unwrap_or(value));
                if !expiry_bytes.is_empty() {
                    hash.set_field_expiry(
                        field,
                        clock.convert_from_unix_ms(i64::from_le_bytes(to_array(expiry_bytes)?)),
                    );
                }
            }
            Self::Stream(decoder) if let Some([numbers, element_bytes]) = read_fields(bytes) => {
                decoder
                    .add_element(numbers, body.unwrap_or(element_bytes))
                    .ok_or(CorruptDataError::Malformed)?;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }
}

fn read_fields<'a, const N: usize>(bytes: &mut &'a [u8]) -> Option<[&'a [u8]; N]> {
    let mut fields = [&[][..]; N];
    let mut rest = *bytes;
    for field in &mut fields {
        (*field, rest) = split_length_prefixed(rest)?;
    }
    *bytes = rest;
    Some(fields)
}
