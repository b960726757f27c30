//! A borrowed entry of a page, which is decompressed only when its bytes are needed.

use std::borrow::Cow;

use super::packed::{are_bytes_equal, split_length_prefixed};
use crate::codec::{self, FrameSet};

/// A byte string, either raw or compressed. An entry that has a prefix must be [split](Self::split_prefix) first.
#[derive(Clone, Copy, Default)]
pub struct StoredEntry<'a> {
    bytes: &'a [u8],
    /// The owner of the frame in `bytes`, or `None` if they are raw.
    frames: Option<&'a FrameSet>,
}

impl<'a> From<&'a [u8]> for StoredEntry<'a> {
    #[inline]
    fn from(bytes: &'a [u8]) -> Self {
        Self { bytes, frames: None }
    }
}

impl<'a> StoredEntry<'a> {
    #[inline]
    pub(super) fn new(bytes: &'a [u8], frames: Option<&'a FrameSet>) -> Self {
        Self { bytes, frames }
    }

    /// Returns the prefix, which is never compressed, and the body. Returns `None` for an empty entry.
    #[inline]
    pub fn split_prefix(self) -> Option<(&'a [u8], Self)> {
        let (prefix, body) = split_length_prefixed(self.bytes)?;
        Some((prefix, Self { bytes: body, ..self }))
    }

    #[inline]
    pub fn is_compressed(self) -> bool {
        self.frames.is_some()
    }

    /// Returns the frame if the entry is compressed, and its content otherwise.
    #[inline]
    pub fn as_stored_bytes(self) -> &'a [u8] {
        self.bytes
    }

    /// Returns the uncompressed length, without decompressing.
    #[inline]
    pub fn len(self) -> usize {
        if self.is_compressed() { codec::read_raw_len(self.bytes) } else { self.bytes.len() }
    }

    #[inline]
    pub fn decode(self) -> Cow<'a, [u8]> {
        match self.frames {
            None => Cow::Borrowed(self.bytes),
            Some(frames) => Cow::Owned(frames.decode_frame(self.bytes)),
        }
    }

    /// Returns true if the content equals `bytes`. It decompresses only if the lengths are equal.
    #[inline]
    pub fn has_content(self, bytes: &[u8]) -> bool {
        match self.frames {
            None => are_bytes_equal(self.bytes, bytes),
            Some(frames) => self.len() == bytes.len() && frames.decode_frame(self.bytes) == bytes,
        }
    }
}
