//! Where a flag's value comes from: the command line, then the environment, then the file that `--config` names.

use std::ffi::OsString;
use std::path::PathBuf;

use anyhow::{Context, Result};
use clap::builder::{BoolishValueParser, OsStringValueParser, TypedValueParser, ValueParser};
use clap::parser::ValueSource;
use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};

use super::{config_file, paths};

/// Two flags for one setting, so either one overrides both in the config file.
pub const MODE_FLAGS: [&str; 2] = ["thinking_mode", "clear_thinking"];

pub struct FlagMatches {
    /// The whole command line, with the config file's flags added.
    pub all: ArgMatches,
    /// The subcommand's flags from the command line and the environment alone.
    before_file: ArgMatches,
}

impl FlagMatches {
    /// The command line or the environment, if either sets the flag. A stronger source compares as greater.
    pub fn source(&self, id: &str) -> Option<ValueSource> {
        explicit_source(&self.before_file, id)
    }

    pub fn is_typed(&self, id: &str) -> bool {
        self.source(id) == Some(ValueSource::CommandLine)
    }
}

/// Adds `--config` and the environment variables to each subcommand that has flags.
pub fn add_to(command: Command) -> Command {
    let config = Arg::new("config")
        .long("config")
        .value_name("FILE")
        .value_parser(value_parser!(PathBuf))
        .help("Read flags from this TOML file, as in: cache-dir = \"~/kv\"")
        .help_heading(None);
    command.mut_subcommands(|subcommand| {
        if subcommand.get_arguments().all(Arg::is_positional) {
            return subcommand;
        }
        subcommand.arg(&config).mut_args(with_variable)
    })
}

/// Gives a flag its environment variable, in which a switch may be `1` or `yes`, and a path may start with `~`.
fn with_variable(arg: Arg) -> Arg {
    let Some(flag) = arg.get_long() else { return arg };
    let variable = format!("RUMINATE_{}", flag.replace('-', "_").to_uppercase());
    let arg = arg.env(variable).hide_env(true);
    if matches!(arg.get_action(), ArgAction::SetTrue) {
        arg.value_parser(BoolishValueParser::new())
    } else if arg.get_value_parser().type_id() == ValueParser::path_buf().type_id() {
        arg.value_parser(OsStringValueParser::new().try_map(paths::expand_path))
    } else {
        arg
    }
}

/// Parses this process's arguments twice: to find the config file, and then with its flags.
pub fn read(command: Command) -> Result<FlagMatches> {
    let (name, before_file) = command.clone().get_matches().remove_subcommand().context("name a command")?;
    let is_set = |id: &str| explicit_source(&before_file, id).is_some();
    let has_mode = MODE_FLAGS.into_iter().any(is_set);
    let is_overridden = |id: &str| is_set(id) || (has_mode && MODE_FLAGS.contains(&id));

    let mut words: Vec<OsString> = std::env::args_os().collect();
    if let Ok(Some(file)) = before_file.try_get_one::<PathBuf>("config") {
        let flags = config_file::read_flags(file, &command, &name, is_overridden)
            .with_context(|| file.display().to_string())?;
        let end = words.iter().position(|word| word == "--").unwrap_or(words.len());
        words.splice(end..end, flags.into_iter().map(OsString::from));
    }
    Ok(FlagMatches { all: command.get_matches_from(words), before_file })
}

fn explicit_source(matches: &ArgMatches, id: &str) -> Option<ValueSource> {
    // In a debug build, clap panics on an id that the subcommand lacks.
    if !matches.ids().any(|known| known == id) {
        return None;
    }
    matches.value_source(id).filter(|&source| source != ValueSource::DefaultValue)
}
