//! A coding agent's long conversation.
//!
//! A step's medians are TraceLab's (<https://arxiv.org/html/2606.30560v1>): 870 tokens appended, and about 200 written.
//! Their spread, the length of a turn and the size of the head are our own estimates.

use statrs::distribution::{ContinuousCDF, LogNormal};

use super::Session;
use super::words::{self, Words};
use crate::Message;

/// The session ends with the turn in which its results alone, with the head, pass this length.
const TOKENS: f64 = 120_000.0;
pub const MEAN_TURN_TOKENS: u64 = 9_500;

const TOOLS: [&str; 12] =
    ["bash", "read", "write", "edit", "glob", "grep", "list", "fetch", "task", "plan", "todo", "question"];
const SYSTEM_TOKENS: f64 = 2500.0;
const DESCRIPTION_TOKENS: f64 = 250.0;
const CALLS_IN_TURN: [usize; 6] = [2, 6, 4, 10, 8, 14];
const QUERY_TOKENS: f64 = 30.0;
const ANSWER_TOKENS: f64 = 80.0;

/// Log-normal sizes. Steps of the golden ratio cover the quantiles evenly, which a few random draws would not.
fn sizes(median: f64, sigma: f64) -> impl FnMut() -> f64 {
    const GOLDEN_RATIO: f64 = 1.618_033_988_749_895;
    let distribution = LogNormal::new(median.ln(), sigma).expect("sigma is positive");
    let mut quantile = 0.0;
    move || {
        quantile = (quantile + GOLDEN_RATIO).fract();
        distribution.inverse_cdf(quantile)
    }
}

pub fn generate(turns: Option<u32>, tokens_per_word: f64) -> Session {
    let in_words = |tokens: f64| (tokens / tokens_per_word.max(1.0)).ceil() as usize;
    let mut question_tokens = sizes(60.0, 1.0);
    let mut reasoning_tokens = sizes(160.0, 0.5);
    let mut result_tokens = sizes(870.0, 0.6);
    let mut words = Words::default();

    let tools = TOOLS.map(|name| words::tool(name, &words.take(in_words(DESCRIPTION_TOKENS))));
    let mut messages = vec![Message::system(words.take(in_words(SYSTEM_TOKENS)))];
    let mut length = SYSTEM_TOKENS + TOOLS.len() as f64 * DESCRIPTION_TOKENS;
    for (turn, &calls) in (0..).zip(CALLS_IN_TURN.iter().cycle()) {
        if turns.map_or(length > TOKENS, |turns| turn == turns) {
            break;
        }
        messages.push(Message::user(words.take(in_words(question_tokens()))));
        for tool in TOOLS.iter().cycle().take(calls) {
            let result = result_tokens();
            length += result;
            let reasoning = in_words(reasoning_tokens());
            messages.extend(words.tool_step(tool, reasoning, in_words(QUERY_TOKENS), in_words(result)));
        }
        messages.push(words.answer(in_words(reasoning_tokens()), in_words(ANSWER_TOKENS)));
    }
    Session { messages, tools: tools.into() }
}
