# `a+bxN` is N + 1 samples that start at a and grow by b, and `_xN` is N missing ones.
rule_files: [../helm/nearside/files/rules.yaml]
# Coarse, so that nine days take seconds.
evaluation_interval: 15m

tests:
  # Four samples an hour. Where a series has a line for each day, its counter restarts at midnight.
  # Day 0 is a Monday, and the floods begin on day 8 at 02:00.
  - name: a flood, among routes that must stay quiet
    interval: 15m
    input_series:
      # Four times the usual for two hours, on two pods.
      - series: nearside_requests_total{direction="inbound", service="flooded", route="GET /a", code="200", instance="a"}
        values: 500+500x775 390000+2000x7 404500+500x63
      - series: nearside_requests_total{direction="inbound", service="flooded", route="GET /a", code="200", instance="b"}
        values: 500+500x775 390000+2000x7 404500+500x63
      # Its other route gets 3.4 times the usual.
      - series: nearside_requests_total{direction="inbound", service="flooded", route="GET /b", code="200"}
        values: 1000+1000x775 779400+3400x7 804200+1000x63
      # Office hours, and then as much in the night.
      - series: nearside_requests_total{direction="inbound", service="night", code="200"}
        values: >-
          100+100x35 13600+10000x31 323700+100x27
          100+100x35 13600+10000x31 323700+100x27
          100+100x35 13600+10000x31 323700+100x27
          100+100x35 13600+10000x31 323700+100x27
          100+100x35 13600+10000x31 323700+100x27
          100+100x95
          100+100x95
          100+100x35 13600+10000x31 323700+100x27
          100+100x7 10800+10000x7 80900+100x55
      # A daily rhythm.
      - series: nearside_requests_total{direction="inbound", service="daily", route="GET /a", code="200"}
        values: >-
          1000+1000x23 27000+3000x15 77000+5000x31 234000+2000x23
          1000+1000x23 27000+3000x15 77000+5000x31 234000+2000x23
          1000+1000x23 27000+3000x15 77000+5000x31 234000+2000x23
          1000+1000x23 27000+3000x15 77000+5000x31 234000+2000x23
          1000+1000x23 27000+3000x15 77000+5000x31 234000+2000x23
          1000+1000x23 27000+3000x15 77000+5000x31 234000+2000x23
          1000+1000x23 27000+3000x15 77000+5000x31 234000+2000x23
          1000+1000x23 27000+3000x15 77000+5000x31 234000+2000x23
          1000+1000x23 27000+3000x15 77000+5000x31 234000+2000x23
      # Office hours, with a peak of over four times the mean.
      - series: nearside_requests_total{direction="inbound", service="office", route="GET /a", code="200"}
        values: >-
          100+100x35 13600+10000x31 323700+100x27
          100+100x35 13600+10000x31 323700+100x27
          100+100x35 13600+10000x31 323700+100x27
          100+100x35 13600+10000x31 323700+100x27
          100+100x35 13600+10000x31 323700+100x27
          100+100x95
          100+100x95
          100+100x35 13600+10000x31 323700+100x27
          100+100x35 13600+10000x31 323700+100x27
      # The same, where the first Monday was a holiday.
      - series: nearside_requests_total{direction="inbound", service="holiday", route="GET /a", code="200"}
        values: >-
          100+100x95
          100+100x35 13600+10000x31 323700+100x27
          100+100x35 13600+10000x31 323700+100x27
          100+100x35 13600+10000x31 323700+100x27
          100+100x35 13600+10000x31 323700+100x27
          100+100x95
          100+100x95
          100+100x35 13600+10000x31 323700+100x27
          100+100x35 13600+10000x31 323700+100x27
      # A hundred times very little.
      - series: nearside_requests_total{direction="inbound", service="tiny", route="GET /a", code="200"}
        values: 2+2x775 1752+200x7 3154+2x63
      # Six days old.
      - series: nearside_requests_total{direction="inbound", service="young", route="GET /a", code="200"}
        values: _x192 1000+1000x583 604000+20000x7 745000+1000x63
      # A call counts where it arrives, not here as well.
      - series: nearside_requests_total{direction="outbound", service="called", route="GET /a", code="200"}
        values: 1000+1000x775 796000+20000x7 937000+1000x63
    alert_rule_test:
      - alertname: NearsideRequestFlood
        eval_time: 8d2h
        exp_alerts: []
      - alertname: NearsideRequestFlood
        eval_time: 8d3h30m
        exp_alerts:
          - exp_labels: { severity: warning, service: flooded, route: GET /a }
            exp_annotations:
              summary: flooded got 3.9 times its hourly mean on GET /a
          - exp_labels: { severity: warning, service: night }
            exp_annotations:
              summary: night got 3.9 times its hourly mean outside its routes
      - alertname: NearsideRequestFlood
        eval_time: 8d6h
        exp_alerts: []
    promql_expr_test:
      # Nothing else was ever so much as pending.
      - expr: group by (alertname, service, route) (count_over_time(ALERTS[8d18h]))
        eval_time: 8d18h
        exp_samples:
          - { labels: '{alertname="NearsideRequestFlood", service="flooded", route="GET /a"}', value: 1 }
          - { labels: '{alertname="NearsideRequestFlood", service="night"}', value: 1 }
      # The ratio alone would have fired for these.
      - expr: group by (service) (max_over_time(service_route:nearside_requests:ratio_to_week[1d]) > 3.5)
        eval_time: 8d18h
        exp_samples:
          - { labels: '{service="flooded"}', value: 1 }
          - { labels: '{service="night"}', value: 1 }
          - { labels: '{service="office"}', value: 1 }
          - { labels: '{service="holiday"}', value: 1 }
          - { labels: '{service="tiny"}', value: 1 }
          - { labels: '{service="young"}', value: 1 }

  # The changes come after 50 hours.
  - name: fan-out
    interval: 15m
    input_series:
      # A release asks for 8 calls where it asked for 2, and the cache hides it.
      - series: nearside_requests_total{direction="inbound", service="loop", code="200"}
        values: 500+500x215
      - series: nearside_calls_asked_total{caller="loop", service="users"}
        values: 1000+1000x199 204000+4000x15
      - series: nearside_calls_sent_total{caller="loop", service="users"}
        values: 500+500x215
      # The cache stops working.
      - series: nearside_requests_total{direction="inbound", service="uncached", code="200"}
        values: 500+500x215
      - series: nearside_calls_asked_total{caller="uncached", service="users"}
        values: 2000+2000x215
      - series: nearside_calls_sent_total{caller="uncached", service="users"}
        values: 500+500x199 102000+2000x15
      # More requests, and as many calls for each.
      - series: nearside_requests_total{direction="inbound", service="busy", code="200"}
        values: 500+500x199 101500+1500x15
      - series: nearside_calls_asked_total{caller="busy", service="users"}
        values: 2000+2000x199 406000+6000x15
      # From 0.1 to 0.4.
      - series: nearside_requests_total{direction="inbound", service="slight", code="200"}
        values: 500+500x215
      - series: nearside_calls_sent_total{caller="slight", service="users"}
        values: 50+50x199 10200+200x15
      # Too few requests to judge.
      - series: nearside_requests_total{direction="inbound", service="tiny", code="200"}
        values: 10+10x215
      - series: nearside_calls_asked_total{caller="tiny", service="users"}
        values: 20+20x199 4200+200x15
      # A job that runs every night.
      - series: nearside_requests_total{direction="inbound", service="nightly", code="200"}
        values: 500+500x215
      - series: nearside_calls_asked_total{caller="nightly", service="users"}
        values: >-
          1000+1000x7 18000+10000x7 89000+1000x79
          1000+1000x7 18000+10000x7 89000+1000x79
          1000+1000x7 18000+10000x7 89000+1000x79
      # Less than a day old.
      - series: nearside_requests_total{direction="inbound", service="young", code="200"}
        values: _x144 500+500x55 28500+500x15
      - series: nearside_calls_asked_total{caller="young", service="users"}
        values: _x144 1000+1000x55 66000+10000x15
    alert_rule_test:
      - alertname: NearsideFanOutRising
        eval_time: 2d2h
        exp_alerts: []
      - alertname: NearsideFanOutRising
        eval_time: 2d4h
        exp_alerts:
          - exp_labels: { severity: warning, caller: loop, calls: asked }
            exp_annotations:
              summary: loop is up to 8.0 calls asked for each request
          - exp_labels: { severity: warning, caller: uncached, calls: sent }
            exp_annotations:
              summary: uncached is up to 4.0 calls sent for each request
    promql_expr_test:
      # Nothing else was ever so much as pending.
      - expr: group by (alertname, caller, calls) (count_over_time(ALERTS[2d5h]))
        eval_time: 2d5h
        exp_samples:
          - { labels: '{alertname="NearsideFanOutRising", caller="loop", calls="asked"}', value: 1 }
          - { labels: '{alertname="NearsideFanOutRising", caller="uncached", calls="sent"}', value: 1 }

  - name: 429s
    interval: 1m
    input_series:
      - series: nearside_requests_total{direction="inbound", service="refusing", code="200"}
        values: 0+480x60
      - series: nearside_requests_total{direction="inbound", service="refusing", code="429"}
        values: 0+120x60
      # Five minutes of them.
      - series: nearside_requests_total{direction="inbound", service="burst", code="200"}
        values: 0+480x60
      - series: nearside_requests_total{direction="inbound", service="burst", code="429"}
        values: 0+0x9 0+600x5 3000+0x44
      # Many, but a small share.
      - series: nearside_requests_total{direction="inbound", service="large", code="200"}
        values: 0+60000x60
      - series: nearside_requests_total{direction="inbound", service="large", code="429"}
        values: 0+120x60
      # A large share, but few.
      - series: nearside_requests_total{direction="inbound", service="tiny", code="429"}
        values: 0+6x60
    alert_rule_test:
      - alertname: NearsideSustained429s
        eval_time: 15m
        exp_alerts: []
      - alertname: NearsideSustained429s
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, service: refusing }
            exp_annotations:
              summary: refusing answers 20% of requests with 429

  - name: a rejected config
    interval: 1m
    input_series:
      - series: nearside_config_rejected{instance="lasting"}
        values: 0+0x9 1+0x29 0+0x20
      - series: nearside_config_rejected{instance="brief"}
        values: 0+0x14 1 0+0x44
      - series: nearside_config_rejected{instance="well"}
        values: 0+0x60
    alert_rule_test:
      - alertname: NearsideConfigRejected
        eval_time: 15m
        exp_alerts: []
      - alertname: NearsideConfigRejected
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: lasting }
            exp_annotations:
              summary: lasting rejected its new config and runs the last good one
      - alertname: NearsideConfigRejected
        eval_time: 45m
        exp_alerts: []

  - name: Redis away
    interval: 1m
    input_series:
      - series: nearside_redis_up{instance="lasting"}
        values: 1+0x9 0+0x29 1+0x20
      - series: nearside_redis_up{instance="brief"}
        values: 1+0x14 0 1+0x44
      - series: nearside_redis_up{instance="well"}
        values: 1+0x60
    alert_rule_test:
      - alertname: NearsideRedisAway
        eval_time: 15m
        exp_alerts: []
      - alertname: NearsideRedisAway
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: lasting }
            exp_annotations:
              summary: lasting has lost Redis, so it counts limits alone and hears of no writes
      - alertname: NearsideRedisAway
        eval_time: 45m
        exp_alerts: []

  - name: gRPC errors fire although every HTTP status is 200, and a few do not
    interval: 1m
    input_series:
      - series: nearside_requests_total{direction="inbound", service="shop", code="200"}
        values: 0+120x60
      - series: nearside_failures_total{direction="inbound", service="shop", reason="grpc_status"}
        values: 0+20x60
      - series: nearside_failures_total{direction="inbound", service="shop", reason="abandoned"}
        values: 0+1x60
    alert_rule_test:
      - eval_time: 45m
        alertname: NearsideRequestsFailing
        exp_alerts:
          - exp_labels: { severity: warning, direction: inbound, service: shop, reason: grpc_status }
            exp_annotations:
              summary: "16.67% of inbound requests to shop fail: grpc_status"

  - name: skipped work fires when it lasts, and a refusal for memory at once
    interval: 1m
    input_series:
      - series: nearside_buffer_skips_total{instance="lasting", work="store"}
        values: 0+5x60
      - series: nearside_buffer_skips_total{instance="brief", work="store"}
        values: 0+0x27 9+0x32
      - series: nearside_memory_refusals_total{instance="brief"}
        values: 0+0x27 9+0x32
      - series: nearside_memory_refusals_total{instance="well"}
        values: 0+0x60
    alert_rule_test:
      - alertname: NearsideBuffersFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: lasting }
            exp_annotations:
              summary: lasting skips caching or batching, because slow peers fill its buffers
      - alertname: NearsideNearMemoryLimit
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: brief }
            exp_annotations:
              summary: brief answers 503, because its container's memory limit is near
      - alertname: NearsideNearMemoryLimit
        eval_time: 45m
        exp_alerts: []

  - name: a lost subscription fires, unless all of Redis is away
    interval: 1m
    input_series:
      - { series: 'nearside_redis_subscribed{instance="deaf", to="changes"}', values: 0+0x60 }
      - { series: 'nearside_redis_up{instance="deaf"}', values: 1+0x60 }
      - { series: 'nearside_redis_subscribed{instance="away", to="changes"}', values: 0+0x60 }
      - { series: 'nearside_redis_up{instance="away"}', values: 0+0x60 }
    alert_rule_test:
      - alertname: NearsideSubscriptionLost
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, instance: deaf, to: changes }
            exp_annotations:
              summary: deaf reaches Redis, but cannot subscribe to changes

  - name: an unexplained change fires for a while, and a distrusted route for as long as it is so
    interval: 1m
    input_series:
      - series: nearside_cache_verifications_total{service="a", route="first", result="unexplained"}
        values: _x20 1+0x40
      - series: nearside_cache_verifications_total{service="a", route="later", result="unexplained"}
        values: 0+0x20 1+0x40
      - series: nearside_cache_verifications_total{service="a", route="well", result="explained"}
        values: 0+9x60
      - series: nearside_cache_distrusted{service="a", route="later"}
        values: _x21 1+0x40
    alert_rule_test:
      - alertname: NearsideWrongCachedAnswers
        eval_time: 30m
        exp_alerts:
          - exp_labels: { severity: warning, service: a, route: first }
            exp_annotations:
              summary: Cached answers to first of a change with no write seen
          - exp_labels: { severity: warning, service: a, route: later }
            exp_annotations:
              summary: Cached answers to later of a change with no write seen
      - alertname: NearsideWrongCachedAnswers
        eval_time: 60m
        exp_alerts:
          - exp_labels: { severity: warning, service: a, route: later }
            exp_annotations:
              summary: Cached answers to later of a change with no write seen

  - name: the mesh's own troubles, beside what is well
    interval: 5m
    input_series:
      # Due for renewal at the start, and ending an hour later.
      - { series: 'nearside_certificate_expiry_timestamp_seconds{instance="stuck"}', values: 3600x12 }
      - { series: 'nearside_certificate_renewal_timestamp_seconds{instance="stuck"}', values: 0x12 }
      - { series: 'nearside_control_up{instance="stuck"}', values: 0x12 }
      - { series: 'nearside_certificate_expiry_timestamp_seconds{instance="well"}', values: 900+300x12 }
      - { series: 'nearside_certificate_renewal_timestamp_seconds{instance="well"}', values: 300+300x12 }
      - { series: 'nearside_control_up{instance="well"}', values: 1x12 }
      - { series: 'nearside_certificate_expiry_timestamp_seconds{instance="old"}', values: 9000x12 }
      - { series: 'nearside_control_up{instance="old"}', values: 0x12 }
      - { series: 'nearside_control_expiry_timestamp_seconds{of="ca"}', values: 90000x12 }
      - { series: 'nearside_control_expiry_timestamp_seconds{of="webhook"}', values: 9000000x12 }
      - { series: 'nearside_control_policies{accepted="false", kind="WorkloadPolicy"}', values: 2x12 }
      - { series: 'nearside_control_policies{accepted="false", kind="ServicePolicy"}', values: 0x12 }
      - { series: 'nearside_control_policies_not_enforced{kind="WorkloadPolicy"}', values: 1x12 }
      - series: apiserver_admission_webhook_rejection_count{name="pods.nearside.io", error_type="calling_webhook_error"}
        values: _x11 1x1
      - series: apiserver_admission_webhook_rejection_count{name="policies.nearside.io", error_type="no_error"}
        values: 0+1x12
      - { series: 'nearside_peer_requests_total{instance="well", service="a", security="plain"}', values: 0+9x12 }
      - { series: 'nearside_peer_connections_total{instance="well", service="b", security="plain"}', values: 0+9x12 }
      - { series: 'nearside_peer_requests_total{instance="well", service="c", security="mutual_tls"}', values: 0+9x12 }
      - { series: 'nearside_peer_requests_total{instance="no pod", service="d", security="plain"}', values: 0+9x12 }
    promql_expr_test:
      - expr: count by (alertname, instance, of, kind, name, service) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples:
          - { labels: '{alertname="NearsideCertificateNotRenewed", instance="stuck"}', value: 1 }
          - { labels: '{alertname="NearsideCertificateNotRenewed", instance="old"}', value: 1 }
          - { labels: '{alertname="NearsideRootExpiring", of="ca"}', value: 1 }
          - { labels: '{alertname="NearsideSidecarsCutOff"}', value: 1 }
          - { labels: '{alertname="NearsidePolicyNotAccepted", kind="WorkloadPolicy"}', value: 1 }
          - { labels: '{alertname="NearsidePolicyNotEnforced", kind="WorkloadPolicy"}', value: 1 }
          - { labels: '{alertname="NearsideWebhookFailing", name="pods.nearside.io"}', value: 1 }
          - { labels: '{alertname="NearsidePlainCalls", service="a"}', value: 1 }
          - { labels: '{alertname="NearsidePlainCalls", service="b"}', value: 1 }

  - name: the control plane is gone, and an old failure of a webhook is over
    interval: 5m
    input_series:
      - { series: 'nearside_control_up{instance="a"}', values: 1x12 }
      - { series: 'nearside_control_policies{accepted="false", kind="ServicePolicy"}', values: 0x3 }
      - series: apiserver_admission_webhook_rejection_count{name="pods.nearside.io", error_type="calling_webhook_error"}
        values: 1x12
    promql_expr_test:
      - expr: count by (alertname) (ALERTS{alertstate="firing"})
        eval_time: 60m
        exp_samples: [{ labels: '{alertname="NearsideControlPlaneDown"}', value: 1 }]

  - name: one authorization server fails, and another only refuses
    interval: 1m
    input_series:
      - { series: 'nearside_authorize_checks_total{instance="a", rule="waf", result="failed"}', values: 0+1x30 }
      - { series: 'nearside_authorize_checks_total{instance="a", rule="auth", result="denied"}', values: 0+9x30 }
    promql_expr_test:
      - expr: count by (alertname, rule) (ALERTS{alertstate="firing"})
        eval_time: 30m
        exp_samples: [{ labels: '{alertname="NearsideAuthorizerFailing", rule="waf"}', value: 1 }]
