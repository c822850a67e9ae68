apiVersion: 1

datasources:
  - name: Prometheus
    uid: prometheus
    type: prometheus
    access: proxy
    url: http://127.0.0.1:9090
    isDefault: true
    jsonData:
      # Prometheus's scrape interval, from which Grafana works out $__rate_interval.
      timeInterval: 5s
      exemplarTraceIdDestinations:
        - { name: trace_id, datasourceUid: tempo }

  - name: Tempo
    uid: tempo
    type: tempo
    access: proxy
    url: http://127.0.0.1:3200
    jsonData:
      nodeGraph: { enabled: true }
      # Labels each call in a trace with how it was answered, such as (cache) or (upstream).
      spanBar: { type: Tag, tag: nearside.answer }
