//! The one-time pad under which the apiserver reports an object.
//!
//! The apiserver logs each report, together with the expression that made it and the request's URL.
//! So the pad travels in the request's body, and each dry run has a new one. The text is written
//! in hex and cut into blocks, and a random number of the pad is added to each block.

use std::cell::Cell;

use serde_json::{Value, json};

/// The hex digits in a block. CEL can read hex only as a double, which holds 52 bits exactly.
pub const BLOCK_DIGITS: usize = 13;
/// The number of different blocks.
pub const BLOCK_VALUES: u64 = 1 << (4 * BLOCK_DIGITS);
/// The blocks that one turn of the expression's loop encrypts. A turn has a cost of its own.
pub const ROW_BLOCKS: usize = 16;
/// The bytes of text that one row covers.
pub const ROW_BYTES: usize = ROW_BLOCKS * BLOCK_DIGITS / 2;
/// A bound on the rows that CEL's cost limit lets an expression encrypt. Two expressions cannot
/// share the work, since each would print a map's keys in another order.
const MOST_ROWS: usize = 1500;
/// How the pad's text starts. In `managedFields` it passes for the name of a field.
pub const PAD_PREFIX: &str = "f:webhook-tap-pad";
/// The annotation that carries the pad, where `managedFields` does not arrive.
pub const PAD_ANNOTATION: &str = "webhook-tap/pad";
/// What is allowed for defaults, and for the way in which CEL prints an object.
const SPARE_BYTES: usize = 2048;

/// What the dry runs of one request have shown about the pad that the next one needs.
pub struct PadNeeds {
    rows: Cell<usize>,
    /// Whether a webhook drops `managedFields`. An annotation is the second choice, since webhooks
    /// look at annotations and replace them.
    pub in_annotation: Cell<bool>,
}

impl PadNeeds {
    /// The guess for an object that passes through these states.
    pub fn for_objects(objects: [&Value; 2]) -> Self {
        let [first, last] = objects.map(|object| object.to_string().len());
        let needs = Self {
            rows: Cell::new(0),
            in_annotation: Cell::new(false),
        };
        needs.grow_to((first.max(last) + SPARE_BYTES) / ROW_BYTES);
        needs
    }

    /// Makes room for this many rows and a few more. Returns false if no pad can be that long.
    pub fn grow_to(&self, rows: usize) -> bool {
        let wanted = rows.saturating_add(rows / 8).min(MOST_ROWS);
        self.rows.set(self.rows.get().max(wanted));
        rows <= MOST_ROWS
    }

    pub fn new_pad(&self) -> OneTimePad {
        OneTimePad::random(self.rows.get())
    }
}

/// Random numbers below `BLOCK_VALUES`, one for each block of one report.
pub struct OneTimePad(Vec<u64>);

/// Why a report gave no text.
#[derive(Debug, PartialEq)]
pub enum DecryptionError {
    /// The pad did not reach the reporter.
    NoPad,
    /// The text has this many rows, which is more than were reported.
    TooShort(usize),
    Malformed,
}

impl OneTimePad {
    pub fn random(rows: usize) -> Self {
        let mut bytes = vec![0; rows * ROW_BLOCKS * size_of::<u64>()];
        aws_lc_rs::rand::fill(&mut bytes).expect("the system gives random bytes");
        let number = |bytes: &[u8; 8]| u64::from_le_bytes(*bytes) % BLOCK_VALUES;
        Self(bytes.as_chunks().0.iter().map(number).collect())
    }

    /// Its prefix and its rows, joined by `_`. A row is the index of its first block, since CEL's
    /// loops have no index, and then its numbers, joined by dots.
    pub fn text(&self) -> String {
        let mut text = PAD_PREFIX.to_owned();
        for (index, row) in self.0.chunks(ROW_BLOCKS).enumerate() {
            let numbers: String = row.iter().map(|number| format!(".{number}")).collect();
            text += &format!("_{}{numbers}", index * ROW_BLOCKS);
        }
        text
    }

    /// The entry of `managedFields` that carries the pad. Every kind has that field, it has no
    /// limit of its own on size, and webhooks seldom look at it.
    pub fn managed_fields_entry(&self, api_version: &str) -> Value {
        json!({
            "manager": "webhook-tap-pad",
            "operation": "Update",
            "apiVersion": api_version,
            "fieldsType": "FieldsV1",
            "fieldsV1": {self.text(): {}},
        })
    }

    /// The text in a report. A report is the number of rows in the whole text, and then the blocks
    /// that the pad covered, joined by dots. It is empty without a pad.
    pub fn decrypt(&self, report: &str) -> Result<String, DecryptionError> {
        let mut numbers = report
            .split('.')
            .map_while(|number| number.parse::<u64>().ok());
        let rows = numbers.next().ok_or(DecryptionError::NoPad)? as usize;
        let blocks: Vec<_> = numbers.collect();
        if blocks.len() / ROW_BLOCKS < rows {
            return Err(DecryptionError::TooShort(rows));
        }
        let mut hex = String::new();
        for (block, number) in blocks.iter().zip(&self.0) {
            let plain = block.wrapping_sub(*number) % BLOCK_VALUES;
            hex += &format!("{plain:0BLOCK_DIGITS$x}");
        }
        let byte = |at: usize| u8::from_str_radix(hex.get(at..at + 2)?, 16).ok();
        let bytes: Option<Vec<u8>> = (0..hex.len()).step_by(2).map(byte).collect();
        let text = bytes.and_then(|bytes| String::from_utf8(bytes).ok());
        text.ok_or(DecryptionError::Malformed)
    }

    /// The report that the apiserver would make of a text.
    #[cfg(any(test, fuzzing))]
    pub fn encrypt(&self, text: &str) -> String {
        let rows = text.len() / ROW_BYTES + 1;
        let filled = text.bytes().chain([b' '; ROW_BYTES]).take(rows * ROW_BYTES);
        let hex: String = filled.map(|byte| format!("{byte:02x}")).collect();
        let mut report = rows.to_string();
        for (at, number) in (0..hex.len()).step_by(BLOCK_DIGITS).zip(&self.0) {
            let plain = u64::from_str_radix(&hex[at..at + BLOCK_DIGITS], 16)
                .expect("it was written as hex");
            report += &format!(".{}", (plain + number) % BLOCK_VALUES);
        }
        report
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_own_pad_reads_a_report() {
        let (pad, text) = (OneTimePad::random(3), "é😀 hunter2".repeat(10));
        let report = pad.encrypt(&text);
        let read = pad.decrypt(&report);
        assert_eq!(read.unwrap().trim_end(), text);
        let other = OneTimePad::random(3);
        assert_eq!(other.decrypt(&report), Err(DecryptionError::Malformed));
    }

    #[test]
    fn a_report_says_that_the_pad_was_lost_or_how_long_it_must_be() {
        let pad = OneTimePad::random(1);
        assert_eq!(pad.decrypt(""), Err(DecryptionError::NoPad));
        let report = pad.encrypt(&"x".repeat(4 * ROW_BYTES));
        assert_eq!(pad.decrypt(&report), Err(DecryptionError::TooShort(5)));
    }

    #[test]
    fn a_pad_grows_up_to_a_limit() {
        let needs = PadNeeds::for_objects([&Value::Null; 2]);
        let rows = || needs.new_pad().text().matches('_').count();
        assert!(rows() < 100 && needs.grow_to(100) && rows() >= 100);
        assert!(!needs.grow_to(MOST_ROWS + 1));
        assert_eq!(rows(), MOST_ROWS);
    }
}
