//! The janitor's transitions, as tables.

use std::time::{Duration, Instant};

use jiff::Timestamp;

use super::pipe::CommandStatus;
use super::state::RestoreReason::{
    Abandoned, CommandSilent, Expired, RecordDeleted, RestoreUnfinished,
};
use super::state::{JanitorObservation, JanitorState, RecordRead, RestoreReason};
use crate::session::undo_record::SessionState::{Ending, Restored, Switched};
use crate::session::undo_record::{
    HEARTBEAT_ANNOTATION, SessionKind, SessionState, UndoPlan, UndoRecord,
};

/// A [`JanitorState`] without its record.
#[derive(Debug, PartialEq)]
enum Next {
    AwaitingRecord,
    Watching,
    Restoring(RestoreReason),
    Done,
}

/// Changes what a janitor pod sees, which is otherwise a quick read and no other news.
type Edit = fn(&mut JanitorObservation);

const NO_NEWS: Edit = |_| {};
const OVERDUE: Edit = |seen| seen.now += Duration::from_secs(2);
const SLOW: Edit = |seen| seen.read_took = Duration::from_secs(3);
const POD_STOPPING: Edit = |seen| seen.abandoned_for = Some(Duration::ZERO);
const PIPE_ALIVE: Edit = |seen| seen.command = Some(CommandStatus::HeardAt(seen.at));
const FINISHED: Edit = |seen| seen.command = Some(CommandStatus::Finished);
const EXITED: Edit = |seen| {
    seen.command = Some(CommandStatus::Exited);
    seen.abandoned_for = Some(Duration::ZERO);
};
const EXITED_LONG_AGO: Edit = |seen| {
    seen.command = Some(CommandStatus::Exited);
    seen.abandoned_for = Some(Duration::from_secs(37));
};

fn record(state: SessionState) -> UndoRecord {
    UndoRecord::for_test(UndoPlan::new(SessionKind::Attach, "1", "admin"), state)
}

fn found(state: SessionState) -> RecordRead {
    RecordRead::Found(record(state).into())
}

/// The state after these reads, each at its number of seconds from the start.
fn after(reads: Vec<(u64, RecordRead, Edit)>) -> Next {
    let start = Instant::now();
    let mut state = JanitorState::AwaitingRecord;
    for (seconds, read, edit) in reads {
        let mut seen = JanitorObservation {
            read,
            read_took: Duration::ZERO,
            command: None,
            abandoned_for: None,
            at: start + Duration::from_secs(seconds),
            now: Timestamp::UNIX_EPOCH,
        };
        edit(&mut seen);
        let earlier = match state {
            JanitorState::AwaitingRecord => None,
            JanitorState::Watching(watched) => Some(watched),
            other => panic!("no read follows {other:?}"),
        };
        state = JanitorState::after_read(earlier, &seen);
    }
    match state {
        JanitorState::AwaitingRecord => Next::AwaitingRecord,
        JanitorState::Watching(_) => Next::Watching,
        JanitorState::Restoring(_, reason) => Next::Restoring(reason),
        JanitorState::Done => Next::Done,
        other => panic!("{other:?} follows no read"),
    }
}

#[test]
fn it_restores_only_when_nobody_else_will() {
    let cases = [
        (Switched, 6, NO_NEWS, Next::Watching),
        (Switched, 8, NO_NEWS, Next::Restoring(CommandSilent)),
        (Switched, 8, PIPE_ALIVE, Next::Watching),
        (Switched, 8, SLOW, Next::Watching),
        (Switched, 0, OVERDUE, Next::Restoring(Expired)),
        (Switched, 0, EXITED, Next::Restoring(Abandoned)),
        (Switched, 0, POD_STOPPING, Next::Restoring(Abandoned)),
        (Switched, 60, FINISHED, Next::Done),
        (Ending, 0, OVERDUE, Next::Watching),
        (Ending, 6, NO_NEWS, Next::Restoring(RestoreUnfinished)),
        (Restored, 6, OVERDUE, Next::Watching),
        (Restored, 0, EXITED, Next::Restoring(Abandoned)),
        (Restored, 0, POD_STOPPING, Next::Done),
    ];
    for (row, (state, seconds, edit, expected)) in cases.into_iter().enumerate() {
        let reads = vec![(0, found(state), NO_NEWS), (seconds, found(state), edit)];
        assert_eq!(after(reads), expected, "row {row}");
    }
}

