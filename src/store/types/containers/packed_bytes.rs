//! Copy-on-write bytes of a packed collection, borrowed from its record where possible.

use std::ops::{Deref, DerefMut};

use super::footprint;

pub enum PackedBytes<'a> {
    /// Borrowed from a record, read-only.
    Shared(&'a [u8]),
    /// Borrowed from a record, and edited in place unless the length changes.
    Exclusive(&'a mut [u8]),
    Owned(Vec<u8>),
}

impl PackedBytes<'_> {
    pub fn is_in_record(&self) -> bool {
        !matches!(self, Self::Owned(_))
    }

    /// Returns the allocation size of the owned bytes, or the size that a copy of borrowed bytes would have.
    pub fn get_heap_bytes(&self) -> usize {
        footprint::round_to_size_class(if let Self::Owned(bytes) = self {
            bytes.capacity()
        } else {
            self.len()
        })
    }

    #[inline]
    pub fn into_owned(self) -> PackedBytes<'static> {
        PackedBytes::Owned(if let Self::Owned(bytes) = self { bytes } else { self.to_vec() })
    }

    #[inline]
    pub fn to_mut(&mut self) -> &mut Vec<u8> {
        /// Avoids a reallocation for most insertions.
        const SPARE_CAPACITY_BYTES: usize = 128;
        if self.is_in_record() {
            let mut owned_bytes = Vec::with_capacity(self.len() + self.len() / 2 + SPARE_CAPACITY_BYTES);
            owned_bytes.extend_from_slice(self);
            *self = Self::Owned(owned_bytes);
        }
        let Self::Owned(bytes) = self else { unreachable!("borrowed bytes were converted to Owned above") };
        bytes
    }
}

impl Default for PackedBytes<'_> {
    fn default() -> Self {
        Self::Shared(&[])
    }
}

impl Clone for PackedBytes<'_> {
    fn clone(&self) -> Self {
        Self::Owned(self.to_vec())
    }
}

impl Deref for PackedBytes<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Shared(bytes) => bytes,
            Self::Exclusive(bytes) => bytes,
            Self::Owned(bytes) => bytes,
        }
    }
}

impl DerefMut for PackedBytes<'_> {
    #[inline]
    fn deref_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Exclusive(bytes) => bytes,
            _ => self.to_mut(),
        }
    }
}
