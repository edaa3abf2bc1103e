//! The requests that have arrived whole, and are not yet in the engine.

use std::convert::Infallible;

use parking_lot::Mutex;

use crate::server::settings::keys::Tenant;

#[derive(Default)]
pub struct Arrivals(Mutex<Vec<(Tenant, flume::Receiver<Infallible>)>>);

/// A request is on its way for as long as a clone of this lives.
#[derive(Clone)]
pub struct Arrival {
    _open: flume::Sender<Infallible>,
}

impl Arrival {
    /// Work on another thread goes on when its client hangs up, and the request is on its way until that ends.
    pub fn during<T, F: FnOnce() -> T>(&self, work: F) -> impl FnOnce() -> T + use<T, F> {
        let arrival = self.clone();
        move || {
            let _arrival = arrival;
            work()
        }
    }
}

impl Arrivals {
    pub fn add(&self, tenant: Tenant) -> Arrival {
        let (open, end) = flume::bounded(0);
        let mut arrivals = self.0.lock();
        arrivals.retain(|(_, end)| !end.is_disconnected());
        arrivals.push((tenant, end));
        Arrival { _open: open }
    }

    /// Blocks until each request that the tenant has on its way now is in the engine, or has ended.
    pub fn wait_for_earlier(&self, tenant: Tenant) {
        let earlier: Vec<_> = self.0.lock().iter().filter(|(owner, _)| *owner == tenant).cloned().collect();
        for (_, end) in earlier {
            _ = end.recv();
        }
    }
}
