//! The list type: a sequence with O(1) access at both ends.

use std::borrow::Cow;
use std::ops::Range;

use arrayvec::ArrayVec;
use either::Either::{Left, Right};

use super::containers::packed::are_bytes_equal;
use super::containers::page_deque::PageDeque;
use super::encoding::{Collection, CollectionEncoding};
use super::{SequenceEnd, StoredEntry};

const MAX_PACKED_ELEMENTS: usize = 128;

pub type List<'a> = Collection<'a, PageDeque>;

/// Indexes and counts must lie within the list.
impl List<'_> {
    pub fn get(&self, index: usize) -> Cow<'_, [u8]> {
        match &self.0 {
            CollectionEncoding::Packed(packed) => packed.iter().nth(index).unwrap_or_default().into(),
            CollectionEncoding::Large(pages) => pages.get(index).decode(),
        }
    }

    #[inline]
    pub fn iter_range(
        &self,
        indexes: Range<usize>,
        start_side: SequenceEnd,
    ) -> impl Iterator<Item = Cow<'_, [u8]>> {
        self.iter_stored_range(indexes, start_side).map(StoredEntry::decode)
    }

    /// Like [`iter_range`](Self::iter_range), without decompressing the elements.
    #[inline]
    pub fn iter_stored_range(
        &self,
        indexes: Range<usize>,
        start_side: SequenceEnd,
    ) -> impl Iterator<Item = StoredEntry<'_>> {
        match &self.0 {
            CollectionEncoding::Packed(packed) => {
                Left(start_side.iter_packed_from_end(packed.iter(), indexes).map(StoredEntry::from))
            }
            CollectionEncoding::Large(pages) => Right(start_side.iter_from_end(pages.iter_range(indexes))),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = Cow<'_, [u8]>> {
        self.iter_range(0..self.len(), SequenceEnd::Front)
    }

    /// Returns the indexes of `element` among the `max_scan_count` elements nearest to `start_side`.
    pub fn find_indexes(
        &self,
        element: &[u8],
        start_side: SequenceEnd,
        max_scan_count: usize,
    ) -> impl Iterator<Item = usize> {
        let len = self.len();
        let candidates = self
            .iter_stored_range(start_side.get_nearest_indexes(max_scan_count, len), start_side)
            .enumerate();
        let occurrences = candidates.filter(move |(_, candidate)| candidate.has_content(element));
        occurrences.map(
            move |(distance, _)| if start_side == SequenceEnd::Front { distance } else { len - 1 - distance },
        )
    }

    pub fn push(&mut self, end: SequenceEnd, element: &[u8]) {
        self.insert(if end == SequenceEnd::Front { 0 } else { self.len() }, element);
    }

    /// Pushes `elements` to `end`, one after another.
    #[inline]
    pub fn push_elements<'e>(
        &mut self,
        end: SequenceEnd,
        elements: impl ExactSizeIterator<Item = &'e [u8]> + Clone,
    ) {
        let index = if end == SequenceEnd::Front { 0 } else { self.len() };
        if self.as_packed().is_some() && elements.len() <= MAX_PACKED_ELEMENTS {
            let mut ordered_elements: ArrayVec<_, MAX_PACKED_ELEMENTS> = ArrayVec::new();
            ordered_elements.extend(elements.clone());
            if end == SequenceEnd::Front {
                ordered_elements.reverse();
            }
            if self.try_replace_packed(index..index, &ordered_elements) {
                return;
            }
        }
        let pages = self.convert_to_large();
        for element in elements {
            pages.push(end, &[element]);
        }
    }

    pub fn insert(&mut self, index: usize, element: &[u8]) {
        if !self.try_replace_packed(index..index, &[element]) {
            self.convert_to_large().insert(index, element);
        }
    }

    pub fn replace(&mut self, index: usize, element: &[u8]) {
        if !self.try_replace_packed(index..index + 1, &[element]) {
            self.convert_to_large().replace(index, &[element]);
        }
    }

    /// Removes the element at `end` if it matches `predicate`. Returns true if it was removed.
    #[inline]
    pub fn pop_if(&mut self, end: SequenceEnd, predicate: impl FnOnce(&[u8]) -> bool) -> bool {
        let mut end_indexes = end.get_nearest_indexes(1, self.len());
        match &mut self.0 {
            CollectionEncoding::Packed(packed) => {
                let span = packed.find_span(end_indexes);
                let should_remove = packed.iter_span(span).next().is_some_and(predicate);
                if should_remove {
                    packed.remove(span);
                }
                should_remove
            }
            CollectionEncoding::Large(pages) => {
                let should_remove =
                    end_indexes.next().is_some_and(|index| predicate(&pages.get(index).decode()));
                if should_remove {
                    pages.trim_entries(end, 1);
                }
                should_remove
            }
        }
    }

    /// Removes the `element_count` elements nearest to `end`.
    pub fn trim_elements(&mut self, end: SequenceEnd, element_count: usize) {
        match &mut self.0 {
            _ if element_count == 0 => {}
            CollectionEncoding::Packed(packed) => {
                packed.remove(packed.find_span(end.get_nearest_indexes(element_count, packed.len())))
            }
            CollectionEncoding::Large(pages) => pages.trim_entries(end, element_count),
        }
    }

    /// Removes up to `max_removed_count` occurrences of `element`, starting from `end`. Returns the number removed.
    pub fn remove_occurrences(
        &mut self,
        element: &[u8],
        end: SequenceEnd,
        max_removed_count: usize,
    ) -> usize {
        match &mut self.0 {
            CollectionEncoding::Packed(packed) => {
                let occurrences =
                    packed.iter().zip(0..).filter(|(candidate, _)| are_bytes_equal(candidate, element));
                let occurrences: Vec<_> = occurrences.map(|(_, index)| index).collect();
                let removed_indexes =
                    &occurrences[end.get_nearest_indexes(max_removed_count, occurrences.len())];
                packed.remove_indexes(removed_indexes);
                removed_indexes.len()
            }
            CollectionEncoding::Large(pages) => pages.remove_occurrences(element, end, max_removed_count),
        }
    }

    fn try_replace_packed(&mut self, replaced_indexes: Range<usize>, elements: &[&[u8]]) -> bool {
        let CollectionEncoding::Packed(packed) = &mut self.0 else { return false };
        packed.try_replace_span(packed.find_span(replaced_indexes), elements, MAX_PACKED_ELEMENTS)
    }
}
