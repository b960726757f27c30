//! Connection commands: handshake, authentication, database selection and reset.

use super::client::parse_client_name;
use super::prelude::*;
use crate::acl::AclDenial;
use crate::command::REDIS_VERSION;
use crate::command::dispatch::permission;
use crate::resp::{Args, RespVersion};
use crate::util::number::parse_integer;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("hello [version:integer [AUTH username password] [SETNAME name]]", -1, FAST | NO_AUTH | NO_SCRIPT | ANY_STATE, NO_KEYS, handle_hello, "Selects the protocol version, and returns server information.")
            .with_secret_arguments(is_hello_credential),
        define_command("auth [username] password", -2, FAST | NO_AUTH | NO_SCRIPT | ANY_STATE, NO_KEYS, handle_auth, "Authenticates the connection.")
            .with_secret_arguments(|_, index| index >= 1),
        define_command("ping [message]", -1, FAST | ALLOW_SUBSCRIBED, NO_KEYS, handle_ping, "Checks that the server responds.")
            .with_tips(&[ALL_SHARDS, ALL_SUCCEEDED]),
        define_command("echo message", 2, FAST | ANY_STATE, NO_KEYS, handle_echo, "Returns its argument."),
        define_command("select db", 2, FAST | SELECTS_DATABASE | ANY_STATE, NO_KEYS, handle_select, "Selects a database."),
        define_command("reset", 1, FAST | ALLOW_SUBSCRIBED | NO_AUTH | NO_SCRIPT | NO_QUEUE | ANY_STATE, NO_KEYS, handle_reset, "Resets the connection to its initial state."),
        define_command("quit", -1, FAST | ALLOW_SUBSCRIBED | NO_AUTH | NO_SCRIPT | NO_QUEUE | ANY_STATE, NO_KEYS, handle_quit, "Closes the connection."),
    ];
    CommandGroup { name: "connection", acl_category: Some("connection"), commands }
}

/// Returns true if `args[index]` is the username or the password of HELLO's AUTH option.
fn is_hello_credential(args: Args, index: usize) -> bool {
    [1, 2]
        .into_iter()
        .any(|distance| index > distance && args[index - distance].eq_ignore_ascii_case(b"AUTH"))
}

/// `HELLO [protocol [AUTH username password] [SETNAME name]]`
fn handle_hello(context: &mut CommandContext) -> CommandResult {
    let protocol = match context.args.get(1).map(parse_integer) {
        None => context.reply.protocol,
        Some(Some(2)) => RespVersion::Resp2,
        Some(Some(3)) => RespVersion::Resp3,
        Some(Some(_)) => return Err(CommandError::with_code("NOPROTO unsupported protocol version")),
        Some(None) => return Err(CommandError::other("Protocol version is not an integer or out of range")),
    };
    let mut credentials = None;
    let mut client_name = None;
    let mut options = OptionParser::new(context.args, 2);
    while let Ok(option) = options.next_value() {
        match (OptionKeyword::new(option).as_bytes(), options.get_remaining_args().len()) {
            (b"AUTH", 2..) => credentials = Some((options.next_value()?, options.next_value()?)),
            (b"SETNAME", 1..) => client_name = Some(parse_client_name(options.next_value()?)?),
            _ => {
                return Err(CommandError::other(format!(
                    "Syntax error in HELLO option '{}'",
                    truncate_for_message(option)
                )));
            }
        }
    }
    if let Some((username, password)) = credentials {
        authenticate_user(context, username, password)?;
    }
    if !context.session.is_authenticated() {
        return Err(CommandError::with_code(
            "NOAUTH HELLO must be called with the client already authenticated, otherwise the HELLO <proto> AUTH <user> <pass> \
             option can be used to authenticate the client and select the RESP protocol version at the same time",
        ));
    }
    if let Some(client_name) = client_name {
        *context.session.client.name.lock() = client_name;
    }
    set_protocol(context, protocol);
    write_hello_reply(context);
    Ok(())
}

fn write_hello_reply(context: &mut CommandContext) {
    let reply = &mut *context.reply;
    reply.write_map_header(8);
    for value in ["server", "redis", "version", REDIS_VERSION, "proto"] {
        reply.write_bulk(value);
    }
    reply.write_integer(reply.protocol as i64);
    reply.write_bulk("id");
    reply.write_integer(context.session.client.id as i64);
    let cluster = context.server.cluster.as_deref();
    let role = if cluster.is_some_and(|cluster_state| cluster_state.get_view().find_own_primary().is_some()) {
        "replica"
    } else {
        "master"
    };
    for value in [
        "mode",
        cluster.map_or("standalone", |_| "cluster"),
        "role",
        role,
        "larder_version",
        env!("CARGO_PKG_VERSION"),
        "modules",
    ] {
        reply.write_bulk(value);
    }
    reply.write_array_header(0);
}

