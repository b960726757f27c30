//! An incremental, zero-copy parser for RESP requests.
//!
//! Requests are flat arrays of strings, so parsing is not recursive. A request that spans several reads is scanned
//! once incrementally and once more when it is complete, so the cost stays linear.

use std::ops::Range;

use super::args::{Args, ArgumentSpan};
use super::inline::split_arguments;
use crate::memory::{KIB, MIB};

/// The protocol's maximum argument length, which is also the maximum string length.
pub const MAX_BULK_BYTES: usize = 512 * MIB;
const MAX_REQUEST_BYTES: usize = 1024 * MIB;
const MAX_ARGUMENTS: usize = i32::MAX as usize;
const MAX_INLINE_BYTES: usize = 64 * KIB;
/// The worst-case execution memory per argument: its span, in a vector that has just doubled, and a hashed key.
const WORKING_BYTES_PER_ARGUMENT: usize = 40;
const MIN_ARGUMENT_BYTES: usize = b"$0\r\n\r\n".len();
/// The name of the one common command whose large value is followed by options.
const SET_ARGUMENT: &[u8] = b"$3\r\nSET\r\n";
const MAX_DIGITS: usize = 18;
const MAX_ARGUMENTS_BEFORE_AUTH: usize = 10;
const MAX_BULK_BYTES_BEFORE_AUTH: usize = 16 * KIB;

/// A framing error. The connection is closed after it is reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[repr(align(8))] // As wide as the lengths that share its `Result`, which then stays in registers.
pub enum ProtocolError {
    #[error("invalid multibulk length")]
    ArgumentCount,
    #[error("invalid bulk length")]
    BulkLength,
    #[error("unauthenticated multibulk length")]
    ArgumentCountBeforeAuth,
    #[error("unauthenticated bulk length")]
    BulkLengthBeforeAuth,
    #[error("expected '$', got '{}'", .0.escape_ascii())]
    NotBulk(u8),
    #[error("expected CRLF after a bulk string")]
    Unterminated,
    #[error("too big inline request")]
    InlineTooLong,
    #[error("unbalanced quotes in request")]
    UnbalancedQuotes,
}

#[derive(Clone, Copy, Debug)]
pub struct RequestLimits {
    /// A request that needs more memory than this is skipped, and the connection stays open.
    pub max_request_bytes: usize,
    pub is_authenticated: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ParseOutcome {
    /// A request was added to the batch. It ends at this offset.
    Request(usize),
    /// The input up to this offset contains no request to execute.
    Skipped(usize),
    /// The request exceeds `max_request_bytes`. Subsequent calls skip its remaining bytes.
    TooLarge,
    Incomplete,
}

/// Complete requests to be executed together.
#[derive(Debug, Default)]
pub struct RequestBatch {
    requests: Vec<ParsedRequest>,
    spans: Vec<ArgumentSpan>,
    /// The arguments of inline requests, which are copied because unquoting modifies them.
    unquoted_bytes: Vec<u8>,
}

#[derive(Debug)]
struct ParsedRequest {
    /// The offset that `spans` are relative to, in the input or, for an inline request, in `unquoted_bytes`.
    base_offset: usize,
    is_inline: bool,
    span_range: Range<usize>,
}

impl RequestBatch {
    pub fn len(&self) -> usize {
        self.requests.len()
    }

    pub fn is_empty(&self) -> bool {
        self.requests.is_empty()
    }

    pub fn count_arguments(&self) -> usize {
        self.spans.len()
    }

    #[inline]
    pub fn get_args<'a>(&'a self, index: usize, input: &'a [u8]) -> Args<'a> {
        let request = &self.requests[index];
        let bytes = if request.is_inline { &self.unquoted_bytes } else { input };
        Args { bytes: &bytes[request.base_offset..], spans: &self.spans[request.span_range.clone()] }
    }

