//! A consumer group: its position in the stream, its consumers, and the entries that await acknowledgement.

use std::ops::Bound::{self, Included};

use either::Either::{Left, Right};

use super::{SharedName, StreamId, get_name_bytes};
use crate::memory::KIB;
use crate::store::types::containers::paged_map::PagedMap;

/// Identifies a consumer within its group.
pub type ConsumerId = std::num::NonZeroU64;

/// How far a group has read.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct GroupPosition {
    pub last_delivered_id: StreamId,
    /// The number of entries ever added up to that ID, or `None` if deletions have made it unknown.
    pub read_count: Option<u64>,
}

/// An entry that was delivered and is not acknowledged.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PendingEntry {
    /// `None` if XNACK has released the entry.
    pub owner: Option<ConsumerId>,
    /// Unix milliseconds. Released entries have negative values, which sort them first and in order of release.
    pub delivered_at_ms: i64,
    pub delivery_count: u64,
}

#[derive(Clone)]
pub struct Consumer {
    pub name: SharedName,
    /// The Unix time of its last attempt to read or claim.
    pub seen_at_ms: i64,
    /// The Unix time at which it last received an entry.
    pub active_at_ms: Option<i64>,
    pending_ids: PagedMap<StreamId, ()>,
}

#[derive(Clone, Default)]
pub struct ConsumerGroup {
    pub position: GroupPosition,
    pending_entries: PagedMap<StreamId, PendingEntry>,
    pending_ids_by_time: PagedMap<(i64, StreamId), ()>,
    consumer_ids_by_name: PagedMap<SharedName, ConsumerId>,
    consumers: PagedMap<ConsumerId, Consumer>,
    /// The heap usage of the consumers' names and pending IDs.
    consumer_bytes: usize,
}

impl PendingEntry {
    /// Returns the time since the last delivery. A released entry is idle for longer than any other.
    pub fn get_idle_ms(&self, now_ms: i64) -> i64 {
        if self.owner.is_some() { now_ms.saturating_sub(self.delivered_at_ms).max(0) } else { i64::MAX }
    }
}

impl Consumer {
    pub fn count_pending(&self) -> usize {
        self.pending_ids.len()
    }
}

impl ConsumerGroup {
    /// Returns an upper bound on the memory that a new consumer called `consumer_name` and `entry_count` new pending
    /// entries allocate. A page that grows doubles its capacity.
    pub fn estimate_growth_bytes(consumer_name: &[u8], entry_count: usize) -> usize {
        let entry_bytes = size_of::<((StreamId, PendingEntry), (i64, StreamId), StreamId)>();
        8 * KIB + consumer_name.len() + 2 * entry_bytes * entry_count
    }

    #[inline]
    pub(super) fn get_heap_bytes(&self) -> usize {
        self.pending_entries.get_heap_bytes()
            + self.pending_ids_by_time.get_heap_bytes()
            + self.consumer_ids_by_name.get_heap_bytes()
            + self.consumers.get_heap_bytes()
            + self.consumer_bytes
    }

    pub fn count_consumers(&self) -> usize {
        self.consumers.len()
    }

    pub fn find_consumer(&self, name: &[u8]) -> Option<ConsumerId> {
        self.consumer_ids_by_name.get(name).copied()
    }

