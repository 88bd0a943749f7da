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

use super::eviction::EvictionQueue;
use super::timeouts::{SLOW, STALL};

/// Whether the caller has taken the last piece of its answer.
#[derive(Clone, Copy)]
pub enum PieceState {
    /// Nothing waits for the caller, however long the webhook is silent.
    Taken,
    /// It was handed to hyper since the task last looked.
    Offered,
    /// It is still not taken, and the timer is running.
    Waiting,
}

tokio::task_local! {
    /// How the answer's body tells the task around it what it last did.
    static LAST_PIECE: Cell<PieceState>;
}

/// Tells the task that serves this answer. Outside such a task it does nothing.
pub fn set_piece_state(piece: PieceState) {
    let _ = LAST_PIECE.try_with(|last| last.set(piece));
}

/// Runs `serving`, and drops it if its caller stalls for too long or must give way to others.
pub async fn unless_stalled(serving: impl Future, slow_receivers: &Arc<EvictionQueue>) {
    let (mut serving, mut timer) = (pin!(serving), None);
    let watched = poll_fn(|cx| {
        if serving.as_mut().poll(cx).is_ready() {
            return Poll::Ready(());
        }
        match LAST_PIECE.with(Cell::get) {
            PieceState::Taken => timer = None,
            PieceState::Offered => {
                set_piece_state(PieceState::Waiting);
                timer = Some(Box::pin(stall_timeout(slow_receivers)));
            }
            PieceState::Waiting => {}
        }
        timer
            .as_mut()
            .map_or(Poll::Pending, |timer| timer.as_mut().poll(cx))
    });
    LAST_PIECE
        .scope(Cell::new(PieceState::Taken), watched)
        .await;
}

/// Ends when a piece has waited for too long, or its caller is evicted.
async fn stall_timeout(slow_receivers: &Arc<EvictionQueue>) {
    sleep(SLOW).await;
    let evicted = Arc::<Notify>::default();
    let _slot = slow_receivers.add(Duration::ZERO, evicted.clone());
    let _ = timeout(STALL - SLOW, evicted.notified()).await;
}

/// The executor for HTTP/2 streams, which gives each a timer so that it can be reset alone.
#[derive(Clone)]
pub struct StreamExecutor(pub Arc<EvictionQueue>);

impl<F: Future + Send + 'static> hyper::rt::Executor<F> for StreamExecutor {
    fn execute(&self, stream: F) {
        let slow_receivers = self.0.clone();
        tokio::spawn(async move { unless_stalled(stream, &slow_receivers).await });
    }
}