    pub fn clear(&mut self) {
        self.requests.clear();
        self.unquoted_bytes.clear();
        self.spans.clear();
        self.spans.shrink_to(8 * KIB);
    }
}

/// The parsing progress of a client's incomplete request.
#[derive(Clone, Copy, Debug, Default)]
pub struct RequestParser {
    state: ParserState,
}

#[derive(Clone, Copy, Debug, Default)]
enum ParserState {
    #[default]
    Idle,
    /// The first `scanned_bytes` contain no newline.
    Inline { scanned_bytes: usize },
    /// The `remaining_arguments` start at `offset`. The next one is complete at `required_bytes` (0 if unknown).
    Array { argument_count: usize, remaining_arguments: usize, offset: usize, required_bytes: usize },
    /// Discarding `remaining_bytes`, and then `remaining_arguments` more arguments.
    Skipping { remaining_bytes: usize, remaining_arguments: usize },
}

impl RequestParser {
    /// Parses the request at `input[start_offset]` into `batch`. After [`ParseOutcome::Incomplete`], call again
    /// with the same request at `start_offset` and more bytes after it.
    #[inline]
    pub fn parse_request(
        &mut self,
        input: &[u8],
        start_offset: usize,
        limits: RequestLimits,
        batch: &mut RequestBatch,
    ) -> Result<ParseOutcome, ProtocolError> {
        let request = &input[start_offset..];
        match (self.state, request.first()) {
            (_, None) => Ok(ParseOutcome::Incomplete),
            (ParserState::Idle, Some(b'*')) => self.parse_array(request, start_offset, limits, batch),
            (ParserState::Idle, _) => self.parse_inline_request(request, start_offset, 0, batch),
            (ParserState::Inline { scanned_bytes }, _) => {
                self.parse_inline_request(request, start_offset, scanned_bytes, batch)
            }
            (ParserState::Array { argument_count, remaining_arguments, offset, .. }, _) => {
                match self.parse_arguments(
                    request,
                    offset,
                    argument_count,
                    remaining_arguments,
                    limits,
                    |_| {},
                )? {
                    ParseOutcome::Request(_) => self.parse_array(request, start_offset, limits, batch),
                    result => Ok(result),
                }
            }
            (ParserState::Skipping { remaining_bytes, remaining_arguments }, _) => {
                self.skip_request(request, start_offset, remaining_bytes, remaining_arguments)
            }
        }
    }

    /// Returns the known minimum length of the incomplete request, or 0 if it is unknown.
    pub fn get_expected_bytes(&self) -> usize {
        match self.state {
            ParserState::Array { required_bytes, .. } => required_bytes,
            _ => 0,
        }
    }

    /// Returns true if the incomplete `request` ends with its current argument, or with a few short options after it.
    pub fn is_in_last_value(&self, request: &[u8]) -> bool {
        let ParserState::Array { argument_count, remaining_arguments, .. } = self.state else { return false };
        let is_set_command = memchr::memchr(b'$', request)
            .and_then(|offset| request.get(offset..offset + SET_ARGUMENT.len()))
            .is_some_and(|first_argument| first_argument.eq_ignore_ascii_case(SET_ARGUMENT));
        remaining_arguments == 1 || (is_set_command && argument_count - remaining_arguments == 2)
    }

    /// Estimates the execution memory of the incomplete request, excluding its input of at most `input_bytes`.
    pub fn estimate_working_bytes(&self, input_bytes: usize) -> usize {
        match self.state {
            ParserState::Array { argument_count, .. } => {
                argument_count.min(input_bytes / MIN_ARGUMENT_BYTES) * WORKING_BYTES_PER_ARGUMENT
            }
            _ => 0,
        }
    }

