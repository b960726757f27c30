//! Transactions and scripts typical of rate limiters and batch writers. Each counts as one request.

use std::{io, time::Duration};

use crate::{
    RowFilter,
    comparison::Comparison,
    load::{self, Workload},
    servers::ServerLauncher,
};

const KEY_COUNT: usize = 100_000;
const RATE_LIMITER_SCRIPT: &str = "local total = 0
for _, key in ipairs(KEYS) do
  local count = redis.call('INCR', key)
  if count == 1 then redis.call('EXPIRE', key, ARGV[1]) end
  total = total + count
end
return total";
const RATE_LIMITER_SHA1: &str = "76eeb1b45bcbd17e3411087293dd6bdcb5c83c45";

pub fn run_group(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    Comparison {
        group: "atomic",
        description: "counters with a TTL under 100,000 keys",
        memory_limit: "1gb",
        round_duration: Duration::from_millis(250),
        prepare_server: &|server| {
            load::fill_server(server, 1, |batch, _, _| {
                batch.push_command(&["SCRIPT", "LOAD", RATE_LIMITER_SCRIPT])
            })
        },
        rows: vec![
            create_multi_workload(1, 16),
            create_multi_workload(50, 1),
            create_evalsha_workload(1, 1),
            create_evalsha_workload(1, 64),
            create_evalsha_workload(50, 1),
        ],
    }
    .run_rows(launcher, filter)
}

fn create_multi_workload(key_count: usize, pipeline_depth: usize) -> Workload {
    Workload::new(&format!("MULTI of {}", 2 * key_count), pipeline_depth, move |batch, rng| {
        batch.push_command(&["MULTI"]);
        for _ in 0..key_count {
            let key_index = rng.usize(..KEY_COUNT);
            batch.begin_command(2).push_argument("INCR").push_numbered_name("hits:", key_index);
            batch
                .begin_command(3)
                .push_argument("EXPIRE")
                .push_numbered_name("hits:", key_index)
                .push_argument("3600");
        }
        batch.push_command(&["EXEC"]);
    })
}

fn create_evalsha_workload(key_count: usize, pipeline_depth: usize) -> Workload {
    Workload::new(&format!("EVALSHA on {key_count}"), pipeline_depth, move |batch, rng| {
        batch
            .begin_command(4 + key_count)
            .push_argument("EVALSHA")
            .push_argument(RATE_LIMITER_SHA1)
            .push_integer(key_count);
        for _ in 0..key_count {
            batch.push_numbered_name("hits:", rng.usize(..KEY_COUNT));
        }
        batch.push_argument("3600");
    })
}
