//! Counts the entries that a group has read and has yet to read, from the stream's counters alone. A deletion in the
//! middle of the stream can make either unknown.

use super::{GroupPosition, Stream, StreamHeader, StreamId};

#[derive(Clone, Copy)]
pub struct StreamSummary {
    header: StreamHeader,
    first_id: StreamId,
    entry_count: u64,
}

impl Stream<'_> {
    #[inline]
    pub fn get_summary(&self) -> StreamSummary {
        StreamSummary {
            header: self.get_header(),
            first_id: self.get_first_id(),
            entry_count: self.count_entries() as u64,
        }
    }
}

impl StreamSummary {
    /// Returns `position` after the delivery of the next entry, `id`.
    #[inline]
    pub fn advance_position(&self, position: GroupPosition, id: StreamId) -> GroupPosition {
        let read_count = match self.get_exact_read_count(position) {
            Some(read_count) if position.last_delivered_id >= self.first_id => {
                Some(read_count.saturating_add(1))
            }
            _ => self.count_added_through(id),
        };
        GroupPosition { last_delivered_id: id, read_count }
    }

    /// Returns the number of entries that a group at `position` has yet to read.
    pub fn compute_lag(&self, position: GroupPosition) -> Option<i64> {
        let is_before_contiguous_entries =
            position.last_delivered_id.max(self.header.max_deleted_id) < self.first_id;
        if self.entry_count == 0 || is_before_contiguous_entries {
            return Some(self.entry_count as i64);
        }
        let read_count = self
            .get_exact_read_count(position)
            .or_else(|| self.count_added_through(position.last_delivered_id))?;
        // A client can set a read count above the added count.
        Some(self.header.added_count.wrapping_sub(read_count) as i64)
    }

    /// Returns the read count of `position`, unless an entry at or after it was deleted.
    fn get_exact_read_count(&self, position: GroupPosition) -> Option<u64> {
        let max_deleted_id = self.header.max_deleted_id;
        position
            .read_count
            .filter(|_| max_deleted_id == StreamId::MIN || max_deleted_id < position.last_delivered_id)
    }

    /// Returns the number of entries ever added with IDs up to `id`, which is known only at the two ends of the
    /// stream. The stream must have entries.
    fn count_added_through(&self, id: StreamId) -> Option<u64> {
        let StreamHeader { last_id, max_deleted_id, added_count } = self.header;
        if id == last_id && id >= max_deleted_id {
            return Some(added_count);
        }
        let is_known = max_deleted_id < self.first_id
            && id <= self.first_id
            && (id == StreamId::MIN || id >= max_deleted_id);
        is_known.then(|| added_count.saturating_sub(self.entry_count) + u64::from(id == self.first_id))
    }
}
