//! What a device keeps for its convolutions, and how it answers a choice's questions.

use std::collections::HashMap;

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::choice::{self, Choice, Facts, Wish};
use super::policy::Kind;
use super::problem::{Problem, Shape};
use super::route::Engine;
use super::{ConvAlgorithm, ConvPolicy, ConvUse};
use crate::driver::{Blas, ConvLibrary, DenseConv, Offer, Opened};
use crate::ops::choices::{Optional, Planned, Winner};
use crate::sync::lock;
use crate::{Chip, Decision, Device, DeviceOptions, Error, Result};

/// The problems whose solutions are remembered. A server meets ever more image sizes.
const MOST_OFFERS: usize = 4096;

pub(crate) struct Convolutions {
    pub(super) policy: ConvPolicy,
    conv_library: Optional<Arc<Opened<dyn ConvLibrary>>>,
    offers: Mutex<HashMap<DenseConv, Offer>>,
    /// Counts the solutions that have failed.
    pub(in crate::ops) withdrawals: AtomicUsize,
}

impl Convolutions {
    pub fn new(options: &DeviceOptions) -> Self {
        Self {
            policy: options.conv_policy.clone().unwrap_or_default(),
            conv_library: Optional::default(),
            offers: Mutex::default(),
            withdrawals: 0.into(),
        }
    }

    pub fn decision(&self) -> Decision {
        let (is_set, choice) = match &self.policy.0 {
            Kind::Auto => (false, "auto".to_owned()),
            Kind::Only(algorithm) => (true, algorithm.to_string()),
            Kind::Rules(_) => (true, "rules".to_owned()),
        };
        Decision::unless_set(is_set, "convolution", choice, "each layer gets its own algorithm, with no search")
    }

    /// Stops offering a solution that failed, and says why it is gone.
    pub(super) fn withdraw(&self, conv: &DenseConv, solution: u64, error: &Error) -> String {
        let why = match error {
            Error::Driver { call, message, .. } => {
                format!("the library's solution {solution} fails in {call} ({message})")
            }
            other => other.to_string(),
        };
        self.withdrawals.fetch_add(1, Ordering::SeqCst);
        if let Some(offer) = lock(&self.offers).get_mut(conv) {
            let rest: Vec<_> = offer.iter().flatten().filter(|other| other.id != solution).copied().collect();
            *offer = if rest.is_empty() { Err(why.clone()) } else { Ok(rest) };
        }
        why
    }
}

/// A convolution of a plan.
#[derive(Clone)]
pub(crate) struct PlannedConv {
    problem: Problem,
    wish: Option<Wish>,
    choice: Choice,
}

impl PlannedConv {
    /// Counts convolutions by algorithm and reason, in the order in which each pair first comes. Each is given
    /// with the number of times that it runs.
    pub fn tally<'a>(all: impl Iterator<Item = (&'a Planned, usize)>) -> Vec<ConvUse> {
        let mut uses: Vec<ConvUse> = Vec::new();
        for (planned, count) in all {
            let Planned::Conv(Self { choice: Choice { algorithm, reason, .. }, .. }) = planned else { continue };
            match uses.iter_mut().find(|used| used.algorithm == *algorithm && used.reason == *reason) {
                Some(used) => used.count = used.count.saturating_add(count),
                None => uses.push(ConvUse { algorithm: *algorithm, reason: reason.to_string(), count }),
            }
        }
        uses
    }
}

impl Device {
    /// The name and version of the code that does an algorithm's arithmetic, such as `MIOpen 3.4.0`. It loads the
    /// library, and fails if `vendor` has none.
    pub fn conv_engine(&self, algorithm: ConvAlgorithm) -> Result<String> {
        self.context.gpu.check()?;
        self.engine(algorithm).map_err(|cause| Error::ConvUnavailable { algorithm, convolution: "here".into(), cause })
    }

