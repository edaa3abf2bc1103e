//! Arrays of zeros that take memory only where they are written.

use std::ops::{Deref, DerefMut};

use bytemuck::Pod;
use memmap2::{MmapMut, MmapOptions};

/// The size from which an array is mapped. Smaller arrays are not worth a system call.
const MAPPED_FROM: usize = 256 << 10;

pub enum ZeroedArray<T> {
    Heap(Vec<T>),
    Mapped(MmapMut),
}

impl<T: Pod> ZeroedArray<T> {
    pub fn new(len: usize) -> Self {
        let bytes = len * size_of::<T>();
        if bytes < MAPPED_FROM {
            return Self::Heap(vec![T::zeroed(); len]);
        }
        // Without a reservation, a device may have more memory than the host.
        let map = MmapOptions::new().len(bytes).no_reserve_swap().map_anon();
        Self::Mapped(map.expect("the host has address space for the card's memory"))
    }
}

impl<T: Pod> Deref for ZeroedArray<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        match self {
            Self::Heap(items) => items,
            Self::Mapped(map) => bytemuck::cast_slice(map),
        }
    }
}

impl<T: Pod> DerefMut for ZeroedArray<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        match self {
            Self::Heap(items) => items,
            Self::Mapped(map) => bytemuck::cast_slice_mut(map),
        }
    }
}
