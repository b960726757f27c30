//! The stream type: entries in order of ID, and the consumer groups that read them.
//!
//! A packed stream is its [`StreamHeader`] followed by its entries. It converts to the large encoding when it outgrows
//! a record, or gets a group or an idempotent ID. Because the header counts as an element, a stream without entries is
//! not an empty [`Collection`], and keeps its key.

mod entry;
mod entry_log;
mod group;
mod id;
mod idempotency;
mod progress;
mod serialization;
#[cfg(test)]
mod tests;
mod trim;

use std::ops::{Bound, Range, RangeInclusive};
use std::sync::Arc;

use either::Either::{Left, Right};

pub use entry::{EntryFields, StreamEntry};
pub use group::{ConsumerGroup, ConsumerId, GroupPosition, PendingEntry};
pub use id::StreamId;
pub use idempotency::{IdempotencyLimits, IdempotencyTable};
pub(in crate::store) use serialization::{StreamCursor, StreamDecoder, is_valid_packed_stream};
pub use trim::{ApproximateTrim, ReferencePolicy, TrimOptions, TrimThreshold};

use super::containers::footprint;
use super::containers::packed::PackedEntries;
use super::containers::paged_map::PagedMap;
use super::encoding::{Collection, CollectionEncoding, LargeEncoding};
use super::{PageDeque, SequenceEnd};
use entry::{encode_entry, encode_varints, read_varints};
use entry_log::EntryLog;

const MAX_PACKED_ENTRIES: usize = 32;

pub type Stream<'a> = Collection<'a, LargeStream>;

/// The name of a group, a consumer or a producer, or an idempotent ID.
type SharedName = Arc<[u8]>;

/// What a stream remembers of entries that it may no longer have.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct StreamHeader {
    /// A new entry's ID must be greater.
    pub last_id: StreamId,
    /// The greatest ID that was deleted other than by trimming.
    pub max_deleted_id: StreamId,
    /// The number of entries ever added.
    pub added_count: u64,
}

#[derive(Clone, Default)]
pub struct LargeStream {
    header: StreamHeader,
    entries: EntryLog,
    groups: PagedMap<SharedName, ConsumerGroup>,
    /// The heap usage of the groups and their names.
    group_bytes: usize,
    idempotency: Option<Box<IdempotencyTable>>,
}

/// The entries of a range, whose number is known before they are read.
pub struct EntrySelection<'a>(SelectionSource<'a>);

enum SelectionSource<'a> {
    Packed(Vec<StreamEntry<'a>>),
    Large { log: &'a EntryLog, spans: Vec<Range<usize>>, start_side: SequenceEnd },
}

impl StreamHeader {
    fn to_numbers(self) -> [u64; 5] {
        let Self { last_id, max_deleted_id, added_count } = self;
        [last_id.time_ms, last_id.sequence, max_deleted_id.time_ms, max_deleted_id.sequence, added_count]
    }

    fn parse(mut bytes: &[u8]) -> Option<Self> {
        let [last_ms, last_sequence, deleted_ms, deleted_sequence, added_count] = read_varints(&mut bytes)?;
        Some(Self {
            last_id: StreamId::new(last_ms, last_sequence),
            max_deleted_id: StreamId::new(deleted_ms, deleted_sequence),
            added_count,
        })
    }

    fn from_packed(packed: &PackedEntries) -> Self {
        packed.iter().next().and_then(Self::parse).unwrap_or_default()
    }
}

impl LargeEncoding for LargeStream {
    const ENTRIES_PER_ELEMENT: usize = 1;

    fn from_packed(packed: &PackedEntries) -> Self {
        let mut stream = Self { header: StreamHeader::from_packed(packed), ..Self::default() };
        for (entry, entry_bytes) in iter_packed_entries(packed).zip(packed.iter().skip(1)) {
            stream.entries.push(entry.id, &[entry_bytes]);
        }
        stream
    }

    #[inline]
    fn len(&self) -> usize {
        1 + self.entries.len()
    }

    #[inline]
    fn get_heap_bytes(&self) -> usize {
        self.entries.get_heap_bytes()
            + self.groups.get_heap_bytes()
            + self.group_bytes
            + self.idempotency.as_ref().map_or(0, |table| table.get_heap_bytes())
    }

    fn estimate_growth_bytes(&self, _element_count: usize) -> usize {
        self.entries.estimate_growth_bytes()
    }

    #[inline]
    fn as_pages(&self) -> &PageDeque {
        &self.entries.pages
    }

    fn as_pages_mut(&mut self) -> &mut PageDeque {
        &mut self.entries.pages
    }
}

impl EntrySelection<'_> {
    pub fn count_entries(&self) -> usize {
        match &self.0 {
            SelectionSource::Packed(entries) => entries.len(),
            SelectionSource::Large { spans, .. } => spans.iter().map(Range::len).sum(),
        }
    }

    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = StreamEntry<'_>> {
        match &self.0 {
            SelectionSource::Packed(entries) => Left(entries.iter().copied()),
            SelectionSource::Large { log, spans, start_side } => {
                Right(spans.iter().flat_map(|span| start_side.iter_from_end(log.iter_span(span))))
            }
        }
    }
}

