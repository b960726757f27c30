//! Tests that no command in the table bypasses authentication or ACL key rules.
//!
//! The tests do not rely on key specs. They find requests that succeed on the user's own keys, substitute a
//! forbidden key for each argument in turn, and check what was read and modified.

use fastrand::Rng;

use crate::command::spec::{CommandFlags, CommandSpec};
use crate::command::table;
use crate::command::testing::TestClient;

/// Each value type, with a command that creates it and a command that reads it.
const VALUE_TYPES: [(&str, &str, &str); 6] = [
    ("string", "SET KEY TEXT", "GET KEY"),
    ("list", "RPUSH KEY TEXT", "LRANGE KEY 0 -1"),
    ("set", "SADD KEY TEXT", "SMEMBERS KEY"),
    ("zset", "ZADD KEY 1 TEXT", "ZRANGE KEY 0 -1 WITHSCORES"),
    ("hash", "HSET KEY f TEXT", "HGETALL KEY"),
    ("stream", "XADD KEY 1 f TEXT", "XINFO STREAM KEY"),
];

/// The non-key arguments of random requests.
const RANDOM_ARGUMENTS: [&str; 10] = ["0", "1", "1", "1", "-1", "100", "*", "f", "-", "+"];

/// Valid requests that the random generator is unlikely to produce.
const EXAMPLE_REQUESTS: &str = "set mine:string v GET; copy mine:string mine:list REPLACE; scan 0 COUNT 1000; keys *; \
    delmatch *; swapdb 0 1; getex mine:string PX 900; lcs mine:string mine:string; bitop OR mine:new mine:string; \
    bitfield mine:string SET u8 0 1; bitfield mine:new GET u8 900; bitfield_ro mine:string GET u8 0; \
    linsert mine:list BEFORE g v; \
    lmove mine:list mine:new LEFT LEFT; blmove mine:list mine:new LEFT LEFT 1; lmpop 1 mine:list LEFT; \
    blmpop 1 1 mine:list LEFT; zmpop 1 mine:zset MIN; bzmpop 1 1 mine:zset MIN; smove mine:set mine:new g; \
    zrangestore mine:new mine:zset 0 -1; zunionstore mine:new 1 mine:zset; zinterstore mine:new 1 mine:zset; \
    zdiffstore mine:new 1 mine:zset; zlexcount mine:zset - +; zrangebylex mine:zset - +; \
    zrevrangebylex mine:zset + -; zremrangebylex mine:zset - +; sort mine:list ALPHA STORE mine:new; \
    sort mine:list ALPHA GET mine:strin*; sort_ro mine:list ALPHA GET mine:strin*; sort_ro mine:list ALPHA; \
    hexpire mine:hash 9 FIELDS 1 f; hpexpire mine:hash 9 FIELDS 1 f; hexpireat mine:hash 9 FIELDS 1 f; \
    hpexpireat mine:hash 9 FIELDS 1 f; httl mine:hash FIELDS 1 f; hpttl mine:hash FIELDS 1 f; \
    hexpiretime mine:hash FIELDS 1 f; hpexpiretime mine:hash FIELDS 1 f; hpersist mine:hash FIELDS 1 f; \
    hgetdel mine:hash FIELDS 1 f; hgetex mine:hash EX 9 FIELDS 1 f; hsetex mine:hash FIELDS 1 f v; \
    set mine:string v IFNE x; delex mine:string IFNE x; msetex 1 mine:string v; increx mine:new; \
    pfadd mine:new a; pfcount mine:new; pfmerge mine:new mine:new; geoadd mine:zset 1 1 a; \
    geosearch mine:zset FROMLONLAT 0 0 BYRADIUS inf m; georadius_ro mine:zset 0 0 inf m; \
    geosearchstore mine:new mine:zset FROMLONLAT 0 0 BYRADIUS inf m; georadius mine:zset 0 0 inf m; \
    georadius mine:zset 0 0 inf m STORE mine:new STOREDIST mine:list; georadiusbymember_ro mine:zset g 1 m; \
    georadiusbymember mine:zset g 1 m STOREDIST mine:list STORE mine:new; \
    eval return(redis.call('GET',ARGV[1])) 0 mine:string; eval return(redis.call('DEL',ARGV[1])) 0 mine:string; \
    eval_ro return(redis.call('GET',ARGV[1])) 0 mine:string; evalsha DIGEST 0 mine:string; \
    fcall get 0 mine:string; fcall_ro get 0 mine:string; \
    evalsha_ro DIGEST 0 mine:string; incr mine:new; decr mine:new; incrby mine:new 1; decrby mine:new 1; \
    xadd mine:stream * f v; xtrim mine:stream MAXLEN 0; xsetid mine:stream 9; xcfgset mine:stream IDMP-MAXSIZE 1; \
    xidmprecord mine:stream p i 1; xdelex mine:stream IDS 1 1; xackdel mine:stream g IDS 1 1; \
    xread COUNT 1 STREAMS mine:new mine:stream 0 0; xreadgroup GROUP g c STREAMS mine:stream >; \
    xnack mine:stream g FAIL IDS 1 1 FORCE; xpending mine:stream g; xclaim mine:stream g c 0 1 FORCE; \
    xautoclaim mine:stream g c 0 -; xgroup create mine:new g 0 MKSTREAM; xgroup setid mine:stream g 0; \
    xgroup createconsumer mine:stream g c; xgroup delconsumer mine:stream g c; xinfo consumers mine:stream g; \
    incrbyfloat mine:new 1";

