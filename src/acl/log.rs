//! The recent denials that ACL LOG returns, and their totals by reason.

use std::collections::{BTreeMap, VecDeque};

/// Unauthenticated clients can add entries, so the length of an entry's object and username is limited.
const MAX_TEXT_BYTES: usize = 512;
/// A denial that repeats one of the newest entries within this window only increments that entry's count.
const GROUPING_WINDOW_MS: u64 = 60_000;
const GROUPING_ENTRY_COUNT: usize = 10;

#[derive(Clone, PartialEq)]
pub struct AclDenial {
    /// `auth`, `command`, `key` or `channel`.
    pub reason: &'static str,
    /// `toplevel`, `multi` or `lua`.
    pub context: &'static str,
    pub object: Vec<u8>,
    pub username: Vec<u8>,
}

impl AclDenial {
    pub fn new(reason: &'static str, context: &'static str, object: &[u8], username: &[u8]) -> Self {
        let [object, username] =
            [object, username].map(|text| text[..text.len().min(MAX_TEXT_BYTES)].to_vec());
        Self { reason, context, object, username }
    }
}

#[derive(Clone)]
pub struct AclLogEntry {
    pub denial: AclDenial,
    pub id: u64,
    pub denial_count: u64,
    pub client_info: Vec<u8>,
    pub created_at_ms: u64,
    pub updated_at_ms: u64,
}

#[derive(Default)]
pub struct AclLog {
    /// Ordered from newest to oldest.
    pub entries: VecDeque<AclLogEntry>,
    totals_by_reason: BTreeMap<&'static str, u64>,
    next_id: u64,
}

impl AclLog {
    pub fn record_denial(
        &mut self,
        denial: AclDenial,
        client_info: Vec<u8>,
        now_ms: u64,
        max_entry_count: usize,
    ) {
        *self.totals_by_reason.entry(denial.reason).or_default() += 1;
        let duplicate_index = (self.entries.iter().take(GROUPING_ENTRY_COUNT)).position(|entry| {
            entry.denial == denial && now_ms.abs_diff(entry.created_at_ms) <= GROUPING_WINDOW_MS
        });
        let entry = match duplicate_index.and_then(|index| self.entries.remove(index)) {
            Some(earlier_entry) => AclLogEntry {
                denial_count: earlier_entry.denial_count + 1,
                client_info,
                updated_at_ms: now_ms,
                ..earlier_entry
            },
            None => {
                self.next_id += 1;
                AclLogEntry {
                    denial,
                    id: self.next_id - 1,
                    denial_count: 1,
                    client_info,
                    created_at_ms: now_ms,
                    updated_at_ms: now_ms,
                }
            }
        };
        self.entries.push_front(entry);
        self.entries.truncate(max_entry_count);
    }

    pub fn count_denials(&self, reason: &str) -> u64 {
        self.totals_by_reason.get(reason).copied().unwrap_or(0)
    }

    pub fn reset_totals(&mut self) {
        self.totals_by_reason.clear();
    }
}
