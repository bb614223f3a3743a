//! Decodes a latent.

fn main() {}
