//! Chat Completions, Responses and Messages: what each takes, and the shape of its replies.

mod appended_changes;
mod changes;
mod histories;
mod request_settings;
mod stored_responses;
mod tool_types;
mod wire_formats;
