//! Encodes typed replies in the client's protocol version, RESP2 or RESP3.

use std::fmt::{Display, NumBuffer};
use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use super::output::{OutputBuffer, StreamedValue};
use crate::memory::MemoryBudget;
use crate::util::number::format_double;

/// A type byte, a 64-bit number and CRLF.
const MAX_HEADER_BYTES: usize = 23;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum RespVersion {
    #[default]
    Resp2 = 2,
    Resp3 = 3,
}

/// A RESP encoder over an [`OutputBuffer`]. An aggregate is written as a header followed by its elements.
pub struct ReplyWriter {
    pub protocol: RespVersion,
    output: OutputBuffer,
}

impl ReplyWriter {
    pub fn new(budget: &Arc<MemoryBudget>, protocol: RespVersion) -> Self {
        Self { protocol, output: OutputBuffer::new(budget) }
    }

    #[inline]
    pub fn is_resp3(&self) -> bool {
        self.protocol == RespVersion::Resp3
    }

    #[inline]
    pub fn write_ok(&mut self) {
        self.write_raw_bytes(b"+OK\r\n");
    }

    pub fn write_status(&mut self, text: impl AsRef<[u8]>) {
        self.write_line(b'+', text.as_ref());
    }

    /// Writes an error reply. `text` must start with the error code, such as `ERR`.
    pub fn write_error(&mut self, text: impl AsRef<[u8]>) {
        self.write_line(b'-', text.as_ref());
    }

    #[inline]
    pub fn write_integer(&mut self, number: i64) {
        match usize::try_from(number) {
            Ok(number) => self.write_header(b':', number),
            Err(_) => self.write_line(b':', number.format_into(&mut NumBuffer::new()).as_bytes()),
        }
    }

    #[inline]
    pub fn write_count(&mut self, count: usize) {
        self.write_header(b':', count);
    }

    /// Writes `flag` as the integer 1 or 0, in both protocol versions.
    #[inline]
    pub fn write_flag(&mut self, flag: bool) {
        self.write_count(flag.into());
    }

    pub fn write_boolean(&mut self, value: bool) {
        if self.is_resp3() {
            self.write_line(b'#', if value { b"t" } else { b"f" })
        } else {
            self.write_flag(value)
        }
    }

    pub fn write_double(&mut self, number: f64) {
        self.write_double_text(&format_double(number));
    }

    pub fn write_double_text(&mut self, text: &str) {
        self.write_line_or_bulk(b',', text.as_bytes());
    }

    pub fn write_big_number(&mut self, digits: &[u8]) {
        self.write_line_or_bulk(b'(', digits);
    }

    #[inline]
    pub fn write_bulk(&mut self, bytes: impl AsRef<[u8]>) {
        let bytes = bytes.as_ref();
        if let Some(tail) = self.output.reserve_tail(MAX_HEADER_BYTES + bytes.len() + 2) {
            append_header(tail, b'$', bytes.len());
            tail.extend_from_slice(bytes);
            tail.extend_from_slice(b"\r\n");
        }
    }

    #[inline]
    pub fn write_bulk_or_null(&mut self, bytes: Option<impl AsRef<[u8]>>) {
        match bytes {
            Some(bytes) => self.write_bulk(bytes),
            None => self.write_null(),
        }
    }

    pub fn write_formatted_bulk(&mut self, value: impl Display) {
        self.write_bulk(value.to_string());
    }

    /// Writes a bulk string whose slices are produced lazily as they are sent.
    pub fn write_streamed_bulk(&mut self, value: StreamedValue) {
        self.write_header(b'$', value.total_bytes);
        self.write_streamed_value(value);
        self.write_raw_bytes(b"\r\n");
    }

    /// Writes a RESP3 verbatim string, or a bulk string in RESP2. `format` is `txt` for plain text.
    pub fn write_verbatim_string(&mut self, format: &[u8; 3], text: impl AsRef<[u8]>) {
        let text = text.as_ref();
        if !self.is_resp3() {
            return self.write_bulk(text);
        }
        self.write_header(b'=', text.len() + 4);
        for part in [format, &b":"[..], text, b"\r\n"] {
            self.write_raw_bytes(part);
        }
    }

    #[inline]
    pub fn write_null(&mut self) {
        if self.is_resp3() { self.write_raw_bytes(b"_\r\n") } else { self.write_raw_bytes(b"$-1\r\n") }
    }

    pub fn write_null_array(&mut self) {
        if self.is_resp3() { self.write_raw_bytes(b"_\r\n") } else { self.write_raw_bytes(b"*-1\r\n") }
    }

    #[inline]
    pub fn write_array_header(&mut self, element_count: usize) {
        self.write_header(b'*', element_count);
    }

