//! Groups a reply's events into blocks of reasoning, text and calls, for every protocol, streamed or whole.
//!
//! Invariant: one block is open at a time, and a call closes as complete only if the model ended it. A broken call
//! is either never opened, or has sent the start of an object that it never closes.

use std::sync::Arc;

use crate::Event;
use crate::server::request::parsed::ParsedRequest;
use crate::server::request::tools::{CallDelivery, ClientTool, ClientTools};

pub struct CallHeader {
    pub id: String,
    pub tool: ClientTool,
}

#[derive(Clone)]
pub enum BlockKind {
    Reasoning,
    Text,
    Call(Arc<CallHeader>),
}

pub struct ContentBlock {
    pub kind: BlockKind,
    /// The block's text so far. A call's text is the JSON of its arguments.
    pub text: String,
}

pub enum BlockEvent {
    Open(BlockKind),
    Delta(BlockKind, String),
    Close { block: ContentBlock, is_complete: bool },
}

pub struct BlockBuilder {
    client_tools: Arc<ClientTools>,
    delivery: CallDelivery,
    current: Option<ContentBlock>,
    /// Whether the current block has been opened.
    is_open: bool,
    has_sent_broken_call: bool,
}

impl BlockBuilder {
    pub fn new(parsed: &ParsedRequest) -> Self {
        Self {
            client_tools: parsed.client_tools.clone(),
            delivery: parsed.delivery,
            current: None,
            is_open: false,
            has_sent_broken_call: false,
        }
    }

    /// Whether a call was opened and did not end.
    pub fn has_sent_broken_call(&self) -> bool {
        self.has_sent_broken_call
    }

    pub fn open_block(&self) -> Option<&ContentBlock> {
        self.current.as_ref().filter(|_| self.is_open)
    }

    pub fn push(&mut self, event: &Event) -> Vec<BlockEvent> {
        let mut events = Vec::new();
        let kind = self.current.as_ref().map(|block| block.kind.clone());
        match (event, kind) {
            (Event::Reasoning(text), Some(BlockKind::Reasoning))
            | (Event::Content(text), Some(BlockKind::Text))
            | (Event::CallArguments(text), Some(BlockKind::Call(_))) => self.write(text, &mut events),
            (Event::Reasoning(text), _) => self.begin(BlockKind::Reasoning, text, &mut events),
            (Event::Content(text), _) => self.begin(BlockKind::Text, text, &mut events),
            (Event::CallStart { id, name, .. }, _) => {
                let call = CallHeader { id: id.clone(), tool: self.client_tools.of(name) };
                self.begin(BlockKind::Call(Arc::new(call)), "", &mut events);
            }
            (Event::CallEnd, Some(BlockKind::Call(_))) => {
                self.open(&mut events);
                self.close(true, &mut events);
            }
            (Event::CallBroken | Event::Done(_), _) => self.interrupt(&mut events),
            _ => {}
        }
        events
    }

    fn begin(&mut self, kind: BlockKind, text: &str, events: &mut Vec<BlockEvent>) {
        self.interrupt(events);
        self.current = Some(ContentBlock { kind, text: String::new() });
        self.write(text, events);
    }

    /// A block opens with its first text: clients take a call with none for one without arguments.
    fn write(&mut self, text: &str, events: &mut Vec<BlockEvent>) {
        let Some(block) = self.current.as_mut().filter(|_| !text.is_empty()) else { return };
        block.text += text;
        let is_held = matches!(&block.kind, BlockKind::Call(call) if self.delivery.holds_back(&call.tool));
        if self.is_open {
            events.push(BlockEvent::Delta(block.kind.clone(), text.to_owned()));
        } else if !is_held {
            self.open(events);
        }
    }

    fn open(&mut self, events: &mut Vec<BlockEvent>) {
        if let Some(block) = self.current.as_ref().filter(|_| !self.is_open) {
            events.push(BlockEvent::Open(block.kind.clone()));
            events.push(BlockEvent::Delta(block.kind.clone(), block.text.clone()));
            self.is_open = true;
        }
    }

    /// Ends the current block. A call that ends in this way is broken.
    fn interrupt(&mut self, events: &mut Vec<BlockEvent>) {
        let is_call = matches!(self.current, Some(ContentBlock { kind: BlockKind::Call(_), .. }));
        self.has_sent_broken_call |= is_call && self.is_open;
        self.close(!is_call, events);
    }

    fn close(&mut self, is_complete: bool, events: &mut Vec<BlockEvent>) {
        let was_open = std::mem::take(&mut self.is_open);
        if let Some(block) = self.current.take().filter(|_| was_open) {
            events.push(BlockEvent::Close { block, is_complete });
        }
    }
}
