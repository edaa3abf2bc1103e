//! Output that no thread touches before its tasks do, as zeroing it first would be serial work.

use bytemuck::Pod;

pub struct UninitVec<T> {
    /// An empty vector, with room for `len` items at `start`.
    items: Vec<T>,
    start: *mut T,
    len: usize,
}

// SAFETY: the only shared access is by `write` and `zeroed`, whose callers promise that no two threads share an
// item.
unsafe impl<T: Send> Sync for UninitVec<T> {}

impl<T: Pod> UninitVec<T> {
    pub fn new(len: usize) -> Self {
        let mut items = Vec::with_capacity(len);
        Self { start: items.as_mut_ptr(), items, len }
    }

    /// # Safety
    /// No other thread may use these items meanwhile.
    #[inline(always)]
    pub unsafe fn write(&self, start: usize, items: &[T]) {
        assert!(start + items.len() <= self.len);
        // SAFETY: the range is within the allocation, and the caller holds it exclusively.
        unsafe { self.start.add(start).copy_from_nonoverlapping(items.as_ptr(), items.len()) }
    }

    /// # Safety
    /// Nothing else may use these items while the result lives.
    #[allow(clippy::mut_from_ref, reason = "exclusivity is the caller's promise")]
    #[inline(always)]
    pub unsafe fn zeroed(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start + len <= self.len);
        // SAFETY: the range is within the allocation, the caller holds it exclusively, and zeros are a valid `Pod`.
        unsafe {
            self.start.add(start).write_bytes(0, len);
            std::slice::from_raw_parts_mut(self.start.add(start), len)
        }
    }

    /// # Safety
    /// Every item must have been written or zeroed.
    pub unsafe fn finish(mut self) -> Vec<T> {
        // SAFETY: there is room for `len` items, and the caller has initialised them.
        unsafe { self.items.set_len(self.len) };
        self.items
    }
}
