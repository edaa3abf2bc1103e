//! An agent session to play: a generated one, or a recorded trace.

pub mod generated;
pub mod trace;

use crate::{Message, Role, Tool};

pub struct Session {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
}

impl Session {
    /// The indices of the replies in each user turn that has any.
    pub fn turns(&self) -> Vec<Vec<usize>> {
        let indices: Vec<usize> = (0..self.messages.len()).collect();
        let turns = indices.chunk_by(|_, &next| self.messages[next].role != Role::User);
        let replies = |turn: &[usize]| {
            turn.iter()
                .copied()
                .filter(|&index| self.messages[index].role == Role::Assistant)
                .collect::<Vec<_>>()
        };
        turns.map(replies).filter(|replies| !replies.is_empty()).collect()
    }
}
