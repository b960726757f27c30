//! Parsers for headers and query strings.

use std::ops::RangeInclusive;

use hyper::Uri;
use hyper::header::{ACCEPT_ENCODING, AsHeaderName, CACHE_CONTROL, HeaderMap, HeaderValue};

use super::error::HttpError;
use crate::command::truncate_for_message;

/// Iterates over the items of the comma-separated header `name`, across all of its lines.
pub fn iter_header_items(headers: &HeaderMap, name: impl AsHeaderName) -> impl Iterator<Item = &[u8]> {
    let lines = headers.get_all(name).into_iter();
    lines
        .flat_map(|line| line.as_bytes().split(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|item| !item.is_empty())
}

/// Returns the argument of the `Cache-Control` directive `name`, or an empty slice if it has none.
pub fn find_cache_directive<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a [u8]> {
    iter_header_items(headers, CACHE_CONTROL).find_map(|item| {
        let mut parts = item.splitn(2, |&byte| byte == b'=');
        parts.next()?.eq_ignore_ascii_case(name.as_bytes()).then(|| parts.next().unwrap_or_default())
    })
}

pub fn is_gzip_accepted(headers: &HeaderMap) -> bool {
    iter_header_items(headers, ACCEPT_ENCODING).any(|item| {
        let mut parts = item.split(|&byte| byte == b';').map(<[u8]>::trim_ascii);
        parts.next().is_some_and(|coding| coding.eq_ignore_ascii_case(b"gzip"))
            && parts.next().is_none_or(|weight| weight.iter().any(|byte| (b'1'..=b'9').contains(byte)))
    })
}

/// Converts server-generated `text` to a header value. Panics if it contains control characters.
pub fn build_header_value(text: String) -> HeaderValue {
    HeaderValue::try_from(text).expect("the text has no control characters")
}

pub fn parse_bounded_integer(
    name: &str,
    text: &[u8],
    allowed_range: RangeInclusive<u64>,
) -> Result<u64, HttpError> {
    let number = str::from_utf8(text)
        .ok()
        .and_then(|text| text.parse().ok())
        .filter(|number| allowed_range.contains(number));
    number.ok_or_else(|| {
        HttpError::bad_request(format!(
            "{name} must be an integer from {} to {}",
            allowed_range.start(),
            allowed_range.end()
        ))
    })
}

/// Parses the integer query `parameters`. Any other is rejected, so that a mistyped `ttl` is not ignored.
pub fn parse_numeric_query<const N: usize>(
    uri: &Uri,
    parameters: [(&str, RangeInclusive<u64>); N],
) -> Result<[Option<u64>; N], HttpError> {
    let mut numbers = [None; N];
    for (name, text) in form_urlencoded::parse(uri.query().unwrap_or_default().as_bytes()) {
        let build_error = |reason| {
            HttpError::bad_request(format!(
                "the query parameter '{}' is {reason}",
                truncate_for_message(name.as_bytes())
            ))
        };
        let index = parameters
            .iter()
            .position(|(parameter_name, _)| *parameter_name == name)
            .ok_or_else(|| build_error("unknown; in a key, write ? as %3F"))?;
        if numbers[index]
            .replace(parse_bounded_integer(&name, text.as_bytes(), parameters[index].1.clone())?)
            .is_some()
        {
            return Err(build_error("repeated"));
        }
    }
    Ok(numbers)
}
