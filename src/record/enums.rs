//! The fixed words of a record.

/// An enum whose variants are written as fixed words.
macro_rules! words {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $word:literal,)+ }) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$doc])* #[serde(rename = $word)] $variant,)+
        }

        impl $name {
            pub fn as_str(self) -> &'static str {
                match self {
                    $(Self::$variant => $word,)+
                }
            }
        }

        impl std::str::FromStr for $name {
            type Err = String;

            fn from_str(word: &str) -> Result<Self, String> {
                $(if word.eq_ignore_ascii_case($word) {
                    return Ok(Self::$variant);
                })+
                Err(format!("{word:?} is not one of {}", [$($word),+].join(", ")))
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}
pub(crate) use words;

words! {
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

words! {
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

words! {
    WebhookType {
        Mutating = "mutating",
        Validating = "validating",
        Conversion = "conversion",
    }
}

words! {
    FailurePolicy {
        Fail = "Fail",
        Ignore = "Ignore",
    }
}

words! {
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

words! {
    /// Something worth a look, whatever the outcome.
    Note {
        NearDeadline = "near_deadline",
        LateAnswer = "late_answer",
        InternalErrorAsDenial = "internal_error_as_denial",
        AccidentalDenial = "accidental_denial",
        DiscardedDenial = "discarded_denial",
        RetryRequested = "retry_requested",
        PatchNotChecked = "patch_not_checked",
        AnswerNotChecked = "answer_not_checked",
        UpstreamCertificateInvalid = "upstream_certificate_invalid",
        UpstreamCertificateDiffers = "upstream_certificate_differs",
    }
}
