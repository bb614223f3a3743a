//! Raw bindings to HIP and hiprtc, loaded at run time.
