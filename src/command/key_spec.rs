//! Key specifications: which arguments of a command are keys, and how the command uses them.

use std::iter::StepBy;
use std::ops::Range;

use crate::acl::KeyPermissions;
use crate::resp::Args;
use crate::util::number::parse_integer;

#[derive(Clone, Copy, Debug)]
pub struct KeySpec {
    pub position: KeyPosition,
    /// The usage that COMMAND reports.
    pub usage: KeyUsage,
    /// Returns the usage of one request, if it depends on the options.
    find_usage: Option<fn(Args) -> KeyUsage>,
    /// For a dynamic position: the keyword before the keys, and the index from which a client searches for it.
    pub keyword: Option<(&'static str, usize)>,
}

#[derive(Clone, Copy, Debug)]
pub enum KeyPosition {
    /// A negative `last` counts from the end.
    Range { first: usize, last: isize, step: usize },
    /// The argument at `count_index` is the number of keys that follow it.
    Counted { count_index: usize, step: usize },
    /// At most one key, whose index the function finds by parsing the options.
    Dynamic(fn(Args) -> Option<usize>),
    /// Consecutive keys, which the function finds by parsing the options. One argument for each key follows them.
    DynamicRange(fn(Args) -> Range<usize>),
}

/// How a command uses a key's value. Determines the ACL permission that it requires.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyUsage {
    /// Reads only metadata, such as the type or the size.
    Inspect,
    Read,
    /// Modifies the value without returning any of it.
    Write,
    ReadWrite,
    /// Only adds to the value.
    Insert,
    /// Only removes from the value.
    Delete,
    /// Returns or moves the data that it removes.
    ReadDelete,
    ReadInsert,
    /// Reads the value, and may store a result in it that does not change its meaning.
    ReadAndCache,
    /// Replaces the value without reading it.
    Overwrite,
    /// Writes the key only if it does not exist.
    Create,
    /// Removes the key without reading it.
    Remove,
}

impl KeyUsage {
    pub fn get_permissions(self) -> KeyPermissions {
        match self {
            Self::Inspect => KeyPermissions::empty(),
            Self::Read | Self::ReadAndCache => KeyPermissions::READ,
            Self::ReadWrite | Self::ReadDelete | Self::ReadInsert => KeyPermissions::all(),
            Self::Write | Self::Insert | Self::Delete | Self::Overwrite | Self::Create | Self::Remove => {
                KeyPermissions::WRITE
            }
        }
    }

    /// Returns the flags of a key spec in COMMAND.
    pub fn get_flag_names(self) -> &'static [&'static str] {
        match self {
            Self::Inspect => &["RO"],
            Self::Read => &["RO", "access"],
            Self::Write => &["RW", "update"],
            Self::ReadWrite => &["RW", "access", "update"],
            Self::Insert => &["RW", "insert"],
            Self::Delete => &["RW", "delete"],
            Self::ReadDelete => &["RW", "access", "delete"],
            Self::ReadInsert => &["RW", "access", "insert"],
            Self::ReadAndCache => &["RW", "access"],
            Self::Overwrite => &["OW", "update"],
            Self::Create => &["OW", "insert"],
            Self::Remove => &["RM", "delete"],
        }
    }

    const fn with_position(self, position: KeyPosition) -> KeySpec {
        KeySpec { position, usage: self, find_usage: None, keyword: None }
    }

    pub const fn with_index(self, index: usize) -> KeySpec {
        self.with_range(index, index as isize, 1)
    }

    /// Returns a spec that covers every argument from `first_index` on.
    pub const fn with_start_index(self, first_index: usize) -> KeySpec {
        self.with_range(first_index, -1, 1)
    }

    pub const fn with_range(self, first_index: usize, last_index: isize, step: usize) -> KeySpec {
        self.with_position(KeyPosition::Range { first: first_index, last: last_index, step })
    }

    pub const fn with_count_at(self, count_index: usize) -> KeySpec {
        self.with_position(KeyPosition::Counted { count_index, step: 1 })
    }

    /// Returns a spec for a count that is followed by that many pairs of a key and a value.
    pub const fn with_counted_pairs_at(self, count_index: usize) -> KeySpec {
        self.with_position(KeyPosition::Counted { count_index, step: 2 })
    }

    pub const fn with_finder(self, find_index: fn(Args) -> Option<usize>) -> KeySpec {
        self.with_position(KeyPosition::Dynamic(find_index))
    }

    pub const fn with_range_finder(self, find_indexes: fn(Args) -> Range<usize>) -> KeySpec {
        self.with_position(KeyPosition::DynamicRange(find_indexes))
    }
}

