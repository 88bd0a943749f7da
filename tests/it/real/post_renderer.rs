//! The post-renderer under Helm 4, on a real apiserver.

use serde_json::{Value, json};
use tempfile::TempDir;

use super::sidecar::with_namespace;
use crate::inject::fixture;
use crate::support::apiserver::Apiserver;
use crate::support::assert_contains;
use crate::support::node::IMAGE;
use crate::support::process::run;

const DEPLOYMENT: &str = "/apis/apps/v1/namespaces/hooks/deployments/guarded";
const SERVICE: &str = "/api/v1/namespaces/hooks/services/guarded";
const POLICY: &str = "/apis/networking.k8s.io/v1/namespaces/hooks/networkpolicies/guarded";
const ROLE: &str = "/apis/rbac.authorization.k8s.io/v1/namespaces/hooks/roles/guarded-webhook-tap";
/// It has the Service's labels, as the one from `helm create` does.
const TEST_POD: &str = "{apiVersion: v1, kind: Pod, metadata: \
    {name: test, labels: {app: guarded}, annotations: {helm.sh/hook: test}}, \
    spec: {containers: [{name: test, image: test}]}}";

struct Release {
    apiserver: Apiserver,
    home: TempDir,
}

impl Release {
    fn of(manifests: &str) -> Self {
        let home = TempDir::with_prefix("with space").unwrap();
        let templates = home.path().join("chart/templates");
        std::fs::create_dir_all(&templates).unwrap();
        // As in most charts, only the webhook's configuration names the namespace.
        let manifests = manifests
            .replace("\n  namespace: hooks", "")
            .replace("guarded:1", "guarded:{{ .Values.tag }}");
        for (name, text) in [
            (
                "../Chart.yaml",
                "{apiVersion: v2, name: guarded, version: 1.0.0}",
            ),
            ("../values.yaml", "tag: 1"),
            ("all.yaml", &manifests),
            ("test.yaml", TEST_POD),
        ] {
            std::fs::write(templates.join(name), text).unwrap();
        }
        let release = Self {
            apiserver: with_namespace(),
            home,
        };
        run(release.at_home(&mut release.apiserver.webhook_tap("helm-plugin")));
        release
    }

    fn at_home<'a>(&self, command: &'a mut std::process::Command) -> &'a mut std::process::Command {
        for name in ["HELM_CACHE_HOME", "HELM_CONFIG_HOME", "HELM_DATA_HOME"] {
            command.env(name, self.home.path());
        }
        command
            .env_remove("HELM_PLUGINS")
            .env("KUBECONFIG", self.apiserver.kubeconfig())
            .current_dir(&self.home)
    }

    fn helm(&self, arguments: &str) -> Result<(), String> {
        let mut command = std::process::Command::new("helm");
        self.at_home(&mut command).args(["--namespace", "hooks"]);
        let output = command.args(arguments.split_whitespace()).output().unwrap();
        if output.status.success() {
            Ok(())
        } else {
            Err(String::from_utf8_lossy(&output.stderr).into())
        }
    }

    fn tapped(&self, arguments: &str, flags: &str) -> Result<(), String> {
        let flags = format!("--image={IMAGE} --kube-version=1.34 --port=18443 {flags}");
        let flags = flags
            .split_whitespace()
            .map(|flag| format!(" --post-renderer-args={flag}"));
        self.helm(&format!(
            "{arguments} --post-renderer webhook-tap{}",
            flags.collect::<String>()
        ))
    }

    fn specs(&self) -> Value {
        json!([DEPLOYMENT, SERVICE, POLICY].map(|path| self.apiserver.get(path)["spec"].take()))
    }

    /// The webhook's image, the sidecar's, the Service's target, and how many ports the policy admits.
    fn state(&self) -> Value {
        let specs = self.specs();
        let pod = &specs[0]["template"]["spec"];
        let admitted = specs[2]["ingress"][0]["ports"].as_array().unwrap().len();
        json!([
            pod["containers"][0]["image"],
            pod["initContainers"][0]["image"],
            specs[1]["ports"][0]["targetPort"],
            admitted
        ])
    }
}

#[test]
#[ignore = "needs kube-apiserver and helm: run scripts/test"]
fn the_sidecar_survives_upgrades_and_rollbacks_and_leaves_nothing_behind() {
    let release = Release::of(&fixture("policy-by-name.yaml"));
    let secret = "--tls-secret=guarded-tls";
    let with_sidecar = |tag: u8| json!([format!("example.com/guarded:{tag}"), IMAGE, "https", 2]);
    for mode in ["--server-side=true", "--server-side=false"] {
        let upgrade = |tag: u8| format!("upgrade --install guarded ./chart {mode} --set tag={tag}");
        release.tapped(&upgrade(1), secret).unwrap();
        assert_eq!(release.state(), with_sidecar(1));
        assert_eq!(release.apiserver.get(ROLE)["kind"], "Role");
        release.tapped(&upgrade(2), secret).unwrap();
        assert_eq!(release.state(), with_sidecar(2));
        release.helm("rollback guarded 1").unwrap();
        assert_eq!(release.state(), with_sidecar(1));

        release
            .tapped(&upgrade(1), &format!("{secret} --remove --stage=pods"))
            .unwrap();
        assert_eq!(
            release.state(),
            json!(["example.com/guarded:1", null, "https", 2])
        );
        release.helm(&upgrade(1)).unwrap();
        assert_eq!(
            release.state(),
            json!(["example.com/guarded:1", null, "https", 1])
        );
        assert_eq!(release.apiserver.get(ROLE)["code"], 404);
        let plain = release.specs();
        assert!(!plain.to_string().contains("tap"), "{plain}");

        release.tapped(&upgrade(3), "").unwrap();
        assert_eq!(release.state(), with_sidecar(3));
        release.helm("rollback guarded").unwrap();
        assert_eq!(release.specs(), plain);
        release.helm("uninstall guarded").unwrap();
    }
}

#[test]
#[ignore = "needs kube-apiserver and helm: run scripts/test"]
fn a_numbered_port_takes_an_upgrade_for_each_stage() {
    let release = Release::of(
        &fixture("policy-by-name.yaml").replace("targetPort: https", "targetPort: 9443"),
    );
    let (upgrade, image) = ("upgrade --install guarded ./chart", "example.com/guarded:1");
    release.helm(upgrade).unwrap();
    let plain = release.specs();
    assert_contains(
        release.tapped(upgrade, "").unwrap_err(),
        &["--stage pods", "by number"],
    );
    assert_eq!(release.specs(), plain);
    release.tapped(upgrade, "--stage=pods").unwrap();
    assert_eq!(release.state(), json!([image, IMAGE, 9443, 2]));
    release.tapped(upgrade, "--stage=service").unwrap();
    assert_eq!(release.state(), json!([image, IMAGE, "webhook-tap", 2]));
    release.tapped(upgrade, "--remove --stage=service").unwrap();
    assert_eq!(release.state(), json!([image, IMAGE, 9443, 2]));
    release.helm(upgrade).unwrap();
    assert_eq!(release.specs(), plain);
}
