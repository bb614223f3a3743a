//! A strict simulator of HIP and hiprtc that runs real kernels on the CPU.
