//! A thread that works through a bounded queue, in batches.
//!
//! Whoever adds an item never waits for the work: what does not fit is dropped. Every item ends up
//! either reported as done or counted as lost, exactly once.

use std::collections::VecDeque;
use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use super::sync::lock;

/// How many items were dropped. The worker adds to it, and a metric reads it.
pub type LossCounter = Arc<AtomicU64>;

/// Something that can wait in a worker's queue.
pub trait QueueItem: Send + 'static {
    /// The memory that it holds while it waits. This is asked once.
    fn bytes(&self) -> usize;

    /// How many items it counts as, such as the number of lines in a buffer.
    fn count(&self) -> u64 {
        1
    }
}

/// An amount of queued items. As a limit, it is reached when either field is.
#[derive(Clone, Copy, Debug, Default)]
pub struct QueueSize {
    pub count: u64,
    pub bytes: usize,
}

impl QueueSize {
    fn reaches(self, limit: Self) -> bool {
        self.count >= limit.count || self.bytes >= limit.bytes
    }

    fn add(&mut self, other: Self) {
        self.count += other.count;
        self.bytes += other.bytes;
    }

    fn subtract(&mut self, other: Self) {
        self.count -= other.count;
        self.bytes -= other.bytes;
    }
}

/// How much a worker queues, and when it starts on a batch.
#[derive(Clone, Copy, Debug)]
pub struct WorkerOptions {
    pub thread_name: &'static str,
    /// A queue that has reached this takes no more. The push that fills it may go past it, so that
    /// no item is too large ever to be taken.
    pub capacity: QueueSize,
    /// A batch ends with the item that makes it reach this.
    pub batch: QueueSize,
    /// How long a batch may wait to fill up. While items keep coming the thread wakes by this
    /// timer, so that no push pays for the system call that wakes it.
    pub delay: Duration,
}

/// A handle to the queue. The thread runs until the process ends.
pub struct Worker<T>(Arc<WorkerState<T>>);

impl<T> Clone for Worker<T> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// What the handles and the thread share.
struct WorkerState<T> {
    options: WorkerOptions,
    queue: Mutex<Queue<T>>,
    /// Tells the thread that there may be a batch to take.
    batch_is_due: Condvar,
    /// Tells those who flush that nothing is left to do.
    became_idle: Condvar,
    /// The items of the current batch that are neither done nor lost yet.
    unfinished: AtomicU64,
    /// Whether a flush gave up on the current batch, and has counted it as lost.
    is_abandoned: AtomicBool,
    lost: LossCounter,
}

/// The items that wait, and what the thread is doing.
struct Queue<T> {
    items: VecDeque<(T, QueueSize)>,
    size: QueueSize,
    is_working: bool,
    /// Whether the thread sleeps with no timer, so that the next push must wake it.
    is_parked: bool,
    /// How many threads wait for the queue to empty. Meanwhile no batch waits to fill up.
    flushers: usize,
}

