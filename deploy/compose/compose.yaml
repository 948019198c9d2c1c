# An agent whose network has no way out but the gateway. Needs Docker Engine 28 or later.
#   ANTHROPIC_API_KEY=... AGENT_IMAGE=my-agent docker compose run --rm agent
name: keystile

x-confined: &confined
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  gateway:
    <<: *confined
    image: &image localhost/keystile:dev
    build: { context: ../.., dockerfile: deploy/Dockerfile }
    # Anonymous, since no port is published and only the agent shares a network with it.
    command: [serve, --listen=0.0.0.0:3128, --allow-anonymous]
    environment:
      ANTHROPIC_API_KEY: ${ANTHROPIC_API_KEY:?set it to the real key}
      KEYSTILE_ADMIN: ${GATEWAY_ADMIN:-127.0.0.1:9901}
    read_only: true
    volumes:
      - ./policy:/etc/keystile:ro
      - state:/var/lib/keystile
    networks: [sandbox, outside]
    healthcheck:
      test: [CMD, busybox, wget, -qO-, "http://127.0.0.1:9901/readyz"]
      interval: 10s
      start_period: 30s
      start_interval: 1s
    restart: unless-stopped
    stop_grace_period: 45s

  # Hands the agent the CA's certificate, and not the key that lies beside it.
  trust:
    <<: *confined
    image: *image
    pull_policy: never
    entrypoint: [busybox, cp, ca-bundle.pem, ca-bundle.jks, /var/lib/keystile-trust]
    working_dir: /var/lib/keystile
    read_only: true
    volumes:
      - state:/var/lib/keystile:ro
      - trust:/var/lib/keystile-trust
    network_mode: none
    depends_on:
      gateway: { condition: service_healthy }

  agent:
    <<: *confined
    image: ${AGENT_IMAGE:?set it to your agent's image}
    env_file: agent.env
    volumes:
      - trust:/etc/keystile:ro
    networks: [sandbox]
    depends_on:
      trust: { condition: service_completed_successfully }

  # GATEWAY_ADMIN=0.0.0.0:9901 docker compose --profile monitoring up -d gateway grafana
  prometheus:
    <<: *confined
    profiles: [monitoring]
    image: prom/prometheus:v3.5.0
    volumes:
      - ../monitoring/prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../monitoring/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - metrics:/prometheus
    networks: [outside]
    restart: unless-stopped

  grafana:
    <<: *confined
    profiles: [monitoring]
    image: grafana/grafana:12.1.0
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ../monitoring/grafana:/etc/grafana/provisioning:ro
      - ../monitoring/dashboard.json:/etc/grafana/dashboards/keystile.json:ro
      - grafana:/var/lib/grafana
    networks: [outside]
    depends_on: [prometheus]
    restart: unless-stopped

networks:
  sandbox:
    internal: true
    enable_ipv6: false
    # An internal network can otherwise still reach the host, at the bridge's address.
    driver_opts:
      com.docker.network.bridge.gateway_mode_ipv4: isolated
  outside: {}

volumes:
  state: {}
  trust: {}
  metrics: {}
  grafana: {}
