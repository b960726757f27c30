//! Redis-compatible parsing and formatting of numbers.

use std::fmt::NumBuffer;
use std::ops::Deref;

use arrayvec::ArrayString;
use rustc_apfloat::ieee::{Double, X87DoubleExtended};
use rustc_apfloat::{Float, Round, Status};

/// C's `long double` on x86.
pub type LongDouble = X87DoubleExtended;

/// The number of bytes above which a float's text is rejected, which also bounds the parsing time.
const MAX_FLOAT_TEXT_BYTES: usize = 5 * 1024 - 1;

/// Parses an integer in canonical form: no `+`, spaces, leading zeros or `-0`.
#[inline]
pub fn parse_integer(text: &[u8]) -> Option<i64> {
    match text {
        [b'0'] => Some(0),
        [b'-', digits @ ..] => 0i64.checked_sub_unsigned(parse_magnitude(digits)?),
        digits => parse_magnitude(digits)?.try_into().ok(),
    }
}

#[inline]
fn parse_magnitude(digits: &[u8]) -> Option<u64> {
    // Nineteen digits cannot overflow.
    if digits.len() > 19 || *digits.first()? == b'0' {
        return None;
    }
    digits.iter().try_fold(0, |sum, byte| byte.is_ascii_digit().then(|| sum * 10 + u64::from(byte - b'0')))
}

/// Parses a float like C's `strtod`, including infinities and hexadecimal. Rejects NaN, spaces, and numbers
/// that overflow or underflow a double.
pub fn parse_float(text: &[u8]) -> Option<f64> {
    if let Some(integer) = parse_integer(text) {
        return Some(integer as f64);
    }
    match str::from_utf8(text).ok()?.parse::<f64>() {
        Ok(value) if value.is_normal() => Some(value),
        _ => parse_exact_float::<Double>(text).map(|value| f64::from_bits(value.to_bits() as u64)),
    }
}

/// Parses a float for the arguments where Redis does not check `strtod`'s result: empty `text` is zero, leading
/// spaces are allowed, and an out-of-range number becomes infinity or zero.
pub fn parse_lenient_float(text: &[u8]) -> Option<f64> {
    let trimmed_text = text.trim_ascii_start();
    let parse_out_of_range =
        || str::from_utf8(trimmed_text).ok()?.parse().ok().filter(|value: &f64| !value.is_nan());
    if text.is_empty() { Some(0.0) } else { parse_float(trimmed_text).or_else(parse_out_of_range) }
}

/// Parses `text` on the slow path, which supports every notation and rejects overflow and underflow.
pub fn parse_exact_float<F: Float>(text: &[u8]) -> Option<F> {
    let text = str::from_utf8(text).ok().filter(|text| text.len() <= MAX_FLOAT_TEXT_BYTES)?;
    let unsigned_text = text.strip_prefix(['+', '-']).unwrap_or(text);
    let is_hex = unsigned_text.starts_with("0x") || unsigned_text.starts_with("0X");
    // `rustc_apfloat` is more lenient with decimals than C: it accepts `1e` and `.`.
    if !is_hex && text.parse::<f64>().ok()?.is_nan() {
        return None;
    }
    if unsigned_text.starts_with(['i', 'I']) {
        return Some(if text.starts_with('-') { -F::INFINITY } else { F::INFINITY });
    }
    let parse_text = |text: &str| F::from_str_r(text, Round::NearestTiesToEven).ok();
    let parsed = if is_hex && !text.contains(['p', 'P']) {
        parse_text(&format!("{text}p0"))
    } else {
        parse_text(text)
    }?;
    let is_underflow = parsed.value.is_zero() && parsed.status.contains(Status::INEXACT);
    (parsed.value.is_finite() && !is_underflow).then_some(parsed.value)
}

/// Formats a score or a RESP3 double with the shortest digits that round-trip.
pub fn format_double(value: f64) -> impl Deref<Target = str> {
    const MAX_PLAIN_INTEGER: f64 = (1u64 << 62) as f64;
    let mut text = ArrayString::<32>::new();
    if value.is_nan() {
        text.push_str("nan");
        return text;
    }
    if value.is_sign_negative() {
        text.push('-');
    }
    let magnitude = value.abs();
    if magnitude.is_infinite() {
        text.push_str("inf");
    } else if magnitude <= MAX_PLAIN_INTEGER && magnitude as i64 as f64 == magnitude {
        text.push_str((magnitude as i64).format_into(&mut NumBuffer::new()));
    } else if (0.001..10_000.0).contains(&magnitude) {
        text.push_str(zmij::Buffer::new().format_finite(magnitude));
    } else {
        write_redis_notation(&mut text, zmij::Buffer::new().format_finite(magnitude));
    }
    text
}

