//! The entries of a large stream, in order of ID.
//!
//! Removing an entry from the middle of a [`PageDeque`] takes linear time, so a deleted entry becomes a *tombstone*
//! of one byte. Runs of tombstones are indexed, so that readers skip them in one step, and all are removed at once when
//! they outnumber the entries. An entry's *position* is its index plus an offset, and trimming does not change it.

use std::collections::VecDeque;
use std::ops::Bound::Excluded;
use std::ops::{Range, RangeInclusive};

use super::{StreamEntry, StreamId};
use crate::store::types::containers::footprint;
use crate::store::types::containers::page::SLOTS_PER_PAGE;
use crate::store::types::containers::paged_map::PagedMap;
use crate::store::types::{LargeEncoding, PageDeque, SequenceEnd};

/// An entry with an empty ID and no body.
const TOMBSTONE: &[u8] = &[0];
const POSITIONS_PER_SAMPLE: usize = SLOTS_PER_PAGE;

#[derive(Clone)]
pub struct EntryLog {
    /// Neither the first nor the last is a tombstone.
    pub(super) pages: PageDeque,
    first_position: usize,
    /// The IDs at the multiples of [`POSITIONS_PER_SAMPLE`]. A search of these causes fewer cache misses.
    sampled_ids: VecDeque<StreamId>,
    /// The start position of each maximal run of tombstones, by its end position.
    tombstone_runs: PagedMap<usize, usize>,
    tombstone_count: usize,
    /// The IDs of the first and the last entry, which are `0-0` if there is none.
    first_id: StreamId,
    last_id: StreamId,
}

impl Default for EntryLog {
    fn default() -> Self {
        Self {
            pages: PageDeque::with_prefixes(),
            first_position: 0,
            sampled_ids: VecDeque::new(),
            tombstone_runs: PagedMap::default(),
            tombstone_count: 0,
            first_id: StreamId::MIN,
            last_id: StreamId::MIN,
        }
    }
}

impl EntryLog {
    #[inline]
    pub fn len(&self) -> usize {
        self.pages.len() - self.tombstone_count
    }

    pub fn count_pages(&self) -> usize {
        self.pages.len().div_ceil(SLOTS_PER_PAGE)
    }

    #[inline]
    pub fn get_heap_bytes(&self) -> usize {
        self.pages.get_heap_bytes()
            + footprint::get_array_bytes::<StreamId>(self.sampled_ids.capacity())
            + self.tombstone_runs.get_heap_bytes()
    }

    pub fn estimate_growth_bytes(&self) -> usize {
        let is_full = self.sampled_ids.len() == self.sampled_ids.capacity();
        self.pages.estimate_growth_bytes(1)
            + if is_full { footprint::get_array_bytes::<StreamId>(2 * self.sampled_ids.len()) } else { 0 }
    }

    pub fn first_id(&self) -> StreamId {
        self.first_id
    }

    pub fn last_id(&self) -> StreamId {
        self.last_id
    }

    /// Returns the first entry whose position is at least `min_position`, with its position.
    #[inline]
    pub fn find_entry_from(&self, min_position: usize) -> Option<(usize, StreamEntry<'_>)> {
        let position = min_position.max(self.first_position);
        if position >= self.get_end_position() {
            return None;
        }
        match StreamEntry::parse(self.pages.get(position - self.first_position)) {
            Some(entry) => Some((position, entry)),
            None => {
                let run_end = self.find_run_after(position)?.end;
                Some((run_end, StreamEntry::parse(self.pages.get(run_end - self.first_position))?))
            }
        }
    }

