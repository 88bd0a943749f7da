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
/// The rows that one expression can encrypt within CEL's cost limit.
const PAGE_ROWS: usize = 1000;
/// The expressions that fit the cost limit of one webhook's conditions. Each has a page of the pad.
pub const PAGES: usize = 2;
/// The annotation that carries the first page, where `managedFields` does not arrive.
pub const PAD_ANNOTATION: &str = "webhook-tap/pad";
/// What is allowed for defaults, and for the way in which CEL prints an object.
const SPARE_BYTES: usize = 2048;

/// How the text of a page starts. In `managedFields` it passes for the name of a field.
pub fn page_prefix(page: usize) -> String {
    format!("f:webhook-tap-pad-{page}")
}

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
        let most = PAGES * PAGE_ROWS;
        let wanted = rows.saturating_add(rows / 8).min(most);
        self.rows.set(self.rows.get().max(wanted));
        rows <= most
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

    /// The text of each page: its prefix and its rows, joined by `_`. A row is the index of its
    /// first block, since CEL's loops have no index, and then its numbers, joined by dots.
    pub fn pages(&self) -> Vec<String> {
        let mut pages: Vec<String> = Vec::new();
        for (index, row) in self.0.chunks(ROW_BLOCKS).enumerate() {
            let page = index / PAGE_ROWS;
            if page == pages.len() {
                pages.push(page_prefix(page));
            }
            let numbers: String = row.iter().map(|number| format!(".{number}")).collect();
            pages[page] += &format!("_{}{numbers}", index * ROW_BLOCKS);
        }
        pages
    }

    /// The entry of `managedFields` that carries the pad. Every kind has that field, it has no
    /// limit of its own on size, and webhooks seldom look at it.
    pub fn managed_fields_entry(&self, api_version: &str) -> Value {
        let fields = self.pages().into_iter().map(|page| (page, json!({})));
        json!({
            "manager": "webhook-tap-pad",
            "operation": "Update",
            "apiVersion": api_version,
            "fieldsType": "FieldsV1",
            "fieldsV1": fields.collect::<Value>(),
        })
    }

    /// The text in the reports of the pages. A report is the number of rows in the whole text, and
    /// then the page's blocks, joined by dots. It is empty without a pad, and other text may follow.
    pub fn decrypt(&self, reports: &[&str]) -> Result<String, DecryptionError> {
        let mut rows = None;
        let mut blocks = Vec::new();
        for report in reports {
            let mut pieces = report.split(|c: char| c != '.' && !c.is_ascii_digit());
            let numbers = pieces.next().unwrap_or_default().split('.');
            let mut numbers = numbers.map_while(|number| number.parse::<u64>().ok());
            rows = rows.or(numbers.next());
            blocks.extend(numbers);
        }
        let rows = rows.ok_or(DecryptionError::NoPad)? as usize;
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

    /// The report that the apiserver would make of a text, if one page could hold it.
    #[cfg(any(test, fuzzing))]
    pub fn encrypt(&self, text: &str) -> String {
        let rows = text.len() / ROW_BYTES + 1;
        let filled = text.bytes().chain([b' '; ROW_BYTES]).take(rows * ROW_BYTES);
        let hex: String = filled.map(|byte| format!("{byte:02x}")).collect();
        let mut report = rows.to_string();
        for (at, number) in (0..hex.len()).step_by(BLOCK_DIGITS).zip(&self.0) {
            let plain = u64::from_str_radix(&hex[at..at + BLOCK_DIGITS], 16).unwrap();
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
        let read = pad.decrypt(&[&format!("{report}, expression 'x' 1.2"), "]"]);
        assert_eq!(read.unwrap().trim_end(), text);
        let other = OneTimePad::random(3);
        assert_eq!(other.decrypt(&[&report]), Err(DecryptionError::Malformed));
    }

    #[test]
    fn a_report_says_that_the_pad_was_lost_or_how_long_it_must_be() {
        let pad = OneTimePad::random(1);
        assert_eq!(pad.decrypt(&[", x", "]"]), Err(DecryptionError::NoPad));
        let report = pad.encrypt(&"x".repeat(4 * ROW_BYTES));
        assert_eq!(pad.decrypt(&[&report]), Err(DecryptionError::TooShort(5)));
    }

    #[test]
    fn a_long_pad_goes_on_in_a_second_page_and_no_further() {
        let needs = PadNeeds::for_objects([&Value::Null; 2]);
        assert_eq!(needs.new_pad().pages().len(), 1);
        assert!(needs.grow_to(PAGE_ROWS + 1));
        assert!(!needs.grow_to(PAGES * PAGE_ROWS + 1));
        let pages = needs.new_pad().pages();
        let start = format!("{}_{}.", page_prefix(1), PAGE_ROWS * ROW_BLOCKS);
        assert!(pages.len() == PAGES && pages[1].starts_with(&start));
    }
}
