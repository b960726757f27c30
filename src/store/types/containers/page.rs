//! A page of up to 64 byte strings in one allocation, which all large encodings are built from.

use std::ops::Range;
use std::slice;

use arrayvec::ArrayVec;

use super::footprint;
use super::packed::{copy_parts, resize_gap};
use crate::sys::cpu::prefetch_address;

pub const SLOTS_PER_PAGE: usize = 64;

/// The length byte of a *spilled* entry, which has its own allocation so that no edit moves more than 16 KiB.
const SPILLED_MARKER: u8 = u8::MAX;

#[derive(Clone)]
pub struct EntryPage {
    entry_lengths: [u8; SLOTS_PER_PAGE],
    len: usize,
    /// A bit for each entry whose body is a compressed frame.
    frame_mask: u64,
    /// True if a compressible entry was written since the page was last compressed.
    pub is_dirty: bool,
    bytes: Vec<u8>,
    spilled_entries: Vec<Box<[u8]>>,
    spilled_bytes: usize,
    /// The index of the first entry within a sequence of pages, relative to an arbitrary origin.
    pub first_index: isize,
}

/// An entry that has been removed from a page, to be inserted into another.
#[expect(clippy::large_enum_variant, reason = "the inline variant avoids an allocation")]
pub enum OwnedElement {
    Inline(ArrayVec<u8, { SPILLED_MARKER as usize }>),
    Spilled(Box<[u8]>),
}

impl Default for EntryPage {
    fn default() -> Self {
        Self {
            entry_lengths: [0; SLOTS_PER_PAGE],
            len: 0,
            frame_mask: 0,
            is_dirty: false,
            bytes: Vec::new(),
            spilled_entries: Vec::new(),
            spilled_bytes: 0,
            first_index: 0,
        }
    }
}

impl EntryPage {
    /// Creates an empty page with capacity for the inline bytes of `template`.
    pub fn with_capacity_of(template: &Self) -> Self {
        Self {
            bytes: Vec::with_capacity(footprint::round_to_size_class(template.bytes.len())),
            ..Self::default()
        }
    }

    #[inline]
    pub fn len(&self) -> usize {
        self.len
    }

    #[inline]
    pub fn is_full(&self) -> bool {
        self.len == SLOTS_PER_PAGE
    }

    #[inline]
    pub fn get_heap_bytes(&self) -> usize {
        footprint::round_to_size_class(self.bytes.capacity())
            + footprint::get_array_bytes::<Box<[u8]>>(self.spilled_entries.capacity())
            + self.spilled_bytes
    }

    /// Estimates the bytes that inserting one entry might allocate, excluding the entry itself.
    #[inline]
    pub fn estimate_growth_bytes(&self) -> usize {
        footprint::round_to_size_class(2 * (self.bytes.len() + usize::from(SPILLED_MARKER)))
            + footprint::get_array_bytes::<Box<[u8]>>(SLOTS_PER_PAGE)
    }

    /// Returns the entry at `index`, and true if its body is a frame.
    #[inline]
    pub fn get(&self, index: usize) -> (&[u8], bool) {
        let (offset, spill_index) = self.locate_entry(index);
        let entry = match self.entry_lengths[index] {
            SPILLED_MARKER => &self.spilled_entries[spill_index],
            length => &self.bytes[offset..][..length.into()],
        };
        (entry, self.is_frame(index))
    }

    #[inline]
    pub fn is_frame(&self, index: usize) -> bool {
        self.frame_mask >> index & 1 == 1
    }

    /// Returns the number of consecutive entries from `start_index` whose bodies are frames.
    pub fn count_leading_frames(&self, start_index: usize) -> usize {
        self.get_frame_flags_from(start_index).trailing_ones() as usize
    }

    #[inline]
    pub fn set_frame_flag(&mut self, index: usize, is_frame: bool) {
        self.frame_mask = self.frame_mask & !(1 << index) | u64::from(is_frame) << index;
    }

    #[inline]
    pub fn get_mut(&mut self, index: usize) -> &mut [u8] {
        let (offset, spill_index) = self.locate_entry(index);
        match self.entry_lengths[index] {
            SPILLED_MARKER => &mut self.spilled_entries[spill_index],
            length => &mut self.bytes[offset..][..length.into()],
        }
    }

    /// Prefetches the cache lines needed to locate an entry.
    #[inline]
    pub fn prefetch_header(&self) {
        let page_address = std::ptr::from_ref(self).cast::<u8>();
        for offset in [0, 64, size_of::<Self>() - 1] {
            prefetch_address(page_address.wrapping_add(offset));
        }
    }

