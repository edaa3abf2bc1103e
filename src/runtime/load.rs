//! Builds a runtime in three parts: open the model, size its cache, and start the engine.

use std::sync::Arc;

use ruminate_kernels::{Backend, FileWatcher, PAGE_TOKENS};
use ruminate_models::placement::CacheSize;
use ruminate_models::vision::Vision;
use ruminate_models::{Checkpoint, Model, QuantizedCopy};

use super::drafts::{self, DrafterFactory};
use super::vision::size_cache_beside_tower;
use super::{Runtime, sizing};
use crate::cache::{DiskCache, RootRegistry, SaveBudget, derive};
use crate::chat::{ChatPipeline, Encoder, Ledger, MissTracker, Renderer, Template};
use crate::decode::{Vocabulary, sampling_defaults};
use crate::engine::{Engine, EngineConfig};
use crate::images::{FeatureStore, ImageEncoder, ImagePlanner};
use crate::{Error, Info, Options, Result};

/// Changes when the same weights and settings would give other bytes in a page.
const KV_LAYOUT_VERSION: u32 = 1;
const SHORT_PREFILL_CHUNK: usize = 512;
pub const LONG_PREFILL_CHUNK: usize = 2048;

impl Runtime {
    /// Loads `demo`, a checkpoint folder, a GGUF file, or `owner/repo[:QUANT]` from the Hugging Face hub.
    ///
    /// The call blocks, for a download too; in async code, make it on a blocking thread.
    pub fn load(model: &str, options: &Options) -> Result<Self> {
        let (mut files, weights, mut vision) = ModelFiles::load(model, options)?;
        let (size, tower) = size_cache_beside_tower(
            options,
            files.checkpoint.max_positions(),
            sizing::budgets(&weights)?,
            weights.devices()[0].backend,
            vision.as_ref().map_or(0, Vision::weight_bytes),
        )?;
        if let Some(vision) = &mut vision {
            vision.limit_tokens(tower.image_tokens);
            tracing::info!(
                "images take up to {} tokens; the vision tower runs on {}",
                vision.max_tokens(),
                tower.backend
            );
        }
        files.features = vision.map(|vision| Arc::new(FeatureStore::new(vision.into(), files.disk.clone())));
        let (info, config) = files.describe(model, options, Footprint::of(&weights), size);
        files.log(&info, config);
        let drafts = DrafterFactory::new(options.draft, weights.has_draft_layer());
        let watcher = Arc::new(files.watch()?);
        let encoder = |store| ImageEncoder::new(store, tower.backend, watcher.clone(), config.prefill_chunk);
        let images = files.features.clone().map(encoder);
        let start_engine = |disk| Engine::start(weights, images, watcher, disk, config);
        files.into_runtime(info, drafts, options, start_engine)
    }
}

/// All that a runtime is made from, apart from the weights.
pub struct ModelFiles {
    pub backend: Backend,
    pub disk: Option<Arc<DiskCache>>,
    pub checkpoint: Checkpoint,
    pub copy: Option<QuantizedCopy>,
    pub template: Template,
    pub features: Option<Arc<FeatureStore>>,
}

/// Where a model runs, and what its cache takes there.
pub struct Footprint {
    pub device: String,
    pub token_bytes: usize,
    pub snapshot_bytes: usize,
}

impl Footprint {
    pub fn of(model: &Model) -> Self {
        let devices: Vec<_> = model.devices().iter().map(|device| device.backend.to_string()).collect();
        Self {
            device: devices.join(","),
            token_bytes: model.page_bytes() / PAGE_TOKENS,
            snapshot_bytes: model.state_bytes(),
        }
    }
}

impl ModelFiles {
    /// The weights are read last, so that wrong options are refused at once.
    pub fn load(name: &str, options: &Options) -> Result<(Self, Model, Option<Vision>)> {
        drafts::check(options)?;
        let backend = options.backend()?;
        let open_disk = |folder| DiskCache::open(folder, options.cache_disk_bytes).map(Arc::new);
        let disk = options.cache_dir.as_deref().map(open_disk).transpose()?;
        let opened = Checkpoint::open_for(name, &backend, options.for_loading(), &options.load_observer);
        let mut checkpoint = opened.map_err(Error::load)?;
        sizing::check(options, checkpoint.max_positions())?;
        let template = Template::choose(&checkpoint, options.chat_template.as_deref())?;
        let vision = Vision::open(&checkpoint, options.for_vision()).map_err(Error::load)?;
        drafts::find_layer(&mut checkpoint, options.draft)?;
        let kept = options.quantize.filter(|_| options.keep_quantized);
        let copy = kept.and_then(|quantize| checkpoint.quantized_copy(quantize));
        let (backend, model) = drafts::load_model(&mut checkpoint, &backend, options, copy.as_ref())?;
        Ok((Self { backend, disk, checkpoint, copy, template, features: None }, model, vision))
    }

    fn watch(&self) -> Result<FileWatcher> {
        let copy = self.copy.as_ref().and_then(QuantizedCopy::file);
        let tower = self.features.iter().flat_map(|features| features.vision.files());
        let tower_alone = tower.filter(|file| self.checkpoint.files().all(|own| own.path() != file.path()));
        FileWatcher::start(self.checkpoint.files().chain(copy).chain(tower_alone)).map_err(Error::load)
    }

