//! Resident bytes of the whole process per key. Larder compresses only under memory pressure, so each data
//! set is measured both below the memory limit and with more data written than fits.

use std::io;

use fastrand::Rng;

use crate::{RowFilter, client::RequestBatch, data, load, report, servers::ServerLauncher};

const GROUP_NAME: &str = "memory";

type WriteGenerator = fn(&mut RequestBatch, &mut Rng, usize);

/// Row name, memory limit, key count and the generator of each write.
const ROWS: [(&str, &str, usize, WriteGenerator); 6] = [
    ("hashes of 10 fields, below the limit", "1gb", 300_000, push_account_write),
    ("hashes of 10 fields, 64mb overfilled", "64mb", 800_000, push_account_write),
    ("JSON records, below the limit", "1gb", 300_000, push_json_write),
    ("JSON records, 64mb overfilled", "64mb", 700_000, push_json_write),
    ("random 10-90 B, below the limit", "1gb", 1_000_000, push_random_write),
    ("random 10-90 B, 64mb overfilled", "64mb", 1_000_000, push_random_write),
];

pub fn run_group(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    let rows: Vec<_> =
        ROWS.into_iter().filter(|(row_name, ..)| filter.matches_row(GROUP_NAME, row_name)).collect();
    if !rows.is_empty() {
        println!("\n{GROUP_NAME}: resident bytes of the process per stored key");
    }
    for (row_name, memory_limit, key_count, generate_write) in rows {
        let mut costs = Vec::new();
        filter.report_progress(GROUP_NAME, row_name);
        // Pogocache has no hashes.
        let launcher = if row_name.starts_with("hashes") { launcher } else { &launcher.with_pogocache() };
        for server in launcher.start_evicting_servers(memory_limit)? {
            load::fill_server(&server, key_count, generate_write)?;
            costs.push((
                server.name,
                server.read_usage()?.resident_bytes as f64 / load::get_key_count(&server)? as f64,
            ));
        }
        report::print_costs(row_name, &costs);
    }
    Ok(())
}

fn push_account_write(batch: &mut RequestBatch, rng: &mut Rng, key_index: usize) {
    let fields = data::generate_account_fields(rng);
    batch.begin_command(2 + 2 * fields.len()).push_argument("HSET").push_numbered_name("user:", key_index);
    for (field, value) in fields {
        batch.push_argument(field).push_argument(value);
    }
}

fn push_json_write(batch: &mut RequestBatch, rng: &mut Rng, key_index: usize) {
    batch
        .begin_command(4)
        .push_argument("SETEX")
        .push_numbered_name("item:", key_index)
        .push_argument("86400")
        .push_argument(data::generate_json_record(rng));
}

fn push_random_write(batch: &mut RequestBatch, rng: &mut Rng, key_index: usize) {
    let value_len = rng.usize(10..=90);
    batch
        .begin_command(4)
        .push_argument("SETEX")
        .push_numbered_name("blob:", key_index)
        .push_argument("86400")
        .push_argument(data::generate_random_bytes(rng, value_len));
}
