apiVersion: v2
name: webhook-tap
description: A proxy in front of an admission webhook that shows what happened to each call, and why
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.29.0-0"
keywords: [admission, webhook, opentelemetry, proxy]