/// Redis chooses between plain and scientific notation by the number of digits as well as by size.
fn write_redis_notation(text: &mut ArrayString<32>, shortest_text: &str) {
    let (mantissa, exponent) = shortest_text.split_once('e').unwrap_or((shortest_text, "0"));
    let (integer_part, fraction) = mantissa.split_once('.').unwrap_or((mantissa, ""));
    let mut padded_digits = ArrayString::<32>::new();
    padded_digits.push_str(integer_part);
    padded_digits.push_str(fraction);
    let significant_digits = padded_digits.trim_start_matches('0');
    let digits = significant_digits.trim_end_matches('0');
    // The powers of ten of the first and last digits.
    let first_exponent =
        exponent.parse().unwrap_or(0) + significant_digits.len() as i32 - fraction.len() as i32 - 1;
    let last_exponent = first_exponent + 1 - digits.len() as i32;

    if (0..8).contains(&last_exponent) {
        text.push_str(digits);
        for _ in 0..last_exponent {
            text.push('0');
        }
    } else if (-6..0).contains(&last_exponent) && first_exponent < 0 {
        text.push_str("0.");
        for _ in first_exponent..-1 {
            text.push('0');
        }
        text.push_str(digits);
    } else if (-6..0).contains(&last_exponent) {
        text.push_str(shortest_text);
    } else {
        text.push_str(&digits[..1]);
        if digits.len() > 1 {
            text.push('.');
            text.push_str(&digits[1..]);
        }
        text.push_str(if first_exponent < 0 { "e" } else { "e+" });
        text.push_str(first_exponent.format_into(&mut NumBuffer::new()));
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FloatAddError {
    InvalidCurrentValue,
    InvalidIncrement,
    NotFinite,
}

/// Adds as Redis does on x86: with 80-bit floats, printed to 17 decimals, so that 0.1 + 0.2 is 0.3.
pub fn add_floats(current_value: &[u8], increment: &[u8]) -> Result<String, FloatAddError> {
    let current_value =
        parse_exact_float::<LongDouble>(current_value).ok_or(FloatAddError::InvalidCurrentValue)?;
    let increment = parse_exact_float::<LongDouble>(increment).ok_or(FloatAddError::InvalidIncrement)?;
    let sum = (current_value + increment).value;
    if sum.is_finite() { Ok(format_long_double(sum)) } else { Err(FloatAddError::NotFinite) }
}

/// Formats the finite `value` like C's `%.17f`, without trailing zeros.
pub fn format_fixed_point(value: f64) -> String {
    const FRACTION_BITS: u32 = f64::MANTISSA_DIGITS - 1;
    // Zero and the subnormal numbers get a wrong leading bit, but round to 0 with it too.
    let mantissa = value.to_bits() % (1 << FRACTION_BITS) + (1 << FRACTION_BITS);
    let exponent = (value.abs().to_bits() >> FRACTION_BITS) as i32 - 1023 - FRACTION_BITS as i32;
    format_binary_number(value < 0.0, mantissa, exponent)
}

/// Formats `value` like C's `%.17Lf`, without trailing zeros.
pub fn format_long_double(value: LongDouble) -> String {
    let exponent = (value.to_bits() >> 64 & 0x7fff) as i32 - 16383 - 63;
    format_binary_number(value.is_negative(), value.to_bits() as u64, exponent)
}

/// Formats `mantissa * 2^exponent` with at most 17 decimals. A tie is rounded to even.
fn format_binary_number(is_negative: bool, mantissa: u64, exponent: i32) -> String {
    const DECIMAL_SCALE: u64 = 10u64.pow(17);
    let sign = if is_negative { "-" } else { "" };
    if exponent >= 0 {
        return format!("{sign}{}", format_shifted_mantissa(mantissa, exponent as u32));
    }
    let shift_bits = exponent.unsigned_abs().min(127);
    let scaled_fraction = u128::from(mantissa) % (1 << shift_bits) * u128::from(DECIMAL_SCALE);
    let rounding_bias = (1 << (shift_bits - 1)) - 1 + (scaled_fraction >> shift_bits & 1);
    let rounded_fraction = ((scaled_fraction + rounding_bias) >> shift_bits) as u64;
    let integer_part = mantissa.unbounded_shr(shift_bits) + rounded_fraction / DECIMAL_SCALE;
    let decimals = rounded_fraction % DECIMAL_SCALE;
    if (integer_part, decimals) == (0, 0) {
        return "0".to_owned();
    }
    let mut text = [
        sign,
        integer_part.format_into(&mut NumBuffer::new()),
        ".",
        // Adding `DECIMAL_SCALE` pads the decimals with zeros.
        &(DECIMAL_SCALE + decimals).format_into(&mut NumBuffer::new())[1..],
    ]
    .concat();
    text.truncate(text.trim_end_matches('0').trim_end_matches('.').len());
    text
}

/// Returns the decimal digits of `mantissa << shift_bits`, of which there can be thousands.
fn format_shifted_mantissa(mantissa: u64, mut shift_bits: u32) -> String {
    const LIMB_BASE: u128 = 10u128.pow(19);
    let mut limbs = vec![u128::from(mantissa) % LIMB_BASE, u128::from(mantissa) / LIMB_BASE];
    while shift_bits > 0 {
        let step_bits = shift_bits.min(60);
        let mut carry = 0;
        for limb in &mut limbs {
            let shifted_limb = (*limb << step_bits) + carry;
            (*limb, carry) = (shifted_limb % LIMB_BASE, shifted_limb / LIMB_BASE);
        }
        limbs.push(carry);
        shift_bits -= step_bits;
    }
    let digits: String = limbs.iter().rev().map(|limb| format!("{limb:019}")).collect();
    digits.trim_start_matches('0').to_owned()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fixed_point_has_the_exact_decimals() {
        let mut rng = fastrand::Rng::with_seed(1);
        let random_values = (0..2000).map(|_| (rng.f64() - 0.5) * 2f64.powi(rng.i32(-40..70)));
        for value in random_values.chain([0.0, 5e-324, -180.0, 0.5, 2f64.powi(-18), 1.0 - f64::EPSILON]) {
            let expected = format!("{value:.17}");
            assert_eq!(format_fixed_point(value), expected.trim_end_matches('0').trim_end_matches('.'));
        }
    }

    #[test]
    fn parse_integer_accepts_only_canonical_form() {
        for value in [0, 7, -7, 1234567890, i64::MAX, i64::MIN] {
            assert_eq!(parse_integer(value.to_string().as_bytes()), Some(value));
        }
        for text in
            ["", "-", "+1", "01", "-0", " 1", "1 ", "1.0", "9223372036854775808", "-9223372036854775809"]
        {
            assert_eq!(parse_integer(text.as_bytes()), None, "{text:?}");
        }
    }

    #[test]
    fn parse_float_matches_strtod() {
        let infinity = f64::INFINITY;
        let cases =
            [("+1.5", 1.5), (".5", 0.5), ("5.", 5.0), ("1E3", 1e3), ("0x10", 16.0), ("-0x1p-1", -0.5)];
        let edge_cases =
            [("+inf", infinity), ("-Infinity", -infinity), ("0.0", 0.0), ("0e999", 0.0), ("5e-324", 5e-324)];
        for (text, value) in cases.into_iter().chain(edge_cases) {
            assert_eq!(parse_float(text.as_bytes()), Some(value), "{text:?}");
        }
        for text in
            ["", ".", "1e", " 1", "1 ", "nan", "-NaN", "1e999", "1e-999", "0x", "0xg", "1\0", "infinite"]
        {
            assert_eq!(parse_float(text.as_bytes()), None, "{text:?}");
        }
    }

    #[test]
    fn format_double_matches_redis() {
        let plain =
            ["0", "-0", "3", "-1.5", "0.001", "0.000015", "12345.678", "4000000000000000000", "inf", "-inf"];
        let scientific =
            ["1e-7", "1.234e-4", "1e+20", "-1.5e+300", "1.23451234567e+4", "12345678901234567000"];
        for text in plain.into_iter().chain(scientific) {
            assert_eq!(&*format_double(text.parse().unwrap()), text);
        }
    }

    #[test]
    fn formatted_doubles_round_trip() {
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let decimal = f64::from(rng.i32(..)) * 10f64.powi(rng.i32(-20..20));
            for value in [f64::from_bits(rng.u64(..)), decimal].into_iter().filter(|value| !value.is_nan()) {
                assert_eq!(parse_float(format_double(value).as_bytes()), Some(value));
            }
        }
    }

    #[test]
    fn float_parsers_agree_on_random_text() {
        let mut rng = fastrand::Rng::with_seed(2);
        let tokens = ["0x", "0", "1", "f", ".", "e", "p", "-", "+", "inf", "99999999999999999999", "é"];
        for _ in 0..20_000 {
            let text: String = (0..rng.usize(..7)).filter_map(|_| rng.choice(tokens)).collect();
            let is_float = add_floats(text.as_bytes(), b"0") != Err(FloatAddError::InvalidCurrentValue);
            assert!(is_float || parse_float(text.as_bytes()).is_none(), "{text:?}");
        }
    }

    #[test]
    fn add_floats_has_long_double_precision() {
        for (current_value, increment, sum) in [
            ("0.1", "0.2", "0.3"),
            ("10.50", "-0.5", "10"),
            ("5.0e3", "0.1", "5000.10000000000000009"),
            ("0", "-1e-30", "0"),
            ("17179869184", "1.5", "17179869185.5"),
            ("-1e30", "0", "-1000000000000000000024696061952"),
        ] {
            assert_eq!(add_floats(current_value.as_bytes(), increment.as_bytes()).as_deref(), Ok(sum));
        }
        assert_eq!(add_floats(b"x", b"y"), Err(FloatAddError::InvalidCurrentValue));
        assert_eq!(add_floats(b"1", b"1e5000"), Err(FloatAddError::InvalidIncrement));
        assert_eq!(add_floats(b"1", b"inf"), Err(FloatAddError::NotFinite));
    }
}
