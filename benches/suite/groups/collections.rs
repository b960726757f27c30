//! Hashes, lists and sorted sets of JSON records under memory pressure, where Larder compresses their elements: how
//! many fit, and what a command on one element costs.

use std::{io, time::Duration};

use fastrand::Rng;

use crate::{
    RowFilter,
    client::RequestBatch,
    comparison::Comparison,
    data,
    load::{self, Workload},
    report,
    servers::ServerLauncher,
};

const GROUP_NAME: &str = "collections";
const MEMORY_LIMIT: &str = "64mb";
/// More than any server holds under the limit.
const OVERFILL_ELEMENT_COUNT: usize = 750_000;
const COLLECTION_LENGTHS: [usize; 3] = [30, 300, 10_000];
/// The data set of the command rows, for each type. Together they fit under the limit only when compressed.
const KEY_COUNT: usize = 250;
const ELEMENTS_PER_KEY: usize = 300;
const PIPELINE_DEPTH: usize = 32;

/// Adds a command on element `index` of collection `key_index`, whose content is `record`.
type CommandGenerator = fn(batch: &mut RequestBatch, key_index: usize, index: usize, record: &str);

/// Each type's name, and the command that adds an element.
const COLLECTION_TYPES: [(&str, CommandGenerator); 3] =
    [("hashes", push_hset), ("lists", push_rpush), ("sorted sets", push_zadd)];

const COMMAND_ROWS: [(&str, CommandGenerator); 7] = [
    ("HGET", |batch, key_index, index, _| {
        _ = begin_key_command(batch, "HGET", "hash:", key_index, 1).push_integer(index)
    }),
    ("LINDEX", |batch, key_index, index, _| {
        _ = begin_key_command(batch, "LINDEX", "list:", key_index, 1).push_integer(index)
    }),
    ("ZSCORE", |batch, key_index, _, record| {
        _ = begin_key_command(batch, "ZSCORE", "zset:", key_index, 1).push_argument(record)
    }),
    ("ZRANGE of one", |batch, key_index, index, _| {
        _ = begin_key_command(batch, "ZRANGE", "zset:", key_index, 2).push_integer(index).push_integer(index)
    }),
    ("ZINCRBY", |batch, key_index, _, record| {
        _ = begin_key_command(batch, "ZINCRBY", "zset:", key_index, 2)
            .push_argument("1.37")
            .push_argument(record)
    }),
    ("HSET", push_hset),
    ("RPUSH and LPOP", |batch, key_index, index, record| {
        push_rpush(batch, key_index, index, record);
        begin_key_command(batch, "LPOP", "list:", key_index, 0);
    }),
];

pub fn run_group(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    measure_capacity(launcher, filter)?;
    measure_commands(launcher, filter)
}

fn measure_capacity(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    let rows = COLLECTION_TYPES.into_iter().flat_map(|(type_name, push_write)| {
        COLLECTION_LENGTHS.map(|length| (format!("{type_name} of {length} records"), length, push_write))
    });
    let rows: Vec<_> = rows.filter(|(row_name, ..)| filter.matches_row(GROUP_NAME, row_name)).collect();
    if !rows.is_empty() {
        println!(
            "\n{GROUP_NAME}: resident bytes of the process per stored JSON record; {MEMORY_LIMIT} overfilled"
        );
    }
    for (row_name, length, push_write) in rows {
        filter.report_progress(GROUP_NAME, &row_name);
        let mut costs = Vec::new();
        for server in launcher.start_evicting_servers(MEMORY_LIMIT)? {
            load::fill_server(&server, OVERFILL_ELEMENT_COUNT, |batch, rng, write_index| {
                push_write(
                    batch,
                    write_index / length,
                    write_index % length,
                    &data::generate_json_record(rng),
                )
            })?;
            let element_count = load::get_key_count(&server)? as usize * length;
            costs.push((server.name, server.read_usage()?.resident_bytes as f64 / element_count as f64));
        }
        report::print_costs(&row_name, &costs);
    }
    Ok(())
}

fn measure_commands(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    let records = data::create_record_pool(KEY_COUNT * ELEMENTS_PER_KEY);
    let push_command = move |batch: &mut RequestBatch, generator: CommandGenerator, record_index: usize| {
        generator(
            batch,
            record_index / ELEMENTS_PER_KEY,
            record_index % ELEMENTS_PER_KEY,
            &records[record_index],
        )
    };
    let rows = COMMAND_ROWS.map(|(name, generator)| {
        let push_command = push_command.clone();
        Workload::new(name, PIPELINE_DEPTH, move |batch, rng: &mut Rng| {
            push_command(batch, generator, rng.usize(..KEY_COUNT * ELEMENTS_PER_KEY))
        })
    });
    Comparison {
        group: GROUP_NAME,
        description: "uniform access to 750 collections of 300 JSON records; the peers have no limit",
        memory_limit: MEMORY_LIMIT,
        round_duration: Duration::from_millis(200),
        prepare_server: &|server| {
            if server.is_peer() {
                load::send_command(server, &["CONFIG", "SET", "maxmemory", "0"])?;
            }
            load::fill_server(server, KEY_COUNT * ELEMENTS_PER_KEY, |batch, _, record_index| {
                COLLECTION_TYPES
                    .iter()
                    .for_each(|&(_, push_write)| push_command(batch, push_write, record_index))
            })
        },
        rows: rows.into(),
    }
    .run_rows(launcher, filter)
}

/// Starts a command on a numbered key. The caller must then push `argument_count` further arguments.
fn begin_key_command<'b>(
    batch: &'b mut RequestBatch,
    command_name: &str,
    key_prefix: &str,
    key_index: usize,
    argument_count: usize,
) -> &'b mut RequestBatch {
    batch
        .begin_command(2 + argument_count)
        .push_argument(command_name)
        .push_numbered_name(key_prefix, key_index)
}

fn push_hset(batch: &mut RequestBatch, key_index: usize, index: usize, record: &str) {
    begin_key_command(batch, "HSET", "hash:", key_index, 2).push_integer(index).push_argument(record);
}

fn push_rpush(batch: &mut RequestBatch, key_index: usize, _index: usize, record: &str) {
    begin_key_command(batch, "RPUSH", "list:", key_index, 1).push_argument(record);
}

fn push_zadd(batch: &mut RequestBatch, key_index: usize, index: usize, record: &str) {
    begin_key_command(batch, "ZADD", "zset:", key_index, 2).push_integer(index).push_argument(record);
}
