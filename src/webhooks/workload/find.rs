//! From a webhook's registration, through its Service, to the workloads that serve it.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail};
use serde_json::Value;

use super::{
    IndexKey, IndexedObjects, ServiceRoute, WebhookWorkload, WorkloadName, WorkloadQuery, is_in,
    is_tcp, port_behind, template,
};
use crate::cluster::{Labels, ObjectName};
use crate::util::json::{Fields, typed};
use crate::util::text::some_of;
use crate::webhooks::{Registration, ServiceReference};

/// The flags that a refusal offers where no Service leads to the workload.
const NAME_THE_WORKLOAD: &str = "--workload KIND/NAME --webhook-port PORT";

/// The registered webhooks of each Service port.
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

/// The workloads that serve the webhooks which the query names.
pub fn find(objects: IndexedObjects<'_>, query: &WorkloadQuery) -> Result<Vec<WebhookWorkload>> {
    let registered: Vec<Registration> = Registration::in_manifests(&objects);
    if let Some((name, port)) = &query.workload {
        return Ok(vec![named(objects, &registered, query, name, *port)?]);
    }
    let webhooks = by_service(&registered);
    let mut workloads = Vec::new();
    let mut port_at = BTreeMap::new();
    for reference in references(objects, &registered, query)? {
        for workload in behind(objects, &webhooks, &reference)? {
            match port_at.insert(workload.position, workload.port) {
                None => workloads.push(workload),
                Some(earlier) if earlier == workload.port => {}
                Some(earlier) => bail!(
                    "{} serves webhooks on the ports {} and {}, and the sidecar takes one; name \
                     one WEBHOOK, or give --service and --service-port",
                    workload.object.title(),
                    earlier,
                    workload.port,
                ),
            }
        }
    }
    Ok(workloads)
}

