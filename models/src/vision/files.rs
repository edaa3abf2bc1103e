//! Finds a model's tower, in its own safetensors or in an `mmproj` file, and checks that the two belong together.

use std::ops::RangeInclusive;
use std::path::{Path, PathBuf};

use ruminate_kernels::{Blob, Format, Matrix};

use super::block::StoredBlock;
use super::config::{TowerConfig, TowerKind};
use super::frames::Frames;
use super::image_file::ImageFile;
use super::markup;
use super::merger::StoredMerger;
use super::patch_embedding::StoredEmbedding;
use super::plan::{ImagePlan, Size};
use super::tensors::{StoredNorm, TowerWeights, gguf_name};
use crate::checkpoint::gguf::{file_names, header};
use crate::checkpoint::{Checkpoint, Tensors, map_file, safetensors};
use crate::error::{Error, Result};

#[derive(Clone, Copy)]
pub struct VisionOptions<'a> {
    /// The tower's file, in place of the one that would be found.
    pub mmproj: Option<&'a Path>,
    /// The most tokens that an image may take.
    pub max_tokens: usize,
}

/// A tower whose headers have been read and checked.
pub struct Vision {
    pub(super) weights: TowerWeights,
    pub(super) embedding: StoredEmbedding,
    pub(super) blocks: Vec<StoredBlock>,
    pub(super) last_norm: StoredNorm,
    pub(super) merger: StoredMerger,
    /// The id of the token that stands for each row of features.
    pub placeholder: u32,
    budget: RangeInclusive<usize>,
}

impl Vision {
    /// A tower that was not asked for by name, and cannot be used, is left out with a warning.
    pub fn open(checkpoint: &Checkpoint, options: VisionOptions) -> Result<Option<Self>> {
        if options.max_tokens == 0 {
            return Ok(None);
        }
        let weights = match options.mmproj {
            Some(file) => from_mmproj(checkpoint, file).map(Some),
            None if checkpoint.is_gguf() => {
                mmproj_beside(checkpoint).map(|file| from_mmproj(checkpoint, &file)).transpose()
            }
            None => from_safetensors(checkpoint),
        };
        let check = |weights| Self::checked(checkpoint, weights, options.max_tokens);
        match weights.and_then(|weights| weights.map(check).transpose()) {
            Err(error) if options.mmproj.is_none() => {
                tracing::warn!("the vision tower is left out, so the model reads text only: {error}");
                Ok(None)
            }
            opened => opened,
        }
    }

    fn checked(checkpoint: &Checkpoint, weights: TowerWeights, max_tokens: usize) -> Result<Self> {
        let config = &weights.config;
        let is_text_only =
            || Error::at(&checkpoint.place, "this model was not made for images; use one that was");
        let placeholder =
            checkpoint.tokenizer.added_id(markup::placeholder(config.kind)).ok_or_else(is_text_only)?;
        if config.kind.has_grid_positions() && !checkpoint.config.rope_parameters.has_three_axes() {
            return Err(is_text_only());
        }
        let mut vision = Self {
            embedding: StoredEmbedding::find(&weights)?,
            blocks: (0..config.depth)
                .map(|layer| StoredBlock::find(&weights, layer))
                .collect::<Result<_>>()?,
            last_norm: weights.norm("v.post_ln", config.width)?,
            merger: StoredMerger::find(&weights)?,
            placeholder,
            budget: config.tokens.clone(),
            weights,
        };
        vision.limit_tokens(max_tokens);
        Ok(vision)
    }

    /// Lowers the most tokens that an image may take.
    pub fn limit_tokens(&mut self, most: usize) {
        self.budget = most.min(*self.budget.start())..=most.min(*self.budget.end());
    }

    /// The bytes of each file that has the tower's tensors.
    pub fn files(&self) -> impl Iterator<Item = &Blob> {
        self.weights.tensors.files()
    }

    pub fn weight_bytes(&self) -> u64 {
        self.weights
            .tensors
            .shapes()
            .map(|(_, format, rows, cols)| (rows * format.row_bytes(cols)) as u64)
            .sum()
    }

    /// The most tokens that an image takes.
    pub fn max_tokens(&self) -> usize {
        match self.weights.config.kind {
            TowerKind::SmolVlm => self.plan(Size::square(1)).tokens(),
            _ => *self.budget.end(),
        }
    }

    /// Whether the text model gives an image's tokens a row and a column, in place of positions that run on.
    pub fn has_grid_positions(&self) -> bool {
        self.weights.config.kind.has_grid_positions()
    }

    pub fn plan(&self, image: Size) -> ImagePlan {
        ImagePlan::new(&self.weights.config, image, self.budget.clone())
    }

