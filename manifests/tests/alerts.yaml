# promtool test rules manifests/tests/alerts.yaml
rule_files: [../chart/files/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: failing open fires for a series born at 1, and ends ten minutes later
    interval: 1m
    input_series:
      - series: &scraped webhook_tap_empty_connections_total{namespace="ns",job="tap",instance="a"}
        values: 0x60
      - series: &open webhook_tap_calls_total{namespace="ns",job="tap",instance="a",webhook="policy",outcome="failed",cause="timeout",effect="failed_open"}
        values: _x20 1x40
    alert_rule_test:
      - {alertname: WebhookTapFailingOpen, eval_time: 19m}
      - alertname: WebhookTapFailingOpen
        eval_time: 20m
        exp_alerts: &failing-open
          - exp_labels: {severity: warning, namespace: ns, webhook: policy, cause: timeout}
            exp_annotations:
              summary: Requests are admitted without the verdict of policy
              description: >-
                Calls failed with timeout in the last 10 minutes, and failurePolicy is Ignore.
                The records whose effect is failed_open name the objects.
      - {alertname: WebhookTapFailingOpen, eval_time: 29m, exp_alerts: *failing-open}
      - {alertname: WebhookTapFailingOpen, eval_time: 31m}

  - name: failing open fires for a pod that was scraped only once
    interval: 1m
    input_series:
      - {series: *scraped, values: _x20 0 stale}
      - {series: *open, values: _x20 1 stale}
    alert_rule_test:
      - {alertname: WebhookTapFailingOpen, eval_time: 25m, exp_alerts: *failing-open}
      - {alertname: WebhookTapFailingOpen, eval_time: 31m}

  - name: failing open fires when an old series grows
    interval: 1m
    input_series:
      - {series: *scraped, values: 0x60}
      - {series: *open, values: 3x29 4x30}
    alert_rule_test:
      - {alertname: WebhookTapFailingOpen, eval_time: 29m}
      - {alertname: WebhookTapFailingOpen, eval_time: 30m, exp_alerts: *failing-open}
      - {alertname: WebhookTapFailingOpen, eval_time: 41m}

  - name: failing open fires when a restarted proxy counts up to its old value
    interval: 1m
    input_series:
      - {series: *scraped, values: 0x60}
      - {series: *open, values: 1x19 stale _x19 1x20}
    alert_rule_test:
      - {alertname: WebhookTapFailingOpen, eval_time: 25m}
      - {alertname: WebhookTapFailingOpen, eval_time: 40m, exp_alerts: *failing-open}

  - name: failing open does not take a gap in the scrapes for a new series
    interval: 1m
    input_series:
      - {series: *scraped, values: 0x19 stale _x14 0x25}
      - {series: *open, values: 1x19 stale _x14 1x25}
    alert_rule_test:
      - {alertname: WebhookTapFailingOpen, eval_time: 35m}
      - {alertname: WebhookTapFailingOpen, eval_time: 44m}

  - name: failing open ignores calls that fail closed
    interval: 1m
    input_series:
      - {series: *scraped, values: 0x20}
      - series: webhook_tap_calls_total{namespace="ns",job="tap",instance="a",webhook="policy",outcome="failed",cause="timeout",effect="rejected"}
        values: 1+5x20
    alert_rule_test:
      - {alertname: WebhookTapFailingOpen, eval_time: 5m}
      - {alertname: WebhookTapFailingOpen, eval_time: 20m}

  - name: may be failing open fires for one rejected certificate, with no webhook named, and again for the next
    interval: 1m
    input_series:
      - {series: *scraped, values: 0x60}
      - series: &refused webhook_tap_calls_total{namespace="ns",job="tap",instance="a",outcome="failed",cause="caller_rejected_certificate",effect="unknown"}
        values: _x20 1x19 2x20
    alert_rule_test:
      - {alertname: WebhookTapMayBeFailingOpen, eval_time: 19m}
      - alertname: WebhookTapMayBeFailingOpen
        eval_time: 20m
        exp_alerts: &may-be-open
          - exp_labels: {severity: warning, namespace: ns, cause: caller_rejected_certificate}
            exp_annotations:
              summary: Requests may be admitted without the verdict of a webhook
              description: >-
                Calls failed with caller_rejected_certificate in the last 10 minutes, and their effect is unknown.
                If the caller is the apiserver and failurePolicy is Ignore, they were admitted unchecked.
                Run webhook-tap check, and give the proxy the policy with --webhook.
      - {alertname: WebhookTapFailingOpen, eval_time: 20m}
      - {alertname: WebhookTapMayBeFailingOpen, eval_time: 29m, exp_alerts: *may-be-open}
      - {alertname: WebhookTapMayBeFailingOpen, eval_time: 31m}
      - {alertname: WebhookTapMayBeFailingOpen, eval_time: 40m, exp_alerts: *may-be-open}
      - {alertname: WebhookTapMayBeFailingOpen, eval_time: 51m}

  - name: may be failing open does not take a gap in the scrapes for a new series
    interval: 1m
    input_series:
      - {series: *scraped, values: 0x19 stale _x14 0x25}
      - {series: *refused, values: 1x19 stale _x14 1x25}
    alert_rule_test:
      - {alertname: WebhookTapMayBeFailingOpen, eval_time: 35m}
      - {alertname: WebhookTapMayBeFailingOpen, eval_time: 44m}

  - name: may be failing open fires for a timeout, and not for a known effect, plain HTTP, a caller that left or a probe
    interval: 1m
    input_series:
      - {series: *scraped, values: 0x20}
      - series: webhook_tap_calls_total{namespace="ns",job="tap",instance="a",webhook="policy",outcome="failed",cause="timeout",effect="unknown"}
        values: 1+5x20
      - series: webhook_tap_calls_total{namespace="ns",job="tap",instance="a",webhook="policy",outcome="failed",cause="caller_rejected_certificate",effect="rejected"}
        values: 1+5x20
      - series: webhook_tap_calls_total{namespace="ns",job="tap",instance="a",webhook="policy",outcome="failed",cause="caller_rejected_certificate",effect="failed_open"}
        values: 1+5x20
      - series: webhook_tap_calls_total{namespace="ns",job="tap",instance="a",webhook="policy",outcome="failed",cause="caller_spoke_http",effect="unknown"}
        values: 1+5x20
      - series: webhook_tap_calls_total{namespace="ns",job="tap",instance="a",webhook="policy",outcome="failed",cause="caller_cancelled",effect="unknown"}
        values: 1+5x20
      - series: webhook_tap_calls_total{namespace="ns",job="tap",instance="a",webhook="policy",outcome="forwarded",effect="unknown"}
        values: 1+5x20
    alert_rule_test:
      - alertname: WebhookTapMayBeFailingOpen
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ns, webhook: policy, cause: timeout}
            exp_annotations:
              summary: Requests may be admitted without the verdict of policy
              description: >-
                Calls failed with timeout in the last 10 minutes, and their effect is unknown.
                If the caller is the apiserver and failurePolicy is Ignore, they were admitted unchecked.
                Run webhook-tap check, and give the proxy the policy with --webhook.

  - name: near the deadline fires when a tenth of the calls stay slow
    interval: 1m
    input_series:
      - series: &all webhook_tap_budget_used_ratio_count{namespace="ns",webhook="policy"}
        values: 0+1000x30
      - series: &fast webhook_tap_budget_used_ratio_bucket{namespace="ns",webhook="policy",le="0.8"}
        values: 0+900x30
    alert_rule_test:
      - {alertname: WebhookTapNearDeadline, eval_time: 9m}
      - alertname: WebhookTapNearDeadline
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ns, webhook: policy}
            exp_annotations:
              summary: Calls to policy are close to timing out
              description: 10% of calls use over 80% of their timeout. The timing in their records shows which phase is slow.

  - name: near the deadline ignores a few slow calls, and then an idle webhook
    interval: 1m
    input_series:
      - {series: *all, values: 0+1000x20 20000x20}
      - {series: *fast, values: 0+995x20 19900x20}
    alert_rule_test:
      - {alertname: WebhookTapNearDeadline, eval_time: 20m}
      - {alertname: WebhookTapNearDeadline, eval_time: 40m}

  - name: certificate expiring fires within a week of the end and after it, until the renewal
    interval: 1m
    input_series:
      # Three days after the 20th minute, then renewed.
      - series: webhook_tap_certificate_expiry_timestamp_seconds{namespace="ns",job="tap",certificate="serving"}
        values: 260400x20 7776000x10
      - series: webhook_tap_certificate_expiry_timestamp_seconds{namespace="ns",job="tap",certificate="upstream"}
        values: 60x20 7776000x10
      # Eight days.
      - series: webhook_tap_certificate_expiry_timestamp_seconds{namespace="ns",job="tap",certificate="upstream_ca"}
        values: 691200x30
    alert_rule_test:
      - alertname: WebhookTapCertificateExpiring
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ns, job: tap, certificate: serving}
            exp_annotations:
              summary: The serving certificate of tap needs renewing
              description: It expires in 3d 0h 0m 0s.
          - exp_labels: {severity: warning, namespace: ns, job: tap, certificate: upstream}
            exp_annotations:
              summary: The upstream certificate of tap needs renewing
              description: It has expired.
      - {alertname: WebhookTapCertificateExpiring, eval_time: 22m}

  - name: telemetry dropped fires for a steady loss, not for one burst or an old one
    interval: 1m
    input_series:
      - series: webhook_tap_dropped_total{namespace="ns",job="tap",what="spans"}
        values: 0+50x30
      - series: webhook_tap_dropped_total{namespace="ns",job="tap",what="log_lines"}
        values: 0x11 500x18
      - series: webhook_tap_dropped_total{namespace="ns",job="tap",what="records"}
        values: 7x30
    alert_rule_test:
      - {alertname: WebhookTapTelemetryDropped, eval_time: 5m}
      - alertname: WebhookTapTelemetryDropped
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: warning, namespace: ns, job: tap, what: spans}
            exp_annotations:
              summary: The proxy of tap keeps losing spans
              description: Calls are not affected. Check the collector, and whatever reads the proxy's log.
