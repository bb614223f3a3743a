//! A small network that learns a curve, through Burn's own `SupervisedTraining`.

use std::path::Path;

use burn::data::dataloader::DataLoaderBuilder;
use burn::data::dataloader::batcher::Batcher;
use burn::data::dataset::InMemDataset;
use burn::nn::{Linear, LinearConfig};
use burn::optim::SgdConfig;
use burn::prelude::*;
use burn::train::{ExecutionStrategy, InferenceStep, Learner, SupervisedTraining, TrainOutput, TrainStep};

pub const POINTS: usize = 16;

/// Inputs and targets.
type Batch = [Tensor<2>; 2];

#[derive(Module, Debug)]
pub struct Network {
    pub hidden: Linear,
    pub output: Linear,
}

impl Network {
    pub fn new(device: &Device) -> Self {
        Self { hidden: LinearConfig::new(1, 8).init(device), output: LinearConfig::new(8, 1).init(device) }
    }

    fn loss(&self, [inputs, targets]: Batch) -> Tensor<1> {
        (self.output.forward(self.hidden.forward(inputs).tanh()) - targets).square().mean()
    }

    /// Its loss over all the points.
    pub fn error(&self, device: &Device) -> f32 {
        self.loss(Curve.batch(points(), device)).into_scalar()
    }

    /// Trains it for `epochs`, with `batch` points for each device in a step. Burn keeps its records in `folder`.
    pub fn fit(self, strategy: ExecutionStrategy, batch: usize, epochs: usize, folder: &Path) -> Self {
        let loader = || DataLoaderBuilder::new(Curve).batch_size(batch).build(InMemDataset::new(points()));
        let training = SupervisedTraining::new(folder, loader(), loader()).with_application_logger(None);
        let training = training.with_training_strategy(strategy.into()).num_epochs(epochs);
        let result = training.launch(Learner::new(self, SgdConfig::new().init(), 0.1));
        result.error.map_or(result.model, |error| panic!("{error}"))
    }
}

impl TrainStep for Network {
    type Input = Batch;
    type Output = ();

    fn step(&self, batch: Batch) -> TrainOutput<()> {
        TrainOutput::new(self, self.loss(batch).backward(), ())
    }
}

impl InferenceStep for Network {
    type Input = Batch;
    type Output = ();

    fn step(&self, _: Batch) {}
}

fn points() -> Vec<f32> {
    (0..POINTS).map(|at| 4.0 * at as f32 / POINTS as f32 - 2.0).collect()
}

struct Curve;

impl Batcher<f32, Batch> for Curve {
    fn batch(&self, points: Vec<f32>, device: &Device) -> Batch {
        let inputs = Tensor::<1>::from_floats(&points[..], device).unsqueeze_dim(1);
        [inputs.clone(), inputs.sin()]
    }
}
