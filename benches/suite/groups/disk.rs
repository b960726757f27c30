//! Compares the disk tier with memcached's extstore, on a data set 16 times the memory limit.
//!
//! extstore reads through the page cache, which memcached's limit does not count. It is therefore measured
//! twice: with its file repeatedly dropped from the page cache, so that both servers use the same memory, and
//! with the file fully cached. Each row reports the bytes actually read from disk.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read, Write},
    net::TcpStream,
    sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed},
    thread,
    time::{Duration, Instant},
};

use fastrand::Rng;
use rustix::fs::{Advice, fadvise};

use crate::{
    RowFilter,
    client::RequestBatch,
    data,
    load::{self, LoadResult, Workload},
    report::{self, SpeedSummary},
    servers::{Server, ServerLauncher},
};

const GROUP_NAME: &str = "disk";
/// With its default flush rate and slab settings, extstore evicts 90% of the values while it is filled.
const EXTSTORE_OPTIONS: &str =
    "ext_path=extstore:3G,ext_threads=16,ext_max_sleep=1000,slab_automove=2,slab_automove_freeratio=0.25";
const MEMORY_LIMIT_MIB: f64 = 128.0;
const VALUE_BYTES: usize = 4096;
const COLD_KEYS: KeySet = KeySet { prefix: "cold:", key_count: 512 * 1024 };
const HOT_KEYS: KeySet = KeySet { prefix: "hot:", key_count: 1000 };
/// Measurements are interleaved over this many rounds, so that drift in system speed affects all equally.
const ROUND_COUNT: usize = 4;
const ROUND_DURATION: Duration = Duration::from_millis(500);
/// The background load while memory hits are timed. With the two pipeline depths, it is 20 and 80 MB/s.
const BACKGROUND_BATCHES_PER_SECOND: u32 = 5000;
const BACKGROUND_PIPELINE_DEPTHS: [u32; 2] = [1, 4];

#[derive(Clone, Copy)]
struct KeySet {
    prefix: &'static str,
    key_count: usize,
}

/// Adds one request to the batch. The other parameters are `is_memcached`, the key set and the key index.
type RequestEncoder = fn(&mut RequestBatch, bool, KeySet, usize);

pub fn run_group(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    let [runs_capacity, runs_reads, runs_hits] =
        ["capacity", "reads", "hits"].map(|row_name| filter.matches_row(GROUP_NAME, row_name));
    if !(runs_capacity || runs_reads || runs_hits) {
        return Ok(());
    }
    filter.report_progress(GROUP_NAME, "");
    report::print_speed_heading(GROUP_NAME, "2 GB of incompressible 4 KB values, with 3 GB of disk", "128mb");
    let larder = launcher.start_larder("128mb", &["--disk-path", ".", "--disk-size", "3gb"])?;
    check_capacity(&larder)?;
    let extstore =
        if runs_reads || runs_hits { launcher.start_memcached("128", EXTSTORE_OPTIONS)? } else { None };
    if let Some(server) = &extstore {
        write_keys(server, COLD_KEYS, 0..COLD_KEYS.key_count)?;
    }
    let servers: Vec<&Server> = [&larder].into_iter().chain(&extstore).collect();
    let extstore_file =
        extstore.as_ref().map(|server| File::open(server.directory_path().join("extstore"))).transpose()?;
    if let Some(file) = &extstore_file {
        file.sync_all()?;
    }
    if runs_reads {
        // Reading the whole file loads it into the page cache.
        if let Some(mut file) = extstore_file.as_ref() {
            io::copy(&mut file, &mut io::sink())?;
        }
        compare_reads(&servers, "peer's file cached")?;
    }
    let drop_page_cache = || -> io::Result<()> {
        if let Some(file) = &extstore_file {
            fadvise(file, 0, None, Advice::DontNeed)?;
        }
        Ok(())
    };
    drop_page_cache()?;
    let measure_uncached = || {
        if runs_reads {
            compare_reads(&servers, "same memory")?;
        }
        if runs_hits {
            for server in &servers {
                measure_memory_hits(server)?;
            }
        }
        Ok(())
    };
    run_with_background_task(measure_uncached, || {
        drop_page_cache().map(|()| thread::sleep(Duration::from_millis(50)))
    })?;
    let peak_resident_mib = servers.iter().map(|server| Ok((server.name, read_peak_resident_mib(server)?)));
    report::print_costs("peak resident MiB", &peak_resident_mib.collect::<io::Result<Vec<_>>>()?);
    Ok(())
}

