//! Builds a runtime in three parts: open the model, size its cache, and start the engine.

use std::sync::Arc;

use ruminate_kernels::{Backend, FileWatcher, PAGE_TOKENS, check};
use ruminate_models::placement::CacheSize;
use ruminate_models::{Checkpoint, Model};

use super::Runtime;
use super::drafts::{self, DrafterFactory};
use super::sizing;
use crate::cache::{DiskCache, RootRegistry, SaveBudget, derive};
use crate::chat::{ChatPipeline, Encoder, Ledger, MissTracker, Renderer, Template};
use crate::decode::{Vocabulary, sampling_defaults};
use crate::engine::{Engine, EngineConfig};
use crate::{Error, Info, Options, Result};

/// Changes when the same weights and settings would give other bytes in a page.
const KV_LAYOUT_VERSION: u32 = 1;
const CPU_PREFILL_CHUNK: usize = 512;
const GPU_PREFILL_CHUNK: usize = 2048;

impl Runtime {
    /// Loads `demo`, a checkpoint folder, a GGUF file, or `owner/repo[:QUANT]` from the Hugging Face hub.
    ///
    /// The call blocks, for a download too; in async code, make it on a blocking thread.
    pub fn load(model: &str, options: &Options) -> Result<Self> {
        let opened = OpenModel::open(model, options)?;
        let (info, config) = opened.size(model, options)?;
        opened.log(&info, config);
        opened.start(info, config, options)
    }
}

/// A model whose weights are on their devices, and which has no KV cache yet.
struct OpenModel {
    backend: Backend,
    disk: Option<Arc<DiskCache>>,
    checkpoint: Checkpoint,
    template: Template,
    model: Model,
}

impl OpenModel {
    /// The weights are read last, so that wrong options are refused at once.
    fn open(name: &str, options: &Options) -> Result<Self> {
        drafts::check(options)?;
        let backend = options.backend()?;
        let open_disk = |folder| DiskCache::open(folder, options.cache_disk_bytes).map(Arc::new);
        let disk = options.cache_dir.as_deref().map(open_disk).transpose()?;
        let load = options.for_loading();
        let mut checkpoint = Checkpoint::open_for(name, &backend, load).map_err(Error::load)?;
        sizing::check(options, checkpoint.max_positions())?;
        let template = Template::choose(&checkpoint, options.chat_template.as_deref())?;
        drafts::find_layer(&mut checkpoint, options.draft)?;
        let backend = check::before_loading(backend, &load.formats(&checkpoint)).map_err(Error::load)?;
        let model = drafts::load_model(&mut checkpoint, &backend, load)?;
        Ok(Self { backend, disk, checkpoint, template, model })
    }

    /// Chooses the context length and the cache's size, from the memory that the weights have left.
    fn size(&self, name: &str, options: &Options) -> Result<(Info, EngineConfig)> {
        let Self { checkpoint, model, .. } = self;
        let CacheSize { context_length, cache_pages, state_slots } =
            sizing::choose(options, checkpoint.max_positions(), model)?;
        let devices: Vec<_> = model.devices().iter().map(|device| device.backend.to_string()).collect();
        let info = Info {
            model: name.to_owned(),
            device: devices.join(","),
            context_length,
            mode: options.mode.unwrap_or(self.template.format.mode),
            cache_dir: options.cache_dir.clone(),
            cache_disk_bytes: self.disk.is_some().then_some(options.cache_disk_bytes),
            cache_pages,
            page_tokens: PAGE_TOKENS,
            token_bytes: model.page_bytes() / PAGE_TOKENS,
            cache_snapshots: state_slots,
            snapshot_bytes: model.state_bytes(),
            bos_token: checkpoint.bos_token.clone(),
            eos_token: checkpoint.eos_token.clone().or_else(|| first_stop_text(checkpoint)),
            chat_template: checkpoint.chat_template.clone().filter(|_| options.chat_template.is_none()),
        };
        let default_chunk = if self.backend.is_gpu() { GPU_PREFILL_CHUNK } else { CPU_PREFILL_CHUNK };
        let config = EngineConfig {
            pages: cache_pages,
            state_slots,
            save_budget: SaveBudget { snapshot_bytes: info.snapshot_bytes, token_bytes: info.token_bytes },
            prefill_chunk: options.prefill_chunk.unwrap_or(default_chunk).max(1),
            max_running: options.max_running.max(1),
            max_queue: options.max_queue,
            draft_tokens: options.draft_tokens,
        };
        Ok((info, config))
    }

    fn log(&self, info: &Info, config: EngineConfig) {
        let Info { model, device, mode, context_length, .. } = info;
        tracing::info!(
            "{model}: {} on {device}; chat format: {}, {mode:?} by default",
            self.checkpoint.model_type(),
            self.template.format.names[0]
        );
        tracing::info!(
            "context of {context_length} tokens; cache of {} tokens at {:.1} KB each, {:.1} GB when full",
            config.pages * PAGE_TOKENS,
            info.token_bytes as f64 / 1e3,
            (config.pages * self.model.page_bytes()) as f64 / 1e9,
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

    /// Sets up chat and decoding, and hands the model to the engine's thread.
    fn start(self, info: Info, config: EngineConfig, options: &Options) -> Result<Runtime> {
        let Self { backend, disk, checkpoint, template, model } = self;
        let drafts = DrafterFactory::new(options.draft, &model);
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
            mode: info.mode,
            replay: options.replay,
            restore_reasoning: options.restore_reasoning,
            append_changes: options.append_changes,
        };
        // Reading the files for their fingerprint is worth it only if pages outlive the process.
        let fingerprint = if disk.is_some() { checkpoint.fingerprint() } else { Default::default() };
        let files = FileWatcher::start(checkpoint.files()).map_err(Error::load)?;
        let engine = Engine::start(model, files, disk.clone(), config)?;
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