const SECRET_VALUE: &str = "CLASSIFIED";

type RequestArguments = Vec<String>;

fn generate_random_request(command: &CommandSpec, rng: &mut Rng) -> RequestArguments {
    let mut arguments: RequestArguments = command.name.split('|').map(String::from).collect();
    let argument_count =
        command.arity.unsigned_abs() as usize + if command.arity < 0 { rng.usize(..2) } else { 0 };
    let key = format!("mine:{}", VALUE_TYPES[rng.usize(..VALUE_TYPES.len())].0);
    while arguments.len() < argument_count {
        let is_key = rng.u8(..10) < if arguments.len() == 1 { 7 } else { 3 };
        arguments
            .push(if is_key { &key } else { RANDOM_ARGUMENTS[rng.usize(..RANDOM_ARGUMENTS.len())] }.into());
    }
    arguments
}

struct AclFixture {
    admin: TestClient,
}

impl AclFixture {
    fn new() -> Self {
        let user_rules = [("outsider", ""), ("reader", "%R~their:*"), ("writer", "%W~their:*")]
            .map(|(name, rule)| format!("{name} on nopass ~mine:* {rule} &* +@all -@admin"));
        Self { admin: TestClient::with_settings(&[("user", &user_rules.join("\n"))]) }
    }

    fn run_for_each_type(
        &mut self,
        key_prefix: &str,
        value_text: &str,
        select_template: fn(&'static str, &'static str) -> &'static str,
    ) -> String {
        let mut run_for_type = |(value_type, create_template, read_template)| {
            let request = select_template(create_template, read_template)
                .replace("KEY", &format!("{key_prefix}:{value_type}"))
                .replace("TEXT", value_text);
            self.admin.run_command(&request.split(' ').collect::<Vec<_>>())
        };
        VALUE_TYPES.map(&mut run_for_type).concat()
    }

    fn populate_keys(&mut self) {
        self.admin.run_command(&["DEL", "mine:new", "their:new"]);
        // The `g` completes a key's name in the examples of SORT.
        for (key_prefix, value_text) in [("mine", "g"), ("their", SECRET_VALUE)] {
            self.run_for_each_type(key_prefix, value_text, |_, _| "DEL KEY");
            assert_eq!(
                self.run_for_each_type(key_prefix, value_text, |create_template, _| create_template),
                r#"OK1111"1-0""#
            );
            let stream_key = format!("{key_prefix}:stream");
            self.admin.run_command(&["XGROUP", "CREATE", &stream_key, "g", "0"]);
            self.admin.run_command(&["XCLAIM", &stream_key, "g", "c", "0", "1", "FORCE"]);
        }
        self.admin.run_command(&["SET", "hidden", SECRET_VALUE]);
    }

    fn dump_keys(&mut self, key_prefix: &str) -> String {
        let new_key_dump =
            VALUE_TYPES.map(|(.., read_template)| read_template.replace("KEY", &format!("{key_prefix}:new")));
        let new_key_dump = new_key_dump
            .map(|request| self.admin.run_command(&request.split(' ').collect::<Vec<_>>()))
            .concat();
        self.run_for_each_type(key_prefix, "", |_, read_template| read_template)
            + &self.run_for_each_type(key_prefix, "", |_, _| "PTTL KEY")
            + &new_key_dump
    }

