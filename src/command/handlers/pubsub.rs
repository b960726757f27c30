//! Pub/sub commands.

use super::prelude::*;
use crate::acl::{AclRequest, ChannelTarget};
use crate::command::CommandFlags;
use crate::command::dispatch::push::enforce_memory_limit;
use crate::command::spec::define_container;
use crate::notify::{PubSubRegistry, SubscriptionType};
use crate::resp::{Args, ReplyWriter};
use crate::store::{MemoryPurpose, reserve_memory};
use crate::util::glob;

const SUBSCRIPTION_FLAGS: CommandFlags = NO_SCRIPT.union(ALLOW_SUBSCRIBED).union(PUSH_REPLY).union(ANY_STATE);

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_command("publish channel message", 3, FAST | MAY_REPLICATE | ANY_STATE | UNRESERVED_OUTPUT, NO_KEYS, |context| handle_publish(context, SubscriptionType::Channel), "Sends a message to a channel.")
            .with_acl_resources(add_published_channel),
        define_command("spublish channel message", 3, FAST | MAY_REPLICATE | ANY_STATE | UNRESERVED_OUTPUT, NO_KEYS, |context| handle_publish(context, SubscriptionType::ShardChannel), "Sends a message to a shard channel.")
            .with_acl_resources(add_published_channel).with_shard_channels(INSPECT_KEY),
        define_command("subscribe channel...", -2, SUBSCRIPTION_FLAGS, NO_KEYS, |context| handle_subscribe(context, SubscriptionType::Channel), "Subscribes to channels.")
            .with_acl_resources(add_subscribed_channels),
        define_command("psubscribe pattern...", -2, SUBSCRIPTION_FLAGS, NO_KEYS, |context| handle_subscribe(context, SubscriptionType::Pattern), "Subscribes to the channels that match patterns.")
            .with_acl_resources(add_subscribed_patterns),
        define_command("ssubscribe channel...", -2, SUBSCRIPTION_FLAGS, NO_KEYS, |context| handle_subscribe(context, SubscriptionType::ShardChannel), "Subscribes to shard channels.")
            .with_acl_resources(add_subscribed_channels).with_shard_channels(INSPECT_ALL_KEYS),
        define_command("unsubscribe [channel...]", -1, SUBSCRIPTION_FLAGS, NO_KEYS, |context| handle_unsubscribe(context, SubscriptionType::Channel), "Unsubscribes from the given channels, or from all."),
        define_command("punsubscribe [pattern...]", -1, SUBSCRIPTION_FLAGS, NO_KEYS, |context| handle_unsubscribe(context, SubscriptionType::Pattern), "Unsubscribes from the given patterns, or from all."),
        define_command("sunsubscribe [channel...]", -1, SUBSCRIPTION_FLAGS, NO_KEYS, |context| handle_unsubscribe(context, SubscriptionType::ShardChannel), "Unsubscribes from the given shard channels, or from all.")
            .with_shard_channels(INSPECT_ALL_KEYS),
        define_container("pubsub", "Describes the subscriptions.").with_flags(ANY_STATE),
        define_command("pubsub|channels [pattern]", -2, NONE, NO_KEYS, |context| handle_pubsub_channels(context, SubscriptionType::Channel), "Returns the channels that have subscribers."),
        define_command("pubsub|shardchannels [pattern]", -2, NONE, NO_KEYS, |context| handle_pubsub_channels(context, SubscriptionType::ShardChannel), "Returns the shard channels that have subscribers."),
        define_command("pubsub|numsub [channel...]", -2, NONE, NO_KEYS, |context| handle_pubsub_numsub(context, SubscriptionType::Channel), "Counts the subscribers of channels."),
        define_command("pubsub|shardnumsub [channel...]", -2, NONE, NO_KEYS, |context| handle_pubsub_numsub(context, SubscriptionType::ShardChannel), "Counts the subscribers of shard channels."),
        define_command("pubsub|numpat", 2, NONE, NO_KEYS, handle_pubsub_numpat, "Counts the patterns that have subscribers."),
    ];
    CommandGroup { name: "pubsub", acl_category: Some("pubsub"), commands }
}

fn add_published_channel<'a>(args: Args<'a>, request: &mut AclRequest<'a>) {
    request.channels.push(ChannelTarget::Name(args.get_argument(1)));
}

fn add_subscribed_channels<'a>(args: Args<'a>, request: &mut AclRequest<'a>) {
    request.channels.extend(args.skip(1).iter().map(ChannelTarget::Name));
}

fn add_subscribed_patterns<'a>(args: Args<'a>, request: &mut AclRequest<'a>) {
    request.channels.extend(args.skip(1).iter().map(ChannelTarget::Pattern));
}

