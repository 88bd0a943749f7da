apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: policy
  annotations:
    # With certs/cert-manager.yaml, this fills in caBundle. Without cert-manager it does nothing.
    cert-manager.io/inject-ca-from: policy/policy
webhooks:
  - name: policy.example.com
    admissionReviewVersions: [v1]
    sideEffects: None
    failurePolicy: Fail
    timeoutSeconds: 5
    clientConfig:
      service: {namespace: policy, name: policy, path: /}
    # Namespaces opt in, so that the example can block nothing else in the cluster.
    namespaceSelector:
      matchLabels: {policy.example.com/enforce: "true"}
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [configmaps]
        operations: [CREATE, UPDATE]
