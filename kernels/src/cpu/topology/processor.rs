//! One of the logical CPUs that this process may use.

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Processor {
    pub id: usize,
    /// The physical core, which its hyperthreads share.
    pub core: usize,
    pub node: usize,
    pub is_efficiency_core: bool,
}
