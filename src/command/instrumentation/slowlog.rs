//! The slow log: the most recent commands that exceeded `slowlog-log-slower-than`.

use std::collections::VecDeque;
use std::sync::atomic::{AtomicI64, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};

use super::checkpoint::get_resolution;
use super::{ActiveHooks, Instrumentation};
use crate::command::session::ClientSession;
use crate::command::spec::CommandSpec;
use crate::memory::{MemoryCategory, MemoryCharge, Quota};
use crate::resp::{Args, OwnedArgs};

/// Every command is timed if the threshold is at most this, or below the resolution of the coarse clock.
const LOW_THRESHOLD: Duration = Duration::from_millis(1);
const MAX_LOGGED_ARGUMENTS: usize = 32;
const MAX_LOGGED_ARGUMENT_BYTES: usize = 128;
const MAX_LATENCY_SPIKES: usize = 160;

#[derive(Default)]
pub struct Slowlog {
    /// A negative value disables the log.
    threshold_us: AtomicI64,
    buffer: Mutex<SlowlogBuffer>,
}

#[derive(Default)]
pub struct SlowlogBuffer {
    /// Newest first.
    entries: VecDeque<SlowlogEntry>,
    used_bytes: usize,
    max_entries: usize,
    next_id: u64,
    pub latency_history: LatencyHistory,
}

pub struct SlowlogEntry {
    pub id: u64,
    pub unix_seconds: i64,
    pub duration: Duration,
    pub arguments: OwnedArgs,
    pub client_address: String,
    pub client_name: Box<str>,
    charge: MemoryCharge,
}

/// The logged commands that took at least 1 ms.
#[derive(Clone, Default)]
pub struct LatencyHistory {
    /// The slowest command of each second, oldest first.
    pub spikes: VecDeque<LatencySpike>,
    /// Also covers the spikes that are no longer stored.
    pub max_duration_ms: u64,
}

#[derive(Clone, Copy)]
pub struct LatencySpike {
    pub unix_seconds: i64,
    pub duration_ms: u64,
}

impl LatencyHistory {
    pub fn add_spike(&mut self, unix_seconds: i64, duration_ms: u64) {
        self.max_duration_ms = self.max_duration_ms.max(duration_ms);
        let same_second_spike = self.spikes.pop_back_if(|spike| spike.unix_seconds == unix_seconds);
        let duration_ms = same_second_spike.map_or(duration_ms, |spike| spike.duration_ms.max(duration_ms));
        if self.spikes.len() == MAX_LATENCY_SPIKES {
            self.spikes.pop_front();
        }
        self.spikes.push_back(LatencySpike { unix_seconds, duration_ms });
    }
}

impl SlowlogBuffer {
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &SlowlogEntry> {
        self.entries.iter()
    }

    pub fn clear(&mut self) {
        self.trim_to_limits(0);
    }

    fn trim_to_limits(&mut self, max_bytes: usize) {
        while (self.entries.len() > self.max_entries || self.used_bytes > max_bytes)
            && let Some(oldest_entry) = self.entries.pop_back()
        {
            self.used_bytes -= oldest_entry.charge.size_bytes();
        }
    }
}

impl Instrumentation {
    pub fn configure_slowlog(&self, threshold_us: i64, max_entries: usize) {
        self.slowlog.threshold_us.store(threshold_us, Relaxed);
        let is_low_threshold = u64::try_from(threshold_us)
            .map(Duration::from_micros)
            .is_ok_and(|threshold| threshold <= LOW_THRESHOLD || threshold < get_resolution());
        self.set_hook_active(ActiveHooks::LOW_SLOWLOG_THRESHOLD, is_low_threshold);
        let mut slowlog = self.lock_slowlog();
        slowlog.max_entries = max_entries;
        slowlog.trim_to_limits(usize::MAX);
    }

    pub fn lock_slowlog(&self) -> MutexGuard<'_, SlowlogBuffer> {
        self.slowlog.buffer.lock()
    }

    fn is_slow(&self, duration: Duration) -> bool {
        u64::try_from(self.slowlog.threshold_us.load(Relaxed))
            .is_ok_and(|threshold_us| duration >= Duration::from_micros(threshold_us))
    }
}

