# What a person needs for each command. Bind the ones that fit.
---
# `check`, `drill`, `top`, `tail`, `status`, and `inject` from a live cluster.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: webhook-tap-read
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [get, list, watch]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [get, list, watch]
  - apiGroups: [apiregistration.k8s.io]
    resources: [apiservices]
    verbs: [list]
  - apiGroups: [""]
    resources: [namespaces, services, pods, pods/log]
    verbs: [get, list, watch]
  - apiGroups: [apps]
    resources: [deployments, statefulsets, daemonsets]
    verbs: [list]
  # With these, `check` says more of a fault's cause.
  - apiGroups: [""]
    resources: [events, nodes]
    verbs: [get, list]
  - apiGroups: [batch]
    resources: [jobs]
    verbs: [list]
  - apiGroups: [cert-manager.io]
    resources: [certificates]
    verbs: [get]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [list]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [list]
  # For `top`, to count the apiservers.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [list]
  - nonResourceURLs: [/metrics]
    verbs: [get]
---
# With the role above: `bypass`, `detach` and `attach --local`. Whoever may write webhook
# configurations can see and change every object that is written, so treat this as cluster-admin.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: webhook-tap-redirect
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations, validatingwebhookconfigurations]
    verbs: [create, patch, delete]
  - apiGroups: [apiextensions.k8s.io]
    resources: [customresourcedefinitions]
    verbs: [patch]
  # Only ever as a dry run.
  - apiGroups: [""]
    resources: [configmaps]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods/portforward]
    verbs: [get, create]
  # For `check`, to see whether the apiserver can connect to a webhook's pods.
  - apiGroups: [""]
    resources: [services/proxy]
    verbs: [get]
---
# With both roles above: `trace`, to see each admission policy, and to send a pod as its controller.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: webhook-tap-trace
rules:
  - apiGroups: [admissionregistration.k8s.io]
    resources: [validatingadmissionpolicies, validatingadmissionpolicybindings]
    verbs: [get, list, create, delete]
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingadmissionpolicies, mutatingadmissionpolicybindings]
    verbs: [list]
  - apiGroups: [apps, batch]
    resources: [deployments, replicasets, statefulsets, daemonsets, jobs, cronjobs]
    verbs: [get, list]
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames:
      - deployment-controller
      - replicaset-controller
      - statefulset-controller
      - daemon-set-controller
      - cronjob-controller
      - job-controller
      - replication-controller
    verbs: [impersonate]
---
# With the first two roles: `attach` with pods, and `bench --in-cluster`.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: webhook-tap-pods
rules:
  - apiGroups: [""]
    resources: [serviceaccounts]
    verbs: [create, delete]
  - apiGroups: [""]
    resources: [pods, secrets, services]
    verbs: [create, patch, delete]
  - apiGroups: [discovery.k8s.io]
    resources: [endpointslices]
    verbs: [create, patch, delete]
  - apiGroups: [networking.k8s.io]
    resources: [networkpolicies]
    verbs: [get, create, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [roles, rolebindings, clusterroles, clusterrolebindings]
    verbs: [create, delete]
  # Only with no image: to upload the binary, and to see which architecture it must have.
  - apiGroups: [""]
    resources: [pods/exec]
    verbs: [get, create]
  - apiGroups: [""]
    resources: [nodes]
    verbs: [list]
