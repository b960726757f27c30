//! Tests of the HTTP port, with a minimal client that adds no headers except Content-Length.

mod auth;
mod caches;
mod metrics;
mod pages;

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;

use crate::embedded::{IO_TIMEOUT, TestServer};

/// The start line and the headers of a request or a response.
#[derive(Clone)]
pub struct HttpHead(pub String);

impl HttpHead {
    pub fn read_from(stream: &mut impl BufRead) -> Self {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") && stream.read_line(&mut head).unwrap() > 0 {}
        Self(head)
    }

    /// Returns the value of the header `name`, or an empty string if it is missing.
    pub fn get_header(&self, name: &str) -> &str {
        let mut fields = self.0.lines().filter_map(|line| line.split_once(": "));
        fields.find(|(field_name, _)| field_name.eq_ignore_ascii_case(name)).map_or("", |(_, value)| value)
    }

    /// Returns the second field of the start line: a request's target, or a response's status.
    pub fn get_target_or_status(&self) -> &str {
        self.0.split(' ').nth(1).expect("the head has a first line")
    }
}

pub struct HttpResponse {
    pub status: u16,
    pub head: HttpHead,
    pub body: Vec<u8>,
}

impl HttpResponse {
    pub fn read_from(stream: TcpStream) -> Self {
        let mut stream = BufReader::new(stream);
        let mut body = Vec::new();
        let head = HttpHead::read_from(&mut stream);
        stream.read_to_end(&mut body).unwrap();
        Self { status: head.get_target_or_status().parse().unwrap(), head, body }
    }

    pub fn get_header(&self, name: &str) -> &str {
        self.head.get_header(name)
    }

    pub fn get_text(&self) -> &str {
        str::from_utf8(&self.body).unwrap()
    }

    pub fn parse_json(&self) -> serde_json::Value {
        assert_eq!(self.get_header("content-type"), "application/json");
        serde_json::from_slice(&self.body).unwrap()
    }

    #[track_caller]
    pub fn assert_status(self, expected_status: u16) -> Self {
        assert_eq!(self.status, expected_status, "{}", String::from_utf8_lossy(&self.body));
        self
    }

    #[track_caller]
    pub fn assert_error(self, expected_status: u16, error_code: &str) {
        assert_eq!(self.assert_status(expected_status).parse_json()["error"], error_code);
    }
}

impl TestServer {
    /// Sends a request without reading the response. `request_line` is a method and a target. It uses HTTP/1.0,
    /// so the response is never chunked and ends when the connection closes.
    pub fn start_request(&self, request_line: &str, headers: &[&str], body: &[u8]) -> TcpStream {
        let length_header = format!("Content-Length: {}", body.len());
        let headers = headers.iter().copied().chain((!body.is_empty()).then_some(&*length_header));
        let head = format!(
            "{request_line} HTTP/1.0\r\n{}\r\n",
            headers.map(|header| format!("{header}\r\n")).collect::<String>()
        );
        self.send_raw_http(&[head.as_bytes(), body].concat())
    }

    pub fn send_raw_http(&self, bytes: &[u8]) -> TcpStream {
        let mut stream = TcpStream::connect(self.http_address).unwrap();
        stream.set_read_timeout(Some(IO_TIMEOUT)).unwrap();
        stream.write_all(bytes).unwrap();
        stream
    }

    pub fn send_request(&self, request_line: &str, headers: &[&str]) -> HttpResponse {
        HttpResponse::read_from(self.start_request(request_line, headers, b""))
    }

    pub fn send_put(&self, target: &str, headers: &[&str], body: impl AsRef<[u8]>) -> HttpResponse {
        HttpResponse::read_from(self.start_request(&format!("PUT {target}"), headers, body.as_ref()))
    }

    /// Runs `command` over RESP. Its arguments are separated by spaces.
    pub fn run_redis_command(&self, command: &str) -> redis_protocol::resp2::types::OwnedFrame {
        self.connect().run_command(&command.split(' ').map(str::as_bytes).collect::<Vec<_>>())
    }
}