/// Writes [`COLD_KEYS`] and reads them back. Fails if a value is wrong, fewer than 95% are present, or peak
/// resident memory exceeds 1.02 times the limit.
fn check_capacity(server: &Server) -> io::Result<()> {
    let mut client = VerifyingClient(BufReader::new(TcpStream::connect(server.address)?));
    let mut write_and_count_keys = |key_indexes: std::ops::Range<usize>| {
        write_keys(server, COLD_KEYS, key_indexes)?;
        let disk_key_count = client.get_disk_metric("disk_keys")?;
        io::Result::Ok((disk_key_count, load::get_key_count(server)? as f64 - disk_key_count))
    };
    let (disk_keys_before, memory_keys_before) = write_and_count_keys(0..COLD_KEYS.key_count / 8)?;
    let (disk_keys_after, memory_keys_after) =
        write_and_count_keys(COLD_KEYS.key_count / 8..COLD_KEYS.key_count)?;
    // Memory is full at both samples, so the stubs of the newly demoted keys use the memory of the in-memory
    // values that they displaced.
    let displaced_bytes = (memory_keys_before - memory_keys_after) * VALUE_BYTES as f64;
    let bytes_per_disk_key = displaced_bytes / (disk_keys_after - disk_keys_before);
    let hit_ratio = client.count_verified_keys(COLD_KEYS)? as f64 / COLD_KEYS.key_count as f64;
    let written_bytes = client.get_disk_metric("disk_written_bytes")?;
    let write_amplification = written_bytes / (client.get_disk_metric("disk_keys")? * VALUE_BYTES as f64);
    let peak_ratio = read_peak_resident_mib(server)? / MEMORY_LIMIT_MIB;
    println!("{:38} {:.2}%, each correct", "read back", 100.0 * hit_ratio);
    println!("{:38} {peak_ratio:.3} of the limit", "peak resident memory");
    println!("{:38} {bytes_per_disk_key:.0} bytes, with a 17-byte key", "memory for a key on disk");
    println!("{:38} {write_amplification:.3} of the values on disk", "bytes written");
    (hit_ratio >= 0.95 && peak_ratio <= 1.02).ok_or_else(|| {
        io::Error::other(format!(
            "disk tier capacity check failed: hit ratio {hit_ratio:.3} (minimum 0.95), \
             peak resident memory {peak_ratio:.3} of the limit (maximum 1.02)"
        ))
    })
}

fn compare_reads(servers: &[&Server], scenario_name: &str) -> io::Result<()> {
    for pipeline_depth in [1, 16] {
        let mut totals: Vec<_> = servers.iter().map(|_| AccumulatedResult::default()).collect();
        for _ in 0..ROUND_COUNT {
            for (server, totals) in servers.iter().zip(&mut totals) {
                totals.run_round(
                    server,
                    &create_uniform_workload(server, push_get, COLD_KEYS, pipeline_depth),
                )?;
            }
        }
        let disk_bytes_per_request = servers.iter().zip(&totals).map(|(server, totals)| {
            format!(
                "{} {:.0}",
                server.name,
                totals.disk_read_bytes as f64 / totals.result.request_count as f64
            )
        });
        let disk_bytes_per_request = disk_bytes_per_request.collect::<Vec<_>>().join(", ");
        let speeds: Vec<_> =
            servers.iter().zip(totals).map(|(server, totals)| totals.into_summary(server)).collect();
        report::print_speeds(&format!("GET, pipeline {pipeline_depth}, {scenario_name}"), &speeds);
        println!("{:38} bytes read from disk per request: {disk_bytes_per_request}", "");
    }
    Ok(())
}

