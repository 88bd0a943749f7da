# A lone replica on port 443, which it is given in a variable. Its rollout stops the old pod first.
apiVersion: apps/v1
kind: Deployment
metadata: {name: identity, namespace: hooks}
spec:
  selector:
    matchLabels: {app: identity}
  strategy:
    rollingUpdate: {maxUnavailable: 1}
  template:
    metadata:
      labels: {app: identity}
    spec:
      containers:
        - name: server
          image: example.com/identity:1
          env:
            - name: WEBHOOK_LISTEN
              value: :443
            - {name: SERVICE_PORT, value: "443"}
          resources:
            limits: {cpu: 200m}
          volumeMounts:
            - {name: cert, mountPath: /etc/certs}
      volumes:
        - name: cert
          secret: {secretName: identity-cert}
---
apiVersion: v1
kind: Service
metadata: {name: identity, namespace: hooks}
spec:
  selector: {app: identity}
  ports:
    - {port: 443, targetPort: 443}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata: {name: identity}
webhooks:
  - name: identity.example.com
    clientConfig:
      service: {name: identity, namespace: hooks, path: /mutate}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    failurePolicy: Ignore
    admissionReviewVersions: [v1]
    sideEffects: None
