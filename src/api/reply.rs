//! The receiving end of a reply.

use std::pin::Pin;
use std::task::{Context, Poll};

use futures_core::Stream;

use crate::{Error, Event, ProgressWatch, Reply, Result};

/// A reply's events, ending in [`Event::Done`] or an error. Dropping it cancels the reply.
///
/// The stream is a blocking [`Iterator`], and [`Self::next_event`] or [`Self::into_stream`] serve async code on any
/// executor.
pub struct ReplyStream {
    /// `None` after the last event.
    events: Option<flume::Receiver<Result<Event>>>,
    progress: ProgressWatch,
}

impl ReplyStream {
    pub(crate) fn new(events: flume::Receiver<Result<Event>>, progress: ProgressWatch) -> Self {
        Self { events: Some(events), progress }
    }

    /// Shows how far the reply has got, also during its prefill, when there are no events.
    pub fn watch(&self) -> ProgressWatch {
        self.progress.clone()
    }

    /// The next event, without blocking the thread.
    pub async fn next_event(&mut self) -> Option<Result<Event>> {
        let received = self.events.as_ref()?.recv_async().await.ok();
        Some(close_after_last(&mut self.events, received))
    }

    /// The events as an async stream.
    pub fn into_stream(self) -> impl Stream<Item = Result<Event>> + Send + Unpin {
        AsyncEvents(self.events.map(flume::Receiver::into_stream))
    }

    /// Blocks until the reply is finished.
    pub fn wait(self) -> Result<Reply> {
        self.into_iter().find_map(into_reply).unwrap_or(Err(Error::Stopped))
    }

    /// Waits for the finished reply, without blocking the thread.
    pub async fn reply(mut self) -> Result<Reply> {
        loop {
            if let Some(reply) = into_reply(self.next_event().await.ok_or(Error::Stopped)?) {
                return reply;
            }
        }
    }
}

fn into_reply(event: Result<Event>) -> Option<Result<Reply>> {
    match event {
        Ok(Event::Done(reply)) => Some(Ok(*reply)),
        Ok(_) => None,
        Err(error) => Some(Err(error)),
    }
}

/// Passes an event on, and closes the source if it is the last. A source that ends without such an event has lost its
/// engine.
fn close_after_last<T>(source: &mut Option<T>, received: Option<Result<Event>>) -> Result<Event> {
    let event = received.unwrap_or(Err(Error::Stopped));
    if matches!(event, Ok(Event::Done(_)) | Err(_)) {
        *source = None;
    }
    event
}

impl Iterator for ReplyStream {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        let received = self.events.as_ref()?.recv().ok();
        Some(close_after_last(&mut self.events, received))
    }
}

struct AsyncEvents(Option<flume::r#async::RecvStream<'static, Result<Event>>>);

impl Stream for AsyncEvents {
    type Item = Result<Event>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let Some(events) = &mut self.0 else { return Poll::Ready(None) };
        Pin::new(events).poll_next(context).map(|received| Some(close_after_last(&mut self.0, received)))
    }
}