/// Measures the latency of in-memory hits on one connection under a fixed-rate background load on cold keys.
/// The baseline runs the same background load on hot keys, so the two differ only by disk I/O.
fn measure_memory_hits(server: &Server) -> io::Result<()> {
    write_keys(server, HOT_KEYS, 0..HOT_KEYS.key_count)?;
    let probe_workload = create_uniform_workload(server, push_get, HOT_KEYS, 1).with_connection_count(1);
    for (name, encode_request) in [("reads", push_get as RequestEncoder), ("writes", push_set)] {
        for pipeline_depth in BACKGROUND_PIPELINE_DEPTHS {
            let mut baseline_result = AccumulatedResult::default();
            let mut disk_io_result = AccumulatedResult::default();
            let mut background_result = LoadResult::default();
            let send_load = |keys, result: &mut LoadResult| {
                send_background_load(server, encode_request, keys, pipeline_depth, result)
            };
            for _ in 0..ROUND_COUNT {
                run_with_background_task(
                    || baseline_result.run_round(server, &probe_workload),
                    || send_load(HOT_KEYS, &mut LoadResult::default()),
                )?;
                run_with_background_task(
                    || disk_io_result.run_round(server, &probe_workload),
                    || send_load(COLD_KEYS, &mut background_result),
                )?;
            }
            let baseline_result = baseline_result.into_summary(server);
            let disk_io_result = disk_io_result.into_summary(server);
            let p99_ratio = disk_io_result.get_p99_microseconds() / baseline_result.get_p99_microseconds();
            let target_rate = BACKGROUND_BATCHES_PER_SECOND * pipeline_depth;
            let actual_rate =
                background_result.request_count as f64 / background_result.elapsed.as_secs_f64();
            report::print_speeds(&format!("hit, with {target_rate} {name}/s in memory"), &[baseline_result]);
            report::print_speeds(&format!("hit, with {target_rate} {name}/s on disk"), &[disk_io_result]);
            println!(
                "{:38} p99 is {p99_ratio:.2} times the baseline, at {actual_rate:.0} {name} per second",
                ""
            );
        }
    }
    Ok(())
}

/// Sends up to [`BACKGROUND_BATCHES_PER_SECOND`] batches per second for slightly longer than one round.
fn send_background_load(
    server: &Server,
    encode_request: RequestEncoder,
    keys: KeySet,
    pipeline_depth: u32,
    result: &mut LoadResult,
) -> io::Result<()> {
    let start_time = Instant::now();
    let sent_count = AtomicU32::new(0);
    let is_memcached = server.is_memcached;
    let workload = Workload::new("", pipeline_depth as usize, move |batch, rng| {
        let scheduled_at = start_time
            + Duration::from_secs((sent_count.fetch_add(1, Relaxed) / pipeline_depth).into())
                / BACKGROUND_BATCHES_PER_SECOND;
        thread::sleep(scheduled_at.saturating_duration_since(Instant::now()));
        encode_request(batch, is_memcached, keys, rng.usize(..keys.key_count));
    });
    load::run_workload(
        server,
        &workload.with_connection_count(2),
        ROUND_DURATION + ROUND_DURATION / 50,
        fastrand::u64(..),
        result,
    )
}

#[derive(Default)]
struct AccumulatedResult {
    result: LoadResult,
    cpu_time: Duration,
    disk_read_bytes: u64,
}

impl AccumulatedResult {
    fn run_round(&mut self, server: &Server, workload: &Workload) -> io::Result<()> {
        let cpu_time_before = server.read_usage()?.cpu_time;
        let read_bytes_before = server.read_proc_field("io", "read_bytes")?;
        // A repeated seed would read the same keys again and promote them to memory.
        load::run_workload(server, workload, ROUND_DURATION, fastrand::u64(..), &mut self.result)?;
        self.cpu_time += server.read_usage()?.cpu_time - cpu_time_before;
        self.disk_read_bytes += server.read_proc_field("io", "read_bytes")? - read_bytes_before;
        Ok(())
    }

    fn into_summary(self, server: &Server) -> SpeedSummary {
        SpeedSummary::new(server.name, self.cpu_time, self.result)
    }
}

/// A blocking client that verifies reply contents, which the load generator's client skips for speed.
struct VerifyingClient(BufReader<TcpStream>);

