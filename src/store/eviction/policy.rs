//! Defines which keys a full cache may evict. S3-FIFO selects the victims among them under every policy.

use std::fmt;
use std::str::FromStr;

use super::RecordMetadata;
use crate::store::value::ValueType;

/// The values of `maxmemory-policy`: Redis's, and the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum EvictionPolicy {
    /// Evicts keys with a TTL except locks, and strings without a TTL that were written whole.
    #[default]
    VolatileAndStrings,
    VolatileLru,
    VolatileLfu,
    VolatileRandom,
    VolatileTtl,
    VolatileLrm,
    AllKeysLru,
    AllKeysLfu,
    AllKeysRandom,
    AllKeysLrm,
    NoEviction,
}

impl EvictionPolicy {
    /// In the order of the variants.
    const NAMES: [(Self, &str); 11] = [
        (Self::VolatileAndStrings, "volatile-and-strings"),
        (Self::VolatileLru, "volatile-lru"),
        (Self::VolatileLfu, "volatile-lfu"),
        (Self::VolatileRandom, "volatile-random"),
        (Self::VolatileTtl, "volatile-ttl"),
        (Self::VolatileLrm, "volatile-lrm"),
        (Self::AllKeysLru, "allkeys-lru"),
        (Self::AllKeysLfu, "allkeys-lfu"),
        (Self::AllKeysRandom, "allkeys-random"),
        (Self::AllKeysLrm, "allkeys-lrm"),
        (Self::NoEviction, "noeviction"),
    ];

    /// Returns the policy whose `as u8` value is `discriminant`.
    pub(super) fn from_discriminant(discriminant: u8) -> Self {
        Self::NAMES[usize::from(discriminant)].0
    }

    /// Returns true if keys of every type are evictable when their TTL status equals `has_ttl`.
    pub fn can_evict_key(self, has_ttl: bool) -> bool {
        match self {
            Self::AllKeysLru | Self::AllKeysLfu | Self::AllKeysRandom | Self::AllKeysLrm => true,
            Self::VolatileAndStrings
            | Self::VolatileLru
            | Self::VolatileLfu
            | Self::VolatileRandom
            | Self::VolatileTtl
            | Self::VolatileLrm => has_ttl,
            Self::NoEviction => false,
        }
    }

    /// Returns true if the key that `metadata` describes is evictable.
    #[inline]
    pub(in crate::store) fn may_evict_entry(self, metadata: RecordMetadata) -> bool {
        match (self, metadata.expires_at_ms) {
            (Self::VolatileAndStrings, Some(_)) => !metadata.is_lock(),
            (Self::VolatileAndStrings, None) => {
                metadata.value_type == ValueType::String && !metadata.eviction.is_edited
            }
            _ => self.can_evict_key(metadata.expires_at_ms.is_some()),
        }
    }
}

impl FromStr for EvictionPolicy {
    type Err = String;

    fn from_str(policy_name: &str) -> Result<Self, String> {
        let matching_entry = Self::NAMES.iter().find(|(_, name)| name.eq_ignore_ascii_case(policy_name));
        matching_entry.map(|&(policy, _)| policy).ok_or_else(|| {
            let names = Self::NAMES.map(|(_, name)| name).join(", ");
            format!("argument(s) must be one of the following: {names}")
        })
    }
}

impl fmt::Display for EvictionPolicy {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(Self::NAMES[*self as usize].1)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn policy_name_round_trips_and_determines_evictable_keys() {
        for (policy, name) in EvictionPolicy::NAMES {
            assert_eq!(name.to_uppercase().parse(), Ok(policy));
            assert_eq!(policy.to_string(), name);
            assert_eq!(policy.can_evict_key(false), name.starts_with("allkeys"));
            assert_eq!(policy.can_evict_key(true), name != "noeviction");
        }
    }
}
