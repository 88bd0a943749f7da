---
{apiVersion: v1, kind: Service, metadata: {name: hook, namespace: policy}, spec: {selector: {app: policy}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: hook, namespace: policy}
spec: {template: {metadata: {labels: {app: policy}}, spec: {containers: [{name: hook}]}}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: policy}
webhooks:
  - name: policy.example.com
    clientConfig: {service: {name: hook, namespace: policy}}
    rules: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}]
    matchConditions: [{name: others, expression: "request.namespace != 'policy'"}]
---
{apiVersion: v1, kind: Service, metadata: {name: hook, namespace: mesh}, spec: {selector: {app: mesh}}}
---
apiVersion: apps/v1
kind: Deployment
metadata: {name: hook, namespace: mesh}
spec: {template: {metadata: {labels: {app: mesh}}, spec: {containers: [{name: hook}]}}}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata: {name: mesh}
webhooks:
  - name: mesh.example.com
    clientConfig: {service: {name: hook, namespace: mesh}}
    rules: [{operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}]
    matchConditions: [{name: others, expression: "request.namespace != 'mesh'"}]