    #[inline]
    fn parse_array(
        &mut self,
        request: &[u8],
        start_offset: usize,
        limits: RequestLimits,
        batch: &mut RequestBatch,
    ) -> Result<ParseOutcome, ProtocolError> {
        let is_negative = request.get(1) == Some(&b'-');
        let Some((argument_count, offset)) =
            read_length(request, 1 + usize::from(is_negative), ProtocolError::ArgumentCount)?
        else {
            return Ok(ParseOutcome::Incomplete);
        };
        match argument_count {
            _ if is_negative || argument_count == 0 => {
                return Ok(ParseOutcome::Skipped(start_offset + offset));
            }
            ..=MAX_ARGUMENTS_BEFORE_AUTH => {}
            _ if argument_count > MAX_ARGUMENTS => return Err(ProtocolError::ArgumentCount),
            _ if !limits.is_authenticated => return Err(ProtocolError::ArgumentCountBeforeAuth),
            _ => {}
        }
        let first_span_index = batch.spans.len();
        let result = self.parse_arguments(request, offset, argument_count, argument_count, limits, |span| {
            batch.spans.push(span)
        });
        let Ok(ParseOutcome::Request(request_bytes)) = result else {
            batch.spans.truncate(first_span_index);
            return result;
        };
        batch.requests.push(ParsedRequest {
            base_offset: start_offset,
            is_inline: false,
            span_range: first_span_index..batch.spans.len(),
        });
        Ok(ParseOutcome::Request(start_offset + request_bytes))
    }

    #[inline]
    fn parse_arguments(
        &mut self,
        request: &[u8],
        mut offset: usize,
        argument_count: usize,
        mut remaining_arguments: usize,
        limits: RequestLimits,
        mut on_argument: impl FnMut(ArgumentSpan),
    ) -> Result<ParseOutcome, ProtocolError> {
        let max_input_bytes = limits
            .max_request_bytes
            .min(MAX_REQUEST_BYTES)
            .saturating_sub(argument_count * WORKING_BYTES_PER_ARGUMENT);
        while remaining_arguments > 0 {
            let Some((bulk_bytes, body_offset)) = read_bulk_header(request, offset)? else {
                // The limit was lowered after the previous argument had been accepted.
                if offset > max_input_bytes && remaining_arguments < argument_count {
                    self.state = ParserState::Skipping { remaining_bytes: offset, remaining_arguments };
                    return Ok(ParseOutcome::TooLarge);
                }
                self.state =
                    ParserState::Array { argument_count, remaining_arguments, offset, required_bytes: 0 };
                return Ok(ParseOutcome::Incomplete);
            };
            if bulk_bytes > MAX_BULK_BYTES_BEFORE_AUTH && !limits.is_authenticated {
                return Err(ProtocolError::BulkLengthBeforeAuth);
            }
            let next_offset = body_offset + bulk_bytes + 2;
            if next_offset > max_input_bytes {
                self.state = ParserState::Skipping {
                    remaining_bytes: next_offset,
                    remaining_arguments: remaining_arguments - 1,
                };
                return Ok(ParseOutcome::TooLarge);
            }
            match request.get(next_offset - 2..next_offset) {
                Some(b"\r\n") => on_argument(ArgumentSpan::new(body_offset, body_offset + bulk_bytes)),
                Some(_) => return Err(ProtocolError::Unterminated),
                None => {
                    self.state = ParserState::Array {
                        argument_count,
                        remaining_arguments,
                        offset,
                        required_bytes: next_offset,
                    };
                    return Ok(ParseOutcome::Incomplete);
                }
            }
            offset = next_offset;
            remaining_arguments -= 1;
        }
        self.state = ParserState::Idle;
        Ok(ParseOutcome::Request(offset))
    }

