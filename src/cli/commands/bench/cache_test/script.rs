//! The requests of the cache test. They are the same for every server, but for a random start and its first replies.
//!
//! Any change here that moves a count needs a new [`VERSION`], as published tables must stay comparable.

use crate::cli::commands::bench::session::words::{self, Words};
use crate::{Message, ThinkingMode, Tool};

pub const VERSION: u32 = 1;

pub const CONVERSATIONS: [ThinkingMode; 3] =
    [ThinkingMode::Interleaved, ThinkingMode::Preserved, ThinkingMode::Preserved];

const TOOLS: [&str; 4] = ["search", "read", "edit", "task"];
const ADDED_TOOL: &str = "fetch";
const DESCRIPTION_WORDS: usize = 100;
const SYSTEM_WORDS: usize = 1000;
const QUESTION_WORDS: usize = 40;
const ANSWER_WORDS: usize = 20;
const TOOL_STEPS: usize = 3;
const REASONING_WORDS: usize = 100;
const RESULT_WORDS: usize = 300;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, serde::Serialize)]
#[serde(rename_all = "snake_case")]
pub enum CacheEvent {
    ToolResult,
    NextTurnPreserved,
    NextTurnInterleaved,
    ToolsChanged,
    Edit,
    SideRequest,
    SubAgent,
    Restart,
}

impl CacheEvent {
    pub fn label(self) -> &'static str {
        match self {
            Self::ToolResult => "tool result",
            Self::NextTurnPreserved => "next turn, preserved",
            Self::NextTurnInterleaved => "next turn, interleaved",
            Self::ToolsChanged => "changed tool list",
            Self::Edit => "edit",
            Self::SideRequest => "side request",
            Self::SubAgent => "sub-agent",
            Self::Restart => "restart",
        }
    }
}

#[derive(Clone)]
pub struct Request {
    pub messages: Vec<Message>,
    pub tools: Vec<Tool>,
    pub mode: ThinkingMode,
}

pub enum Step {
    /// A request that only sets the scene.
    Send(Request),
    /// A request of the tool loop, whose time sets the length of a pause.
    Work(Request),
    /// A history that ends with its answer. That tells a server what it would know, had it written the answer.
    Show(Request),
    Pause,
    Restart,
    /// The request's new tokens are those by which the second probe is longer than the first.
    Measure {
        event: CacheEvent,
        request: Request,
        probes: [Request; 2],
    },
}

impl Request {
    /// A conversation's first request. The mark is in every part, as servers tell conversations apart by any.
    pub fn opening(mark: &str, mode: ThinkingMode) -> Self {
        let mut words = Words::default();
        let tools = TOOLS.map(|name| words::tool(name, &format!("{mark} {}", words.take(DESCRIPTION_WORDS))));
        let system = Message::system(format!("{mark} {}", words.take(SYSTEM_WORDS)));
        let question = Message::user(format!("{mark} Are you ready?"));
        Self { messages: vec![system, question], tools: tools.into(), mode }
    }

    fn with(&self, messages: &[Message]) -> Self {
        Self { messages: [&self.messages, messages].concat(), ..self.clone() }
    }
}

/// Takes the [`CONVERSATIONS`], each after its first reply. `probe` lends its tools to the probes.
pub fn steps([interleaved, preserved, changing]: [Request; 3], probe: &Request, restarts: bool) -> Vec<Step> {
    let mut first = Script::new(interleaved, probe);
    first.tool_loop(None);
    first.finish_turn(CacheEvent::NextTurnInterleaved);

    // The later replies have no reasoning, so a server that always clears it is charged for that only once.
    let mut second = Script::new(preserved, probe);
    second.tool_loop(Some(CacheEvent::ToolResult));
    second.finish_turn(CacheEvent::NextTurnPreserved);
    let before_side_request = second.conversation.clone();
    second.side_request();
    second.sub_agent();
    second.edit(before_side_request);
    if restarts {
        second.steps.extend([Step::Pause, Step::Restart]);
        second.next_turn(CacheEvent::Restart);
    }

    let mut third = Script::new(changing, probe);
    third.change_tools();
    [first, second, third].into_iter().flat_map(|script| script.steps).collect()
}

/// Writes the steps of one conversation.
struct Script {
    conversation: Request,
    /// A tiny conversation, to which a request's new parts are added to learn their length.
    probe: Request,
    words: Words,
    steps: Vec<Step>,
}

