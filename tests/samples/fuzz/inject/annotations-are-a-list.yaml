# A webhook with little else.
kind: ValidatingWebhookConfiguration
apiVersion: admissionregistration.k8s.io/v1
metadata: {name: c}
webhooks:
- name: a.b.c
  clientConfig: {service: {name: s, namespace: ns, path: /v}}
---
kind: Service
apiVersion: v1
metadata: &m {name: s, namespace: ns}
spec:
  selector: {app: a}
  ports:
  - port: 443
    targetPort: 8443 # by number
---
kind: Deployment
apiVersion: apps/v1
metadata:
  name: d
  namespace: ns
  annotations: []
spec:
  template:
    metadata:
      labels: &labels {app: a}
    spec:
      containers:
      - name: w
        ports: [{containerPort: 8443}]
        volumeMounts:
        - {name: tls, mountPath: /tls}
      volumes:
      - name: tls
        secret: {secretName: tls}
