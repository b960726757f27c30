//! Serializes keys into chunks.

use std::collections::VecDeque;
use std::sync::Arc;
use std::{io, mem};

use super::chunk;
use crate::codec::{self, SentDictionaries};
use crate::memory::{KIB, MemoryCategory, MemoryCharge};
use crate::store::disk::{DiskLocation, PendingReads};
use crate::store::format::chunk_entry::{ChunkEntry, EDITED_STRING_KEY, EntryType};
use crate::store::format::large_value::LargeValueEncoder;
use crate::store::format::single_value::LoadedValue;
use crate::store::raw::{HashedKey, LockedRecord, StoredValue};
use crate::store::{Store, StoreError, StoreGuard};

/// The number of pending exports whose values, if small, are read ahead from the disk tier.
const READ_AHEAD_COUNT: usize = 32;
const MAX_READ_AHEAD_VALUE_BYTES: usize = 64 * KIB;

/// The encoder of one stream. Keys are added under their shard locks; chunks are taken without a lock.
pub struct KeyExporter {
    store: Arc<Store>,
    pub(super) exports_stubs: bool,
    dictionaries: SentDictionaries,
    pending_exports: VecDeque<PendingExport>,
    /// The memory of `pending_exports`, excluding shared heap values.
    charge: MemoryCharge,
    /// The size of the heap values added since `pending_exports` was last empty.
    shared_value_bytes: usize,
    /// The chunk being filled. It follows all of `pending_exports` in the stream.
    open_chunk: Vec<u8>,
    /// The last value that could not be read from the disk tier.
    failed_read: Option<(io::ErrorKind, Box<PendingDiskValue>)>,
}

enum PendingExport {
    Chunk(Vec<u8>),
    /// A value that is shared with the store, and encoded incrementally as its chunks are taken.
    HeapValue(LargeValueEncoder),
    OnDisk(Box<PendingDiskValue>),
}

/// A key whose value is read from the disk tier when it reaches the front of the queue.
struct PendingDiskValue {
    entry_header: ChunkEntry<'static>,
    key: Box<[u8]>,
    location: DiskLocation,
    reads: PendingReads,
}

impl PendingDiskValue {
    fn get_memory_bytes(&self) -> usize {
        2 * size_of::<Self>() + self.key.len()
    }
}

impl KeyExporter {
    pub fn new(store: &Store) -> Self {
        Self {
            store: store.to_arc(),
            exports_stubs: false,
            dictionaries: SentDictionaries::default(),
            pending_exports: VecDeque::new(),
            charge: store.budget.charge_bytes(MemoryCategory::Other, 0),
            shared_value_bytes: 0,
            open_chunk: Vec::new(),
            failed_read: None,
        }
    }

    pub fn is_empty(&self) -> bool {
        self.pending_exports.is_empty() && self.open_chunk.is_empty()
    }

    /// Returns the memory of the data that has not been taken yet, excluding shared heap values.
    pub fn get_backlog_bytes(&self) -> usize {
        self.charge.size_bytes() + self.open_chunk.len()
    }

    /// Returns the backlog plus the shared heap values, which evicting their keys would not free.
    pub fn get_retained_bytes(&self) -> usize {
        self.get_backlog_bytes() + self.shared_value_bytes
    }

    /// Returns the next chunk, even a partly filled one, or `None` if none remains. It blocks on a value in the disk
    /// tier, unless the reads of [`get_next_reads`](Self::get_next_reads) have completed.
    pub fn take_next_chunk(&mut self) -> Option<Vec<u8>> {
        if self.pending_exports.is_empty() {
            self.shared_value_bytes = 0;
            self.close_chunk();
        }
        self.take_next_full_chunk()
    }

    /// Like [`take_next_chunk`](Self::take_next_chunk), but does not return the chunk that is being filled.
    pub fn take_next_full_chunk(&mut self) -> Option<Vec<u8>> {
        self.start_read_ahead();
        let mut bytes = match self.pending_exports.pop_front()? {
            PendingExport::OnDisk(value) => self.encode_disk_value(value),
            PendingExport::Chunk(bytes) => {
                self.charge.set_size(self.charge.size_bytes() - bytes.capacity());
                bytes
            }
            PendingExport::HeapValue(mut encoder) => {
                let mut bytes = vec![0; chunk::HEADER_BYTES];
                if encoder.write_next_part(&self.store.clock, &mut bytes) {
                    self.pending_exports.push_front(PendingExport::HeapValue(encoder));
                }
                bytes
            }
        };
        chunk::write_header(&mut bytes);
        Some(bytes)
    }

