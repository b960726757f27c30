//! Client-side caching commands: a client subscribes to invalidations of the keys that it reads.

use std::collections::BTreeSet;
use std::ops::Bound::{Included, Unbounded};

use super::prelude::*;
use crate::acl::{AclRequest, KeyPermissions};
use crate::command::dispatch::push::{TrackingMode, TrackingState};
use crate::notify::TrackingOptions;
use crate::resp::Args;

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("client|tracking <ON | OFF> [REDIRECT client-id:integer] [PREFIX prefix]... [BCAST] [OPTIN] [OPTOUT] [NOLOOP]", -3, NO_SCRIPT, NO_KEYS, handle_client_tracking, "Turns invalidation messages on or off.")
            .with_acl_resources(add_broadcast_prefixes),
        define_command("client|caching <YES | NO>", 3, NO_SCRIPT, NO_KEYS, handle_client_caching, "Sets whether the next command's keys are tracked."),
        define_command("client|trackinginfo", 2, NO_SCRIPT, NO_KEYS, handle_client_trackinginfo, "Describes the connection's tracking."),
        define_command("client|getredir", 2, NO_SCRIPT, NO_KEYS, handle_client_getredir, "Returns the id of the client that receives this connection's invalidations."),
    ];
    CommandGroup { name: "connection", acl_category: Some("connection"), commands }
}

/// Broadcast tracking reveals the name of every changed key under its prefixes, so it needs read permission on them.
fn add_broadcast_prefixes<'a>(args: Args<'a>, request: &mut AclRequest<'a>) {
    let mut options = OptionParser::new(args, 3);
    let mut is_broadcast = false;
    while let Some(keyword) = options.next_keyword() {
        match keyword.as_bytes() {
            b"BCAST" => is_broadcast = args.get_argument(2).eq_ignore_ascii_case(b"ON"),
            b"PREFIX" => {
                request.key_prefixes.extend(options.next_value().map(|prefix| (prefix, KeyPermissions::READ)))
            }
            _ => {}
        }
    }
    if is_broadcast && request.key_prefixes.is_empty() {
        request.key_prefixes.push((b"", KeyPermissions::READ));
    }
}

/// The parsed options of CLIENT TRACKING, before validation.
#[derive(Default)]
struct TrackingRequest<'a> {
    redirect_client_id: Option<u64>,
    prefixes: Vec<&'a [u8]>,
    is_broadcast: bool,
    is_opt_in: bool,
    is_opt_out: bool,
    is_no_loop: bool,
}

impl<'a> TrackingRequest<'a> {
    fn parse(context: &CommandContext<'a, '_>) -> CommandResult<Self> {
        let mut request = Self::default();
        let mut options = OptionParser::new(context.args, 3);
        while let Some(keyword) = options.next_keyword() {
            match keyword.as_bytes() {
                b"REDIRECT" => {
                    let client_id_argument = options.next_value()?;
                    if request.redirect_client_id.is_some() {
                        return Err(CommandError::other(
                            "A client can only redirect to a single other client",
                        ));
                    }
                    let target_client =
                        context.server.events.clients.get(parse::parse_i64(client_id_argument)? as u64);
                    let missing_client_error =
                        CommandError::other("The client ID you want redirect to does not exist");
                    request.redirect_client_id = Some(target_client.ok_or(missing_client_error)?.id);
                }
                b"PREFIX" => request.prefixes.push(options.next_value()?),
                b"BCAST" => request.is_broadcast = true,
                b"OPTIN" => request.is_opt_in = true,
                b"OPTOUT" => request.is_opt_out = true,
                b"NOLOOP" => request.is_no_loop = true,
                _ => return Err(CommandError::Syntax),
            }
        }
        Ok(request)
    }

    fn get_tracking_mode(&self) -> TrackingMode {
        match (self.is_opt_in, self.is_opt_out) {
            (true, _) => TrackingMode::OptIn,
            (_, true) => TrackingMode::OptOut,
            _ => TrackingMode::AllReads,
        }
    }

