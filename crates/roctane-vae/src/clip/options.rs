//! What a file holds beside its pixels.

use std::str::FromStr;

use crate::{Error, Result};

/// Frames a second, as an exact ratio. It parses from `24`, `12.5` or `30000/1001`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FrameRate {
    frames: u32,
    seconds: u32,
}

impl FrameRate {
    /// So many `frames` in so many `seconds`. Both are from 1 to 2^31 - 1.
    pub fn new(frames: u32, seconds: u32) -> Result<Self> {
        if ![frames, seconds].iter().all(|&term| term > 0 && i32::try_from(term).is_ok()) {
            return Err(Error::Input(format!("{frames}/{seconds} is not a frame rate; each is from 1 to 2^31 - 1")));
        }
        let (mut divisor, mut rest) = (frames, seconds);
        while rest > 0 {
            (divisor, rest) = (rest, divisor % rest);
        }
        Ok(Self { frames: frames / divisor, seconds: seconds / divisor })
    }

    /// The frames and the seconds, in lowest terms.
    pub fn ratio(self) -> (u32, u32) {
        (self.frames, self.seconds)
    }
}

impl FromStr for FrameRate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let number = |digits: &str| digits.trim().parse::<u32>().ok();
        let (frames, seconds) = match (text.split_once('/'), text.trim().split_once('.')) {
            (Some((frames, seconds)), _) => (number(frames), number(seconds)),
            (_, Some((whole, part))) => (number(&[whole, part].concat()), 10_u32.checked_pow(part.len() as u32)),
            _ => (number(text), Some(1)),
        };
        let rate = frames.zip(seconds).and_then(|(frames, seconds)| Self::new(frames, seconds).ok());
        rate.ok_or_else(|| Error::Input(format!("{text:?} is not a frame rate; give one such as 24 or 30000/1001")))
    }
}

/// How an image or a clip is written. Each format takes what it can hold.
#[derive(Clone, Debug)]
#[must_use]
pub struct WriteOptions {
    #[cfg_attr(not(feature = "pictures"), allow(dead_code))]
    pub(crate) quality: u8,
    pub(crate) text: Vec<(String, String)>,
    pub(crate) rate: FrameRate,
    pub(crate) aspect: (u32, u32),
}

impl Default for WriteOptions {
    fn default() -> Self {
        Self { quality: 95, text: Vec::new(), rate: FrameRate { frames: 24, seconds: 1 }, aspect: (1, 1) }
    }
}

impl WriteOptions {
    /// A quality of 95, no text, and 24 frames a second.
    pub fn new() -> Self {
        Self::default()
    }

    /// A JPEG's quality, from 1 to 100. Another value counts as the nearest of those.
    pub fn quality(self, quality: u8) -> Self {
        Self { quality: quality.clamp(1, 100), ..self }
    }

    /// Adds keys and texts to each PNG, such as [a ComfyUI latent's](crate::Latent::text).
    pub fn text(mut self, text: &[(String, String)]) -> Self {
        self.text.extend_from_slice(text);
        self
    }

    /// A Y4M's frame rate.
    pub fn frame_rate(self, rate: FrameRate) -> Self {
        Self { rate, ..self }
    }

    /// The width of a Y4M's pixel to its height. It is square unless this is called.
    pub fn pixel_aspect(self, aspect: (u32, u32)) -> Self {
        Self { aspect, ..self }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rate_is_whole_decimal_or_a_ratio() {
        for (text, ratio) in [("24", (24, 1)), (" 12.50 ", (25, 2)), ("30000/1001", (30_000, 1001)), ("48/2", (24, 1))]
        {
            assert_eq!(text.parse::<FrameRate>().unwrap().ratio(), ratio);
        }
        for bad in ["", "0", "1/0", "-1", "23,976", "1.2.3", "3000000000", "0.00000000001", "fast"] {
            assert!(bad.parse::<FrameRate>().unwrap_err().to_string().contains("not a frame rate"), "{bad}");
        }
    }
}
