//! ACL commands: user management and the log of denied requests.

use std::path::PathBuf;

use super::prelude::*;
use crate::acl::{AclSelector, CommandCatalog, generate_password};
use crate::command::dispatch::permission;
use crate::command::spec::define_container;
use crate::command::table;
use crate::resp::ReplyWriter;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_container("acl", "Manages users and their permissions.").with_flags(ANY_STATE),
        define_command("acl|setuser username [rule...]", -3, ADMIN, NO_KEYS, handle_acl_setuser, "Creates or modifies a user by applying ACL rules.")
            .with_tips(&[ALL_NODES, ALL_SUCCEEDED])
            .with_secret_arguments(|_, index| index >= 2),
        define_command("acl|getuser username", 3, ADMIN, NO_KEYS, handle_acl_getuser, "Describes a user.")
            .with_secret_arguments(|_, index| index >= 2),
        define_command("acl|deluser username...", -3, ADMIN, NO_KEYS, handle_acl_deluser, "Removes users, and closes their connections.")
            .with_tips(&[ALL_NODES, ALL_SUCCEEDED])
            .with_secret_arguments(|_, index| index >= 2),
        define_command("acl|list", 2, ADMIN, NO_KEYS, handle_acl_list, "Returns every user, as a line of the ACL file."),
        define_command("acl|users", 2, ADMIN, NO_KEYS, handle_acl_users, "Returns the users' names."),
        define_command("acl|load", 2, ADMIN, NO_KEYS, handle_acl_load, "Replaces all users by those in the ACL file."),
        define_command("acl|save", 2, ADMIN, NO_KEYS, handle_acl_save, "Writes all users to the ACL file.")
            .with_tips(&[ALL_NODES, ALL_SUCCEEDED]),
        define_command("acl|log [count | RESET]", -2, ADMIN, NO_KEYS, handle_acl_log, "Returns the most recent denials, or clears them with RESET."),
        define_command("acl|dryrun username command [arg...]", -4, ADMIN, NO_KEYS, handle_acl_dryrun, "Checks whether a user is permitted to run a command.")
            .with_secret_arguments(|_, index| index >= 4),
        define_command("acl|whoami", 2, NO_SCRIPT, NO_KEYS, handle_acl_whoami, "Returns the connection's user."),
        define_command("acl|cat [category]", -2, NO_SCRIPT, NO_KEYS, handle_acl_cat, "Returns the categories, or the commands in one."),
        define_command("acl|genpass [bits:integer]", -2, NO_SCRIPT, NO_KEYS, handle_acl_genpass, "Returns a random password."),
    ];
    CommandGroup { name: "server", acl_category: None, commands }
}

fn handle_acl_setuser(context: &mut CommandContext) -> CommandResult {
    let rules: Vec<_> = context.args.skip(3).iter().collect();
    context
        .server
        .users
        .set_user(context.args.get_argument(2), &rules)
        .map_err(|error| CommandError::other(error.to_string()))?;
    close_revoked_connections(context);
    context.reply.write_ok();
    Ok(())
}

fn handle_acl_deluser(context: &mut CommandContext) -> CommandResult {
    let users = &context.server.users;
    let usernames = context.args.skip(2);
    if usernames.iter().any(|username| username == users.default_user().name()) {
        return Err(CommandError::other("The 'default' user cannot be removed"));
    }
    context.reply.write_count(usernames.iter().filter(|username| users.remove_user(username)).count());
    close_revoked_connections(context);
    Ok(())
}

/// Closes the connections whose access was revoked. The caller's connection closes after its reply.
fn close_revoked_connections(context: &mut CommandContext) {
    let events = &context.server.events;
    let clients = events.clients.filter_clients(|_| true).into_iter();
    for client in clients.filter(|client| permission::is_access_revoked(events, client)) {
        if client.id == context.session.client.id {
            context.session.is_closing = true;
        } else {
            client.kill_connection();
        }
    }
}

fn handle_acl_getuser(context: &mut CommandContext) -> CommandResult {
    let reply = &mut *context.reply;
    let Some(rules) = context.server.users.find_user(context.args.get_argument(2)).map(|user| user.rules())
    else {
        reply.write_null();
        return Ok(());
    };
    reply.write_map_header(6);
    reply.write_bulk("flags");
    reply.write_set_header(rules.list_flags().len());
    rules.list_flags().iter().for_each(|flag| reply.write_bulk(flag));
    reply.write_bulk("passwords");
    reply.write_bulk_array(rules.list_password_hashes());
    write_selector(reply, &rules.root_selector);
    reply.write_bulk("selectors");
    reply.write_array_header(rules.selectors.len());
    for selector in &rules.selectors {
        reply.write_map_header(3);
        write_selector(reply, selector);
    }
    Ok(())
}

