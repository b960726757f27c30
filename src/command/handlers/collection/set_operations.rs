//! Union, intersection and difference, shared by sets and sorted sets.

use ahash::RandomState;
use hashbrown::HashTable;
use hashbrown::hash_table::Entry;

use super::arguments::{parse_count_at_least, treat_zero_as_unlimited};
pub use super::operand::ScoredMember;
use super::operand::{OperandSource, SetOperand, replace_nan_with_zero};
use super::{ScratchMemory, read_collection};
use crate::command::handlers::prelude::*;
use crate::memory::KIB;
use crate::store::types::{PackedIntegers, Set, SetMember};
use crate::store::{CollectionView, StoreGuard};

/// Number of members looked up together, so that their cache misses overlap.
const PREFETCH_BATCH_MEMBERS: usize = 64;
/// Bounds the memory of a batch of decompressed members.
const MAX_BATCH_BYTES: usize = 64 * KIB;
/// Size of one member of an intermediate result, including its hash table entry.
const BYTES_PER_RESULT_MEMBER: usize = size_of::<ScoredMember>() + 12;
/// A set with at least this many members never has the packed encoding.
const MIN_MEMBERS_TO_CLONE: usize = 513;
/// The size estimate of a union looks for duplicates only in this many of the largest operands.
const MAX_DEDUPLICATED_OPERANDS: usize = 16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum SetOperation {
    Union,
    Intersection,
    Difference,
}

/// The AGGREGATE option: how the scores of a member in several operands are combined.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum ScoreAggregation {
    #[default]
    Sum,
    Min,
    Max,
    /// Like `Sum`, with a score of 1 for every member.
    Count,
}

impl ScoreAggregation {
    pub fn combine_scores(self, first_score: f64, second_score: f64) -> f64 {
        match self {
            Self::Sum | Self::Count => replace_nan_with_zero(first_score + second_score),
            Self::Min => first_score.min(second_score),
            Self::Max => first_score.max(second_score),
        }
    }
}

/// The inputs of an operation; there is at least one.
pub struct SetOperands {
    operands: Vec<SetOperand>,
    pub aggregation: ScoreAggregation,
    scratch: ScratchMemory,
    copied_bytes: usize,
    /// True if the command builds a collection from the result.
    is_stored: bool,
}

impl SetOperands {
    pub fn from_keys(
        context: &mut CommandContext,
        operand_keys: &[HashedKey],
        allows_sorted: bool,
    ) -> CommandResult<Self> {
        let mut copied_bytes = operand_keys.len() * size_of::<SetOperand>();
        let mut scratch = ScratchMemory::with_bytes(context.store, copied_bytes)?;
        let mut operands = Vec::with_capacity(operand_keys.len());
        for &key in operand_keys {
            let source = match allows_sorted.then(|| read_collection(context, key)) {
                Some(Ok(set)) => OperandSource::SortedSet(set),
                _ => OperandSource::Set(read_collection(context, key)?),
            };
            let operand = SetOperand::new(source);
            copied_bytes += operand.count_copied_bytes();
            scratch.reserve_bytes(context.store, copied_bytes)?;
            operands.push(operand);
        }
        let is_stored = context.command.flags.contains(DENY_OOM);
        Ok(Self { operands, aggregation: ScoreAggregation::default(), scratch, copied_bytes, is_stored })
    }

    pub fn iter_weights_mut(&mut self) -> impl ExactSizeIterator<Item = &mut f64> {
        self.operands.iter_mut().map(|operand| &mut operand.weight)
    }

