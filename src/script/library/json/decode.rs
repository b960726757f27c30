//! The JSON parser behind `cjson.decode`.

use super::{ESCAPES, JsonSettings};
use crate::script::MAX_NESTING_DEPTH;
use crate::script::buffer::ScriptBuffer;
use crate::script::lua::{LuaStack, LuaValue, StackIndex};

pub fn decode_json(stack: &mut LuaStack) -> StackIndex {
    if stack.get_top() != 1 {
        stack.raise_argument_error(1, "expected 1 argument");
    }
    stack.with_string_argument(1, |stack, json| {
        if json.get(..2).is_some_and(|prefix| prefix.contains(&0)) {
            stack.raise_error("JSON parser does not support UTF-16 or UTF-32");
        }
        let settings = *stack.context.json_settings.borrow();
        let mut decoder = JsonDecoder {
            json,
            offset: 0,
            token_start_offset: 0,
            unescaped_bytes: ScriptBuffer::new(stack),
            settings,
        };
        let first_token = decoder.read_token(stack);
        decoder.parse_value(stack, first_token, 1);
        decoder.expect_token(stack, JsonToken::End, "the end");
    });
    1
}

/// Reading a string, number, boolean or null token also pushes its value onto the Lua stack.
#[derive(Clone, Copy, PartialEq)]
enum JsonToken {
    String,
    Scalar(&'static str),
    Punctuation(u8),
    End,
    Invalid(&'static str),
}

impl JsonToken {
    /// Returns the token's name in cjson's error messages.
    fn get_cjson_name(self) -> &'static str {
        match self {
            Self::String => "T_STRING",
            Self::Punctuation(b'{') => "T_OBJ_BEGIN",
            Self::Punctuation(b'}') => "T_OBJ_END",
            Self::Punctuation(b'[') => "T_ARR_BEGIN",
            Self::Punctuation(b']') => "T_ARR_END",
            Self::Punctuation(b':') => "T_COLON",
            Self::Punctuation(_) => "T_COMMA",
            Self::End => "T_END",
            Self::Scalar(name) | Self::Invalid(name) => name,
        }
    }
}

struct JsonDecoder<'j, 'vm> {
    json: &'j [u8],
    offset: usize,
    token_start_offset: usize,
    unescaped_bytes: ScriptBuffer<'vm>,
    settings: JsonSettings,
}

impl JsonDecoder<'_, '_> {
    /// Parses the value that starts with `token`, and leaves it on the stack.
    fn parse_value(&mut self, stack: &mut LuaStack, token: JsonToken, depth: usize) {
        match token {
            JsonToken::String | JsonToken::Scalar(_) => {}
            JsonToken::Punctuation(b'{' | b'[')
                if depth > self.settings.decode_max_depth.min(MAX_NESTING_DEPTH) =>
            {
                stack.raise_error(format_args!(
                    "Found too many nested data structures ({depth}) at character {}",
                    self.offset
                ))
            }
            JsonToken::Punctuation(b'{') => self.parse_members(stack, b'}', depth),
            JsonToken::Punctuation(b'[') => self.parse_members(stack, b']', depth),
            _ => self.raise_unexpected_token(stack, token, "value"),
        }
    }

    fn parse_members(&mut self, stack: &mut LuaStack, closing_delimiter: u8, depth: usize) {
        let table_index = stack.push_table(0, 0);
        let mut token = self.read_token(stack);
        if token == JsonToken::Punctuation(closing_delimiter) {
            return;
        }
        for index in 1.. {
            stack.count_step();
            let expected_description = if closing_delimiter == b']' {
                self.parse_value(stack, token, depth + 1);
                stack.set_item(table_index, index);
                "comma or array end"
            } else {
                if token != JsonToken::String {
                    self.raise_unexpected_token(stack, token, "object key string");
                }
                self.expect_token(stack, JsonToken::Punctuation(b':'), "colon");
                let token = self.read_token(stack);
                self.parse_value(stack, token, depth + 1);
                stack.set_entry(table_index);
                "comma or object end"
            };
            token = match self.read_token(stack) {
                JsonToken::Punctuation(b',') => self.read_token(stack),
                JsonToken::Punctuation(delimiter) if delimiter == closing_delimiter => return,
                unexpected_token => {
                    self.raise_unexpected_token(stack, unexpected_token, expected_description)
                }
            };
        }
    }

    fn expect_token(&mut self, stack: &LuaStack, expected_token: JsonToken, expected_description: &str) {
        let token = self.read_token(stack);
        if token != expected_token {
            self.raise_unexpected_token(stack, token, expected_description);
        }
    }

    fn raise_unexpected_token(
        &self,
        stack: &LuaStack,
        found_token: JsonToken,
        expected_description: &str,
    ) -> ! {
        let found_token = found_token.get_cjson_name();
        let character_number = self.token_start_offset + 1;
        stack.raise_error(format_args!(
            "Expected {expected_description} but found {found_token} at character {character_number}"
        ))
    }

