//! The pages of every attending layer, and the state slots of every recurrent one. The engine decides what each holds.

use std::borrow::Cow;
use std::ops::{Index, IndexMut};

use ruminate_kernels::{Backend, KvRows, OwnerId, PAGE_TOKENS, RecurrentStates, RowShape, StateShape};

use crate::error::Result;

/// Names the rows that a layer has declared.
#[derive(Clone, Copy)]
pub struct RowsId(usize);

/// Names the recurrent state that a layer has declared.
#[derive(Clone, Copy)]
pub struct StateId(usize);

/// What the layers store for each token, and for each sequence.
#[derive(Clone, Default)]
pub struct KvLayout {
    shapes: Vec<RowShape>,
    /// The device of each of `shapes` that has been placed.
    row_devices: Vec<Backend>,
    /// Where the draft layer's rows begin in `shapes`. They come last.
    first_draft_row: Option<usize>,
    states: Vec<StateShape>,
    /// The device of each of `states` that has been placed.
    state_devices: Vec<Backend>,
}

impl KvLayout {
    pub fn declare(&mut self, heads: usize, width: usize) -> RowsId {
        self.shapes.push(RowShape { heads, width });
        RowsId(self.shapes.len() - 1)
    }

    pub fn declare_state(&mut self, shape: StateShape) -> StateId {
        self.states.push(shape);
        StateId(self.states.len() - 1)
    }

    /// Puts the rows and states that were declared since the last call on this device.
    pub fn place_on(&mut self, backend: &Backend) {
        self.row_devices.resize(self.shapes.len(), backend.clone());
        self.state_devices.resize(self.states.len(), backend.clone());
    }

    /// The rows that are declared from now on are the draft layer's.
    pub fn begin_draft_rows(&mut self) {
        self.first_draft_row = Some(self.shapes.len());
    }

    pub fn page_bytes(&self, backend: &Backend) -> usize {
        self.shapes.iter().map(|shape| shape.page_bytes(backend)).sum()
    }

    pub fn state_bytes(&self) -> usize {
        self.states.iter().map(|shape| shape.slot_bytes()).sum()
    }

    /// Rows and states that were not placed go on `backend`.
    pub fn allocate(&self, backend: &Backend, pages: usize, state_slots: usize) -> Result<KvCache> {
        let row_devices = self.row_devices.iter().chain(std::iter::repeat(backend));
        let rows =
            self.shapes.iter().zip(row_devices).map(|(&shape, device)| KvRows::new(device, shape, pages));
        let state_devices = self.state_devices.iter().chain(std::iter::repeat(backend));
        let states = self
            .states
            .iter()
            .zip(state_devices)
            .map(|(&shape, device)| RecurrentStates::new(device, shape, state_slots));
        let (own, draft) = self.shapes.split_at(self.first_draft_row.unwrap_or(self.shapes.len()));
        let bytes =
            |shapes: &[RowShape]| shapes.iter().map(|shape| shape.page_bytes(backend) / PAGE_TOKENS).sum();
        Ok(KvCache {
            id: OwnerId::unique(),
            rows: rows.collect::<Result<_, _>>()?,
            states: states.collect::<Result<_, _>>()?,
            token_bytes: bytes(own),
            draft_token_bytes: bytes(draft),
        })
    }
}

pub struct KvCache {
    pub(crate) id: OwnerId,
    rows: Vec<KvRows>,
    states: Vec<RecurrentStates>,
    /// What a token takes in the model's own layers.
    token_bytes: usize,
    /// What a token takes in the draft layer.
    draft_token_bytes: usize,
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
        let own = tokens * self.token_bytes;
        let all = own + tokens * self.draft_token_bytes;
        let mut bytes = Cow::from(&bytes[..bytes.len().min(all)]);
        if (own..all).contains(&bytes.len()) {
            bytes.to_mut().resize(all, 0);
        }
        Ok(KvRows::import(&mut self.rows, page, tokens, &bytes)?)
    }

    /// The stored form of one slot of recurrent state, over all layers.
    pub fn export_state(&self, slot: u32) -> Result<Vec<u8>> {
        Ok(RecurrentStates::export(&self.states, slot)?)
    }

    /// The reverse of [`Self::export_state`]. Any other length is an error.
    pub fn import_state(&mut self, slot: u32, bytes: &[u8]) -> Result<()> {
        Ok(RecurrentStates::import(&mut self.states, slot, bytes)?)
    }

    pub(crate) fn both(&mut self, first: RowsId, second: RowsId) -> [&mut KvRows; 2] {
        self.rows.get_disjoint_mut([first.0, second.0]).expect("rows are declared once")
    }
}

impl Index<StateId> for KvCache {
    type Output = RecurrentStates;

    fn index(&self, id: StateId) -> &RecurrentStates {
        &self.states[id.0]
    }
}

impl IndexMut<StateId> for KvCache {
    fn index_mut(&mut self, id: StateId) -> &mut RecurrentStates {
        &mut self.states[id.0]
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
