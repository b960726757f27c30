//! Geospatial commands. A geo index is a sorted set whose scores are [geohashes](geohash).

mod area;
mod geohash;
mod query;
mod search;
#[cfg(test)]
mod tests;

use std::fmt::NumBuffer;

use arrayvec::ArrayString;

use super::collection::reply_from_collection;
use super::prelude::*;
use super::sorted_set::{ZaddOptions, add_members};
use crate::command::CommandFlags;
use crate::resp::{Args, ReplyWriter};
use crate::store::types::SortedSet;
use crate::util::number::{format_fixed_point, parse_float};
use geohash::Position;
use query::QuerySyntax::{Radius, RadiusByMember, Search, SearchStore};
use query::{RADIUS_BY_MEMBER_KEYS, RADIUS_KEYS};
use search::handle_search;

const SEARCH_STORE_KEYS: &[KeySpec] = &[KeyUsage::Overwrite.with_index(1), KeyUsage::Read.with_index(2)];
/// A search that either stores its result or replies with it.
const STORE_OR_REPLY: CommandFlags = DENY_OOM.union(WRITE_AFTER_REPLY).union(OVERWRITES_TARGET);

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("geoadd key [NX | XX] [CH] <longitude latitude member>...", -5, DENY_OOM | VERBATIM, WRITE_KEY, handle_geoadd, "Adds members to a geo index, or changes their positions."),
        define_command("geodist key member1 member2 [M | KM | FT | MI]", -4, READ, READ_KEY, handle_geodist, "Returns the distance between two members."),
        define_command("geohash key [member...]", -2, READ, READ_KEY, handle_geohash, "Returns the geohash strings of members."),
        define_command("geopos key [member...]", -2, READ, READ_KEY, handle_geopos, "Returns the longitude and latitude of members."),
        define_command("geosearch key <FROMMEMBER member | FROMLONLAT longitude latitude> <BYRADIUS radius:double <M | KM | FT | MI> | BYBOX width:double height:double <M | KM | FT | MI>> [ASC | DESC] [COUNT count [ANY]] [WITHCOORD] [WITHDIST] [WITHHASH]", -7, READ, READ_KEY, |context| handle_search(context, Search), "Returns the members within a circle or a box."),
        define_command("geosearchstore destination source <FROMMEMBER member | FROMLONLAT longitude latitude> <BYRADIUS radius:double <M | KM | FT | MI> | BYBOX width:double height:double <M | KM | FT | MI>> [ASC | DESC] [COUNT count [ANY]] [STOREDIST]", -8, DENY_OOM | OVERWRITES_TARGET, SEARCH_STORE_KEYS, |context| handle_search(context, SearchStore), "Stores the members within a circle or a box."),
        define_command("georadius key longitude latitude radius:double <M | KM | FT | MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC | DESC] [STORE destination | STOREDIST destination]", -6, STORE_OR_REPLY, RADIUS_KEYS, |context| handle_search(context, Radius), "Returns or stores the members within a distance of a position."),
        define_command("georadius_ro key longitude latitude radius:double <M | KM | FT | MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC | DESC]", -6, READ, READ_KEY, |context| handle_search(context, Radius), "Returns the members within a distance of a position."),
        define_command("georadiusbymember key member radius:double <M | KM | FT | MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC | DESC] [STORE destination | STOREDIST destination]", -5, STORE_OR_REPLY, RADIUS_BY_MEMBER_KEYS, |context| handle_search(context, RadiusByMember), "Returns or stores the members within a distance of a member."),
        define_command("georadiusbymember_ro key member radius:double <M | KM | FT | MI> [WITHCOORD] [WITHDIST] [WITHHASH] [COUNT count [ANY]] [ASC | DESC]", -5, READ, READ_KEY, |context| handle_search(context, RadiusByMember), "Returns the members within a distance of a member."),
    ];
    CommandGroup { name: "geo", acl_category: Some("geo"), commands }
}

/// Parses the first two of `arguments` as a longitude and a latitude.
fn parse_position(arguments: Args) -> CommandResult<Position> {
    let parse_degrees = |index| parse_float(&arguments[index]).ok_or(CommandError::NotFloat);
    let position @ Position { longitude, latitude } =
        Position { longitude: parse_degrees(0)?, latitude: parse_degrees(1)? };
    if !position.is_valid() {
        let message = format!("invalid longitude,latitude pair {longitude:.6},{latitude:.6}");
        return Err(CommandError::other(message));
    }
    Ok(position)
}

