//! The settings table. Each entry defines a field of [`Config`], a flag, an environment variable, a directive,
//! a CONFIG parameter and a row in docs/configuration.md.

use std::path::PathBuf;
use std::sync::LazyLock;

use super::event_classes::EventClasses;
use super::format::{
    AddressListFormat, BooleanFormat, ChannelDefaultFormat, DiskSizeFormat, FromStrFormat, IntegerFormat,
    MemoryLimitFormat, OctalModeFormat, OptionalNameFormat, OptionalPathFormat, OptionalUrlFormat,
    PasswordFormat, PositiveIntegerFormat, SecretLinesFormat, SettingFormat, StringListFormat,
    ThreadCountFormat,
};
use super::types::{BindAddress, ClientAuthMode, LogFormat, LogLevel, OriginUrl, SecretString, TlsVersions};
use crate::codec::CompressionMode;
use crate::store::EvictionPolicy;

pub struct SettingSpec {
    pub name: String,
    pub help: &'static str,
    pub default_value: &'static str,
    pub placeholder: &'static str,
    /// Whether CONFIG SET may change it.
    pub is_mutable: bool,
    /// Whether it accepts several space-separated values.
    pub(super) is_list: bool,
    pub(super) is_secret: bool,
    pub(super) set_value: fn(&mut Config, &str) -> Result<(), String>,
    pub(super) format_value: fn(&Config) -> String,
}

impl SettingSpec {
    pub fn find_by_name(name: &str) -> Option<&'static Self> {
        let alias = SETTING_ALIASES.iter().find(|(alias, _)| alias.eq_ignore_ascii_case(name));
        let name = alias.map_or(name, |(_, canonical_name)| canonical_name);
        SETTINGS.iter().find(|setting| setting.name.eq_ignore_ascii_case(name))
    }

    pub fn format_env_variable_name(&self) -> String {
        format!("LARDER_{}", self.name.to_uppercase().replace('-', "_"))
    }
}

/// Pairs of a Redis name and the setting that it is an alias for.
pub(super) const SETTING_ALIASES: [(&str, &str); 3] =
    [("io-threads", "threads"), ("lua-time-limit", "busy-reply-threshold"), ("cluster-enabled", "cluster")];

const MUTABLE: bool = true;
const IMMUTABLE: bool = false;

