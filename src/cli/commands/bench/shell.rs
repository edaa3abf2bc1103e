//! Runs the user's shell commands, each with a deadline.
//!
//! A command gets a process group of its own, so that all that it has started can be ended with it.

use std::collections::VecDeque;
use std::io::{self, Read};
use std::process::{Child, Command, ExitStatus, Stdio};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;

const EXIT_POLL: Duration = Duration::from_millis(2);
/// How much of the end of a command's output is kept.
const OUTPUT_BYTES: usize = 2000;
/// A process that has left the group may hold the output open for ever.
const OUTPUT_WAIT: Duration = Duration::from_secs(1);

#[derive(Default)]
pub struct Shell(Mutex<ShellState>);

#[derive(Default)]
struct ShellState {
    running: Option<Child>,
    is_closed: bool,
}

pub struct Ended {
    /// `None` if the command ran out of time.
    pub status: Option<ExitStatus>,
    pub time: Duration,
    /// The last that the command wrote.
    pub output: String,
}

impl Shell {
    /// Runs a [`command`], and then ends all that it has left running.
    pub fn run(&self, mut command: Command, limit: Duration) -> Result<Ended> {
        let (reader, writer) = io::pipe()?;
        let (sender, output) = flume::bounded(1);
        std::thread::spawn(move || sender.send(read_end(reader)));
        command.stdout(writer.try_clone()?).stderr(writer);
        let started = Instant::now();
        let status = self.wait_for(command, limit);
        let time = started.elapsed();
        self.kill();
        Ok(Ended { status: status?, time, output: output.recv_timeout(OUTPUT_WAIT).unwrap_or_default() })
    }

    /// Runs a command that starts a server, which lives on. So its output is dropped, as nobody would read it.
    pub fn run_launcher(&self, mut command: Command, limit: Duration) -> Result<Option<ExitStatus>> {
        command.stdout(Stdio::null()).stderr(Stdio::null());
        let status = self.wait_for(command, limit)?;
        match status {
            Some(_) => self.0.lock().running = None,
            None => self.kill(),
        }
        Ok(status)
    }

    /// Ends the running command, and starts no other.
    pub fn close(&self) {
        self.0.lock().is_closed = true;
        self.kill();
    }

    fn wait_for(&self, mut command: Command, limit: Duration) -> Result<Option<ExitStatus>> {
        let mut state = self.0.lock();
        ensure!(!state.is_closed, "the benchmark has ended");
        state.running = Some(command.spawn().context("cannot start a shell")?);
        drop((state, command));
        let started = Instant::now();
        while started.elapsed() < limit {
            if let Some(status) =
                self.0.lock().running.as_mut().context("the benchmark has ended")?.try_wait()?
            {
                return Ok(Some(status));
            }
            std::thread::sleep(EXIT_POLL);
        }
        Ok(None)
    }

    fn kill(&self) {
        if let Some(mut child) = self.0.lock().running.take() {
            kill_group(&child);
            _ = child.kill();
            _ = child.wait();
        }
    }
}

fn read_end(mut reader: impl Read) -> String {
    let mut end = VecDeque::new();
    let mut buffer = [0; 8192];
    while let Ok(count @ 1..) = reader.read(&mut buffer) {
        end.extend(&buffer[..count]);
        end.drain(..end.len().saturating_sub(OUTPUT_BYTES));
    }
    String::from_utf8_lossy(end.make_contiguous()).into_owned()
}

#[cfg(unix)]
pub fn command(line: &str) -> Command {
    let mut command = Command::new("/bin/sh");
    std::os::unix::process::CommandExt::process_group(&mut command, 0);
    command.arg("-c").arg(line).stdin(Stdio::null());
    command
}

#[cfg(windows)]
pub fn command(line: &str) -> Command {
    let mut command = Command::new("cmd");
    std::os::windows::process::CommandExt::raw_arg(&mut command, format!("/S /C \"{line}\""));
    command.stdin(Stdio::null());
    command
}

#[cfg(unix)]
fn kill_group(child: &Child) {
    use nix::sys::signal::{Signal, killpg};
    _ = killpg(nix::unistd::Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL);
}

#[cfg(windows)]
fn kill_group(child: &Child) {
    _ = Command::new("taskkill").args(["/T", "/F", "/PID", &child.id().to_string()]).output();
}
