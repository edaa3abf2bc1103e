//! Tells a client, in the reply, which parts of its request were not obeyed.

use crate::Reply;

#[derive(Debug, serde::Serialize)]
pub struct Warning {
    param: String,
    message: String,
}

impl Warning {
    pub fn new(param: &str, message: String) -> Self {
        Self { param: param.to_owned(), message }
    }

    /// The warnings that only a finished reply shows. All choices have the same schemas, so only the first has theirs.
    pub fn of_reply(reply: &Reply, choice: usize) -> Vec<Self> {
        let keywords = reply.passed_over.iter().filter(|_| choice == 0);
        let mut warnings =
            Vec::from_iter(keywords.map(|keyword| Self::new("schema", format!("{keyword} is not enforced"))));
        if reply.broken_calls > 0 {
            let count =
                format!("calls that were cut off or broken, and came back as text: {}", reply.broken_calls);
            warnings.push(Self::new("tools", [&[count], &reply.violations[..]].concat().join("; ")));
        }
        warnings
    }
}

/// Logs one line, in which a client's text cannot start another.
pub fn log_warnings(warnings: &[Warning]) {
    if !warnings.is_empty() {
        let messages: Vec<&str> = warnings.iter().map(|warning| warning.message.as_str()).collect();
        tracing::info!(target: "requests", "not obeyed: {}", messages.join("; ").escape_debug());
    }
}
