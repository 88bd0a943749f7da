//! Bodies, and how Go decodes them.

use super::{ALLOW, Behaviour};

const UNDECODABLE: &str = "undecodable_review";
const WRONG_TYPE: &str = "wrong_review_type";

pub fn all() -> Vec<Behaviour> {
    let (body, response) = (Behaviour::body, Behaviour::response);
    let body = |id, word, text: &str| body(id, word, text.to_owned());
    let typed = |id, word, members: &str| {
        body(
            id,
            word,
            &format!(r#"{{{members}"response":{{"uid":"$UID","allowed":true}}}}"#),
        )
    };
    let yaml = |id, word, allowed| {
        body(
            id,
            word,
            &format!(
                "apiVersion: admission.k8s.io/v1\nkind: AdmissionReview\nresponse:\n  uid: '$UID'\n  {allowed}\n"
            ),
        )
    };
    let nested = |depth| {
        format!(
            r#""allowed":true,"x":{}{}"#,
            "[".repeat(depth),
            "]".repeat(depth)
        )
    };
    vec![
        body("empty", UNDECODABLE, ""),
        body("text", UNDECODABLE, "ok").showing(&[r#""message":"ok""#]),
        body("html", UNDECODABLE, "<html><body>Error: a: b</body></html>"),
        body("array", UNDECODABLE, "[]"),
        body("null", "missing_response", "null"),
        body("blank", "missing_response", " \n"),
        body("empty-object", "missing_response", "{}"),
        body("truncated", UNDECODABLE, &ALLOW[..ALLOW.len() - 3]),
        body("trailing-junk", UNDECODABLE, &format!("{ALLOW} junk")),
        body("two-documents", UNDECODABLE, &format!("{ALLOW}{ALLOW}")),
        body("padded", "allowed", &format!("\n\t {ALLOW}\r\n")),
        body("bom", "allowed", &format!("\u{feff}{ALLOW}")),
        body("miscased-response", "missing_response", &ALLOW.replace("response", "Response")),
        body(
            "null-response-last",
            "missing_response",
            r#"{$TYPE,"response":{"uid":"$UID","allowed":true},"response":null}"#,
        ),
        body("two-responses", "allowed", r#"{$TYPE,"response":{"uid":"$UID"},"response":{"allowed":true}}"#),
        body("wrong-uid", "uid_mismatch", &ALLOW.replace("$UID", "nope")).showing(&["nope"]),
        body("no-uid", "uid_mismatch", r#"{$TYPE,"response":{"allowed":true}}"#),
        body(
            "discarded-denial",
            "uid_mismatch",
            r#"{$TYPE,"response":{"allowed":false,"status":{"message":"no way"}}}"#,
        )
        .showing(&["no way", "discarded_denial"]),
        body("status-as-answer", WRONG_TYPE, r#"{"apiVersion":"v1","kind":"Status","status":"Success"}"#),
        yaml("yaml", "allowed", "allowed: true"),
        yaml("yaml-yes", "allowed", "allowed: yes"),
        yaml("yaml-quoted", UNDECODABLE, "allowed: 'true'"),
        yaml("yaml-duplicate", "denied", "allowed: true\n  allowed: false"),
        yaml("yaml-merge", "allowed", "allowed: false\n  <<: {allowed: true}"),
        yaml("yaml-float-code", "denied", "allowed: no\n  status: {code: 403.0}"),
        typed("no-type", WRONG_TYPE, ""),
        typed("no-version", WRONG_TYPE, r#""kind":"AdmissionReview","#),
        typed("other-version", WRONG_TYPE, r#""apiVersion":"admission.k8s.io/v1beta1","kind":"AdmissionReview","#),
        typed("other-kind", WRONG_TYPE, r#""apiVersion":"admission.k8s.io/v1","kind":"Foo","#),
        typed("miscased-kind", WRONG_TYPE, r#""apiVersion":"admission.k8s.io/v1","Kind":"AdmissionReview","#),
        typed("miscased-kind-overrides", WRONG_TYPE, r#"$TYPE,"KIND":"Foo","#),
        typed("numeric-kind", UNDECODABLE, r#""kind":1,"#),
        typed(
            "echoed-request",
            "allowed",
            r#"$TYPE,"request":{"uid":"x","object":[1],"userInfo":{"extra":{"a":["b"]}}},"#,
        ),
        typed("bad-echo", UNDECODABLE, r#"$TYPE,"request":"x","#),
        typed("bad-echo-inside", UNDECODABLE, r#"$TYPE,"request":{"userInfo":{"groups":[1]}},"#)
            .showing(&["request.userInfo.groups"]),
        response("trailing-comma", UNDECODABLE, r#""allowed":true,"#),
        response("no-allowed", "denied", r#""x":1"#).showing(&["accidental_denial"]),
        response("null-allowed", "denied", r#""allowed":null"#).showing(&["accidental_denial"]),
        response("miscased-allowed", "denied", r#""Allowed":true"#).showing(&["accidental_denial", "Allowed"]),
        response("escaped-key", "allowed", r#""\u0061llowed":true"#),
        response("allowed-string", UNDECODABLE, r#""allowed":"true""#).showing(&["response.allowed is a string"]),
        response("false-then-true", "allowed", r#""allowed":false,"allowed":true"#),
        response("true-then-null", "allowed", r#""allowed":true,"allowed":null"#),
        response(
            "nulls",
            "allowed",
            r#""allowed":true,"patch":null,"patchType":null,"status":null,"warnings":null,"auditAnnotations":null"#,
        ),
        response("bad-unicode", "allowed", r#""allowed":true,"warnings":["a$FFb\ud800c\ud83d\ude00"]"#)
            .showing(&["a�b�c😀"]),
        response("raw-newline", UNDECODABLE, "\"allowed\":true,\"x\":\"a\nb\""),
        response("huge-number", "allowed", r#""allowed":true,"x":1e999"#),
        response("status-string", UNDECODABLE, r#""allowed":true,"status":"ok""#),
        response("code-float", UNDECODABLE, r#""allowed":false,"status":{"code":403.0}"#),
        response("code-too-large", UNDECODABLE, r#""allowed":false,"status":{"code":4294967296}"#),
        response("annotation-number", UNDECODABLE, r#""allowed":true,"auditAnnotations":{"a":1}"#),
        response("warnings-string", UNDECODABLE, r#""allowed":true,"warnings":"careful""#),
        response("warnings", "allowed", r#""allowed":true,"warnings":["first",null,"second"]"#)
            .showing(&[r#"["first","second"]"#]),
        response("deny-bare", "denied", r#""allowed":false"#).showing(&[r#""notes":[]"#]),
        response("deny-403", "denied", r#""allowed":false,"status":{"code":403,"message":"no way"},"warnings":["w"]"#)
            .showing(&[r#""code":403,"message":"no way""#, r#""notes":[]"#]),
        response("deny-reason", "denied", r#""allowed":false,"status":{"reason":"not today"}"#).showing(&["not today"]),
        response("deny-500", "denied", r#""allowed":false,"status":{"code":500}"#)
            .showing(&["internal_error_as_denial"]),
        response(
            "deny-discovery",
            "denied",
            r#""allowed":false,"status":{"message":"unable to retrieve the complete list of server APIs: x/v1"}"#,
        )
        .showing(&["internal_error_as_denial"]),
        response("nested-9000", "allowed", &nested(9000)),
        response("nested-100000", UNDECODABLE, &nested(100_000)),
        response("answer-30mb", "allowed", &format!(r#""allowed":true,"x":"{}""#, "a".repeat(30 << 20))),
        body("beta-minimal", "allowed", r#"{"response":{"allowed":true}}"#).beta(),
        body("beta-wrong-uid", "denied", r#"{"response":{"uid":"nope","allowed":false}}"#).beta(),
        body("beta-no-response", "missing_response", "{}").beta(),
        typed("beta-answered-as-v1", WRONG_TYPE, r#""apiVersion":"admission.k8s.io/v1","#).beta(),
    ]
}
