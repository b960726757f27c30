//! Moves a value to the disk tier instead of evicting it, under its shard lock.

use crate::memory::{MemoryBudget, Quota};
use crate::store::disk::DiskTier;
use crate::store::eviction::RecordMetadata;
use crate::store::keyspace::{RecordWriter, StoreGuard};
use crate::store::raw::{HashedKey, IndexEntry, LockedRecord, NewValue, StoredValue, ValueEncoding};
use crate::store::segment_metadata::EvictionQueue;

/// A shorter value uses little more memory than its stub would.
const MIN_DEMOTED_BYTES: usize = 64;

/// Tries to keep a record that `queue` would evict, and returns true on success. Its value is demoted, or is moved
/// to the demoted queue in memory if it is too small to benefit, or is non-demotable and within the quota.
pub(super) fn try_demote_record(
    writer: &mut RecordWriter,
    entry: &mut IndexEntry,
    metadata: RecordMetadata,
    queue: EvictionQueue,
) -> bool {
    let Some((tier, record)) = writer.store.disk_tier().zip(entry.as_record()) else { return false };
    if queue == EvictionQueue::Demoted || record.get_encoding() == ValueEncoding::OnDisk {
        return false;
    }
    let metadata = metadata.reset_frequency();
    let stored_bytes = record.get_footprint().stored_bytes;
    let budget = &writer.store.budget;
    let is_demotable = can_demote_record(record, budget);
    if is_demotable && stored_bytes >= MIN_DEMOTED_BYTES {
        return demote_value(writer, tier, entry, metadata);
    }
    let queue_bytes = writer.store.eviction.queues.get_queue_bytes(EvictionQueue::Demoted);
    let is_kept = is_demotable
        || queue_bytes + stored_bytes as isize <= budget.get_quota_bytes(Quota::NonDemotableValues) as isize;
    if is_kept {
        writer.write_record(entry, metadata.to_new_record(NewValue::Inherited), EvictionQueue::Demoted);
    }
    is_kept
}

/// Compresses and demotes the value of `key` now, regardless of size and frequency. No shard may be locked.
pub fn force_demote_value(guard: &mut StoreGuard, key: HashedKey) {
    let Some(tier) = guard.store().disk_tier() else { return };
    let budget = &guard.store().budget;
    let mut entry = guard.locks.lock_entry(key);
    let metadata = entry
        .as_record()
        .filter(|&record| can_demote_record(record, budget))
        .map(RecordMetadata::from_record);
    let is_demoted = metadata.is_some_and(|metadata| {
        guard.writer.recompress_value(&mut entry, metadata, usize::MAX, EvictionQueue::Small);
        demote_value(&mut guard.writer, tier, &mut entry, metadata)
    });
    guard.unlock_keys();
    if is_demoted {
        tier.flush_blocks();
    }
}

fn demote_value(
    writer: &mut RecordWriter,
    tier: &DiskTier,
    entry: &mut IndexEntry,
    metadata: RecordMetadata,
) -> bool {
    let Some(stub) = entry.as_record().and_then(|record| tier.write_value(record)) else { return false };
    writer.write_new_stub(entry, metadata, &stub);
    true
}

/// Returns false for a demoted or oversized value, and for a hash with field TTLs, whose expiry must not read the disk.
fn can_demote_record(record: LockedRecord, budget: &MemoryBudget) -> bool {
    match record.get_stored_value() {
        StoredValue::OnDisk(_) => false,
        StoredValue::Object(object) if object.value.get_next_field_expiry().is_some() => false,
        _ => record.estimate_disk_bytes() <= budget.get_quota_bytes(Quota::DemotedValue),
    }
}