    #[cold]
    fn parse_inline_request(
        &mut self,
        request: &[u8],
        start_offset: usize,
        scanned_bytes: usize,
        batch: &mut RequestBatch,
    ) -> Result<ParseOutcome, ProtocolError> {
        let scan_window = &request[..request.len().min(MAX_INLINE_BYTES)];
        let Some(newline_offset) = memchr::memchr(b'\n', &scan_window[scanned_bytes..]) else {
            self.state = ParserState::Inline { scanned_bytes: scan_window.len() };
            return if scan_window.len() < MAX_INLINE_BYTES {
                Ok(ParseOutcome::Incomplete)
            } else {
                Err(ProtocolError::InlineTooLong)
            };
        };
        self.state = ParserState::Idle;
        let line = &request[..=scanned_bytes + newline_offset];
        let arguments = split_arguments(line).ok_or(ProtocolError::UnbalancedQuotes)?;
        if arguments.spans.is_empty() {
            return Ok(ParseOutcome::Skipped(start_offset + line.len()));
        }
        let span_range = batch.spans.len()..batch.spans.len() + arguments.spans.len();
        batch.requests.push(ParsedRequest {
            base_offset: batch.unquoted_bytes.len(),
            is_inline: true,
            span_range,
        });
        batch.spans.extend(arguments.spans);
        batch.unquoted_bytes.extend(arguments.bytes);
        Ok(ParseOutcome::Request(start_offset + line.len()))
    }

    #[cold]
    fn skip_request(
        &mut self,
        remaining_input: &[u8],
        start_offset: usize,
        remaining_bytes: usize,
        remaining_arguments: usize,
    ) -> Result<ParseOutcome, ProtocolError> {
        let (remaining_bytes, remaining_arguments) = match remaining_bytes {
            0 => match read_bulk_header(remaining_input, 0)? {
                Some((bulk_bytes, body_offset)) => (body_offset + bulk_bytes + 2, remaining_arguments - 1),
                None => return Ok(ParseOutcome::Incomplete),
            },
            _ => (remaining_bytes, remaining_arguments),
        };
        let skipped_bytes = remaining_bytes.min(remaining_input.len());
        self.state = match (remaining_bytes - skipped_bytes, remaining_arguments) {
            (0, 0) => ParserState::Idle,
            (remaining_bytes, remaining_arguments) => {
                ParserState::Skipping { remaining_bytes, remaining_arguments }
            }
        };
        Ok(ParseOutcome::Skipped(start_offset + skipped_bytes))
    }
}

/// Parses `$length\r\n` at `offset`. Returns the length and the next offset, or `None` if the input is incomplete.
#[inline(always)]
fn read_bulk_header(request: &[u8], offset: usize) -> Result<Option<(usize, usize)>, ProtocolError> {
    match request.get(offset) {
        None => Ok(None),
        Some(b'$') => match read_length(request, offset + 1, ProtocolError::BulkLength)? {
            Some((bulk_bytes, _)) if bulk_bytes > MAX_BULK_BYTES => Err(ProtocolError::BulkLength),
            header => Ok(header),
        },
        Some(&other) => Err(ProtocolError::NotBulk(other)),
    }
}

/// Parses digits and CRLF at `offset`. Returns the number and the next offset, `None` if the input is incomplete,
/// or `error` if it is malformed.
#[inline(always)]
fn read_length(
    request: &[u8],
    offset: usize,
    error: ProtocolError,
) -> Result<Option<(usize, usize)>, ProtocolError> {
    let parse_digit = |byte: u8| usize::from(byte - b'0');
    let rest = &request[offset..];
    match *rest {
        [ones @ b'0'..=b'9', b'\r', b'\n', ..] => return Ok(Some((parse_digit(ones), offset + 3))),
        [tens @ b'1'..=b'9', ones @ b'0'..=b'9', b'\r', b'\n', ..] => {
            return Ok(Some((parse_digit(tens) * 10 + parse_digit(ones), offset + 4)));
        }
        _ => {}
    }
    let digit_count = rest.iter().take(MAX_DIGITS).take_while(|byte| byte.is_ascii_digit()).count();
    match rest[digit_count..] {
        [] | [b'\r'] => Ok(None),
        [b'\r', b'\n', ..] if digit_count > 0 && rest[0] != b'0' => {
            let number = rest[..digit_count].iter().fold(0, |number, &byte| number * 10 + parse_digit(byte));
            Ok(Some((number, offset + digit_count + 2)))
        }
        _ => Err(error),
    }
}

#[cfg(test)]
mod tests;
