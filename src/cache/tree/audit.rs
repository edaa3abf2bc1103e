//! Checks the tree's invariants.

use std::collections::HashMap;

use ruminate_kernels::PAGE_TOKENS;

use super::{PageId, Tree, TreePath};

impl Tree {
    /// Panics unless the tree is sound, and is held by these paths alone, each for the start of its tokens.
    pub fn audit<'a>(&self, paths: impl IntoIterator<Item = (&'a TreePath, &'a [u32])>) {
        let mut holders = vec![0; self.nodes.len()];
        for (path, tokens) in paths {
            let mut held = Vec::new();
            for &page in &path.pages {
                holders[page as usize] += 1;
                held.extend_from_slice(&self.node(page).tokens);
            }
            assert_eq!(held, tokens[..path.len], "a path's pages hold its tokens");
        }
        let mut free = vec![0; self.nodes.len()];
        for &page in &self.free {
            free[page as usize] += 1;
        }
        for (page, node) in (0..).zip(&self.nodes) {
            assert_eq!(node.holders, holders[page as usize], "page {page} counts its holders");
            let is_idle = self.idle.contains(&page);
            let states = free[page as usize] + u32::from(is_idle) + node.holders.min(1);
            assert_eq!(states, 1, "page {page} is free, idle or held");
            assert!(node.holders <= 1 || node.tokens.len() == PAGE_TOKENS, "only full pages are shared");
            let is_linked = self.children.get(&node.parent).is_some_and(|siblings| siblings.contains(&page));
            assert_eq!(is_linked, !node.tokens.is_empty(), "page {page} can be found if it has tokens");
        }
        self.audit_eviction_order();
    }

    fn audit_eviction_order(&self) {
        let newest_first = self.idle.iter().map(|(&page, ())| page);
        let ages: HashMap<PageId, usize> = newest_first.zip(0..).collect();
        for (page, age) in &ages {
            for child in self.children_of(&self.node(*page).hash) {
                assert!(ages.get(child) > Some(age), "page {page} outlives its child {child}");
            }
        }
    }
}
