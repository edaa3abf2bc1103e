//! Chooses a model's chat template, and finds out by probing what it can do.

use std::path::Path;

use jiff::civil::DateTime;
use minijinja::ErrorKind;
use ruminate_models::Checkpoint;
use serde_json::{Value, json};

use super::format::{ChatFormat, FORMATS};
use super::jinja::Jinja;
use super::probes;
use crate::cache::common_prefix;
use crate::chat::parser::THINK_OPEN;
use crate::{Effort, Error, Phase, Result, ThinkingMode};

/// The names under which templates take their tools. SmolLM3's first one reads only the second.
const TOOL_VARIABLES: [&str; 2] = ["tools", "xml_tools"];
/// What SmolLM3's template reads in the system prompt. Anywhere else these are only text.
const SYSTEM_SWITCHES: [&str; 3] = ["/no_think", "/think", "/system_override"];
const EFFORT_LEVELS: [&str; 5] = ["low", "medium", "high", "xhigh", "max"];

/// A chat format, ready to render.
pub struct Template {
    pub format: ChatFormat,
    /// Tells this format's replies from another's, in a ledger that outlives the process.
    pub identity: String,
    jinja: Jinja,
    bos_token: String,
    eos_token: String,
    pub is_built_in: bool,
    /// Whether the template prints the date or the time.
    pub is_dated: bool,
    pub has_effort_levels: bool,
    /// The template's names for the levels of effort below the highest.
    lower_efforts: Vec<&'static str>,
    highest_effort: &'static str,
    /// Whether the template states the effort before the first message.
    pub states_effort_first: bool,
    /// The template's own words for those levels of effort that it states.
    effort_statements: Vec<(&'static str, String)>,
    reads_system_switches: bool,
    /// Whether the template shows a message's content only if that is a list of parts, as some for images do.
    needs_parts: bool,
    /// The text that every assistant message starts with. Without one there is no replay.
    pub assistant_tag: Option<String>,
    /// Whether the template shows the reasoning of turns before the last user message.
    pub shows_past_reasoning: bool,
    /// Whether the template shows the reasoning of the running turn.
    pub shows_running_reasoning: bool,
    pub shows_first_system: bool,
    pub shows_later_system: bool,
    /// Whether a later system message stays where it stands. Some templates move it to the start.
    pub keeps_system_in_place: bool,
    /// The bytes before a user's text in which a system message in its place would differ.
    pub user_tag_bytes: usize,
    /// Whether the template shows each call of a reply, and the text beside them.
    pub shows_calls: bool,
    pub shows_results: bool,
    /// The variable in which the template takes the tools.
    pub tools_variable: &'static str,
    /// What the template writes before `<think>` to turn thinking off. `None` if it has no such switch.
    pub before_opening_tag: Option<String>,
}

impl Template {
    /// `choice` is a built-in format's name or a Jinja file. Without it, the checkpoint decides.
    pub fn choose(checkpoint: &Checkpoint, choice: Option<&str>) -> Result<Self> {
        match (choice, &checkpoint.chat_template) {
            (Some(file), _) if Path::new(file).is_file() => Self::from_file(file, checkpoint),
            (Some(name), _) => Self::named(name, checkpoint),
            (None, Some(source)) => Self::detect(source, checkpoint),
            (None, None) => Self::named(checkpoint.default_chat_format(), checkpoint),
        }
    }

    /// The file itself is rendered even if a built-in format matches, as an edit need not show in the probes.
    fn from_file(file: &str, checkpoint: &Checkpoint) -> Result<Self> {
        let source =
            std::fs::read_to_string(file).map_err(|error| Error::load(format_args!("{file}: {error}")))?;
        let mut own = Self::foreign(&source, file, checkpoint)?;
        if let Some(built_in) = own.matching_built_in(checkpoint) {
            own.format = ChatFormat { names: own.format.names, ..built_in.format };
            own.identity = built_in.identity;
        }
        tracing::info!("the chat template {file} is used as it is");
        Ok(own)
    }

