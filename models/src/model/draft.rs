//! Runs the draft layer: fills its cache beside the model's, and drafts chains of tokens.
//!
//! Row `t` is stored with token `t`, though it depends on token `t + 1` too. So where a request goes on from a cached
//! prefix with another token than the one that cached it, it inherits one row that is not its own. That can cost a
//! draft, and never a reply. In return the pages need no identity of their own, and no state outlives a step.

use ruminate_kernels::{Coordinates, Step, Tensor};

use super::Model;
use super::shortlist::shortlist;
use crate::error::{Error, Result};
use crate::kv_cache::KvCache;

/// Tokens of one sequence that the model has just computed.
pub struct DraftChunk<'a> {
    /// The row of the first token among the hidden states. The other tokens' rows follow it.
    pub first_row: usize,
    /// For each token, the one that follows it.
    pub next_tokens: Vec<u32>,
    /// The position of the first token.
    pub start: usize,
    /// The coordinates of the chunk's tokens, and of its chain.
    pub coordinates: Vec<Coordinates>,
    /// The page table, which must cover the chunk, and all of its chain but the last token.
    pub pages: &'a [u32],
    /// The sequence so far, whose latest tokens are among those that may be drafted.
    pub sequence: &'a [u32],
    /// How many tokens to draft after the last of `next_tokens`.
    pub chain: usize,
}

impl Model {
    /// Stores the draft layer's KV for each chunk, and gives each one's chain. `choose` picks a token from logits.
    ///
    /// `hidden_states` are those that [`Self::run`] gave for one pass or more. Their rows are numbered through.
    ///
    /// A chain's own rows lie past its chunk, where the rows of the tokens that are accepted will replace them.
    pub fn draft(
        &self,
        hidden_states: &[Tensor],
        chunks: &[DraftChunk],
        cache: &mut KvCache,
        mut choose: impl FnMut(&[f32]) -> u32,
    ) -> Result<Vec<Vec<u32>>> {
        let Some(layer) = &self.draft_layer else {
            return Err(Error::Compute("the model was loaded without a draft layer".into()));
        };
        let stage = self.last_stage();
        let mut step = Step::default();
        for chunk in chunks {
            step.push(&chunk.next_tokens, chunk.start, chunk.pages, 1);
            step.set_coordinates(&chunk.coordinates[..chunk.next_tokens.len()]);
        }
        // The embeddings come first, as an upload would cut the launches before it off into a graph of their own.
        let embeddings = self.embed_tokens.forward(step.tokens())?;
        let mut inputs = layer.inputs(&embeddings, &gather_rows(hidden_states, chunks)?)?;
        stage.run_extra_layer(&step, cache, |pass| layer.store(&inputs, pass))?;

        let mut chains = vec![Vec::new(); chunks.len()];
        // The chunks whose chains are not yet complete, each with its row of `inputs`.
        let mut open: Vec<(usize, u32)> = step.outputs().iter().copied().enumerate().collect();
        for depth in 0.. {
            open.retain(|&(index, _)| depth < chunks[index].chain);
            if open.is_empty() {
                break;
            }
            let mut step = Step::default();
            for &(index, _) in &open {
                let chunk = &chunks[index];
                let last = chunk.next_tokens.len() - 1;
                let token = chains[index].last().unwrap_or(&chunk.next_tokens[last]);
                step.push(&[*token], chunk.start + last + depth, chunk.pages, 1);
                step.set_coordinates(&[chunk.coordinates[last + depth]]);
            }
            let rows: Vec<u32> = open.iter().map(|&(_, row)| row).collect();
            let selected = inputs.select_rows(&rows)?;
            let draft_states = stage.run_extra_layer(&step, cache, |pass| layer.forward(selected, pass))?;
            let listed = |&(index, _): &(usize, u32)| shortlist(self.vocab_size, chunks[index].sequence);
            let shortlists: Vec<_> = open.iter().map(listed).collect();
            let logits = self.lm_head.forward_outputs(&draft_states, &shortlists)?.to_vec()?;
            let tokens: Vec<u32> = logits.chunks(self.vocab_size).map(&mut choose).collect();
            for (row, (index, input_row)) in open.iter_mut().enumerate() {
                chains[*index].push(tokens[row]);
                *input_row = row as u32;
            }
            if open.iter().any(|&(index, _)| depth + 1 < chunks[index].chain) {
                inputs = layer.inputs(&self.embed_tokens.forward(&tokens)?, &draft_states)?;
            }
        }
        Ok(chains)
    }
}

/// The hidden states of the chunks' tokens, in the chunks' order. They do not leave their device.
fn gather_rows(passes: &[Tensor], chunks: &[DraftChunk]) -> Result<Tensor> {
    let Some((first, later)) = passes.split_first() else {
        return Err(Error::Compute("the draft layer was given no hidden states".into()));
    };
    let width = first.dim(1)?;
    // Two matrices, each flattened to one row and put side by side, are the one above the other.
    let mut flat = first.reshape((1, ()))?;
    for pass in later {
        flat = flat.join_columns(&pass.reshape((1, ()))?)?;
    }
    let rows_of = |chunk: &DraftChunk| chunk.first_row..chunk.first_row + chunk.next_tokens.len();
    let rows: Vec<u32> = chunks.iter().flat_map(rows_of).map(|row| row as u32).collect();
    Ok(flat.reshape(((), width))?.select_rows(&rows)?)
}
