//! GET and SET below the memory limit.

use std::{io, time::Duration};

use fastrand::Rng;

use crate::{
    RowFilter,
    client::RequestBatch,
    comparison::Comparison,
    load::{self, Workload},
    servers::ServerLauncher,
};

const KEY_COUNT: usize = 1_000_000;
const VALUE: [u8; 64] = [b'x'; 64];
const MGET_KEY_COUNT: usize = 50;

pub fn run_group(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    let mut rows = Vec::new();
    for pipeline_depth in [1, 16, 64] {
        rows.push(Workload::new("GET", pipeline_depth, push_get));
        rows.push(Workload::new("SET", pipeline_depth, |batch, rng| push_set(batch, rng.usize(..KEY_COUNT))));
    }
    rows.push(Workload::new("MGET 50", 4, push_mget));
    rows.push(Workload::new("SETEX", 64, push_setex));
    Comparison {
        group: "strings",
        description: "a million 16-byte keys with 64-byte values",
        memory_limit: "1gb",
        round_duration: Duration::from_millis(300),
        prepare_server: &|server| {
            load::fill_server(server, KEY_COUNT, |batch, _, key_index| push_set(batch, key_index))
        },
        rows,
    }
    .run_rows(&launcher.with_pogocache(), filter)
}

fn push_get(batch: &mut RequestBatch, rng: &mut Rng) {
    batch.begin_command(2).push_argument("GET").push_numbered_name("key:", rng.usize(..KEY_COUNT));
}

fn push_set(batch: &mut RequestBatch, key_index: usize) {
    batch.begin_command(3).push_argument("SET").push_numbered_name("key:", key_index).push_argument(VALUE);
}

fn push_setex(batch: &mut RequestBatch, rng: &mut Rng) {
    batch
        .begin_command(4)
        .push_argument("SETEX")
        .push_numbered_name("key:", rng.usize(..KEY_COUNT))
        .push_argument("3600")
        .push_argument(VALUE);
}

fn push_mget(batch: &mut RequestBatch, rng: &mut Rng) {
    batch.begin_command(1 + MGET_KEY_COUNT).push_argument("MGET");
    for _ in 0..MGET_KEY_COUNT {
        batch.push_numbered_name("key:", rng.usize(..KEY_COUNT));
    }
}
