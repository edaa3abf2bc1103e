//! Output that the tasks of one job share.

use std::marker::PhantomData;

/// A slice that several tasks write different parts of.
pub struct DisjointSlice<'a, T> {
    start: *mut T,
    len: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: the only access is `part`, whose callers promise that no two threads share an element.
unsafe impl<T: Send> Sync for DisjointSlice<'_, T> {}

impl<'a, T> DisjointSlice<'a, T> {
    pub fn new(items: &'a mut [T]) -> Self {
        Self { start: items.as_mut_ptr(), len: items.len(), borrow: PhantomData }
    }

    /// # Safety
    /// No other live part may overlap this one.
    #[allow(clippy::mut_from_ref, reason = "exclusivity is the caller's promise")]
    #[inline(always)]
    pub unsafe fn part(&self, start: usize, len: usize) -> &mut [T] {
        assert!(start + len <= self.len);
        // SAFETY: the range is within the borrowed slice, and the caller holds it exclusively.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), len) }
    }
}
