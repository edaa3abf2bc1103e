//! A tower's settings, from a checkpoint's JSON files or from an `mmproj` file's metadata.

use std::ops::RangeInclusive;

use serde::Deserialize;
use serde_json::{Map, Value, json};

const CLIP_MEAN: [f32; 3] = [0.481_454_66, 0.457_827_5, 0.408_210_73];
const CLIP_DEVIATION: [f32; 3] = [0.268_629_54, 0.261_302_6, 0.275_777_1];
/// The limit on each setting: above any real one, and low enough that their products cannot overflow.
const MAX_SETTING: usize = 1 << 14;

/// The families of towers. All are one transformer over patches, and differ around it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TowerKind {
    SmolVlm,
    Qwen,
    Glm4,
    Glm5,
}

/// Each kind with its projector type in GGUF, and the architectures of the text models behind it.
const KINDS: [(TowerKind, &str, &[&str]); 4] = [
    (TowerKind::SmolVlm, "idefics3", &["llama"]),
    (TowerKind::Qwen, "qwen3vl_merger", &["qwen3_5", "qwen3_5_moe"]),
    (TowerKind::Glm4, "glm4v", &["glm4", "glm4_moe"]),
    (TowerKind::Glm5, "glm5v", &["glm5_next"]),
];

impl TowerKind {
    pub fn of_model(model_type: &str) -> Result<Self, String> {
        let found = KINDS.iter().find(|(_, _, model_types)| model_types.contains(&model_type));
        found.map(|&(kind, ..)| kind).ok_or_else(|| format!("no vision tower is supported for {model_type}"))
    }

    pub fn is_glm(self) -> bool {
        matches!(self, Self::Glm4 | Self::Glm5)
    }

    /// Whether the text model gives an image's tokens a row and a column.
    pub fn has_grid_positions(self) -> bool {
        matches!(self, Self::Qwen | Self::Glm4)
    }
}

pub struct TowerConfig {
    pub kind: TowerKind,
    pub depth: usize,
    pub width: usize,
    pub heads: usize,
    /// The pixels on a patch's side.
    pub patch: usize,
    /// The patches on a token's side.
    pub merge: usize,
    pub eps: f32,
    pub swiglu_limit: f32,
    pub mean: [f32; 3],
    pub deviation: [f32; 3],
    /// The tokens that the publisher lets an image take.
    pub tokens: RangeInclusive<usize>,
    /// For SmolVLM, the pixels on a tile's side.
    pub tile: usize,
    /// For SmolVLM, the pixels that an image's longer side is scaled to.
    pub longest_side: usize,
}

/// What the files state, under transformers' names.
#[derive(Default, Deserialize)]
#[serde(default)]
struct Stated {
    #[serde(alias = "num_hidden_layers")]
    depth: Option<usize>,
    hidden_size: Option<usize>,
    #[serde(alias = "num_attention_heads")]
    num_heads: Option<usize>,
    patch_size: Option<usize>,
    image_size: Option<usize>,
    spatial_merge_size: Option<usize>,
    #[serde(alias = "layer_norm_eps")]
    rms_norm_eps: Option<f32>,
    swiglu_limit: Option<f32>,
    deepstack_visual_indexes: Option<Vec<usize>>,
    hidden_act: Option<String>,
    scale_factor: Option<usize>,
    processor: Processor,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Processor {
    image_mean: Option<[f32; 3]>,
    image_std: Option<[f32; 3]>,
    size: Edges,
    min_pixels: Option<usize>,
    max_pixels: Option<usize>,
    min_image_tokens: Option<usize>,
    max_image_tokens: Option<usize>,
    do_image_splitting: Option<bool>,
}

/// For SmolVLM, the side of an image. For the others, its area.
#[derive(Default, Deserialize)]
struct Edges {
    shortest_edge: Option<usize>,
    longest_edge: Option<usize>,
}

impl TowerConfig {
    /// `processor` is the image processor's settings, or null.
    pub fn from_json(kind: TowerKind, config: &Value, processor: Value) -> Result<Self, String> {
        let mut settings = config["vision_config"].clone();
        settings["scale_factor"] = config["scale_factor"].clone();
        if !processor.is_null() {
            settings["processor"] = processor;
        }
        Self::new(kind, settings)
    }

