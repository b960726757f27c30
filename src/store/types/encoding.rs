//! A generic collection that is packed while small and converts permanently to a large encoding.

use either::Either::{Left, Right};

use super::PackedBytes;
use super::containers::footprint;
use super::containers::packed::PackedEntries;
use super::containers::page_deque::PageDeque;
use super::containers::table::{PagedHashTable, TableEntry};
use crate::codec::FrameSet;

/// A collection with the large encoding `L`. While packed, it may borrow a record's bytes.
#[derive(Clone)]
pub struct Collection<'a, L>(pub(super) CollectionEncoding<'a, L>);

#[derive(Clone)]
pub enum CollectionEncoding<'a, L> {
    Packed(PackedEntries<'a>),
    Large(Box<L>),
}

/// A heap-allocated encoding. Its methods implement the [`Collection`] methods of the same names.
pub trait LargeEncoding: Clone + Send + Sync + 'static {
    /// The number of packed entries per element.
    const ENTRIES_PER_ELEMENT: usize;

    fn from_packed(packed: &PackedEntries) -> Self;
    fn len(&self) -> usize;
    fn get_heap_bytes(&self) -> usize;
    fn estimate_growth_bytes(&self, element_count: usize) -> usize;
    fn as_pages(&self) -> &PageDeque;
    fn as_pages_mut(&mut self) -> &mut PageDeque;

    fn get_next_field_expiry(&self) -> Option<u64> {
        None
    }
}

impl<'a, L: LargeEncoding> Collection<'a, L> {
    /// Wraps `bytes` previously returned by [`as_packed`](Self::as_packed), in O(1).
    #[inline]
    pub fn from_packed(bytes: PackedBytes<'a>) -> Self {
        Self(CollectionEncoding::Packed(PackedEntries::from_bytes(bytes)))
    }

    /// Returns the bytes to store in a record (at most 8 KiB), or `None` in the large encoding.
    #[inline]
    pub fn as_packed(&self) -> Option<&PackedBytes<'a>> {
        if let CollectionEncoding::Packed(packed) = &self.0 { Some(packed.bytes()) } else { None }
    }

    #[inline]
    pub fn into_owned(self) -> Collection<'static, L> {
        Collection(match self.0 {
            CollectionEncoding::Packed(packed) => CollectionEncoding::Packed(packed.into_owned()),
            CollectionEncoding::Large(large) => CollectionEncoding::Large(large),
        })
    }

    #[inline]
    pub fn len(&self) -> usize {
        match &self.0 {
            CollectionEncoding::Packed(packed) => packed.len() / L::ENTRIES_PER_ELEMENT,
            CollectionEncoding::Large(large) => large.len(),
        }
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the heap usage, including allocator rounding, in O(1).
    pub fn get_heap_bytes(&self) -> usize {
        match &self.0 {
            CollectionEncoding::Packed(packed) => packed.bytes().get_heap_bytes(),
            CollectionEncoding::Large(large) => footprint::get_box_bytes::<L>() + large.get_heap_bytes(),
        }
    }

    /// Estimates in O(1) the overhead that adding `element_count` elements might allocate, such as a larger hash index.
    pub fn estimate_growth_bytes(&self, element_count: usize) -> usize {
        match &self.0 {
            CollectionEncoding::Packed(packed) => packed.estimate_growth_bytes(),
            CollectionEncoding::Large(large) => large.estimate_growth_bytes(element_count),
        }
    }

    /// Returns the earliest field expiry time in Unix milliseconds, in O(1). Only large hashes have field expiry.
    pub fn get_next_field_expiry(&self) -> Option<u64> {
        if let CollectionEncoding::Large(large) = &self.0 { large.get_next_field_expiry() } else { None }
    }

    /// Returns an upper bound on the memory that holding every compressed element in decoded form takes, in O(1).
    pub fn estimate_decoded_bytes(&self) -> usize {
        // The decoder's padding and the allocator's rounding.
        const OVERHEAD_BYTES_PER_ELEMENT: usize = 80;
        match self.as_pages().and_then(PageDeque::get_frames).map_or(0, FrameSet::raw_bytes) {
            0 => 0,
            raw_bytes => raw_bytes + raw_bytes / 4 + self.len() * OVERHEAD_BYTES_PER_ELEMENT,
        }
    }

    /// Returns the pages that hold the elements, or `None` in the packed encoding.
    #[inline]
    pub(in crate::store) fn as_pages(&self) -> Option<&PageDeque> {
        if let CollectionEncoding::Large(large) = &self.0 { Some(large.as_pages()) } else { None }
    }

    /// Returns the pages of the large encoding for compression, which must not move entries or change their content.
    pub(in crate::store) fn convert_to_pages(&mut self) -> &mut PageDeque {
        self.convert_to_large().as_pages_mut()
    }

    /// Returns the large encoding, converting to it first if the collection is packed.
    #[inline]
    pub(super) fn convert_to_large(&mut self) -> &mut L {
        if let CollectionEncoding::Packed(packed) = &self.0 {
            self.0 = CollectionEncoding::Large(Box::new(L::from_packed(packed)));
        }
        let CollectionEncoding::Large(large) = &mut self.0 else {
            unreachable!("the encoding was converted to Large above")
        };
        large
    }
}