    pub fn iter_range(&self, indexes: Range<usize>) -> PageEntryIter<'_> {
        let (start_location, end_location) =
            (self.locate_entry(indexes.start), self.locate_entry(indexes.end));
        PageEntryIter {
            frame_mask: self.get_frame_flags_from(indexes.start),
            entry_lengths: self.entry_lengths[indexes].iter(),
            bytes: &self.bytes[start_location.0..end_location.0],
            spilled_entries: self.spilled_entries[start_location.1..end_location.1].iter(),
        }
    }

    /// Inserts the concatenation of `parts` at `index`. The page must not be full.
    #[inline]
    pub fn insert(&mut self, index: usize, parts: &[&[u8]]) {
        let entry_bytes = sum_part_bytes(parts);
        let fits_inline =
            entry_bytes < SPILLED_MARKER.into() && entry_bytes <= self.bytes.capacity() - self.bytes.len();
        if index == self.len && index < SLOTS_PER_PAGE - 1 && fits_inline {
            for part in parts {
                self.bytes.extend_from_slice(part);
            }
            self.entry_lengths[index] = entry_bytes as u8;
            self.len += 1;
            return;
        }
        self.entry_lengths.copy_within(index..self.len, index + 1);
        self.entry_lengths[index] = 0;
        self.shift_frame_flags(index, index + 1);
        self.len += 1;
        self.replace(index, parts);
    }

    /// Replaces the entry at `index` with the concatenation of `parts`, as a raw entry.
    pub fn replace(&mut self, index: usize, parts: &[&[u8]]) {
        self.set_frame_flag(index, false);
        let (offset, spill_index) = self.locate_entry(index);
        let mut old_entry_bytes = usize::from(self.entry_lengths[index]);
        if self.entry_lengths[index] == SPILLED_MARKER {
            self.remove_spilled_entries(spill_index..spill_index + 1);
            old_entry_bytes = 0;
        }
        let mut entry_bytes = sum_part_bytes(parts);
        self.entry_lengths[index] = u8::try_from(entry_bytes).unwrap_or(SPILLED_MARKER);
        let mut inline_parts = parts;
        if self.entry_lengths[index] == SPILLED_MARKER {
            self.spill_entry(index, spill_index, parts.concat().into());
            entry_bytes = 0;
            inline_parts = &[];
        }
        let required_bytes = self.bytes.len() - old_entry_bytes + entry_bytes;
        if required_bytes > self.bytes.capacity() {
            self.bytes.reserve_exact(self.compute_capacity(required_bytes) - self.bytes.len());
        }
        copy_parts(resize_gap(&mut self.bytes, offset..offset + old_entry_bytes, entry_bytes), inline_parts);
        if entry_bytes < old_entry_bytes || entry_bytes > old_entry_bytes && self.is_full() {
            self.shrink_excess_capacity();
        }
    }

    pub fn remove(&mut self, indexes: Range<usize>) {
        let (start_location, end_location) =
            (self.locate_entry(indexes.start), self.locate_entry(indexes.end));
        self.bytes.drain(start_location.0..end_location.0);
        self.remove_spilled_entries(start_location.1..end_location.1);
        self.entry_lengths.copy_within(indexes.end..self.len, indexes.start);
        self.shift_frame_flags(indexes.end, indexes.start);
        self.len -= indexes.len();
        self.shrink_excess_capacity();
    }

    /// Removes and returns the last entry.
    pub fn pop(&mut self) -> OwnedElement {
        self.len -= 1;
        self.set_frame_flag(self.len, false);
        if self.entry_lengths[self.len] == SPILLED_MARKER {
            let entry = self.spilled_entries.pop().unwrap_or_default();
            self.spilled_bytes -= footprint::round_to_size_class(entry.len());
            return OwnedElement::Spilled(entry);
        }
        let start_offset = self.bytes.len() - usize::from(self.entry_lengths[self.len]);
        let entry = ArrayVec::try_from(&self.bytes[start_offset..]).unwrap_or_default();
        self.bytes.truncate(start_offset);
        self.shrink_excess_capacity();
        OwnedElement::Inline(entry)
    }

    /// Replaces the entry at `index` with `entry`, without copying it if it is spilled.
    pub fn replace_with_owned(&mut self, index: usize, entry: OwnedElement) {
        match entry {
            OwnedElement::Inline(entry) => self.replace(index, &[&entry]),
            OwnedElement::Spilled(entry) => {
                self.replace(index, &[]);
                self.spill_entry(index, self.locate_entry(index).1, entry);
            }
        }
    }

    /// Moves the entries of `source`, starting at `start_index`, to the end of this page, which must have enough slots.
    pub fn move_entries_from(&mut self, source: &mut Self, start_index: usize) {
        let (offset, spill_index) = source.locate_entry(start_index);
        let moved_lengths = &source.entry_lengths[start_index..source.len];
        self.entry_lengths[self.len..][..moved_lengths.len()].copy_from_slice(moved_lengths);
        self.frame_mask |= source.get_frame_flags_from(start_index).unbounded_shl(self.len as u32);
        self.is_dirty |= source.is_dirty;
        self.len += moved_lengths.len();
        source.shift_frame_flags(source.len, start_index);
        source.len = start_index;
        self.bytes.reserve_exact(source.bytes.len() - offset);
        self.bytes.extend(source.bytes.drain(offset..));
        let spilled_bytes = sum_spilled_bytes(&source.spilled_entries[spill_index..]);
        self.spilled_bytes += spilled_bytes;
        source.spilled_bytes -= spilled_bytes;
        self.spilled_entries.extend(source.spilled_entries.drain(spill_index..));
        source.shrink_excess_capacity();
    }

    /// Frees the spare capacity beyond the allocator's size class.
    pub fn shrink_to_fit(&mut self) {
        self.bytes.shrink_to(footprint::round_to_size_class(self.bytes.len()));
        self.spilled_entries.shrink_to_fit();
    }

    #[inline]
    fn get_frame_flags_from(&self, start_index: usize) -> u64 {
        self.frame_mask.unbounded_shr(start_index as u32)
    }

    /// Moves the flags from `source_index` onward to `target_index`, and clears those in between.
    #[inline]
    fn shift_frame_flags(&mut self, source_index: usize, target_index: usize) {
        let lower_flags = self.frame_mask & !u64::MAX.unbounded_shl(source_index.min(target_index) as u32);
        self.frame_mask =
            lower_flags | self.get_frame_flags_from(source_index).unbounded_shl(target_index as u32);
    }

    /// Returns the offset in `bytes` and the index in `spilled_entries` at which entry `index` starts. The masked
    /// sums are branchless and cover all slots, so they compile to a few vector instructions.
    #[inline]
    fn locate_entry(&self, index: usize) -> (usize, usize) {
        static PREFIX_MASKS: [[u8; SLOTS_PER_PAGE]; 2] = [[u8::MAX; SLOTS_PER_PAGE], [0; SLOTS_PER_PAGE]];
        let masks = &PREFIX_MASKS.as_flattened()[SLOTS_PER_PAGE - index..][..SLOTS_PER_PAGE];
        let mut length_sum = 0;
        let mut spill_count = 0;
        for (length, mask) in self.entry_lengths.iter().zip(masks) {
            length_sum += u16::from(length & mask);
        }
        if !self.spilled_entries.is_empty() {
            for (length, mask) in self.entry_lengths.iter().zip(masks) {
                spill_count += u8::from(length & mask == SPILLED_MARKER);
            }
        }
        (usize::from(length_sum) - usize::from(spill_count) * usize::from(SPILLED_MARKER), spill_count.into())
    }

    fn spill_entry(&mut self, index: usize, spill_index: usize, entry: Box<[u8]>) {
        self.entry_lengths[index] = SPILLED_MARKER;
        self.spilled_bytes += footprint::round_to_size_class(entry.len());
        self.spilled_entries.insert(spill_index, entry);
    }

    fn remove_spilled_entries(&mut self, spill_indexes: Range<usize>) {
        self.spilled_bytes -= sum_spilled_bytes(&self.spilled_entries[spill_indexes.clone()]);
        self.spilled_entries.drain(spill_indexes);
    }

    /// Returns twice `required_bytes` or, if smaller, the size of a full page at the current mean entry size.
    fn compute_capacity(&self, required_bytes: usize) -> usize {
        footprint::round_to_size_class(
            (required_bytes * SLOTS_PER_PAGE / self.len.max(1)).min(2 * required_bytes),
        )
    }

    fn shrink_excess_capacity(&mut self) {
        // This early return avoids a division in most edits.
        if self.bytes.capacity() <= self.bytes.len() + self.bytes.len() / 4 {
            return;
        }
        let target_capacity = self.compute_capacity(self.bytes.len());
        let max_excess_bytes = if self.is_full() { target_capacity / 4 } else { target_capacity };
        if self.bytes.capacity() > target_capacity + max_excess_bytes + 64 {
            self.bytes.shrink_to(target_capacity);
        }
    }
}

