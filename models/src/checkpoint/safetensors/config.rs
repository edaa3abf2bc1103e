//! Reads `config.json`, and the other JSON files beside the weights.

use serde::Deserialize;
use serde_json::{Map, Value};

use crate::checkpoint::arch_info::{self, ArchInfo, SupportedArchs};
use crate::config::Config;

/// Finds the architecture and its config, or says which setting is not supported.
pub fn parse_config(json: &Value, supported: SupportedArchs) -> Result<(&'static ArchInfo, Config), String> {
    let model_type = json["model_type"].as_str().ok_or("it names no `model_type`")?;
    // A release without a vision tower has the type of its family's `text_config`.
    let family = model_type.strip_suffix("_text").unwrap_or(model_type);
    let behind_tower = supported.iter().find(|arch| arch.vision_types.contains(&family));
    let family = behind_tower.map_or(family, |arch| arch.model_type);
    let arch = arch_info::find(supported, family, |arch| arch.model_type)?;
    if let Some(text_type) = json["text_config"]["model_type"].as_str()
        && behind_tower.is_some()
        && text_type != family
        && text_type.strip_suffix("_text") != Some(model_type)
    {
        return Err(format!(
            "its text model is {text_type:?}, but only {family} is supported behind this tower"
        ));
    }
    Ok((arch, Config::parse(text_settings(json), arch.is_hybrid)?))
}

/// A model with a vision tower nests the settings of its text model.
fn text_settings(json: &Value) -> Map<String, Value> {
    let outer = json.as_object().cloned().unwrap_or_default();
    let Some(mut settings) = json["text_config"].as_object().cloned() else { return outer };
    // The head and the format of the weights belong to the whole model.
    let is_model_wide =
        |key: &str| matches!(key, "tie_word_embeddings" | "quantization_config" | "quantization");
    settings.extend(outer.into_iter().filter(|(key, value)| is_model_wide(key) && !value.is_null()));
    settings
}

pub fn parse_json(bytes: &[u8]) -> Result<Value, String> {
    serde_json::from_slice(without_bom(bytes)).map_err(|error| format!("it is not valid JSON: {error}"))
}

pub fn without_bom(bytes: &[u8]) -> &[u8] {
    bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes)
}

/// `eos_token_id` is one id, or a list.
pub fn listed_stop_tokens(json: &Value) -> Vec<u32> {
    let given = &json["eos_token_id"];
    let ids = given.as_array().map_or(std::slice::from_ref(given), Vec::as_slice);
    ids.iter().filter_map(|id| u32::deserialize(id).ok()).collect()
}

/// A template is given as text, or in a list of named ones.
pub fn default_template(given: &Value) -> Option<String> {
    let named = || given.as_array()?.iter().find(|entry| entry["name"] == "default")?["template"].as_str();
    given.as_str().or_else(named).map(str::to_owned)
}
