//! A decode, its budget and its allocator.

use roctane::{AllocatorKind, ConvPolicy, DType, Device, MemoryLimit};
use roctane_sim::{DeviceSpec, Machine, MemoryReport};
use roctane_vae::{Error, LatentRange, Precision};
use rstest::rstest;

use super::{Case, budgeted, decoder, least_budget, model, seeded_latent};
use crate::files::allocations::peak_of;
use crate::support::{self, KIB};

#[test]
fn all_five_allocators_give_the_same_picture_and_take_the_plans_peak() {
    use AllocatorKind::{Arena, Caching, Direct, Managed, Spill};
    let case = Case::named("flux");
    let pictures = [Caching, Direct, Arena, Managed, Spill].map(|kind| {
        let machine = support::machine(&["gfx942,xnack=on"]);
        let device = Device::open(support::options_on(&machine, 0).allocator(kind)).unwrap();
        let (image, report) = case.decoder(&device, Precision::BF16).decode(&case.latent).unwrap();
        assert_eq!([device.memory().peak, report.peak_bytes], [report.planned_bytes; 2], "{kind:?}");
        drop(device);
        support::assert_clean(&machine);
        image
    });
    super::assert_within(pictures[0].values(), case.expected.values(), DType::BF16);
    assert!(pictures.iter().all(|picture| *picture == pictures[0]));
}

#[test]
fn an_arena_with_no_budget_reserves_the_plans_peak_in_one_call() {
    let (case, machine) = (Case::named("tiny"), support::machine(&["gfx1100"]));
    let device = Device::open(support::options_on(&machine, 0).allocator(AllocatorKind::Arena)).unwrap();
    let decoder = case.decoder(&device, Precision::F32);
    let (planned, before) = (decoder.plan(case.latent.shape(), None).unwrap(), machine.counts());
    assert_eq!(case.check(&decoder), planned);
    case.check(&decoder);
    let after = machine.counts();
    assert_eq!(after.calls_to("hipMalloc") - before.calls_to("hipMalloc"), 1);
    assert_eq!(after.device_memory.live - before.device_memory.live, planned.planned_bytes);
}

#[test]
fn a_decoder_keeps_only_its_packed_weights_and_never_holds_them_all_twice() {
    let device = support::device();
    let _decoder = decoder(&device, &model("sd"), Precision::F16);
    let file = std::fs::metadata(support::data("sd/diffusion_pytorch_model.safetensors")).unwrap().len() as usize;
    assert!(device.memory().weights < file * 3 / 2, "{:?} for a file of {file} bytes", device.memory());
    assert!(device.memory().peak_on_card < device.memory().weights + file * 3 / 4, "{:?}", device.memory());
    assert_eq!(device.memory().peak, 0);
}

/// Field report 1.
#[rstest]
fn alternating_sizes_stop_reserving_more(#[values(None, Some(40 * KIB))] budget: Option<usize>) {
    let machine = support::machine(&["gfx1100,memory=64MiB"]);
    let device = Device::open(
        budget.into_iter().fold(support::options_on(&machine, 0), |options, bytes| options.memory_budget(bytes)),
    )
    .unwrap();
    let decoder = decoder(&device, &model("tiny"), Precision::F32);
    let mut reserved = Vec::new();
    for _ in 0..25 {
        for shape in [[1, 4, 1, 1], [1, 4, 1, 3]] {
            decoder.decode(&seeded_latent(shape)).unwrap();
        }
        reserved.push(device.memory().peak);
    }
    assert!(reserved[1..].iter().all(|&bytes| bytes == reserved[1]), "{reserved:?}");
    drop((decoder, device));
    support::assert_clean(&machine);
}

/// Field report 2.
#[test]
fn a_budget_of_the_plans_peak_runs_it_and_one_byte_less_runs_a_smaller_plan() {
    let case = Case::named("flux");
    let within = |budget| case.check(&case.decoder(&budgeted(budget), Precision::F32));
    let whole = within(1 << 30);
    let (exact, short) = (within(whole.peak_bytes), within(whole.peak_bytes - 1));
    assert_eq!((exact.tiles, exact.peak_bytes, exact.flop), (1, whole.peak_bytes, whole.flop));
    assert!(short.tiles > 1 && short.peak_bytes < whole.peak_bytes, "{short:?}");
}

#[rstest]
fn when_nothing_fits_the_error_gives_a_budget_that_works_with_the_tensors_that_are_held(
    #[values("auto", "im2col")] policy: &str,
) {
    let case = Case::named("flux");
    let within = |budget| {
        let device =
            Device::open(support::options().memory_budget(budget).conv_policy(policy.parse::<ConvPolicy>().unwrap()))
                .unwrap();
        let latent = device.tensor_from_slice(case.latent.values(), &case.latent.shape()).unwrap();
        let outcome = case.decoder(&device, Precision::F32).decode_tensor(&latent, LatentRange::Vae);
        assert_eq!(latent.to_vec::<f32>().unwrap(), case.latent.values());
        outcome
    };
    let least = least_budget(within(8 * KIB));
    assert_eq!(least_budget(within(40 * KIB)), least);
    let message = within(least - 1).unwrap_err().to_string();
    assert!(message.contains(&format!("({least} bytes), but the memory budget is")), "{message}");
    assert!(message.contains("out of memory"), "{message}");
    super::assert_within(&within(least).unwrap().0.to_vec().unwrap(), case.expected.values(), DType::F32);
}

