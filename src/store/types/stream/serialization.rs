//! Converts a large stream to a sequence of elements and back, and validates packed streams.
//!
//! An element has two fields: varints, of which the first is its type, and a byte string. The header is first, and a
//! group's consumers and pending entries follow the group. `docs/snapshot-format.md` has the layout.

use std::ops::Bound::{Excluded, Unbounded};

use super::entry::{encode_prefix, encode_varints, read_varints};
use super::idempotency::IdempotencyRecord;
use super::{
    EntryFields, GroupPosition, IdempotencyLimits, LargeStream, PendingEntry, SharedName, Stream,
    StreamEntry, StreamHeader, StreamId,
};
use crate::store::types::StoredEntry;

const HEADER: u64 = 0;
const ENTRY: u64 = 1;
const GROUP: u64 = 2;
const CONSUMER: u64 = 3;
const PENDING_ENTRY: u64 = 4;
const IDEMPOTENCY_LIMITS: u64 = 5;
const IDEMPOTENCY_RECORD: u64 = 6;

/// The next element to encode. Each variant holds the previous element of its type, or the least position or ID of the next.
#[derive(Clone, Default)]
pub struct StreamCursor(CursorPosition);

#[derive(Clone, Default)]
enum CursorPosition {
    #[default]
    Header,
    Entry(usize),
    Group(Option<SharedName>),
    Consumer(SharedName, Option<SharedName>),
    PendingEntry(SharedName, Option<StreamId>),
    IdempotencyLimits,
    IdempotencyRecord(Option<IdempotencyRecord>),
}

impl StreamCursor {
    /// Calls `visit` with the two fields of the next element of `stream`, and advances if it returns true. Returns its
    /// result, or `None` after the last element. `stream` must have the large encoding, and must not change.
    pub fn visit_element(
        &mut self,
        stream: &Stream,
        mut visit: impl FnMut(&[u8], StoredEntry) -> bool,
    ) -> Option<bool> {
        let large = stream.as_large()?;
        loop {
            let mut is_complete = None;
            let next_position = find_element(large, &self.0, |numbers, bytes| {
                is_complete = Some(visit(&encode_varints(numbers), bytes));
            })?;
            if is_complete != Some(false) {
                self.0 = next_position;
            }
            if is_complete.is_some() {
                return is_complete;
            }
        }
    }
}

/// Calls `emit_stored` with the element at `position`, if there is one, and returns the next position.
fn find_element(
    stream: &LargeStream,
    position: &CursorPosition,
    mut emit_stored: impl FnMut(&[u64], StoredEntry),
) -> Option<CursorPosition> {
    use CursorPosition as Position;
    let mut emit = |numbers: &[u64], bytes: &[u8]| emit_stored(numbers, bytes.into());
    Some(match position {
        Position::Header => {
            emit(&[&[HEADER], &stream.header.to_numbers()[..]].concat(), &[]);
            Position::Entry(0)
        }
        Position::Entry(min_position)
            if let Some((position, entry)) = stream.entries.find_entry_from(*min_position) =>
        {
            emit_stored(&[ENTRY, entry.id.time_ms, entry.id.sequence], entry.body);
            Position::Entry(position + 1)
        }
        Position::Entry(_) => Position::Group(None),
        Position::Group(previous_name) => {
            let start_bound = previous_name.as_deref().map_or(Unbounded, Excluded);
            let Some((name, group)) = stream.groups.iter_from::<[u8]>(start_bound).next() else {
                return Some(Position::IdempotencyLimits);
            };
            let GroupPosition { last_delivered_id: id, read_count } = group.position;
            emit(&[GROUP, id.time_ms, id.sequence, encode_optional(read_count)], name);
            Position::Consumer(name.clone(), None)
        }
        Position::Consumer(group_name, previous_name) => {
            let start_bound = previous_name.as_deref().map_or(Unbounded, Excluded);
            let Some((_, consumer)) = stream.groups.get(group_name)?.iter_consumers(start_bound).next()
            else {
                return Some(Position::PendingEntry(group_name.clone(), Some(StreamId::MIN)));
            };
            let active_at_ms = encode_optional(consumer.active_at_ms.map(i64::cast_unsigned));
            emit(&[CONSUMER, consumer.seen_at_ms.cast_unsigned(), active_at_ms], &consumer.name);
            Position::Consumer(group_name.clone(), Some(consumer.name.clone()))
        }
        Position::PendingEntry(group_name, min_id) => {
            let group = stream.groups.get(group_name)?;
            let Some((id, pending)) = min_id.and_then(|min_id| group.iter_pending(None, min_id).next())
            else {
                return Some(Position::Group(Some(group_name.clone())));
            };
            let delivered_at_ms = pending.delivered_at_ms.cast_unsigned();
            emit(
                &[PENDING_ENTRY, id.time_ms, id.sequence, delivered_at_ms, pending.delivery_count],
                group.get_owner_name(pending),
            );
            Position::PendingEntry(group_name.clone(), id.get_successor())
        }
        Position::IdempotencyLimits => {
            let limits = stream.idempotency.as_ref()?.limits;
            emit(&[IDEMPOTENCY_LIMITS, limits.duration_seconds, limits.max_ids_per_producer], &[]);
            Position::IdempotencyRecord(None)
        }
        Position::IdempotencyRecord(previous_record) => {
            let record = stream.idempotency.as_ref()?.find_next_record(previous_record.as_ref())?;
            let IdempotencyRecord { producer_name, entry_id: id, idempotent_id, .. } = &record;
            emit(
                &[IDEMPOTENCY_RECORD, id.time_ms, id.sequence, producer_name.len() as u64],
                &[&**producer_name, idempotent_id].concat(),
            );
            Position::IdempotencyRecord(Some(record))
        }
    })
}

