//! The string functions that Lua's own versions could run past a script's limits.

mod pattern;

use memchr::{memchr, memmem};

use super::{FunctionTable, return_value};
use crate::script::buffer::ScriptBuffer;
use crate::script::lua::{FormattedNumber, LuaStack, LuaValue, StackIndex};
use crate::script::to_resp::truncate_at_nul;
use pattern::{Capture, PatternMatcher};

pub const FUNCTIONS: FunctionTable = &[
    (c"find", handle_find),
    (c"gmatch", handle_gmatch),
    (c"gsub", |stack| with_matcher(stack, substitute_matches)),
    (c"match", handle_match),
    (c"rep", handle_rep),
];

/// The start and end offsets of a match.
type MatchRange = (usize, usize);

fn handle_rep(stack: &mut LuaStack) -> StackIndex {
    let text = stack.get_string_argument(1);
    let repeat_count = (stack.get_integer_argument(2) as i32).max(0) as usize;
    let total_bytes = text.len().saturating_mul(repeat_count);
    let mut output = ScriptBuffer::with_capacity(stack, total_bytes);
    output.append_bytes(&text[..text.len().min(total_bytes)]);
    output.repeat_contents(total_bytes);
    output.push_to_stack(stack);
    1
}

/// Calls `task` with a matcher for the subject in the first argument and the pattern in the second.
fn with_matcher(
    stack: &mut LuaStack,
    task: impl FnOnce(&mut LuaStack, &mut PatternMatcher) -> StackIndex,
) -> StackIndex {
    stack.with_string_argument(1, |stack, subject| {
        stack.with_string_argument(2, |stack, pattern| {
            let mut matcher = PatternMatcher::new(stack, pattern, subject);
            task(stack, &mut matcher)
        })
    })
}

/// Returns the offset at which `find` or `match` starts in a subject of `subject_len` bytes.
fn get_start_offset(stack: &LuaStack, subject_len: usize) -> usize {
    match stack.get_optional_integer(3).unwrap_or(1) {
        negative_index @ ..0 => subject_len.saturating_sub(negative_index.unsigned_abs() as usize),
        one_based_index => (one_based_index as usize).saturating_sub(1).min(subject_len),
    }
}

fn find_first_match(stack: &LuaStack, matcher: &mut PatternMatcher) -> Option<MatchRange> {
    let is_anchored = matcher.strip_anchor();
    matcher.find_match(stack, get_start_offset(stack, matcher.subject.len()), is_anchored)
}

/// Returns the value of a capture. In a pattern without captures, the first is the whole match.
fn get_capture<'p>(
    stack: &LuaStack,
    matcher: &PatternMatcher<'p, '_>,
    capture_index: usize,
    whole_match: MatchRange,
) -> LuaValue<'p> {
    match matcher.captures.get(capture_index) {
        Some(&Capture::Text(start_offset, end_offset)) => {
            LuaValue::String(&matcher.subject[start_offset..end_offset])
        }
        Some(&Capture::Position(offset)) => LuaValue::Number((offset + 1) as f64),
        Some(Capture::Open(_)) => stack.raise_error("unfinished capture"),
        None if capture_index == 0 => LuaValue::String(&matcher.subject[whole_match.0..whole_match.1]),
        None => stack.raise_error("invalid capture index"),
    }
}

/// Pushes the captures, or the whole match if there are none, and returns their count.
fn push_captures(stack: &LuaStack, matcher: &PatternMatcher, whole_match: MatchRange) -> StackIndex {
    let capture_count = matcher.captures.len().max(1);
    for capture_index in 0..capture_count {
        stack.push(get_capture(stack, matcher, capture_index, whole_match));
    }
    capture_count as StackIndex
}

fn push_match_range(stack: &LuaStack, (start_offset, end_offset): MatchRange) -> StackIndex {
    stack.push(LuaValue::Number((start_offset + 1) as f64));
    stack.push(LuaValue::Number(end_offset as f64));
    2
}

fn handle_find(stack: &mut LuaStack) -> StackIndex {
    let (subject, needle) = (stack.get_string_argument(1), stack.get_string_argument(2));
    if stack.is_truthy(4) || !truncate_at_nul(needle).iter().any(|byte| b"^$*+?.([%-".contains(byte)) {
        stack.check_limits();
        let start_offset = get_start_offset(stack, subject.len());
        return match memmem::find(&subject[start_offset..], needle).map(|offset| start_offset + offset) {
            Some(match_offset) => push_match_range(stack, (match_offset, match_offset + needle.len())),
            None => return_value(stack, LuaValue::Nil),
        };
    }
    with_matcher(stack, |stack, matcher| match find_first_match(stack, matcher) {
        Some(range) if matcher.captures.is_empty() => push_match_range(stack, range),
        Some(range) => push_match_range(stack, range) + push_captures(stack, matcher, range),
        None => return_value(stack, LuaValue::Nil),
    })
}

