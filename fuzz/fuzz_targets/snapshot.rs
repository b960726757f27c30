//! Any snapshot is either loaded or rejected, and every loaded key can be accessed and saved again.
//!
//! A fuzzer cannot guess checksums, so the input is also imported with recomputed checksums.
#![no_main]

use larder::internal::{
    DATABASE_COUNT, HEADER_BYTES, KeyImporter, encode_chunk, parse_length, read_snapshot, write_snapshot,
};
use larder_fuzz::FuzzClient;

/// The size of the signature, the version and the header chunk.
const SNAPSHOT_HEADER_BYTES: usize = 36;
const KEY_COMMANDS: [&str; 11] = [
    "GET",
    "APPEND x",
    "LRANGE 0 -1",
    "RPUSH x",
    "SMEMBERS",
    "SADD x",
    "ZRANGE 0 -1",
    "ZADD 1 x",
    "HGETALL",
    "HPEXPIRE 1 FIELDS 1 f",
    "HSET x x",
];

libfuzzer_sys::fuzz_target!(|file: &[u8]| {
    let mut client = FuzzClient::connect();
    let store = &client.server.store;
    _ = read_snapshot(store, file, drop);

    let mut rest = file.get(SNAPSHOT_HEADER_BYTES..).unwrap_or_default();
    let mut importer = KeyImporter::new(store);
    while let Some(Ok(length)) = rest.first_chunk().map(parse_length) {
        let original = rest.split_off(..length.min(rest.len())).unwrap();
        let repaired = encode_chunk(&original[HEADER_BYTES..]);
        if importer.import_chunk(&mut store.lock_worker_context(0), &repaired).is_err() {
            break;
        }
    }
    for database in
        (0..DATABASE_COUNT as u8).filter(|&database| store.get_database_stats(database).key_count > 0)
    {
        let mut keys = Vec::new();
        store.lock_worker_context(0).scan_keys(database, 0, 1 << 30, |key, _| keys.push(key.to_vec()));
        client.run_command(&[b"SELECT", database.to_string().as_bytes()]);
        for key in &keys {
            for command in KEY_COMMANDS {
                let mut arguments: Vec<&[u8]> = command.split(' ').map(str::as_bytes).collect();
                arguments.insert(1, key);
                client.run_command(&arguments);
            }
        }
    }
    let saved = write_snapshot(store, Vec::new(), 0, || (), |_| true).unwrap();
    read_snapshot(store, &saved[..], drop).unwrap();
});
