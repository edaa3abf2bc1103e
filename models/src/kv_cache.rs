//! The pages of every layer. The engine decides what each page holds.

use std::ops::{Index, IndexMut};

use ruminate_kernels::{Backend, KvRows, RowShape};

use crate::error::Result;

/// Names the rows that a layer has declared.
#[derive(Clone, Copy)]
pub struct RowsId(usize);

/// What the layers store for each token.
#[derive(Default)]
pub struct KvLayout(Vec<RowShape>);

impl KvLayout {
    pub fn declare(&mut self, heads: usize, width: usize) -> RowsId {
        self.0.push(RowShape { heads, width });
        RowsId(self.0.len() - 1)
    }

    pub fn page_bytes(&self, backend: &Backend) -> usize {
        self.0.iter().map(|shape| shape.page_bytes(backend)).sum()
    }

    pub fn allocate(&self, backend: &Backend, pages: usize) -> Result<KvCache> {
        let rows = self.0.iter().map(|&shape| KvRows::new(backend, shape, pages));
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
