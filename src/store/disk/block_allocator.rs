//! Tracks which blocks are in use, and selects the blocks to reclaim.
//!
//! Each block counts the bytes that stubs, reads and exports reference. It is free only when that count is zero,
//! so a retained extent is never overwritten.

use std::collections::BTreeSet;
use std::time::{Duration, Instant};

use super::DISK_BLOCK_BYTES;
use crate::store::stub::DiskExtent;

/// After a failed write, its block is not reused and the file does not grow for this duration.
const QUARANTINE_DURATION: Duration = Duration::from_secs(30);

/// How the values in a victim block are handled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum ReclaimAction {
    /// The block is sparse, so its values are copied to another block.
    Rewrite,
    Evict,
    /// The block's write failed.
    Lost,
}

#[derive(Clone, Copy, Default)]
struct BlockState {
    referenced_bytes: u64,
    /// The value of `write_count` when the block's write completed; `None` until then.
    write_sequence_number: Option<u64>,
    reclaim_action: Option<ReclaimAction>,
}

pub struct BlockAllocator {
    /// One entry per block of the file so far. Block 0 is the header.
    blocks: Vec<BlockState>,
    max_block_count: usize,
    free_blocks: BTreeSet<u32>,
    /// Retained for a snapshot that may still be loaded.
    recovered_blocks: Vec<u32>,
    quarantine: Option<(Instant, Vec<u32>)>,
    write_count: u64,
    /// `Some` while reclamation is requested: the block count of the largest value that requested it.
    pub requested_block_count: Option<usize>,
}

impl BlockAllocator {
    pub fn new(max_block_count: u32, recovered_blocks: &[u32]) -> Self {
        let mut blocks =
            vec![
                BlockState::default();
                recovered_blocks.last().map_or(1, |last_block_index| *last_block_index as usize + 1)
            ];
        for &block_index in recovered_blocks {
            blocks[block_index as usize] =
                BlockState { referenced_bytes: 1, write_sequence_number: Some(0), reclaim_action: None };
        }
        let free_blocks = (1..blocks.len() as u32)
            .filter(|&block_index| blocks[block_index as usize].referenced_bytes == 0)
            .collect();
        Self {
            blocks,
            max_block_count: max_block_count as usize,
            free_blocks,
            recovered_blocks: recovered_blocks.to_vec(),
            quarantine: None,
            write_count: 0,
            requested_block_count: None,
        }
    }

    /// Allocates a block, retained until [`Self::complete_write`]. The last few blocks are reserved for rewrites.
    pub fn allocate_block(&mut self, is_rewrite: bool) -> Option<u32> {
        if !is_rewrite && !self.check_capacity(DISK_BLOCK_BYTES) || self.count_available_blocks() == 0 {
            return None;
        }
        let block_index = self.free_blocks.pop_first().unwrap_or_else(|| {
            self.blocks.push(BlockState::default());
            self.blocks.len() as u32 - 1
        });
        self.blocks[block_index as usize] = BlockState { referenced_bytes: 1, ..BlockState::default() };
        Some(block_index)
    }

    /// Returns true if `size_bytes` of new values fit. Requests reclamation if few blocks would remain.
    pub fn check_capacity(&mut self, size_bytes: usize) -> bool {
        if let Some((_, failed_blocks)) =
            self.quarantine.take_if(|(started_at, _)| started_at.elapsed() > QUARANTINE_DURATION)
        {
            for block_index in failed_blocks {
                self.release_block_bytes(block_index, 1);
            }
        }
        let block_count = size_bytes.div_ceil(DISK_BLOCK_BYTES);
        if self.needs_more_blocks(block_count) {
            self.requested_block_count = self.requested_block_count.max(Some(block_count));
        }
        self.count_available_blocks() >= self.count_blocks_per_reclaim_batch() + block_count
    }

    pub fn complete_write(&mut self, block_index: u32, is_success: bool) {
        self.write_count += 1;
        self.blocks[block_index as usize].write_sequence_number = Some(self.write_count);
        if is_success {
            return self.release_block_bytes(block_index, 1);
        }
        self.blocks[block_index as usize].reclaim_action = Some(ReclaimAction::Lost);
        self.quarantine.get_or_insert_with(|| (Instant::now(), Vec::new())).1.push(block_index);
        self.requested_block_count.get_or_insert(1);
    }

