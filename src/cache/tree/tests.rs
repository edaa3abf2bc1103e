use blake3::Hash;
use fastrand::Rng;
use ruminate_kernels::PAGE_TOKENS;

use super::{ReleasedPage, Tree, TreePath};

/// The pages that can be reached from `parent`.
fn descendants(tree: &Tree, parent: &Hash) -> usize {
    tree.children_of(parent).iter().map(|&page| 1 + descendants(tree, &tree.node(page).hash)).sum()
}

/// Computes `tokens` and lets go of them, if they fit.
fn fill(tree: &mut Tree, mut path: TreePath, tokens: &[u32]) -> Option<Vec<ReleasedPage>> {
    let fits = tree.reserve(&mut path, tokens.len());
    if fits {
        tree.commit(&mut path, tokens);
    }
    let released = tree.release(&mut path);
    fits.then_some(released)
}

#[test]
fn random_forks_releases_and_evictions_keep_the_invariants() {
    let roots = [blake3::hash(b"a"), blake3::hash(b"b")];
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let mut tree = Tree::new(12);
        let mut paths: Vec<(TreePath, Vec<u32>)> = Vec::new();
        let mut seen = vec![Vec::new()];
        let mut released = Vec::new();
        for _ in 0..400 {
            if paths.is_empty() || paths.len() < 5 && rng.u8(..4) == 0 {
                let mut tokens: Vec<u32> = seen[rng.usize(..seen.len())].clone();
                tokens.truncate(rng.usize(..300));
                tokens.extend((0..rng.usize(1..100)).map(|_| rng.u32(..2)));
                seen.push(tokens.clone());
                let root = roots[rng.usize(..2)];
                let path = if rng.bool() {
                    TreePath::new(root)
                } else {
                    TreePath::sparing_others(root, released.clone())
                };
                paths.push((path, tokens));
            }
            let index = rng.usize(..paths.len());
            let (path, tokens) = &mut paths[index];
            let depth = path.len / PAGE_TOKENS;
            let len = tokens.len().min(path.len + rng.usize(1..150));
            let next = tree.best_child(&tree.hash_at(path, depth), &tokens[depth * PAGE_TOKENS..]);
            match (rng.u8(..10), next) {
                (0, _) => _ = tree.discard(&mut paths.swap_remove(index).0),
                (1 | 2, _) => released = tree.release(&mut paths.swap_remove(index).0),
                (3..7, Some((page, PAGE_TOKENS))) => tree.adopt(path, page),
                _ if tree.reserve(path, len) => tree.commit(path, &tokens[..len]),
                _ => {}
            }
            tree.audit(paths.iter().map(|(path, tokens)| (path, &tokens[..])));
            let reachable: usize = roots.iter().map(|root| descendants(&tree, root)).sum();
            let filled = tree.nodes.iter().filter(|node| !node.tokens.is_empty()).count();
            assert_eq!(reachable, filled, "seed {seed} left an orphan");
        }
        for (path, _) in &mut paths {
            tree.release(path);
        }
        assert_eq!(tree.held_pages(), 0, "seed {seed} leaked a page");
    }
}

#[test]
fn a_sparing_path_recycles_its_own_branch_and_no_other() {
    let root = blake3::hash(b"");
    let mut tree = Tree::new(4);
    fill(&mut tree, TreePath::new(root), &[1; 128]).unwrap();
    let own = fill(&mut tree, TreePath::new(root), &[2; 128]).unwrap();
    assert!(fill(&mut tree, TreePath::sparing_others(root, own.clone()), &[3; 128]).is_some());
    assert!(fill(&mut tree, TreePath::sparing_others(root, own), &[4; 64]).is_none());
    assert_eq!(tree.prefix_pages(&root, &[1; 128]).len(), 2);
}
