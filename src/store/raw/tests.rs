//! Direct tests of the record layout, segments, index and locks. `scripts/sanitize` runs them under AddressSanitizer.

use std::collections::HashMap;
use std::sync::Arc;

use super::index::{ShardId, ShardTableEntry};
use super::*;
use crate::memory::{MIB, MemoryBudget, MemoryCategory};
use crate::store::types::blob::Blob;
use crate::store::value::{HeapObject, HeapValue, ValueType};

/// The exclusive lower bound of the expiry times that fit in 40 bits.
const EXPIRY_EPOCH_MS: u64 = 1_767_225_600_000;

fn create_index() -> KeyIndex {
    KeyIndex::new(MemoryBudget::new(64 * MIB), false).unwrap()
}

fn create_locks(index: &KeyIndex) -> ShardLocks<'_> {
    ShardLocks::new(index, LockedShardSet::default())
}

fn create_record(value: NewValue) -> NewRecord {
    NewRecord {
        value_type: ValueType::String,
        expires_at_ms: None,
        eviction: EvictionMetadata::default(),
        metadata: NewStringMetadata::Explicit(&[]),
        value,
    }
}

fn generate_bytes(rng: &mut fastrand::Rng, len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    rng.fill(&mut bytes);
    bytes
}

fn is_key_locked(index: &KeyIndex, key: HashedKey) -> bool {
    index.get_shard(index.get_shard_id(key)).is_locked()
}

/// One thread's locks and open segment.
struct TestWriter<'i> {
    index: &'i KeyIndex,
    locks: ShardLocks<'i>,
    segment_writer: SegmentWriter,
}

impl<'i> TestWriter<'i> {
    fn new(index: &'i KeyIndex) -> Self {
        Self { index, locks: create_locks(index), segment_writer: index.segment_pool.open_segment() }
    }

    /// Unlocks the previous key, and locks `key` in database 0.
    fn lock_entry<'l>(&'l mut self, key: &'l [u8]) -> IndexEntry<'l> {
        self.locks.unlock_shards();
        self.locks.lock_entry(self.index.hash_key(0, key))
    }

    fn put_record(
        &mut self,
        key: HashedKey,
        record: NewRecord,
        padding: RecordPadding,
    ) -> Option<Box<HeapObject>> {
        let pool = &self.index.segment_pool;
        let writer = &mut self.segment_writer;
        let old_object = self.locks.lock_entry(key).put_record(record, padding, |size_bytes| {
            if !writer.has_capacity_for(size_bytes) {
                pool.seal_segment(std::mem::replace(writer, pool.open_segment()));
            }
            writer
        });
        self.locks.unlock_shards();
        old_object
    }

    fn put_value(&mut self, key: &[u8], value: NewValue) -> Option<Box<HeapObject>> {
        self.locks.unlock_shards();
        self.put_record(self.index.hash_key(0, key), create_record(value), RecordPadding::None)
    }

    fn get_value(&mut self, key: &[u8]) -> Option<Vec<u8>> {
        self.lock_entry(key).as_raw_mut().map(|bytes| bytes.to_vec())
    }

    /// Seals the open segment, opens another, and returns the id of the sealed one.
    fn seal_segment(&mut self) -> SegmentId {
        let pool = &self.index.segment_pool;
        let segment_id = self.segment_writer.id();
        pool.seal_segment(std::mem::replace(&mut self.segment_writer, pool.open_segment()));
        segment_id
    }
}

