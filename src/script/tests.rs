//! Tests the engine in isolation, with a mock host. The expected replies are those of Redis.

mod dialect;
mod limits;

use super::*;
use crate::memory::{MIB, MemoryCategory};
use crate::resp::{OwnedArgs, RespVersion};

/// Replies to `raw TEXT` with that RESP, to `protocol` with the RESP version, and otherwise with the arguments.
struct EchoHost {
    budget: Arc<MemoryBudget>,
    has_free_memory: bool,
    call_count: usize,
    peak_bytes: usize,
    time_limit: Duration,
}

impl ScriptHost for EchoHost {
    fn begin_script(&mut self, flags: Option<ScriptFlags>) -> Result<(), ScriptError> {
        if flags.is_some_and(|flags| flags.contains(ScriptFlags::NO_CLUSTER)) {
            Err("ERR rejected".into())
        } else {
            Ok(())
        }
    }

    fn call_command(&mut self, args: Args, reply: &mut ReplyWriter) {
        self.call_count += 1;
        match args.get_argument(0) {
            b"raw" => reply.write_raw_bytes(args.get_argument(1)),
            b"protocol" => reply.write_count(reply.protocol as usize),
            _ => reply.write_bulk_array(args.iter()),
        }
    }

    fn is_command_permitted(&mut self, args: Args) -> Result<bool, &'static str> {
        Ok(args.get_argument(0) == b"get")
    }

    fn try_reclaim_memory(&mut self, required_bytes: usize) -> bool {
        self.peak_bytes = self.peak_bytes.max(self.budget.sum_charged_bytes() + required_bytes);
        self.has_free_memory
    }

    fn check_elapsed_time(&mut self, elapsed: Duration) -> Option<AbortReason> {
        (elapsed > self.time_limit).then_some(AbortReason::TimeLimit)
    }
}

struct ScriptFixture {
    scripts: ScriptManager,
    host: EchoHost,
    protocol: RespVersion,
}

impl ScriptFixture {
    fn new() -> Self {
        let budget = MemoryBudget::new(64 * MIB);
        let scripts = ScriptManager::new(&budget);
        let host = EchoHost {
            budget,
            has_free_memory: true,
            call_count: 0,
            peak_bytes: 0,
            time_limit: Duration::from_secs(600),
        };
        Self { scripts, host, protocol: RespVersion::Resp2 }
    }

    /// Returns the reply to `script`, with `|` for CRLF and without the digest that errors contain.
    fn run_script(&mut self, script: ScriptSource) -> String {
        let args = OwnedArgs::from_iter(["key", "1", "two"]);
        let (keys, arguments) = (args.as_args().take(1), args.as_args().skip(1));
        let mut reply = ReplyWriter::new(&self.host.budget, self.protocol);
        let mut reply_bytes = Vec::new();
        let invocation = ScriptInvocation { script, keys, arguments };
        if let Err(message) = self.scripts.run_script(invocation, &mut self.host, &mut reply) {
            reply.write_error(message);
        }
        reply.drain_into_vec(&mut reply_bytes).unwrap();
        let reply_text = String::from_utf8_lossy(&reply_bytes).replace("\r\n", "|");
        match reply_text.split_once(" script: ") {
            Some((message, location)) => format!("{message}{}", &location[40..]),
            None => reply_text,
        }
    }

    fn eval_source(&mut self, source: &str) -> String {
        self.run_script(ScriptSource::Inline(source.as_bytes()))
    }

    fn load_script(&mut self, source: &str) -> ScriptDigest {
        self.scripts.load_script(source.as_bytes(), &mut self.host).unwrap()
    }

    #[track_caller]
    fn assert_replies(&mut self, cases: &[(&str, &str)]) {
        for (source, expected) in cases {
            assert_eq!(self.eval_source(source), *expected, "{source}");
        }
    }

    /// Asserts the values of each expression, joined by spaces, or the error message that it raises.
    #[track_caller]
    fn assert_values(&mut self, cases: &[(&str, &str)]) {
        for (expression, expected) in cases {
            let source = format!(
                "local function hex(s) return (s:gsub('.', function(c) return ('%02x'):format(c:byte()) end)) end \
                 local function show(_, ...) local t = {{}} \
                 for i = 1, select('#', ...) do t[i] = tostring((select(i, ...))) end \
                 return {{ok = table.concat(t, ' ')}} end \
                 return show(pcall(function() return {expression} end))"
            );
            assert_eq!(
                self.eval_source(&source).replace("user_script:1: ", ""),
                format!("+{expected}|"),
                "{expression}"
            );
        }
    }
}

