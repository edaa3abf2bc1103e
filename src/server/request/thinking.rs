//! The thinking settings, in every spelling. All mean the same on every protocol, and must agree.

use super::field::JsonField;
use crate::server::error::Result;
use crate::server::settings::defaults::{self, RequestDefaults};
use crate::{ChatRequest, Effort, ThinkingMode};

/// A flag whose spellings must agree, with the path of the first field that set it.
#[derive(Default)]
struct AgreedFlag(Option<(bool, String)>);

impl AgreedFlag {
    fn set(&mut self, value: bool, field: &JsonField) -> Result<()> {
        let (first, path) = self.0.get_or_insert_with(|| (value, field.path().to_owned()));
        if *first != value {
            return Err(field.invalid(format_args!("disagrees with `{path}`; send one of them")));
        }
        Ok(())
    }

    fn set_if_present(&mut self, field: &JsonField) -> Result<()> {
        field.flag()?.map_or(Ok(()), |value| self.set(value, field))
    }

    fn value(self) -> Option<bool> {
        self.0.map(|(value, _)| value)
    }
}

pub fn read(body: &JsonField, defaults: &RequestDefaults, request: &mut ChatRequest) -> Result<()> {
    let variables = body.get("chat_template_kwargs").object()?;
    let mut enable = enable_thinking(body, &variables)?;
    request.effort = effort(body, &variables, &mut enable)?;
    request.enable_thinking = enable.value();
    request.mode =
        clear_thinking(body, &variables)?.map(ThinkingMode::from_clear_thinking).or(body.caller().mode);
    let budgets = [
        body.first_of(&["thinking_budget", "thinking_token_budget", "thinking_budget_tokens"]),
        variables.get("thinking_budget"),
        body.get("thinking").get("budget_tokens"),
        body.get("reasoning").get("max_tokens"),
    ];
    let display = body.get("thinking").get("display");
    if display.value == "omitted" {
        display.warn("has no effect: the reasoning is always sent, as the client must send it back");
    }
    request.thinking_budget =
        first_present(&budgets).map_or(Ok(defaults.thinking_budget), JsonField::limit)?;
    Ok(())
}

fn first_present<'a, 'b>(spellings: &'b [JsonField<'a>]) -> Option<&'b JsonField<'a>> {
    let mut present = spellings.iter().filter(|field| field.is_present());
    let first = present.next()?;
    for other in present.filter(|other| other.value != first.value) {
        other.warn(format_args!("is overruled by `{}`", first.path()));
    }
    Some(first)
}

fn enable_thinking(body: &JsonField, variables: &JsonField) -> Result<AgreedFlag> {
    let mut enable = AgreedFlag::default();
    let thinking = body.get("thinking");
    for place in [body, variables, &thinking] {
        enable.set_if_present(&place.get("enable_thinking"))?;
    }
    enable.set_if_present(&body.get("reasoning").object()?.get("enabled"))?;
    // A template may take more than a boolean under this name, and Ollama's `think` may be an effort.
    for field in [variables.get("thinking"), body.get("think")] {
        if field.value.is_boolean() {
            enable.set_if_present(&field)?;
        }
    }
    if !thinking.value.is_object() {
        enable.set_if_present(&thinking)?;
    }
    let kind = thinking.get("type");
    match kind.keyword()?.as_deref() {
        None => {}
        Some("enabled" | "adaptive" | "between_tools") => enable.set(true, &kind)?,
        Some("disabled") => enable.set(false, &kind)?,
        Some(_) => return Err(kind.invalid("must be enabled, adaptive or disabled")),
    }
    Ok(enable)
}

fn effort(body: &JsonField, variables: &JsonField, enable: &mut AgreedFlag) -> Result<Option<Effort>> {
    let mut spellings = vec![
        body.get("reasoning_effort"),
        body.get("reasoning").get("effort"),
        body.get("output_config").get("effort"),
        variables.get("reasoning_effort"),
    ];
    spellings.extend(Some(body.get("think")).filter(|think| !think.value.is_boolean()));
    let Some(field) = first_present(&spellings) else { return Ok(None) };
    let level = effort_level(field)?;
    if level.is_none() {
        // In Z.ai's API, `thinking.type: enabled` leaves it to the effort.
        enable.0.take_if(|(_, path)| path == "thinking.type");
        enable.set(false, field)?;
    }
    Ok(level.or(Some(Effort::Low)))
}

/// `None` is the effort `none`, which turns thinking off.
pub fn effort_level(field: &JsonField) -> Result<Option<Effort>> {
    Ok(Some(match field.keyword()?.unwrap_or_default().as_str() {
        "none" => return Ok(None),
        "minimal" | "low" => Effort::Low,
        "medium" => Effort::Medium,
        "high" => Effort::High,
        "xhigh" | "max" => Effort::Max,
        _ => return Err(field.invalid("must be none, minimal, low, medium, high, xhigh or max")),
    }))
}

fn clear_thinking(body: &JsonField, variables: &JsonField) -> Result<Option<bool>> {
    let mut clear = AgreedFlag::default();
    let model = body.get("model");
    let suffix = model.value.as_str().and_then(|name| name.rsplit_once(':'));
    let model_clears =
        suffix.and_then(|(_, mode)| defaults::mode(mode).ok()).map(|mode| mode == ThinkingMode::Interleaved);
    if let Some(clears) = model_clears {
        clear.set(clears, &model)?;
    }
    for place in [body, variables, &body.get("thinking")] {
        clear.set_if_present(&place.get("clear_thinking"))?;
        let preserve = place.get("preserve_thinking");
        if let Some(preserves) = preserve.flag()? {
            clear.set(!preserves, &preserve)?;
        }
    }
    let context = body.get("reasoning").get("context");
    match context.keyword()?.as_deref() {
        None | Some("auto") => {}
        Some("current_turn") => clear.set(true, &context)?,
        Some("all_turns") => clear.set(false, &context)?,
        Some(_) => return Err(context.invalid("must be auto, current_turn or all_turns")),
    }
    // Anthropic's is an object with a list of edits, and OpenAI's is the list itself.
    let management = body.get("context_management");
    let edits = if management.value.is_object() { management.get("edits") } else { management };
    for edit in edits.items()? {
        if edit.get("type").text_or_empty()?.starts_with("clear_thinking") {
            let keep = edit.get("keep");
            let clears = !keeps_past_turns(&keep)?;
            // Claude Code sends this edit unasked, and its user can set only the model's name.
            if model_clears == Some(!clears) {
                keep.warn("is overruled by the mode in `model`");
            } else {
                clear.set(clears, &keep)?;
            }
        } else {
            edit.warn("has no effect: this server never shortens a history");
        }
    }
    Ok(clear.value())
}

fn keeps_past_turns(keep: &JsonField) -> Result<bool> {
    let kind = if keep.value.is_object() { keep.get("type") } else { keep.clone() };
    match (kind.keyword()?.as_deref(), keep.get("value").count()?) {
        (Some("all"), _) => Ok(true),
        (None | Some("thinking_turns"), None | Some(0 | 1)) => Ok(false),
        (Some("thinking_turns"), Some(_)) => {
            keep.warn("is taken as all turns: the model sees the reasoning of one turn or of all");
            Ok(true)
        }
        _ => Err(keep.invalid(r#"must be "all", or {"type": "thinking_turns", "value": 1}"#)),
    }
}
