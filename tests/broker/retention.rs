//! When a message is removed, whichever protocol made or reads its topic.
