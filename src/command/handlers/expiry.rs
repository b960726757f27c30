//! Commands that set, read and remove a key's expiry time.

use super::prelude::*;

use ExpiryUnit::{Milliseconds, Seconds, UnixMilliseconds, UnixSeconds};

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("expire key seconds [NX | XX | GT | LT]", -3, WRITE | FAST | IGNORES_VALUES, WRITE_KEY, |context| handle_expire(context, Seconds), "Sets a key's TTL in seconds."),
        define_command("pexpire key milliseconds [NX | XX | GT | LT]", -3, WRITE | FAST | IGNORES_VALUES, WRITE_KEY, |context| handle_expire(context, Milliseconds), "Sets a key's TTL in milliseconds."),
        define_command("expireat key unix-time-seconds [NX | XX | GT | LT]", -3, WRITE | FAST | IGNORES_VALUES, WRITE_KEY, |context| handle_expire(context, UnixSeconds), "Sets a key's expiry time as Unix seconds."),
        define_command("pexpireat key unix-time-milliseconds [NX | XX | GT | LT]", -3, WRITE | FAST | IGNORES_VALUES, WRITE_KEY, |context| handle_expire(context, UnixMilliseconds), "Sets a key's expiry time as Unix milliseconds."),
        define_command("ttl key", 2, READ | FAST | IGNORES_VALUES, READ_KEY, |context| handle_ttl(context, Seconds), "Returns a key's remaining TTL in seconds.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("pttl key", 2, READ | FAST | IGNORES_VALUES, READ_KEY, |context| handle_ttl(context, Milliseconds), "Returns a key's remaining TTL in milliseconds.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("expiretime key", 2, READ | FAST | IGNORES_VALUES, READ_KEY, |context| handle_ttl(context, UnixSeconds), "Returns the Unix time at which a key expires."),
        define_command("pexpiretime key", 2, READ | FAST | IGNORES_VALUES, READ_KEY, |context| handle_ttl(context, UnixMilliseconds), "Returns the Unix time at which a key expires, in milliseconds."),
        define_command("persist key", 2, WRITE | FAST | IGNORES_VALUES, WRITE_KEY, handle_persist, "Removes a key's TTL."),
    ];
    CommandGroup { name: "generic", acl_category: Some("keyspace"), commands }
}

/// The unit of an expiry argument: a relative TTL or an absolute Unix time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ExpiryUnit {
    Seconds,
    Milliseconds,
    UnixSeconds,
    UnixMilliseconds,
}

impl ExpiryUnit {
    pub fn from_keyword(keyword: &[u8]) -> Option<Self> {
        match keyword {
            b"EX" => Some(Seconds),
            b"PX" => Some(Milliseconds),
            b"EXAT" => Some(UnixSeconds),
            b"PXAT" => Some(UnixMilliseconds),
            _ => None,
        }
    }

    /// Converts `time` in this unit to an expiry time on the store's clock, which may be in the past.
    #[inline]
    pub fn compute_expiry_time(self, context: &CommandContext, time: i64) -> CommandResult<u64> {
        let expires_at_ms = time.checked_mul(self.get_ms_per_unit()).and_then(|time_ms| match self {
            Seconds | Milliseconds => time_ms
                .checked_add(context.store.get_time_ms() as i64)
                .map(|expires_at_ms| expires_at_ms.max(0) as u64),
            UnixSeconds | UnixMilliseconds => Some(context.server.store.clock.convert_from_unix_ms(time_ms)),
        });
        expires_at_ms.ok_or(CommandError::InvalidExpireTime(context.command.name))
    }

    /// Parses `argument` as a positive time in this unit, and returns the expiry time on the store's clock.
    #[inline]
    pub fn parse_positive_expiry(self, context: &CommandContext, argument: &[u8]) -> CommandResult<u64> {
        match parse::parse_i64(argument)? {
            ..=0 => Err(CommandError::InvalidExpireTime(context.command.name)),
            time => self.compute_expiry_time(context, time),
        }
    }

    /// Converts `expires_at_ms` from the store's clock to this unit, rounded to the nearest integer.
    pub fn convert_expiry_time(self, context: &CommandContext, expires_at_ms: u64) -> i64 {
        let time_ms = match self {
            Seconds | Milliseconds => expires_at_ms.saturating_sub(context.store.get_time_ms()) as i64,
            UnixSeconds | UnixMilliseconds => context.server.store.clock.to_unix_ms(expires_at_ms),
        };
        time_ms.saturating_add(self.get_ms_per_unit() / 2) / self.get_ms_per_unit()
    }

    pub fn get_ms_per_unit(self) -> i64 {
        if matches!(self, Seconds | UnixSeconds) { 1000 } else { 1 }
    }
}

/// The NX, XX, GT and LT options.
#[derive(Clone, Copy, Default)]
pub struct ExpiryCondition {
    pub requires_no_expiry: bool,
    pub requires_expiry: bool,
    pub requires_later: bool,
    pub requires_earlier: bool,
}

impl ExpiryCondition {
    /// Enables the option named by `argument`. Returns false if it is not NX, XX, GT or LT.
    pub fn try_add_option(&mut self, argument: &[u8]) -> bool {
        match OptionKeyword::new(argument).as_bytes() {
            b"NX" => self.requires_no_expiry = true,
            b"XX" => self.requires_expiry = true,
            b"GT" => self.requires_later = true,
            b"LT" => self.requires_earlier = true,
            _ => return false,
        }
        true
    }

