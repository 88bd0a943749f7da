//! Running our binary in a stock image, for users who have no image of ours.
//!
//! The container starts as a shell that waits. The binary arrives over exec in an emptyDir, where
//! a container that restarts finds it again, and then takes the shell's place as PID 1.

mod archive;
mod binary;
mod choose;
mod exec;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use futures_util::future::try_join;
use k8s_openapi::api::core::v1::Pod;
use serde_json::{Value, json};
use tokio::time::timeout;

use super::status::{START_TIMEOUT, wait_until_running};
use crate::cluster::permissions::Permission;
use crate::cluster::{Cluster, HasMetadata, kinds};
use crate::util::text::printable;
use crate::util::units::show_size;
use archive::{LAUNCHER, LazyArchive};
#[cfg(any(test, fuzzing))]
pub use binary::ElfLayout;
use binary::{Architecture, LinuxBinary};

/// The stock image that the binary is uploaded into. The digest is that of the index, which covers
/// every architecture.
pub const BASE_IMAGE: &str = "docker.io/library/busybox:1.37.0\
    @sha256:a7dbc319b1438115a207e11930dc4bb3e643dcb3ec0bdd694bb36cd8fad289ec";

/// How long a pod waits for its binary before it ends.
pub const UPLOAD_DEADLINE: Duration = Duration::from_secs(300);
/// How long the upload itself may take, once the pod runs.
const UPLOAD_TIMEOUT: Duration = UPLOAD_DEADLINE.saturating_sub(START_TIMEOUT);
/// Where the pod's emptyDir for the binary is mounted.
const FOLDER: &str = "/opt/webhook-tap";
/// The name that the launcher gets once all has been checked.
const CHECKED_LAUNCHER: &str = "start";
const ARCHITECTURE_LABEL: &str = "kubernetes.io/arch";
const OS_LABEL: &str = "kubernetes.io/os";

/// A stock image, and the binaries that can be uploaded into it.
#[derive(Clone)]
pub struct BinaryUpload {
    base_image: String,
    /// The binaries: at least one, and each for another architecture.
    programs: Vec<(LinuxBinary, LazyArchive)>,
}

impl BinaryUpload {
    /// Finds the binaries that fit the nodes, and refuses if none does. It changes nothing.
    pub async fn prepare(
        cluster: &Cluster,
        base_image: Option<String>,
        binary: Option<PathBuf>,
    ) -> Result<Self> {
        let programs = choose::for_nodes(cluster, binary.as_deref()).await?;
        let with_archive = |program: LinuxBinary| (program.clone(), archive::lazily(program));
        Ok(Self {
            base_image: base_image.unwrap_or_else(|| BASE_IMAGE.into()),
            programs: programs.into_iter().map(with_archive).collect(),
        })
    }

    /// The permissions that the upload takes. A WebSocket is opened by a GET, for which newer
    /// apiservers demand `create` too.
    pub fn permissions(&self, namespace: &str) -> Vec<Permission> {
        let exec = |verb| Permission::new(verb, kinds::EXECS, namespace, "");
        vec![exec("get"), exec("create")]
    }

    /// The upload as a step of a plan.
    pub fn describe(&self) -> String {
        let describe = |(program, _): &(LinuxBinary, _)| program.to_string();
        let programs: Vec<_> = self.programs.iter().map(describe).collect();
        format!(
            "upload {} over exec into the stock image {}, check its SHA-256 there, and run it",
            programs.join(" or "),
            self.base_image
        )
    }

    fn architectures(&self) -> Vec<&str> {
        let programs = self.programs.iter();
        programs
            .map(|(program, _)| program.architecture.label)
            .collect()
    }

    /// Changes a pod's spec so that it waits for its binary, on a node that can run it. The spec
    /// has its lists of volumes and mounts already.
    pub fn adapt(&self, spec: &mut Value) {
        let fits = json!({"matchExpressions": [
            {"key": OS_LABEL, "operator": "In", "values": ["linux"]},
            {"key": ARCHITECTURE_LABEL, "operator": "In", "values": self.architectures()},
        ]});
        spec["affinity"]["nodeAffinity"] = json!({
            "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [fits]},
        });
        if let Some(volumes) = spec["volumes"].as_array_mut() {
            volumes.push(json!({"name": "binary", "emptyDir": {}}));
        }
        let container = &mut spec["containers"][0];
        container["image"] = self.base_image.as_str().into();
        container["command"] = json!(["sh", "-c", waiting_script(FOLDER, UPLOAD_DEADLINE), "sh"]);
        if let Some(mounts) = container["volumeMounts"].as_array_mut() {
            mounts.push(json!({"name": "binary", "mountPath": FOLDER}));
        }
    }

    /// Uploads the binary into a pod that `adapt` has prepared, and ends once the pod is about to
    /// run it.
    #[tracing::instrument(name = "upload", skip_all)]
    pub async fn deliver(&self, cluster: &Cluster, pod: &Pod) -> Result<()> {
        let pack_meanwhile = async {
            if let [(_, only)] = self.programs.as_slice() {
                let _ = only.clone().await;
            }
            Ok(())
        };
        let running = async {
            let running = wait_until_running(cluster, pod).await;
            running.with_context(|| {
                let nodes = self.architectures().join(" or ");
                format!("the stock image (--base-image) did not start on a Linux node for {nodes}")
            })
        };
        try_join(running, pack_meanwhile).await?;
        let too_slow = |_| {
            let limit = humantime::format_duration(UPLOAD_TIMEOUT);
            Err(anyhow!("it took over {limit}; give --image REF instead"))
        };
        timeout(UPLOAD_TIMEOUT, self.send(cluster, pod))
            .await
            .unwrap_or_else(too_slow)
            .with_context(|| format!("cannot upload the binary to {}", pod.title()))
    }

