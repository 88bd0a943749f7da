//! Words of Kubernetes' own, which say nothing of an object even when a webhook sends them.

/// The words of JSON Patch and of the reviews themselves.
const PROTOCOL: &str = "add remove replace move copy test Failure Status v1 AdmissionReview \
    ConversionReview admission.k8s.io/v1 admission.k8s.io/v1beta1 apiextensions.k8s.io/v1 \
    apiextensions.k8s.io/v1beta1";
/// Common fields of Kubernetes objects.
const FIELDS: &str = "metadata name namespace labels annotations data stringData type immutable \
    spec status template token expirationSeconds replicas image resources limits requests value \
    securityContext nodeSelector affinity serviceAccountName";
/// Common fields that hold a list.
const LISTS: &str = "finalizers ownerReferences audiences containers initContainers env envFrom \
    args command ports volumes volumeMounts tolerations imagePullSecrets";
/// The most digits of a list index that is shown. A longer number could be a secret.
const LONGEST_INDEX: usize = 2;
/// The most steps of a JSON Pointer that are shown.
const MOST_STEPS: usize = 10;

fn is_among(words: &str, text: &str) -> bool {
    words.split(' ').any(|word| word == text)
}

/// Whether the text is empty or a word of the protocol.
pub fn is_known(text: &str) -> bool {
    text.is_empty() || is_among(PROTOCOL, text)
}

/// A JSON Pointer up to its first step that is neither a known field nor an index in a known list.
pub fn known_start(pointer: &str) -> &str {
    let Some(steps) = pointer.strip_prefix('/') else {
        return "";
    };
    let mut end = 0;
    let mut is_in_list = false;
    for step in steps.split('/').take(MOST_STEPS) {
        let is_index = step == "-" || (step.len() <= LONGEST_INDEX && step.parse::<u8>().is_ok());
        let is_list = is_among(LISTS, step);
        if !(is_list || is_among(FIELDS, step) || (is_in_list && is_index)) {
            break;
        }
        end += 1 + step.len();
        is_in_list = is_list;
    }
    &pointer[..end]
}