impl<T: QueueItem> Worker<T> {
    /// Starts the thread, which calls `handle` with each batch. Whatever `handle` has not reported
    /// as done when it returns or panics is counted as lost.
    pub fn start(
        options: WorkerOptions,
        lost: LossCounter,
        mut handle: impl FnMut(&mut Batch<'_, T>) + Send + 'static,
    ) -> io::Result<Self> {
        let state = Arc::new(WorkerState {
            options,
            queue: Mutex::new(Queue {
                items: VecDeque::new(),
                size: QueueSize::default(),
                is_working: false,
                is_parked: false,
                flushers: 0,
            }),
            batch_is_due: Condvar::new(),
            became_idle: Condvar::new(),
            unfinished: AtomicU64::new(0),
            is_abandoned: AtomicBool::new(false),
            lost,
        });
        let worker = Self(state.clone());
        let work = move || {
            let mut batch = Batch {
                items: VecDeque::new(),
                worker: &state,
            };
            loop {
                state.take_batch(&mut batch.items);
                // The panic hook has reported it, and the next batch may well go through.
                let _ = catch_unwind(AssertUnwindSafe(|| handle(&mut batch)));
                batch.items.clear();
                batch.lost(u64::MAX);
            }
        };
        let thread = std::thread::Builder::new().name(options.thread_name.into());
        thread.spawn(work)?;
        Ok(worker)
    }

    /// Queues an item, or counts it as lost if the queue is full. Returns whether it was queued.
    pub fn push(&self, item: T) -> bool {
        self.push_all([item])
    }

    /// Like [`Self::push`], for items that must all be queued or all be dropped.
    pub fn push_all(&self, items: impl IntoIterator<Item = T>) -> bool {
        let options = &self.0.options;
        let mut queue = lock(&self.0.queue);
        if queue.size.reaches(options.capacity) {
            drop(queue);
            self.count_lost(items.into_iter().map(|item| item.count()).sum());
            return false;
        }
        let had_full_batch = queue.size.reaches(options.batch);
        for item in items {
            let size = QueueSize {
                count: item.count(),
                bytes: item.bytes(),
            };
            queue.size.add(size);
            queue.items.push_back((item, size));
        }
        let fills_batch = !had_full_batch && queue.size.reaches(options.batch);
        if queue.is_parked || fills_batch {
            queue.is_parked = false;
            // On a shared core the thread may run at once, and would only wait for the lock.
            drop(queue);
            self.0.batch_is_due.notify_one();
        }
        true
    }

    /// Whether a whole batch is waiting to be handled.
    pub fn has_full_batch(&self) -> bool {
        lock(&self.0.queue).size.reaches(self.0.options.batch)
    }

    /// Counts items that were lost before they could be queued.
    pub fn count_lost(&self, count: u64) {
        self.0.lost.fetch_add(count, Relaxed);
    }

    /// Waits until all that is queued has been handled. What is left at the deadline is dropped,
    /// and counted as lost.
    pub fn flush(&self, deadline: Instant) {
        let mut queue = self.0.wait_until_idle(deadline);
        self.0.is_abandoned.store(true, Relaxed);
        self.count_lost(queue.size.count + self.0.unfinished.swap(0, Relaxed));
        queue.items.clear();
        queue.size = QueueSize::default();
    }

    /// Like [`Self::flush`], but what is left at the deadline stays queued.
    pub fn wait_until_idle(&self, deadline: Instant) {
        drop(self.0.wait_until_idle(deadline));
    }
}

impl<T> WorkerState<T> {
    /// Ends the last batch, waits until the next is due, and moves its items to `batch`.
    fn take_batch(&self, batch: &mut VecDeque<T>) {
        let mut queue = lock(&self.queue);
        queue.is_working = false;
        if queue.items.is_empty() {
            // The room that a backlog took is given back.
            let usual_length = self.options.batch.count.saturating_mul(2);
            queue.items.shrink_to(usual_length as usize);
            self.became_idle.notify_all();
        }
        let mut queue = self.wait_for_batch(queue);

        let mut size = QueueSize::default();
        while let Some((item, item_size)) = queue.items.pop_front() {
            batch.push_back(item);
            size.add(item_size);
            if size.reaches(self.options.batch) {
                break;
            }
        }
        queue.size.subtract(size);
        queue.is_working = true;
        self.unfinished.store(size.count, Relaxed);
        self.is_abandoned.store(false, Relaxed);
    }

    /// Waits until a batch is full, or has waited for the delay, or is wanted by a flush.
    fn wait_for_batch<'a>(&self, mut queue: MutexGuard<'a, Queue<T>>) -> MutexGuard<'a, Queue<T>> {
        let WorkerOptions { batch, delay, .. } = self.options;
        let may_fill_up = |queue: &mut Queue<T>| queue.flushers == 0 && !queue.size.reaches(batch);
        loop {
            let waited = self
                .batch_is_due
                .wait_timeout_while(queue, delay, may_fill_up);
            queue = waited.unwrap_or_else(PoisonError::into_inner).0;
            if !queue.items.is_empty() {
                return queue;
            }
            queue.is_parked = true;
            let woken = self.batch_is_due.wait_while(queue, |queue| queue.is_parked);
            queue = woken.unwrap_or_else(PoisonError::into_inner);
        }
    }

    fn wait_until_idle(&self, deadline: Instant) -> MutexGuard<'_, Queue<T>> {
        let mut queue = lock(&self.queue);
        queue.flushers += 1;
        self.batch_is_due.notify_one();
        let timeout = deadline.saturating_duration_since(Instant::now());
        let is_busy = |queue: &mut Queue<T>| queue.is_working || !queue.items.is_empty();
        let waited = self.became_idle.wait_timeout_while(queue, timeout, is_busy);
        let (mut queue, _) = waited.unwrap_or_else(PoisonError::into_inner);
        queue.flushers -= 1;
        queue
    }
}

/// The items that the thread is working on. It is an iterator over them, which ends early if a
/// flush gives up.
pub struct Batch<'a, T> {
    items: VecDeque<T>,
    worker: &'a WorkerState<T>,
}

impl<T> Batch<'_, T> {
    /// Reports that this many items have reached their destination.
    pub fn done(&self, count: u64) {
        self.finish(count);
    }

    /// Counts this many items as lost now, rather than at the end of the batch.
    pub fn lost(&self, count: u64) {
        self.worker.lost.fetch_add(self.finish(count), Relaxed);
    }

    /// Whether a flush has given up on this batch, and counted the rest of it as lost.
    pub fn is_abandoned(&self) -> bool {
        self.worker.is_abandoned.load(Relaxed)
    }

    /// Takes up to `count` items off the unfinished ones, and returns how many it took.
    fn finish(&self, count: u64) -> u64 {
        let subtract = |unfinished: u64| Some(unfinished.saturating_sub(count));
        let before = self
            .worker
            .unfinished
            .fetch_update(Relaxed, Relaxed, subtract);
        before.unwrap_or_default().min(count)
    }
}

