//! A large string, stored as blocks that are individually raw or compressed.
//!
//! Appending or changing a few bytes touches one block, regardless of the total length. A reply shares the blob and
//! decodes one block at a time, so no worker stalls on decoding or copying a whole large value.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

use crate::codec::{self, GzipJoiner, GzipPart};
use crate::memory::{KIB, MemoryBudget, SharedCharge, ValueHandle};

pub const BLOB_BLOCK_BYTES: usize = 128 * KIB;
/// A blob is treated as incompressible if this many leading blocks fail to compress.
const SAMPLE_BLOCK_COUNT: usize = 2;

#[derive(Debug)]
pub struct Blob {
    /// Every block but the last holds [`BLOB_BLOCK_BYTES`] uncompressed bytes.
    blocks: Vec<BlobBlock>,
    len: usize,
    version: u64,
    charge: Arc<SharedCharge>,
}

#[derive(Clone, Debug)]
enum BlobBlock {
    Raw(Vec<u8>),
    Compressed(Box<[u8]>),
}

impl BlobBlock {
    fn get_heap_bytes(&self) -> usize {
        match self {
            Self::Raw(bytes) => bytes.capacity(),
            Self::Compressed(frame) => frame.len(),
        }
    }

    fn decode_bytes<'a>(&'a self, scratch: &'a mut Vec<u8>) -> &'a [u8] {
        match self {
            Self::Raw(bytes) => bytes,
            Self::Compressed(frame) => {
                scratch.clear();
                codec::decompress_block(frame, scratch).expect("stored blob block must be a valid frame");
                scratch
            }
        }
    }
}

impl Blob {
    pub fn new(budget: &Arc<MemoryBudget>, bytes: &[u8]) -> Self {
        let blocks = bytes.chunks(BLOB_BLOCK_BYTES).map(|block| BlobBlock::Raw(block.to_vec())).collect();
        Self {
            blocks,
            len: bytes.len(),
            version: fastrand::u64(..),
            charge: SharedCharge::new(budget, bytes.len()),
        }
    }

    pub fn len(&self) -> usize {
        self.len
    }

    pub fn is_empty(&self) -> bool {
        self.len == 0
    }

    /// Returns a random number that changes on every write. It replaces a content hash, which would be too expensive.
    pub fn version(&self) -> u64 {
        self.version
    }

    /// Restores the `version` of a blob that was reassembled from serialized blocks.
    pub(in crate::store) fn set_version(&mut self, version: u64) {
        self.version = version;
    }

    pub fn get_heap_bytes(&self) -> usize {
        self.charge.size_bytes()
    }

    pub fn create_handle(&self) -> ValueHandle {
        ValueHandle::new(&self.charge)
    }

    /// Returns the whole value if it is a single raw block.
    pub fn as_slice(&self) -> Option<&[u8]> {
        if let [BlobBlock::Raw(bytes)] = &self.blocks[..] { Some(bytes) } else { None }
    }

    /// Returns the frame if the value is a single compressed block.
    pub(in crate::store) fn as_frame(&self) -> Option<&[u8]> {
        if let [BlobBlock::Compressed(frame)] = &self.blocks[..] { Some(frame) } else { None }
    }

    /// Returns the prefix of `range` that lies in its first block. `range` must not be empty.
    pub fn read_slice(self: &Arc<Self>, range: Range<usize>) -> Bytes {
        let (index, block_range) = split_range_by_block(range).next().expect("range must not be empty");
        let block = match &self.blocks[index] {
            BlobBlock::Raw(_) => Bytes::from_owner(SharedBlobBlock(Arc::clone(self), index)),
            block => {
                let mut bytes = Vec::new();
                block.decode_bytes(&mut bytes);
                self.charge.budget().track_client_buffer(bytes)
            }
        };
        block.slice(block_range)
    }

    /// Iterates over `range` of this version of the blob, one [slice](Self::read_slice) per block.
    pub fn iter_slices(self: Arc<Self>, mut range: Range<usize>) -> impl Iterator<Item = Bytes> + Send {
        std::iter::from_fn(move || {
            let slice = (!range.is_empty()).then(|| self.read_slice(range.clone()))?;
            range.start += slice.len();
            Some(slice)
        })
    }

    pub fn is_compressed(&self) -> bool {
        self.blocks.iter().any(|block| matches!(block, BlobBlock::Compressed(_)))
    }

    /// Calls `visit` with the bytes in `range`, in order, once per block.
    pub fn visit_range(&self, range: Range<usize>, mut visit: impl FnMut(&[u8])) {
        let mut scratch = Vec::new();
        for (block_index, block_range) in split_range_by_block(range) {
            visit(&self.blocks[block_index].decode_bytes(&mut scratch)[block_range]);
        }
    }

