//! `ruminate completions`: a shell's completion script.

use std::io::{self, Write};

pub fn run(shell: clap_complete::Shell, mut command: clap::Command) -> io::Result<()> {
    // `generate` panics on a failed write, as to a closed pipe.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut command, "ruminate", &mut script);
    io::stdout().write_all(&script)
}
