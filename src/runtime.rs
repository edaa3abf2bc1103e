//! Loads a model, and joins chat, decoding and the engine into one flow.

use std::sync::Arc;

use ruminate_kernels::{PAGE_TOKENS, check};
use ruminate_models::{Checkpoint, GenerationConfig, LoadOptions, Model};

use crate::cache::{Disk, Hash, derive};
use crate::chat::{Chat, Encoder, Ledger, Misses, Renderer, Template, Turn};
use crate::decode::{Responder, Sampler, Source, Steering, Vocabulary};
use crate::engine::{Engine, EngineConfig, Job};
use crate::sizing::{self, Memory};
use crate::{ChatRequest, Error, Options, Prompt, ReplyStream, Result, Sampling, ToolChoice};

/// Changes when the same weights and settings would give other bytes in a page.
const KV_LAYOUT_VERSION: u32 = 1;

/// A loaded model with its cache. Share it between threads: their requests are batched together.
///
/// Dropping it ends open replies with [`Error::Stopped`], and brings the disk cache up to date.
pub struct Runtime {
    pub(crate) engine: Engine,
    pub(crate) chat: Arc<Chat>,
    pub(crate) disk: Option<Arc<Disk>>,
    pub(crate) info: Info,
    vocabulary: Arc<Vocabulary>,
    generation: GenerationConfig,
    /// Names the weights, and all settings that decide a page's bytes.
    identity: Hash,
}

pub(crate) struct Info {
    pub model: String,
    pub device: String,
    pub context_length: usize,
    pub cache_pages: usize,
    pub token_bytes: usize,
}

impl Runtime {
    /// Loads `demo`, a checkpoint folder, a GGUF file, or `owner/repo[:QUANT]` from the Hugging Face hub.
    ///
    /// It blocks, for a download too; in async code, call it on a blocking thread.
    pub fn load(model: &str, options: &Options) -> Result<Self> {
        let backend = check::before_loading(options.backend()?).map_err(Error::load)?;
        let disk = options
            .cache_dir
            .as_ref()
            .map(|folder| Disk::open(folder, options.cache_disk_bytes).map(Arc::new))
            .transpose()?;
        let checkpoint = Checkpoint::open(model).map_err(Error::load)?;
        sizing::check(options, checkpoint.max_positions())?;
        let template = Template::choose(&checkpoint, options.chat_template.as_deref())?;
        let mut load = LoadOptions::default();
        (load.quantize, load.cpu_moe) = (options.quantize, options.cpu_moe);
        let weights = Model::load(&checkpoint, &backend, load).map_err(Error::load)?;

        let (available, page_bytes) =
            (backend.available_memory().map_err(Error::load)?, weights.page_bytes());
        let memory = Memory { available, page_bytes, is_dedicated: backend.device().is_cuda() };
        let (context_length, cache_pages) = sizing::choose(options, checkpoint.max_positions(), &memory)?;
        let info = Info {
            model: model.to_owned(),
            device: backend.to_string(),
            context_length,
            cache_pages,
            token_bytes: page_bytes / PAGE_TOKENS,
        };
        let mode = options.mode.unwrap_or(template.format.mode);
        tracing::info!(
            "{model}: {} on {backend}; chat format: {}, {mode:?} by default",
            checkpoint.model_type(),
            template.format.names[0]
        );
        tracing::info!(
            "context of {context_length} tokens; cache of {} tokens at {:.1} KB each, {:.1} GB when full",
            cache_pages * PAGE_TOKENS,
            info.token_bytes as f64 / 1e3,
            (cache_pages * page_bytes) as f64 / 1e9,
        );

        let prefill_chunk = options.prefill_chunk.unwrap_or(if backend.is_gpu() { 2048 } else { 512 }).max(1);
        let config = EngineConfig {
            pages: cache_pages,
            prefill_chunk,
            max_running: options.max_running.max(1),
            max_queue: options.max_queue,
        };
        let settings = format!("{KV_LAYOUT_VERSION} {}", load.kv_identity(&backend));
        let vocabulary =
            Arc::new(Vocabulary::new(checkpoint.tokenizer.clone(), &checkpoint.stop_tokens, &template));
        let (encoder, ledger) =
            (Encoder::new(checkpoint.tokenizer.clone(), context_length)?, Ledger::new(disk.clone()));
        let renderer = Renderer {
            template,
            encoder,
            ledger,
            mode,
            replay: options.replay,
            restore_reasoning: options.restore_reasoning,
        };
        // Reading the files for their fingerprint is worth it only if pages outlive the process.
        let fingerprint = if disk.is_some() { checkpoint.fingerprint() } else { Default::default() };
        Ok(Self {
            engine: Engine::start(weights, disk.clone(), config)?,
            chat: Arc::new(Chat { renderer, misses: Misses::default(), prewarm: options.prewarm }),
            disk,
            info,
            vocabulary,
            generation: checkpoint.generation.clone(),
            identity: derive(&fingerprint.into(), settings.as_bytes()),
        })
    }