    /// Returns the most memory that writes to `ranges` allocate: a copy if the blob is shared, the blocks that they
    /// decompress, and the growth.
    pub fn estimate_edit_bytes(self: &Arc<Self>, ranges: impl Iterator<Item = Range<usize>>) -> usize {
        let mut final_len = self.len;
        let decoded_indexes: BTreeSet<usize> = ranges
            .inspect(|range| final_len = final_len.max(range.end))
            .flat_map(|range| split_range_by_block(range).map(|(block_index, _)| block_index))
            .filter(|&block_index| matches!(self.blocks.get(block_index), Some(BlobBlock::Compressed(_))))
            .collect();
        let copy_bytes = if Arc::strong_count(self) > 1 { self.get_heap_bytes() } else { 0 };
        copy_bytes + (decoded_indexes.len() + 1) * BLOB_BLOCK_BYTES + (final_len - self.len)
    }

    /// Writes `bytes` at `offset`, zero-filling the gap if `offset` is past the end.
    pub fn write_range(&mut self, offset: usize, mut bytes: &[u8]) {
        self.version = fastrand::u64(..);
        let end_offset = offset + bytes.len();
        for (block_index, block_range) in split_range_by_block(self.len..end_offset) {
            self.edit_block(block_index, |raw_bytes| {
                // Growing by 1/4 amortizes appends with little unused capacity.
                if block_range.end > raw_bytes.capacity() {
                    raw_bytes.reserve_exact(
                        block_range.end.max(raw_bytes.len() + raw_bytes.len() / 4).min(BLOB_BLOCK_BYTES)
                            - raw_bytes.len(),
                    );
                }
                raw_bytes.resize(block_range.end, 0);
            });
        }
        self.len = self.len.max(end_offset);
        for (block_index, block_range) in split_range_by_block(offset..end_offset) {
            let slice =
                bytes.split_off(..block_range.len()).expect("block ranges must sum to the length of bytes");
            self.edit_block(block_index, |raw_bytes| raw_bytes[block_range].copy_from_slice(slice));
        }
    }

    /// Returns the stored bytes of the block at `index`, and true if they are compressed.
    pub(in crate::store) fn get_stored_block(&self, index: usize) -> Option<(&[u8], bool)> {
        self.blocks.get(index).map(|block| match block {
            BlobBlock::Raw(bytes) => (&bytes[..], false),
            BlobBlock::Compressed(frame) => (&frame[..], true),
        })
    }

    /// Appends a block from [`get_stored_block`](Self::get_stored_block). Fails if `stored_bytes` is corrupt or if the
    /// previous block is not full.
    pub(in crate::store) fn push_block(
        &mut self,
        stored_bytes: &[u8],
        is_compressed: bool,
    ) -> Result<(), codec::CorruptFrameError> {
        let raw_len = if is_compressed { codec::read_raw_len(stored_bytes) } else { stored_bytes.len() };
        if !(1..=BLOB_BLOCK_BYTES).contains(&raw_len) || !self.len.is_multiple_of(BLOB_BLOCK_BYTES) {
            return Err(codec::CorruptFrameError);
        }
        if is_compressed {
            codec::decompress_block(stored_bytes, &mut Vec::new())?;
        }
        self.blocks.push(if is_compressed {
            BlobBlock::Compressed(stored_bytes.into())
        } else {
            BlobBlock::Raw(stored_bytes.into())
        });
        self.len += raw_len;
        self.charge.set_size(self.charge.size_bytes() + stored_bytes.len());
        Ok(())
    }

    /// Iterates over the first raw blocks, which are used to predict whether the blob is compressible.
    pub(in crate::store) fn iter_sample_blocks(&self) -> impl Iterator<Item = &[u8]> {
        let raw_bytes = self.blocks.iter().filter_map(|block| match block {
            BlobBlock::Raw(bytes) => Some(&bytes[..]),
            BlobBlock::Compressed(_) => None,
        });
        raw_bytes.take(SAMPLE_BLOCK_COUNT)
    }

