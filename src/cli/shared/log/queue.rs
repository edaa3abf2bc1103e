//! A bounded queue of log lines, and the thread that writes them.
//!
//! Only that thread ever waits for the output. While the queue is full, new lines are dropped.

use std::io::{self, Write};
use std::time::{Duration, Instant};

/// How long an exit waits for an output that nobody reads.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(1);

enum LogItem {
    Line(Vec<u8>),
    /// The thread answers once it has written every earlier line.
    Flush(flume::Sender<()>),
}

/// Each write is one line, which is queued or dropped whole.
#[derive(Clone)]
pub struct LogQueue(flume::Sender<LogItem>);

/// Waits, when dropped, until the queued lines are written.
pub struct FlushGuard(flume::Sender<LogItem>);

pub fn spawn(mut output: impl Write + Send + 'static, capacity: usize) -> io::Result<(LogQueue, FlushGuard)> {
    let (sender, items) = flume::bounded(capacity);
    std::thread::Builder::new().name("log".into()).spawn(move || {
        for item in items {
            // A failed write has nowhere to be reported.
            match item {
                LogItem::Line(line) => _ = output.write_all(&line),
                LogItem::Flush(done) => {
                    _ = output.flush();
                    _ = done.send(());
                }
            }
        }
    })?;
    Ok((LogQueue(sender.clone()), FlushGuard(sender)))
}

impl Write for LogQueue {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        _ = self.0.try_send(LogItem::Line(line.to_vec()));
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Drop for FlushGuard {
    fn drop(&mut self) {
        let deadline = Instant::now() + FLUSH_TIMEOUT;
        let (done, flushed) = flume::bounded(1);
        if self.0.send_deadline(LogItem::Flush(done), deadline).is_ok() {
            _ = flushed.recv_deadline(deadline);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::spawn;

    #[test]
    fn dropping_the_guard_writes_every_queued_line_in_order() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (mut queue, guard) = spawn(file.reopen().unwrap(), 1000).unwrap();
        let lines: Vec<String> = (0..1000).map(|number| format!("{number}\n")).collect();
        for line in &lines {
            queue.write_all(line.as_bytes()).unwrap();
        }
        drop(guard);
        assert_eq!(std::fs::read_to_string(file.path()).unwrap(), lines.concat());
    }

    #[test]
    fn an_unread_output_blocks_neither_a_write_nor_the_exit() {
        let (_unread, pipe) = std::io::pipe().unwrap();
        let (mut queue, guard) = spawn(pipe, 4).unwrap();
        // One such line fills the pipe.
        let line = vec![b'x'; 2 << 20];
        for _ in 0..10 {
            queue.write_all(&line).unwrap();
        }
        drop(guard);
        assert!(!queue.0.is_empty());
    }
}