    /// Iterates over the consumers in order of name.
    pub fn iter_consumers<'g>(
        &'g self,
        start_name: Bound<&[u8]>,
    ) -> impl Iterator<Item = (ConsumerId, &'g Consumer)> + Clone + use<'g> {
        let consumer_ids = self.consumer_ids_by_name.iter_from(start_name);
        consumer_ids.filter_map(|(_, consumer_id)| Some((*consumer_id, self.consumers.get(consumer_id)?)))
    }

    /// Returns the name of the consumer that owns `pending`, which is empty for a released entry.
    pub fn get_owner_name(&self, pending: &PendingEntry) -> &[u8] {
        pending.owner.and_then(|owner| self.consumers.get(&owner)).map_or(&[], |consumer| &consumer.name)
    }

    /// Records that the consumer `name` was seen, and active unless `active_at_ms` is `None`. Creates it if necessary.
    pub fn upsert_consumer(&mut self, name: &[u8], seen_at_ms: i64, active_at_ms: Option<i64>) -> ConsumerId {
        if let Some(consumer_id) = self.find_consumer(name)
            && let Some(consumer) = self.consumers.get_mut(&consumer_id)
        {
            consumer.seen_at_ms = seen_at_ms;
            consumer.active_at_ms = active_at_ms.or(consumer.active_at_ms);
            return consumer_id;
        }
        let consumer_id = self.consumers.get_last().map_or(ConsumerId::MIN, |(id, _)| id.saturating_add(1));
        let name = SharedName::from(name);
        self.consumer_bytes += get_name_bytes(&name);
        self.consumer_ids_by_name.insert(name.clone(), consumer_id);
        self.consumers.insert(
            consumer_id,
            Consumer { name, seen_at_ms, active_at_ms, pending_ids: PagedMap::default() },
        );
        consumer_id
    }

    /// Removes the consumer `name` and its pending entries. Returns their number, or `None` if it does not exist.
    pub fn remove_consumer(&mut self, name: &[u8]) -> Option<usize> {
        let consumer = self.consumers.remove(&self.consumer_ids_by_name.remove(name)?)?;
        self.consumer_bytes -= get_name_bytes(name) + consumer.pending_ids.get_heap_bytes();
        for (id, ()) in consumer.pending_ids.iter() {
            self.remove_pending(*id);
        }
        Some(consumer.count_pending())
    }

    pub fn count_pending(&self) -> usize {
        self.pending_entries.len()
    }

    pub fn get_pending(&self, id: StreamId) -> Option<&PendingEntry> {
        self.pending_entries.get(&id)
    }

    pub fn get_last_pending_id(&self) -> Option<StreamId> {
        self.pending_entries.get_last().map(|(id, _)| *id)
    }

    /// Iterates in order of ID from `min_id` over the pending entries of `owner`, or over all if it is `None`.
    pub fn iter_pending(
        &self,
        owner: Option<ConsumerId>,
        min_id: StreamId,
    ) -> impl Iterator<Item = (StreamId, &PendingEntry)> + Clone {
        match owner.and_then(|owner| self.consumers.get(&owner)) {
            Some(consumer) => Left(
                consumer
                    .pending_ids
                    .iter_from(Included(&min_id))
                    .filter_map(|(id, ())| Some((*id, self.get_pending(*id)?))),
            ),
            None => {
                Right(self.pending_entries.iter_from(Included(&min_id)).map(|(id, pending)| (*id, pending)))
            }
        }
    }

    /// Iterates over the pending entries, the longest idle first.
    pub fn iter_pending_by_time(&self) -> impl Iterator<Item = (StreamId, &PendingEntry)> {
        self.pending_ids_by_time.iter().filter_map(|((_, id), ())| Some((*id, self.get_pending(*id)?)))
    }

    /// Adds or replaces the pending entry `id`.
    pub fn set_pending(&mut self, id: StreamId, pending: PendingEntry) {
        let old_pending = self.pending_entries.insert(id, pending);
        if let Some(old_pending) = old_pending {
            self.pending_ids_by_time.remove(&(old_pending.delivered_at_ms, id));
        }
        self.pending_ids_by_time.insert((pending.delivered_at_ms, id), ());
        let old_owner = old_pending.and_then(|old_pending| old_pending.owner);
        if old_owner != pending.owner {
            self.edit_pending_ids(old_owner, |pending_ids| pending_ids.remove(&id));
            self.edit_pending_ids(pending.owner, |pending_ids| pending_ids.insert(id, ()));
        }
    }

    /// Makes the entry `id` pending with no owner, behind those that were released before it.
    pub fn release_pending(&mut self, id: StreamId, delivery_count: u64) {
        let last_released = self.pending_ids_by_time.find_last_before(&(0, StreamId::MIN));
        let release_order = last_released.map_or(i64::MIN, |((order, _), ())| (order + 1).min(-1));
        self.set_pending(id, PendingEntry { owner: None, delivered_at_ms: release_order, delivery_count });
    }

    /// Acknowledges the entry `id`. Returns true if it was pending.
    pub fn remove_pending(&mut self, id: StreamId) -> bool {
        let Some(pending) = self.pending_entries.remove(&id) else { return false };
        self.pending_ids_by_time.remove(&(pending.delivered_at_ms, id));
        self.edit_pending_ids(pending.owner, |pending_ids| pending_ids.remove(&id));
        true
    }

    #[inline]
    fn edit_pending_ids(
        &mut self,
        owner: Option<ConsumerId>,
        edit: impl FnOnce(&mut PagedMap<StreamId, ()>) -> Option<()>,
    ) {
        if let Some(consumer) = owner.and_then(|owner| self.consumers.get_mut(&owner)) {
            self.consumer_bytes -= consumer.pending_ids.get_heap_bytes();
            edit(&mut consumer.pending_ids);
            self.consumer_bytes += consumer.pending_ids.get_heap_bytes();
        }
    }
}
