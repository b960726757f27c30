//! The S3-FIFO decision for a record that has reached the head of its queue.

use super::RecordMetadata;
use crate::store::raw::EvictionMetadata;
use crate::store::segment_metadata::EvictionQueue;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvictionDecision {
    Move(EvictionQueue, EvictionMetadata),
    /// Evict the record, unless the ghost table, recompression or the disk tier gives it a second chance.
    Evict,
}

/// Whether a record's frequency protects it from eviction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EvictionMode {
    Normal,
    /// Used once a writer has scanned many records without freeing the requested bytes, because nearly every key has
    /// a nonzero frequency.
    IgnoreFrequency,
    /// Used after the limit was lowered. It compresses no evictable value, and gives a used key one more pass.
    Shrink,
}

pub fn decide_eviction(
    queue: EvictionQueue,
    metadata: RecordMetadata,
    is_evictable: bool,
    mode: EvictionMode,
) -> EvictionDecision {
    let eviction = metadata.eviction;
    let move_to =
        |queue, frequency| EvictionDecision::Move(queue, EvictionMetadata { frequency, ..eviction });
    let frequency =
        if mode != EvictionMode::IgnoreFrequency || queue.is_uncompressed() { eviction.frequency } else { 0 };
    match (queue, frequency) {
        (EvictionQueue::Window | EvictionQueue::HotUncompressed, EvictionMetadata::MAX_FREQUENCY)
            if mode == EvictionMode::Normal && !metadata.is_lock() =>
        {
            move_to(EvictionQueue::HotUncompressed, 0)
        }
        _ if !is_evictable => EvictionDecision::Move(EvictionQueue::NonEvictable, eviction),
        _ if metadata.is_lock() => EvictionDecision::Move(
            EvictionQueue::Main,
            EvictionMetadata::with_frequency(EvictionMetadata::MAX_FREQUENCY),
        ),
        (_, 0) if mode == EvictionMode::Shrink => EvictionDecision::Evict,
        _ if mode == EvictionMode::Shrink && queue.is_uncompressed() => move_to(queue, 0),
        _ if mode == EvictionMode::Shrink => move_to(EvictionQueue::Main, 0),
        (EvictionQueue::HotUncompressed, _) => move_to(EvictionQueue::Main, 1),
        (EvictionQueue::Window, 0) => move_to(EvictionQueue::Small, 0),
        (_, 0) => EvictionDecision::Evict,
        (EvictionQueue::Main, _) => move_to(EvictionQueue::Main, frequency - 1),
        _ => move_to(EvictionQueue::Main, 0),
    }
}
