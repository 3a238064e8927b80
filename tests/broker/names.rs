//! Which names of topics each protocol creates and uses.
