//! Latency at a fixed request rate while the server runs background work on the same core.

use std::{
    io, iter, thread,
    time::{Duration, SystemTime},
};

use fastrand::Rng;

use crate::{
    RowFilter,
    client::RequestBatch,
    data, fixed_rate,
    load::{self, LoadResult},
    report::{self, SpeedSummary},
    servers::{Server, ServerLauncher},
};

const GROUP_NAME: &str = "latency";
const REQUESTS_PER_SECOND: usize = 100_000;
const LOAD_DURATION: Duration = Duration::from_secs(4);
/// The server order rotates each round. The report shows each server's round with the median p99.9.
const ROUND_COUNT: usize = 3;
/// The pause after a server exits. A virtual machine can stall after a large amount of memory is freed.
const COOLDOWN_DURATION: Duration = Duration::from_secs(2);
const VALUE: [u8; 100] = [b'v'; 100];
const READ_KEY_COUNT: usize = 200_000;

const SNAPSHOT_ROW_NAME: &str = "a snapshot is written";

type LatencyScenario = fn(&Server, &[String]) -> io::Result<LoadResult>;

/// Row name, memory limit and scenario.
const ROWS: [(&str, &str, LatencyScenario); 5] = [
    ("no background work", "2gb", measure_baseline),
    ("the index grows", "2gb", measure_index_growth),
    ("a million keys expire", "2gb", measure_mass_expiry),
    ("the cache fills and dictionaries are trained", "64mb", measure_dictionary_training),
    (SNAPSHOT_ROW_NAME, "2gb", measure_snapshot_save),
];

pub fn run_group(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    let rows: Vec<_> =
        ROWS.into_iter().filter(|(row_name, ..)| filter.matches_row(GROUP_NAME, row_name)).collect();
    if !rows.is_empty() {
        report::print_speed_heading(
            GROUP_NAME,
            &format!("{REQUESTS_PER_SECOND} requests per second on one connection"),
            "varies by row",
        );
    }
    let records = data::create_record_pool(100_000);
    for (row_name, memory_limit, run_scenario) in rows {
        filter.report_progress(GROUP_NAME, row_name);
        // Pogocache has no BGSAVE.
        let launcher = if row_name == SNAPSHOT_ROW_NAME { launcher } else { &launcher.with_pogocache() };
        let mut speeds_by_server = Vec::new();
        for round_index in 0..ROUND_COUNT {
            let larder = launcher.start_larder(memory_limit, &["--dir", "."])?;
            let mut servers: Vec<_> =
                iter::once(larder).chain(launcher.start_peers(memory_limit)?).enumerate().collect();
            speeds_by_server.resize_with(servers.len(), Vec::new);
            servers.rotate_left(round_index % speeds_by_server.len());
            for (server_index, server) in servers {
                speeds_by_server[server_index].push(SpeedSummary::new(
                    server.name,
                    None,
                    run_scenario(&server, &records)?,
                ));
                drop(server);
                thread::sleep(COOLDOWN_DURATION);
            }
        }
        let medians = speeds_by_server
            .into_iter()
            .map(|speeds| report::select_median(speeds, SpeedSummary::get_p999_microseconds));
        report::print_speeds(row_name, &Vec::from_iter(medians));
    }
    Ok(())
}

fn measure_baseline(server: &Server, _: &[String]) -> io::Result<LoadResult> {
    load::fill_server(server, READ_KEY_COUNT, |batch, _, key_index| batch.push_set(key_index, &VALUE))?;
    fixed_rate::run_load(server, REQUESTS_PER_SECOND, LOAD_DURATION, |batch, rng, _| {
        push_read_heavy_request(batch, rng, READ_KEY_COUNT)
    })
}

/// Inserts keys from 800,000 to 1,200,000, a range in which every server doubles its hash table.
fn measure_index_growth(server: &Server, _: &[String]) -> io::Result<LoadResult> {
    const INITIAL_KEY_COUNT: usize = 800_000;
    load::fill_server(server, INITIAL_KEY_COUNT, |batch, _, key_index| batch.push_set(key_index, &VALUE))?;
    fixed_rate::run_load(server, REQUESTS_PER_SECOND, LOAD_DURATION, |batch, _, request_index| {
        batch.push_set(INITIAL_KEY_COUNT + request_index, &VALUE)
    })
}

/// Expires a million keys at the same time, 500 ms after the load starts.
fn measure_mass_expiry(server: &Server, _: &[String]) -> io::Result<LoadResult> {
    const FILL_DURATION: Duration = Duration::from_secs(2);
    load::fill_server(server, READ_KEY_COUNT, |batch, _, key_index| batch.push_set(key_index, &VALUE))?;
    let load_start_time = SystemTime::now() + FILL_DURATION;
    let expires_at_ms =
        load_start_time.duration_since(SystemTime::UNIX_EPOCH).map_err(io::Error::other)?.as_millis() + 500;
    load::fill_server(server, 1_000_000, |batch, _, key_index| {
        batch
            .begin_command(5)
            .push_argument("SET")
            .push_numbered_name("brief:", key_index)
            .push_argument(VALUE)
            .push_argument("PXAT")
            .push_integer(expires_at_ms as usize);
    })?;
    thread::sleep(load_start_time.duration_since(SystemTime::now()).unwrap_or_default());
    fixed_rate::run_load(server, REQUESTS_PER_SECOND, LOAD_DURATION, |batch, rng, _| {
        push_read_heavy_request(batch, rng, READ_KEY_COUNT)
    })
}

/// Starts with an empty cache and alternates between writing a new record and reading a recent one.
fn measure_dictionary_training(server: &Server, records: &[String]) -> io::Result<LoadResult> {
    fixed_rate::run_load(server, REQUESTS_PER_SECOND, 2 * LOAD_DURATION, |batch, rng, request_index| {
        match (request_index % 2, request_index / 2) {
            (0, key_index) => batch.push_set(key_index, records[key_index % records.len()].as_bytes()),
            (_, newest_key_index) => {
                batch.push_get(newest_key_index - data::sample_zipf(rng, newest_key_index + 1))
            }
        }
    })
}

fn measure_snapshot_save(server: &Server, records: &[String]) -> io::Result<LoadResult> {
    const KEY_COUNT: usize = 2_000_000;
    load::fill_server(server, KEY_COUNT, |batch, _, key_index| {
        batch.push_set(key_index, records[key_index % records.len()].as_bytes())
    })?;
    fixed_rate::run_load(server, REQUESTS_PER_SECOND, LOAD_DURATION, |batch, rng, request_index| {
        match request_index == REQUESTS_PER_SECOND / 2 {
            true => batch.push_command(&["BGSAVE"]),
            false => push_read_heavy_request(batch, rng, KEY_COUNT),
        }
    })
}

/// Adds a SET (10%) or a GET (90%) of a random key in `0..key_count`.
fn push_read_heavy_request(batch: &mut RequestBatch, rng: &mut Rng, key_count: usize) {
    match (rng.u8(..10), rng.usize(..key_count)) {
        (0, key_index) => batch.push_set(key_index, &VALUE),
        (_, key_index) => batch.push_get(key_index),
    }
}
