//! The ACL rules of one user: its enabled flag, its passwords and its selectors.

use std::iter;

use super::catalog::CommandCatalog;
use super::password::PasswordHash;
use super::selector::{AclRequest, AclSelector, DenialReason, KeyPermissions};

/// The reason that a rule is invalid, with Redis's error text where one exists.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum RuleSyntaxError {
    #[error("Syntax error")]
    Syntax,
    #[error("Unknown command or category name in ACL")]
    UnknownName,
    #[error("Allowing first-arg of a subcommand is not supported")]
    SubcommandArgument,
    #[error(
        "Adding a pattern after the * pattern (or the 'allkeys' flag) is not valid and does not have any \
         effect. Try 'resetkeys' to start with an empty list of patterns"
    )]
    PatternAfterAllKeys,
    #[error(
        "Adding a pattern after the * pattern (or the 'allchannels' flag) is not valid and does not have any \
         effect. Try 'resetchannels' to start with an empty list of channels"
    )]
    PatternAfterAllChannels,
    #[error(
        "The password hash must be exactly 64 characters and contain only lowercase hexadecimal characters"
    )]
    InvalidHash,
    #[error("The password you are trying to remove from the user does not exist")]
    NoSuchPassword,
    #[error("Database rules (db=, resetdbs) are not supported; restrict the user with key patterns")]
    DatabaseRule,
    #[error("Roles (role=) are not supported; add the role's rules to the user")]
    RoleRule,
}

/// An error reply for the client that sent the rule. It may contain a password, so it must not be logged.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum AclRuleError {
    #[error("Usernames can't contain spaces or null characters")]
    InvalidUsername,
    #[error("Unmatched parenthesis in acl selector starting at '{0}'.")]
    UnmatchedParenthesis(String),
    #[error("Error in ACL SETUSER modifier '{rule}': {cause}")]
    InvalidRule { rule: String, cause: RuleSyntaxError },
}

/// The catalog and the defaults with which rules are parsed.
#[derive(Clone, Copy)]
pub(super) struct RuleContext<'a> {
    pub catalog: &'a CommandCatalog,
    /// Whether a new selector starts with every channel.
    pub allows_all_channels: bool,
}

#[derive(Clone)]
pub struct UserRules {
    is_enabled: bool,
    accepts_any_password: bool,
    password_hashes: Vec<PasswordHash>,
    pub root_selector: AclSelector,
    pub selectors: Vec<AclSelector>,
}

pub enum KeyAccess {
    AllKeys,
    Restricted(Vec<AclSelector>, KeyPermissions),
}

impl KeyAccess {
    pub fn allows_key(&self, key: &[u8]) -> bool {
        match self {
            Self::AllKeys => true,
            Self::Restricted(selectors, permissions) => {
                selectors.iter().any(|selector| selector.allows_key(key, *permissions))
            }
        }
    }
}

/// Returns true if `text` has no whitespace or NUL, and so can be a token in the ACL file.
pub(super) fn is_valid_token(text: &[u8]) -> bool {
    !text.iter().any(|&byte| byte.is_ascii_whitespace() || byte == 0)
}

impl UserRules {
    /// Creates the rules of a new user, which is disabled and may run no command.
    pub(super) fn new(context: RuleContext) -> Self {
        let root_selector = AclSelector::new(context.catalog, context.allows_all_channels);
        Self {
            is_enabled: false,
            accepts_any_password: false,
            password_hashes: Vec::new(),
            root_selector,
            selectors: Vec::new(),
        }
    }

    /// Returns a copy with the rules in `tokens` applied. A parenthesized selector may span several tokens.
    pub(super) fn with_rules(&self, tokens: &[&[u8]], context: RuleContext) -> Result<Self, AclRuleError> {
        let to_string = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
        let mut updated_rules = self.clone();
        let mut remaining_tokens = tokens;
        while let [first_token, ..] = remaining_tokens {
            let last_index = remaining_tokens
                .iter()
                .position(|token| !first_token.starts_with(b"(") || token.ends_with(b")"));
            let (rule_tokens, following_tokens) = remaining_tokens.split_at(
                last_index.ok_or_else(|| AclRuleError::UnmatchedParenthesis(to_string(first_token)))? + 1,
            );
            let rule = rule_tokens.join(&b' ');
            updated_rules
                .apply_rule(&rule, context)
                .map_err(|cause| AclRuleError::InvalidRule { rule: to_string(&rule), cause })?;
            remaining_tokens = following_tokens;
        }
        Ok(updated_rules)
    }

