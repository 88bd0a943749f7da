//! From a webhook's registration, through its Service, to the workloads that serve it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::{
    Key, Objects, Route, Scope, Workload, WorkloadName, is_in, is_tcp, port_behind, template,
};
use crate::cluster::{Labels, ObjectName};
use crate::util::json::{Fields, typed};
use crate::util::text::some_of;
use crate::webhooks::{Registration, ServiceReference};

const NAME_THE_WORKLOAD: &str = "--workload KIND/NAME --webhook-port PORT";

type ByService<'a> = BTreeMap<ServiceReference, Vec<&'a Registration>>;

fn by_service(registered: &[Registration]) -> ByService<'_> {
    let mut webhooks = ByService::new();
    for webhook in registered {
        if let Some(reference) = webhook.service() {
            webhooks.entry(reference).or_default().push(webhook);
        }
    }
    webhooks
}

pub fn find(objects: Objects<'_>, scope: &Scope) -> Result<Vec<Workload>> {
    let registered: Vec<Registration> = Registration::in_manifests(&objects);
    if let Some((name, port)) = &scope.workload {
        return Ok(vec![named(objects, &registered, scope, name, *port)?]);
    }
    let webhooks = by_service(&registered);
    let (mut targets, mut port_at) = (Vec::new(), BTreeMap::new());
    for reference in references(objects, &registered, scope)? {
        for target in behind(objects, &webhooks, &reference)? {
            match port_at.insert(target.place, target.port) {
                None => targets.push(target),
                Some(earlier) if earlier == target.port => {}
                Some(earlier) => bail!(
                    "{} serves webhooks on the ports {} and {}, and the sidecar takes one; name one WEBHOOK, or give --service and --service-port",
                    target.object.title(),
                    earlier,
                    target.port,
                ),
            }
        }
    }
    Ok(targets)
}

/// For a webhook whose Service is made at run time, or has no selector.
fn named(
    objects: Objects<'_>,
    registered: &[Registration],
    scope: &Scope,
    name: &WorkloadName,
    port: u16,
) -> Result<Workload> {
    let given_namespace = scope.namespace.as_deref().unwrap_or_default();
    let is_it = |place: &usize| {
        let object = &objects[*place];
        name.names(object) && template(object).is_some() && is_in(object, given_namespace)
    };
    let place = match (0..objects.len()).filter(is_it).collect::<Vec<_>>()[..] {
        [place] => place,
        [] => bail!(
            "--workload: there is no {} {} ({})",
            name.kind,
            name.name,
            workloads_in(objects)
        ),
        _ => bail!(
            "--workload: several namespaces have a {} {}; choose one with --namespace",
            name.kind,
            name.name
        ),
    };
    let own_namespace = Some(objects[place].namespace()).filter(|own| !own.is_empty());
    let service = ObjectName {
        namespace: own_namespace.unwrap_or(given_namespace).into(),
        name: String::new(),
    };
    let mut target = Workload::serving(&objects, place, port, &service)?;
    target.late_labels = late_labels(objects, &target);
    add_routes(&mut target, objects, &by_service(registered), None)?;
    if let Some(route) = target.routes.first() {
        target.service_name = objects[route.service].name().into();
        return Ok(target);
    }
    target.webhooks = match &scope.webhook {
        Some(selector) => selector.choose(registered)?,
        None => without_pods(objects, registered, &target.namespace),
    };
    if let Some(reference) = target.webhooks.first().and_then(Registration::service) {
        target.service_name = reference.service.name;
    }
    Ok(target)
}

/// A Service that targets the port's name, yet selects no workload, waits for pods that label themselves,
/// as Longhorn's do. NetworkPolicies may select the same labels.
fn late_labels(objects: Objects<'_>, target: &Workload) -> Labels {
    let targets_name = |port: &Value| {
        let name = port["targetPort"].as_str();
        name.is_some() && name == target.port_name.as_deref()
    };
    let waiting = objects.iter().filter(|service| {
        service.kind() == "Service"
            && is_in(service, &target.namespace)
            && service.list("/spec/ports").iter().any(targets_name)
            && objects.selected_by(service, "").next().is_none()
    });
    let own = target.pod_labels();
    let wanted = waiting.map(|service| typed::<Labels>(service.at("/spec/selector")));
    let agrees = |(name, value): (&String, &String)| own.get(name).is_none_or(|own| own == value);
    wanted
        .filter(|wanted| wanted.iter().all(agrees))
        .flatten()
        .collect()
}

