//! AddressSanitizer annotations for memory that `malloc` does not manage. They compile to nothing, except under
//! `scripts/sanitize`.
#![allow(unsafe_code)]

#[cfg(address_sanitizer)]
unsafe extern "C" {
    // These access only the sanitizer's shadow memory.
    safe fn __asan_poison_memory_region(address: *const u8, size_bytes: usize);
    safe fn __asan_unpoison_memory_region(address: *const u8, size_bytes: usize);
    safe fn __asan_address_is_poisoned(address: *const u8) -> std::ffi::c_int;
}

/// Makes the sanitizer report any access to the `size_bytes` at `address`.
#[inline(always)]
#[cfg_attr(not(address_sanitizer), expect(unused_variables))]
pub fn poison_region(address: *const u8, size_bytes: usize) {
    #[cfg(address_sanitizer)]
    __asan_poison_memory_region(address, size_bytes);
}

/// Reverts [`poison_region`].
#[inline(always)]
#[cfg_attr(not(address_sanitizer), expect(unused_variables))]
pub fn unpoison_region(address: *const u8, size_bytes: usize) {
    #[cfg(address_sanitizer)]
    __asan_unpoison_memory_region(address, size_bytes);
}

#[cfg(address_sanitizer)]
pub fn is_poisoned(address: *const u8) -> bool {
    __asan_address_is_poisoned(address) != 0
}
