//! Which strings of an ordinary object may be shown. All others are free text, which can hold a
//! password: arguments, headers, annotations, a ConfigMap's data, a custom resource's fields.
//!
//! A string is listed if its form has no room for a secret, or if it looks like a name and its field
//! is named for something that policies decide by. Fields go by the last word of their name, so that
//! one list serves built-in kinds, custom resources, annotations and flags.

use std::collections::HashSet;
use std::sync::LazyLock;

use regex::Regex;

use super::fields::CREDENTIAL_ENDINGS;
use super::url::passwords_in_urls;

/// A set of words that is built when it is first used.
type Words = LazyLock<HashSet<&'static str>>;

/// Last words that say where or what a thing is. They are listed even in `secretName`.
static REFERENCE_WORDS: Words = LazyLock::new(|| {
    words_in(
        "name namespace ref reference path file dir directory kind type mode policy format \
         algorithm encoding usage audience issuer",
    )
});
/// The other last words of the fields that are listed.
static NAMING_WORDS: Words = LazyLock::new(|| {
    words_in(
        "account action address affinity app architecture arch arn attribute by category cidr \
         class cluster component container controller device distribution domain driver effect \
         env environment except expr family field finalizer gateway group handler health host \
         hostname id image index instance interface ip label level manager medium method mount \
         nameserver network node operation operator os owner phase plural pool port prefix \
         profile project propagation protocol provider provisioner reason region registry \
         repository required resource revision role run scaled deleted schedule scheme scope \
         search selector server service signal singular state status strategy subdomain \
         subresource system tag team tenant tier time timestamp uid unsatisfiable uuid verb \
         version volume range zone attacher",
    )
});
/// Fields that are listed by their whole name.
static LISTED_FIELDS: Words = LazyLock::new(|| {
    words_in(
        "topologyKey topologyKeys matchLabelKeys mismatchLabelKeys nonResourceURLs recursiveReadOnly",
    )
});
/// The last words of the maps and structs in which every field is listed.
static LISTED_CONTAINERS: Words =
    LazyLock::new(|| words_in("label selector toleration taint capability sysctl ref reference"));
/// The last words of the fields in which, at any depth, a number of any length is an amount.
static AMOUNT_WORDS: Words = LazyLock::new(|| {
    words_in(
        "limit request hard used capacity allocatable overhead resource size max min default \
         target current counter divisor tolerance surge unavailable available ratio port replica \
         count second timeout cpu memory storage generation weight priority gid user",
    )
});
/// Values that turn something on or choose among a few settings, in any case.
static SWITCHES: Words = LazyLock::new(|| {
    words_in(
        "true false yes no on off enable enabled disable disabled auto always never none all any \
         default required optional allow deny enforce audit warn ignore skip inject injected \
         trace debug info warning error json yaml text http https grpc tcp udp *",
    )
});
/// The domains of annotations that configure Kubernetes and common webhooks with names.
const ANNOTATION_DOMAINS: [&str; 13] = [
    "kubernetes.io",
    "k8s.io",
    "amazonaws.com",
    "azure.workload.identity",
    "cert-manager.io",
    "dapr.io",
    "gke.io",
    "helm.sh",
    "istio.io",
    "linkerd.io",
    "opentelemetry.io",
    "prometheus.io",
    "vault.hashicorp.com",
];
/// How the name of a field that holds a credential ends, beside `CREDENTIAL_ENDINGS`.
const SECRET_ENDINGS: [&str; 5] = ["passwd", "passphrase", "passcode", "pincode", "pwd"];
/// Words that name a credential only when they stand alone.
const SECRET_WORDS: [&str; 7] = ["key", "pin", "pass", "otp", "cvv", "auth", "authorization"];
/// The user's extra that says which token or certificate was used, without giving it away.
const CREDENTIAL_ID: &str = "authentication.kubernetes.io/credential-id";
/// The longest string that is taken for a name.
const LONGEST_NAME: usize = 512;
/// The shortest run of letters and digits that is taken for a random token.
const SHORTEST_TOKEN: usize = 16;

