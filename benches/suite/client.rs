//! The load generator's client. To be faster than every server, it counts replies without decoding them.

use std::fmt::NumBuffer;
use std::io;

use bytes::{Buf, BytesMut};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::{
    servers::Server,
    transport::{self, DuplexStream, Transport},
};

const READ_BUFFER_BYTES: usize = 64 * 1024;
const HOST_HEADER: &[u8] = b"host: localhost";

/// Encoded commands that are sent in one write.
#[derive(Clone, Default)]
pub struct RequestBatch {
    bytes: Vec<u8>,
    command_count: usize,
    is_http: bool,
}

impl RequestBatch {
    /// Adds a read of the key numbered `key_index`, as RESP or HTTP depending on the connection.
    pub fn push_get(&mut self, key_index: usize) {
        match self.is_http {
            true => self.push_text_request(&[
                format!("GET /caches/key/{key_index:012} HTTP/1.1").as_bytes(),
                HOST_HEADER,
                b"",
            ]),
            false => _ = self.begin_command(2).push_argument("GET").push_numbered_name("key:", key_index),
        }
    }

    pub fn push_set(&mut self, key_index: usize, value: &[u8]) {
        if self.is_http {
            let http_head =
                format!("PUT /caches/key/{key_index:012} HTTP/1.1\r\ncontent-length: {}", value.len());
            self.push_text_request(&[http_head.as_bytes(), HOST_HEADER, b""]);
            self.push_bytes(value);
        } else {
            self.begin_command(3)
                .push_argument("SET")
                .push_numbered_name("key:", key_index)
                .push_argument(value);
        }
    }

    pub fn is_full(&self) -> bool {
        self.bytes.len() > 16 * READ_BUFFER_BYTES
    }

    /// Starts a command. The caller must then push `argument_count` arguments, including the command name.
    pub fn begin_command(&mut self, argument_count: usize) -> &mut Self {
        self.command_count += 1;
        self.push_header(b'*', argument_count)
    }

    pub fn push_command(&mut self, arguments: &[&str]) {
        self.begin_command(arguments.len());
        for argument in arguments {
            self.push_argument(argument);
        }
    }

    /// Adds `lines`, each followed by CRLF, as one memcached meta command or HTTP request head.
    pub fn push_text_request(&mut self, lines: &[&[u8]]) {
        self.command_count += 1;
        for line in lines {
            self.push_bytes(line).push_bytes(b"\r\n");
        }
    }

    pub fn push_argument(&mut self, argument: impl AsRef<[u8]>) -> &mut Self {
        self.push_header(b'$', argument.as_ref().len()).push_bytes(argument.as_ref()).push_bytes(b"\r\n")
    }

    pub fn push_integer(&mut self, number: usize) -> &mut Self {
        self.push_argument(number.format_into(&mut NumBuffer::new()))
    }

    /// Adds an argument of `prefix` and `number` zero-padded to 12 digits, the key format of redis-benchmark.
    pub fn push_numbered_name(&mut self, prefix: &str, number: usize) -> &mut Self {
        const ZEROS: &[u8] = b"000000000000";
        let mut buffer = NumBuffer::new();
        let digits = number.format_into(&mut buffer).as_bytes();
        self.push_header(b'$', prefix.len() + ZEROS.len());
        self.push_bytes(prefix.as_bytes())
            .push_bytes(&ZEROS[digits.len()..])
            .push_bytes(digits)
            .push_bytes(b"\r\n")
    }

    fn push_header(&mut self, type_byte: u8, length: usize) -> &mut Self {
        self.push_bytes(&[type_byte])
            .push_bytes(length.format_into(&mut NumBuffer::new()).as_bytes())
            .push_bytes(b"\r\n")
    }

    fn push_bytes(&mut self, bytes: &[u8]) -> &mut Self {
        self.bytes.extend_from_slice(bytes);
        self
    }
}

/// Reply counters for one connection, including the elements of nested arrays.
#[derive(Clone, Copy, Default)]
pub struct ReplyStats {
    pub string_count: u64,
    pub null_count: u64,
    pub oom_error_count: u64,
    pub last_integer: i64,
}

