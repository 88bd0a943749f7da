//! What `scripts/fuzz` feeds, and what must hold of each parser for any input. No release has this
//! module.

#![allow(
    clippy::unwrap_used,
    reason = "a panic is how a fuzz target reports a fault"
)]

mod cel;
mod credentials;
mod files;
mod logs;
mod manifests;
mod metrics;
mod objects;
mod protocols;
mod redaction;
mod reviews;
mod settings;
mod text;

/// A function that takes any input, and panics if something does not hold for it.
pub type FuzzTarget = fn(&[u8]);

/// Where an input of credentials says `$`, it holds this.
const SECRET: &str = "Zq8LmT0pX";

/// The targets by name. Each has a folder of its name in `tests/samples/fuzz`.
const TARGETS: [(&str, FuzzTarget); 18] = [
    ("answer", reviews::answer),
    ("cel", cel::cel),
    ("certificates", protocols::certificates),
    ("credentials", credentials::credentials),
    ("drill", manifests::drill),
    ("explain", explain),
    ("files", files::files),
    ("http", protocols::http),
    ("inject", manifests::inject),
    ("kuberc", credentials::kuberc),
    ("logs", logs::logs),
    ("metrics", metrics::metrics),
    ("objects", objects::objects),
    ("patch", reviews::patch),
    ("redaction", redaction::redaction),
    ("review", reviews::review),
    ("settings", settings::settings),
    ("text", text::text),
];

/// The target of this name.
pub fn target(name: &str) -> FuzzTarget {
    let found = TARGETS.iter().find(|(known, _)| *known == name);
    found
        .unwrap_or_else(|| panic!("there is no target {name}"))
        .1
}

fn explain(data: &[u8]) {
    let text = crate::util::text::decode(data);
    let Ok(result) = crate::commands::explain::run(&text) else {
        return;
    };
    for diagnosis in result.errors {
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

/// The JSON values that the input starts with.
fn values(data: &[u8]) -> impl Iterator<Item = serde_json::Value> {
    let stream = serde_json::Deserializer::from_slice(data).into_iter();
    stream.map_while(Result::ok)
}

#[track_caller]
fn assert_printable(lines: &str) {
    let steers = |c| c != '\n' && crate::util::text::steers_terminal(c);
    assert!(!lines.contains(steers), "{lines:?}");
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Each folder holds the inputs that fuzzing starts from, and those with which it once found a
    /// fault.
    #[test]
    fn every_seed_and_finding_passes() {
        for (name, _) in TARGETS {
            let folder = format!("{}/tests/samples/fuzz/{name}", env!("CARGO_MANIFEST_DIR"));
            let paths: Vec<_> = std::fs::read_dir(folder)
                .unwrap()
                .map(|entry| entry.unwrap().path())
                .collect();
            assert!(!paths.is_empty(), "{name}");
            for path in paths {
                println!("{}", path.display());
                target(name)(&std::fs::read(path).unwrap());
            }
        }
    }
}
