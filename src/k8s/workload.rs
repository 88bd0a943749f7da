//! From a webhook's registration, through its Service, to the container that serves it.

use anyhow::{Context, Result, bail};
use k8s_openapi::api::core::v1::ContainerPort;
use kube::core::SelectorExt;
use serde_json::{Value, json};

use super::pod_spec::CONTAINER;
use super::{Labels, ObjectName, Registration, Selector, ServiceReference, labels, ports};
use crate::util::json::{Fields, typed};

/// Which webhooks to start from. With neither field, all that the objects register.
#[derive(Default)]
pub struct Scope {
    pub webhook: Option<Selector>,
    pub service: Option<ObjectName>,
    pub service_port: Option<u16>,
}

/// A Service port that leads to the webhook's port.
pub struct Route {
    pub service: usize,
    pub port: u16,
    pub by_name: bool,
}

/// A workload that serves webhooks.
pub struct Workload {
    /// Its place among the objects, and the object as it was.
    pub place: usize,
    pub object: Value,
    pub namespace: String,
    pub service_name: String,
    pub container: Value,
    pub port: u16,
    pub port_name: Option<String>,
    pub routes: Vec<Route>,
    pub webhooks: Vec<Registration>,
}

/// The pod template of anything that runs pods for good.
pub fn template(object: &Value) -> Option<&Value> {
    let template = if object.kind() == "Pod" {
        object
    } else {
        object.at("/spec/template")
    };
    (object.kind() != "Job" && !template.list("/spec/containers").is_empty()).then_some(template)
}

pub fn containers(pod_spec: &Value) -> impl Iterator<Item = &Value> {
    pod_spec
        .list("/containers")
        .iter()
        .chain(pod_spec.list("/initContainers"))
}

fn pod_labels(workload: &Value) -> Labels {
    template(workload).map_or_else(Labels::new, |template| {
        typed(template.at("/metadata/labels"))
    })
}

/// A Service with no selector selects nothing.
pub fn service_selects(service: &Value, workload: &Value) -> bool {
    let wanted: Labels = typed(service.at("/spec/selector"));
    !wanted.is_empty() && kube::core::Selector::from_iter(wanted).matches(&pod_labels(workload))
}

fn is_tcp(port: &Value) -> bool {
    ports::is_tcp(&typed(&port["protocol"]))
}

fn port_behind(pod_spec: &Value, service_port: &Value) -> Option<u16> {
    let declared = containers(pod_spec).flat_map(|container| container.list("/ports"));
    let declared: Vec<ContainerPort> = declared.map(typed).collect();
    ports::target_number(&typed(service_port), &declared).filter(|port| *port > 0)
}

fn declaration(container: &Value, port: u16) -> Option<&Value> {
    let mut declared = container.list("/ports").iter();
    declared.find(|declared| declared.port("/containerPort") == Some(port) && is_tcp(declared))
}

/// `helm template` leaves the namespace out, so an object without one may be in any.
pub fn is_in(object: &Value, namespace: &str) -> bool {
    object.namespace().is_empty() || namespace.is_empty() || object.namespace() == namespace
}

impl Workload {
    pub fn pod(&self) -> &Value {
        template(&self.object).map_or(&Value::Null, |template| &template["spec"])
    }

    /// The container's command and arguments.
    pub fn words(&self) -> impl Iterator<Item = &str> {
        self.container
            .list("/command")
            .iter()
            .chain(self.container.list("/args"))
            .filter_map(Value::as_str)
    }

    pub fn role_name(&self) -> String {
        format!("{}-{CONTAINER}", self.object.name())
    }

    pub fn is_selected_by(&self, object: &Value) -> bool {
        is_in(object, &self.namespace)
            && match object.kind() {
                "Service" => service_selects(object, &self.object),
                "NetworkPolicy" => labels::parse(typed(object.at("/spec/podSelector")))
                    .matches(&pod_labels(&self.object)),
                _ => false,
            }
    }