    /// Returns the distinct members of the result with their scores, in unspecified order.
    pub fn compute_members(
        &mut self,
        store: &StoreGuard,
        operation: SetOperation,
    ) -> CommandResult<Vec<ScoredMember<'_>>> {
        self.optimize_operands(store, operation)?;
        for operand in &mut self.operands {
            operand.ignores_scores = self.aggregation == ScoreAggregation::Count;
        }
        let Self { ref operands, aggregation, ref mut scratch, copied_bytes, is_stored } = *self;
        let source_count = if operation == SetOperation::Union { operands.len() } else { 1 };
        let decoded_bytes: usize =
            operands[..source_count].iter().map(SetOperand::estimate_decoded_bytes).sum();
        let copied_bytes = copied_bytes + decoded_bytes;
        let mut reserve_members = |member_count: usize| {
            scratch.reserve_bytes(store, copied_bytes + member_count * BYTES_PER_RESULT_MEMBER).map_err(
                |error| {
                    ScratchMemory::request_total_bytes(store, error, || {
                        let result_size = ResultSize::measure_result(operands, operation);
                        let stored_bytes = if is_stored { result_size.stored_bytes } else { 0 };
                        copied_bytes + result_size.member_slot_count * BYTES_PER_RESULT_MEMBER + stored_bytes
                    })
                },
            )
        };
        if operation == SetOperation::Union {
            return compute_union(operands, aggregation, reserve_members);
        }
        let mut members = Vec::new();
        for batch in filter_first_operand(operands, operation, aggregation) {
            reserve_members(2 * (members.len() + batch.len()))?;
            members.extend(batch);
        }
        Ok(members)
    }

    /// Returns the result in ascending order, or `None` unless all operands are integer-encoded or empty
    /// sets.
    pub fn compute_integer_members(
        &mut self,
        store: &StoreGuard,
        operation: SetOperation,
    ) -> CommandResult<Option<Vec<i64>>> {
        let sets = self.operands.iter().map(|operand| operand.as_set()?.as_integers());
        if !self.operands.iter().zip(sets.clone()).all(|(operand, set)| set.is_some() || operand.len() == 0) {
            return Ok(None);
        }
        let mut values = Vec::new();
        if operation == SetOperation::Union {
            let total_member_count = self.operands.iter().map(SetOperand::len).sum();
            // The stable sort needs a buffer of the same size as `values`.
            self.scratch
                .reserve_bytes(store, self.copied_bytes + 2 * total_member_count * size_of::<i64>())?;
            values.reserve_exact(total_member_count);
            sets.flatten().for_each(|set| values.extend(set.iter()));
            values.sort();
            values.dedup();
        } else {
            values.extend(sets.clone().take(1).flatten().flat_map(PackedIntegers::iter));
            for other_set in sets.skip(1) {
                let mut other_values = other_set.into_iter().flat_map(PackedIntegers::iter).peekable();
                values.retain(|value| {
                    while other_values.next_if(|other_value| other_value < value).is_some() {}
                    (other_values.peek() == Some(value)) == (operation == SetOperation::Intersection)
                });
            }
        }
        Ok(Some(values))
    }

    /// Returns the result of `operation` on unsorted sets as a new set.
    pub fn compute_set(
        &mut self,
        store: &StoreGuard,
        operation: SetOperation,
    ) -> CommandResult<Set<'static>> {
        let members = self.compute_members(store, operation)?;
        ScratchMemory::reserve_for_members(store, members.iter().map(|(member, _)| member.len()))?;
        Ok(Set::from_members(members.iter().map(|(member, _)| SetMember::Borrowed(member))))
    }

    /// Returns the union of unsorted sets as a new set. Clones the largest operand if it is large, which is
    /// much faster than inserting its members.
    pub fn compute_set_union(&mut self, store: &StoreGuard) -> CommandResult<Set<'static>> {
        self.operands.sort_by_key(SetOperand::len);
        let largest_set =
            self.operands.last().and_then(SetOperand::as_set).filter(|set| set.len() >= MIN_MEMBERS_TO_CLONE);
        let Some(largest_set) = largest_set else {
            return self.compute_set(store, SetOperation::Union);
        };
        let other_operands = &self.operands[..self.operands.len() - 1];
        let result =
            ScratchMemory::with_bytes(store, largest_set.get_heap_bytes()).and_then(|mut scratch| {
                insert_operand_members(store, &mut scratch, largest_set.clone(), other_operands)
            });
        result.map_err(|error| {
            ScratchMemory::request_total_bytes(store, error, || {
                self.copied_bytes
                    + ResultSize::measure_result(&self.operands, SetOperation::Union).stored_bytes
            })
        })
    }

    /// Replies with the size of the intersection, capped at `limit`, for SINTERCARD and ZINTERCARD.
    pub fn reply_with_intersection_count(
        mut self,
        context: &mut CommandContext,
        limit: usize,
    ) -> CommandResult {
        let member_count = match self.compute_integer_members(context.store, SetOperation::Intersection)? {
            Some(values) => values.len().min(limit),
            None => {
                self.optimize_operands(context.store, SetOperation::Intersection)?;
                filter_first_operand(&self.operands, SetOperation::Intersection, self.aggregation)
                    .flatten()
                    .take(limit)
                    .count()
            }
        };
        context.reply.write_count(member_count);
        Ok(())
    }

    /// Sorts the operands by ascending size. A difference depends on their order, so it instead merges the
    /// subtracted operands if that is cheaper than looking up each member in all of them.
    fn optimize_operands(&mut self, store: &StoreGuard, operation: SetOperation) -> CommandResult {
        let first_operand = &self.operands[0];
        let other_operands = &self.operands[1..];
        if operation != SetOperation::Difference {
            self.operands.sort_by_key(SetOperand::len);
        } else if other_operands.len() >= 4
            && 4 * other_operands.iter().map(SetOperand::len).sum::<usize>()
                <= first_operand.len() * other_operands.len()
        {
            let merged_set =
                insert_operand_members(store, &mut ScratchMemory::default(), Set::default(), other_operands)?;
            self.copied_bytes += merged_set.get_heap_bytes();
            self.scratch.reserve_bytes(store, self.copied_bytes)?;
            self.operands
                .splice(1.., [SetOperand::new(OperandSource::Set(CollectionView::Packed(merged_set)))]);
        }
        Ok(())
    }
}

