# Use one job for each cluster: the rules and the dashboard tell clusters apart by `job`.
# listen_admin is on loopback by default, so widen it to a private network or scrape through an agent.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: mortarmq
    static_configs:
      - targets: ["mq1:7190", "mq2:7190", "mq3:7190"]