/// Numbers that are too short for a PIN, amounts with a unit, and versions.
static SMALL_AMOUNT: LazyLock<Regex> = LazyLock::new(|| {
    one_of(&[
        r"-?[0-9]{1,3}(\.[0-9]{1,2})?",
        r"([0-9]{1,4}(\.[0-9]{1,2})?([num]?s|[mhdk%]|[KMGT]i?)){1,3}",
        r"v?[0-9]{1,2}(\.[0-9]{1,3}){1,2}|v[0-9]{1,2}((alpha|beta)[0-9])?",
    ])
});
/// Times, IPv4 ranges, a URL that is only a host, a path of plain words, and a flag with no value.
static HARMLESS_FORM: LazyLock<Regex> = LazyLock::new(|| {
    one_of(&[
        r"[0-9]{4}-[0-9]{2}-[0-9]{2}T[0-9:]{8}(\.[0-9]{1,9})?(Z|[+-][0-9:]{5})",
        r"([0-9]{1,3}(\.[0-9]{1,3}){3}(/[0-9]{1,2})?(, ?)?)+",
        r"[a-z]+://[a-z0-9.-]+(:[0-9]{1,5})?/?",
        r"/[a-z/._-]*",
        r"-[A-Za-z]{1,2}|--([a-z][a-z0-9.-]*)?",
    ])
});
/// A flag's name, or a URL's scheme. After one dash, a `p` may be followed by the password itself.
static SHOWN_START: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"^(--[a-z][a-z0-9._-]*=|-[a-oq-zD][a-z._-]*=|[a-z+]{2,16}://)";
    Regex::new(pattern).expect("the pattern is valid")
});

fn words_in(list: &'static str) -> HashSet<&'static str> {
    list.split_whitespace().collect()
}

fn one_of(patterns: &[&str]) -> Regex {
    Regex::new(&format!("^({})$", patterns.join("|"))).expect("the patterns are valid")
}

/// The name of a field, an annotation or a flag, as words in lower case.
struct FieldName<'a> {
    key: &'a str,
    words: Vec<String>,
}

impl<'a> FieldName<'a> {
    /// Splits at punctuation and digits, and where a capital follows a small letter.
    fn new(key: &'a str) -> Self {
        let mut words: Vec<String> = Vec::new();
        let mut previous = ' ';
        for letter in key.chars() {
            if letter.is_alphabetic() {
                let is_hump = previous.is_lowercase() && letter.is_uppercase();
                match words.last_mut() {
                    Some(word) if previous.is_alphabetic() && !is_hump => {
                        word.push(letter.to_ascii_lowercase());
                    }
                    _ => words.push(letter.to_ascii_lowercase().into()),
                }
            }
            previous = letter;
        }
        Self { key, words }
    }

    /// Whether the last word is one of these, or its plural.
    fn ends_in(&self, list: &HashSet<&str>) -> bool {
        self.words.last().is_some_and(|word| {
            let has_stem = |ending| word.strip_suffix(ending).is_some_and(|s| list.contains(s));
            let stem_in_y = word.strip_suffix("ies").map(|stem| format!("{stem}y"));
            ["", "s", "es"].into_iter().any(has_stem)
                || stem_in_y.is_some_and(|stem| list.contains(stem.as_str()))
        })
    }

    /// Whether it is about a credential, as `secretId` and `password-for-host` are.
    fn mentions_secret(&self) -> bool {
        self.words.iter().any(|word| is_secret_word(word))
    }
}

fn is_secret_word(word: &str) -> bool {
    let singular = word.strip_suffix('s').unwrap_or(word);
    let mut endings = CREDENTIAL_ENDINGS.iter().chain(&SECRET_ENDINGS);
    SECRET_WORDS.contains(&word) || endings.any(|ending| singular == *ending)
}

/// The names of the field and of those around it, from the inside out, without list indexes.
fn names_of(keys: &[String]) -> impl Iterator<Item = &str> {
    let is_index = |key: &&str| key.bytes().all(|byte| matches!(byte, b'-' | b'0'..=b'9'));
    let names = keys.iter().rev().map(String::as_str);
    names.filter(move |key| !is_index(key))
}

/// Whether the field is named for a credential, as `dbPassword` and `API_KEY` are.
pub fn is_named_secret(keys: &[String]) -> bool {
    // This is asked of every number, so a name is split into words only if its end calls for it.
    static SECRET_END: LazyLock<Regex> = LazyLock::new(|| {
        let endings = [&CREDENTIAL_ENDINGS[..], &SECRET_ENDINGS, &SECRET_WORDS].concat();
        let pattern = format!("(?i-u)({}|code)s?[0-9_=-]*$", endings.join("|"));
        Regex::new(&pattern).expect("the pattern is valid")
    });
    let Some(key) = names_of(keys).next().filter(|key| SECRET_END.is_match(key)) else {
        return false;
    };
    let words = FieldName::new(key).words;
    let joined = words.concat();
    let mut endings = CREDENTIAL_ENDINGS.iter().chain(&SECRET_ENDINGS);
    // `maxTokens` is a count.
    let is_secret = |word: &String| word != "tokens" && is_secret_word(word);
    endings.any(|ending| joined.ends_with(ending)) || words.last().is_some_and(is_secret)
}

