//! An upscaler's file, recognised and checked without a device.

use std::fmt;
use std::path::Path;

use roctane::WeightFile;

use super::catalog::Catalog;
use super::rrdb::{self, Naming};
use super::store::{self, Store};
use super::{Half, Model, srvgg};
use crate::{Error, Result, formats};

/// Trainers save the running average of the weights under this key, beside the latest ones. It is the better model.
const AVERAGED: &str = "params_ema";

/// An upscaler whose header has been read and checked: an RRDBNet (ESRGAN, BSRGAN, Real-ESRGAN) or an SRVGG. It holds no
/// weights and needs no device. Clones share the open file.
#[derive(Clone)]
pub struct UpscalerModel {
    pub(crate) half: Half,
    family: &'static str,
    /// What its network's input has sides that are multiples of.
    multiple: usize,
}

/// The prefixes of the upscalers among the tensors. Those with a naming are RRDBNets.
pub(super) fn find(catalog: &Catalog) -> Vec<(&str, Option<Naming>)> {
    let under = |mark: String| catalog.prefixes(&[mark]);
    let dense =
        Naming::ALL.into_iter().flat_map(|naming| under(naming.mark()).into_iter().map(move |at| (at, Some(naming))));
    let [first, second] = srvgg::MARKS.map(|mark| under(mark.into()));
    let mut found: Vec<_> =
        dense.chain(first.into_iter().filter(|at| second.contains(at)).map(|at| (at, None))).collect();
    let is_averaged = |(prefix, _): &(&str, _)| prefix.split('.').any(|part| part == AVERAGED);
    if found.iter().any(is_averaged) {
        found.retain(is_averaged);
    }
    found
}

impl UpscalerModel {
    /// Opens a safetensors, GGUF or `torch.save` file. Nothing in a pickle is ever run.
    pub fn open(path: impl AsRef<Path>) -> Result<Self> {
        let (stores, _) = store::open(path.as_ref())?;
        Self::recognise(&stores[0])
    }

    /// Takes weights that are already open or in memory.
    pub fn from_weights(weights: WeightFile) -> Result<Self> {
        Self::recognise(&Store::single(weights))
    }

    pub(super) fn recognise(store: &Store) -> Result<Self> {
        let (catalog, refuse) = (&store.catalog, |problem: String| Error::file(&store.path, problem));
        let (family, (network, multiple)) = match find(catalog)[..] {
            [(prefix, Some(naming))] => ("RRDBNet", rrdb::describe(catalog, prefix, naming).map_err(refuse)?),
            [(prefix, None)] => ("SRVGG", (srvgg::describe(catalog, prefix).map_err(refuse)?, 1)),
            [] if Model::recognise(std::slice::from_ref(store), None).is_ok() => {
                return Err(refuse("this is a VAE, not an upscaler; decode or encode with it".into()));
            }
            [] => {
                let known = "RRDBNet (ESRGAN, BSRGAN, Real-ESRGAN) and SRVGG (Compact)";
                return Err(refuse(format!("it holds no upscaler of a supported architecture, which are {known}")));
            }
            ref all => {
                let prefixes: Vec<_> = all.iter().map(|(prefix, _)| prefix).collect();
                return Err(refuse(format!(
                    "it holds several upscalers, under {prefixes:?}; save the one you want alone"
                )));
            }
        };
        Ok(Self { half: Half::new(network, store), family, multiple })
    }

    /// `RRDBNet` or `SRVGG`.
    pub fn family(&self) -> &str {
        self.family
    }

    /// How many times longer it makes each side.
    pub fn scale(&self) -> usize {
        self.half.network.factor
    }

    /// The channels that its network takes: 3 for most, 1 for grey, or 4 with alpha.
    pub fn image_channels(&self) -> usize {
        self.half.network.in_channels
    }

    /// The number of its weights.
    pub fn parameters(&self) -> usize {
        self.half.network.params.iter().map(|stored| stored.shape.iter().product::<usize>()).sum()
    }

    /// The shape of what an image of `shape` becomes, or why it cannot be upscaled.
    pub fn upscaled_shape(&self, shape: [usize; 4]) -> Result<[usize; 4]> {
        let ([batch, channels, height, width], network) = (shape, &self.half.network);
        let (inputs, outputs, path) = (network.in_channels, network.out_channels, self.half.path.display());
        let has_alpha = (channels, inputs, outputs) == (4, 3, 3);
        if channels != inputs && !has_alpha {
            let or_alpha = if (inputs, outputs) == (3, 3) { ", or 4 with alpha" } else { "" };
            return Err(Error::Input(format!(
                "the image has {channels} channels, but {path} takes {inputs}{or_alpha}"
            )));
        }
        if shape.contains(&0) {
            return Err(Error::Input(format!("the shape {shape:?} has an empty axis")));
        }
        let [height, width] = [height, width].map(|side| side.saturating_mul(self.scale()));
        let upscaled = [batch, outputs + usize::from(has_alpha), height, width];
        formats::value_count(&upscaled[1..]).map_err(Error::Input)?;
        Ok(upscaled)
    }

    /// The two ends of the network itself, for an image that [`upscaled_shape`](Self::upscaled_shape) takes.
    pub(crate) fn network_shapes(&self, [batch, _, height, width]: [usize; 4]) -> [[usize; 4]; 2] {
        let ([height, width], network) =
            ([height, width].map(|side| side.next_multiple_of(self.multiple)), &self.half.network);
        [
            [batch, network.in_channels, height, width],
            [batch, network.out_channels, height * self.scale(), width * self.scale()],
        ]
    }
}

impl fmt::Debug for UpscalerModel {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = formatter.debug_struct("UpscalerModel");
        fields.field("path", &self.half.path).field("family", &self.family).field("scale", &self.scale());
        fields.finish_non_exhaustive()
    }
}
