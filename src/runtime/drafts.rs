//! Turns the `--draft` options into a model with or without its draft layer, and into each reply's drafters.

use ruminate_kernels::Backend;
use ruminate_models::{Checkpoint, DraftLayerUse, Model, QuantizedCopy};

use crate::chat::Turn;
use crate::engine::Drafter;
use crate::engine::draft::{GrammarDrafter, MAX_DRAFT, MtpDrafter, NgramDrafter, PromptIndex};
use crate::images::ImageSpans;
use crate::{Draft, Error, Options, Result};

/// Refuses wrong options before any file is read.
pub fn check(options: &Options) -> Result<()> {
    match options.draft_tokens {
        Some(count) if count > MAX_DRAFT => {
            Err(Error::load(format_args!("`--draft-tokens {count}` is too many; the most is {MAX_DRAFT}")))
        }
        _ => Ok(()),
    }
}

pub fn layer_use(draft: Draft) -> DraftLayerUse {
    match draft {
        Draft::Auto => DraftLayerUse::IfUsable,
        Draft::Mtp => DraftLayerUse::Required,
        Draft::Off | Draft::Ngram => DraftLayerUse::Skipped,
    }
}

pub fn find_layer(checkpoint: &mut Checkpoint, draft: Draft) -> Result<()> {
    checkpoint.use_draft_layer(layer_use(draft)).map_err(Error::load)
}

/// Gives the model, and the backend that it was loaded on. On `auto`, a draft layer that is damaged or does not fit
/// is left out.
pub fn load_model(
    checkpoint: &mut Checkpoint,
    backend: &Backend,
    options: &Options,
    copy: Option<&QuantizedCopy>,
) -> Result<(Backend, Model)> {
    let load_options = options.for_loading();
    let load = |checked: Backend| {
        let model = Model::load_with(checkpoint, &checked, load_options, copy, &options.load_observer)?;
        Ok((checked, model))
    };
    match load_options.checked_backend(checkpoint, backend).and_then(load) {
        Err(ruminate_models::Error::DoesNotFit(_)) if checkpoint.draft_layer() == DraftLayerUse::IfUsable => {
            // `ruminate doctor` quiets the runtime's own target, and should still say this.
            tracing::info!(
                target: "ruminate::drafts",
                "the draft layer is left out, as the model does not fit with it"
            );
            find_layer(checkpoint, Draft::Off)?;
            load_model(checkpoint, backend, options, copy)
        }
        loaded => loaded.map_err(Error::load),
    }
}

/// Makes each reply's drafters.
#[derive(Clone, Copy)]
pub struct DrafterFactory {
    /// Whether replies draft from their request's text and grammar.
    from_request: bool,
    /// Whether replies draft with the model's draft layer.
    pub from_layer: bool,
}

impl DrafterFactory {
    pub fn new(draft: Draft, has_layer: bool) -> Self {
        Self { from_request: matches!(draft, Draft::Auto | Draft::Ngram), from_layer: has_layer }
    }

    /// Indexes a prompt, and gives what makes the drafters of each of its replies.
    pub fn for_prompt(
        self,
        prompt: &[u32],
        images: &ImageSpans,
        turn: Option<&Turn>,
    ) -> impl Fn() -> Vec<Box<dyn Drafter>> + use<> {
        let index = self.from_request.then(|| {
            let masked = turn.map(Turn::masked_reasoning).unwrap_or_default();
            PromptIndex::new([&masked[..], &images.text_of(prompt)].concat())
        });
        let prompt_len = prompt.len();
        move || {
            let mut drafters: Vec<Box<dyn Drafter>> = Vec::new();
            if let Some(index) = &index {
                drafters.push(Box::<GrammarDrafter>::default());
                drafters.push(Box::new(NgramDrafter::new(index.clone(), prompt_len)));
            }
            if self.from_layer {
                drafters.push(Box::<MtpDrafter>::default());
            }
            drafters
        }
    }
}