    fn detect(source: &str, checkpoint: &Checkpoint) -> Result<Self> {
        let own = Self::foreign(source, "the checkpoint's chat template", checkpoint)?;
        Ok(own.matching_built_in(checkpoint).unwrap_or_else(|| {
            tracing::info!("no built-in chat format agrees with this template, so it is used as it is");
            own
        }))
    }

    fn named(name: &str, checkpoint: &Checkpoint) -> Result<Self> {
        let format = ChatFormat::named(name).ok_or_else(|| {
            let names = FORMATS.map(|format| format.names.join(", ")).join(", ");
            Error::load(format_args!("`--chat-template {name}` is neither a file nor one of: {names}"))
        })?;
        Self::new(format, format.source, checkpoint).map_err(Error::load)
    }

    fn foreign(source: &str, place: &str, checkpoint: &Checkpoint) -> Result<Self> {
        let mut template = Self::new(ChatFormat::guess(source), source, checkpoint).map_err(|error| {
            let fix = "name a built-in format or another file with `--chat-template`";
            Error::load(format_args!("{place}: {error}; {fix}"))
        })?;
        template.is_built_in = false;
        template.identity = blake3::hash(source.as_bytes()).to_string();
        if template.shows(probes::reasoning(None), probes::PAST_THOUGHT) {
            template.format.mode = ThinkingMode::Preserved;
        }
        template.format.dialect.python_words = template.shows(probes::boolean_argument(), "\nTrue\n");
        template.format.dialect.thinks_on_request = template.thinks_only_on_request();
        Ok(template)
    }

    fn thinks_only_on_request(&self) -> bool {
        self.starts_answering(None) && !self.starts_answering(Some(true))
    }

    pub fn can_skip_thinking(&self) -> bool {
        self.format.thinks && self.starts_answering(Some(false))
    }

    fn starts_answering(&self, enable_thinking: Option<bool>) -> bool {
        let prompt = self.probe(probes::question(enable_thinking));
        prompt.is_ok_and(|prompt| Phase::after(&prompt) == Phase::Answer)
    }

    fn new(format: ChatFormat, source: &str, checkpoint: &Checkpoint) -> Result<Self, minijinja::Error> {
        let mut template = Self {
            format,
            identity: format.names[0].to_owned(),
            jinja: Jinja::compile(source)?,
            bos_token: checkpoint.bos_token.clone().unwrap_or_default(),
            eos_token: checkpoint.eos_token.clone().unwrap_or_default(),
            is_built_in: true,
            is_dated: source.contains("strftime_now"),
            has_effort_levels: false,
            lower_efforts: Vec::new(),
            highest_effort: "max",
            states_effort_first: false,
            effort_statements: Vec::new(),
            reads_system_switches: source.contains(SYSTEM_SWITCHES[0]),
            needs_parts: false,
            assistant_tag: None,
            shows_past_reasoning: false,
            shows_running_reasoning: false,
            shows_first_system: false,
            shows_later_system: false,
            keeps_system_in_place: false,
            user_tag_bytes: 0,
            shows_calls: false,
            shows_results: false,
            tools_variable: TOOL_VARIABLES[0],
            before_opening_tag: None,
        };
        template.needs_parts = !template.shows(probes::question(None), probes::QUESTION);
        template.assistant_tag = template.find_assistant_tag()?;
        template.find_efforts();
        template.find_dropped_parts();
        template.user_tag_bytes = template.find_user_tag_bytes().unwrap_or(0);
        template.before_opening_tag = template.find_gap_before_opening_tag();
        let preserved = probes::reasoning(Some(false));
        template.shows_past_reasoning = template.shows(preserved.clone(), probes::PAST_THOUGHT);
        template.shows_running_reasoning = template.shows(preserved, probes::RUNNING_THOUGHT);
        Ok(template)
    }

