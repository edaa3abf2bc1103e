use std::time::SystemTime;

use blake3::Hash;
use fastrand::Rng;
use ruminate_kernels::PAGE_TOKENS;

use super::{Tree, TreePath};
use crate::cache::{Reuse, Roots};

const ROOT: Hash = Hash::from_bytes([7; 32]);

/// The pages that can be reached from `parent`.
fn descendants(tree: &Tree, parent: &Hash) -> usize {
    tree.children_of(parent).iter().map(|&page| 1 + descendants(tree, &tree.node(page).hash)).sum()
}

/// Computes `tokens` and lets go of them, if they fit.
fn fill(tree: &mut Tree, mut path: TreePath, tokens: &[u32], reuse: Reuse) -> bool {
    let fits = tree.reserve(&mut path, tokens.len());
    if fits {
        tree.commit(&mut path, tokens);
    }
    tree.release(&mut path, reuse);
    fits
}

/// Serves two pages that repeat one token.
fn serve(tree: &mut Tree, token: u32, reuse: Reuse) {
    let mut path = TreePath::new(ROOT);
    for page in tree.prefix_pages(&ROOT, &[token; 128]) {
        tree.adopt(&mut path, page);
    }
    assert!(fill(tree, path, &[token; 128], reuse));
}

fn cached_pages(tree: &Tree, token: u32) -> usize {
    tree.prefix_pages(&ROOT, &[token; 128]).len()
}

#[test]
fn random_forks_releases_and_evictions_keep_the_invariants() {
    let roots = [blake3::hash(b"a"), blake3::hash(b"b")];
    for seed in 0..60 {
        let mut rng = Rng::with_seed(seed);
        let mut tree = Tree::new(12);
        let mut paths: Vec<(TreePath, Vec<u32>)> = Vec::new();
        let mut seen = vec![Vec::new()];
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
                    TreePath::speculative(root, SystemTime::now())
                };
                paths.push((path, tokens));
            }
            let index = rng.usize(..paths.len());
            let (path, tokens) = &mut paths[index];
            let depth = path.len / PAGE_TOKENS;
            let len = tokens.len().min(path.len + rng.usize(1..150));
            let next = tree.best_child(&tree.hash_at(path, depth), &tokens[depth * PAGE_TOKENS..]);
            let reuse = [Reuse::Abandoned, Reuse::Unproven, Reuse::Proven][rng.usize(..3)];
            match (rng.u8(..12), next) {
                (10, Some((page, _))) => tree.abandon(page),
                (11, _) if rng.u8(..4) == 0 => tree.forget(&Roots::These([path.root].into())),
                (0, _) => _ = tree.discard(&mut paths.swap_remove(index).0),
                (1 | 2, _) => tree.release(&mut paths.swap_remove(index).0, reuse),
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
            tree.release(path, Reuse::Proven);
        }
        assert_eq!(tree.held_pages(), 0, "seed {seed} leaked a page");
        let others = descendants(&tree, &roots[1]);
        tree.forget(&Roots::These([roots[0]].into()));
        assert_eq!(roots.map(|root| descendants(&tree, &root)), [0, others]);
    }
}

#[test]
fn what_was_never_reused_goes_before_what_is_older() {
    let mut tree = Tree::new(6);
    serve(&mut tree, 1, Reuse::Proven);
    serve(&mut tree, 2, Reuse::Unproven);
    serve(&mut tree, 2, Reuse::Unproven);
    for side_request in 3..20 {
        serve(&mut tree, side_request, Reuse::Unproven);
    }
    assert_eq!([1, 2, 18, 19].map(|token| cached_pages(&tree, token)), [2, 2, 0, 2]);
}

#[test]
fn two_new_conversations_in_a_full_cache_stop_evicting_each_other() {
    let mut tree = Tree::new(6);
    for finished in 1..4 {
        serve(&mut tree, finished, Reuse::Proven);
    }
    for token in [4, 5, 4, 5] {
        serve(&mut tree, token, Reuse::Unproven);
    }
    assert_eq!([4, 5].map(|token| cached_pages(&tree, token)), [2, 2]);
}

#[test]
fn a_speculative_path_takes_old_and_abandoned_pages_and_no_others() {
    let mut tree = Tree::new(6);
    serve(&mut tree, 1, Reuse::Proven);
    std::thread::sleep(std::time::Duration::from_millis(1));
    let since = SystemTime::now();
    serve(&mut tree, 2, Reuse::Unproven);
    serve(&mut tree, 3, Reuse::Proven);
    let prewarm =
        |tree: &mut Tree, token| fill(tree, TreePath::speculative(ROOT, since), &[token; 128], Reuse::Proven);
    assert!(prewarm(&mut tree, 4));
    assert!(!prewarm(&mut tree, 5));
    for page in tree.prefix_pages(&ROOT, &[3; 128]) {
        tree.abandon(page);
    }
    assert!(prewarm(&mut tree, 5));
    assert_eq!([1, 2, 3].map(|token| cached_pages(&tree, token)), [0, 2, 0]);
}
