//! Parses the arguments of GEOSEARCH, GEOSEARCHSTORE and the GEORADIUS commands.

use super::area::{SearchArea, Shape};
use super::geohash::Position;
use super::{find_position, parse_position, parse_unit};
use crate::command::handlers::prelude::*;
use crate::resp::Args;
use crate::store::types::{SequenceEnd, SortedSet};
use crate::util::number::parse_float;

use QuerySyntax::{Radius, RadiusByMember, Search, SearchStore};

pub const RADIUS_KEYS: &[KeySpec] = &define_radius_keys::<{ Radius.get_options_index() }>();
pub const RADIUS_BY_MEMBER_KEYS: &[KeySpec] = &define_radius_keys::<{ RadiusByMember.get_options_index() }>();

const fn define_radius_keys<const OPTIONS_INDEX: usize>() -> [KeySpec; 3] {
    [
        KeyUsage::Read.with_index(1),
        KeyUsage::Overwrite
            .with_finder(|args| find_destination_index(args, OPTIONS_INDEX, b"STORE"))
            .with_keyword("STORE", OPTIONS_INDEX),
        KeyUsage::Overwrite
            .with_finder(|args| find_destination_index(args, OPTIONS_INDEX, b"STOREDIST"))
            .with_keyword("STOREDIST", OPTIONS_INDEX),
    ]
}

/// Returns the index of the key after the last STORE or STOREDIST option, if that option is `keyword`.
fn find_destination_index(args: Args, mut index: usize, keyword: &[u8]) -> Option<usize> {
    let mut destination_index = None;
    while index + 1 < args.len() {
        if let option @ (b"STORE" | b"STOREDIST") = OptionKeyword::new(&args[index]).as_bytes() {
            index += 1;
            destination_index = (option == keyword).then_some(index);
        }
        index += 1;
    }
    destination_index
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum QuerySyntax {
    Radius,
    RadiusByMember,
    Search,
    SearchStore,
}

impl QuerySyntax {
    pub fn get_source_index(self) -> usize {
        if self == SearchStore { 2 } else { 1 }
    }

    pub fn is_search(self) -> bool {
        matches!(self, Search | SearchStore)
    }

    const fn get_options_index(self) -> usize {
        match self {
            Radius => 6,
            RadiusByMember => 5,
            Search => 2,
            SearchStore => 3,
        }
    }
}

#[derive(Default)]
pub struct GeoQuery<'a> {
    center: Option<Position>,
    shape: Option<Shape>,
    pub unit_meters: f64,
    /// The end of the order by distance at which the result starts, or `None` for an unsorted result.
    pub sort_start: Option<SequenceEnd>,
    pub max_count: Option<usize>,
    /// ANY: the search stops at `max_count` matches, which need not be the nearest.
    pub accepts_any: bool,
    pub with_distance: bool,
    pub with_hash: bool,
    pub with_position: bool,
    pub destination: Option<HashedKey<'a>>,
    pub stores_distance: bool,
}

impl<'a> GeoQuery<'a> {
    /// Parses the request of `context`. `source` is the geo index, which resolves a member that is the center.
    pub fn parse(
        context: &CommandContext<'a, '_>,
        syntax: QuerySyntax,
        source: &SortedSet,
    ) -> CommandResult<Self> {
        let args = context.args;
        let mut query = Self::default();
        match syntax {
            Radius => {
                query.center = Some(parse_position(args.skip(2))?);
                query.parse_circle(args.skip(4))?;
            }
            RadiusByMember if !source.is_empty() => {
                query.center = find_center(source, &args[2])?;
                query.parse_circle(args.skip(3))?;
            }
            SearchStore => query.destination = Some(context.declared_keys[0]),
            RadiusByMember | Search => {}
        }
        let is_search = syntax.is_search();
        let allows_store = !is_search && context.command.may_write();
        let mut is_from_member = false;
        let mut is_from_position = false;
        let mut index = syntax.get_options_index();
        while let Some(argument) = args.get(index) {
            let values = args.skip(index + 1);
            let mut value_count = 0;
            match (OptionKeyword::new(argument).as_bytes(), values.len()) {
                (b"WITHDIST", _) => query.with_distance = true,
                (b"WITHHASH", _) => query.with_hash = true,
                (b"WITHCOORD", _) => query.with_position = true,
                (b"ANY", _) => query.accepts_any = true,
                (b"ASC", _) => query.sort_start = Some(SequenceEnd::Front),
                (b"DESC", _) => query.sort_start = Some(SequenceEnd::Back),
                (b"COUNT", 1..) => {
                    let count @ 1.. = parse::parse_i64(&values[0])? else {
                        return Err(CommandError::other("COUNT must be > 0"));
                    };
                    query.max_count = Some(count as usize);
                    value_count = 1;
                }
                (b"STOREDIST", _) if syntax == SearchStore => query.stores_distance = true,
                (keyword @ (b"STORE" | b"STOREDIST"), 1..) if allows_store => {
                    query.destination = context.declared_keys.get(1).copied();
                    query.stores_distance = keyword == b"STOREDIST";
                    value_count = 1;
                }
                (b"FROMMEMBER", 1..) if is_search && !is_from_position => {
                    query.center = find_center(source, &values[0])?;
                    is_from_member = true;
                    value_count = 1;
                }
                (b"FROMLONLAT", 2..) if is_search && !is_from_member => {
                    query.center = Some(parse_position(values)?);
                    is_from_position = true;
                    value_count = 2;
                }
                (b"BYRADIUS", 2..) if is_search && !matches!(query.shape, Some(Shape::Box { .. })) => {
                    query.parse_circle(values)?;
                    value_count = 2;
                }
                (b"BYBOX", 3..) if is_search && !matches!(query.shape, Some(Shape::Circle { .. })) => {
                    query.parse_box(values)?;
                    value_count = 3;
                }
                _ => return Err(CommandError::Syntax),
            }
            index += 1 + value_count;
        }
        query.validate_options(args, syntax, is_from_member || is_from_position)?;
        if query.max_count.is_some() && !query.accepts_any {
            query.sort_start.get_or_insert(SequenceEnd::Front);
        }
        Ok(query)
    }

