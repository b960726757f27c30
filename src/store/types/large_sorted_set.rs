//! The large encoding of a sorted set: a hash table of members and scores, and a rank tree of its positions.

use std::borrow::Cow;
use std::ops::Range;

use super::containers::packed::PackedEntries;
use super::containers::rank_tree::{RankTree, ScoreEntry};
use super::containers::table::{CompressiblePart, PagedHashTable, TableEntry};
use super::encoding::{KeyedEncoding, LargeEncoding};
use super::{PageDeque, SequenceEnd, StoredEntry};

#[derive(Clone)]
pub struct LargeSortedSet {
    scores: PagedHashTable,
    rank_tree: RankTree,
}

impl LargeEncoding for LargeSortedSet {
    const ENTRIES_PER_ELEMENT: usize = 2;

    fn from_packed(packed: &PackedEntries) -> Self {
        Self::from_sorted(packed.len() / 2, packed.iter_pairs().map(decode_scored_member))
    }

    fn len(&self) -> usize {
        self.scores.len()
    }

    fn get_heap_bytes(&self) -> usize {
        self.scores.get_heap_bytes() + self.rank_tree.get_heap_bytes()
    }

    #[inline]
    fn as_pages(&self) -> &PageDeque {
        self.scores.as_pages()
    }

    fn as_pages_mut(&mut self) -> &mut PageDeque {
        self.scores.as_pages_mut()
    }

    fn estimate_growth_bytes(&self, member_count: usize) -> usize {
        self.scores.estimate_growth_bytes(member_count) + RankTree::MAX_GROWTH_BYTES
    }
}

impl KeyedEncoding for LargeSortedSet {
    /// A member and its score.
    type Element<'e> = (Cow<'e, [u8]>, f64);

    #[inline]
    fn get_element_name<'n>(element: &'n Self::Element<'_>) -> &'n [u8] {
        &element.0
    }

    fn as_table(&self) -> &PagedHashTable {
        &self.scores
    }

    fn as_table_mut(&mut self) -> &mut PagedHashTable {
        &mut self.scores
    }

    #[inline]
    fn decode_element((member, score): TableEntry<'_>) -> Self::Element<'_> {
        (member.decode(), decode_score(score.as_stored_bytes()))
    }

    /// Looks up by `rank`, because table positions can be vacant.
    fn get_element(&self, rank: usize) -> Self::Element<'_> {
        let entry = self.rank_tree.get(rank);
        (self.get_member(entry), entry.score)
    }
}

impl LargeSortedSet {
    /// Builds a set from `member_count` distinct `members`, which must be sorted.
    pub fn from_sorted(member_count: usize, members: impl Iterator<Item = (impl AsRef<[u8]>, f64)>) -> Self {
        let scores = PagedHashTable::from_pairs(
            CompressiblePart::Key,
            member_count,
            members.map(|(member, score)| (member, score.to_be_bytes())),
        );
        let entries = scores
            .scan_entries(0, usize::MAX)
            .1
            .enumerate()
            .map(|(position, (_, score))| decode_score_entry((position, score)));
        Self { rank_tree: RankTree::from_sorted(entries), scores }
    }

    pub fn get_score(&self, member: &[u8]) -> Option<f64> {
        self.find_entry(member).map(|entry| entry.score)
    }

    pub fn get_min_score(&self) -> Option<f64> {
        self.rank_tree.first().map(|entry| entry.score)
    }

    pub fn get_rank(&self, member: &[u8]) -> Option<(usize, f64)> {
        self.find_entry(member).map(|entry| (self.compute_rank(entry, member), entry.score))
    }

    pub fn iter_range(
        &self,
        ranks: Range<usize>,
        start_side: SequenceEnd,
    ) -> impl Iterator<Item = (Cow<'_, [u8]>, f64)> {
        start_side.iter_from_end(self.rank_tree.iter_leaf_slices(ranks)).flat_map(move |entries| {
            self.prefetch_members(entries);
            start_side.iter_from_end(entries.iter()).map(|entry| (self.get_member(*entry), entry.score))
        })
    }

    pub fn filter_range<T>(
        &self,
        ranks: Range<usize>,
        select: impl Fn(f64) -> Option<T>,
    ) -> impl Iterator<Item = (Cow<'_, [u8]>, f64, T)> {
        let leaves = self.rank_tree.iter_leaf_slices(ranks).inspect(|entries| self.prefetch_members(entries));
        leaves.flatten().filter_map(move |entry| {
            select(entry.score).map(|selection| (self.get_member(*entry), entry.score, selection))
        })
    }

    pub fn count_leading_scores(&self, predicate: impl Fn(f64) -> bool) -> usize {
        self.rank_tree.count_leading_entries(|entry| predicate(entry.score))
    }

