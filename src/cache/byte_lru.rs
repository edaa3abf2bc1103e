//! A map that forgets what was used least recently, to stay within a number of bytes.

use std::sync::Arc;

use blake3::Hash;
use lru::LruCache;
use parking_lot::Mutex;

/// An estimate of the key, the links, the value's own boxes and the allocator's share.
const ENTRY_BYTES: usize = 320;

pub struct ByteLru<T> {
    budget: usize,
    contents: Mutex<LruContents<T>>,
}

struct LruContents<T> {
    /// Each value with its size.
    entries: LruCache<Hash, (Arc<T>, usize)>,
    bytes: usize,
}

impl<T> ByteLru<T> {
    pub fn new(budget: usize) -> Self {
        Self { budget, contents: Mutex::new(LruContents { entries: LruCache::unbounded(), bytes: 0 }) }
    }

    pub fn bytes(&self) -> usize {
        self.contents.lock().bytes
    }

    pub fn get(&self, key: &Hash) -> Option<Arc<T>> {
        self.contents.lock().entries.get(key).map(|(value, _)| value.clone())
    }

    pub fn remove_if(&self, is_unwanted: impl Fn(&T) -> bool) {
        let contents = &mut *self.contents.lock();
        let unwanted = contents.entries.iter().filter(|(_, (value, _))| is_unwanted(value));
        for key in unwanted.map(|(&key, _)| key).collect::<Vec<_>>() {
            contents.bytes -= contents.entries.pop(&key).map_or(0, |(_, bytes)| bytes);
        }
    }

    pub fn put(&self, key: Hash, value: Arc<T>, bytes: usize) {
        let contents = &mut *self.contents.lock();
        let bytes = bytes + ENTRY_BYTES;
        contents.bytes += bytes;
        if let Some((_, replaced)) = contents.entries.put(key, (value, bytes)) {
            contents.bytes -= replaced;
        }
        while contents.bytes > self.budget
            && let Some((_, (_, evicted))) = contents.entries.pop_lru()
        {
            contents.bytes -= evicted;
        }
    }
}