    fn read_token(&mut self, stack: &LuaStack) -> JsonToken {
        self.offset += self.json[self.offset..]
            .iter()
            .take_while(|byte| matches!(byte, b' ' | b'\t' | b'\r' | b'\n'))
            .count();
        self.token_start_offset = self.offset;
        let remaining_input = &self.json[self.offset..];
        match remaining_input.first() {
            None | Some(0) => return JsonToken::End,
            Some(b'"') => return self.read_string(stack),
            Some(&delimiter @ (b'{' | b'}' | b'[' | b']' | b':' | b',')) => {
                self.offset += 1;
                return JsonToken::Punctuation(delimiter);
            }
            Some(_) => {}
        }
        let literal_len = remaining_input
            .iter()
            .take_while(|byte| byte.is_ascii_alphanumeric() || b"+-.".contains(byte))
            .count();
        self.offset += literal_len;
        let (value, token_name) = match &remaining_input[..literal_len] {
            b"true" => (LuaValue::Boolean(true), "T_BOOLEAN"),
            b"false" => (LuaValue::Boolean(false), "T_BOOLEAN"),
            b"null" => (LuaValue::Null, "T_NULL"),
            literal => match self.parse_number(literal) {
                Some(number) => (LuaValue::Number(number), "T_NUMBER"),
                None if matches!(literal, [b'-' | b'0'..=b'9', ..]) => {
                    return JsonToken::Invalid("invalid number");
                }
                None => return JsonToken::Invalid("invalid token"),
            },
        };
        stack.push(value);
        JsonToken::Scalar(token_name)
    }

    /// Parses `literal`. By default cjson accepts C's syntax: hexadecimal, `inf`, `nan`, a plus sign, leading zeros.
    fn parse_number(&self, literal: &[u8]) -> Option<f64> {
        let literal = str::from_utf8(literal).ok().filter(|literal| !literal.starts_with('.'))?;
        let (sign, digits) = literal.strip_prefix('-').map_or((1.0, literal), |digits| (-1.0, digits));
        let is_json =
            matches!(digits.as_bytes(), [b'1'..=b'9', ..] | [b'0'] | [b'0', b'.' | b'e' | b'E', ..]);
        if !is_json && !self.settings.decodes_invalid_numbers {
            return None;
        }
        match digits.strip_prefix("0x").or(digits.strip_prefix("0X")) {
            Some(hex_digits) => u64::from_str_radix(hex_digits, 16).ok().map(|number| sign * number as f64),
            None => literal.parse().ok(),
        }
    }

    fn read_string(&mut self, stack: &LuaStack) -> JsonToken {
        self.offset += 1;
        loop {
            let remaining_input = &self.json[self.offset..];
            let unescaped_length =
                memchr::memchr3(b'"', b'\\', 0, remaining_input).unwrap_or(remaining_input.len());
            let (text, terminator) = remaining_input.split_at(unescaped_length);
            self.offset += unescaped_length;
            if self.unescaped_bytes.is_empty() && terminator.starts_with(b"\"") {
                self.offset += 1;
                stack.push(LuaValue::String(text));
                return JsonToken::String;
            }
            self.unescaped_bytes.append_bytes(text);
            let error_message = match *terminator {
                [b'"', ..] => break,
                [b'\\', b'u', ..] if self.read_unicode_escape().is_some() => continue,
                [b'\\', b'u', ..] => "invalid unicode escape code",
                [b'\\', ref escape_bytes @ ..] => {
                    match ESCAPES.iter().find(|(letter, _)| escape_bytes.first() == Some(letter)) {
                        Some(&(_, byte)) => {
                            self.unescaped_bytes.append_bytes(&[byte]);
                            self.offset += 2;
                            continue;
                        }
                        None => "invalid escape code",
                    }
                }
                _ => "unexpected end of string",
            };
            self.token_start_offset = self.offset;
            return JsonToken::Invalid(error_message);
        }
        self.offset += 1;
        self.unescaped_bytes.push_to_stack(stack);
        JsonToken::String
    }

    /// Reads one `\uXXXX` escape, or two that form a surrogate pair.
    fn read_unicode_escape(&mut self) -> Option<()> {
        let code_units = self.json[self.offset..].as_chunks::<6>().0.iter().map_while(|escape| {
            let digits = escape.strip_prefix(b"\\u").filter(|digits| digits[0] != b'+')?;
            u16::from_str_radix(str::from_utf8(digits).ok()?, 16).ok()
        });
        let character = char::decode_utf16(code_units).next()?.ok()?;
        self.unescaped_bytes.append_bytes(character.encode_utf8(&mut [0; 4]).as_bytes());
        self.offset += 6 * character.len_utf16();
        Some(())
    }
}
