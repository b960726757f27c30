//! LATENCY: the distribution of each command's durations, and the history of slow commands.

use std::fmt::Write;

use super::prelude::*;
use crate::command::instrumentation::LatencyHistory;
use crate::command::spec::define_container;
use crate::command::table;

/// The only event that LATENCY reports.
const EVENT_NAME: &str = "command";
const GRAPH_WIDTH_COLUMNS: u64 = 50;
const PER_NODE_TIPS: &[&str] = &[NONDETERMINISTIC, ALL_NODES, SPECIAL_REPLIES];

#[rustfmt::skip]
pub fn build_command_group() -> CommandGroup {
    let commands = vec![
        define_container("latency", "Inspects the durations of commands.").with_flags(ANY_STATE),
        define_command("latency|histogram [command...]", -2, ADMIN, NO_KEYS, handle_latency_histogram, "Returns the cumulative distribution of each command's durations.")
            .with_tips(PER_NODE_TIPS),
        define_command("latency|latest", 2, ADMIN, NO_KEYS, handle_latency_latest, "Returns the durations of the latest and the slowest slow command.")
            .with_tips(PER_NODE_TIPS),
        define_command("latency|history event", 3, ADMIN, NO_KEYS, handle_latency_history, "Returns the times and durations of the recent latency spikes.")
            .with_tips(PER_NODE_TIPS),
        define_command("latency|graph event", 3, ADMIN, NO_KEYS, handle_latency_graph, "Returns the recent latency spikes as a bar chart.")
            .with_tips(PER_NODE_TIPS),
        define_command("latency|doctor", 2, ADMIN, NO_KEYS, handle_latency_doctor, "Summarizes the recent latency spikes.")
            .with_tips(PER_NODE_TIPS),
        define_command("latency|reset [event...]", -2, ADMIN, NO_KEYS, handle_latency_reset, "Clears the recorded latency spikes.")
            .with_tips(&[ALL_NODES, SUM_REPLIES]),
    ];
    CommandGroup { name: "server", acl_category: None, commands }
}

fn handle_latency_histogram(context: &mut CommandContext) -> CommandResult {
    let requested_names = context.args.skip(2);
    let is_requested =
        |name: &str| requested_names.iter().any(|other| other.eq_ignore_ascii_case(name.as_bytes()));
    let histograms: Vec<_> = table::get_all_commands()
        .iter()
        .filter_map(|command| Some((command, context.server.stats.build_command_histogram(command)?)))
        .filter(|(command, _)| {
            requested_names.is_empty()
                || is_requested(command.name)
                || table::get_parent_name(command).is_some_and(is_requested)
        })
        .collect();
    let reply = &mut *context.reply;
    reply.write_map_header(histograms.len());
    for (command, histogram) in histograms {
        reply.write_bulk(command.name);
        reply.write_map_header(2);
        reply.write_bulk("calls");
        reply.write_integer(histogram.call_count as i64);
        reply.write_bulk("histogram_usec");
        let cumulative_counts = histogram.list_cumulative_counts();
        reply.write_map_header(cumulative_counts.len());
        for (bound_us, call_count) in cumulative_counts {
            reply.write_integer(bound_us as i64);
            reply.write_integer(call_count as i64);
        }
    }
    Ok(())
}

/// Returns the spikes of the event in argument 2, or of the only event if the command has no such argument.
fn get_history(context: &CommandContext) -> LatencyHistory {
    match context.args.get(2) {
        Some(event_name) if event_name != EVENT_NAME.as_bytes() => LatencyHistory::default(),
        _ => context.server.instrumentation.lock_slowlog().latency_history.clone(),
    }
}

fn handle_latency_latest(context: &mut CommandContext) -> CommandResult {
    let history = get_history(context);
    context.reply.write_array_header(history.spikes.back().iter().len());
    if let Some(spike) = history.spikes.back() {
        context.reply.write_array_header(4);
        context.reply.write_bulk(EVENT_NAME);
        for number in [spike.unix_seconds, spike.duration_ms as i64, history.max_duration_ms as i64] {
            context.reply.write_integer(number);
        }
    }
    Ok(())
}

fn handle_latency_history(context: &mut CommandContext) -> CommandResult {
    let spikes = get_history(context).spikes;
    context.reply.write_array_header(spikes.len());
    for spike in spikes {
        context.reply.write_array_header(2);
        context.reply.write_integer(spike.unix_seconds);
        context.reply.write_integer(spike.duration_ms as i64);
    }
    Ok(())
}

