//! Checks the tree's invariants.

use ruminate_kernels::PAGE_TOKENS;

use super::{Tree, TreePath};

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
            let is_idle = node.holders == 0 && !node.tokens.is_empty();
            let states = free[page as usize] + u32::from(is_idle) + node.holders.min(1);
            assert_eq!(states, 1, "page {page} is free, idle or held");
            assert!(node.holders <= 1 || node.tokens.len() == PAGE_TOKENS, "only full pages are shared");
            let is_linked = self.children.get(&node.parent).is_some_and(|siblings| siblings.contains(&page));
            assert_eq!(is_linked, !node.tokens.is_empty(), "page {page} can be found if it has tokens");
            let is_listed = self.idle_leaves.contains(&(node.priority, page));
            assert_eq!(
                is_listed,
                self.is_idle_leaf(page),
                "page {page} may be evicted if it is an idle leaf"
            );
            let parent = node.parent_page.map_or(node.root, |parent| self.node(parent).hash);
            assert!(!is_linked || parent == node.parent, "page {page} has its parent");
        }
        let leaves = (0..).zip(&self.nodes).filter(|&(page, _)| self.is_idle_leaf(page));
        assert_eq!(leaves.count(), self.idle_leaves.len(), "no leaf is listed twice");
        assert_eq!(self.held_pages, holders.iter().filter(|&&holders| holders > 0).count());
    }
}
