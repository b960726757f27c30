//! CONFIG: reads and changes the settings of the running server.

use std::collections::BTreeMap;

use super::prelude::*;
use crate::command::spec::define_container;
use crate::config::{self, Config, SettingSpec};
use crate::resp::Args;
use crate::util::glob;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_container("config", "Reads and changes settings.").with_flags(ANY_STATE),
        define_command("config|get parameter...", -3, ADMIN, NO_KEYS, handle_config_get, "Returns the settings whose names match any of the patterns."),
        define_command("config|set <parameter value>...", -4, ADMIN, NO_KEYS, handle_config_set, "Changes one or more settings atomically.")
            .with_tips(&[ALL_NODES, ALL_SUCCEEDED])
            .with_secret_arguments(|args, index| index > 2 && Config::is_secret(&args[index - 1])),
        define_command("config|resetstat", 2, ADMIN | EXCLUSIVE, NO_KEYS, handle_config_resetstat, "Sets the counters of INFO to zero.")
            .with_tips(&[ALL_NODES, ALL_SUCCEEDED]),
        define_command("config|rewrite", 2, ADMIN, NO_KEYS, handle_config_rewrite, "Returns an error, because the server never writes its configuration file.")
            .with_tips(&[ALL_NODES, ALL_SUCCEEDED]),
    ];
    CommandGroup { name: "server", acl_category: None, commands }
}

fn handle_config_get(context: &mut CommandContext) -> CommandResult {
    let config = context.server.get_config();
    let mut spellings = BTreeMap::new();
    for argument in context.args.skip(2).iter() {
        // Echo the client's spelling of an exact name, because the client uses it as the key into the reply.
        match Config::iter_setting_names().find(|name| argument.eq_ignore_ascii_case(name.as_bytes())) {
            Some(name) => _ = spellings.insert(name, argument),
            None => {
                for name in Config::iter_setting_names() {
                    if glob::matches_pattern_ignore_case(argument, name.as_bytes()) {
                        spellings.entry(name).or_insert(name.as_bytes());
                    }
                }
            }
        }
    }
    context.reply.write_map_header(spellings.len());
    for (name, spelling) in spellings {
        context.reply.write_bulk(spelling);
        context.reply.write_bulk_or_null(config.format_setting(name));
    }
    Ok(())
}

fn handle_config_set(context: &mut CommandContext) -> CommandResult {
    /// Exceeds the number of settings, and bounds the quadratic search for duplicates.
    const MAX_SETTING_PAIRS: usize = 1000;
    let server = context.server;
    let setting_pairs = context.args.skip(2);
    if !setting_pairs.len().is_multiple_of(2) || setting_pairs.len() > 2 * MAX_SETTING_PAIRS {
        return Err(CommandError::Syntax);
    }
    let setting_names: Vec<_> =
        setting_pairs.iter_pairs().map(|(name, _)| truncate_for_message(name).to_lowercase()).collect();
    let mut ignored_names = Vec::new();
    server.update_config(|config| {
        ignored_names = apply_settings(config, &setting_names, setting_pairs)?;
        if let Some(name) = setting_names.iter().find(|name| *name == "maxmemory") {
            server
                .store
                .check_memory_limit(config.maxmemory)
                .map_err(|reason| build_config_set_error(name, &reason))?;
        }
        // Reapply the TLS settings and `requirepass` even if their values are unchanged: the certificate
        // files or the default user may have changed.
        if let Some(name) = setting_names.iter().find(|name| name.starts_with("tls-")) {
            config.validate_settings().map_err(|reason| build_config_set_error(name, reason))?;
            server.tls.load_certificates(config).map_err(|reason| build_config_set_error(name, &reason))?;
        }
        if setting_names.iter().any(|name| name == "requirepass") {
            server.users.set_default_password(config.get_password());
        }
        Ok::<_, CommandError>(())
    })?;
    if !ignored_names.is_empty() {
        tracing::warn!(
            "CONFIG SET ignored settings that have no effect in Larder: {}",
            ignored_names.join(", ")
        );
    }
    context.reply.write_ok();
    Ok(())
}

/// Applies `setting_pairs` to `config` and returns the names of the settings that were ignored.
fn apply_settings<'n>(
    config: &mut Config,
    setting_names: &'n [String],
    setting_pairs: Args,
) -> CommandResult<Vec<&'n str>> {
    let mut ignored_names = Vec::new();
    for (index, (name, (spelling, value))) in setting_names.iter().zip(setting_pairs.iter_pairs()).enumerate()
    {
        if setting_names[..index].contains(name) {
            return Err(build_config_set_error(name, "duplicate parameter"));
        }
        if SettingSpec::find_by_name(name).is_some_and(|setting| !setting.is_mutable) {
            return Err(build_config_set_error(name, "can't set immutable config"));
        }
        let value =
            str::from_utf8(value).map_err(|_| build_config_set_error(name, "argument must be UTF-8 text"))?;
        match config.set_value(name, value).map_err(|reason| build_config_set_error(name, &reason))? {
            config::DirectiveOutcome::Applied => {}
            config::DirectiveOutcome::Ignored => ignored_names.push(name.as_str()),
            config::DirectiveOutcome::Unknown => {
                let name = truncate_for_message(spelling);
                return Err(CommandError::other(format!(
                    "Unknown option or number of arguments for CONFIG SET - '{name}'"
                )));
            }
        }
    }
    Ok(ignored_names)
}

