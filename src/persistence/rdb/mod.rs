//! Redis's serialization format. Larder's own snapshots do not use it.

mod encoding;

use std::borrow::Cow;

use crc::{CRC_64_REDIS, Crc};

use encoding::{RdbReader, write_string};

/// Precedes the source code of a function library.
const FUNCTION_OPCODE: u8 = 245;
/// The first version with `FUNCTION_OPCODE`. A server rejects versions above its own, so this one is the most portable.
const FUNCTION_PAYLOAD_VERSION: u16 = 10;

static CHECKSUM_ALGORITHM: Crc<u64> = Crc::<u64>::new(&CRC_64_REDIS);

#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum RdbError {
    #[error("DUMP payload version or checksum are wrong")]
    InvalidFooter,
    #[error("given type is not a function")]
    NotFunction,
    #[error("can not read data type")]
    Malformed,
    #[error("the payload's strings exceed {0} bytes")]
    TooLarge(usize),
}

/// Appends the footer of a DUMP payload: the format version, and the checksum of all bytes before it.
fn append_footer(mut payload: Vec<u8>, version: u16) -> Vec<u8> {
    payload.extend(version.to_le_bytes());
    payload.extend(CHECKSUM_ALGORITHM.checksum(&payload).to_le_bytes());
    payload
}

/// Verifies the checksum of a DUMP payload, and returns its content and its format version.
fn split_footer(payload: &[u8]) -> Result<(&[u8], u16), RdbError> {
    let (checked_bytes, checksum) = payload.split_last_chunk().ok_or(RdbError::InvalidFooter)?;
    let (content, version) = checked_bytes.split_last_chunk().ok_or(RdbError::InvalidFooter)?;
    if CHECKSUM_ALGORITHM.checksum(checked_bytes) != u64::from_le_bytes(*checksum) {
        return Err(RdbError::InvalidFooter);
    }
    Ok((content, u16::from_le_bytes(*version)))
}

/// Returns the payload of FUNCTION DUMP for the libraries with the source code in `sources`.
pub fn encode_function_payload<'a>(sources: impl Iterator<Item = &'a [u8]>) -> Vec<u8> {
    let mut payload = Vec::new();
    for code in sources {
        payload.push(FUNCTION_OPCODE);
        write_string(&mut payload, code);
    }
    append_footer(payload, FUNCTION_PAYLOAD_VERSION)
}

/// Returns the source code of each library in `payload`, and stops after the first error. Fails for a library of more
/// than `max_bytes`. Any version is accepted, because all versions of Redis and Valkey encode libraries alike.
pub fn decode_function_payload(
    payload: &[u8],
    max_bytes: usize,
) -> Result<impl Iterator<Item = Result<Cow<'_, [u8]>, RdbError>>, RdbError> {
    let mut reader = Some(RdbReader::new(split_footer(payload)?.0));
    Ok(std::iter::from_fn(move || {
        let open_reader = reader.as_mut()?;
        let result = match open_reader.read_byte().ok()? {
            FUNCTION_OPCODE => open_reader.read_string(max_bytes),
            _ => Err(RdbError::NotFunction),
        };
        reader.take_if(|_| result.is_err());
        Some(result)
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From FUNCTION DUMP in Redis 8.8, without libraries.
    const EMPTY_REDIS_PAYLOAD: &[u8] = b"\x0e\x00/\xc0\x84?\\L\xb6\xab";

    fn decode_sources(payload: &[u8], max_bytes: usize) -> Result<Vec<Cow<'_, [u8]>>, RdbError> {
        decode_function_payload(payload, max_bytes)?.collect()
    }

    #[test]
    fn checksum_matches_redis() {
        assert_eq!(append_footer(Vec::new(), 14), EMPTY_REDIS_PAYLOAD);
        assert_eq!(decode_sources(EMPTY_REDIS_PAYLOAD, 0), Ok(Vec::new()));
    }

    #[test]
    fn sources_of_each_length_encoding_round_trip() {
        let sources = [0, 63, 64, 16383, 16384].map(|length| vec![b'x'; length]);
        let payload = encode_function_payload(sources.iter().map(Vec::as_slice));
        assert_eq!(decode_sources(&payload, 16384).unwrap(), sources);
        assert_eq!(decode_sources(&payload, 16383), Err(RdbError::TooLarge(16383)));
        assert_eq!(decode_sources(&payload[1..], 16384), Err(RdbError::InvalidFooter));
    }

    #[test]
    fn compressed_and_integer_strings_are_decoded_and_validated() {
        let decode_content = |content: &[u8]| {
            decode_sources(&append_footer(content.to_vec(), 12), 100).map(|sources| sources.concat())
        };
        assert_eq!(decode_content(b"\xf5\xc3\x05\x06\x01ab\x40\x01"), Ok(b"ababab".to_vec()));
        assert_eq!(
            decode_content(b"\xf5\xc0\xff\xf5\xc1\x00\x80\xf5\xc2\x01\0\0\0"),
            Ok(b"-1-327681".to_vec())
        );
        assert_eq!(decode_content(b"\xf5\xc3\x05\x07\x01ab\x40\x01"), Err(RdbError::Malformed));
        assert_eq!(decode_content(b"\xf5\xc3\x01\x80\xff\xff\xff\xff\0"), Err(RdbError::TooLarge(100)));
        assert_eq!(decode_content(b"\xf5\x05abc"), Err(RdbError::Malformed));
        assert_eq!(decode_content(b"\x00\x01a"), Err(RdbError::NotFunction));
    }
}