    /// Finds the parts of a request that the template drops or refuses, and the renderer must show otherwise.
    fn find_dropped_parts(&mut self) {
        self.shows_first_system = self.shows(probes::instructions(false), probes::RULES);
        let reminded = [probes::RULES, probes::REMINDER];
        self.shows_later_system = self.shows_all(probes::instructions(true), &reminded);
        let follows_dialogue = |text: String| text.find(probes::REMINDER) > text.find(probes::QUESTION);
        self.keeps_system_in_place =
            self.shows_later_system && self.probe(probes::instructions(true)).is_ok_and(follows_dialogue);
        let (tool_loop, reply) = probes::calls_beside_text();
        self.shows_calls = self.shows_all(tool_loop.clone(), &reply);
        self.shows_results = if self.shows_calls {
            self.shows_all(tool_loop, &probes::RESULTS)
        } else {
            self.shows_all(probes::tool_loop(false), &probes::RESULTS)
        };
        let lists_tools = |variable: &&str| self.shows(probes::tools_as(variable), probes::TOOL);
        self.tools_variable = TOOL_VARIABLES.into_iter().find(lists_tools).unwrap_or(TOOL_VARIABLES[0]);
    }

    fn find_user_tag_bytes(&self) -> Option<usize> {
        let lead_in = |role| {
            let rendering = self.probe(probes::reminder_as(role)).ok()?;
            Some(rendering.split_once(probes::REMINDER)?.0.rsplit_once(probes::ANSWER)?.1.to_owned())
        };
        let user = lead_in("user")?;
        let system = lead_in("system").filter(|_| self.keeps_system_in_place)?;
        Some(user.len() - common_prefix(user.as_bytes(), system.as_bytes()))
    }

    fn find_gap_before_opening_tag(&self) -> Option<String> {
        let thinking = self.probe(probes::question(Some(true))).ok()?;
        let answering = self.probe(probes::question(Some(false))).ok()?;
        if Phase::after(&answering) != Phase::Answer {
            return None;
        }
        let last_space = |text: &str| text[text.trim_end().len()..].to_owned();
        let (before_tag, _) = answering.rsplit_once(THINK_OPEN)?;
        Some(last_space(before_tag).strip_prefix(&last_space(&thinking)).unwrap_or_default().to_owned())
    }

    /// A template refuses a level that it lacks, as Qwen3.8's does, or takes it for its highest, as GLM's do.
    fn find_efforts(&mut self) {
        let renderings = EFFORT_LEVELS.map(|level| self.probe(probes::effort(level)).ok());
        let heads: Vec<&str> = renderings.iter().flatten().map(|text| before_question(text)).collect();
        self.states_effort_first = heads.iter().any(|head| *head != heads[0]);
        for (level, rendering) in EFFORT_LEVELS.into_iter().zip(&renderings) {
            let lines = before_question(rendering.as_deref().unwrap_or_default()).split(['<', '>', '\n']);
            let mut own_lines = lines.filter(|line| heads.iter().any(|head| !head.contains(line)));
            let statement = own_lines.find(|line| line.to_lowercase().contains(level));
            self.effort_statements.extend(statement.map(|line| (level, line.trim().to_owned())));
        }
        let [low, medium, high, xhigh, max] = renderings;
        self.has_effort_levels = low != high || high != max;
        let has_medium = medium.is_some() && medium != max;
        let lower = [("low", low.is_some()), ("medium", has_medium), ("high", high.is_some())];
        self.lower_efforts =
            lower.into_iter().filter_map(|(name, is_taken)| is_taken.then_some(name)).collect();
        self.highest_effort = match (max, xhigh) {
            (Some(_), _) => "max",
            (None, Some(_)) => "xhigh",
            (None, None) => "high",
        };
    }

    /// The text that both a generation prompt and a past answer, with its reasoning cleared, start with.
    fn find_assistant_tag(&self) -> Result<Option<String>, minijinja::Error> {
        let dialogue = probes::dialogue();
        let render = |count: usize, add_generation_prompt: bool| {
            self.probe(json!({
                "messages": &dialogue[..count],
                "add_generation_prompt": add_generation_prompt,
                "preserve_thinking": false,
            }))
        };
        let question = render(1, false)?;
        let prompted = render(1, true)?;
        let answered = render(3, false)?;
        if !prompted.contains(probes::QUESTION) {
            return Err(minijinja::Error::new(ErrorKind::InvalidOperation, "it does not show the messages"));
        }
        let Some((prompt, answer)) = prompted.strip_prefix(&question).zip(answered.strip_prefix(&question))
        else {
            return Ok(None);
        };
        let shared = prompt.chars().zip(answer.chars()).take_while(|(a, b)| a == b);
        let tag: String = shared.map(|(ch, _)| ch).collect();
        Ok(Some(tag).filter(|tag| !tag.trim().is_empty()))
    }

