# Values for Grafana's own Helm chart, to read traces from a Tempo release called `tempo` in the
# namespace `tracing`. See docs/tempo.md.
datasources:
  datasources.yaml:
    apiVersion: 1
    datasources:
      - name: Tempo
        uid: tempo
        type: tempo
        access: proxy
        url: http://tempo.tracing:3200
        isDefault: true
        jsonData:
          nodeGraph: { enabled: true }
          # Labels each call in a trace with how it was answered, such as (cache) or (upstream).
          spanBar: { type: Tag, tag: nearside.answer }
