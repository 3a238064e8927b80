# Each cluster has two jobs, NAME and NAME-stats, and NAME starts with "mortarmq". The rules and the
# dashboard tell clusters apart by them.
# listen_admin is on loopback by default, so widen it to a private network or scrape through an agent.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  # The message counters and the health state.
  - job_name: mortarmq
    static_configs:
      - targets: &nodes ["mq1:7190", "mq2:7190", "mq3:7190"]
  # The disks, the followers, the certificates, and the backlog of each topic and group.
  - job_name: mortarmq-stats
    metrics_path: /stats
    params: {format: [prometheus], shard: [all], topic: ["*"]}
    static_configs:
      - targets: *nodes