    /// A plan of one frame with just this many tokens, as a processor with another budget would have made it.
    pub fn plan_with_tokens(&self, image: Size, tokens: usize) -> Option<ImagePlan> {
        let most = self.max_tokens();
        let plan = |budget| ImagePlan::new(&self.weights.config, image, budget);
        let enlarged = (1..=tokens.min(most)).map(|fewest| plan(fewest..=most));
        let shrunk =
            (tokens.max(1)..=most).map(|most| plan(1..=most)).take_while(|plan| plan.tokens() <= tokens);
        enlarged.chain(shrunk).find(|plan| plan.frames() == 1 && plan.tokens() == tokens)
    }

    /// The text before each frame's placeholders, and then the text after the last.
    pub fn markup(&self, plan: &ImagePlan) -> Vec<String> {
        markup::around_frames(self.weights.config.kind, plan)
    }

    /// Decodes and resizes an image. The error completes "the image …".
    pub fn frames(&self, file: &ImageFile, plan: ImagePlan) -> Result<Frames, String> {
        Frames::new(&self.weights.config, file, plan)
    }

    /// A hash that changes whenever the tower's weights do. The first call reads their files.
    pub fn fingerprint(&self) -> [u8; 32] {
        self.weights.tensors.fingerprint()
    }

    /// Names all that decides an image's features, but for the weights. Stored caches are filed under these words.
    pub fn identity(&self, file: &ImageFile, plan: &ImagePlan) -> String {
        let TowerConfig { mean, deviation, .. } = &self.weights.config;
        let bits = mean.iter().chain(deviation).map(|value| format!("{:08x}", value.to_bits()));
        format!("image 1 {} {} {}", file.hash, plan.identity(), bits.collect::<String>())
    }

    /// The features of an image from their stored bytes, if those are of a size that fits.
    pub fn features(&self, plan: &ImagePlan, bytes: &Blob) -> Option<Matrix> {
        let as_format =
            |format| Matrix::new(format, plan.tokens(), self.weights.out_width, bytes.clone()).ok();
        [Format::F16, Format::F32].into_iter().find_map(as_format)
    }
}

fn from_safetensors(checkpoint: &Checkpoint) -> Result<Option<TowerWeights>> {
    let Some(json) = &checkpoint.config_with_tower else { return Ok(None) };
    let tensors = safetensors::tower_tensors(checkpoint, gguf_name)?;
    // A fine-tune for text may keep the settings and drop the tensors.
    if tensors.shapes().next().is_none() {
        return Ok(None);
    }
    let folder = Path::new(&checkpoint.place);
    let mut processor = safetensors::read_json(folder, "processor_config.json")?["image_processor"].clone();
    if processor.is_null() {
        processor = safetensors::read_json(folder, "preprocessor_config.json")?;
    }
    let config = TowerKind::of_model(checkpoint.model_type())
        .and_then(|kind| TowerConfig::from_json(kind, json, processor))
        .map_err(|cause| Error::at(&checkpoint.place, cause))?;
    Ok(Some(TowerWeights { config, tensors, out_width: checkpoint.config.hidden_size }))
}

fn from_mmproj(checkpoint: &Checkpoint, file: &Path) -> Result<TowerWeights> {
    let location = file.display().to_string();
    let bytes = map_file(file)?;
    let header = header::parse(&bytes).map_err(|error| Error::at(&location, error))?;
    bytes.release();
    let config = TowerKind::of_model(checkpoint.model_type())
        .and_then(|kind| TowerConfig::from_gguf(kind, &header.metadata))
        .map_err(|cause| Error::at(&location, cause))?;
    let mut tensors = Tensors::new(location.clone(), Vec::new());
    tensors.begin_file(location, bytes);
    for tensor in header.tensors {
        tensors.add(tensor.name, tensor.format, tensor.dims, tensor.start, tensor.len)?;
    }
    Ok(TowerWeights { config, tensors, out_width: checkpoint.config.hidden_size })
}

fn mmproj_beside(checkpoint: &Checkpoint) -> Option<PathBuf> {
    TowerKind::of_model(checkpoint.model_type()).ok()?;
    let model = std::path::absolute(&checkpoint.place).ok()?;
    let with_slashes = |path: &Path| path.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/");
    let folders = model.ancestors().skip(1).take(2).filter_map(|folder| folder.read_dir().ok());
    let files: Vec<String> = folders.flatten().flatten().map(|entry| with_slashes(&entry.path())).collect();
    file_names::tower_file(&with_slashes(&model), &files).map(PathBuf::from)
}
