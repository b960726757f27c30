//! The Redis and Valkey directives that are not settings here. Each is either ignored or has a fixed value.
//!
//! The file, the flags, the environment variables and CONFIG SET all use these lists.

/// A directive with only one supported value. Any other value requests security, durability or behaviour that
/// this server does not provide, and is rejected with `hint`.
pub(super) struct FixedDirective {
    pub name: &'static str,
    pub value: &'static str,
    pub hint: &'static str,
}

const SAVE_HINT: &str = "Larder takes no periodic snapshots; use `save \"\"`, with `dir` to keep the cache across \
                    clean restarts";
const APPEND_ONLY_HINT: &str = "Larder keeps no append-only file, so a crash loses the cache; use `appendonly no`, \
                           with `dir` to keep the cache across clean restarts";
const REPLICATION_HINT: &str = "Larder replicates within a cluster; remove it, and see `cluster-replicas`";
const CIPHERS_HINT: &str =
    "Larder offers a fixed set of modern ciphers; remove it, or use `tls-protocols TLSv1.3`";
const ENCRYPTED_KEY_HINT: &str = "Larder reads only unencrypted keys; decrypt it with `openssl pkey`";
const ALTERNATE_CERTIFICATE_HINT: &str = "Larder serves one certificate, that of `tls-cert-file`; remove it";

const fn define_fixed_directive(
    name: &'static str,
    value: &'static str,
    hint: &'static str,
) -> FixedDirective {
    FixedDirective { name, value, hint }
}

/// CONFIG GET also returns these, because clients and tools read them.
pub(super) const FIXED_DIRECTIVES: &[FixedDirective] = &[
    define_fixed_directive("save", "", SAVE_HINT),
    define_fixed_directive("appendonly", "no", APPEND_ONLY_HINT),
    define_fixed_directive("databases", "16", "Larder always has 16 databases; remove it"),
    define_fixed_directive("replicaof", "", REPLICATION_HINT),
    define_fixed_directive("slaveof", "", REPLICATION_HINT),
    define_fixed_directive("replica-read-only", "yes", REPLICATION_HINT),
    define_fixed_directive("slave-read-only", "yes", REPLICATION_HINT),
    define_fixed_directive("min-replicas-to-write", "0", REPLICATION_HINT),
    define_fixed_directive("min-slaves-to-write", "0", REPLICATION_HINT),
    define_fixed_directive(
        "rename-command",
        "",
        "deny the command with an ACL rule, as in `user default ... -flushall`",
    ),
    define_fixed_directive("loadmodule", "", "Larder has no modules; remove it"),
    define_fixed_directive(
        "unixsocketgroup",
        "",
        "remove it, and put the socket in a setgid directory of that group",
    ),
    define_fixed_directive("tls-ciphers", "", CIPHERS_HINT),
    define_fixed_directive("tls-ciphersuites", "", CIPHERS_HINT),
    define_fixed_directive(
        "tls-ca-cert-dir",
        "",
        "concatenate the CA certificates into one file, and set `tls-ca-cert-file`",
    ),
    define_fixed_directive("tls-key-file-pass", "", ENCRYPTED_KEY_HINT),
    define_fixed_directive("tls-client-key-file-pass", "", ENCRYPTED_KEY_HINT),
    define_fixed_directive("tls-alt-cert-file", "", ALTERNATE_CERTIFICATE_HINT),
    define_fixed_directive("tls-alt-key-file", "", ALTERNATE_CERTIFICATE_HINT),
    define_fixed_directive("tls-alt-key-file-pass", "", ALTERNATE_CERTIFICATE_HINT),
    define_fixed_directive("tls-groups", "", "Larder offers a fixed set of key exchange groups; remove it"),
    define_fixed_directive(
        "tls-expected-peer-name",
        "",
        "Larder verifies a peer by its address and `cluster-secret`; remove it",
    ),
    define_fixed_directive(
        "tls-auth-clients-user",
        "off",
        "clients log in with AUTH, not by their certificate; remove it",
    ),
    define_fixed_directive("cluster-databases", "1", "a cluster has only database 0; remove it"),
    define_fixed_directive("client-default-resp", "2", "clients select RESP3 with HELLO 3; remove it"),
    define_fixed_directive(
        "preload-file",
        "",
        "Larder does not read RDB or AOF files; use `restore` for a Larder snapshot",
    ),
    define_fixed_directive("role", "", "Larder has no ACL roles; add the role's rules to each user"),
    define_fixed_directive("gopher-enabled", "no", "Larder does not implement Gopher; remove it"),
    define_fixed_directive("rdma-port", "0", "Larder does not implement RDMA; remove it"),
];

