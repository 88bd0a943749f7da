# A data plane whose pod also serves a webhook, on a port that is targeted by number. Like
# `helm template` output, it names no namespace.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: edge
spec:
  selector:
    matchLabels:
      app: edge
  template:
    metadata:
      labels:
        app: edge
    spec:
      containers:
      - name: edge
        image: localhost/edge:1
        args:
        - --default-ssl-certificate=/site/tls.crt
        - --webhook-port
        - "8443"
        - --webhook-certificate=/usr/local/admission/cert
        - --webhook-key=/usr/local/admission/key
        ports:
        - containerPort: 8080
        - containerPort: 8443
        livenessProbe:
          tcpSocket:
            port: 8443
        securityContext:
          runAsUser: 101
        volumeMounts:
        - name: site
          mountPath: /site
        - name: admission
          mountPath: /usr/local/admission/
      volumes:
      - name: site
        secret:
          secretName: site-tls
      - name: admission
        secret:
          secretName: edge-admission
---
apiVersion: v1
kind: Service
metadata:
  name: edge
spec:
  selector:
    app: edge
  ports:
  - name: http
    port: 80
    targetPort: 8080
  - name: webhook
    port: 443
    targetPort: 8443
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: edge
webhooks:
- name: routes.example.com
  failurePolicy: Ignore
  clientConfig:
    service:
      name: edge
      namespace: hooks
      path: /routes/
  admissionReviewVersions: [v1]
  sideEffects: None
