//! A client's output buffer, charged to the memory budget.
//!
//! The buffer grows in chunks, so a long reply is never reallocated and its memory is released as it is sent.
//! A large value is not copied into the buffer; it is read slice by slice from a [`StreamedValue`].

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::mem;
use std::sync::Arc;

use arrayvec::ArrayVec;
use bytes::Bytes;

use crate::memory::{KIB, MemoryBudget, MemoryCategory, MemoryCharge, ValueHandle};

const CHUNK_BYTES: usize = 64 * KIB;
/// The target size of one vectored write, which also bounds how much of a large value is decoded ahead.
const MAX_GATHER_BYTES: usize = 512 * KIB;
const MAX_GATHER_PARTS: usize = 64;

pub struct OutputBuffer {
    parts: VecDeque<OutputPart>,
    /// The unsent bytes in `parts`.
    parts_bytes: usize,
    /// The sum of `shared_bytes` in `parts`.
    shared_bytes: usize,
    /// The chunk being written, which follows `parts`. Most replies are sent directly from it.
    tail: Vec<u8>,
    charge: MemoryCharge,
    limit_mode: OutputLimitMode,
    missing_bytes: usize,
}

/// Selects when output is discarded and counted in [`OutputBuffer::missing_bytes`] instead of allocated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum OutputLimitMode {
    Unlimited,
    /// Discards output that alone exceeds the client buffer quota. For a reply that has a reservation.
    ClientQuota,
    /// Also discards output that must wait in the buffer queue, or that exceeds the available memory.
    ClientQuotaAndFreeMemory,
}

/// A value whose slices are produced lazily while it is sent.
pub struct StreamedValue {
    pub total_bytes: usize,
    /// True if each slice allocates memory, in which case the next is produced only after the previous one is sent.
    pub is_copied: bool,
    /// The stored value that the slices keep alive.
    pub stored_value: Option<ValueHandle>,
    pub remaining_slices: Box<dyn Iterator<Item = Bytes> + Send>,
}

impl StreamedValue {
    pub fn from_bytes(bytes: Bytes) -> Self {
        Self {
            total_bytes: bytes.len(),
            is_copied: false,
            stored_value: None,
            remaining_slices: Box::new(std::iter::once(bytes)),
        }
    }
}

struct OutputPart {
    source: PartSource,
    unsent_bytes: usize,
    /// Client buffer memory that has its own charge: a decoded block, or a message for many subscribers.
    shared_bytes: usize,
}

enum PartSource {
    Owned(Vec<u8>),
    /// The last slice of a stored value has its handle.
    Shared(Bytes, Option<ValueHandle>),
    Streamed(StreamedValue),
}

impl OutputPart {
    fn as_unsent_slice(&self) -> &[u8] {
        let bytes: &[u8] = match &self.source {
            PartSource::Owned(bytes) => bytes,
            PartSource::Shared(bytes, _) => bytes,
            PartSource::Streamed(_) => {
                unreachable!("prepare_parts must resolve a streamed part before it is sent")
            }
        };
        &bytes[bytes.len() - self.unsent_bytes..]
    }

    fn get_heap_bytes(&self) -> usize {
        const SHARED_PART_OVERHEAD_BYTES: usize = 128;
        size_of::<Self>()
            + if let PartSource::Owned(bytes) = &self.source {
                bytes.capacity()
            } else {
                SHARED_PART_OVERHEAD_BYTES
            }
    }
}

/// An offset in the output, valid until the next send.
#[derive(Clone, Copy, Debug)]
pub struct OutputCheckpoint(usize);

impl OutputBuffer {
    pub fn new(budget: &Arc<MemoryBudget>) -> Self {
        let charge = budget.charge_bytes(MemoryCategory::ClientBuffers, 0);
        Self {
            parts: VecDeque::new(),
            parts_bytes: 0,
            shared_bytes: 0,
            tail: Vec::new(),
            charge,
            limit_mode: OutputLimitMode::Unlimited,
            missing_bytes: 0,
        }
    }

    /// Returns the number of unsent bytes.
    #[inline]
    pub fn len(&self) -> usize {
        self.parts_bytes + self.tail.len()
    }

    #[inline]
    pub fn is_empty(&self) -> bool {
        self.len() == 0
    }

    /// Returns the charged memory, excluding the content of streamed values.
    pub fn get_heap_bytes(&self) -> usize {
        self.charge.size_bytes()
    }

    /// Returns the memory that the output keeps alive, excluding stored values.
    pub fn get_memory_bytes(&self) -> usize {
        self.get_heap_bytes() + self.shared_bytes
    }

