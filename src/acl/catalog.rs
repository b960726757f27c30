//! The commands and categories that rules can name.

/// A command (`get`, `config`) or a subcommand (`config|get`), identified by its index in the catalog.
pub struct CommandCatalogEntry {
    /// In lower case.
    pub name: String,
    pub categories: Vec<&'static str>,
}

pub struct CommandCatalog(pub Vec<CommandCatalogEntry>);

/// Redis and Valkey commands that this server does not implement. Rules may name them, with no effect. Any other
/// unknown name is rejected, so that a mistyped `-flushall` is not silently ignored.
const UNSUPPORTED_COMMANDS: &str = "\
    bgrewriteaof debug dump failover migrate psync replconf replicaof restore restore-asking slaveof sync \
    waitaof pfdebug pfselftest arcount ardel ardelrange arget argetrange argrep arinfo arinsert \
    arlastitems arlen armget armset arnext arop arring arscan arseek arset phdel phget phgetall phmget \
    phmset phpathcount phpathdel phpathexists phpathscan phprefixes phscan phset vadd vcard vdim vemb \
    vgetattr vinfo vismember vlinks vrandmember vrange vrem vsetattr vsim backup bitconvert \
    bitrangeintarray bitroarop bless blmovem bzmove clusterscan commandlog delifeq gcra gcrasetvalue \
    himport hotkeys lmovem saddex sdiffcard sexpire sexpireat sexpiretime sflush spersist spexpire \
    spexpireat spexpiretime spttl sttl sunioncard trimslots zmove zmovemember acl|delrole acl|digest \
    acl|getrole acl|roles acl|setrole client|capa client|import-source config|info script|debug \
    script|show module|load module|loadex module|unload cluster|addslots cluster|addslotsrange \
    cluster|bumpepoch cluster|cancelslotmigrations cluster|count-failure-reports cluster|delslots \
    cluster|delslotsrange cluster|failover cluster|flushslot cluster|flushslots cluster|forget \
    cluster|getslotmigrations cluster|links cluster|meet cluster|migrateslots cluster|migration \
    cluster|replicate cluster|reset cluster|saveconfig cluster|set-config-epoch cluster|setslot \
    cluster|slot-stats cluster|syncslots";

/// The command name prefixes of the modules that are bundled with Redis 8.
const MODULE_PREFIXES: [&str; 11] =
    ["bf.", "cf.", "cms.", "ft.", "_ft.", "json.", "search.", "tdigest.", "timeseries.", "topk.", "ts."];

/// Categories that Redis 8, its modules and Valkey 9 add. They contain no command of this server.
const NEWER_CATEGORIES: &str =
    "array pathhash ratelimit bloom cms cuckoo json search tdigest timeseries topk";

impl CommandCatalog {
    /// All categories of Redis 7.4, including those that contain no command of this server.
    pub const CATEGORIES: [&str; 21] = [
        "keyspace",
        "read",
        "write",
        "set",
        "sortedset",
        "list",
        "hash",
        "string",
        "bitmap",
        "hyperloglog",
        "geo",
        "stream",
        "pubsub",
        "admin",
        "fast",
        "slow",
        "blocking",
        "dangerous",
        "connection",
        "transaction",
        "scripting",
    ];

    /// Returns the indexes of the commands in the category `name`, or `None` if it is unknown.
    pub fn find_category_indexes(&self, name: &str) -> Option<Vec<usize>> {
        let is_known = Self::CATEGORIES.contains(&name)
            || NEWER_CATEGORIES.split(' ').any(|category_name| category_name == name);
        is_known.then(|| self.filter_indexes(|entry| entry.categories.contains(&name)))
    }

    /// Returns the indexes of the command `name` and its subcommands, or `None` if it is unknown.
    pub(super) fn find_command_indexes(&self, name: &str) -> Option<Vec<usize>> {
        let indexes =
            self.filter_indexes(|entry| entry.name == name || get_parent_command(&entry.name) == name);
        (!indexes.is_empty() || self.is_unsupported(name)).then_some(indexes)
    }

    fn is_unsupported(&self, name: &str) -> bool {
        // If the parent command exists here, a rule for an unlisted subcommand could be meant to deny it.
        let has_parent = self.0.iter().any(|entry| entry.name == get_parent_command(name));
        UNSUPPORTED_COMMANDS.split(' ').any(|unsupported_name| {
            unsupported_name == name || (unsupported_name == get_parent_command(name) && !has_parent)
        }) || MODULE_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
    }

    fn filter_indexes(&self, predicate: impl Fn(&CommandCatalogEntry) -> bool) -> Vec<usize> {
        (0..self.0.len()).filter(|&index| predicate(&self.0[index])).collect()
    }
}

/// Returns `config` for both `config` and `config|get`.
pub(super) fn get_parent_command(name: &str) -> &str {
    name.split_once('|').map_or(name, |(parent, _)| parent)
}
