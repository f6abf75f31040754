rule_files:
  - alerts.yml

scrape_configs:
  - job_name: coordinator
    scrape_interval: 15s
    authorization:
      # coordinator token create --kind operator --setting role=admin-observer --name prometheus
      credentials_file: coordinator.token
    static_configs:
      - targets: ["127.0.0.1:8080"] # each server, and not a load balancer before them