/// Common key specifications, for command definitions.
pub mod keys {
    use super::{KeySpec, KeyUsage};

    pub const NO_KEYS: &[KeySpec] = &[];
    pub const INSPECT_KEY: &[KeySpec] = &[KeyUsage::Inspect.with_index(1)];
    pub const READ_KEY: &[KeySpec] = &[KeyUsage::Read.with_index(1)];
    pub const WRITE_KEY: &[KeySpec] = &[KeyUsage::Write.with_index(1)];
    pub const READ_WRITE_KEY: &[KeySpec] = &[KeyUsage::ReadWrite.with_index(1)];
    pub const INSERT_KEY: &[KeySpec] = &[KeyUsage::Insert.with_index(1)];
    pub const DELETE_KEY: &[KeySpec] = &[KeyUsage::Delete.with_index(1)];
    pub const READ_DELETE_KEY: &[KeySpec] = &[KeyUsage::ReadDelete.with_index(1)];
    pub const OVERWRITE_KEY: &[KeySpec] = &[KeyUsage::Overwrite.with_index(1)];
    pub const INSPECT_ALL_KEYS: &[KeySpec] = &[KeyUsage::Inspect.with_start_index(1)];
    pub const READ_ALL_KEYS: &[KeySpec] = &[KeyUsage::Read.with_start_index(1)];
    pub const REMOVE_ALL_KEYS: &[KeySpec] = &[KeyUsage::Remove.with_start_index(1)];
    /// An element moves from the key in argument 1 to the key in argument 2.
    pub const SOURCE_AND_TARGET_KEYS: &[KeySpec] =
        &[KeyUsage::ReadDelete.with_index(1), KeyUsage::Insert.with_index(2)];
}

impl KeySpec {
    pub const fn with_dynamic_usage(self, find_usage: fn(Args) -> KeyUsage) -> Self {
        Self { find_usage: Some(find_usage), ..self }
    }

    pub const fn with_keyword(self, keyword: &'static str, start_index: usize) -> Self {
        Self { keyword: Some((keyword, start_index)), ..self }
    }

    pub fn has_dynamic_usage(&self) -> bool {
        self.find_usage.is_some()
    }

    /// Returns how the request `args` uses the keys of this spec.
    pub fn get_usage(&self, args: Args) -> KeyUsage {
        self.find_usage.map_or(self.usage, |find_usage| find_usage(args))
    }

    pub fn is_first_argument(&self) -> bool {
        matches!(self.position, KeyPosition::Range { first: 1, last: 1, .. })
    }

    /// Returns the indexes of the keys in `args`. An invalid key count yields none; the handler reports it.
    pub fn iter_key_indexes(&self, args: Args) -> StepBy<Range<usize>> {
        match self.position {
            KeyPosition::Range { first: first_index, last: last_index, step } => {
                let end_index = if last_index < 0 {
                    args.len().saturating_add_signed(last_index + 1)
                } else {
                    last_index as usize + 1
                };
                (first_index..end_index.min(args.len())).step_by(step)
            }
            KeyPosition::Counted { count_index, step } => {
                let key_count = args
                    .get(count_index)
                    .and_then(parse_integer)
                    .and_then(|key_count| usize::try_from(key_count).ok())
                    .filter(|&key_count| key_count.saturating_mul(step) < args.len() - count_index);
                (count_index + 1..count_index + 1 + key_count.unwrap_or(0) * step).step_by(step)
            }
            KeyPosition::DynamicRange(find_indexes) => find_indexes(args).step_by(1),
            KeyPosition::Dynamic(find_index) => {
                find_index(args).map_or(0..0, |index| index..index + 1).step_by(1)
            }
        }
    }
}
