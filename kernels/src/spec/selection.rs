//! What an indexer hands to sparse attention.

/// The positions that each token of a step attends to, in rising order.
pub struct HostSelection(pub(crate) Vec<Option<Vec<u32>>>);

impl HostSelection {
    /// A token's positions, or `None` if it sees all earlier tokens.
    pub(crate) fn of(&self, token: usize) -> Option<&[u32]> {
        self.0[token].as_deref()
    }
}