fn encode_optional(number: Option<u64>) -> u64 {
    number.map_or(0, |number| number.wrapping_add(1))
}

/// Builds a stream from its elements.
#[derive(Default)]
pub struct StreamDecoder {
    pub stream: Stream<'static>,
    has_header: bool,
    /// The group of the consumers and pending entries that follow.
    group_name: Vec<u8>,
}

impl StreamDecoder {
    /// Adds the element with the fields `numbers` and `bytes`. Returns `None` if it is invalid.
    pub fn add_element(&mut self, mut numbers: &[u8], bytes: &[u8]) -> Option<()> {
        let Self { stream, has_header, group_name } = self;
        let [element_type] = read_varints(&mut numbers)?;
        if std::mem::replace(has_header, true) == (element_type == HEADER) {
            return None;
        }
        match element_type {
            HEADER => stream.convert_to_large().header = StreamHeader::parse(numbers)?,
            ENTRY => {
                let [time_ms, sequence] = read_varints(&mut numbers)?;
                let id = StreamId::new(time_ms, sequence);
                let is_in_order = stream.get_last_entry_id() < id && id <= stream.get_header().last_id;
                (is_in_order && EntryFields::is_valid_body(bytes)).then_some(())?;
                stream.convert_to_large().entries.push(id, &[&encode_prefix(id), bytes]);
            }
            GROUP => {
                let [time_ms, sequence, read_count] = read_varints(&mut numbers)?;
                let position = GroupPosition {
                    last_delivered_id: StreamId::new(time_ms, sequence),
                    read_count: read_count.checked_sub(1),
                };
                stream.create_group(bytes, position).then_some(())?;
                bytes.clone_into(group_name);
            }
            CONSUMER => {
                let [seen_at_ms, active_at_ms] = read_varints(&mut numbers)?;
                let active_at_ms = active_at_ms.checked_sub(1).map(u64::cast_signed);
                stream.edit_group(group_name, |group| {
                    group.upsert_consumer(bytes, seen_at_ms.cast_signed(), active_at_ms)
                })?;
            }
            PENDING_ENTRY => {
                let [time_ms, sequence, delivered_at_ms, delivery_count] = read_varints(&mut numbers)?;
                let delivered_at_ms = delivered_at_ms.cast_signed();
                stream.edit_group(group_name, |group| {
                    let owner = if delivered_at_ms < 0 { None } else { Some(group.find_consumer(bytes)?) };
                    let pending = PendingEntry { owner, delivered_at_ms, delivery_count };
                    group.set_pending(StreamId::new(time_ms, sequence), pending);
                    Some(())
                })??;
            }
            IDEMPOTENCY_LIMITS => {
                let [duration_seconds, max_ids_per_producer] = read_varints(&mut numbers)?;
                stream.reset_idempotency_table(IdempotencyLimits { duration_seconds, max_ids_per_producer });
            }
            IDEMPOTENCY_RECORD => {
                let [time_ms, sequence, name_len] = read_varints(&mut numbers)?;
                let (producer_name, idempotent_id) = bytes.split_at_checked(name_len as usize)?;
                let entry_id = StreamId::new(time_ms, sequence);
                stream.get_idempotency_table_mut()?.insert_record(producer_name, idempotent_id, entry_id);
            }
            _ => return None,
        }
        Some(())
    }
}

/// Returns true if `packed_entries` are a header, and well-formed entries with ascending IDs up to its last ID.
pub fn is_valid_packed_stream(packed_entries: &[&[u8]]) -> bool {
    let Some((header_bytes, entries)) = packed_entries.split_first() else { return false };
    let last_entry_id = entries.iter().try_fold(StreamId::MIN, |previous_id, entry_bytes| {
        let entry = StreamEntry::parse(*entry_bytes)?;
        (entry.id > previous_id && EntryFields::is_valid_body(entry.body.as_stored_bytes()))
            .then_some(entry.id)
    });
    last_entry_id.zip(StreamHeader::parse(header_bytes)).is_some_and(|(id, header)| id <= header.last_id)
}
