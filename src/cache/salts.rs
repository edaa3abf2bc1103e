//! Names salts and their owners by hashes, which is all that is kept of them.

use blake3::Hash;

/// A salt `key:NAME:…` belongs to the owner NAME. Stored roots were made from such salts, so the form is fixed.
const OWNER_PREFIX: &str = "key:";

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SaltId {
    pub salt: Hash,
    /// The salts that name no owner have one in common.
    pub owner: Hash,
}

impl SaltId {
    pub fn new(salt: &str) -> Self {
        let name = salt.strip_prefix(OWNER_PREFIX).and_then(|rest| Some(rest.split_once(':')?.0));
        let owner = name.map(first_salt_of).unwrap_or_default();
        Self { salt: blake3::hash(salt.as_bytes()), owner: blake3::hash(owner.as_bytes()) }
    }
}

/// The salt that all of an owner's salts start with.
pub fn first_salt_of(owner: &str) -> String {
    format!("{OWNER_PREFIX}{owner}:")
}

/// A choice of salts.
#[derive(Clone, Copy)]
pub enum Salts {
    All,
    OfOwner(Hash),
    One(Hash),
}

impl Salts {
    pub fn contains(&self, id: &SaltId) -> bool {
        match self {
            Self::All => true,
            Self::OfOwner(owner) => id.owner == *owner,
            Self::One(salt) => id.salt == *salt,
        }
    }
}