pub struct Client {
    pub batch: RequestBatch,
    pub reply_stats: ReplyStats,
    /// True for peers: at `maxmemory`, Redis 8.8 rejects a few writes even with eviction on. Larder must not.
    allows_oom_errors: bool,
    stream: Box<dyn DuplexStream>,
    input: BytesMut,
}

impl Client {
    pub async fn connect(server: &Server) -> io::Result<Self> {
        Ok(Self {
            batch: RequestBatch { is_http: server.transport == Transport::Http, ..RequestBatch::default() },
            reply_stats: ReplyStats::default(),
            allows_oom_errors: server.is_peer(),
            stream: transport::connect_to_server(server).await?,
            input: BytesMut::new(),
        })
    }

    /// Sends the batch and reads all of its replies. Fails on an error reply.
    pub async fn execute_batch(&mut self) -> io::Result<()> {
        self.stream.write_all(&self.batch.bytes).await?;
        self.stream.flush().await?;
        self.batch.bytes.clear();
        let mut pending_reply_count = std::mem::take(&mut self.batch.command_count);
        loop {
            self.count_replies(&mut pending_reply_count)?;
            if pending_reply_count == 0 {
                return Ok(());
            }
            self.read_input().await?;
        }
    }

    /// Discards pushed messages. Returns an error when the server closes the connection.
    pub async fn discard_messages(&mut self) -> io::Result<()> {
        loop {
            self.input.clear();
            self.read_input().await?;
        }
    }

    async fn read_input(&mut self) -> io::Result<()> {
        self.input.reserve(READ_BUFFER_BYTES);
        match self.stream.read_buf(&mut self.input).await? {
            0 => Err(io::Error::other("connection closed by the server")),
            _ => Ok(()),
        }
    }

    /// Consumes complete frames from the input and decrements `pending_reply_count` for each. An array header
    /// increases `pending_reply_count` by its element count.
    fn count_replies(&mut self, pending_reply_count: &mut usize) -> io::Result<()> {
        let mut unparsed_input = &self.input[..];
        while *pending_reply_count > 0
            && let Some(newline_index) = unparsed_input.iter().position(|&byte| byte == b'\n')
        {
            let mut frame_len = newline_index + 1;
            match &unparsed_input[..frame_len] {
                b"$-1\r\n" | b"*-1\r\n" | b"EN\r\n" => self.reply_stats.null_count += 1,
                [b'+', ..] | [b'H', b'D', ..] => {}
                [b':', digits @ .., b'\r', _] => self.reply_stats.last_integer = parse_integer(digits),
                [b'*', digits @ .., b'\r', _] => *pending_reply_count += parse_integer(digits) as usize,
                [b'$', digits @ .., b'\r', _] | [b'V', b'A', b' ', digits @ .., b'\r', _] => {
                    frame_len += parse_integer(digits) as usize + 2;
                    if frame_len > unparsed_input.len() {
                        break;
                    }
                    self.reply_stats.string_count += 1;
                }
                line if line.starts_with(b"HTTP/1.1 2") => match parse_http_response_length(unparsed_input) {
                    Some(response_length) if response_length <= unparsed_input.len() => {
                        frame_len = response_length
                    }
                    _ => break,
                },
                line if self.allows_oom_errors && line.starts_with(b"-OOM") => {
                    self.reply_stats.oom_error_count += 1
                }
                line => return Err(io::Error::other(format!("unexpected reply: {}", line.escape_ascii()))),
            }
            unparsed_input = &unparsed_input[frame_len..];
            *pending_reply_count -= 1;
        }
        self.input.advance(self.input.len() - unparsed_input.len());
        Ok(())
    }
}

/// Returns the total length of the HTTP response at the start of `bytes`, or `None` if its head is incomplete.
fn parse_http_response_length(bytes: &[u8]) -> Option<usize> {
    let http_head = str::from_utf8(&bytes[..memchr::memmem::find(bytes, b"\r\n\r\n")? + 4]).ok()?;
    let content_length = http_head.lines().find_map(|line| line.strip_prefix("content-length: "));
    Some(http_head.len() + content_length.map_or(0, |digits| parse_integer(digits.as_bytes()) as usize))
}

fn parse_integer(digits: &[u8]) -> i64 {
    match digits {
        [b'-', magnitude @ ..] => -parse_integer(magnitude),
        _ => digits.iter().fold(0, |number, digit| number * 10 + i64::from(digit & 0xf)),
    }
}
