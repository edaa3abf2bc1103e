//! The options that a model is loaded with.

use std::path::PathBuf;
use std::str::FromStr;

use ruminate_kernels::{Backend, BackendOptions, DeviceChoice, Isa, KvDtype};
use ruminate_models::vision::VisionOptions;
use ruminate_models::{LoadObserver, LoadOptions, Quantize};

use crate::{Error, Result, ThinkingMode};

/// Where drafts come from: guesses at a reply's next tokens, which one step checks together. No draft changes a reply.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Draft {
    /// From whichever source promises most.
    #[default]
    Auto,
    /// One token a step.
    Off,
    /// From the request's own text, and from its grammar.
    Ngram,
    /// From the model's multi-token prediction layer. A model without one is refused.
    Mtp,
}

impl FromStr for Draft {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name.trim().to_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "off" => Ok(Self::Off),
            "ngram" => Ok(Self::Ngram),
            "mtp" => Ok(Self::Mtp),
            _ => Err(format!("there are no drafts called `{name}`; use auto, off, ngram or mtp")),
        }
    }
}

/// How to load and run a model. Start from the default, and set what you need.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Options {
    /// Where to run: one device, or several CUDA devices to spread the layers over, in this order. By default the
    /// best device that there is.
    pub devices: Vec<DeviceChoice>,
    /// Keeps activations and the KV cache in f32, for comparing with a reference.
    pub full_precision: bool,
    /// How the KV cache stores a value.
    pub kv_dtype: KvDtype,
    /// Rounds a 16-bit or FP8 checkpoint while it loads.
    pub quantize: Option<Quantize>,
    /// Keeps the rounded weights beside the hub's cache, so that the next load takes them from there.
    pub keep_quantized: bool,
    /// Is told how far the download and the load have got.
    pub load_observer: LoadObserver,
    /// On a GPU, the routed experts of this many leading layers stay in host memory, or of more if need be.
    pub cpu_moe: usize,
    /// The CPU threads that compute. By default the physical cores, within the cgroup's quota.
    pub threads: Option<usize>,
    /// The longest prompt plus reply. By default the model's, or what memory allows.
    pub context_length: Option<usize>,
    /// KV tokens held in memory. By default from what is free.
    pub cache_tokens: Option<usize>,
    /// For a model with recurrent state, how many states are held in memory. By default from what is free.
    pub cache_snapshots: Option<usize>,
    /// Keeps KV pages and replies in this folder too.
    pub cache_dir: Option<PathBuf>,
    /// The most bytes that `cache_dir` may take.
    pub cache_disk_bytes: u64,
    /// The mode of requests that name none. By default the model's own.
    pub mode: Option<ThinkingMode>,
    /// Renders a returned reply as the tokens that were sampled.
    pub replay: bool,
    /// In interleaved mode, prefills each turn's cleared form in the background, as its tools run and when it ends.
    pub prewarm: bool,
    /// Puts back reasoning that a client dropped, where exactly one reply fits.
    pub restore_reasoning: bool,
    /// For requests that do not say: [appends changes](crate::ChatRequest::append_changes) to the tools and the system
    /// prompt.
    pub append_changes: bool,
    /// A built-in format's name, or a Jinja file. By default it is detected.
    pub chat_template: Option<String>,
    /// Prompt tokens in one step; a quarter of that while other replies are being written.
    pub prefill_chunk: Option<usize>,
    /// Replies that are written at once.
    pub max_running: usize,
    /// Replies that may wait beyond `max_running`.
    pub max_queue: usize,
    /// Where drafts come from.
    pub draft: Draft,
    /// Drafts this many tokens a step, up to 32, whether that pays or not. By default as many as pay.
    pub draft_tokens: Option<usize>,
    /// A GGUF file with the model's vision tower. By default it is found beside the model.
    pub mmproj: Option<PathBuf>,
    /// The most tokens that an image takes; a larger one is scaled down. Zero leaves the vision tower out. By default
    /// 1,280 on a CPU, 2,048 on Metal and 4,096 on CUDA.
    pub image_tokens: Option<usize>,
    /// The CPU kernels' instruction set. By default the best that this CPU runs.
    pub(crate) isa: Option<Isa>,
}

impl Default for Options {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            full_precision: false,
            kv_dtype: KvDtype::Auto,
            quantize: None,
            keep_quantized: true,
            load_observer: LoadObserver::default(),
            cpu_moe: 0,
            threads: None,
            context_length: None,
            cache_tokens: None,
            cache_snapshots: None,
            cache_dir: None,
            cache_disk_bytes: 20_000_000_000,
            mode: None,
            replay: true,
            prewarm: true,
            restore_reasoning: false,
            append_changes: false,
            chat_template: None,
            prefill_chunk: None,
            max_running: 32,
            max_queue: 512,
            draft: Draft::Auto,
            draft_tokens: None,
            mmproj: None,
            image_tokens: None,
            isa: None,
        }
    }
}

impl Options {
    pub(crate) fn for_loading(&self) -> LoadOptions {
        let mut load = LoadOptions::default();
        load.quantize = self.quantize;
        load.cpu_moe = self.cpu_moe;
        load.tokens = self.cache_tokens.max(self.context_length);
        load
    }

    pub(crate) fn for_vision(&self) -> VisionOptions<'_> {
        VisionOptions { mmproj: self.mmproj.as_deref(), max_tokens: self.image_tokens.unwrap_or(usize::MAX) }
    }

    /// The ordinals of `devices` after the first.
    fn further_ordinals(&self) -> Result<Vec<usize>> {
        if self.devices.len() < 2 {
            return Ok(Vec::new());
        }
        let mut ordinals = Vec::new();
        for device in &self.devices {
            match device {
                DeviceChoice::Cuda(ordinal) if !ordinals.contains(ordinal) => ordinals.push(*ordinal),
                _ => {
                    return Err(Error::load(
                        "a list of devices must name different cards, as in `cuda:0,cuda:1`",
                    ));
                }
            }
        }
        Ok(ordinals.split_off(1))
    }

    pub(crate) fn backend(&self) -> Result<Backend> {
        let mut options = BackendOptions::default();
        options.device = self.devices.first().copied().unwrap_or_default();
        options.extra_gpus = self.further_ordinals()?;
        options.threads = self.threads;
        options.isa = self.isa;
        options.exact = self.full_precision;
        options.kv_dtype = self.kv_dtype;
        Backend::new(&options)
            .map_err(|error| Error::load(error.to_string().lines().next().unwrap_or_default()))
    }
}