#[test]
fn a_batch_goes_through_together_unless_only_one_image_fits() {
    let case = Case::named("odd-batch");
    let together = case.check(&case.decoder(&support::device(), Precision::F32));
    let apart = case.check(&case.decoder(&budgeted(together.peak_bytes * 2 / 3), Precision::F32));
    let count = |report: &roctane_vae::Report| report.convolutions.values().map(|used| used.count).sum::<usize>();
    assert_eq!((apart.tiles, count(&apart)), (1, 2 * count(&together)));
}

#[rstest]
fn the_host_memory_of_a_plan_or_a_refusal_does_not_grow_with_the_batch(#[values(KIB, 200 * KIB)] budget: usize) {
    let decoder = decoder(&support::device(), &model("sd"), Precision::F32);
    let plan = |batch| peak_of(|| decoder.plan([batch, 4, 6, 6], Some(budget)));
    let [_, (one, few_bytes), (many, more_bytes)] = [2, 1, 300].map(plan);
    assert!(more_bytes < 2 * few_bytes, "{more_bytes} bytes against {few_bytes}");
    if budget == KIB {
        return assert_eq!(least_budget(one), least_budget(many));
    }
    let (one, many) = (one.unwrap(), many.unwrap());
    assert_eq!((many.flop, many.planned_bytes), (300.0 * one.flop, one.planned_bytes));
}

#[test]
fn each_image_of_the_groups_and_of_their_remainder_is_its_own() {
    let (latent, shape) = (seeded_latent([5, 4, 1, 2]), |batch| [batch, 4, 1, 2]);
    let roomy = decoder(&support::device(), &model("tiny"), Precision::F32);
    let [one, two] = [1, 2].map(|batch| roomy.plan(shape(batch), None).unwrap());
    let (image, report) =
        decoder(&budgeted(two.planned_bytes), &model("tiny"), Precision::F32).decode(&latent).unwrap();
    let count = |report: &roctane_vae::Report| report.convolutions.values().map(|used| used.count).sum::<usize>();
    assert_eq!(count(&report), 3 * count(&one));
    super::assert_within(image.values(), roomy.decode(&latent).unwrap().0.values(), DType::F32);
}

/// Decodes when another program has left only `spare` bytes.
fn nearly_full(
    case: &Case,
    spec: DeviceSpec,
    budget: Option<usize>,
    spare: usize,
) -> roctane_vae::Result<roctane_vae::Report> {
    const MEMORY: usize = 16 << 20;
    let machine = Machine::new([spec.memory(MEMORY)]);
    let options =
        budget.into_iter().fold(support::options_on(&machine, 0), |options, bytes| options.memory_budget(bytes));
    let decoder = case.decoder(&Device::open(options).unwrap(), Precision::F32);
    let other_program = support::device_on(&machine);
    let _taken = other_program.empty(&[MEMORY - machine.counts().device_memory.live - spare], DType::U8).unwrap();
    let (image, report) = decoder.decode(&case.latent)?;
    super::assert_within(image.values(), case.expected.values(), DType::F32);
    Ok(report)
}

fn gfx1100() -> DeviceSpec {
    DeviceSpec::new("gfx1100").unwrap()
}

/// Field report 2. The driver gives no figure, so the plan counts on memory that another program has.
#[test]
fn an_unexpected_lack_of_memory_leads_to_a_smaller_plan_or_an_error_with_numbers() {
    let (case, silent) = (Case::named("flux"), gfx1100().memory_report(MemoryReport::Fails));
    let report = nearly_full(&case, silent.clone(), None, 250 * KIB).unwrap();
    assert!(report.tiles > 1 && report.available.limit == MemoryLimit::Capacity, "{report:?}");
    let error = nearly_full(&case, silent, None, 16 * KIB).unwrap_err();
    assert!(matches!(error, Error::NoRoom { least, available, .. } if available < least), "{error}");
}

/// Field report 5.
#[rstest]
#[case::under_reporting(gfx1100().memory_report(MemoryReport::Total(1 << 20)), 2048, 1)]
#[case::not_reporting(gfx1100().memory_report(MemoryReport::Fails), 250, 2)]
#[case::never_refusing(gfx1100().overcommit(), 250, 2)]
fn the_budget_wins_over_a_misleading_driver_and_the_report_says_so(
    #[case] spec: DeviceSpec,
    #[case] budget_kib: usize,
    #[case] least_tiles: usize,
) {
    let budget = budget_kib * KIB;
    let report = nearly_full(&Case::named("flux"), spec, Some(budget), 4 << 20).unwrap();
    assert_eq!((report.available.limit, report.available.bytes), (MemoryLimit::Budget, budget));
    assert!(report.peak_bytes <= budget && report.tiles.min(2) == least_tiles, "{report:?}");
}