/// The webhooks of the one Service port in the namespace that leads to no workload here.
fn without_pods(
    objects: Objects<'_>,
    registered: &[Registration],
    namespace: &str,
) -> Vec<Registration> {
    let leads_nowhere = |webhook: &&Registration| {
        webhook
            .service()
            .is_some_and(|ServiceReference { service, .. }| {
                let place = service_place(objects, &service).ok();
                service.namespace == namespace
                    && place.is_none_or(|place| objects[place].at("/spec/selector").is_null())
            })
    };
    let found: Vec<Registration> = registered.iter().filter(leads_nowhere).cloned().collect();
    let share_a_port = found
        .iter()
        .all(|other| other.service() == found[0].service());
    if share_a_port { found } else { Vec::new() }
}

fn workloads_in(objects: Objects<'_>) -> String {
    let workloads = objects.iter().filter(|object| template(object).is_some());
    let names: Vec<_> = workloads
        .map(|object| format!("{}/{}", object.kind(), object.name()))
        .collect();
    if names.is_empty() {
        "there is no workload".into()
    } else {
        format!("the workloads are {}", some_of(&names, 12))
    }
}

fn service_place(objects: Objects<'_>, name: &ObjectName) -> Result<usize> {
    let named = objects.named("Service", &name.name, &name.namespace);
    let exact_first = named.min_by_key(|(_, service)| service.namespace().is_empty());
    exact_first.map(|(place, _)| place).with_context(|| {
        format!("the Service {name} is not in the input; add the manifest that holds it, or if it is made at run time, give {NAME_THE_WORKLOAD}")
    })
}

fn references(
    objects: Objects<'_>,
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
            let own = Some(service.namespace()).filter(|own| !own.is_empty());
            own.or(scope.namespace.as_deref()).unwrap_or_default()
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
            "the input registers no webhook that is called through a Service; if the webhook registers itself at run time, give --service NS/NAME ({known}), \
             or if it makes its Service too, {NAME_THE_WORKLOAD} ({})",
            workloads_in(objects)
        );
    }
    named.sort();
    named.dedup();
    Ok(named)
}

fn behind(
    objects: Objects<'_>,
    registered: &ByService<'_>,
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
    for (place, object) in objects.selected_by(service, &name.namespace) {
        let pod = template(object).map_or(&Value::Null, |template| &template["spec"]);
        let Some(port) = port_behind(pod, service_port) else {
            continue;
        };
        let mut target = Workload::serving(&objects, place, port, name)?;
        add_routes(&mut target, objects, registered, Some((name, service_port)))?;
        targets.push(target);
    }
    if targets.is_empty() {
        bail!(
            "the Service {name} selects no Deployment, StatefulSet or DaemonSet here that has its target port; check its selector, and that the workload is in the input, or give {NAME_THE_WORKLOAD}"
        );
    }
    Ok(targets)
}

/// Every Service that targets the port's name will follow it to the sidecar, wanted or not.
/// With none `chosen`, so does every one that targets its number.
fn add_routes(
    target: &mut Workload,
    objects: Objects<'_>,
    registered: &ByService<'_>,
    chosen: Option<(&ObjectName, &Value)>,
) -> Result<()> {
    for (place, service) in target.selecting(objects, "Service") {
        for offered in service.list("/spec/ports") {
            let Some(port) = offered
                .port("/port")
                .filter(|_| target.port_behind(offered) == Some(target.port))
            else {
                continue;
            };
            let reference = ServiceReference {
                service: ObjectName {
                    namespace: target.namespace.clone(),
                    name: service.name().into(),
                },
                port,
            };
            let webhooks = registered.get(&reference).map_or(&[][..], Vec::as_slice);
            let by_name = offered["targetPort"].is_string()
                && offered["targetPort"].as_str() == target.port_name.as_deref();
            let is_chosen = chosen.is_none_or(|chosen| chosen == (&reference.service, offered));
            if webhooks.is_empty() && !by_name && !is_chosen {
                continue;
            }
            let backend = Key::Backend(target.namespace.clone(), service.name().into());
            let aggregated = objects
                .under([backend], "")
                .find(|(_, api)| api.port("/spec/service/port").unwrap_or(443) == port);
            if let Some((_, api)) = aggregated {
                bail!(
                    "the same port also serves the aggregated API {}, which needs the apiserver's client certificate; a proxy would break it",
                    api.name()
                );
            }
            target.webhooks.extend(webhooks.iter().copied().cloned());
            target.routes.push(Route {
                service: place,
                port,
                by_name,
            });
        }
    }
    Ok(())
}
