//! INCREX, which increments a counter within bounds and changes its TTL.

use std::fmt::NumBuffer;

use rustc_apfloat::Float;

use super::counter::get_number_bytes;
use super::expiry::ExpiryUnit;
use super::prelude::*;
use crate::resp::{Args, ReplyWriter};
use crate::util::number::{LongDouble, format_long_double, parse_exact_float, parse_integer};

/// The arithmetic of BYINT or BYFLOAT.
trait CounterValue: Copy + PartialOrd {
    const EVENT_NAME: &str;
    const PARSE_ERROR: &str;

    fn get_default_bounds() -> (Self, Self);
    fn from_text(text: &[u8]) -> Option<Self>;
    fn compute_sum(self, increment: Self) -> CommandResult<Self>;
    fn compute_difference(self, old_value: Self) -> CommandResult<Self>;
    fn with_text<T>(self, use_text: impl FnOnce(&str) -> T) -> T;
    fn write_reply(self, reply: &mut ReplyWriter);

    /// Parses `text`, which the error message calls `subject`.
    fn parse_value(subject: &str, text: &[u8]) -> CommandResult<Self> {
        Self::from_text(text).ok_or_else(|| CommandError::other(format!("{subject} {}", Self::PARSE_ERROR)))
    }
}

/// The values are those of an `i64`. The wider type makes an overflow an ordinary result out of bounds.
impl CounterValue for i128 {
    const EVENT_NAME: &str = "incrby";
    const PARSE_ERROR: &str = "is not an integer or out of range";

    fn get_default_bounds() -> (Self, Self) {
        (i64::MIN.into(), i64::MAX.into())
    }

    fn from_text(text: &[u8]) -> Option<Self> {
        parse_integer(text).map(Self::from)
    }

    fn compute_sum(self, increment: Self) -> CommandResult<Self> {
        Ok(self + increment)
    }

    fn compute_difference(self, old_value: Self) -> CommandResult<Self> {
        i64::try_from(self - old_value)
            .map(Self::from)
            .map_err(|_| CommandError::other("applied increment would overflow"))
    }

    fn with_text<T>(self, use_text: impl FnOnce(&str) -> T) -> T {
        use_text((self as i64).format_into(&mut NumBuffer::new()))
    }

    fn write_reply(self, reply: &mut ReplyWriter) {
        reply.write_integer(self as i64);
    }
}

impl CounterValue for LongDouble {
    const EVENT_NAME: &str = "incrbyfloat";
    const PARSE_ERROR: &str = "is not a valid float";

    fn get_default_bounds() -> (Self, Self) {
        (-Self::largest(), Self::largest())
    }

    fn from_text(text: &[u8]) -> Option<Self> {
        parse_exact_float(text)
    }

    fn compute_sum(self, increment: Self) -> CommandResult<Self> {
        if self.is_infinite() {
            return Err(CommandError::other("value cannot be Infinity"));
        }
        Ok((self + increment).value)
    }

    fn compute_difference(self, old_value: Self) -> CommandResult<Self> {
        Some((self - old_value).value)
            .filter(|difference| difference.is_finite())
            .ok_or(CommandError::other("applied increment would be Infinity"))
    }

    fn with_text<T>(self, use_text: impl FnOnce(&str) -> T) -> T {
        use_text(&format_long_double(self))
    }

    fn write_reply(self, reply: &mut ReplyWriter) {
        self.with_text(|text| reply.write_double_text(text));
    }
}

#[derive(Clone, Copy)]
enum Increment {
    Integer(i128),
    Float(LongDouble),
}

#[derive(Default)]
struct IncrexOptions<'a> {
    increment: Option<Increment>,
    /// The bounds are parsed last, because their type is that of the increment.
    lower_bound: Option<&'a [u8]>,
    upper_bound: Option<&'a [u8]>,
    saturates: bool,
    ttl: Option<(ExpiryUnit, &'a [u8])>,
    persists: bool,
    /// ENX: `ttl` applies only to a key without a TTL.
    keeps_existing_ttl: bool,
}

impl<'a> IncrexOptions<'a> {
    fn parse(args: Args<'a>) -> CommandResult<Self> {
        let mut parsed = Self::default();
        let mut options = OptionParser::new(args, 2);
        while let Some(keyword) = options.next_keyword() {
            let has_ttl_option = parsed.ttl.is_some() || parsed.persists;
            match keyword.as_bytes() {
                b"BYINT" if parsed.increment.is_none() => {
                    let increment = i128::parse_value("Increment", options.next_value()?)?;
                    parsed.increment = Some(Increment::Integer(increment));
                }
                b"BYFLOAT" if parsed.increment.is_none() => {
                    let increment = LongDouble::parse_value("Increment", options.next_value()?)?;
                    if increment.is_infinite() {
                        return Err(CommandError::other("BYFLOAT increment cannot be Infinity"));
                    }
                    parsed.increment = Some(Increment::Float(increment));
                }
                b"LBOUND" if parsed.lower_bound.is_none() => parsed.lower_bound = Some(options.next_value()?),
                b"UBOUND" if parsed.upper_bound.is_none() => parsed.upper_bound = Some(options.next_value()?),
                b"SATURATE" if !parsed.saturates => parsed.saturates = true,
                b"ENX" if !parsed.keeps_existing_ttl && !parsed.persists => parsed.keeps_existing_ttl = true,
                b"PERSIST" if !has_ttl_option && !parsed.keeps_existing_ttl => parsed.persists = true,
                keyword if !has_ttl_option && let Some(unit) = ExpiryUnit::from_keyword(keyword) => {
                    parsed.ttl = Some((unit, options.next_value()?))
                }
                _ => return Err(CommandError::Syntax),
            }
        }
        Ok(parsed)
    }

