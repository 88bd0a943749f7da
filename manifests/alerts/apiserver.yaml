# A Prometheus rule file on the apiserver's own metrics. These fire for calls that never reach a proxy,
# and need none.
groups:
  - name: admission-webhooks
    rules:
      # A series is born at its first failure, where increase() sees nothing, so one that is new counts
      # in full. The apiserver must have been scraped ten minutes ago, or an old series would look new.
      - alert: AdmissionWebhookFailingOpen
        expr: |
          sum by (name) (
            (
              apiserver_admission_webhook_fail_open_count
              unless apiserver_admission_webhook_fail_open_count offset 10m
              and on (job, instance) up offset 10m == 1
            )
            or increase(apiserver_admission_webhook_fail_open_count[10m])
          ) > 0
        labels:
          severity: warning
        annotations:
          summary: Requests are admitted without the verdict of {{ $labels.name }}
          description: Run webhook-tap check {{ $labels.name }} --probe. The audit log names the objects.

      - alert: AdmissionWebhookFailingClosed
        expr: |
          sum by (name) (
            rate(apiserver_admission_webhook_rejection_count{error_type="calling_webhook_error"}[5m])
          ) > 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Requests are refused because calls to {{ $labels.name }} fail
          description: Run webhook-tap check {{ $labels.name }} --probe.

      - alert: AdmissionWebhookSlow
        expr: |
          sum by (name) (rate(apiserver_admission_webhook_admission_duration_seconds_sum[5m]))
          / sum by (name) (rate(apiserver_admission_webhook_admission_duration_seconds_count[5m]))
          > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Calls to {{ $labels.name }} take over a second on average
          description: Run webhook-tap top, and then webhook-tap check {{ $labels.name }} --probe.
