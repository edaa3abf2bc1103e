//! Small conversations whose renderings show what a template can do.

use serde_json::{Value, json};

/// Words that the probes' messages hold, to look for in a rendering.
pub const QUESTION: &str = "First";
pub const ANSWER: &str = "Answer";
pub const PAST_THOUGHT: &str = "Earlier";
pub const RUNNING_THOUGHT: &str = "Later";
pub const ARGUMENT: &str = "times";
pub const RULES: &str = "Rules";
pub const REMINDER: &str = "Reminder";
pub const TOOL: &str = "look";
pub const RESULTS: [&str; 2] = ["One", "Two"];

fn system() -> Value {
    json!({"role": "system", "content": RULES})
}

/// A question, its answer and the next question.
pub fn dialogue() -> [Value; 3] {
    [
        json!({"role": "user", "content": QUESTION}),
        json!({"role": "assistant", "content": ANSWER}),
        json!({"role": "user", "content": "Second"}),
    ]
}

/// Reasoning in a past turn and in the running one. Without `clear`, the template's default mode holds.
pub fn reasoning(clear: Option<bool>) -> Value {
    let mut messages = dialogue().to_vec();
    messages[1]["reasoning_content"] = PAST_THOUGHT.into();
    messages.push(json!({"role": "assistant", "content": ANSWER, "reasoning_content": RUNNING_THOUGHT}));
    match clear {
        Some(clear) => json!({"messages": messages, "clear_thinking": clear, "preserve_thinking": !clear}),
        None => json!({"messages": messages}),
    }
}

/// The prompt for a first answer. Without `enable_thinking`, the template's default holds.
pub fn question(enable_thinking: Option<bool>) -> Value {
    let mut probe = json!({"messages": dialogue()[..1], "add_generation_prompt": true});
    if let Some(enabled) = enable_thinking {
        probe["enable_thinking"] = enabled.into();
    }
    probe
}

pub fn effort(level: &str) -> Value {
    json!({"messages": dialogue(), "add_generation_prompt": true, "reasoning_effort": level})
}

/// A turn with two results. A template that cannot show calls is given none.
pub fn tool_loop(with_calls: bool) -> Value {
    let call = |id, arguments| {
        let function = json!({"name": TOOL, "arguments": arguments});
        json!({"id": id, "type": "function", "function": function})
    };
    let mut asking = json!({"role": "assistant", "content": ""});
    if with_calls {
        asking["reasoning_content"] = " Thought\n".into();
        asking["tool_calls"] =
            json!([call("a", json!({"at": "<é>", ARGUMENT: [1, true]})), call("b", json!({}))]);
    }
    let mut messages = vec![system()];
    messages.extend(dialogue());
    messages.push(asking);
    messages.push(json!({"role": "tool", "content": RESULTS[0], "tool_call_id": "a"}));
    messages.push(json!({"role": "tool", "content": RESULTS[1], "tool_call_id": "b"}));
    json!({"messages": messages, "add_generation_prompt": true, "tools": tools(), "reasoning_effort": "low"})
}

fn tools() -> Value {
    let parameters = json!({"type": "object", "properties": {"at": {"type": "string"}}});
    let function = json!({"name": TOOL, "description": "Looks", "parameters": parameters});
    json!([{"type": "function", "function": function}])
}

/// A question, with the tools under this variable.
pub fn tools_as(variable: &str) -> Value {
    let mut probe = question(None);
    probe[variable] = tools();
    probe
}

/// A system message at the start, and one later if `reminds`.
pub fn instructions(reminds: bool) -> Value {
    let mut messages = vec![system()];
    messages.extend(dialogue());
    messages.extend(reminds.then(|| json!({"role": "system", "content": REMINDER})));
    json!({"messages": messages, "add_generation_prompt": true})
}

/// A question and its answer, and then a reminder in this role.
pub fn reminder_as(role: &str) -> Value {
    let [question, answer, _] = dialogue();
    json!({"messages": [question, answer, {"role": role, "content": REMINDER}]})
}

/// A reply with text and two calls, their results, and the words that show the reply whole.
pub fn calls_beside_text() -> (Value, [&'static str; 3]) {
    let words @ [text, first, second] = ["Preface", "Alpha", "Beta"];
    let call = |id, value| {
        let function = json!({"name": TOOL, "arguments": {"at": value}});
        json!({"id": id, "type": "function", "function": function})
    };
    let result = |id, text| json!({"role": "tool", "content": text, "tool_call_id": id});
    let [question, ..] = dialogue();
    let asking =
        json!({"role": "assistant", "content": text, "tool_calls": [call("a", first), call("b", second)]});
    (json!({"messages": [question, asking, result("a", RESULTS[0]), result("b", RESULTS[1])]}), words)
}

/// A call with a boolean argument, which is all that tells Qwen3.5's format from Qwen3.6's.
pub fn boolean_argument() -> Value {
    let function = json!({"name": TOOL, "arguments": {"twice": true}});
    let call = json!({"id": "a", "type": "function", "function": function});
    let [question, ..] = dialogue();
    json!({"messages": [question, {"role": "assistant", "content": "", "tool_calls": [call]}]})
}

/// The probes on which a template must agree with a built-in format, to be replaced by it.
pub fn identifying(with_calls: bool) -> [Value; 3] {
    let [first, answer, next] = dialogue();
    let instructed = json!([system(), first, answer, next]);
    [
        question(None),
        json!({"messages": instructed, "add_generation_prompt": true, "enable_thinking": false}),
        tool_loop(with_calls),
    ]
}
