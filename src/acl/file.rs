//! Reads and writes the ACL file, which has one `user NAME RULES...` entry per line and no quoting.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::Path;

use super::rules::{AclRuleError, RuleContext, RuleSyntaxError, UserRules, is_valid_token, split_tokens};
use crate::config::split_lines;

/// Parses the users in `text`. An error includes the line number, and never text that may be a password.
pub(super) fn parse_acl_file(
    text: &[u8],
    context: RuleContext,
) -> Result<BTreeMap<Vec<u8>, UserRules>, String> {
    let mut users = BTreeMap::new();
    let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
    for (line, line_number) in split_lines(text).zip(1..) {
        let format_error = |reason: &str| format!("line {line_number}: {reason}");
        match &split_tokens(line).collect::<Vec<_>>()[..] {
            [] | [[b'#', ..], ..] => {}
            [keyword, name, rules @ ..] if keyword.eq_ignore_ascii_case(b"user") && is_valid_token(name) => {
                let rules = UserRules::new(context)
                    .with_rules(rules, context)
                    .map_err(|error| format_error(&redact_error(error)))?;
                if users.insert(name.to_vec(), rules).is_some() {
                    return Err(format_error(&format!("Duplicate user '{}'", name.escape_ascii())));
                }
            }
            [keyword, ..] if keyword.eq_ignore_ascii_case(b"role") => {
                return Err(format_error(&RuleSyntaxError::RoleRule.to_string()));
            }
            _ => return Err(format_error("a line must be `user NAME RULES...`, in UTF-8")),
        }
    }
    Ok(users)
}

fn redact_error(error: AclRuleError) -> String {
    match error {
        AclRuleError::InvalidRule { rule, cause } if rule.starts_with(['+', '-', '~', '%', '&']) => {
            format!("{rule:?}: {cause}")
        }
        AclRuleError::InvalidRule { cause, .. } => cause.to_string(),
        AclRuleError::UnmatchedParenthesis(_) => "Unmatched parenthesis in acl selector".into(),
        AclRuleError::InvalidUsername => error.to_string(),
    }
}

pub(super) fn read_acl_file(path: &Path) -> io::Result<Vec<u8>> {
    // Reading a device or a pipe might never finish.
    if path.metadata()?.is_file() { std::fs::read(path) } else { Err(io::Error::other("not a regular file")) }
}

/// Atomically replaces the file at `path` with `lines`. The new file is readable only by its owner.
pub(super) fn write_acl_file(path: &Path, lines: &[Vec<u8>]) -> io::Result<()> {
    let path = std::path::absolute(path)?;
    let mut file = tempfile::NamedTempFile::new_in(path.parent().unwrap_or(&path))?;
    for line in lines {
        file.write_all(&[line, &b"\n"[..]].concat())?;
    }
    file.as_file().sync_all()?;
    file.persist(path)?;
    Ok(())
}
