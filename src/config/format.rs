//! Parses and formats each type of setting value. Errors use Redis's text where one exists.

use std::fmt::Display;
use std::num::NonZero;
use std::path::PathBuf;
use std::str::FromStr;

use super::memory_limit;
use super::types::{BindAddress, OriginUrl, SecretString};
use crate::store::disk;

pub trait SettingFormat<T> {
    /// The value's placeholder in `--help`.
    const PLACEHOLDER: &str;
    const IS_LIST: bool = false;
    const IS_SECRET: bool = false;

    fn parse_value(text: &str) -> Result<T, String>;

    fn format_value(value: &T) -> String;

    fn update_value(value: &mut T, text: &str) -> Result<(), String> {
        *value = Self::parse_value(text)?;
        Ok(())
    }
}

pub trait BoundedInteger: TryFrom<i128> + Display {
    const RANGE: (i128, i128);
}

impl BoundedInteger for u16 {
    const RANGE: (i128, i128) = (0, u16::MAX as i128);
}

impl BoundedInteger for u64 {
    const RANGE: (i128, i128) = (0, i32::MAX as i128);
}

impl BoundedInteger for usize {
    const RANGE: (i128, i128) = (0, u32::MAX as i128);
}

impl BoundedInteger for i64 {
    const RANGE: (i128, i128) = (-1, i64::MAX as i128);
}

fn parse_integer_in_range<T: BoundedInteger>(text: &str, (min, max): (i128, i128)) -> Result<T, String> {
    let number: i128 = text.parse().map_err(|_| "argument couldn't be parsed into an integer")?;
    let value = T::try_from(number).ok().filter(|_| (min..=max).contains(&number));
    value.ok_or_else(|| format!("argument must be between {min} and {max} inclusive"))
}

pub struct IntegerFormat;

impl<T: BoundedInteger> SettingFormat<T> for IntegerFormat {
    const PLACEHOLDER: &str = "N";

    fn parse_value(text: &str) -> Result<T, String> {
        parse_integer_in_range(text, T::RANGE)
    }

    fn format_value(value: &T) -> String {
        value.to_string()
    }
}

pub struct PositiveIntegerFormat;

impl<T: BoundedInteger> SettingFormat<T> for PositiveIntegerFormat {
    const PLACEHOLDER: &str = "N";

    fn parse_value(text: &str) -> Result<T, String> {
        parse_integer_in_range(text, (1, T::RANGE.1))
    }

    fn format_value(value: &T) -> String {
        value.to_string()
    }
}

pub struct ThreadCountFormat;

impl SettingFormat<usize> for ThreadCountFormat {
    const PLACEHOLDER: &str = "N";

    fn parse_value(text: &str) -> Result<usize, String> {
        match parse_integer_in_range(text, (0, 1024))? {
            0 => Ok(std::thread::available_parallelism().map_or(1, NonZero::get)),
            thread_count => Ok(thread_count),
        }
    }

    fn format_value(value: &usize) -> String {
        value.to_string()
    }
}

pub struct MemoryLimitFormat;

impl SettingFormat<usize> for MemoryLimitFormat {
    const PLACEHOLDER: &str = "SIZE";

    fn parse_value(text: &str) -> Result<usize, String> {
        memory_limit::parse_limit(text)
    }

    fn format_value(value: &usize) -> String {
        value.to_string()
    }
}

pub struct DiskSizeFormat;

impl SettingFormat<usize> for DiskSizeFormat {
    const PLACEHOLDER: &str = "SIZE";

    fn parse_value(text: &str) -> Result<usize, String> {
        let is_allowed = |&size_bytes: &usize| {
            size_bytes == 0 || (disk::MIN_TIER_BYTES..=disk::MAX_TIER_BYTES).contains(&size_bytes)
        };
        let size_bytes = memory_limit::parse_byte_size(text).filter(is_allowed);
        size_bytes.ok_or_else(|| "argument must be a size from 16mb to 4096gb".into())
    }

    fn format_value(value: &usize) -> String {
        value.to_string()
    }
}

pub struct OctalModeFormat;

impl SettingFormat<u32> for OctalModeFormat {
    const PLACEHOLDER: &str = "MODE";

    fn parse_value(text: &str) -> Result<u32, String> {
        let mode = u32::from_str_radix(text, 8).ok().filter(|&mode| mode <= 0o777);
        mode.ok_or_else(|| "argument must be an octal mode between 0 and 777".into())
    }

    fn format_value(value: &u32) -> String {
        format!("{value:o}")
    }
}

/// Returns the value in `choices` whose name equals `text`, ignoring case.
pub fn parse_choice<T: Copy>(text: &str, choices: &[(&str, T)]) -> Result<T, String> {
    let matching_choice = choices.iter().find(|(name, _)| name.eq_ignore_ascii_case(text));
    matching_choice.map(|&(_, value)| value).ok_or_else(|| {
        let names: Vec<_> = choices.iter().map(|&(name, _)| name).collect();
        format!("argument(s) must be one of the following: {}", names.join(", "))
    })
}

pub struct BooleanFormat;

impl SettingFormat<bool> for BooleanFormat {
    const PLACEHOLDER: &str = "yes|no";

    /// Also accepts `true` and `false`, because YAML converts a bare `no` in an environment variable to `false`.
    fn parse_value(text: &str) -> Result<bool, String> {
        parse_choice(text, &[("yes", true), ("no", false), ("true", true), ("false", false)])
            .map_err(|_| "argument must be 'yes' or 'no'".into())
    }

