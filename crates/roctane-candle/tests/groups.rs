//! Collectives on Candle's tensors, against the CPU's ops.

use candle_core::{DType, Device, Result, Tensor};
use roctane::Selector;
use roctane_candle::{Pending, Rank, Reduction};
use roctane_sim::Machine;

use crate::support::{assert_close, open, options};

/// A view of an op that still waits.
fn own(rank: usize, device: &Device) -> Result<Tensor> {
    (Tensor::arange(0f32, 6.0, device)?.reshape((2, 3))? * (rank + 1) as f64)?.t()
}

#[test]
fn each_collective_agrees_and_a_tensor_of_another_device_fails_all_ranks() -> Result<()> {
    let machine = Machine::new(vec!["gfx1100".parse().unwrap(); 2]);
    let ranks = Rank::of_devices(&[0, 1].map(|index| open(options().machine(&machine).device(Selector::Rocm(index)))))?;
    let refused = ranks[0].all_gather(&own(0, &Device::Cpu)?).unwrap_err().to_string();
    let told = ranks[1].all_gather(&own(1, &ranks[1].device())?).unwrap_err().to_string();
    assert!(refused.contains("move it there") && told.contains("move it there"), "{refused}\n{told}");
    let refused = ranks[1].send(&own(1, &Device::Cpu)?, 0).unwrap_err().to_string();
    let told = ranks[0].receive(&[3, 2], DType::F32, 1).unwrap_err().to_string();
    assert!(refused.contains("move it there") && told.contains("move it there"), "{refused}\n{told}");

    let [first, second] = [own(0, &Device::Cpu)?, own(1, &Device::Cpu)?];
    let (sum, all) = ((&first + &second)?, Tensor::cat(&[&first, &second], 0)?);
    let check = |begin: fn(&Rank, &Tensor) -> Result<Pending>, expected: [&Tensor; 2]| {
        let begun = [0, 1].map(|at| begin(&ranks[at], &own(at, &ranks[at].device()).unwrap()).unwrap());
        begun
            .into_iter()
            .zip(expected)
            .for_each(|(pending, expected)| assert_close(&pending.finish().unwrap(), expected, 0.0));
    };
    check(|rank, x| rank.all_reduce(x, Reduction::Mean), [&(&sum / 2.0)?; 2]);
    check(|rank, x| rank.reduce_scatter(x, Reduction::Sum), [&sum.narrow(0, 0, 2)?, &sum.narrow(0, 2, 1)?]);
    check(Rank::all_gather, [&all; 2]);
    check(|rank, x| rank.broadcast(x, 1), [&second; 2]);
    check(
        |rank, x| if rank.rank() == 1 { rank.send(x, 0) } else { rank.receive(&[3, 2], DType::F32, 1) },
        [&second; 2],
    );

    let alone = Rank::join(&ranks[0].device(), 0, 1, &Rank::new_id(&ranks[0].device())?)?;
    assert_close(&alone.all_gather(&own(0, &alone.device())?)?.finish()?, &first, 0.0);
    assert_eq!(machine.counts().misuses, [""; 0]);
    Ok(())
}
