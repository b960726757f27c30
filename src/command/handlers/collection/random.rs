//! Random sampling for HRANDFIELD, SRANDMEMBER, ZRANDMEMBER and SPOP.

use fastrand::Rng;

use super::arguments::parse_signed_count;
use super::{ScratchMemory, read_collection, reply_from_collection, write_pair_header, write_pairs_header};
use crate::command::handlers::prelude::*;
use crate::resp::ReplyWriter;
use crate::store::StorableCollection;
use crate::store::types::KeyedEncoding;

/// Size of the RESP encoding of an empty string.
const MIN_ELEMENT_REPLY_BYTES: usize = 6;
/// A sample below `len / SPARSE_SAMPLE_DIVISOR` uses rejection sampling. A larger one uses selection sampling.
const SPARSE_SAMPLE_DIVISOR: usize = 8;

/// Handles `key [count [values_keyword]]`. `write_element` writes an element, and its value if its `bool`
/// argument is true.
pub fn reply_with_random_elements<C: StorableCollection<Encoding: KeyedEncoding>>(
    context: &mut CommandContext,
    values_keyword: Option<&str>,
    write_element: impl Fn(<C::Encoding as KeyedEncoding>::Element<'_>, bool, &mut ReplyWriter),
) -> CommandResult {
    let (signed_count, with_values) = parse_sample_options(context, values_keyword)?;
    let mut rng = context.store.rng().fork();
    let Some(signed_count) = signed_count else {
        return reply_from_collection::<C>(context, |collection, reply| match collection.len() {
            0 => reply.write_null(),
            len => write_element(collection.get_element(rng.usize(..len)), false, reply),
        });
    };
    let collection = read_collection::<C>(context, context.get_key(1))?;
    let len = collection.len();
    let requested_count = signed_count.unsigned_abs() as usize;
    let allows_duplicates = signed_count < 0 && len > 0;
    let sample_count = if allows_duplicates { requested_count } else { requested_count.min(len) };
    if sample_count > context.server.store.budget.get_client_buffer_hard_limit() / MIN_ELEMENT_REPLY_BYTES {
        return Err(CommandError::ReplyTooLarge);
    }
    if with_values {
        write_pairs_header(context.reply, sample_count)
    } else {
        context.reply.write_array_header(sample_count)
    }
    let write_sample = |element| {
        if with_values {
            write_pair_header(context.reply);
        }
        write_element(element, with_values, context.reply);
        if context.reply.exceeds_hard_limit() { Err(CommandError::ReplyTooLarge) } else { Ok(()) }
    };
    if collection.as_packed().is_some() && allows_duplicates {
        // Indexing a packed collection takes linear time, so collect the elements once.
        let elements: Vec<_> = collection.iter().collect();
        (0..sample_count).map(|_| elements[rng.usize(..len)].clone()).try_for_each(write_sample)
    } else if allows_duplicates {
        (0..sample_count).map(|_| collection.get_element(rng.usize(..len))).try_for_each(write_sample)
    } else if collection.as_packed().is_none() && sample_count < len / SPARSE_SAMPLE_DIVISOR {
        ScratchMemory::with_bytes(context.store, sample_count * size_of::<usize>())?;
        let mut indexes = sample_distinct_indexes(&mut rng, sample_count, len);
        rng.shuffle(&mut indexes);
        indexes.into_iter().map(|index| collection.get_element(index)).try_for_each(write_sample)
    } else {
        let mut select_next = create_selection_sampler(&mut rng, sample_count, len);
        collection.iter().filter(|_| select_next()).take(sample_count).try_for_each(write_sample)
    }
}

/// Returns a uniform sample of `sample_count` distinct indexes below `len`, in ascending order.
pub fn sample_distinct_indexes(rng: &mut Rng, sample_count: usize, len: usize) -> Vec<usize> {
    let mut indexes = Vec::with_capacity(sample_count);
    if sample_count >= len / SPARSE_SAMPLE_DIVISOR {
        let mut select_next = create_selection_sampler(rng, sample_count, len);
        indexes.extend((0..len).filter(|_| select_next()).take(sample_count));
    }
    while indexes.len() < sample_count {
        indexes.resize_with(sample_count, || rng.usize(..len));
        indexes.sort_unstable();
        indexes.dedup();
    }
    indexes
}

/// Returns a closure to call once per candidate. It returns true for a uniform sample of `sample_count` of
/// the `candidate_count` candidates.
fn create_selection_sampler(
    rng: &mut Rng,
    mut sample_count: usize,
    mut candidate_count: usize,
) -> impl FnMut() -> bool {
    move || {
        let is_selected = rng.usize(..candidate_count) < sample_count;
        candidate_count -= 1;
        sample_count -= usize::from(is_selected);
        is_selected
    }
}

fn parse_sample_options(
    context: &CommandContext,
    values_keyword: Option<&str>,
) -> CommandResult<(Option<i64>, bool)> {
    if values_keyword.is_none() && context.args.len() > 3 {
        return Err(CommandError::Syntax);
    }
    let signed_count = context.args.get(2).map(parse_signed_count).transpose()?;
    let is_values_keyword = |argument: &[u8]| {
        values_keyword.is_some_and(|values_keyword| argument.eq_ignore_ascii_case(values_keyword.as_bytes()))
    };
    match context.args.len() {
        ..=3 => Ok((signed_count, false)),
        4 if !is_values_keyword(&context.args[3]) => Err(CommandError::Syntax),
        4 if signed_count.is_some_and(|signed_count| signed_count.abs() > i64::MAX / 2) => {
            Err(CommandError::other("value is out of range"))
        }
        4 => Ok((signed_count, true)),
        _ => Err(CommandError::Syntax),
    }
}