    fn parse_bounds<N: CounterValue>(&self) -> CommandResult<(N, N)> {
        let (min_value, max_value) = N::get_default_bounds();
        let lower_bound = self.lower_bound.map_or(Ok(min_value), |text| N::parse_value("LBOUND", text))?;
        let upper_bound = self.upper_bound.map_or(Ok(max_value), |text| N::parse_value("UBOUND", text))?;
        if lower_bound > upper_bound {
            return Err(CommandError::other("LBOUND can't be greater than UBOUND"));
        }
        Ok((lower_bound, upper_bound))
    }

    fn parse_expiry_time(&self, context: &CommandContext) -> CommandResult<Option<u64>> {
        if self.keeps_existing_ttl && self.ttl.is_none() {
            return Err(CommandError::other("ENX flag requires an expiration"));
        }
        self.ttl.map(|(unit, time_argument)| unit.parse_positive_expiry(context, time_argument)).transpose()
    }
}

pub fn handle_increx(context: &mut CommandContext) -> CommandResult {
    let options = IncrexOptions::parse(context.args)?;
    match options.increment.unwrap_or(Increment::Integer(1)) {
        Increment::Integer(increment) => increment_within_bounds(context, &options, increment),
        Increment::Float(increment) => increment_within_bounds(context, &options, increment),
    }
}

/// Replies with the new value and the increment that was applied, which is 0 if the bounds reject it.
fn increment_within_bounds<N: CounterValue>(
    context: &mut CommandContext,
    options: &IncrexOptions,
    increment: N,
) -> CommandResult {
    let key = context.get_key(1);
    let (lower_bound, upper_bound) = options.parse_bounds::<N>()?;
    let expires_at_ms = options.parse_expiry_time(context)?;
    let old_value = N::parse_value("value", get_number_bytes(context.store.get_string(key)?))?;
    let new_value = match old_value.compute_sum(increment)? {
        sum if sum > upper_bound => options.saturates.then_some(upper_bound),
        sum if sum < lower_bound => options.saturates.then_some(lower_bound),
        sum => Some(sum),
    };
    let result = new_value.unwrap_or(old_value);
    context.reply.write_array_header(2);
    result.write_reply(context.reply);
    result.compute_difference(old_value)?.write_reply(context.reply);
    if new_value.is_none() {
        return Ok(());
    }
    let affects_existing_ttl = (options.keeps_existing_ttl || options.persists)
        && context.store.get_key_info(key).is_some_and(|key_info| key_info.expires_at_ms.is_some());
    let expires_at_ms = expires_at_ms.filter(|_| !affects_existing_ttl);
    if expires_at_ms.is_some_and(|expires_at_ms| expires_at_ms <= context.store.get_time_ms()) {
        super::key::delete_key(context, key);
        return Ok(());
    }
    result.with_text(|text| context.store.set_counter(key, text.as_bytes()))?;
    context.notify_keyspace_event(EventClasses::STRING, N::EVENT_NAME, key);
    if expires_at_ms.is_some() || options.persists && affects_existing_ttl {
        // `expire_key` and `persist_key` would log a delta that omits the increment.
        context.store.set_expiry_time(key, expires_at_ms)?;
        let event_name = if options.persists { "persist" } else { "expire" };
        context.notify_keyspace_event(EventClasses::GENERIC, event_name, key);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::assert_transcript;

    #[test]
    fn result_out_of_bounds_is_rejected_or_saturated() {
        assert_transcript(
            r#"
            INCREX n BYINT 7 UBOUND 5                     -> [0, 0]
            EXISTS n                                      -> 0
            INCREX n BYINT 7 UBOUND 5 SATURATE            -> [5, 5]
            INCREX n BYINT 9223372036854775807            -> [5, 0]
            INCREX n BYINT 9223372036854775807 SATURATE   -> [9223372036854775807, 9223372036854775802]
            INCREX n UBOUND -9 SATURATE                   -> ERR applied increment would overflow
            INCREX f BYFLOAT 0.1                          -> ["0.1", "0.1"]
            INCREX f BYFLOAT -3 LBOUND -0.5 SATURATE      -> ["-0.5", "-0.6"]
            INCREX f                                      -> ERR value is not an integer or out of range
            INCREX f LBOUND 2 UBOUND 1                    -> ERR LBOUND can't be greater than UBOUND
        "#,
        );
    }

    #[test]
    fn enx_keeps_the_window_of_a_rate_limiter() {
        assert_transcript(
            r#"
            INCREX n UBOUND 2 EX 10 ENX   -> [1, 1]
            wait 4000
            INCREX n UBOUND 2 EX 10 ENX   -> [2, 1]
            INCREX n UBOUND 2 EX 10       -> [2, 0]
            TTL n                         -> 6
            INCREX n PERSIST              -> [3, 1]
            TTL n                         -> -1
            INCREX n PXAT 1               -> [4, 1]
            EXISTS n                      -> 0
            INCREX n ENX                  -> ERR ENX flag requires an expiration
        "#,
        );
    }
}
