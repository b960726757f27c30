//! The reference model's values, and the operations that it applies to both them and the store.

use super::*;
use crate::store::types::stream::{ReferencePolicy, Stream, StreamId, TrimOptions, TrimThreshold};
use crate::store::types::{Hash, List, SequenceEnd, Set, SortedSet};

/// A collection with more elements than this loses half of them at its next edit.
const MAX_ELEMENT_COUNT: usize = 300;
/// Long enough for an element, and for the hash value that is derived from it, to be compressed.
const ELEMENT_BYTES: usize = 150;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum ModelValue {
    String(Vec<u8>),
    /// The elements, sorted unless they form a list or a stream. A hash value or a score is derived from its element.
    Collection(Vec<Vec<u8>>),
}

pub fn read_value(guard: &mut StoreGuard, key: HashedKey, value_type: ValueType) -> Option<ModelValue> {
    let mut elements: Vec<Vec<u8>> = match value_type {
        ValueType::String => {
            let bytes = guard.get_string(key).unwrap().map(|string| string.to_contiguous().into_owned());
            assert_eq!(guard.get_string_len(key), Ok(bytes.as_ref().map_or(0, Vec::len)));
            return bytes.map(ModelValue::String);
        }
        ValueType::List => guard.get_collection::<List>(key).unwrap().iter().map(Vec::from).collect(),
        ValueType::Set => {
            guard.get_collection::<Set>(key).unwrap().iter().map(|member| member.to_vec()).collect()
        }
        ValueType::SortedSet => {
            let sorted_set = guard.get_collection::<SortedSet>(key).unwrap();
            assert!(sorted_set.iter().all(|(member, score)| score == compute_score(&member)));
            sorted_set.iter().map(|(member, _)| member.to_vec()).collect()
        }
        ValueType::Hash => {
            let hash = guard.get_collection::<Hash>(key).unwrap();
            assert!(hash.iter().all(|(field, value)| value.decode() == get_hash_value(field)));
            hash.iter().map(|(field, _)| field.to_vec()).collect()
        }
        ValueType::Stream => {
            let stream = guard.get_collection::<Stream>(key).unwrap();
            let entries = stream.select_entries_after(StreamId::MIN, usize::MAX);
            entries
                .iter()
                .map(|entry| entry.decode_fields().iter_strings().1.last().unwrap().to_vec())
                .collect()
        }
    };
    if is_unordered(value_type) {
        elements.sort();
    }
    (!elements.is_empty()).then_some(ModelValue::Collection(elements))
}

/// Writes `patch` to the string at `key`, whose value is `bytes`, and returns the expected result.
pub fn edit_string(
    guard: &mut StoreGuard,
    key: HashedKey,
    mut bytes: Vec<u8>,
    offset: usize,
    patch: &[u8],
) -> Result<ModelValue, StoreError> {
    bytes.resize(bytes.len().max(offset + patch.len()), 0);
    bytes[offset..offset + patch.len()].copy_from_slice(patch);
    assert_eq!(guard.set_string_range(key, offset, patch)?, bytes.len());
    Ok(ModelValue::String(bytes))
}

/// Adds slices of `source_bytes` to the collection at `key`, which has `elements`, and returns the expected result.
pub fn edit_collection(
    guard: &mut StoreGuard,
    key: HashedKey,
    value_type: ValueType,
    mut elements: Vec<Vec<u8>>,
    source_bytes: &[u8],
) -> Result<Option<ModelValue>, StoreError> {
    let removed_count =
        if elements.len() > MAX_ELEMENT_COUNT { elements.len() / 2 } else { elements.len().min(1) };
    let removed_elements: Vec<Vec<u8>> = elements.drain(..removed_count).collect();
    let added_elements: Vec<&[u8]> = source_bytes.chunks(ELEMENT_BYTES).take(MAX_ELEMENT_COUNT).collect();
    match value_type {
        ValueType::String => unreachable!("a string is not a collection"),
        ValueType::List => apply_edit::<List>(guard, key, |list| {
            list.trim_elements(SequenceEnd::Front, removed_count);
            for element in &added_elements {
                list.push(SequenceEnd::Back, element);
            }
        }),
        ValueType::Set => apply_edit::<Set>(guard, key, |set| {
            assert!(removed_elements.iter().all(|member| set.remove(member)));
            for member in &added_elements {
                set.insert(member);
            }
        }),
        ValueType::SortedSet => apply_edit::<SortedSet>(guard, key, |sorted_set| {
            assert!(removed_elements.iter().all(|member| sorted_set.remove(member)));
            for member in &added_elements {
                sorted_set.insert(member, compute_score(member));
            }
        }),
        ValueType::Hash => apply_edit::<Hash>(guard, key, |hash| {
            assert!(removed_elements.iter().all(|field| hash.remove(field)));
            for field in &added_elements {
                hash.insert(field, get_hash_value(field));
            }
        }),
        ValueType::Stream => apply_edit::<Stream>(guard, key, |stream| {
            let threshold = TrimThreshold::MaxLen(elements.len());
            stream.trim_entries(TrimOptions {
                threshold,
                approximation: None,
                policy: ReferencePolicy::default(),
            });
            for element in &added_elements {
                let id = stream.get_header().last_id.get_successor().unwrap();
                stream.append_entry(id, [b"field", *element].into_iter());
            }
            // The model has no empty collections.
            if stream.count_entries() == 0 {
                *stream = Stream::default();
            }
        }),
    }?;
    elements.extend(added_elements.into_iter().map(<[u8]>::to_vec));
    if is_unordered(value_type) {
        elements.sort();
        elements.dedup();
    }
    Ok((!elements.is_empty()).then_some(ModelValue::Collection(elements)))
}

pub fn apply_edit<C: StorableCollection>(
    guard: &mut StoreGuard,
    key: HashedKey,
    edit: impl FnOnce(&mut CollectionOf<C>),
) -> Result<(), StoreError> {
    guard.edit_collection::<C, (), StoreError>(key, |collection| {
        edit(collection);
        Ok(((), true))
    })
}

fn is_unordered(value_type: ValueType) -> bool {
    !matches!(value_type, ValueType::List | ValueType::Stream)
}

fn compute_score(member: &[u8]) -> f64 {
    member[0].into()
}

fn get_hash_value(field: &[u8]) -> &[u8] {
    &field[field.len() / 2..]
}