impl<T> Iterator for Batch<'_, T> {
    type Item = T;

    fn next(&mut self) -> Option<T> {
        if self.is_abandoned() {
            return None;
        }
        self.items.pop_front()
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::{Receiver, channel};

    use super::*;

    const LONG: Duration = Duration::from_secs(600);

    /// An item of this many bytes.
    impl QueueItem for usize {
        fn bytes(&self) -> usize {
            *self
        }
    }

    fn options(capacity: (u64, usize), batch: (u64, usize), delay: Duration) -> WorkerOptions {
        let size = |(count, bytes)| QueueSize { count, bytes };
        WorkerOptions {
            thread_name: "test",
            capacity: size(capacity),
            batch: size(batch),
            delay,
        }
    }

    /// A worker that reports every item as done, and sends each batch to the receiver.
    fn start(options: WorkerOptions) -> (Worker<usize>, Receiver<Vec<usize>>, LossCounter) {
        let (sender, batches) = channel();
        let lost = LossCounter::default();
        let worker = Worker::start(options, lost.clone(), move |batch| {
            let items: Vec<usize> = batch.collect();
            batch.done(items.len() as u64);
            sender.send(items).unwrap();
        });
        (worker.unwrap(), batches, lost)
    }

    #[test]
    fn a_batch_ends_with_the_item_that_fills_it_and_a_flush_sends_the_rest() {
        let (worker, batches, lost) = start(options((100, 1000), (3, 10), LONG));
        worker.push_all([1, 2, 3, 5, 5, 40, 1]);
        for expected in [vec![1, 2, 3], vec![5, 5], vec![40]] {
            assert_eq!(batches.recv().unwrap(), expected);
        }
        worker.flush(Instant::now() + LONG);
        assert_eq!(batches.try_recv(), Ok(vec![1]));
        assert_eq!(lost.load(Relaxed), 0);
    }

    #[test]
    fn a_batch_that_does_not_fill_up_goes_after_the_delay() {
        let (worker, batches, _) = start(options((100, 100), (100, 100), Duration::from_millis(1)));
        for item in 0..20 {
            worker.push(item);
            assert_eq!(batches.recv().unwrap(), [item]);
        }
    }

    #[test]
    fn a_full_queue_drops_and_counts_until_it_has_room_again() {
        for capacity in [(2, 100), (100, 10)] {
            let (worker, batches, lost) = start(options(capacity, (1000, 1000), LONG));
            assert!(worker.push(5) && worker.push(6));
            assert!(!worker.push_all([1, 1, 1]));
            worker.flush(Instant::now() + LONG);
            assert_eq!(batches.try_recv(), Ok(vec![5, 6]));
            assert!(worker.push(7));
            assert_eq!(lost.load(Relaxed), 3);
        }
    }

    #[test]
    fn a_panic_costs_the_rest_of_its_batch_and_no_more() {
        let lost = LossCounter::default();
        let handle = |batch: &mut Batch<'_, usize>| {
            while let Some(item) = batch.next() {
                assert_ne!(item, 0, "this panic is planted");
                batch.done(1);
            }
        };
        let options = options((100, 100), (3, 100), LONG);
        let worker = Worker::start(options, lost.clone(), handle).unwrap();
        worker.push_all([1, 0, 1, 1, 1]);
        worker.flush(Instant::now() + LONG);
        assert_eq!(lost.load(Relaxed), 2);
    }

    #[test]
    fn what_a_flush_gives_up_on_is_counted_once_and_not_handled_later() {
        let (begin, begun) = channel();
        let (release, released) = channel::<()>();
        let handle = move |batch: &mut Batch<'_, usize>| {
            while let Some(item) = batch.next() {
                begin.send(item).unwrap();
                let _ = released.recv();
                batch.lost(1);
            }
        };
        let lost = LossCounter::default();
        let options = options((100, 100), (2, 100), LONG);
        let worker = Worker::start(options, lost.clone(), handle).unwrap();
        worker.push_all([1, 2, 3]);
        assert_eq!(begun.recv(), Ok(1));

        worker.wait_until_idle(Instant::now());
        assert_eq!(lost.load(Relaxed), 0);
        worker.flush(Instant::now());
        assert_eq!(lost.load(Relaxed), 3);

        drop(release);
        worker.flush(Instant::now() + LONG);
        assert_eq!(lost.load(Relaxed), 3);
        assert!(begun.try_recv().is_err());
    }
}
