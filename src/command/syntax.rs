//! The syntax lines of the command table, and their parser, which builds the argument tree of COMMAND DOCS.
//!
//! | Notation | Meaning |
//! |---|---|
//! | `NX`, `*` | A token, which is sent literally |
//! | `member`, `radius:double` | A value. Without a suffix, [`infer_type`] derives its type from its name |
//! | `[a b]`, `<a b>` | An optional and a required group |
//! | `[a \| b]`, `<a \| b>` | A choice |
//! | `a...` | One or more of the preceding value or group |

use std::iter::Peekable;

const PUNCTUATION: [char; 5] = ['[', ']', '<', '>', '|'];
const ELLIPSIS: &str = "...";
const VALUE_TYPES: [ArgumentType; 6] = [
    ArgumentType::Key,
    ArgumentType::String,
    ArgumentType::Integer,
    ArgumentType::Double,
    ArgumentType::UnixTime,
    ArgumentType::Pattern,
];

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum ArgumentType {
    Key,
    #[default]
    String,
    Integer,
    Double,
    UnixTime,
    Pattern,
    PureToken,
    /// One of the children.
    OneOf,
    /// All children, in order.
    Block,
}

impl ArgumentType {
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Key => "key",
            Self::String => "string",
            Self::Integer => "integer",
            Self::Double => "double",
            Self::UnixTime => "unix-time",
            Self::Pattern => "pattern",
            Self::PureToken => "pure-token",
            Self::OneOf => "oneof",
            Self::Block => "block",
        }
    }
}

#[derive(Debug, Default)]
pub struct Argument {
    pub name: String,
    pub value_type: ArgumentType,
    /// The keyword that precedes the value.
    pub token: Option<&'static str>,
    pub is_optional: bool,
    pub is_repeated: bool,
    /// True if each repetition starts with the token.
    pub is_token_repeated: bool,
    pub children: Vec<Argument>,
}

/// Returns the top-level arguments of `syntax`. Panics if it is malformed, which a test rules out for the table.
pub fn parse_syntax(syntax: &'static str) -> Vec<Argument> {
    let mut lexemes = split_lexemes(syntax).peekable();
    let arguments = parse_sequence(&mut lexemes);
    assert_eq!(lexemes.next(), None, "unexpected lexeme in the syntax '{syntax}'");
    arguments
}

/// Returns `name` followed by `syntax` without its type suffixes.
pub fn format_usage(name: &str, syntax: &str) -> String {
    let usage = format!("{name} {syntax}").trim_end().to_owned();
    VALUE_TYPES
        .iter()
        .fold(usage, |usage, value_type| usage.replace(&format!(":{}", value_type.get_name()), ""))
}