fn write_selector(reply: &mut ReplyWriter, selector: &AclSelector) {
    let rules =
        [selector.format_command_rules(), selector.format_key_rules(), selector.format_channel_rules()];
    for (field_name, rules) in ["commands", "keys", "channels"].into_iter().zip(rules) {
        reply.write_bulk(field_name);
        reply.write_bulk(rules);
    }
}

fn handle_acl_list(context: &mut CommandContext) -> CommandResult {
    context.reply.write_bulk_array(context.server.users.format_users());
    Ok(())
}

fn handle_acl_users(context: &mut CommandContext) -> CommandResult {
    context.reply.write_bulk_array(context.server.users.list_usernames());
    Ok(())
}

fn handle_acl_whoami(context: &mut CommandContext) -> CommandResult {
    context.reply.write_bulk(context.session.user().name());
    Ok(())
}

fn get_acl_file_path(context: &CommandContext) -> CommandResult<PathBuf> {
    let message = "This Redis instance is not configured to use an ACL file. Start it with --aclfile PATH.";
    context.server.get_config().aclfile.clone().ok_or(CommandError::other(message))
}

fn handle_acl_load(context: &mut CommandContext) -> CommandResult {
    get_acl_file_path(context)?;
    context.server.users.load_configured_users(&context.server.get_config()).map_err(CommandError::other)?;
    close_revoked_connections(context);
    context.reply.write_ok();
    Ok(())
}

fn handle_acl_save(context: &mut CommandContext) -> CommandResult {
    let result = context.server.users.save_users(&get_acl_file_path(context)?);
    result.map_err(|error| {
        CommandError::other(format!("There was an error trying to save the ACLs: {error}"))
    })?;
    context.reply.write_ok();
    Ok(())
}

/// Returns the subcommand's optional argument, or an error if there is more than one.
fn get_optional_argument<'a>(context: &CommandContext<'a, '_>) -> CommandResult<Option<&'a [u8]>> {
    if context.args.len() > 3 {
        return Err(CommandError::from_subcommand_syntax(context.args));
    }
    Ok(context.args.get(2))
}

fn handle_acl_log(context: &mut CommandContext) -> CommandResult {
    let mut log = context.server.acl_log.lock();
    let max_entry_count = match get_optional_argument(context)? {
        Some(argument) if argument.eq_ignore_ascii_case(b"reset") => {
            log.entries.clear();
            context.reply.write_ok();
            return Ok(());
        }
        Some(argument) => usize::try_from(parse::parse_i64(argument)?).unwrap_or(0),
        None => 10,
    };
    let reply = &mut *context.reply;
    let clock = &context.server.store.clock;
    reply.write_array_header(max_entry_count.min(log.entries.len()));
    for entry in log.entries.iter().take(max_entry_count) {
        let denial = &entry.denial;
        reply.write_map_header(10);
        reply.write_bulk("count");
        reply.write_integer(entry.denial_count as i64);
        for (field_name, value) in [("reason", denial.reason), ("context", denial.context)] {
            reply.write_bulk(field_name);
            reply.write_bulk(value);
        }
        reply.write_bulk("object");
        reply.write_bulk(&denial.object);
        reply.write_bulk("username");
        reply.write_bulk(&denial.username);
        reply.write_bulk("age-seconds");
        reply.write_double(context.store.get_time_ms().saturating_sub(entry.updated_at_ms) as f64 / 1000.0);
        reply.write_bulk("client-info");
        reply.write_bulk(&entry.client_info);
        let integer_values =
            [entry.id as i64, clock.to_unix_ms(entry.created_at_ms), clock.to_unix_ms(entry.updated_at_ms)];
        for (field_name, integer_value) in
            ["entry-id", "timestamp-created", "timestamp-last-updated"].into_iter().zip(integer_values)
        {
            reply.write_bulk(field_name);
            reply.write_integer(integer_value);
        }
    }
    Ok(())
}

fn handle_acl_dryrun(context: &mut CommandContext) -> CommandResult {
    let username = context.args.get_argument(2);
    let args = context.args.skip(3);
    let build_not_found_error = |object_type, object_name| {
        CommandError::other(format!("{object_type} '{}' not found", truncate_for_message(object_name)))
    };
    let user =
        context.server.users.find_user(username).ok_or_else(|| build_not_found_error("User", username))?;
    let command =
        table::resolve_command(args).map_err(|_| build_not_found_error("Command", args.get_argument(0)))?;
    if !command.is_valid_argument_count(args.len()) {
        return Err(CommandError::WrongArity(command.name));
    }
    match user.rules().check_request(&permission::build_acl_request(command, args)) {
        Ok(()) => context.reply.write_ok(),
        Err(denial) => context.reply.write_bulk(permission::format_denial(username, command, denial)),
    }
    Ok(())
}

