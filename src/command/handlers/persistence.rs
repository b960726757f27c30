//! Snapshot commands: SAVE, BGSAVE and LASTSAVE.

use super::prelude::*;
use crate::command::CommandContinuation;
use crate::persistence::{SaveHandle, StartSaveError};

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("save", 1, ADMIN | NO_MULTI, NO_KEYS, handle_save, "Writes a snapshot, and replies when it is on disk."),
        define_command("bgsave [SCHEDULE]", -1, ADMIN, NO_KEYS, handle_bgsave, "Starts to write a snapshot."),
        define_command("lastsave", 1, FAST | DANGEROUS | ANY_STATE, NO_KEYS, handle_lastsave, "Returns the Unix time of the last successful save.")
            .with_tips(&[NONDETERMINISTIC])
            .with_acl_categories(&["admin"]),
    ];
    CommandGroup { name: "server", acl_category: None, commands }
}

impl From<StartSaveError> for CommandError {
    fn from(error: StartSaveError) -> Self {
        Self::other(error.to_string())
    }
}

fn handle_save(context: &mut CommandContext) -> CommandResult {
    let save_handle = context.server.snapshots.start_save()?;
    context.suspend_command(async { create_status_continuation(wait_for_save(save_handle).await, "OK") })
}

fn handle_bgsave(context: &mut CommandContext) -> CommandResult {
    if context.args.len() > 2
        || context.args.get(1).is_some_and(|argument| !argument.eq_ignore_ascii_case(b"SCHEDULE"))
    {
        return Err(CommandError::Syntax);
    }
    let mut save_handle = context.server.snapshots.start_save()?;
    if context.is_nested {
        // The snapshot cannot start until the transaction releases its store locks.
        context.reply.write_status("Background saving scheduled");
        return Ok(());
    }
    context.suspend_command(async move {
        let result = if (&mut save_handle.started_receiver).await.is_ok() {
            Ok(())
        } else {
            wait_for_save(save_handle).await
        };
        create_status_continuation(result, "Background saving started")
    })
}

fn handle_lastsave(context: &mut CommandContext) -> CommandResult {
    context.reply.write_integer(context.server.snapshots.get_status().last_saved_at_unix_secs as i64);
    Ok(())
}

async fn wait_for_save(save_handle: SaveHandle) -> CommandResult {
    let result = save_handle
        .finished_receiver
        .await
        .map_err(|_| CommandError::other("the save ended unexpectedly"))?;
    result.map_err(|error| CommandError::other(error.to_string()))
}

fn create_status_continuation(result: CommandResult, status: &'static str) -> CommandContinuation {
    Box::new(move |context| result.clone().map(|()| context.reply.write_status(status)))
}