#[test]
fn records_round_trip_at_layout_boundaries() {
    let index = create_index();
    let mut writer = TestWriter::new(&index);
    let mut rng = fastrand::Rng::with_seed(1);
    let epoch_ms = EXPIRY_EPOCH_MS;
    let expiry_times = [0, epoch_ms, epoch_ms + 1, epoch_ms + (1 << 40) - 1, epoch_ms + (1 << 40), u64::MAX];
    for _ in 0..1500 {
        let padding =
            rng.choice([RecordPadding::None, RecordPadding::ForExpiry, RecordPadding::Resizable]).unwrap();
        let is_resizable = padding == RecordPadding::Resizable;
        // With padding, 220 bytes are the longest value of a narrow header, and 58,247 that of a wide one.
        let max_value_len = if is_resizable { 58_247 } else { 65_535 };
        let [key, value, metadata] = [
            &[0, 1, 255, 256, MAX_KEY_BYTES][..],
            &[0, 1, 220, 221, 255, 256, max_value_len],
            &[0, 0, 0, 1, 256, 65_519],
        ]
        .map(|lengths| {
            let len = *rng.choice(lengths).unwrap();
            generate_bytes(&mut rng, len)
        });
        let value_type =
            if metadata.is_empty() { rng.choice(ValueType::ALL).unwrap() } else { ValueType::String };
        let eviction = EvictionMetadata {
            frequency: rng.u8(..=EvictionMetadata::MAX_FREQUENCY),
            is_lock_key: rng.bool(),
            is_edited: value_type == ValueType::String && metadata.is_empty() && rng.bool(),
        };
        let expires_at_ms = rng.choice(expiry_times).filter(|_| rng.u8(..4) > 0);
        let (encoding, new_value) = match rng.u8(..3) {
            1 if !is_resizable => (ValueEncoding::Compressed, NewValue::Compressed(&value)),
            2 if !is_resizable => (ValueEncoding::OnDisk, NewValue::OnDisk(&value)),
            _ => (ValueEncoding::Raw, NewValue::Raw(&value)),
        };
        let database = rng.u8(..DATABASE_COUNT as u8);
        let hashed_key = index.hash_key(database, &key);
        let new_metadata = NewStringMetadata::Explicit(&metadata);
        let new_record =
            NewRecord { value_type, expires_at_ms, eviction, metadata: new_metadata, value: new_value };
        writer.put_record(hashed_key, new_record, padding);

        let record = writer.locks.lock_entry(hashed_key).into_record().unwrap();
        let stored_bytes = match record.get_stored_value() {
            StoredValue::Raw(bytes) | StoredValue::Compressed(bytes) => bytes,
            StoredValue::OnDisk(stub) => stub.0,
            StoredValue::Object(_) => panic!("no heap object was stored"),
        };
        assert!(record.get_key() == key && stored_bytes == value && record.get_metadata() == metadata);
        assert_eq!(record.get_value_type(), value_type);
        assert_eq!(record.get_encoding(), encoding);
        assert_eq!(record.get_expiry_time(), expires_at_ms);
        assert_eq!(record.get_eviction_metadata(), eviction);
        assert_eq!(record.get_physical_database(), database);
        writer.locks.unlock_shards();
    }
    // A scan finds every record only if each header's size equals the size that was written.
    let pool = &index.segment_pool;
    let count_records = |segment_id| pool.try_lock_segment(segment_id).unwrap().iter_records().count();
    assert_eq!((0..pool.segment_count()).map(count_records).sum::<usize>(), 1500);
}

#[test]
#[should_panic(expected = "metadata of 65528 bytes is too long")]
fn metadata_that_overflows_key_offset_panics() {
    let index = create_index();
    let metadata = NewStringMetadata::Explicit(&[0; 65_528]);
    let record = NewRecord { metadata, ..create_record(NewValue::Raw(b"value")) };
    TestWriter::new(&index).put_record(index.hash_key(0, b"key"), record, RecordPadding::None);
}

#[test]
fn expiry_time_changes_in_place_only_within_field_width() {
    let index = create_index();
    let mut writer = TestWriter::new(&index);
    writer.put_record(
        index.hash_key(0, b"key"),
        create_record(NewValue::Raw(b"value")),
        RecordPadding::ForExpiry,
    );
    let mut entry = writer.lock_entry(b"key");
    for expires_at_ms in [Some(EXPIRY_EPOCH_MS + 1), None, Some(EXPIRY_EPOCH_MS + (1 << 40) - 1)] {
        assert!(entry.try_set_expiry_time(expires_at_ms));
        assert!(!entry.try_set_expiry_time(Some(EXPIRY_EPOCH_MS + (1 << 40))));
        assert_eq!(entry.as_record().unwrap().get_expiry_time(), expires_at_ms);
    }
    assert_eq!(writer.get_value(b"key").unwrap(), b"value");
}

