//! A message that is sent again is stored once, and keeps its order.
