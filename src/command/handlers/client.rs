//! CLIENT subcommands that name, list, pause and close connections.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use super::prelude::*;
use crate::clients::{ClientFlags, ConnectedClient, PeerAddress};
use crate::command::client_info::{append_client_info, compute_elapsed_seconds, format_session_info};
use crate::command::instrumentation::PauseMode;
use crate::command::session::ReplyMode;
use crate::command::spec::define_container;
use crate::notify::WakeReason;
use crate::util::number::parse_integer;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_container("client", "Manages client connections.").with_flags(KEEPS_CACHING_OVERRIDE | ANY_STATE),
        define_command("client|id", 2, NO_SCRIPT, NO_KEYS, handle_client_id, "Returns the connection's id."),
        define_command("client|setname name", 3, NO_SCRIPT, NO_KEYS, handle_client_setname, "Sets the connection's name.")
            .with_tips(&[ALL_NODES, ALL_SUCCEEDED]),
        define_command("client|getname", 2, NO_SCRIPT, NO_KEYS, handle_client_getname, "Returns the connection's name."),
        define_command("client|setinfo <LIB-NAME name | LIB-VER version>", 4, NO_SCRIPT, NO_KEYS, handle_client_setinfo, "Sets the client library's name or version.")
            .with_tips(&[ALL_NODES, ALL_SUCCEEDED]),
        define_command("client|reply <ON | OFF | SKIP>", 3, NO_SCRIPT, NO_KEYS, handle_client_reply, "Turns the connection's replies off or on."),
        define_command("client|no-evict <ON | OFF>", 3, ADMIN, NO_KEYS, handle_client_no_evict, "Makes the connection the last to be closed for its buffers."),
        define_command("client|no-touch <ON | OFF>", 3, NO_SCRIPT, NO_KEYS, handle_client_no_touch, "Sets whether the connection's reads count as accesses for eviction and idle times."),
        define_command("client|info", 2, NO_SCRIPT, NO_KEYS, handle_client_info, "Describes the connection.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("client|list [TYPE <NORMAL | MASTER | REPLICA | PUBSUB>] [ID client-id:integer...]", -2, ADMIN, NO_KEYS, handle_client_list, "Describes all connections, or some.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("client|kill <ip-and-port | <[ID client-id:integer] | [TYPE <NORMAL | MASTER | SLAVE | REPLICA | PUBSUB>] | [USER username] | [ADDR ip-and-port] | [LADDR ip-and-port] | [SKIPME <YES | NO>] | [MAXAGE seconds]>...>", -3, ADMIN, NO_KEYS, handle_client_kill, "Closes connections."),
        define_command("client|unblock client-id:integer [TIMEOUT | ERROR]", -3, ADMIN, NO_KEYS, handle_client_unblock, "Unblocks a blocked client with a timeout reply or an error."),
        define_command("client|pause milliseconds [WRITE | ALL]", -3, ADMIN | EXCLUSIVE, NO_KEYS, handle_client_pause, "Suspends all commands, or only writes, until a timeout."),
        define_command("client|unpause", 2, ADMIN, NO_KEYS, handle_client_unpause, "Resumes the commands that CLIENT PAUSE suspended."),
    ];
    CommandGroup { name: "connection", acl_category: Some("connection"), commands }
}

fn handle_client_id(context: &mut CommandContext) -> CommandResult {
    context.reply.write_integer(context.session.client.id as i64);
    Ok(())
}

fn handle_client_setname(context: &mut CommandContext) -> CommandResult {
    *context.session.client.name.lock() = parse_client_name(&context.args[2])?;
    context.reply.write_ok();
    Ok(())
}

fn handle_client_getname(context: &mut CommandContext) -> CommandResult {
    context.reply.write_bulk_or_null(context.session.client.name.lock().as_deref());
    Ok(())
}

fn handle_client_setinfo(context: &mut CommandContext) -> CommandResult {
    let option_name = truncate_for_message(&context.args[2]);
    let mut library_info = context.session.client.library_info.lock();
    let field = match OptionKeyword::new(&context.args[2]).as_bytes() {
        b"LIB-NAME" => &mut library_info.get_or_insert_default().name,
        b"LIB-VER" => &mut library_info.get_or_insert_default().version,
        _ => return Err(CommandError::other(format!("Unrecognized option '{option_name}'"))),
    };
    *field = parse_client_attribute(&context.args[3], &option_name)?;
    context.reply.write_ok();
    Ok(())
}

/// Parses a client name. Returns `None` for an empty argument, which clears the name.
pub fn parse_client_name(argument: &[u8]) -> CommandResult<Option<Box<str>>> {
    Ok(Some(parse_client_attribute(argument, "Client names")?).filter(|name| !name.is_empty()))
}