    /// Returns the size of the values that the output references, and that the store has since removed.
    pub fn sum_removed_value_bytes(&self) -> usize {
        let mut stored_values: Vec<_> = (self.parts.iter())
            .filter_map(|part| match &part.source {
                PartSource::Owned(_) => None,
                PartSource::Shared(_, stored_value)
                | PartSource::Streamed(StreamedValue { stored_value, .. }) => stored_value.as_ref(),
            })
            .collect();
        stored_values.dedup();
        stored_values.into_iter().map(ValueHandle::get_removed_bytes).sum()
    }

    /// Appends `bytes`, which must already be encoded.
    #[inline]
    pub fn write_raw_bytes(&mut self, bytes: &[u8]) {
        if let Some(tail) = self.reserve_tail(bytes.len()) {
            tail.extend_from_slice(bytes);
        }
    }

    pub fn write_streamed_value(&mut self, value: StreamedValue) {
        if value.total_bytes > 0 && self.admit_bytes(KIB) {
            self.seal_tail();
            self.push_part(OutputPart {
                unsent_bytes: value.total_bytes,
                shared_bytes: if value.stored_value.is_none() { value.total_bytes } else { 0 },
                source: PartSource::Streamed(value),
            });
        }
    }

    /// Moves all unsent bytes of `other` to the end of this output.
    pub fn append(&mut self, other: &mut Self) {
        if !other.parts.is_empty() {
            self.seal_tail();
        }
        while let Some(part) = other.pop_part(VecDeque::pop_front) {
            self.push_part(part);
        }
        self.write_raw_bytes(&other.tail);
        other.tail.clear();
    }

    #[inline]
    pub fn create_checkpoint(&self) -> OutputCheckpoint {
        OutputCheckpoint(self.len())
    }

    /// Discards everything written since the checkpoint, and resets `missing_bytes`.
    pub fn rewind_to_checkpoint(&mut self, OutputCheckpoint(checkpoint_offset): OutputCheckpoint) {
        self.missing_bytes = 0;
        self.tail.truncate(checkpoint_offset.saturating_sub(self.parts_bytes));
        while self.parts_bytes > checkpoint_offset
            && let Some(mut part) = self.pop_part(VecDeque::pop_back)
        {
            if let PartSource::Owned(bytes) = &mut part.source
                && self.parts_bytes < checkpoint_offset
            {
                let retained_bytes = checkpoint_offset - self.parts_bytes;
                bytes.truncate(bytes.len() - part.unsent_bytes + retained_bytes);
                self.push_part(OutputPart { unsent_bytes: retained_bytes, ..part });
            }
        }
    }

    pub fn clear(&mut self) {
        self.rewind_to_checkpoint(OutputCheckpoint(0));
    }

    #[inline]
    pub fn set_limit_mode(&mut self, limit_mode: OutputLimitMode) {
        self.limit_mode = limit_mode;
    }

    /// Returns the number of discarded bytes. If nonzero, the output is invalid until it is
    /// [rewound](Self::rewind_to_checkpoint).
    #[inline]
    pub fn missing_bytes(&self) -> usize {
        self.missing_bytes
    }

    /// Returns true if the buffered and discarded bytes exceed the per-client hard limit. A long loop should then abort.
    pub fn exceeds_hard_limit(&self) -> bool {
        self.get_heap_bytes() + self.missing_bytes > self.charge.budget().get_client_buffer_hard_limit()
    }

    /// Passes the next slices to `write`, then removes and returns the number of bytes that it wrote.
    pub fn send_bytes(&mut self, write: impl FnOnce(&[IoSlice]) -> io::Result<usize>) -> io::Result<usize> {
        if self.parts.is_empty() && self.tail.capacity() <= CHUNK_BYTES {
            let sent_bytes = write(&[IoSlice::new(&self.tail)])?;
            self.tail.drain(..sent_bytes);
            return Ok(sent_bytes);
        }
        self.seal_tail();
        let ready_part_count = self.prepare_parts();
        let slices: ArrayVec<_, MAX_GATHER_PARTS> =
            self.parts.range(..ready_part_count).map(|part| IoSlice::new(part.as_unsent_slice())).collect();
        let sent_bytes = write(&slices)?;
        drop(slices);
        self.consume_sent_bytes(sent_bytes);
        Ok(sent_bytes)
    }