/// Directives that tune features that Larder does not have. A trailing `*` matches any suffix.
const IGNORED_DIRECTIVES: &[&str] = &[
    // Encodings.
    "hash-max-* list-max-* list-compress-depth set-max-* zset-max-* hll-sparse-max-bytes array-*",
    "stream-node-max-bytes",
    "hash-min-template-* hash-rdb-* bitmap-default-* shareobjects* vm-* really-use-vm",
    // Eviction, expiry and the allocator.
    "maxmemory-samples maxmemory-eviction-tenacity lfu-* lazyfree-* active-* activedefrag activerehashing",
    "hz dynamic-hz jemalloc-bg-thread disable-thp oom-score-adj* key-memory-histograms hash-seed",
    "lazyexpire-*",
    // Buffers, which all count against `maxmemory` here.
    "maxmemory-clients client-output-buffer-limit client-query-buffer-limit proto-max-bulk-len",
    "maxmemory-scripts maxmemory-eval-scripts",
    // Redis's files.
    "dbfilename rdb* stop-writes-on-bgsave-error sanitize-dump-payload aof* auto-aof-* appendfilename",
    "appenddirname appendfsync no-appendfsync-on-rewrite key-load-delay shutdown-*",
    "backupdirname backup-* bio-aof-* forkless-* loading-process-* config-rewrite-*",
    // Redis's replication and cluster.
    "repl-* replica-* slave-* masterauth masteruser primaryauth primaryuser min-replicas-max-lag",
    "min-slaves-max-lag dual-channel-replication-enabled propagation-error-behavior slot-migration-*",
    "cluster-config-* cluster-node-* cluster-replica-* cluster-slave-* cluster-migration-* cluster-require-*",
    "cluster-allow-* cluster-link-* cluster-slot-* cluster-announce-human-* cluster-preferred-* cluster-blacklist-*",
    "availability-zone import-mode bind-source-addr tls-replication cluster-bus-port-protected-mode",
    "cluster-manual-failover-timeout cluster-compatibility-* cluster-message-* cluster-ping-interval",
    // In a cluster, `announce.rs` applies these.
    "cluster-announce-hostname cluster-announce-tls-port cluster-announce-client-*",
    // The process and its log.
    "daemonize supervised pidfile logfile syslog-* log-timestamp-format always-show-logo set-proc-title",
    "proc-title-template crash-* hide-user-data-from-log ignore-warnings locale-collate server-cpulist",
    "server_cpulist bio-cpulist bio_cpulist bgsave-cpulist bgsave_cpulist",
    "use-exit-on-panic watchdog-period debug-context req-res-logfile",
    // Networking.
    "tcp-backlog io-threads-* max-new-* lookahead prefetch-batch-max-size socket-mark-id mptcp",
    "tls-session-* tls-prefer-server-ciphers tls-dh-params-file tls-auto-reload-interval tls-groups-mode",
    "events-per-io-thread min-io-threads-* min-string-size-* glueoutputbuf rdma-* priority-* maxclients-reserved",
    // Commands and monitors.
    "enable-debug-command enable-module-command enable-protected-configs extended-redis-compatibility",
    "latency-* commandlog-* slowlog-entry-* vset-*",
    "lua-replicate-commands lua-enable-* enable-script-debug enable-debug-assert hotkeys-* off-cpu-tracking",
    // The modules that are bundled with Redis 8.
    "search-* ts-* bf-* cf-*",
];

pub(super) const SECRET_DIRECTIVES: [&str; 5] =
    ["masterauth", "primaryauth", "tls-key-file-pass", "tls-client-key-file-pass", "tls-alt-key-file-pass"];

pub(super) enum UnsupportedDirective {
    FixedValue(&'static FixedDirective),
    Ignored,
}

impl UnsupportedDirective {
    /// Classifies the lowercase directive `name`, or returns `None` if it is unknown.
    pub fn from_name(name: &str) -> Option<Self> {
        if let Some(fixed_directive) =
            FIXED_DIRECTIVES.iter().find(|fixed_directive| fixed_directive.name == name)
        {
            return Some(Self::FixedValue(fixed_directive));
        }
        let is_valid_name = name.len() <= 64
            && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte));
        let matches_name =
            |entry: &str| entry.strip_suffix('*').map_or(entry == name, |prefix| name.starts_with(prefix));
        let is_listed =
            is_valid_name && IGNORED_DIRECTIVES.iter().flat_map(|line| line.split(' ')).any(matches_name);
        is_listed.then_some(Self::Ignored)
    }
}

impl FixedDirective {
    /// Returns true if `value` is the supported one, false if it can be ignored, and otherwise the hint as an error.
    pub fn check_value(&self, value: &str) -> Result<bool, String> {
        let is_ignorable = self.name == "databases"
            && value.parse().is_ok_and(|database_count: u8| (1..16).contains(&database_count));
        // The list form of a compose file's `command` does not strip quotes.
        let value = value.trim_matches(['"', '\'']);
        let is_supported = value.eq_ignore_ascii_case(self.value)
            || (matches!(self.name, "replicaof" | "slaveof") && value.eq_ignore_ascii_case("no one"));
        if is_supported || is_ignorable { Ok(is_supported) } else { Err(self.hint.into()) }
    }
}