    pub fn get_last_entry(&self) -> Option<StreamEntry<'_>> {
        self.find_entry_from(self.get_end_position().checked_sub(1)?).map(|(_, entry)| entry)
    }

    /// Returns the entry `id` with its position.
    pub fn find_entry(&self, id: StreamId) -> Option<(usize, StreamEntry<'_>)> {
        self.find_entry_from(self.find_position(id)).filter(|(_, entry)| entry.id == id)
    }

    /// Returns the positions of up to `max_count` entries in `ids`, from the `start_side` of that range, as spans
    /// without tombstones.
    pub fn select_spans(
        &self,
        ids: RangeInclusive<StreamId>,
        start_side: SequenceEnd,
        max_count: usize,
    ) -> Vec<Range<usize>> {
        let end_position =
            ids.end().get_successor().map_or(self.get_end_position(), |id| self.find_position(id));
        let mut positions = self.find_position(*ids.start())..end_position;
        let mut remaining_count = max_count;
        let mut spans = Vec::new();
        while remaining_count > 0 && !positions.is_empty() {
            let mut span = positions.clone();
            if start_side == SequenceEnd::Front {
                let run = self.find_run_after(span.start).unwrap_or(span.end..span.end);
                span.end = span.end.min(run.start);
                positions.start = run.end;
            } else {
                let run = self.find_run_before(span.end).unwrap_or(span.start..span.start);
                span.start = span.start.max(run.end);
                positions.end = run.start;
            }
            let offsets = start_side.get_nearest_indexes(remaining_count, span.len());
            if !offsets.is_empty() {
                remaining_count -= offsets.len();
                spans.push(span.start + offsets.start..span.start + offsets.end);
            }
        }
        spans
    }

    #[inline]
    pub fn iter_span(&self, span: &Range<usize>) -> impl DoubleEndedIterator<Item = StreamEntry<'_>> {
        let indexes = span.start - self.first_position..span.end - self.first_position;
        self.pages.iter_range(indexes).filter_map(StreamEntry::parse)
    }

    /// Appends the encoded entry that is the concatenation of `parts`. Its `id` must exceed all others.
    #[inline]
    pub fn push(&mut self, id: StreamId, parts: &[&[u8]]) {
        if self.pages.len() == 0 {
            self.first_id = id;
        }
        if self.get_end_position().is_multiple_of(POSITIONS_PER_SAMPLE) {
            self.sampled_ids.push_back(id);
        }
        self.last_id = id;
        self.pages.push(SequenceEnd::Back, parts);
    }

    /// Removes the entry `id`. Returns true if it existed.
    pub fn remove(&mut self, id: StreamId) -> bool {
        if id == self.first_id && self.len() > 0 {
            self.remove_first_entries(1);
            return true;
        }
        let Some((position, _)) = self.find_entry(id) else { return false };
        let run_start = self.tombstone_runs.remove(&position).unwrap_or(position);
        if id == self.last_id {
            self.tombstone_count -= position - run_start;
            self.pages.trim_entries(SequenceEnd::Back, position + 1 - run_start);
            self.sampled_ids
                .truncate(count_samples_before(run_start) - count_samples_before(self.first_position));
            self.last_id = self.get_last_entry().map_or_default(|entry| entry.id);
        } else {
            let next_run = self.find_run_after(position).filter(|run| run.start == position + 1);
            self.tombstone_runs.insert(next_run.map_or(position + 1, |run| run.end), run_start);
            self.tombstone_count += 1;
            self.pages.replace(position - self.first_position, &[TOMBSTONE]);
        }
        self.remove_excess_tombstones();
        true
    }

    /// Removes the first `entry_count` entries, which must exist.
    pub fn remove_first_entries(&mut self, entry_count: usize) {
        let mut end_position = self.first_position + entry_count;
        while let Some(run) = self.find_run_after(0).filter(|run| run.start <= end_position) {
            self.tombstone_runs.remove(&run.end);
            self.tombstone_count -= run.len();
            end_position += run.len();
        }
        self.pages.trim_entries(SequenceEnd::Front, end_position - self.first_position);
        self.sampled_ids
            .drain(..count_samples_before(end_position) - count_samples_before(self.first_position));
        if self.sampled_ids.len() < self.sampled_ids.capacity() / 8 {
            self.sampled_ids.shrink_to(2 * self.sampled_ids.len());
        }
        self.first_position = end_position;
        self.first_id = self.find_entry_from(0).map_or_default(|(_, entry)| entry.id);
        if self.len() == 0 {
            self.last_id = StreamId::MIN;
        }
        self.remove_excess_tombstones();
    }

    /// Takes amortized constant time per deleted entry.
    #[inline]
    fn remove_excess_tombstones(&mut self) {
        if self.tombstone_count > self.len() + SLOTS_PER_PAGE {
            self.pages.remove_occurrences(TOMBSTONE, SequenceEnd::Front, self.tombstone_count);
            self.tombstone_runs = PagedMap::default();
            self.tombstone_count = 0;
            self.first_position = 0;
            let sampled_positions = (0..self.len()).step_by(POSITIONS_PER_SAMPLE);
            self.sampled_ids =
                sampled_positions.filter_map(|position| Some(self.find_entry_from(position)?.1.id)).collect();
        }
    }

    #[inline]
    fn get_end_position(&self) -> usize {
        self.first_position + self.pages.len()
    }

    /// Returns a position that separates the entries with IDs below `id` from the others.
    fn find_position(&self, id: StreamId) -> usize {
        if id <= self.first_id {
            return self.first_position;
        }
        if id > self.last_id {
            return self.get_end_position();
        }
        let sample_number = count_samples_before(self.first_position)
            + self.sampled_ids.partition_point(|sample| *sample < id);
        let sample_position = sample_number * POSITIONS_PER_SAMPLE;
        let mut candidates = sample_position.saturating_sub(POSITIONS_PER_SAMPLE).max(self.first_position)
            ..sample_position.min(self.get_end_position());
        while !candidates.is_empty() {
            let middle_position = candidates.start.midpoint(candidates.end);
            if self.find_entry_from(middle_position).is_some_and(|(_, entry)| entry.id < id) {
                candidates.start = middle_position + 1;
            } else {
                candidates.end = middle_position;
            }
        }
        candidates.start
    }

    /// Returns the first run of tombstones that ends after `position`.
    #[inline]
    fn find_run_after(&self, position: usize) -> Option<Range<usize>> {
        if self.tombstone_count == 0 {
            return None;
        }
        self.tombstone_runs.iter_from(Excluded(&position)).next().map(|&(end, start)| start..end)
    }

    /// Returns the last run of tombstones that starts before `position`.
    fn find_run_before(&self, position: usize) -> Option<Range<usize>> {
        let enclosing_run = self.find_run_after(position).filter(|run| run.start < position);
        enclosing_run
            .or_else(|| self.tombstone_runs.find_last_before(&(position + 1)).map(|&(end, start)| start..end))
    }
}

fn count_samples_before(position: usize) -> usize {
    position.div_ceil(POSITIONS_PER_SAMPLE)
}
