//! The hash type: fields with values and optional expiry times.

use std::borrow::Cow;

use super::containers::packed::PackedEntries;
use super::containers::table::{CompressiblePart, PagedHashTable, TableEntry};
use super::encoding::{Collection, CollectionEncoding, KeyedEncoding, LargeEncoding};
use super::{PageDeque, SequenceEnd, SortedSet, StoredEntry};

const MAX_PACKED_FIELDS: usize = 512;

/// The packed encoding alternates fields and values, in insertion order.
pub type Hash<'a> = Collection<'a, LargeHash>;

#[derive(Clone)]
pub struct LargeHash {
    fields: PagedHashTable,
    /// The fields with a TTL, scored by expiry time in Unix milliseconds. An arbitrary fraction separates equal
    /// times, because ties are slow to order. The sum is exact in an `f64`.
    expiry_times: SortedSet<'static>,
}

impl Hash<'_> {
    #[inline]
    pub fn get(&self, field: &[u8]) -> Option<Cow<'_, [u8]>> {
        self.get_stored_value(field).map(StoredEntry::decode)
    }

    pub fn contains(&self, field: &[u8]) -> bool {
        self.get_stored_value(field).is_some()
    }

    /// Returns the value of `field` without decompressing it.
    pub fn get_stored_value(&self, field: &[u8]) -> Option<StoredEntry<'_>> {
        match &self.0 {
            CollectionEncoding::Packed(packed) => {
                packed.find_group(field).map(|(_, [_, value])| value.into())
            }
            CollectionEncoding::Large(large) => large.fields.find_key(field).ok().map(|(_, value)| value),
        }
    }

    /// Sets `field` to `value` and clears its expiry time. Returns true if the field is new.
    pub fn insert(&mut self, field: &[u8], value: &[u8]) -> bool {
        self.remove_field_expiry(field);
        self.insert_keeping_expiry(field, value)
    }

    pub fn insert_keeping_expiry(&mut self, field: &[u8], value: &[u8]) -> bool {
        if let CollectionEncoding::Packed(packed) = &mut self.0 {
            let old_span = packed.find_group::<2>(field).map(|(span, _)| span);
            if packed.try_replace_span(
                old_span.unwrap_or(packed.get_end_span()),
                &[field, value],
                2 * MAX_PACKED_FIELDS,
            ) {
                return old_span.is_none();
            }
        }
        self.convert_to_large().fields.insert(field, value)
    }

    pub fn remove(&mut self, field: &[u8]) -> bool {
        self.remove_field_expiry(field);
        match &mut self.0 {
            CollectionEncoding::Packed(packed) => packed.remove_group::<2>(field),
            CollectionEncoding::Large(large) => large.fields.remove(field),
        }
    }

    /// Prefetches `fields` like [`prefetch_elements`](Self::prefetch_elements), and also their expiry times.
    pub fn prefetch_fields_with_expiry<'f>(&self, fields: impl ExactSizeIterator<Item = &'f [u8]> + Clone) {
        self.prefetch_elements(fields.clone());
        if let Some(expiry_times) = self.get_expiry_times() {
            expiry_times.prefetch_elements(fields);
        }
    }

    pub fn get_field_expiry(&self, field: &[u8]) -> Option<u64> {
        self.get_expiry_times()?.get_score(field).map(|expires_at_ms| expires_at_ms as u64)
    }

    /// Sets the expiry time of `field`, which must exist.
    pub fn set_field_expiry(&mut self, field: &[u8], expires_at_ms: u64) {
        let large = self.convert_to_large();
        let tie_breaker_fraction =
            large.fields.find_key(field).map_or(0, |(position, _)| position % 64) as f64 / 64.0;
        large.expiry_times.insert(field, expires_at_ms as f64 + tie_breaker_fraction);
    }

    /// Clears the expiry time of `field`. Returns true if it had one.
    pub fn remove_field_expiry(&mut self, field: &[u8]) -> bool {
        self.get_expiry_times().is_some() && self.convert_to_large().expiry_times.remove(field)
    }

    /// Removes the fields that expire at or before `now_ms`. Returns the number removed.
    pub fn remove_expired_fields(&mut self, now_ms: u64) -> usize {
        let CollectionEncoding::Large(large) = &mut self.0 else { return 0 };
        let LargeHash { fields, expiry_times } = &mut **large;
        let expired_count = expiry_times.count_leading_scores(|expires_at_ms| expires_at_ms as u64 <= now_ms);
        for (field, _) in expiry_times.iter_range(0..expired_count, SequenceEnd::Front) {
            fields.remove(&field);
        }
        expiry_times.remove_range(0..expired_count);
        expired_count
    }

    fn get_expiry_times(&self) -> Option<&SortedSet<'static>> {
        match &self.0 {
            CollectionEncoding::Large(large) if !large.expiry_times.is_empty() => Some(&large.expiry_times),
            _ => None,
        }
    }
}

impl LargeEncoding for LargeHash {
    const ENTRIES_PER_ELEMENT: usize = 2;

    fn from_packed(packed: &PackedEntries) -> Self {
        Self {
            fields: PagedHashTable::from_pairs(
                CompressiblePart::Value,
                packed.len() / 2,
                packed.iter_pairs(),
            ),
            expiry_times: SortedSet::default(),
        }
    }

    fn len(&self) -> usize {
        self.fields.len()
    }

    fn get_heap_bytes(&self) -> usize {
        self.fields.get_heap_bytes() + self.expiry_times.get_heap_bytes()
    }

    #[inline]
    fn as_pages(&self) -> &PageDeque {
        self.fields.as_pages()
    }

    fn as_pages_mut(&mut self) -> &mut PageDeque {
        self.fields.as_pages_mut()
    }

    fn estimate_growth_bytes(&self, element_count: usize) -> usize {
        self.fields.estimate_growth_bytes(element_count)
            + self.expiry_times.estimate_growth_bytes(element_count)
    }

    fn get_next_field_expiry(&self) -> Option<u64> {
        self.expiry_times.get_min_score().map(|expires_at_ms| expires_at_ms as u64)
    }
}

impl KeyedEncoding for LargeHash {
    /// A field and its value.
    type Element<'e> = (&'e [u8], StoredEntry<'e>);

    #[inline]
    fn get_element_name<'n>(element: &'n Self::Element<'_>) -> &'n [u8] {
        element.0
    }

    fn as_table(&self) -> &PagedHashTable {
        &self.fields
    }

    fn as_table_mut(&mut self) -> &mut PagedHashTable {
        &mut self.fields
    }

    #[inline]
    fn decode_element((field, value): TableEntry<'_>) -> Self::Element<'_> {
        (field.as_stored_bytes(), value)
    }
}
