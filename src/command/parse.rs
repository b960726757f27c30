//! Parses arguments as numbers and options, with Redis's error messages.

use super::error::{CommandError, CommandResult};
use crate::resp::Args;
use crate::store::DATABASE_COUNT;
use crate::util::number::parse_integer;

#[inline]
pub fn parse_i64(argument: &[u8]) -> CommandResult<i64> {
    parse_integer(argument).ok_or(CommandError::NotInteger)
}

/// Parses `argument` as a non-negative timeout in milliseconds.
pub fn parse_timeout_ms(argument: &[u8]) -> CommandResult<u64> {
    let timeout_ms =
        parse_integer(argument).ok_or(CommandError::other("timeout is not an integer or out of range"))?;
    u64::try_from(timeout_ms).map_err(|_| CommandError::other("timeout is negative"))
}

pub fn parse_database_index(argument: &[u8]) -> CommandResult<u8> {
    let database_index = i32::try_from(parse_i64(argument)?).map_err(|_| {
        CommandError::other(format!(
            "value is out of range, value must between {} and {}",
            i32::MIN,
            i32::MAX
        ))
    })?;
    u8::try_from(database_index)
        .ok()
        .filter(|&database_index| usize::from(database_index) < DATABASE_COUNT)
        .ok_or(CommandError::NoSuchDatabase)
}

/// Returns true if any argument from `first_index` on equals `keyword`, ignoring case.
pub fn contains_keyword(args: Args, first_index: usize, keyword: &str) -> bool {
    args.skip(first_index).iter().any(|argument| argument.eq_ignore_ascii_case(keyword.as_bytes()))
}

/// An option name in upper case, for use in `match`. It is empty if the input is longer than any option.
#[derive(Clone, Copy)]
pub struct OptionKeyword {
    bytes: [u8; 23],
    len: u8,
}

impl OptionKeyword {
    #[inline]
    pub fn new(argument: &[u8]) -> Self {
        let mut keyword = Self { bytes: [0; 23], len: 0 };
        if let Some(bytes) = keyword.bytes.get_mut(..argument.len()) {
            for (uppercase_byte, byte) in bytes.iter_mut().zip(argument) {
                *uppercase_byte = byte.to_ascii_uppercase();
            }
            keyword.len = argument.len() as u8;
        }
        keyword
    }

    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }
}

/// A cursor over a command's options.
pub struct OptionParser<'a>(Args<'a>);

impl<'a> OptionParser<'a> {
    /// Creates a parser that starts at `args[first_index]`.
    #[inline]
    pub fn new(args: Args<'a>, first_index: usize) -> Self {
        Self(args.skip(first_index))
    }

    #[inline]
    pub fn next_keyword(&mut self) -> Option<OptionKeyword> {
        self.next_value().ok().map(OptionKeyword::new)
    }

    /// Returns the next argument, or a syntax error if there is none.
    #[inline]
    pub fn next_value(&mut self) -> CommandResult<&'a [u8]> {
        let argument = self.0.get(0).ok_or(CommandError::Syntax)?;
        self.0 = self.0.skip(1);
        Ok(argument)
    }

    pub fn parse_i64(&mut self) -> CommandResult<i64> {
        parse_i64(self.next_value()?)
    }

    pub fn get_remaining_args(&self) -> Args<'a> {
        self.0
    }
}
