global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

scrape_configs:
  - job_name: octavo-gateway
    static_configs:
      - targets: ["gateway:8000"]
  - job_name: octavo-replica
    dns_sd_configs:
      - names: [replica]
        type: A
        port: 8000
        refresh_interval: 5s
