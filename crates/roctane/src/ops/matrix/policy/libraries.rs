//! What a device keeps for its products, and how it answers a choice's questions.

use std::collections::HashMap;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex};

use super::choice::Facts;
use super::problem::Shape;
use super::route::Call;
use super::{MatmulPolicy, chips};
use crate::driver::{Blas, Gemm, GemmAlgorithm, GemmLibrary, Opened};
use crate::ops::choices::{Optional, Winner};
use crate::ops::matrix::quantized::fp8::Fp8Rows;
use crate::sync::lock;
use crate::{Chip, DType, Decision, Device, DeviceOptions};

/// The products whose algorithms are remembered. A server meets ever more sizes.
const MOST_OFFERS: usize = 4096;

#[derive(Default)]
pub(crate) struct Products {
    pub(super) policy: MatmulPolicy,
    /// By [`Blas`].
    libraries: [Optional<Arc<Opened<dyn GemmLibrary>>>; 2],
    /// By [`Blas`], and then by type.
    pub(super) checks: [[Optional<()>; 4]; 2],
    pub fp8_rows: Fp8Rows,
    offers: Mutex<HashMap<(Blas, Gemm), Option<GemmAlgorithm>>>,
    /// Counts the algorithms that have failed.
    pub(in crate::ops) withdrawals: AtomicUsize,
}

impl Products {
    pub fn new(options: &DeviceOptions) -> Self {
        Self { policy: options.matmul_policy.unwrap_or_default(), fp8_rows: Fp8Rows::new(options), ..Self::default() }
    }

    pub fn decision(&self) -> Decision {
        let reason = "large products go to the vendor's library where it is fast, with no search";
        Decision::unless_set(self.policy != MatmulPolicy::Auto, "products", self.policy, reason)
    }

    /// Stops offering an algorithm that failed.
    pub(super) fn withdraw(&self, call: &Call) {
        lock(&self.offers).insert((call.library, call.gemm), None);
        self.withdrawals.fetch_add(1, Ordering::SeqCst);
    }
}

impl Device {
    /// Loads a library. `insist` is as for [`Optional::get`].
    pub(in crate::ops) fn gemm_library(
        &self,
        library: Blas,
        insist: bool,
    ) -> Result<Arc<Opened<dyn GemmLibrary>>, String> {
        let open = || Ok(Opened::gemm_library(&self.context.gpu, library, self.chip().arch())?.map(Arc::new));
        self.context.products.libraries[library as usize].get(insist, open)
    }
}

impl Facts for Device {
    fn chip(&self) -> &Chip {
        &self.context.chip
    }

    fn room(&self) -> Option<usize> {
        let mut room = None;
        self.rehearse(|notes| room = Some(notes.bytes_left()));
        room
    }

    fn library(&self, library: Blas, dtype: DType, insist: bool) -> Result<String, String> {
        let opened = self.gemm_library(library, insist)?;
        let check = || {
            // As weights, the check's few buffers leave the working memory and any plan untouched.
            let verdict = self.unplanned().for_weights().check_library(library, &opened, dtype)?;
            Ok(verdict.inspect_err(|why| tracing::warn!("{self}: {why}, and is not used for {dtype}")))
        };
        self.context.products.checks[library as usize][chips::place(dtype)].get(insist, check)?;
        Ok(opened.identity().into())
    }

    fn algorithm(&self, library: Blas, gemm: &Gemm) -> Result<Option<GemmAlgorithm>, String> {
        let mut offers = lock(&self.context.products.offers);
        if let Some(&offer) = offers.get(&(library, *gemm)) {
            return Ok(offer);
        }
        let offer = self.gemm_library(library, false)?.algorithm(gemm).map_err(|error| error.to_string())?;
        if offers.len() >= MOST_OFFERS {
            offers.clear();
        }
        Ok(*offers.entry((library, *gemm)).or_insert(offer))
    }

    fn winners(&self, shape: &Shape) -> Vec<Winner> {
        self.context.winners.of(shape)
    }
}
