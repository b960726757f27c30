//! One input of a union, an intersection or a difference: a set or a sorted set, with a weight.

use either::Either::{Left, Right};

use crate::store::CollectionView;
use crate::store::types::{Set, SetMember, SortedSet};

pub type ScoredMember<'a> = (SetMember<'a>, f64);

/// Returns 0 for NaN, which results from adding opposite infinities or multiplying an infinity by zero.
pub fn replace_nan_with_zero(score: f64) -> f64 {
    if score.is_nan() { 0.0 } else { score }
}

/// The collection that an operand reads. Members of an unsorted set have score 1.
pub enum OperandSource {
    Set(CollectionView<'static, Set<'static>>),
    SortedSet(CollectionView<'static, SortedSet<'static>>),
}

pub struct SetOperand {
    pub source: OperandSource,
    pub weight: f64,
    /// True if every member has score 1, as in an unsorted set.
    pub ignores_scores: bool,
}

impl SetOperand {
    pub fn new(source: OperandSource) -> Self {
        Self { source, weight: 1.0, ignores_scores: false }
    }

    #[inline]
    fn apply_weight(&self, score: f64) -> f64 {
        if self.ignores_scores { self.weight } else { score * self.weight }
    }

    pub fn len(&self) -> usize {
        match &self.source {
            OperandSource::Set(set) => set.len(),
            OperandSource::SortedSet(set) => set.len(),
        }
    }

    /// Returns the heap bytes of a packed collection, which is copied, or 0 for a large one, which is shared.
    pub fn count_copied_bytes(&self) -> usize {
        match &self.source {
            OperandSource::Set(CollectionView::Packed(set)) => set.get_heap_bytes(),
            OperandSource::SortedSet(CollectionView::Packed(set)) => set.get_heap_bytes(),
            _ => 0,
        }
    }

    /// Returns an upper bound on the memory that holding all members in decoded form takes.
    pub fn estimate_decoded_bytes(&self) -> usize {
        match &self.source {
            OperandSource::Set(set) => set.estimate_decoded_bytes(),
            OperandSource::SortedSet(set) => set.estimate_decoded_bytes(),
        }
    }

    pub fn as_set(&self) -> Option<&Set<'static>> {
        if let OperandSource::Set(set) = &self.source { Some(set) } else { None }
    }

    pub fn prefetch_members(&self, members: &[ScoredMember]) {
        let member_names = members.iter().map(|(member, _)| member);
        match &self.source {
            OperandSource::Set(set) => set.prefetch_elements(member_names),
            OperandSource::SortedSet(set) => set.prefetch_elements(member_names),
        }
    }

    #[inline]
    pub fn get_weighted_score(&self, member: &[u8]) -> Option<f64> {
        match &self.source {
            OperandSource::Set(set) => set.contains(member).then_some(self.weight),
            OperandSource::SortedSet(set) => set.get_score(member).map(|score| self.apply_weight(score)),
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = ScoredMember<'_>> {
        match &self.source {
            OperandSource::Set(set) => Left(set.iter().map(|member| (member, self.weight))),
            OperandSource::SortedSet(set) => Right(
                set.iter()
                    .map(|(member, score)| (member.into(), replace_nan_with_zero(self.apply_weight(score)))),
            ),
        }
    }
}