/// Whether the string in this field may be shown.
pub fn is_listed(keys: &[String], text: &str) -> bool {
    if text.is_empty() || is_switch(text) {
        return true;
    }
    if is_in_schema(keys) {
        // The apiserver publishes a CRD's schema to every user. Only a default can be a mistake.
        let is_value = matches!(names_of(keys).next(), Some("default" | "example"));
        let is_secret = is_value && is_named_secret(&keys[..keys.len() - 1]);
        return !is_secret && passwords_in_urls(text).next().is_none();
    }
    let start = shown_start(text);
    if start.starts_with('-') {
        return is_listed_value(&[start.into()], &text[start.len()..]);
    }
    is_listed_value(keys, text)
}

fn is_listed_value(keys: &[String], text: &str) -> bool {
    let mut names = names_of(keys).map(FieldName::new);
    let mut next_name = || names.next().unwrap_or_else(|| FieldName::new(""));
    let (field, parent) = (next_name(), next_name());
    if text.is_empty() || is_switch(text) || field.key == CREDENTIAL_ID {
        return true;
    }
    if parent.key == "stringData" {
        return false;
    }
    let is_in_list = keys.last().is_some_and(|key| key != field.key);
    let is_in_listed_container = (parent.ends_in(&LISTED_CONTAINERS)
        || matches!(parent.key, "matchExpressions" | "matchFields"))
        && (!is_in_list || matches!(field.key, "values" | "add" | "drop"));
    let is_key_of_map = field.key == "key" && (is_in_listed_container || parent.key == "items");
    let is_program = matches!(keys, [.., command, index] if command == "command" && index == "0");
    if is_key_of_map || is_program || LISTED_FIELDS.contains(field.key) {
        return is_name(text);
    }
    let is_amount_field = || names_of(keys).any(|key| FieldName::new(key).ends_in(&AMOUNT_WORDS));
    if is_named_secret(keys) {
        // A quota counts Secrets.
        return matches!(parent.key, "hard" | "used") && is_amount(text);
    }
    if SMALL_AMOUNT.is_match(text)
        || HARMLESS_FORM.is_match(text)
        || (is_amount(text) && is_amount_field())
    {
        return true;
    }
    let is_naming_field = field.ends_in(&NAMING_WORDS) && !field.mentions_secret();
    let is_known_annotation = parent.key == "annotations" && has_listed_domain(field.key);
    let is_listed_field = is_in_listed_container
        || is_naming_field
        || is_known_annotation
        || field.ends_in(&REFERENCE_WORDS);
    is_listed_field && is_name(text)
}

/// Whether the field is in the schema of a CustomResourceDefinition.
pub fn is_in_schema(keys: &[String]) -> bool {
    keys.iter().any(|key| key == "openAPIV3Schema")
}

/// Whether the text is a switch or a small amount, which many fields hold by chance.
pub fn is_commonplace(text: &str) -> bool {
    is_switch(text) || SMALL_AMOUNT.is_match(text)
}

/// The start of free text that may stay in front of its marker: `--password=` or `https://`.
pub fn shown_start(text: &str) -> &str {
    SHOWN_START.find(text).map_or("", |start| start.as_str())
}

fn is_switch(text: &str) -> bool {
    text.len() < SHORTEST_TOKEN && SWITCHES.contains(text.to_ascii_lowercase().as_str())
}

/// Whether the text is a number, with a unit or an exponent at most.
fn is_amount(text: &str) -> bool {
    let number = text.trim_end_matches(|c: char| "numkKMGTPEi%".contains(c));
    text.len() - number.len() <= 2 && number.parse::<f64>().is_ok()
}

fn has_listed_domain(key: &str) -> bool {
    let domain = key.split_once('/').map_or("", |(domain, _)| domain);
    ANNOTATION_DOMAINS.iter().any(|listed| {
        let start = domain.strip_suffix(listed);
        start.is_some_and(|start| start.is_empty() || start.ends_with('.'))
    })
}

/// Whether the text looks like a name, an image, a path or a schedule, with no password in it.
fn is_name(text: &str) -> bool {
    let is_schedule = text.contains('*') && text.chars().all(|c| "0123456789 */,-".contains(c));
    let has_login = text
        .split_once('@')
        .is_some_and(|(user, host)| user.contains(':') && !host.starts_with("sha256:"));
    let is_web_address = text.starts_with("http://") || text.starts_with("https://");
    let has_parts = text.contains(['=', '?', '"']) || has_login || is_web_address;
    let mut runs = text.split(|c: char| !c.is_ascii_alphanumeric());
    let is_one_word = text.len() <= LONGEST_NAME && !text.contains(char::is_whitespace);
    is_schedule || (is_one_word && !has_parts && !runs.any(is_random_token))
}

