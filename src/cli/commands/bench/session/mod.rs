//! An agent session to play: a generated one, or a recorded trace.

mod agent_day;
pub mod generated;
pub mod trace;
pub mod words;

use crate::{Message, Role, Tool};

pub struct Session {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
}

impl Session {
    /// The indices of the replies in each user turn that has any. A greeting that opens the session is no reply.
    pub fn turns(&self) -> Vec<Vec<usize>> {
        let indices: Vec<usize> = (1..self.messages.len()).collect();
        let turns = indices.chunk_by(|_, &next| self.messages[next].role != Role::User);
        let replies = |turn: &[usize]| {
            turn.iter()
                .copied()
                .filter(|&index| self.messages[index].role == Role::Assistant)
                .collect::<Vec<_>>()
        };
        turns.map(replies).filter(|replies| !replies.is_empty()).collect()
    }

    /// The messages' reasoning and text, in order.
    pub fn texts(&self) -> impl Iterator<Item = &str> {
        self.messages.iter().flat_map(|message| [message.trimmed_reasoning(), &message.content])
    }
}