#[test]
fn a_record_that_cannot_be_read_is_undone_from_memory() {
    let cases = [
        (
            RecordRead::NotFound,
            NO_NEWS,
            Next::Restoring(RecordDeleted),
        ),
        (RecordRead::Failed, NO_NEWS, Next::Watching),
        (RecordRead::Failed, OVERDUE, Next::Restoring(Expired)),
        (RecordRead::Forbidden, EXITED, Next::Restoring(Abandoned)),
        (RecordRead::Forbidden, POD_STOPPING, Next::Done),
    ];
    for (row, (read, edit, expected)) in cases.into_iter().enumerate() {
        let reads = vec![(0, found(Switched), NO_NEWS), (60, read, edit)];
        assert_eq!(after(reads), expected, "row {row}");
    }
}

#[test]
fn it_waits_for_a_record_for_as_long_as_one_can_arrive() {
    let first = |read, edit| after(vec![(0, read, edit)]);
    assert_eq!(
        first(RecordRead::NotFound, PIPE_ALIVE),
        Next::AwaitingRecord
    );
    assert_eq!(first(RecordRead::NotFound, EXITED), Next::AwaitingRecord);
    assert_eq!(
        first(RecordRead::Failed, EXITED_LONG_AGO),
        Next::AwaitingRecord
    );
    assert_eq!(first(RecordRead::NotFound, EXITED_LONG_AGO), Next::Done);
}

#[test]
fn silence_counts_from_the_last_heartbeat_or_outage_and_pods_are_given_longer() {
    let with_heartbeat = |heartbeat: &str| {
        let mut record = record(Switched);
        record.undo.proxies.push("a pod".into());
        record.metadata.annotations =
            Some([(HEARTBEAT_ANNOTATION.into(), heartbeat.into())].into());
        RecordRead::Found(record.into())
    };
    for (last_read, expected) in [(25, Next::Watching), (26, Next::Restoring(CommandSilent))] {
        for (at_ten_seconds, heartbeat) in [(with_heartbeat("b"), "b"), (RecordRead::Failed, "a")] {
            let reads = vec![
                (0, with_heartbeat("a"), NO_NEWS),
                (10, at_ten_seconds, NO_NEWS),
                (last_read, with_heartbeat(heartbeat), NO_NEWS),
            ];
            assert_eq!(
                after(reads),
                expected,
                "{last_read} s, heartbeat {heartbeat}"
            );
        }
    }
}

#[test]
fn the_ttl_does_not_depend_on_the_janitors_wall_clock() {
    let with_five_seconds_left = || {
        let mut record = record(Switched);
        record.expires = "2000-01-01T00:00:05Z".parse().unwrap();
        let heartbeat = (HEARTBEAT_ANNOTATION.into(), "2000-01-01T00:00:00Z".into());
        record.metadata.annotations = Some([heartbeat].into());
        RecordRead::Found(record.into())
    };
    let years_ahead: Edit = |seen| seen.now = Timestamp::now();
    for clock in [NO_NEWS, years_ahead] {
        for (seconds, expected) in [(5, Next::Watching), (7, Next::Restoring(Expired))] {
            let reads = [0, seconds].map(|at| (at, with_five_seconds_left(), clock));
            assert_eq!(after(reads.into()), expected, "after {seconds} s");
        }
    }
}

#[test]
fn only_the_process_of_a_session_with_copies_stays_on_after_a_restore() {
    let mut with_copy = record(Restored);
    with_copy.undo.copies.push("a configuration".into());
    let stays = |record, is_pod| {
        !matches!(
            JanitorState::after_restore(record, is_pod),
            JanitorState::Done
        )
    };
    assert!(stays(with_copy.clone(), false));
    assert!(!stays(with_copy, true));
    assert!(!stays(record(Restored), false));
}
