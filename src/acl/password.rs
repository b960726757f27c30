//! Passwords, stored as SHA-256 hashes because that is the format of ACL files.

use std::fmt;

use ring::digest::{SHA256, digest};
use ring::rand::{SecureRandom, SystemRandom};
use subtle::ConstantTimeEq;

#[derive(Clone, Copy, Eq)]
pub struct PasswordHash([u8; 32]);

impl PasswordHash {
    pub(super) fn from_password(password: &[u8]) -> Self {
        Self(digest(&SHA256, password).as_ref().try_into().expect("SHA-256 has 32 bytes"))
    }

    pub(super) fn from_hex(text: &[u8]) -> Option<Self> {
        let mut hash = [0; 32];
        hex::decode_to_slice(text, &mut hash).ok()?;
        (!text.iter().any(u8::is_ascii_uppercase)).then_some(Self(hash))
    }
}

impl PartialEq for PasswordHash {
    fn eq(&self, other: &Self) -> bool {
        self.0.ct_eq(&other.0).into()
    }
}

impl fmt::Display for PasswordHash {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&hex::encode(self.0))
    }
}

/// Returns at least `bit_count` random bits in hexadecimal, or `None` if the system's generator fails.
pub fn generate_password(bit_count: usize) -> Option<String> {
    let mut random_bytes = vec![0; bit_count.div_ceil(8)];
    SystemRandom::new().fill(&mut random_bytes).ok()?;
    let mut password = hex::encode(random_bytes);
    password.truncate(bit_count.div_ceil(4));
    Some(password)
}