impl Script {
    fn new(conversation: Request, probe: &Request) -> Self {
        let probe = Request {
            messages: vec![Message::user("Go on.")],
            tools: probe.tools.clone(),
            mode: conversation.mode,
        };
        Self { conversation, probe, words: Words::default(), steps: Vec::new() }
    }

    fn question(&mut self) -> Message {
        Message::user(self.words.take(QUESTION_WORDS))
    }

    fn short_turn(&mut self) -> [Message; 2] {
        [Message::assistant(self.words.take(ANSWER_WORDS)), self.question()]
    }

    /// Sends the conversation with these messages more. All of them are new, the reply too, as no server wrote it.
    fn measure(&mut self, event: CacheEvent, new: &[Message]) {
        self.conversation = self.conversation.with(new);
        let probes = [self.probe.clone(), self.probe.with(new)];
        self.steps.push(Step::Measure { event, request: self.conversation.clone(), probes });
    }

    /// Sends a request in which only the last message, the user's, is new. So is any tool after those of the probe.
    fn measure_question(&mut self, event: CacheEvent, request: Request) {
        let question = request.messages.last().expect("a request has messages").clone();
        let mut longer = self.probe.with(&[Message::assistant("OK"), question]);
        longer.tools.extend_from_slice(&request.tools[TOOLS.len()..]);
        self.steps.push(Step::Measure { event, request, probes: [self.probe.clone(), longer] });
    }

    fn next_turn(&mut self, event: CacheEvent) {
        let turn = self.short_turn();
        self.measure(event, &turn);
    }

    fn tool_loop(&mut self, last_result: Option<CacheEvent>) {
        let question = self.question();
        self.conversation.messages.push(question);
        self.steps.push(Step::Send(self.conversation.clone()));
        for step in 1..=TOOL_STEPS {
            let new = self.words.tool_step(TOOLS[0], REASONING_WORDS, 4, RESULT_WORDS);
            match last_result.filter(|_| step == TOOL_STEPS) {
                Some(event) => self.measure(event, &new),
                None => {
                    self.conversation.messages.extend(new);
                    self.steps.push(Step::Work(self.conversation.clone()));
                }
            }
        }
    }

    fn finish_turn(&mut self, event: CacheEvent) {
        let turn = self.short_turn();
        self.steps.extend([Step::Show(self.conversation.with(&turn[..1])), Step::Pause]);
        self.measure(event, &turn);
    }

    /// As for a title: a request that shares nothing comes between two turns.
    fn side_request(&mut self) {
        let mark = &self.conversation.messages[0].content;
        let text = format!("Write a title for {mark:.8} {}", self.words.take(RESULT_WORDS));
        let request = Request { messages: vec![Message::user(text)], tools: Vec::new(), ..self.conversation };
        self.steps.push(Step::Send(request));
        self.next_turn(CacheEvent::SideRequest);
    }

    /// The row adds two requests: the first of a sub-agent with the same head, and its parent's next.
    fn sub_agent(&mut self) {
        let messages = vec![self.conversation.messages[0].clone(), self.question()];
        let agent = Request { messages, ..self.conversation.clone() };
        self.measure_question(CacheEvent::SubAgent, agent.clone());
        self.steps.push(Step::Send(agent.with(&self.words.tool_step(TOOLS[0], 0, 4, RESULT_WORDS))));
        let report = self.words.tool_step(TOOLS[3], 0, 4, QUESTION_WORDS);
        self.measure(CacheEvent::SubAgent, &report);
    }

    /// The user goes back, and rewrites the last question of `earlier`.
    fn edit(&mut self, mut earlier: Request) {
        *earlier.messages.last_mut().expect("a turn has a question") = self.question();
        self.conversation = earlier.clone();
        self.measure_question(CacheEvent::Edit, earlier);
    }

    /// The only reply here is the server's own, as a server may keep the head only of a conversation that it knows.
    fn change_tools(&mut self) {
        let mut opening = self.conversation.clone();
        opening.messages.pop();
        self.steps.push(Step::Send(opening));
        let question = self.question();
        let mut request = self.conversation.with(&[question]);
        request.tools.push(words::tool(ADDED_TOOL, &self.words.take(DESCRIPTION_WORDS)));
        self.measure_question(CacheEvent::ToolsChanged, request);
    }
}
