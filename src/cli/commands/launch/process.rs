//! Runs the agent until it ends by itself, and passes on the signals that ask it to.

use std::process::{Child, Command, ExitCode, ExitStatus};
use std::time::Duration;

use anyhow::{Context, Result};

use crate::cli::shared::signals::ShutdownSignals;

const EXIT_POLL: Duration = Duration::from_millis(100);

/// Returns the agent's exit code. Ctrl-C reaches the agent from the terminal, and is its own to act on.
pub async fn supervise(mut command: Command) -> Result<ExitCode> {
    let signals = ShutdownSignals::listen()?;
    let mut agent =
        command.spawn().with_context(|| format!("cannot start {}", command.get_program().display()))?;
    let mut relay = SignalRelay::new(signals)?;
    loop {
        if let Some(status) = agent.try_wait()? {
            return Ok(exit_code(status));
        }
        _ = tokio::time::timeout(EXIT_POLL, relay.pass_on(&agent)).await;
    }
}

/// The code as a shell gives it: after a fatal signal, 128 plus the signal's number.
fn exit_code(status: ExitStatus) -> ExitCode {
    let code = status.code();
    #[cfg(unix)]
    let code = code.or(std::os::unix::process::ExitStatusExt::signal(&status).map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, Into::into)
}

struct SignalRelay {
    signals: ShutdownSignals,
    #[cfg(unix)]
    hangup: tokio::signal::unix::Signal,
    #[cfg(unix)]
    quit: tokio::signal::unix::Signal,
}

#[cfg(unix)]
impl SignalRelay {
    /// Call this only once the agent runs, so that the agent inherits what `nohup` ignores.
    fn new(signals: ShutdownSignals) -> std::io::Result<Self> {
        use tokio::signal::unix::{SignalKind, signal};
        Ok(Self { signals, hangup: signal(SignalKind::hangup())?, quit: signal(SignalKind::quit())? })
    }

    async fn pass_on(&mut self, agent: &Child) {
        use nix::sys::signal::{Signal, kill};

        use crate::cli::shared::signals::ShutdownSignal;

        let signal = tokio::select! {
            ShutdownSignal::Terminate = self.signals.next() => Signal::SIGTERM,
            _ = self.hangup.recv() => Signal::SIGHUP,
            _ = self.quit.recv() => Signal::SIGQUIT,
        };
        // The agent has not been waited for, so the id is still its own.
        _ = kill(nix::unistd::Pid::from_raw(agent.id().cast_signed()), signal);
    }
}

#[cfg(windows)]
impl SignalRelay {
    fn new(signals: ShutdownSignals) -> std::io::Result<Self> {
        Ok(Self { signals })
    }

    /// The console tells the agent too. Listening keeps the server there while it ends.
    async fn pass_on(&mut self, _agent: &Child) {
        self.signals.next().await;
    }
}