macro_rules! settings {
    ($($(#[doc = $help:literal])+ $field:ident: $type:ty = $default:literal, $format:ty, $mutability:ident;)+) => {
        #[derive(Clone, Debug)]
        pub struct Config {
            $($(#[doc = $help])+ pub $field: $type,)+
        }

        impl Default for Config {
            fn default() -> Self {
                Self { $($field: <$format as SettingFormat<$type>>::parse_value($default).expect("a valid default"),)+ }
            }
        }

        pub static SETTINGS: LazyLock<Vec<SettingSpec>> = LazyLock::new(|| vec![$(SettingSpec {
            name: stringify!($field).replace('_', "-"),
            help: concat!($($help),+).trim_start(),
            default_value: $default,
            placeholder: <$format as SettingFormat<$type>>::PLACEHOLDER,
            is_mutable: $mutability,
            is_list: <$format as SettingFormat<$type>>::IS_LIST,
            is_secret: <$format as SettingFormat<$type>>::IS_SECRET,
            set_value: |config, text| <$format as SettingFormat<$type>>::update_value(&mut config.$field, text),
            format_value: |config| <$format as SettingFormat<$type>>::format_value(&config.$field),
        },)+]);
    };
}

settings! {
    /// The TCP port; 0 disables plain TCP.
    port: u16 = "6379", IntegerFormat, IMMUTABLE;
    /// The addresses to listen on. `*` is all IPv4 addresses and `::*` all IPv6 addresses; a leading `-`
    /// marks an address as optional, so the server starts even if it is unavailable.
    bind: Vec<BindAddress> = "127.0.0.1", AddressListFormat, IMMUTABLE;
    /// The path of a Unix socket to listen on.
    unixsocket: Option<PathBuf> = "", OptionalPathFormat, IMMUTABLE;
    /// The Unix socket's permissions in octal, such as 770; with 0, the umask determines them.
    unixsocketperm: u32 = "0", OctalModeFormat, IMMUTABLE;
    /// The maximum number of connected clients.
    maxclients: usize = "10000", PositiveIntegerFormat, MUTABLE;
    /// The idle timeout of a client connection, in seconds; 0 disables it.
    timeout: u64 = "0", IntegerFormat, MUTABLE;
    /// The idle time in seconds before TCP keepalive probes start, for new connections; 0 disables them.
    tcp_keepalive: u64 = "300", IntegerFormat, MUTABLE;
    /// The number of worker threads; 0 is one per available core. `io-threads` is an alias.
    threads: usize = "0", ThreadCountFormat, IMMUTABLE;

    /// The limit on the whole process's resident memory, such as `256mb`; at least `16mb`. 0 is 75% of
    /// the cgroup's memory limit, or else 25% of physical memory.
    maxmemory: usize = "0", MemoryLimitFormat, MUTABLE;
    /// Which keys a full cache may evict: those with a TTL except locks, and strings that were written whole
    /// (`volatile-and-strings`); any (`allkeys-lru`); those with a TTL (`volatile-lru`); or none
    /// (`noeviction`). Redis's other `allkeys-*` and `volatile-*` names mean the same as these.
    maxmemory_policy: EvictionPolicy = "volatile-and-strings", FromStrFormat, MUTABLE;
    /// How values are compressed in memory: `auto`, `zstd`, `snappy`, `gzip` or `none`.
    compression: CompressionMode = "auto", FromStrFormat, MUTABLE;
    /// The most entries in one of the batches that approximate trimming of a stream removes whole; 0 is no limit.
    stream_node_max_entries: usize = "100", IntegerFormat, MUTABLE;
    /// The number of seconds for which a stream keeps an idempotent ID, unless XCFGSET sets it.
    stream_idmp_duration: usize = "100", PositiveIntegerFormat, MUTABLE;
    /// The number of idempotent IDs that a stream keeps for each producer, unless XCFGSET sets it.
    stream_idmp_maxsize: usize = "100", PositiveIntegerFormat, MUTABLE;
    /// The snapshot directory. A clean shutdown writes a snapshot there, and the next startup loads it.
    dir: Option<PathBuf> = "", OptionalPathFormat, IMMUTABLE;
    /// A snapshot from SAVE or BGSAVE to load at startup.
    restore: Option<PathBuf> = "", OptionalPathFormat, IMMUTABLE;
    /// A directory on an SSD for the disk tier, which stores cold values instead of evicting them.
    disk_path: Option<PathBuf> = "", OptionalPathFormat, IMMUTABLE;
    /// The capacity of the disk tier, such as `100gb`; from `16mb` to `4096gb`.
    disk_size: usize = "0", DiskSizeFormat, IMMUTABLE;
    /// Whether to move every value to disk before each access. It is slow, and meant for testing.
    disk_eager: bool = "no", BooleanFormat, IMMUTABLE;

    /// The password of the default user.
    requirepass: Option<SecretString> = "", PasswordFormat, MUTABLE;
    /// A file that contains the default user's password, which keeps it out of the process list.
    requirepass_file: Option<PathBuf> = "", OptionalPathFormat, IMMUTABLE;
    /// Whether to reject clients from other hosts while the default user needs no password.
    protected_mode: bool = "yes", BooleanFormat, MUTABLE;
    /// The ACL file, with one `user NAME RULES...` entry per line.
    aclfile: Option<PathBuf> = "", OptionalPathFormat, IMMUTABLE;
    /// A user's name and ACL rules, as an alternative to `aclfile`. Repeat it for each user.
    user: Vec<SecretString> = "", SecretLinesFormat, IMMUTABLE;
    /// The channels that a new user starts with: `resetchannels` (none) or `allchannels`.
    acl_pubsub_default: bool = "resetchannels", ChannelDefaultFormat, MUTABLE;
    /// The maximum number of entries in ACL LOG.
    acllog_max_len: usize = "128", IntegerFormat, MUTABLE;

    /// The TLS port; 0 disables TLS.
    tls_port: u16 = "0", IntegerFormat, IMMUTABLE;
    /// The server's certificate chain, as PEM. It is reloaded when the file changes.
    tls_cert_file: Option<PathBuf> = "", OptionalPathFormat, MUTABLE;
    /// The server's private key, as PEM.
    tls_key_file: Option<PathBuf> = "", OptionalPathFormat, MUTABLE;
    /// The certificate chain for outgoing connections to other nodes and to etcd, as PEM. The default is
    /// `tls-cert-file`.
    tls_client_cert_file: Option<PathBuf> = "", OptionalPathFormat, IMMUTABLE;
    /// The private key of `tls-client-cert-file`, as PEM.
    tls_client_key_file: Option<PathBuf> = "", OptionalPathFormat, IMMUTABLE;
    /// The CA certificates that verify client certificates, as PEM.
    tls_ca_cert_file: Option<PathBuf> = "", OptionalPathFormat, MUTABLE;
    /// Whether clients must present a certificate: `yes`, `no`, `optional`, or `auto`, which is `yes` when
    /// `tls-ca-cert-file` is set.
    tls_auth_clients: ClientAuthMode = "auto", FromStrFormat, MUTABLE;
    /// The enabled TLS versions.
    tls_protocols: TlsVersions = "TLSv1.2 TLSv1.3", FromStrFormat, MUTABLE;

    /// The port for REST, read-through pages, metrics and the dashboard; 0 disables HTTP.
    http_port: u16 = "0", IntegerFormat, IMMUTABLE;
    /// Whether `http-port` uses HTTPS when `tls-port` is set, with the same certificates.
    http_tls: bool = "yes", BooleanFormat, IMMUTABLE;
    /// The dotted host names allowed in the HTTP Host header while no password is set; `*` allows any.
    http_hosts: Vec<String> = "", StringListFormat, IMMUTABLE;
    /// The origin server that `/pages/` fetches from, such as `http://app:8000`.
    origin: Option<OriginUrl> = "", OptionalUrlFormat, IMMUTABLE;
    /// The TTL in seconds of a page whose headers specify none; with 0, such pages are not cached.
    origin_ttl: u64 = "60", IntegerFormat, MUTABLE;
    /// The timeout for the origin server, in seconds.
    origin_timeout: u64 = "10", PositiveIntegerFormat, MUTABLE;

    /// Whether to enable the Redis Cluster protocol. Without `cluster-etcd`, this node owns all slots.
    cluster: bool = "no", BooleanFormat, IMMUTABLE;
    /// The URLs of etcd's members. Nodes with the same etcd and `cluster-name` form a cluster.
    cluster_etcd: Vec<String> = "", StringListFormat, IMMUTABLE;
    /// The username for etcd authentication.
    cluster_etcd_user: Option<String> = "", OptionalNameFormat, IMMUTABLE;
    /// The password of `cluster-etcd-user`.
    cluster_etcd_password: Option<SecretString> = "", PasswordFormat, IMMUTABLE;
    /// The cluster's name, which separates clusters that share an etcd.
    cluster_name: Option<String> = "larder", OptionalNameFormat, IMMUTABLE;
    /// The number of replicas per primary. Set the same value on every node.
    cluster_replicas: usize = "0", IntegerFormat, IMMUTABLE;
    /// The shared secret with which nodes authenticate each other. It is required unless `bind` is only loopback.
    cluster_secret: Option<SecretString> = "", PasswordFormat, IMMUTABLE;
    /// The port for connections between nodes; 0 selects a free port.
    cluster_port: u16 = "0", IntegerFormat, IMMUTABLE;
    /// The address or host name announced to clients for this node.
    cluster_announce_ip: Option<String> = "", OptionalNameFormat, IMMUTABLE;
    /// The port announced to clients; 0 is the port that the node listens on.
    cluster_announce_port: u16 = "0", IntegerFormat, IMMUTABLE;
    /// The address or host name announced to other nodes.
    cluster_announce_bus_ip: Option<String> = "", OptionalNameFormat, IMMUTABLE;
    /// The port announced to other nodes; 0 is `cluster-port`.
    cluster_announce_bus_port: u16 = "0", IntegerFormat, IMMUTABLE;
    /// The machine that this node runs on, by default its host name. Replicas prefer another machine than
    /// their primary's.
    cluster_machine: Option<String> = "", OptionalNameFormat, IMMUTABLE;
    /// Whether to use TLS between nodes, and to announce `tls-port` to clients.
    tls_cluster: bool = "no", BooleanFormat, IMMUTABLE;
    /// The CA certificates that verify the certificates of the nodes and of etcd, as PEM.
    cluster_ca_file: Option<PathBuf> = "", OptionalPathFormat, IMMUTABLE;

    /// The keyspace notification classes to publish, as Redis's letters, such as `Ex`.
    notify_keyspace_events: EventClasses = "", FromStrFormat, MUTABLE;
    /// Milliseconds after which a script that has not written is stopped with an error.
    script_timeout: usize = "5000", PositiveIntegerFormat, MUTABLE;
    /// Milliseconds that a script may run before other clients get `BUSY`; 0 makes them wait instead. Also
    /// named `lua-time-limit`.
    busy_reply_threshold: u64 = "5000", IntegerFormat, MUTABLE;
    /// The maximum number of keys that CLIENT TRACKING tracks; with 0, only the limit of 1/16 of `maxmemory`
    /// applies.
    tracking_table_max_keys: usize = "1000000", IntegerFormat, MUTABLE;
    /// The minimum duration in microseconds of a command in the slow log; a negative value disables the log.
    slowlog_log_slower_than: i64 = "10000", IntegerFormat, MUTABLE;
    /// The maximum number of entries in the slow log.
    slowlog_max_len: usize = "128", IntegerFormat, MUTABLE;
    /// The log level: `debug`, `verbose`, `notice`, `warning` or `nothing`.
    loglevel: LogLevel = "notice", FromStrFormat, MUTABLE;
    /// The format of the log, which is written to standard error: `text` or `json`.
    log_format: LogFormat = "text", FromStrFormat, IMMUTABLE;
}
