//! SORT: orders the elements of a list, set or sorted set by their own values or by external keys.

mod pattern;

use std::cmp::Ordering;
use std::ops::Range;

use either::Either::{Left, Right};

use super::collection::arguments::apply_limit;
use super::collection::{ScratchMemory, read_collection, store_result};
use super::prelude::*;
use crate::acl::{KeyAccess, KeyPermissions};
use crate::command::CommandFlags;
use crate::resp::Args;
use crate::store::CollectionView;
use crate::store::types::{List, SequenceEnd, Set, SetMember, SortedSet};
use crate::util::number::parse_lenient_float;
use pattern::SortPattern;

/// The keys that BY and GET patterns read, which no argument names.
const PATTERN_KEYS: KeySpec = KeyUsage::Read.with_finder(|_| None);
const SORT_RO_KEYS: &[KeySpec] = &[KeyUsage::Read.with_index(1), PATTERN_KEYS];
const SORT_KEYS: &[KeySpec] = &[
    KeyUsage::Read.with_index(1),
    PATTERN_KEYS,
    KeyUsage::Overwrite.with_finder(|args| SortOptions::parse(args, true).ok()?.store_key_index),
];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("sort key [BY by-pattern:pattern] [LIMIT offset count] [GET get-pattern:pattern]... [ASC | DESC] [ALPHA] [STORE destination]", -2, DENY_OOM | DANGEROUS | MANUAL_LOCKING | UNRESERVED_OUTPUT | OVERWRITES_TARGET, SORT_KEYS, handle_sort, "Sorts a list, set or sorted set, and returns or stores the result.")
            .with_acl_categories(&["set", "sortedset", "list"]),
        define_command("sort_ro key [BY by-pattern:pattern] [LIMIT offset count] [GET get-pattern:pattern]... [ASC | DESC] [ALPHA]", -2, READ | DANGEROUS | MANUAL_LOCKING | UNRESERVED_OUTPUT, SORT_RO_KEYS, handle_sort, "Sorts a list, set or sorted set.")
            .with_acl_categories(&["set", "sortedset", "list"]),
    ];
    CommandGroup { name: "generic", acl_category: None, commands }
}

struct SortOptions<'a> {
    direction: SequenceEnd,
    is_lexicographic: bool,
    limit_offset: i64,
    limit_count: i64,
    /// True if a BY pattern has no `*`, which disables sorting.
    skips_sorting: bool,
    by_pattern: Option<&'a [u8]>,
    get_patterns: Vec<&'a [u8]>,
    /// The argument index of the STORE destination.
    store_key_index: Option<usize>,
}

impl<'a> SortOptions<'a> {
    fn parse(args: Args<'a>, allows_store: bool) -> CommandResult<Self> {
        let mut options = Self {
            direction: SequenceEnd::Front,
            is_lexicographic: false,
            limit_offset: 0,
            limit_count: -1,
            skips_sorting: false,
            by_pattern: None,
            get_patterns: Vec::new(),
            store_key_index: None,
        };
        let mut parser = OptionParser::new(args, 2);
        while let Some(keyword) = parser.next_keyword() {
            match (keyword.as_bytes(), parser.get_remaining_args().len()) {
                (b"ASC", _) => options.direction = SequenceEnd::Front,
                (b"DESC", _) => options.direction = SequenceEnd::Back,
                (b"ALPHA", _) => options.is_lexicographic = true,
                (b"LIMIT", 2..) => {
                    options.limit_offset = parser.parse_i64()?;
                    options.limit_count = parser.parse_i64()?;
                }
                (b"BY", _) => {
                    options.skips_sorting |= !options.by_pattern.insert(parser.next_value()?).contains(&b'*')
                }
                (b"GET", _) => options.get_patterns.push(parser.next_value()?),
                (b"STORE", remaining_count) if allows_store => {
                    options.store_key_index =
                        parser.next_value().map(|_| Some(args.len() - remaining_count))?
                }
                _ => return Err(CommandError::Syntax),
            }
        }
        Ok(options)
    }

