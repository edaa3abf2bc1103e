//! The flags that every command with a model shares.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use bytesize::ByteSize;

use super::device::DeviceArgs;
use super::paths;
use super::spellings::{ModeFlags, ModelName};
use crate::server::settings::units;
use crate::{Draft, KvDtype, Options, Quantize, Runtime};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Dtype {
    Auto,
    F32,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum CacheDtype {
    Auto,
    Q8,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Model")]
pub struct ModelArgs {
    #[command(flatten)]
    pub name: ModelName,
    /// Shrink a 16-bit or FP8 model: q8_0 to 8 bits a weight, or q4_k to about 4. The result is kept for the next start
    #[arg(long, value_name = "FORMAT")]
    quantize: Option<Quantize>,
    /// Do not keep the result of --quantize on disk, nor use one that was kept
    #[arg(long)]
    no_keep_quantized: bool,
    /// f32 keeps activations and the cache at full precision, for comparing with a reference
    #[arg(long, default_value = "auto", ignore_case = true)]
    dtype: Dtype,
    /// On a GPU, keep the routed experts (of the first N layers) in host memory [default: only those that do not fit]
    #[arg(long, value_name = "N", num_args = 0..=1)]
    cpu_moe: Option<Option<usize>>,
    /// The longest prompt plus reply, in tokens [default: the model's, or what memory allows]
    #[arg(long, value_name = "N")]
    ctx: Option<usize>,
    /// A built-in format's name, such as glm-4.7, or a Jinja file [default: detected]
    #[arg(long, value_name = "NAME|FILE", value_parser = paths::expand_text)]
    chat_template: Option<String>,
    #[command(flatten)]
    pub mode: ModeFlags,
    /// Guess tokens ahead, to decode several a step: auto, off, ngram (from the request's text and grammar) or
    /// mtp (from the model's draft layer). Replies stay the same
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    draft: Draft,
    /// Draft this many tokens a step, up to 32, whether that pays or not [default: as many as pay]
    #[arg(long, value_name = "N")]
    draft_tokens: Option<usize>,

    /// A GGUF file with the model's vision tower [default: found beside the model]
    #[arg(long, value_name = "FILE")]
    mmproj: Option<PathBuf>,
    /// The most tokens that an image takes; 0 turns images off [default: 1280, 2048 on Metal, or 4096 on CUDA]
    #[arg(long, value_name = "N")]
    image_tokens: Option<usize>,
    /// How many tokens of past conversations to remember in memory, taken as they are used [default: from free memory]
    #[arg(long, value_name = "N", help_heading = "Cache")]
    cache_tokens: Option<usize>,
    /// For a hybrid model, how many snapshots of its recurrent state to hold in memory [default: from free memory]
    #[arg(long, value_name = "N", help_heading = "Cache")]
    cache_snapshots: Option<usize>,
    /// How the KV cache stores a value; q8 halves its size, and speeds long contexts up on a CPU
    #[arg(long, default_value = "auto", ignore_case = true, help_heading = "Cache")]
    kv_dtype: CacheDtype,
    /// Keep the cache in this folder too, so that it outlasts eviction and restarts
    #[arg(long, value_name = "FOLDER", help_heading = "Cache")]
    cache_dir: Option<PathBuf>,
    /// The most that the cache may take in --cache-dir [default: 20GB]
    #[arg(long, value_name = "SIZE", value_parser = units::size, help_heading = "Cache")]
    cache_disk: Option<ByteSize>,
    /// Render returned replies by the template, not as the tokens that were sampled
    #[arg(long, help_heading = "Cache")]
    no_replay: bool,
    /// In interleaved mode, do not prefill a finished turn without its reasoning ahead of the next message
    #[arg(long, help_heading = "Cache")]
    no_prewarm: bool,
    /// Put back reasoning that a client dropped, where exactly one reply fits
    #[arg(long, help_heading = "Cache")]
    restore_reasoning: bool,
    /// Keep a known conversation's first tools and system prompt, and append changes to them, so that it stays cached
    #[arg(long, help_heading = "Cache")]
    append_changes: bool,
    /// Prompt tokens in one step; a quarter of that while other replies are being written
    /// [default: 512, or 2048 on CUDA]
    #[arg(long, value_name = "N", help_heading = "Device")]
    prefill_chunk: Option<NonZeroUsize>,
    #[command(flatten)]
    pub device: DeviceArgs,
}

impl ModelArgs {
    pub fn options(&self) -> Options {
        Options {
            full_precision: self.dtype == Dtype::F32,
            kv_dtype: if self.kv_dtype == CacheDtype::Q8 { KvDtype::Q8 } else { KvDtype::Auto },
            quantize: self.quantize,
            keep_quantized: !self.no_keep_quantized,
            cpu_moe: self.cpu_moe.map_or(0, |layers| layers.unwrap_or(usize::MAX)),
            context_length: self.ctx,
            cache_tokens: self.cache_tokens,
            cache_snapshots: self.cache_snapshots,
            cache_dir: self.cache_dir.clone(),
            cache_disk_bytes: self.cache_disk.map_or(Options::default().cache_disk_bytes, |size| size.0),
            mode: self.mode.get(),
            replay: !self.no_replay,
            prewarm: !self.no_prewarm,
            restore_reasoning: self.restore_reasoning,
            append_changes: self.append_changes,
            chat_template: self.chat_template.clone(),
            prefill_chunk: self.prefill_chunk.map(NonZeroUsize::get),
            draft: self.draft,
            draft_tokens: self.draft_tokens,
            mmproj: self.mmproj.clone(),
            image_tokens: self.image_tokens,
            ..self.device.options()
        }
    }

    /// Warns of a flag that these options leave without effect.
    pub fn check_cache_flags(&self, options: &Options) {
        if self.cache_disk.is_some() && options.cache_dir.is_none() {
            tracing::warn!("`--cache-disk` has no effect without `--cache-dir`");
        }
    }

    pub fn load(&self, options: &Options) -> crate::Result<Runtime> {
        self.check_cache_flags(options);
        Runtime::load(self.name.get(), options)
    }

    pub fn is_demo(&self) -> bool {
        self.name.get().eq_ignore_ascii_case("demo")
    }

    /// `command` is the running command, which the hint about real models repeats.
    pub fn warn_of_demo(&self, command: &str) {
        if self.is_demo() {
            for hint in demo_hints(command) {
                tracing::warn!("{hint}");
            }
        }
    }
}

pub fn demo_hints(command: &str) -> [String; 2] {
    [
        "the demo model is a toy that knows a few dialogues; \
         try \"Pick a secret number.\", then \"What was the secret?\""
            .into(),
        format!(
            "for a real model, run `ruminate {command} HuggingFaceTB/SmolLM3-3B --quantize q4_k` (6 GB), \
             or `ruminate {command} ggml-org/GLM-4.7-Flash-GGUF:Q4_K` (18 GB)"
        ),
    ]
}
