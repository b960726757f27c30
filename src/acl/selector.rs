//! An ACL selector: a set of commands, keys and channels. One selector must allow all parts of a request.

use super::catalog::{CommandCatalog, get_parent_command};
use super::rules::{RuleSyntaxError, is_valid_token};
use crate::util::glob;

bitflags::bitflags! {
    /// How a command accesses a key's value. It is empty if the command reads only metadata, such as existence.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct KeyPermissions: u8 {
        const READ = 1;
        const WRITE = 2;
    }
}

#[derive(Clone, Copy)]
pub enum ChannelTarget<'a> {
    Name(&'a [u8]),
    /// Allowed only if the selector has an identical pattern.
    Pattern(&'a [u8]),
}

/// The command, keys and channels to authorize.
#[derive(Default)]
pub struct AclRequest<'a> {
    /// The command's index in the catalog, or `None` if every user may run it.
    pub command_index: Option<usize>,
    pub first_argument: &'a [u8],
    pub keys: Vec<(&'a [u8], KeyPermissions)>,
    /// Prefixes of the keys that the command accesses without naming them.
    pub key_prefixes: Vec<(&'a [u8], KeyPermissions)>,
    pub channels: Vec<ChannelTarget<'a>>,
}

/// Ordered from least to most specific.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum DenialReason<'a> {
    Command,
    Key(&'a [u8]),
    Channel(&'a [u8]),
}

const MATCH_ALL_PATTERN: &[u8] = b"*";

#[derive(Clone)]
pub struct AclSelector {
    /// Indexed like the catalog.
    allowed_commands: Vec<bool>,
    /// Commands that are allowed with one first argument only, as by `+select|0`.
    allowed_first_arguments: Vec<(usize, String)>,
    /// The rules that produced `allowed_commands`: `+@all` or `-@all`, followed by the later ones.
    command_rules: Vec<String>,
    key_patterns: Vec<(Vec<u8>, KeyPermissions)>,
    channel_patterns: Vec<Vec<u8>>,
}

impl AclSelector {
    pub(super) fn new(catalog: &CommandCatalog, allows_all_channels: bool) -> Self {
        Self {
            allowed_commands: vec![false; catalog.0.len()],
            allowed_first_arguments: Vec::new(),
            command_rules: vec!["-@all".into()],
            key_patterns: Vec::new(),
            channel_patterns: Vec::from_iter(allows_all_channels.then(|| MATCH_ALL_PATTERN.into())),
        }
    }

    pub(super) fn check_request<'a>(&self, request: &AclRequest<'a>) -> Result<(), DenialReason<'a>> {
        if request
            .command_index
            .is_some_and(|command_index| !self.allows_command(command_index, request.first_argument))
        {
            return Err(DenialReason::Command);
        }
        if let Some((key, _)) =
            request.keys.iter().find(|&&(key, permissions)| !self.allows_key(key, permissions))
        {
            return Err(DenialReason::Key(key));
        }
        if let Some(&(prefix, _)) = request
            .key_prefixes
            .iter()
            .find(|&&(prefix, permissions)| !self.allows_prefix(prefix, permissions))
        {
            return Err(DenialReason::Key(if prefix.is_empty() { MATCH_ALL_PATTERN } else { prefix }));
        }
        match request.channels.iter().find(|&&channel| !self.allows_channel(channel)) {
            Some(ChannelTarget::Name(name) | ChannelTarget::Pattern(name)) => {
                Err(DenialReason::Channel(name))
            }
            None => Ok(()),
        }
    }

    pub(super) fn is_unrestricted(&self) -> bool {
        self.allowed_commands.iter().all(|&is_allowed| is_allowed)
            && self.allows_all_keys(KeyPermissions::all())
            && self.has_all_channels()
    }

    pub(super) fn allows_all_keys(&self, permissions: KeyPermissions) -> bool {
        self.key_patterns.iter().any(|(pattern, allowed_permissions)| {
            pattern == MATCH_ALL_PATTERN && allowed_permissions.contains(permissions)
        })
    }

    pub(super) fn allows_key(&self, key: &[u8], permissions: KeyPermissions) -> bool {
        self.key_patterns.iter().any(|(pattern, allowed_permissions)| {
            allowed_permissions.contains(permissions)
                && (pattern == MATCH_ALL_PATTERN || glob::matches_pattern(pattern, key))
        })
    }

    /// Returns true if every key with `prefix` is allowed: a pattern that ends in a `*` wildcard matches `prefix`.
    fn allows_prefix(&self, prefix: &[u8], permissions: KeyPermissions) -> bool {
        let is_open_ended =
            |pattern: &[u8]| pattern.ends_with(b"*") && !pattern.iter().any(|byte| b"\\[".contains(byte));
        self.key_patterns.iter().any(|(pattern, allowed_permissions)| {
            allowed_permissions.contains(permissions)
                && is_open_ended(pattern)
                && (pattern == MATCH_ALL_PATTERN || glob::matches_pattern(pattern, prefix))
        })
    }

    pub(super) fn allows_command(&self, command_index: usize, first_argument: &[u8]) -> bool {
        self.allowed_commands[command_index]
            || (self.allowed_first_arguments.iter()).any(|(index, argument)| {
                *index == command_index && argument.as_bytes().eq_ignore_ascii_case(first_argument)
            })
    }

    fn allows_channel(&self, channel: ChannelTarget) -> bool {
        self.has_all_channels()
            || self.channel_patterns.iter().any(|rule| match channel {
                ChannelTarget::Name(name) => glob::matches_pattern(rule, name),
                ChannelTarget::Pattern(pattern) => rule == pattern,
            })
    }

    fn has_all_channels(&self) -> bool {
        self.channel_patterns == [MATCH_ALL_PATTERN]
    }

    pub(super) fn apply_rule(
        &mut self,
        rule: &[u8],
        catalog: &CommandCatalog,
    ) -> Result<(), RuleSyntaxError> {
        if !is_valid_token(rule) {
            return Err(RuleSyntaxError::Syntax);
        }
        let lowercase_rule = String::from_utf8_lossy(rule).to_ascii_lowercase();
        match (lowercase_rule.as_str(), rule) {
            ("allkeys" | "~*", _) => {
                self.key_patterns = vec![(MATCH_ALL_PATTERN.into(), KeyPermissions::all())]
            }
            ("resetkeys", _) => self.key_patterns.clear(),
            ("allchannels" | "&*", _) => self.channel_patterns = vec![MATCH_ALL_PATTERN.into()],
            ("resetchannels", _) => self.channel_patterns.clear(),
            ("allcommands" | "+@all", _) => self.reset_commands("+@all"),
            ("nocommands" | "-@all", _) => self.reset_commands("-@all"),
            // Every selector covers all databases, so ignoring one of Valkey's narrower rules would grant too much.
            ("alldbs", _) => {}
            (name, _) if name == "resetdbs" || name.starts_with("db=") => {
                return Err(RuleSyntaxError::DatabaseRule);
            }
            (_, [b'~' | b'%', ..]) => self.add_key_pattern(rule)?,
            (_, [b'&', ..]) if self.has_all_channels() => {
                return Err(RuleSyntaxError::PatternAfterAllChannels);
            }
            (_, [b'&', pattern @ ..])
                if self.channel_patterns.iter().any(|known_pattern| known_pattern == pattern) => {}
            (_, [b'&', pattern @ ..]) => self.channel_patterns.push(pattern.into()),
            (_, [b'+' | b'-', ..]) => self.apply_command_rule(&lowercase_rule, catalog)?,
            _ => return Err(RuleSyntaxError::Syntax),
        }
        Ok(())
    }

    /// Applies `~pattern`, `%R~pattern`, `%W~pattern` or `%RW~pattern`.
    fn add_key_pattern(&mut self, rule: &[u8]) -> Result<(), RuleSyntaxError> {
        if self.allows_all_keys(KeyPermissions::all()) {
            return Err(RuleSyntaxError::PatternAfterAllKeys);
        }
        let tilde_index = memchr::memchr(b'~', rule).unwrap_or(rule.len());
        let permissions = match &rule[..tilde_index].to_ascii_uppercase()[..] {
            b"" | b"%RW" | b"%WR" => KeyPermissions::all(),
            b"%R" => KeyPermissions::READ,
            b"%W" => KeyPermissions::WRITE,
            _ => return Err(RuleSyntaxError::Syntax),
        };
        let pattern = rule.get(tilde_index + 1..).unwrap_or_default();
        match self.key_patterns.iter_mut().find(|(known_pattern, _)| known_pattern == pattern) {
            Some((_, allowed_permissions)) => *allowed_permissions |= permissions,
            None => self.key_patterns.push((pattern.into(), permissions)),
        }
        // A pattern after `~*` would be rejected when the serialized rules are parsed.
        if self.allows_all_keys(KeyPermissions::all()) {
            self.key_patterns.retain(|(pattern, _)| pattern == MATCH_ALL_PATTERN);
        }
        Ok(())
    }

    fn reset_commands(&mut self, rule: &str) {
        self.allowed_commands.fill(rule.starts_with('+'));
        self.allowed_first_arguments.clear();
        self.command_rules = vec![rule.into()];
    }

    fn apply_command_rule(&mut self, rule: &str, catalog: &CommandCatalog) -> Result<(), RuleSyntaxError> {
        let is_allowed = rule.starts_with('+');
        let name = &rule[1..];
        let command_indexes = name
            .strip_prefix('@')
            .map_or_else(|| catalog.find_command_indexes(name), |name| catalog.find_category_indexes(name));
        match command_indexes {
            Some(command_indexes) => {
                for &index in &command_indexes {
                    self.allowed_commands[index] = is_allowed;
                }
                self.allowed_first_arguments.retain(|(index, _)| !command_indexes.contains(index));
            }
            None if is_allowed => self.allow_first_argument(name, catalog)?,
            None => return Err(RuleSyntaxError::UnknownName),
        }
        // This rule overrides the earlier ones for the same name, and for its subcommands.
        self.command_rules.retain(|earlier_rule| {
            &earlier_rule[1..] != name && get_parent_command(&earlier_rule[1..]) != name
        });
        self.command_rules.push(rule.into());
        Ok(())
    }

    fn allow_first_argument(&mut self, name: &str, catalog: &CommandCatalog) -> Result<(), RuleSyntaxError> {
        let (command, argument) = name.rsplit_once('|').ok_or(RuleSyntaxError::UnknownName)?;
        match catalog.find_command_indexes(command).as_deref() {
            Some(_) if command.contains('|') => Err(RuleSyntaxError::SubcommandArgument),
            Some(_) if argument.is_empty() => Err(RuleSyntaxError::Syntax),
            Some(&[index]) => {
                let allowed_argument = (index, argument.into());
                self.allowed_first_arguments.retain(|earlier_argument| *earlier_argument != allowed_argument);
                self.allowed_first_arguments.push(allowed_argument);
                Ok(())
            }
            _ => Err(RuleSyntaxError::UnknownName),
        }
    }

    pub fn format_command_rules(&self) -> Vec<u8> {
        self.command_rules.join(" ").into()
    }

    pub fn format_key_rules(&self) -> Vec<u8> {
        let format_rule = |(pattern, permissions): &(Vec<u8>, KeyPermissions)| match *permissions {
            KeyPermissions::READ => [b"%R~", &pattern[..]].concat(),
            KeyPermissions::WRITE => [b"%W~", &pattern[..]].concat(),
            _ => [b"~", &pattern[..]].concat(),
        };
        self.key_patterns.iter().map(format_rule).collect::<Vec<_>>().join(&b' ')
    }

    pub fn format_channel_rules(&self) -> Vec<u8> {
        self.channel_patterns
            .iter()
            .map(|pattern| [b"&", &pattern[..]].concat())
            .collect::<Vec<_>>()
            .join(&b' ')
    }

    /// Serializes the selector as the rules that recreate it.
    pub(super) fn format_rules(&self) -> Vec<u8> {
        let reset_rule = if self.has_all_channels() { "" } else { "resetchannels" };
        let mut parts = vec![
            self.format_key_rules(),
            reset_rule.into(),
            self.format_channel_rules(),
            self.format_command_rules(),
        ];
        parts.retain(|part| !part.is_empty());
        parts.join(&b' ')
    }
}
