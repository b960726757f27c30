//! A paged sequence of byte strings: the large encoding of a list, and the entry storage of a hash table.
//!
//! An entry is a *body*, which can be [compressed](compression). In a deque [with prefixes](PageDeque::with_prefixes),
//! a length-prefixed string precedes the body and always stays raw.

mod compression;

use std::collections::VecDeque;
use std::ops::Range;

pub use compression::{CompressionProgress, EntryCompressor};

use super::footprint;
use super::packed::PackedEntries;
use super::page::{EntryPage, SLOTS_PER_PAGE, sum_part_bytes};
use super::stored_entry::StoredEntry;
use crate::store::types::SequenceEnd;
use crate::store::types::encoding::LargeEncoding;
use crate::sys::cpu::prefetch_address;
use compression::CompressionState;

#[derive(Default)]
pub struct PageDeque {
    /// Invariant: no page is empty.
    pages: VecDeque<EntryPage>,
    len: usize,
    /// The sum of the pages' heap allocations.
    page_bytes: usize,
    has_prefixes: bool,
    /// The bytes of the compressible entries that were written since the latest compression pass started.
    pending_bytes: u32,
    compression: Option<Box<CompressionState>>,
}

impl Clone for PageDeque {
    /// Recomputes `page_bytes`, because cloned pages have no spare capacity.
    fn clone(&self) -> Self {
        let pages = self.pages.clone();
        let page_bytes = pages.iter().map(EntryPage::get_heap_bytes).sum();
        Self { pages, page_bytes, compression: self.compression.clone(), ..*self }
    }
}

impl LargeEncoding for PageDeque {
    const ENTRIES_PER_ELEMENT: usize = 1;

    fn from_packed(packed: &PackedEntries) -> Self {
        let mut pages = Self::default();
        for entry in packed.iter() {
            pages.push(SequenceEnd::Back, &[entry]);
        }
        pages
    }

    #[inline]
    fn len(&self) -> usize {
        self.len
    }

    fn get_heap_bytes(&self) -> usize {
        footprint::get_array_bytes::<EntryPage>(self.pages.capacity())
            + self.page_bytes
            + self.compression.as_deref().map_or(0, CompressionState::get_heap_bytes)
    }

    #[inline]
    fn as_pages(&self) -> &PageDeque {
        self
    }

    fn as_pages_mut(&mut self) -> &mut PageDeque {
        self
    }

    fn estimate_growth_bytes(&self, _element_count: usize) -> usize {
        let is_full = self.pages.len() == self.pages.capacity();
        let end_pages = self.pages.front().into_iter().chain(self.pages.back());
        end_pages.map(EntryPage::estimate_growth_bytes).sum::<usize>()
            + if is_full { footprint::get_array_bytes::<EntryPage>(self.compute_next_capacity()) } else { 0 }
    }
}

impl PageDeque {
    /// Creates a deque whose entries are empty or start with a length-prefixed string.
    pub fn with_prefixes() -> Self {
        Self { has_prefixes: true, ..Self::default() }
    }