/// Returns the length in meters of the unit that `argument` names.
fn parse_unit(argument: &[u8]) -> CommandResult<f64> {
    match OptionKeyword::new(argument).as_bytes() {
        b"M" => Ok(1.0),
        b"KM" => Ok(1000.0),
        b"FT" => Ok(0.3048),
        b"MI" => Ok(1609.34),
        _ => Err(CommandError::other("unsupported unit provided. please use M, KM, FT, MI")),
    }
}

fn find_position(set: &SortedSet, member: &[u8]) -> Option<Position> {
    set.get_score(member).map(Position::from_score)
}

fn write_position(reply: &mut ReplyWriter, position: Position) {
    reply.write_array_header(2);
    reply.write_double_text(&format_fixed_point(position.longitude));
    reply.write_double_text(&format_fixed_point(position.latitude));
}

/// Writes `distance` with 4 decimals, as a bulk string in RESP3 too.
fn write_distance(reply: &mut ReplyWriter, distance: f64) {
    const SCALE: u64 = 10_000;
    let scaled_distance = (distance * SCALE as f64).round_ties_even() as u64;
    let mut text = ArrayString::<32>::new();
    text.push_str((scaled_distance / SCALE).format_into(&mut NumBuffer::new()));
    text.push('.');
    // Adding `SCALE` pads the decimals with zeros.
    text.push_str(&(SCALE + scaled_distance % SCALE).format_into(&mut NumBuffer::new())[1..]);
    reply.write_bulk(text.as_bytes());
}

fn handle_geoadd(context: &mut CommandContext) -> CommandResult {
    let mut options = ZaddOptions::default();
    let mut arguments = context.args.skip(2);
    while let Some(argument) = arguments.get(0) {
        match OptionKeyword::new(argument).as_bytes() {
            b"NX" => options.requires_absent = true,
            b"XX" => options.requires_existing = true,
            b"CH" => options.counts_changes = true,
            _ => break,
        }
        arguments = arguments.skip(1);
    }
    let has_triples = !arguments.is_empty() && arguments.len().is_multiple_of(3);
    if !has_triples || options.requires_absent && options.requires_existing {
        return Err(CommandError::Syntax);
    }
    let scored_members = (0..arguments.len()).step_by(3).map(|index| {
        Ok((parse_position(arguments.skip(index))?.to_score(), arguments.get_argument(index + 2)))
    });
    let members = (2..arguments.len()).step_by(3).map(|index| arguments.get_argument(index));
    add_members(context, options, members, scored_members)
}

fn handle_geodist(context: &mut CommandContext) -> CommandResult {
    let args = context.args;
    let unit_meters = match args.len() {
        4 => 1.0,
        5 => parse_unit(&args[4])?,
        _ => return Err(CommandError::Syntax),
    };
    reply_from_collection::<SortedSet>(context, |set, reply| {
        match find_position(set, &args[2]).zip(find_position(set, &args[3])) {
            Some((start, end)) => write_distance(reply, area::compute_distance(start, end) / unit_meters),
            None => reply.write_null(),
        }
    })
}

fn handle_geohash(context: &mut CommandContext) -> CommandResult {
    reply_per_member(context, |reply, position| reply.write_bulk_or_null(position.map(Position::to_geohash)))
}

fn handle_geopos(context: &mut CommandContext) -> CommandResult {
    reply_per_member(context, |reply, position| match position {
        Some(position) => write_position(reply, position),
        None => reply.write_null_array(),
    })
}

/// Replies with an array, and calls `write_element` with the position of each member argument.
fn reply_per_member(
    context: &mut CommandContext,
    write_element: impl Fn(&mut ReplyWriter, Option<Position>),
) -> CommandResult {
    let members = context.args.skip(2);
    reply_from_collection::<SortedSet>(context, |set, reply| {
        set.prefetch_elements(members.iter());
        reply.write_array_header(members.len());
        members.iter().for_each(|member| write_element(reply, find_position(set, member)));
    })
}
