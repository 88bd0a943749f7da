//! Any text: on its way to a terminal or a shell, and as the apiserver reports it to `trace`.

use serde_json::{Value, json};

use super::assert_printable;
use crate::commands::trace::{OneTimePad, parse_object, value_from_error};
use crate::output::wrap::wrap_lines;
use crate::util::text::{lossy, printable, printable_json, shell_word};

const COMMAND: &str = "kubectl -n shop scale deployment/web --replicas 2";

pub fn text(data: &[u8]) {
    let text = lossy(data);
    assert_printable(&printable(&text));
    let json = printable_json(&json!(text).to_string()).into_owned();
    assert_printable(&json);
    assert_eq!(serde_json::from_str::<String>(&json).unwrap(), text);
    assert_eq!(shlex::split(&shell_word(&text)).unwrap(), [&*text]);

    wrapping(&text, 1 + data.len() % 100);
    text_in_a_cel_error(&text);
}

fn wrapping(text: &str, width: usize) {
    let visible = |text: &str| text.replace(char::is_whitespace, "");
    assert_eq!(visible(&wrap_lines(text, width)), visible(text));

    let line = printable(text);
    let fitted = wrap_lines(&format!("{line}: {COMMAND}"), width);
    assert!(fitted.ends_with(COMMAND), "{fitted}");
    let programs = ["webhook-tap ", "kubectl ", "helm ", "echo "];
    for line in fitted.lines().filter(|_| width >= 20) {
        let has_command = programs.iter().any(|program| line.contains(program));
        assert!(
            has_command || textwrap::core::display_width(line) <= width,
            "{fitted}"
        );
    }
}

fn text_in_a_cel_error(text: &str) {
    let refusal = format!(
        "pods \"a\" is forbidden: \
         expression 'a // 1' resulted in error: no such key: tap={text}"
    );
    assert_eq!(value_from_error(&refusal, "1"), Some(Ok(text)));
    let _ = value_from_error(text, "1");
    let _ = OneTimePad::random(1).decrypt(text);
    assert!(parse_object(text).as_ref().is_none_or(Value::is_object));

    let escaped: String = text
        .chars()
        .map(|c| match c {
            '"' | '\\' => format!("\\{c}"),
            ' '..='~' => c.into(),
            '\x07' => r"\a".into(),
            '\x0b' => r"\v".into(),
            ..='\x7f' => format!("\\x{:02x}", u32::from(c)),
            ..='\u{ffff}' => format!("\\u{:04x}", u32::from(c)),
            _ => format!("\\U{:08x}", u32::from(c)),
        })
        .collect();
    let read = parse_object(&format!(r#"[{{"metadata":{{"name":"{escaped}"}}}}]"#));
    assert_eq!(read, Some(json!({"metadata": {"name": text}})));
}
