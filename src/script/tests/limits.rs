//! Tests the limits on time, memory and depth.

use super::*;

#[test]
fn time_limit_aborts_script_despite_pcall() {
    let mut fixture = ScriptFixture::new();
    fixture.host.time_limit = Duration::from_millis(20);
    // The length of this table is 2^29.
    let sparse_table =
        format!("local t = {{{}}}", (0..=29).map(|bit| format!("[2^{bit}] = 1,")).collect::<String>());
    for source in [
        "while true do end",
        "local function spin() return spin() end spin()",
        "while true do pcall(function() while true do end end) end",
        "local function spin() while true do end end xpcall(spin, spin) redis.call('late')",
        "local function spin() while true do end end while true do xpcall(spin, spin) end",
        "while true do coroutine.resume(coroutine.create(function() while true do end end)) end",
        "coroutine.resume(coroutine.create(function() while true do end end)) return 'late'",
        "local function f(n) if n > 0 then coroutine.wrap(f)(n - 1) coroutine.wrap(f)(n - 1) end end f(60)",
        "local function f(n) for i = 1, n > 0 and 2 or 0 do coroutine.resume(coroutine.create(f), n - 1) end end f(60)",
        "local function f() xpcall(error, f) error() end f()",
        "local s = ('\\0'):rep(2e6) while s <= s do end",
        "return ('a'):rep(3000):find(('a-'):rep(20) .. 'b')",
        "return ('('):rep(1e6):find('%b()')",
        "return ('a'):rep(1e6):find('[' .. ('b'):rep(1e6) .. 'a]*c')",
        "return ('a'):rep(1e6):find('(a*)%1b')",
        "local a, t = ('a'):rep(1e6), {} local b = a .. 'b' for i = 1, 1e5 do t[i] = i % 2 == 0 and a or b end table.sort(t)",
        "table.insert({}, -2^31, 1)",
        &format!("{sparse_table} table.remove(t, 1)"),
        &format!("{sparse_table} table.sort(t, redis.debug)"),
        &format!("{sparse_table} table.foreachi(t, redis.debug)"),
        "load(function() return ' ' end)",
        "loadstring('local a return ' .. ('a or '):rep(2e5) .. 'a')",
    ] {
        assert!(fixture.eval_source(source).starts_with("-ERR Script ran for longer than"), "{source}");
    }
    assert_eq!(fixture.host.call_count, 0);
    fixture.host.time_limit = Duration::MAX;
    assert_eq!(fixture.eval_source("return 1"), ":1|");
}

#[test]
fn memory_limit_aborts_script_and_frees_its_memory() {
    let mut fixture = ScriptFixture::new();
    for source in [
        "local t = {} for i = 1, 1e9 do t[i] = i end",
        "local s = 'x' while true do s = s .. s end",
        "local t = {} while true do t = {t} end",
        "local s = ('x'):rep(1e5) return s:gsub('.', function() return s end)",
        "local t = {} while true do pcall(function() t = {t, coroutine.create(function() end)} end) end",
        "local function nest(...) return 1 + nest(1, ...) end nest(('x'):rep(7000):byte(1, -1))",
        "return loadstring('return {' .. ('function() end,'):rep(2e5) .. '}')",
        "return cjson.decode('[' .. ('[],'):rep(1e6) .. '0]')",
    ] {
        let reply = fixture.eval_source(source);
        assert!(reply.starts_with("-ERR Script needed more than 16777216 bytes"), "{source}: {reply}");
        assert!(fixture.host.budget.sum_charged_bytes() < MIB, "{source}");
    }
    assert!((8 * MIB..17 * MIB).contains(&fixture.host.peak_bytes));

    fixture.host.has_free_memory = false;
    assert!(fixture.eval_source("return #('x'):rep(2e6)").starts_with("-OOM "));
    assert_eq!(fixture.eval_source("return #('x'):rep(2e3)"), ":2000|");
}

#[test]
fn output_that_cannot_fit_is_rejected_before_memory_is_reclaimed() {
    let mut fixture = ScriptFixture::new();
    let setup_source = "local s, t = ('x'):rep(1e4), {} for i = 1, 5000 do t[i] = s end";
    for source in [
        "while true do pcall(string.rep, 'x', 1e9) end",
        "s:rep(1000)",
        "s:gsub('.', s)",
        "table.concat(t)",
        "table.concat(t, '', 1, 1000)",
        "cjson.encode(t)",
        "cmsgpack.pack(t)",
        "struct.pack(('s'):rep(#t), unpack(t))",
        "redis.call(unpack(t))",
        "return t",
        "t = {} for i = 1, 20 do t = {t, t, t} end return t",
    ] {
        let reply = fixture.eval_source(&format!("{setup_source} {source}"));
        assert!(reply.starts_with("-ERR Script needed more than 16777216 bytes"), "{source}");
        assert!(fixture.host.peak_bytes < 2 * MIB, "{source}: {} bytes", fixture.host.peak_bytes);
    }
}

#[test]
fn measured_output_is_written_whole() {
    ScriptFixture::new().assert_values(&[(
        "(function(s) local t = {s, 'y', s, 7} \
         return table.concat(t) == s .. 'y' .. s .. 7, cjson.decode(cjson.encode(t))[3] == s, \
         cmsgpack.unpack(cmsgpack.pack(t))[4], #struct.pack('!4 c0 i', s, 1), select(2, s:gsub('x+', '%0%0')) \
         end)(('x'):rep(600001))",
        "true true 7 600008 1",
    )]);
}

