//! Which bytes of an allocation have been written.
//!
//! Invariant: only a page that is partly written has a bitmap, so filling a large buffer costs four bytes a
//! page, and a buffer that is wholly written costs a load nothing.

use std::ops::Range;

use super::zeroed::ZeroedArray;

const PAGE: usize = 4096;

// A page's state is one of these, or `FIRST_BITMAP` plus the index of its bitmap.
const NONE: u32 = 0;
const WHOLE: u32 = 1;
const FIRST_BITMAP: u32 = 2;

struct Bitmap {
    words: [u64; PAGE / 64],
    ones: usize,
}

pub struct WrittenBytes {
    len: usize,
    pages: ZeroedArray<u32>,
    incomplete_pages: usize,
    bitmaps: Vec<Bitmap>,
    /// The states of the bitmaps that no page uses.
    spare: Vec<u32>,
}

impl WrittenBytes {
    pub fn none_of(len: usize) -> Self {
        let pages = len.div_ceil(PAGE);
        Self {
            len,
            pages: ZeroedArray::new(pages),
            incomplete_pages: pages,
            bitmaps: Vec::new(),
            spare: Vec::new(),
        }
    }

    #[inline(always)]
    pub fn is_complete(&self) -> bool {
        self.incomplete_pages == 0
    }

    /// Whether every byte of an aligned access, of at most 32 bytes, has been written.
    #[inline(always)]
    pub fn covers(&self, at: usize, size: usize) -> bool {
        match self.pages[at / PAGE] {
            WHOLE => true,
            NONE => false,
            state => {
                let word = self.bitmaps[(state - FIRST_BITMAP) as usize].words[at % PAGE / 64];
                (word >> (at % 64)).trailing_ones() as usize >= size
            }
        }
    }

    pub fn set(&mut self, range: Range<usize>, written: bool) {
        let uniform = if written { WHOLE } else { NONE };
        for part in pieces(range, PAGE) {
            let page = part.start / PAGE;
            let page_len = PAGE.min(self.len - page * PAGE);
            if self.pages[page] == uniform {
                continue;
            }
            if part.len() == page_len {
                self.set_state(page, uniform);
                continue;
            }
            let bitmap = self.bitmap(page, page_len);
            bitmap.set(part, written);
            if bitmap.ones == page_len {
                self.set_state(page, WHOLE);
            }
        }
    }

    /// The runs of unwritten bytes in a range, in order.
    pub fn gaps(&self, range: Range<usize>) -> Vec<Range<usize>> {
        let mut gaps: Vec<Range<usize>> = Vec::new();
        let mut add = |gap: Range<usize>| match gaps.last_mut() {
            Some(last) if last.end == gap.start => last.end = gap.end,
            _ => gaps.push(gap),
        };
        for part in pieces(range, PAGE) {
            match self.pages[part.start / PAGE] {
                WHOLE => {}
                NONE => add(part),
                _ => {
                    for at in part.filter(|at| !self.covers(*at, 1)) {
                        add(at..at + 1);
                    }
                }
            }
        }
        gaps
    }

    fn bitmap(&mut self, page: usize, page_len: usize) -> &mut Bitmap {
        if self.pages[page] < FIRST_BITMAP {
            let bitmap = match self.pages[page] {
                WHOLE => Bitmap { words: [u64::MAX; PAGE / 64], ones: page_len },
                _ => Bitmap { words: [0; PAGE / 64], ones: 0 },
            };
            if let Some(state) = self.spare.pop() {
                self.bitmaps[(state - FIRST_BITMAP) as usize] = bitmap;
                self.set_state(page, state);
            } else {
                self.set_state(page, FIRST_BITMAP + self.bitmaps.len() as u32);
                self.bitmaps.push(bitmap);
            }
        }
        &mut self.bitmaps[(self.pages[page] - FIRST_BITMAP) as usize]
    }

    fn set_state(&mut self, page: usize, state: u32) {
        match std::mem::replace(&mut self.pages[page], state) {
            NONE => {}
            WHOLE => self.incomplete_pages += 1,
            bitmap => self.spare.push(bitmap),
        }
        if state == WHOLE {
            self.incomplete_pages -= 1;
        }
    }
}

impl Bitmap {
    fn set(&mut self, range: Range<usize>, written: bool) {
        for part in pieces(range, 64) {
            let bits = u64::MAX >> (64 - part.len()) << (part.start % 64);
            let word = &mut self.words[part.start % PAGE / 64];
            self.ones -= word.count_ones() as usize;
            *word = if written { *word | bits } else { *word & !bits };
            self.ones += word.count_ones() as usize;
        }
    }
}

/// Cuts a range at the multiples of `unit`.
#[inline(always)]
fn pieces(mut range: Range<usize>, unit: usize) -> impl Iterator<Item = Range<usize>> {
    std::iter::from_fn(move || {
        let piece = range.start..range.end.min((range.start / unit + 1) * unit);
        range.start = piece.end;
        (!piece.is_empty()).then_some(piece)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn random_ranges_agree_with_a_flag_for_each_byte() {
        let len = 3 * PAGE + 100;
        let mut random = fastrand::Rng::with_seed(1);
        let mut written = WrittenBytes::none_of(len);
        let mut flags = vec![false; len];
        for _ in 0..500 {
            let start = random.usize(..len).saturating_sub(PAGE / 2);
            let longest = 1 << random.usize(..17);
            let range = start..len.min(start + random.usize(..longest));
            let value = random.u8(..4) > 0;
            written.set(range.clone(), value);
            flags[range].fill(value);

            let gaps: Vec<_> = written.gaps(0..len).into_iter().flatten().collect();
            assert_eq!(gaps, (0..len).filter(|at| !flags[*at]).collect::<Vec<_>>());
            assert!(!written.is_complete() || gaps.is_empty());
            for at in (0..len - 16).step_by(16) {
                assert_eq!(written.covers(at, 16), !flags[at..at + 16].contains(&false));
            }
        }
    }
}