    /// Writes `items` as an array of bulk strings.
    pub fn write_bulk_array(
        &mut self,
        items: impl IntoIterator<Item: AsRef<[u8]>, IntoIter: ExactSizeIterator>,
    ) {
        let items = items.into_iter();
        self.write_array_header(items.len());
        for item in items {
            self.write_bulk(item);
        }
    }

    pub fn write_map_header(&mut self, pair_count: usize) {
        if self.is_resp3() {
            self.write_header(b'%', pair_count)
        } else {
            self.write_array_header(2 * pair_count)
        }
    }

    pub fn write_set_header(&mut self, element_count: usize) {
        self.write_header(if self.is_resp3() { b'~' } else { b'*' }, element_count);
    }

    /// Writes the header of an out-of-band push message, which is an array in RESP2.
    pub fn write_push_header(&mut self, element_count: usize) {
        self.write_header(if self.is_resp3() { b'>' } else { b'*' }, element_count);
    }

    #[inline]
    fn write_header(&mut self, type_byte: u8, number: usize) {
        if let Some(tail) = self.output.reserve_tail(MAX_HEADER_BYTES) {
            append_header(tail, type_byte, number);
        }
    }

    fn write_line_or_bulk(&mut self, type_byte: u8, text: &[u8]) {
        if self.is_resp3() { self.write_line(type_byte, text) } else { self.write_bulk(text) }
    }

    /// Writes `text` with CR and LF replaced by spaces, so that user input cannot inject another reply.
    fn write_line(&mut self, type_byte: u8, text: &[u8]) {
        if let Some(tail) = self.output.reserve_tail(text.len() + 3) {
            tail.push(type_byte);
            tail.extend(text.iter().map(|&byte| if matches!(byte, b'\r' | b'\n') { b' ' } else { byte }));
            tail.extend_from_slice(b"\r\n");
        }
    }
}

/// Appends `type_byte`, `number` and CRLF. Numbers below 1000 use fixed-size arrays, which avoids a `memcpy` call.
#[inline(always)]
fn append_header(tail: &mut Vec<u8>, type_byte: u8, number: usize) {
    let get_digit = |divisor: usize| b'0' + (number / divisor % 10) as u8;
    match number {
        0..10 => tail.extend_from_slice(&[type_byte, get_digit(1), b'\r', b'\n']),
        10..100 => tail.extend_from_slice(&[type_byte, get_digit(10), get_digit(1), b'\r', b'\n']),
        100..1000 => {
            tail.extend_from_slice(&[type_byte, get_digit(100), get_digit(10), get_digit(1), b'\r', b'\n'])
        }
        _ => {
            tail.push(type_byte);
            tail.extend_from_slice(number.format_into(&mut NumBuffer::new()).as_bytes());
            tail.extend_from_slice(b"\r\n");
        }
    }
}

impl Deref for ReplyWriter {
    type Target = OutputBuffer;

    fn deref(&self) -> &OutputBuffer {
        &self.output
    }
}

impl DerefMut for ReplyWriter {
    fn deref_mut(&mut self) -> &mut OutputBuffer {
        &mut self.output
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn render_reply(protocol: RespVersion, write_reply: impl Fn(&mut ReplyWriter)) -> String {
        let mut reply = ReplyWriter::new(&MemoryBudget::new(1 << 30), protocol);
        let mut bytes = Vec::new();
        write_reply(&mut reply);
        reply.drain_into_vec(&mut bytes).unwrap();
        String::from_utf8(bytes).unwrap()
    }

    #[test]
    fn integers_of_every_width_are_exact() {
        for number in [0, 9, 10, 99, 100, 999, 1000, -1, 999_999_999_999_999, i64::MAX, i64::MIN] {
            assert_eq!(
                render_reply(RespVersion::Resp2, |reply| reply.write_integer(number)),
                format!(":{number}\r\n")
            );
        }
    }

    #[test]
    fn resp3_types_fall_back_in_resp2() {
        let write_reply = |reply: &mut ReplyWriter| {
            reply.write_map_header(1);
            reply.write_double(1.5);
            reply.write_null();
            reply.write_verbatim_string(b"txt", "hi");
        };
        assert_eq!(render_reply(RespVersion::Resp2, write_reply), "*2\r\n$3\r\n1.5\r\n$-1\r\n$2\r\nhi\r\n");
        assert_eq!(render_reply(RespVersion::Resp3, write_reply), "%1\r\n,1.5\r\n_\r\n=6\r\ntxt:hi\r\n");
    }

    #[test]
    fn line_breaks_in_error_text_become_spaces() {
        assert_eq!(
            render_reply(RespVersion::Resp2, |reply| reply.write_error("ERR a\r\n+OK")),
            "-ERR a  +OK\r\n"
        );
    }
}