#[test]
fn resize_in_reused_segment_exposes_no_old_bytes() {
    let index = create_index();
    let mut writer = TestWriter::new(&index);
    writer.put_value(b"old", NewValue::Raw(&[0xff; 1000]));
    writer.lock_entry(b"old").remove_record();
    writer.locks.unlock_shards();
    let segment_id = writer.seal_segment();
    index.segment_pool.try_lock_segment(segment_id).unwrap().free_segment();
    writer.seal_segment();
    assert_eq!(writer.segment_writer.id(), segment_id);

    writer.put_record(
        index.hash_key(0, b"new"),
        create_record(NewValue::Raw(b"abc")),
        RecordPadding::Resizable,
    );
    let mut entry = writer.lock_entry(b"new");
    assert!(entry.try_resize_in_place(11) && !entry.try_resize_in_place(12));
    assert_eq!(entry.as_raw_mut().unwrap(), b"abc\0\0\0\0\0\0\0\0");
    assert!(entry.try_resize_in_place(1) && entry.try_resize_in_place(3));
    assert_eq!(entry.as_raw_mut().unwrap(), b"a\0\0");
}

#[test]
fn heap_objects_are_dropped_exactly_once() {
    let index = create_index();
    let budget = Arc::clone(&index.segment_pool.budget);
    let blob = Arc::new(Blob::new(&budget, b"value"));
    let create_object = || NewValue::Object(HeapObject::new(&budget, HeapValue::String(Arc::clone(&blob))));
    let count_objects = || Arc::strong_count(&blob) - 1;
    let mut writer = TestWriter::new(&index);
    writer.put_value(b"key", create_object());
    assert!(writer.put_value(b"key", NewValue::Inherited).is_none());
    assert_eq!(writer.lock_entry(b"key").as_object_mut().unwrap().footprint.raw_bytes, 5);
    assert!(writer.put_value(b"key", create_object()).is_some());
    assert!(writer.lock_entry(b"key").remove_record().is_some());
    assert_eq!(count_objects(), 0);

    // A flush leaves an orphan, which the first segment scan frees.
    writer.put_value(b"key", create_object());
    let (shard_index, _) = writer.locks.get_shard_and_hash_tag(index.hash_key(0, b"key"));
    writer.locks.clear_shard(0, shard_index);
    let guard = index.segment_pool.try_lock_segment(writer.seal_segment()).unwrap();
    let mut orphan_count = 0;
    for header in guard.iter_records().chain(guard.iter_records()) {
        assert!(writer.locks.find_entry_for_record(header, |_| orphan_count += 1).is_none());
    }
    assert_eq!((orphan_count, count_objects()), (1, 0));
    guard.free_segment();

    writer.put_value(b"key", create_object());
    drop(writer);
    drop(index);
    assert_eq!(count_objects(), 0);
}

#[test]
fn segment_is_freed_only_when_sealed_and_dead() {
    let index = create_index();
    let pool = &index.segment_pool;
    let mut writer = TestWriter::new(&index);
    let segment = pool.get_segment(writer.segment_writer.id());
    writer.put_value(b"key", NewValue::Raw(b"old"));
    writer.put_value(b"key", NewValue::Raw(b"new"));
    assert_eq!((segment.used_bytes(), segment.get_garbage_bytes()), (20, 10));
    writer.lock_entry(b"key").remove_record();
    assert!(!segment.is_fully_dead());

    let segment_id = writer.seal_segment();
    let guard = pool.try_lock_segment(segment_id).unwrap();
    assert!(pool.try_lock_segment(segment_id).is_none());
    guard.advance_scan_offset(guard.iter_records().next().unwrap());
    assert_eq!((guard.iter_records().count(), segment.get_garbage_bytes()), (1, 10));
    guard.free_segment();
    assert_eq!(pool.budget.get_charged_bytes(MemoryCategory::Segments), 2 * SEGMENT_BYTES);
    assert!(pool.release_free_segment() && !pool.release_free_segment());
    assert_eq!(pool.budget.get_charged_bytes(MemoryCategory::Segments), SEGMENT_BYTES);
}

