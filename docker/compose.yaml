# The CPU demo: two labs, the proxy, Prometheus and Grafana. See docs/sidecar.md.
name: driftgate-demo

x-driftgate: &driftgate
  build: {context: .., dockerfile: docker/Dockerfile}
  read_only: true
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-lab: &lab
  <<: *driftgate
  healthcheck:
    test: [CMD, python, /opt/driftgate/healthcheck.py, "http://127.0.0.1:8000/health"]
    interval: 2s
    start_period: 20s

services:
  reference:
    <<: *lab
    command: lab --listen 0.0.0.0:8000

  candidate:
    <<: *lab
    command: lab --listen 0.0.0.0:8000 ${LAB_FLAGS:---dtype=bfloat16}

  driftgate:
    <<: *driftgate
    environment:
      DRIFTGATE_CANDIDATE: http://candidate:8000
      DRIFTGATE_REFERENCE: http://reference:8000
      DRIFTGATE_LISTEN: 0.0.0.0:8400
      DRIFTGATE_ADMIN: 0.0.0.0:8401
      DRIFTGATE_ADMIN_TOKEN: ${DRIFTGATE_ADMIN_TOKEN:-}
      DRIFTGATE_RUN: lab ${LAB_FLAGS:---dtype=bfloat16}
      DRIFTGATE_SAMPLE_RATE: "1"
    ports: ["127.0.0.1:8400:8400", "127.0.0.1:8401:8401"]
    volumes: ["ledger:/data"]
    stop_grace_period: 130s
    # Compose stops services in the reverse order, so both labs outlive the drain.
    depends_on:
      candidate: {condition: service_healthy}
      reference: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./monitoring/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./monitoring/alerts.yml:/etc/prometheus/alerts.yml:ro

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/driftgate.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./monitoring/grafana-datasource.yml:/etc/grafana/provisioning/datasources/prometheus.yml:ro
      - ./monitoring/grafana-dashboard.json:/etc/grafana/driftgate.json:ro

volumes:
  ledger:
