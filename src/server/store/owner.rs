//! Whose an entry of the store is. Only hashes are kept.

use blake3::Hash;
use serde::{Deserialize, Serialize};

use super::folder;
use crate::server::settings::keys::Tenant;

/// A response's file has these fields.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct StoreOwner {
    /// The hash of a request's salt, which includes its tenant.
    #[serde(rename = "owner", with = "folder::hex")]
    pub(super) salt: Hash,
    /// Files from earlier releases name no tenant.
    #[serde(default)]
    pub(super) tenant: Option<TenantId>,
}

/// The hash of the salt that a tenant's requests have if they name none.
#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
pub struct TenantId(#[serde(with = "folder::hex")] Hash);

impl TenantId {
    fn new(tenant: Tenant) -> Option<Self> {
        tenant.salt(None).map(|salt| Self(blake3::hash(salt.as_bytes())))
    }
}

impl StoreOwner {
    pub fn new(salt: Option<&str>) -> Self {
        let salt = salt.unwrap_or_default();
        Self { salt: blake3::hash(salt.as_bytes()), tenant: TenantId::new(Tenant::of_salt(salt)) }
    }
}

/// A choice of owners.
#[derive(Clone, Copy)]
pub enum StoreScope {
    All,
    Tenant(TenantId),
    Salt(StoreOwner),
}

impl StoreScope {
    pub fn of_tenant(tenant: Tenant) -> Self {
        TenantId::new(tenant).map_or(Self::All, Self::Tenant)
    }

    pub(super) fn contains(&self, owner: &StoreOwner) -> bool {
        match self {
            Self::All => true,
            Self::Tenant(tenant) => owner.tenant == Some(*tenant) || owner.salt == tenant.0,
            Self::Salt(wanted) => owner.salt == wanted.salt,
        }
    }
}
