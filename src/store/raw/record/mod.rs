//! The layout of one key and its value in a segment. Records are contiguous and unaligned.
//!
//! ```text
//! state     1 byte    database:4  lock key:1  frequency:2  dead:1    (atomic)
//! format    1 byte    wide header:1  expiry format:2  encoding:2  value type:3
//! lengths   2 bytes   of the key and the value; 4 bytes in a wide header
//! metadata  a 2-byte length and the bytes, only for a string with metadata; implies a wide header
//! unused    2 bytes   the unused part of the value's length, only in a resizable record
//! expiry    0, 5 or 8 bytes; five zero bytes mean no expiry time
//! key
//! value     raw bytes, a compressed frame, a heap object's address, or a disk stub
//! ```

mod encode;

use std::marker::PhantomData;
use std::ops::Deref;
use std::slice;
use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

pub(super) use encode::RecordLayout;
pub use encode::{NewRecord, NewStringMetadata, NewValue, RecordPadding};

use crate::codec;
use crate::store::stub::DiskStub;
use crate::store::value::{HeapObject, ValueFootprint, ValueType};

pub const MAX_KEY_BYTES: usize = u16::MAX as usize;

const DEAD_FLAG: u8 = 1;
const FREQUENCY_SHIFT: u8 = 1;
const LOCK_KEY_FLAG: u8 = 1 << 3;
const DATABASE_SHIFT: u8 = 4;

const VALUE_TYPE_MASK: u8 = 7;
/// Type code of a string that has metadata. No [`ValueType`] uses it.
const STRING_WITH_METADATA: u8 = 7;
/// Type code of a string with [`EvictionMetadata::is_edited`] set. An edit removes the metadata, so it has none.
const EDITED_STRING: u8 = 6;
const METADATA_OFFSET: usize = 8;
const ENCODING_SHIFT: u8 = 3;
const EXPIRY_FORMAT_SHIFT: u8 = 5;
const WIDE_HEADER_FLAG: u8 = 1 << 7;
const EXPIRY_40_BIT: u8 = 1;
const EXPIRY_64_BIT: u8 = 2;
/// `EXPIRY_40_BIT`, preceded by the count of unused value bytes.
const EXPIRY_40_BIT_RESIZABLE: u8 = 3;
/// Indexed by expiry format.
const EXPIRY_FIELD_BYTES: [u8; 4] = [0, 5, 8, 7];

/// 2026-01-01 UTC. 40 bits of milliseconds cover the next 34 years; other expiry times take 64 bits.
const EXPIRY_EPOCH_MS: u64 = 1_767_225_600_000;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueEncoding {
    Raw,
    Compressed,
    Object,
    OnDisk,
}

/// The per-key input of the eviction policy.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct EvictionMetadata {
    /// Accesses since the last eviction scan, saturating at [`EvictionMetadata::MAX_FREQUENCY`].
    pub frequency: u8,
    /// A string that was written with NX. With a TTL it is a lock, and counts against the lock quota.
    pub is_lock_key: bool,
    /// A string that was modified in place since it was last overwritten, such as a counter or a bitmap.
    pub is_edited: bool,
}

impl EvictionMetadata {
    pub const MAX_FREQUENCY: u8 = 3;

    pub fn with_frequency(frequency: u8) -> Self {
        Self { frequency, ..Self::default() }
    }

    fn to_bits(self) -> u8 {
        self.frequency.min(Self::MAX_FREQUENCY) << FREQUENCY_SHIFT
            | if self.is_lock_key { LOCK_KEY_FLAG } else { 0 }
    }
}

/// The parts of a record that can be read without its shard lock.
#[derive(Clone, Copy)]
pub struct RecordHeader<'a> {
    pub(super) start_pointer: *mut u8,
    format_flags: u8,
    key_offset: u16,
    key_len: u16,
    value_len: u16,
    segment: PhantomData<&'a [u8]>,
}

impl<'a> RecordHeader<'a> {
    /// # Safety
    /// A completely written record starts at `start`, and its segment is not freed during `'a`.
    #[inline]
    pub(super) unsafe fn from_pointer(start_pointer: *mut u8) -> Self {
        // SAFETY: these bytes belong to the record and never change.
        let (format_flags, lengths_end_offset, key_len, value_len) = unsafe {
            let format_flags = *start_pointer.add(1);
            if format_flags & WIDE_HEADER_FLAG == 0 {
                (format_flags, 4, u16::from(*start_pointer.add(2)), u16::from(*start_pointer.add(3)))
            } else {
                let [key_len, value_len] = start_pointer.add(2).cast::<[u16; 2]>().read_unaligned();
                let lengths_end_offset = match format_flags & VALUE_TYPE_MASK {
                    STRING_WITH_METADATA => {
                        METADATA_OFFSET as u16 + start_pointer.add(6).cast::<u16>().read_unaligned()
                    }
                    _ => 6,
                };
                (format_flags, lengths_end_offset, key_len, value_len)
            }
        };
        let key_offset = lengths_end_offset
            + u16::from(EXPIRY_FIELD_BYTES[usize::from(format_flags >> EXPIRY_FORMAT_SHIFT & 3)]);
        Self { start_pointer, format_flags, key_offset, key_len, value_len, segment: PhantomData }
    }

