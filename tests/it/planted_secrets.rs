//! A secret is planted in a random place of real objects, and the webhook repeats it. No output has
//! it, and a replay still tells the same build from one that changed a value.

use serde_json::{Value, json};

use crate::bench::{CommandOutput, TestFolder};
use crate::capture::captured;
use crate::secrets::{leaks, outputs, secret_from};
use crate::support::http::with_length;
use crate::support::sample;
use crate::support::webhook::{OK_JSON, Webhook, respond};

/// The environment variable that sets how many secrets are planted.
const CASES_VARIABLE: &str = "WEBHOOK_TAP_PLANTED_SECRETS";
const DEFAULT_CASES: u64 = 150;
/// The reviews that secrets are planted in.
const SAMPLES: [&str; 7] = [
    "pod-create-generatename",
    "deployment-update",
    "deployment-delete",
    "configmap-create",
    "widget-create",
    "clusterrole-create",
    "pod-exec-connect",
];

/// Text that holds the secret as configuration does, and that no name could be.
pub fn in_free_text(secret: &str, random: &mut fastrand::Rng) -> String {
    let forms = [
        "--password=$",
        "Bearer $",
        "postgres://app:$@db/shop",
        "https://hooks.example.com/a?token=$&b=<c>",
        "mysql -u app -p$ shop",
        "user: app\npassword: \"$\"\n",
        r#"{"auths":{"a":{"auth":"$"}}}"#,
    ];
    random.choice(forms).unwrap().replace('$', secret)
}

/// Something to add to a map: the secret alone or in text, under a key that may not give it away.
fn new_member(secret: &str, random: &mut fastrand::Rng) -> (&'static str, Value) {
    let text = in_free_text(secret, random);
    let header = json!({"name": "Authorization", "value": text});
    let members = [
        ("password", json!(secret)),
        ("args", json!(["--token", secret, text])),
        ("command", json!(["sh", "-c", text])),
        ("env", json!([{"name": "A", "value": secret}])),
        (
            "readinessProbe",
            json!({"httpGet": {"httpHeaders": [header]}}),
        ),
        (
            "annotations",
            json!({"example.com/note": secret, "example.com/host": text}),
        ),
        ("data", json!({"anything": secret})),
        ("unheardOf", json!({"deep": [{"er": secret}], "path": text})),
    ];
    random.choice(members).unwrap()
}

/// The pointers of all strings and maps, but for the object's identity, which is always shown.
fn places(value: &Value, pointer: String, found: &mut Vec<String>) {
    let identity = "apiVersion kind type name generateName namespace uid resourceVersion \
        finalizers ownerReferences";
    let last = pointer.rsplit('/').next().unwrap();
    if pointer.matches('/').count() <= 4 && identity.split_whitespace().any(|key| key == last) {
        return;
    }
    for (key, member) in value.as_object().into_iter().flatten() {
        let key = key.replace('~', "~0").replace('/', "~1");
        places(member, format!("{pointer}/{key}"), found);
    }
    for (index, item) in value.as_array().into_iter().flatten().enumerate() {
        places(item, format!("{pointer}/{index}"), found);
    }
    if value.is_string() || value.is_object() {
        found.push(pointer);
    }
}

/// A review with a secret in it.
struct PlantedSecret {
    secret: String,
    review: Value,
    /// The pointer of the string or the member that holds it.
    pointer: String,
}