    /// Returns `None` if the center is a member and the geo index does not exist.
    pub fn get_area(&self) -> Option<SearchArea> {
        Some(SearchArea::new(self.center?, self.shape?))
    }

    /// Returns the number of WITHDIST, WITHHASH and WITHCOORD fields that follow each member.
    pub fn count_extra_fields(&self) -> usize {
        usize::from(self.with_distance) + usize::from(self.with_hash) + usize::from(self.with_position)
    }

    fn validate_options(&self, args: Args, syntax: QuerySyntax, has_center_option: bool) -> CommandResult {
        let describe_missing_option = |options| {
            format!("exactly one of {options} can be specified for {}", truncate_for_message(&args[0]))
        };
        let message = if self.destination.is_some() && self.count_extra_fields() > 0 {
            let subject = if syntax == SearchStore { "GEOSEARCHSTORE" } else { "STORE option in GEORADIUS" };
            format!("{subject} is not compatible with WITHDIST, WITHHASH and WITHCOORD options")
        } else if syntax.is_search() && !has_center_option {
            describe_missing_option("FROMMEMBER or FROMLONLAT")
        } else if syntax.is_search() && self.shape.is_none() {
            describe_missing_option("BYRADIUS and BYBOX")
        } else if self.accepts_any && self.max_count.is_none() {
            "the ANY argument requires COUNT argument".to_owned()
        } else {
            return Ok(());
        };
        Err(CommandError::other(message))
    }

    /// Parses `radius unit` at the start of `arguments`.
    fn parse_circle(&mut self, arguments: Args) -> CommandResult {
        let radius = parse_float(&arguments[0]).ok_or(CommandError::other("need numeric radius"))?;
        if radius < 0.0 {
            return Err(CommandError::other("radius cannot be negative"));
        }
        self.unit_meters = parse_unit(&arguments[1])?;
        self.shape = Some(Shape::Circle { radius_meters: radius * self.unit_meters });
        Ok(())
    }

    /// Parses `width height unit` at the start of `arguments`.
    fn parse_box(&mut self, arguments: Args) -> CommandResult {
        let width = parse_float(&arguments[0]).ok_or(CommandError::other("need numeric width"))?;
        let height = parse_float(&arguments[1]).ok_or(CommandError::other("need numeric height"))?;
        if width < 0.0 || height < 0.0 {
            return Err(CommandError::other("height or width cannot be negative"));
        }
        self.unit_meters = parse_unit(&arguments[2])?;
        self.shape = Some(Shape::Box {
            half_width_meters: width / 2.0 * self.unit_meters,
            half_height_meters: height / 2.0 * self.unit_meters,
        });
        Ok(())
    }
}

/// Returns the position of `member`. A missing member is an error unless `source` does not exist either.
fn find_center(source: &SortedSet, member: &[u8]) -> CommandResult<Option<Position>> {
    match find_position(source, member) {
        None if !source.is_empty() => Err(CommandError::other("could not decode requested zset member")),
        position => Ok(position),
    }
}
