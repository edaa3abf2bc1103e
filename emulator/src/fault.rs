//! What a kernel did wrong.

pub type Result<T = ()> = std::result::Result<T, Box<Fault>>;

/// The machine adds the place of the instruction that was running.
#[derive(Debug)]
pub struct Fault {
    pub message: String,
    /// The index of the other instruction involved, such as the earlier access of a race.
    pub other_site: Option<usize>,
}

impl Fault {
    #[cold]
    pub fn new(message: impl Into<String>) -> Box<Self> {
        Box::new(Self { message: message.into(), other_site: None })
    }

    #[cold]
    pub fn involving(site: usize, message: impl Into<String>) -> Box<Self> {
        Box::new(Self { message: message.into(), other_site: Some(site) })
    }
}