    /// Returns true if the expiry time may change from `old_expiry_ms` to `new_expiry_ms`. `None` compares as
    /// infinity.
    pub fn is_satisfied(self, old_expiry_ms: Option<u64>, new_expiry_ms: u64) -> bool {
        match old_expiry_ms {
            None => !self.requires_expiry && !self.requires_later,
            Some(old_expiry_ms) => {
                !self.requires_no_expiry
                    && (!self.requires_later || new_expiry_ms > old_expiry_ms)
                    && (!self.requires_earlier || new_expiry_ms < old_expiry_ms)
            }
        }
    }
}

/// `EXPIRE key time [NX | XX | GT | LT]`, and its variants for each `unit`.
fn handle_expire(context: &mut CommandContext, unit: ExpiryUnit) -> CommandResult {
    let mut condition = ExpiryCondition::default();
    if let Some(argument) = context.args.skip(3).iter().find(|argument| !condition.try_add_option(argument)) {
        return Err(CommandError::other(format!("Unsupported option {}", truncate_for_message(argument))));
    }
    if condition.requires_no_expiry
        && (condition.requires_expiry || condition.requires_later || condition.requires_earlier)
    {
        return Err(CommandError::other("NX and XX, GT or LT options at the same time are not compatible"));
    }
    if condition.requires_later && condition.requires_earlier {
        return Err(CommandError::other("GT and LT options at the same time are not compatible"));
    }
    let key = context.get_key(1);
    let expires_at_ms = unit.compute_expiry_time(context, parse::parse_i64(&context.args[2])?)?;
    let is_allowed = context
        .store
        .get_key_info(key)
        .is_some_and(|key_info| condition.is_satisfied(key_info.expires_at_ms, expires_at_ms));
    if is_allowed {
        expire_key(context, key, expires_at_ms)?;
    }
    context.reply.write_flag(is_allowed);
    Ok(())
}

/// Sets the expiry time of an existing `key`. Deletes the key if `expires_at_ms` is not in the future.
pub fn expire_key(context: &mut CommandContext, key: HashedKey, expires_at_ms: u64) -> CommandResult {
    if expires_at_ms <= context.store.get_time_ms() {
        super::key::delete_key(context, key);
    } else {
        context.store.set_expiry_time(key, Some(expires_at_ms))?;
        context.propagate_with_integers(
            "pexpireat",
            key,
            [context.server.store.clock.to_unix_ms(expires_at_ms)],
        );
        context.notify_keyspace_event(EventClasses::GENERIC, "expire", key);
    }
    Ok(())
}

fn handle_ttl(context: &mut CommandContext, unit: ExpiryUnit) -> CommandResult {
    let reply_value =
        match context.store.get_key_info(context.get_key(1)).map(|key_info| key_info.expires_at_ms) {
            None => -2,
            Some(None) => -1,
            Some(Some(expires_at_ms)) => unit.convert_expiry_time(context, expires_at_ms),
        };
    context.reply.write_integer(reply_value);
    Ok(())
}

fn handle_persist(context: &mut CommandContext) -> CommandResult {
    let is_persisted = persist_key(context, context.get_key(1))?;
    context.reply.write_flag(is_persisted);
    Ok(())
}

/// Removes the expiry time of `key`. Returns true if it had one.
pub fn persist_key(context: &mut CommandContext, key: HashedKey) -> CommandResult<bool> {
    let had_expiry = context.store.get_key_info(key).is_some_and(|key_info| key_info.expires_at_ms.is_some());
    if had_expiry {
        context.store.set_expiry_time(key, None)?;
        context.propagate("persist", key, []);
        context.notify_keyspace_event(EventClasses::GENERIC, "persist", key);
    }
    Ok(had_expiry)
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn key_expires_at_exact_millisecond() {
        assert_transcript(
            r#"
            SET k v PX 1500   -> OK
            TTL k             -> 2
            wait 1499
            GET k             -> "v"
            wait 1
            KEYS *            -> []
            RANDOMKEY         -> nil
            GET k             -> nil
            TTL k             -> -2
        "#,
        );
    }

    #[test]
    fn conditions_treat_no_expiry_as_infinite_ttl() {
        assert_transcript(
            r#"
            SET k v              -> OK
            EXPIRE k 70 GT       -> 0
            EXPIRE k 70 XX LT    -> 0
            EXPIRE k 70 LT       -> 1
            EXPIRE k 90 NX       -> 0
            EXPIRE k 90 GT       -> 1
            PERSIST k            -> 1
            PERSIST k            -> 0
            EXPIRE k 1 NX GT     -> ERR NX and XX, GT or LT options at the same time are not compatible
            EXPIRE k 1 soon      -> ERR Unsupported option soon
            EXPIRE k -1          -> 1
            EXISTS k             -> 0
        "#,
        );
    }

    #[test]
    fn large_expiry_times_are_stored_exactly() {
        assert_transcript(
            r#"
            SET k v                           -> OK
            PEXPIREAT k 7258118400123         -> 1
            PEXPIRETIME k                     -> 7258118400123
            PEXPIREAT k 9223372036854775807   -> 1
            PEXPIRETIME k                     -> 9223372036854775807
            EXPIRE k 18446744073709999        -> ERR invalid expire time in 'expire' command
            EXPIRE k -9223372036854999        -> ERR invalid expire time in 'expire' command
        "#,
        );
    }

    #[test]
    fn wall_clock_jump_does_not_change_ttl() {
        let mut client = TestClient::new();
        client.assert_transcript("SET k v EX 100 -> OK");
        client.server.store.clock.shift_wall_clock(1_000_000);
        client.server.store.run_maintenance(true);
        client.assert_transcript(
            r#"
            TTL k                  -> 100
            EXPIRETIME k           -> 1800001100
            EXPIREAT k 1800001050  -> 1
            TTL k                  -> 50
        "#,
        );
    }
}
