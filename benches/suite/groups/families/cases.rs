//! The benchmark cases. The elements of each key are indexed from 0, in name and score order.
//!
//! A case is one or more steps separated by `; `, and each step is a row of the report. Later steps undo the
//! changes of earlier ones. A step is a command template:
//!
//! - `$key` is an existing key, `$other` a key that shares half of its elements, and `$out` a missing key;
//! - `$name`, `$score` and `$index` describe the first selected element;
//! - `$Name`, `$Score` and `$Index` describe the last selected element, and `$count` is the selection's size;
//! - `$new` is a random name that is in no key, `$value` a random value and `$any` a random score;
//! - `$longitude` and `$latitude` are the position of the first selected element, with one element per km²;
//! - the arguments after `...` are repeated for each selected element;
//! - the name of an entry in [`SCRIPTS`] expands to its SHA-1 digest. Without the `$`, it names a function with that body.

use ElementSelection::{All, AllNumbers, AllPairs, LinearSearch, Lowest, LowestRange, One, Range};

/// Which elements of a key a request accesses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ElementSelection {
    One,
    /// One element, found by a linear search.
    LinearSearch,
    Lowest,
    /// Consecutive elements: 1/3 of the collection, and at most 500.
    Range,
    LowestRange,
    All,
    /// All elements, which must be numeric.
    AllNumbers,
    /// Every pair of an element of this key and an element of another key.
    AllPairs,
}

pub struct CommandGroup {
    pub name: &'static str,
    /// The command template that populates a key.
    pub fill_step: &'static str,
    /// True if elements must be added in index order.
    pub requires_ordered_fill: bool,
    /// True if the cases run for every element format, and false if only for short elements.
    pub depends_on_format: bool,
    pub cases: &'static [(ElementSelection, &'static str)],
}

pub const SCRIPTS: [(&str, &str); 7] = [
    ("$constant", "return 1"),
    ("$get", "return redis.call('HGET', KEYS[1], ARGV[1])"),
    (
        "$swap",
        "if redis.call('HEXISTS', KEYS[1], ARGV[1]) == 0 then return false end
         local old = redis.call('HGET', KEYS[1], ARGV[1])
         redis.call('HSET', KEYS[1], ARGV[1], ARGV[2])
         return {old, redis.call('HLEN', KEYS[1])}",
    ),
    // Appends an entry for each ID and value, and makes it pending in the group `g`.
    (
        "$append",
        "for index = 1, #ARGV, 2 do redis.call('XADD', KEYS[1], ARGV[index], 'field', ARGV[index + 1]) end
         redis.pcall('XGROUP', 'CREATE', KEYS[1], 'g', 0)
         return #redis.call('XREADGROUP', 'GROUP', 'g', 'c', 'STREAMS', KEYS[1], '>')",
    ),
    ("$all", "return redis.call('HGETALL', KEYS[1])"),
    ("$json", "return #cjson.decode(cjson.encode(redis.call('HGETALL', KEYS[1])))"),
    ("$msgpack", "return #cmsgpack.unpack(cmsgpack.pack(redis.call('HGETALL', KEYS[1])))"),
];

/// The groups with commands that Valkey 9.1 lacks.
pub const REDIS_ONLY_GROUPS: [&str; 2] = ["redis 8 stream", "redis 8 string"];