fn handle_acl_cat(context: &mut CommandContext) -> CommandResult {
    match get_optional_argument(context)?.map(truncate_for_message) {
        Some(category_name) => {
            let command_indexes =
                context.server.users.catalog().find_category_indexes(&category_name.to_lowercase());
            let command_indexes = command_indexes
                .ok_or_else(|| CommandError::other(format!("Unknown category '{category_name}'")))?;
            context.reply.write_bulk_array(
                command_indexes
                    .into_iter()
                    .map(|command_index| table::get_all_commands()[command_index].name),
            );
        }
        None => context.reply.write_bulk_array(CommandCatalog::CATEGORIES),
    }
    Ok(())
}

fn handle_acl_genpass(context: &mut CommandContext) -> CommandResult {
    let bit_count @ 1..=4096 = get_optional_argument(context)?.map_or(Ok(256), parse::parse_i64)? else {
        return Err(CommandError::other(
            "ACL GENPASS argument must be the number of bits for the output password, a positive number up to 4096",
        ));
    };
    context.reply.write_bulk(
        generate_password(bit_count as usize)
            .ok_or(CommandError::other("system random number generator failed"))?,
    );
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};

    #[test]
    fn denying_a_category_denies_the_commands_that_redis_has_in_it() {
        assert_transcript(
            r#"
            ACL SETUSER ann on ~* +@all -@admin -@list -@connection -> OK
            ACL DRYRUN ann ROLE     -> "User ann has no permissions to run the \'role\' command"
            ACL DRYRUN ann SORT k   -> "User ann has no permissions to run the \'sort\' command"
            ACL DRYRUN ann WAIT 0 0 -> "User ann has no permissions to run the \'wait\' command"
            ACL DRYRUN ann GET k    -> OK
        "#,
        );
    }

    #[test]
    fn getuser_and_list_return_configured_rules() {
        assert_transcript(
            r#"
            ACL SETUSER ann on nopass %R~a* &c +@read -get (+set ~b) -> OK
            ACL GETUSER ann    -> ["flags", ["on", "nopass"], "passwords", [], "commands", "-@all +@read -get", "keys", "%R~a*", "channels", "&c", "selectors", [["commands", "-@all +set", "keys", "~b", "channels", ""]]]
            ACL LIST           -> ["user ann on nopass %R~a* resetchannels &c -@all +@read -get (~b resetchannels -@all +set)", "user default on nopass ~* &* +@all"]
            ACL SETUSER bob +x -> ERR Error in ACL SETUSER modifier '+x': Unknown command or category name in ACL
            ACL USERS          -> ["ann", "default"]
            ACL GETUSER bob    -> nil
            ACL DRYRUN ann SET b 1  -> OK
            ACL DRYRUN ann STRLEN b -> "User ann has no permissions to access the \'b\' key"
            ACL CAT nope       -> ERR Unknown category 'nope'
            ACL SAVE           -> ERR This Redis instance is not configured to use an ACL file...
        "#,
        );
    }

    #[test]
    fn removing_a_user_closes_its_connections() {
        let mut admin = TestClient::with_settings(&[("user", "ann on >p +ping")]);
        let mut ann = TestClient::connect_to(&admin.server);
        ann.assert_transcript("AUTH ann p -> OK");
        admin.assert_transcript(
            "ACL DELUSER ann default -> ERR The 'default' user cannot be removed\nACL DELUSER ann bob -> 1",
        );
        assert!(ann.session.client.is_killed() && !admin.session.client.is_killed());
        ann.assert_transcript("PING -> NOPERM...");
    }

    #[test]
    fn acl_log_records_denials_without_password() {
        let mut admin = TestClient::with_settings(&[("user", "ann on >p +get")]);
        TestClient::connect_to(&admin.server).assert_transcript("AUTH ann hunter2 -> WRONGPASS...\nAUTH ann p -> OK\nGET k -> NOPERM No permissions to access a key");
        admin.assert_transcript(r#"ACL LOG 1 -> [["count", 1, "reason", "key", "context", "toplevel", "object", "k", "username", "ann"..."#);
        let log = admin.run_command(&["ACL", "LOG"]);
        assert!(log.contains(r#""reason", "auth""#) && !log.contains("hunter2"), "{log}");
        admin.assert_transcript("ACL LOG RESET -> OK\nACL LOG -> []");
    }

    #[test]
    fn genpass_returns_random_password_of_requested_length() {
        let mut client = TestClient::new();
        assert_ne!(client.run_command(&["ACL", "GENPASS"]), client.run_command(&["ACL", "GENPASS"]));
        assert_eq!(client.run_command(&["ACL", "GENPASS", "5"]).len(), r#""ab""#.len());
        client.assert_transcript("ACL GENPASS 0 -> ERR ACL GENPASS argument must be...");
    }
}
