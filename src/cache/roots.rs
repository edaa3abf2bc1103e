//! A choice of roots. All that is cached for one salt and one model is chained from one root.

use std::collections::HashSet;

use blake3::Hash;

#[derive(Clone)]
pub enum Roots {
    /// Those of other models in the disk cache too.
    All,
    These(HashSet<Hash>),
}

impl Roots {
    pub fn contains(&self, root: &Hash) -> bool {
        match self {
            Self::All => true,
            Self::These(roots) => roots.contains(root),
        }
    }
}