fn handle_publish(context: &mut CommandContext, subscription_type: SubscriptionType) -> CommandResult {
    // Publish even if no memory can be reclaimed. The slowest subscribers are disconnected instead.
    let reservation = reserve_memory(context.store, context.args.get_span_bytes(), MemoryPurpose::Temporary);
    let receiver_count = context.server.events.publish_message(
        subscription_type,
        context.args.get_argument(1),
        context.args.get_argument(2),
    );
    if let Some(cluster) = &context.server.cluster {
        cluster.publish_message(
            subscription_type == SubscriptionType::ShardChannel,
            context.args.get_argument(1),
            context.args.get_argument(2),
        );
    }
    drop(reservation);
    if receiver_count > 0 {
        enforce_memory_limit(context.server, context.store);
    }
    context.reply.write_count(receiver_count);
    Ok(())
}

fn handle_subscribe(context: &mut CommandContext, subscription_type: SubscriptionType) -> CommandResult {
    let subscription_names = context.args.skip(1);
    context.store.check_reservation(
        subscription_names.iter().map(PubSubRegistry::estimate_subscription_bytes).sum(),
    )?;
    context.session.is_subscribed = true;
    for name in subscription_names.iter() {
        context.server.events.add_subscription(&context.session.client, subscription_type, name);
        write_subscription_reply(context, subscription_type, Some(name));
    }
    Ok(())
}

fn handle_unsubscribe(context: &mut CommandContext, subscription_type: SubscriptionType) -> CommandResult {
    let unsubscribe = |context: &mut CommandContext, name: &[u8]| {
        context.server.events.remove_subscription(&context.session.client, subscription_type, name);
        // Flush messages first: after the last confirmation, a RESP2 client would parse one as a command
        // reply.
        context.drain_push_queue();
        write_subscription_reply(context, subscription_type, Some(name));
    };
    if context.args.len() > 1 {
        context.args.skip(1).iter().for_each(|name| unsubscribe(context, name));
    } else {
        match &context.session.client.list_subscriptions(subscription_type)[..] {
            [] => write_subscription_reply(context, subscription_type, None),
            names => names.iter().for_each(|name| unsubscribe(context, name)),
        }
    }
    context.session.is_subscribed = context.session.client.is_subscribed();
    Ok(())
}

/// Writes the confirmation of a subscription change. Shard channels are counted separately from other types.
fn write_subscription_reply(
    context: &mut CommandContext,
    subscription_type: SubscriptionType,
    name: Option<&[u8]>,
) {
    let counted_types = SubscriptionType::ALL.into_iter().filter(|&other_type| {
        (other_type == SubscriptionType::ShardChannel)
            == (subscription_type == SubscriptionType::ShardChannel)
    });
    context.reply.write_push_header(3);
    context.reply.write_bulk(context.command.name);
    context.reply.write_bulk_or_null(name);
    context.reply.write_count(
        counted_types
            .map(|subscription_type| context.session.client.count_subscriptions(subscription_type))
            .sum(),
    );
}

fn handle_pubsub_channels(
    context: &mut CommandContext,
    subscription_type: SubscriptionType,
) -> CommandResult {
    if context.args.len() > 3 {
        return Err(CommandError::from_subcommand_syntax(context.args));
    }
    let mut encoded_names = ReplyWriter::new(&context.server.store.budget, context.reply.protocol);
    let mut channel_count = 0;
    context.server.events.pubsub.visit_names(subscription_type, |name| {
        if !encoded_names.exceeds_hard_limit()
            && context.args.get(2).is_none_or(|pattern| glob::matches_pattern(pattern, name))
        {
            encoded_names.write_bulk(name);
            channel_count += 1;
        }
    });
    if encoded_names.exceeds_hard_limit() {
        return Err(CommandError::ReplyTooLarge);
    }
    context.reply.write_array_header(channel_count);
    context.reply.append(&mut encoded_names);
    Ok(())
}

fn handle_pubsub_numsub(context: &mut CommandContext, subscription_type: SubscriptionType) -> CommandResult {
    let channel_names = context.args.skip(2);
    context.reply.write_array_header(2 * channel_names.len());
    for channel_name in channel_names.iter() {
        context.reply.write_bulk(channel_name);
        context
            .reply
            .write_count(context.server.events.pubsub.count_subscribers(subscription_type, channel_name));
    }
    Ok(())
}

fn handle_pubsub_numpat(context: &mut CommandContext) -> CommandResult {
    context.reply.write_count(context.server.events.pubsub.count_names(SubscriptionType::Pattern));
    Ok(())
}

#[cfg(test)]
mod tests;
