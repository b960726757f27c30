//! The time to save a snapshot of 1 GB of JSON records, and to load it at startup.

use std::{
    io, iter,
    time::{Duration, Instant},
};

use crate::{
    RowFilter, data, load, report,
    servers::{Server, ServerLauncher},
};

const DATA_SET_BYTES: usize = 1 << 30;
const DISTINCT_RECORD_COUNT: usize = 100_000;

pub fn run_group(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    if !filter.matches_row("snapshot", "") {
        return Ok(());
    }
    filter.report_progress("snapshot", "");
    let records = data::create_record_pool(DISTINCT_RECORD_COUNT);
    let key_count = DATA_SET_BYTES * DISTINCT_RECORD_COUNT / records.iter().map(String::len).sum::<usize>();
    println!("\nsnapshot: {key_count} JSON records, 1 GB in all; seconds");
    let peer_results = launcher
        .start_peers("4gb")?
        .into_iter()
        .map(|peer| measure_save_and_load(launcher, peer, &records, key_count));
    let peer_results = peer_results.collect::<io::Result<Vec<_>>>()?;
    for (memory_limit, encoding) in [("4gb", "raw"), ("512mb", "compressed")] {
        let larder_result = measure_save_and_load(
            launcher,
            launcher.start_larder(memory_limit, &["--dir", "."])?,
            &records,
            key_count,
        )?;
        for (phase_index, phase) in ["save", "load"].into_iter().enumerate() {
            let costs = iter::once(&larder_result)
                .chain(&peer_results)
                .map(|(name, durations)| (*name, durations[phase_index].as_secs_f64()));
            report::print_costs(
                &format!("{phase}, Larder's {encoding} in {memory_limit}"),
                &costs.collect::<Vec<_>>(),
            );
        }
    }
    Ok(())
}

/// Writes `key_count` keys and returns the server's name with its save and load durations.
fn measure_save_and_load(
    launcher: &ServerLauncher,
    mut server: Server,
    records: &[String],
    key_count: usize,
) -> io::Result<(&'static str, [Duration; 2])> {
    load::fill_server(&server, key_count, |batch, rng, key_index| {
        batch
            .begin_command(3)
            .push_argument("SET")
            .push_numbered_name("item:", key_index)
            .push_argument(&records[rng.usize(..records.len())]);
    })?;
    let start_time = Instant::now();
    load::send_command(&server, &["SAVE"])?;
    let save_duration = start_time.elapsed();
    // A peer loads the file from SAVE; Larder loads the snapshot that it writes at shutdown. SHUTDOWN closes the
    // connection without a reply, so the error is expected.
    let _ = load::send_command(&server, &["SHUTDOWN"]);
    let start_time = launcher.restart_server(&mut server)?;
    // A peer replies with an error until it has finished loading.
    let loaded_key_count = (0..12_000).find_map(|_| {
        load::get_key_count(&server).inspect_err(|_| std::thread::sleep(Duration::from_millis(10))).ok()
    });
    match loaded_key_count == Some(key_count as i64) {
        true => Ok((server.name, [save_duration, start_time.elapsed()])),
        false => {
            Err(io::Error::other(format!("{} loaded {loaded_key_count:?} of {key_count} keys", server.name)))
        }
    }
}
