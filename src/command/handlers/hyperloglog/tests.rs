use fastrand::Rng;

use super::dense::Registers;
use super::value::{HEADER_BYTES, HyperLogLog, REGISTER_COUNT};
use crate::command::testing::{TestClient, assert_transcript};
use crate::store::force_demote_value;
use crate::store::types::PackedBytes;

const STALE_SPARSE_HEADER: &[u8] = b"HYLL\x01\0\0\0\0\0\0\0\0\0\0\x80";
const CORRUPT_ERROR: &str = "INVALIDOBJ Corrupted HLL object detected";

fn add_elements(client: &mut TestClient, key: &str, element_count: usize) {
    let elements = (0..element_count).map(|index| format!("e{index}"));
    client.run_command(&["PFADD".to_owned(), key.to_owned()].into_iter().chain(elements).collect::<Vec<_>>());
}

/// Checks the counts and the SHA-1 of the bytes that Redis 7.4 has after the same commands.
#[track_caller]
fn assert_values_match_redis(client: &mut TestClient) {
    client.assert_transcript(
        r#"
        PFCOUNT sparse   -> 1509
        PFCOUNT dense    -> 19901
        EVAL "return redis.sha1hex(redis.call('GET', 'sparse'))" 0   -> "d1ae9ec8f8a22624731a839f7841168347bcf657"
        EVAL "return redis.sha1hex(redis.call('GET', 'dense'))" 0    -> "ffcb2f620f6f5388057b499b27d936438b668ab0"
    "#,
    );
}

#[test]
fn pfcount_caches_its_result_until_a_register_changes() {
    assert_transcript(
        r#"
        PFCOUNT h         -> 0
        PFADD h a b c     -> 1
        PFCOUNT h         -> 3
        PFADD h a         -> 0
        GETRANGE h 8 15   -> "\x03\x00\x00\x00\x00\x00\x00\x00"
        EXPIRE h 9        -> 1
        PFADD h d         -> 1
        GETRANGE h 8 15   -> "\x03\x00\x00\x00\x00\x00\x00\x80"
        PFCOUNT h         -> 4
        TTL h             -> 9
        PFADD empty       -> 1
        PFADD empty       -> 0
        PFCOUNT empty     -> 0
    "#,
    );
}

#[test]
fn both_encodings_match_redis_in_every_compression_mode() {
    for mode in ["auto", "none", "zstd"] {
        let mut client = TestClient::with_settings(&[("compression", mode)]);
        for divisor in [3, 2, 1] {
            add_elements(&mut client, "sparse", 1500 / divisor);
            add_elements(&mut client, "dense", 20_000 / divisor);
        }
        assert_values_match_redis(&mut client);
    }
}

#[test]
fn value_on_disk_is_counted_and_edited() {
    let directory = tempfile::tempdir().unwrap();
    let mut client = TestClient::with_settings(&[
        ("disk-path", directory.path().to_str().unwrap()),
        ("disk-size", "64mb"),
    ]);
    client.server.snapshots.load_snapshot(None).unwrap();
    for divisor in [2, 1] {
        for (key, element_count) in [("sparse", 1500), ("dense", 20_000)] {
            add_elements(&mut client, key, element_count / divisor);
            let store = &mut client.server.store.lock_worker_context(0);
            let key = store.hash_key(0, key.as_bytes());
            force_demote_value(store, key);
            assert!(store.find_disk_location(key).is_some());
        }
    }
    assert_values_match_redis(&mut client);
}

#[test]
fn pfmerge_is_dense_if_any_input_is() {
    let mut client = TestClient::new();
    add_elements(&mut client, "sparse", 1500);
    add_elements(&mut client, "dense", 20_000);
    client.assert_transcript(
        "
        PFCOUNT sparse none dense   -> 19901
        PFMERGE out sparse none     -> OK
        GETRANGE out 4 4            -> \"\\x01\"
        PFCOUNT out                 -> 1509
        PFMERGE out dense           -> OK
        STRLEN out                  -> 12304
        PFCOUNT out                 -> 19901
    ",
    );
}

