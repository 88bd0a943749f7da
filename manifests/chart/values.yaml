image:
  # Required, and set in a release's chart. From the source, build one with scripts/build-image and push it.
  repository: ""
  # Default: the chart's appVersion.
  tag: ""
  # sha256:…, to pin the image whatever its tag points at.
  digest: ""
  pullPolicy: IfNotPresent
# For example [{name: registry-login}].
imagePullSecrets: []

upstream:
  # Required. The webhook, with no path: https://NAME.NAMESPACE.svc:443
  url: ""
  # The CAs to trust, in PEM: the webhook's caBundle, decoded. Default: the image's roots.
  caBundle: ""
  # The name that the webhook's certificate must have. Default: the URL's host.
  serverName: ""

# A call does not say which webhook it is for, so name the one on each path. Without
# failurePolicy, a call that fails open is not counted as such and raises no alert.
webhooks: []
#  - name: policy.example.com
#    path: /validate
#    type: validating
#    failurePolicy: Ignore
#    configuration: policy

# The certificate that the proxy serves, for the name SERVICE.NAMESPACE.svc. With neither
# existingSecret nor certManager, the chart signs one and keeps it over upgrades. That needs a
# cluster to ask, so `helm template` and Argo CD must be given one of the two.
tls:
  # A Secret with tls.crt and tls.key.
  existingSecret: ""
  certManager:
    enabled: false
    # For example {kind: ClusterIssuer, name: internal}. Default: a CA for this release alone.
    issuerRef: {}
  selfSigned:
    days: 3650

# Whoever can call the proxy can call the webhook, so a NetworkPolicy keeps ports.https to the same callers.
networkPolicy:
  # False if anyone may call the webhook, or if you guard the proxy's pods in another way.
  enabled: true
  # The peers to admit, for example [{ipBlock: {cidr: 172.16.0.0/28}}]. Default: those that the webhook's own
  # NetworkPolicies admit at each install or upgrade. `helm template` and Argo CD cannot read those.
  from: []

otlp:
  # Export is off until this is set.
  endpoint: ""
  # http/protobuf or grpc.
  protocol: http/protobuf
  # The collector's CAs, in PEM. Default: the image's roots.
  caBundle: ""
  # A Secret whose key holds NAME=VALUE,… It is read when a pod starts.
  headersSecret:
    name: ""
    key: headers
  # Added to the pod's identity, for example {k8s.cluster.name: production}.
  resourceAttributes: {}

replicas: 2
podDisruptionBudget:
  enabled: true
  maxUnavailable: 1
# How long a pod keeps serving after SIGTERM, while the apiserver learns that it is leaving.
shutdownDelaySeconds: 10

ports:
  # The apiserver connects here, so a control-plane firewall must admit it.
  https: 8443
  # /healthz, /readyz and /metrics.
  admin: 8080
# For a control plane that cannot reach pod addresses. It needs the `privileged` Pod Security
# level, both ports free on the nodes, and one node more than there are replicas.
hostNetwork: false

# No CPU limit, since throttling would add to the latency of every call.
resources:
  requests:
    cpu: 50m
    memory: 64Mi
  limits:
    memory: 256Mi

serviceMonitor:
  enabled: false
  interval: 30s
  labels: {}
# The rules cover every proxy that Prometheus scrapes, so turn them on in one release only.
prometheusRule:
  enabled: false
  labels: {}
# A ConfigMap labelled grafana_dashboard=1, for Grafana's sidecar. It too belongs in one release only.
grafanaDashboard:
  enabled: false
  # Default: the release's. Name Grafana's if its sidecar watches no other.
  namespace: ""
  labels: {}
  annotations: {}

# Default: spread over nodes and zones where that is possible.
topologySpreadConstraints: []
tolerations: []
nodeSelector: {}
affinity: {}
priorityClassName: ""
podLabels: {}
podAnnotations: {}
# On OpenShift, set runAsUser and runAsGroup to null.
podSecurityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  seccompProfile:
    type: RuntimeDefault

# More flags of `webhook-tap proxy`, and what they need.
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
