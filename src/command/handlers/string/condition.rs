//! Conditions on a string's value or digest, for SET and DELEX.

use xxhash_rust::xxh3::{Xxh3Default, xxh3_64};

use crate::command::handlers::key::delete_key;
use crate::command::handlers::prelude::*;
use crate::resp::Args;
use crate::store::{StoreError, StoreGuard, StringRef};

const DIGEST_HEX_DIGITS: usize = 16;
const DELEX_KEY: &[KeySpec] = &[KeyUsage::Delete
    .with_index(1)
    .with_dynamic_usage(|args| if args.len() > 2 { KeyUsage::Delete } else { KeyUsage::Remove })];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("delex key [IFEQ expected-value | IFNE expected-value | IFDEQ digest | IFDNE digest]", -2, WRITE | FAST | OVERWRITES_TARGET, DELEX_KEY, handle_delex, "Deletes a key, with an optional condition on its value."),
        define_command("digest key", 2, READ | FAST, READ_KEY, handle_digest, "Returns the XXH3 hash of a string."),
    ];
    CommandGroup { name: "string", acl_category: Some("string"), commands }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Comparison {
    uses_digest: bool,
    must_equal: bool,
}

#[derive(Clone, Copy)]
pub struct ValueCondition<'a> {
    pub comparison: Comparison,
    /// A value, or a digest in hexadecimal.
    operand: &'a [u8],
}

impl<'a> ValueCondition<'a> {
    /// Returns `None` unless the upper-case `keyword` is IFEQ, IFNE, IFDEQ or IFDNE.
    pub fn from_option(keyword: &[u8], operand: &'a [u8]) -> Option<Self> {
        let comparison = match keyword {
            b"IFEQ" => Comparison { uses_digest: false, must_equal: true },
            b"IFNE" => Comparison { uses_digest: false, must_equal: false },
            b"IFDEQ" => Comparison { uses_digest: true, must_equal: true },
            b"IFDNE" => Comparison { uses_digest: true, must_equal: false },
            _ => return None,
        };
        Some(Self { comparison, operand })
    }

    /// Returns true if SET may write `key`. A missing key is unequal to every operand.
    #[inline(never)]
    pub fn allows_set(self, store: &mut StoreGuard, key: HashedKey) -> CommandResult<bool> {
        store.get_string(key)?.map_or(Ok(!self.comparison.must_equal), |value| self.is_satisfied(value))
    }

    fn is_satisfied(self, value: StringRef) -> CommandResult<bool> {
        let is_equal = match (self.comparison.uses_digest, self.operand.len()) {
            (false, _) => has_bytes(value, self.operand),
            (true, DIGEST_HEX_DIGITS) => compute_digest(value).eq_ignore_ascii_case(self.operand),
            (true, _) => {
                let message = format!("must be exactly {DIGEST_HEX_DIGITS} hexadecimal characters");
                return Err(CommandError::other(message));
            }
        };
        Ok(is_equal == self.comparison.must_equal)
    }
}

/// Returns true if any of `arguments` is the keyword of a condition.
pub fn contains_condition(arguments: Args) -> bool {
    arguments
        .iter()
        .any(|argument| ValueCondition::from_option(OptionKeyword::new(argument).as_bytes(), &[]).is_some())
}

fn has_bytes(value: StringRef, expected_bytes: &[u8]) -> bool {
    if value.len() != expected_bytes.len() {
        return false;
    }
    let mut remaining_bytes = Some(expected_bytes);
    value.visit_range(0..value.len(), |chunk| {
        remaining_bytes = remaining_bytes.and_then(|bytes| bytes.strip_prefix(chunk));
    });
    remaining_bytes.is_some()
}

/// Returns the 64-bit XXH3 hash of `value` in lower-case hexadecimal.
fn compute_digest(value: StringRef) -> [u8; DIGEST_HEX_DIGITS] {
    let hash = match value {
        StringRef::Slice(bytes) => xxh3_64(bytes),
        StringRef::Blob(_) => {
            let mut hasher = Xxh3Default::new();
            value.visit_range(0..value.len(), |chunk| hasher.update(chunk));
            hasher.digest()
        }
    };
    let mut digits = [0; _];
    hex::encode_to_slice(hash.to_be_bytes(), &mut digits).expect("8 bytes have 16 hexadecimal digits");
    digits
}

fn handle_delex(context: &mut CommandContext) -> CommandResult {
    let key = context.get_key(1);
    let args = context.args;
    let is_allowed = match args.len() {
        2 => true,
        4 => match context.store.get_string(key) {
            Ok(None) => false,
            Ok(Some(value)) => ValueCondition::from_option(OptionKeyword::new(&args[2]).as_bytes(), &args[3])
                .ok_or(CommandError::other("Invalid condition. Use IFEQ, IFNE, IFDEQ, or IFDNE"))?
                .is_satisfied(value)?,
            Err(StoreError::WrongType) => {
                return Err(CommandError::other("Key should be of string type if conditions are specified"));
            }
            Err(error) => return Err(error.into()),
        },
        _ => return Err(CommandError::WrongArity(context.command.name)),
    };
    let is_deleted = is_allowed && delete_key(context, key);
    context.reply.write_flag(is_deleted);
    Ok(())
}

fn handle_digest(context: &mut CommandContext) -> CommandResult {
    let digest = context.store.get_string(context.get_key(1))?.map(compute_digest);
    context.reply.write_bulk_or_null(digest);
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn set_and_delex_compare_the_value_or_its_digest() {
        assert_transcript(
            r#"
            SET k a IFEQ a                   -> nil
            SET k "" IFNE a                  -> OK
            DIGEST k                         -> "2d06800538d394c2"
            SET k b IFDNE 2D06800538D394C2   -> nil
            SET k b IFDEQ 2D06800538D394C2   -> OK
            SET k c IFEQ b GET EX 9          -> "b"
            SET k d IFDEQ 12                 -> ERR must be exactly 16 hexadecimal characters
            SET k d IFEQ c IFNE c            -> ERR syntax error
            SET k d NX IFEQ c                -> ERR syntax error
            DELEX k IFNE c                   -> 0
            DELEX k IFEQ c                   -> 1
            DIGEST k                         -> nil
            SADD k a                         -> 1
            SET k d IFNE c                   -> WRONGTYPE...
            DELEX k IFNE c                   -> ERR Key should be of string type if conditions are specified
            DELEX k                          -> 1
        "#,
        );
    }

    #[test]
    fn conditions_cover_every_block_of_a_large_string() {
        let mut client = TestClient::new();
        let value = "0123456789".repeat(30_000);
        client.run_command(&["SET", "k", &value]);
        let expected_digest = format!("\"{:016x}\"", super::xxh3_64(value.as_bytes()));
        assert_eq!(client.run_command(&["DIGEST", "k"]), expected_digest);
        assert_eq!(client.run_command(&["DELEX", "k", "IFEQ", &format!("{}x", &value[..299_999])]), "0");
        assert_eq!(client.run_command(&["DELEX", "k", "IFEQ", &value]), "1");
    }
}