#[test]
fn garbage_does_not_count_against_memory_limit() {
    let mut fixture = ScriptFixture::new();
    fixture.assert_replies(&[
        ("local s = ('x'):rep(2e6) for i = 1, 40 do local copy = s .. i end return 1", ":1|"),
        ("local t = {} for i = 1, 100 do t[i] = ('x'):rep(1e5) .. i end for i = 1, 3e5 do local u = {i} end return #t", ":100|"),
    ]);
}

#[test]
fn allocation_can_be_denied_at_any_point() {
    let source = "local t = {} for i = 1, 1e6 do \
                  local resume = coroutine.wrap(function(...) \
                  coroutine.yield(cjson.decode(cjson.encode({...})), loadstring('return ' .. i)) end) \
                  t[#t + 1] = {resume, resume(('x'):rep(i % 200):byte(1, -1))} t['key' .. i] = i end";
    for limit_kib in (1024..3072).step_by(67) {
        let mut fixture = ScriptFixture::new();
        let digest = fixture.load_script("return ARGV[2]");
        fixture.host.budget.set_limit(limit_kib * 1024);
        assert!(fixture.eval_source(source).starts_with("-ERR Script needed more than"));
        assert_eq!(fixture.run_script(ScriptSource::Cached(digest)), "$3|two|");
    }
}

#[test]
fn deep_nesting_is_an_error() {
    let mut fixture = ScriptFixture::new();
    for source in ["(".repeat(50_000), "do ".repeat(50_000), format!("return {}1", "1 .. ".repeat(50_000))] {
        assert!(fixture.eval_source(&source).starts_with("-ERR Error compiling script"), "{}", &source[..20]);
    }
    for source in [
        "local function f() return 1 + f() end f()",
        "local function f() ('x'):gsub('x', f) end f()",
        "local function f() table.sort({1, 2}, f) end f()",
        "local function f() coroutine.wrap(f)() end f()",
        "local function f() error(select(2, load(f)), 0) end f()",
        "cmsgpack.unpack(('\\1'):rep(9000))",
    ] {
        assert!(fixture.eval_source(source).contains("stack overflow"), "{source}");
    }
    let reply = fixture.eval_source("local t = {map = {}} t.map[1] = t return t");
    assert!(reply.ends_with(":1|-ERR reached lua stack limit|"));
}

#[test]
fn failing_error_handler_does_not_overflow_the_native_stack() {
    let mut fixture = ScriptFixture::new();
    for call in ["cjson.decode(('['):rep(1001))", "cmsgpack.unpack(('\\145'):rep(1002))", "('%d'):format()"] {
        let source = format!("local function f() {call} end return select(2, xpcall(f, f))");
        assert_eq!(fixture.eval_source(&source), "$23|error in error handling|", "{call}");
    }
}

#[test]
fn error_handler_can_call_a_command_after_a_reply_fails_to_convert() {
    let source = "return select(2, xpcall(function() redis.call('raw', '%1\\r\\n_\\r\\n:1\\r\\n') end, \
                  function() return redis.call('raw', ':7\\r\\n') end))";
    assert_eq!(ScriptFixture::new().eval_source(source), ":7|");
}

#[test]
fn replaced_builtins_return_the_results_of_lua() {
    ScriptFixture::new().assert_values(&[
        ("xpcall(function(...) return select('#', ...), 2 end, error, 'ignored')", "true 0 2"),
        ("xpcall(function() error({7}) end, function(e) return e[1], 'ignored' end)", "false 7"),
        ("xpcall(error, function() end)", "false nil"),
        ("xpcall(nil, type)", "false string"),
        ("xpcall(error, nil)", "false error in error handling"),
        ("xpcall(error, function(e) return e or error('second', 0) end)", "false second"),
        ("xpcall(error)", "bad argument #2 to 'xpcall' (value expected)"),
        ("coroutine.wrap(1)", "bad argument #1 to 'wrap' (Lua function expected)"),
        ("table.foreach(os, function(name) return name end)", "clock"),
    ]);
}

#[test]
fn collector_reads_only_the_start_of_a_weak_mode() {
    let source = "local function count(mode) local t = setmetatable({{}}, {__mode = mode}) collectgarbage() return #t end \
                  return {count('kv'), count(('x'):rep(64) .. 'v')}";
    assert_eq!(ScriptFixture::new().eval_source(source), "*2|:0|:1|");
}

#[test]
fn known_vulnerabilities_of_lua_5_1_are_closed() {
    ScriptFixture::new().assert_values(&[
        ("unpack({1, 2, 3}, -2^31, 2^31 - 1)", "too many results to unpack"),
        ("unpack({1, 2, 3}, 0, 2^31 - 1)", "too many results to unpack"),
        ("unpack({1, 2, 3}, 2^31 - 1, 2^31 - 1), ({1})[-2^31]", "nil nil"),
        ("loadstring(string.dump(function() end), '=dump')", "nil dump:1: unexpected symbol near 'char(27)'"),
        (
            "load(coroutine.wrap(function() coroutine.yield(string.dump(function() end)) end))",
            "nil (load):1: unexpected symbol near 'char(27)'",
        ),
        // The collector would free the chunk's name while the reader or the parser runs.
        (
            "select(2, pcall(load(coroutine.wrap(function() for i = 1, 50 do collectgarbage() \
             coroutine.yield('do local s = \"' .. ('x'):rep(i * 100) .. '\" end ') end coroutine.yield('error(\"e\")') end))))",
            "(load):1: e",
        ),
    ]);
}