fn handle_latency_graph(context: &mut CommandContext) -> CommandResult {
    let LatencyHistory { spikes, max_duration_ms } = get_history(context);
    let (Some(low_ms), Some(high_ms)) = (
        spikes.iter().map(|spike| spike.duration_ms).min(),
        spikes.iter().map(|spike| spike.duration_ms).max(),
    ) else {
        let event_name = truncate_for_message(&context.args[2]);
        return Err(CommandError::other(format!("No samples available for event '{event_name}'")));
    };
    let now_seconds = context.server.store.clock.to_unix_ms(context.store.get_time_ms()) / 1000;
    let mut text =
        format!("{EVENT_NAME} - high {high_ms} ms, low {low_ms} ms (all time high {max_duration_ms} ms)\n");
    for spike in spikes {
        let bar = "#".repeat((spike.duration_ms * GRAPH_WIDTH_COLUMNS).div_ceil(high_ms) as usize);
        let age_seconds = (now_seconds - spike.unix_seconds).max(0);
        writeln!(text, "{age_seconds:>7} s ago {:>6} ms {bar}", spike.duration_ms)
            .expect("writing to a String cannot fail");
    }
    context.reply.write_verbatim_string(b"txt", text);
    Ok(())
}

fn handle_latency_doctor(context: &mut CommandContext) -> CommandResult {
    let LatencyHistory { spikes, max_duration_ms } = get_history(context);
    let total_ms: u64 = spikes.iter().map(|spike| spike.duration_ms).sum();
    let text = match total_ms.checked_div(spikes.len() as u64) {
        None => "No command has taken both 1 ms and 'slowlog-log-slower-than'.\n".to_owned(),
        Some(mean_ms) => format!(
            "{EVENT_NAME}: {} latency spikes (average {mean_ms} ms, all time high {max_duration_ms} ms). \
             SLOWLOG GET lists the commands.\n",
            spikes.len()
        ),
    };
    context.reply.write_verbatim_string(b"txt", text);
    Ok(())
}

fn handle_latency_reset(context: &mut CommandContext) -> CommandResult {
    let event_names = context.args.skip(2);
    let should_reset =
        event_names.is_empty() || event_names.iter().any(|event_name| event_name == EVENT_NAME.as_bytes());
    let history = &mut context.server.instrumentation.lock_slowlog().latency_history;
    context.reply.write_flag(should_reset && !std::mem::take(history).spikes.is_empty());
    Ok(())
}

#[cfg(test)]
mod tests {
    use crate::command::testing::TestClient;

    #[test]
    fn histogram_covers_every_call_of_requested_commands() {
        let mut client = TestClient::new();
        client.send_bytes(&b"SET a 1\r\nCLIENT ID\r\n".repeat(70));
        client.assert_transcript(
            r#"
            LATENCY HISTOGRAM get nope  -> []
            LATENCY HISTOGRAM SET set   -> ["set", ["calls", 70, "histogram_usec", [...
            LATENCY HISTOGRAM client    -> ["client|id", ["calls", 70, "histogram_usec", [...
        "#,
        );
        assert!(client.run_command(&["LATENCY", "HISTOGRAM", "set"]).ends_with(", 70]]]"));
        assert!(client.run_command(&["INFO", "latencystats"]).contains("latency_percentiles_usec_set:p50="));
        client.assert_transcript("CONFIG RESETSTAT -> OK \n LATENCY HISTOGRAM set -> []");
    }

    #[test]
    fn history_keeps_slowest_spike_of_each_second() {
        let mut client = TestClient::with_settings(&[("slowlog-log-slower-than", "-1")]);
        for (unix_seconds, duration_ms) in [(100, 20), (100, 90), (100, 30), (105, 40)] {
            client.server.instrumentation.lock_slowlog().latency_history.add_spike(unix_seconds, duration_ms);
        }
        client.assert_transcript(
            r#"
            LATENCY HISTORY command -> [[100, 90], [105, 40]]
            LATENCY HISTORY other   -> []
            LATENCY LATEST          -> [["command", 105, 40, 90]]
            LATENCY GRAPH command   -> "command - high 90 ms, low 40 ms (all time high 90 ms)\n...
            LATENCY DOCTOR          -> "command: 2 latency spikes (average 65 ms, all time high 90 ms)...
            LATENCY RESET other     -> 0
            LATENCY RESET           -> 1
            LATENCY LATEST          -> []
            LATENCY GRAPH command   -> ERR No samples available for event 'command'
        "#,
        );
    }
}