    pub fn retain_extent(&mut self, extent: DiskExtent) {
        self.blocks[extent.block_index as usize].referenced_bytes += u64::from(extent.len);
    }

    pub fn release_extent(&mut self, extent: DiskExtent) {
        self.release_block_bytes(extent.block_index, extent.len.into());
    }

    pub fn is_recovered(&self, extent: DiskExtent) -> bool {
        self.recovered_blocks.binary_search(&extent.block_index).is_ok()
    }

    pub fn release_recovered_blocks(&mut self) {
        for block_index in std::mem::take(&mut self.recovered_blocks) {
            self.release_block_bytes(block_index, 1);
        }
    }

    /// Returns true if reclamation is in progress and the blocks for new values are nearly exhausted.
    pub fn is_backlogged(&self) -> bool {
        self.requested_block_count.is_some()
            && self.count_available_blocks() <= 2 * self.count_blocks_per_reclaim_batch()
    }

    /// Selects more victims if few blocks are free: sparse blocks first, emptiest first, and then the oldest.
    /// Returns the reclaim action of every block.
    pub fn select_victim_blocks(&mut self) -> Vec<Option<ReclaimAction>> {
        // No single value may empty the tier.
        let requested_block_count =
            self.requested_block_count.unwrap_or(1).min(self.count_usable_blocks() / 8);
        let victim_count = if self.needs_more_blocks(requested_block_count) {
            requested_block_count.max(2 * self.count_blocks_per_reclaim_batch())
        } else {
            0
        };
        let is_sparse = |block: &BlockState| block.referenced_bytes <= DISK_BLOCK_BYTES as u64 / 2;
        let mut candidates: Vec<_> = self
            .blocks
            .iter_mut()
            .filter(|block| block.write_sequence_number.is_some() && block.reclaim_action.is_none())
            .collect();
        candidates.sort_by_key(|block| {
            if is_sparse(block) { (None, block.referenced_bytes) } else { (block.write_sequence_number, 0) }
        });
        for block in candidates.into_iter().take(victim_count) {
            block.reclaim_action =
                Some(if is_sparse(block) { ReclaimAction::Rewrite } else { ReclaimAction::Evict });
        }
        self.blocks.iter().map(|block| block.reclaim_action).collect()
    }

    pub fn list_used_blocks(&self) -> Vec<u32> {
        let is_used = |block: &BlockState| {
            block.referenced_bytes > 0 && block.reclaim_action != Some(ReclaimAction::Lost)
        };
        (0..)
            .zip(&self.blocks)
            .filter(|(_, block)| is_used(block))
            .map(|(block_index, _)| block_index)
            .collect()
    }

    pub fn sum_live_bytes(&self) -> u64 {
        // A block that is not written yet has one extra reference byte, which keeps it allocated.
        let unwritten_block_count = self
            .blocks
            .iter()
            .filter(|block| block.write_sequence_number.is_none() && block.referenced_bytes > 0)
            .count();
        self.blocks.iter().map(|block| block.referenced_bytes).sum::<u64>() - unwritten_block_count as u64
    }

    fn release_block_bytes(&mut self, block_index: u32, released_bytes: u64) {
        let block = &mut self.blocks[block_index as usize];
        block.referenced_bytes -= released_bytes;
        if block.referenced_bytes == 0 {
            *block = BlockState::default();
            self.free_blocks.insert(block_index);
        }
    }

    fn needs_more_blocks(&self, block_count: usize) -> bool {
        self.count_available_blocks() <= 3 * self.count_blocks_per_reclaim_batch() + block_count
    }

    fn count_usable_blocks(&self) -> usize {
        if self.quarantine.is_some() { self.blocks.len() } else { self.max_block_count }
    }

    fn count_available_blocks(&self) -> usize {
        self.free_blocks.len() + self.count_usable_blocks() - self.blocks.len()
    }

    /// Returns the number of blocks in a reclaim batch: the usable block count divided by 64, and at least 1. Blocks are
    /// reclaimed in batches, because each pass scans all stubs.
    fn count_blocks_per_reclaim_batch(&self) -> usize {
        (self.count_usable_blocks() / 64).max(1)
    }
}
