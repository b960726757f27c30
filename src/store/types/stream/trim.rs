//! Removes a stream's oldest entries.

use super::{Stream, StreamId};
use crate::memory::KIB;
use crate::store::types::SequenceEnd;
use crate::store::types::encoding::CollectionEncoding;

/// An approximate trim removes batches of about this size at most, which is the size of a Redis node.
const MAX_BATCH_BYTES: usize = 4 * KIB;
/// Bounds the temporary memory of a trim that examines each entry.
const IDS_PER_SCAN_STEP: usize = 256;

/// What happens to an entry that consumer groups still refer to, when it is trimmed or deleted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ReferencePolicy {
    /// It is removed, and stays pending.
    #[default]
    KeepReferences,
    /// It is removed from the pending entries too.
    DeleteReferences,
    /// It stays until every group has read and acknowledged it.
    RequireAcknowledged,
}

#[derive(Clone, Copy, Debug)]
pub enum TrimThreshold {
    MaxLen(usize),
    MinId(StreamId),
}

#[derive(Clone, Copy, Debug)]
pub struct ApproximateTrim {
    pub max_batch_entries: usize,
    pub max_removed_count: usize,
}

#[derive(Clone, Copy, Debug)]
pub struct TrimOptions {
    pub threshold: TrimThreshold,
    pub approximation: Option<ApproximateTrim>,
    pub policy: ReferencePolicy,
}

impl Stream<'_> {
    /// Removes the oldest entries beyond the threshold, and returns their number. The same entries are removed by an
    /// exact trim to the resulting length, with the same policy.
    pub fn trim_entries(&mut self, options: TrimOptions) -> usize {
        let TrimOptions { threshold, approximation, policy } = options;
        let entry_count = self.count_entries();
        let max_removed_count = approximation.map_or(entry_count, |approximation| {
            self.round_to_batches(approximation.max_removed_count.min(entry_count), approximation)
        });
        let (max_id, max_removed_count) = match threshold {
            TrimThreshold::MaxLen(max_len) => {
                (StreamId::MAX, max_removed_count.min(entry_count.saturating_sub(max_len)))
            }
            TrimThreshold::MinId(min_id) => (min_id.get_predecessor().unwrap_or_default(), max_removed_count),
        };
        if max_removed_count == 0 || max_id < self.get_first_id() {
            return 0;
        }
        if policy != ReferencePolicy::KeepReferences {
            return self.trim_each_entry(max_id, max_removed_count, policy);
        }
        let excess_count = match threshold {
            TrimThreshold::MaxLen(_) => max_removed_count,
            TrimThreshold::MinId(_) => self
                .select_entries(StreamId::MIN..=max_id, SequenceEnd::Front, max_removed_count)
                .count_entries(),
        };
        let removed_count = approximation
            .map_or(excess_count, |approximation| self.round_to_batches(excess_count, approximation));
        match &mut self.0 {
            _ if removed_count == 0 => {}
            CollectionEncoding::Packed(packed) => packed.remove(packed.find_span(1..1 + removed_count)),
            CollectionEncoding::Large(large) => large.entries.remove_first_entries(removed_count),
        }
        removed_count
    }

    /// Rounds a number of leading entries down to whole batches. Batches are counted from the first entry ever added
    /// and not from pages, so the result is independent of the encoding.
    fn round_to_batches(&self, leading_count: usize, approximation: ApproximateTrim) -> usize {
        if leading_count == self.count_entries() {
            return leading_count;
        }
        let entry_bytes = self.get_last_entry().map_or(1, |entry| entry.body.len());
        let batch_entries = (MAX_BATCH_BYTES / entry_bytes).min(approximation.max_batch_entries).max(1);
        let removed_count = (self.get_header().added_count as usize).saturating_sub(self.count_entries());
        leading_count.saturating_sub((removed_count % batch_entries + leading_count) % batch_entries)
    }

    /// Removes up to `max_removed_count` entries with IDs up to `max_id`, applying `policy` to each.
    fn trim_each_entry(
        &mut self,
        mut max_id: StreamId,
        max_removed_count: usize,
        policy: ReferencePolicy,
    ) -> usize {
        if policy == ReferencePolicy::RequireAcknowledged {
            max_id =
                self.iter_groups().map(|(_, group)| group.position.last_delivered_id).fold(max_id, Ord::min);
        }
        let mut removed_count = 0;
        let mut next_id = Some(StreamId::MIN);
        let mut ids = Vec::new();
        while let Some(min_id) = next_id
            && removed_count < max_removed_count
        {
            let step_count = IDS_PER_SCAN_STEP.min(max_removed_count - removed_count);
            ids.extend(
                self.select_entries(min_id..=max_id, SequenceEnd::Front, step_count)
                    .iter()
                    .map(|entry| entry.id),
            );
            next_id = ids.last().and_then(|id| id.get_successor());
            for id in ids.drain(..) {
                if policy == ReferencePolicy::DeleteReferences {
                    self.remove_references(id);
                } else if self.is_referenced(id) {
                    continue;
                }
                removed_count += usize::from(self.remove_entry(id));
            }
        }
        removed_count
    }
}
