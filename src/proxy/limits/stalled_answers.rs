//! Callers that stop taking an answer. hyper then no longer polls its body, so only the task
//! around it can end the call: that of the stream in HTTP/2, or of the connection in HTTP/1.1.

use std::cell::Cell;
use std::future::poll_fn;
use std::pin::pin;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::connection::STALL_TIMEOUT;
use super::connection_limit::ConnectionLimit;

/// A caller is slow once it has left a piece untaken for this long.
const SLOW: Duration = Duration::from_secs(1);

#[derive(Clone, Copy)]
pub enum Piece {
    /// Nothing waits for the caller, however long the webhook is silent.
    Taken,
    Offered,
    /// Offered, and the clock is running.
    Waiting,
}

tokio::task_local! {
    static LAST_PIECE: Cell<Piece>;
}

pub fn note(piece: Piece) {
    let _ = LAST_PIECE.try_with(|last| last.set(piece));
}

/// Runs `serving`, and drops it if its caller stalls for too long or must give way to others.
pub async fn unless_stalled(serving: impl Future, slow_receivers: &Arc<ConnectionLimit>) {
    let (mut serving, mut clock) = (pin!(serving), None);
    let watched = poll_fn(|cx| {
        if serving.as_mut().poll(cx).is_ready() {
            return Poll::Ready(());
        }
        match LAST_PIECE.with(Cell::get) {
            Piece::Taken => clock = None,
            Piece::Offered => {
                note(Piece::Waiting);
                clock = Some(Box::pin(runs_out(slow_receivers)));
            }
            Piece::Waiting => {}
        }
        clock
            .as_mut()
            .map_or(Poll::Pending, |clock| clock.as_mut().poll(cx))
    });
    LAST_PIECE.scope(Cell::new(Piece::Taken), watched).await;
}

async fn runs_out(slow_receivers: &Arc<ConnectionLimit>) {
    sleep(SLOW).await;
    let evicted = Arc::<Notify>::default();
    let _slot = slow_receivers.enter(Duration::ZERO, evicted.clone());
    let _ = timeout(STALL_TIMEOUT - SLOW, evicted.notified()).await;
}

/// Spawns each HTTP/2 stream so that it can be reset alone.
#[derive(Clone)]
pub struct StreamExecutor(pub Arc<ConnectionLimit>);

impl<F: Future + Send + 'static> hyper::rt::Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        let slow_receivers = self.0.clone();
        tokio::spawn(async move { unless_stalled(stream, &slow_receivers).await });
    }
}
