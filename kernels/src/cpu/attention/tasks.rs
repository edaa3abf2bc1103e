//! Shares attention out among threads.
//!
//! A block is one task, unless it is too large a part of the step to keep every thread busy, as in decode.
//! Then each of its segments is a task. That decides who computes a segment, and never where it is cut.

use std::ops::Range;

use super::flash::attend;
use super::partial::PartialSoftmax;
use super::problem::{AttentionProblem, QueryBlock, segments};
use super::queries::Queries;
use super::word::with_word;
use crate::cpu::kv_rows::hadamard::STRETCH;
use crate::cpu::kv_rows::padded;
use crate::cpu::pool::UninitVec;
use crate::spec::{HostSelection, Span, Step};

/// Queries in a block: enough to pay for loading a tile, few enough to stay in the second-level cache.
const BLOCK_QUERIES: usize = 160;
/// A block is split if it is more than one in this many of a thread's work.
const TASKS_PER_THREAD: usize = 4;
/// Segments for each thread between two merges, which bounds the memory that their sums take.
const SEGMENTS_PER_THREAD: usize = 16;

enum Task<'a> {
    Whole(&'a QueryBlock<'a>),
    /// One segment of the split block with this index.
    Segment(usize, Range<usize>),
}

impl AttentionProblem<'_> {
    /// `[tokens, heads, value_width]`
    pub fn run(&self, step: &Step, selection: Option<&HostSelection>) -> Vec<f32> {
        let threads = self.keys.cpu.pool.threads();
        let blocks: Vec<QueryBlock> =
            step.spans().iter().flat_map(|span| self.blocks(span, selection)).collect();
        let work = |block: &QueryBlock| block.tokens.len() * block.key_count();
        let share = blocks.iter().map(work).sum::<usize>().div_ceil(TASKS_PER_THREAD * threads);
        let segment_count = |block: &QueryBlock| segments(0..block.key_count()).count();
        // A little over its share, a block is not worth the merge.
        let is_split = |block: &QueryBlock| work(block) > share + share / 8 && segment_count(block) > 1;
        let (split, mut whole): (Vec<&QueryBlock>, Vec<&QueryBlock>) =
            blocks.iter().partition(|block| is_split(block));

        let out = UninitVec::new(step.tokens().len() * self.heads * self.value_width);
        let most_segments = split.iter().map(|block| segment_count(block)).max().unwrap_or(1);
        for split in split.chunks((SEGMENTS_PER_THREAD * threads).div_ceil(most_segments)) {
            self.run_blocks(split, &std::mem::take(&mut whole), &out);
        }
        self.run_blocks(&[], &whole, &out);
        // SAFETY: the blocks cover every head of every token, and each has been run.
        unsafe { out.finish() }
    }

    /// Writes all the values of these blocks' queries.
    fn run_blocks(&self, split: &[&QueryBlock], whole: &[&QueryBlock], out: &UninitVec<f32>) {
        let pool = &self.keys.cpu.pool;
        let mut tasks = Vec::new();
        for (index, block) in split.iter().enumerate() {
            tasks.extend(segments(0..block.key_count()).map(|keys| Task::Segment(index, keys)));
        }
        tasks.extend(whole.iter().map(|block| Task::Whole(block)));
        // Later keys and later tokens are the longer tasks; ending on the short ones evens the threads out.
        tasks.reverse();

        let finish = |block: &QueryBlock, partials: &[PartialSoftmax], query: usize, values: Range<usize>| {
            // SAFETY: no two blocks share a query, and each value of a query is finished once: below by the
            // block's only task if it is whole, and else by the merge.
            let out =
                unsafe { out.zeroed(self.row(block, query) * self.value_width + values.start, values.len()) };
            let padded = padded(self.values.shape.width);
            with_word!(self.keys, s, W => partials[0].write::<W>(&partials[1..], query, values.start, padded, out));
        };

        let split_queries = pool.map(split.len(), |index| Queries::new(self, split[index]));
        let results = pool.map(tasks.len(), |task| match &tasks[task] {
            Task::Whole(block) => {
                let partials = [attend(self, block, &Queries::new(self, block), 0..block.key_count())];
                for query in 0..self.query_count(block) {
                    finish(block, &partials, query, 0..self.value_width);
                }
                None
            }
            Task::Segment(index, keys) => {
                Some((*index, attend(self, split[*index], &split_queries[*index], keys.clone())))
            }
        });

        let mut partials: Vec<Vec<PartialSoftmax>> = split.iter().map(|_| Vec::new()).collect();
        for (index, partial) in results.into_iter().rev().flatten() {
            partials[index].push(partial);
        }
        let mut merges = Vec::new();
        for (index, queries) in split_queries.iter().enumerate() {
            merges.extend((0..queries.count).map(|query| (index, query)));
        }
        let parts = self.value_width.div_ceil(STRETCH);
        pool.run(parts * merges.len(), |task| {
            let (index, query) = merges[task % merges.len()];
            let first = task / merges.len() * STRETCH;
            finish(split[index], &partials[index], query, first..self.value_width.min(first + STRETCH));
        });
    }

    /// A token with keys of its own choosing is a block by itself.
    fn blocks<'a>(&self, span: &'a Span, selection: Option<&'a HostSelection>) -> Vec<QueryBlock<'a>> {
        let selected = |token: usize| selection.and_then(|selection| selection.of(token));
        let most_tokens = (BLOCK_QUERIES / self.group()).max(1);
        let mut blocks = Vec::new();
        for kv_head in 0..self.keys.shape.heads {
            let mut start = span.rows.start;
            while start < span.rows.end {
                let limit = span.rows.end.min(start + most_tokens);
                let first_sparse = (start..limit).find(|&token| selected(token).is_some());
                let end = first_sparse.unwrap_or(limit).max(start + 1);
                blocks.push(QueryBlock { span, tokens: start..end, kv_head, selected: selected(start) });
                start = end;
            }
        }
        blocks
    }
}