    async fn send(&self, cluster: &Cluster, pod: &Pod) -> Result<()> {
        let (program, archive) = self.program_for(cluster, pod).await?;
        let archive = archive.clone().await.map_err(|why| anyhow!(why))?;
        let script = receiving_script(FOLDER, archive.bytes.len(), &archive.sha256);
        let version = exec::shell(cluster, pod, &script, &archive.bytes).await?;
        let size = show_size(archive.bytes.len() as u64);
        tracing::info!("uploaded {size} to {}", pod.title());
        if version.split_whitespace().nth(1) != Some(env!("CARGO_PKG_VERSION")) {
            tracing::warn!(
                "{} is {}, and this command is {}, so it may not know every flag",
                program.path.display(),
                printable(version.trim()),
                env!("CARGO_PKG_VERSION")
            );
        }
        Ok(())
    }

    /// The binary for the pod's machine. The pod is asked, since not everyone may read its node.
    async fn program_for(
        &self,
        cluster: &Cluster,
        pod: &Pod,
    ) -> Result<&(LinuxBinary, LazyArchive)> {
        if let [only] = self.programs.as_slice() {
            return Ok(only);
        }
        let machine = exec::shell(cluster, pod, "uname -m", &[]).await?;
        let architecture = Architecture::of_machine(machine.trim());
        let mut programs = self.programs.iter();
        match programs.find(|(program, _)| Some(program.architecture) == architecture) {
            Some(found) => Ok(found),
            None => bail!("no binary fits its machine, {:?}", machine.trim()),
        }
    }
}

/// The container's command, which waits for the launcher and then runs it. It gives up with code 0,
/// since the kubelet would restart a janitor that failed.
fn waiting_script(folder: &str, longest: Duration) -> String {
    let looks = longest.as_millis() / 200;
    format!(
        r#"trap 'exit 0' TERM
looks=0
until [ -e {folder}/{CHECKED_LAUNCHER} ]; do
  looks=$((looks + 1))
  if [ $looks -gt {looks} ]; then echo 'no binary was uploaded in time'; exit 0; fi
  sleep 0.2
done
exec sh {folder}/{CHECKED_LAUNCHER} "$@""#
    )
}

/// The script that takes the archive from stdin, checks it and unpacks it. It prints the binary's
/// version, and is safe to repeat. It reads a given length, because an apiserver of 1.29 cannot
/// pass on the end of stdin.
fn receiving_script(folder: &str, length: usize, sha256: &str) -> String {
    format!(
        r#"set -e
cd {folder}
if [ -e {CHECKED_LAUNCHER} ]; then exec sh ./{CHECKED_LAUNCHER} --version; fi
head -c {length} >$$.tgz
digest=$(sha256sum <$$.tgz)
if [ "${{digest%% *}}" != {sha256} ]; then echo 'what arrived has another SHA-256' >&2; exit 1; fi
tar -xzf $$.tgz
rm $$.tgz
sh ./{LAUNCHER} --version
mv {LAUNCHER} {CHECKED_LAUNCHER}"#
    )
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::fs::File;
    use std::process::{Command, Output};

    use tempfile::TempDir;

    use super::*;

    fn shell(script: &str) -> Command {
        let mut command = Command::new("sh");
        command.args(["-c", script, "sh"]);
        command
    }

    fn text(output: &Output) -> String {
        String::from_utf8_lossy(&[&*output.stdout, &*output.stderr].concat()).into()
    }

    #[test]
    fn only_an_upload_that_arrives_whole_is_run_and_a_pod_without_one_ends() {
        let pod = TempDir::new().unwrap();
        let wire = tempfile::NamedTempFile::new().unwrap();
        let folder = pod.path().to_str().unwrap();
        // It is linked dynamically, and takes `--version`.
        let program = LinuxBinary::inspect("/bin/bash".as_ref(), "bash").unwrap();
        let archive = archive::pack(&program).unwrap();
        let receive = |bytes: &[u8]| {
            std::fs::write(wire.path(), bytes).unwrap();
            let script = receiving_script(folder, archive.bytes.len(), &archive.sha256);
            let input = File::open(wire.path()).unwrap();
            shell(&script).stdin(input).output().unwrap()
        };
        let start = || {
            let mut container = shell(&waiting_script(folder, Duration::from_millis(200)));
            let output = container.args(["-c", "cat /proc/$$/maps; exit"]).output();
            output.unwrap()
        };

        let mut flipped = archive.bytes.clone();
        flipped[4] ^= 1;
        for damaged in [&flipped, &archive.bytes[..1000]] {
            let refused = receive(damaged);
            assert!(!refused.status.success() && text(&refused).contains("another SHA-256"));
        }
        let gave_up = start();
        assert!(gave_up.status.success() && text(&gave_up).contains("no binary was uploaded"));

        for _repeated in 0..2 {
            let received = receive(&archive.bytes);
            assert!(received.status.success(), "{}", text(&received));
            assert!(text(&start()).contains(&format!("{folder}/webhook-tap")));
        }
        assert!(text(&start()).contains(&format!("{folder}/lib/libc.")));
    }
}
