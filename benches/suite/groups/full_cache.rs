//! A cache at its memory limit, where Larder compresses values and every server evicts.
//! A miss costs less than a hit, so compare each row's CPU time together with its hit ratio.

use std::{io, time::Duration};

use fastrand::Rng;

use crate::{
    RowFilter,
    client::RequestBatch,
    comparison::Comparison,
    data::{self, RecordPool},
    load::{self, Workload},
    servers::ServerLauncher,
};

const KEY_COUNT: usize = 600_000;
/// Far more records than fit in a compression dictionary.
const DISTINCT_RECORD_COUNT: usize = 100_000;
/// Enough Zipf-distributed requests for each eviction policy to identify the hot keys.
const WARMUP_REQUEST_COUNT: usize = 1_000_000;

#[derive(Clone)]
struct RequestSource(RecordPool);

impl RequestSource {
    fn push_write(&self, batch: &mut RequestBatch, rng: &mut Rng, key_index: usize) {
        let record = &self.0[rng.usize(..DISTINCT_RECORD_COUNT)];
        batch
            .begin_command(4)
            .push_argument("SETEX")
            .push_numbered_name("item:", key_index)
            .push_argument("86400")
            .push_argument(record);
    }

    fn push_read_or_write(
        &self,
        batch: &mut RequestBatch,
        rng: &mut Rng,
        key_index: usize,
        writes_per_ten_requests: u8,
    ) {
        if rng.u8(..10) < writes_per_ten_requests {
            self.push_write(batch, rng, key_index);
        } else {
            batch.begin_command(2).push_argument("GET").push_numbered_name("item:", key_index);
        }
    }

    fn push_zipf_request(&self, batch: &mut RequestBatch, rng: &mut Rng) {
        let key_index = data::sample_zipf(rng, KEY_COUNT);
        self.push_read_or_write(batch, rng, key_index, 1);
    }
}

pub fn run_group(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    let records = RequestSource(data::create_record_pool(DISTINCT_RECORD_COUNT));
    let mut rows = Vec::new();
    for pipeline_depth in [1, 16, 64] {
        let records = records.clone();
        rows.push(Workload::new("skewed, 10% writes", pipeline_depth, move |batch, rng| {
            records.push_zipf_request(batch, rng)
        }));
    }
    for (name, pipeline_depth, writes_per_ten_requests) in [
        ("uniform reads", 16, 0),
        ("uniform, 50% writes", 1, 5),
        ("uniform, 50% writes", 16, 5),
        ("uniform writes", 16, 10),
    ] {
        let records = records.clone();
        rows.push(Workload::new(name, pipeline_depth, move |batch, rng| {
            let key_index = rng.usize(..KEY_COUNT);
            records.push_read_or_write(batch, rng, key_index, writes_per_ten_requests);
        }));
    }
    Comparison {
        group: "full-cache",
        description: "600,000 JSON records of about 360 bytes",
        memory_limit: "64mb",
        round_duration: Duration::from_millis(500),
        prepare_server: &|server| {
            load::fill_server(server, KEY_COUNT, |batch, rng, key_index| {
                records.push_write(batch, rng, key_index)
            })?;
            load::fill_server(server, WARMUP_REQUEST_COUNT, |batch, rng, _| {
                records.push_zipf_request(batch, rng)
            })
        },
        rows,
    }
    .run_rows(&launcher.with_pogocache(), filter)
}
