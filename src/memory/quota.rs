//! Every share of the memory limit. `docs/memory.md` has the same table, and a test compares the two.

use super::{KIB, MIB};

/// The resident size of an empty server: code, stacks and fixed tables.
pub const PROCESS_BASELINE_BYTES: usize = 8 * MIB;

/// A maximum size that is derived from the memory limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Quota {
    /// Kept free for growth between two RSS measurements.
    Margin,
    /// Kept free by proactive reclaiming, so that no small write waits for a long scan.
    LowWatermark,
    /// Kept free by writes once too few keys are evictable, so that a full cache can be read and emptied.
    ReadReserve,
    /// The part of `ReadReserve` that a transaction or a script may write to after its first change.
    AtomicReserve,

    /// All dictionaries and their tables, including retired ones.
    Dictionaries,
    DictionarySamples,
    Tracking,
    Leases,
    SlowLog,
    /// The source code of the function libraries. It fits in `EffectQueue`.
    Libraries,
    /// The pool of disk read buffers.
    DiskBuffers,
    /// The effects that are queued for one replica.
    EffectQueue,
    SnapshotBacklog,

    /// All buffered requests and replies. It is also the largest request, reply and string.
    ClientBuffers,
    /// The memory that running commands obtain by eviction, together.
    CommandMemory,
    /// The Lua heap of EVAL, and that of the functions.
    Scripts,
    DiskReads,
    /// The messages of an incomplete atomic group on a replica.
    ReplicatedGroup,
    /// Free pages that the allocator may keep resident.
    DirtyPages,

    Locks,
    /// New values that stay uncompressed in a full cache.
    WindowQueue,
    /// Frequently read values that stay uncompressed in a full cache.
    HotQueue,
    /// Raw blobs that wait for compression in a full cache.
    CompressionBacklog,
    /// The size of the demoted queue up to which it accepts values that cannot be moved to disk. Each of them
    /// displaces thousands of stubs.
    NonDemotableValues,
    /// One value in the disk tier. Moving a larger one would block a worker for too long.
    DemotedValue,
    /// One page in the HTTP proxy's cache.
    ProxiedPage,
}

