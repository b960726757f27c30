//! The authorization stage: checks the commands, keys and channels of a request against the user's ACL rules.

use super::{AclMode, Dispatcher, Request, RequestOrigin};
use crate::acl::{
    AclDenial, AclRequest, ChannelTarget, CommandCatalog, CommandCatalogEntry, DenialReason, KeyPermissions,
};
use crate::clients::ConnectedClient;
use crate::command::client_info::format_session_info;
use crate::command::error::{CommandError, CommandResult, truncate_for_message};
use crate::command::session::ClientSession;
use crate::command::spec::{CommandFlags, CommandSpec};
use crate::command::table;
use crate::notify::{KeyEventDispatcher, SubscriptionType};
use crate::resp::Args;

/// Returns the command table as the ACL module needs it, indexed by command id.
pub(in crate::command) fn build_acl_catalog() -> CommandCatalog {
    let to_entry = |command: &CommandSpec| CommandCatalogEntry {
        name: command.name.into(),
        categories: command.get_acl_categories(),
    };
    CommandCatalog(table::get_all_commands().iter().map(to_entry).collect())
}

#[inline(always)]
pub(super) fn authorize_request(dispatcher: &mut Dispatcher, request: &Request) -> CommandResult {
    if dispatcher.session.user().is_unrestricted() || request.origin == RequestOrigin::Http(AclMode::Bypass) {
        return Ok(());
    }
    check_permissions(dispatcher.session, request.command, request.args, dispatcher.is_nested)
}

/// Checks a request of a restricted or unauthenticated user, and records a denial in the ACL log.
#[inline(never)]
fn check_permissions(
    session: &mut ClientSession,
    command: &CommandSpec,
    args: Args,
    is_nested: bool,
) -> CommandResult {
    if !session.is_authenticated() {
        // The default user's password may have been removed since the client connected.
        session.set_user(session.server.users.get_initial_user());
    }
    if command.flags.contains(CommandFlags::NO_AUTH) {
        return Ok(());
    }
    if !session.is_authenticated() {
        return Err(CommandError::NoAuth);
    }
    let Err(denial) = session.user().rules().check_request(&build_acl_request(command, args)) else {
        return Ok(());
    };
    let (reason, denied_name, message) = match denial {
        DenialReason::Command => {
            ("command", command.name.as_bytes(), format_denial(session.user().name(), command, denial))
        }
        DenialReason::Key(key) => ("key", key, "No permissions to access a key".into()),
        DenialReason::Channel(channel) => ("channel", channel, "No permissions to access a channel".into()),
    };
    let log_context = if session.is_in_script {
        "lua"
    } else if is_nested || session.is_queueing() {
        "multi"
    } else {
        "toplevel"
    };
    record_denial(session, AclDenial::new(reason, log_context, denied_name, session.user().name()));
    Err(if session.is_in_script {
        CommandError::other(format!("ACL failure in script: {message}"))
    } else {
        CommandError::NoPermission(message.into())
    })
}

pub(in crate::command) fn record_denial(session: &ClientSession, denial: AclDenial) {
    let server = &session.server;
    let client_info = format_session_info(session);
    let now_ms = server.store.clock.get_time_ms();
    let max_entries = server.get_config().acllog_max_len;
    server.acl_log.lock().record_denial(denial, client_info.into(), now_ms, max_entries);
}

/// Returns true if the user of `client` was deleted, or has lost access to one of its subscriptions or tracked prefixes.
pub(in crate::command) fn is_access_revoked(events: &KeyEventDispatcher, client: &ConnectedClient) -> bool {
    let Some(user) = client.get_user() else { return false };
    let is_denied = |request: AclRequest| user.rules().check_request(&request).is_err();
    let has_denied_subscription = |subscription_type| {
        let subscription_names = client.list_subscriptions(subscription_type);
        let to_target = |name| {
            if subscription_type == SubscriptionType::Pattern {
                ChannelTarget::Pattern(name)
            } else {
                ChannelTarget::Name(name)
            }
        };
        subscription_names
            .iter()
            .any(|name| is_denied(AclRequest { channels: vec![to_target(name)], ..AclRequest::default() }))
    };
    let is_prefix_denied = |prefix| {
        is_denied(AclRequest { key_prefixes: vec![(prefix, KeyPermissions::READ)], ..AclRequest::default() })
    };
    let tracker = events.tracking.find_tracker(client.id);
    user.is_removed()
        || SubscriptionType::ALL.into_iter().any(has_denied_subscription)
        || tracker
            .iter()
            .flat_map(|tracker| &tracker.options.prefixes)
            .map(|prefix| &**prefix)
            .any(is_prefix_denied)
}

pub(in crate::command) fn format_denial(
    username: &[u8],
    command: &CommandSpec,
    denial: DenialReason,
) -> String {
    let action = match denial {
        DenialReason::Command => format!("run the '{}' command", command.name),
        DenialReason::Key(key) => format!("access the '{}' key", truncate_for_message(key)),
        DenialReason::Channel(channel) => format!("access the '{}' channel", truncate_for_message(channel)),
    };
    format!("User {} has no permissions to {action}", truncate_for_message(username))
}

/// Returns the command, keys and channels that a request needs permission for.
pub(in crate::command) fn build_acl_request<'a>(command: &CommandSpec, args: Args<'a>) -> AclRequest<'a> {
    let mut request = AclRequest {
        command_index: (!command.flags.contains(CommandFlags::NO_AUTH)).then_some(command.id),
        first_argument: args.get(1).unwrap_or_default(),
        keys: command
            .iter_key_indexes(args)
            .map(|(index, spec)| (args.get_argument(index), spec.get_usage(args).get_permissions()))
            .collect(),
        ..AclRequest::default()
    };
    if let Some(add_acl_resources) = command.add_acl_resources {
        add_acl_resources(args, &mut request);
    }
    // A command that accesses the store without key arguments can reach every key.
    if command.key_specs.is_empty() && !command.flags.contains(CommandFlags::FILTERS_KEYS) {
        if command.flags.contains(CommandFlags::WRITE) {
            request.key_prefixes.push((b"", KeyPermissions::WRITE));
        } else if command.flags.contains(CommandFlags::READ) {
            request.key_prefixes.push((b"", KeyPermissions::READ));
        }
    }
    request
}

#[cfg(test)]
mod exhaustive_tests;
#[cfg(test)]
mod tests;