    pub fn from_gguf(kind: TowerKind, metadata: &Map<String, Value>) -> Result<Self, String> {
        let stated = ["clip.projector_type", "clip.vision.projector_type"]
            .into_iter()
            .find_map(|key| metadata.get(key));
        let stated =
            stated.and_then(Value::as_str).ok_or("it is no `mmproj` file, as it names no projector")?;
        if !KINDS.iter().any(|&(known, name, _)| known == kind && name == stated) {
            return Err(format!(
                "its projector is {stated:?}, which is not this model's; use the model's own file"
            ));
        }
        let get = |key: &str| metadata.get(&format!("clip.vision.{key}"));
        let deepstack = get("is_deepstack_layers").and_then(Value::as_array).into_iter().flatten();
        let deepstack: Vec<usize> =
            (0..).zip(deepstack).filter(|(_, is)| **is == true).map(|(layer, _)| layer).collect();
        let settings = json!({
            "depth": get("block_count"),
            "hidden_size": get("embedding_length"),
            "num_heads": get("attention.head_count"),
            "patch_size": get("patch_size"),
            "image_size": get("image_size"),
            "spatial_merge_size": get("spatial_merge_size"),
            "rms_norm_eps": get("attention.layer_norm_epsilon"),
            "swiglu_limit": get("swiglu_clamp"),
            "deepstack_visual_indexes": deepstack,
            "scale_factor": get("projector.scale_factor"),
            "processor": {
                "image_mean": get("image_mean"),
                "image_std": get("image_std"),
                "min_pixels": get("image_min_pixels"),
                "max_pixels": get("image_max_pixels"),
                "size": {"longest_edge": get("preproc_image_size").filter(|_| kind == TowerKind::SmolVlm)},
            },
        });
        Self::new(kind, settings)
    }

    fn new(kind: TowerKind, settings: Value) -> Result<Self, String> {
        let stated =
            Stated::deserialize(settings).map_err(|error| format!("a setting is malformed: {error}"))?;
        stated.check_supported(kind)?;
        let size = |name: &str, value: Option<usize>| {
            let sane = value.filter(|value| (1..=MAX_SETTING).contains(value));
            sane.ok_or_else(|| format!("the tower's `{name}` is missing or absurd"))
        };
        let patch = size("patch_size", stated.patch_size)?;
        let merge =
            size("spatial_merge_size", stated.scale_factor.or(stated.spatial_merge_size).or(Some(2)))?;
        let processor = &stated.processor;
        let (mean, deviation) =
            if kind.is_glm() { (CLIP_MEAN, CLIP_DEVIATION) } else { ([0.5; 3], [0.5; 3]) };
        let mut config = Self {
            kind,
            depth: size("depth", stated.depth)?,
            width: size("hidden_size", stated.hidden_size)?,
            heads: size("num_heads", stated.num_heads)?,
            patch,
            merge,
            eps: stated.rms_norm_eps.unwrap_or(if kind.is_glm() { 1e-5 } else { 1e-6 }),
            swiglu_limit: stated.swiglu_limit.filter(|&limit| limit > 0.0).unwrap_or(f32::INFINITY),
            mean: processor.image_mean.unwrap_or(mean),
            deviation: processor.image_std.unwrap_or(deviation),
            tokens: processor.tokens(kind, (patch * merge).pow(2)),
            tile: 0,
            longest_side: 0,
        };
        if kind == TowerKind::SmolVlm {
            config.tile = size("image_size", stated.image_size.filter(|&side| side >= patch * merge))?;
            config.longest_side =
                size("longest_edge", processor.size.longest_edge.or(Some(4 * config.tile)))?;
        }
        if !config.width.is_multiple_of(4 * config.heads) {
            return Err(format!("the tower's {} values do not make {} heads", config.width, config.heads));
        }
        Ok(config)
    }

    pub fn head_width(&self) -> usize {
        self.width / self.heads
    }

    /// The pixels on a token's side.
    pub fn token_side(&self) -> usize {
        self.patch * self.merge
    }

    pub fn patches_per_token(&self) -> usize {
        self.merge * self.merge
    }
}

impl Stated {
    fn check_supported(&self, kind: TowerKind) -> Result<(), String> {
        if self.deepstack_visual_indexes.as_ref().is_some_and(|layers| !layers.is_empty()) {
            return Err("the tower feeds later layers of the text model too, which is not supported".into());
        }
        let activation = if kind.is_glm() { "silu" } else { "gelu_pytorch_tanh" };
        match &self.hidden_act {
            Some(stated) if stated != activation => {
                Err(format!("the tower's `hidden_act` is {stated:?}, but only {activation} is supported"))
            }
            _ => Ok(()),
        }
    }
}

impl Processor {
    fn tokens(&self, kind: TowerKind, token_pixels: usize) -> RangeInclusive<usize> {
        // The last number is how often the processor's `size` counts a still image: GLM-4's does so for two frames.
        let (fewest, most, frames) = match kind {
            TowerKind::SmolVlm if self.do_image_splitting == Some(false) => return 1..=1,
            TowerKind::SmolVlm => return 1..=usize::MAX,
            TowerKind::Qwen => (8, 16_384, Some(1)),
            TowerKind::Glm4 => (8, 6144, Some(2)),
            TowerKind::Glm5 => (16, 8000, None),
        };
        let tokens = |stated: Option<usize>, pixels: Option<usize>, edge: Option<usize>| {
            let pixels = pixels.or(edge.zip(frames).map(|(edge, frames)| edge / frames));
            stated.or(pixels.map(|pixels| pixels / token_pixels))
        };
        let fewest =
            tokens(self.min_image_tokens, self.min_pixels, self.size.shortest_edge).unwrap_or(fewest);
        let most = tokens(self.max_image_tokens, self.max_pixels, self.size.longest_edge).unwrap_or(most);
        fewest.max(1)..=most.max(1)
    }
}