/// Validates that `argument` is safe to print in CLIENT LIST. Errors refer to it as `attribute_name`.
fn parse_client_attribute(argument: &[u8], attribute_name: &str) -> CommandResult<Box<str>> {
    const MAX_ATTRIBUTE_BYTES: usize = 4096;
    if argument.len() > MAX_ATTRIBUTE_BYTES {
        return Err(CommandError::other(format!(
            "{attribute_name} cannot be longer than {MAX_ATTRIBUTE_BYTES} bytes."
        )));
    }
    if !argument.iter().all(u8::is_ascii_graphic) {
        return Err(CommandError::other(format!(
            "{attribute_name} cannot contain spaces, newlines or special characters."
        )));
    }
    Ok(String::from_utf8_lossy(argument).into())
}

/// Returns true if `argument` is ON, and false if it is OFF.
fn parse_on_off(argument: &[u8]) -> CommandResult<bool> {
    match OptionKeyword::new(argument).as_bytes() {
        b"ON" => Ok(true),
        b"OFF" => Ok(false),
        _ => Err(CommandError::Syntax),
    }
}

fn handle_client_no_touch(context: &mut CommandContext) -> CommandResult {
    context.session.touches_keys = !parse_on_off(&context.args[2])?;
    context.store.set_touches_keys(context.session.touches_keys);
    context.reply.write_ok();
    Ok(())
}

fn handle_client_reply(context: &mut CommandContext) -> CommandResult {
    if context.is_nested {
        return Err(CommandError::other("CLIENT REPLY is not allowed inside a transaction"));
    }
    context.session.reply_mode =
        match (OptionKeyword::new(&context.args[2]).as_bytes(), context.session.reply_mode) {
            (b"ON", _) => ReplyMode::On,
            (b"OFF", _) | (b"SKIP", ReplyMode::Off) => ReplyMode::Off,
            (b"SKIP", _) => ReplyMode::SkipNext,
            _ => return Err(CommandError::Syntax),
        };
    if context.session.reply_mode == ReplyMode::On {
        context.reply.write_ok();
    }
    Ok(())
}

fn handle_client_no_evict(context: &mut CommandContext) -> CommandResult {
    let is_no_evict = parse_on_off(&context.args[2])?;
    context.session.client.buffer_usage.is_no_evict.store(is_no_evict, Relaxed);
    context.reply.write_ok();
    Ok(())
}

fn handle_client_info(context: &mut CommandContext) -> CommandResult {
    context.reply.write_verbatim_string(b"txt", format_session_info(context.session) + "\n");
    Ok(())
}

fn handle_client_list(context: &mut CommandContext) -> CommandResult {
    context.session.publish_status();
    let registry = &context.server.events.clients;
    let mut clients = match (
        context.args.get(2).map(OptionKeyword::new).as_ref().map(OptionKeyword::as_bytes),
        context.args.len(),
    ) {
        (None, _) => registry.filter_clients(|_| true),
        (Some(b"TYPE"), 4) => registry.filter_clients(parse_type_filter(&context.args[3])?),
        (Some(b"ID"), 4..) => {
            let parse_client_id =
                |argument| parse_integer(argument).ok_or(CommandError::other("Invalid client ID"));
            let client_ids: Vec<i64> =
                context.args.skip(3).iter().map(parse_client_id).collect::<CommandResult<_>>()?;
            client_ids
                .into_iter()
                .filter_map(|parse_client_id| registry.get(parse_client_id as u64))
                .collect()
        }
        _ => return Err(CommandError::Syntax),
    };
    clients.sort_by_key(|client| client.id);
    clients.dedup_by_key(|client| client.id);
    let mut lines = String::new();
    for client in clients.iter().filter(|client| !client.is_killed()) {
        append_client_info(&mut lines, client, context.store.get_time_ms());
        lines.push('\n');
        // The text and its copy in the reply are in memory at the same time.
        if 2 * lines.len() > context.server.store.budget.get_client_buffer_hard_limit() {
            return Err(CommandError::ReplyTooLarge);
        }
    }
    context.reply.write_verbatim_string(b"txt", lines);
    Ok(())
}

type ClientFilter<'a> = Box<dyn Fn(&ConnectedClient) -> bool + 'a>;

