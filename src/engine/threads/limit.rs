//! Bounds the replies that are open at once.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use crate::{Error, Result};

pub struct ReplyLimit {
    limit: usize,
    used: AtomicUsize,
}

impl ReplyLimit {
    pub fn new(limit: usize) -> Self {
        Self { limit, used: AtomicUsize::new(0) }
    }

    pub fn used(&self) -> usize {
        self.used.load(Acquire)
    }

    /// Takes a place for each of `count` replies, or for none.
    pub fn acquire(&self, count: usize) -> Result<()> {
        let limit = self.limit;
        if count > limit {
            let fix = "ask for fewer, or restart with a larger `--max-queue`";
            return Err(Error::invalid(
                "n",
                format_args!("asks for {count} replies, but {limit} fit; {fix}"),
            ));
        }
        let add = |used: usize| (count <= limit - used).then(|| used + count);
        self.used.fetch_update(AcqRel, Acquire, add).map_err(|_| Error::Busy)?;
        Ok(())
    }

    pub fn release(&self) {
        self.used.fetch_sub(1, AcqRel);
    }
}
