# Every node reports the same replicated counters, so these take the largest and never the sum.
# The identity and the figures that may not fall are checked on each node by itself.
groups:
  - name: mortarmq
    rules:
      - alert: MortarMQIdentityDrift
        expr: |
          mortarmq_topic_messages_produced_total
            - mortarmq_topic_messages_delivered_total
            - mortarmq_topic_messages_dropped_total
            - mortarmq_topic_messages_dlq_total
            - sum without (partition) (mortarmq_partition_depth) != 0
        labels: {severity: critical}
        annotations: {summary: "The counters of {{ $labels.topic }} do not add up"}
      - alert: MortarMQMessagesDropped
        expr: max by (job, topic) (increase(mortarmq_topic_messages_dropped_total[5m])) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.topic }} gave up messages without a copy"}
      # The dead-letter topic's own count rises at once. dlq_total waits for the slowest group.
      - alert: MortarMQDeadLetters
        expr: max by (job, topic) (increase(mortarmq_topic_messages_produced_total{topic=~".+_dlq"}[5m])) > 0
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.topic }} has new dead letters"}
      # The backlog and not group_lag, which one waiting retry can raise without limit.
      - alert: MortarMQLagGrowing
        expr: |
          max by (job, topic, group) (mortarmq_stats_group_backlog) > 1000
            and max by (job, topic, group) (deriv(mortarmq_stats_group_backlog[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.group }} keeps falling behind on {{ $labels.topic }}"}
      - alert: MortarMQSoft
        expr: min by (job) (mortarmq_quorum_state) == 1
        for: 2m
        labels: {severity: warning}
        annotations: {summary: "A follower is away or behind"}
      # The smallest, since a node that is cut off says 2 while the rest go on.
      - alert: MortarMQReadOnly
        expr: min by (job) (mortarmq_quorum_state) == 2
        for: 30s
        labels: {severity: critical}
        annotations: {summary: "Some or all shards take no writes"}
      - alert: MortarMQEpochFell
        expr: resets(mortarmq_leader_epoch[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: "The leader epoch fell"}
      # Deleting a topic and making it again also fires this.
      - alert: MortarMQSequenceFell
        expr: resets(mortarmq_partition_last_seq[10m]) > 0
        labels: {severity: critical}
        annotations: {summary: "The last sequence of {{ $labels.topic }} fell"}
      - alert: MortarMQDown
        expr: max by (job) (up{job=~"mortarmq.*"}) == 0
        for: 1m
        labels: {severity: critical}
        annotations: {summary: "No node can be scraped"}

  - name: mortarmq-stats
    rules:
      # A ratio of 1 is the watermark, where every shard on that disk refuses publishes.
      - alert: MortarMQDiskFilling
        expr: |
          mortarmq_stats_disk_used_ratio > 0.8
            or mortarmq_stats_disk_used_ratio > 0.5
              and predict_linear(mortarmq_stats_disk_used_ratio[1h], 4 * 3600) > 1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The disk of {{ $labels.instance }} is filling"}
      - alert: MortarMQDiskNearlyFull
        expr: mortarmq_stats_disk_used_ratio > 0.95
        labels: {severity: critical}
        annotations: {summary: "The disk of {{ $labels.instance }} is about to stop the publishes to its shards"}
      - alert: MortarMQTopicNearQuota
        expr: |
          max by (job, topic) (mortarmq_stats_topic_unsettled_bytes / mortarmq_stats_topic_quota_bytes) > 0.8
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.topic }} is about to refuse publishes"}
      # Only the leader's figure counts: on a node that is cut off, a settled message goes on ageing.
      - alert: MortarMQBacklogOld
        expr: |
          max by (job, topic, group) (
            mortarmq_stats_group_oldest_unsettled_seconds and on (job, instance) mortarmq_stats_leader == 1
          ) > 900
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.group }} has left a message of {{ $labels.topic }} for over 15 minutes"}
      - alert: MortarMQGroupHasNoMembers
        expr: |
          max by (job, topic, group) (mortarmq_stats_group_members) == 0
            and min by (job, topic, group) (mortarmq_stats_group_backlog) > 0
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.group }} has a backlog on {{ $labels.topic }} and no consumer"}
      # Dead-letter topics seldom have a group, and have an alert of their own.
      - alert: MortarMQTopicHasNoGroup
        expr: |
          min by (job, topic) (mortarmq_stats_topic_depth{topic!~".+[.]dlq"}) > 0
            unless on (job, topic) mortarmq_stats_group_backlog
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "{{ $labels.topic }} has messages and no group to read them"}
      # No group's backlog need show these, yet they keep themselves and all later messages on the disk.
      - alert: MortarMQUnreadMessages
        expr: |
          min by (job, topic) (mortarmq_stats_topic_unread{topic!~".+[.]dlq"}) > 0
            and on (job, topic) mortarmq_stats_group_backlog
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} messages of {{ $labels.topic }} are waiting for their first reader"
          description: "Every group started after them. Start one at earliest, or give them up with `mortarmq topics purge {{ $labels.topic }} --unread`"
      - alert: MortarMQFollowerLag
        expr: max by (job, follower) (mortarmq_stats_follower_lag_seconds) > 10
        for: 1m
        labels: {severity: warning}
        annotations: {summary: "Node {{ $labels.follower }} is over 10 s behind the leader"}
      # If only one node leads anything, the policy is `--leaders single`.
      - alert: MortarMQLeadersUneven
        expr: |
          max by (job) (sum by (job, instance) (mortarmq_stats_leader))
            - min by (job) (sum by (job, instance) (mortarmq_stats_leader)) > 1
            and count by (job) (sum by (job, instance) (mortarmq_stats_leader) > 0) > 1
        for: 15m
        labels: {severity: warning}
        annotations: {summary: "Some nodes lead more than their share of the shards"}
      - alert: MortarMQSlowSyncs
        expr: max by (job, instance) (mortarmq_stats_sync_latency_seconds{quantile="0.99"}) > 0.1
        for: 5m
        labels: {severity: warning}
        annotations: {summary: "The disk of {{ $labels.instance }} takes over 100 ms to sync"}
      - alert: MortarMQCertificateExpiring
        expr: mortarmq_stats_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels: {severity: warning}
        annotations: {summary: "The certificate of {{ $labels.instance }} expires within 14 days"}
      - alert: MortarMQDamage
        expr: sum by (job, instance) (mortarmq_stats_topic_damaged_ranges) > 0
        for: 10m
        labels: {severity: critical}
        annotations: {summary: "{{ $labels.instance }} has damaged messages that no peer has repaired"}