#[test]
fn lua_values_convert_to_resp_replies() {
    let mut fixture = ScriptFixture::new();
    fixture.assert_replies(&[
        ("return {KEYS[1], ARGV[2], #ARGV}", "*3|$3|key|$3|two|:2|"),
        ("", "$-1|"),
        ("return {true, false, -2.9, {}, nil, 1}", "*4|:1|$-1|:-2|*0|"),
        ("return {1e30, 0/0}", "*2|:-9223372036854775808|:-9223372036854775808|"),
        ("return {ok = 'a\\r\\nb'}", "+a  b|"),
        ("return {err = 'MY fault\\r\\n'}", "-MY fault|"),
        ("return {redis.error_reply('one'), redis.status_reply('fine')}", "*2|-ERR one|+fine|"),
        ("return {{double = 1.5}, {map = {a = 1}}, {err = 1}}", "*3|$3|1.5|*2|$1|a|:1|*0|"),
        ("return setmetatable({}, {__index = error})", "*0|"),
    ]);
    fixture.protocol = RespVersion::Resp3;
    fixture.assert_replies(&[
        ("return {true, false}", "*2|:1|_|"),
        ("redis.setresp(3) return {true, false}", "*2|#t|#f|"),
        ("return {{set = {a = 1}}, {big_number = '1\\n2'}}", "*2|~1|$1|a|(1 2|"),
    ]);
    assert!(
        fixture
            .eval_source("local a = {} a[1] = a return a")
            .ends_with("*1|*1|-ERR reached lua stack limit|")
    );
}

#[test]
fn resp_replies_round_trip_through_lua() {
    let mut fixture = ScriptFixture::new();
    fixture.protocol = RespVersion::Resp3;
    for resp in
        [":-7|", "+OK|", "$0||", "*2|$1|a|*0|", "%1|$1|k|,1.5|", "~1|:1|", "=6|txt:hi|", "(12|", "#f|", "_|"]
    {
        let source = format!("redis.setresp(3) return redis.call('raw', '{}')", resp.replace('|', "\\r\\n"));
        assert_eq!(fixture.eval_source(&source), resp);
    }
    fixture.assert_values(&[
        ("redis.call('protocol')", "2"),
        (r"redis.call('raw', '$-1\r\n'), redis.call('raw', '*-1\r\n')", "false false"),
        (r"redis.pcall('raw', '-MY fault\r\n').err", "MY fault"),
        (r"redis.call('raw', '-MY fault\r\n')", "MY fault"),
        ("server.acl_check_cmd('get', 'k'), redis.acl_check_cmd('del', 'k')", "true false"),
    ]);
}

#[test]
fn numbers_format_as_in_lua_5_1_and_keep_precision_in_commands() {
    ScriptFixture::new().assert_values(&[
        (
            "tostring(0.1 + 0.2), 2^53 .. '', table.concat({1e14, 99999999999999}, ',')",
            "0.3 9.007199254741e+15 1e+14,99999999999999",
        ),
        ("('%s'):format(1/3), 1e100, -1/0, 10/2, '2' * '3'", "0.33333333333333 1e+100 -inf 5 6"),
        (
            "unpack(redis.call(2^53 - 1, 1e18, 1e19, 0.1, 1/3))",
            "9007199254740991 1000000000000000000 1e+19 0.1 0.3333333333333333",
        ),
        (
            "math.randomseed(10) or math.random(), math.random(100), math.random(5, 10)",
            "0.87885112309775 80 7",
        ),
        ("math.random(0)", "bad argument #1 to 'random' (interval is empty)"),
    ]);
}

#[test]
fn errors_include_source_location() {
    ScriptFixture::new().assert_replies(&[
        ("\nerror('boom')", "-ERR user_script:2: boom, on @user_script:2.|"),
        ("#!lua\nerror({err = 'MY fault'})", "-MY fault, on @user_script:2.|"),
        ("error({})", "-ERR unknown error, on @user_script:1.|"),
        ("error()", "-ERR nil, on @user_script:1.|"),
        ("redis.call('raw', '-MY fault\\r\\n')", "-MY fault, on @user_script:1.|"),
        (
            "return redis.pcall('get', {})",
            "-ERR Lua redis lib command arguments must be strings or integers|",
        ),
        ("#!lua flags=no-writes,no-cluster\r\n", "-ERR rejected|"),
        ("#!lua flags=fast\n", "-ERR Unexpected flag in script shebang: fast|"),
        ("#!python\n", "-ERR Unexpected engine in script shebang: #!python|"),
    ]);
    assert!(
        ScriptFixture::new()
            .eval_source("return (")
            .starts_with("-ERR Error compiling script (new function): user_script:1: ")
    );
}

