//! Checks a request, and turns it into a job for the engine and a stream for the caller, for each of its replies.

use std::sync::Arc;

use super::Runtime;
use crate::cache::Hash;
use crate::chat::Turn;
use crate::decode::{Guide, ReplyDecoder, ReplySource, Sampler};
use crate::engine::Job;
use crate::images::{ImagePlanner, ImageSpans};
use crate::{ChatRequest, CompletionRequest, Error, ReplyStream, Result, Sampling, ToolChoice};

impl Runtime {
    pub(crate) fn chat_jobs(
        &self,
        request: ChatRequest,
        count: usize,
    ) -> Result<(Arc<Turn>, Vec<Job>, Vec<ReplyStream>)> {
        let may_call = !request.callable_tools().is_empty() && request.tool_choice != ToolChoice::None;
        if may_call && self.vocabulary.syntax.is_none() {
            let problem = "cannot be used: this model's chat format has no call syntax that ruminate reads; \
                           leave them out, or set `--chat-template`";
            return Err(Error::invalid("tools", problem));
        }
        let root = self.root(request.cache_salt.as_deref());
        let turn = Arc::new(Turn::new(self.chat.clone(), request, root)?);
        self.check_length(turn.prompt.tokens.len())?;
        tracing::trace!(target: "prompts", "{:?}", turn.prompt.text);
        let guide = Guide::new(&turn, &self.vocabulary)?;
        let images = &turn.prompt.images;
        self.admit_images(images)?;
        let drafters = self.drafts.for_prompt(&turn.prompt.tokens, images, Some(&turn));
        let resume_points = if self.info.cache_snapshots > 0 { turn.resume_points() } else { Vec::new() };
        let job = |choice| {
            let source = ReplySource::Chat(turn.clone(), Box::new(guide.clone()));
            let (mut job, stream) =
                self.job(source, &turn.prompt.tokens, images, &turn.request().sampling, root, choice)?;
            job.resume_points = resume_points.clone();
            job.follows = turn.follows();
            job.is_prewarm = turn.request().prewarm;
            job.drafters = drafters();
            Ok((job, stream))
        };
        let (jobs, streams) = (0..count).map(job).collect::<Result<_>>()?;
        Ok((turn, jobs, streams))
    }

    pub(crate) fn completion_jobs(
        &self,
        request: &CompletionRequest,
    ) -> Result<(Vec<Job>, Vec<ReplyStream>)> {
        for prompt in &request.prompts {
            self.check_tokens(prompt)?;
            self.check_length(prompt.len())?;
        }
        let root = self.root(request.cache_salt.as_deref());
        let planner = ImagePlanner::for_images(self.chat.renderer.images.as_ref(), &request.images)?;
        let mut jobs = Vec::new();
        let mut streams = Vec::new();
        for prompt in &request.prompts {
            let in_prompt = |planner| ImageSpans::in_raw_prompt(planner, prompt, &request.images, &root);
            let images = planner.map(in_prompt).transpose()?.unwrap_or_default();
            self.admit_images(&images)?;
            let drafters = self.drafts.for_prompt(prompt, &images, None);
            for choice in 0..request.choices {
                let (job, stream) = self.job(
                    ReplySource::Text(prompt.len()),
                    prompt,
                    &images,
                    &request.sampling,
                    root,
                    choice,
                )?;
                jobs.push(Job { scores_prompt: request.scores_prompt, drafters: drafters(), ..job });
                streams.push(stream);
            }
        }
        Ok((jobs, streams))
    }

    fn job(
        &self,
        source: ReplySource,
        prompt: &[u32],
        images: &ImageSpans,
        sampling: &Sampling,
        root: Hash,
        choice: usize,
    ) -> Result<(Job, ReplyStream)> {
        let sampler = Sampler::new(
            sampling,
            &self.generation,
            &images.text_of(prompt),
            self.vocabulary.size(),
            choice,
        )?;
        let (decoder, stream) =
            ReplyDecoder::new(source, sampling, sampler, self.vocabulary.clone(), self.info.context_length);
        let job = Job { images: images.clone(), ..Job::new(root, images.keyed(prompt), Box::new(decoder)) };
        Ok((job, stream))
    }

    fn admit_images(&self, images: &ImageSpans) -> Result<()> {
        self.features.as_ref().map_or(Ok(()), |features| features.admit(images))
    }

    pub(super) fn check_tokens(&self, tokens: &[u32]) -> Result<()> {
        let size = self.vocabulary.size();
        if let Some(token) = tokens.iter().find(|&&token| token as usize >= size) {
            let problem = format!("has token {token}, but the ids end at {}", size - 1);
            return Err(Error::invalid("prompt", problem));
        }
        Ok(())
    }

    fn check_length(&self, prompt: usize) -> Result<()> {
        let capacity = self.info.context_length;
        if prompt == 0 {
            return Err(Error::invalid("prompt", "is empty; send at least one token"));
        }
        if prompt >= capacity {
            return Err(Error::PromptTooLong { prompt: prompt.max(capacity + 1), capacity });
        }
        Ok(())
    }
}