    fn find_external_key_option(&self) -> Option<&'static str> {
        let has_wildcard = |pattern: &&[u8]| pattern.contains(&b'*');
        self.by_pattern.iter().any(has_wildcard).then_some("BY").or(self
            .get_patterns
            .iter()
            .any(has_wildcard)
            .then_some("GET"))
    }

    fn parse_get_patterns(&self) -> Vec<SortPattern<'a>> {
        match self.get_patterns[..] {
            [] => vec![SortPattern::Element],
            _ => self.get_patterns.iter().copied().map(SortPattern::parse).collect(),
        }
    }

    fn compute_limit_range(&self, len: usize) -> Range<usize> {
        apply_limit(0..len, self.limit_offset.max(0) as usize, self.limit_count)
    }
}

enum SortSource {
    List(CollectionView<'static, List<'static>>),
    Set(CollectionView<'static, Set<'static>>),
    SortedSet(CollectionView<'static, SortedSet<'static>>),
}

impl SortSource {
    fn from_key(context: &mut CommandContext, key: HashedKey) -> CommandResult<Self> {
        (read_collection(context, key).map(Self::List))
            .or_else(|_| read_collection(context, key).map(Self::Set))
            .or_else(|_| read_collection(context, key).map(Self::SortedSet))
    }

    fn len(&self) -> usize {
        match self {
            Self::List(list) => list.len(),
            Self::Set(set) => set.len(),
            Self::SortedSet(set) => set.len(),
        }
    }

    /// Iterates over the elements from `start_end`. An unsorted set ignores the direction.
    fn iter_elements(&self, start_end: SequenceEnd) -> impl Iterator<Item = SetMember<'_>> {
        match self {
            Self::List(list) => Left(list.iter_range(0..list.len(), start_end).map(SetMember::from)),
            Self::Set(set) => Right(Left(set.iter())),
            Self::SortedSet(set) => {
                Right(Right(set.iter_range(0..set.len(), start_end).map(|(member, _)| member.into())))
            }
        }
    }
}

/// An element with its sort key.
struct SortItem<'s> {
    /// An order-preserving encoding of the number, or of the first 8 bytes of text. It decides most
    /// comparisons.
    sort_prefix: u64,
    sort_text: Option<Box<[u8]>>,
    element: SetMember<'s>,
}

impl SortItem<'_> {
    #[inline]
    fn compare_weights(&self, other: &Self) -> Ordering {
        let compare_fully = || (&self.sort_text, &*self.element).cmp(&(&other.sort_text, &*other.element));
        self.sort_prefix.cmp(&other.sort_prefix).then_with(compare_fully)
    }
}

fn compute_number_prefix(text: &[u8]) -> CommandResult<u64> {
    let number = parse_lenient_float(text)
        .ok_or(CommandError::other("One or more scores can't be converted into double"))?;
    // Adding zero turns -0 into 0.
    let bits = (number + 0.0).to_bits();
    Ok(if number < 0.0 { !bits } else { bits | 1 << 63 })
}

fn compute_text_prefix(text: &[u8]) -> u64 {
    u64::from_be_bytes(std::array::from_fn(|index| text.get(index).copied().unwrap_or(0)))
}