fn parse_type_filter(argument: &[u8]) -> CommandResult<ClientFilter<'static>> {
    let is_subscribed =
        |client: &ConnectedClient| client.status.lock().flags.contains(ClientFlags::SUBSCRIBED);
    match OptionKeyword::new(argument).as_bytes() {
        b"NORMAL" => Ok(Box::new(move |client| !is_subscribed(client))),
        b"PUBSUB" => Ok(Box::new(is_subscribed)),
        b"MASTER" | b"REPLICA" | b"SLAVE" => Ok(Box::new(|_| false)),
        _ => Err(CommandError::other(format!("Unknown client type '{}'", truncate_for_message(argument)))),
    }
}

/// `CLIENT KILL address` or `CLIENT KILL filter value [filter value]...`
fn handle_client_kill(context: &mut CommandContext) -> CommandResult {
    if context.args.len() == 3 {
        let address = context.args.get_argument(2);
        if close_matching_clients(context, &[Box::new(|client| has_address(&client.remote_address, address))])
            == 0
        {
            return Err(CommandError::other("No such client"));
        }
        context.reply.write_ok();
        return Ok(());
    }
    let caller_id = context.session.client.id;
    let now_ms = context.store.get_time_ms();
    // As in Redis, a repeated option replaces the earlier one.
    let mut filters: [ClientFilter; 7] =
        std::array::from_fn(|_| Box::new(|_: &ConnectedClient| true) as ClientFilter);
    let [
        id_filter,
        address_filter,
        local_address_filter,
        type_filter,
        user_filter,
        age_filter,
        caller_filter,
    ] = &mut filters;
    *caller_filter = Box::new(move |client| client.id != caller_id);
    let mut options = OptionParser::new(context.args, 2);
    while let Some(option) = options.next_keyword() {
        let value = options.next_value()?;
        match (option.as_bytes(), OptionKeyword::new(value).as_bytes()) {
            (b"ID", _) => {
                let client_id = parse_integer(value)
                    .filter(|&client_id| client_id > 0)
                    .ok_or(CommandError::other("client-id should be greater than 0"))?;
                *id_filter = Box::new(move |client| client.id == client_id as u64);
            }
            (b"ADDR", _) => *address_filter = Box::new(|client| has_address(&client.remote_address, value)),
            (b"LADDR", _) => {
                *local_address_filter = Box::new(|client| has_address(&client.local_address, value))
            }
            (b"TYPE", _) => *type_filter = parse_type_filter(value)?,
            (b"USER", _) if context.server.users.find_user(value).is_some() => {
                *user_filter =
                    Box::new(move |client| client.get_user().is_some_and(|user| user.name() == value))
            }
            (b"USER", _) => {
                return Err(CommandError::other(format!("No such user '{}'", truncate_for_message(value))));
            }
            (b"MAXAGE", _) => match parse_integer(value) {
                Some(age_seconds @ 1..) => {
                    *age_filter = Box::new(move |client| {
                        compute_elapsed_seconds(client.connected_at_ms, now_ms) >= age_seconds as u64
                    })
                }
                Some(_) => return Err(CommandError::other("maxage should be greater than 0")),
                None => return Err(CommandError::other("maxage is not an integer or out of range")),
            },
            (b"SKIPME", b"YES") => *caller_filter = Box::new(move |client| client.id != caller_id),
            (b"SKIPME", b"NO") => *caller_filter = Box::new(|_| true),
            _ => return Err(CommandError::Syntax),
        }
    }
    let closed_count = close_matching_clients(context, &filters);
    context.reply.write_count(closed_count);
    Ok(())
}

fn has_address(peer_address: &PeerAddress, expected_address: &[u8]) -> bool {
    peer_address.to_string().as_bytes() == expected_address
}

/// Closes the connections that match all `filters` and returns their count. The caller's connection closes
/// after its reply.
fn close_matching_clients(context: &mut CommandContext, filters: &[ClientFilter]) -> usize {
    let matching_clients = context
        .server
        .events
        .clients
        .filter_clients(|client| !client.is_killed() && filters.iter().all(|filter| filter(client)));
    for client in &matching_clients {
        if Arc::ptr_eq(client, &context.session.client) {
            context.session.is_closing = true
        } else {
            client.kill_connection()
        }
    }
    matching_clients.len()
}

fn handle_client_unblock(context: &mut CommandContext) -> CommandResult {
    let wake_reason = match (
        context.args.len(),
        OptionKeyword::new(context.args.get(3).unwrap_or(b"TIMEOUT")).as_bytes(),
    ) {
        (5.., _) => return Err(CommandError::from_subcommand_syntax(context.args)),
        (_, b"TIMEOUT") => WakeReason::TimedOut,
        (_, b"ERROR") => WakeReason::Aborted,
        _ => return Err(CommandError::other("CLIENT UNBLOCK reason should be TIMEOUT or ERROR")),
    };
    let client_id = parse::parse_i64(context.args.get_argument(2))?;
    context.reply.write_flag(context.server.events.waiters.unblock_client(client_id as u64, wake_reason));
    Ok(())
}

