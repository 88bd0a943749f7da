//! What `scripts/fuzz` feeds, and what must hold of each parser for any input. No release has this module.

mod manifests;
mod protocols;
mod redaction;
mod reviews;

pub use manifests::inject;
pub use protocols::{certificates, http};
pub use redaction::redaction;
pub use reviews::{answer, patch, review};

pub fn explain(data: &[u8]) {
    for diagnosis in crate::explain::diagnose(&crate::util::text::decode(data)) {
        assert!(diagnosis.count > 0);
        // People paste this into a shell.
        assert!(
            !diagnosis.next.contains(crate::util::text::steers_terminal),
            "{:?}",
            diagnosis.next
        );
    }
}

/// Cuts the input as a network might, and always the same way for the same input.
fn pieces(data: &[u8]) -> impl Iterator<Item = &[u8]> {
    data.chunks(1 + data.len() % 13)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each folder holds the inputs that fuzzing starts from, and those with which it once found a fault.
    #[test]
    fn every_seed_and_finding_passes() {
        let targets = [
            ("answer", answer as fn(&[u8])),
            ("certificates", certificates),
            ("explain", explain),
            ("http", http),
            ("inject", inject),
            ("patch", patch),
            ("redaction", redaction),
            ("review", review),
        ];
        for (name, target) in targets {
            let folder = format!("{}/tests/samples/fuzz/{name}", env!("CARGO_MANIFEST_DIR"));
            let paths: Vec<_> = std::fs::read_dir(folder)
                .unwrap()
                .map(|entry| entry.unwrap().path())
                .collect();
            assert!(!paths.is_empty(), "{name}");
            for path in paths {
                println!("{}", path.display());
                target(&std::fs::read(path).unwrap());
            }
        }
    }
}
