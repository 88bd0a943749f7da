//! Patches for a ConfigMap with `data.key`, two finalizers and no annotations.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;

use super::Behaviour;

const INVALID: &str = "invalid_patch";
const FAILS: &str = "patch_does_not_apply";
const ADD: &str = r#"[{"op":"add","path":"/data/added","value":"yes"}]"#;

/// In `members`, `$PATCH` is the base64 of `patch`.
fn fields(id: &str, word: &'static str, members: &str, patch: &str) -> Behaviour {
    Behaviour::response(
        id,
        word,
        &members.replace("$PATCH", &BASE64_STANDARD.encode(patch)),
    )
    .mutating()
}

fn patch(id: &str, word: &'static str, patch: &str) -> Behaviour {
    fields(
        id,
        word,
        r#""allowed":true,"patchType":"JSONPatch","patch":"$PATCH""#,
        patch,
    )
}

fn step(id: &str, word: &'static str, op: &str, path: &str, rest: &str) -> Behaviour {
    patch(
        id,
        word,
        &format!(r#"[{{"op":"{op}","path":"{path}"{rest}}}]"#),
    )
}

pub fn all() -> Vec<Behaviour> {
    let validating = |behaviour| Behaviour {
        mutating: false,
        ..behaviour
    };
    let encoded = |id, word, value: &str| {
        fields(
            id,
            word,
            &format!(r#""allowed":true,"patchType":"JSONPatch","patch":{value}"#),
            "",
        )
    };
    let base64 = BASE64_STANDARD.encode(ADD);
    let (value, finalizer) = (r#","value":"v""#, r#","value":"example.com/c""#);
    let doubling: Vec<_> = (0..40)
        .map(|n| format!(r#"{{"op":"copy","from":"/data","path":"/data/k{n}"}}"#))
        .collect();
    vec![
        patch("patch", "patched", ADD).showing(&[r#""patch":[{"op":"add","path":"/data/added"}]"#]),
        validating(patch("patch-when-validating", INVALID, ADD)),
        validating(fields(
            "type-when-validating",
            INVALID,
            r#""allowed":true,"patchType":"JSONPatch""#,
            "",
        )),
        validating(patch("beta-patch-when-validating", "allowed", ADD)).beta(),
        fields(
            "beta-patch-any-type",
            "patched",
            r#""allowed":true,"patchType":"Other","patch":"$PATCH""#,
            ADD,
        )
        .beta(),
        fields(
            "beta-bad-base64",
            INVALID,
            r#""allowed":true,"patch":"!""#,
            "",
        )
        .beta(),
        fields(
            "patch-without-type",
            INVALID,
            r#""allowed":true,"patch":"$PATCH""#,
            ADD,
        ),
        fields(
            "type-without-patch",
            INVALID,
            r#""allowed":true,"patchType":"JSONPatch""#,
            "",
        ),
        fields(
            "denial-with-type",
            INVALID,
            r#""allowed":false,"patchType":"JSONPatch""#,
            "",
        )
        .showing(&["discarded_denial"]),
        fields(
            "patch-type-empty",
            INVALID,
            r#""allowed":true,"patchType":"","patch":"$PATCH""#,
            ADD,
        ),
        fields(
            "patch-type-other",
            INVALID,
            r#""allowed":true,"patchType":"MergePatch","patch":"$PATCH""#,
            ADD,
        ),
        fields(
            "patch-type-other-unused",
            "allowed",
            r#""allowed":true,"patchType":"MergePatch","patch":"$PATCH""#,
            "[]",
        ),
        fields(
            "patch-on-denial",
            "denied",
            r#""allowed":false,"patchType":"JSONPatch","patch":"$PATCH""#,
            "junk",
        ),
        encoded(
            "patch-unpadded",
            INVALID,
            &format!("{:?}", base64.trim_end_matches('=')),
        ),
        encoded(
            "patch-in-lines",
            "patched",
            &format!(r#""{}\r\n{}\n""#, &base64[..9], &base64[9..]),
        ),
        encoded("patch-bare", INVALID, ADD),
        encoded(
            "patch-as-bytes",
            "patched",
            &format!("{:?}", ADD.as_bytes()),
        ),
        patch("patch-empty", "allowed", "[]"),
        patch("patch-null", "allowed", "null"),
        patch("patch-not-json", INVALID, "hello"),
        patch("patch-object", INVALID, r#"{"op":"add"}"#),
        patch("patch-of-numbers", INVALID, "[1]"),
        patch("patch-null-step", FAILS, "[null]"),
        patch("patch-no-path", FAILS, r#"[{"op":"add","value":1}]"#),
        patch(
            "patch-second-step",
            FAILS,
            r#"[{"op":"remove","path":"/data"},{"op":"add","path":"/data/a","value":"v"}]"#,
        )
        .showing(&["operation 2", "add /data/a", "needs /data,"]),
        patch(
            "patch-builds-parent",
            "patched",
            concat!(
                r#"[{"op":"add","path":"/metadata/annotations","value":{}},"#,
                r#"{"op":"add","path":"/metadata/annotations/a~1b","value":"v"},"#,
                r#"{"op":"test","path":"/metadata/annotations","value":{"a/b":"v"}}]"#,
            ),
        ),
        patch(
            "patch-copy-bomb",
            FAILS,
            &format!(
                r#"[{{"op":"add","path":"/data/key","value":"{}"}},{}]"#,
                "v".repeat(999),
                doubling.join(",")
            ),
        )
        .showing(&["3 MiB"]),
        Behaviour {
            delete: true,
            ..patch("patch-on-delete", FAILS, ADD)
        },
        step(
            "number-for-string",
            FAILS,
            "add",
            "/data/a",
            r#","value":1"#,
        )
        .showing(&["leaves a number at /data/a, which must be a string"]),
        step(
            "string-for-flag",
            FAILS,
            "add",
            "/immutable",
            r#","value":"true""#,
        ),
        step(
            "number-annotation",
            FAILS,
            "add",
            "/metadata/annotations",
            r#","value":{"a":1}"#,
        ),
        step(
            "hidden-by-repeat",
            FAILS,
            "add",
            "/data",
            r#","value":{"a":1,"a":"v"}"#,
        ),
        step(
            "not-base64",
            FAILS,
            "add",
            "/binaryData",
            r#","value":{"a":"!"}"#,
        ),
        step(
            "copy-list-to-string",
            FAILS,
            "copy",
            "/data/a",
            r#","from":"/metadata/finalizers""#,
        ),
        step(
            "move-string-to-flag",
            FAILS,
            "move",
            "/immutable",
            r#","from":"/data/key""#,
        ),
        step(
            "number-in-unknown-field",
            "patched",
            "add",
            "/unknown",
            r#","value":1"#,
        ),
        patch(
            "wrong-type-replaced",
            "patched",
            r#"[{"op":"add","path":"/data/a","value":1},{"op":"add","path":"/data/a","value":"v"}]"#,
        ),
        step("unknown-op", FAILS, "zap", "/data/key", ""),
        step(
            "add-under-missing",
            FAILS,
            "add",
            "/metadata/annotations/x",
            value,
        )
        .showing(&["needs /metadata/annotations,"]),
        step("add-under-string", FAILS, "add", "/data/key/x", value),
        step("add-root", FAILS, "add", "", r#","value":{}"#),
        step("add-no-slash", FAILS, "add", "data", value),
        step("add-relative", "patched", "add", "ignored/extra", value),
        step("add-no-value", "patched", "add", "/data/other", ""),
        step(
            "append",
            "patched",
            "add",
            "/metadata/finalizers/-",
            finalizer,
        ),
        step(
            "add-at-end",
            "patched",
            "add",
            "/metadata/finalizers/2",
            finalizer,
        ),
        step(
            "add-past-end",
            FAILS,
            "add",
            "/metadata/finalizers/3",
            finalizer,
        ),
        step(
            "add-negative",
            "patched",
            "add",
            "/metadata/finalizers/-3",
            finalizer,
        ),
        step(
            "replace-missing-key",
            "patched",
            "replace",
            "/data/absent",
            value,
        ),
        step(
            "replace-past-end",
            FAILS,
            "replace",
            "/metadata/finalizers/2",
            finalizer,
        ),
        step(
            "replace-root-by-array",
            FAILS,
            "replace",
            "",
            r#","value":[]"#,
        ),
        step("remove-missing", FAILS, "remove", "/data/absent", ""),
        step(
            "remove-negative",
            "patched",
            "remove",
            "/metadata/finalizers/-1",
            "",
        ),
        step("remove-dash", FAILS, "remove", "/metadata/finalizers/-", ""),
        step(
            "move",
            "patched",
            "move",
            "/data/moved",
            r#","from":"/data/key""#,
        ),
        step(
            "move-missing",
            FAILS,
            "move",
            "/data/moved",
            r#","from":"/data/absent""#,
        ),
        step(
            "copy-missing",
            "patched",
            "copy",
            "/data/copied",
            r#","from":"/data/absent""#,
        ),
        step(
            "test-equal",
            "patched",
            "test",
            "/data/key",
            r#","value":"value""#,
        ),
        step("test-differs", FAILS, "test", "/data/key", value),
        step(
            "test-missing-is-null",
            "patched",
            "test",
            "/data/absent",
            r#","value":null"#,
        ),
    ]
}
