//! Lua 5.1's pattern matching. Lua's own matcher recurses without a limit and cannot be interrupted. This one
//! backtracks through a stack on the heap, and checks the script's limits as it goes.

use arrayvec::ArrayVec;

use crate::script::lua::LuaStack;
use crate::script::memory::ScriptReservation;
use crate::script::to_resp::truncate_at_nul;

const MAX_CAPTURE_COUNT: usize = 32;
/// The limits are checked each time this many bytes of the pattern or the subject have been read.
const CHECK_INTERVAL_BYTES: usize = 16 * 1024;

#[derive(Clone, Copy)]
pub enum Capture {
    /// A `(` at this offset of the subject, whose `)` has not been reached.
    Open(usize),
    Text(usize, usize),
    /// The capture `()` at this offset of the subject.
    Position(usize),
}

/// A quantified item that can match another number of bytes if the rest of the pattern fails.
#[derive(Clone, Copy)]
struct ChoicePoint {
    /// The offsets in the pattern of the item and of its quantifier.
    item_offset: usize,
    quantifier_offset: usize,
    /// The part of the subject that the item currently matches.
    start_offset: usize,
    end_offset: usize,
}

/// The next offsets in the pattern and in the subject.
type Cursor = (usize, usize);

pub struct PatternMatcher<'p, 'vm> {
    pattern: &'p [u8],
    pub subject: &'p [u8],
    pub captures: ArrayVec<Capture, MAX_CAPTURE_COUNT>,
    /// The offsets in the pattern of each capture's `(` and `)`. Backtracking past one undoes it.
    capture_offsets: ArrayVec<(usize, usize), MAX_CAPTURE_COUNT>,
    choice_points: Vec<ChoicePoint>,
    unchecked_bytes: usize,
    _reservation: ScriptReservation<'vm>,
}

impl<'p, 'vm> PatternMatcher<'p, 'vm> {
    pub fn new(stack: &LuaStack<'vm>, pattern: &'p [u8], subject: &'p [u8]) -> Self {
        let pattern = truncate_at_nul(pattern);
        let quantifier_count = pattern.iter().filter(|byte| b"?*+-".contains(byte)).count();
        stack.check_limits();
        let (choice_points, reservation) = stack
            .reserve_memory(quantifier_count * size_of::<ChoicePoint>(), || {
                Vec::with_capacity(quantifier_count)
            });
        Self {
            pattern,
            subject,
            captures: ArrayVec::new(),
            capture_offsets: ArrayVec::new(),
            choice_points,
            unchecked_bytes: 0,
            _reservation: reservation,
        }
    }

    /// Removes a leading `^` from the pattern. Returns true if there was one.
    pub fn strip_anchor(&mut self) -> bool {
        self.pattern.strip_prefix(b"^").map(|pattern| self.pattern = pattern).is_some()
    }

    /// Returns the start and end offsets of the first match that starts at `start_offset` or, unless
    /// `is_anchored`, after it.
    pub fn find_match(
        &mut self,
        stack: &LuaStack,
        mut start_offset: usize,
        is_anchored: bool,
    ) -> Option<(usize, usize)> {
        let first_byte = match *self.pattern {
            _ if is_anchored => None,
            [_, b'?' | b'*' | b'-', ..] => None,
            [byte, ..] if !b"()%.[$".contains(&byte) => Some(byte),
            _ => None,
        };
        while start_offset <= self.subject.len() {
            if let Some(first_byte) = first_byte {
                start_offset += memchr::memchr(first_byte, &self.subject[start_offset..])?;
            }
            if let Some(end_offset) = self.match_at(stack, start_offset) {
                return Some((start_offset, end_offset));
            }
            if is_anchored {
                break;
            }
            start_offset += 1;
        }
        None
    }

    /// Returns the end offset of the match that starts at `start_offset`.
    fn match_at(&mut self, stack: &LuaStack, start_offset: usize) -> Option<usize> {
        self.captures.clear();
        self.capture_offsets.clear();
        self.choice_points.clear();
        let mut cursor = (0, start_offset);
        while cursor.0 < self.pattern.len() {
            self.record_work(stack, 1);
            cursor = self.match_element(stack, cursor).or_else(|| self.backtrack(stack))?;
        }
        Some(cursor.1)
    }

    #[inline]
    fn record_work(&mut self, stack: &LuaStack, read_bytes: usize) {
        self.unchecked_bytes += read_bytes;
        if self.unchecked_bytes > CHECK_INTERVAL_BYTES {
            self.unchecked_bytes = 0;
            stack.check_limits();
        }
    }