    fn format_value(value: &bool) -> String {
        if *value { "yes" } else { "no" }.into()
    }
}

/// Parses `allchannels` as true and `resetchannels` as false.
pub struct ChannelDefaultFormat;

impl SettingFormat<bool> for ChannelDefaultFormat {
    const PLACEHOLDER: &str = "RULE";

    fn parse_value(text: &str) -> Result<bool, String> {
        parse_choice(text, &[("allchannels", true), ("resetchannels", false)])
    }

    fn format_value(value: &bool) -> String {
        if *value { "allchannels" } else { "resetchannels" }.into()
    }
}

/// Delegates to the type's `FromStr` and `Display`.
pub struct FromStrFormat;

impl<T: FromStr<Err: Display> + Display> SettingFormat<T> for FromStrFormat {
    const PLACEHOLDER: &str = "VALUE";

    fn parse_value(text: &str) -> Result<T, String> {
        text.parse().map_err(|error: T::Err| error.to_string())
    }

    fn format_value(value: &T) -> String {
        value.to_string()
    }
}

pub struct OptionalPathFormat;

impl SettingFormat<Option<PathBuf>> for OptionalPathFormat {
    const PLACEHOLDER: &str = "PATH";

    fn parse_value(text: &str) -> Result<Option<PathBuf>, String> {
        Ok((!text.is_empty()).then(|| text.into()))
    }

    fn format_value(value: &Option<PathBuf>) -> String {
        value.as_ref().map(|path| path.display().to_string()).unwrap_or_default()
    }
}

pub struct PasswordFormat;

impl SettingFormat<Option<SecretString>> for PasswordFormat {
    const PLACEHOLDER: &str = "PASSWORD";
    const IS_SECRET: bool = true;

    fn parse_value(text: &str) -> Result<Option<SecretString>, String> {
        // A tool that writes back the output of CONFIG GET must not set the placeholder as the password.
        if text == SecretString::REDACTED {
            return Err("the value is the placeholder that CONFIG GET returns, not a password".into());
        }
        Ok((!text.is_empty()).then(|| text.into()))
    }

    fn format_value(value: &Option<SecretString>) -> String {
        if value.is_some() { SecretString::REDACTED } else { "" }.into()
    }
}

/// Lines that may contain passwords. Each occurrence of the setting appends to the list.
pub struct SecretLinesFormat;

impl SettingFormat<Vec<SecretString>> for SecretLinesFormat {
    const PLACEHOLDER: &str = "NAME RULES";
    const IS_SECRET: bool = true;
    const IS_LIST: bool = true;

    fn parse_value(text: &str) -> Result<Vec<SecretString>, String> {
        Ok(text.lines().filter(|line| !line.trim().is_empty()).map(SecretString::from).collect())
    }

    fn format_value(value: &Vec<SecretString>) -> String {
        if value.is_empty() { "" } else { SecretString::REDACTED }.into()
    }

    fn update_value(value: &mut Vec<SecretString>, text: &str) -> Result<(), String> {
        value.extend(Self::parse_value(text)?);
        Ok(())
    }
}

pub struct OptionalUrlFormat;

impl SettingFormat<Option<OriginUrl>> for OptionalUrlFormat {
    const PLACEHOLDER: &str = "URL";

    fn parse_value(text: &str) -> Result<Option<OriginUrl>, String> {
        (!text.is_empty()).then(|| text.parse()).transpose()
    }

    fn format_value(value: &Option<OriginUrl>) -> String {
        value.iter().map(OriginUrl::to_string).collect()
    }
}

pub struct StringListFormat;

impl SettingFormat<Vec<String>> for StringListFormat {
    const PLACEHOLDER: &str = "NAMES";
    const IS_LIST: bool = true;

    fn parse_value(text: &str) -> Result<Vec<String>, String> {
        Ok(text.split([' ', ',']).filter(|item| !item.is_empty()).map(String::from).collect())
    }

    fn format_value(value: &Vec<String>) -> String {
        value.join(" ")
    }
}

pub struct AddressListFormat;

impl SettingFormat<Vec<BindAddress>> for AddressListFormat {
    const PLACEHOLDER: &str = "ADDRESSES";
    const IS_LIST: bool = true;

    fn parse_value(text: &str) -> Result<Vec<BindAddress>, String> {
        StringListFormat::parse_value(text)?.iter().map(|item| item.parse()).collect()
    }

    fn format_value(value: &Vec<BindAddress>) -> String {
        value.iter().map(BindAddress::to_string).collect::<Vec<_>>().join(" ")
    }
}

/// A name or a host. It must have no whitespace, as it appears in lines that clients split at spaces.
pub struct OptionalNameFormat;

impl SettingFormat<Option<String>> for OptionalNameFormat {
    const PLACEHOLDER: &str = "NAME";

    fn parse_value(text: &str) -> Result<Option<String>, String> {
        if text.len() > 255
            || text.contains(|character: char| {
                character.is_whitespace() || character.is_control() || character == '/'
            })
        {
            return Err(
                "argument must be at most 255 bytes, with no whitespace, control character or slash".into()
            );
        }
        Ok((!text.is_empty()).then(|| text.into()))
    }

    fn format_value(value: &Option<String>) -> String {
        value.clone().unwrap_or_default()
    }
}
