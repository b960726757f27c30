use crate::command::testing::{TestClient, assert_transcript};
use crate::memory::{KIB, MIB, MemoryCategory};
use crate::persistence::rdb::encode_function_payload;
use crate::persistence::{read_snapshot, write_snapshot};

/// Written by format version 2, with the library `counter`. It must never change.
const VERSION_2_SNAPSHOT: &[u8] = include_bytes!("../../../../tests/fixtures/version-2-functions.snapshot");

/// Returns a library with one function, which runs `body`.
fn format_library(library_name: &str, function_name: &str, body: &str) -> String {
    format!(
        "#!lua name={library_name}\nredis.register_function('{function_name}', function(keys, args) {body} end)"
    )
}

fn load_library(client: &mut TestClient, library_name: &str, function_name: &str, body: &str) -> String {
    client.run_command(&["FUNCTION", "LOAD", "REPLACE", &format_library(library_name, function_name, body)])
}

fn restore_libraries(client: &mut TestClient, sources: &[String], policy: &str) -> String {
    let payload = encode_function_payload(sources.iter().map(String::as_bytes));
    client.run_command(&[b"FUNCTION", b"RESTORE".as_slice(), &payload, policy.as_bytes()])
}

#[test]
fn function_receives_keys_and_arguments_and_keeps_its_upvalues() {
    assert_transcript(
        r##"
        FUNCTION LOAD "#!lua name=shop\nlocal calls = 0 redis.register_function('Add', function(keys, args) calls = calls + 1 return {calls, redis.call('INCRBY', keys[1], args[1])} end)" -> "shop"
        FCALL Add 1 k 5    -> [1, 5]
        SCRIPT FLUSH       -> OK
        FLUSHALL           -> OK
        FCALL aDD 1 k 2    -> [2, 2]
        FCALL add 1 k x    -> ERR value is not an integer or out of range script: Add, on @user_function:2.
        FCALL_RO add 1 k 1 -> ERR Can not execute a script with write flag using *_ro command.
        FCALL add x        -> ERR Bad number of keys provided
        FCALL other x      -> ERR Function not found
        FUNCTION DELETE shop -> OK
        FCALL add 1 k 2    -> ERR Function not found
        FUNCTION DELETE shop -> ERR Library not found
    "##,
    );
}

#[test]
fn list_and_stats_describe_registered_functions() {
    assert_transcript(
        r##"
        FUNCTION LOAD "#!LUA name=shop\nredis.register_function{function_name='read', description='Reads.', flags={'no-writes'}, callback=function(keys) return redis.pcall('DEL', keys[1]) end}" -> "shop"
        FUNCTION LIST LIBRARYNAME S* -> [["library_name", "shop", "engine", "LUA", "functions", [["name", "read", "description", "Reads.", "flags", [no-writes]]]]]
        FUNCTION LIST LIBRARYNAME x  -> []
        FUNCTION STATS     -> ["running_script", nil, "engines", ["LUA", ["libraries_count", 1, "functions_count", 1]]]
        FCALL_RO read 1 k  -> ERR Write commands are not allowed from read-only scripts.
        FUNCTION KILL      -> NOTBUSY...
        FUNCTION FLUSH     -> OK
        FUNCTION STATS     -> ["running_script", nil, "engines", ["LUA", ["libraries_count", 0, "functions_count", 0]]]
    "##,
    );
}

#[test]
fn failed_load_changes_nothing() {
    let mut client = TestClient::new();
    load_library(&mut client, "first", "f", "return 1");
    load_library(&mut client, "second", "g", "return 2");
    client.assert_transcript(
        r##"
        FUNCTION LOAD "#!lua name=first\nreturn"               -> ERR Library 'first' already exists
        FUNCTION LOAD REPLACE "#!lua name=first\nreturn"       -> ERR No functions registered
        FUNCTION LOAD REPLACE "#!lua name=first\nnot Lua"      -> ERR Error compiling function: user_function:2:...
        FUNCTION LOAD REPLACE "#!lua name=first\nredis.register_function('G', function() end)" -> ERR Function G already exists
        FUNCTION LOAD REPLACE "#!lua name=first\nredis.register_function('h', function() end) redis.call('PING')" -> ERR Error registering functions: ERR user_function:2: Script attempted to access nonexistent global variable 'call'
        FUNCTION LOAD REPLACE "#!lua name=first\nwhile true do end" -> ERR Error registering functions: ERR FUNCTION LOAD timeout
        FUNCTION LOAD REPLACE "#!lua name=first\nredis.register_function('a-b', function() end)" -> ERR Error registering functions: ERR Function names can only contain...
        FCALL f 0 -> 1
        FCALL g 0 -> 2
        FCALL h 0 -> ERR Function not found
    "##,
    );
}

