//! A set of distinct members.

use std::borrow::Cow;
use std::fmt::NumBuffer;
use std::ops::Deref;

use arrayvec::ArrayString;
use either::Either::{Left, Right};

use super::PageDeque;
use super::containers::packed::PackedEntries;
use super::containers::packed_integers::PackedIntegers;
use super::containers::table::{CompressiblePart, PREFETCH_BATCH_ENTRIES, PagedHashTable, TableEntry};
use super::encoding::{Collection, CollectionEncoding, KeyedEncoding, LargeEncoding};
use crate::util::number::parse_integer;

const MAX_PACKED_INTEGERS: usize = 512;
const MAX_PACKED_MEMBERS: usize = 128;

/// The packed encoding keeps insertion order. A set of only integers is sorted, because Redis users rely on that.
pub type Set<'a> = Collection<'a, LargeSet>;

#[derive(Clone)]
pub struct LargeSet(PagedHashTable);

/// A member's bytes, which are borrowed, decompressed or formatted from an integer.
#[derive(Clone)]
pub enum SetMember<'a> {
    Borrowed(&'a [u8]),
    Decompressed(Vec<u8>),
    FormattedInteger(ArrayString<20>),
}

impl<'a> From<Cow<'a, [u8]>> for SetMember<'a> {
    #[inline]
    fn from(bytes: Cow<'a, [u8]>) -> Self {
        match bytes {
            Cow::Borrowed(bytes) => Self::Borrowed(bytes),
            Cow::Owned(bytes) => Self::Decompressed(bytes),
        }
    }
}

impl From<i64> for SetMember<'_> {
    fn from(value: i64) -> Self {
        let mut text = ArrayString::new();
        text.push_str(value.format_into(&mut NumBuffer::new()));
        Self::FormattedInteger(text)
    }
}

impl Deref for SetMember<'_> {
    type Target = [u8];

    #[inline]
    fn deref(&self) -> &[u8] {
        match self {
            Self::Borrowed(bytes) => bytes,
            Self::Decompressed(bytes) => bytes,
            Self::FormattedInteger(text) => text.as_bytes(),
        }
    }
}

impl AsRef<[u8]> for SetMember<'_> {
    #[inline]
    fn as_ref(&self) -> &[u8] {
        self
    }
}

impl Set<'_> {
    /// Builds a set from distinct `members`, in the smallest encoding that holds them.
    pub fn from_members<'m>(members: impl ExactSizeIterator<Item = SetMember<'m>> + Clone) -> Self {
        let member_count = members.len();
        let values = members.clone().map(|member| parse_integer(&member));
        if member_count <= MAX_PACKED_INTEGERS
            && let Some(mut values) = values.collect::<Option<Vec<_>>>()
        {
            values.sort_unstable();
            return Self::from_integers(&values);
        }
        let packed = (member_count <= MAX_PACKED_MEMBERS).then(|| pack_members(members.clone())).flatten();
        Self(packed.map_or_else(
            || CollectionEncoding::Large(Box::new(LargeSet::from_members(member_count, members))),
            CollectionEncoding::Packed,
        ))
    }

    /// Builds a set from `values`, which must be distinct and ascending.
    pub fn from_integers(values: &[i64]) -> Self {
        Self(if values.len() <= MAX_PACKED_INTEGERS {
            CollectionEncoding::Packed(PackedEntries::from_integers(values))
        } else {
            CollectionEncoding::Large(Box::new(LargeSet::from_members(
                values.len(),
                values.iter().map(|value| SetMember::from(*value)),
            )))
        })
    }

    /// Returns the members as integers if the set uses the packed integer encoding.
    pub fn as_integers(&self) -> Option<PackedIntegers<'_>> {
        PackedIntegers::from_bytes(self.as_packed()?)
    }

    #[inline]
    pub fn contains(&self, member: &[u8]) -> bool {
        match &self.0 {
            CollectionEncoding::Packed(packed) if packed.as_integers().is_some() => {
                find_integer_index(packed, member).is_some()
            }
            CollectionEncoding::Packed(packed) => packed.find_group::<1>(member).is_some(),
            CollectionEncoding::Large(large) => large.0.find_key(member).is_ok(),
        }
    }

    /// Adds `member`. Returns true if it is new.
    pub fn insert(&mut self, member: &[u8]) -> bool {
        let packed = match &mut self.0 {
            CollectionEncoding::Packed(packed) => packed,
            CollectionEncoding::Large(large) => return large.0.insert(member, b""),
        };
        let integers = packed.as_integers();
        if (integers.is_some() || packed.len() == 0)
            && let Some(value) = parse_integer(member)
        {
            let Err(index) = integers.map_or(Err(0), |integers| integers.binary_search(value)) else {
                return false;
            };
            if packed.len() < MAX_PACKED_INTEGERS {
                packed.insert_integer(index, value);
                return true;
            }
        } else if integers.is_none() {
            let is_new = packed.find_group::<1>(member).is_none();
            if !is_new || packed.try_replace_span(packed.get_end_span(), &[member], MAX_PACKED_MEMBERS) {
                return is_new;
            }
        } else if let Some(packed_strings) =
            pack_members(LargeSet::iter_packed_elements(packed).chain([SetMember::Borrowed(member)]))
        {
            *packed = packed_strings;
            return true;
        }
        self.convert_to_large().0.insert(member, b"")
    }

    pub fn remove(&mut self, member: &[u8]) -> bool {
        match &mut self.0 {
            CollectionEncoding::Packed(packed) if packed.as_integers().is_some() => {
                let Some(index) = find_integer_index(packed, member) else { return false };
                packed.remove_integer(index);
                true
            }
            CollectionEncoding::Packed(packed) => packed.remove_group::<1>(member),
            CollectionEncoding::Large(large) => large.0.remove(member),
        }
    }

    /// Calls `visit` with the member at each of `positions`, as defined by [`get_element`](Self::get_element).
    pub fn visit_members(&self, positions: &[usize], mut visit: impl FnMut(SetMember)) {
        match &self.0 {
            CollectionEncoding::Packed(packed) if positions.len() > 1 && packed.as_integers().is_none() => {
                let entries: Vec<_> = packed.iter().collect();
                for &position in positions {
                    visit(SetMember::Borrowed(entries[position]));
                }
            }
            encoding => {
                for batch in positions.chunks(PREFETCH_BATCH_ENTRIES) {
                    if let CollectionEncoding::Large(large) = encoding
                        && batch.len() > 1
                    {
                        large.0.prefetch_positions(batch.iter().copied());
                    }
                    for &position in batch {
                        visit(self.get_element(position));
                    }
                }
            }
        }
    }

    /// Removes the members at `positions`, which must be ascending.
    pub fn remove_positions(&mut self, positions: &[usize]) {
        // Remove in descending order, because a removal does not affect lower positions.
        let descending_positions = positions.iter().rev().copied();
        match &mut self.0 {
            CollectionEncoding::Packed(packed) if packed.as_integers().is_some() => {
                descending_positions.for_each(|position| packed.remove_integer(position))
            }
            CollectionEncoding::Packed(packed) => packed.remove_indexes(positions),
            CollectionEncoding::Large(large) => {
                descending_positions.for_each(|position| large.0.swap_remove(position))
            }
        }
    }
}