    pub fn count_leading_members(&self, predicate: impl Fn(&[u8]) -> bool) -> usize {
        self.rank_tree.count_leading_entries(|entry| predicate(&self.get_member(entry)))
    }

    pub fn insert(&mut self, member: &[u8], score: f64) -> Option<f64> {
        let old_entry = match self.scores.find_key(member).map(decode_score_entry) {
            Ok(old_entry) if old_entry.score == score => return Some(score),
            Ok(old_entry) => old_entry,
            Err(vacant_entry) => {
                let entry = ScoreEntry {
                    score,
                    position: self.scores.insert_vacant_entry(vacant_entry, member, &score.to_be_bytes())
                        as u32,
                };
                self.rank_tree.insert(self.compute_rank(entry, member), entry);
                return None;
            }
        };
        let new_entry = ScoreEntry { score, ..old_entry };
        let old_rank = self.compute_rank(old_entry, member);
        let new_rank = self.compute_rank(new_entry, member) - usize::from(old_entry.score < score);
        if old_rank == new_rank {
            self.rank_tree.replace(new_rank, new_entry);
        } else {
            self.rank_tree.remove(old_rank..old_rank + 1);
            self.rank_tree.insert(new_rank, new_entry);
        }
        self.scores.overwrite_value(old_entry.position as usize, &score.to_be_bytes());
        Some(old_entry.score)
    }

    pub fn remove(&mut self, member: &[u8]) -> bool {
        let Some(entry) = self.find_entry(member) else { return false };
        let rank = self.compute_rank(entry, member);
        self.rank_tree.remove(rank..rank + 1);
        self.scores.vacate_position(entry.position as usize);
        self.compact_table();
        true
    }

    pub fn remove_range(&mut self, ranks: Range<usize>) {
        for entries in self.rank_tree.iter_leaf_slices(ranks.clone()) {
            self.prefetch_members(entries);
            for entry in entries {
                self.scores.vacate_position(entry.position as usize);
            }
        }
        self.rank_tree.remove(ranks.clone());
        self.compact_table();
        for _ in 1..ranks.len() {
            self.scores.shrink_index_if_needed();
        }
    }

    /// Prefetches the members of `entries`, because adjacent ranks are scattered across the table.
    #[inline]
    fn prefetch_members(&self, entries: &[ScoreEntry]) {
        if entries.len() > 1 {
            self.scores.prefetch_positions(entries.iter().map(|entry| entry.position as usize));
        }
    }

    /// Fills excess vacant positions. Each move needs a tree search, which is why up to half may stay vacant.
    fn compact_table(&mut self) {
        while let Some((old_position, new_position)) = self.scores.fill_vacant_position() {
            let (member, score) = Self::decode_element(self.scores.get_entry(new_position));
            let rank = self.compute_rank(ScoreEntry { score, position: old_position as u32 }, &member);
            self.rank_tree.replace(rank, ScoreEntry { score, position: new_position as u32 });
        }
    }

    fn find_entry(&self, member: &[u8]) -> Option<ScoreEntry> {
        self.scores.find_key(member).ok().map(decode_score_entry)
    }

    #[inline]
    fn get_member(&self, entry: ScoreEntry) -> Cow<'_, [u8]> {
        self.scores.get_entry(entry.position as usize).0.decode()
    }

    /// Returns the current or insertion rank of `entry`. Other members are read only to break score ties.
    fn compute_rank(&self, entry: ScoreEntry, member: &[u8]) -> usize {
        self.rank_tree.count_leading_entries(|other_entry| {
            if other_entry.score == entry.score {
                other_entry.position != entry.position && self.is_member_less_than(other_entry, member)
            } else {
                other_entry.score < entry.score
            }
        })
    }

    #[inline(never)]
    fn is_member_less_than(&self, entry: ScoreEntry, member: &[u8]) -> bool {
        *self.get_member(entry) < *member
    }
}

fn decode_score_entry((position, score): (usize, StoredEntry)) -> ScoreEntry {
    ScoreEntry { score: decode_score(score.as_stored_bytes()), position: position as u32 }
}

/// Reads a big-endian double whose trailing zero bytes may have been left out.
#[inline]
pub fn decode_score(bytes: &[u8]) -> f64 {
    match bytes.try_into() {
        Ok(full_bytes) => f64::from_be_bytes(full_bytes),
        Err(_) => f64::from_bits(bytes.iter().rfold(0, |bits, byte| bits >> 8 | u64::from(*byte) << 56)),
    }
}

#[inline]
pub fn decode_scored_member<'a>((member, score_bytes): (&'a [u8], &[u8])) -> (&'a [u8], f64) {
    (member, decode_score(score_bytes))
}
