//! `inject`, from the text that it reads to the text that it prints.

use serde_json::Value;

use crate::commands::inject::plan::{self, FactsByWorkload};
use crate::commands::inject::{InjectOptions, InjectionStage};
use crate::manifests::Manifests;
use crate::record::KubeVersion;
use crate::recovery::{ClusterModel, Exemption, Loss, Recovery};
use crate::webhooks::workload::WorkloadQuery;
use crate::webhooks::{Registration, WebhookConfiguration};

/// What is stuck has a cycle, and its exemptions can be printed.
pub fn drill(data: &[u8]) {
    let Some(manifests) = read(data) else { return };
    let objects = manifests.objects();
    let configurations: Vec<_> = objects
        .iter()
        .filter_map(WebhookConfiguration::read)
        .collect();
    let model = ClusterModel::new(
        &Registration::all_in(&configurations),
        &Default::default(),
        &objects,
    );
    let each_alone = (0..model.backends.len()).map(|index| Loss::PodsOf(vec![index]));
    for loss in each_alone.chain([Loss::Everything]) {
        let outcome = model.after(&loss);
        assert!(outcome.recovery != Recovery::Stuck || !outcome.cycles.is_empty());
        for cycle in &outcome.cycles {
            assert!(!cycle.story(&model).is_empty());
            assert!(Exemption::command([&cycle.exemption]).starts_with("kubectl patch"));
        }
    }
}

pub fn inject(data: &[u8]) {
    let Some(manifests) = read(data) else { return };
    let given = manifests.objects();
    // UTF-16 comes out as UTF-8, and a lone BOM as nothing.
    if !matches!(
        data,
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] | [0xef, 0xbb, 0xbf]
    ) {
        assert_eq!(manifests.render(&given), String::from_utf8_lossy(data));
    }
    let query = WorkloadQuery::default();
    let options = InjectOptions {
        image: "webhook-tap:1".into(),
        port: (data.len() % 4 < 2).then_some(18443),
        stage: Some(InjectionStage::All),
        kube_version: Some(KubeVersion(1, 32 + data.len() as u32 % 2)),
        ..InjectOptions::default()
    };
    let original = plan::remove(&given, &query, None);
    let Ok(plan) = plan::inject(&given, &query, &options, &FactsByWorkload::new()) else {
        return;
    };
    let printed = manifests.render(&plan.objects);
    let injected = read(printed.as_bytes())
        .expect("what inject prints can be read")
        .objects();
    assert_eq!(present(&injected), present(&plan.objects), "{printed}");
    let again = plan::inject(&injected, &query, &options, &FactsByWorkload::new())
        .expect("inject takes its own output");
    assert_eq!(present(&again.objects), present(&injected));
    let removed = plan::remove(&injected, &query, None).expect("the sidecar can be removed");
    assert_eq!(
        present(&removed.objects),
        present(&original.expect("inject read the same records").objects)
    );
}

fn read(data: &[u8]) -> Option<Manifests> {
    let mut manifests = Manifests::default();
    manifests.add_file("input", data).ok().map(|()| manifests)
}

fn present(objects: &[Value]) -> Vec<&Value> {
    objects.iter().filter(|object| !object.is_null()).collect()
}