#[test]
fn expiry_queue_returns_earliest_records_in_order() {
    let index = create_index();
    let mut writer = TestWriter::new(&index);
    for time_ms in [30, 10, 40, 20] {
        writer.put_value(&[time_ms], NewValue::Raw(b""));
    }
    let mut guard = index.segment_pool.try_lock_segment(writer.seal_segment()).unwrap();
    assert_eq!(guard.rebuild_expiry_queue(3, |header| Some(header.get_key()[0].into())), Some(40));
    let due_keys: Vec<_> = std::iter::from_fn(|| Some(guard.pop_due_record(20)?.get_key()[0])).collect();
    assert_eq!((due_keys, guard.peek_expiry_time()), (vec![10, 20], Some(30)));
}

#[test]
fn index_matches_model_while_tables_grow_and_shrink() {
    let index = create_index();
    let mut writer = TestWriter::new(&index);
    let mut model = HashMap::new();
    let mut rng = fastrand::Rng::with_seed(2);
    for insert_percent in [90, 2, 50] {
        for _ in 0..25_000 {
            let key = rng.u16(..8000).to_le_bytes();
            assert_eq!(writer.get_value(&key).as_ref(), model.get(&key));
            if rng.u8(..100) < insert_percent {
                let value = generate_bytes(&mut rng, 8);
                writer.put_value(&key, NewValue::Raw(&value));
                model.insert(key, value);
            } else {
                writer.lock_entry(&key).remove_record();
                model.remove(&key);
            }
        }
        let mut visited_keys = Vec::new();
        for shard_index in index.iter_occupied_shards(0) {
            writer.locks.visit_records(
                0,
                shard_index,
                |_| true,
                |record| visited_keys.push(record.get_key().to_vec()),
            );
        }
        visited_keys.sort();
        let mut expected_keys: Vec<_> = model.keys().map(Vec::from).collect();
        expected_keys.sort();
        assert_eq!(visited_keys, expected_keys);
    }
}

/// The tag scan and the prefetch hints read hashbrown's private layout.
#[test]
fn hashbrown_layout_matches_tag_scan_and_prefetch_hints() {
    let index = create_index();
    let mut writer = TestWriter::new(&index);
    for number in 0..8000u16 {
        writer.put_value(&number.to_le_bytes(), NewValue::Raw(b""));
    }
    for number in (0..8000u16).step_by(3) {
        writer.lock_entry(&number.to_le_bytes()).remove_record();
    }
    drop(writer);
    assert_eq!(size_of::<ShardTableEntry>(), 5);
    for shard_index in 0..index.shard_count() {
        let table = index.get_shard(ShardId::new(0, shard_index)).read();
        let control_bytes = table.data_end().as_ptr().cast::<u8>();
        for bucket_index in 0..table.buckets() {
            // SAFETY: the table is locked, `bucket_index` is in range, and only occupied buckets are read.
            unsafe {
                let control_byte = *control_bytes.add(bucket_index);
                assert_eq!(control_byte < 128, table.is_bucket_full(bucket_index));
                if control_byte < 128 {
                    let bucket = table.bucket(bucket_index);
                    assert_eq!(bucket.as_ptr().addr(), control_bytes.addr() - 5 * (bucket_index + 1));
                    let header = RecordHeader::from_pointer(index.get_record_address(bucket.as_ref()));
                    assert_eq!(u64::from(control_byte), index.hash_record_key(header).hash >> 57);
                }
            }
        }
    }
}

