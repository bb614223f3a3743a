//! The choice of what runs one product. Nothing here touches a device.

use std::borrow::Cow;

use super::problem::{Problem, Shape};
use super::route::{self, Call};
use super::{MatmulPolicy, chips};
use crate::driver::{Blas, Gemm, GemmAlgorithm};
use crate::ops::choices::Winner;
use crate::{ByteSize, Chip, ConvAlgorithm, DType, Error, Result};

/// Below this a product takes about as long as its launch, and is not worth loading a library for.
const LEAST_FLOP: f64 = (1 << 28) as f64;
/// With no more rows or columns than this, a product waits on memory, and the libraries' published rates say nothing.
const THIN: usize = 32;

/// What a choice may ask about the machine. It asks only when it must, since an answer can mean loading a library.
pub(super) trait Facts {
    fn chip(&self) -> &Chip;
    /// The memory that a rehearsal has left. A product that runs at once finds out by trying.
    fn room(&self) -> Option<usize>;
    /// The library's name and version once it has passed its check, or why it cannot be used. `insist` tries one that
    /// once failed to start again.
    fn library(&self, library: Blas, dtype: DType, insist: bool) -> Result<String, String>;
    fn algorithm(&self, library: Blas, gemm: &Gemm) -> Result<Option<GemmAlgorithm>, String>;
    /// What tuning found, under any library.
    fn winners(&self, shape: &Shape) -> Vec<Winner>;
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Choice {
    /// `builtin`, or a library's name and version.
    pub engine: Cow<'static, str>,
    pub reason: Cow<'static, str>,
    /// `builtin` needs none.
    pub calls: Vec<Call>,
    /// It is an error if a call fails. Otherwise `builtin` takes its place.
    pub required: bool,
}

impl Choice {
    pub fn builtin(reason: impl Into<Cow<'static, str>>) -> Self {
        Self { engine: "builtin".into(), reason: reason.into(), calls: Vec::new(), required: false }
    }

    /// The product on one library, or why that cannot run it.
    pub fn on(
        library: Blas,
        problem: &Problem,
        facts: &impl Facts,
        reason: &'static str,
        required: bool,
    ) -> Result<Self, String> {
        let engine = facts.library(library, problem.shape.dtype, required)?;
        let calls = route::calls(library, problem, facts.chip(), |gemm| facts.algorithm(library, gemm));
        let calls = calls.map_err(|why| format!("{engine} was passed over, since {why}"))?;
        let bytes = calls.iter().map(Call::bytes).max().unwrap_or(0);
        if !required && facts.room().is_some_and(|room| room < bytes) {
            return Err(format!("{engine} needs {} of scratch, and less is left", ByteSize(bytes)));
        }
        Ok(Self { engine: engine.into(), reason: reason.into(), calls, required })
    }
}

pub(super) fn choose(policy: MatmulPolicy, problem: &Problem, facts: &impl Facts) -> Result<Choice> {
    const ASKED: &str = "the policy asks for it";
    match policy {
        MatmulPolicy::Auto => Ok(auto(problem, facts).unwrap_or_else(Choice::builtin)),
        MatmulPolicy::Builtin => Ok(Choice::builtin(ASKED)),
        MatmulPolicy::Vendor => {
            let [first, second] = chips::by_preference(facts.chip(), problem.shape.dtype);
            let on = |library| Choice::on(library, problem, facts, ASKED, true);
            let either = on(first).or_else(|why| on(second).map_err(|other| format!("{why}, and {other}")));
            either.map_err(|cause| Error::MatmulUnavailable { product: problem.shape.to_string(), cause })
        }
    }
}

fn is_large(shape: &Shape) -> bool {
    shape.extents[1].min(shape.extents[2]) > THIN && shape.flop(shape.extents) >= LEAST_FLOP
}

/// Whether the policy would give a product of aligned lines to a library that is fast and works, tuning aside.
pub(super) fn has_library(policy: MatmulPolicy, shape: &Shape, facts: &impl Facts) -> bool {
    let is_wanted = policy == MatmulPolicy::Vendor || (policy == MatmulPolicy::Auto && is_large(shape));
    let works = |library| facts.library(library, shape.dtype, false).is_ok();
    is_wanted && chips::fast_library(facts.chip(), shape.dtype).is_some_and(works)
}

/// A library's choice, or the reason for `builtin`.
fn auto(problem: &Problem, facts: &impl Facts) -> Result<Choice, Cow<'static, str>> {
    const TUNED: &str = "tuning found it fastest";
    let shape = &problem.shape;
    for winner in facts.winners(shape) {
        if winner.algorithm == ConvAlgorithm::Builtin {
            return Err(TUNED.into());
        }
        if let Some(library) = library_of(&winner, shape.dtype, facts) {
            return Ok(Choice::on(library, problem, facts, TUNED, false)?);
        }
    }
    if !is_large(shape) {
        return Err("the product is small or thin".into());
    }
    let library = chips::fast_library(facts.chip(), shape.dtype).ok_or("no library is known to be fast here")?;
    if !problem.has_aligned_lines() {
        return Err("its lines do not start on 16 bytes, as the library's fast kernels need".into());
    }
    Ok(Choice::on(library, problem, facts, "the product is large, and the library is fast on this chip", false)?)
}

