//! The first line of a Y4M.

use crate::formats::MAX_PIXELS;
use crate::{FrameRate, WriteOptions};

/// How the samples of colour lie along one axis.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Siting {
    /// One for each pixel.
    Full,
    /// One for two pixels, between them.
    Between,
    /// One for two pixels, on the first.
    First,
}

impl Siting {
    pub fn samples(self, pixels: usize) -> usize {
        if self == Self::Full { pixels } else { pixels.div_ceil(2) }
    }
}

#[derive(Debug, PartialEq)]
pub(crate) struct Header {
    pub height: usize,
    pub width: usize,
    pub rate: Option<FrameRate>,
    /// The width of a pixel to its height.
    pub aspect: (u32, u32),
    pub has_alpha: bool,
    /// Down and across. `None` for a grey clip.
    pub(super) chroma: Option<[Siting; 2]>,
    pub(super) bits: u32,
    pub(super) full_range: bool,
}

impl Header {
    /// From the fields that follow the magic word. Unknown ones are passed over.
    pub(super) fn parse(fields: &str) -> Result<Self, String> {
        let field = |key: &str| fields.split_ascii_whitespace().find_map(|field| field.strip_prefix(key));
        let side = |key, name| {
            let side = field(key).and_then(|side| side.parse().ok()).filter(|&side: &u32| side > 0);
            side.ok_or_else(|| format!("the Y4M header has no usable {name}"))
        };
        let (width, height) = (side("W", "width")?, side("H", "height")?);
        if u64::from(width) * u64::from(height) > MAX_PIXELS {
            return Err(format!("the frames are {width}x{height}, past the limit of {MAX_PIXELS} pixels"));
        }
        if matches!(field("I"), Some("t" | "b" | "m")) {
            return Err("the clip is interlaced; make whole frames of it, as ffmpeg does with -vf yadif".into());
        }
        let name = field("C").unwrap_or("420");
        let (chroma, bits) = sampling(name).ok_or_else(|| {
            format!("the Y4M sampling {name:?} is not supported; convert it, as ffmpeg does with -pix_fmt yuv444p")
        })?;
        let ratio = |(width, height): (&str, &str)| Some((width.parse().ok()?, height.parse().ok()?));
        // 0:0 stands for an unknown one.
        let aspect = field("A").and_then(|aspect| ratio(aspect.split_once(':')?)).filter(|&(a, b)| a > 0 && b > 0);
        Ok(Self {
            height: height as usize,
            width: width as usize,
            rate: field("F").and_then(|rate| rate.replace(':', "/").parse().ok()),
            aspect: aspect.unwrap_or((1, 1)),
            has_alpha: name == "444alpha",
            chroma,
            bits,
            // As ffmpeg reads a clip that does not say.
            full_range: field("XCOLORRANGE=").map_or(chroma.is_none(), |range| range == "FULL"),
        })
    }

    /// The line for frames of this shape: 8 bits, with colour for every pixel, so that any size will do.
    pub fn line([channels, height, width]: [usize; 3], options: &WriteOptions) -> Result<String, String> {
        let (sampling, range) = match channels {
            1 => ("mono", "FULL"),
            3 => ("444", "LIMITED"),
            4 => ("444alpha", "LIMITED"),
            _ => return Err(format!("a Y4M cannot hold {channels} channels; write .safetensors")),
        };
        let ((frames, seconds), (across, down)) = (options.rate.ratio(), options.aspect);
        Ok(format!(
            "YUV4MPEG2 W{width} H{height} F{frames}:{seconds} Ip A{across}:{down} C{sampling} XCOLORRANGE={range}\n"
        ))
    }

    pub fn has_colour(&self) -> bool {
        self.chroma.is_some()
    }

    /// The samples in each of the two planes of colour.
    pub(super) fn chroma_samples(&self) -> usize {
        self.chroma.map_or(0, |[down, across]| down.samples(self.height) * across.samples(self.width))
    }

    pub(super) fn frame_bytes(&self) -> usize {
        let samples = self.height * self.width * (1 + usize::from(self.has_alpha)) + 2 * self.chroma_samples();
        samples * self.bits.div_ceil(8) as usize
    }
}

/// The siting of the colours, and the bits of a sample.
fn sampling(name: &str) -> Option<(Option<[Siting; 2]>, u32)> {
    use Siting::{Between, First, Full};
    let (layout, bits) = match name.trim_end_matches(|c: char| c.is_ascii_digit()) {
        "mono" if name != "mono" => ("mono", name[4..].parse().ok()?),
        "420p" => ("420mpeg2", name[4..].parse().ok()?),
        "422p" | "444p" => (&name[..3], name[4..].parse().ok()?),
        _ => (name, 8),
    };
    let chroma = match layout {
        "mono" => None,
        "420" | "420jpeg" => Some([Between, Between]),
        "420mpeg2" => Some([Between, First]),
        "420paldv" => Some([First, First]),
        "422" => Some([Full, First]),
        "444" | "444alpha" => Some([Full, Full]),
        _ => return None,
    };
    (8..=16).contains(&bits).then_some((chroma, bits))
}
