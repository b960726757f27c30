//! `maxmemory`: its units, its minimum and its default.

use std::path::Path;
use std::sync::LazyLock;

use super::Config;
use crate::memory::{KIB, MIB};
use crate::sys::cgroup;
use crate::sys::process::{get_address_space_limit, get_physical_memory_bytes};

/// Below this limit, the process's own overhead leaves no memory for keys.
const MIN_LIMIT_BYTES: usize = 16 * MIB;

/// Redis's units: `1m` is decimal and `1mb` binary.
const SIZE_UNITS: [(&str, usize); 11] = [
    ("", 1),
    ("b", 1),
    ("k", 1_000),
    ("kb", 1 << 10),
    ("kib", 1 << 10),
    ("m", 1_000_000),
    ("mb", 1 << 20),
    ("mib", 1 << 20),
    ("g", 1_000_000_000),
    ("gb", 1 << 30),
    ("gib", 1 << 30),
];

#[derive(Debug, PartialEq)]
struct DefaultMemoryLimit {
    limit_bytes: usize,
    source: &'static str,
}

impl DefaultMemoryLimit {
    fn from_system_memory(
        physical_bytes: usize,
        cgroup_limit_bytes: Option<usize>,
        address_space_bytes: Option<usize>,
    ) -> Self {
        // A limit above physical memory has no effect. gVisor and LXC report the limit as physical memory, in KiB.
        let (limit_bytes, source) = match cgroup_limit_bytes
            .filter(|&system_limit_bytes| system_limit_bytes / KIB <= physical_bytes / KIB)
        {
            Some(system_limit_bytes) => (system_limit_bytes / 4 * 3, "75% of the cgroup's limit"),
            None => (physical_bytes / 4, "25% of physical memory"),
        };
        let (limit_bytes, source) = match address_space_bytes {
            Some(system_limit_bytes) if system_limit_bytes / 4 < limit_bytes => {
                (system_limit_bytes / 4, "25% of `ulimit -v`")
            }
            _ => (limit_bytes, source),
        };
        match limit_bytes {
            ..MIN_LIMIT_BYTES => Self { limit_bytes: MIN_LIMIT_BYTES, source: "the minimum" },
            limit_bytes => Self { limit_bytes, source },
        }
    }
}

static DEFAULT_LIMIT: LazyLock<DefaultMemoryLimit> = LazyLock::new(|| {
    let root_path = Path::new("/");
    let physical_bytes = cgroup::read_total_memory(root_path).unwrap_or_else(get_physical_memory_bytes);
    DefaultMemoryLimit::from_system_memory(
        physical_bytes,
        cgroup::read_memory_limit(root_path),
        get_address_space_limit(),
    )
});

pub(super) fn parse_limit(text: &str) -> Result<usize, String> {
    match parse_byte_size(text).ok_or("argument must be a memory value")? {
        0 => Ok(DEFAULT_LIMIT.limit_bytes),
        1..MIN_LIMIT_BYTES => Err("argument must be at least 16mb, or 0 for the default".into()),
        size_bytes => Ok(size_bytes),
    }
}

pub(super) fn parse_byte_size(text: &str) -> Option<usize> {
    let digits = text.trim_end_matches(|letter: char| letter.is_ascii_alphabetic());
    let (_, unit_bytes) =
        SIZE_UNITS.iter().find(|(name, _)| name.eq_ignore_ascii_case(&text[digits.len()..]))?;
    digits
        .parse::<usize>()
        .ok()?
        .checked_mul(*unit_bytes)
        .filter(|&size_bytes| isize::try_from(size_bytes).is_ok())
}

impl Config {
    /// Describes how `maxmemory` was determined, for the startup log.
    pub fn describe_maxmemory_source(&self) -> &'static str {
        if self.maxmemory == DEFAULT_LIMIT.limit_bytes { DEFAULT_LIMIT.source } else { "as configured" }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const GIB: usize = 1 << 30;

    #[test]
    fn size_units_match_redis() {
        assert_eq!(parse_limit("100m"), Ok(100_000_000));
        assert_eq!(parse_limit("100MB"), Ok(100 * MIB));
        assert_eq!(parse_limit("16777216"), Ok(16 * MIB));
        assert_eq!(parse_limit("0"), Ok(DEFAULT_LIMIT.limit_bytes));
        for invalid_text in ["", "mb", "1.5gb", "-1", "16m", "1tb", "20000000000gb", "10000000000gb", "1 gb"]
        {
            assert!(parse_limit(invalid_text).is_err(), "{invalid_text}");
        }
    }

    #[test]
    fn default_limit_uses_cgroup_limit_or_physical_memory() {
        let compute_limit = |cgroup_limit_bytes| {
            DefaultMemoryLimit::from_system_memory(8 * GIB, cgroup_limit_bytes, None).limit_bytes
        };
        assert_eq!(compute_limit(Some(GIB)), 768 * MIB);
        assert_eq!(compute_limit(Some(8 * GIB)), 6144 * MIB);
        assert_eq!(compute_limit(Some(9 * GIB)), 2048 * MIB);
        assert_eq!(
            DefaultMemoryLimit::from_system_memory(8 * GIB, None, Some(4 * GIB)).limit_bytes,
            1024 * MIB
        );
        assert_eq!(
            DefaultMemoryLimit::from_system_memory(8 * GIB, Some(GIB), Some(4 * GIB)).limit_bytes,
            768 * MIB
        );
        assert_eq!(compute_limit(None), 2048 * MIB);
        assert_eq!(compute_limit(Some(1 << 20)), MIN_LIMIT_BYTES);
    }
}