    fn call_as_user(&self, username: &str, request: &RequestArguments) -> String {
        let mut client = TestClient::connect_to(&self.admin.server);
        client.session.set_user(self.admin.server.users.find_user(username.as_bytes()).unwrap());
        client.run_command(request)
    }

    /// Returns the examples of `command` or, if it has none, up to 3 random requests that name a key and succeed.
    fn find_valid_requests(&mut self, command: &CommandSpec, rng: &mut Rng) -> Vec<RequestArguments> {
        self.populate_keys();
        let digest =
            self.admin.run_command(&["SCRIPT", "LOAD", "return redis.call('GET', ARGV[1])"]).replace('"', "");
        let library = "#!lua name=acl\nredis.register_function{function_name='get', flags={'no-writes'}, \
            callback=function(_, args) return redis.call('GET', args[1]) end}";
        self.admin.run_command(&["FUNCTION", "LOAD", library]);
        let examples = EXAMPLE_REQUESTS.replace("DIGEST", &digest);
        let mut requests: Vec<RequestArguments> = (examples.split("; "))
            .map(|example| example.split(' ').map(String::from).collect())
            .filter(|arguments: &RequestArguments| {
                command.name.split('|').zip(arguments).all(|(name, argument)| name == argument)
            })
            .collect();
        let is_valid = |request: &RequestArguments| {
            let reply = self.call_as_user("outsider", request);
            let has_key = request.iter().any(|argument| argument.starts_with("mine:"));
            command.key_specs.is_empty()
                || (has_key && !["ERR", "WRONGTYPE", "NO"].iter().any(|code| reply.starts_with(code)))
        };
        let attempt_count = if requests.is_empty() { 2000 } else { 0 };
        requests.extend(
            (0..attempt_count).map(|_| generate_random_request(command, rng)).filter(is_valid).take(3),
        );
        requests
    }

    fn assert_key_rules_enforced(&mut self, request: &RequestArguments) {
        for username in ["outsider", "reader", "writer"] {
            self.populate_keys();
            let initial_dump = self.dump_keys("their");
            let output = self.call_as_user(username, request) + &self.dump_keys("mine");
            assert!(!output.contains("hidden"), "{username} ran {request:?} and saw {output}");
            assert!(
                username == "reader" || !output.contains(SECRET_VALUE),
                "{username} ran {request:?} and saw {output}"
            );
            assert!(
                username == "writer" || self.dump_keys("their") == initial_dump,
                "{username} changed a key by {request:?}"
            );
        }
    }
}

#[test]
fn no_command_bypasses_key_rules() {
    let (mut fixture, mut rng) = (AclFixture::new(), Rng::with_seed(2));
    for command in
        table::get_all_commands().iter().filter(|command| !command.flags.contains(CommandFlags::ADMIN))
    {
        let requests = fixture.find_valid_requests(command, &mut rng);
        assert!(!requests.is_empty(), "add an example of {}", command.name);
        for request in &requests[..if command.key_specs.is_empty() { 1 } else { requests.len() }] {
            if command.key_specs.is_empty() {
                fixture.assert_key_rules_enforced(request);
            }
            for index in (0..request.len()).filter(|&index| request[index].starts_with("mine:")) {
                let mut forbidden_request = request.clone();
                forbidden_request[index] = request[index].replace("mine:", "their:");
                fixture.assert_key_rules_enforced(&forbidden_request);
            }
        }
    }
}

#[test]
fn only_no_auth_commands_run_before_authentication() {
    let (admin_client, mut rng) =
        (TestClient::with_settings(&[("requirepass", "s3cret")]), Rng::with_seed(1));
    for command in table::get_all_commands().iter().filter(|command| !command.has_subcommands) {
        for _ in 0..10 {
            let (mut client, request) =
                (TestClient::connect_to(&admin_client.server), generate_random_request(command, &mut rng));
            let reply = client.run_command(&request);
            let is_exempt = ["auth", "hello", "quit", "reset"].contains(&command.name);
            assert!(is_exempt || reply.ends_with("NOAUTH Authentication required."), "{request:?}: {reply}");
            assert!(!client.session.is_authenticated(), "{request:?}");
        }
    }
}