#[inline]
pub fn sum_part_bytes(parts: &[&[u8]]) -> usize {
    parts.iter().map(|part| part.len()).sum()
}

fn sum_spilled_bytes(spilled_entries: &[Box<[u8]>]) -> usize {
    spilled_entries.iter().map(|entry| footprint::round_to_size_class(entry.len())).sum()
}

/// Yields each entry, and true if its body is a frame.
pub struct PageEntryIter<'a> {
    frame_mask: u64,
    entry_lengths: slice::Iter<'a, u8>,
    bytes: &'a [u8],
    spilled_entries: slice::Iter<'a, Box<[u8]>>,
}

impl<'a> Iterator for PageEntryIter<'a> {
    type Item = (&'a [u8], bool);

    #[inline]
    fn next(&mut self) -> Option<Self::Item> {
        let entry = match *self.entry_lengths.next()? {
            SPILLED_MARKER => self.spilled_entries.next().map(|entry| &**entry),
            length => self.bytes.split_off(..usize::from(length)),
        };
        let is_frame = self.frame_mask & 1 == 1;
        self.frame_mask >>= 1;
        Some((entry?, is_frame))
    }
}

impl DoubleEndedIterator for PageEntryIter<'_> {
    #[inline]
    fn next_back(&mut self) -> Option<Self::Item> {
        let entry = match *self.entry_lengths.next_back()? {
            SPILLED_MARKER => self.spilled_entries.next_back().map(|entry| &**entry),
            length => self.bytes.split_off(self.bytes.len() - usize::from(length)..),
        };
        Some((entry?, self.frame_mask >> self.entry_lengths.len() & 1 == 1))
    }
}