/// The library that a winner was timed on, if that very version is here.
pub(super) fn library_of(winner: &Winner, dtype: DType, facts: &impl Facts) -> Option<Blas> {
    let is_named = |library: &Blas| winner.engine.split(' ').next() == Some(library.name(facts.chip().vendor()));
    let is_here = |&library: &Blas| facts.library(library, dtype, false).is_ok_and(|engine| engine == winner.engine);
    Blas::ALL.into_iter().find(is_named).filter(is_here)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::DType::{BF16, F16, F32};

    const LARGE: [usize; 3] = [4608, 3072, 3072];

    struct Machine {
        chip: Chip,
        missing: Option<Blas>,
        room: Option<usize>,
    }

    fn machine(arch: &str) -> Machine {
        Machine { chip: Chip::from_arch(arch).unwrap(), missing: None, room: None }
    }

    impl Facts for Machine {
        fn chip(&self) -> &Chip {
            &self.chip
        }

        fn room(&self) -> Option<usize> {
            self.room
        }

        fn library(&self, library: Blas, _: DType, _: bool) -> Result<String, String> {
            let name = library.name(self.chip.vendor());
            if self.missing == Some(library) { Err(format!("{name} was not found")) } else { Ok(name.into()) }
        }

        fn algorithm(&self, _: Blas, _: &Gemm) -> Result<Option<GemmAlgorithm>, String> {
            Ok(Some(GemmAlgorithm { workspace: 4096, ..GemmAlgorithm::default() }))
        }

        fn winners(&self, _: &Shape) -> Vec<Winner> {
            Vec::new()
        }
    }

    fn chosen(policy: MatmulPolicy, machine: &Machine, dtype: DType, extents: [usize; 3]) -> String {
        let Choice { engine, reason, .. } = choose(policy, &Problem::example(dtype, extents), machine).unwrap();
        format!("{engine}: {reason}")
    }

    #[test]
    fn auto_takes_a_library_only_for_a_type_that_it_is_fast_in_on_the_chip() {
        for (arch, dtype, expected) in [
            ("sm_90", F32, "cuBLASLt: "),
            ("gfx942", BF16, "hipBLASLt: "),
            ("gfx1100", BF16, "rocBLAS: "),
            ("gfx1201", F16, "hipBLASLt: "),
            ("gfx1201", F32, "builtin: no library is known"),
            ("gfx1032", F16, "rocBLAS: "),
            ("gfx1032", BF16, "builtin: no library is known"),
            ("gfx906", F16, "builtin: no library is known"),
        ] {
            let found = chosen(MatmulPolicy::Auto, &machine(arch), dtype, LARGE);
            assert!(found.starts_with(expected), "{arch} {dtype}: {found}");
        }
    }

    #[test]
    fn auto_keeps_small_thin_and_ragged_products_and_vendor_does_not() {
        let (small, thin, ragged) = ([128, 512, 512], [32, 8192, 8192], [4608, 3071, 3072]);
        for (extents, expected) in [(small, "small or thin"), (thin, "small or thin"), (ragged, "16 bytes")] {
            let found = chosen(MatmulPolicy::Auto, &machine("gfx942"), BF16, extents);
            assert!(found.starts_with("builtin") && found.contains(expected), "{found}");
            assert!(chosen(MatmulPolicy::Vendor, &machine("gfx942"), BF16, extents).starts_with("hipBLASLt"));
        }
    }

    /// There rocBLAS has a fifth of hipBLASLt's speed.
    #[test]
    fn only_vendor_takes_the_slower_library_when_the_fast_one_is_missing() {
        let halo = Machine { missing: Some(Blas::Lt), ..machine("gfx1151") };
        assert_eq!(chosen(MatmulPolicy::Auto, &halo, F16, LARGE), "builtin: hipBLASLt was not found");
        assert_eq!(chosen(MatmulPolicy::Vendor, &halo, F16, LARGE), "rocBLAS: the policy asks for it");
    }

    #[test]
    fn auto_passes_a_library_over_when_its_workspace_does_not_fit() {
        let with_room = |room| chosen(MatmulPolicy::Auto, &Machine { room, ..machine("gfx942") }, F16, LARGE);
        assert!(with_room(Some(4095)).starts_with("builtin: hipBLASLt needs 4"));
        assert!(with_room(Some(4096)).starts_with("hipBLASLt"));
    }
}