    fn apply_rule(&mut self, rule: &[u8], context: RuleContext) -> Result<(), RuleSyntaxError> {
        let parse_hash = |hex_digits| PasswordHash::from_hex(hex_digits).ok_or(RuleSyntaxError::InvalidHash);
        match (&rule.to_ascii_lowercase()[..], rule) {
            // These flags only affect RESTORE, which is not implemented. Redis writes one into every ACL file.
            (b"" | b"sanitize-payload" | b"skip-sanitize-payload", _) => {}
            (b"resetroles", _) => {}
            (lowercase_rule, _) if lowercase_rule.starts_with(b"role=") => {
                return Err(RuleSyntaxError::RoleRule);
            }
            (b"on", _) => self.is_enabled = true,
            (b"off", _) => self.is_enabled = false,
            (b"nopass", _) => self.set_password(None),
            (b"resetpass", _) => {
                self.accepts_any_password = false;
                self.password_hashes.clear();
            }
            (b"reset", _) => *self = Self::new(context),
            (b"clearselectors", _) => self.selectors.clear(),
            (_, [b'>', password @ ..]) => self.add_password(PasswordHash::from_password(password)),
            (_, [b'#', hex_digits @ ..]) => self.add_password(parse_hash(hex_digits)?),
            (_, [b'<', password @ ..]) => self.remove_password(PasswordHash::from_password(password))?,
            (_, [b'!', hex_digits @ ..]) => self.remove_password(parse_hash(hex_digits)?)?,
            (_, [b'(', selector_text @ .., b')']) => {
                let mut selector = AclSelector::new(context.catalog, context.allows_all_channels);
                for rule in split_tokens(selector_text) {
                    selector.apply_rule(rule, context.catalog)?;
                }
                self.selectors.push(selector);
            }
            _ => self.root_selector.apply_rule(rule, context.catalog)?,
        }
        Ok(())
    }

    /// Replaces all passwords with `password`. With `None`, any password is accepted.
    pub(super) fn set_password(&mut self, password: Option<&[u8]>) {
        self.accepts_any_password = password.is_none();
        self.password_hashes = Vec::from_iter(password.map(PasswordHash::from_password));
    }

    fn add_password(&mut self, hash: PasswordHash) {
        self.accepts_any_password = false;
        if !self.password_hashes.contains(&hash) {
            self.password_hashes.push(hash);
        }
    }

    fn remove_password(&mut self, hash: PasswordHash) -> Result<(), RuleSyntaxError> {
        let index = self
            .password_hashes
            .iter()
            .position(|known_hash| *known_hash == hash)
            .ok_or(RuleSyntaxError::NoSuchPassword)?;
        self.password_hashes.remove(index);
        Ok(())
    }

    pub(super) fn accepts_password(&self, candidate_hash: PasswordHash) -> bool {
        self.is_enabled
            & self.password_hashes.iter().fold(self.accepts_any_password, |is_match, known_hash| {
                is_match | (*known_hash == candidate_hash)
            })
    }

    pub fn accepts_any_password(&self) -> bool {
        self.accepts_any_password
    }

    pub(super) fn allows_passwordless_login(&self) -> bool {
        self.is_enabled && self.accepts_any_password
    }

    /// Succeeds if any selector allows `request`, or else returns the most specific denial reason.
    pub fn check_request<'a>(&self, request: &AclRequest<'a>) -> Result<(), DenialReason<'a>> {
        let mut denial = DenialReason::Command;
        for selector in self.iter_selectors() {
            let Err(reason) = selector.check_request(request) else { return Ok(()) };
            denial = denial.max(reason);
        }
        Err(denial)
    }

    /// Returns the keys that a command may access without naming them: those of the selectors that allow it.
    pub fn get_key_access(
        &self,
        command_index: usize,
        first_argument: &[u8],
        permissions: KeyPermissions,
    ) -> KeyAccess {
        let iter_allowing_selectors = || {
            self.iter_selectors().filter(|selector| selector.allows_command(command_index, first_argument))
        };
        if iter_allowing_selectors().any(|selector| selector.allows_all_keys(permissions)) {
            KeyAccess::AllKeys
        } else {
            KeyAccess::Restricted(iter_allowing_selectors().cloned().collect(), permissions)
        }
    }

    pub fn allows_all_keys(&self, permissions: KeyPermissions) -> bool {
        self.iter_selectors().any(|selector| selector.allows_all_keys(permissions))
    }

    pub(super) fn is_unrestricted(&self) -> bool {
        self.iter_selectors().any(AclSelector::is_unrestricted)
    }

    fn iter_selectors(&self) -> impl Iterator<Item = &AclSelector> {
        iter::once(&self.root_selector).chain(&self.selectors)
    }

    pub fn list_flags(&self) -> Vec<&'static str> {
        iter::once(if self.is_enabled { "on" } else { "off" })
            .chain(self.accepts_any_password.then_some("nopass"))
            .collect()
    }

    pub fn list_password_hashes(&self) -> Vec<String> {
        self.password_hashes.iter().map(PasswordHash::to_string).collect()
    }

    /// Serializes the rules in the syntax that [`Self::with_rules`] parses.
    pub(super) fn format_rules(&self) -> Vec<u8> {
        let mut parts: Vec<Vec<u8>> = vec![self.list_flags().join(" ").into()];
        parts.extend(self.password_hashes.iter().map(|hash| format!("#{hash}").into()));
        parts.push(self.root_selector.format_rules());
        parts.extend(
            self.selectors.iter().map(|selector| [b"(", &selector.format_rules()[..], b")"].concat()),
        );
        parts.join(&b' ')
    }
}

pub(super) fn split_tokens(text: &[u8]) -> impl Iterator<Item = &[u8]> {
    text.split(u8::is_ascii_whitespace).filter(|token| !token.is_empty())
}
