//! The disk tier's file across restarts, and beside files that it does not own.

use super::*;
use crate::persistence;

#[test]
fn tier_is_recovered_after_clean_shutdown_but_not_after_crash() {
    let directory = TempDir::new().unwrap();
    let settings = [("dir", directory.path().to_str().unwrap())];
    let mut client = start_server(&directory, &settings);
    write_keys(&mut client, 0..5000);
    client.server.snapshots.save_on_shutdown().unwrap();
    drop(client);
    assert!(fs::metadata(directory.path().join("larder-stop.snapshot")).unwrap().len() < 16 * MIB as u64);

    let mut client = start_server(&directory, &settings);
    write_keys(&mut client, 5000..6000);
    assert_eq!(count_verified_keys(&mut client, 0..6000), 6000);
    drop(client);

    let mut client = start_server(&directory, &settings);
    client.assert_transcript("DBSIZE -> 0");
    let used_snapshot = fs::File::open(directory.path().join("larder-used.snapshot")).unwrap();
    let import_stats = persistence::read_snapshot(&client.server.store, used_snapshot, drop).unwrap();
    assert!(import_stats.lost_key_count > 3000);
    assert_eq!(count_verified_keys(&mut client, 0..5000) as u64, import_stats.stored_key_count);
}

/// Version 0.1.0 wrote the files in `tests/fixtures/disk-tier-0.1.0` at a clean shutdown with `--disk-eager yes`,
/// after it had trained a dictionary for the `record:*` values. They must never be regenerated.
#[test]
fn tier_and_snapshot_of_version_0_1_0_load_completely() {
    let directory = TempDir::new().unwrap();
    let fixture_directory = PathBuf::from(env!("CARGO_MANIFEST_DIR")).join("tests/fixtures/disk-tier-0.1.0");
    for file_name in ["larder-stop.snapshot", "larder-tier.data"] {
        let compressed_file = fs::File::open(fixture_directory.join(format!("{file_name}.zst"))).unwrap();
        fs::write(directory.path().join(file_name), zstd::decode_all(compressed_file).unwrap()).unwrap();
    }
    let mut client =
        start_server(&directory, &[("dir", directory.path().to_str().unwrap()), ("maxmemory", "64mb")]);
    assert_eq!(get_tier_stats(&client).value_count, 16);
    assert_eq!(client.server.store.codecs.get_stats().dictionary_count, 1);

    let mut expected_strings = vec![
        ("blob".to_owned(), "0123456789".repeat(30_000)),
        ("multiblock".to_owned(), "abcdefg".repeat(200_000)),
    ];
    for id in 0..3 {
        let fields =
            format!(r#""name":"user {}","description":"a field that every record has""#, id * 7919 % 10_007);
        expected_strings.push((
            format!("record:{id}"),
            format!(r#"{{"id":{id},{fields},"score":{},"active":true}}"#, id * 31),
        ));
    }
    for (key, value) in expected_strings {
        assert!(client.run_command(&["GET", &key]) == format!("{value:?}"), "{key} has an incorrect value");
    }
    for (size_class, member_count) in [("small", 20), ("large", 2000)] {
        let members: Vec<_> = (0..member_count).map(|index| format!("member {index}")).collect();
        client.assert_transcript(&format!(
            "LRANGE list:{size_class} 0 -1 -> {members:?}
             ZRANGE zset:{size_class} 0 -1 -> {members:?}
             SCARD set:{size_class} -> {member_count}
             HLEN hash:{size_class} -> {member_count}"
        ));
        for (index, member) in members.iter().enumerate() {
            client.assert_transcript(&format!(
                r#"SISMEMBER set:{size_class} "{member}" -> 1
                   HGET hash:{size_class} "{member}" -> "{index}"
                   ZSCORE zset:{size_class} "{member}" -> "{index}""#
            ));
        }
    }
    client.assert_transcript(
        r#"MGET raw expiring resident -> ["short value", "value", "in memory"]
           PEXPIRETIME expiring       -> 4102444800000
           DBSIZE                     -> 16
           SELECT 1                   -> OK
           GET other                  -> "database 1""#,
    );
    assert_eq!(get_tier_stats(&client).read_error_count, 0);
}

#[test]
fn values_on_disk_keep_their_dictionaries_through_a_restart_and_a_save() {
    let directory = TempDir::new().unwrap();
    let settings = [("dir", directory.path().to_str().unwrap())];
    let format_record = |key_index: usize| {
        format!(
            r#"{{id:{key_index},same:'a field that every record has',hash:{:x?}}}"#,
            generate_random_bytes(key_index, 60)
        )
    };
    let assert_values = |client: &mut TestClient| {
        for key_index in (0..60_000).step_by(97) {
            assert_eq!(
                client.run_command(&["GET", &key_index.to_string()]),
                format!("{:?}", format_record(key_index)).replace('\'', "\\'")
            );
        }
    };
    let mut client = start_server(&directory, &settings);
    client.server.store.set_memory_limit(10 * MIB);
    for key_index in 0..60_000 {
        client.run_command(&["SET", &key_index.to_string(), &format_record(key_index)]);
        if key_index % 500 == 0 {
            client.server.store.train_dictionaries();
        }
    }
    assert!(
        get_tier_stats(&client).value_count > 10_000
            && client.server.store.codecs.get_stats().dictionary_count > 0
    );
    client.server.snapshots.save_on_shutdown().unwrap();
    drop(client);

    let mut client = start_server(&directory, &settings);
    assert_values(&mut client);
    let snapshot_bytes =
        persistence::write_snapshot(&client.server.store, Vec::new(), 0, || (), |_| true).unwrap();
    let mut memory_only_client = TestClient::new();
    persistence::read_snapshot(&memory_only_client.server.store, &snapshot_bytes[..], drop).unwrap();
    assert_values(&mut memory_only_client);
}

#[test]
fn unrecognized_file_is_preserved_and_tier_file_is_locked() {
    let directory = TempDir::new().unwrap();
    fs::write(get_tier_path(&directory), "unrelated data").unwrap();
    let client = start_server(&directory, &[]);
    let error =
        TestClient::new().server.store.attach_disk_tier(directory.path(), 16 * MIB, false).unwrap_err();
    assert!(error.to_string().ends_with("another server is using it"));
    client.server.snapshots.save_on_shutdown().unwrap();
    let remaining_files: Vec<_> =
        fs::read_dir(&directory).unwrap().map(|entry| fs::read(entry.unwrap().path()).unwrap()).collect();
    assert_eq!(remaining_files, [b"unrelated data"]);
}

#[test]
fn file_that_replaced_tier_file_is_not_removed() {
    let directory = TempDir::new().unwrap();
    let client = start_server(&directory, &[]);
    fs::remove_file(get_tier_path(&directory)).unwrap();
    fs::write(get_tier_path(&directory), "unrelated data").unwrap();
    client.server.snapshots.save_on_shutdown().unwrap();
    assert_eq!(fs::read(get_tier_path(&directory)).unwrap(), b"unrelated data");
}

#[test]
fn opening_tier_file_resets_permissions_to_owner_only() {
    let directory = TempDir::new().unwrap();
    drop(start_server(&directory, &[]));
    fs::set_permissions(get_tier_path(&directory), fs::Permissions::from_mode(0o644)).unwrap();
    let _client = start_server(&directory, &[]);
    assert_eq!(fs::metadata(get_tier_path(&directory)).unwrap().permissions().mode() & 0o777, 0o600);
}