    /// The places of every object that an injection here may touch.
    pub fn places(&self, objects: &[Value]) -> Vec<usize> {
        let is_ours = |object: &Value| match object.kind() {
            "NetworkPolicy" => self.is_selected_by(object),
            "Role" | "RoleBinding" => {
                object.name() == self.role_name() && is_in(object, &self.namespace)
            }
            _ => false,
        };
        let others = (0..objects.len()).filter(|place| is_ours(&objects[*place]));
        self.routes
            .iter()
            .map(|route| route.service)
            .chain([self.place])
            .chain(others)
            .collect()
    }

    /// The pod port that a Service port leads to in these pods.
    pub fn port_behind(&self, service_port: &Value) -> Option<u16> {
        port_behind(self.pod(), service_port)
    }
}

pub fn find(objects: &[Value], scope: &Scope) -> Result<Vec<Workload>> {
    let registered: Vec<Registration> = Registration::in_manifests(objects);
    let mut targets: Vec<Workload> = Vec::new();
    for reference in references(objects, &registered, scope)? {
        for target in behind(objects, &registered, &reference)? {
            match targets.iter().find(|earlier| earlier.place == target.place) {
                None => targets.push(target),
                Some(earlier) if earlier.port == target.port => {}
                Some(earlier) => bail!(
                    "{} serves webhooks on the ports {} and {}, and the sidecar takes one; name one WEBHOOK, or give --service and --service-port",
                    target.object.title(),
                    earlier.port,
                    target.port,
                ),
            }
        }
    }
    Ok(targets)
}

fn service_place(objects: &[Value], name: &ObjectName) -> Result<usize> {
    let is_it = |object: &Value| {
        object.kind() == "Service" && object.name() == name.name && is_in(object, &name.namespace)
    };
    let exact = objects
        .iter()
        .position(|object| is_it(object) && !object.namespace().is_empty());
    exact.or(objects.iter().position(is_it)).with_context(|| {
        format!("the Service {name} is not in the input; add the manifest that holds it")
    })
}

fn references(
    objects: &[Value],
    registered: &[Registration],
    scope: &Scope,
) -> Result<Vec<ServiceReference>> {
    let mut named: Vec<ServiceReference> = registered
        .iter()
        .filter_map(Registration::service)
        .collect();
    if let Some(name) = &scope.service {
        let service = &objects[service_place(objects, name)?];
        let namespace = if name.namespace.is_empty() {
            service.namespace()
        } else {
            &name.namespace
        };
        let name = ObjectName {
            namespace: namespace.into(),
            name: name.name.clone(),
        };
        named.retain(|reference| reference.service == name);
        if named.is_empty() || scope.service_port.is_some() {
            let ports: Vec<u16> = service
                .list("/spec/ports")
                .iter()
                .filter_map(|port| port.port("/port"))
                .collect();
            let port = scope.service_port.or(if let [only] = ports[..] {
                Some(only)
            } else {
                ports.contains(&443).then_some(443)
            });
            let port = port.with_context(|| {
                format!("the Service {name} has the ports {ports:?}; say which is the webhook's with --service-port")
            })?;
            named = vec![ServiceReference {
                service: name,
                port,
            }];
        }
    } else if let Some(selector) = &scope.webhook {
        named = vec![selector.one_service(&selector.choose(registered)?)?];
    } else if named.is_empty() {
        let services: Vec<String> = objects
            .iter()
            .filter(|object| object.kind() == "Service")
            .map(|service| service.title().replace("Service ", ""))
            .collect();
        let known = if services.is_empty() {
            "it has no Service either".into()
        } else {
            format!("its Services are {}", services.join(", "))
        };
        bail!(
            "the input registers no webhook that is called through a Service; if the webhook registers itself at run time, give --service NS/NAME ({known})"
        );
    }
    named.sort();
    named.dedup();
    Ok(named)
}