#[test]
fn retained_locks_survive_unlock_but_not_drop_or_reuse() {
    let index = create_index();
    let key = index.hash_key(0, b"key");
    for is_set_reused in [false, true] {
        let mut locks = create_locks(&index);
        locks.lock_keys([key].into_iter());
        locks.retain_locks();
        locks.unlock_shards();
        assert!(is_key_locked(&index, key));
        if is_set_reused {
            assert!(!ShardLocks::new(&index, locks.take_locked_shard_set()).has_retained_locks());
        } else {
            drop(locks);
        }
        assert!(!is_key_locked(&index, key));
    }
}

#[test]
fn lock_keys_in_any_order_is_exclusive_and_deadlock_free() {
    const THREAD_COUNT: u64 = 8;
    const ROUND_COUNT: u64 = 500;
    // With the index lock, a thread that starts while no other runs skips the shard locks.
    for has_index_lock in [false, true] {
        let index = &KeyIndex::new(MemoryBudget::new(64 * MIB), has_index_lock).unwrap();
        let keys = [b"a", b"b", b"c", b"d"];
        for key in keys {
            TestWriter::new(index).put_value(key, NewValue::Raw(&[0; 8]));
        }
        std::thread::scope(|scope| {
            for seed in 0..THREAD_COUNT {
                scope.spawn(move || {
                    let mut rng = fastrand::Rng::with_seed(seed);
                    let mut hashed_keys = keys.map(|key| index.hash_key(0, key));
                    for _ in 0..ROUND_COUNT {
                        rng.shuffle(&mut hashed_keys);
                        let mut locks = create_locks(index);
                        locks.try_lock_index();
                        locks.lock_keys(hashed_keys.into_iter());
                        for key in hashed_keys {
                            let mut entry = locks.lock_entry(key);
                            let counter: &mut [u8; 8] = entry.as_raw_mut().unwrap().try_into().unwrap();
                            *counter = (u64::from_le_bytes(*counter) + 1).to_le_bytes();
                        }
                    }
                });
            }
        });
        for key in keys {
            assert_eq!(
                TestWriter::new(index).get_value(key).unwrap(),
                (THREAD_COUNT * ROUND_COUNT).to_le_bytes()
            );
        }
    }
}

#[test]
#[should_panic(expected = "the writer belongs to another pool")]
fn segment_writer_of_another_index_panics() {
    let [index, other_index] = [create_index(), create_index()];
    let mut writer = TestWriter::new(&index);
    writer.segment_writer = other_index.segment_pool.open_segment();
    writer.put_value(b"key", NewValue::Raw(b"value"));
}

#[test]
#[should_panic(expected = "the record belongs to another index")]
fn record_of_another_index_panics() {
    let [index, other_index] = [create_index(), create_index()];
    let mut writer = TestWriter::new(&other_index);
    writer.put_value(b"key", NewValue::Raw(b"value"));
    let guard = other_index.segment_pool.try_lock_segment(writer.seal_segment()).unwrap();
    create_locks(&index).find_entry_for_record(guard.iter_records().next().unwrap(), |_| ());
}

/// Fails if the other tests would pass only because the sanitizer sees neither the heap nor the arena.
#[cfg(address_sanitizer)]
#[test]
fn sanitizer_tracks_heap_and_arena() {
    use crate::sys::sanitizer::is_poisoned;

    let buffer = std::hint::black_box(vec![1u8; 64]);
    let heap_address = buffer.as_ptr();
    drop(buffer);
    assert!(is_poisoned(heap_address));

    let index = create_index();
    let mut writer = TestWriter::new(&index);
    writer.put_value(b"key", NewValue::Raw(b"value"));
    let mut entry = writer.lock_entry(b"key");
    let header = entry.as_record().unwrap().0;
    let record_address = header.start;
    assert!(!is_poisoned(record_address) && is_poisoned(record_address.wrapping_add(header.get_size())));
    entry.remove_record();
    index.segment_pool.try_lock_segment(writer.seal_segment()).unwrap().free_segment();
    assert!(is_poisoned(record_address));
}
