//! Runs commands on compressed collections, and compares the replies with those of a server that does not compress.

use crate::command::testing::TestClient;

const ELEMENT_COUNT: usize = 200;
/// `#n` stands for element number `n`.
const COMMANDS: &str = "
    HGETALL hash; HKEYS hash; HVALS hash; HMGET hash 3 none; HSTRLEN hash 3; HEXISTS hash 3; HSCAN hash 0 COUNT 500
    HINCRBY hash 3 1; HSET hash 3 #4 4 short; HDEL hash 5 199; HEXPIRE hash 100 FIELDS 1 6; HGETALL hash
    LINDEX list -1; LPOS list #77; SORT list ALPHA DESC LIMIT 0 9; LINSERT list BEFORE #70 #3; LREM list 0 #3
    LSET list 9 #0; LMOVE list list LEFT RIGHT; LPOP list 70; LTRIM list 2 -3; LRANGE list 0 -1
    SMISMEMBER set #1 #200; SSCAN set 0 MATCH *19* COUNT 500; SADD set #1 #200; SREM set #2; SMOVE set other #5
    SUNION set other; SDIFF set other; SUNIONSTORE union set other; SINTERCARD 2 set union; SMEMBERS union
    ZRANK zset #31; ZINCRBY zset 3 #31; ZADD zset 7 #200; ZREM zset #8; ZSCAN zset 0 COUNT 500; ZPOPMIN zset 3
    ZRANGESTORE range zset 5 150; ZINTER 3 zset range set WITHSCORES; ZREMRANGEBYRANK zset 0 150
    ZRANGE zset 0 -1 WITHSCORES; COPY zset copy; ZPOPMAX copy; ZCARD zset";

fn format_element(number: usize) -> String {
    format!(r#"{{"number":{number},"text":"{}"}}"#, "compressible ".repeat(5 + number % 30))
}

/// Returns a client of a server with one collection of each type, followed by enough values to fill half of it.
fn create_populated_client(compression: &str) -> TestClient {
    let mut client = TestClient::with_settings(&[("maxmemory", "32mb"), ("compression", compression)]);
    for (command, key) in [("HSET", "hash"), ("RPUSH", "list"), ("SADD", "set"), ("ZADD", "zset")] {
        let mut arguments = vec![command.to_string(), key.to_string()];
        for number in 0..ELEMENT_COUNT {
            match command {
                "HSET" => arguments.push(number.to_string()),
                "ZADD" => arguments.push((number / 10).to_string()),
                _ => {}
            }
            arguments.push(format_element(number));
        }
        assert_eq!(client.run_command(&arguments), ELEMENT_COUNT.to_string());
    }
    for index in 0..1200 {
        assert_eq!(client.run_command(&["SET", &index.to_string(), &"x".repeat(15_000)]), "OK");
    }
    client
}

#[test]
fn replies_are_independent_of_element_compression() {
    let mut clients = ["auto", "none"].map(create_populated_client);
    for key in ["hash", "list", "set", "zset"] {
        let [compressed_bytes, raw_bytes] = clients
            .each_mut()
            .map(|client| client.run_command(&["MEMORY", "USAGE", key]).parse::<usize>().unwrap());
        assert!(compressed_bytes < raw_bytes / 2, "{key}: {compressed_bytes} of {raw_bytes} bytes");
    }
    for command in COMMANDS.trim().split([';', '\n']) {
        let expand_argument = |argument: &str| {
            argument
                .strip_prefix('#')
                .map_or(argument.into(), |number| format_element(number.parse().unwrap()))
        };
        let arguments: Vec<String> = command.split_whitespace().map(expand_argument).collect();
        let [actual, expected] = clients.each_mut().map(|client| client.run_command(&arguments));
        assert_eq!(actual, expected, "{command}");
    }
}