    /// The built-in format that gives the same bytes for all that this template can express.
    fn matching_built_in(&self, checkpoint: &Checkpoint) -> Option<Self> {
        let shows_calls = self.shows(probes::tool_loop(true), probes::ARGUMENT);
        let renderings =
            |template: &Self| probes::identifying(shows_calls).map(|probe| template.probe(probe).ok());
        let own = renderings(self);
        let boolean = |template: &Self| template.probe(probes::boolean_argument()).ok();
        let mut built_in = FORMATS
            .into_iter()
            .filter_map(|format| Self::new(format, format.source, checkpoint).ok())
            .filter(|template| renderings(template) == own)
            .min_by_key(|template| boolean(template) != boolean(self))?;
        if self.format.mode == ThinkingMode::Preserved {
            built_in.format.mode = ThinkingMode::Preserved;
        }
        Some(built_in)
    }

    /// The lowest level that the format has, of those that are at least `effort`.
    pub fn effort_level(&self, effort: Effort) -> &'static str {
        let known = self.format.dialect.efforts;
        let offered = if known.is_empty() { &self.lower_efforts[..] } else { known };
        let is_enough = |&(level, name): &(Effort, &str)| level >= effort && offered.contains(&name);
        let names = [(Effort::Low, "low"), (Effort::Medium, "medium"), (Effort::High, "high")];
        names.into_iter().find(is_enough).map_or(self.highest_effort, |(_, name)| name)
    }

    /// How the model is told of this effort, in the template's own words if it has any.
    pub fn effort_statement(&self, effort: Effort) -> String {
        let level = self.effort_level(effort);
        let own = self.effort_statements.iter().find(|(stated, _)| *stated == level);
        own.map_or_else(|| format!("Reasoning effort is set to {level}."), |(_, words)| words.clone())
    }

    /// What the template writes before a first question, with these thinking settings and nothing else.
    pub fn thinking_preamble(&self, enable_thinking: Option<bool>, effort: Option<Effort>) -> String {
        let mut probe = probes::question(enable_thinking);
        if let Some(effort) = effort {
            probe["reasoning_effort"] = self.effort_level(effort).into();
        }
        before_question(&self.probe(probe).unwrap_or_default()).to_owned()
    }

    /// The generation prompt from its assistant tag on.
    pub fn opening(&self, enable_thinking: Option<bool>) -> Option<String> {
        let mut prompt = self.probe(probes::question(enable_thinking)).ok()?;
        Some(prompt.split_off(prompt.rfind(self.assistant_tag.as_ref()?)?))
    }

    /// Whether two system prompts agree in all that the template itself reads in them.
    pub fn has_same_switches(&self, old: &str, new: &str) -> bool {
        !self.reads_system_switches
            || SYSTEM_SWITCHES.iter().all(|word| old.contains(word) == new.contains(word))
    }

    pub fn render(&self, mut context: Value, now: DateTime) -> Result<String, minijinja::Error> {
        if self.needs_parts {
            for message in context["messages"].as_array_mut().into_iter().flatten() {
                message["content"] = json!([{"type": "text", "text": message["content"].take()}]);
            }
        }
        context["bos_token"] = self.bos_token.as_str().into();
        context["eos_token"] = self.eos_token.as_str().into();
        context["dialect"] = json!(self.format.dialect);
        self.jinja.render(&context, now)
    }

    /// Renders at a fixed time, so that two renderings compare.
    fn probe(&self, context: Value) -> Result<String, minijinja::Error> {
        self.render(context, DateTime::default())
    }

    fn shows(&self, context: Value, text: &str) -> bool {
        self.shows_all(context, &[text])
    }

    fn shows_all(&self, context: Value, texts: &[&str]) -> bool {
        self.probe(context).is_ok_and(|rendered| texts.iter().all(|text| rendered.contains(text)))
    }
}

fn before_question(rendering: &str) -> &str {
    rendering.split(probes::QUESTION).next().unwrap_or_default()
}
