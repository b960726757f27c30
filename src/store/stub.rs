//! The immutable reference that a record stores instead of a value that is on disk.
//!
//! ```text
//! encoding  1 byte
//! size      4 bytes   the raw length; for a frame, its first three bytes, which identify its dictionary
//! checksum  4 bytes   over the checksums of the value's chunks, to detect a different value at the location
//! extents   8 bytes each; a value has one unless it crosses a block boundary
//! ```

use crate::codec;
use crate::memory::MIB;
use crate::store::value::ValueFootprint;

/// The unit in which the disk tier's file is written and reused.
pub const DISK_BLOCK_BYTES: usize = MIB;
const EXTENTS_OFFSET: usize = 9;
const FRAME_HEADER_BYTES: usize = 3;
const OFFSET_BITS: u32 = DISK_BLOCK_BYTES.ilog2() + 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StubEncoding {
    Raw,
    Frame,
    Heap,
}

/// A contiguous byte range within one block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct DiskExtent {
    pub block_index: u32,
    pub offset: u32,
    pub len: u32,
}

impl DiskExtent {
    pub fn to_range(self) -> std::ops::Range<usize> {
        self.offset as usize..(self.offset + self.len) as usize
    }

    fn to_bytes(self) -> [u8; 8] {
        let fields = [self.block_index, self.offset, self.len];
        fields.into_iter().fold(0, |bits, field| bits << OFFSET_BITS | u64::from(field)).to_le_bytes()
    }

    fn from_bytes(bytes: &[u8; 8]) -> Self {
        let bits = u64::from_le_bytes(*bytes);
        let extract_field = |bits: u64| (bits % (1 << OFFSET_BITS)) as u32;
        Self {
            block_index: (bits >> (2 * OFFSET_BITS)) as u32,
            offset: extract_field(bits >> OFFSET_BITS),
            len: extract_field(bits),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct DiskStub<'a>(pub &'a [u8]);

impl<'a> DiskStub<'a> {
    /// Returns the bytes of a new stub. `frame` is empty unless `encoding` is [`StubEncoding::Frame`].
    pub fn encode_stub(
        encoding: StubEncoding,
        frame: &[u8],
        raw_len: usize,
        checksum: u32,
        extents: &[DiskExtent],
    ) -> Vec<u8> {
        let mut header =
            [&[encoding as u8][..], &(raw_len as u32).to_le_bytes(), &checksum.to_le_bytes()].concat();
        for (stored_byte, byte) in header[1..=FRAME_HEADER_BYTES].iter_mut().zip(frame) {
            *stored_byte = *byte;
        }
        DiskStub(&header).with_extents(extents)
    }

    /// Validates untrusted `bytes` from a snapshot. Returns `None` if they are malformed.
    pub fn try_from_bytes(bytes: &'a [u8]) -> Option<Self> {
        let (header, extent_bytes) = bytes.split_at_checked(EXTENTS_OFFSET)?;
        let is_valid = header[0] <= StubEncoding::Heap as u8
            && !extent_bytes.is_empty()
            && extent_bytes.len().is_multiple_of(8)
            && bytes.len() <= DISK_BLOCK_BYTES / 32
            && Self(bytes)
                .iter_extents()
                .all(|extent| extent.len > 0 && extent.to_range().end <= DISK_BLOCK_BYTES);
        is_valid.then_some(Self(bytes))
    }

    pub fn get_encoding(self) -> StubEncoding {
        [StubEncoding::Raw, StubEncoding::Frame, StubEncoding::Heap][usize::from(self.0[0])]
    }

    /// Returns the frame prefix that identifies the value's dictionary, to which the stub holds a reference. The
    /// frame on disk may contain a stale dictionary slot from before a restart.
    pub fn get_frame_header(self) -> Option<&'a [u8]> {
        (self.get_encoding() == StubEncoding::Frame).then(|| &self.0[1..=FRAME_HEADER_BYTES])
    }

    pub fn with_frame_header(self, frame_header: &[u8]) -> Vec<u8> {
        let mut bytes = self.0.to_vec();
        for (stored_byte, byte) in bytes[1..=FRAME_HEADER_BYTES].iter_mut().zip(frame_header) {
            *stored_byte = *byte;
        }
        bytes
    }

    pub fn get_checksum(self) -> u32 {
        self.read_u32(5)
    }

    /// Returns the value's uncompressed size and its size on disk.
    #[inline(never)]
    pub fn get_footprint(self) -> ValueFootprint {
        let raw_bytes = self.get_frame_header().map_or(self.read_u32(1) as usize, codec::read_raw_len);
        ValueFootprint {
            raw_bytes,
            stored_bytes: self.iter_extents().map(|extent| extent.len as usize).sum(),
        }
    }

    pub fn iter_extents(self) -> impl Iterator<Item = DiskExtent> + Clone + use<'a> {
        self.0[EXTENTS_OFFSET..].as_chunks().0.iter().map(DiskExtent::from_bytes)
    }

    pub fn with_extents(self, extents: &[DiskExtent]) -> Vec<u8> {
        self.0[..EXTENTS_OFFSET]
            .iter()
            .copied()
            .chain(extents.iter().flat_map(|extent| extent.to_bytes()))
            .collect()
    }

    fn read_u32(self, offset: usize) -> u32 {
        u32::from_le_bytes(std::array::from_fn(|index| self.0[offset + index]))
    }
}