fn handle_client_pause(context: &mut CommandContext) -> CommandResult {
    let pause_mode = match (
        context.args.get(3).map(OptionKeyword::new).as_ref().map(OptionKeyword::as_bytes),
        context.args.len(),
    ) {
        (_, 5..) => return Err(CommandError::Syntax),
        (None | Some(b"ALL"), _) => PauseMode::All,
        (Some(b"WRITE"), _) => PauseMode::Writes,
        _ => return Err(CommandError::other("CLIENT PAUSE mode must be WRITE or ALL")),
    };
    let now_ms = context.store.get_time_ms();
    context.server.instrumentation.pause_clients(
        pause_mode,
        now_ms,
        now_ms + parse::parse_timeout_ms(&context.args[2])?,
    );
    context.reply.write_ok();
    Ok(())
}

fn handle_client_unpause(context: &mut CommandContext) -> CommandResult {
    context.server.instrumentation.unpause_clients();
    context.reply.write_ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn no_evict_flag_is_reported_until_it_is_turned_off_or_reset() {
        let mut client = TestClient::new();
        client.assert_transcript("CLIENT NO-EVICT maybe -> ERR syntax error");
        for request in [&["CLIENT", "NO-EVICT", "off"][..], &["RESET"]] {
            client.assert_transcript("CLIENT NO-EVICT on -> OK");
            assert!(client.run_command(&["CLIENT", "INFO"]).contains(" flags=e "));
            client.run_command(request);
            assert!(client.run_command(&["CLIENT", "INFO"]).contains(" flags=N "));
        }
    }

    #[test]
    fn client_list_reports_attributes_and_last_command() {
        let mut first_client = TestClient::new();
        first_client.assert_transcript(
            r#"
            CLIENT SETNAME shop               -> OK
            CLIENT GETNAME                    -> "shop"
            CLIENT SETINFO lib-name tiny      -> OK
            CLIENT SETINFO lib-ver "1 2"      -> ERR lib-ver cannot contain spaces, newlines or special characters.
            CLIENT SETINFO colour red         -> ERR Unrecognized option 'colour'
            wait 2000
            SELECT 3                          -> OK
            wait 1000
        "#,
        );
        let line =
            TestClient::connect_to(&first_client.server).run_command(&["CLIENT", "LIST", "ID", "1", "99"]);
        for field in
            ["id=1 ", " name=shop age=3 idle=1 flags=N db=3 ", " cmd=select ", " lib-name=tiny lib-ver=\\n"]
        {
            assert!(line.contains(field), "{field} in {line}");
        }
    }

    #[test]
    fn client_kill_skips_caller_unless_skipme_is_no() {
        let mut admin = TestClient::new();
        let other_client = TestClient::connect_to(&admin.server);
        admin.assert_transcript(
            r#"
            CLIENT KILL 10.0.0.1:1         -> ERR No such client
            CLIENT KILL ID 0               -> ERR client-id should be greater than 0
            CLIENT KILL MAXAGE 5           -> 0
            CLIENT KILL TYPE pubsub        -> 0
            CLIENT KILL TYPE normal        -> 1
            CLIENT KILL ID 1 SKIPME no     -> 1
        "#,
        );
        assert!(other_client.session.client.is_killed() && admin.session.is_closing);
    }

    #[test]
    fn replies_can_be_skipped_or_turned_off() {
        let requests = b"CLIENT REPLY SKIP\r\nINCR n\r\nINCR n\r\nCLIENT REPLY OFF\r\nINCR n\r\nNOPE\r\nKEYS *\r\nCLIENT REPLY ON\r\nINCR n\r\n";
        assert_eq!(TestClient::new().send_bytes(requests), b":2\r\n+OK\r\n:4\r\n");
    }

    #[test]
    fn client_pause_delays_commands_until_timeout_or_unpause() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let _runtime_guard = runtime.enter();
        let mut admin = TestClient::new();
        let mut writer = TestClient::connect_to(&admin.server);
        admin.assert_transcript("CLIENT PAUSE 60000 WRITE -> OK");
        writer.assert_transcript("GET k -> nil \n SET k v ->");
        admin.assert_transcript("GET k -> nil \n CLIENT UNPAUSE -> OK");
        writer.assert_transcript("-> OK");
        assert_transcript(
            "CLIENT PAUSE 50 -> OK \n wait 50 \n PING -> PONG \n CLIENT PAUSE -1 -> ERR timeout is negative",
        );
    }
}