    /// Returns a copy with each raw block passed through `compress`, which returns whether it produced a frame, or
    /// `None` to abort. Returns `None` on abort or if the copy is not smaller.
    pub(in crate::store) fn try_compress_blocks(
        &self,
        mut compress: impl FnMut(&[u8], &mut Vec<u8>) -> Option<bool>,
    ) -> Option<Self> {
        let mut compressed_blob =
            Self { len: self.len, version: self.version, ..Self::new(self.charge.budget(), &[]) };
        let mut frame = Vec::new();
        let mut has_compressed_block = false;
        for (index, block) in self.blocks.iter().enumerate() {
            let block = match block {
                BlobBlock::Raw(raw_bytes) if compress(raw_bytes, &mut frame)? => {
                    BlobBlock::Compressed(frame.as_slice().into())
                }
                _ => block.clone(),
            };
            has_compressed_block |= matches!(block, BlobBlock::Compressed(_));
            if !has_compressed_block && index + 1 >= SAMPLE_BLOCK_COUNT {
                return None;
            }
            compressed_blob.charge.set_size(compressed_blob.charge.size_bytes() + block.get_heap_bytes());
            compressed_blob.blocks.push(block);
        }
        (compressed_blob.get_heap_bytes() < self.get_heap_bytes()).then_some(compressed_blob)
    }

    fn get_gzip_part(&self, index: usize) -> Option<GzipPart<'_>> {
        let is_first = index == 0;
        let is_last = index + 1 == self.blocks.len();
        match self.blocks.get(index)? {
            BlobBlock::Raw(bytes) => Some(GzipPart::from_raw_bytes(bytes, is_first, is_last)),
            BlobBlock::Compressed(frame) => GzipPart::from_frame(frame, is_first, is_last),
        }
    }

    fn edit_block(&mut self, index: usize, edit: impl FnOnce(&mut Vec<u8>)) {
        if index == self.blocks.len() {
            self.blocks.push(BlobBlock::Raw(Vec::new()));
        }
        let block = &mut self.blocks[index];
        let old_bytes = block.get_heap_bytes();
        if matches!(block, BlobBlock::Compressed(_)) {
            *block = BlobBlock::Raw(block.decode_bytes(&mut Vec::new()).to_vec());
        }
        if let BlobBlock::Raw(raw_bytes) = block {
            edit(raw_bytes);
        }
        self.charge.set_size(self.charge.size_bytes() + block.get_heap_bytes() - old_bytes);
    }
}

impl Clone for Blob {
    fn clone(&self) -> Self {
        let blocks = self.blocks.clone();
        let charge =
            SharedCharge::new(self.charge.budget(), blocks.iter().map(BlobBlock::get_heap_bytes).sum());
        Self { blocks, len: self.len, version: self.version, charge }
    }
}

/// A shared reference to a raw block: the blob and the block index.
struct SharedBlobBlock(Arc<Blob>, usize);

impl AsRef<[u8]> for SharedBlobBlock {
    fn as_ref(&self) -> &[u8] {
        self.0.get_stored_block(self.1).map_or(&[], |(bytes, _)| bytes)
    }
}

/// Returns the index of each block that `range` overlaps, with the overlapping range relative to that block.
fn split_range_by_block(range: Range<usize>) -> impl Iterator<Item = (usize, Range<usize>)> {
    let block_indexes = if range.is_empty() {
        0..0
    } else {
        range.start / BLOB_BLOCK_BYTES..range.end.div_ceil(BLOB_BLOCK_BYTES)
    };
    block_indexes.map(move |block_index| {
        (
            block_index,
            range.start.saturating_sub(block_index * BLOB_BLOCK_BYTES)
                ..(range.end - block_index * BLOB_BLOCK_BYTES).min(BLOB_BLOCK_BYTES),
        )
    })
}

/// Streams a blob as a single gzip member, one block at a time.
pub struct GzipStream {
    blob: Arc<Blob>,
    block_index: usize,
    remaining_bytes: usize,
    joiner: GzipJoiner,
}

impl GzipStream {
    /// Returns `None` unless `blob` is compressed and all its compressed blocks are gzip.
    pub fn new(blob: &Arc<Blob>) -> Option<Self> {
        let part_lengths =
            (0..blob.blocks.len()).map(|index| Some(blob.get_gzip_part(index)?.compute_encoded_len()));
        let remaining_bytes = blob.is_compressed().then(|| part_lengths.sum::<Option<usize>>())??;
        Some(Self { blob: Arc::clone(blob), block_index: 0, remaining_bytes, joiner: GzipJoiner::default() })
    }

    pub fn remaining_bytes(&self) -> usize {
        self.remaining_bytes
    }

    pub fn get_blob(&self) -> &Blob {
        &self.blob
    }
}

impl Iterator for GzipStream {
    type Item = Bytes;

    fn next(&mut self) -> Option<Bytes> {
        let bytes = self.joiner.encode_part(&self.blob.get_gzip_part(self.block_index)?);
        self.block_index += 1;
        self.remaining_bytes -= bytes.len();
        Some(self.blob.charge.budget().track_client_buffer(bytes))
    }
}