    /// Returns an error if a value could not be read from the disk tier. The stream then has a tombstone for that
    /// key, so the caller must discard the last chunk taken and all later ones.
    pub fn check_reads(&self) -> io::Result<()> {
        self.failed_read.as_ref().map_or(Ok(()), |&(error_kind, _)| {
            Err(io::Error::new(error_kind, format!("cannot read a value from the disk tier: {error_kind}")))
        })
    }

    /// Like [`take_next_chunk`](Self::take_next_chunk), but a failed disk read is an error, and the next call
    /// repeats that read.
    pub fn try_take_next_chunk(&mut self) -> io::Result<Option<Vec<u8>>> {
        let chunk = self.take_next_chunk();
        let result = self.check_reads();
        if let Some((_, mut value)) = self.failed_read.take() {
            value.reads = PendingReads::default();
            self.charge.set_size(self.charge.size_bytes() + value.get_memory_bytes());
            self.pending_exports.push_front(PendingExport::OnDisk(value));
        }
        result.map(|()| chunk)
    }

    /// Moves everything added so far to a new exporter, from which chunks are only taken. They precede the chunks
    /// that `self` produces later.
    pub fn split_off_pending(&mut self) -> Self {
        self.close_chunk();
        let mut new_exporter = Self::new(&self.store);
        mem::swap(&mut new_exporter.pending_exports, &mut self.pending_exports);
        mem::swap(&mut new_exporter.charge, &mut self.charge);
        new_exporter.shared_value_bytes = mem::take(&mut self.shared_value_bytes);
        new_exporter
    }

    /// Closes the current chunk. Later chunks are for a new importer, and repeat the dictionaries that they need.
    pub fn reset_dictionaries(&mut self) {
        self.close_chunk();
        self.dictionaries = SentDictionaries::default();
    }

    /// Adds the current value of `key`, or a tombstone if it is absent, and returns true if it exists.
    /// This does not count as an access for eviction. The key's shard stays locked, as after any lookup.
    pub fn export_key(&mut self, store: &mut StoreGuard, key: HashedKey) -> bool {
        let shared_store = store.store();
        let mut entry = store.locks.lock_entry(key);
        store.writer.expire_entry_if_due(&mut entry);
        let database = shared_store.get_logical_database(key.get_physical_database());
        match entry.as_record() {
            Some(record) => self.add_record(shared_store, database, record),
            None if key.bytes().len() > crate::store::MAX_KEY_BYTES => {}
            None => self.push_entry(ChunkEntry {
                database,
                ..ChunkEntry::new(EntryType::Tombstone, key.bytes(), &[])
            }),
        }
        entry.as_record().is_some()
    }

    /// Adds a record of the effect log. `payload` must not exceed [`chunk::TARGET_BYTES`].
    pub fn add_effect(&mut self, header: &[u8], payload: &[u8]) {
        self.push_entry(ChunkEntry::new(EntryType::Effect, header, payload));
    }

    /// Starts and returns the disk reads that the next chunk requires.
    pub fn get_next_reads(&mut self) -> PendingReads {
        self.start_read_ahead();
        if let Some(PendingExport::OnDisk(value)) = self.pending_exports.front() {
            value.reads.clone()
        } else {
            PendingReads::default()
        }
    }

