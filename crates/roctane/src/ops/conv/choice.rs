//! The choice of an algorithm for one convolution. Nothing here touches a device.

use std::borrow::Cow;

use super::ConvAlgorithm::{self, Builtin, Im2col, Vendor};
use super::policy::{ConvPolicy, Kind};
use super::problem::{Problem, Shape};
use super::route::{self, Engine, Route};
use crate::driver::{DenseConv, Offer};
use crate::ops::choices::{OWN_KERNELS, Winner};
use crate::{ByteSize, Chip, Error, Result};

/// What a choice may ask about the machine. It asks only when it must, since an answer can mean loading a library.
pub(super) trait Facts {
    fn chip(&self) -> &Chip;
    fn memory_left(&self) -> usize;
    /// The name and version of the vendor's library behind `vendor` or `im2col`, or why it cannot be used.
    fn library(&self, algorithm: ConvAlgorithm) -> Result<String, String>;
    fn solutions(&self, conv: &DenseConv) -> Offer;
    /// Whether an offered solution's kernels can be built. Debian's MIOpen offers some that it does not ship.
    fn compiles(&self, conv: &DenseConv, solution: u64) -> Result<(), String>;
    /// What tuning found, under any library.
    fn winners(&self, shape: &Shape) -> Vec<Winner>;

    /// The name and version of the code that would do the arithmetic.
    fn engine(&self, algorithm: ConvAlgorithm) -> Result<String, String> {
        match algorithm {
            Builtin => Ok(OWN_KERNELS.into()),
            Vendor => self.library(Vendor),
            Im2col => Ok(self.library(Im2col).unwrap_or_else(|_| OWN_KERNELS.into())),
        }
    }

    /// Whether the code that was timed is the code that is here.
    fn is_current(&self, winner: &Winner) -> bool {
        self.engine(winner.algorithm).is_ok_and(|engine| engine == winner.engine)
    }
}

/// An algorithm that somebody wants.
#[derive(Debug, Clone, PartialEq)]
pub(super) struct Wish {
    pub algorithm: ConvAlgorithm,
    /// The one solution of the vendor's that may run.
    pub solution: Option<u64>,
    /// It is an error if the algorithm cannot run. Otherwise `builtin` does.
    pub required: bool,
    pub reason: Cow<'static, str>,
}

impl Wish {
    pub fn require(algorithm: ConvAlgorithm, reason: impl Into<Cow<'static, str>>) -> Self {
        Self { algorithm, solution: None, required: true, reason: reason.into() }
    }

    /// What a policy wants. `None` leaves it to `auto`.
    pub fn of(policy: &ConvPolicy, shape: &Shape, chip: &Chip) -> Option<Self> {
        match &policy.0 {
            Kind::Auto => None,
            Kind::Only(algorithm) => Some(Self::require(*algorithm, "the policy asks for it")),
            Kind::Rules(rules) => {
                let (number, rule) = rules.first_match(shape, chip)?;
                let reason = format!("rule {number} of {} asks for it", rules.path.display());
                Some(Self { required: !rule.fallback, ..Self::require(rule.algorithm.0?, reason) })
            }
        }
    }
}

#[derive(Debug, Clone, PartialEq)]
pub(super) struct Choice {
    pub algorithm: ConvAlgorithm,
    pub reason: Cow<'static, str>,
    /// `builtin` needs none.
    pub route: Option<Route>,
    pub required: bool,
    /// The bytes that `builtin` may take to divide its depth.
    pub scratch: usize,
}

impl Choice {
    pub fn builtin(reason: impl Into<Cow<'static, str>>) -> Self {
        Self { algorithm: Builtin, reason: reason.into(), route: None, required: true, scratch: 0 }
    }
}