fn split_lexemes(mut rest: &'static str) -> impl Iterator<Item = &'static str> {
    std::iter::from_fn(move || {
        rest = rest.trim_start();
        let length = match rest.chars().next()? {
            '.' => ELLIPSIS.len(),
            character if PUNCTUATION.contains(&character) => 1,
            _ => rest
                .find(|character| matches!(character, ' ' | '.') || PUNCTUATION.contains(&character))
                .unwrap_or(rest.len()),
        };
        let lexeme;
        (lexeme, rest) = rest.split_at(length);
        Some(lexeme)
    })
}

fn parse_sequence(lexemes: &mut Peekable<impl Iterator<Item = &'static str>>) -> Vec<Argument> {
    let mut arguments: Vec<Argument> = Vec::new();
    while let Some(lexeme) = lexemes.next_if(|&lexeme| !matches!(lexeme, "]" | ">" | "|")) {
        let mut argument = match lexeme {
            "[" => Argument { is_optional: true, ..parse_group(lexemes, "]") },
            "<" => parse_group(lexemes, ">"),
            word => parse_word(word),
        };
        if lexemes.next_if_eq(&ELLIPSIS).is_some() {
            argument.is_repeated = true;
            argument.is_token_repeated = argument.token.is_some();
        }
        // A token introduces the required value or choice that follows it.
        if argument.token.is_none() && !argument.is_optional {
            let is_bare_token = |previous: &mut Argument| {
                previous.value_type == ArgumentType::PureToken && !previous.is_optional
            };
            argument.token = arguments.pop_if(is_bare_token).and_then(|previous| previous.token);
        }
        arguments.push(argument);
    }
    arguments
}

fn parse_group(
    lexemes: &mut Peekable<impl Iterator<Item = &'static str>>,
    closing_bracket: &str,
) -> Argument {
    let mut alternatives = Vec::new();
    loop {
        alternatives.push(combine_arguments(parse_sequence(lexemes), ArgumentType::Block));
        if lexemes.next_if_eq(&"|").is_none() {
            assert_eq!(lexemes.next(), Some(closing_bracket), "unbalanced brackets in a syntax line");
            return combine_arguments(alternatives, ArgumentType::OneOf);
        }
    }
}

/// Returns the only element of `children`, or a parent of type `value_type` for several.
fn combine_arguments(mut children: Vec<Argument>, value_type: ArgumentType) -> Argument {
    if children.len() == 1 {
        return children.remove(0);
    }
    let is_block = value_type == ArgumentType::Block;
    let names: Vec<_> = children.iter().map(|child| child.name.as_str()).collect();
    let name = names.join(if is_block { "-" } else { "-or-" });
    let first_child = &mut children[0];
    let has_leading_token = is_block
        && first_child.value_type != ArgumentType::PureToken
        && !first_child.is_optional
        && !first_child.is_token_repeated;
    let token = first_child.token.take_if(|_| has_leading_token);
    Argument { name, value_type, token, children, ..Argument::default() }
}

fn parse_word(word: &'static str) -> Argument {
    if !word.starts_with(|character: char| character.is_ascii_lowercase()) {
        let name = word.to_ascii_lowercase();
        return Argument {
            name,
            value_type: ArgumentType::PureToken,
            token: Some(word),
            ..Argument::default()
        };
    }
    let (name, value_type) = match word.split_once(':') {
        Some((name, type_name)) => {
            let value_type = VALUE_TYPES.into_iter().find(|value_type| value_type.get_name() == type_name);
            (name, value_type.unwrap_or_else(|| panic!("unknown type in the syntax word '{word}'")))
        }
        None => (word, infer_type(word)),
    };
    Argument { name: name.to_owned(), value_type, ..Argument::default() }
}

fn infer_type(name: &str) -> ArgumentType {
    match name {
        "key" | "source" | "destination" => ArgumentType::Key,
        "count" | "numkeys" | "numfields" | "seconds" | "milliseconds" | "index" | "offset" | "cursor"
        | "limit" | "db" => ArgumentType::Integer,
        "score" | "weight" | "longitude" | "latitude" => ArgumentType::Double,
        "pattern" => ArgumentType::Pattern,
        _ if name.starts_with("unix-time-") => ArgumentType::UnixTime,
        _ => ArgumentType::String,
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::table;

    fn count_required_arguments(argument: &Argument) -> usize {
        let child_counts = argument.children.iter().map(count_required_arguments);
        let value_count = match argument.value_type {
            ArgumentType::PureToken => 0,
            ArgumentType::OneOf => child_counts.min().unwrap(),
            ArgumentType::Block => child_counts.sum(),
            _ => 1,
        };
        if argument.is_optional { 0 } else { usize::from(argument.token.is_some()) + value_count }
    }

    fn contains_key(argument: &Argument) -> bool {
        argument.value_type == ArgumentType::Key || argument.children.iter().any(contains_key)
    }

    #[test]
    fn every_syntax_line_agrees_with_arity_and_key_specs() {
        let mut mismatched_names = Vec::new();
        for command in table::get_all_commands().iter().filter(|command| !command.has_subcommands) {
            let arguments = parse_syntax(command.syntax);
            let required_count = 1
                + usize::from(command.is_subcommand)
                + arguments.iter().map(count_required_arguments).sum::<usize>();
            // CLIENT KILL requires one of its optional filters.
            let matches_arity =
                command.is_valid_argument_count(required_count) || command.name == "client|kill";
            if !matches_arity || arguments.iter().any(contains_key) == command.key_specs.is_empty() {
                mismatched_names.push(command.name);
            }
        }
        assert_eq!(mismatched_names, [""; 0]);
    }

    #[test]
    fn token_attaches_to_following_value_or_group() {
        let [limit, patterns, weights, condition] = &parse_syntax(
            "[LIMIT offset count] [GET pattern]... WEIGHTS weight... [NX | EX ttl:integer]",
        )[..] else {
            panic!("expected four arguments");
        };
        assert_eq!(
            (limit.token, limit.value_type, limit.children.len()),
            (Some("LIMIT"), ArgumentType::Block, 2)
        );
        assert!(patterns.is_optional && patterns.is_repeated && patterns.is_token_repeated);
        assert!(weights.is_repeated && !weights.is_token_repeated && weights.token == Some("WEIGHTS"));
        let alternatives = condition.children.iter().map(|child| (child.token.unwrap(), child.value_type));
        assert!(alternatives.eq([("NX", ArgumentType::PureToken), ("EX", ArgumentType::Integer)]));
    }

    #[test]
    fn usage_omits_type_suffixes() {
        assert_eq!(format_usage("BLPOP", "key... timeout:double"), "BLPOP key... timeout");
        assert_eq!(format_usage("TIME", ""), "TIME");
    }
}
