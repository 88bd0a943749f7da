# For a chart: a Job that ends when every apiserver gets an answer from the webhook, and otherwise fails
# with the cause in its log. Change the webhook's name, the image, and the resource that the probe may create.
---
apiVersion: v1
kind: ServiceAccount
metadata: {name: wait-for-webhook, namespace: hooks}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {name: wait-for-webhook}
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [get, list]
  - apiGroups: ["", apps, discovery.k8s.io, coordination.k8s.io]
    resources: [namespaces, services, pods, events, deployments, endpointslices, leases]
    verbs: [get, list]
  - nonResourceURLs: [/metrics]
    verbs: [get]
  # What the webhook covers. The probe creates it only as a dry run.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {name: wait-for-webhook}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: wait-for-webhook}
subjects:
  - {kind: ServiceAccount, name: wait-for-webhook, namespace: hooks}
---
apiVersion: batch/v1
kind: Job
metadata:
  name: wait-for-webhook
  namespace: hooks
  annotations:
    helm.sh/hook: post-install,post-upgrade
spec:
  backoffLimit: 0
  template:
    spec:
      serviceAccountName: wait-for-webhook
      restartPolicy: Never
      containers:
        - name: check
          image: localhost/webhook-tap:1
          args: [check, policy.example.com, --probe, --wait, 2m]
          securityContext:
            allowPrivilegeEscalation: false
            runAsNonRoot: true
            capabilities: {drop: [ALL]}
            seccompProfile: {type: RuntimeDefault}