    /// Matches one element of the pattern, and returns the cursor after it.
    #[inline]
    fn match_element(&mut self, stack: &LuaStack, (pattern_offset, offset): Cursor) -> Option<Cursor> {
        let (pattern_bytes, subject_bytes) = match self.pattern[pattern_offset..] {
            [b'(', b')', ..] => (2, self.add_capture(stack, pattern_offset, Capture::Position(offset))),
            [b'(', ..] => (1, self.add_capture(stack, pattern_offset, Capture::Open(offset))),
            [b')', ..] => (1, self.close_capture(stack, pattern_offset, offset)),
            [b'$'] => (1, (offset == self.subject.len()).then_some(0)?),
            [b'%', b'b', opening_byte, closing_byte, ..] => {
                (4, self.match_balanced(stack, offset, opening_byte, closing_byte)?)
            }
            [b'%', b'b', ..] => stack.raise_error("unbalanced pattern"),
            [b'%', b'f', b'[', ..] => {
                let set = self.parse_item(stack, pattern_offset + 2);
                let is_in_set = |offset| matches_item(set, self.subject.get(offset).copied().unwrap_or(0));
                (2 + set.len(), (!is_in_set(offset.wrapping_sub(1)) && is_in_set(offset)).then_some(0)?)
            }
            [b'%', b'f', ..] => stack.raise_error("missing '[' after '%f' in pattern"),
            [b'%', digit @ b'0'..=b'9', ..] => (2, self.match_back_reference(stack, offset, digit)?),
            _ => return self.match_quantified_item(stack, (pattern_offset, offset)),
        };
        Some((pattern_offset + pattern_bytes, offset + subject_bytes))
    }

    /// Returns the item at `pattern_offset`: a byte, a class such as `%d`, or a set such as `[a-z]`.
    #[inline]
    fn parse_item(&mut self, stack: &LuaStack, pattern_offset: usize) -> &'p [u8] {
        let pattern = &self.pattern[pattern_offset..];
        let item_len = match pattern {
            [b'%'] => stack.raise_error("malformed pattern (ends with '%')"),
            [b'%', ..] => 2,
            [b'[', ..] => {
                // The first member may be `]`.
                let mut offset = if pattern.get(1) == Some(&b'^') { 2 } else { 1 };
                loop {
                    let Some(&byte) = pattern.get(offset) else {
                        stack.raise_error("malformed pattern (missing ']')")
                    };
                    offset += if byte == b'%' { 2 } else { 1 };
                    if pattern.get(offset) == Some(&b']') {
                        self.record_work(stack, offset);
                        break offset + 1;
                    }
                }
            }
            _ => 1,
        };
        &pattern[..item_len]
    }

    #[inline]
    fn matches_at(&mut self, stack: &LuaStack, item: &[u8], offset: usize) -> bool {
        self.record_work(stack, item.len());
        self.subject.get(offset).is_some_and(|&byte| matches_item(item, byte))
    }

    #[inline]
    fn match_quantified_item(&mut self, stack: &LuaStack, (item_offset, offset): Cursor) -> Option<Cursor> {
        let item = self.parse_item(stack, item_offset);
        let quantifier_offset = item_offset + item.len();
        let (min_count, max_count) = match self.pattern.get(quantifier_offset) {
            Some(b'?') => (0, 1),
            Some(b'*') => (0, usize::MAX),
            Some(b'+') => (1, usize::MAX),
            Some(b'-') => (0, 0),
            _ => return self.matches_at(stack, item, offset).then_some((quantifier_offset, offset + 1)),
        };
        let count = (0..max_count).take_while(|count| self.matches_at(stack, item, offset + count)).count();
        if count < min_count {
            return None;
        }
        let (start_offset, end_offset) = (offset + min_count, offset + count);
        self.choice_points.push(ChoicePoint { item_offset, quantifier_offset, start_offset, end_offset });
        Some((quantifier_offset + 1, end_offset))
    }

    /// Changes the match of the latest item that has an alternative, and returns the cursor after that item.
    fn backtrack(&mut self, stack: &LuaStack) -> Option<Cursor> {
        loop {
            let mut choice = self.choice_points.pop()?;
            if self.pattern[choice.quantifier_offset] == b'-' {
                let item = &self.pattern[choice.item_offset..choice.quantifier_offset];
                if !self.matches_at(stack, item, choice.end_offset) {
                    continue;
                }
                choice.end_offset += 1;
            } else if choice.end_offset > choice.start_offset {
                choice.end_offset -= 1;
            } else {
                continue;
            }
            self.choice_points.push(choice);
            self.undo_captures_after(choice.item_offset);
            return Some((choice.quantifier_offset + 1, choice.end_offset));
        }
    }

    fn undo_captures_after(&mut self, pattern_offset: usize) {
        let capture_count = self.capture_offsets.partition_point(|offsets| offsets.0 < pattern_offset);
        self.captures.truncate(capture_count);
        self.capture_offsets.truncate(capture_count);
        for (capture, &(_, closing_offset)) in self.captures.iter_mut().zip(&self.capture_offsets) {
            if let Capture::Text(start_offset, _) = *capture
                && closing_offset > pattern_offset
            {
                *capture = Capture::Open(start_offset);
            }
        }
    }

    /// Adds `capture`, and returns the number of bytes matched, which is 0.
    fn add_capture(&mut self, stack: &LuaStack, pattern_offset: usize, capture: Capture) -> usize {
        if self.captures.try_push(capture).is_err() {
            stack.raise_error("too many captures");
        }
        self.capture_offsets.push((pattern_offset, pattern_offset));
        0
    }

    /// Ends the innermost open capture at `end_offset`, and returns the number of bytes matched, which is 0.
    fn close_capture(&mut self, stack: &LuaStack, pattern_offset: usize, end_offset: usize) -> usize {
        for (capture, (_, closing_offset)) in self.captures.iter_mut().zip(&mut self.capture_offsets).rev() {
            if let Capture::Open(start_offset) = *capture {
                *capture = Capture::Text(start_offset, end_offset);
                *closing_offset = pattern_offset;
                return 0;
            }
        }
        stack.raise_error("invalid pattern capture")
    }

    /// Matches `%b`, and returns the number of bytes matched.
    fn match_balanced(
        &mut self,
        stack: &LuaStack,
        offset: usize,
        opening_byte: u8,
        closing_byte: u8,
    ) -> Option<usize> {
        let text = self.subject[offset..].strip_prefix(&[opening_byte])?;
        let mut depth = 1_isize;
        let closing_offset = text.iter().position(|&byte| {
            depth += if byte == closing_byte { -1 } else { (byte == opening_byte).into() };
            depth == 0
        });
        self.record_work(stack, closing_offset.unwrap_or(text.len()));
        Some(closing_offset? + 2)
    }

    /// Matches the text of the capture that `digit` names, and returns the number of bytes matched.
    fn match_back_reference(&mut self, stack: &LuaStack, offset: usize, digit: u8) -> Option<usize> {
        match self.captures.get(usize::from(digit.wrapping_sub(b'1'))).copied() {
            Some(Capture::Text(start_offset, end_offset)) => {
                let text = &self.subject[start_offset..end_offset];
                self.record_work(stack, text.len());
                self.subject[offset..].starts_with(text).then_some(text.len())
            }
            Some(Capture::Position(_)) => None,
            Some(Capture::Open(_)) | None => stack.raise_error("invalid capture index"),
        }
    }
}