fn behind(
    objects: &[Value],
    registered: &[Registration],
    ServiceReference {
        service: name,
        port,
    }: &ServiceReference,
) -> Result<Vec<Workload>> {
    let service = &objects[service_place(objects, name)?];
    let service_port = service
        .list("/spec/ports")
        .iter()
        .find(|offered| offered.port("/port") == Some(*port) && is_tcp(offered));
    let service_port = service_port.with_context(|| {
        format!("the webhook is called on port {port}, which the Service {name} does not offer; mend that first")
    })?;
    let mut targets = Vec::new();
    for (place, object) in objects
        .iter()
        .enumerate()
        .filter(|(_, object)| is_in(object, &name.namespace))
    {
        let Some(template) = template(object).filter(|_| service_selects(service, object)) else {
            continue;
        };
        let pod = &template["spec"];
        let Some(port) = port_behind(pod, service_port) else {
            continue;
        };
        let declaring = containers(pod).find(|container| declaration(container, port).is_some());
        if containers(pod).any(|container| container["name"] == CONTAINER) {
            bail!(
                "{} has a container named {CONTAINER} that `inject` did not add; take it out first",
                object.title()
            );
        }
        let container = declaring.or_else(|| likely_server(pod, port)).with_context(|| {
            format!(
                "no container of {} declares the port {port}; add it to the `ports` of the one that serves the webhook",
                object.title()
            )
        })?;
        let declared = declaration(container, port);
        let mut target = Workload {
            place,
            object: object.clone(),
            namespace: name.namespace.clone(),
            service_name: name.name.clone(),
            container: container.clone(),
            port,
            port_name: declared
                .and_then(|declared| declared["name"].as_str())
                .map(Into::into),
            routes: Vec::new(),
            webhooks: Vec::new(),
        };
        add_routes(&mut target, objects, registered, (name, service_port))?;
        targets.push(target);
    }
    if targets.is_empty() {
        bail!(
            "the Service {name} selects no Deployment, StatefulSet or DaemonSet here that has its target port; check its selector, and that the workload is in the input"
        );
    }
    Ok(targets)
}

/// For a port that nothing declares: the only container, or the one whose arguments name it.
fn likely_server(pod: &Value, port: u16) -> Option<&Value> {
    match pod.list("/containers") {
        [only] => Some(only),
        several => several.iter().find(|container| {
            json!([container["command"], container["args"], container["env"]])
                .to_string()
                .contains(&port.to_string())
        }),
    }
}

/// Every Service that targets the port's name will follow it to the sidecar, wanted or not.
fn add_routes(
    target: &mut Workload,
    objects: &[Value],
    registered: &[Registration],
    chosen: (&ObjectName, &Value),
) -> Result<()> {
    for (place, service) in objects
        .iter()
        .enumerate()
        .filter(|(_, object)| object.kind() == "Service")
    {
        for offered in service.list("/spec/ports") {
            let Some(port) = offered.port("/port").filter(|_| {
                target.is_selected_by(service) && target.port_behind(offered) == Some(target.port)
            }) else {
                continue;
            };
            let reference = ServiceReference {
                service: ObjectName {
                    namespace: target.namespace.clone(),
                    name: service.name().into(),
                },
                port,
            };
            let webhooks: Vec<_> = registered
                .iter()
                .filter(|webhook| webhook.service().as_ref() == Some(&reference))
                .cloned()
                .collect();
            let by_name = offered["targetPort"].is_string()
                && offered["targetPort"].as_str() == target.port_name.as_deref();
            if webhooks.is_empty() && !by_name && (&reference.service, offered) != chosen {
                continue;
            }
            let aggregated = objects.iter().find(|object| {
                let backend = object.at("/spec/service");
                object.kind() == "APIService"
                    && backend["name"] == service.name()
                    && backend["namespace"] == target.namespace
                    && backend.port("/port").unwrap_or(443) == port
            });
            if let Some(api) = aggregated {
                bail!(
                    "the same port also serves the aggregated API {}, which needs the apiserver's client certificate; a proxy would break it",
                    api.name()
                );
            }
            target.webhooks.extend(webhooks);
            target.routes.push(Route {
                service: place,
                port,
                by_name,
            });
        }
    }
    Ok(())
}
