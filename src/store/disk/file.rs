//! The disk tier's data file, which is accessed with direct I/O to bypass the page cache.
//!
//! Block 0 holds a signature and one chunk: the generation id of a clean shutdown (or 0), and a bitmap of the
//! blocks in use at that time. The other blocks hold values.

use std::fs::{self, DirBuilder, File, Permissions};
use std::io;
use std::ops::Range;
use std::os::unix::fs::{DirBuilderExt, FileExt, MetadataExt, PermissionsExt};
use std::path::{self, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tracing::warn;

use super::DISK_BLOCK_BYTES;
use super::buffer::AlignedBuffer;
use crate::memory::MemoryBudget;
use crate::store::format::chunk;
use crate::store::stub::DiskExtent;
use crate::sys::aio::AioReader;
use crate::sys::files;

const FILE_NAME: &str = "larder-tier.data";
const FILE_SIGNATURE: &[u8] = b"LARDER TIER 1\r\n\0";
const OWNER_ONLY_MODE: u32 = 0o600;
/// A multiple of the sector size of any disk.
pub const WRITE_ALIGNMENT_BYTES: usize = 4096;
/// The delay before each retry of a failed write. The block is read from its buffer meanwhile.
const WRITE_RETRY_DELAYS_MS: [u64; 4] = [1, 10, 100, 1000];

pub struct DiskTierFile {
    file: Arc<File>,
    path: PathBuf,
    /// The alignment of reads. A smaller one reads fewer unneeded bytes.
    pub sector_bytes: usize,
    generation_id: AtomicU64,
    budget: Arc<MemoryBudget>,
    #[cfg(test)]
    pub injected_errors: parking_lot::Mutex<Vec<io::ErrorKind>>,
}

impl DiskTierFile {
    /// Opens or creates the file in `directory`. Also returns the blocks below `block_count` that were in use at
    /// the last clean shutdown.
    pub fn open_file(
        directory: &Path,
        block_count: u32,
        budget: &Arc<MemoryBudget>,
    ) -> io::Result<(Self, Vec<u32>)> {
        DirBuilder::new().recursive(true).mode(0o700).create(directory)?;
        let path = path::absolute(directory)?.join(FILE_NAME);
        let file = files::open_without_symlink(&path, OWNER_ONLY_MODE)?;
        files::try_lock_file(&file)?;
        // Read before O_DIRECT is set, which rejects an unaligned length. A short read must not count as corruption.
        let mut header = AlignedBuffer::new(budget, DISK_BLOCK_BYTES, WRITE_ALIGNMENT_BYTES);
        let header_bytes = file.metadata()?.len().min(DISK_BLOCK_BYTES as u64) as usize;
        file.read_exact_at(&mut header[..header_bytes], 0)?;
        if header_bytes > 0 && !header.starts_with(FILE_SIGNATURE) {
            let quarantine_path = files::quarantine_file(&path)?;
            warn!("{} is corrupt or unrecognized; renamed to {}", path.display(), quarantine_path.display());
            return Self::open_file(directory, block_count, budget);
        }
        if files::enable_direct_io(&file).is_err() {
            warn!("O_DIRECT is not supported for {}; the file will use the page cache", path.display());
        }
        if files::is_on_tmpfs(&file)? {
            warn!("{} is on tmpfs, so it takes up to 'disk-size' of RAM beyond 'maxmemory'", path.display());
        }
        // A copy of the file, such as a restored backup, may have a different mode.
        file.set_permissions(Permissions::from_mode(OWNER_ONLY_MODE))?;
        let (generation_id, block_bitmap) = parse_header(&header[FILE_SIGNATURE.len()..]).unwrap_or_default();
        let is_used = |block_index: &u32| {
            block_bitmap.get(*block_index as usize / 8).is_some_and(|byte| byte >> (block_index % 8) & 1 == 1)
        };
        let used_blocks: Vec<u32> = (1..block_count).filter(is_used).collect();
        let tier_file = Self {
            sector_bytes: files::query_direct_io_alignment(&file)
                .map_or(WRITE_ALIGNMENT_BYTES, |alignment_bytes| alignment_bytes.min(WRITE_ALIGNMENT_BYTES)),
            file: Arc::new(file),
            path,
            generation_id: generation_id.into(),
            budget: Arc::clone(budget),
            #[cfg(test)]
            injected_errors: Default::default(),
        };
        if used_blocks.is_empty() {
            tier_file.write_header(generation_id, &[])?;
        }
        tier_file.file.set_len(get_block_offset(
            used_blocks.last().map_or(1, |last_block_index| last_block_index + 1),
        ))?;
        Ok((tier_file, used_blocks))
    }

    pub fn generation_id(&self) -> u64 {
        self.generation_id.load(Relaxed)
    }

    /// Writes the header durably. All earlier writes are synced first.
    pub fn write_header(&self, generation_id: u64, used_blocks: &[u32]) -> io::Result<()> {
        let mut block_bitmap =
            vec![
                0;
                used_blocks.iter().max().map_or(0, |last_block_index| *last_block_index as usize / 8 + 1)
            ];
        for block_index in used_blocks {
            block_bitmap[*block_index as usize / 8] |= 1 << (block_index % 8);
        }
        let bytes = [
            FILE_SIGNATURE,
            &chunk::encode_chunk(&[&generation_id.to_le_bytes(), &block_bitmap[..]].concat()),
        ]
        .concat();
        let mut header = AlignedBuffer::new(&self.budget, bytes.len(), WRITE_ALIGNMENT_BYTES);
        header[..bytes.len()].copy_from_slice(&bytes);
        self.generation_id.store(generation_id, Relaxed);
        self.file.sync_data()?;
        self.write_block(0, &header, bytes.len())?;
        self.file.sync_data()
    }

    /// Writes the first `used_bytes` of `buffer` to block `block_index`, and returns the bytes written, including padding.
    /// Errors are retried, except for a full file system, where only reusing older blocks helps.
    pub fn write_block(
        &self,
        block_index: u32,
        buffer: &AlignedBuffer,
        used_bytes: usize,
    ) -> io::Result<usize> {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        for delay_ms in WRITE_RETRY_DELAYS_MS {
            match self.try_write_block(block_index, buffer, used_bytes) {
                Err(error) if !matches!(error.kind(), StorageFull | QuotaExceeded | FileTooLarge) => {
                    std::thread::sleep(std::time::Duration::from_millis(delay_ms));
                }
                result => return result,
            }
        }
        self.try_write_block(block_index, buffer, used_bytes)
    }

    fn try_write_block(
        &self,
        block_index: u32,
        buffer: &AlignedBuffer,
        used_bytes: usize,
    ) -> io::Result<usize> {
        #[cfg(test)]
        self.take_injected_error()?;
        let padded_block = &buffer[..used_bytes.next_multiple_of(WRITE_ALIGNMENT_BYTES)];
        self.file.write_all_at(padded_block, get_block_offset(block_index)).map(|()| padded_block.len())
    }

    /// Returns the range of `extent` within the sector-aligned buffer that it is read into.
    pub fn get_buffer_range(&self, extent: DiskExtent) -> Range<usize> {
        let start_offset = extent.offset as usize % self.sector_bytes;
        start_offset..start_offset + extent.len as usize
    }

    pub fn read_extent(&self, extent: DiskExtent, mut buffer: AlignedBuffer) -> io::Result<AlignedBuffer> {
        #[cfg(test)]
        self.take_injected_error()?;
        self.file.read_exact_at(&mut buffer, self.get_first_sector_offset(extent)).map(|()| buffer)
    }

    #[cfg(test)]
    pub fn take_injected_error(&self) -> io::Result<()> {
        self.injected_errors.lock().pop().map_or(Ok(()), |kind| Err(kind.into()))
    }

    pub fn start_read<T>(
        &self,
        reader: &mut AioReader<T, AlignedBuffer>,
        extent: DiskExtent,
        buffer: AlignedBuffer,
        owner: T,
    ) {
        reader.enqueue_read(owner, &self.file, self.get_first_sector_offset(extent), buffer);
    }

    /// Deletes the file, unless its path no longer exists or now refers to another file.
    pub fn remove_file(&self) -> io::Result<()> {
        let open_metadata = self.file.metadata()?;
        match self.path.symlink_metadata() {
            Ok(path_metadata)
                if (path_metadata.dev(), path_metadata.ino())
                    == (open_metadata.dev(), open_metadata.ino()) =>
            {
                fs::remove_file(&self.path)
            }
            _ => Ok(()),
        }
    }

    fn get_first_sector_offset(&self, extent: DiskExtent) -> u64 {
        get_block_offset(extent.block_index)
            + (extent.offset as usize - self.get_buffer_range(extent).start) as u64
    }
}

/// Returns the generation id and the block bitmap, or `None` if the header chunk is corrupt.
fn parse_header(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let content = chunk::verify_chunk(bytes.get(..chunk::parse_length(bytes.first_chunk()?).ok()?)?).ok()?;
    content
        .split_first_chunk()
        .map(|(generation_id, block_bitmap)| (u64::from_le_bytes(*generation_id), block_bitmap))
}

fn get_block_offset(block_index: u32) -> u64 {
    u64::from(block_index) * DISK_BLOCK_BYTES as u64
}
