//! The limits and charges of client buffers.

use std::sync::Arc;

use bytes::Bytes;

use super::{MemoryBudget, MemoryCategory, MemoryCharge, Quota};

impl MemoryBudget {
    /// Returns the limit on the total of all client buffers, which is also the largest request or reply.
    pub fn get_client_buffer_hard_limit(&self) -> usize {
        self.get_quota_bytes(Quota::ClientBuffers)
    }

    /// Returns the amount by which buffers may exceed their quota, so that the largest request can always finish.
    pub fn get_client_buffer_overdraft(&self) -> usize {
        self.get_client_buffer_hard_limit() / 4
    }

    /// Returns the memory that counts against the client buffer quota.
    pub fn sum_client_bytes(&self) -> usize {
        self.get_charged_bytes(MemoryCategory::ClientBuffers)
            + self.get_charged_bytes(MemoryCategory::RemovedValues)
    }

    /// Wraps `bytes`, charging them as a client buffer until the last slice of them is dropped.
    pub fn track_client_buffer(self: &Arc<Self>, bytes: Vec<u8>) -> Bytes {
        struct ChargedBuffer {
            bytes: Vec<u8>,
            _charge: MemoryCharge,
        }
        impl AsRef<[u8]> for ChargedBuffer {
            fn as_ref(&self) -> &[u8] {
                &self.bytes
            }
        }
        Bytes::from_owner(ChargedBuffer {
            _charge: self.charge_bytes(MemoryCategory::ClientBuffers, bytes.capacity()),
            bytes,
        })
    }
}