/// `SORT key [BY pattern] [LIMIT offset count] [GET pattern]... [ASC | DESC] [ALPHA] [STORE destination]`
fn handle_sort(context: &mut CommandContext) -> CommandResult {
    let mut options = SortOptions::parse(context.args, context.command.flags.contains(CommandFlags::WRITE))?;
    let key = context.get_key(1);
    let target_key = options.store_key_index.map(|index| context.get_key(index));
    if let Some(option_name) = options.find_external_key_option() {
        context.reject_in_cluster_mode(&format!("A pattern in the {option_name} option of SORT"))?;
        if !matches!(
            context.session.get_key_access(context.command, context.args, KeyPermissions::READ),
            KeyAccess::AllKeys
        ) {
            return Err(CommandError::other(format!(
                "{option_name} option of SORT denied due to insufficient ACL permissions."
            )));
        }
        context.store.lock_all_workers();
    } else {
        context.store.lock_keys(&[key, target_key.unwrap_or(key)]);
    }
    let source = SortSource::from_key(context, key)?;
    // A result that is stored or returned to a script must not depend on the set's internal order.
    if options.skips_sorting
        && matches!(source, SortSource::Set(_))
        && (target_key.is_some() || context.session.is_in_script)
    {
        options.skips_sorting = false;
        options.is_lexicographic = true;
        options.by_pattern = None;
    }
    write_sorted_result(context, &options, &source, target_key).map_err(|error| {
        let is_out_of_memory = matches!(error, CommandError::RetryWithMemory(_));
        let total_bytes =
            if is_out_of_memory { estimate_scratch_bytes(context, &options, &source) } else { 0 };
        ScratchMemory::request_total_bytes(context.store, error, || total_bytes)
    })
}

/// Returns the scratch memory of the sort and of its output. The elements within LIMIT are assumed to be average.
#[cold]
fn estimate_scratch_bytes(context: &mut CommandContext, options: &SortOptions, source: &SortSource) -> usize {
    /// The framing of one value in a reply or in a list.
    const OVERHEAD_BYTES_PER_VALUE: usize = 16;
    let mut key_buffer = Vec::new();
    let mut sum_value_bytes = |pattern: &SortPattern| -> usize {
        let elements = source.iter_elements(SequenceEnd::Front);
        elements
            .map(|element| pattern.look_up_len(context, &element, &mut key_buffer) + OVERHEAD_BYTES_PER_VALUE)
            .sum()
    };
    let text_pattern = options.by_pattern.filter(|_| options.is_lexicographic).map(SortPattern::parse);
    let sort_bytes = if options.skips_sorting {
        0
    } else {
        source.len() * size_of::<SortItem>() + text_pattern.as_ref().map_or(0, &mut sum_value_bytes)
    };
    let unlimited_output_bytes: usize = options.parse_get_patterns().iter().map(sum_value_bytes).sum();
    let output_count = options.compute_limit_range(source.len()).len();
    sort_bytes + unlimited_output_bytes.div_ceil(source.len().max(1)) * output_count
}

/// Sorts `source`, and stores the result in `target_key` or replies with it.
fn write_sorted_result(
    context: &mut CommandContext,
    options: &SortOptions,
    source: &SortSource,
    target_key: Option<HashedKey>,
) -> CommandResult {
    let mut scratch = ScratchMemory::default();
    let limit_range = options.compute_limit_range(source.len());
    let elements = if options.skips_sorting {
        Left(source.iter_elements(options.direction).take(limit_range.end))
    } else {
        Right(
            sort_elements(context, options, source, limit_range.end, &mut scratch)?
                .into_iter()
                .map(|item| item.element),
        )
    };
    let get_patterns = options.parse_get_patterns();
    let previous_reply_bytes = context.reply.len();
    let mut result_list = List::default();
    let mut output_scratch = ScratchMemory::default();
    let mut key_buffer = Vec::new();
    if target_key.is_none() {
        context.reply.write_array_header(limit_range.len() * get_patterns.len());
    }
    for element in elements.skip(limit_range.start) {
        for pattern in &get_patterns {
            let value = pattern.look_up_value(context, &element, &mut key_buffer)?;
            let bytes = value.as_deref().unwrap_or_default();
            if target_key.is_some() {
                output_scratch.reserve_for_insert(context.store, &result_list, bytes)?;
                result_list.push(SequenceEnd::Back, bytes);
            } else if context.reply.exceeds_hard_limit() {
                return Err(CommandError::ReplyTooLarge);
            } else {
                output_scratch
                    .reserve_bytes(context.store, context.reply.len() - previous_reply_bytes + bytes.len())?;
                context.reply.write_bulk_or_null(value);
            }
        }
    }
    target_key
        .map_or(Ok(()), |target_key| store_result::<List>(context, target_key, "sortstore", result_list))
}

