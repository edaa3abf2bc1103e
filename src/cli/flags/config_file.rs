//! Reads the TOML file that `--config` names, whose keys are flags.

use std::path::Path;

use anyhow::{Context, Result, anyhow, bail};
use clap::builder::ValueParser;
use clap::{Arg, ArgAction, Command};
use toml::Value;

const BACKSLASH_FIX: &str = "in double quotes a backslash begins an escape; put a path in single quotes, as in 'C:\\models', or write it with /";

/// The file's settings for the subcommand `name`, as flags. Those whose ids are `is_overridden` are left out.
pub fn read_flags(
    file: &Path,
    command: &Command,
    name: &str,
    is_overridden: impl Fn(&str) -> bool,
) -> Result<Vec<String>> {
    let text = std::fs::read_to_string(file).context("cannot be read as UTF-8 text")?;
    let table: toml::Table = text.parse().map_err(|error| syntax_error(&text, &error))?;
    let subcommand = command.find_subcommand(name).context("name a command")?;
    let mut seen = Vec::new();
    let mut flags = Vec::new();
    for (key, value) in &table {
        let flag = key.trim_start_matches('-').replace('_', "-").to_lowercase();
        if value.is_table() {
            bail!("[{key}] is a section; put every key at the top of the file");
        }
        if seen.contains(&flag) {
            bail!("`{flag}` is set twice; keep one");
        }
        seen.push(flag.clone());
        let Some(arg) = find_flag(subcommand, &flag) else {
            // One file serves every command.
            if command.get_subcommands().any(|other| find_flag(other, &flag).is_some()) {
                continue;
            }
            bail!("`{key}` is no setting; the keys are the flags of `ruminate {name} --help`");
        };
        if !is_overridden(arg.get_id().as_str()) {
            flags.extend(as_flags(arg, &flag, value).with_context(|| format!("`{key}`"))?);
        }
    }
    Ok(flags)
}

fn find_flag<'a>(subcommand: &'a Command, flag: &str) -> Option<&'a Arg> {
    subcommand.get_arguments().find(|arg| arg.get_long() == Some(flag) && flag != "config")
}

/// Names the line and does not quote it, as it may hold an API key.
fn syntax_error(text: &str, error: &toml::de::Error) -> anyhow::Error {
    let start = error.span().map_or(0, |span| span.start);
    let line = text.bytes().take(start).filter(|&byte| byte == b'\n').count() + 1;
    if text.lines().nth(line - 1).is_some_and(|line| line.contains('\\')) {
        return anyhow!("line {line} is not TOML; {BACKSLASH_FIX}");
    }
    anyhow!("line {line} is not TOML ({}); write key = \"text\", a number, or true", error.message())
}

/// `"C:\temp\new"` is valid TOML, for a text with a tab and a newline in it.
fn is_mangled_path(arg: &Arg, text: &str) -> bool {
    let takes_path = arg.get_value_parser().type_id() == ValueParser::path_buf().type_id()
        || matches!(arg.get_long(), Some("model" | "chat-template"));
    takes_path && text.contains(char::is_control)
}

fn as_flags(arg: &Arg, flag: &str, value: &Value) -> Result<Vec<String>> {
    let is_switch = matches!(arg.get_action(), ArgAction::SetTrue);
    let may_stand_alone = is_switch || arg.get_num_args().is_some_and(|count| count.min_values() == 0);
    let values = match value {
        Value::Boolean(is_on) if may_stand_alone => {
            return Ok(Vec::from_iter(is_on.then(|| format!("--{flag}"))));
        }
        _ if is_switch => bail!("write true or false, without quotes"),
        Value::Array(values) => values.as_slice(),
        value => std::slice::from_ref(value),
    };
    let as_flag = |value: &Value| match value {
        Value::String(text) if is_mangled_path(arg, text) => bail!(BACKSLASH_FIX),
        Value::String(text) => Ok(format!("--{flag}={text}")),
        Value::Integer(number) => Ok(format!("--{flag}={number}")),
        Value::Float(number) => Ok(format!("--{flag}={number}")),
        Value::Boolean(truth) => Ok(format!("--{flag}={truth}")),
        _ => bail!("write text in quotes, a number, or true or false"),
    };
    let flags = values.iter().map(as_flag).collect::<Result<Vec<_>>>()?;

    // The flags are parsed on trial here, so that the error can name the file.
    let trial = Command::new("").no_binary_name(true).arg(arg).try_get_matches_from(&flags);
    if let Err(error) = trial {
        let text = error.to_string();
        bail!("{}", text.lines().next().unwrap_or_default().trim_start_matches("error: "));
    }
    Ok(flags)
}
