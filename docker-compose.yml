# A small fleet to try fleetcap on: three hosts, each a sample .NET app with a worker beside it.
#
#   docker compose up -d --build
#   docker compose exec controller fleetcap capture dotnet-cpu --on role=web --app shop --for 10s
#
# CONTROLLER_PORT and PROMETHEUS_PORT change the ports on 127.0.0.1. For a mirror, set RUST_IMAGE,
# BASE_IMAGE (Debian-based), REDIS_IMAGE, PROMETHEUS_IMAGE, DOTNET_SDK_IMAGE and DOTNET_IMAGE.

x-fleetcap: &fleetcap
  image: ${FLEETCAP_IMAGE:-fleetcap:local}
  restart: unless-stopped

x-shop: &shop
  image: ${SHOP_IMAGE:-fleetcap-shop:local}
  restart: unless-stopped
  init: true
  # It ends when its input closes.
  stdin_open: true
  network_mode: none

x-worker: &worker
  <<: *fleetcap
  command: [supervise-worker, --config, /etc/fleetcap/worker.toml]
  user: root
  cap_drop: [ALL]
  cap_add: [SYS_PTRACE, DAC_OVERRIDE, SETUID, SETGID, KILL, PERFMON, SYSLOG, IPC_LOCK]
  # Time to end the captures and to restore APM.
  stop_grace_period: 2m
  depends_on:
    join: {condition: service_completed_successfully}

services:
  redis:
    image: ${REDIS_IMAGE:-redis:7.2}
    command: [redis-server, --save, "", --protected-mode, "no"]
    restart: unless-stopped

  controller:
    <<: *fleetcap
    build:
      context: .
      args: [RUST_IMAGE, BASE_IMAGE, PREBUILT]
    command: [fleetcap, controller]
    environment:
      FLEETCAP_LISTEN: 0.0.0.0:7400
      FLEETCAP_METRICS_LISTEN: 0.0.0.0:7401
      FLEETCAP_PUBLIC_URL: https://controller:7400
      FLEETCAP_REDIS_URL: redis://redis:6379
      FLEETCAP_CONTEXT: /var/lib/fleetcap/admin.toml
    ports: ["127.0.0.1:${CONTROLLER_PORT-7400}:7400"]
    volumes: [controller:/var/lib/fleetcap]
    depends_on: [redis]
    healthcheck:
      test: [CMD, curl, -fsS, --noproxy, "*", "http://127.0.0.1:7401/readyz"]
      interval: 5s
      start_period: 1m

  # Hands workers the join token, so that they need not see the folder with the admin's token.
  join:
    <<: *fleetcap
    restart: "no"
    command: [install, -m, "600", /controller/join.token, /join/]
    user: root
    network_mode: none
    volumes: ["controller:/controller:ro", "join:/join"]
    depends_on:
      controller: {condition: service_healthy}

  shop-1:
    <<: *shop
    build:
      context: .
      dockerfile: deploy/compose/shop.Dockerfile
      args: [DOTNET_SDK_IMAGE, DOTNET_IMAGE]
  shop-2: *shop
  shop-3: *shop

  web-1:
    <<: *worker
    hostname: web-1
    pid: service:shop-1
    volumes: [&settings "./deploy/compose:/etc/fleetcap:ro", "join:/join:ro", "web-1:/var/lib/fleetcap:nocopy"]
  web-2:
    <<: *worker
    hostname: web-2
    pid: service:shop-2
    volumes: [*settings, "join:/join:ro", "web-2:/var/lib/fleetcap:nocopy"]
  web-3:
    <<: *worker
    hostname: web-3
    pid: service:shop-3
    volumes: [*settings, "join:/join:ro", "web-3:/var/lib/fleetcap:nocopy"]

  prometheus:
    image: ${PROMETHEUS_IMAGE:-prom/prometheus:v3.5.0}
    restart: unless-stopped
    ports: ["127.0.0.1:${PROMETHEUS_PORT-9090}:9090"]
    volumes:
      - ./deploy/compose/prometheus.yml:/etc/prometheus/prometheus.yml:ro
      - ./charts/fleetcap/files/alerts.yml:/etc/prometheus/alerts.yml:ro

volumes:
  controller:
  join:
  web-1:
  web-2:
  web-3:
