# Nearly every value of the chart. scripts/test-manifests adds the CA bundles.
image: {repository: registry.example.com/webhook-tap, tag: 20260101, pullPolicy: Always}
imagePullSecrets: [{name: registry-login}]
upstream: {url: "https://policy.policy.svc:443", serverName: policy.example.com}
webhooks:
  - {name: policy.example.com, path: /validate, type: validating, failurePolicy: Ignore, configuration: policy}
  - {name: other.example.com}
otlp:
  endpoint: https://collector.monitoring.svc:4317
  protocol: grpc
  headersSecret: {name: otlp-login}
  resourceAttributes: {k8s.cluster.name: test, "a=b": "5%, or %41"}
networkPolicy: {from: [{ipBlock: {cidr: 172.16.0.0/28}}]}
replicas: 3
podDisruptionBudget: {maxUnavailable: 34%}
shutdownDelaySeconds: 20
ports: {https: 10250, admin: 9090}
resources: {limits: {memory: 1Gi}}
serviceMonitor: {labels: {release: prometheus}}
prometheusRule: {labels: {release: prometheus}}
grafanaDashboard: {enabled: true, labels: {team: platform}, annotations: {grafana_folder: Admission}}
topologySpreadConstraints:
  - {topologyKey: rack, maxSkew: 1, whenUnsatisfiable: DoNotSchedule, labelSelector: {matchLabels: {team: platform}}}
tolerations: [{key: dedicated, operator: Exists}]
nodeSelector: {kubernetes.io/os: linux}
affinity:
  nodeAffinity:
    preferredDuringSchedulingIgnoredDuringExecution:
      - {weight: 1, preference: {matchExpressions: [{key: dedicated, operator: Exists}]}}
priorityClassName: system-cluster-critical
podLabels: {team: platform}
podAnnotations: {prometheus.io/scrape: "true"}
podSecurityContext: {runAsUser: null, runAsGroup: null}
extraArgs: [--client-ca=/callers/ca.crt]
extraEnv: [{name: OTEL_SERVICE_NAME, value: policy-tap}]
extraVolumes: [{name: callers, configMap: {name: callers}}]
extraVolumeMounts: [{name: callers, mountPath: /callers}]
