//! Makes up a session of given sizes.

use anyhow::{Result, ensure};
use clap::value_parser;

use super::words::{self, Words};
use super::{Session, agent_day};
use crate::Message;

const DEFAULT_TURNS: u32 = 6;
/// Twice the longest context of any model.
const MAX_WORDS: u64 = 2_000_000;

#[derive(Clone, Copy, clap::ValueEnum)]
enum Preset {
    AgentDay,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Generated session")]
pub struct SessionArgs {
    /// In place of the sizes below, a coding agent's, which pass 120,000 tokens; --turns sets the length
    #[arg(long, ignore_case = true, conflicts_with_all = ["tool_calls", "reasoning_tokens", "tool_result_tokens"])]
    preset: Option<Preset>,
    /// User turns [default: 6]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..=1000))]
    turns: Option<u32>,
    /// Tool calls in each turn, one after another
    #[arg(long, default_value_t = 2, value_name = "N", value_parser = value_parser!(u32).range(..=100))]
    tool_calls: u32,
    /// Words of reasoning before each call and answer, about a token each
    #[arg(long, default_value_t = 150, value_name = "N", value_parser = value_parser!(u32).range(..=100_000))]
    reasoning_tokens: u32,
    /// Words in each tool result, about a token each
    #[arg(long, default_value_t = 300, value_name = "N", value_parser = value_parser!(u32).range(..=100_000))]
    tool_result_tokens: u32,
}

impl SessionArgs {
    pub fn has_preset(&self) -> bool {
        self.preset.is_some()
    }

    /// Equal sizes give the same session. A preset's sizes are in tokens, so it asks how many a word takes.
    pub fn generate(&self, tokens_per_word: impl FnOnce() -> Result<f64>) -> Result<Session> {
        let turn_words = match self.preset {
            Some(Preset::AgentDay) => agent_day::MEAN_TURN_TOKENS,
            None => {
                u64::from(self.tool_calls + 1) * u64::from(self.reasoning_tokens + self.tool_result_tokens)
            }
        };
        let turns = self.turns.unwrap_or(DEFAULT_TURNS);
        let words = u64::from(turns) * turn_words;
        ensure!(
            words <= MAX_WORDS,
            "the session would have {words} words, and the most is {MAX_WORDS}; lower `--turns`"
        );
        Ok(match self.preset {
            Some(Preset::AgentDay) => agent_day::generate(self.turns, tokens_per_word()?),
            None => self.uniform(turns),
        })
    }

    fn uniform(&self, turns: u32) -> Session {
        let reasoning = self.reasoning_tokens as usize;
        let mut words = Words::default();
        let mut messages = vec![Message::system(words.take(100))];
        for _ in 0..turns {
            messages.push(Message::user(words.take(20)));
            for _ in 0..self.tool_calls {
                messages.extend(words.tool_step("search", reasoning, 4, self.tool_result_tokens as usize));
            }
            messages.push(words.answer(reasoning, 40));
        }
        let search = words::tool("search", "Search the project");
        Session { messages, tools: Vec::from_iter((self.tool_calls > 0).then_some(search)) }
    }
}