pub const COMMAND_GROUPS: [CommandGroup; 13] = [
    CommandGroup {
        name: "hash",
        fill_step: "HSET $key ... $name $value",
        requires_ordered_fill: false,
        depends_on_format: true,
        cases: &[
            (One, "HGET $key $name"),
            (One, "HEXISTS $key $new"),
            (One, "HSTRLEN $key $name"),
            (One, "HLEN $key"),
            (One, "HSET $key $name $value"),
            (One, "HDEL $key $name; HSETNX $key $name $value"),
            (One, "HGETDEL $key FIELDS 1 $name; HSETEX $key FIELDS 1 $name $value"),
            (One, "HINCRBY $key counter 7"),
            (One, "HINCRBYFLOAT $key sum 0.37"),
            (One, "HRANDFIELD $key"),
            (Range, "HMGET $key ... $name"),
            (Range, "HDEL $key ... $name; HSET $key ... $name $value"),
            (Range, "HGETDEL $key FIELDS $count ... $name; HSETEX $key FNX FIELDS $count ... $name $value"),
            (Range, "HRANDFIELD $key $count WITHVALUES"),
            (Range, "HSCAN $key 0 COUNT $count"),
            (All, "HGETALL $key"),
            (All, "HVALS $key"),
            (All, "COPY $key $out; DEL $out"),
            (One, "HEXPIRE $key 9000 FIELDS 1 $name; HTTL $key FIELDS 1 $name; HPERSIST $key FIELDS 1 $name"),
            (Range, "HEXPIRE $key 9000 FIELDS $count ... $name; HPERSIST $key FIELDS $count ... $name"),
            (One, "HSETEX $key EX 9000 FIELDS 1 $name $value; HGETEX $key PERSIST FIELDS 1 $name"),
            (
                Range,
                "HGETEX $key EX 9000 FIELDS $count ... $name; HGETEX $key PERSIST FIELDS $count ... $name",
            ),
        ],
    },
    CommandGroup {
        name: "list",
        fill_step: "RPUSH $key ... $name",
        requires_ordered_fill: true,
        depends_on_format: true,
        cases: &[
            (One, "LLEN $key"),
            (One, "LINDEX $key $index"),
            (One, "RPUSH $key $new; RPOP $key"),
            (One, "LPUSH $key $new; BLPOP $key 1"),
            (One, "LMOVE $key $other LEFT LEFT; LMOVE $other $key LEFT LEFT"),
            (One, "RPUSHX $key $new; LMPOP 1 $key RIGHT"),
            (Range, "LRANGE $key $index $Index"),
            (Range, "LPUSH $key ... $name; LPOP $key $count"),
            (Range, "LPUSH $key ... $new; LTRIM $key $count -1"),
            (All, "LRANGE $key 0 -1"),
            (All, "COPY $key $out; DEL $out"),
            (All, "SORT $key ALPHA"),
            (All, "SORT $key BY none:* LIMIT 0 10 GET none:*"),
            (AllNumbers, "SORT $key DESC STORE $out; UNLINK $out"),
            (LinearSearch, "LPOS $key $name"),
            (LinearSearch, "LINSERT $key BEFORE $name $new; LREM $key 1 $new"),
            (One, "LSET $key $index $value"),
        ],
    },
    CommandGroup {
        name: "set",
        fill_step: "SADD $key ... $name",
        requires_ordered_fill: false,
        depends_on_format: true,
        cases: &[
            (One, "SCARD $key"),
            (One, "SISMEMBER $key $name"),
            (One, "SREM $key $name; SADD $key $name"),
            (One, "SMOVE $key $out $name; SMOVE $out $key $name"),
            (One, "SRANDMEMBER $key"),
            (Range, "SMISMEMBER $key ... $name"),
            (Range, "SREM $key ... $name; SADD $key ... $name"),
            (Range, "SRANDMEMBER $key $count"),
            (Range, "SSCAN $key 0 COUNT $count MATCH *7*"),
            (All, "SMEMBERS $key"),
            (All, "COPY $key $out; DEL $out"),
            (All, "SINTER $key $other"),
            (All, "SUNION $key $other"),
            (All, "SDIFF $key $other"),
            (All, "SINTERCARD 2 $key $other"),
            (All, "SUNIONSTORE $out $key $other; SINTERSTORE $out $key $other; UNLINK $out"),
            (One, "SPOP $key; SADD $key $new"),
            (Range, "SPOP $key $count; SADD $key ... $new"),
        ],
    },
    CommandGroup {
        name: "zset",
        fill_step: "ZADD $key ... $score $name",
        requires_ordered_fill: false,
        depends_on_format: true,
        cases: &[
            (One, "ZCARD $key"),
            (One, "ZSCORE $key $name"),
            (One, "ZRANK $key $name"),
            (One, "ZREM $key $name; ZADD $key $score $name"),
            (One, "ZINCRBY $key 0.25 $name; ZADD $key XX $any $name; ZADD $key CH $score $name"),
            (One, "ZRANGEBYSCORE $key $score +inf LIMIT 0 1"),
            (One, "ZRANDMEMBER $key"),
            (Lowest, "ZPOPMIN $key; ZADD $key NX $score $name"),
            (Lowest, "BZPOPMIN $key 1; ZADD $key GT $score $name"),
            (Range, "ZMSCORE $key ... $name"),
            (Range, "ZCOUNT $key $score $Score"),
            (Range, "ZRANGE $key $index $Index"),
            (Range, "ZREVRANGEBYSCORE $key $Score $score WITHSCORES"),
            (Range, "ZRANDMEMBER $key $count WITHSCORES"),
            (Range, "ZSCAN $key 0 COUNT $count"),
            (Range, "ZRANGESTORE $out $key $index $Index; UNLINK $out"),
            (Range, "ZREMRANGEBYRANK $key $index $Index; ZADD $key ... $score $name"),
            (LowestRange, "ZREMRANGEBYSCORE $key -inf $Score; ZADD $key NX ... $score $name"),
            (LowestRange, "ZMPOP 1 $key MIN COUNT $count; ZADD $key CH ... $score $name"),
            (All, "ZRANGE $key 0 -1"),
            (All, "COPY $key $out; DEL $out"),
            (All, "ZDIFF 2 $key $other"),
            (All, "ZINTERCARD 2 $key $other"),
            (All, "ZUNIONSTORE $out 2 $key $other; ZINTERSTORE $out 2 $key $other; DEL $out $out"),
        ],
    },
    CommandGroup {
        name: "zset by name",
        fill_step: "ZADD $key ... 0 $name",
        requires_ordered_fill: false,
        depends_on_format: true,
        cases: &[
            (One, "ZRANK $key $name"),
            (One, "ZREM $key $name; ZADD $key 0 $name"),
            (Range, "ZLEXCOUNT $key [$name [$Name"),
            (Range, "ZRANGEBYLEX $key [$name [$Name"),
            (Range, "ZREMRANGEBYLEX $key [$name [$Name; ZADD $key ... 0 $name"),
        ],
    },
    CommandGroup {
        name: "bitmap",
        fill_step: "BITFIELD $key ... SET u8 #$index $byte",
        requires_ordered_fill: true,
        depends_on_format: false,
        cases: &[
            (One, "GETBIT $key $index"),
            (One, "SETBIT $key $index 1; SETBIT $key $index 0"),
            (One, "BITFIELD $key OVERFLOW SAT INCRBY u5 #$index 3 GET i7 $index"),
            (Range, "BITCOUNT $key $index $Index"),
            (All, "BITCOUNT $key"),
            (All, "BITOP AND $out $key $other; BITOP XOR $out $key $key; BITPOS $out 1"),
            (AllPairs, "LCS $key $other"),
        ],
    },
    CommandGroup {
        name: "hyperloglog",
        fill_step: "PFADD $key ... $name",
        requires_ordered_fill: false,
        depends_on_format: false,
        cases: &[
            (One, "PFADD $key $name"),
            (One, "PFCOUNT $key"),
            (Range, "PFADD $key ... $name"),
            (All, "PFCOUNT $key $other"),
            (All, "PFMERGE $out $key $other; DEL $out"),
            (One, "PFADD $key $new; PFCOUNT $other"),
        ],
    },
    CommandGroup {
        name: "geo",
        fill_step: "GEOADD $key ... $longitude $latitude $name",
        requires_ordered_fill: false,
        depends_on_format: false,
        cases: &[
            (One, "ZREM $key $name; GEOADD $key $longitude $latitude $name"),
            (One, "GEOPOS $key $name"),
            (One, "GEOHASH $key $name"),
            (Range, "GEODIST $key $name $Name km"),
            (Range, "GEOPOS $key ... $name"),
            (One, "GEOSEARCH $key FROMMEMBER $name BYRADIUS 2 km"),
            (
                Range,
                "GEOSEARCH $key FROMLONLAT $longitude $latitude BYBOX 9 9 km COUNT 10 WITHDIST WITHCOORD",
            ),
            (Range, "GEORADIUS $key $longitude $latitude 12 km ASC"),
            (Range, "GEORADIUSBYMEMBER $key $name 5 km COUNT 10 ANY"),
            (Range, "GEOSEARCHSTORE $out $key FROMMEMBER $name BYRADIUS 5 km; UNLINK $out"),
        ],
    },
    CommandGroup {
        name: "string",
        fill_step: "SET $key $value",
        requires_ordered_fill: false,
        depends_on_format: true,
        cases: &[
            (One, "SET $key $name; SET $key $value IFEQ $name"),
            (One, "MSETEX 2 $key $value $out $name EX 9000"),
            (Range, "MSETEX $count ... $name $value"),
        ],
    },
    CommandGroup {
        name: "redis 8 string",
        fill_step: "BITFIELD $key ... SET u8 #$index $byte",
        requires_ordered_fill: true,
        depends_on_format: false,
        cases: &[
            (One, "INCREX counter UBOUND 1000000000 EX 9000 ENX"),
            (One, "INCREX sum BYFLOAT 0.37"),
            (One, "SET $out $name IFNE $value; DELEX $out IFEQ $name"),
            (All, "DIGEST $key"),
            (All, "DELEX $key IFDEQ 0123456789abcdef"),
            (All, "BITOP DIFF $out $key $other; BITOP ONE $out $key $other"),
        ],
    },
    CommandGroup {
        name: "stream",
        fill_step: "EVALSHA $append 1 $key ... 1-$index $value",
        requires_ordered_fill: true,
        depends_on_format: true,
        cases: &[
            (One, "XLEN $key"),
            (One, "XRANGE $key 1-$index + COUNT 1"),
            (One, "XREAD COUNT 1 STREAMS $key 1-$index"),
            (One, "XINFO STREAM $key"),
            (One, "XINFO GROUPS $key"),
            (One, "XINFO CONSUMERS $key g"),
            (One, "XPENDING $key g"),
            (One, "XREADGROUP GROUP g c COUNT 1 STREAMS $key 1-$index"),
            (One, "XAUTOCLAIM $key g c 0 1-$index COUNT 1"),
            (One, "XACK $key g 1-$index; XCLAIM $key g c 0 1-$index FORCE"),
            (One, "XGROUP CREATECONSUMER $key g new$index; XGROUP DELCONSUMER $key g new$index"),
            (Lowest, "XGROUP CREATE $key new$index 0; XGROUP DESTROY $key new$index"),
            (
                Lowest,
                "XACK $key g 1-$index; XGROUP SETID $key g 0; XREADGROUP GROUP g c COUNT 1 STREAMS $key >",
            ),
            (Range, "XRANGE $key 1-$index 1-$Index"),
            (Range, "XREVRANGE $key 1-$Index 1-$index"),
            (Range, "XPENDING $key g 1-$index + $count"),
            (Range, "XAUTOCLAIM $key g c 0 1-$index COUNT $count"),
            (Range, "XINFO STREAM $key FULL COUNT $count"),
            (
                Range,
                "XACK $key g ... 1-$index; XGROUP SETID $key g 1-$index; XREADGROUP GROUP g c COUNT $count STREAMS $key >",
            ),
            (All, "COPY $key $out; DEL $out"),
            // A deleted ID cannot be added again, so the remaining cases are not undone.
            (One, "XSETID $key 2-0"),
            (One, "XDEL $key 1-$index"),
            (One, "XADD $key * field $value"),
            (One, "XADD $key MAXLEN ~ 1000 * field $value"),
            (One, "XADD $key * field $new; XTRIM $key MAXLEN 3"),
        ],
    },
    CommandGroup {
        name: "redis 8 stream",
        fill_step: "EVALSHA $append 1 $key ... 1-$index $value",
        requires_ordered_fill: true,
        depends_on_format: false,
        cases: &[
            (One, "XNACK $key g FAIL IDS 1 1-$index; XREADGROUP GROUP g c COUNT 1 CLAIM 0 STREAMS $key >"),
            (Lowest, "XIDMPRECORD $key producer id$index 1-$index"),
            (One, "XCFGSET $key IDMP-MAXSIZE 100"),
            (One, "XACKDEL $key g ACKED IDS 1 1-$index"),
            (One, "XDELEX $key DELREF IDS 1 1-$index"),
            (One, "XADD $key IDMP producer $new * field $value"),
        ],
    },
    CommandGroup {
        name: "script",
        fill_step: "HSET $key ... $name $value",
        requires_ordered_fill: false,
        depends_on_format: false,
        cases: &[
            (One, "EVALSHA $constant 0"),
            (One, "EVAL return(KEYS[1]) 1 $key"),
            (One, "EVALSHA $get 1 $key $name"),
            (One, "EVALSHA $swap 1 $key $name $value"),
            (One, "FCALL constant 0"),
            (One, "FCALL get 1 $key $name"),
            (One, "FCALL swap 1 $key $name $value"),
            (All, "FCALL all 1 $key"),
            (All, "EVALSHA $all 1 $key"),
            (All, "EVALSHA $json 1 $key"),
            (All, "EVALSHA $msgpack 1 $key"),
        ],
    },
];
