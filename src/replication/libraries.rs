//! The records that change function libraries. A full sync and a snapshot start with one for each library.

use super::record::{EffectHeader, EffectType};
use crate::store::serialization::{CorruptDataError, KeyExporter};
use crate::store::{LibraryChange, LibrarySource, MemoryPurpose, Store, StoreGuard, reserve_memory};

/// Returns the payload of an [`EffectType::Library`]: a name, a space and the code to store; a name to delete; or
/// nothing for a flush.
pub(super) fn encode_library_change(change: &LibraryChange) -> Vec<u8> {
    match change {
        LibraryChange::Store(source) => [source.name.as_bytes(), b" ", &source.code].concat(),
        LibraryChange::Delete(name) => name.as_bytes().to_vec(),
        LibraryChange::Flush => Vec::new(),
    }
}

pub fn decode_library_change(
    store: &mut StoreGuard,
    payload: &[u8],
) -> Result<LibraryChange, CorruptDataError> {
    // A library is stored even if nothing can be evicted, because no later record would repeat it.
    let _reservation = reserve_memory(store, payload.len(), MemoryPurpose::Write);
    let budget = &store.store().budget;
    let parse_name = |name| str::from_utf8(name).map_err(|_| CorruptDataError::Malformed);
    Ok(match memchr::memchr(b' ', payload) {
        Some(offset) => LibraryChange::Store(LibrarySource::new(
            budget,
            parse_name(&payload[..offset])?,
            &payload[offset + 1..],
        )),
        None if payload.is_empty() => LibraryChange::Flush,
        None => LibraryChange::Delete(parse_name(payload)?.into()),
    })
}

/// Returns the chunks that store the current libraries. They use no dictionary, so they fit anywhere in a stream.
pub fn export_libraries(store: &Store) -> KeyExporter {
    let mut exporter = KeyExporter::new(store);
    let header = EffectHeader { effect_type: EffectType::Library, database: 0, sequence: 0 };
    for source in store.libraries.list_sources() {
        header.write_record(&encode_library_change(&LibraryChange::Store(source)), &mut exporter);
    }
    exporter
}