/// For a webhook whose Service is made at run time, or has no selector.
fn named(
    objects: IndexedObjects<'_>,
    registered: &[Registration],
    query: &WorkloadQuery,
    name: &WorkloadName,
    port: u16,
) -> Result<WebhookWorkload> {
    let given_namespace = query.namespace.as_deref().unwrap_or_default();
    let is_it = |position: &usize| {
        let object = &objects[*position];
        name.names(object) && template(object).is_some() && is_in(object, given_namespace)
    };
    let position = match (0..objects.len()).filter(is_it).collect::<Vec<_>>()[..] {
        [position] => position,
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
    let own_namespace = Some(objects[position].namespace()).filter(|own| !own.is_empty());
    let service = ObjectName {
        namespace: own_namespace.unwrap_or(given_namespace).into(),
        name: String::new(),
    };
    let mut workload = WebhookWorkload::serving(&objects, position, port, &service)?;
    workload.runtime_labels = runtime_labels(objects, &workload);
    add_routes(&mut workload, objects, &by_service(registered), None)?;
    if let Some(route) = workload.routes.first() {
        workload.service_name = objects[route.service].name().into();
        return Ok(workload);
    }
    workload.webhooks = match &query.webhook {
        Some(selector) => selector.choose(registered)?,
        None => without_pods(objects, registered, &workload.namespace),
    };
    if let Some(reference) = workload.webhooks.first().and_then(Registration::service) {
        workload.service_name = reference.service.name;
    }
    Ok(workload)
}

/// A Service that targets the port's name, yet selects no workload, waits for pods that label
/// themselves,
/// as Longhorn's do. NetworkPolicies may select the same labels.
fn runtime_labels(objects: IndexedObjects<'_>, workload: &WebhookWorkload) -> Labels {
    let targets_name = |port: &Value| {
        let name = port["targetPort"].as_str();
        name.is_some() && name == workload.port_name.as_deref()
    };
    let waiting = objects.iter().filter(|service| {
        service.kind() == "Service"
            && is_in(service, &workload.namespace)
            && service.list("/spec/ports").iter().any(targets_name)
            && objects.selected_by(service, "").next().is_none()
    });
    let own = workload.pod_labels();
    let wanted = waiting.map(|service| typed::<Labels>(service.at("/spec/selector")));
    let agrees = |(name, value): (&String, &String)| own.get(name).is_none_or(|own| own == value);
    wanted
        .filter(|wanted| wanted.iter().all(agrees))
        .flatten()
        .collect()
}

/// The webhooks of the one Service port in the namespace that leads to no workload here.
fn without_pods(
    objects: IndexedObjects<'_>,
    registered: &[Registration],
    namespace: &str,
) -> Vec<Registration> {
    let leads_nowhere = |webhook: &&Registration| {
        webhook
            .service()
            .is_some_and(|ServiceReference { service, .. }| {
                let position = service_position(objects, &service).ok();
                service.namespace == namespace
                    && position
                        .is_none_or(|position| objects[position].at("/spec/selector").is_null())
            })
    };
    let found: Vec<Registration> = registered.iter().filter(leads_nowhere).cloned().collect();
    let share_a_port = found
        .iter()
        .all(|other| other.service() == found[0].service());
    if share_a_port { found } else { Vec::new() }
}

fn workloads_in(objects: IndexedObjects<'_>) -> String {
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

fn service_position(objects: IndexedObjects<'_>, name: &ObjectName) -> Result<usize> {
    let named = objects.named("Service", &name.name, &name.namespace);
    let exact_first = named.min_by_key(|(_, service)| service.namespace().is_empty());
    exact_first.map(|(position, _)| position).with_context(|| {
        format!(
            "the Service {name} is not in the input; add the manifest that holds it, or if it \
         is made at run time, give {NAME_THE_WORKLOAD}"
        )
    })
}

/// The Service ports that the query names, or else all that the objects register.
fn references(
    objects: IndexedObjects<'_>,
    registered: &[Registration],
    query: &WorkloadQuery,
) -> Result<Vec<ServiceReference>> {
    let mut named: Vec<ServiceReference> = registered
        .iter()
        .filter_map(Registration::service)
        .collect();
    if let Some(name) = &query.service {
        let service = &objects[service_position(objects, name)?];
        let namespace = if name.namespace.is_empty() {
            let own = Some(service.namespace()).filter(|own| !own.is_empty());
            own.or(query.namespace.as_deref()).unwrap_or_default()
        } else {
            &name.namespace
        };
        let name = ObjectName {
            namespace: namespace.into(),
            name: name.name.clone(),
        };
        named.retain(|reference| reference.service == name);
        if named.is_empty() || query.service_port.is_some() {
            let ports: Vec<u16> = service
                .list("/spec/ports")
                .iter()
                .filter_map(|port| port.port("/port"))
                .collect();
            let default_port = match ports[..] {
                [only] => Some(only),
                _ => ports.iter().copied().find(|port| *port == 443),
            };
            let port = query.service_port.or(default_port);
            let port = port.with_context(|| {
                format!(
                    "the Service {name} has the ports {ports:?}; say which is the webhook's \
                 with --service-port"
                )
            })?;
            named = vec![ServiceReference {
                service: name,
                port,
            }];
        }
    } else if let Some(selector) = &query.webhook {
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
            "the input registers no webhook that is called through a Service; if the webhook \
             registers itself at run time, give --service NS/NAME ({known}), \
             or if it makes its Service too, {NAME_THE_WORKLOAD} ({})",
            workloads_in(objects)
        );
    }
    named.sort();
    named.dedup();
    Ok(named)
}

/// The workloads that a Service port leads to.
fn behind(
    objects: IndexedObjects<'_>,
    registered: &ByService<'_>,
    ServiceReference {
        service: name,
        port,
    }: &ServiceReference,
) -> Result<Vec<WebhookWorkload>> {
    let service = &objects[service_position(objects, name)?];
    let service_port = service
        .list("/spec/ports")
        .iter()
        .find(|offered| offered.port("/port") == Some(*port) && is_tcp(offered));
    let service_port = service_port.with_context(|| {
        format!(
            "the webhook is called on port {port}, which the Service {name} does not offer; \
         mend that first"
        )
    })?;
    let mut workloads = Vec::new();
    for (position, object) in objects.selected_by(service, &name.namespace) {
        let pod = template(object).map_or(&Value::Null, |template| &template["spec"]);
        let Some(port) = port_behind(pod, service_port) else {
            continue;
        };
        let mut workload = WebhookWorkload::serving(&objects, position, port, name)?;
        add_routes(
            &mut workload,
            objects,
            registered,
            Some((name, service_port)),
        )?;
        workloads.push(workload);
    }
    if workloads.is_empty() {
        bail!(
            "the Service {name} selects no Deployment, StatefulSet or DaemonSet here that has its \
             target port; check its selector, and that the workload is in the input, or give \
             {NAME_THE_WORKLOAD}"
        );
    }
    Ok(workloads)
}

/// Every Service that targets the port's name will follow it to the sidecar, wanted or not.
/// With none `chosen`, so does every one that targets its number.
fn add_routes(
    workload: &mut WebhookWorkload,
    objects: IndexedObjects<'_>,
    registered: &ByService<'_>,
    chosen: Option<(&ObjectName, &Value)>,
) -> Result<()> {
    for (position, service) in workload.selecting(objects, "Service") {
        for offered in service.list("/spec/ports") {
            let Some(port) = offered.port("/port") else {
                continue;
            };
            if workload.port_behind(offered) != Some(workload.port) {
                continue;
            }
            let reference = ServiceReference {
                service: ObjectName {
                    namespace: workload.namespace.clone(),
                    name: service.name().into(),
                },
                port,
            };
            let webhooks = registered.get(&reference).map_or(&[][..], Vec::as_slice);
            let by_name = offered["targetPort"].is_string()
                && offered["targetPort"].as_str() == workload.port_name.as_deref();
            let is_chosen = chosen.is_none_or(|chosen| chosen == (&reference.service, offered));
            if webhooks.is_empty() && !by_name && !is_chosen {
                continue;
            }
            let backend = IndexKey::ApiService(workload.namespace.clone(), service.name().into());
            let aggregated = objects
                .under([backend], "")
                .find(|(_, api)| api.port("/spec/service/port").unwrap_or(443) == port);
            if let Some((_, api)) = aggregated {
                bail!(
                    "the same port also serves the aggregated API {}, which needs the apiserver's \
                     client certificate; a proxy would break it",
                    api.name()
                );
            }
            workload.webhooks.extend(webhooks.iter().copied().cloned());
            workload.routes.push(ServiceRoute {
                service: position,
                port,
                by_name,
            });
        }
    }
    Ok(())
}