#[test]
fn corrupt_values_return_errors_and_stay_unchanged() {
    const HEADER_ERROR: &str = "WRONGTYPE Key is not a valid HyperLogLog string value.";
    let mut client = TestClient::new();
    for (value, expected) in [
        (Vec::new(), HEADER_ERROR),
        (b"HYLL\0\0\0\0\0\0\0\0\0\0\0\0short".to_vec(), HEADER_ERROR),
        (vec![b'x'; 100_000], HEADER_ERROR),
        (STALE_SPARSE_HEADER.to_vec(), CORRUPT_ERROR),
        ([STALE_SPARSE_HEADER, b"\x7f"].concat(), CORRUPT_ERROR),
        // Its one run covers the register of `c` but not that of `a`.
        ([STALE_SPARSE_HEADER, b"\x60\xf4"].concat(), CORRUPT_ERROR),
        ([STALE_SPARSE_HEADER, &b"\x7f\xff".repeat(200_000)].concat(), CORRUPT_ERROR),
    ] {
        client.run_command(&[&b"SET"[..], b"h", &value]);
        let previous_digest = client.run_command(&["DIGEST", "h"]);
        for request in ["PFADD h c a", "PFCOUNT h", "PFCOUNT h none", "PFMERGE out h", "PFMERGE h"] {
            client.assert_transcript(&format!("{request} -> {expected}"));
        }
        assert_eq!(client.run_command(&["DIGEST", "h"]), previous_digest);
    }
}

#[test]
fn sparse_value_in_a_blob_is_edited() {
    let mut client = TestClient::new();
    let value = [STALE_SPARSE_HEADER, &b"\x40\x00".repeat(REGISTER_COUNT)].concat();
    client.run_command(&[&b"SET"[..], b"h", &value]);
    client.assert_transcript("PFADD h a b -> 1 \n PFCOUNT h -> 2 \n PFADD h a -> 0 \n STRLEN h -> 32782");
}

#[test]
fn random_updates_match_an_array_of_registers() {
    let mut rng = Rng::with_seed(1);
    for _ in 0..20 {
        let mut hyperloglog = HyperLogLog::<PackedBytes>::new();
        let mut expected_ranks = vec![0; REGISTER_COUNT];
        // A small range of indexes and ranks gives adjacent runs that can be joined.
        let index_count = 1 << rng.u32(8..=14);
        let max_rank = [2, 32, 33][rng.usize(..3)];
        for _ in 0..rng.usize(..2500) {
            let (index, rank) = (rng.usize(..index_count), rng.u8(1..=max_rank));
            assert_eq!(hyperloglog.raise_register(index, rank), Ok(rank > expected_ranks[index]));
            expected_ranks[index] = rank.max(expected_ranks[index]);
        }
        let mut registers = Registers::default();
        hyperloglog.merge_into(&mut registers).unwrap();
        assert!(registers.iter_nonzero().eq((0..).zip(expected_ranks).filter(|(_, rank)| *rank > 0)));
        assert_eq!(hyperloglog.estimate_count(), Ok(registers.estimate_count()));
    }
}

#[test]
fn update_of_random_runs_fails_or_keeps_their_validity() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..5000 {
        let mut bytes = STALE_SPARSE_HEADER.to_vec();
        bytes[HEADER_BYTES - 2..].fill_with(|| rng.u8(..));
        // Short long runs let a search pass many bytes.
        bytes.extend(
            (0..rng.usize(..300)).map(|_| Some(rng.u8(..)).filter(|byte| byte >> 6 != 1).unwrap_or(0x40)),
        );
        let mut hyperloglog = HyperLogLog::from_bytes(PackedBytes::Owned(bytes)).unwrap();
        let was_valid = hyperloglog.estimate_count().is_ok();
        let index = rng.usize(..REGISTER_COUNT);
        if hyperloglog.raise_register(index, 32).is_ok() {
            assert_eq!(hyperloglog.raise_register(index, 32), Ok(false));
        }
        assert_eq!(hyperloglog.estimate_count().is_ok(), was_valid);
    }
}