#[inline(never)]
pub(super) fn log_if_slow(session: &ClientSession, command: &CommandSpec, args: Args, duration: Duration) {
    if !session.server.instrumentation.is_slow(duration) {
        return;
    }
    let store = &session.server.store;
    let arguments = truncate_arguments(command, args);
    let client_address = session.client.remote_address.to_string();
    let client_name = session.client.name.lock().clone().unwrap_or_default();
    let entry_bytes =
        size_of::<SlowlogEntry>() + arguments.get_heap_bytes() + client_address.len() + client_name.len();
    let charge = store.budget.charge_bytes(MemoryCategory::Other, entry_bytes);
    let unix_seconds = store.clock.to_unix_ms(store.clock.get_time_ms()) / 1000;

    let slowlog = &mut *session.server.instrumentation.lock_slowlog();
    slowlog.entries.push_front(SlowlogEntry {
        id: slowlog.next_id,
        unix_seconds,
        duration,
        arguments,
        client_address,
        client_name,
        charge,
    });
    slowlog.next_id += 1;
    slowlog.used_bytes += entry_bytes;
    slowlog.trim_to_limits(store.budget.get_quota_bytes(Quota::SlowLog));
    if duration.as_millis() > 0 {
        slowlog.latency_history.add_spike(unix_seconds, duration.as_millis() as u64);
    }
}

/// Returns a copy of `args` that has a bounded size and no secrets.
pub fn truncate_arguments(command: &CommandSpec, args: Args) -> OwnedArgs {
    let logged_count = if args.len() > MAX_LOGGED_ARGUMENTS { MAX_LOGGED_ARGUMENTS - 1 } else { args.len() };
    let mut arguments = OwnedArgs::default();
    for argument in command.redact_arguments(args).take(logged_count) {
        match argument.split_at_checked(MAX_LOGGED_ARGUMENT_BYTES) {
            Some((logged_prefix, omitted_suffix @ [_, ..])) => arguments.push(
                &[logged_prefix, format!("... ({} more bytes)", omitted_suffix.len()).as_bytes()].concat(),
            ),
            _ => arguments.push(argument),
        }
    }
    if logged_count < args.len() {
        arguments.push(format!("... ({} more arguments)", args.len() - logged_count).as_bytes());
    }
    arguments
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command::testing::TestClient;
    use crate::command::{Dispatcher, table};
    use crate::resp::{ReplyWriter, RespVersion};

    #[test]
    fn every_slow_call_of_a_fast_command_is_logged() {
        let slow_echo = Box::leak(Box::new(CommandSpec {
            handler: |context| {
                let sleep_us = crate::command::parse::parse_i64(context.args.get_argument(1))?;
                std::thread::sleep(Duration::from_micros(sleep_us as u64));
                Ok(())
            },
            ..table::find_command(b"echo").unwrap().clone()
        }));
        for (threshold_us, sleep_us) in [(10_000, 25_000), (2000, 2000), (1000, 1000), (200, 200)] {
            let mut client =
                TestClient::with_settings(&[("slowlog-log-slower-than", &threshold_us.to_string())]);
            let server = &client.server;
            let request = OwnedArgs::from_iter(["ECHO", &sleep_us.to_string()]);
            let store = &mut server.store.lock_worker_context(0);
            let reply = &mut ReplyWriter::new(&server.store.budget, RespVersion::Resp2);
            let mut dispatcher =
                Dispatcher { server, store, session: &mut client.session, reply, is_nested: false };
            for is_nested in [false, false, false, true, true] {
                dispatcher.is_nested = is_nested;
                dispatcher.dispatch_command(slow_echo, request.as_args(), None);
            }
            let slowlog = server.instrumentation.lock_slowlog();
            assert_eq!(slowlog.iter().len(), 5, "threshold {threshold_us}");
            assert!(slowlog.iter().all(|entry| entry.duration >= Duration::from_micros(sleep_us)));
        }
    }
}
