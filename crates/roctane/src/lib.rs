//! An embeddable tensor runtime for AMD GPUs.
