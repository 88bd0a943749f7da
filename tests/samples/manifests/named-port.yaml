# A webhook with a named port, a mounted certificate and a NetworkPolicy.
---
apiVersion: v1
kind: Service
metadata: {name: policy, namespace: hooks}
spec:
  selector: {app: policy}
  ports:
    - port: 443
      targetPort: https # by name
---
# An empty document.
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: policy
  namespace: hooks
  annotations: # none yet
spec:
  replicas: 2
  selector:
    matchLabels: &labels
      app: policy
  template:
    metadata:
      labels: *labels
    spec:
      containers:
        - name: opa
          image: localhost/opa:1
          args:
            - run
            - --server
            - --skip-version-check
            - --log-level=error
            - --addr=:8443
            - --tls-cert-file=/certs/tls.crt
            - --tls-private-key-file=/certs/tls.key
            - /policy.rego
          ports:
            - name: https
              containerPort: 8443
          readinessProbe:
            httpGet: {path: /health, port: https, scheme: HTTPS}
            periodSeconds: 1
          lifecycle:
            preStop:
              sleep: {seconds: 4} # while endpoints update
          resources:
            limits: {memory: 128Mi}
          volumeMounts:
            - {name: certs, mountPath: /certs, readOnly: true}

      # The certificate.
      volumes:
        - name: certs
          secret: {secretName: policy-tls}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {name: policy, namespace: hooks}
spec:
  podSelector: {}
  ingress:
    - ports: [{port: 8443}]
    - ports: [{port: 9090}]
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: policy
webhooks:
  - name: policy.example.com
    clientConfig:
      service: {name: policy, namespace: hooks}
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [configmaps]}
    objectSelector:
      matchLabels: {webhook: policy}
    admissionReviewVersions: [v1]
    sideEffects: None
