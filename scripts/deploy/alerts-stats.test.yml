rule_files: [alerts.yml]

tests:
  - name: a disk that grows fast warns at half, and a steady one does not
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_disk_used_ratio{job="s",instance="a"}'
        values: 0.4+0.01x30
      - series: 'mortarmq_stats_disk_used_ratio{job="s",instance="b"}'
        values: 0.7x30
    alert_rule_test:
      - {eval_time: 10m, alertname: MortarMQDiskFilling}
      - eval_time: 17m
        alertname: MortarMQDiskFilling
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: warning}
            exp_annotations: {summary: The disk of a is filling}

  - name: a steady disk passes four fifths
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_disk_used_ratio{job="s",instance="a"}'
        values: 0.79x70 0.81x10
    alert_rule_test:
      - {eval_time: 70m, alertname: MortarMQDiskFilling}
      - eval_time: 77m
        alertname: MortarMQDiskFilling
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: warning}
            exp_annotations: {summary: The disk of a is filling}

  - name: one disk nears the watermark
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_disk_used_ratio{job="s",instance="a"}'
        values: 0.9 0.96
      - series: 'mortarmq_stats_disk_used_ratio{job="s",instance="b"}'
        values: 0.9 0.9
    alert_rule_test:
      - {eval_time: 0m, alertname: MortarMQDiskNearlyFull}
      - eval_time: 1m
        alertname: MortarMQDiskNearlyFull
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: critical}
            exp_annotations: {summary: The disk of a is about to stop the publishes to its shards}

  - name: a topic nears its quota, and a larger one has none
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_topic_unsettled_bytes{job="s",instance="a",topic="t"}'
        values: 70 90 90
      - series: 'mortarmq_stats_topic_quota_bytes{job="s",instance="a",topic="t"}'
        values: 100x2
      - series: 'mortarmq_stats_topic_unsettled_bytes{job="s",instance="a",topic="u"}'
        values: 900x2
    alert_rule_test:
      - {eval_time: 1m, alertname: MortarMQTopicNearQuota}
      - eval_time: 2m
        alertname: MortarMQTopicNearQuota
        exp_alerts:
          - exp_labels: {job: s, topic: t, severity: warning}
            exp_annotations: {summary: t is about to refuse publishes}

  - name: a message ages on the leader, and another only on a node that is cut off
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_leader{job="s",instance="a",shard="0"}'
        values: 1x20
      - series: 'mortarmq_stats_leader{job="s",instance="b",shard="0"}'
        values: 0x20
      - series: 'mortarmq_stats_group_oldest_unsettled_seconds{job="s",instance="a",topic="t",group="g"}'
        values: 0+60x20
      - series: 'mortarmq_stats_group_oldest_unsettled_seconds{job="s",instance="a",topic="t",group="h"}'
        values: 0x20
      - series: 'mortarmq_stats_group_oldest_unsettled_seconds{job="s",instance="b",topic="t",group="h"}'
        values: 0+60x20
    alert_rule_test:
      - {eval_time: 15m, alertname: MortarMQBacklogOld}
      - eval_time: 17m
        alertname: MortarMQBacklogOld
        exp_alerts:
          - exp_labels: {job: s, topic: t, group: g, severity: warning}
            exp_annotations: {summary: g has left a message of t for over 15 minutes}

  - name: one group loses its consumer, and another has none but is drained
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_group_members{job="s",instance="a",topic="t",group="g"}'
        values: 1x5 0x10
      - series: 'mortarmq_stats_group_members{job="s",instance="b",topic="t",group="g"}'
        values: 0x15
      - series: 'mortarmq_stats_group_backlog{job="s",instance="a",topic="t",group="g"}'
        values: 600x15
      - series: 'mortarmq_stats_group_members{job="s",instance="a",topic="t",group="h"}'
        values: 0x15
      - series: 'mortarmq_stats_group_backlog{job="s",instance="a",topic="t",group="h"}'
        values: 0x15
    alert_rule_test:
      - {eval_time: 10m, alertname: MortarMQGroupHasNoMembers}
      - eval_time: 11m
        alertname: MortarMQGroupHasNoMembers
        exp_alerts:
          - exp_labels: {job: s, topic: t, group: g, severity: warning}
            exp_annotations: {summary: g has a backlog on t and no consumer}

  - name: of three topics with messages, one has no group and is no dead-letter topic
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_topic_depth{job="s",instance="a",topic="orders"}'
        values: 600x20
      - series: 'mortarmq_stats_topic_depth{job="s",instance="a",topic="t"}'
        values: 600x20
      - series: 'mortarmq_stats_topic_depth{job="s",instance="a",topic="t.dlq"}'
        values: 1x20
      - series: 'mortarmq_stats_group_backlog{job="s",instance="a",topic="t",group="g"}'
        values: 600x20
    alert_rule_test:
      - {eval_time: 14m, alertname: MortarMQTopicHasNoGroup}
      - eval_time: 15m
        alertname: MortarMQTopicHasNoGroup
        exp_alerts:
          - exp_labels: {job: s, topic: orders, severity: warning}
            exp_annotations: {summary: orders has messages and no group to read them}

  - name: the only group of one topic has started after its messages, and another has no group
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_topic_unread{job="s",instance="a",topic="orders"}'
        values: 100x20 0x5
      - series: 'mortarmq_stats_group_backlog{job="s",instance="a",topic="orders",group="g"}'
        values: 0x26
      - series: 'mortarmq_stats_topic_unread{job="s",instance="a",topic="lonely"}'
        values: 5x26
    alert_rule_test:
      - {eval_time: 14m, alertname: MortarMQUnreadMessages}
      - eval_time: 15m
        alertname: MortarMQUnreadMessages
        exp_alerts:
          - exp_labels: {job: s, topic: orders, severity: warning}
            exp_annotations:
              summary: 100 messages of orders are waiting for their first reader
              description: "Every group started after them. Start one at earliest, or give them up with `mortarmq topics purge orders --unread`"
      - {eval_time: 22m, alertname: MortarMQUnreadMessages}

  - name: one follower falls behind on two shards
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_follower_lag_seconds{job="s",instance="a",shard="0",follower="2"}'
        values: 0+60x3
      - series: 'mortarmq_stats_follower_lag_seconds{job="s",instance="a",shard="1",follower="2"}'
        values: 0+60x3
      - series: 'mortarmq_stats_follower_lag_seconds{job="s",instance="a",shard="0",follower="3"}'
        values: 0x3
    alert_rule_test:
      - {eval_time: 1m, alertname: MortarMQFollowerLag}
      - eval_time: 2m
        alertname: MortarMQFollowerLag
        exp_alerts:
          - exp_labels: {job: s, follower: "2", severity: warning}
            exp_annotations: {summary: Node 2 is over 10 s behind the leader}

  - name: one disk stays slow, and another has a bad minute
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_sync_latency_seconds{job="s",instance="a",shard="0",quantile="0.99"}'
        values: 0.2x10
      - series: 'mortarmq_stats_sync_latency_seconds{job="s",instance="b",shard="0",quantile="0.99"}'
        values: 0.001x3 0.5 0.001x6
    alert_rule_test:
      - {eval_time: 4m, alertname: MortarMQSlowSyncs}
      - eval_time: 5m
        alertname: MortarMQSlowSyncs
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: warning}
            exp_annotations: {summary: The disk of a takes over 100 ms to sync}

  - name: a certificate has 14 days and 90 seconds left
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_certificate_expiry_timestamp_seconds{job="s",instance="a"}'
        values: 1209690x3
    alert_rule_test:
      - {eval_time: 1m, alertname: MortarMQCertificateExpiring}
      - eval_time: 2m
        alertname: MortarMQCertificateExpiring
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: warning}
            exp_annotations: {summary: The certificate of a expires within 14 days}

  - name: damage stays on one node, and is repaired on another
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_topic_damaged_ranges{job="s",instance="a",topic="t"}'
        values: 1x12
      - series: 'mortarmq_stats_topic_damaged_ranges{job="s",instance="b",topic="t"}'
        values: 1x2 0x9
    alert_rule_test:
      - {eval_time: 9m, alertname: MortarMQDamage}
      - eval_time: 10m
        alertname: MortarMQDamage
        exp_alerts:
          - exp_labels: {job: s, instance: a, severity: critical}
            exp_annotations: {summary: a has damaged messages that no peer has repaired}

  - name: one node of a spread cluster leads nothing, as followers of a single leader do
    interval: 1m
    input_series:
      - series: 'mortarmq_stats_leader{job="single",instance="a",shard="0"}'
        values: 1x20
      - series: 'mortarmq_stats_leader{job="single",instance="a",shard="1"}'
        values: 1x20
      - series: 'mortarmq_stats_leader{job="single",instance="b",shard="0"}'
        values: 0x20
      - series: 'mortarmq_stats_leader{job="spread",instance="a",shard="0"}'
        values: 1x20
      - series: 'mortarmq_stats_leader{job="spread",instance="a",shard="1"}'
        values: 1x20
      - series: 'mortarmq_stats_leader{job="spread",instance="b",shard="2"}'
        values: 1x20
      - series: 'mortarmq_stats_leader{job="spread",instance="c",shard="2"}'
        values: 0x20
    alert_rule_test:
      - {eval_time: 14m, alertname: MortarMQLeadersUneven}
      - eval_time: 16m
        alertname: MortarMQLeadersUneven
        exp_alerts:
          - exp_labels: {job: spread, severity: warning}
            exp_annotations: {summary: Some nodes lead more than their share of the shards}