    /// Returns the whole output if it is contiguous and fits in one chunk.
    #[inline]
    pub fn as_slice(&self) -> Option<&[u8]> {
        (self.parts.is_empty() && self.tail.capacity() <= CHUNK_BYTES).then_some(&self.tail)
    }

    /// Moves all unsent output into `bytes`, for callers that read replies in process.
    pub fn drain_into_vec(&mut self, bytes: &mut Vec<u8>) -> io::Result<()> {
        while !self.is_empty() {
            self.send_bytes(|slices| io::Write::write_vectored(bytes, slices))?;
        }
        Ok(())
    }

    /// Returns the tail with `additional_bytes` of free capacity, or `None` if those bytes must be discarded.
    #[inline]
    pub(super) fn reserve_tail(&mut self, additional_bytes: usize) -> Option<&mut Vec<u8>> {
        (self.tail.capacity() - self.tail.len() >= additional_bytes || self.grow_tail(additional_bytes))
            .then_some(&mut self.tail)
    }

    #[cold]
    fn grow_tail(&mut self, additional_bytes: usize) -> bool {
        if !self.admit_bytes(additional_bytes) {
            return false;
        }
        let mut capacity_bytes = (self.tail.len() + additional_bytes).next_power_of_two().max(256);
        if capacity_bytes > CHUNK_BYTES {
            self.seal_tail();
            capacity_bytes = additional_bytes.max(CHUNK_BYTES);
        }
        let old_capacity = self.tail.capacity();
        self.tail.reserve_exact(capacity_bytes - self.tail.len());
        self.charge.set_size(self.charge.size_bytes() + self.tail.capacity() - old_capacity);
        true
    }

    fn admit_bytes(&mut self, additional_bytes: usize) -> bool {
        // Output of up to two chunks is covered by the budget's safety margin.
        let required_bytes = self.get_heap_bytes() + additional_bytes;
        let budget = self.charge.budget();
        let exceeds_limit = || {
            let other_client_bytes = budget.sum_client_bytes().saturating_sub(self.get_heap_bytes());
            let quota_bytes = budget.get_client_buffer_hard_limit();
            let is_uncontended = other_client_bytes <= budget.get_client_buffer_overdraft() / 2
                || other_client_bytes + required_bytes <= quota_bytes / 2;
            required_bytes > quota_bytes
                || (self.limit_mode == OutputLimitMode::ClientQuotaAndFreeMemory
                    && (!is_uncontended || budget.get_available_bytes() < additional_bytes as isize))
        };
        if self.missing_bytes > 0
            || (self.limit_mode != OutputLimitMode::Unlimited
                && required_bytes > 2 * CHUNK_BYTES
                && exceeds_limit())
        {
            self.missing_bytes += additional_bytes;
        }
        self.missing_bytes == 0
    }

    /// Converts the tail into a part. A mostly empty tail is copied, so that its allocation is reused.
    fn seal_tail(&mut self) {
        let bytes = if self.tail.len() > self.tail.capacity() / 2 || self.tail.capacity() > CHUNK_BYTES {
            self.charge.set_size(self.charge.size_bytes() - self.tail.capacity());
            mem::take(&mut self.tail)
        } else {
            self.tail.drain(..).as_slice().to_vec()
        };
        if !bytes.is_empty() {
            self.push_part(OutputPart {
                unsent_bytes: bytes.len(),
                shared_bytes: 0,
                source: PartSource::Owned(bytes),
            });
        }
    }

    /// Resolves streamed values into slices for the next write, and returns the number of parts ready to send.
    fn prepare_parts(&mut self) -> usize {
        let mut ready_part_count = 0;
        let mut gathered_bytes = 0;
        let mut follows_shared_part = false;
        while ready_part_count < MAX_GATHER_PARTS.min(self.parts.len()) && gathered_bytes < MAX_GATHER_BYTES {
            if let OutputPart { source: PartSource::Streamed(value), unsent_bytes, shared_bytes } =
                &mut self.parts[ready_part_count]
            {
                if value.is_copied && follows_shared_part {
                    break;
                }
                let slice = value.remaining_slices.next().expect("streamed slices must sum to total_bytes");
                *unsent_bytes -= slice.len();
                let is_last = *unsent_bytes == 0;
                let copied_bytes = if value.is_copied { slice.len() } else { 0 };
                self.shared_bytes += copied_bytes;
                let part = OutputPart {
                    unsent_bytes: slice.len(),
                    shared_bytes: copied_bytes + if is_last { *shared_bytes } else { 0 },
                    source: PartSource::Shared(slice, value.stored_value.take_if(|_| is_last)),
                };
                if is_last {
                    self.parts[ready_part_count] = part;
                } else {
                    self.charge.set_size(self.charge.size_bytes() + part.get_heap_bytes());
                    self.parts.insert(ready_part_count, part);
                }
            }
            follows_shared_part = matches!(self.parts[ready_part_count].source, PartSource::Shared(..));
            gathered_bytes += self.parts[ready_part_count].unsent_bytes;
            ready_part_count += 1;
        }
        ready_part_count
    }

