//! The pages of every layer. The engine decides what each page holds.

use std::borrow::Cow;
use std::ops::{Index, IndexMut};

use ruminate_kernels::{Backend, KvRows, PAGE_TOKENS, RowShape};

use crate::error::Result;

/// Names the rows that a layer has declared.
#[derive(Clone, Copy)]
pub struct RowsId(usize);

/// What the layers store for each token.
#[derive(Clone, Default)]
pub struct KvLayout {
    shapes: Vec<RowShape>,
    /// The devices of the leading rows.
    homes: Vec<Backend>,
    /// Where the draft layer's rows begin. They come last.
    draft_from: Option<usize>,
}

impl KvLayout {
    pub fn declare(&mut self, heads: usize, width: usize) -> RowsId {
        self.shapes.push(RowShape { heads, width });
        RowsId(self.shapes.len() - 1)
    }

    /// Puts the rows that were declared since the last call on this device.
    pub fn settle_on(&mut self, backend: &Backend) {
        self.homes.resize(self.shapes.len(), backend.clone());
    }

    /// The rows that are declared from now on are the draft layer's.
    pub fn begin_draft_rows(&mut self) {
        self.draft_from = Some(self.shapes.len());
    }

    pub fn page_bytes(&self, backend: &Backend) -> usize {
        self.shapes.iter().map(|shape| shape.page_bytes(backend)).sum()
    }

    /// Rows that were not settled go on `backend`.
    pub fn allocate(&self, backend: &Backend, pages: usize) -> Result<KvCache> {
        let homes = self.homes.iter().chain(std::iter::repeat(backend));
        let rows = self.shapes.iter().zip(homes).map(|(&shape, home)| KvRows::new(home, shape, pages));
        let (own, draft) = self.shapes.split_at(self.draft_from.unwrap_or(self.shapes.len()));
        let bytes =
            |shapes: &[RowShape]| shapes.iter().map(|shape| shape.page_bytes(backend) / PAGE_TOKENS).sum();
        Ok(KvCache {
            rows: rows.collect::<Result<_, _>>()?,
            own_bytes: bytes(own),
            draft_bytes: bytes(draft),
        })
    }
}

pub struct KvCache {
    rows: Vec<KvRows>,
    /// What a token takes in the model's own layers, and in the draft layer.
    own_bytes: usize,
    draft_bytes: usize,
}

impl KvCache {
    /// Copies the first `tokens` tokens of one page to another, without leaving the device.
    pub fn copy_page(&mut self, from: u32, to: u32, tokens: usize) -> Result<()> {
        for rows in &mut self.rows {
            rows.copy_page(from, to, tokens)?;
        }
        Ok(())
    }

    /// The stored form of a page's first `tokens` tokens.
    pub fn export(&self, page: u32, tokens: usize) -> Result<Vec<u8>> {
        Ok(KvRows::export(&self.rows, page, tokens)?)
    }

    /// A page may have been stored with the draft layer's rows or without. Missing ones become zeros.
    pub fn import(&mut self, page: u32, tokens: usize, bytes: &[u8]) -> Result<()> {
        let own = tokens * self.own_bytes;
        let all = own + tokens * self.draft_bytes;
        let mut bytes = Cow::from(&bytes[..bytes.len().min(all)]);
        if (own..all).contains(&bytes.len()) {
            bytes.to_mut().resize(all, 0);
        }
        Ok(KvRows::import(&mut self.rows, page, tokens, &bytes)?)
    }
}

impl Index<RowsId> for KvCache {
    type Output = KvRows;

    fn index(&self, id: RowsId) -> &KvRows {
        &self.rows[id.0]
    }
}

impl IndexMut<RowsId> for KvCache {
    fn index_mut(&mut self, id: RowsId) -> &mut KvRows {
        &mut self.rows[id.0]
    }
}
