//! What `pub` makes of its input, and what `sub` acknowledges of its output.