fn build_config_set_error(name: &str, reason: &str) -> CommandError {
    CommandError::other(format!("CONFIG SET failed (possibly related to argument '{name}') - {reason}"))
}

fn handle_config_resetstat(context: &mut CommandContext) -> CommandResult {
    context.store.reset_operation_stats();
    context.server.reset_stats();
    context.reply.write_ok();
    Ok(())
}

fn handle_config_rewrite(_: &mut CommandContext) -> CommandResult {
    Err(CommandError::other(
        "CONFIG REWRITE is not supported: put the setting in the file, a variable or a flag",
    ))
}

#[cfg(test)]
mod tests {
    use crate::command::testing::{TestClient, assert_transcript};
    use crate::memory::MIB;

    #[test]
    fn config_get_matches_patterns_and_reports_compatibility_settings() {
        assert_transcript(
            r#"
            CONFIG GET maxmemory* MaxMemory -> ["MaxMemory", "67108864", "maxmemory-policy", "volatile-and-strings"]
            CONFIG GET save appendonly      -> ["appendonly", "no", "save", ""]
            CONFIG GET databases io-threads -> ["databases", "16", "io-threads", "4"]
            CONFIG GET nothing              -> []
        "#,
        );
    }

    #[test]
    fn config_set_is_atomic() {
        let mut client = TestClient::new();
        client.assert_transcript(r#"
            CONFIG SET timeout 5 maxmemory 1mb       -> ERR CONFIG SET failed (possibly related to argument 'maxmemory') - argument must be at least 16mb...
            CONFIG SET timeout 5 dir /tmp            -> ERR CONFIG SET failed (possibly related to argument 'dir') - can't set immutable config
            CONFIG SET timeout 5 TIMEOUT 6           -> ERR CONFIG SET failed (possibly related to argument 'timeout') - duplicate parameter
            CONFIG SET requirepass p nope 1          -> ERR Unknown option or number of arguments for CONFIG SET - 'nope'
            CONFIG SET timeout 5 appendonly yes      -> ERR CONFIG SET failed (possibly related to argument 'appendonly') - Larder keeps no...
            CONFIG SET timeout 5 tls-cert-file /nonexistent tls-key-file k -> ERR CONFIG SET failed (possibly related to argument 'tls-cert-file')...
            CONFIG GET timeout requirepass           -> ["requirepass", "", "timeout", "0"]
            CONFIG SET maxmemory 32mb save "" hz 50  -> OK
            CONFIG GET hz                            -> []
        "#);
        assert_eq!(client.server.store.budget.limit_bytes(), 32 * MIB);
    }

    #[test]
    fn limit_that_cannot_work_is_rejected_with_the_reason() {
        let mut client = TestClient::with_settings(&[("maxmemory", "4gb"), ("threads", "128")]);
        client.assert_transcript(r#"
            CONFIG SET maxmemory 16mb    -> ERR CONFIG SET failed (possibly related to argument 'maxmemory') - the process cannot free 1...
            CONFIG SET maxmemory 2000gb  -> ERR CONFIG SET failed (possibly related to argument 'maxmemory') - the address space reserved...
            CONFIG SET maxmemory 64mb    -> OK
        "#);
    }

    #[test]
    fn new_password_applies_to_new_clients_and_is_redacted() {
        let mut admin = TestClient::new();
        admin.assert_transcript("CONFIG SET requirepass s3cret -> OK");
        admin.assert_transcript(r#"CONFIG GET requirepass -> ["requirepass", "(redacted)"]"#);
        let mut new_client = TestClient::connect_to(&admin.server);
        new_client.assert_transcript("PING -> NOAUTH...");
        admin.assert_transcript(r#"CONFIG SET requirepass "" -> OK"#);
        new_client.assert_transcript("PING -> PONG");
    }

    #[test]
    fn resetstat_clears_miss_count() {
        let mut client = TestClient::new();
        client.assert_transcript("GET k -> nil");
        assert_eq!(client.server.store.get_operation_stats().miss_count, 1);
        client.assert_transcript("CONFIG RESETSTAT -> OK");
        assert_eq!(client.server.store.get_operation_stats().miss_count, 0);
    }
}
