//! The pages of every layer. The engine decides what each page holds.

use std::ops::{Index, IndexMut};

use ruminate_kernels::{Backend, KvRows, RowShape};

use crate::error::Result;

/// Names the rows that a layer has declared.
#[derive(Clone, Copy)]
pub struct RowsId(usize);

/// What the layers store for each token.
#[derive(Default)]
pub struct KvLayout {
    shapes: Vec<RowShape>,
    /// The devices of the leading rows.
    homes: Vec<Backend>,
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

    pub fn page_bytes(&self, backend: &Backend) -> usize {
        self.shapes.iter().map(|shape| shape.page_bytes(backend)).sum()
    }

    /// Rows that were not settled go on `backend`.
    pub fn allocate(&self, backend: &Backend, pages: usize) -> Result<KvCache> {
        let homes = self.homes.iter().chain(std::iter::repeat(backend));
        let rows = self.shapes.iter().zip(homes).map(|(&shape, home)| KvRows::new(home, shape, pages));
        Ok(KvCache(rows.collect::<Result<_, _>>()?))
    }
}

pub struct KvCache(Vec<KvRows>);

impl KvCache {
    /// Copies the first `tokens` tokens of one page to another, without leaving the device.
    pub fn copy_page(&mut self, from: u32, to: u32, tokens: usize) -> Result<()> {
        for rows in &mut self.0 {
            rows.copy_page(from, to, tokens)?;
        }
        Ok(())
    }

    /// The stored form of a page's first `tokens` tokens.
    pub fn export(&self, page: u32, tokens: usize) -> Result<Vec<u8>> {
        Ok(KvRows::export(&self.0, page, tokens)?)
    }

    pub fn import(&mut self, page: u32, tokens: usize, bytes: &[u8]) -> Result<()> {
        Ok(KvRows::import(&mut self.0, page, tokens, bytes)?)
    }
}

impl Index<RowsId> for KvCache {
    type Output = KvRows;

    fn index(&self, id: RowsId) -> &KvRows {
        &self.0[id.0]
    }
}

impl IndexMut<RowsId> for KvCache {
    fn index_mut(&mut self, id: RowsId) -> &mut KvRows {
        &mut self.0[id.0]
    }
}