    /// Adds `record` to the stream as a key of the logical database `database`.
    pub(in crate::store) fn add_record(&mut self, store: &Store, database: u8, record: LockedRecord) {
        let expires_at_unix_ms = record.get_expiry_time().map(|time_ms| store.clock.to_unix_ms(time_ms));
        let value_type = record.get_value_type();
        let eviction = record.get_eviction_metadata();
        let key = record.get_key();
        let build_entry = |entry_type, payload| ChunkEntry {
            entry_type,
            database,
            value_type,
            eviction,
            expires_at_unix_ms,
            key,
            payload,
        };
        let is_presumed_counter = matches!(record.get_stored_value(), StoredValue::Raw(bytes) if build_entry(EntryType::Raw, bytes).is_presumed_counter());
        if record.has_metadata() || eviction.is_edited != is_presumed_counter {
            let metadata_key = if eviction.is_edited { EDITED_STRING_KEY } else { &[] };
            append_entry(
                &mut self.open_chunk,
                ChunkEntry::new(EntryType::StringMetadata, metadata_key, record.get_metadata()),
            );
        }
        match record.get_stored_value() {
            StoredValue::Raw(bytes) => self.push_entry(build_entry(EntryType::Raw, bytes)),
            StoredValue::Compressed(frame) => {
                self.export_dictionaries(codec::get_dictionary_mask(frame));
                self.push_entry(build_entry(EntryType::Frame, frame));
            }
            StoredValue::OnDisk(stub) => {
                if let Some(frame_header) = stub.get_frame_header() {
                    self.export_dictionaries(codec::get_dictionary_mask(frame_header));
                }
                let Some(tier) = store.disk_tier().filter(|_| !self.exports_stubs) else {
                    return self.push_entry(build_entry(EntryType::OnDisk, stub.0));
                };
                let entry_header =
                    ChunkEntry { key: &[], payload: &[], ..build_entry(EntryType::Tombstone, &[]) };
                let value = PendingDiskValue {
                    entry_header,
                    key: key.into(),
                    location: tier.retain_location(stub, value_type),
                    reads: PendingReads::default(),
                };
                self.close_chunk();
                self.charge.set_size(self.charge.size_bytes() + value.get_memory_bytes());
                self.pending_exports.push_back(PendingExport::OnDisk(Box::new(value)));
            }
            StoredValue::Object(object) => {
                let encoder = LargeValueEncoder::with_frames(object.value.clone());
                self.export_dictionaries(encoder.get_dictionary_mask());
                self.shared_value_bytes += object.footprint.stored_bytes;
                self.push_entry(build_entry(
                    EntryType::LargeValueStart,
                    &(object.footprint.stored_bytes as u64).to_le_bytes(),
                ));
                self.close_chunk();
                self.pending_exports.push_back(PendingExport::HeapValue(encoder));
            }
        }
    }

    fn export_dictionaries(&mut self, dictionary_mask: u64) {
        self.dictionaries.send_new_dictionaries(&self.store.codecs, dictionary_mask, |slot, dictionary| {
            append_entry(&mut self.open_chunk, ChunkEntry::new(EntryType::Dictionary, &[slot], dictionary));
        });
    }

    fn start_read_ahead(&mut self) {
        for (index, pending_export) in self.pending_exports.iter_mut().take(READ_AHEAD_COUNT).enumerate() {
            if let PendingExport::OnDisk(value) = pending_export
                && value.reads.is_empty()
                && (index == 0 || value.location.estimate_read_bytes() <= MAX_READ_AHEAD_VALUE_BYTES)
            {
                value.location.start_reads(&mut value.reads);
            }
        }
    }

    /// Returns the first chunk of a value from the disk tier, without its header. A corrupt value becomes a tombstone.
    fn encode_disk_value(&mut self, pending_value: Box<PendingDiskValue>) -> Vec<u8> {
        let PendingDiskValue { entry_header, key, location, .. } = &*pending_value;
        let mut bytes = Vec::new();
        self.charge.set_size(self.charge.size_bytes() - pending_value.get_memory_bytes());
        let mut write_entry = |entry_type, payload: &[u8]| {
            append_entry(&mut bytes, ChunkEntry { entry_type, key, payload, ..*entry_header })
        };
        let value = location.read_value(key);
        if let Err(StoreError::DiskRead(error_kind)) = value {
            write_entry(EntryType::Tombstone, &[]);
            self.failed_read = Some((error_kind, pending_value));
            return bytes;
        }
        match value.unwrap_or(None) {
            Some(LoadedValue::Raw(raw_bytes)) => write_entry(EntryType::Raw, &raw_bytes),
            Some(LoadedValue::Frame(frame)) => write_entry(EntryType::Frame, &frame),
            Some(LoadedValue::Heap(value)) => {
                write_entry(EntryType::LargeValueStart, &(value.get_heap_bytes() as u64).to_le_bytes());
                self.pending_exports.push_front(PendingExport::HeapValue(LargeValueEncoder::new(value)));
            }
            None => write_entry(EntryType::Tombstone, &[]),
        }
        bytes
    }

    fn push_entry(&mut self, entry: ChunkEntry) {
        append_entry(&mut self.open_chunk, entry);
        if self.open_chunk.len() >= chunk::TARGET_BYTES {
            self.close_chunk();
            self.open_chunk.reserve(chunk::TARGET_BYTES + chunk::TARGET_BYTES / 4);
        }
    }

    fn close_chunk(&mut self) {
        if !self.open_chunk.is_empty() {
            self.charge.set_size(self.charge.size_bytes() + self.open_chunk.capacity());
            self.pending_exports.push_back(PendingExport::Chunk(mem::take(&mut self.open_chunk)));
        }
    }
}

fn append_entry(chunk: &mut Vec<u8>, entry: ChunkEntry) {
    chunk.resize(chunk.len().max(chunk::HEADER_BYTES), 0);
    entry.write_entry(chunk);
}
