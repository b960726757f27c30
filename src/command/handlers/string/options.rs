//! Parses the options of SET, MSETEX and GETEX.

use super::condition::ValueCondition;
use crate::command::handlers::expiry::ExpiryUnit;
use crate::command::handlers::prelude::*;
use crate::resp::Args;
use crate::store::ExpiryUpdate;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum OptionSyntax {
    Set,
    Msetex,
    Getex,
}

#[derive(Clone, Copy, Default, PartialEq)]
pub enum ExpiryOption<'a> {
    #[default]
    Unspecified,
    KeepTtl,
    Persist,
    Expire(ExpiryUnit, &'a [u8]),
}

#[derive(Default)]
pub struct SetOptions<'a> {
    /// `Some(true)` for XX, `Some(false)` for NX.
    pub must_exist: Option<bool>,
    pub condition: Option<ValueCondition<'a>>,
    pub returns_old_value: bool,
    pub lease_token: Option<i64>,
    pub expiry: ExpiryOption<'a>,
}

impl<'a> SetOptions<'a> {
    #[inline]
    pub fn parse(arguments: Args<'a>, syntax: OptionSyntax) -> CommandResult<Self> {
        let mut parsed = Self::default();
        let mut options = OptionParser::new(arguments, 0);
        let is_set = syntax == OptionSyntax::Set;
        let is_getex = syntax == OptionSyntax::Getex;
        while let Some(keyword) = options.next_keyword() {
            match (keyword.as_bytes(), parsed.expiry) {
                (b"NX", _) if !is_getex && parsed.must_exist != Some(true) => parsed.must_exist = Some(false),
                (b"XX", _) if !is_getex && parsed.must_exist != Some(false) => parsed.must_exist = Some(true),
                (b"LEASE", _) if is_set && parsed.lease_token.is_none() => {
                    parsed.lease_token = Some(options.parse_i64()?)
                }
                (b"GET", _) if is_set => parsed.returns_old_value = true,
                (b"KEEPTTL", ExpiryOption::Unspecified | ExpiryOption::KeepTtl) if !is_getex => {
                    parsed.expiry = ExpiryOption::KeepTtl
                }
                (b"PERSIST", ExpiryOption::Unspecified | ExpiryOption::Persist) if is_getex => {
                    parsed.expiry = ExpiryOption::Persist
                }
                (keyword, previous_expiry) if let Some(unit) = ExpiryUnit::from_keyword(keyword) => {
                    if previous_expiry != ExpiryOption::Unspecified
                        && !matches!(previous_expiry, ExpiryOption::Expire(previous_unit, _) if previous_unit == unit)
                    {
                        return Err(CommandError::Syntax);
                    }
                    parsed.expiry = ExpiryOption::Expire(unit, options.next_value()?);
                }
                (keyword, _) if is_set && parsed.must_exist.is_none() => {
                    let condition = ValueCondition::from_option(keyword, options.next_value()?)
                        .filter(|new| parsed.condition.is_none_or(|old| old.comparison == new.comparison));
                    parsed.condition = Some(condition.ok_or(CommandError::Syntax)?);
                }
                _ => return Err(CommandError::Syntax),
            }
        }
        Ok(parsed)
    }

    /// Returns the expiry of a stored value. A write with NX may be a lock. With `is_script_lock`, so may one that
    /// has neither NX nor XX.
    #[inline]
    pub fn parse_expiry_update(
        &self,
        context: &CommandContext,
        is_script_lock: bool,
    ) -> CommandResult<ExpiryUpdate> {
        Ok(match (self.expiry, self.must_exist) {
            (ExpiryOption::Expire(unit, time_argument), must_exist) => {
                let expires_at_ms = unit.parse_positive_expiry(context, time_argument)?;
                let is_lock = must_exist.map_or(is_script_lock, |must_exist| !must_exist);
                if is_lock { ExpiryUpdate::LockUntil(expires_at_ms) } else { ExpiryUpdate::At(expires_at_ms) }
            }
            (_, Some(false)) => ExpiryUpdate::PendingLock,
            (ExpiryOption::KeepTtl, _) => ExpiryUpdate::Keep,
            (ExpiryOption::Unspecified | ExpiryOption::Persist, _) => ExpiryUpdate::Never,
        })
    }
}
