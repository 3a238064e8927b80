//! A redriven copy reaches only the group that failed it.
