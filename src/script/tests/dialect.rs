//! Tests that scripts see the language and the library of Lua 5.1. The expected values are those of Redis 7.4.

use super::*;

#[test]
fn language_is_lua_5_1() {
    ScriptFixture::new().assert_values(&[
        ("(function(...) return arg.n, arg[2] end)('a', 'b')", "2 b"),
        (r"'\u0041\x41\z\/'", "u0041x41z/"),
        ("(function() local continue, goto = 1, 2 return continue + goto end)()", "3"),
        ("(function() local function count(n) if n == 0 then return 'done' end return count(n - 1) end return count(1e5) end)()", "done"),
        ("loadstring('local a = ... return ' .. ('a == 0 or '):rep(1100) .. 'a')(7)", "7"),
        ("#select(2, pcall(function() return {unpack({}, 1, 7990)} end)), select('#', pcall(unpack, {}, 1, 7990))", "0 7991"),
        ("unpack({}, 1, 8000)", "too many results to unpack"),
        ("math.log(8, 2), tostring(cjson.null), tonumber('0x1p4'), tonumber('z', 36), 5 % -3, -5 % 3", "2.0794415416798 userdata: (nil) 16 35 -1 1"),
        (r"#cmsgpack.unpack('\148\1\192\3\192'), #{1, nil, 3}", "1 3"),
        (r"('%5.2s|%d|%x|%q'):format('abc', 3.9, 255, 'a\0')", r#"   ab|3|ff|"a\000""#),
        ("bit.tobit(2^53 + 2^32 + 2), cjson._VERSION, cmsgpack._NAME", "-2147483647 2.1.0 cmsgpack"),
        ("collectgarbage('setpause', 200), type(collectgarbage('count')), collectgarbage('step', 1e6)", "200 number true"),
    ]);
}

#[test]
fn errors_have_lua_5_1_wording() {
    ScriptFixture::new().assert_values(&[
        ("(function() local record return record.id end)()", "attempt to index local 'record' (a nil value)"),
        ("redis.missing()", "attempt to call field 'missing' (a nil value)"),
        ("ARGV[9] + 1", "attempt to perform arithmetic on field '?' (a nil value)"),
        ("'a' .. {}", "attempt to concatenate a table value"),
        ("1 < 'a'", "attempt to compare number with string"),
        ("('x'):rep({})", "bad argument #1 to 'rep' (number expected, got table)"),
        ("loadstring('x += 1', '=chunk')", "nil chunk:1: '=' expected near '+'"),
        (r#"loadstring('return "a')"#, r#"nil [string "return "a"]:1: unfinished string near '<eof>'"#),
        ("table.concat({1, {}})", "invalid value (table) at index 2 in table for 'concat'"),
        ("table.insert({}, 1, 2, 3)", "wrong number of arguments to 'insert'"),
        ("table.sort({1, 'a'})", "attempt to compare string with number"),
        ("ipairs()", "bad argument #1 to 'ipairs' (table expected, got no value)"),
        ("pairs(nil)", "bad argument #1 to 'pairs' (table expected, got nil)"),
    ]);
}

#[test]
fn tables_iterate_in_the_same_order_as_in_redis() {
    ScriptFixture::new().assert_values(&[
        ("cjson.encode({id = 1, name = 2, attempts = 3, delay = 4, priority = 5, timestamp = 6})", r#"{"name":2,"timestamp":6,"id":1,"priority":5,"delay":4,"attempts":3}"#),
        (r#"cjson.encode(cjson.decode('{"queue":1,"class":2,"args":3,"retry":4,"jid":5,"created_at":6}'))"#, r#"{"retry":4,"args":3,"jid":5,"class":2,"created_at":6,"queue":1}"#),
        ("(function(t) for i = 1, 6 do t[('prefix:'):rep(9) .. i] = i end return (cjson.encode(t):gsub('prefix:', '')) end){}", r#"{"6":6,"1":1,"4":4,"3":3,"5":5,"2":2}"#),
        ("hex(cmsgpack.pack({a = 1, b = 2, c = 3, [1.5] = 4, [10] = 5}))", "85a16101a16303a16202ca3fc00000040a05"),
    ]);
}

#[test]
fn read_only_tables_can_be_read_like_others() {
    ScriptFixture::new().assert_values(&[
        (
            "rawget(_G, 'redis') == redis, rawget(_G, 'absent'), _G._G == _G, rawget(math, 'huge')",
            "true nil true inf",
        ),
        ("(next(os)), next(os, 'clock')", "clock nil"),
        ("(function(count) for _ in pairs(bit) do count = count + 1 end return count end)(0)", "12"),
        (
            "getmetatable(redis), type(getmetatable(_G).__index), getmetatable('').__index == string",
            "nil function true",
        ),
        (
            "setmetatable({}, {__index = math}).pi, getmetatable(setmetatable({}, {__metatable = 'locked'}))",
            "3.1415926535898 locked",
        ),
    ]);
}

#[test]
fn patterns_match_as_in_lua_5_1() {
    ScriptFixture::new().assert_values(&[
        ("('a.b'):gsub('%.', '%-')", "a-b 1"),
        ("('abc'):gsub('', '-')", "-a-b-c- 4"),
        ("('abc'):gsub('%w*', '<%0>')", "<abc><> 2"),
        ("('aaa'):gsub('^a', 'b')", "baa 1"),
        ("('abcd'):gsub('()(.)', '%2%1', 3)", "a1b2c3d 3"),
        ("('$a $b $c'):gsub('%$(%w)', setmetatable({a = 1, b = false}, {__index = function(_, name) return name:upper() end}))", "1 $b C 3"),
        ("('one two'):gsub('%f[%a]%a', string.upper)", "One Two 2"),
        ("hex((('a'):gsub('a', '%')))", "00"),
        (r#"('f(a(b)c) x'):match('%b()'), ('say "hi" "x"'):match('(["])(.-)%1')"#, r#"(a(b)c) " hi"#),
        ("('aaab'):match('^((a*)a)(a-b)$')", "aaa aa b"),
        ("('key:12:x'):find(':(%d+)()')", "4 6 12 7"),
        ("('a]-^'):match('[]a]+[%-]'), ('a]-^'):match('[^%a]+'), ('a-z'):match('[a-]+'), ('a$b'):match('a$b')", "a]- ]-^ a- a$b"),
        (r"('a\0b'):find('%z'), ('a\0b'):find('a\0b'), #('a\0b'):match('.\0x'), ('\v'):find('%s')", "2 1 1 1 1"),
        ("(function(t) for key, value in ('a=1, b=2'):gmatch('(%w+)=(%w*)') do t[#t + 1] = key .. value end return unpack(t) end){}", "a1 b2"),
        ("('^a^a'):gfind('^a')(), ('abc'):match('.', -1), ('abc'):match('.?', 10) == ''", "^a c true"),
        ("#('a'):rep(6000):match(('a?'):rep(5000))", "5000"),
        ("('a'):find('[a')", "malformed pattern (missing ']')"),
        ("('a'):find('a%')", "malformed pattern (ends with '%')"),
        ("('a'):find('(a')", "unfinished capture"),
        ("('a'):match('a)')", "invalid pattern capture"),
        ("('a'):find('%1')", "invalid capture index"),
        ("('a'):find(('()'):rep(33))", "too many captures"),
        ("('a'):gsub('a', '%2')", "invalid capture index"),
        ("('a'):gsub('a', {a = {}})", "invalid replacement value (a table)"),
        ("('a'):gsub('a')", "bad argument #2 to 'gsub' (string/function/table expected)"),
    ]);
}

#[test]
fn table_functions_match_lua_5_1() {
    ScriptFixture::new().assert_values(&[
        ("(function(t) table.insert(t, 'c') table.insert(t, 1, 'a') table.insert(t, 5, 'e') return unpack(t, 1, 5) end){'b'}", "a b c nil e"),
        ("(function(t) table.insert(t, 0, 'a') return t[0], t[1], t[2] end){'b'}", "a nil b"),
        ("(function(t) return table.remove(t, 1), table.remove(t), select('#', table.remove(t, 5)), #t, t[1] end){1, 2, 3}", "1 3 0 1 2"),
        ("table.concat({1, 2.5, 'c'}, 0, 2), table.concat({}, 'x') == '', table.concat({[-1] = 'a', [0] = 'b'}, '', -1, 0)", "2.50c true ab"),
        ("(function(t) table.sort(t, function(a, b) return #a < #b end) return unpack(t) end){'bb', 'a', 'cc', 'd', 'ee', 'f'}", "f a d cc ee bb"),
        ("(function(t) for i = 1, 2e4 do t[i] = -i end table.sort(t) return t[1], t[2e4] end){}", "-20000 -1"),
        ("table.foreachi({5}, math.max), table.maxn({[7] = 1}), ('ab'):rep(3), ('ab'):rep(-1) == '', (''):rep(1e6) == ''", "5 7 ababab true true"),
    ]);
}