/// Whether letters of both cases and digits alternate more often than in words.
fn is_random_token(run: &str) -> bool {
    let starts_word = |pair: &&[u8]| {
        pair[0].is_ascii_digit() != pair[1].is_ascii_digit()
            || (pair[0].is_ascii_lowercase() && pair[1].is_ascii_uppercase())
    };
    run.len() >= SHORTEST_TOKEN
        && run.contains(|c: char| c.is_ascii_uppercase())
        && run.contains(|c: char| c.is_ascii_lowercase())
        && 4 * run.as_bytes().windows(2).filter(starts_word).count() >= run.len()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::util::json_pointer::JsonPointer;

    /// The lines of the table, each a pointer and a string, for which `is_listed` gives `answer`.
    fn lines_with(answer: bool, table: &str) -> Vec<&str> {
        let has_answer = |line: &&str| {
            let (pointer, text) = line.trim().split_once(' ').unwrap();
            is_listed(&pointer.parse::<JsonPointer>().unwrap().keys(), text) == answer
        };
        table.lines().filter(has_answer).collect()
    }

    #[test]
    fn what_policies_decide_by_is_listed() {
        let table = "/spec/containers/0/image ghcr.io/shop/web:1.2@sha256:9f86d081884c7d659a2f
            /spec/containers/0/imagePullPolicy IfNotPresent
            /spec/containers/0/command/0 sh
            /spec/containers/0/args/0 --insecure-skip-verify
            /spec/containers/0/args/- --port=8080
            /spec/containers/0/args/1 --namespace=shop
            /spec/containers/0/securityContext/capabilities/add/0 NET_ADMIN
            /spec/containers/0/resources/limits/nvidia.com~1gpu 1024
            /spec/containers/0/env/0/valueFrom/secretKeyRef/key password
            /spec/containers/0/env/0/valueFrom/fieldRef/fieldPath metadata.labels['app']
            /spec/volumes/0/secret/secretName db-1
            /spec/volumes/0/hostPath/path /var/lib/k3s
            /spec/dnsPolicy ClusterFirstWithHostNet
            /spec/tolerations/0/value gpu
            /spec/selector/matchExpressions/0/values/0 web
            /spec/externalIPs/0 fd00::1
            /spec/schedule */5 * * * *
            /spec/dnsNames/0 *.example.com
            /spec/duration 2160h0m0s
            /spec/hard/secrets 1000
            /rules/0/verbs/0 impersonate
            /metadata/labels/cost-center 4711
            /metadata/annotations/vault.hashicorp.com~1agent-inject-token true
            /metadata/annotations/vault.hashicorp.com~1agent-inject-secret-db secret/data/db
            /metadata/annotations/example.com~1owner shop@example.com
            /schema/openAPIV3Schema/properties/env/description Variables, such as A=b";
        assert_eq!(lines_with(false, table), [""; 0]);
    }

    #[test]
    fn free_text_is_not_listed_and_nor_is_a_password_in_a_listed_field() {
        let table = "/spec/containers/0/livenessProbe/httpGet/httpHeaders/0/value Bearer abc
            /spec/containers/0/livenessProbe/httpGet/httpHeaders/0/value abc
            /spec/containers/0/livenessProbe/httpGet/path /health?token=abc
            /spec/containers/0/args/0 --password=abc
            /spec/containers/0/args/0 --pin=123
            /spec/containers/0/args/0 --server=db://app:abc@db
            /spec/containers/0/args/0 -pswordfish
            /spec/containers/0/args/1 swordfish
            /spec/containers/0/args/1 4938
            /spec/containers/0/command/0 mysql -pabc
            /spec/volumes/0/gitRepo/repository https://abc@example.com/shop.git
            /spec/volumes/0/csi/volumeAttributes/secretId abc
            /spec/host app:abc@db
            /spec/key abc
            /spec/name Zq8LmT0pXw7KsU1qV4bN
            /spec/resources/0/stringData/name abc
            /data/anything abc
            /metadata/labels/password abc
            /metadata/annotations/note abc
            /metadata/annotations/notkubernetes.io~1note abc
            /metadata/annotations/nginx.ingress.kubernetes.io~1auth-url https://a/b
            /schema/openAPIV3Schema/properties/password/default abc";
        assert_eq!(lines_with(true, table), [""; 0]);
    }

    #[test]
    fn only_a_flags_name_or_a_scheme_stays_in_front_of_a_marker() {
        for (text, start) in [
            ("--password=a=b", "--password="),
            ("-Ddb.password=a", "-Ddb.password="),
            ("postgres://app:a@db", "postgres://"),
            ("-pabc=", ""),
            ("abc==", ""),
        ] {
            assert_eq!(shown_start(text), start);
        }
    }
}
