//! The id by which processes find each other.

use std::fmt;
use std::str::FromStr;

use crate::driver::UniqueId;
use crate::{Device, Error, Result};

/// RCCL's unique id of one group. One process makes it, and gives its text, 256 hexadecimal digits, to the others.
///
/// It holds the address at which its maker listens, so that process must live until all have joined. It serves once.
#[derive(Debug, Clone, PartialEq, Eq, Hash)]
pub struct GroupId(pub(super) UniqueId);

impl GroupId {
    /// A new one, from the library that serves `device`.
    pub fn new(device: &Device) -> Result<Self> {
        device.context.gpu.collectives()?.unique_id().map(Self)
    }
}

impl fmt::Display for GroupId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|byte| write!(f, "{byte:02x}"))
    }
}

impl FromStr for GroupId {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let digits: Option<Vec<u32>> = text.trim().chars().map(|digit| digit.to_digit(16)).collect();
        let digits = digits.filter(|digits| digits.len() == 2 * size_of::<UniqueId>());
        let digits = digits.ok_or_else(|| Error::option("group id", text, "give its 256 hexadecimal digits"))?;
        Ok(Self(std::array::from_fn(|at| (16 * digits[2 * at] + digits[2 * at + 1]) as u8)))
    }
}