impl<L> Default for Collection<'_, L> {
    fn default() -> Self {
        Self(CollectionEncoding::Packed(PackedEntries::default()))
    }
}

/// The large encoding of a collection whose elements have distinct names.
pub trait KeyedEncoding: LargeEncoding {
    type Element<'e>: Clone;

    fn as_table(&self) -> &PagedHashTable;
    fn as_table_mut(&mut self) -> &mut PagedHashTable;
    fn decode_element(entry: TableEntry<'_>) -> Self::Element<'_>;
    fn get_element_name<'n>(element: &'n Self::Element<'_>) -> &'n [u8];

    fn get_element(&self, position: usize) -> Self::Element<'_> {
        Self::decode_element(self.as_table().get_entry(position))
    }

    fn iter_packed_elements<'e>(packed: &'e PackedEntries) -> impl Iterator<Item = Self::Element<'e>> {
        packed.iter_pairs().map(|(key, value)| Self::decode_element((key.into(), value.into())))
    }

    fn get_packed_element<'e>(packed: &'e PackedEntries, position: usize) -> Self::Element<'e> {
        let (key, value) = packed.iter_pairs().nth(position).unwrap_or_default();
        Self::decode_element((key.into(), value.into()))
    }
}

impl<L: KeyedEncoding> Collection<'_, L> {
    /// Creates an empty collection in the large encoding, whose scan positions follow insertion order.
    pub fn with_large_encoding() -> Self {
        Self(CollectionEncoding::Large(Box::new(L::from_packed(&PackedEntries::default()))))
    }

    /// See [`PagedHashTable::rebuild_full_index`].
    pub fn rebuild_full_index(&mut self) {
        if let CollectionEncoding::Large(large) = &mut self.0 {
            large.as_table_mut().rebuild_full_index();
        }
    }

    /// Returns the number of scan positions, including vacant ones.
    pub fn count_scan_positions(&self) -> usize {
        if let CollectionEncoding::Large(large) = &self.0 {
            large.as_table().count_positions()
        } else {
            self.len()
        }
    }

    /// Returns the element at scan `position`, or `None` if that position is vacant.
    pub fn get_at_scan_position(&self, position: usize) -> Option<L::Element<'_>> {
        if self.as_packed().is_some() {
            Some(self.get_element(position))
        } else {
            self.scan_elements(position as u64 + 1, 1).1.next()
        }
    }

    /// Returns the element at `position`, which must be less than the length. This is O(n) while packed.
    #[inline]
    pub fn get_element(&self, position: usize) -> L::Element<'_> {
        match &self.0 {
            CollectionEncoding::Packed(packed) => L::get_packed_element(packed, position),
            CollectionEncoding::Large(large) => large.get_element(position),
        }
    }

    /// Prefetches the elements called `names`, if the encoding is large and there are at least 4.
    #[inline]
    pub fn prefetch_elements(&self, names: impl ExactSizeIterator<Item: AsRef<[u8]>>) {
        if let (CollectionEncoding::Large(large), 4..) = (&self.0, names.len()) {
            large.as_table().prefetch_keys(names);
        }
    }

    /// Iterates over all elements. The order is unspecified in the large encoding.
    #[inline]
    pub fn iter(&self) -> impl Iterator<Item = L::Element<'_>> {
        self.scan_elements(0, usize::MAX).1
    }

    /// Returns the next cursor and up to `max_element_count` elements. A packed collection returns all its elements.
    #[inline]
    pub fn scan_elements(
        &self,
        cursor: u64,
        max_element_count: usize,
    ) -> (u64, impl Iterator<Item = L::Element<'_>>) {
        match &self.0 {
            CollectionEncoding::Packed(packed) => (0, Left(L::iter_packed_elements(packed))),
            CollectionEncoding::Large(large) => {
                let (next_cursor, entries) = large.as_table().scan_entries(cursor, max_element_count);
                (next_cursor, Right(entries.map(L::decode_element)))
            }
        }
    }
}