/// The memory that an operation needs.
struct ResultSize {
    /// The peak number of [`BYTES_PER_RESULT_MEMBER`] that computing the members reserves.
    member_slot_count: usize,
    stored_bytes: usize,
}

impl ResultSize {
    /// Visits the members of the result without storing them, which takes longer than computing it.
    #[cold]
    fn measure_result(operands: &[SetOperand], operation: SetOperation) -> Self {
        let (mut member_count, mut stored_bytes) = (0, 0);
        let mut add_member = |member: &[u8]| {
            member_count += 1;
            stored_bytes += ScratchMemory::estimate_member_bytes(member.len());
        };
        if operation != SetOperation::Union {
            let batches = filter_first_operand(operands, operation, ScoreAggregation::default());
            batches.flatten().for_each(|(member, _)| add_member(&member));
            return Self { member_slot_count: 2 * member_count, stored_bytes };
        }
        // A member is counted in the last operand that has it. The lookups are limited, so that the time stays linear.
        for (index, operand) in operands.iter().enumerate() {
            let larger_operands = operands[index + 1..].iter().rev().take(MAX_DEDUPLICATED_OPERANDS);
            for (member, _) in operand.iter() {
                if larger_operands
                    .clone()
                    .all(|other_operand| other_operand.get_weighted_score(&member).is_none())
                {
                    add_member(&member);
                }
            }
        }
        let total_member_count: usize = operands.iter().map(SetOperand::len).sum();
        Self { member_slot_count: (3 * member_count).min(member_count + total_member_count), stored_bytes }
    }
}

