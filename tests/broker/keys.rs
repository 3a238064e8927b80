//! One key has one partition, whichever protocol writes it.