#[inline]
fn matches_item(item: &[u8], byte: u8) -> bool {
    match *item {
        [b'.'] => true,
        [literal] => literal == byte,
        [b'%', class] => matches_class(class, byte),
        [_, b'^', ref members @ .., _] => !matches_set(members, byte),
        [_, ref members @ .., _] => matches_set(members, byte),
        [] => false,
    }
}

fn matches_set(mut members: &[u8], byte: u8) -> bool {
    loop {
        let is_match;
        (is_match, members) = match *members {
            [] => return false,
            [b'%', class, ref rest @ ..] => (matches_class(class, byte), rest),
            // A range has taken the first half of an escape, so this `%` escapes the closing bracket.
            [b'%'] => return byte == b']',
            [first, b'-', last, ref rest @ ..] => ((first..=last).contains(&byte), rest),
            [literal, ref rest @ ..] => (literal == byte, rest),
        };
        if is_match {
            return true;
        }
    }
}

#[inline]
fn matches_class(class: u8, byte: u8) -> bool {
    let is_member = match class.to_ascii_lowercase() {
        b'a' => byte.is_ascii_alphabetic(),
        b'c' => byte.is_ascii_control(),
        b'd' => byte.is_ascii_digit(),
        b'l' => byte.is_ascii_lowercase(),
        b'p' => byte.is_ascii_punctuation(),
        b's' => matches!(byte, b' ' | b'\t'..=b'\r'),
        b'u' => byte.is_ascii_uppercase(),
        b'w' => byte.is_ascii_alphanumeric(),
        b'x' => byte.is_ascii_hexdigit(),
        b'z' => byte == 0,
        _ => return class == byte,
    };
    is_member == class.is_ascii_lowercase()
}