#[test]
fn scripts_cannot_modify_shared_state() {
    let mut fixture = ScriptFixture::new();
    for mutation_source in [
        "x = 1",
        "KEYS = 1",
        "redis.call = nil",
        "rawset(_G, 'x', 1)",
        "setmetatable(_G, nil)",
        "getmetatable(_G).__index = nil",
        "getmetatable('').__index = nil",
        "table.insert(cjson, 1)",
        "loadstring('x = 1')()",
        "rawset(server, 'call', 1)",
        "setmetatable(string, {})",
        "getmetatable('').__index.rep = nil",
        "rawget(_G, 'math').pi = 3",
        "select(2, pairs(math)).pi = 3",
        "for _, library in pairs(_G) do if library == table then library.insert = nil end end",
        "cjson.new().encode = nil",
        "coroutine.wrap(function() loadstring('x = 1')() end)()",
    ] {
        assert!(
            fixture.eval_source(mutation_source).contains("Attempt to modify a readonly table"),
            "{mutation_source}"
        );
    }
    for name in
        ["x", "print", "require", "dofile", "getfenv", "setfenv", "newproxy", "debug", "loadfile", "io"]
    {
        let message = format!("Script attempted to access nonexistent global variable '{name}'");
        fixture.assert_values(&[(name, &message)]);
    }
    fixture.eval_source("cjson.encode_number_precision(2) ARGV[1] = 'changed'");
    fixture.assert_values(&[("cjson.encode(1.234), ARGV[1], os.time, os.execute", "1.234 1 nil nil")]);
}

#[test]
fn standard_library_matches_lua_5_1() {
    ScriptFixture::new().assert_values(&[
        ("loadstring('return ARGV[2]')(), math.mod(7, 4), table.getn({1, 2}), _VERSION", "two 3 2 Lua 5.1"),
        ("loadstring('\\6\\3\\0') == nil, load(coroutine.wrap(function() coroutine.yield('return 4') end))()", "true 4"),
        ("('a.b.c'):find('.', -3, true)", "4 4"),
        ("('abc'):find('', 10)", "4 3"),
        ("('k=v'):find('(%w)=(%w)')", "1 3 k v"),
        ("(function(t) table.sort(t) return unpack(t) end){3, 1, 2}", "1 2 3"),
        ("bit.tobit(2^32 + 5), bit.tobit(2.5), bit.bnot(0), bit.bxor(1, '3', 4)", "5 2 -1 6"),
        ("bit.arshift(-256, 36), bit.rshift(-1, 28), bit.rol(1, 33), bit.tohex(-1, -4)", "-16 15 2 FFFF"),
        ("bit.band({})", "bad argument #1 to 'band' (number expected, got table)"),
        ("redis.sha1hex('')", "da39a3ee5e6b4b0d3255bfef95601890afd80709"),
    ]);
}