#[inline]
fn find_integer_index(packed: &PackedEntries, member: &[u8]) -> Option<usize> {
    packed.as_integers()?.binary_search(parse_integer(member)?).ok()
}

/// Packs distinct `members` as strings. Returns `None` if they exceed the packed limits.
fn pack_members<'m>(mut members: impl Iterator<Item = SetMember<'m>>) -> Option<PackedEntries<'static>> {
    let mut packed = PackedEntries::default();
    members
        .all(|member| packed.try_replace_span(packed.get_end_span(), &[&member], MAX_PACKED_MEMBERS))
        .then_some(packed)
}

impl LargeSet {
    fn from_members<'m>(member_count: usize, members: impl Iterator<Item = SetMember<'m>>) -> Self {
        Self(PagedHashTable::from_pairs(
            CompressiblePart::Key,
            member_count,
            members.map(|member| (member, b"")),
        ))
    }
}

impl LargeEncoding for LargeSet {
    const ENTRIES_PER_ELEMENT: usize = 1;

    fn from_packed(packed: &PackedEntries) -> Self {
        Self::from_members(packed.len(), Self::iter_packed_elements(packed))
    }

    fn len(&self) -> usize {
        self.0.len()
    }

    fn get_heap_bytes(&self) -> usize {
        self.0.get_heap_bytes()
    }

    #[inline]
    fn as_pages(&self) -> &PageDeque {
        self.0.as_pages()
    }

    fn as_pages_mut(&mut self) -> &mut PageDeque {
        self.0.as_pages_mut()
    }

    fn estimate_growth_bytes(&self, member_count: usize) -> usize {
        self.0.estimate_growth_bytes(member_count)
    }
}

impl KeyedEncoding for LargeSet {
    type Element<'e> = SetMember<'e>;

    #[inline]
    fn get_element_name<'n>(element: &'n Self::Element<'_>) -> &'n [u8] {
        element
    }

    fn as_table(&self) -> &PagedHashTable {
        &self.0
    }

    fn as_table_mut(&mut self) -> &mut PagedHashTable {
        &mut self.0
    }

    #[inline]
    fn decode_element((member, _): TableEntry<'_>) -> SetMember<'_> {
        member.decode().into()
    }

    #[inline]
    fn iter_packed_elements<'e>(packed: &'e PackedEntries) -> impl Iterator<Item = SetMember<'e>> {
        match packed.as_integers() {
            Some(integers) => Left(integers.iter().map(SetMember::from)),
            None => Right(packed.iter().map(SetMember::Borrowed)),
        }
    }

    fn get_packed_element<'e>(packed: &'e PackedEntries, position: usize) -> SetMember<'e> {
        match packed.as_integers() {
            Some(integers) => integers.get(position).into(),
            None => SetMember::Borrowed(packed.iter().nth(position).unwrap_or_default()),
        }
    }
}
