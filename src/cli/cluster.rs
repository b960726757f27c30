//! `larder cluster`: prints the status of a node's cluster, or removes the node from it.

use std::error::Error;
use std::io::{Write, stdout};
use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::Duration;

use tokio_rustls::rustls::pki_types::ServerName;
use tokio_rustls::rustls::{ClientConnection, StreamOwned};

use super::client::{BlockingClient, connect_tcp, get_local_ip};
use crate::config::Config;
use crate::memory::MIB;
use crate::tls::build_client_config;

const IO_TIMEOUT: Duration = Duration::from_secs(5);
const POLL_INTERVAL: Duration = Duration::from_millis(200);

pub fn print_cluster_status(config: &Config) -> Result<(), Box<dyn Error>> {
    let mut client = connect_to_local_node(config)?;
    let cluster_info = client.send_command(&["CLUSTER", "INFO"])?;
    let nodes = client.send_command(&["CLUSTER", "NODES"])?;
    let [state, epoch, migrating_slot_count] = ["state", "current_epoch", "slots_moving"]
        .map(|name| find_info_field(&cluster_info, &format!("cluster_{name}")).unwrap_or("?"));
    let mut output = stdout();
    writeln!(output, "state {state}, epoch {epoch}, {migrating_slot_count} slots moving")?;
    writeln!(
        output,
        "{:<9} {:<22} {:<20} {:>6} {:>16} {:>8}",
        "ID", "ADDRESS", "ROLE", "SLOTS", "MEMORY (MiB)", "LAG"
    )?;
    let nodes: Vec<Vec<&str>> = nodes.lines().map(|line| line.split([' ', '@']).collect()).collect();
    let node_infos: Vec<String> = (nodes.iter())
        .map(|node| node.get(1).and_then(|address| fetch_node_info(config, address)).unwrap_or_default())
        .collect();
    let parse_info_number = |node_index: usize, name| {
        find_info_field(&node_infos[node_index], name).and_then(|text| text.parse::<usize>().ok())
    };
    for (node_index, node) in nodes.iter().enumerate() {
        let [id, address, _bus, _flags, primary_id, _, _, _, _, slot_ranges @ ..] = &node[..] else {
            continue;
        };
        let primary_index = nodes.iter().position(|node| node[0] == *primary_id);
        let role = primary_index.map_or("primary".into(), |_| format!("replica of {primary_id:.8}"));
        let memory_column =
            parse_info_number(node_index, "used_memory").zip(parse_info_number(node_index, "maxmemory"));
        let memory_column = memory_column.map_or("unreachable".into(), |(used_bytes, max_bytes)| {
            format!("{} of {}", used_bytes / MIB, max_bytes / MIB)
        });
        let replication_lag = primary_index.map(|primary_index| {
            parse_info_number(primary_index, "master_repl_offset")
                .zip(parse_info_number(node_index, "slave_repl_offset"))
        });
        let replication_lag = match replication_lag {
            Some(Some((primary_offset, replica_offset))) => {
                primary_offset.saturating_sub(replica_offset).to_string()
            }
            Some(None) => "copying".into(),
            None => "-".into(),
        };
        let slot_count: usize = slot_ranges.iter().filter_map(|range| count_slots_in_range(range)).sum();
        writeln!(
            output,
            "{id:<9.8} {address:<22} {role:<20} {slot_count:>6} {memory_column:>16} {replication_lag:>8}"
        )?;
    }
    Ok(())
}

/// Sends CLUSTER LEAVE, and waits until the node is removed from the topology.
pub fn leave_cluster(config: &Config) -> Result<(), Box<dyn Error>> {
    let mut client = connect_to_local_node(config)?;
    client.send_command(&["CLUSTER", "LEAVE"])?;
    while find_info_field(&client.send_command(&["CLUSTER", "INFO"])?, "cluster_my_epoch") != Some("0") {
        std::thread::sleep(POLL_INTERVAL);
    }
    Ok(writeln!(stdout(), "the node has left the cluster, and is stopping")?)
}

fn fetch_node_info(config: &Config, address: &str) -> Option<String> {
    let (host, port) = address.rsplit_once(':')?;
    connect_to_node(config, host, port.parse().ok()?)
        .ok()?
        .send_command(&["INFO", "memory", "replication"])
        .ok()
}

fn find_info_field<'a>(info: &'a str, field_name: &str) -> Option<&'a str> {
    info.lines().find_map(|line| line.strip_prefix(field_name)?.strip_prefix(':'))
}

fn count_slots_in_range(range: &str) -> Option<usize> {
    let (first_slot, last_slot) = range.split_once('-').unwrap_or((range, range));
    (last_slot.parse::<usize>().ok()? + 1).checked_sub(first_slot.parse().ok()?)
}

fn connect_to_local_node(config: &Config) -> Result<BlockingClient, String> {
    let host = get_local_ip(config).ok_or("no listen address is configured")?.to_string();
    let port = if config.announces_tls() { config.tls_port } else { config.port };
    connect_to_node(config, &host, port).map_err(|error| format!("{host}:{port}: {error}"))
}

fn connect_to_node(config: &Config, host: &str, port: u16) -> Result<BlockingClient, Box<dyn Error>> {
    let stream =
        connect_tcp((host, port).to_socket_addrs()?.next().ok_or("the host has no address")?, IO_TIMEOUT)?;
    let mut client = if config.announces_tls() {
        let server_name = ServerName::try_from(host.to_owned())?;
        BlockingClient::new(StreamOwned::new(
            ClientConnection::new(Arc::new(build_client_config(config)?), server_name)?,
            stream,
        ))
    } else {
        BlockingClient::new(stream)
    };
    if let Some(password) = &config.requirepass {
        client.send_command(&["AUTH", password.expose_secret()])?;
    }
    Ok(client)
}
