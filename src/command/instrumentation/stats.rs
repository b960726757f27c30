//! Command, error, connection and traffic statistics.

use std::collections::{BTreeMap, VecDeque};
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;

use super::UnknownCommands;
use super::histogram::{self, CommandHistogram};
use crate::command::spec::CommandSpec;
use crate::command::table;
use crate::store::{SingleWriterCounter, Store};

/// The upper bounds of the latency histogram's buckets, in nanoseconds. A final bucket is unbounded.
#[rustfmt::skip]
pub const LATENCY_BOUNDS_NS: [u64; 22] = [
    100, 250, 500, 1_000, 2_500, 5_000, 10_000, 25_000, 50_000, 100_000, 250_000, 500_000, 1_000_000, 2_500_000,
    5_000_000, 10_000_000, 25_000_000, 50_000_000, 100_000_000, 250_000_000, 500_000_000, 1_000_000_000,
];
const LATENCY_BUCKET_COUNT: usize = LATENCY_BOUNDS_NS.len() + 1;
/// Bounds the number of error codes, because scripts can return arbitrary ones.
const MAX_ERROR_CODES: usize = 128;
const MAX_ERROR_CODE_BYTES: usize = 32;
/// The window over which rates are computed, in [samples](ServerStats::record_rate_sample).
const RATE_SAMPLE_COUNT: usize = 6;

pub struct ServerStats {
    /// The start time, on the store's clock.
    pub started_at_ms: u64,
    /// Random for each process, so that clients can detect a restart.
    pub run_id: String,
    pub accepted_connection_count: AtomicU64,
    pub rejected_connection_count: AtomicU64,
    pub error_reply_count: AtomicU64,
    pub unknown_commands: UnknownCommands,
    peak_memory_bytes: AtomicUsize,
    /// Indexed by worker context. Only the thread that has locked a context writes its counters.
    worker_stats: Box<[WorkerStats]>,
    /// Indexed by worker thread.
    worker_traffic: Box<[TrafficStats]>,
    error_counts: Mutex<BTreeMap<String, u64>>,
    rate_samples: Mutex<VecDeque<(u64, ThroughputTotals)>>,
}

#[derive(Default)]
#[repr(align(128))]
struct WorkerStats {
    /// Indexed by command id. Allocated on first use, because a low memory limit leaves most contexts unused.
    commands: OnceLock<Box<[CommandStats]>>,
    latency_buckets: [SingleWriterCounter; LATENCY_BUCKET_COUNT],
}

impl WorkerStats {
    fn iter_commands(&self) -> impl Iterator<Item = &CommandStats> {
        self.commands.get().into_iter().flatten()
    }
}

#[derive(Default)]
pub struct CommandStats {
    pub call_count: SingleWriterCounter,
    /// Calls that the dispatcher rejected before the handler ran.
    pub rejected_count: SingleWriterCounter,
    /// Calls whose handler returned an error.
    pub failed_count: SingleWriterCounter,
    /// The calls that `total_duration_ns` covers. The next timed sample is weighted to cover the others.
    timed_call_count: SingleWriterCounter,
    total_duration_ns: SingleWriterCounter,
    /// Allocated by the first timed call, because a server uses few of its commands.
    duration_buckets: OnceLock<Box<[SingleWriterCounter]>>,
}

/// One command's counters, summed over all worker contexts.
pub struct CommandTotals {
    pub call_count: u64,
    pub rejected_count: u64,
    pub failed_count: u64,
    pub total_duration: Duration,
}

#[derive(Default)]
#[repr(align(128))]
pub struct TrafficStats {
    pub received_bytes: SingleWriterCounter,
    pub sent_bytes: SingleWriterCounter,
}

/// Either totals since startup or rates per second.
#[derive(Clone, Copy, Default)]
pub struct ThroughputTotals {
    pub command_count: u64,
    pub received_bytes: u64,
    pub sent_bytes: u64,
}

pub struct LatencyHistogram {
    /// The call count of each bucket; see [`LATENCY_BOUNDS_NS`].
    pub bucket_counts: [u64; LATENCY_BUCKET_COUNT],
    pub total_duration: Duration,
}