    pub(super) fn conv_library(&self) -> Result<Arc<Opened<dyn ConvLibrary>>, String> {
        let open = || Ok(Opened::conv_library(&self.context.gpu, self.chip().arch())?.map(Arc::new));
        self.context.convolutions.conv_library.get(true, open)
    }

    /// Chooses, or in a plan's run repeats the rehearsal's choice. `wish` is the call's own.
    pub(super) fn choose_conv(&self, wish: Option<Wish>, problem: Problem) -> Result<Choice> {
        let wish = wish.or_else(|| Wish::of(&self.conv_policy(), &problem.shape, self.chip()));
        let planned = self.planned_choice(|planned| match planned {
            Planned::Conv(planned) if (planned.problem, &planned.wish) == (problem, &wish) => {
                Some(planned.choice.clone())
            }
            _ => None,
        });
        let choice = match planned {
            Some(planned) => planned?,
            None => {
                let choice = choice::choose(wish.clone(), &problem, self);
                // Outside a plan, asking the driver what is left would cost more than a refusal does.
                let scratch = if self.is_rehearsing() { self.memory_left() / 4 } else { usize::MAX };
                Choice { scratch, ..choice.or_else(|error| self.context.gpu.check().and(Err(error)))? }
            }
        };
        let Choice { algorithm, reason, .. } = &choice;
        if self.is_rehearsing() {
            self.rehearse(|notes| {
                notes.choices.push(Planned::Conv(PlannedConv { problem, wish, choice: choice.clone() }))
            });
        } else {
            tracing::debug!(convolution = %problem.shape, %algorithm, %reason, "chose the algorithm");
            self.note_for_tuning(problem.shape);
        }
        Ok(choice)
    }

    /// Notes that a choice failed as it ran, and that `builtin` takes its place.
    pub(super) fn give_up_conv(&self, choice: &Choice, shape: &Shape, error: &Error) {
        let Choice { algorithm, reason, route, .. } = choice;
        tracing::warn!("{algorithm} failed on {shape}, so builtin runs in its place: {error}");
        let why = match route.map(|route| route.engine) {
            Some(Engine::Vendor(conv, solution)) => self.context.convolutions.withdraw(&conv, solution.id, error),
            _ => error.to_string(),
        };
        self.amend_choice(|planned| {
            if let Planned::Conv(planned) = planned {
                planned.choice = Choice::builtin(format!("{algorithm} failed, though {reason}: {why}"));
            }
        });
    }
}

impl Facts for Device {
    fn chip(&self) -> &Chip {
        &self.context.chip
    }

    fn memory_left(&self) -> usize {
        let mut planned = None;
        self.rehearse(|notes| planned = Some(notes.bytes_left()));
        planned.unwrap_or_else(|| self.available().map_or(0, |available| available.bytes))
    }

    fn library(&self, algorithm: ConvAlgorithm) -> Result<String, String> {
        match algorithm {
            ConvAlgorithm::Vendor => Ok(self.conv_library()?.identity().into()),
            _ => Ok(self.gemm_library(Blas::Classic, true)?.identity().into()),
        }
    }

    fn solutions(&self, conv: &DenseConv) -> Offer {
        let mut offers = lock(&self.context.convolutions.offers);
        if let Some(offer) = offers.get(conv) {
            return offer.clone();
        }
        let offer = self.conv_library()?.solutions(conv).map_err(|error| error.to_string())?;
        if offers.len() == MOST_OFFERS {
            offers.clear();
        }
        offers.entry(*conv).or_insert(offer).clone()
    }

    fn compiles(&self, conv: &DenseConv, solution: u64) -> Result<(), String> {
        self.conv_library()?
            .compile(conv, solution)
            .map_err(|error| self.context.convolutions.withdraw(conv, solution, &error))
    }

    fn winners(&self, shape: &Shape) -> Vec<Winner> {
        self.context.winners.of(shape)
    }
}