/// Grants the wish, or with none does as `auto` does.
pub(super) fn choose(wish: Option<Wish>, problem: &Problem, facts: &impl Facts) -> Result<Choice> {
    let wish = wish.unwrap_or_else(|| tuned(&problem.shape, facts));
    let Wish { algorithm, required, ref reason, .. } = wish;
    if algorithm == Builtin {
        return Ok(Choice::builtin(wish.reason));
    }
    match find_route(&wish, problem, facts) {
        Ok((route, engine)) => Ok(Choice {
            algorithm,
            reason: format!("{reason} ({engine})").into(),
            route: Some(route),
            required,
            scratch: 0,
        }),
        Err(cause) if required => {
            Err(Error::ConvUnavailable { algorithm, convolution: problem.shape.to_string(), cause })
        }
        Err(cause) => Ok(Choice::builtin(format!("{algorithm} was passed over, though {reason}: {cause}"))),
    }
}

fn tuned(shape: &Shape, facts: &impl Facts) -> Wish {
    let winners = facts.winners(shape);
    let current = winners.iter().find(|winner| facts.is_current(winner));
    match (current, winners.first()) {
        (Some(&Winner { algorithm, solution, .. }), _) => {
            Wish { algorithm, solution, required: false, reason: "tuning found it fastest".into() }
        }
        (None, Some(stale)) => {
            Wish::require(Builtin, format!("tuning was for {}, which is not here now; tune again", stale.engine))
        }
        (None, None) => Wish::require(Builtin, "it needs no search and no workspace"),
    }
}

/// A route, and words on what runs it. A required one may need more memory than is left: its allocation then says
/// so, and a rehearsal learns its true peak.
fn find_route(wish: &Wish, problem: &Problem, facts: &impl Facts) -> Result<(Route, String), String> {
    let (library, chip, left) = (facts.library(wish.algorithm), facts.chip(), facts.memory_left());
    let (route, engine) = if wish.algorithm == Vendor {
        let (library, allowed) = (library?, |id| wish.solution.is_none_or(|only| only == id));
        (vendor_route(problem, facts, left, allowed)?, library)
    } else {
        let route = route::im2col(problem, chip, left, library.is_ok())?;
        (route, library.unwrap_or_else(|why| format!("Roctane's own GEMM, since {why}")))
    };
    match route.bytes(&problem.shape) {
        needed if needed > left && !wish.required => Err(format!("it needs {}, more than is left", ByteSize(needed))),
        _ => Ok((route, engine)),
    }
}

