//! The description of a new record, and its encoding into a segment.

use super::*;

/// A record about to be written.
pub struct NewRecord<'a> {
    pub value_type: ValueType,
    pub expires_at_ms: Option<u64>,
    pub eviction: EvictionMetadata,
    pub metadata: NewStringMetadata<'a>,
    pub value: NewValue<'a>,
}

pub enum NewStringMetadata<'a> {
    /// An empty slice means no metadata. Only a string may have metadata.
    Explicit(&'a [u8]),
    /// The metadata of the record that this one replaces.
    Inherited,
}

pub enum NewValue<'a> {
    Raw(&'a [u8]),
    Compressed(&'a [u8]),
    Object(Box<HeapObject>),
    OnDisk(&'a [u8]),
    /// The value of the record that this one replaces.
    Inherited,
}

/// Space that a record reserves for in-place updates.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RecordPadding {
    None,
    ForExpiry,
    /// For an expiry time, and for a raw value of a different length.
    Resizable,
}

/// All the fields that determine a record's bytes.
pub struct RecordLayout<'a> {
    pub database: u8,
    pub eviction: EvictionMetadata,
    pub value_type: ValueType,
    pub encoding: ValueEncoding,
    pub expires_at_ms: Option<u64>,
    pub padding: RecordPadding,
    pub metadata: &'a [u8],
    pub key: &'a [u8],
    pub value: &'a [u8],
}

impl RecordLayout<'_> {
    #[inline]
    pub fn compute_size(&self) -> usize {
        self.compute_key_offset() + self.key.len() + self.compute_value_capacity()
    }

    /// # Safety
    /// `record_pointer` is valid for writes of [`compute_size`](Self::compute_size) bytes that no other thread can
    /// access yet.
    #[inline]
    pub unsafe fn write_record(&self, record_pointer: *mut u8) {
        let lengths = [self.key.len(), self.compute_value_capacity()].map(|length| {
            u16::try_from(length)
                .expect("keys over 65535 bytes are rejected, and such values are heap objects")
        });
        debug_assert!(!self.eviction.is_edited || self.value_type == ValueType::String);
        let type_code = if self.eviction.is_edited { EDITED_STRING } else { self.value_type as u8 };
        let format_flags = type_code
            | (self.encoding as u8) << ENCODING_SHIFT
            | self.get_expiry_format() << EXPIRY_FORMAT_SHIFT;
        // SAFETY: these writes lie within the `compute_size` bytes that the caller provides.
        unsafe {
            *record_pointer = self.database << DATABASE_SHIFT | self.eviction.to_bits();
            if self.has_wide_header() {
                *record_pointer.add(1) = format_flags | WIDE_HEADER_FLAG;
                record_pointer.add(2).cast::<[u16; 2]>().write_unaligned(lengths);
                if !self.metadata.is_empty() {
                    // `RecordHeader` computes the key offset as a `u16`.
                    assert!(
                        self.compute_key_offset() <= usize::from(u16::MAX),
                        "metadata of {} bytes is too long",
                        self.metadata.len()
                    );
                    *record_pointer.add(1) = format_flags | WIDE_HEADER_FLAG | STRING_WITH_METADATA;
                    record_pointer.add(6).cast::<u16>().write_unaligned(self.metadata.len() as u16);
                    record_pointer
                        .add(METADATA_OFFSET)
                        .copy_from_nonoverlapping(self.metadata.as_ptr(), self.metadata.len());
                }
            } else {
                record_pointer.add(1).cast::<[u8; 3]>().write([
                    format_flags,
                    lengths[0] as u8,
                    lengths[1] as u8,
                ]);
            }
            let key_pointer = record_pointer.add(self.compute_key_offset());
            write_expiry_time(key_pointer, self.get_expiry_format(), self.expires_at_ms);
            if self.get_expiry_format() == EXPIRY_40_BIT_RESIZABLE {
                key_pointer
                    .sub(7)
                    .cast::<u16>()
                    .write_unaligned(compute_padding_bytes(self.value.len()) as u16);
            }
            key_pointer.copy_from_nonoverlapping(self.key.as_ptr(), self.key.len());
            key_pointer.add(self.key.len()).copy_from_nonoverlapping(self.value.as_ptr(), self.value.len());
        }
    }

    #[inline]
    fn get_expiry_format(&self) -> u8 {
        select_expiry_format(self.expires_at_ms, self.padding)
    }

    #[inline]
    fn compute_value_capacity(&self) -> usize {
        self.value.len()
            + if self.get_expiry_format() == EXPIRY_40_BIT_RESIZABLE {
                compute_padding_bytes(self.value.len())
            } else {
                0
            }
    }

    #[inline]
    fn has_wide_header(&self) -> bool {
        self.key.len() | self.compute_value_capacity() > usize::from(u8::MAX) || !self.metadata.is_empty()
    }

    #[inline]
    fn compute_key_offset(&self) -> usize {
        let lengths_end_offset = match self.metadata.len() {
            0 if self.has_wide_header() => 6,
            0 => 4,
            metadata_len => METADATA_OFFSET + metadata_len,
        };
        lengths_end_offset + usize::from(EXPIRY_FIELD_BYTES[usize::from(self.get_expiry_format())])
    }
}