impl ServerStats {
    pub(in crate::command) fn new(store: &Store, worker_count: usize) -> Self {
        Self {
            started_at_ms: store.clock.get_time_ms(),
            run_id: (0..40).map(|_| fastrand::digit(16)).collect(),
            accepted_connection_count: 0.into(),
            rejected_connection_count: 0.into(),
            error_reply_count: 0.into(),
            unknown_commands: UnknownCommands::default(),
            peak_memory_bytes: 0.into(),
            worker_stats: (0..store.count_worker_contexts()).map(|_| WorkerStats::default()).collect(),
            worker_traffic: (0..worker_count).map(|_| TrafficStats::default()).collect(),
            error_counts: Mutex::default(),
            rate_samples: Mutex::default(),
        }
    }

    #[inline]
    pub fn get_command_stats(&self, context_index: usize, command: &CommandSpec) -> &CommandStats {
        let create_stats = || table::get_all_commands().iter().map(|_| CommandStats::default()).collect();
        &self.worker_stats[context_index].commands.get_or_init(create_stats)[command.id]
    }

    pub fn get_worker_traffic(&self, worker_index: usize) -> &TrafficStats {
        &self.worker_traffic[worker_index]
    }

    /// Records the `duration` of a call. If `is_sample`, it is weighted by the untimed calls since the last sample.
    pub(in crate::command) fn record_duration(
        &self,
        context_index: usize,
        command: &CommandSpec,
        duration: Duration,
        is_sample: bool,
    ) {
        let stats = self.get_command_stats(context_index, command);
        let duration_ns = duration.as_nanos() as u64;
        let represented_call_count = if is_sample {
            stats.call_count.get_value().saturating_sub(stats.timed_call_count.get_value())
        } else {
            1
        };
        stats.timed_call_count.add_delta(represented_call_count as i64);
        stats.total_duration_ns.add_delta((duration_ns * represented_call_count) as i64);
        let create_buckets =
            || (0..histogram::BUCKET_COUNT).map(|_| SingleWriterCounter::default()).collect();
        stats.duration_buckets.get_or_init(create_buckets)[histogram::get_bucket_index(duration_ns)]
            .add_delta(represented_call_count as i64);
        self.worker_stats[context_index].latency_buckets
            [LATENCY_BOUNDS_NS.partition_point(|&bound_ns| bound_ns < duration_ns)]
        .add_delta(represented_call_count as i64);
    }

    /// Counts an error reply under its code, which is the first word of `error_text`.
    pub fn record_error(&self, error_text: &str) {
        self.error_reply_count.fetch_add(1, Relaxed);
        let is_code = |prefix: &&str| {
            (1..=MAX_ERROR_CODE_BYTES).contains(&prefix.len())
                && prefix.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
        };
        let code = error_text.split(' ').next().filter(is_code).unwrap_or("ERR");
        let mut error_counts = self.error_counts.lock();
        if let Some(error_count) = error_counts.get_mut(code) {
            *error_count += 1;
        } else if error_counts.len() < MAX_ERROR_CODES {
            error_counts.insert(code.into(), 1);
        }
    }

    /// Samples the current totals for [`Self::compute_rates`]. Call it a few times per second.
    pub fn record_rate_sample(&self, store: &Store) {
        self.update_peak_memory(store);
        let mut samples = self.rate_samples.lock();
        samples.truncate(RATE_SAMPLE_COUNT - 1);
        samples.push_front((store.clock.get_time_ms(), self.sum_throughput()));
    }

    /// Resets all counters. The caller must have locked all workers, so that no thread is updating them.
    pub(in crate::command) fn reset_counters(&self) {
        let commands = self.worker_stats.iter().flat_map(WorkerStats::iter_commands);
        commands
            .flat_map(|stats| {
                [
                    &stats.call_count,
                    &stats.rejected_count,
                    &stats.failed_count,
                    &stats.timed_call_count,
                    &stats.total_duration_ns,
                ]
                .into_iter()
                .chain(stats.duration_buckets.get().into_iter().flatten())
            })
            .chain(self.worker_stats.iter().flat_map(|worker| &worker.latency_buckets))
            .chain(
                self.worker_traffic.iter().flat_map(|traffic| [&traffic.received_bytes, &traffic.sent_bytes]),
            )
            .for_each(SingleWriterCounter::reset_value);
        for counter in
            [&self.accepted_connection_count, &self.rejected_connection_count, &self.error_reply_count]
        {
            counter.store(0, Relaxed);
        }
        self.peak_memory_bytes.store(0, Relaxed);
        self.unknown_commands.reset_stats();
        self.error_counts.lock().clear();
        self.rate_samples.lock().clear();
    }

