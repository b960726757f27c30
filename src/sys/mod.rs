//! Wrappers around the operating system, the C library and the allocator. No other module calls them directly.

pub mod aio;
pub mod allocator;
pub mod cgroup;
pub mod clock;
pub mod code_pages;
pub mod cpu;
pub mod files;
pub mod mapping;
pub mod printf;
pub mod process;
pub mod sanitizer;
