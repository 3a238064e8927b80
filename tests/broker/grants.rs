//! What a token may do and see: topics, groups and their owners.
