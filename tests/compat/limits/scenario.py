"""Draws a server's settings and its clients' behavior from a seed."""

from dataclasses import dataclass
from random import Random

KIB = 1 << 10
MIB = 1 << 20
LIMIT_CHOICES_MIB = [16, 20, 32, 48, 64, 128, 256]
SLOW_BYTES_PER_SECOND_CHOICES = [30 * KIB, 500 * KIB, 4 * MIB]


class CheckError(Exception):
    """The server violated a documented guarantee."""


def compute_client_quota_bytes(limit_bytes: int) -> int:
    return (limit_bytes - 8 * MIB) * 2 // 5


def compute_script_quota_bytes(limit_bytes: int) -> int:
    return limit_bytes // 4


def compute_atomic_write_bytes(limit_bytes: int) -> int:
    """Returns the bytes that a transaction or script can write without exceeding its reserve."""
    return limit_bytes // 64


def draw_log_uniform(random: Random, minimum: int, maximum: int) -> int:
    return int(minimum * (maximum / minimum) ** random.random())


@dataclass(frozen=True)
class TransferProfile:
    """The behavior of one client that writes and reads strings."""

    is_http: bool
    min_value_bytes: int
    max_value_bytes: int
    # None for a client that transfers at full speed.
    bytes_per_second: int | None = None


@dataclass(frozen=True)
class Scenario:
    seed: int
    # The limit at startup, followed by the other values that CONFIG SET selects.
    limits_mib: tuple[int, ...]
    thread_count: int
    policy: str
    compression: str
    has_disk_tier: bool
    transfer_profiles: tuple[TransferProfile, ...]
    mixed_client_count: int
    atomic_client_count: int
    scratch_client_count: int
    # The memory that the binary needs beyond an optimized one.
    overhead_bytes: int

    @property
    def initial_limit_bytes(self) -> int:
        return self.limits_mib[0] * MIB

    @property
    def min_limit_bytes(self) -> int:
        return min(self.limits_mib) * MIB

    @property
    def can_evict(self) -> bool:
        return self.policy != "noeviction"

    def build_flags(self) -> list[str]:
        flags = (
            f"--maxmemory {self.limits_mib[0]}mb --threads {self.thread_count} --dir snapshots"
            f" --maxmemory-policy {self.policy} --compression {self.compression}"
            # A script may be descheduled for seconds on a loaded host.
            " --script-timeout 60000 --busy-reply-threshold 60000"
        )
        return (flags + " --disk-path tier --disk-size 256mb" * self.has_disk_tier).split()

    def __str__(self) -> str:
        slow_count = sum(profile.bytes_per_second is not None for profile in self.transfer_profiles)
        return (
            f"seed {self.seed}: {'/'.join(map(str, self.limits_mib))} MiB, {self.thread_count} threads, "
            f"{self.policy}, compression {self.compression}, {'disk tier, ' * self.has_disk_tier}"
            f"{len(self.transfer_profiles) - slow_count} fast and {slow_count} slow clients"
        )


def draw_scenario(seed: int, min_limit_mib: int, max_limit_mib: int, overhead_mib: int) -> Scenario:
    random = Random(seed)
    limit_choices = {min(max(limit, min_limit_mib), max_limit_mib) for limit in LIMIT_CHOICES_MIB}
    limits = random.sample(sorted(limit_choices), min(random.choice([1, 1, 2, 3]), len(limit_choices)))
    (policy,) = random.choices(
        ["volatile-and-strings", "allkeys-lru", "volatile-lru", "noeviction"], weights=[4, 4, 1, 1]
    )
    if policy == "noeviction":
        # The process cannot shrink to a lowered limit if no key is evictable.
        limits.sort()
    # A value is in memory twice while it is written.
    max_request_bytes = compute_client_quota_bytes(min(limits) * MIB) * 9 // 10 - overhead_mib * MIB // 2

    def draw_profile(bytes_per_second: int | None) -> TransferProfile:
        max_bytes = random.choice([KIB, 64 * KIB, MIB, max_request_bytes // 4, max_request_bytes])
        if bytes_per_second is not None:
            max_bytes = max_request_bytes // random.choice([1, 2, 8])
        min_bytes = max_bytes // random.choice([1, 4, 32])
        return TransferProfile(random.random() < 0.25, min_bytes, max_bytes, bytes_per_second)

    profiles = [draw_profile(None) for _ in range(random.choice([1, 4, 8, 16]))]
    if random.random() < 0.1:
        profiles += [TransferProfile(False, MIB, MIB)] * 100
    profiles += [
        draw_profile(random.choice(SLOW_BYTES_PER_SECOND_CHOICES))
        for _ in range(random.choice([0, 1, 3, 10]))
    ]
    return Scenario(
        seed=seed,
        limits_mib=tuple(limits),
        thread_count=random.choice([1, 2, 4, 8, 32]),
        policy=policy,
        compression=random.choice(["auto", "auto", "auto", "none", "zstd", "gzip", "snappy"]),
        has_disk_tier=random.random() < 0.25,
        transfer_profiles=tuple(profiles),
        mixed_client_count=random.choice([1, 2]),
        atomic_client_count=random.choice([0, 1, 3]),
        scratch_client_count=random.choice([0, 1, 2]),
        overhead_bytes=overhead_mib * MIB,
    )
