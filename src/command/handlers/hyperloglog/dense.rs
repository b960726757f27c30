//! The dense encoding: 6 bits for each register, least significant bit first, so 3 bytes hold a *group* of 4.

use super::estimate::{self, RankHistogram};
use super::value::REGISTER_COUNT;
use crate::store::run_with_simd;

const REGISTER_BITS: usize = 6;
const REGISTER_MASK: u8 = (1 << REGISTER_BITS) - 1;
const GROUP_REGISTERS: usize = 4;
const GROUP_BYTES: usize = 3;
const GROUP_COUNT: usize = REGISTER_COUNT / GROUP_REGISTERS;
pub const ENCODED_BYTES: usize = GROUP_COUNT * GROUP_BYTES;

/// Sets register `index` of `encoded` to `rank` if that is higher. Returns true if it changed.
#[inline]
pub fn raise_register(encoded: &mut [u8], index: usize, rank: u8) -> bool {
    let group = &mut encoded.as_chunks_mut::<GROUP_BYTES>().0[index / GROUP_REGISTERS];
    let group_bits = u32::from_le_bytes([group[0], group[1], group[2], 0]);
    let shift_bits = index % GROUP_REGISTERS * REGISTER_BITS;
    let old_rank = (group_bits >> shift_bits) as u8 & REGISTER_MASK;
    if rank > old_rank {
        let new_bits = group_bits + (u32::from(rank - old_rank) << shift_bits);
        group.copy_from_slice(&new_bits.to_le_bytes()[..GROUP_BYTES]);
    }
    rank > old_rank
}

/// All registers, with one byte each. Row `n` has register `n` of every group, which lets the loops vectorize.
pub struct Registers([[u8; GROUP_COUNT]; GROUP_REGISTERS]);

impl Default for Registers {
    fn default() -> Self {
        Self([[0; _]; _])
    }
}

impl Registers {
    #[inline]
    pub fn raise_register(&mut self, index: usize, rank: u8) {
        let register = &mut self.0[index % GROUP_REGISTERS][index / GROUP_REGISTERS];
        *register = rank.max(*register);
    }

    /// Returns the index and rank of each register that is not zero, in index order.
    pub fn iter_nonzero(&self) -> impl Iterator<Item = (usize, u8)> {
        /// Consecutive groups that are checked for zeros together.
        const BLOCK_GROUPS: usize = 8;
        (0..GROUP_COUNT / BLOCK_GROUPS)
            .filter(|&block_index| {
                self.0.iter().any(|row| row.as_chunks().0[block_index] != [0; BLOCK_GROUPS])
            })
            .flat_map(|block_index| {
                let first_index = block_index * BLOCK_GROUPS * GROUP_REGISTERS;
                first_index..first_index + BLOCK_GROUPS * GROUP_REGISTERS
            })
            .map(|index| (index, self.0[index % GROUP_REGISTERS][index / GROUP_REGISTERS]))
            .filter(|(_, rank)| *rank > 0)
    }

    /// Raises each register to its rank in `encoded`.
    pub fn merge_dense(&mut self, encoded: &[u8]) {
        let groups = &encoded.as_chunks::<GROUP_BYTES>().0[..GROUP_COUNT];
        let [first_row, second_row, third_row, fourth_row] = &mut self.0;
        run_with_simd(
            #[inline(always)]
            move || {
                for (index, &[low, middle, high]) in (0..GROUP_COUNT).zip(groups) {
                    first_row[index] = first_row[index].max(low & REGISTER_MASK);
                    second_row[index] = second_row[index].max((low >> 6 | middle << 2) & REGISTER_MASK);
                    third_row[index] = third_row[index].max((middle >> 4 | high << 4) & REGISTER_MASK);
                    fourth_row[index] = fourth_row[index].max(high >> 2);
                }
            },
        );
    }

    pub fn encode_dense(&self, encoded: &mut [u8]) {
        let groups = &mut encoded.as_chunks_mut::<GROUP_BYTES>().0[..GROUP_COUNT];
        let [first_row, second_row, third_row, fourth_row] = &self.0;
        run_with_simd(
            #[inline(always)]
            move || {
                for (index, group) in (0..GROUP_COUNT).zip(groups) {
                    group[0] = first_row[index] | second_row[index] << 6;
                    group[1] = second_row[index] >> 2 | third_row[index] << 4;
                    group[2] = third_row[index] >> 4 | fourth_row[index] << 2;
                }
            },
        );
    }

    pub fn estimate_count(&self) -> i64 {
        let mut histogram: RankHistogram = [0; _];
        // About 20 ranks occur, and one vectorized pass for each is faster than one increment for each register.
        run_with_simd(
            #[inline(always)]
            || {
                let mut remaining_count = REGISTER_COUNT as u32;
                for (rank, register_count) in (0..).zip(&mut histogram) {
                    *register_count = self.count_registers(rank);
                    remaining_count -= *register_count;
                    if remaining_count == 0 {
                        break;
                    }
                }
            },
        );
        estimate::estimate_count(&histogram)
    }

    #[inline(always)]
    fn count_registers(&self, rank: u8) -> u32 {
        /// Each lane counts 128 registers, so it cannot overflow.
        const LANE_COUNT: usize = 128;
        let mut lane_counts = [0u8; LANE_COUNT];
        for block in self.0.as_flattened().as_chunks::<LANE_COUNT>().0 {
            for (lane_count, register) in lane_counts.iter_mut().zip(block) {
                *lane_count += u8::from(*register == rank);
            }
        }
        lane_counts.iter().map(|&lane_count| u32::from(lane_count)).sum()
    }
}
