//! GET and SET with varying value size, key count, connection count, transport and thread count.
//! Each row changes one parameter of [`BASELINE_CASE`].

use std::{io, sync::LazyLock, time::Duration};

use fastrand::Rng;

use crate::{
    RowFilter,
    client::RequestBatch,
    comparison::Comparison,
    data,
    load::{self, DEFAULT_CONNECTION_COUNT, Workload},
    servers::ServerLauncher,
    transport::Transport,
};

const KB: usize = 1000;
const MB: usize = 1000 * KB;

/// The source of all values. It is too large for a compression dictionary to cover.
static INCOMPRESSIBLE_DATA: LazyLock<Vec<u8>> =
    LazyLock::new(|| data::generate_random_bytes(&mut Rng::with_seed(1), 32 * MB));

#[derive(Clone, Copy)]
struct SweepCase {
    key_count: usize,
    value_bytes: usize,
    connection_count: usize,
    pipeline_depths: &'static [usize],
    memory_limit: &'static str,
}

const BASELINE_CASE: SweepCase = SweepCase {
    key_count: 200_000,
    value_bytes: 100,
    connection_count: DEFAULT_CONNECTION_COUNT,
    pipeline_depths: &[1, 32],
    memory_limit: "4gb",
};

impl SweepCase {
    /// Returns a case with enough values of `value_bytes` each to total `total_bytes`, up to 3 million keys.
    fn from_value_size(value_bytes: usize, total_bytes: usize) -> Self {
        let key_count = (total_bytes / value_bytes).min(3_000_000);
        match value_bytes {
            ..5000 => Self { key_count, value_bytes, ..BASELINE_CASE },
            _ => Self {
                key_count,
                value_bytes,
                pipeline_depths: &[1],
                connection_count: (20 * MB / value_bytes).min(20),
                ..BASELINE_CASE
            },
        }
    }
}

pub fn run_group(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    let run_case =
        |launcher: &ServerLauncher, name: &str, case| compare_servers(launcher, filter, name, case);
    for value_bytes in [16, 700, 4 * KB, 30 * KB, 300 * KB, MB, 10 * MB] {
        let size_label = match value_bytes {
            MB.. => format!("{} MB", value_bytes / MB),
            KB.. => format!("{} KB", value_bytes / KB),
            _ => format!("{value_bytes} B"),
        };
        run_case(
            launcher,
            &size_label,
            SweepCase::from_value_size(value_bytes, (100 * MB).min(value_bytes * BASELINE_CASE.key_count)),
        )?;
        run_case(
            launcher,
            &format!("{size_label}, full"),
            SweepCase { memory_limit: "96mb", ..SweepCase::from_value_size(value_bytes, 200 * MB) },
        )?;
    }
    for (name, key_count) in [("one hot key", 1), ("10,000 keys", 10_000), ("20 million keys", 20_000_000)] {
        run_case(launcher, name, SweepCase { key_count, value_bytes: 30, ..BASELINE_CASE })?;
    }
    for connection_count in [1, 500, 5000] {
        run_case(
            launcher,
            &format!("{connection_count} connections"),
            SweepCase { connection_count, ..BASELINE_CASE },
        )?;
    }
    let transports = [
        ("Unix", Transport::Unix),
        ("TLS", Transport::Tls),
        ("HTTP", Transport::Http),
        ("cluster", Transport::Cluster),
    ];
    for (name, transport) in transports {
        // HTTP clients rarely use pipelining.
        let pipeline_depths = if transport == Transport::Http { &[1] } else { BASELINE_CASE.pipeline_depths };
        run_case(&launcher.with_transport(transport), name, SweepCase { pipeline_depths, ..BASELINE_CASE })?;
        run_case(
            &launcher.with_transport(transport),
            &format!("{name}, 300 KB"),
            SweepCase::from_value_size(300 * KB, 100 * MB),
        )?;
    }
    run_case(&launcher.with_two_threads(), "two threads", BASELINE_CASE)?;
    run_case(
        &launcher.with_two_threads(),
        "two threads, one hot key",
        SweepCase { key_count: 1, ..BASELINE_CASE },
    )
}

fn compare_servers(
    launcher: &ServerLauncher,
    filter: &RowFilter,
    name: &str,
    case: SweepCase,
) -> io::Result<()> {
    let SweepCase { key_count, value_bytes, connection_count, pipeline_depths, memory_limit } = case;
    // Lengths vary by up to 1/8, so that few writes can overwrite the old value in place.
    let push_random_set = move |batch: &mut RequestBatch, rng: &mut Rng, key_index| {
        batch.push_set(
            key_index,
            &INCOMPRESSIBLE_DATA[rng.usize(..INCOMPRESSIBLE_DATA.len() - value_bytes)..]
                [..value_bytes - rng.usize(..=value_bytes / 8)],
        );
    };
    let rows = pipeline_depths.iter().flat_map(|&pipeline_depth| {
        [
            Workload::new(&format!("{name}: GET"), pipeline_depth, move |batch, rng| {
                batch.push_get(rng.usize(..key_count))
            }),
            Workload::new(&format!("{name}: SET"), pipeline_depth, move |batch, rng| {
                let key_index = rng.usize(..key_count);
                push_random_set(batch, rng, key_index)
            }),
        ]
    });
    Comparison {
        group: "sweep",
        description: &format!("{key_count} keys with random values of {value_bytes} bytes"),
        memory_limit,
        round_duration: Duration::from_millis(if connection_count > 500 { 300 } else { 100 }),
        // Overwrite the keys to reach a steady state, in which the server no longer requests memory from the OS.
        prepare_server: &|server| {
            let write_count = if key_count < MB { 2 * key_count } else { key_count };
            load::fill_server(server, write_count, |batch, rng, write_index| {
                push_random_set(batch, rng, write_index % key_count)
            })
        },
        rows: rows.map(|workload| workload.with_connection_count(connection_count)).collect(),
    }
    .run_rows(&launcher.with_pogocache(), filter)
}
