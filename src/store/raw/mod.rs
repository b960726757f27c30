//! Records packed into segments, and the index that points to them. All of the store's `unsafe` is here.
//!
//! Four invariants make it sound:
//!
//! 1. A record's lengths, value type, key and disk stub are immutable, and its state byte is atomic. The holder
//!    of its segment lock may read them through a [`RecordHeader`].
//! 2. Its expiry time, value and used value length are accessed only under its key's shard lock, through a
//!    [`LockedRecord`].
//! 3. A record is marked dead once, under that lock, and only when the index does not point to it.
//! 4. A segment is freed only under its segment lock, after it is sealed and all its records are dead.
//!
//! The [exclusive index lock](ShardLocks::try_lock_index) is equivalent to holding every shard lock.
//! Lock order: worker context, index lock, segment lock, shard locks (ascending, if the acquisition can block).
#![allow(unsafe_code)]

mod arena;
mod index;
mod index_entry;
mod locks;
mod record;
mod segment;
#[cfg(test)]
mod tests;

pub use arena::SEGMENT_BYTES;
pub use index::{DATABASE_COUNT, HashedKey, KeyIndex};
pub use index_entry::IndexEntry;
pub use locks::{LockedShardSet, ShardLocks};
pub use record::{
    EvictionMetadata, LockedRecord, MAX_KEY_BYTES, NewRecord, NewStringMetadata, NewValue, RecordHeader,
    RecordPadding, StoredValue, ValueEncoding,
};
pub use segment::{SegmentGuard, SegmentId, SegmentPool, SegmentWriter};

/// Runs `task` with AVX2 enabled if the CPU supports it. Only code inlined into `task` benefits.
#[inline]
pub fn run_with_simd<T>(task: impl FnOnce() -> T) -> T {
    #[cfg(target_arch = "x86_64")]
    if is_x86_feature_detected!("avx2") && is_x86_feature_detected!("popcnt") {
        #[target_feature(enable = "avx2,popcnt")]
        fn run_with_avx2<T>(task: impl FnOnce() -> T) -> T {
            task()
        }
        // SAFETY: both features were detected above.
        return unsafe { run_with_avx2(task) };
    }
    task()
}
