//! Raw sockets, for what no HTTP client would send.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::Duration;

use serde_json::Value;

use super::server::Server;

/// Sends these bytes on a connection of their own, and leaves it open.
pub fn connect(url: &str, bytes: &str) -> TcpStream {
    let mut socket = TcpStream::connect(url.strip_prefix("http://").unwrap()).unwrap();
    socket.set_read_timeout(Some(Duration::from_secs(120))).unwrap();
    socket.write_all(bytes.as_bytes()).unwrap();
    socket
}

pub fn post_unread(server: &Server, path: &str, body: &Value) -> TcpStream {
    let body = body.to_string();
    connect(&server.url, &format!("POST {path} HTTP/1.1\r\nContent-Length: {}\r\n\r\n{body}", body.len()))
}

/// All that comes until the server hangs up.
pub fn read_until_closed(mut socket: TcpStream) -> String {
    let mut text = String::new();
    socket.read_to_string(&mut text).unwrap();
    text
}

pub fn raw_get(url: &str, path: &str, header: &str) -> String {
    read_until_closed(connect(url, &format!("GET {path} HTTP/1.1\r\n{header}\r\nConnection: close\r\n\r\n")))
}
