//! The memory limit: one budget that all components charge, checked against the measured resident size (RSS).

mod budget;
mod client_buffers;
mod quota;
mod reservation;
mod shared_charge;
mod untracked;

pub use budget::{MemoryBudget, MemoryCategory, MemoryCharge};
pub use quota::{PROCESS_BASELINE_BYTES, Quota};
pub use reservation::MemoryReservation;
pub use shared_charge::{KeyReference, SharedCharge, ValueHandle};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;
