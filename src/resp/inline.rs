//! Splits a line into arguments, with the quoting rules of inline commands and Redis config files.

use super::args::{ArgumentSpan, OwnedArgs};

/// Returns the arguments in `line`, or `None` if a quote is unclosed or a closing quote is not followed by whitespace.
pub fn split_arguments(mut line: &[u8]) -> Option<OwnedArgs> {
    let mut arguments = OwnedArgs::default();
    loop {
        line = line.trim_ascii_start();
        if line.is_empty() {
            return Some(arguments);
        }
        let start_offset = arguments.bytes.len();
        line = read_argument(line, &mut arguments.bytes)?;
        arguments.spans.push(ArgumentSpan::new(start_offset, arguments.bytes.len()));
    }
}

fn read_argument<'a>(mut line: &'a [u8], argument: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        match line {
            [quote @ (b'"' | b'\''), rest @ ..] => {
                let rest = read_quoted_argument(rest, *quote, argument)?;
                return rest.first().is_none_or(u8::is_ascii_whitespace).then_some(rest);
            }
            [byte, rest @ ..] if !byte.is_ascii_whitespace() => {
                argument.push(*byte);
                line = rest;
            }
            _ => return Some(line),
        }
    }
}

fn read_quoted_argument<'a>(mut line: &'a [u8], quote: u8, argument: &mut Vec<u8>) -> Option<&'a [u8]> {
    loop {
        let (byte, rest) = match (quote, line) {
            (_, []) => return None,
            (b'"', [b'\\', b'x', high, low, rest @ ..]) if let Some(byte) = parse_hex_byte(*high, *low) => {
                (byte, rest)
            }
            (b'"', [b'\\', escaped, rest @ ..]) => (unescape_byte(*escaped), rest),
            (b'\'', [b'\\', b'\'', rest @ ..]) => (b'\'', rest),
            (_, [byte, rest @ ..]) if *byte == quote => return Some(rest),
            (_, [byte, rest @ ..]) => (*byte, rest),
        };
        argument.push(byte);
        line = rest;
    }
}

fn parse_hex_byte(high_digit: u8, low_digit: u8) -> Option<u8> {
    Some((char::from(high_digit).to_digit(16)? * 16 + char::from(low_digit).to_digit(16)?) as u8)
}

fn unescape_byte(letter: u8) -> u8 {
    match letter {
        b'n' => b'\n',
        b'r' => b'\r',
        b't' => b'\t',
        b'b' => 0x08,
        b'a' => 0x07,
        other => other,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse_arguments(line: &str) -> Option<Vec<Vec<u8>>> {
        split_arguments(line.as_bytes())
            .map(|arguments| arguments.as_args().iter().map(<[u8]>::to_vec).collect())
    }

    #[test]
    fn quotes_group_arguments_and_support_escapes() {
        let expected: [&[u8]; 5] = [b"SET", b"a b", b"\xff\n\"", b"it's\\n", b""];
        assert_eq!(parse_arguments(r#"  SET "a b"	"\xff\n\"" 'it\'s\n' "" "#).unwrap(), expected);
    }

    #[test]
    fn unclosed_quote_or_text_after_quote_is_rejected() {
        for line in [r#"SET "open"#, "SET 'open", r#"SET "a"b"#, r#""ends in \"#] {
            assert_eq!(parse_arguments(line), None, "{line}");
        }
    }
}