fn handle_match(stack: &mut LuaStack) -> StackIndex {
    with_matcher(stack, |stack, matcher| match find_first_match(stack, matcher) {
        Some(range) => push_captures(stack, matcher, range),
        None => return_value(stack, LuaValue::Nil),
    })
}

/// Implements `string.gmatch`. The iterator's upvalues are the subject, the pattern and the next offset.
fn handle_gmatch(stack: &mut LuaStack) -> StackIndex {
    stack.get_string_argument(1);
    stack.get_string_argument(2);
    stack.truncate(2);
    stack.push(LuaValue::Number(0.0));
    stack.push_native_closure(push_next_match, 3);
    1
}

fn push_next_match(stack: &mut LuaStack) -> StackIndex {
    stack.truncate(0);
    for upvalue_number in 1..=3 {
        stack.push_upvalue(upvalue_number);
    }
    with_matcher(stack, |stack, matcher| {
        let Some(range) = matcher.find_match(stack, stack.get_number_argument(3) as usize, false) else {
            return 0;
        };
        stack.push(LuaValue::Number(range.1.max(range.0 + 1) as f64));
        stack.set_upvalue(3);
        push_captures(stack, matcher, range)
    })
}

/// Implements `string.gsub`.
fn substitute_matches(stack: &mut LuaStack, matcher: &mut PatternMatcher) -> StackIndex {
    let max_match_count = stack.get_optional_integer(4).map_or(i32::MAX, |count| count as i32);
    if !matches!(stack.get_type_name(3), "string" | "number" | "table" | "function") {
        stack.raise_argument_error(3, "string/function/table expected");
    }
    let is_anchored = matcher.strip_anchor();
    let mut match_count = 0;
    let mut write_output = |stack: &mut LuaStack, output: &mut ScriptBuffer| {
        let (mut copied_offset, mut search_offset) = (0, 0);
        match_count = 0;
        while match_count < max_match_count
            && !(is_anchored && match_count > 0)
            && let Some(range) = matcher.find_match(stack, search_offset, is_anchored)
        {
            output.append_bytes(&matcher.subject[copied_offset..range.0]);
            write_replacement(stack, matcher, range, output);
            (copied_offset, search_offset) = (range.1, range.1.max(range.0 + 1));
            match_count += 1;
        }
        output.append_bytes(&matcher.subject[copied_offset..]);
    };
    if stack.to_bytes(3).is_some() {
        ScriptBuffer::push_string(stack, write_output);
    } else {
        // A function or a metamethod may have side effects, so it cannot run twice.
        let mut output = ScriptBuffer::new(stack);
        write_output(stack, &mut output);
        output.push_to_stack(stack);
    }
    stack.push(LuaValue::Number(match_count.into()));
    2
}

/// Appends the replacement for the match at `range`, as the third argument specifies.
fn write_replacement(
    stack: &mut LuaStack,
    matcher: &PatternMatcher,
    range: MatchRange,
    output: &mut ScriptBuffer,
) {
    stack.check_limits();
    let matched_text = &matcher.subject[range.0..range.1];
    let result_index = stack.get_top() + 1;
    match stack.get(3) {
        LuaValue::String(template) => return write_template(stack, matcher, range, template, output),
        LuaValue::Table => {
            stack.push(get_capture(stack, matcher, 0, range));
            stack.look_up_key_with_metamethod(3);
        }
        _ => {
            stack.push_copy(3);
            push_captures(stack, matcher, range);
            stack.call_function(result_index);
        }
    }
    match stack.to_bytes(result_index) {
        Some(replacement) => output.append_bytes(replacement),
        None if !stack.is_truthy(result_index) => output.append_bytes(matched_text),
        None => stack
            .raise_error(format_args!("invalid replacement value (a {})", stack.get_type_name(result_index))),
    }
    stack.pop();
}

/// Appends `template`, in which `%0` is the match at `range`, `%1` to `%9` are its captures, and `%` escapes any other byte.
fn write_template(
    stack: &LuaStack,
    matcher: &PatternMatcher,
    range: MatchRange,
    mut template: &[u8],
    output: &mut ScriptBuffer,
) {
    while let Some(escape_offset) = memchr(b'%', template) {
        output.append_bytes(&template[..escape_offset]);
        // Lua reads the string's terminating NUL after a final `%`.
        match template.get(escape_offset + 1).copied().unwrap_or(0) {
            b'0' => output.append_bytes(&matcher.subject[range.0..range.1]),
            digit @ b'1'..=b'9' => match get_capture(stack, matcher, usize::from(digit - b'1'), range) {
                LuaValue::String(text) => output.append_bytes(text),
                LuaValue::Number(position) => {
                    output.append_bytes(&FormattedNumber::new(position, FormattedNumber::MAX_PRECISION))
                }
                _ => unreachable!("a capture is a string or a position"),
            },
            byte => output.append_bytes(&[byte]),
        }
        template = template.get(escape_offset + 2..).unwrap_or_default();
    }
    output.append_bytes(template);
}