    #[inline]
    pub fn get_key(self) -> &'a [u8] {
        // SAFETY: the key lies within the record and never changes.
        unsafe { slice::from_raw_parts(self.start_pointer.add(self.key_offset.into()), self.key_len.into()) }
    }

    /// Returns the size of the record in its segment, in bytes.
    #[inline]
    pub fn get_size(self) -> usize {
        usize::from(self.key_offset) + usize::from(self.key_len) + usize::from(self.value_len)
    }

    #[inline]
    pub fn get_value_type(self) -> ValueType {
        ValueType::from_bits(self.format_flags & VALUE_TYPE_MASK)
    }

    #[inline]
    pub fn has_metadata(self) -> bool {
        self.format_flags & VALUE_TYPE_MASK == STRING_WITH_METADATA
    }

    /// Returns the string's metadata, or an empty slice if it has none.
    pub fn get_metadata(self) -> &'a [u8] {
        if !self.has_metadata() {
            return &[];
        }
        // SAFETY: the metadata and its length lie within the record and never change.
        unsafe {
            let metadata_len = self.start_pointer.add(6).cast::<u16>().read_unaligned();
            slice::from_raw_parts(self.start_pointer.add(METADATA_OFFSET), metadata_len.into())
        }
    }

    #[inline]
    pub fn get_encoding(self) -> ValueEncoding {
        match self.format_flags >> ENCODING_SHIFT & 3 {
            0 => ValueEncoding::Raw,
            1 => ValueEncoding::Compressed,
            2 => ValueEncoding::Object,
            _ => ValueEncoding::OnDisk,
        }
    }

    /// Returns true if the record has an expiry field, even one that holds no expiry time.
    #[inline]
    pub fn has_expiry_field(self) -> bool {
        self.get_expiry_format() != 0
    }

    #[inline]
    pub fn get_stub(self) -> Option<DiskStub<'a>> {
        // SAFETY: a stub lies within the record, and unlike other values never changes.
        (self.get_encoding() == ValueEncoding::OnDisk)
            .then(|| DiskStub(unsafe { &*self.get_value_pointer() }))
    }

    #[inline]
    pub fn get_physical_database(self) -> u8 {
        self.get_state_byte().load(Relaxed) >> DATABASE_SHIFT
    }

    #[inline]
    pub fn is_dead(self) -> bool {
        self.get_state_byte().load(Relaxed) & DEAD_FLAG != 0
    }

    #[inline]
    pub fn get_eviction_metadata(self) -> EvictionMetadata {
        let state = self.get_state_byte().load(Relaxed);
        EvictionMetadata {
            frequency: state >> FREQUENCY_SHIFT & EvictionMetadata::MAX_FREQUENCY,
            is_lock_key: state & LOCK_KEY_FLAG != 0,
            is_edited: self.format_flags & VALUE_TYPE_MASK == EDITED_STRING,
        }
    }

    #[inline]
    fn get_state_byte(self) -> &'a AtomicU8 {
        // SAFETY: once a record is published, its first byte is only accessed atomically.
        unsafe { AtomicU8::from_ptr(self.start_pointer) }
    }

    #[inline]
    fn get_expiry_format(self) -> u8 {
        self.format_flags >> EXPIRY_FORMAT_SHIFT & 3
    }

    #[inline]
    fn get_key_pointer(self) -> *mut u8 {
        self.start_pointer.wrapping_add(self.key_offset.into())
    }

    /// Returns the value field, including the unused bytes of a resizable record.
    #[inline]
    fn get_value_pointer(self) -> *mut [u8] {
        std::ptr::slice_from_raw_parts_mut(
            self.get_key_pointer().wrapping_add(self.key_len.into()),
            self.value_len.into(),
        )
    }

    /// Returns the value field without the unused bytes of a resizable record.
    ///
    /// # Safety
    /// The shard lock is held.
    #[inline]
    pub(super) unsafe fn get_used_value_pointer(self) -> *mut [u8] {
        // SAFETY: the shard lock excludes concurrent writes to the field.
        let unused_bytes = self
            .get_unused_length_pointer()
            .map_or(0, |field_pointer| unsafe { field_pointer.read_unaligned() });
        std::ptr::slice_from_raw_parts_mut(
            self.get_value_pointer().cast(),
            usize::from(self.value_len - unused_bytes),
        )
    }

    /// Sets the value's length to `new_len`, zero-filling added bytes. Returns false unless [`Self::can_resize_in_place`].
    ///
    /// # Safety
    /// The shard lock is held, and nothing borrows the value.
    #[inline]
    pub(super) unsafe fn try_resize_in_place(self, new_len: usize) -> bool {
        let Some(field_pointer) =
            self.get_unused_length_pointer().filter(|_| self.can_resize_in_place(new_len))
        else {
            return false;
        };
        // SAFETY: the caller guarantees exclusive access, and `new_len` is within the value field.
        unsafe {
            let old_len = usize::from(self.value_len - field_pointer.read_unaligned());
            if new_len > old_len {
                // The unused bytes may contain another key's deleted value.
                self.get_value_pointer().cast::<u8>().add(old_len).write_bytes(0, new_len - old_len);
            }
            field_pointer.write_unaligned(self.value_len - new_len as u16);
        }
        true
    }

    /// Returns true if the record is resizable, and `new_len` fits its capacity with at most 4x the initial padding.
    #[inline]
    pub fn can_resize_in_place(self, new_len: usize) -> bool {
        let capacity_bytes = usize::from(self.value_len);
        self.get_expiry_format() == EXPIRY_40_BIT_RESIZABLE
            && new_len <= capacity_bytes
            && capacity_bytes <= new_len + 4 * compute_padding_bytes(new_len)
    }

    #[inline]
    fn get_unused_length_pointer(self) -> Option<*mut u16> {
        let field_bytes = EXPIRY_FIELD_BYTES[usize::from(EXPIRY_40_BIT_RESIZABLE)];
        (self.get_expiry_format() == EXPIRY_40_BIT_RESIZABLE)
            .then(|| self.get_key_pointer().wrapping_sub(field_bytes.into()).cast())
    }

    /// # Safety
    /// The encoding is [`ValueEncoding::Object`], and the shard lock is held.
    pub(super) unsafe fn get_object_pointer(self) -> *mut HeapObject {
        // SAFETY: the value of such a record is an address, whose provenance `put_record` exposed.
        std::ptr::with_exposed_provenance_mut(unsafe {
            self.get_value_pointer().cast::<usize>().read_unaligned()
        })
    }

    /// Sets the expiry time in place. Returns false if the record's expiry field cannot represent it.
    ///
    /// # Safety
    /// The shard lock is held.
    #[inline]
    pub(super) unsafe fn try_set_expiry_time(self, expires_at_ms: Option<u64>) -> bool {
        let expiry_format = self.get_expiry_format();
        let padding = match expiry_format {
            EXPIRY_40_BIT => RecordPadding::ForExpiry,
            EXPIRY_40_BIT_RESIZABLE => RecordPadding::Resizable,
            _ => RecordPadding::None,
        };
        let is_representable = select_expiry_format(expires_at_ms, padding) == expiry_format;
        if is_representable {
            // SAFETY: the field has this format's width, and the shard lock excludes concurrent access.
            unsafe { write_expiry_time(self.get_key_pointer(), expiry_format, expires_at_ms) };
        }
        is_representable
    }

    /// Sets the dead flag. Writers of the state byte hold the shard lock, so no atomic read-modify-write is needed.
    pub(super) fn mark_dead(self) {
        self.get_state_byte().store(self.get_state_byte().load(Relaxed) | DEAD_FLAG, Relaxed);
    }
}