    #[inline]
    pub fn get(&self, index: usize) -> StoredEntry<'_> {
        let (page_index, slot_index) = self.locate_entry(index);
        self.wrap_entry(self.pages[page_index].get(slot_index))
    }

    /// Returns the entry at `index` faster than [`get`](Self::get). Every page but the last must be full.
    #[inline]
    pub fn get_aligned(&self, index: usize) -> StoredEntry<'_> {
        self.wrap_entry(self.pages[index / SLOTS_PER_PAGE].get(index % SLOTS_PER_PAGE))
    }

    /// Returns the stored bytes of the entry at `index`. A compressed body must not be modified.
    #[inline]
    pub fn get_aligned_mut(&mut self, index: usize) -> &mut [u8] {
        self.pages[index / SLOTS_PER_PAGE].get_mut(index % SLOTS_PER_PAGE)
    }

    /// Prefetches the entries at `indexes`, overlapping their cache misses. Every page but the last must be full.
    pub fn prefetch_aligned_entries(&self, indexes: impl Iterator<Item = usize> + Clone) {
        indexes.clone().for_each(|index| self.pages[index / SLOTS_PER_PAGE].prefetch_header());
        indexes.for_each(|index| prefetch_address(self.get_aligned(index).as_stored_bytes().as_ptr()));
    }

    pub fn iter_range(&self, indexes: Range<usize>) -> impl DoubleEndedIterator<Item = StoredEntry<'_>> {
        let (page_indexes, first_location, last_location) = if indexes.is_empty() {
            (0..0, (0, 0), (0, 0))
        } else {
            let first_location = self.locate_entry(indexes.start);
            let last_location = self.locate_entry(indexes.end - 1);
            (first_location.0..last_location.0 + 1, first_location, last_location)
        };
        page_indexes.flat_map(move |page_index| {
            let page = &self.pages[page_index];
            let start_slot_index = if page_index == first_location.0 { first_location.1 } else { 0 };
            page.iter_range(
                start_slot_index..if page_index == last_location.0 {
                    last_location.1 + 1
                } else {
                    page.len()
                },
            )
            .map(|entry| self.wrap_entry(entry))
        })
    }

    /// Adds the concatenation of `parts` as one entry at `end`.
    #[inline]
    pub fn push(&mut self, end: SequenceEnd, parts: &[&[u8]]) {
        if self.pages.get(self.get_end_page_index(end)).is_none_or(EntryPage::is_full) {
            let page_index = if end == SequenceEnd::Front { 0 } else { self.pages.len() };
            // Preallocate only once there are enough pages for one oversized page to be negligible.
            let template = self.pages.get(self.get_end_page_index(end)).filter(|_| self.pages.len() >= 8);
            self.insert_page(page_index, template.map(EntryPage::with_capacity_of).unwrap_or_default());
            self.update_first_indexes(page_index..page_index + 1);
        }
        let page_index = self.get_end_page_index(end);
        self.edit_page(page_index, |page| {
            page.insert(if end == SequenceEnd::Front { 0 } else { page.len() }, parts)
        });
        self.mark_entry_pending(page_index, sum_part_bytes(parts));
    }

    pub fn insert(&mut self, index: usize, entry: &[u8]) {
        if index == 0 || index == self.len {
            return self.push(if index == 0 { SequenceEnd::Front } else { SequenceEnd::Back }, &[entry]);
        }
        let (mut page_index, mut slot_index) = self.locate_entry(index);
        let first_page_index = page_index;
        if self.pages[page_index].is_full() {
            let mut upper_page = EntryPage::default();
            self.edit_page(page_index, |page| upper_page.move_entries_from(page, SLOTS_PER_PAGE / 2));
            self.insert_page(page_index + 1, upper_page);
            page_index += slot_index / (SLOTS_PER_PAGE / 2);
            slot_index %= SLOTS_PER_PAGE / 2;
        }
        self.edit_page(page_index, |page| page.insert(slot_index, &[entry]));
        self.mark_entry_pending(page_index, entry.len());
        self.update_first_indexes(first_page_index..self.pages.len().min(first_page_index + 2));
    }

    pub fn replace(&mut self, index: usize, parts: &[&[u8]]) {
        let (page_index, slot_index) = self.locate_entry(index);
        self.release_frames(page_index, slot_index..slot_index + 1);
        self.edit_page(page_index, |page| page.replace(slot_index, parts));
        self.mark_entry_pending(page_index, sum_part_bytes(parts));
    }

    /// Removes the entry at `index` and replaces it with the last entry.
    pub fn swap_remove(&mut self, index: usize) {
        let (page_index, slot_index) = self.locate_entry(index);
        self.release_frames(page_index, slot_index..slot_index + 1);
        let last_page_index = self.pages.len() - 1;
        let last_page = &self.pages[last_page_index];
        let (is_frame, is_dirty) = (last_page.is_frame(last_page.len() - 1), last_page.is_dirty);
        let last_entry = self.edit_page(last_page_index, EntryPage::pop);
        if self.pages[last_page_index].len() == 0 {
            self.remove_pages(last_page_index..last_page_index + 1);
        }
        if index < self.len {
            self.edit_page(page_index, |page| {
                page.replace_with_owned(slot_index, last_entry);
                page.set_frame_flag(slot_index, is_frame);
                page.is_dirty |= is_dirty && !is_frame;
            });
        }
    }

    /// Removes the `entry_count` entries nearest to `end`.
    pub fn trim_entries(&mut self, end: SequenceEnd, mut entry_count: usize) {
        while entry_count > 0 {
            let page_index = self.get_end_page_index(end);
            let page_len = self.pages[page_index].len();
            let slot_indexes = end.get_nearest_indexes(entry_count, page_len);
            if entry_count < page_len {
                return self.remove_entries(page_index, slot_indexes);
            }
            self.release_frames(page_index, slot_indexes);
            self.remove_pages(page_index..page_index + 1);
            entry_count -= page_len;
        }
    }

    /// Removes up to `max_removed_count` occurrences of `entry`, starting from `end`. Returns the number removed.
    pub fn remove_occurrences(&mut self, entry: &[u8], end: SequenceEnd, max_removed_count: usize) -> usize {
        let mut removed_count = 0;
        let mut modified_pages = None::<Range<usize>>;
        for page_index in end.iter_from_end(0..self.pages.len()) {
            let page = &self.pages[page_index];
            let mut match_mask = page.iter_range(0..page.len()).enumerate().fold(
                0u64,
                |match_mask, (slot_index, candidate)| {
                    match_mask | u64::from(self.wrap_entry(candidate).has_content(entry)) << slot_index
                },
            );
            if match_mask == 0 {
                continue;
            }
            while match_mask.count_ones() as usize > max_removed_count - removed_count {
                match_mask ^= 1
                    << if end == SequenceEnd::Front {
                        match_mask.ilog2()
                    } else {
                        match_mask.trailing_zeros()
                    };
            }
            removed_count += match_mask.count_ones() as usize;
            for slot_index in (0..SLOTS_PER_PAGE).rev().filter(|slot_index| match_mask >> slot_index & 1 == 1)
            {
                self.remove_entries(page_index, slot_index..slot_index + 1);
            }
            modified_pages = Some(modified_pages.map_or(page_index..page_index + 1, |range| {
                range.start.min(page_index)..range.end.max(page_index + 1)
            }));
            if removed_count == max_removed_count {
                break;
            }
        }
        if let Some(modified_pages) = modified_pages {
            self.merge_sparse_pages(
                modified_pages.start.saturating_sub(1)..self.pages.len().min(modified_pages.end + 1),
            );
        }
        removed_count
    }

    #[inline]
    fn wrap_entry<'a>(&'a self, (bytes, is_frame): (&'a [u8], bool)) -> StoredEntry<'a> {
        StoredEntry::new(bytes, self.get_frames().filter(|_| is_frame))
    }

    #[inline]
    fn remove_entries(&mut self, page_index: usize, slot_indexes: Range<usize>) {
        self.release_frames(page_index, slot_indexes.clone());
        self.edit_page(page_index, |page| page.remove(slot_indexes));
    }

    /// Merges adjacent pages in `page_indexes` whose entries fit in one page.
    fn merge_sparse_pages(&mut self, page_indexes: Range<usize>) {
        let mut write_index = page_indexes.start;
        for page_index in page_indexes.start + 1..page_indexes.end {
            if self.pages[write_index].len() + self.pages[page_index].len() <= SLOTS_PER_PAGE {
                let mut source_page = self.edit_page(page_index, std::mem::take);
                self.edit_page(write_index, |page| page.move_entries_from(&mut source_page, 0));
            } else {
                write_index += 1;
                self.pages.swap(write_index, page_index);
            }
        }
        write_index += usize::from(self.pages[write_index].len() > 0);
        self.remove_pages(write_index..page_indexes.end);
        self.update_first_indexes(page_indexes.start..write_index);
    }

    /// Returns the page index and slot of entry `index`: O(1) if all interior pages are full, otherwise O(log n).
    #[inline]
    fn locate_entry(&self, index: usize) -> (usize, usize) {
        let page_count = self.pages.len();
        let front_len = self.pages[0].len();
        if index < front_len {
            return (0, index);
        }
        if self.len == front_len + (page_count - 2) * SLOTS_PER_PAGE + self.pages[page_count - 1].len() {
            return (1 + (index - front_len) / SLOTS_PER_PAGE, (index - front_len) % SLOTS_PER_PAGE);
        }
        self.search_pages(index)
    }

    fn search_pages(&self, index: usize) -> (usize, usize) {
        let target_index = self.pages[0].first_index + index as isize;
        let page_index = self.pages.partition_point(|page| page.first_index <= target_index) - 1;
        (page_index, (target_index - self.pages[page_index].first_index) as usize)
    }

    /// Recomputes `first_index` from `changed_pages` to the nearer end of the deque.
    #[inline]
    fn update_first_indexes(&mut self, changed_pages: Range<usize>) {
        let pages = &mut self.pages;
        if changed_pages.end < pages.len() - changed_pages.start {
            for page_index in (0..changed_pages.end).rev() {
                pages[page_index].first_index =
                    pages[page_index + 1].first_index - pages[page_index].len() as isize;
            }
        } else {
            for page_index in changed_pages.start.max(1)..pages.len() {
                pages[page_index].first_index =
                    pages[page_index - 1].first_index + pages[page_index - 1].len() as isize;
            }
        }
    }

    #[inline]
    fn get_end_page_index(&self, end: SequenceEnd) -> usize {
        if end == SequenceEnd::Front { 0 } else { self.pages.len().saturating_sub(1) }
    }

    #[inline]
    fn edit_page<T>(&mut self, page_index: usize, edit: impl FnOnce(&mut EntryPage) -> T) -> T {
        let page = &mut self.pages[page_index];
        let len_without_page = self.len - page.len();
        let bytes_without_page = self.page_bytes - page.get_heap_bytes();
        let end_index = page.first_index + page.len() as isize;
        let result = edit(page);
        // Keep the end of the first page fixed, so that `first_index` stays valid in the other pages.
        if page_index == 0 {
            page.first_index = end_index - page.len() as isize;
        }
        self.len = len_without_page + page.len();
        self.page_bytes = bytes_without_page + page.get_heap_bytes();
        result
    }

    fn compute_next_capacity(&self) -> usize {
        self.pages.len() * 3 / 2 + 1
    }

    fn insert_page(&mut self, page_index: usize, page: EntryPage) {
        if self.pages.len() == self.pages.capacity() {
            self.pages.reserve_exact(self.compute_next_capacity() - self.pages.len());
        }
        self.len += page.len();
        self.page_bytes += page.get_heap_bytes();
        self.pages.insert(page_index, page);
    }

    fn remove_pages(&mut self, page_indexes: Range<usize>) {
        for page in self.pages.drain(page_indexes) {
            self.len -= page.len();
            self.page_bytes -= page.get_heap_bytes();
        }
        if self.pages.capacity() > 2 * self.compute_next_capacity() {
            self.pages.shrink_to(self.compute_next_capacity());
        }
    }
}
