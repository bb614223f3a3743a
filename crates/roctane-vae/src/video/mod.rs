//! Clips and their latents, streamed through one half of a video VAE.

mod decoder;
mod encoder;

use std::sync::{Arc, Mutex};

use roctane::{DType, Device, Tensor};

pub use self::decoder::VideoDecoder;
pub use self::encoder::VideoEncoder;
use crate::formats::host;
use crate::model::Half;
use crate::network::{Callback, Engine, Shapes, Sink, Source, lock};
use crate::{Error, Image, Options, Padding, Precision, Report, Result, Scaling};

/// An engine of stills, with the shapes of its input and its output.
type Stills = (Arc<Engine>, [[usize; 4]; 2]);

/// A half's two engines. A clip of one frame needs a third of the arithmetic, and has better tiles as a still.
struct Engines {
    /// It runs stills if the model has no axis of time.
    main: Arc<Engine>,
    has_time: bool,
    /// The half's form for stills, and its engine once the first has come.
    still: Option<(Half, Mutex<Option<Arc<Engine>>>)>,
    device: Device,
    precision: Precision,
    padding: Padding,
}

impl Engines {
    fn load(device: &Device, half: &Half, options: Options<'_>) -> Result<Self> {
        let (precision, padding, has_time) = (options.precision, options.padding, !half.network.is_still());
        let still = half.still().ok().filter(|_| has_time).map(|half| (half, Mutex::new(None)));
        let main = Arc::new(Engine::load(device, half, options)?);
        Ok(Self { main, has_time, still, device: device.clone(), precision, padding })
    }

    fn dtype(&self) -> DType {
        self.main.dtype()
    }

    /// The engine and the shapes with which clips of `shapes` run as a batch of stills, if they do.
    fn as_stills(&self, shapes: [[usize; 5]; 2]) -> Result<Option<Stills>> {
        let engine = match &self.still {
            _ if !self.has_time => Arc::clone(&self.main),
            Some((half, engine)) if shapes[0][2] == 1 => match &mut *lock(engine) {
                Some(engine) => Arc::clone(engine),
                absent => {
                    let options = Options::new().precision(self.precision).padding(self.padding);
                    Arc::clone(absent.insert(Arc::new(Engine::load(&self.device, half, options)?)))
                }
            },
            _ => return Ok(None),
        };
        Ok(Some((engine, shapes.map(|[batch, channels, _, height, width]| [batch, channels, height, width]))))
    }

    fn plan(&self, shapes: [[usize; 5]; 2], budget: Option<usize>) -> Result<Report> {
        match self.as_stills(shapes)? {
            Some((engine, shapes)) => engine.predict(shapes, budget),
            None => self.main.predict(shapes, budget),
        }
    }

    fn run_on_frames(&self, source: Source, sink: Sink, shapes: [[usize; 5]; 2], progress: Callback) -> Result<Report> {
        let Some((engine, shapes @ [input, [batch, channels, height, width]])) = self.as_stills(shapes)? else {
            return self.main.run_on_frames(source, sink, Shapes::from(shapes), progress);
        };
        let mut values =
            host::reserve(crate::formats::value_count(&input).map_err(Error::Input)?).map_err(Error::Input)?;
        for clip in 0..batch {
            values.extend_from_slice(source(clip, 0..1)?.values());
        }
        let (values, report) = engine.run_on_host(&values, shapes, Some(progress))?;
        let single = [1, channels, height, width];
        if batch == 1 {
            return sink(Image::from_finite(values, single)).map(|()| report);
        }
        for still in values.chunks_exact(channels * height * width) {
            sink(Image::from_finite(host::collect(still.len(), still.iter().copied()).map_err(Error::Input)?, single))?;
        }
        Ok(report)
    }

    fn run_on_device(
        &self,
        (what, input): (&str, &Tensor),
        scalings: &[Scaling],
        shapes: [[usize; 5]; 2],
        progress: Callback,
    ) -> Result<(Tensor, Report)> {
        let Some((engine, stills)) = self.as_stills(shapes)? else {
            return self.main.run_on_device((what, input), scalings, shapes, Some(progress));
        };
        let (output, report) =
            engine.run_on_device((what, &input.reshape(&stills[0])?), scalings, stills, Some(progress))?;
        Ok((output.reshape(&shapes[1])?, report))
    }
}
