//! A minimal blocking RESP client for the subcommands. It supports only string and error replies.

use std::io::{self, BufRead, BufReader, ErrorKind, Read, Write};
use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, TcpStream};
use std::time::Duration;

use crate::config::Config;

const MAX_LINE_BYTES: u64 = 4096;

/// Returns the IP address at which the local host reaches the server configured by `config`.
pub fn get_local_ip(config: &Config) -> Option<IpAddr> {
    Some(match config.bind.iter().min_by_key(|address| address.is_optional)?.ip {
        IpAddr::V4(Ipv4Addr::UNSPECIFIED) => Ipv4Addr::LOCALHOST.into(),
        IpAddr::V6(Ipv6Addr::UNSPECIFIED) => Ipv6Addr::LOCALHOST.into(),
        ip => ip,
    })
}

/// Connects to `address`. `timeout` applies to the connection attempt and to each later read.
pub fn connect_tcp(address: SocketAddr, timeout: Duration) -> io::Result<TcpStream> {
    let stream = TcpStream::connect_timeout(&address, timeout)?;
    stream.set_read_timeout(Some(timeout))?;
    Ok(stream)
}

trait DuplexStream: Read + Write {}

impl<S: Read + Write> DuplexStream for S {}

pub struct BlockingClient(BufReader<Box<dyn DuplexStream>>);

impl BlockingClient {
    pub fn new(stream: impl Read + Write + 'static) -> Self {
        Self(BufReader::new(Box::new(stream)))
    }

    /// Sends a command and returns its string reply. An error reply is returned as an `io::Error`.
    pub fn send_command(&mut self, arguments: &[&str]) -> io::Result<String> {
        let bulk_strings: String =
            arguments.iter().map(|argument| format!("${}\r\n{argument}\r\n", argument.len())).collect();
        self.0.get_mut().write_all(format!("*{}\r\n{bulk_strings}", arguments.len()).as_bytes())?;
        let mut reply_text = String::new();
        self.0.by_ref().take(MAX_LINE_BYTES).read_line(&mut reply_text)?;
        match reply_text.trim_end().split_at_checked(1) {
            Some(("+", _)) => {}
            Some(("$", bulk_length)) => {
                let bulk_length: u64 = bulk_length.parse().map_err(io::Error::other)?;
                reply_text.clear();
                self.0.by_ref().take(bulk_length.saturating_add(2)).read_to_string(&mut reply_text)?;
            }
            Some((_, error)) => return Err(io::Error::other(error.replace(char::is_control, " "))),
            None => return Err(io::Error::new(ErrorKind::UnexpectedEof, "the connection was closed")),
        }
        Ok(reply_text.trim_end().into())
    }
}
