//! Forgets what was cached under a choice of salts.
//!
//! Invariant: every store of the runtime that holds something of a request is emptied here.

use std::io;

use super::Runtime;
use crate::cache::{RootUse, Roots, SaltId, Salts, first_salt_of};

impl Runtime {
    /// Forgets all that is cached, in memory and in the cache folder, for any salt and any model.
    ///
    /// The call blocks until the files are gone. Replies that are running go on to their end, but store nothing
    /// more. It fails if a file cannot be deleted; memory is cleared even so, and the call can be repeated.
    /// After [`Self::shut_down`] it fails with [`Error::Stopped`](crate::Error::Stopped) as its inner error.
    pub fn forget_all(&self) -> io::Result<()> {
        let _closed = self.roots.close(Salts::All);
        self.vocabulary.forget_grammars(Salts::All);
        self.forget_roots(Roots::All)
    }

    /// As [`Self::forget_all`], for the requests with this `cache_salt`. Those that had none have the salt `""`.
    pub fn forget_salt(&self, cache_salt: &str) -> io::Result<()> {
        self.forget_salts(Salts::One(SaltId::new(cache_salt).salt), cache_salt)
    }

    /// As [`Self::forget_all`], for every salt that starts with `key:OWNER:`. An owner's name has no colon.
    pub fn forget_owner(&self, owner: &str) -> io::Result<()> {
        if owner.contains(':') {
            let problem = "an owner's name has no colon; give only the NAME of the salts `key:NAME:…`";
            return Err(io::Error::new(io::ErrorKind::InvalidInput, problem));
        }
        let salt = first_salt_of(owner);
        self.forget_salts(Salts::OfOwner(SaltId::new(&salt).owner), &salt)
    }

    /// A salt's root, which is not forgotten before the request that holds it has let go.
    pub(super) fn use_root(&self, salt: Option<&str>) -> RootUse<'_> {
        if let Some(surplus) = self.roots.close_surplus()
            && let Err(error) = self.forget_roots(Roots::These(surplus.roots.clone()))
        {
            tracing::warn!("the least recently used salts are still on disk: {error}");
        }
        self.roots.enter(self.root(salt), SaltId::new(salt.unwrap_or_default()))
    }

    /// `known_salt` is one of the salts. Its root needs no record, and earlier releases kept none.
    fn forget_salts(&self, salts: Salts, known_salt: &str) -> io::Result<()> {
        let closed = self.roots.close(salts);
        let mut roots = closed.roots.clone();
        roots.insert(self.root(Some(known_salt)));
        self.vocabulary.forget_grammars(salts);
        self.forget_roots(Roots::These(roots))
    }

    fn forget_roots(&self, roots: Roots) -> io::Result<()> {
        // The engine is first, as its replies and pre-warms write to all the other stores.
        self.engine.forget(roots.clone()).map_err(io::Error::other)?;
        self.chat.renderer.ledger.forget(&roots);
        self.chat.renderer.encoder.forget(&roots);
        self.chat.misses.forget(&roots);
        if let Some(features) = &self.features {
            features.forget(&roots);
        }
        self.disk.as_ref().map_or(Ok(()), |disk| disk.finish_forgetting(roots))
    }
}
