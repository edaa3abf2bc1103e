//! Rewrites a request as its conversation's first head, with each later change where it first appeared.
//!
//! Invariant: the rewritten request can call exactly the tools that the client's could, and the prompts of a
//! conversation's earlier requests stay as they were.

use std::collections::{HashMap, HashSet};

use super::hash::MessageHashes;
use super::normalize::{split_reminders, system_prompt_length};
use super::revision_chain::{NamedRecord, RevisionChain};
use super::text_edit::describe_edit;
use crate::cache::Hash;
use crate::chat::ledger::Ledger;
use crate::chat::revision::{Head, Revision, RevisionRecord, StoredTool};
use crate::chat::template::Template;
use crate::{AppendedChange, Change, ChatRequest, Message, Role, Tool};

const PARAGRAPH: &str = "\n\n";

/// How a request was rewritten.
#[derive(Clone)]
pub struct Appended {
    pub chain: RevisionChain,
    pub report: Vec<AppendedChange>,
}

/// `hashes` are those of the request's messages, and chain from `start`.
pub fn append_changes(
    request: &mut ChatRequest,
    hashes: &[MessageHashes],
    start: &Hash,
    template: &Template,
    ledger: &Ledger,
) -> Appended {
    let sent = head_of(request, start);
    let new_prompt = system_prompt(&request.messages).join(PARAGRAPH);
    let wanted_tools = request.callable_tools();
    let mut report = Vec::new();
    let mut system_note = String::new();
    let mut chain = RevisionChain::starting_with(sent.clone());
    if let Some(known) = RevisionChain::find(&request.messages[..end_of(request)], hashes, &sent, ledger)
        && let Some(old_prompt) = known.sent_head().map(|head| head.system_messages.join(PARAGRAPH))
        && template.has_same_switches(&old_prompt, &new_prompt)
        && let Some(past) = PastChanges::of(&known)
    {
        past.apply(request, &mut report);
        system_note = describe_system_prompt(&old_prompt, &new_prompt);
        chain = known;
    }
    let change = tool_change(&request.callable_tools(), &wanted_tools);
    let place = place_of_note(&request.messages[..end_of(request)]);
    let revision = Revision {
        parent: chain.tip(),
        position: dialogue(&request.messages[..place]).count(),
        system_note,
        removed_tools: change.removed_tools.clone(),
        added_tools: change.added_tools.iter().map(StoredTool::new).collect(),
        reminders: new_reminders(&request.messages, &chain),
    };
    let note = note_message(&revision, change);
    if note.is_some() || !revision.reminders.is_empty() {
        chain.push(revision, start);
    }
    if let Some(note) = note {
        let messages = &mut request.messages;
        let after_all = || Some(messages.last()?.origin? + 1);
        let origin = messages.get(place).map_or_else(after_all, |next| next.origin);
        messages.insert(place, reported(note, origin, &mut report));
    }
    chain.sent = sent;
    report.sort_by_key(|change| change.message_index);
    Appended { chain, report }
}

/// The index at which the reply stands.
fn end_of(request: &ChatRequest) -> usize {
    request.messages.len() - usize::from(request.continue_final_message)
}

/// A note goes before the user's newest messages, or else last. Models attend less to one after the question.
fn place_of_note(messages: &[Message]) -> usize {
    let newest = messages.iter().enumerate().rev();
    let unanswered = newest.take_while(|(_, message)| matches!(message.role, Role::User | Role::System));
    let first_question = unanswered.filter(|(_, message)| message.role == Role::User).last();
    first_question.map_or(messages.len(), |(index, _)| index)
}

fn dialogue(messages: &[Message]) -> impl Iterator<Item = &Message> {
    messages.iter().filter(|message| message.role != Role::System)
}

fn system_prompt(messages: &[Message]) -> Vec<String> {
    messages[..system_prompt_length(messages)].iter().map(|message| message.content.clone()).collect()
}

fn head_of(request: &ChatRequest, start: &Hash) -> NamedRecord {
    let tools = request.tools.iter().filter(|tool| tool.is_listed()).map(StoredTool::new).collect();
    let record = RevisionRecord::Head(Head { system_messages: system_prompt(&request.messages), tools });
    (record.id(start), record.into())
}

fn describe_system_prompt(old: &str, new: &str) -> String {
    if old == new {
        return String::new();
    }
    if new.trim().is_empty() {
        return "The system prompt no longer applies.".to_owned();
    }
    describe_edit("the system prompt", old, new)
        .unwrap_or_else(|| format!("From here on, this replaces the system prompt:{PARAGRAPH}{new}"))
}