    pub fn update_peak_memory(&self, store: &Store) -> usize {
        let used_bytes = store.budget.estimate_used_bytes();
        self.peak_memory_bytes.fetch_max(used_bytes, Relaxed).max(used_bytes)
    }

    pub fn sum_command_stats(&self, command: &CommandSpec) -> CommandTotals {
        let sum_field = |select_counter: fn(&CommandStats) -> &SingleWriterCounter| {
            SingleWriterCounter::sum_counters(
                self.worker_stats
                    .iter()
                    .filter_map(|worker| Some(select_counter(&worker.commands.get()?[command.id]))),
            )
        };
        let call_count = sum_field(|stats| &stats.call_count);
        let timed_count = sum_field(|stats| &stats.timed_call_count);
        let duration_ns =
            u128::from(sum_field(|stats| &stats.total_duration_ns)) * u128::from(call_count.max(timed_count));
        CommandTotals {
            call_count,
            rejected_count: sum_field(|stats| &stats.rejected_count),
            failed_count: sum_field(|stats| &stats.failed_count),
            total_duration: Duration::from_nanos((duration_ns / u128::from(timed_count.max(1))) as u64),
        }
    }

    /// Returns `None` if `command` has not been called.
    pub fn build_command_histogram(&self, command: &CommandSpec) -> Option<CommandHistogram> {
        let worker_buckets = self
            .worker_stats
            .iter()
            .filter_map(|worker| worker.commands.get()?[command.id].duration_buckets.get());
        worker_buckets.clone().next()?;
        let bucket_counts = std::array::from_fn(|bucket_index| {
            SingleWriterCounter::sum_counters(worker_buckets.clone().map(|buckets| &buckets[bucket_index]))
        });
        CommandHistogram::from_bucket_counts(self.sum_command_stats(command).call_count, bucket_counts)
    }

    pub fn sum_throughput(&self) -> ThroughputTotals {
        ThroughputTotals {
            command_count: SingleWriterCounter::sum_counters(
                self.worker_stats.iter().flat_map(WorkerStats::iter_commands).map(|stats| &stats.call_count),
            ),
            received_bytes: SingleWriterCounter::sum_counters(
                self.worker_traffic.iter().map(|traffic| &traffic.received_bytes),
            ),
            sent_bytes: SingleWriterCounter::sum_counters(
                self.worker_traffic.iter().map(|traffic| &traffic.sent_bytes),
            ),
        }
    }

    pub fn compute_rates(&self) -> ThroughputTotals {
        let samples = self.rate_samples.lock();
        let Some(((end_ms, last_totals), (start_ms, first_totals))) = samples.front().zip(samples.back())
        else {
            return ThroughputTotals::default();
        };
        let compute_rate = |last_total: u64, first_total| {
            last_total.saturating_sub(first_total) * 1000 / (end_ms - start_ms).max(1)
        };
        ThroughputTotals {
            command_count: compute_rate(last_totals.command_count, first_totals.command_count),
            received_bytes: compute_rate(last_totals.received_bytes, first_totals.received_bytes),
            sent_bytes: compute_rate(last_totals.sent_bytes, first_totals.sent_bytes),
        }
    }

    pub fn build_latency_histogram(&self) -> LatencyHistogram {
        let duration_counters = self
            .worker_stats
            .iter()
            .flat_map(WorkerStats::iter_commands)
            .map(|stats| &stats.total_duration_ns);
        LatencyHistogram {
            bucket_counts: std::array::from_fn(|bucket_index| {
                SingleWriterCounter::sum_counters(
                    self.worker_stats.iter().map(|worker| &worker.latency_buckets[bucket_index]),
                )
            }),
            total_duration: Duration::from_nanos(SingleWriterCounter::sum_counters(duration_counters)),
        }
    }

    /// Returns the number of error replies for each error code.
    pub fn get_error_counts(&self) -> BTreeMap<String, u64> {
        self.error_counts.lock().clone()
    }
}
