//! The two settings that have two spellings: `MODEL` or `--model`, and `--thinking-mode` or `--clear-thinking`.
//!
//! `CommandLine::read` resolves each pair, before any command calls `get`.

use std::cmp::Ordering;
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
use clap::builder::BoolishValueParser;

use super::paths;
use super::sources::{FlagMatches, MODE_FLAGS};
use crate::ThinkingMode;
use crate::server::settings::defaults;

#[derive(clap::Args)]
pub struct ModelName {
    /// A .gguf file, a folder of safetensors, a short name such as glm-4.7-flash or owner/repo on the Hugging
    /// Face hub (either may end in :QUANT), or demo
    #[arg(index = 1, value_name = "MODEL", help_heading = None)]
    positional_model: Option<String>,
    /// The same as MODEL
    #[arg(long, short, default_value = "demo", value_parser = paths::expand_text)]
    model: Vec<String>,
    #[arg(skip)]
    is_typed: bool,
}

impl ModelName {
    /// Of several, as in a server's `--config`, this is the first.
    pub fn get(&self) -> &str {
        &self.model[0]
    }

    pub fn all(&self) -> &[String] {
        &self.model
    }

    /// Adds the models that follow `MODEL` on the command line.
    pub fn extend(&mut self, further: &mut Vec<String>) {
        self.model.append(further);
    }

    /// The model, if the command line itself named it, and not the environment or the config file.
    pub fn typed(&self) -> Option<&str> {
        self.is_typed.then(|| self.get())
    }

    /// Takes the argument in `MODEL`'s place, if it cannot be the model and so must be `chat`'s question.
    pub fn take_question(&mut self, has_other_model: bool) -> Option<String> {
        self.positional_model.take_if(|word| {
            let is_sentence = word.contains(char::is_whitespace) && !Path::new(word).exists();
            has_other_model || is_sentence
        })
    }

    pub fn resolve(&mut self, has_model_flag: bool, has_url: bool) -> Result<()> {
        self.is_typed = has_model_flag || self.positional_model.is_some();
        if let Some(name) = self.positional_model.take() {
            ensure!(!has_model_flag, "the model is named twice; leave out {name:?} or `--model`");
            ensure!(
                !has_url,
                "the server at `--url` has its own models; leave out {name:?}, or pick one with `--model`"
            );
            self.model = vec![paths::expand_text(&name).map_err(|problem| anyhow!("MODEL: {problem}"))?];
        }
        Ok(())
    }
}

#[derive(clap::Args)]
pub struct ModeFlags {
    /// preserved shows the model its earlier reasoning, and interleaved hides it; a request may choose otherwise
    /// [default: the model's own]
    #[arg(long, value_name = "MODE", value_parser = defaults::mode)]
    thinking_mode: Option<ThinkingMode>,
    /// The same in GLM's own words: true is interleaved, and false is preserved
    #[arg(long, value_name = "true|false", value_parser = BoolishValueParser::new(), hide_possible_values = true)]
    clear_thinking: Option<bool>,
}

impl ModeFlags {
    pub fn get(&self) -> Option<ThinkingMode> {
        self.thinking_mode
    }

    /// The flag from the stronger source wins. Two from the same source must agree.
    pub fn resolve(&mut self, matches: &FlagMatches) -> Result<()> {
        let Some(clears) = self.clear_thinking.take() else { return Ok(()) };
        let other = ThinkingMode::from_clear_thinking(clears);
        let mode = self.thinking_mode.get_or_insert(other);
        let [mode_source, clear_source] = MODE_FLAGS.map(|id| matches.source(id));
        match mode_source.cmp(&clear_source) {
            Ordering::Greater => {}
            Ordering::Less => *mode = other,
            Ordering::Equal => {
                ensure!(*mode == other, "`--thinking-mode` and `--clear-thinking` disagree; give one of them")
            }
        }
        Ok(())
    }
}
