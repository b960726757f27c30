//! No sequence of commands panics or makes the store exceed its memory limit by more than 5%.
//!
//! The byte 0xFF separates commands. In each, two bytes select an entry of the command table, and each further
//! byte selects one of [`ARGUMENTS`] or is the length of a literal argument that follows.
#![no_main]

use std::sync::LazyLock;

use larder::internal::get_all_commands;
use larder_fuzz::FuzzClient;

const COMMON_ARGUMENTS: &str = "a b c a b c 0 1 2 3 -1 -2 10 600 70000 1.5 -0 1e308 inf -inf nan (1 [a (b - + * ? \
    9223372036854775807 -9223372036854775808 4294967295 18446744073709551615 1800000000005 \
    NX XX GT LT CH INCR GET EX PX EXAT PXAT KEEPTTL PERSIST LEFT RIGHT MIN MAX COUNT MATCH TYPE LIMIT REV \
    BYSCORE BYLEX WITHSCORES WITHVALUES NOVALUES WEIGHTS AGGREGATE SUM BEFORE AFTER RANK MAXLEN FIELDS \
    REPLACE DB STORE BY ALPHA DESC # BIT BYTE AND OR XOR NOT SET INCRBY OVERFLOW SAT FAIL i8 u63 i64 #1 \
    LEN IDX MINMATCHLEN WITHMATCHLEN ON OFF BCAST OPTIN PREFIX return(redis.call(unpack(ARGV)))";

static LONG_VALUE: [u8; 40_000] = [b'x'; 40_000];
static ARGUMENTS: LazyLock<Vec<&[u8]>> = LazyLock::new(|| {
    COMMON_ARGUMENTS
        .split(' ')
        .map(str::as_bytes)
        .chain([0, 200, 9000, LONG_VALUE.len()].map(|length| &LONG_VALUE[..length]))
        .collect()
});

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let mut client = FuzzClient::connect();
    let commands = get_all_commands();
    for (command_index, mut rest) in
        input.split(|&byte| byte == u8::MAX).filter_map(<[u8]>::split_first_chunk)
    {
        let command = &commands[usize::from(u16::from_le_bytes(*command_index)) % commands.len()];
        let mut arguments: Vec<&[u8]> = command.name.split('|').map(str::as_bytes).collect();
        while let Some(choice) = rest.split_off_first().map(|&byte| usize::from(byte)) {
            let read_literal =
                || rest.split_off(..(choice - ARGUMENTS.len()).min(rest.len())).unwrap_or_default();
            arguments.push(ARGUMENTS.get(choice).copied().unwrap_or_else(read_literal));
        }
        // Most commands would otherwise fail the arity check.
        arguments.truncate(usize::try_from(command.arity).unwrap_or(usize::MAX));
        client.run_command(&arguments);
        let store = &client.server.store;
        store.clock.advance_time(1);
        assert!(store.budget.estimate_used_bytes() <= store.budget.limit_bytes() / 20 * 21);
    }
});
