//! Replays the effects of one in-process server on another, and compares their data.

use std::collections::{BTreeMap, BTreeSet};

use super::record::{EffectHeader, EffectType};
use super::*;
use crate::command::testing::TestClient;
use crate::command::{CommandFlags, ReplicaExecutor, table};
use crate::memory::{KIB, MIB};
use crate::persistence::rdb::encode_function_payload;
use crate::resp::split_arguments;
use crate::store::serialization::chunk;
use crate::store::types::stream::Stream;
use crate::store::types::{Hash, List, SequenceEnd, Set, SortedSet, StoredEntry};
use crate::store::{DATABASE_COUNT, ValueType};

/// Commands that must be logged as deltas if their keys are large.
const DELTA_CASES: &str = "
    APPEND string x | SETRANGE string 9 xyz | SETBIT string 3 1 | BITFIELD string INCRBY u8 8 3 SET u4 0 9
    EXPIRE list 100 | PEXPIRE set 5000 | EXPIREAT zset 1900000000 | PEXPIREAT hash 1900000000000
    PERSIST list2 | GETEX string EX 50
    HSET hash m0 new f v | HMSET hash m1 new | HDEL hash m0 m1 | HSETNX hash f v | HINCRBY hash m2 5
    HINCRBYFLOAT hash m0 0.1 | HEXPIRE hash 100 FIELDS 2 m0 none | HPEXPIRE hash 0 FIELDS 1 m0
    HEXPIREAT hash 1900000000 NX FIELDS 2 m0 m2 | HPEXPIREAT hash 1900000000000 FIELDS 1 m1 | HPERSIST hash FIELDS 1 m2
    HGETDEL hash FIELDS 2 m0 none | HGETEX hash EX 9 FIELDS 2 m0 none | HGETEX hash PERSIST FIELDS 1 m2
    HGETEX hash PXAT 1 FIELDS 1 m0 | HSETEX hash FNX PX 900 FIELDS 1 f v | HSETEX hash KEEPTTL FIELDS 1 m2 v
    HSETEX hash EXAT 1 FIELDS 2 m0 v f v | GEOADD zset CH 13.5 38.1 m1 15 37.5 a | PFADD hll a b | PFCOUNT hll
    LPUSH list a b | RPUSH list a | LPUSHX list a | RPUSHX list a | LINSERT list AFTER m1 a | LSET list 1 a
    LREM list 0 m1 | LTRIM list 1 -2 | LPOP list | RPOP list 2 | LMPOP 2 none list RIGHT COUNT 2
    BLPOP none list 1 | BRPOP list 1 | BLMPOP 1 2 none list LEFT | LMOVE list list2 LEFT RIGHT
    LMOVE list list LEFT RIGHT | RPOPLPUSH list list2 | BLMOVE list list2 RIGHT RIGHT 1 | BRPOPLPUSH list list 1
    SADD set a | SREM set m1 | SPOP set | SPOP set 3 | SMOVE set2 set other
    ZADD zset GT 9 m1 0 a | ZINCRBY zset 0.5 m1 | ZREM zset m1 | ZPOPMIN zset | ZPOPMAX zset 2
    ZMPOP 2 none zset MIN COUNT 2 | BZPOPMIN none zset 1 | BZPOPMAX zset 1 | BZMPOP 1 1 zset MAX
    ZREMRANGEBYRANK zset 1 2 | ZREMRANGEBYSCORE zset 1 (3 | ZREMRANGEBYLEX zset [m0 [m1
    XADD stream * f v | XADD stream MAXLEN ~ 2 900-* f v | XADD stream ACKED MINID 4 IDMPAUTO p * f v
    XTRIM stream MINID 3 DELREF | XSETID stream 999 ENTRIESADDED 999 | XCFGSET stream IDMP-MAXSIZE 5
    XIDMPRECORD stream p i 2 | XDEL stream 2 4 | XDELEX stream DELREF IDS 1 2 | XACKDEL stream g ACKED IDS 2 1 2
    XREADGROUP GROUP g new COUNT 2 STREAMS stream > | XREADGROUP GROUP g c STREAMS stream 0
    XREADGROUP GROUP g c COUNT 1 NOACK STREAMS stream > | XREADGROUP GROUP g new COUNT 4 CLAIM 0 STREAMS stream >
    XACK stream g 1 | XNACK stream g SILENT IDS 2 2 1 | XCLAIM stream g new 0 1 5 IDLE 9 FORCE LASTID 5
    XAUTOCLAIM stream g new 0 - | XGROUP CREATE stream new $ | XGROUP SETID stream g 0 | XGROUP DESTROY stream g
    XGROUP CREATECONSUMER stream g new | XGROUP DELCONSUMER stream g c";

/// Commands that create, replace or delete whole values.
const VALUE_CASES: &str = r#"
    SET string new | SET lock v NX PX 900 | SET string v PXAT 1 | SETEX new 9 v | PSETEX list 900 v | SETNX new v
    GETSET string v | GETDEL string | MSET a 1 list 2 a 3 | MSETNX a 1 b 2 | BITOP XOR new string counter
    INCR counter | DECR counter | INCRBY new 4 | DECRBY counter 4 | INCRBYFLOAT counter 0.25
    SET counter 8 IFEQ 7 | DELEX counter IFNE 8 | MSETEX 2 a 1 list 2 EX 9 | INCREX counter BYFLOAT 0.1 PX 900
    PFADD new a | PFMERGE new hll | GEOSEARCHSTORE new zset FROMMEMBER m1 BYBOX 9 9 m STOREDIST
    GEORADIUS zset -180 -85.05112 9 km STORE new | GEORADIUSBYMEMBER zset m1 1 km COUNT 2 STORE zset
    DEL list none set | UNLINK hash | DELMATCH list* | EXPIRE list -1 | RENAME list2 set | RENAMENX zset new
    COPY hash new DB 3 | MOVE list 2 | SORT list BY nosort GET counter STORE new
    SUNIONSTORE set set set2 | SINTERSTORE new set set2 | SDIFFSTORE new set2 set | ZRANGESTORE new zset 1 -1
    ZUNIONSTORE zset 2 zset set | ZINTERSTORE new 2 zset set | ZDIFFSTORE new 2 zset none
    XADD new * f v | XGROUP CREATE new g $ MKSTREAM | RENAME stream new
    RPUSH new a | LMOVE list new LEFT LEFT | LPOP list 9999 | SPOP set 9999 | FLUSHDB | FLUSHALL | SWAPDB 1 5
    EVAL "redis.call('spop', 'set') redis.call('select', 4) redis.call('set', 'a', math.random(99))" 0"#;

/// The type, expiry time and elements of each key, by database and key.
type KeyspaceDump = BTreeMap<(u8, Vec<u8>), String>;

struct ReplicationPair {
    primary: TestClient,
    replica: TestClient,
    subscription: Subscription,
    replayer: EffectReplayer,
    executor: ReplicaExecutor,
    /// The size of the chunks of the last [`Self::replicate_batch`], and the `complete_sequence` of its batch.
    batch_bytes: usize,
    complete_sequence: Option<u64>,
}

impl ReplicationPair {
    fn new(settings: &[(&str, &str)]) -> Self {
        let primary = TestClient::with_settings(settings);
        let replica = TestClient::new();
        Self {
            subscription: primary.server.effects.subscribe(&primary.server.store, None),
            replayer: EffectReplayer::new(&replica.server.store),
            executor: ReplicaExecutor::new(&replica.server),
            primary,
            replica,
            batch_bytes: 0,
            complete_sequence: None,
        }
    }

    /// Runs the commands in `lines` on the primary.
    fn run_commands(&mut self, lines: &str) {
        for line in split_cases(lines) {
            let arguments = split_arguments(line.as_bytes()).unwrap();
            let reply = self.primary.run_command(&arguments.as_args().iter().collect::<Vec<_>>());
            assert!(!reply.starts_with("ERR") && !reply.starts_with("WRONGTYPE"), "{line}: {reply}");
        }
    }

    /// Replaces the data with keys of each type that have `element_count` elements, and replicates them.
    fn populate_keys(&mut self, element_count: usize) {
        let join = |format: fn(usize) -> String| (0..element_count).map(format).collect::<Vec<_>>().join(" ");
        let members = join(|index| format!("m{index}"));
        self.run_commands(&format!(
            r#"FLUSHALL | SELECT 1 | SET counter 7 | SET string "{members}" | RPUSH list {members}
            RPUSH list2 {members} | EXPIRE list2 70 | SADD set {members} | SADD set2 other {members}
            ZADD zset {} | HSET hash {} | HEXPIRE hash 60 FIELDS 1 m2 | PFADD hll {members} {}"#,
            join(|index| format!("{index} m{index}")),
            join(|index| format!("m{index} {index}")),
            join(|index| format!("{index}")),
        ));
        for number in 1..=element_count {
            self.run_commands(&format!("XADD stream {number} field m{number}"));
        }
        self.run_commands("XGROUP CREATE stream g 0 | XREADGROUP GROUP g c COUNT 3 STREAMS stream >");
        self.replicate_batch();
    }

    /// Applies the next batch on the replica, as the cluster does, and returns the headers of its records.
    fn replicate_batch(&mut self) -> Vec<EffectHeader> {
        let mut batch = self.subscription.take_batch(&self.primary.server.store).unwrap();
        let mut headers = Vec::new();
        self.batch_bytes = 0;
        self.complete_sequence = batch.complete_sequence;
        for segment in &mut batch.segments {
            let mut store = self.replica.server.store.lock_background_context();
            while let Some(bytes) = segment.chunks.try_take_next_chunk().unwrap() {
                self.batch_bytes += bytes.len();
                headers.extend(
                    chunk::iter_effects(&bytes).map(|(header, _)| EffectHeader::parse(header).unwrap()),
                );
                self.replayer.apply_chunk(&mut store, &self.executor, &bytes).unwrap();
            }
            assert!(!self.replayer.is_group_open(), "a segment must contain only complete groups");
        }
        self.subscription.mark_keys_stale(&self.replayer.take_missing_keys(), batch.first_sequence);
        headers
    }

    fn replicate_effect_types(&mut self) -> Vec<EffectType> {
        self.replicate_batch().iter().map(|header| header.effect_type).collect()
    }

    #[track_caller]
    fn assert_contents_equal(&self, case: &str) {
        assert!(
            dump_contents(&self.primary) == dump_contents(&self.replica),
            "the data differs after {case}"
        );
    }
}

fn split_cases(lines: &str) -> impl Iterator<Item = &str> {
    lines.split(['\n', '|']).map(str::trim).filter(|line| !line.is_empty())
}

fn dump_contents(client: &TestClient) -> KeyspaceDump {
    let store = &mut client.server.store.lock_background_context();
    let mut names = Vec::new();
    for database in 0..DATABASE_COUNT as u8 {
        if client.server.store.get_database_stats(database).key_count > 0 {
            store.scan_keys(database, 0, 1 << 30, |name, _| names.push((database, name.to_vec())));
        }
    }
    let to_text = |bytes: &[u8]| String::from_utf8_lossy(bytes).into_owned();
    let describe_key = |(database, name): (u8, Vec<u8>)| {
        let key = store.hash_key(database, &name);
        let info = store.get_key_info(key).unwrap();
        let mut elements: Vec<String> = match info.value_type {
            ValueType::String => {
                vec![store.get_string(key).unwrap().unwrap().to_contiguous().escape_ascii().to_string()]
            }
            ValueType::List => {
                store.get_collection::<List>(key).unwrap().iter().map(|element| to_text(&element)).collect()
            }
            ValueType::Set => {
                store.get_collection::<Set>(key).unwrap().iter().map(|member| to_text(&member)).collect()
            }
            ValueType::SortedSet => {
                let set = store.get_collection::<SortedSet>(key).unwrap();
                let members = set.iter_range(0..set.len(), SequenceEnd::Front);
                members.map(|(member, score)| format!("{} {score}", to_text(&member))).collect()
            }
            ValueType::Stream => store.get_collection::<Stream>(key).unwrap().describe_elements(),
            ValueType::Hash => {
                let hash = store.get_collection::<Hash>(key).unwrap();
                let describe_field = |(field, value): (&[u8], StoredEntry)| {
                    format!(
                        "{} {} {:?}",
                        to_text(field),
                        to_text(&value.decode()),
                        hash.get_field_expiry(field)
                    )
                };
                hash.iter().map(describe_field).collect()
            }
        };
        if matches!(info.value_type, ValueType::Set | ValueType::Hash) {
            elements.sort();
        }
        store.unlock_keys();
        let description = format!("{:?} {:?} {}", info.value_type, info.expires_at_ms, elements.join(","));
        ((database, name), description)
    };
    names.into_iter().map(describe_key).collect()
}

#[test]
fn every_write_command_has_a_replay_case() {
    let cases = split_cases(DELTA_CASES).chain(split_cases(VALUE_CASES));
    let names: BTreeSet<_> = cases
        .map(|case| table::resolve_command(split_arguments(case.as_bytes()).unwrap().as_args()).unwrap().name)
        .collect();
    for command in table::get_all_commands() {
        // The next test covers the commands that change libraries.
        let is_write = command.flags.contains(CommandFlags::WRITE) && !command.name.starts_with("function|");
        assert!(!is_write || names.contains(command.name), "no replay case for {}", command.name);
    }
}

#[test]
fn library_changes_are_replayed() {
    let mut pair = ReplicationPair::new(&[]);
    let format_library = |name: &str, padding_bytes| {
        let padding = "-".repeat(padding_bytes);
        format!("#!lua name={name}\nredis.register_function('{name}', function() end) --{padding}")
    };
    let payload = encode_function_payload([format_library("restored", 0).as_bytes()].into_iter());
    let requests: [&[&[u8]]; 6] = [
        &[b"LOAD", &format_library("first", 0).into_bytes()],
        &[b"LOAD", &format_library("second", 300 * KIB).into_bytes()],
        &[b"LOAD", b"REPLACE", &format_library("first", 9).into_bytes()],
        &[b"DELETE", b"second"],
        &[b"RESTORE", &payload, b"FLUSH"],
        &[b"FLUSH"],
    ];
    let list_libraries = |client: &mut TestClient| client.run_command(&["FUNCTION", "LIST", "WITHCODE"]);
    for (index, arguments) in requests.into_iter().enumerate() {
        pair.primary.run_command(&[&[b"FUNCTION".as_slice()], arguments].concat());
        assert!(list_libraries(&mut pair.replica) != list_libraries(&mut pair.primary), "request {index}");
        pair.replicate_batch();
        assert!(list_libraries(&mut pair.replica) == list_libraries(&mut pair.primary), "request {index}");
    }
}

#[test]
fn replaying_the_effects_of_each_write_command_gives_the_same_data() {
    let mut pair = ReplicationPair::new(&[]);
    // The two sizes give packed values that are logged in full, and heap values.
    for element_count in [5, 200] {
        for case in split_cases(DELTA_CASES).chain(split_cases(VALUE_CASES)) {
            pair.populate_keys(element_count);
            let previous_contents = dump_contents(&pair.primary);
            pair.run_commands(case);
            let effect_types = pair.replicate_effect_types();
            pair.assert_contents_equal(case);
            assert!(dump_contents(&pair.primary) != previous_contents, "{case} must change the data");
            if element_count > 5 && split_cases(DELTA_CASES).any(|delta_case| delta_case == case) {
                assert!(
                    !effect_types.contains(&EffectType::Value) && pair.batch_bytes < 400,
                    "{case}: {effect_types:?}"
                );
            }
        }
    }
}

#[test]
fn a_group_delta_for_a_missing_stream_requests_its_value() {
    let mut pair = ReplicationPair::new(&[]);
    pair.populate_keys(200);
    pair.replica.assert_transcript("SELECT 1 -> OK \n DEL stream -> 1");
    pair.run_commands("XGROUP CREATE stream new $");
    pair.replicate_batch();
    pair.replica.assert_transcript("EXISTS stream -> 0");
    pair.replicate_batch();
    pair.assert_contents_equal("XGROUP CREATE");
}

#[test]
fn transactions_scripts_and_multi_key_commands_are_atomic_groups() {
    use EffectType::{BeginGroup, Command, Deleted, EndGroup, Value};
    let mut pair = ReplicationPair::new(&[]);
    pair.populate_keys(200);
    for (commands, expected) in [
        ("SET a 1 | SET b 2", &[Value, Value][..]),
        ("MSET a 1 b 2", &[BeginGroup, Value, Value, EndGroup]),
        ("RENAME a c", &[BeginGroup, Deleted, Value, EndGroup]),
        ("LMOVE list list2 LEFT LEFT", &[BeginGroup, Command, Command, EndGroup]),
        ("MULTI | MSET a 1 b 2 | GET a | LPOP list | EXEC", &[BeginGroup, Value, Value, Command, EndGroup]),
        (
            r#"EVAL "redis.call('incr', 'a') redis.call('del', 'b') error()" 0"#,
            &[BeginGroup, Value, Deleted, EndGroup],
        ),
        ("MULTI | GET a | EXEC", &[]),
    ] {
        let first_sequence = pair.primary.server.effects.get_last_sequence() + 1;
        for line in split_cases(commands) {
            pair.primary
                .run_command(&split_arguments(line.as_bytes()).unwrap().as_args().iter().collect::<Vec<_>>());
        }
        let mut headers = pair.replicate_batch();
        assert_eq!(
            headers.iter().map(|header| header.effect_type).collect::<Vec<_>>(),
            expected,
            "{commands}"
        );
        headers.retain(|header| !matches!(header.effect_type, BeginGroup | EndGroup));
        for (sequence, header) in (first_sequence..).zip(headers) {
            assert_eq!((header.sequence, header.database), (sequence, 1), "{commands}");
        }
        pair.assert_contents_equal(commands);
    }
}

#[test]
fn expiry_is_replayed_on_a_replica_whose_clock_is_behind() {
    let mut pair = ReplicationPair::new(&[]);
    pair.populate_keys(200);
    pair.primary.assert_transcript("wait 70000 \n EXISTS list2 -> 0 \n HLEN hash -> 199");
    assert_eq!(pair.replicate_effect_types(), [EffectType::Expired, EffectType::FieldsExpired]);
    pair.assert_contents_equal("expiry");
}

#[test]
fn eviction_is_replayed() {
    let mut pair = ReplicationPair::new(&[("maxmemory", "16mb"), ("maxmemory-policy", "allkeys-lru")]);
    let mut rng = fastrand::Rng::with_seed(1);
    let mut value = vec![0; 8 * KIB];
    let mut eviction_count = 0;
    for number in 0..2500 {
        rng.fill(&mut value);
        pair.primary.run_command(&[b"SET", number.to_string().as_bytes(), &value]);
        eviction_count +=
            pair.replicate_effect_types().into_iter().filter(|&effect| effect == EffectType::Evicted).count();
    }
    assert!(eviction_count > 0);
    assert_eq!(pair.replica.run_command(&["DBSIZE"]), (2500 - eviction_count).to_string());
    assert_eq!(pair.replica.run_command(&["DBSIZE"]), pair.primary.run_command(&["DBSIZE"]));
}

#[test]
fn replica_requests_the_value_of_a_key_that_it_lacks() {
    let mut pair = ReplicationPair::new(&[]);
    pair.populate_keys(200);
    pair.replica.assert_transcript("SELECT 1 -> OK \n DEL list -> 1");
    pair.run_commands("RPUSH list a");
    pair.replicate_batch();
    pair.replica.assert_transcript("EXISTS list -> 0");
    pair.run_commands("RPUSH list b");
    assert_eq!(pair.replicate_effect_types(), []);
    pair.assert_contents_equal("the export of the missing key");
}

#[test]
fn a_batch_is_incomplete_while_an_open_group_delays_an_export() {
    let mut pair = ReplicationPair::new(&[]);
    pair.populate_keys(200);
    pair.replica.assert_transcript("SELECT 1 -> OK \n DEL list -> 1");
    pair.run_commands("RPUSH list a");
    pair.replicate_batch();
    let effects = std::sync::Arc::clone(&pair.primary.server.effects);
    let group = effects.begin_atomic_group();
    pair.run_commands("SET a 1");
    pair.replicate_batch();
    pair.replica.assert_transcript("EXISTS list -> 0");
    assert_eq!(pair.complete_sequence, None);
    drop(group);
    pair.replicate_batch();
    assert_eq!(pair.complete_sequence, Some(effects.get_last_sequence()));
    pair.assert_contents_equal("the end of the group");
}

#[test]
fn a_delta_longer_than_a_chunk_is_fragmented() {
    let mut pair = ReplicationPair::new(&[("maxmemory", "512mb")]);
    pair.populate_keys(200);
    pair.primary.run_command(&["RPUSH", "list", &"x".repeat(MIB + 5)]);
    assert_eq!(
        pair.replicate_effect_types(),
        [&[EffectType::Fragment; 8][..], &[EffectType::Command]].concat()
    );
    pair.assert_contents_equal("a long RPUSH");
}

#[test]
fn a_lagging_subscriber_gets_hot_keys_once_and_groups_whole() {
    let mut pair = ReplicationPair::new(&[("compression", "none")]);
    pair.populate_keys(200);
    for number in 0..1000 {
        pair.primary.run_command(&["SET", &format!("hot{}", number % 100), &format!("{number:8000}")]);
    }
    pair.run_commands("MULTI | APPEND hot99 x | SET counter 8 | EXEC");
    let last_sequence = Some(pair.primary.server.effects.get_last_sequence());
    pair.replicate_batch();
    assert!(pair.batch_bytes < MIB && pair.complete_sequence < last_sequence);
    pair.replica.assert_transcript("SELECT 1 -> OK \n STRLEN hot99 -> 8001 \n GET counter -> \"8\"");
    while pair.complete_sequence < last_sequence {
        pair.replicate_batch();
        assert!(pair.batch_bytes > 0);
    }
    pair.assert_contents_equal("the export of the stale keys");
}

#[test]
fn backlog_overflow_frees_the_queue_and_requires_a_full_sync() {
    // The slow log is charged to the same category as the queue.
    let mut pair = ReplicationPair::new(&[("slowlog-log-slower-than", "-1")]);
    let store = std::sync::Arc::clone(&pair.primary.server.store);
    let initial_bytes = store.budget.get_charged_bytes(crate::memory::MemoryCategory::Other);
    let get_queue_bytes =
        || store.budget.get_charged_bytes(crate::memory::MemoryCategory::Other) - initial_bytes;
    for number in 0..1000 {
        pair.primary.run_command(&["DEL", &format!("{number:8000}")]);
        assert!(get_queue_bytes() <= store.budget.limit_bytes() / 16);
    }
    assert_eq!(get_queue_bytes(), 0);
    assert!(pair.subscription.take_batch(&store).is_err());
    pair.run_commands("SET a 1");
    pair.subscription.restart_stream(&store);
    pair.subscription.export_keys(&store, &[(0, b"a")]);
    pair.replicate_batch();
    pair.assert_contents_equal("a full sync");
}
