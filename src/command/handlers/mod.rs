//! Command handlers, one module per command group. A new command needs a `define_command` entry in its group,
//! a handler function and a test.

mod acl;
mod bitmap;
mod bounded_counter;
mod client;
mod cluster;
mod collection;
mod command_info;
mod config;
mod connection;
mod counter;
mod database;
mod diagnostics;
mod expiry;
mod functions;
mod geo;
mod hash;
mod hyperloglog;
mod key;
mod latency;
mod lcs;
mod lease;
mod list;
mod memory;
mod object;
mod persistence;
mod pubsub;
mod replication;
mod scan;
mod scripting;
mod server;
mod set;
mod sort;
mod sorted_set;
mod stream;
mod string;
mod tracking;
mod transaction;

pub use scan::delete_matching_keys;

use super::spec::CommandGroup;

pub(super) fn build_command_groups() -> Vec<CommandGroup> {
    vec![
        string::build_command_group(),
        string::condition::build_command_group(),
        counter::build_command_group(),
        lease::build_command_group(),
        lcs::build_command_group(),
        bitmap::build_command_group(),
        hyperloglog::build_command_group(),
        hash::build_command_group(),
        hash::expiry::build_command_group(),
        hash::compound::build_command_group(),
        list::build_command_group(),
        list::pop::build_command_group(),
        set::build_command_group(),
        set::set_operations::build_command_group(),
        sorted_set::build_command_group(),
        sorted_set::range::build_command_group(),
        sorted_set::pop::build_command_group(),
        sorted_set::set_operations::build_command_group(),
        geo::build_command_group(),
        stream::build_command_group(),
        sort::build_command_group(),
        key::build_command_group(),
        expiry::build_command_group(),
        scan::build_command_group(),
        object::build_command_group(),
        database::build_command_group(),
        pubsub::build_command_group(),
        tracking::build_command_group(),
        transaction::build_command_group(),
        scripting::build_command_group(),
        functions::build_command_group(),
        connection::build_command_group(),
        client::build_command_group(),
        config::build_command_group(),
        acl::build_command_group(),
        server::build_command_group(),
        persistence::build_command_group(),
        diagnostics::build_command_group(),
        latency::build_command_group(),
        memory::build_command_group(),
        command_info::build_command_group(),
        replication::build_command_group(),
        cluster::build_command_group(),
    ]
}

/// Imports that most handler modules use.
mod prelude {
    pub use crate::command::context::{CommandContext, write_string};
    pub use crate::command::error::{CommandError, CommandResult, truncate_for_message};
    pub use crate::command::key_spec::keys::*;
    pub use crate::command::key_spec::{KeySpec, KeyUsage};
    pub use crate::command::parse::{self, OptionKeyword, OptionParser};
    pub use crate::command::spec::flags::*;
    pub use crate::command::spec::tips::*;
    pub use crate::command::spec::{CommandGroup, define_command};
    pub use crate::config::EventClasses;
    pub use crate::store::HashedKey;
}
