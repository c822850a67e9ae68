# Explained in docs/monitoring.md. Test with `promtool test rules deploy/prometheus/rules.test.yaml`.
groups:
  # Only the `increase1h` rules read the sidecars' own series. Whatever looks further back reads
  # what they recorded, so its cost does not grow with pods, restarts or status codes.
  - name: nearside-flood
    interval: 3m
    rules:
      - record: service_route:nearside_requests:increase1h
        expr: sum by (service, route) (increase(nearside_requests_total{direction="inbound"}[1h]))

      - record: service_route:nearside_requests:ratio_to_week
        expr: |
          service_route:nearside_requests:increase1h
            / (avg_over_time(service_route:nearside_requests:increase1h[1w]) > 0)

      # The busiest that this time of day was in the last seven days, give or take an hour.
      # `day` only keeps the seven apart until `max` has seen them.
      - record: service_route:nearside_requests:usual_peak1h
        expr: |
          max without (day) (
               label_replace(max_over_time(service_route:nearside_requests:increase1h[2h] offset 23h), "day", "1", "", "")
            or label_replace(max_over_time(service_route:nearside_requests:increase1h[2h] offset 1d23h), "day", "2", "", "")
            or label_replace(max_over_time(service_route:nearside_requests:increase1h[2h] offset 2d23h), "day", "3", "", "")
            or label_replace(max_over_time(service_route:nearside_requests:increase1h[2h] offset 3d23h), "day", "4", "", "")
            or label_replace(max_over_time(service_route:nearside_requests:increase1h[2h] offset 4d23h), "day", "5", "", "")
            or label_replace(max_over_time(service_route:nearside_requests:increase1h[2h] offset 5d23h), "day", "6", "", "")
            or label_replace(max_over_time(service_route:nearside_requests:increase1h[2h] offset 6d23h), "day", "7", "", "")
          )

      # After the ratio come three reasons to stay quiet: a tiny route, a young one, and a peak
      # that is usual. Office hours alone are 4.2 times their weekly mean.
      - alert: NearsideRequestFlood
        expr: |
          service_route:nearside_requests:ratio_to_week > 3.5
            and service_route:nearside_requests:increase1h >= 1000
            and last_over_time(service_route:nearside_requests:increase1h[1d] offset 1w)
            unless service_route:nearside_requests:increase1h
              <= 1.5 * service_route:nearside_requests:usual_peak1h
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.service }} got {{ printf "%.1f" $value }} times its hourly mean
            {{ with $labels.route }}on {{ . }}{{ else }}outside its routes{{ end }}

  - name: nearside-fan-out
    interval: 3m
    rules:
      # A refused request makes no calls, and would water the factor down.
      - record: caller:nearside_admitted:increase1h
        expr: |
          sum by (caller) (label_replace(
            increase(nearside_requests_total{direction="inbound", code!="429"}[1h]),
            "caller", "$1", "service", "(.*)"
          ))

      - record: caller:nearside_calls:increase1h
        expr: sum by (caller) (increase(nearside_calls_asked_total[1h]))
        labels: { calls: asked }

      - record: caller:nearside_calls:increase1h
        expr: sum by (caller) (increase(nearside_calls_sent_total[1h]))
        labels: { calls: sent }

      - record: caller:nearside_fan_out:ratio1h
        expr: |
          caller:nearside_calls:increase1h
            / ignoring (calls) group_left () (caller:nearside_admitted:increase1h > 0)

      - record: caller:nearside_fan_out:ratio1w
        expr: |
          sum_over_time(caller:nearside_calls:increase1h[1w])
            / ignoring (calls) group_left () (sum_over_time(caller:nearside_admitted:increase1h[1w]) > 0)

      # The last line excuses a nightly job, which makes calls that no request asked for.
      - alert: NearsideFanOutRising
        expr: |
          caller:nearside_fan_out:ratio1h > 1.5 * caller:nearside_fan_out:ratio1w
            and caller:nearside_fan_out:ratio1h > 0.5 + caller:nearside_fan_out:ratio1w
            and ignoring (calls) caller:nearside_admitted:increase1h >= 1000
            and last_over_time(caller:nearside_calls:increase1h[1d] offset 1d)
            unless caller:nearside_fan_out:ratio1h
              <= 1.5 * max_over_time(caller:nearside_fan_out:ratio1h[2h] offset 23h)
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ $labels.caller }} is up to {{ printf "%.1f" $value }} calls {{ $labels.calls }}
            for each request

  - name: nearside-health
    rules:
      - record: service:nearside_429s:rate5m
        expr: sum by (service) (rate(nearside_requests_total{direction="inbound", code="429"}[5m]))

      - alert: NearsideSustained429s
        expr: |
          service:nearside_429s:rate5m
            / sum by (service) (rate(nearside_requests_total{direction="inbound"}[5m])) > 0.05
            and service:nearside_429s:rate5m >= 1
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.service }} answers {{ humanizePercentage $value }} of requests with 429"

      # By direction, since a caller's sidecar sees failures that never reach the service.
      - record: service:nearside_failures:rate5m
        expr: sum by (direction, service, reason) (rate(nearside_failures_total[5m]))

      - alert: NearsideRequestsFailing
        expr: |
          service:nearside_failures:rate5m
            / ignoring (reason) group_left () sum by (direction, service) (rate(nearside_requests_total[5m])) > 0.05
            and service:nearside_failures:rate5m >= 0.1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: >-
            {{ humanizePercentage $value }} of {{ $labels.direction }} requests to
            {{ or $labels.service "unlisted hosts" }} fail: {{ $labels.reason }}

      - alert: NearsideConfigRejected
        expr: nearside_config_rejected == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} rejected its new config and runs the last good one"

      - alert: NearsideAuthorizerFailing
        expr: sum by (instance, rule) (rate(nearside_authorize_checks_total{result="failed"}[5m])) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} gets no verdict from the server of {{ $labels.rule }}, so requests get 503 or pass unchecked"

      - alert: NearsideRedisAway
        expr: nearside_redis_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has lost Redis, so it counts limits alone and hears of no writes"

      - alert: NearsideSubscriptionLost
        expr: nearside_redis_subscribed == 0 unless on (instance) nearside_redis_up == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} reaches Redis, but cannot subscribe to {{ $labels.to }}"

      # A series appears with a route's first verification, which `increase` would not count.
      - alert: NearsideWrongCachedAnswers
        expr: |
          sum by (service, route) (
               nearside_cache_distrusted == 1
            or increase(nearside_cache_verifications_total{result="unexplained"}[15m]) > 0
            or (nearside_cache_verifications_total{result="unexplained"} > 0
                  unless nearside_cache_verifications_total offset 15m)
          )
        labels: { severity: warning }
        annotations:
          summary: "Cached answers to {{ $labels.route }} of {{ $labels.service }} change with no write seen"

      - alert: NearsideBuffersFull
        expr: sum by (instance) (rate(nearside_buffer_skips_total[5m])) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} skips caching or batching, because slow peers fill its buffers"

      - alert: NearsideNearMemoryLimit
        expr: rate(nearside_memory_refusals_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} answers 503, because its container's memory limit is near"

  - name: nearside-mesh
    rules:
      # Half-way from its renewal to its end. A sidecar of the first release does not say when it renews.
      - alert: NearsideCertificateNotRenewed
        expr: |
          nearside_certificate_expiry_timestamp_seconds + nearside_certificate_renewal_timestamp_seconds < 2 * time()
            or (nearside_certificate_expiry_timestamp_seconds - time() < 24 * 3600
                  and nearside_control_up == 0
                  unless nearside_certificate_renewal_timestamp_seconds)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot renew its certificate, and mutual TLS ends with that"

      - alert: NearsideRootExpiring
        expr: min by (of) (nearside_control_expiry_timestamp_seconds) - time() < 14 * 24 * 3600
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "The mesh's {{ $labels.of }} certificate or its root ends in {{ humanizeDuration $value }}"

      - alert: NearsideSidecarsCutOff
        expr: count(nearside_control_up == 0) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} sidecars cannot reach the control plane, so they get no new policy or certificate"

      - alert: NearsidePolicyNotAccepted
        expr: max by (kind) (nearside_control_policies{accepted="false"}) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} of kind {{ $labels.kind }} are invalid, and their last valid spec is in force"

      - alert: NearsidePolicyNotEnforced
        expr: max by (kind) (nearside_control_policies_not_enforced) > 0
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $value }} of kind {{ $labels.kind }} cover pods that cannot enforce them"

      # The API server's series appears with the first failure, which `increase` would not count.
      - alert: NearsideWebhookFailing
        expr: |
          sum by (name) (
               increase(apiserver_admission_webhook_rejection_count{name=~".*[.]nearside[.]io", error_type="calling_webhook_error"}[10m]) > 0
            or (apiserver_admission_webhook_rejection_count{name=~".*[.]nearside[.]io", error_type="calling_webhook_error"}
                  unless apiserver_admission_webhook_rejection_count offset 10m)
          )
        labels: { severity: critical }
        annotations:
          summary: "The API server cannot call {{ $labels.name }}, so it refuses meshed pods or policies"

      # For clusters that do not show the API server's metrics.
      - alert: NearsideControlPlaneDown
        expr: count(nearside_control_up) unless on () nearside_control_policies
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "No replica of the control plane answers Prometheus; without one, meshed pods cannot start"

      # Only a sidecar in a pod has `control_up`.
      - alert: NearsidePlainCalls
        expr: |
          sum by (service) (
            (rate(nearside_peer_requests_total{security="plain"}[10m]) > 0
               or rate(nearside_peer_connections_total{security="plain"}[10m]) > 0)
            and on (instance) nearside_control_up
          )
        for: 15m
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.service }} is called without mutual TLS"
