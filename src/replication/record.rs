//! The records of the effect log. Each is an entry in a chunk stream (see `store::serialization`).
//!
//! ```text
//! header   type: 1 byte   database: 1 byte   sequence number: 8 bytes
//! payload  depends on the type
//! ```

use std::mem;

use crate::memory::{MemoryCategory, MemoryCharge};
use crate::resp::OwnedArgs;
use crate::store::serialization::{CorruptDataError, KeyExporter, chunk};
use crate::store::{MemoryPurpose, Store, StoreGuard, reserve_memory};

/// A database index and a key.
pub type DatabaseKey = (u8, Box<[u8]>);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum EffectType {
    /// A key has a new value. The payload is empty, and the exported key follows in the stream.
    Value,
    /// The payload is a command whose only key is its first argument. Its result depends only on its arguments and
    /// that key's value: not on randomness, other keys or the clock.
    Command,
    /// For these three types, the payload is the key.
    Deleted,
    Expired,
    Evicted,
    /// The payload is a Unix time in milliseconds, followed by the key of a hash whose fields expired until then.
    FieldsExpired,
    FlushDatabase,
    /// Ends its chunk. Both ends then release the stream's dictionaries, which were trained on the flushed values.
    FlushAll,
    /// The payload is the index of the other database.
    SwapDatabases,
    /// The records between these two form an atomic group. The markers consume no sequence number.
    BeginGroup,
    EndGroup,
    /// A leading part of the next record's payload, which is too long for one chunk.
    Fragment,
    /// The payload is a change to the function libraries. Snapshots store the codes of this type and of `Fragment`.
    Library,
}

impl EffectType {
    const ALL: [Self; 13] = [
        Self::Value,
        Self::Command,
        Self::Deleted,
        Self::Expired,
        Self::Evicted,
        Self::FieldsExpired,
        Self::FlushDatabase,
        Self::FlushAll,
        Self::SwapDatabases,
        Self::BeginGroup,
        Self::EndGroup,
        Self::Fragment,
        Self::Library,
    ];
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct EffectHeader {
    pub effect_type: EffectType,
    pub database: u8,
    pub sequence: u64,
}

impl EffectHeader {
    pub fn parse(bytes: &[u8]) -> Result<Self, CorruptDataError> {
        let [effect_type, database, sequence @ ..]: [u8; 10] =
            bytes.try_into().map_err(|_| CorruptDataError::Malformed)?;
        match EffectType::ALL.get(usize::from(effect_type)) {
            Some(&effect_type) if usize::from(database) < crate::store::DATABASE_COUNT => {
                Ok(Self { effect_type, database, sequence: u64::from_le_bytes(sequence) })
            }
            _ => Err(CorruptDataError::Malformed),
        }
    }

    /// Adds a record with this header and `payload` to `exporter`.
    pub fn write_record(self, mut payload: &[u8], exporter: &mut KeyExporter) {
        let mut header = [0; 10];
        header[1] = self.database;
        header[2..].copy_from_slice(&self.sequence.to_le_bytes());
        while let Some((fragment, remainder)) = payload.split_at_checked(chunk::TARGET_BYTES) {
            header[0] = EffectType::Fragment as u8;
            exporter.add_effect(&header, fragment);
            payload = remainder;
        }
        header[0] = self.effect_type as u8;
        exporter.add_effect(&header, payload);
    }
}

/// Joins the fragments of long records.
pub struct RecordAssembler {
    fragments: Vec<u8>,
    /// Covers `fragments`, and the copy that decoding them makes.
    charge: MemoryCharge,
}

impl RecordAssembler {
    pub fn new(store: &Store) -> Self {
        Self { fragments: Vec::new(), charge: store.budget.charge_bytes(MemoryCategory::Transient, 0) }
    }

    /// Calls `apply` with the record that `payload` completes, unless it is only a fragment.
    pub fn add_record<'s>(
        &mut self,
        store: &mut StoreGuard<'s>,
        header: &[u8],
        payload: &[u8],
        apply: impl FnOnce(&mut StoreGuard<'s>, EffectHeader, &[u8]) -> Result<(), CorruptDataError>,
    ) -> Result<(), CorruptDataError> {
        let header = EffectHeader::parse(header)?;
        if header.effect_type != EffectType::Fragment && self.fragments.is_empty() {
            return apply(store, header, payload);
        }
        // Growing or decoding the buffer copies it. The stream cannot be rejected, so it is charged regardless.
        let reservation = reserve_memory(store, 2 * payload.len(), MemoryPurpose::Temporary);
        self.fragments.extend_from_slice(payload);
        self.charge.set_size(2 * self.fragments.len());
        drop(reservation);
        if header.effect_type == EffectType::Fragment {
            return Ok(());
        }
        let result = apply(store, header, &mem::take(&mut self.fragments));
        self.charge.set_size(0);
        result
    }
}

/// Appends the delta for a command to `output`: its [`EffectType`], and each length-prefixed argument.
pub fn encode_command<'a>(arguments: impl Iterator<Item = &'a [u8]>, output: &mut Vec<u8>) {
    output.push(EffectType::Command as u8);
    for argument in arguments {
        output.extend_from_slice(&(argument.len() as u32).to_le_bytes());
        output.extend_from_slice(argument);
    }
}

/// Appends the delta for the expiry of the fields of `key` until `unix_ms` to `output`.
pub fn encode_field_expiry(key: &[u8], unix_ms: i64, output: &mut Vec<u8>) {
    output.push(EffectType::FieldsExpired as u8);
    output.extend_from_slice(&unix_ms.to_le_bytes());
    output.extend_from_slice(key);
}

/// Returns the type and payload of a delta that one of the `encode` functions wrote.
pub fn split_delta(delta: &[u8]) -> (EffectType, &[u8]) {
    (EffectType::ALL[usize::from(delta[0])], &delta[1..])
}

/// Replaces `request` with the arguments in the payload of an [`EffectType::Command`].
pub fn decode_command(mut payload: &[u8], request: &mut OwnedArgs) -> Result<(), CorruptDataError> {
    request.clear();
    while let Some((length, remainder)) = payload.split_first_chunk() {
        let argument;
        (argument, payload) = remainder
            .split_at_checked(u32::from_le_bytes(*length) as usize)
            .ok_or(CorruptDataError::Malformed)?;
        request.push(argument);
    }
    if payload.is_empty() && request.as_args().len() >= 2 { Ok(()) } else { Err(CorruptDataError::Malformed) }
}