/// The best route through the vendor's library whose solution is `allowed` and compiles.
pub(super) fn vendor_route(
    problem: &Problem,
    facts: &impl Facts,
    left: usize,
    allowed: impl Fn(u64) -> bool,
) -> Result<Route, String> {
    let mut broken: Vec<(u64, String)> = Vec::new();
    loop {
        let untried = |id| allowed(id) && broken.iter().all(|(other, _)| *other != id);
        let route = route::vendor(problem, facts.chip(), left, |conv| facts.solutions(conv), untried);
        let route = route.map_err(|why| broken.last().map_or(why, |(_, why)| why.clone()))?;
        let Engine::Vendor(conv, solution) = route.engine else { return Ok(route) };
        match facts.compiles(&conv, solution.id) {
            Ok(()) => return Ok(route),
            Err(why) => broken.push((solution.id, why)),
        }
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::DType;
    use crate::driver::{Layout, Solution};
    use crate::size::{GIB, MIB};

    /// A Radeon whose MIOpen has one solver: im2col, for planar tensors.
    struct Fake {
        chip: Chip,
        left: usize,
        installed: bool,
        winners: Vec<Winner>,
        asked: RefCell<Vec<DenseConv>>,
    }

    impl Facts for Fake {
        fn chip(&self) -> &Chip {
            &self.chip
        }

        fn memory_left(&self) -> usize {
            self.left
        }

        fn library(&self, _: ConvAlgorithm) -> Result<String, String> {
            if self.installed { Ok("Library 2".into()) } else { Err("it was not found".into()) }
        }

        fn solutions(&self, conv: &DenseConv) -> Offer {
            self.asked.borrow_mut().push(*conv);
            let workspace = [conv.input[1], 9 * 2, conv.output[2], conv.output[3]].map(|n| n as usize).iter().product();
            if conv.layout == Layout::Planar { Ok(vec![Solution { id: 91, workspace }]) } else { Err("naive".into()) }
        }

        fn compiles(&self, _: &DenseConv, _: u64) -> Result<(), String> {
            Ok(())
        }

        fn winners(&self, _: &Shape) -> Vec<Winner> {
            self.winners.clone()
        }
    }

    fn machine(left: usize) -> Fake {
        Fake { chip: Chip::from_arch("gfx1100").unwrap(), left, installed: true, winners: vec![], asked: vec![].into() }
    }

    fn tuned_for(algorithm: ConvAlgorithm, engine: &str, left: usize) -> Fake {
        Fake { winners: vec![Winner { algorithm, engine: engine.into(), solution: None }], ..machine(left) }
    }

    fn layer(channels: usize, side: usize) -> Problem {
        Problem { shape: Shape::example(DType::F16, [channels; 2], side), dense_input: true, dense_output: true }
    }

    fn force(algorithm: ConvAlgorithm, problem: &Problem, facts: &Fake) -> Result<Choice> {
        choose(Some(Wish::require(algorithm, "asked")), problem, facts)
    }

    #[test]
    fn auto_takes_builtin_unless_tuning_under_this_library_says_otherwise() {
        let auto = |facts: &Fake| {
            choose(None, &layer(256, 1024), facts).map(|choice| (choice.algorithm, choice.reason)).unwrap()
        };
        assert_eq!(auto(&machine(GIB)), (Builtin, "it needs no search and no workspace".into()));
        assert_eq!(auto(&tuned_for(Vendor, "Library 2", GIB)), (Vendor, "tuning found it fastest (Library 2)".into()));
        let (algorithm, reason) = auto(&tuned_for(Vendor, "Library 1", GIB));
        assert!(algorithm == Builtin && reason.contains("Library 1"), "{reason}");
    }

    #[test]
    fn a_tuned_algorithm_is_passed_over_when_its_workspace_exceeds_what_is_left() {
        for algorithm in [Vendor, Im2col] {
            let choice = choose(None, &layer(256, 1024), &tuned_for(algorithm, "Library 2", MIB)).unwrap();
            assert!(choice.algorithm == Builtin && choice.reason.contains("more than is left"), "{choice:?}");
        }
    }

    #[test]
    fn without_libraries_a_forced_vendor_fails_and_im2col_takes_our_own_product() {
        let bare = Fake { installed: false, ..machine(GIB) };
        let error = force(Vendor, &layer(8, 8), &bare).unwrap_err();
        assert!(matches!(&error, Error::ConvUnavailable { cause, .. } if cause == "it was not found"), "{error}");
        assert_eq!(force(Im2col, &layer(8, 8), &bare).unwrap().route.unwrap().engine, Engine::OwnGemm);
    }

    #[test]
    fn a_huge_layer_runs_in_pieces_of_bounded_tensors_work_and_workspace() {
        let problem = layer(256, 8192);
        for (algorithm, left, most) in
            [(Vendor, 80 * GIB, 258 * MIB), (Im2col, 80 * GIB, 258 * MIB), (Vendor, 400 * MIB, 102 * MIB)]
        {
            let facts = machine(left);
            let route = force(algorithm, &problem, &facts).unwrap().route.unwrap();
            assert!((most / 3..=most).contains(&route.bytes(&problem.shape)), "{route:?}");
            assert!(problem.shape.flop(route.piece) < 1e12);
            for tensor in facts.asked.take().iter().flat_map(|conv| [conv.input, conv.output]) {
                assert!(problem.shape.bytes(tensor.map(|n| n as usize)) < 2 * GIB);
            }
        }
    }

    #[test]
    fn with_no_memory_left_a_forced_algorithm_still_takes_few_pieces() {
        let route = force(Im2col, &layer(64, 256), &machine(0)).unwrap().route.unwrap();
        assert_eq!(route.piece, [1, 2, 256]);
    }

    #[test]
    fn a_filter_of_two_gibibytes_is_refused() {
        for algorithm in [Vendor, Im2col] {
            assert!(force(algorithm, &layer(11_000, 4), &machine(80 * GIB)).unwrap_err().to_string().contains("2 GiB"));
        }
    }
}
