//! The markers that each family of models reads around an image's placeholder tokens.

use super::config::TowerKind;
use super::plan::ImagePlan;

const SMOL_BOUNDARY: &str = "<fake_token_around_image>";

/// The token that is repeated for each row of features.
pub fn placeholder(kind: TowerKind) -> &'static str {
    match kind {
        TowerKind::SmolVlm => "<image>",
        TowerKind::Qwen => "<|image_pad|>",
        TowerKind::Glm4 | TowerKind::Glm5 => "<|image|>",
    }
}

/// The text before each frame's placeholders, and then the text after the last.
pub fn around_frames(kind: TowerKind, plan: &ImagePlan) -> Vec<String> {
    match kind {
        TowerKind::SmolVlm => around_tiles(plan),
        TowerKind::Qwen => vec!["<|vision_start|>".into(), "<|vision_end|>".into()],
        TowerKind::Glm4 | TowerKind::Glm5 => vec!["<|begin_of_image|>".into(), "<|end_of_image|>".into()],
    }
}

fn around_tiles(plan: &ImagePlan) -> Vec<String> {
    let mut texts = Vec::new();
    if let Some(tiles) = plan.tiles {
        for row in 1..=tiles.height {
            for column in 1..=tiles.width {
                let gap = if row > 1 && column == 1 { "\n" } else { "" };
                texts.push(format!("{gap}{SMOL_BOUNDARY}<row_{row}_col_{column}>"));
            }
        }
    }
    let gap = if texts.is_empty() { "" } else { "\n\n" };
    texts.extend([format!("{gap}{SMOL_BOUNDARY}<global-img>"), SMOL_BOUNDARY.into()]);
    texts
}