/// Returns, in batches, the members of the first operand that an intersection or a difference retains.
fn filter_first_operand(
    operands: &[SetOperand],
    operation: SetOperation,
    aggregation: ScoreAggregation,
) -> impl Iterator<Item = Vec<ScoredMember<'_>>> {
    iter_member_batches(&operands[0]).map(move |mut batch| {
        for other_operand in &operands[1..] {
            other_operand.prefetch_members(&batch);
            batch.retain_mut(|(member, score)| match other_operand.get_weighted_score(member) {
                Some(other_score) => {
                    *score = aggregation.combine_scores(*score, other_score);
                    operation == SetOperation::Intersection
                }
                None => operation == SetOperation::Difference,
            });
            if batch.is_empty() {
                break;
            }
        }
        batch
    })
}

fn iter_member_batches(operand: &SetOperand) -> impl Iterator<Item = Vec<ScoredMember<'_>>> {
    let len = operand.len();
    let mut members = operand.iter();
    std::iter::from_fn(move || {
        let first_member = members.next()?;
        let mut batch = Vec::with_capacity(len.min(PREFETCH_BATCH_MEMBERS));
        let mut batch_bytes = batch.push_mut(first_member).0.len();
        while batch.len() < PREFETCH_BATCH_MEMBERS
            && batch_bytes < MAX_BATCH_BYTES
            && let Some(member) = members.next()
        {
            batch_bytes += batch.push_mut(member).0.len();
        }
        Some(batch)
    })
}

/// Returns the union of `operands`. Calls `reserve_members` with a member count before each allocation.
fn compute_union(
    operands: &[SetOperand],
    aggregation: ScoreAggregation,
    mut reserve_members: impl FnMut(usize) -> CommandResult,
) -> CommandResult<Vec<ScoredMember<'_>>> {
    let mut members = Vec::<ScoredMember>::new();
    let mut member_indexes = HashTable::<u32>::new();
    let hasher = RandomState::new();
    let total_member_count: usize = operands.iter().map(SetOperand::len).sum();
    let max_operand_len = operands.iter().map(SetOperand::len).max().unwrap_or(0);
    for (member, score) in operands.iter().flat_map(SetOperand::iter) {
        let hash_member = |members: &[ScoredMember], member_index: &u32| {
            hasher.hash_one(&*members[*member_index as usize].0)
        };
        if members.len() == members.capacity() {
            let additional_count =
                members.len().max(2 * max_operand_len).min(total_member_count - members.len());
            reserve_members(2 * members.len() + additional_count)?;
            members.reserve_exact(additional_count);
            member_indexes.reserve(additional_count, |member_index| hash_member(&members, member_index));
        }
        let is_member = |member_index: &u32| *members[*member_index as usize].0 == *member;
        match member_indexes
            .entry(hasher.hash_one(&*member), is_member, |member_index| hash_member(&members, member_index))
        {
            Entry::Occupied(entry) => {
                let (_, existing_score) = &mut members[*entry.get() as usize];
                *existing_score = aggregation.combine_scores(*existing_score, score);
            }
            Entry::Vacant(entry) => {
                entry.insert(members.len() as u32);
                members.push((member, score));
            }
        }
    }
    Ok(members)
}

fn insert_operand_members(
    store: &StoreGuard,
    scratch: &mut ScratchMemory,
    mut set: Set<'static>,
    operands: &[SetOperand],
) -> CommandResult<Set<'static>> {
    for batch in operands.iter().flat_map(iter_member_batches) {
        set.prefetch_elements(batch.iter().map(|(member, _)| member));
        for (member, _) in batch {
            scratch.reserve_for_insert(store, &set, &member)?;
            set.insert(&member);
        }
    }
    Ok(set)
}

/// Parses the LIMIT option of SINTERCARD and ZINTERCARD. Returns `usize::MAX` for no limit.
pub fn parse_limit(mut options: OptionParser) -> CommandResult<usize> {
    let mut limit = 0;
    while let Some(keyword) = options.next_keyword() {
        match keyword.as_bytes() {
            b"LIMIT" => limit = parse_count_at_least(0, options.next_value()?, "LIMIT can't be negative")?,
            _ => return Err(CommandError::Syntax),
        }
    }
    Ok(treat_zero_as_unlimited(limit))
}
