//! RDB lengths and strings. The two highest bits of the first byte select the encoding.

use std::borrow::Cow;

use super::RdbError;

const LENGTH_14_BIT_FLAG: u8 = 0x40;
const LENGTH_32_BIT: u8 = 0x80;
const LENGTH_64_BIT: u8 = 0x81;
const STRING_INT8: u8 = 0xc0;
const STRING_INT16: u8 = 0xc1;
const STRING_INT32: u8 = 0xc2;
const STRING_LZF: u8 = 0xc3;

pub fn write_length(output: &mut Vec<u8>, length: u64) {
    match length {
        ..0x40 => output.push(length as u8),
        0x40..0x4000 => output.extend([LENGTH_14_BIT_FLAG | (length >> 8) as u8, length as u8]),
        0x4000..=0xffff_ffff => {
            output.extend([LENGTH_32_BIT].into_iter().chain((length as u32).to_be_bytes()))
        }
        _ => output.extend([LENGTH_64_BIT].into_iter().chain(length.to_be_bytes())),
    }
}

pub fn write_string(output: &mut Vec<u8>, bytes: &[u8]) {
    write_length(output, bytes.len() as u64);
    output.extend_from_slice(bytes);
}

pub struct RdbReader<'a> {
    remaining_bytes: &'a [u8],
}

impl<'a> RdbReader<'a> {
    pub fn new(content: &'a [u8]) -> Self {
        Self { remaining_bytes: content }
    }

    pub fn read_byte(&mut self) -> Result<u8, RdbError> {
        self.read_array().map(u8::from_le_bytes)
    }

    pub fn read_length(&mut self) -> Result<usize, RdbError> {
        let first_byte = self.read_byte()?;
        self.decode_length(first_byte)
    }

    /// Fails, before it allocates, for a string of more than `max_bytes`.
    pub fn read_string(&mut self, max_bytes: usize) -> Result<Cow<'a, [u8]>, RdbError> {
        let check_length =
            |length| if length <= max_bytes { Ok(length) } else { Err(RdbError::TooLarge(max_bytes)) };
        let integer = match self.read_byte()? {
            STRING_INT8 => i8::from_le_bytes(self.read_array()?).into(),
            STRING_INT16 => i16::from_le_bytes(self.read_array()?).into(),
            STRING_INT32 => i32::from_le_bytes(self.read_array()?),
            STRING_LZF => {
                let compressed_length = self.read_length()?;
                let length = check_length(self.read_length()?)?;
                let bytes = lzf::decompress(self.read_bytes(compressed_length)?, length).ok();
                return bytes
                    .filter(|bytes| bytes.len() == length)
                    .map(Cow::Owned)
                    .ok_or(RdbError::Malformed);
            }
            first_byte => {
                let length = check_length(self.decode_length(first_byte)?)?;
                return self.read_bytes(length).map(Cow::Borrowed);
            }
        };
        Ok(Cow::Owned(integer.to_string().into_bytes()))
    }

    fn decode_length(&mut self, first_byte: u8) -> Result<usize, RdbError> {
        let length = match first_byte {
            ..LENGTH_14_BIT_FLAG => first_byte.into(),
            LENGTH_14_BIT_FLAG..LENGTH_32_BIT => {
                u16::from_be_bytes([first_byte - LENGTH_14_BIT_FLAG, self.read_byte()?]).into()
            }
            LENGTH_32_BIT => u32::from_be_bytes(self.read_array()?).into(),
            LENGTH_64_BIT => u64::from_be_bytes(self.read_array()?),
            _ => return Err(RdbError::Malformed),
        };
        usize::try_from(length).map_err(|_| RdbError::Malformed)
    }

    fn read_bytes(&mut self, length: usize) -> Result<&'a [u8], RdbError> {
        self.remaining_bytes.split_off(..length).ok_or(RdbError::Malformed)
    }

    fn read_array<const N: usize>(&mut self) -> Result<[u8; N], RdbError> {
        self.read_bytes(N)?.try_into().map_err(|_| RdbError::Malformed)
    }
}
