//! The scale and shift between a VAE's latents and a sampler's.

use std::str::FromStr;

use crate::{Error, Result};

/// How a sampler's latents are made from a VAE's: `sampler = (vae - shift) * scale`.
///
/// It parses from `sd15`, `sdxl`, `sd3`, `flux1`, `SCALE` or `SCALE:SHIFT`. A family's scaling is refused for a model
/// whose latents have other channels than that family's.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scaling {
    scale: f32,
    shift: f32,
    /// Of the family's latents, if it was named by its family.
    pub(crate) channels: Option<usize>,
}

impl Scaling {
    /// Stable Diffusion 1 and 2.
    pub const SD15: Self = Self { scale: 0.18215, shift: 0.0, channels: Some(4) };
    /// Stable Diffusion XL.
    pub const SDXL: Self = Self { scale: 0.13025, shift: 0.0, channels: Some(4) };
    /// Stable Diffusion 3 and 3.5.
    pub const SD3: Self = Self { scale: 1.5305, shift: 0.0609, channels: Some(16) };
    /// FLUX.1.
    pub const FLUX1: Self = Self { scale: 0.3611, shift: 0.1159, channels: Some(16) };

    /// Fails unless both numbers are finite and `scale` is above zero.
    pub fn new(scale: f32, shift: f32) -> Result<Self> {
        if scale.is_normal() && scale > 0.0 && shift.is_finite() {
            return Ok(Self { scale, shift, channels: None });
        }
        Err(Error::Input(format!("a scale must be above zero and a shift finite, but they are {scale} and {shift}")))
    }

    /// From the sampler's range to the VAE's.
    pub(crate) fn undo(self, value: f32) -> f32 {
        value / self.scale + self.shift
    }

    /// The scaling whose [`undo`](Self::undo) goes from the VAE's range to the sampler's.
    pub(crate) fn reversed(self) -> Self {
        Self { scale: self.scale.recip(), shift: -self.shift * self.scale, ..self }
    }

    /// The factor and the term that [`undo`](Self::undo) applies.
    pub(crate) fn inverse(self) -> (f32, f32) {
        (self.scale.recip(), self.shift)
    }
}

impl FromStr for Scaling {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        match text.trim().to_lowercase().replace(['.', '-', ' '], "").as_str() {
            "sd15" | "sd1" | "sd2" | "sd21" => return Ok(Self::SD15),
            "sdxl" => return Ok(Self::SDXL),
            "sd3" | "sd35" => return Ok(Self::SD3),
            "flux1" | "flux" => return Ok(Self::FLUX1),
            _ => {}
        }
        // Not a comma, which is half the world's decimal point.
        let (scale, shift) = text.split_once(':').unwrap_or((text, "0"));
        match (scale.trim().parse(), shift.trim().parse()) {
            (Ok(scale), Ok(shift)) => Self::new(scale, shift),
            _ => Err(Error::Input(format!("{text:?} is not sd15, sdxl, sd3, flux1, or numbers such as 0.3611:0.1159"))),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn families_and_numbers_parse() {
        assert_eq!("SD 1.5".parse::<Scaling>().unwrap(), Scaling::SD15);
        assert_eq!("FLUX.1".parse::<Scaling>().unwrap(), Scaling::FLUX1);
        assert_eq!("0.13025".parse::<Scaling>().unwrap(), Scaling::new(0.13025, 0.0).unwrap());
        assert_eq!("0.3611:0.1159".parse::<Scaling>().unwrap(), Scaling::new(0.3611, 0.1159).unwrap());
        for bad in ["1,5305", "0", "-1", "nan", "1:inf", "flux2", ""] {
            assert!(bad.parse::<Scaling>().is_err(), "{bad}");
        }
    }
}
