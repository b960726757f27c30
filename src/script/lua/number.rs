//! Converts numbers as Lua 5.1 does: to text with C's `%.14g`, and to integers with a C cast.

use std::fmt::NumBuffer;
use std::ops::Deref;

use crate::sys::printf::format_general_float;

/// The size of the buffer that Lua passes to [`format_number`].
const BUFFER_BYTES: usize = 32;

pub struct FormattedNumber {
    bytes: [u8; BUFFER_BYTES],
    text_len: usize,
}

impl FormattedNumber {
    pub const MAX_PRECISION: u8 = 14;

    /// Formats `number` with at most `precision` significant digits, capped at [`Self::MAX_PRECISION`].
    pub fn new(number: f64, precision: u8) -> Self {
        let precision = precision.min(Self::MAX_PRECISION);
        let mut bytes = [0; BUFFER_BYTES];
        let integer = number as i64;
        let is_exact = (integer as f64).to_bits() == number.to_bits();
        let text_len = if is_exact && integer.unsigned_abs() < 10_u64.pow(precision.into()) {
            let mut digits = NumBuffer::new();
            let digits = integer.format_into(&mut digits).as_bytes();
            bytes[..digits.len()].copy_from_slice(digits);
            digits.len()
        } else {
            format_general_float(&mut bytes, number, precision)
        };
        Self { bytes, text_len }
    }
}

impl Deref for FormattedNumber {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.bytes[..self.text_len]
    }
}

/// Writes `number` to `buffer` as a C string. Lua calls this for each conversion of a number to text.
// SAFETY: the name is unique, and `config.h` declares the same signature.
#[unsafe(export_name = "larder_lua_format_number")]
unsafe extern "C" fn format_number(buffer: *mut [u8; BUFFER_BYTES], number: f64) {
    // SAFETY: Lua passes `BUFFER_BYTES` writable bytes. The text is shorter, and zeroes follow it.
    unsafe { buffer.write(FormattedNumber::new(number, FormattedNumber::MAX_PRECISION).bytes) }
}

/// Truncates `number`. NaN and out-of-range values become `i64::MIN`, as in Redis on x86.
pub fn truncate_to_i64(number: f64) -> i64 {
    if number < i64::MAX as f64 { number as i64 } else { i64::MIN }
}
