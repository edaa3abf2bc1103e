//! Lists of JSON values that share their common starts, so that a conversation is stored once and not once a turn.
//!
//! Invariant: a link is named by a hash of its owner and all values up to it, and lives while a later link or a
//! response refers to it.

use std::collections::HashMap;
use std::sync::Arc;

use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::folder::{self, LINKS, StoreFolder};
use crate::server::json::{RawJson, raw};

/// One value of a chain. A link's file holds this struct as JSON.
#[derive(Serialize, Deserialize)]
struct Link {
    /// The previous link, or the owner for a first link.
    #[serde(with = "folder::hex")]
    parent: Hash,
    value: Arc<RawJson>,
    #[serde(skip)]
    references: usize,
}

impl Link {
    fn id(&self) -> Hash {
        blake3::keyed_hash(self.parent.as_bytes(), self.value.get().as_bytes())
    }
}

#[derive(Default)]
pub struct HashChains {
    links: HashMap<Hash, Link>,
    bytes: usize,
}

impl HashChains {
    /// A link whose file is damaged is deleted, as nothing tells whose it is.
    pub fn load(folder: &mut StoreFolder) -> Self {
        let mut chains = Self::default();
        for (name, link) in folder.read_all::<Link>(LINKS) {
            if link.id().to_hex().as_str() == name {
                chains.bytes += folder.charged_bytes(link.value.get().len());
                chains.links.insert(link.id(), link);
            } else {
                folder.remove(LINKS, &name);
            }
        }
        for parent in chains.links.values().map(|link| link.parent).collect::<Vec<_>>() {
            chains.retain(&parent);
        }
        chains
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Returns the last link, which the caller must retain.
    pub fn add(&mut self, owner: Hash, values: Vec<Arc<RawJson>>, folder: &mut StoreFolder) -> Hash {
        let mut tip = owner;
        for value in values {
            let link = Link { parent: tip, value, references: 0 };
            tip = link.id();
            if !self.links.contains_key(&tip) {
                folder.write(LINKS, &tip.to_hex(), &raw(&link));
                self.retain(&link.parent);
                self.bytes += folder.charged_bytes(link.value.get().len());
                self.links.insert(tip, link);
            }
        }
        tip
    }

    /// The values from the first link to `tip`, or `None` if a link is missing.
    pub fn values<'a>(&'a self, owner: &Hash, mut tip: &'a Hash) -> Option<Vec<Arc<RawJson>>> {
        let mut values = Vec::new();
        while tip != owner {
            let link = self.links.get(tip)?;
            values.push(link.value.clone());
            tip = &link.parent;
        }
        values.reverse();
        Some(values)
    }

    pub fn retain(&mut self, tip: &Hash) {
        if let Some(link) = self.links.get_mut(tip) {
            link.references += 1;
        }
    }

    pub fn release(&mut self, mut tip: Hash, folder: &mut StoreFolder) {
        while let Some(link) = self.links.get_mut(&tip) {
            link.references -= 1;
            if link.references > 0 {
                return;
            }
            let parent = link.parent;
            self.bytes -= folder.charged_bytes(link.value.get().len());
            self.links.remove(&tip);
            folder.remove(LINKS, &tip.to_hex());
            tip = parent;
        }
    }

    /// Drops what a crash left between a response's links and the response.
    pub fn drop_unused(&mut self, folder: &mut StoreFolder) {
        let unused = self.links.iter().filter(|(_, link)| link.references == 0);
        for tip in unused.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.retain(&tip);
            self.release(tip, folder);
        }
    }
}
