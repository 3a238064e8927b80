//! What deleting, purging and failing do to a queue's messages, and to its topic's other readers.
