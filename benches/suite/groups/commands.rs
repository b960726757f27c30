//! String, key and server commands that the other groups do not cover.

use std::{io, time::Duration};

use crate::{
    RowFilter,
    comparison::Comparison,
    load::{self, Workload},
    servers::ServerLauncher,
};

const KEY_COUNT: usize = 100_000;

/// Request templates with their pipeline depths. A trailing `#` in an argument is replaced by a random
/// number, which is the same for all arguments of one request.
const ROWS: &[(&str, usize)] = &[
    ("PING", 32),
    ("GET absent:#", 32),
    ("INCR count:#", 32),
    ("INCR visits", 32),
    ("INCRBYFLOAT total:# 0.25", 32),
    ("APPEND log:# entry", 32),
    ("APPEND journal entry", 32),
    ("GETRANGE key:# 5 20", 32),
    ("SETRANGE key:# 5 patch", 32),
    ("STRLEN key:#", 32),
    ("GETEX key:# EX 900", 32),
    ("SET lock:# owner NX PX 5000; GETDEL lock:#", 32),
    ("SET brief:# value PX 20", 32),
    ("MSET a:# 1 b:# 2 c:# 3 d:# 4; DEL a:# b:# c:# d:#", 8),
    ("EXISTS key:#", 32),
    ("TYPE key:#", 32),
    ("EXPIRE key:# 900; TTL key:#; PERSIST key:#", 32),
    ("RENAME key:# moved:#; RENAME moved:# key:#", 32),
    ("COPY key:# copy:#; UNLINK copy:#", 32),
    ("RANDOMKEY", 32),
    ("DBSIZE", 32),
    ("SCAN 0", 8),
    ("SCAN 0 MATCH *77 COUNT 1000", 1),
    ("KEYS *7777", 1),
    ("WATCH key:#; UNWATCH", 32),
    ("RPUSH jobs:# job; BLPOP jobs:# 1", 32),
    ("SELECT 1; SET one 1; FLUSHDB; SELECT 0", 1),
    ("OBJECT ENCODING key:#", 32),
    ("MEMORY USAGE key:#", 32),
    ("CLIENT SETNAME application", 32),
    ("CLIENT LIST", 1),
    ("HELLO 2", 32),
    ("CONFIG GET maxmemory", 32),
    ("COMMAND", 1),
    ("TIME", 32),
    ("INFO", 1),
];

pub fn run_group(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    Comparison {
        group: "commands",
        description: "100,000 keys with values of 100 bytes",
        memory_limit: "1gb",
        round_duration: Duration::from_millis(60),
        prepare_server: &|server| {
            load::fill_server(server, KEY_COUNT, |batch, _, key_index| {
                batch.push_set(key_index, &[b'v'; 100])
            })
        },
        rows: ROWS
            .iter()
            .map(|&(template, pipeline_depth)| create_workload(template, pipeline_depth))
            .collect(),
    }
    .run_rows(launcher, filter)
}

fn create_workload(template: &'static str, pipeline_depth: usize) -> Workload {
    let commands: Vec<Vec<_>> = template.split("; ").map(|command| command.split(' ').collect()).collect();
    let workload = Workload::new(template, pipeline_depth, move |batch, rng| {
        let key_index = rng.usize(..KEY_COUNT);
        for arguments in &commands {
            batch.begin_command(arguments.len());
            for argument in arguments {
                match argument.strip_suffix('#') {
                    Some(prefix) => batch.push_numbered_name(prefix, key_index),
                    None => batch.push_argument(argument),
                };
            }
        }
    });
    // RENAME uses one connection, because concurrent renames of the same key would fail.
    workload.with_connection_count(if template.starts_with("RENAME") { 1 } else { 10 })
}
