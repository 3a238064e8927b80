//! Data that an earlier release wrote.