    fn check_modes(&self, current_state: Option<&TrackingState>) -> CommandResult {
        const MODE_SWITCH_HINT: &str =
            "before disabling tracking for this client, and then re-enabling it with a different mode.";
        let mode = self.get_tracking_mode();
        let message = if !self.is_broadcast && !self.prefixes.is_empty() {
            "PREFIX option requires BCAST mode to be enabled".into()
        } else if current_state
            .is_some_and(|current_state| current_state.tracker.options.is_broadcast() != self.is_broadcast)
        {
            format!("You can't switch BCAST mode on/off {MODE_SWITCH_HINT}")
        } else if self.is_broadcast && mode != TrackingMode::AllReads {
            "OPTIN and OPTOUT are not compatible with BCAST".into()
        } else if self.is_opt_in && self.is_opt_out {
            "You can't specify both OPTIN mode and OPTOUT mode".into()
        } else if mode != TrackingMode::AllReads
            && current_state
                .is_some_and(|current_state| ![TrackingMode::AllReads, mode].contains(&current_state.mode))
        {
            format!("You can't switch OPTIN/OPTOUT mode {MODE_SWITCH_HINT}")
        } else {
            return Ok(());
        };
        Err(CommandError::other(message))
    }

    /// Returns `current_prefixes` plus the requested prefixes, or an error if any two overlap.
    fn merge_prefixes(
        &self,
        mut current_prefixes: BTreeSet<Box<[u8]>>,
    ) -> CommandResult<BTreeSet<Box<[u8]>>> {
        let build_overlap_error = |first_prefix: &[u8], relation, second_prefix: &[u8]| {
            let first_prefix = truncate_for_message(first_prefix);
            let second_prefix = truncate_for_message(second_prefix);
            let rule = "Prefixes for a single client must not overlap.";
            Err(CommandError::other(format!(
                "Prefix '{first_prefix}' overlaps with {relation} prefix '{second_prefix}'. {rule}"
            )))
        };
        let mut added_prefixes = BTreeSet::new();
        for &prefix in &self.prefixes {
            if let Some(existing_prefix) = find_overlapping_prefix(&current_prefixes, prefix) {
                return build_overlap_error(prefix, "an existing", existing_prefix);
            }
            if let Some(earlier_prefix) = find_overlapping_prefix(&added_prefixes, prefix) {
                return build_overlap_error(earlier_prefix, "another provided", prefix);
            }
            added_prefixes.insert(prefix.into());
        }
        if self.is_broadcast && added_prefixes.is_empty() {
            added_prefixes.insert(Box::default());
        }
        current_prefixes.append(&mut added_prefixes);
        Ok(current_prefixes)
    }
}

/// Returns a prefix that overlaps `new_prefix`. The `prefixes` do not overlap each other, so only its two
/// neighbors in sort order need checking.
fn find_overlapping_prefix<'p>(prefixes: &'p BTreeSet<Box<[u8]>>, new_prefix: &[u8]) -> Option<&'p [u8]> {
    let predecessor = prefixes.range::<[u8], _>((Unbounded, Included(new_prefix))).next_back();
    let successor = prefixes.range::<[u8], _>((Included(new_prefix), Unbounded)).next();
    predecessor
        .filter(|existing_prefix| new_prefix.starts_with(existing_prefix))
        .or(successor.filter(|existing_prefix| existing_prefix.starts_with(new_prefix)))
        .map(|existing_prefix| &**existing_prefix)
}

fn handle_client_tracking(context: &mut CommandContext) -> CommandResult {
    let request = TrackingRequest::parse(context)?;
    match OptionKeyword::new(context.args.get_argument(2)).as_bytes() {
        b"ON" => enable_tracking(context, &request)?,
        b"OFF" => context.session.stop_tracking(),
        _ => return Err(CommandError::Syntax),
    }
    context.reply.write_ok();
    Ok(())
}