    pub fn describe(
        &self,
        name: &str,
        options: &Options,
        footprint: Footprint,
        size: CacheSize,
    ) -> (Info, EngineConfig) {
        let checkpoint = &self.checkpoint;
        let CacheSize { context_length, cache_pages, state_slots } = size;
        let Footprint { device, token_bytes, snapshot_bytes } = footprint;
        let info = Info {
            model: name.to_owned(),
            device,
            context_length,
            mode: options.mode.unwrap_or(self.template.format.mode),
            thinks: self.template.format.thinks,
            can_skip_thinking: self.template.can_skip_thinking(),
            has_modes: self.template.format.thinks && self.template.shows_past_reasoning,
            image_tokens: self.features.as_ref().map(|features| features.vision.max_tokens()),
            cache_dir: options.cache_dir.clone(),
            cache_disk_bytes: self.disk.is_some().then_some(options.cache_disk_bytes),
            cache_pages,
            page_tokens: PAGE_TOKENS,
            token_bytes,
            cache_snapshots: state_slots,
            snapshot_bytes,
            bos_token: checkpoint.bos_token.clone(),
            eos_token: checkpoint.eos_token.clone().or_else(|| first_stop_text(checkpoint)),
            chat_template: checkpoint.chat_template.clone().filter(|_| options.chat_template.is_none()),
        };
        let takes_long_steps = self.backend.is_gpu() && !self.backend.has_watchdog();
        let default_chunk = if takes_long_steps { LONG_PREFILL_CHUNK } else { SHORT_PREFILL_CHUNK };
        let config = EngineConfig {
            pages: cache_pages,
            state_slots,
            save_budget: SaveBudget { snapshot_bytes, token_bytes },
            prefill_chunk: options.prefill_chunk.unwrap_or(default_chunk).max(1),
            max_running: options.max_running.max(1),
            max_queue: options.max_queue,
            draft_tokens: options.draft_tokens,
        };
        (info, config)
    }

    fn log(&self, info: &Info, config: EngineConfig) {
        let Info { model, device, mode, context_length, .. } = info;
        tracing::info!(
            "{model}: {} on {device}; chat format: {}, {mode:?} by default",
            self.checkpoint.model_type(),
            self.template.format.names[0]
        );
        let cache_tokens = config.pages * PAGE_TOKENS;
        tracing::info!(
            "context of {context_length} tokens; cache of {cache_tokens} tokens at {:.1} KB each, {:.1} GB when full",
            info.token_bytes as f64 / 1e3,
            (cache_tokens * info.token_bytes) as f64 / 1e9,
        );
        if config.state_slots > 0 {
            tracing::info!(
                "{} snapshots of recurrent state at {:.1} MB each; up to {} replies at once",
                config.state_slots,
                info.snapshot_bytes as f64 / 1e6,
                config.most_running(),
            );
        }
    }

    /// Sets up chat and decoding, and then starts the engine.
    pub fn into_runtime(
        self,
        info: Info,
        drafts: DrafterFactory,
        options: &Options,
        start_engine: impl FnOnce(Option<Arc<DiskCache>>) -> Result<Engine>,
    ) -> Result<Runtime> {
        let Self { backend, disk, checkpoint, template, features, .. } = self;
        let settings = format!("{KV_LAYOUT_VERSION} {}", options.for_loading().kv_identity(&backend));
        let vocabulary =
            Arc::new(Vocabulary::new(checkpoint.tokenizer.clone(), &checkpoint.stop_tokens, &template));
        let generation = sampling_defaults::complete(
            &checkpoint.generation,
            checkpoint.model_type(),
            checkpoint.max_positions(),
        );
        let renderer = Renderer {
            template,
            encoder: Encoder::new(checkpoint.tokenizer.clone(), info.context_length)?,
            ledger: Ledger::new(disk.clone()),
            images: features.as_ref().map(|features| ImagePlanner {
                vision: features.vision.clone(),
                are_keys_stored: disk.is_some(),
            }),
            mode: info.mode,
            replay: options.replay,
            restore_reasoning: options.restore_reasoning,
            append_changes: options.append_changes,
        };
        // Reading the files for their fingerprint is worth it only if pages outlive the process.
        let fingerprint = if disk.is_some() { checkpoint.fingerprint() } else { Default::default() };
        let engine = start_engine(disk.clone())?;
        // The disk is trimmed last, so that a start that fails deletes nothing.
        if let Some(disk) = &disk {
            disk.trim();
        }
        Ok(Runtime {
            engine,
            chat: Arc::new(ChatPipeline {
                renderer,
                misses: MissTracker::default(),
                prewarm: options.prewarm,
            }),
            roots: RootRegistry::new(disk.clone()),
            disk,
            features,
            info,
            vocabulary,
            generation,
            drafts,
            identity: derive(&fingerprint.into(), settings.as_bytes()),
        })
    }
}

fn first_stop_text(checkpoint: &Checkpoint) -> Option<String> {
    let bytes = checkpoint.tokenizer.token_bytes().get(*checkpoint.stop_tokens.first()? as usize)?;
    String::from_utf8(bytes.to_vec()).ok()
}
