//! The identifier of a script: the SHA-1 of its source, in hexadecimal.

use std::ops::Deref;

use sha1::{Digest as _, Sha1};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ScriptDigest([u8; 40]);

impl ScriptDigest {
    pub fn from_source(source: &[u8]) -> Self {
        let hash = Sha1::digest(source);
        Self(std::array::from_fn(|index| encode_hex_byte(hash[index / 2])[index % 2]))
    }

    /// Parses 40 characters in either case. Non-hexadecimal `text` is accepted, and matches no script.
    pub fn parse(text: &[u8]) -> Option<Self> {
        let mut digits = <[u8; 40]>::try_from(text).ok()?;
        digits.make_ascii_lowercase();
        Some(Self(digits))
    }
}

impl Deref for ScriptDigest {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

pub fn encode_hex_byte(byte: u8) -> [u8; 2] {
    [byte >> 4, byte & 15].map(|digit| b"0123456789abcdef"[usize::from(digit)])
}