#[test]
fn json_encoding_and_decoding_match_cjson() {
    ScriptFixture::new().assert_values(&[
        (
            r#"cjson.encode({1, nil, 'a/\1"\n', {}, 1e15, cjson.null})"#,
            r#"[1,null,"a\/\u0001\"\n",{},1e+15,null]"#,
        ),
        ("cjson.encode({[1.5] = {a = true}})", r#"{"1.5":{"a":true}}"#),
        ("cjson.encode({[20] = 1})", "Cannot serialise table: excessively sparse array"),
        ("cjson.encode_sparse_array(true), cjson.encode({[20] = 1})", r#"true {"20":1}"#),
        ("cjson.encode(0/0)", "Cannot serialise number: must not be NaN or Inf"),
        ("(function(a) a[1] = a return cjson.encode(a) end){}", "Cannot serialise, excessive nesting (1001)"),
        ("unpack(cjson.decode(' [0x10, -5e3, 0.5, inf, false] '))", "16 -5000 0.5 inf false"),
        (
            r#"cjson.decode([[{"a": ["\u00e9\ud83d\ude00\/"]}]]).a[1], cjson.decode('null') == cjson.null"#,
            "é😀/ true",
        ),
        (r#"cjson.decode('{"a" 1}')"#, "Expected colon but found T_NUMBER at character 6"),
        (
            r#"cjson.decode([["a\ud800"]])"#,
            "Expected value but found invalid unicode escape code at character 3",
        ),
        ("cjson.decode(('['):rep(1e5))", "Found too many nested data structures (1001) at character 1001"),
    ]);
}

#[test]
fn cmsgpack_and_struct_output_matches_redis() {
    ScriptFixture::new().assert_values(&[
        (
            "hex(cmsgpack.pack(1.5, 0.1, -1, 300, {}, type, {a = {true}}))",
            "ca3fc00000cb3fb999999999999affcd012c90c081a16191c3",
        ),
        (
            "cmsgpack.unpack(cmsgpack.pack(-2^40, 2^53, -200, 0.1, 'text', nil))",
            "-1099511627776 9.007199254741e+15 -200 0.1 text nil",
        ),
        (r"cmsgpack.unpack_one('\1\2')", "1 1"),
        (r"cmsgpack.unpack_limit('\1\2\3', 5, 1)", "-1 2 3"),
        (r"cmsgpack.unpack('\221\255\255\255\255')", "Missing bytes in input."),
        (r"cmsgpack.unpack(('\145'):rep(1e5))", "Input is nested too deeply."),
        (
            "hex(struct.pack('>I2 <i3 x s c2 !4 i f', 1, -2, 'a', 'bcd', 7, 1.5))",
            "0001feffff00610062630000070000000000c03f",
        ),
        (r"struct.unpack('>bc0sh', '\2abcd\0\255\254')", "ab cd -2 9"),
        ("struct.unpack('i', 'abc')", "bad argument #2 to 'unpack' (data string too short)"),
        ("struct.size('!bd')", "16"),
    ]);
}

#[test]
fn decoders_do_not_panic_on_random_input() {
    let mut fixture = ScriptFixture::new();
    let mut rng = fastrand::Rng::with_seed(7);
    let alphabet = b"[]{}\",:\\u0d8-e.1 tnbIicsx!<>\x00\x91\x81\xa2\xdc\xcb\xc0\xff";
    for _ in 0..1500 {
        let generate_escaped_byte = |_| format!("\\{:03}", alphabet[rng.usize(..alphabet.len())]);
        let text: String = (0..12).map(generate_escaped_byte).collect();
        let source = format!(
            "local s = '{text}' for n = 0, #s do local p = s:sub(1, n) \
             pcall(cjson.decode, p) pcall(cmsgpack.unpack, p) pcall(struct.unpack, p, s) pcall(struct.pack, p, 1, s) end \
             return cjson.decode(cjson.encode(s)) == s and cmsgpack.unpack(cmsgpack.pack(s)) == s"
        );
        assert_eq!(fixture.eval_source(&source), ":1|", "{text}");
    }
}

#[test]
fn cache_is_bounded_and_evicts_eval_scripts_first() {
    let mut fixture = ScriptFixture::new();
    assert_eq!(
        fixture.run_script(ScriptSource::Cached(ScriptDigest::from_source(b""))),
        format!("-{NOSCRIPT_MESSAGE}|")
    );
    assert_eq!(fixture.host.budget.sum_charged_bytes(), 0);

    let loaded_digest = fixture.load_script("return 'loaded'");
    for number in 0..600 {
        fixture.eval_source(&format!("return {number}"));
    }
    assert_eq!(
        fixture.run_script(ScriptSource::Cached(
            ScriptDigest::parse(&loaded_digest.to_ascii_uppercase()).unwrap()
        )),
        "$6|loaded|"
    );
    assert!(
        !fixture.scripts.contains_script(&ScriptDigest::from_source(b"return 99"))
            && fixture.scripts.contains_script(&ScriptDigest::from_source(b"return 100"))
    );
    assert_eq!(
        (fixture.scripts.get_stats().script_count, fixture.scripts.get_stats().evicted_count),
        (501, 100)
    );

    for number in 0..600 {
        fixture.load_script(&format!("return '{number}{}'", "x".repeat(50_000)));
    }
    assert!(fixture.host.budget.get_charged_bytes(MemoryCategory::Other) < 8 * MIB);
    fixture.scripts.flush_scripts();
    assert_eq!(fixture.host.budget.sum_charged_bytes(), 0);
}