fn set_protocol(context: &mut CommandContext, protocol: RespVersion) {
    context.reply.protocol = protocol;
    context.session.client.set_protocol(protocol);
}

fn handle_auth(context: &mut CommandContext) -> CommandResult {
    match context.args.len() {
        2 if context.server.users.default_user().rules().accepts_any_password() => {
            return Err(CommandError::other(
                "AUTH <password> called without any password configured for the default user. Are you sure your configuration is correct?",
            ));
        }
        2 => authenticate_user(context, b"default", context.args.get_argument(1))?,
        3 => authenticate_user(context, context.args.get_argument(1), context.args.get_argument(2))?,
        _ => return Err(CommandError::Syntax),
    }
    context.reply.write_ok();
    Ok(())
}

fn authenticate_user(context: &mut CommandContext, username: &[u8], password: &[u8]) -> CommandResult {
    let Some(user) = context.server.users.authenticate_user(username, password) else {
        permission::record_denial(
            context.session,
            AclDenial::new("auth", "toplevel", context.args.get_argument(0), username),
        );
        return Err(CommandError::WrongPassword);
    };
    context.session.set_user(user);
    Ok(())
}

fn handle_ping(context: &mut CommandContext) -> CommandResult {
    match context.args.len() {
        1 | 2
            if context.session.is_subscribed
                && !context.reply.is_resp3()
                && !context.session.is_in_script =>
        {
            context.reply.write_bulk_array([b"pong", context.args.get(1).unwrap_or_default()])
        }
        1 => context.reply.write_status("PONG"),
        2 => context.reply.write_bulk(&context.args[1]),
        _ => return Err(CommandError::WrongArity("ping")),
    }
    Ok(())
}

fn handle_echo(context: &mut CommandContext) -> CommandResult {
    context.reply.write_bulk(&context.args[1]);
    Ok(())
}

fn handle_select(context: &mut CommandContext) -> CommandResult {
    let database = parse::parse_database_index(&context.args[1])?;
    if database != 0 {
        context.reject_in_cluster_mode("SELECT")?;
    }
    context.session.database = database;
    context.reply.write_ok();
    Ok(())
}

fn handle_reset(context: &mut CommandContext) -> CommandResult {
    context.session.reset_state();
    context.store.set_touches_keys(true);
    context.drain_push_queue();
    *context.session.client.name.lock() = None;
    set_protocol(context, RespVersion::Resp2);
    context.reply.write_status("RESET");
    Ok(())
}

fn handle_quit(context: &mut CommandContext) -> CommandResult {
    context.session.is_closing = true;
    context.reply.write_ok();
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn hello_switches_the_protocol_and_reset_switches_it_back() {
        let mut client = TestClient::new();
        assert!(
            client
                .run_command(&["HELLO", "3"])
                .starts_with(r#"{"server": "redis", "version": "7.4.0", "proto": 3"#)
        );
        assert_eq!(client.send_bytes(b"GET k\r\nRESET\r\nGET k\r\n"), b"_\r\n+RESET\r\n$-1\r\n");
        client.assert_transcript(r#"
            HELLO 4                  -> NOPROTO unsupported protocol version
            HELLO 3 SETNAME "a b"    -> ERR Client names cannot contain spaces, newlines or special characters.
            HELLO 3 AUTH alone       -> ERR Syntax error in HELLO option 'AUTH'
        "#);
    }

    #[test]
    fn requirepass_rejects_commands_until_authenticated() {
        TestClient::with_settings(&[("requirepass", "s3cret")]).assert_transcript(
            r#"
            GET k                 -> NOAUTH Authentication required.
            AUTH wrong            -> WRONGPASS invalid username-password pair or user is disabled.
            AUTH default s3cret   -> OK
            PING                  -> PONG
            RESET                 -> RESET
            PING                  -> NOAUTH Authentication required.
        "#,
        );
    }

    #[test]
    fn invalid_commands_return_descriptive_errors() {
        assert_transcript(
            r#"
            NOPE a b     -> ERR unknown command 'NOPE', with args beginning with: 'a' 'b'
            get          -> ERR wrong number of arguments for 'get' command
            SELECT 16    -> ERR DB index is out of range
        "#,
        );
    }

    #[test]
    fn quit_or_http_request_stops_processing() {
        assert_eq!(TestClient::new().send_bytes(b"QUIT\r\nPING\r\n"), b"+OK\r\n");
        assert_eq!(TestClient::new().send_bytes(b"POST / HTTP/1.1\r\nHost: a\r\n\r\nPING\r\n"), b"");
    }
}