fn planted_secrets() -> Vec<PlantedSecret> {
    let cases = std::env::var(CASES_VARIABLE).map_or(DEFAULT_CASES, |text| text.parse().unwrap());
    let plant = |seed| {
        let mut random = fastrand::Rng::with_seed(seed);
        // In lower case it looks like a name, so only its place and the text around it can tell.
        let secret = secret_from(&mut random).to_lowercase();
        let mut review: Value =
            serde_json::from_slice(&sample(random.choice(SAMPLES).unwrap())).unwrap();
        review["request"]["uid"] = "1".into();
        let mut found = Vec::new();
        for object in ["/request/object", "/request/oldObject"] {
            places(
                review.pointer(object).unwrap_or(&Value::Null),
                object.into(),
                &mut found,
            );
        }
        let mut pointer = random.choice(found).unwrap();
        let place = review.pointer_mut(&pointer).unwrap();
        if place.is_string() {
            *place = in_free_text(&secret, &mut random).into();
        } else {
            let (key, member) = new_member(&secret, &mut random);
            place[key] = member;
            pointer = format!("{pointer}/{key}");
        }
        review["request"]["options"] = json!({"planted": pointer});
        PlantedSecret {
            secret,
            review,
            pointer,
        }
    };
    (0..cases).map(plant).collect()
}

/// A response that quotes what was planted as Go escapes it, and copies it beside a value of its own.
fn repeating(review: &Value, own: &str) -> Value {
    use base64::Engine;
    let pointer = review["request"]["options"]["planted"].as_str().unwrap();
    let planted = review.pointer(pointer).unwrap_or(&Value::Null);
    let quoted = planted
        .to_string()
        .replace('&', r"\u0026")
        .replace('<', r"\u003c");
    let mut response = json!({"uid": "1", "allowed": true, "warnings": [format!("bad: {quoted}")]});
    if review["request"]["object"].is_object() {
        let value = json!({"copied": planted, "args": [format!("--api-key={own}")]});
        let patch = json!([{"op": "add", "path": "/added", "value": value}]).to_string();
        response["patch"] = base64::prelude::BASE64_STANDARD.encode(patch).into();
        response["patchType"] = "JSONPatch".into();
    }
    response
}

#[test]
fn no_output_has_a_secret_wherever_in_the_object_it_is() {
    let cases = planted_secrets();
    let call = |case: &PlantedSecret| {
        let response = repeating(&case.review, &case.secret);
        let answer = json!({
            "apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response,
        });
        let answer = with_length(OK_JSON, answer.to_string().as_bytes());
        (case.review.to_string().into_bytes(), answer)
    };
    let calls: Vec<_> = cases.iter().map(call).collect();
    let sent: String = cases.iter().map(|case| case.review.to_string()).collect();
    let secrets: Vec<_> = cases.iter().map(|case| case.secret.as_str()).collect();
    assert_eq!(leaks(&sent, &secrets).len(), cases.len());
    for (name, output) in outputs(&[], &calls, b"late\r\n".into()) {
        assert!(name != "capture" || output.lines().count() > cases.len());
        assert!(name != "log" || output.matches("bad: ").count() >= cases.len());
        let leaked = leaks(&output, &secrets).into_iter();
        let leaked: Vec<_> = leaked.map(|seed| (seed, &cases[seed].pointer)).collect();
        assert_eq!(leaked, [], "the {name} has the secrets of these seeds");
    }
}

#[test]
fn a_replay_finds_the_changed_value_and_no_other_change() {
    let build = |own: &'static str| {
        Webhook::start(move |request| {
            let review = request.json();
            let mut response = repeating(&review, own);
            response["uid"] = review["request"]["uid"].clone();
            response["warnings"].take();
            vec![respond(request, response)]
        })
    };
    let mut cases = planted_secrets();
    cases.retain(|case| case.review["request"]["object"].is_object());
    let reviews: Vec<_> = cases
        .iter()
        .map(|case| case.review.to_string().into())
        .collect();
    let capture = captured(&build("4938"), &[], &reviews);
    let folder = TestFolder::new().with("calls.cap", capture);
    let replay = |own| {
        let webhook = build(own);
        let arguments = format!("replay calls.cap --rate 500 --to {}", webhook.url());
        CommandOutput::of(&mut folder.command(&arguments)).json
    };
    assert_eq!(replay("4938")["changed"], json!([]));
    let changed = replay("4939")["changed"].as_array().unwrap().clone();
    assert_eq!(changed.len(), cases.len());
    for call in changed {
        assert_eq!(call["paths"], json!(["/added/args/0"]), "{call}");
    }
}
