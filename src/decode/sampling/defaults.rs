//! The sampling settings of a request that names none.
//!
//! Many models' files name no cut-off. Sampled so, a model draws from the far tail every few dozen tokens.

use ruminate_models::GenerationConfig;

/// GLM-4.6 has the architecture of GLM-4.5 and another temperature. Only its longer context tells them apart.
const GLM_4_5_POSITIONS: usize = 131_072;

fn settings(temperature: f32, top_k: Option<i64>, min_p: Option<f32>) -> GenerationConfig {
    let mut settings = GenerationConfig::default();
    settings.temperature = Some(temperature);
    settings.top_p = Some(0.95);
    settings.top_k = top_k;
    settings.min_p = min_p;
    settings
}

/// What the publisher recommends for thinking, and where that differs by task, for code.
fn recommended_by_publisher(model_type: &str, positions: usize) -> Option<GenerationConfig> {
    Some(match model_type {
        "glm4_moe" if positions <= GLM_4_5_POSITIONS => settings(0.6, None, None),
        "glm4_moe" | "glm4_moe_lite" | "glm_moe_dsa" | "glm5_next" => settings(1.0, None, None),
        "qwen3" | "qwen3_moe" | "qwen3_5" | "qwen3_5_moe" => settings(0.6, Some(20), None),
        "minimax_m2" => settings(1.0, Some(40), None),
        "smollm3" => settings(0.6, None, None),
        _ => return None,
    })
}

/// The file's own settings, with a temperature and cut-offs where it has none. The log says which.
pub fn complete(own: &GenerationConfig, model_type: &str, positions: usize) -> GenerationConfig {
    let (fallback, source) = match recommended_by_publisher(model_type, positions) {
        Some(recommended) => (recommended, "its publisher's"),
        None => (settings(0.8, Some(40), Some(0.05)), "llama.cpp's"),
    };
    let mut all = own.clone();
    if own.do_sample == Some(false) {
        all.temperature = Some(0.0);
    }
    let has_cut_off = own.top_p.is_some() || own.top_k.is_some() || own.min_p.is_some();
    let is_complete = has_cut_off && all.temperature.is_some();
    all.temperature = all.temperature.or(fallback.temperature);
    if !has_cut_off {
        all.top_p = fallback.top_p;
        all.top_k = fallback.top_k;
        all.min_p = fallback.min_p;
    }
    let source = if is_complete { String::new() } else { format!(" ({source} where its files are silent)") };
    tracing::info!(
        "the model's sampling: temperature {}, top_p {}, top_k {}, min_p {}{source}",
        all.temperature.unwrap_or(1.0),
        all.top_p.unwrap_or(1.0),
        all.top_k.unwrap_or(0),
        all.min_p.unwrap_or(0.0),
    );
    all
}