fn enable_tracking(context: &mut CommandContext, request: &TrackingRequest) -> CommandResult {
    let current_state = context.session.tracking.as_deref();
    request.check_modes(current_state)?;
    let current_prefixes =
        current_state.map(|current_state| current_state.tracker.options.prefixes.clone()).unwrap_or_default();
    let options = TrackingOptions {
        redirect_client_id: request.redirect_client_id,
        is_no_loop: request.is_no_loop,
        prefixes: request.merge_prefixes(current_prefixes)?,
    };
    if options.is_broadcast() {
        context.store.check_reservation(options.estimate_prefix_bytes())?;
    }
    let tracker = context.server.events.start_tracking(&context.session.client, options);
    context.session.tracking = Some(Box::new(TrackingState::new(tracker, request.get_tracking_mode())));
    Ok(())
}

fn handle_client_caching(context: &mut CommandContext) -> CommandResult {
    let tracking_state = context.session.tracking.as_mut().ok_or(CommandError::other(
        "CLIENT CACHING can be called only when the client is in tracking mode with OPTIN or OPTOUT mode enabled",
    ))?;
    let (keyword, mode_name, required_mode) =
        match OptionKeyword::new(context.args.get_argument(2)).as_bytes() {
            b"YES" => ("YES", "OPTIN", TrackingMode::OptIn),
            b"NO" => ("NO", "OPTOUT", TrackingMode::OptOut),
            _ => return Err(CommandError::Syntax),
        };
    if tracking_state.mode != required_mode {
        return Err(CommandError::other(format!(
            "CLIENT CACHING {keyword} is only valid when tracking is enabled in {mode_name} mode."
        )));
    }
    tracking_state.has_caching_override = true;
    context.reply.write_ok();
    Ok(())
}

fn handle_client_trackinginfo(context: &mut CommandContext) -> CommandResult {
    let tracking_state = context.session.tracking.as_deref();
    let reply = &mut *context.reply;
    let flags = tracking_state.map_or(vec!["off"], collect_tracking_flags);
    reply.write_map_header(3);
    reply.write_bulk("flags");
    reply.write_set_header(flags.len());
    flags.iter().for_each(|flag| reply.write_bulk(flag));
    reply.write_bulk("redirect");
    reply.write_integer(get_redirect_id(tracking_state));
    reply.write_bulk("prefixes");
    reply.write_bulk_array(
        tracking_state
            .map(|tracking_state| tracking_state.tracker.options.prefixes.iter())
            .unwrap_or_default(),
    );
    Ok(())
}

fn collect_tracking_flags(tracking_state: &TrackingState) -> Vec<&'static str> {
    let TrackingState { tracker, mode, has_caching_override, .. } = tracking_state;
    let flags = [
        ("on", true),
        ("bcast", tracker.options.is_broadcast()),
        ("optin", *mode == TrackingMode::OptIn),
        ("caching-yes", *mode == TrackingMode::OptIn && *has_caching_override),
        ("optout", *mode == TrackingMode::OptOut),
        ("caching-no", *mode == TrackingMode::OptOut && *has_caching_override),
        ("noloop", tracker.options.is_no_loop),
        ("broken_redirect", tracker.is_redirect_broken()),
    ];
    flags.into_iter().filter_map(|(name, is_set)| is_set.then_some(name)).collect()
}

fn handle_client_getredir(context: &mut CommandContext) -> CommandResult {
    context.reply.write_integer(get_redirect_id(context.session.tracking.as_deref()));
    Ok(())
}

fn get_redirect_id(tracking_state: Option<&TrackingState>) -> i64 {
    tracking_state
        .map_or(-1, |tracking_state| tracking_state.tracker.options.redirect_client_id.unwrap_or(0) as i64)
}

#[cfg(test)]
mod tests;