    /// The longest prompt plus reply, in tokens.
    pub fn context_length(&self) -> usize {
        self.info.context_length
    }

    /// Starts a reply. A request that cannot be served fails here, before any event.
    pub fn chat(&self, request: ChatRequest) -> Result<ReplyStream> {
        Ok(self.chat_choices(request, 1)?.1.remove(0))
    }

    /// What the model would be given for this request.
    pub fn render(&self, request: ChatRequest) -> Result<Prompt> {
        let root = self.root(request.cache_salt.as_deref());
        Ok(self.chat.render(request, root)?.1)
    }

    /// Continues these tokens, with no template and no parsing: all text comes as content.
    pub fn complete(&self, prompt: &[u32], sampling: &Sampling) -> Result<ReplyStream> {
        self.complete_choice(prompt, sampling, None, false, 0)
    }

    /// The tokens of a raw prompt. Markers such as `<|user|>` in it become control tokens.
    pub fn tokenize(&self, text: &str) -> Result<Vec<u32>> {
        self.tokenize_salted(text, None)
    }

    /// Blocks until no request is running, and pre-warming has caught up.
    pub fn wait_until_idle(&self) {
        self.engine.await_idle();
    }

    pub(crate) fn tokenize_salted(&self, text: &str, salt: Option<&str>) -> Result<Vec<u32>> {
        self.chat.renderer.encoder.encode_raw(text, &self.root(salt))
    }

    /// `count` replies that share the prompt's pages.
    pub(crate) fn chat_choices(
        &self,
        request: ChatRequest,
        count: usize,
    ) -> Result<(Arc<Turn>, Vec<ReplyStream>)> {
        if self.vocabulary.syntax.is_none()
            && !request.tools.is_empty()
            && request.tool_choice != ToolChoice::None
        {
            return Err(Error::invalid(
                "tools",
                "cannot be used: this model's chat format has no call syntax that ruminate reads; leave them out, or set `--chat-template`",
            ));
        }
        let root = self.root(request.cache_salt.as_deref());
        let turn = Arc::new(Turn::new(self.chat.clone(), request, root)?);
        self.check_length(turn.prompt.tokens.len())?;
        tracing::trace!(target: "prompts", "{:?}", turn.prompt.text);
        let steering = Steering::new(&turn, &self.vocabulary)?;
        let start = |choice| {
            let source = Source::Chat(turn.clone(), Box::new(steering.clone()));
            self.start(source, &turn.prompt.tokens, &turn.request().sampling, root, false, choice)
        };
        let streams = (0..count).map(start).collect::<Result<_>>()?;
        Ok((turn, streams))
    }

    pub(crate) fn complete_choice(
        &self,
        prompt: &[u32],
        sampling: &Sampling,
        salt: Option<&str>,
        scores_prompt: bool,
        choice: usize,
    ) -> Result<ReplyStream> {
        self.check_tokens(prompt)?;
        self.check_length(prompt.len())?;
        self.start(Source::Text(prompt.len()), prompt, sampling, self.root(salt), scores_prompt, choice)
    }

    pub(crate) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        match tokens.iter().find(|&&token| token as usize >= self.vocabulary.size()) {
            Some(token) => Err(Error::invalid(
                "prompt",
                format_args!("has token {token}, but the ids end at {}", self.vocabulary.size() - 1),
            )),
            None => Ok(()),
        }
    }

    fn check_length(&self, prompt: usize) -> Result<()> {
        let capacity = self.info.context_length;
        match prompt {
            0 => Err(Error::invalid("prompt", "is empty; send at least one token")),
            _ if prompt >= capacity => {
                Err(Error::PromptTooLong { prompt: prompt.max(capacity + 1), capacity })
            }
            _ => Ok(()),
        }
    }

    fn start(
        &self,
        source: Source,
        prompt: &[u32],
        sampling: &Sampling,
        root: Hash,
        scores_prompt: bool,
        choice: usize,
    ) -> Result<ReplyStream> {
        let sampler = Sampler::new(sampling, &self.generation, prompt, self.vocabulary.size(), choice)?;
        let (responder, stream) =
            Responder::new(source, sampling, sampler, self.vocabulary.clone(), self.info.context_length);
        self.engine.submit(Job {
            root,
            prompt: prompt.to_vec(),
            scores_prompt,
            client: Box::new(responder),
        })?;
        Ok(stream)
    }

    /// Where all of a salt's hashes start.
    fn root(&self, salt: Option<&str>) -> Hash {
        derive(&self.identity, format!("salt:{}", salt.unwrap_or_default()).as_bytes())
    }
}
