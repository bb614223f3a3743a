//! Roctane's GPU kernel sources.