    fn consume_sent_bytes(&mut self, mut sent_bytes: usize) {
        while let Some(part) = self.parts.front_mut() {
            if sent_bytes < part.unsent_bytes {
                part.unsent_bytes -= sent_bytes;
                self.parts_bytes -= sent_bytes;
                return;
            }
            sent_bytes -= part.unsent_bytes;
            self.pop_part(VecDeque::pop_front);
        }
        self.parts.shrink_to(MAX_GATHER_PARTS);
    }

    fn push_part(&mut self, part: OutputPart) {
        self.parts_bytes += part.unsent_bytes;
        self.shared_bytes += part.shared_bytes;
        self.charge.set_size(self.charge.size_bytes() + part.get_heap_bytes());
        self.parts.push_back(part);
    }

    fn pop_part(&mut self, pop: fn(&mut VecDeque<OutputPart>) -> Option<OutputPart>) -> Option<OutputPart> {
        let part = pop(&mut self.parts)?;
        self.parts_bytes -= part.unsent_bytes;
        self.shared_bytes -= part.shared_bytes;
        self.charge.set_size(self.charge.size_bytes() - part.get_heap_bytes());
        Some(part)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::memory::MIB;

    #[test]
    fn byte_order_is_preserved_across_rewinds_appends_and_short_writes() {
        for seed in 0..30 {
            let mut rng = fastrand::Rng::with_seed(seed);
            let budget = MemoryBudget::new(64 * MIB);
            let (mut output, mut other) = (OutputBuffer::new(&budget), OutputBuffer::new(&budget));
            let (mut expected, mut sent_output) = (Vec::new(), Vec::new());
            for _ in 0..100 {
                let checkpoint = output.create_checkpoint();
                let length_bits = rng.u32(..18);
                let bytes = vec![rng.u8(..); rng.usize(..1 << length_bits)];
                let target = if rng.bool() { &mut output } else { &mut other };
                if rng.bool() {
                    target.write_raw_bytes(&bytes);
                } else {
                    let slices: Vec<_> = bytes.chunks(1000).map(Bytes::copy_from_slice).collect();
                    target.write_streamed_value(StreamedValue {
                        total_bytes: bytes.len(),
                        is_copied: rng.bool(),
                        stored_value: None,
                        remaining_slices: Box::new(slices.into_iter()),
                    });
                }
                output.append(&mut other);
                if rng.u8(..4) == 0 {
                    output.rewind_to_checkpoint(checkpoint)
                } else {
                    expected.extend(bytes)
                }
                if rng.u8(..4) == 0 && !output.is_empty() {
                    let short_write = |slices: &[IoSlice]| {
                        io::Write::write(&mut sent_output, &slices[0][..rng.usize(..=slices[0].len())])
                    };
                    output.send_bytes(short_write).unwrap();
                }
            }
            output.drain_into_vec(&mut sent_output).unwrap();
            assert!(sent_output == expected, "seed {seed}");
            assert_eq!(output.get_memory_bytes(), output.get_heap_bytes(), "seed {seed}");
            assert!(
                budget.get_charged_bytes(MemoryCategory::ClientBuffers) <= 4 * CHUNK_BYTES,
                "seed {seed}"
            );
        }
    }

    #[test]
    fn limited_output_counts_excess_bytes_without_allocating() {
        let budget = MemoryBudget::new(16 * MIB);
        let mut output = OutputBuffer::new(&budget);
        output.write_raw_bytes(b"kept");
        let checkpoint = output.create_checkpoint();
        output.set_limit_mode(OutputLimitMode::ClientQuotaAndFreeMemory);
        (0..100).for_each(|_| output.write_raw_bytes(&[0; MIB]));
        assert!(output.exceeds_hard_limit() && output.missing_bytes() > 90 * MIB);
        assert!(
            budget.get_charged_bytes(MemoryCategory::ClientBuffers) <= budget.get_client_buffer_hard_limit()
        );
        output.rewind_to_checkpoint(checkpoint);
        assert_eq!((output.len(), output.missing_bytes()), (4, 0));
    }
}