impl VerifyingClient {
    /// Returns how many of `keys` are present. Fails if any has a wrong value.
    fn count_verified_keys(&mut self, keys: KeySet) -> io::Result<usize> {
        let key_indexes = Vec::from_iter(0..keys.key_count);
        let mut verified_count = 0;
        for key_indexes in key_indexes.chunks(64) {
            let requests: String = key_indexes
                .iter()
                .map(|key_index| format!("GET {}{key_index:012}\r\n", keys.prefix))
                .collect();
            self.0.get_mut().write_all(requests.as_bytes())?;
            for &key_index in key_indexes {
                match self.read_bulk_string()? {
                    Some(actual_value) if actual_value == generate_value(key_index) => verified_count += 1,
                    Some(_) => {
                        return Err(io::Error::other(format!("wrong value for key index {key_index}")));
                    }
                    None => {}
                }
            }
        }
        Ok(verified_count)
    }

    fn get_disk_metric(&mut self, name: &str) -> io::Result<f64> {
        self.0.get_mut().write_all(b"INFO disk\r\n")?;
        let info =
            String::from_utf8(self.read_bulk_string()?.unwrap_or_default()).map_err(io::Error::other)?;
        let value = info.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(':')?.parse().ok());
        value.ok_or_else(|| io::Error::other(format!("INFO disk has no numeric field {name}")))
    }

    fn read_bulk_string(&mut self) -> io::Result<Option<Vec<u8>>> {
        let mut line = String::new();
        self.0.read_line(&mut line)?;
        let value_len = line
            .trim_end()
            .strip_prefix('$')
            .ok_or_else(|| io::Error::other(format!("expected a bulk string, got {line:?}")))?;
        let Ok(value_len) = value_len.parse::<usize>() else { return Ok(None) };
        let mut bytes = vec![0; value_len + 2];
        self.0.read_exact(&mut bytes)?;
        bytes.truncate(value_len);
        Ok(Some(bytes))
    }
}

fn generate_value(key_index: usize) -> Vec<u8> {
    data::generate_random_bytes(&mut Rng::with_seed(key_index as u64), VALUE_BYTES)
}

fn push_get(batch: &mut RequestBatch, is_memcached: bool, keys: KeySet, key_index: usize) {
    match is_memcached {
        true => batch.push_text_request(&[format!("mg {}{key_index:012} v", keys.prefix).as_bytes()]),
        false => _ = batch.begin_command(2).push_argument("GET").push_numbered_name(keys.prefix, key_index),
    }
}

fn push_set(batch: &mut RequestBatch, is_memcached: bool, keys: KeySet, key_index: usize) {
    match is_memcached {
        true => batch.push_text_request(&[
            format!("ms {}{key_index:012} {VALUE_BYTES}", keys.prefix).as_bytes(),
            &generate_value(key_index),
        ]),
        false => {
            _ = batch
                .begin_command(3)
                .push_argument("SET")
                .push_numbered_name(keys.prefix, key_index)
                .push_argument(generate_value(key_index))
        }
    }
}

fn create_uniform_workload(
    server: &Server,
    encode_request: RequestEncoder,
    keys: KeySet,
    pipeline_depth: usize,
) -> Workload {
    let is_memcached = server.is_memcached;
    Workload::new("", pipeline_depth, move |batch, rng| {
        encode_request(batch, is_memcached, keys, rng.usize(..keys.key_count))
    })
}

fn write_keys(server: &Server, keys: KeySet, key_indexes: std::ops::Range<usize>) -> io::Result<()> {
    load::fill_server(server, key_indexes.len(), |batch, _, offset| {
        push_set(batch, server.is_memcached, keys, key_indexes.start + offset);
        // Throttle the writes: extstore evicts values that arrive faster than it can flush them.
        if server.is_memcached && offset % 200 == 0 {
            thread::sleep(Duration::from_millis(6));
        }
    })
}

fn read_peak_resident_mib(server: &Server) -> io::Result<f64> {
    Ok(server.read_proc_field("status", "VmHWM")? as f64 / 1024.0)
}

/// Runs `foreground_task` while another thread calls `background_task` in a loop.
fn run_with_background_task<T>(
    foreground_task: impl FnOnce() -> io::Result<T>,
    mut background_task: impl FnMut() -> io::Result<()> + Send,
) -> io::Result<T> {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        let background_thread = scope.spawn(|| {
            while !is_done.load(Relaxed) {
                background_task()?;
            }
            io::Result::Ok(())
        });
        let result = foreground_task();
        is_done.store(true, Relaxed);
        background_thread.join().map_err(|_| io::Error::other("background load thread panicked"))?.and(result)
    })
}
