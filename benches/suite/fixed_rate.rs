//! Fixed-rate load generator. Latency is measured from a request's scheduled send time, so a stall counts
//! for every request that it delays (no coordinated omission).

use std::{
    io,
    time::{Duration, Instant},
};

use fastrand::Rng;
use tokio::task;

use crate::{
    client::{Client, RequestBatch},
    load::{self, LoadResult},
    servers::Server,
};

const TICK_INTERVAL: Duration = Duration::from_micros(100);
/// Limits the size of a batch when the client is behind schedule.
const MAX_TICKS_PER_BATCH: u32 = 50;

/// Sends `requests_per_second` requests each second for `duration`. `generate_request` receives each
/// request's index. The result has one latency sample per tick.
pub fn run_load(
    server: &Server,
    requests_per_second: usize,
    duration: Duration,
    generate_request: impl Fn(&mut RequestBatch, &mut Rng, usize),
) -> io::Result<LoadResult> {
    let requests_per_tick = (requests_per_second as f64 * TICK_INTERVAL.as_secs_f64()).round() as usize;
    let tick_count = duration.div_duration_f64(TICK_INTERVAL) as u32;
    load::block_on(server, async {
        let mut client = Client::connect(server).await?;
        let mut rng = Rng::with_seed(2);
        // Spin to keep the core out of idle states, whose wake-up time would count as server latency.
        task::spawn_local(async {
            loop {
                task::yield_now().await;
            }
        });
        let mut result = LoadResult::default();
        let mut sent_tick_count = 0;
        result.latencies.reserve(tick_count as usize);
        let start_time = Instant::now();
        while sent_tick_count < tick_count {
            let due_tick_count = (start_time.elapsed().div_duration_f64(TICK_INTERVAL) as u32 + 1)
                .min(sent_tick_count + MAX_TICKS_PER_BATCH)
                .min(tick_count);
            for index in
                sent_tick_count as usize * requests_per_tick..due_tick_count as usize * requests_per_tick
            {
                generate_request(&mut client.batch, &mut rng, index);
            }
            client.execute_batch().await?;
            let reply_time = start_time.elapsed();
            result.latencies.extend(
                (sent_tick_count..due_tick_count).map(|tick_index| reply_time - TICK_INTERVAL * tick_index),
            );
            sent_tick_count = due_tick_count;
        }
        let reply_stats = client.reply_stats;
        Ok(LoadResult {
            request_count: u64::from(tick_count) * requests_per_tick as u64,
            elapsed: start_time.elapsed(),
            hit_count: reply_stats.string_count,
            miss_count: reply_stats.null_count,
            oom_error_count: reply_stats.oom_error_count,
            ..result
        })
    })
}
