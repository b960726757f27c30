//! The C library's float formatting.
#![allow(unsafe_code)]

use std::ffi::c_int;

/// Writes `number` to `buffer` as `%.{precision}g`, and returns the length. Panics if `buffer` is too short.
pub fn format_general_float(buffer: &mut [u8], number: f64, precision: u8) -> usize {
    let format = c"%.*g".as_ptr();
    // SAFETY: the arguments match `format`, and the call writes at most `buffer.len()` bytes.
    let written_len = unsafe {
        libc::snprintf(buffer.as_mut_ptr().cast(), buffer.len(), format, c_int::from(precision), number)
    } as usize;
    assert!(written_len < buffer.len(), "{number} does not fit in {} bytes", buffer.len());
    written_len
}