/// Returns the first `max_element_count` elements of `source` in sorted order.
fn sort_elements<'s>(
    context: &mut CommandContext,
    options: &SortOptions,
    source: &'s SortSource,
    max_element_count: usize,
    scratch: &mut ScratchMemory,
) -> CommandResult<Vec<SortItem<'s>>> {
    let mut scratch_bytes = source.len() * size_of::<SortItem>();
    scratch.reserve_bytes(context.store, scratch_bytes)?;
    let mut items = Vec::with_capacity(source.len());
    let mut key_buffer = Vec::new();
    let by_pattern = options.by_pattern.map(SortPattern::parse);
    for element in source.iter_elements(SequenceEnd::Front) {
        let value = by_pattern
            .as_ref()
            .map(|pattern| pattern.look_up_value(context, &element, &mut key_buffer))
            .transpose()?;
        let weight = value.as_ref().map_or(&*element, |value| value.as_deref().unwrap_or_default());
        let sort_prefix = if options.is_lexicographic {
            compute_text_prefix(weight)
        } else {
            compute_number_prefix(weight)?
        };
        let sort_text: Option<Box<[u8]>> =
            value.flatten().filter(|_| options.is_lexicographic).map(Box::from);
        scratch_bytes += sort_text.as_ref().map_or(0, |sort_text| sort_text.len().next_multiple_of(16));
        if let SetMember::Decompressed(bytes) = &element {
            scratch_bytes += bytes.capacity();
        }
        scratch.reserve_bytes(context.store, scratch_bytes)?;
        items.push(SortItem { sort_prefix, sort_text, element });
    }
    let compare_items = |first_item: &SortItem, second_item: &SortItem| {
        if options.direction == SequenceEnd::Back {
            second_item.compare_weights(first_item)
        } else {
            first_item.compare_weights(second_item)
        }
    };
    if max_element_count < items.len() {
        items.select_nth_unstable_by(max_element_count, compare_items);
        items.truncate(max_element_count);
    }
    items.sort_unstable_by(compare_items);
    Ok(items)
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn elements_sort_as_numbers_or_as_text() {
        assert_transcript(
            r#"
            RPUSH l 10 9 1.5                -> 3
            SORT l                          -> ["1.5", "9", "10"]
            SORT_RO l ALPHA DESC LIMIT 1 1  -> ["10"]
            SORT l BY nosort DESC           -> ["1.5", "9", "10"]
            SORT_RO l STORE out             -> ERR syntax error
            SADD s b a                      -> 2
            SORT s                          -> ERR One or more scores can't be converted into double
            SORT s BY nosort STORE l        -> 2
            LRANGE l 0 -1                   -> ["a", "b"]
            SORT none STORE l               -> 0
            EXISTS l                        -> 0
        "#,
        );
    }

    #[test]
    fn patterns_require_read_permission_on_all_keys() {
        TestClient::new().assert_transcript(
            r#"
            RPUSH mine 2 1                          -> 2
            ACL SETUSER ann on nopass +@all ~mine   -> OK
            AUTH ann any                            -> OK
            SORT mine BY secret:*                   -> ERR BY option of SORT denied...
            SORT_RO mine GET secret:*               -> ERR GET option of SORT denied...
            SORT mine STORE theirs                  -> NOPERM...
            SORT mine BY nosort                     -> ["2", "1"]
        "#,
        );
    }

    #[test]
    fn patterns_read_strings_and_hash_fields() {
        assert_transcript(
            r##"
            ZADD z 1 a 2 b 3 c                        -> 3
            MSET age:a 30 age:b 20                    -> OK
            HSET user:a name Ann                      -> 1
            SORT z BY age:* GET # GET user:*->name    -> ["c", nil, "b", nil, "a", "Ann"]
            SORT z BY nosort GET age:* STORE out      -> 3
            LRANGE out 0 -1                           -> ["30", "20", ""]
        "##,
        );
    }
}
