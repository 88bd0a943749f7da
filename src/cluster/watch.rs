//! Watching objects.

use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use kube::api::{Api, DynamicObject};
use kube::runtime::WatchStreamExt;
use kube::runtime::watcher::{self, Event};
use serde::de::DeserializeOwned;

use super::Cluster;
use super::kinds::Kind;

/// What a watch yields. It goes on after an error.
pub type WatchEvents<K> = BoxStream<'static, watcher::Result<Event<K>>>;

impl Cluster {
    /// Watches the objects of one type. kube's watcher is used for no type but `DynamicObject`,
    /// since it would compile two more parsers for each, and a pod's is large.
    pub fn watch<K>(&self, namespace: &str, config: watcher::Config) -> WatchEvents<K>
    where
        K: k8s_openapi::Resource + DeserializeOwned + Send + 'static,
    {
        let typed = |object: DynamicObject| {
            serde_json::to_string(&object)
                .and_then(|json| serde_json::from_str(&json))
                .map_err(|error| watcher::Error::WatchFailed(kube::Error::SerdeError(error)))
        };
        let events = self.watch_untyped(Kind::of::<K>(), namespace, config);
        let events = events.map(move |event| {
            Ok(match event? {
                Event::Init => Event::Init,
                Event::InitApply(object) => Event::InitApply(typed(object)?),
                Event::InitDone => Event::InitDone,
                Event::Apply(object) => Event::Apply(typed(object)?),
                Event::Delete(object) => Event::Delete(typed(object)?),
            })
        });
        events.boxed()
    }

    /// A watch that yields whenever the object may have changed. It is only a hint to read it
    /// again.
    pub fn changes(&self, kind: Kind, namespace: &str, name: &str) -> BoxStream<'static, ()> {
        let only_this = watcher::Config::default().fields(&format!("metadata.name={name}"));
        let events = self.watch_untyped(kind, namespace, only_this);
        events.default_backoff().map(drop).boxed()
    }

    fn watch_untyped(
        &self,
        kind: Kind,
        namespace: &str,
        config: watcher::Config,
    ) -> WatchEvents<DynamicObject> {
        let (client, resource) = (self.client.clone(), kind.api_resource());
        let api = match namespace {
            "" => Api::all_with(client, &resource),
            _ => Api::namespaced_with(client, namespace, &resource),
        };
        watcher::watcher(api, config).boxed()
    }
}
