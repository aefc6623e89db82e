global:
  scrape_interval: 5s
  evaluation_interval: 5s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: fleetcap-controller
    static_configs:
      - targets: ["controller:7401"]
  - job_name: fleetcap-worker
    static_configs:
      - targets: ["web-1:7402", "web-2:7402", "web-3:7402"]