impl Stream<'_> {
    /// Returns false if the stream's key is absent.
    #[inline]
    pub fn exists(&self) -> bool {
        !self.is_empty()
    }

    #[inline]
    pub fn count_entries(&self) -> usize {
        self.len().saturating_sub(1)
    }

    pub fn count_pages(&self) -> usize {
        self.as_large().map_or(self.count_entries().min(1), |large| large.entries.count_pages())
    }

    #[inline]
    pub fn get_header(&self) -> StreamHeader {
        match &self.0 {
            CollectionEncoding::Packed(packed) => StreamHeader::from_packed(packed),
            CollectionEncoding::Large(large) => large.header,
        }
    }

    /// Replaces the header, which creates the stream if it does not exist. No entry may exceed its `last_id`.
    #[inline]
    pub fn set_header(&mut self, header: StreamHeader) {
        if let CollectionEncoding::Packed(packed) = &mut self.0 {
            let old_span = packed.find_span(0..packed.len().min(1));
            if packed.try_replace_span(old_span, &[&encode_varints(&header.to_numbers())], usize::MAX) {
                return;
            }
        }
        self.convert_to_large().header = header;
    }

    /// Returns the ID of the first entry, or `0-0` if there is none.
    #[inline]
    pub fn get_first_id(&self) -> StreamId {
        match &self.0 {
            CollectionEncoding::Packed(packed) => {
                iter_packed_entries(packed).next().map_or_default(|entry| entry.id)
            }
            CollectionEncoding::Large(large) => large.entries.first_id(),
        }
    }

    /// Returns the ID of the last entry, or `0-0` if there is none.
    #[inline]
    pub fn get_last_entry_id(&self) -> StreamId {
        match self.as_large() {
            Some(large) => large.entries.last_id(),
            None => self.get_last_entry().map_or_default(|entry| entry.id),
        }
    }

    pub fn get_last_entry(&self) -> Option<StreamEntry<'_>> {
        match &self.0 {
            CollectionEncoding::Packed(packed) => packed.iter().skip(1).last().and_then(StreamEntry::parse),
            CollectionEncoding::Large(large) => large.entries.get_last_entry(),
        }
    }

    pub fn find_entry(&self, id: StreamId) -> Option<StreamEntry<'_>> {
        match &self.0 {
            CollectionEncoding::Packed(packed) => iter_packed_entries(packed).find(|entry| entry.id == id),
            CollectionEncoding::Large(large) => large.entries.find_entry(id).map(|(_, entry)| entry),
        }
    }

    /// Selects up to `max_count` entries in `ids`, starting at the `start_side` of that range.
    pub fn select_entries(
        &self,
        ids: RangeInclusive<StreamId>,
        start_side: SequenceEnd,
        max_count: usize,
    ) -> EntrySelection<'_> {
        EntrySelection(match &self.0 {
            CollectionEncoding::Packed(packed) => {
                let mut entries = Vec::with_capacity(packed.len());
                let matching_entries = iter_packed_entries(packed).filter(|entry| ids.contains(&entry.id));
                if start_side == SequenceEnd::Front {
                    entries.extend(matching_entries.take(max_count));
                } else {
                    entries.extend(matching_entries);
                    entries.reverse();
                    entries.truncate(max_count);
                }
                SelectionSource::Packed(entries)
            }
            CollectionEncoding::Large(large) => {
                let spans = large.entries.select_spans(ids, start_side, max_count);
                SelectionSource::Large { log: &large.entries, spans, start_side }
            }
        })
    }

    /// Selects up to `max_count` entries whose IDs are greater than `id`.
    pub fn select_entries_after(&self, id: StreamId, max_count: usize) -> EntrySelection<'_> {
        let ids = id.get_successor().map_or(StreamId::MAX..=StreamId::MIN, |min_id| min_id..=StreamId::MAX);
        self.select_entries(ids, SequenceEnd::Front, max_count)
    }

    /// Appends an entry whose `strings` alternate field names and values. `id` must exceed the header's `last_id`.
    #[inline]
    pub fn append_entry<'s>(
        &mut self,
        id: StreamId,
        strings: impl ExactSizeIterator<Item = &'s [u8]> + Clone,
    ) {
        let header = self.get_header();
        self.set_header(StreamHeader {
            last_id: id,
            added_count: header.added_count.saturating_add(1),
            ..header
        });
        let entry_bytes = encode_entry(id, strings);
        if let CollectionEncoding::Packed(packed) = &mut self.0
            && packed.try_replace_span(packed.get_end_span(), &[&entry_bytes], 1 + MAX_PACKED_ENTRIES)
        {
            return;
        }
        self.convert_to_large().entries.push(id, &[&entry_bytes]);
    }

    /// Deletes the entry `id`, and records that in the header. Returns true if it existed.
    pub fn delete_entry(&mut self, id: StreamId) -> bool {
        let is_deleted = self.remove_entry(id);
        let header = self.get_header();
        if is_deleted && id > header.max_deleted_id {
            self.set_header(StreamHeader { max_deleted_id: id, ..header });
        }
        is_deleted
    }

    pub fn count_groups(&self) -> usize {
        self.as_large().map_or(0, |large| large.groups.len())
    }

    #[inline]
    pub fn get_group(&self, name: &[u8]) -> Option<&ConsumerGroup> {
        self.as_large()?.groups.get(name)
    }

    /// Iterates over the groups in order of name.
    pub fn iter_groups(&self) -> impl Iterator<Item = (&[u8], &ConsumerGroup)> {
        match self.as_large() {
            Some(large) => Left(large.groups.iter().map(|(name, group)| (&**name, group))),
            None => Right(std::iter::empty()),
        }
    }

    /// Adds the group `name`, and creates the stream if it does not exist. Returns false if the group exists.
    pub fn create_group(&mut self, name: &[u8], position: GroupPosition) -> bool {
        let is_new = self.get_group(name).is_none();
        if is_new {
            let large = self.convert_to_large();
            let mut group = ConsumerGroup::default();
            group.position = position;
            large.groups.insert(name.into(), group);
            large.group_bytes += get_name_bytes(name);
        }
        is_new
    }

    /// Removes the group `name`. Returns true if it existed.
    pub fn remove_group(&mut self, name: &[u8]) -> bool {
        let CollectionEncoding::Large(large) = &mut self.0 else { return false };
        let Some(group) = large.groups.remove(name) else { return false };
        large.group_bytes -= get_name_bytes(name) + group.get_heap_bytes();
        true
    }

    /// Calls `edit` with the group `name`, or returns `None` if it does not exist.
    #[inline]
    pub fn edit_group<T>(&mut self, name: &[u8], edit: impl FnOnce(&mut ConsumerGroup) -> T) -> Option<T> {
        let CollectionEncoding::Large(large) = &mut self.0 else { return None };
        let group = large.groups.get_mut(name)?;
        large.group_bytes -= group.get_heap_bytes();
        let result = edit(group);
        large.group_bytes += group.get_heap_bytes();
        Some(result)
    }

    /// Returns true if any group has yet to read or acknowledge the entry `id`.
    pub fn is_referenced(&self, id: StreamId) -> bool {
        self.iter_groups()
            .any(|(_, group)| group.position.last_delivered_id < id || group.get_pending(id).is_some())
    }

    /// Removes `id` from the pending entries of every group. Returns true if any had it.
    pub fn remove_references(&mut self, id: StreamId) -> bool {
        let mut previous_name: Option<SharedName> = None;
        while let Some(name) = self.as_large().and_then(|large| {
            let start_bound = previous_name.as_deref().map_or(Bound::Unbounded, Bound::Excluded);
            let mut groups = large.groups.iter_from::<[u8]>(start_bound);
            groups.find(|(_, group)| group.get_pending(id).is_some()).map(|(name, _)| name.clone())
        }) {
            self.edit_group(&name, |group| group.remove_pending(id));
            previous_name = Some(name);
        }
        previous_name.is_some()
    }

    pub fn get_idempotency_table(&self) -> Option<&IdempotencyTable> {
        self.as_large()?.idempotency.as_deref()
    }

    #[inline]
    pub fn get_idempotency_table_mut(&mut self) -> Option<&mut IdempotencyTable> {
        let CollectionEncoding::Large(large) = &mut self.0 else { return None };
        large.idempotency.as_deref_mut()
    }

    /// Replaces the idempotency table with an empty one, and creates the stream if it does not exist.
    pub fn reset_idempotency_table(&mut self, limits: IdempotencyLimits) {
        self.convert_to_large().idempotency = Some(Box::new(IdempotencyTable::new(limits)));
    }

    #[inline]
    fn as_large(&self) -> Option<&LargeStream> {
        if let CollectionEncoding::Large(large) = &self.0 { Some(large) } else { None }
    }

    fn remove_entry(&mut self, id: StreamId) -> bool {
        match &mut self.0 {
            CollectionEncoding::Packed(packed) => {
                let position = iter_packed_entries(packed).position(|entry| entry.id == id);
                position.map(|position| packed.remove(packed.find_span(1 + position..2 + position))).is_some()
            }
            CollectionEncoding::Large(large) => large.entries.remove(id),
        }
    }
}

#[inline]
fn iter_packed_entries<'p>(packed: &'p PackedEntries) -> impl Iterator<Item = StreamEntry<'p>> {
    packed.iter().skip(1).filter_map(StreamEntry::parse)
}

/// Returns the allocation size of a [`SharedName`], which includes two reference counts.
fn get_name_bytes(name: &[u8]) -> usize {
    footprint::round_to_size_class(2 * size_of::<usize>() + name.len())
}