#[test]
fn restore_applies_its_policy_atomically() {
    let mut client = TestClient::new();
    load_library(&mut client, "first", "f", "return 1");
    load_library(&mut client, "second", "g", "return 2");
    let swapped_sources =
        [format_library("first", "g", "return 3"), format_library("second", "f", "return 4")];
    assert_eq!(
        restore_libraries(&mut client, &swapped_sources, "APPEND"),
        "ERR Library first already exists"
    );
    assert_eq!(
        restore_libraries(&mut client, &swapped_sources[..1], "REPLACE"),
        "ERR Function g already exists"
    );
    client.assert_transcript("FCALL f 0 -> 1 \n FCALL g 0 -> 2");
    assert_eq!(restore_libraries(&mut client, &swapped_sources, "REPLACE"), "OK");
    client.assert_transcript("FCALL f 0 -> 4 \n FCALL g 0 -> 3");
    assert_eq!(restore_libraries(&mut client, &[format_library("third", "f", "return 5")], "FLUSH"), "OK");
    client.assert_transcript(
        "FCALL f 0 -> 5 \n FCALL g 0 -> ERR Function not found \n FUNCTION DELETE first -> ERR Library not found",
    );
}

#[test]
fn libraries_are_limited_and_release_their_memory() {
    let mut client = TestClient::with_settings(&[("maxmemory", "16mb"), ("slowlog-log-slower-than", "-1")]);
    let budget = client.server.store.budget.clone();
    let initial_bytes = budget.get_charged_bytes(MemoryCategory::Other);
    let large_body = format!("return #'{}'", "x".repeat(300 * KIB));
    for _ in 0..20 {
        assert_eq!(load_library(&mut client, "first", "f", &large_body), r#""first""#);
    }
    assert!(
        load_library(&mut client, "second", "g", &large_body)
            .starts_with("OOM function libraries are limited")
    );
    let large_descriptions = "#!lua name=third\nlocal text = ('x'):rep(1e6) for index = 1, 100 do \
        redis.register_function{function_name='f' .. index, description=text, callback=function() end} end";
    assert!(
        client
            .run_command(&["FUNCTION", "LOAD", large_descriptions])
            .contains("needed more than 4194304 bytes")
    );
    assert!(budget.get_charged_bytes(MemoryCategory::Other) < initial_bytes + 3 * MIB);
    client.assert_transcript("FCALL f 0 -> 307200 \n FUNCTION DELETE first -> OK");
    assert_eq!(budget.get_charged_bytes(MemoryCategory::Other), initial_bytes);
}

#[test]
fn deleting_a_library_frees_the_heap_that_its_variables_filled() {
    let mut client = TestClient::with_settings(&[("maxmemory", "16mb")]);
    let leaking_library = "#!lua name=leak\nlocal list redis.register_function('f', function() while true do list = {list} end end)";
    client.run_command(&["FUNCTION", "LOAD", leaking_library]);
    load_library(&mut client, "other", "g", "local t = {} for i = 1, 5000 do t[i] = {} end return #t");
    assert!(client.run_command(&["FCALL", "f", "0"]).contains("needed more than 4194304 bytes"));
    client.assert_transcript("FUNCTION DELETE leak -> OK \n FCALL g 0 -> 5000");
}

#[test]
fn snapshot_has_the_libraries_of_its_start_time() {
    let mut client = TestClient::new();
    load_library(&mut client, "large", "f", &format!("return #'{}'", "x".repeat(300 * KIB)));
    let store = client.server.store.clone();
    let on_started = || client.assert_transcript("FUNCTION FLUSH -> OK");
    let snapshot = write_snapshot(&store, Vec::new(), 0, on_started, |_| true).unwrap();
    assert!(read_snapshot(&store, &snapshot[..snapshot.len() - 1], drop).is_err());
    client.assert_transcript("FUNCTION LIST -> []");
    read_snapshot(&store, &snapshot[..], drop).unwrap();
    client.assert_transcript("FCALL f 0 -> 307200");
}

#[test]
fn format_version_2_loads_its_libraries() {
    let mut client = TestClient::new();
    read_snapshot(&client.server.store, VERSION_2_SNAPSHOT, drop).unwrap();
    client.assert_transcript("FCALL increment 1 visits -> 42");
}
