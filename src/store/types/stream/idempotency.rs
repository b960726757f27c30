//! The idempotent IDs that producers recently gave to XADD, by which a repeated XADD is recognized.

use std::ops::Bound::{Excluded, Included, Unbounded};

use super::{SharedName, StreamId, get_name_bytes};
use crate::store::types::containers::paged_map::PagedMap;

/// More than the one producer that an XADD can add, so that inactive producers cannot accumulate.
const PRODUCERS_PER_PURGE: usize = 2;

/// How long and how many idempotent IDs are kept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct IdempotencyLimits {
    pub duration_seconds: u64,
    pub max_ids_per_producer: u64,
}

impl IdempotencyLimits {
    fn is_expired(self, entry_id: StreamId, now_ms: u64) -> bool {
        entry_id.time_ms.saturating_add(self.duration_seconds.saturating_mul(1000)) <= now_ms
    }
}

#[derive(Clone)]
pub struct IdempotencyTable {
    pub limits: IdempotencyLimits,
    producers: PagedMap<SharedName, Producer>,
    /// The heap usage of the producers and their names.
    producer_bytes: usize,
    /// The producer that was purged last.
    purge_cursor: Option<SharedName>,
}

#[derive(Clone, Default)]
struct Producer {
    /// Each idempotent ID and its entry ID, by a number that increases with each insertion.
    records: PagedMap<u64, (SharedName, StreamId)>,
    record_numbers: PagedMap<SharedName, u64>,
    name_bytes: usize,
}

/// An idempotent ID of a producer, and the entry that was added with it.
#[derive(Clone)]
pub struct IdempotencyRecord {
    pub producer_name: SharedName,
    pub idempotent_id: SharedName,
    pub entry_id: StreamId,
    number: u64,
}

impl Producer {
    fn get_heap_bytes(&self) -> usize {
        self.records.get_heap_bytes() + self.record_numbers.get_heap_bytes() + self.name_bytes
    }

    fn remove_record(&mut self, idempotent_id: &[u8]) {
        if let Some(record_number) = self.record_numbers.remove(idempotent_id) {
            self.records.remove(&record_number);
            self.name_bytes -= get_name_bytes(idempotent_id);
        }
    }

    /// Removes the oldest records while `should_remove` returns true for the record count and the entry ID.
    fn remove_oldest_while(&mut self, should_remove: impl Fn(usize, StreamId) -> bool) {
        while let Some((_, (idempotent_id, entry_id))) = { self.records.iter().next().cloned() }
            && should_remove(self.records.len(), entry_id)
        {
            self.remove_record(&idempotent_id);
        }
    }
}

impl IdempotencyTable {
    pub fn new(limits: IdempotencyLimits) -> Self {
        Self { limits, producers: PagedMap::default(), producer_bytes: 0, purge_cursor: None }
    }

    pub(super) fn get_heap_bytes(&self) -> usize {
        size_of::<Self>() + self.producers.get_heap_bytes() + self.producer_bytes
    }

    /// Returns the ID of the entry that was added with `idempotent_id`, unless that record has expired.
    pub fn find_entry_id(&self, producer_name: &[u8], idempotent_id: &[u8], now_ms: u64) -> Option<StreamId> {
        let producer = self.producers.get(producer_name)?;
        let entry_id = producer.records.get(producer.record_numbers.get(idempotent_id)?)?.1;
        (!self.limits.is_expired(entry_id, now_ms)).then_some(entry_id)
    }

    /// Adds or replaces the record of `idempotent_id`, and removes the producer's oldest if it has too many.
    pub fn insert_record(&mut self, producer_name: &[u8], idempotent_id: &[u8], entry_id: StreamId) {
        let max_id_count = self.limits.max_ids_per_producer;
        self.edit_producer(producer_name, |producer| {
            producer.remove_record(idempotent_id);
            let record_number = producer.records.get_last().map_or(0, |(number, _)| number + 1);
            let idempotent_id = SharedName::from(idempotent_id);
            producer.name_bytes += get_name_bytes(&idempotent_id);
            producer.record_numbers.insert(idempotent_id.clone(), record_number);
            producer.records.insert(record_number, (idempotent_id, entry_id));
            producer.remove_oldest_while(|id_count, _| id_count as u64 > max_id_count);
        });
    }

    /// Removes the expired records of the next few producers.
    pub fn purge_expired_records(&mut self, now_ms: u64) {
        let limits = self.limits;
        for _ in 0..PRODUCERS_PER_PURGE {
            let start_bound = self.purge_cursor.as_ref().map_or(Unbounded, Excluded);
            let next_name = self.producers.iter_from::<SharedName>(start_bound).next().map(|(name, _)| name);
            self.purge_cursor = next_name.cloned();
            if let Some(name) = self.purge_cursor.clone() {
                self.edit_producer(&name, |producer| {
                    producer.remove_oldest_while(|_, entry_id| limits.is_expired(entry_id, now_ms));
                });
            }
        }
    }

    /// Returns the record that follows `previous` in order of producer and age, or the first one.
    pub(super) fn find_next_record(&self, previous: Option<&IdempotencyRecord>) -> Option<IdempotencyRecord> {
        let start_name = previous.map_or(Unbounded, |record| Included(&record.producer_name));
        self.producers.iter_from::<SharedName>(start_name).find_map(|(producer_name, producer)| {
            let previous = previous.filter(|record| record.producer_name == *producer_name);
            let start_bound = previous.map_or(Unbounded, |record| Excluded(&record.number));
            let (number, (idempotent_id, entry_id)) = producer.records.iter_from(start_bound).next()?.clone();
            Some(IdempotencyRecord { producer_name: producer_name.clone(), idempotent_id, entry_id, number })
        })
    }

    /// Calls `edit` with the producer `name`, which exists only while it has records.
    fn edit_producer(&mut self, name: &[u8], edit: impl FnOnce(&mut Producer)) {
        if self.producers.get(name).is_none() {
            self.producers.insert(name.into(), Producer::default());
            self.producer_bytes += get_name_bytes(name);
        }
        let Some(producer) = self.producers.get_mut(name) else { return };
        self.producer_bytes -= producer.get_heap_bytes();
        edit(producer);
        if producer.records.is_empty() {
            self.producers.remove(name);
            self.producer_bytes -= get_name_bytes(name);
        } else {
            self.producer_bytes += producer.get_heap_bytes();
        }
    }
}
