//! The prefix cache: what is reused, from memory and from disk, and how a miss is explained.

mod disk;
mod forgetting;
mod misses;
mod prefix_reuse;
mod prewarms;
mod recurrent_state;
