//! Finds the members within an area, and replies with them or stores them.

use std::borrow::Cow;
use std::cmp::Ordering;
use std::iter;

use super::geohash::Position;
use super::query::{GeoQuery, QuerySyntax};
use super::{write_distance, write_position};
use crate::command::handlers::collection::{ScratchMemory, read_collection, store_result};
use crate::command::handlers::prelude::*;
use crate::resp::{OutputLimitMode, ReplyWriter};
use crate::store::StoreGuard;
use crate::store::types::{SequenceEnd, SortedSet};

/// A search with COUNT collects at least this many matches before it discards the excess.
const MIN_SELECTION_MATCHES: usize = 256;

struct GeoMatch<'a> {
    member: Cow<'a, [u8]>,
    score: f64,
    distance_meters: f64,
}

pub fn handle_search(context: &mut CommandContext, syntax: QuerySyntax) -> CommandResult {
    let source = read_collection::<SortedSet>(context, context.get_key(syntax.get_source_index()))?;
    let query = GeoQuery::parse(context, syntax, &source)?;
    let mut matches = collect_matches(context.store, &source, &query).map_err(|error| {
        ScratchMemory::request_total_bytes(context.store, error, || estimate_scratch_bytes(&source, &query))
    })?;
    select_matches(&mut matches, &query);
    let Some(destination) = query.destination else {
        if query.sort_start.is_some() {
            matches.sort_unstable_by(|first, second| compare_matches(first, second, &query));
        }
        write_matches(context.reply, &matches, &query);
        return Ok(());
    };
    ScratchMemory::reserve_for_members(context.store, matches.iter().map(|found| found.member.len()))?;
    // The iterator reuses the allocation of `matches`.
    let mut members: Vec<_> = matches
        .into_iter()
        .map(|GeoMatch { member, score, distance_meters }| {
            (member, if query.stores_distance { distance_meters / query.unit_meters } else { score })
        })
        .collect();
    members
        .sort_unstable_by(|first, second| first.1.total_cmp(&second.1).then_with(|| first.0.cmp(&second.0)));
    // A truncated reply would make the dispatcher run the command again, after it has written.
    context.reply.set_limit_mode(OutputLimitMode::Unlimited);
    let event_name = if syntax.is_search() { "geosearchstore" } else { "georadiusstore" };
    store_result::<SortedSet>(context, destination, event_name, SortedSet::from_sorted(&members))
}

/// Iterates over the members of `source` within the area of `query`, up to its COUNT if it has ANY.
#[inline]
fn iter_matches<'a>(source: &'a SortedSet, query: &GeoQuery) -> impl Iterator<Item = GeoMatch<'a>> {
    let cells =
        query.get_area().into_iter().flat_map(|area| iter::repeat(area).zip(area.find_covering_cells()));
    cells
        .flat_map(|(area, cell)| {
            let scores = cell.get_scores();
            let ranks = source.count_leading_scores(|score| score < scores.start)
                ..source.count_leading_scores(|score| score < scores.end);
            source.filter_range(ranks, move |score| area.find_distance(Position::from_score(score)))
        })
        .map(|(member, score, distance_meters)| GeoMatch { member, score, distance_meters })
        .take(query.max_count.filter(|_| query.accepts_any).unwrap_or(usize::MAX))
}

/// Returns the number of matches at which a search discards those that exceed its COUNT.
fn get_selection_threshold(query: &GeoQuery) -> usize {
    query.max_count.unwrap_or(usize::MAX).saturating_mul(2).max(MIN_SELECTION_MATCHES)
}

/// Returns matches of `query`, among them all that its COUNT selects.
fn collect_matches<'a>(
    store: &StoreGuard,
    source: &'a SortedSet,
    query: &GeoQuery,
) -> CommandResult<Vec<GeoMatch<'a>>> {
    let selection_threshold = get_selection_threshold(query);
    let mut scratch = ScratchMemory::default();
    let mut matches = Vec::new();
    let mut required_bytes = 0;
    iter_matches(source, query).try_for_each(|found| -> CommandResult {
        required_bytes += found.estimate_memory_bytes();
        scratch.reserve_bytes(store, required_bytes)?;
        matches.push(found);
        if matches.len() == selection_threshold {
            select_matches(&mut matches, query);
            required_bytes = matches.iter().map(GeoMatch::estimate_memory_bytes).sum();
        }
        Ok(())
    })?;
    Ok(matches)
}

/// Returns the scratch memory of the whole search, including a stored result.
#[cold]
fn estimate_scratch_bytes(source: &SortedSet, query: &GeoQuery) -> usize {
    let estimate_match_bytes = |found: GeoMatch| {
        let stored_bytes =
            query.destination.map(|_| ScratchMemory::estimate_member_bytes(found.member.len()));
        found.estimate_memory_bytes() + stored_bytes.unwrap_or(0)
    };
    iter_matches(source, query).take(get_selection_threshold(query)).map(estimate_match_bytes).sum()
}

impl GeoMatch<'_> {
    fn estimate_memory_bytes(&self) -> usize {
        let copied_bytes = if let Cow::Owned(member) = &self.member { member.capacity() } else { 0 };
        // While a vector grows, its old and its doubled allocation both exist.
        3 * size_of::<Self>() + copied_bytes
    }
}

/// Keeps the first COUNT of `matches` in the order of `query`, without sorting them.
fn select_matches(matches: &mut Vec<GeoMatch>, query: &GeoQuery) {
    if let Some(max_count) = query.max_count.filter(|&max_count| max_count < matches.len()) {
        matches.select_nth_unstable_by(max_count, |first, second| compare_matches(first, second, query));
        matches.truncate(max_count);
    }
}

/// Orders by distance in the direction of `query`, and equal distances by member.
#[inline]
fn compare_matches(first: &GeoMatch, second: &GeoMatch, query: &GeoQuery) -> Ordering {
    let ordering = first.distance_meters.total_cmp(&second.distance_meters);
    let ordering = if query.sort_start == Some(SequenceEnd::Back) { ordering.reverse() } else { ordering };
    ordering.then_with(|| first.member.cmp(&second.member))
}

fn write_matches(reply: &mut ReplyWriter, matches: &[GeoMatch], query: &GeoQuery) {
    let extra_field_count = query.count_extra_fields();
    reply.write_array_header(matches.len());
    for GeoMatch { member, score, distance_meters } in matches {
        if extra_field_count > 0 {
            reply.write_array_header(1 + extra_field_count);
        }
        reply.write_bulk(member);
        if query.with_distance {
            write_distance(reply, distance_meters / query.unit_meters);
        }
        if query.with_hash {
            reply.write_integer(*score as i64);
        }
        if query.with_position {
            write_position(reply, Position::from_score(*score));
        }
    }
}
