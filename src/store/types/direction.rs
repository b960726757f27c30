//! The front or back of a sequence, as the target of an edit or the start of an iteration.

use std::ops::Range;

use either::Either::{Left, Right};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SequenceEnd {
    Front,
    Back,
}

impl SequenceEnd {
    /// Returns the `index_count` indexes nearest to this end of a sequence of `sequence_len` items.
    #[inline]
    pub fn get_nearest_indexes(self, index_count: usize, sequence_len: usize) -> Range<usize> {
        if self == Self::Front {
            0..index_count.min(sequence_len)
        } else {
            sequence_len.saturating_sub(index_count)..sequence_len
        }
    }

    /// Yields `items` starting from this end.
    #[inline]
    pub fn iter_from_end<I: DoubleEndedIterator>(self, items: I) -> impl Iterator<Item = I::Item> {
        if self == Self::Front { Left(items) } else { Right(items.rev()) }
    }

    /// Yields the `items` at `indexes` starting from this end. Packed entries are forward-only, so reversing buffers them.
    #[inline]
    pub(super) fn iter_packed_from_end<T>(
        self,
        mut items: impl Iterator<Item = T>,
        indexes: Range<usize>,
    ) -> impl Iterator<Item = T> {
        items.by_ref().take(indexes.start).for_each(drop);
        let items = items.take(indexes.len());
        if self == Self::Front || indexes.len() <= 1 {
            return Left(items);
        }
        let mut buffer = Vec::with_capacity(indexes.len());
        buffer.extend(items);
        Right(buffer.into_iter().rev())
    }
}
