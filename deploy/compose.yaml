# Tempo, Prometheus and Grafana for one developer's machine. Nothing here has a login, so every
# port is on loopback. See docs/tempo.md.
name: nearside

services:
  tempo:
    image: grafana/tempo:3.0.0
    command: [-target=all, -config.file=/etc/tempo/tempo.yaml]
    volumes:
      - ./tempo:/etc/tempo:ro
      - tempo:/var/tempo
    ports:
      - 127.0.0.1:3200:3200 # Queries
      - 127.0.0.1:4317:4317 # OTLP over gRPC
      - 127.0.0.1:4318:4318 # OTLP over HTTP

  # A sidecar's admin port is on the host's loopback, which a bridged container cannot reach.
  prometheus:
    image: prom/prometheus:v3.5.0
    network_mode: host
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --web.listen-address=127.0.0.1:9090
      - --storage.tsdb.path=/prometheus
      - --enable-feature=exemplar-storage
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - ./helm/nearside/files:/etc/helm/nearside/files:ro
      - prometheus:/prometheus

  # On the host's network too, to reach Prometheus.
  grafana:
    image: grafana/grafana:13.0.1
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      # A Viewer may not use Explore. Grafana logs that any other role is deprecated here.
      GF_AUTH_ANONYMOUS_ORG_ROLE: Admin
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/nearside.json
    volumes:
      - ./grafana/provisioning/datasources:/etc/grafana/provisioning/datasources:ro
      - ./grafana/provisioning/dashboards:/etc/grafana/provisioning/dashboards:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
    depends_on: [prometheus, tempo]

volumes:
  prometheus:
  tempo:
