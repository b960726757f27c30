//! CPU cache hints.
#![allow(unsafe_code)]

/// Prefetches the cache line at `address`, which need not be valid.
#[inline(always)]
pub fn prefetch_address(address: *const u8) {
    // SAFETY: a prefetch is a hint. It never faults and has no observable effect.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
    }
    // SAFETY: as above.
    #[cfg(target_arch = "aarch64")]
    unsafe {
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, preserves_flags));
    }
}
