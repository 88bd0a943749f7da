//! Why a redirect method is not used, as types, and the words for each.

use super::options::RedirectMethod;
use crate::cluster::ObjectName;
use crate::session::watch::RevertedChange;
use crate::tls::InvalidCaBundle;

/// The methods that edit the webhook's own entry in its configuration or CRD.
const METHODS_THAT_EDIT_THE_WEBHOOK: [RedirectMethod; 3] = [
    RedirectMethod::ClientConfig,
    RedirectMethod::Port,
    RedirectMethod::Copy,
];

/// Redirect methods that cannot work for this webhook, and why.
#[derive(Clone, Debug, PartialEq)]
pub struct RuledOut {
    pub methods: Vec<RedirectMethod>,
    pub obstacle: RedirectObstacle,
}

/// Something in the cluster that stops one redirect method, while another may work.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum RedirectObstacle {
    /// It holds the name of the controller.
    #[error("{0} rewrites the whole configuration, so an edit of clientConfig would not last")]
    ConfigurationIsRewritten(&'static str),
    /// It holds the name of the controller.
    #[error("{0} rewrites caBundle, so an edit of clientConfig would be half reverted")]
    CaBundleIsRewritten(&'static str),
    /// It holds the name of the controller.
    #[error("{0} keeps caBundle, and is not known to leave a CA of ours in it")]
    CaBundleMayBeRewritten(&'static str),
    #[error("{0}")]
    CrdWriteIsGated(RestoreBlocker),
    #[error("{0}")]
    Reverted(RevertedChange),
    #[error("{0}")]
    ProxyUnreachable(ProxyUnreachable),
    #[error("the apiserver does not send the webhook's credentials to another port")]
    NoCredentialsOnNewPort,
}

impl RuledOut {
    /// Rules out the method that met the obstacle, and every other that would meet it too.
    pub fn new(method: RedirectMethod, obstacle: RedirectObstacle) -> Self {
        let stops_any_edit = match &obstacle {
            RedirectObstacle::ConfigurationIsRewritten(_)
            | RedirectObstacle::CrdWriteIsGated(_) => true,
            RedirectObstacle::Reverted(reverted) => reverted.rewrites_whole_entry,
            _ => false,
        };
        let mut methods = vec![method];
        if stops_any_edit {
            methods.extend(METHODS_THAT_EDIT_THE_WEBHOOK);
        }
        Self { methods, obstacle }
    }
}

/// A webhook that would be asked, through the proxy, about the write that takes the proxy out.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error(
    "{webhook} has failurePolicy Fail, would be routed through the proxy, and gates updates of \
     {resource}, so it could block the restoring write"
)]
pub struct RestoreBlocker {
    pub webhook: String,
    pub resource: &'static str,
}

/// The apiserver's error for a test call that never reached the proxy.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
#[error(
    "the apiserver cannot reach or does not trust the proxy, so no traffic was moved. It says: {0}"
)]
pub struct ProxyUnreachable(pub String);

/// Why one method is refused, as the objects that were read show.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum MethodRefusal {
    #[error("{0}; end that other attach first")]
    CrdWriteIsGated(RestoreBlocker),
    #[error("a conversion webhook cannot be copied")]
    ConversionCannotBeCopied,
    #[error(
        "a copy of a mutating webhook is exact only in its own configuration, where its owner would \
         rewrite the copy's caBundle, so nothing was changed; --via port and --via service serve a \
         certificate that the owner's caBundle trusts"
    )]
    CopyWouldMutateTwice,
    #[error(
        "with those labels, the webhook's Service would send calls to our pods; change --label"
    )]
    LabelsAreSelected,
    #[error("{0}: {1}")]
    Service(ServiceLeftUnchanged, ServiceProblem),
}

/// The start of every refusal to change the webhook's Service by this method.
#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "the Service cannot be {}, so nothing was changed",
    if *.0 == RedirectMethod::Port { "given another port" } else { "repointed" }
)]
pub struct ServiceLeftUnchanged(pub RedirectMethod);

/// Why the proxy cannot stand behind the webhook's Service.
#[derive(Debug, PartialEq, thiserror::Error)]
pub enum ServiceProblem {
    #[error("the webhook is called at a URL")]
    CalledAtUrl,
    #[error("it can select only pods, and --local runs none")]
    ProxyIsLocal,
    #[error("it selects only pods in its own namespace, {0}; leave out --namespace")]
    OtherNamespace(String),
    #[error("{service} does not exist, has no selector, or lacks the port {port}")]
    Missing { service: ObjectName, port: u16 },
    #[error("its port would have to be given a name, and has no endpoints for a moment after that")]
    UnnamedPort,
    #[error("a new port would be open to the outside of the cluster")]
    ExposedOutside,
    #[error("it also has the port {0}, and the proxy carries only TCP")]
    NotTcp(i32),
    #[error("it targets the webhook's pod port by number; leave out --port")]
    NumberedTargetPort,
    #[error("{0}")]
    WriteIsGated(RestoreBlocker),
}

/// The refusal when `clientConfig` cannot simply be edited, and every other method fails too.
#[derive(Debug, thiserror::Error)]
#[error(
    "{obstacle}; and {last_refusal:#}. Instead, add the sidecar with `webhook-tap inject`, or \
     pause that controller and use --via client-config"
)]
pub struct NoMethodLeft {
    pub obstacle: RedirectObstacle,
    /// What stopped the last method that was tried.
    pub last_refusal: anyhow::Error,
}

/// The refusal of a webhook whose `caBundle` the apiserver cannot load. Through the proxy its calls
/// could succeed, which would change a decision and hide the fault.
#[derive(Debug, thiserror::Error)]
#[error(
    "the caBundle of {webhook} is corrupt, so the apiserver fails every call without dialling: \
     {cause}. The proxy would hide that, so nothing was changed; mend caBundle first"
)]
pub struct CorruptCaBundle {
    pub webhook: String,
    pub cause: InvalidCaBundle,
}
