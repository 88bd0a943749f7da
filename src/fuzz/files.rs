//! What is kept and read again: captures, reviews, baselines, undo records, and the binary to
//! upload.

use std::path::Path;
use std::sync::LazyLock;

use jiff::Timestamp;
use k8s_openapi::api::admissionregistration::v1::ValidatingWebhookConfiguration;
use serde_json::{Value, json};

use super::assert_printable;
use crate::capture::CaptureReader;
use crate::commands::bench::{Baseline, BaselineVerdict, BenchResult, LoadPath, text};
use crate::load::ReviewInputs;
use crate::pods::upload::ElfLayout;
use crate::session::undo_record::{UndoPlan, UndoRecord};
use crate::util::json::{Fields, typed};

pub fn files(data: &[u8]) {
    if let Ok(layout) = ElfLayout::of(data) {
        // The upload is cut there.
        assert!(layout.loaded_length <= data.len() as u64);
    }
    if let Ok(undo) = serde_json::from_slice::<UndoPlan>(data) {
        undo_record(&undo);
    }
    let path = std::env::temp_dir().join(format!("webhook-tap-fuzz-{}", std::process::id()));
    std::fs::write(&path, data).unwrap();
    capture(&path);
    reviews(&path);
    baseline(&path, data);
    std::fs::remove_file(path).unwrap();
}

/// `replay` comes back to each call by its bookmark.
fn capture(path: &Path) {
    let Ok(Some(mut reader)) = CaptureReader::open(path) else {
        return;
    };
    while let Ok(Some((call, bookmark))) = reader.next_with_bookmark() {
        let again = reader.call_at(&bookmark).expect("the file has not changed");
        assert_eq!(json!(again), json!(call));
    }
}

fn reviews(path: &Path) {
    if let Ok(inputs) = ReviewInputs::read(&[path.into()]) {
        let inputs = inputs.in_namespace(Some("default".into()));
        for review in inputs.reviews("v1") {
            // Null stands for one that is too deep, which is refused later.
            assert!(
                review.is_null() || review["request"].is_object(),
                "{review}"
            );
        }
    }
}

/// The pod of `--in-cluster` reports in this form too.
fn baseline(path: &Path, data: &[u8]) {
    let (Ok(baseline), Ok(results)) = (
        Baseline::read(path),
        serde_json::from_slice::<BenchResult>(data),
    ) else {
        return;
    };
    let rate = results.sweep.is_empty().then_some(results.overall.rate);
    if baseline
        .check(rate, results.route.unwrap_or(LoadPath::Direct))
        .is_ok()
    {
        let comparison = baseline.compare(&results, 10.0);
        // The latencies may contradict each other, but no run fails more than itself.
        let failed = comparison
            .figures
            .iter()
            .find(|figure| figure.name == "failed");
        assert!(failed.is_none_or(|figure| figure.result != BaselineVerdict::Regressed));
    }
    text::caveats(&results);
    // A comparison is made here, and never read.
    assert_printable(&text::text(&BenchResult {
        baseline: None,
        ..results
    }));
}

/// Anyone who may edit the record can put anything in it.
fn undo_record(undo: &UndoPlan) {
    static OBJECTS: LazyLock<Vec<Value>> = LazyLock::new(|| {
        let lists = [
            &include_bytes!("../../tests/samples/formats/undo-v1.json")[..],
            include_bytes!("../../tests/samples/formats/undo-v2.json"),
            include_bytes!("../../tests/samples/formats/undo-v3.json"),
        ];
        let lists = lists.into_iter().flat_map(super::values);
        lists
            .flat_map(|list| list.list("/items").to_vec())
            .collect()
    });
    let record: ValidatingWebhookConfiguration =
        typed(&undo.record(Timestamp::UNIX_EPOCH, Timestamp::UNIX_EPOCH));
    let entry = UndoRecord::read(&record)
        .expect("it is a record")
        .expect("it can be read");
    assert_eq!(entry.undo.changes.len(), undo.changes.len());
    assert_eq!(entry.undo.record_name(), undo.record_name());

    for change in &undo.changes {
        let command = change.undo_by_hand();
        let words = shlex::split(&command).expect("a shell can read it");
        assert_eq!(words[..2], ["kubectl", "patch"]);
        assert_eq!(words[3], change.target().name);
        assert!(serde_json::from_str::<Value>(&words[words.len() - 1]).is_ok());

        for object in OBJECTS.iter() {
            // The command, its janitors and `detach` may all undo it.
            let mut undone = object.clone();
            change.undo(&mut undone);
            let mut again = undone.clone();
            change.undo(&mut again);
            assert_eq!(again, undone, "{change:?}");
            // Only this field is written back.
            let field = change.target().field;
            if let Some(part) = undone.pointer_mut(field) {
                part.clone_from(object.at(field));
            }
            assert_eq!(undone, *object, "{change:?}");
        }
    }
}
