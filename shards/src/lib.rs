//! Partitions, delivery, catalog and replication.