/// The change from the tools that the model has to those that it should have.
fn tool_change(shown: &[Tool], wanted: &[Tool]) -> Change {
    fn by_name(tools: &[Tool]) -> HashMap<&str, &Tool> {
        tools.iter().map(|tool| (tool.name(), tool)).collect()
    }
    let shown_by_name = by_name(shown);
    let wanted_by_name = by_name(wanted);
    let is_new = |tool: &&Tool| shown_by_name.get(tool.name()) != wanted_by_name.get(tool.name());
    let removed = shown.iter().map(Tool::name).filter(|name| !wanted_by_name.contains_key(name));
    Change { added_tools: wanted.iter().filter(is_new).cloned().collect(), ..Change::removing(removed) }
}

fn known_reminders(chain: &RevisionChain) -> HashMap<usize, &str> {
    let reminders = chain.revisions().flat_map(|revision| &revision.reminders);
    reminders.map(|(position, text)| (*position, text.as_str())).collect()
}

fn new_reminders(messages: &[Message], chain: &RevisionChain) -> Vec<(usize, String)> {
    let known = known_reminders(chain);
    let questions = dialogue(messages).enumerate().filter(|(_, message)| message.role == Role::User);
    let ends = questions.map(|(position, message)| (position, split_reminders(&message.content).1));
    let new = ends.filter(|(position, end)| !end.trim().is_empty() && known.get(position) != Some(end));
    new.map(|(position, end)| (position, end.to_owned())).collect()
}

/// The message that tells the model of a revision, unless that only has reminders.
fn note_message(revision: &Revision, change: Change) -> Option<Message> {
    let is_empty = revision.system_note.is_empty() && change == Change::default();
    (!is_empty).then(|| Message { content: revision.system_note.clone(), ..change.into() })
}

/// Enters a note in the report. `origin` is that of the message after it.
fn reported(mut note: Message, origin: Option<usize>, report: &mut Vec<AppendedChange>) -> Message {
    note.origin = origin;
    let change = note.change.as_deref().cloned().unwrap_or_default();
    report.push(AppendedChange {
        message_index: note.origin.unwrap_or(0),
        added_tools: change.added_tools.iter().map(|tool| tool.name().to_owned()).collect(),
        removed_tools: change.removed_tools,
        system_prompt: !note.content.is_empty(),
        kept_reminder: false,
    });
    note
}

/// A chain, read back as the parts of a request.
struct PastChanges<'a> {
    system_messages: &'a [String],
    tools: Vec<Tool>,
    /// Each note with its position, in order.
    notes: Vec<(usize, Message)>,
    reminders: HashMap<usize, &'a str>,
}

impl<'a> PastChanges<'a> {
    fn of(chain: &'a RevisionChain) -> Option<Self> {
        let restore =
            |tools: &[StoredTool]| tools.iter().map(StoredTool::restore).collect::<Option<Vec<_>>>();
        let head = chain.first_head()?;
        let mut notes = Vec::new();
        for revision in chain.revisions() {
            let added_tools = restore(&revision.added_tools)?;
            let change = Change { added_tools, ..Change::removing(&revision.removed_tools) };
            notes.extend(note_message(revision, change).map(|note| (revision.position, note)));
        }
        let tools = restore(&head.tools)?;
        Some(Self { system_messages: &head.system_messages, tools, notes, reminders: known_reminders(chain) })
    }

    fn apply(self, request: &mut ChatRequest, report: &mut Vec<AppendedChange>) {
        let listed: HashSet<&str> = self.tools.iter().map(Tool::name).collect();
        request.tools.retain(|tool| !tool.is_listed() && !listed.contains(tool.name()));
        request.tools.splice(..0, self.tools);

        let sent = request.messages.split_off(system_prompt_length(&request.messages));
        let messages = &mut request.messages;
        let first = |text: &String| Message { origin: Some(0), ..Message::system(text) };
        *messages = self.system_messages.iter().map(first).collect();
        let mut notes = self.notes.into_iter().peekable();
        let mut position = 0;
        for mut message in sent {
            if message.role != Role::System {
                while let Some((_, note)) = notes.next_if(|(at, _)| *at == position) {
                    messages.push(reported(note, message.origin, report));
                }
                if let Some(reminder) = self.reminders.get(&position) {
                    keep_reminder(&mut message, reminder, report);
                }
                position += 1;
            }
            messages.push(message);
        }
    }
}

/// Puts a reminder back, unless the message ends in one.
fn keep_reminder(message: &mut Message, reminder: &str, report: &mut Vec<AppendedChange>) {
    let (words, end) = split_reminders(&message.content);
    if end.trim().is_empty() {
        message.content = [words, reminder].concat();
        let message_index = message.origin.unwrap_or(0);
        report.push(AppendedChange { message_index, kept_reminder: true, ..AppendedChange::default() });
    }
}
