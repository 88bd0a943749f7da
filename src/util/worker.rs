//! A thread that works through a bounded queue.