impl Quota {
    /// Returns the size of this quota under a memory limit of `limit_bytes`.
    #[inline]
    pub fn compute_bytes(self, limit_bytes: usize) -> usize {
        match self {
            Self::Margin => (limit_bytes / 128).clamp(384 * KIB, 64 * MIB),
            Self::LowWatermark => (limit_bytes / 128 + 256 * KIB).clamp(512 * KIB, 256 * MIB),
            Self::ReadReserve => (limit_bytes / 16).min(64 * MIB),
            Self::AtomicReserve => Self::ReadReserve.compute_bytes(limit_bytes) / 2,

            Self::Dictionaries => limit_bytes / 32 + 512 * KIB,
            Self::DictionarySamples => (limit_bytes / 32).max(limit_bytes / 64 + 256 * KIB),
            Self::Tracking | Self::Leases | Self::EffectQueue => limit_bytes / 16,
            Self::SlowLog | Self::Libraries => limit_bytes / 32,
            Self::DiskBuffers => limit_bytes / 24,
            Self::SnapshotBacklog => (limit_bytes / 256).clamp(256 * KIB, 16 * MIB),

            Self::ClientBuffers => {
                (limit_bytes.saturating_sub(PROCESS_BASELINE_BYTES) / 5 * 2).max(limit_bytes / 8)
            }
            Self::CommandMemory | Self::DiskReads => limit_bytes / 4,
            Self::Scripts => (limit_bytes / 4).min(1024 * MIB),
            Self::ReplicatedGroup | Self::DirtyPages => limit_bytes / 8,

            Self::Locks => limit_bytes / 8,
            Self::WindowQueue => limit_bytes / 64,
            Self::HotQueue | Self::ProxiedPage => limit_bytes / 16,
            Self::CompressionBacklog => limit_bytes / 32,
            Self::NonDemotableValues => limit_bytes / 4,
            Self::DemotedValue => (limit_bytes / 10).min(64 * MIB),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Quota::*;
    use super::*;

    const FREE_QUOTAS: &[Quota] = &[Margin, LowWatermark, ReadReserve];
    const LONG_LIVED_QUOTAS: &[Quota] = &[
        Dictionaries,
        DictionarySamples,
        Tracking,
        Leases,
        SlowLog,
        Libraries,
        DiskBuffers,
        EffectQueue,
        SnapshotBacklog,
    ];
    const SHORT_LIVED_QUOTAS: &[Quota] =
        &[ClientBuffers, CommandMemory, Scripts, DiskReads, ReplicatedGroup, DirtyPages];
    const KEY_QUOTAS: &[Quota] = &[Locks, WindowQueue, HotQueue, CompressionBacklog, NonDemotableValues];
    /// These limit a part of another quota, or one value.
    const NESTED_QUOTAS: &[Quota] = &[AtomicReserve, DemotedValue, ProxiedPage];

    fn sum_quota_bytes(quotas: &[Quota], limit_bytes: usize) -> usize {
        quotas.iter().map(|quota| quota.compute_bytes(limit_bytes)).sum()
    }

    /// Returns the powers of two from `min_mib` MiB to 1 TiB.
    fn iter_limits(min_mib: usize) -> impl Iterator<Item = usize> {
        ((min_mib * MIB).ilog2()..=40).map(|exponent| 1 << exponent)
    }

    #[test]
    fn largest_value_fits_beside_its_request() {
        for limit_bytes in iter_limits(16) {
            let total_bytes = PROCESS_BASELINE_BYTES
                + sum_quota_bytes(&[Margin, ReadReserve, ClientBuffers, ClientBuffers], limit_bytes);
            assert!(total_bytes <= limit_bytes, "{total_bytes} > {limit_bytes}");
        }
    }

    #[test]
    fn each_short_lived_quota_fits_beside_all_free_and_long_lived_quotas() {
        for limit_bytes in iter_limits(64) {
            let fixed_bytes = PROCESS_BASELINE_BYTES
                + sum_quota_bytes(FREE_QUOTAS, limit_bytes)
                + sum_quota_bytes(LONG_LIVED_QUOTAS, limit_bytes);
            for quota in SHORT_LIVED_QUOTAS {
                let total_bytes = fixed_bytes + quota.compute_bytes(limit_bytes);
                assert!(total_bytes <= limit_bytes, "{quota:?}: {total_bytes} > {limit_bytes}");
            }
        }
    }

    #[test]
    fn clients_a_script_and_its_command_fit_together() {
        for limit_bytes in iter_limits(128) {
            let total_bytes = PROCESS_BASELINE_BYTES
                + sum_quota_bytes(
                    &[Margin, LowWatermark, ClientBuffers, Scripts, CommandMemory],
                    limit_bytes,
                );
            assert!(total_bytes <= limit_bytes, "{total_bytes} > {limit_bytes}");
        }
    }

    #[test]
    fn documented_table_has_the_size_of_every_quota() {
        let page = include_str!("../../docs/memory.md");
        let quotas = [FREE_QUOTAS, LONG_LIVED_QUOTAS, SHORT_LIVED_QUOTAS, KEY_QUOTAS, NESTED_QUOTAS].concat();
        for &quota in &quotas {
            let format_size = |limit_mib| {
                let size_mib = quota.compute_bytes(limit_mib * MIB) as f64 / MIB as f64;
                format!("| {} ", (size_mib * 10.0).round() / 10.0)
            };
            let row_start = format!("| `{quota:?}` {}|", [16, 256, 16384].map(format_size).concat());
            assert!(page.contains(&row_start), "docs/memory.md has no row that starts with {row_start}");
        }
        assert_eq!(quotas.len(), ProxiedPage as usize + 1, "a quota is in no group");
    }
}
