//! The `roctane` command.

fn main() {}
