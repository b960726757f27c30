//! PUBLISH throughput, with subscribers that read messages as fast as they arrive.

use std::{io, time::Duration};

use crate::{
    RowFilter,
    comparison::Comparison,
    load::{CHANNEL, Workload},
    servers::ServerLauncher,
};

pub fn run_group(launcher: &ServerLauncher, filter: &RowFilter) -> io::Result<()> {
    Comparison {
        group: "publish",
        description: "one channel",
        memory_limit: "1gb",
        round_duration: Duration::from_millis(250),
        prepare_server: &|_| Ok(()),
        rows: vec![
            create_publish_workload(64, 1, 64),
            create_publish_workload(64, 20, 16),
            create_publish_workload(4096, 20, 1),
        ],
    }
    .run_rows(launcher, filter)
}

fn create_publish_workload(message_bytes: usize, subscriber_count: usize, pipeline_depth: usize) -> Workload {
    let message = "x".repeat(message_bytes);
    let name = format!("PUBLISH {message_bytes} B to {subscriber_count}");
    Workload::new(&name, pipeline_depth, move |batch, _| batch.push_command(&["PUBLISH", CHANNEL, &message]))
        .with_subscriber_count(subscriber_count)
}
