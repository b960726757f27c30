//! A sorted set: distinct members, ordered by score and then by their bytes.

use std::borrow::Cow;
use std::ops::Range;

use either::Either::{Left, Right};

use super::SequenceEnd;
use super::containers::packed::{EntrySpan, PackedEntries, are_bytes_equal};
use super::encoding::{Collection, CollectionEncoding, KeyedEncoding, LargeEncoding};
use super::large_sorted_set::{LargeSortedSet, decode_score, decode_scored_member};

const MAX_PACKED_MEMBERS: usize = 128;

/// The packed encoding alternates members and scores in rank order, and omits a score's trailing zero bytes.
pub type SortedSet<'a> = Collection<'a, LargeSortedSet>;

/// Ranks must lie within the set, and no score may be NaN.
impl SortedSet<'_> {
    /// Builds a set from `members`, which must be distinct and sorted. No score may be -0.
    pub fn from_sorted(members: &[(impl AsRef<[u8]>, f64)]) -> Self {
        let mut packed = PackedEntries::default();
        let fits_packed = members.len() <= MAX_PACKED_MEMBERS
            && members.iter().all(|(member, score)| {
                let end_span = packed.get_end_span();
                try_pack_member(&mut packed, end_span, member.as_ref(), *score)
            });
        let scored_members = members.iter().map(|(member, score)| (member, *score));
        Self(if fits_packed {
            CollectionEncoding::Packed(packed)
        } else {
            CollectionEncoding::Large(Box::new(LargeSortedSet::from_sorted(members.len(), scored_members)))
        })
    }

    pub fn get_score(&self, member: &[u8]) -> Option<f64> {
        match &self.0 {
            CollectionEncoding::Packed(packed) => {
                packed.find_group(member).map(|(_, [_, score])| decode_score(score))
            }
            CollectionEncoding::Large(large) => large.get_score(member),
        }
    }

    /// Returns the score at scan `position`, which must not be vacant, without decompressing its member.
    pub fn get_score_at_scan_position(&self, position: usize) -> f64 {
        match &self.0 {
            CollectionEncoding::Packed(_) => self.get_element(position).1,
            CollectionEncoding::Large(large) => {
                decode_score(large.as_table().get_entry(position).1.as_stored_bytes())
            }
        }
    }

    pub fn get_min_score(&self) -> Option<f64> {
        match &self.0 {
            CollectionEncoding::Packed(packed) => iter_scored_members(packed).next().map(|(_, score)| score),
            CollectionEncoding::Large(large) => large.get_min_score(),
        }
    }

    /// Returns the rank and score of `member`.
    pub fn get_rank(&self, member: &[u8]) -> Option<(usize, f64)> {
        match &self.0 {
            CollectionEncoding::Packed(packed) => {
                let (rank, (_, score)) = packed
                    .iter_pairs()
                    .enumerate()
                    .find(|(_, (other_member, _))| are_bytes_equal(other_member, member))?;
                Some((rank, decode_score(score)))
            }
            CollectionEncoding::Large(large) => large.get_rank(member),
        }
    }

    #[inline]
    pub fn iter_range(
        &self,
        ranks: Range<usize>,
        start_side: SequenceEnd,
    ) -> impl Iterator<Item = (Cow<'_, [u8]>, f64)> {
        match &self.0 {
            CollectionEncoding::Packed(packed) => {
                let pairs = start_side.iter_packed_from_end(packed.iter_pairs(), ranks);
                Left(pairs.map(|(member, score)| (Cow::Borrowed(member), decode_score(score))))
            }
            CollectionEncoding::Large(large) => Right(large.iter_range(ranks, start_side)),
        }
    }

    /// Iterates over the members in `ranks` for whose score `select` returns a value. The others are not decompressed.
    #[inline]
    pub fn filter_range<T>(
        &self,
        ranks: Range<usize>,
        select: impl Fn(f64) -> Option<T>,
    ) -> impl Iterator<Item = (Cow<'_, [u8]>, f64, T)> {
        match &self.0 {
            CollectionEncoding::Packed(_) => Left(
                self.iter_range(ranks, SequenceEnd::Front)
                    .filter_map(move |(member, score)| Some((member, score, select(score)?))),
            ),
            CollectionEncoding::Large(large) => Right(large.filter_range(ranks, select)),
        }
    }

    /// Returns the number of leading scores that match `predicate`. No higher score may match.
    pub fn count_leading_scores(&self, predicate: impl Fn(f64) -> bool) -> usize {
        match &self.0 {
            CollectionEncoding::Packed(packed) => {
                iter_scored_members(packed).take_while(|(_, score)| predicate(*score)).count()
            }
            CollectionEncoding::Large(large) => large.count_leading_scores(predicate),
        }
    }

    /// Returns the number of leading members that match `predicate`. Meaningful only if all scores are equal.
    pub fn count_leading_members(&self, predicate: impl Fn(&[u8]) -> bool) -> usize {
        match &self.0 {
            CollectionEncoding::Packed(packed) => {
                packed.iter_pairs().take_while(|(member, _)| predicate(member)).count()
            }
            CollectionEncoding::Large(large) => large.count_leading_members(predicate),
        }
    }

    /// Sets the score of `member`, and returns its previous score.
    pub fn insert(&mut self, member: &[u8], score: f64) -> Option<f64> {
        // Turns -0 into 0.
        let score = score + 0.0;
        let packed = match &mut self.0 {
            CollectionEncoding::Packed(packed) => packed,
            CollectionEncoding::Large(large) => return large.insert(member, score),
        };
        let old_entry =
            packed.find_group(member).map(|(span, [_, score_bytes])| (span, decode_score(score_bytes)));
        match old_entry {
            Some((_, old_score)) if old_score == score => return Some(old_score),
            Some((span, _)) => packed.remove(span),
            None => {}
        }
        let span = packed.find_insertion_point(|other_member, other_score| {
            (decode_score(other_score), other_member) > (score, member)
        });
        if !try_pack_member(packed, span, member, score) {
            self.convert_to_large().insert(member, score);
        }
        old_entry.map(|(_, old_score)| old_score)
    }

    pub fn remove(&mut self, member: &[u8]) -> bool {
        match &mut self.0 {
            CollectionEncoding::Packed(packed) => packed.remove_group::<2>(member),
            CollectionEncoding::Large(large) => large.remove(member),
        }
    }

    pub fn remove_range(&mut self, ranks: Range<usize>) {
        match &mut self.0 {
            _ if ranks.is_empty() => {}
            CollectionEncoding::Packed(packed) => {
                packed.remove(packed.find_span(2 * ranks.start..2 * ranks.end))
            }
            CollectionEncoding::Large(large) if ranks.len() == large.len() => *self = Self::default(),
            CollectionEncoding::Large(large) => large.remove_range(ranks),
        }
    }
}

fn try_pack_member(packed: &mut PackedEntries, span: EntrySpan, member: &[u8], score: f64) -> bool {
    let score_bytes = &score.to_be_bytes()[..8 - score.to_bits().trailing_zeros() as usize / 8];
    packed.try_replace_span(span, &[member, score_bytes], 2 * MAX_PACKED_MEMBERS)
}

fn iter_scored_members<'p>(packed: &'p PackedEntries) -> impl Iterator<Item = (&'p [u8], f64)> {
    packed.iter_pairs().map(decode_scored_member)
}
