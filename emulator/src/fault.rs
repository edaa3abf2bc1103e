//! What a kernel did wrong.

pub type Result<T = ()> = std::result::Result<T, Box<KernelFault>>;

/// A fault's message lacks the running instruction, which the executor adds.
#[derive(Debug)]
pub struct KernelFault {
    pub message: String,
    /// The `pc` of the other instruction involved, such as the earlier access of a race.
    pub other_pc: Option<usize>,
}

impl KernelFault {
    #[cold]
    pub fn new(message: impl Into<String>) -> Box<Self> {
        Box::new(Self { message: message.into(), other_pc: None })
    }

    #[cold]
    pub fn involving(pc: usize, message: impl Into<String>) -> Box<Self> {
        Box::new(Self { message: message.into(), other_pc: Some(pc) })
    }
}
