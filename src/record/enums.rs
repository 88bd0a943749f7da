//! The record's enums, each written as a fixed string.

use crate::util::string_enum;

string_enum! {
    /// What the webhook did with a call.
    #[derive(Default)]
    Outcome {
        Allowed = "allowed",
        Patched = "patched",
        Denied = "denied",
        Converted = "converted",
        Failed = "failed",
        /// Not a review, or an answer that could not be judged.
        #[default]
        Forwarded = "forwarded",
    }
}

string_enum! {
    /// What the apiserver does with one answer.
    #[derive(Default)]
    Effect {
        Admitted = "admitted",
        Rejected = "rejected",
        FailedOpen = "failed_open",
        #[default]
        Unknown = "unknown",
    }
}

string_enum! {
    /// The kind of configuration that registers a webhook.
    WebhookType {
        Mutating = "mutating",
        Validating = "validating",
        Conversion = "conversion",
    }
}

string_enum! {
    /// A webhook's `failurePolicy`.
    FailurePolicy {
        Fail = "Fail",
        Ignore = "Ignore",
    }
}

string_enum! {
    /// How far a call had come.
    Phase {
        Accept = "accept",
        Dns = "dns",
        Connect = "connect",
        Tls = "tls",
        Send = "send",
        Wait = "wait",
        Receive = "receive",
    }
}

string_enum! {
    /// Something worth a look, whatever the outcome.
    Note {
        NearDeadline = "near_deadline",
        LateAnswer = "late_answer",
        InternalErrorAsDenial = "internal_error_as_denial",
        AccidentalDenial = "accidental_denial",
        DiscardedDenial = "discarded_denial",
        UndecodablePatch = "undecodable_patch",
        MetadataDropped = "metadata_dropped",
        RefusedLater = "refused_later",
        RetryRequested = "retry_requested",
        PatchNotChecked = "patch_not_checked",
        AnswerNotChecked = "answer_not_checked",
        TextWithheld = "text_withheld",
        UpstreamCertificateInvalid = "upstream_certificate_invalid",
        UpstreamCertificateDiffers = "upstream_certificate_differs",
    }
}

string_enum! {
    /// What a record was made from, if no proxy saw the call.
    RecordSource {
        AuditLog = "audit_log",
    }
}