/// A live record whose shard lock is held.
#[derive(Clone, Copy)]
pub struct LockedRecord<'a>(pub(super) RecordHeader<'a>);

/// A record's value in its stored encoding.
pub enum StoredValue<'a> {
    Raw(&'a [u8]),
    Compressed(&'a [u8]),
    Object(&'a HeapObject),
    OnDisk(DiskStub<'a>),
}

impl<'a> LockedRecord<'a> {
    #[inline]
    pub fn get_expiry_time(self) -> Option<u64> {
        let expiry_format = self.get_expiry_format();
        if expiry_format == 0 {
            return None;
        }
        // SAFETY: the eight bytes before the key lie in the record, after its state byte; the shard lock is held.
        let field_bits =
            u64::from_le(unsafe { self.get_key_pointer().sub(8).cast::<u64>().read_unaligned() });
        if expiry_format == EXPIRY_64_BIT {
            Some(field_bits)
        } else {
            (field_bits >> 24 != 0).then_some(EXPIRY_EPOCH_MS + (field_bits >> 24))
        }
    }

    #[inline]
    pub fn get_stored_value(self) -> StoredValue<'a> {
        // SAFETY: the shard lock is held, and modifying a value borrows its `IndexEntry` mutably, which ends `'a`.
        unsafe {
            match self.get_encoding() {
                ValueEncoding::Raw => StoredValue::Raw(&*self.get_used_value_pointer()),
                ValueEncoding::Compressed => StoredValue::Compressed(&*self.get_value_pointer()),
                ValueEncoding::Object => StoredValue::Object(&*self.get_object_pointer()),
                ValueEncoding::OnDisk => StoredValue::OnDisk(DiskStub(&*self.get_value_pointer())),
            }
        }
    }

    /// Returns the earliest expiry time of the record and of its hash fields.
    #[inline(always)]
    pub fn get_next_expiry_time(self) -> Option<u64> {
        match self.get_stored_value() {
            StoredValue::Object(object) => {
                self.get_expiry_time().into_iter().chain(object.value.get_next_field_expiry()).min()
            }
            _ => self.get_expiry_time(),
        }
    }

    #[inline]
    pub fn get_footprint(self) -> ValueFootprint {
        match self.get_stored_value() {
            StoredValue::Raw(bytes) => ValueFootprint { raw_bytes: bytes.len(), stored_bytes: bytes.len() },
            StoredValue::Compressed(frame) => {
                ValueFootprint { raw_bytes: codec::read_raw_len(frame), stored_bytes: frame.len() }
            }
            StoredValue::Object(object) => object.footprint,
            StoredValue::OnDisk(stub) => stub.get_footprint(),
        }
    }

    /// Returns about the size of the value in the disk tier, which stores the elements of a collection uncompressed.
    pub fn estimate_disk_bytes(self) -> usize {
        match self.get_stored_value() {
            StoredValue::Object(object) if object.value.as_pages().is_some() => object.footprint.raw_bytes,
            _ => self.get_footprint().stored_bytes,
        }
    }

    /// Returns the size of the record plus that of its heap object.
    #[inline]
    pub fn get_memory_bytes(self) -> usize {
        self.get_size()
            + if self.get_encoding() == ValueEncoding::Object { self.get_footprint().stored_bytes } else { 0 }
    }

    /// Records an access. A saturated counter is not written, so a hot key's cache line stays shared.
    #[inline]
    pub fn increment_frequency(self) {
        let state = self.get_state_byte().load(Relaxed);
        if state >> FREQUENCY_SHIFT & EvictionMetadata::MAX_FREQUENCY < EvictionMetadata::MAX_FREQUENCY {
            self.get_state_byte().store(state + (1 << FREQUENCY_SHIFT), Relaxed);
        }
    }
}

impl<'a> Deref for LockedRecord<'a> {
    type Target = RecordHeader<'a>;

    #[inline]
    fn deref(&self) -> &RecordHeader<'a> {
        &self.0
    }
}

#[inline]
fn select_expiry_format(expires_at_ms: Option<u64>, padding: RecordPadding) -> u8 {
    match (expires_at_ms, padding) {
        (Some(expires_at_ms), _)
            if !(EXPIRY_EPOCH_MS + 1..EXPIRY_EPOCH_MS + (1 << 40)).contains(&expires_at_ms) =>
        {
            EXPIRY_64_BIT
        }
        (None, RecordPadding::None) => 0,
        (_, RecordPadding::Resizable) => EXPIRY_40_BIT_RESIZABLE,
        _ => EXPIRY_40_BIT,
    }
}

/// Returns the initial unused capacity of a resizable record whose value has `value_len` bytes.
#[inline]
fn compute_padding_bytes(value_len: usize) -> usize {
    value_len / 8 + 8
}

/// # Safety
/// A writable field of the width of `expiry_format` ends at `end_pointer`.
#[inline]
unsafe fn write_expiry_time(end_pointer: *mut u8, expiry_format: u8, expires_at_ms: Option<u64>) {
    let time_ms = expires_at_ms.unwrap_or(EXPIRY_EPOCH_MS);
    // SAFETY: the caller provides the field.
    unsafe {
        match expiry_format {
            EXPIRY_40_BIT | EXPIRY_40_BIT_RESIZABLE => end_pointer
                .sub(5)
                .copy_from_nonoverlapping((time_ms - EXPIRY_EPOCH_MS).to_le_bytes().as_ptr(), 5),
            EXPIRY_64_BIT => end_pointer.sub(8).cast::<u64>().write_unaligned(time_ms.to_le()),
            _ => {}
        }
    }
}
