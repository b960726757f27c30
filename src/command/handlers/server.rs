//! Server commands: TIME, LOLWUT and SHUTDOWN.

use std::time::{SystemTime, UNIX_EPOCH};

use super::prelude::*;
use crate::command::REDIS_VERSION;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("time", 1, FAST | ANY_STATE, NO_KEYS, handle_time, "Returns the Unix time, in seconds and microseconds.")
            .with_tips(&[NONDETERMINISTIC]),
        define_command("lolwut [VERSION version:integer]", -1, READ | FAST | FILTERS_KEYS, NO_KEYS, handle_lolwut, "Returns the server's version."),
        define_command("shutdown [NOSAVE | SAVE] [NOW] [FORCE] [ABORT]", -1, ADMIN | NO_MULTI | ALLOW_BUSY | ANY_STATE, NO_KEYS, handle_shutdown, "Stops the server cleanly."),
    ];
    CommandGroup { name: "server", acl_category: None, commands }
}

fn handle_time(context: &mut CommandContext) -> CommandResult {
    let unix_time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    context.reply.write_bulk_array([unix_time.as_secs().to_string(), unix_time.subsec_micros().to_string()]);
    Ok(())
}

fn handle_lolwut(context: &mut CommandContext) -> CommandResult {
    if let Some(version) = context.args.get(2).filter(|_| context.args[1].eq_ignore_ascii_case(b"VERSION")) {
        parse::parse_i64(version)?;
    }
    let text = format!("Larder {}, compatible with Redis ver. {REDIS_VERSION}\n", env!("CARGO_PKG_VERSION"));
    context.reply.write_verbatim_string(b"txt", text);
    Ok(())
}

/// `SHUTDOWN [SAVE | NOSAVE] [NOW] [FORCE] [ABORT]`
fn handle_shutdown(context: &mut CommandContext) -> CommandResult {
    let mut should_save = None;
    for argument in context.args.skip(1).iter() {
        match OptionKeyword::new(argument).as_bytes() {
            b"SAVE" if should_save != Some(false) => should_save = Some(true),
            b"NOSAVE" if should_save != Some(true) => should_save = Some(false),
            b"NOW" | b"FORCE" => {}
            b"ABORT" => return Err(CommandError::other("No shutdown in progress.")),
            _ => return Err(CommandError::Syntax),
        }
    }
    if context.store.is_restricted() {
        if should_save != Some(false) {
            return Err(CommandError::Busy {
                is_function: context.server.scripts.control.is_function_busy(),
            });
        }
        context.server.scripts.control.abort_script();
    }
    if let Some(should_save) = should_save {
        context.server.snapshots.set_save_on_shutdown(should_save)?;
    }
    context.session.is_closing = true;
    context.server.request_shutdown();
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::TestClient;

    #[test]
    fn lolwut_returns_the_redis_version() {
        let mut client = TestClient::new();
        assert!(client.run_command(&["LOLWUT", "VERSION", "5", "10"]).contains("Redis ver. 7.4.0"));
        client.assert_transcript("LOLWUT VERSION x -> ERR value is not an integer or out of range");
    }
}
