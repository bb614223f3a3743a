//! Times, memory and kernels of one piece of work.

use std::time::{Duration, Instant};

use candle_core::{DType, Device, Result, Tensor};
use serde_json::{Value, json};

/// An op is queued for about this many seconds before each wait, so that the wait hardly shows.
const BURST: f64 = 0.02;
/// Programs are compiled in the background too, so warming up ends when none has arrived for this long.
const QUIET: Duration = Duration::from_secs(1);

/// What an op does in one call, for its rate.
pub enum Amount {
    Flop(usize),
    Bytes(usize),
}

/// The seconds of one call.
#[derive(Clone, Copy)]
struct Seconds {
    /// Until the GPU has done the work.
    done: f64,
    /// Until the call returns.
    queued: f64,
}

pub struct Bench {
    pub device: Device,
    runtime: roctane::Device,
    small: bool,
}

impl Bench {
    pub fn open(small: bool) -> Result<Self> {
        let device = Device::new_rocm(0)?;
        device.set_seed(1)?;
        Ok(Self { runtime: device.as_rocm_device()?.runtime().clone(), device, small })
    }

    /// The real size, or the simulator's.
    pub fn size(&self, full: usize, small: usize) -> usize {
        if self.small { small } else { full }
    }

    /// Values with a variance of about 1, since a GPU multiplies zeros faster.
    pub fn random(&self, shape: &[usize], dtype: DType) -> Result<Tensor> {
        let tensor = Tensor::rand(-1.7f32, 1.7, shape, &self.device)?.to_dtype(dtype)?;
        self.device.synchronize().map(|()| tensor)
    }

    /// Results are kept until the wait, since nothing obliges a device to compute what was dropped.
    fn burst<T>(&self, calls: usize, work: &mut impl FnMut() -> Result<T>) -> Result<Seconds> {
        let mut kept = Vec::with_capacity(calls);
        self.device.synchronize()?;
        let start = Instant::now();
        for _ in 0..calls {
            kept.push(work()?);
        }
        let queued = start.elapsed();
        self.device.synchronize()?;
        let [done, queued] = [start.elapsed(), queued].map(|time| time.as_secs_f64() / calls as f64);
        Ok(Seconds { done, queued })
    }

    fn median<T>(&self, runs: usize, calls: usize, work: &mut impl FnMut() -> Result<T>) -> Result<Seconds> {
        let mut times = (0..self.size(runs, 1)).map(|_| self.burst(calls, work)).collect::<Result<Vec<_>>>()?;
        times.sort_by(|a, b| a.done.total_cmp(&b.done));
        Ok(times[times.len() / 2])
    }

    /// Runs `work` until no more programs are compiled for it.
    pub fn warm_up<T>(&self, work: &mut impl FnMut() -> Result<T>) -> Result<()> {
        let mut known = None;
        while !self.small && known != Some(self.runtime.compilations()) {
            known = Some(self.runtime.compilations());
            (0..2).try_for_each(|_| self.burst(1, work).map(drop))?;
            std::thread::sleep(QUIET);
        }
        self.burst(1, work).map(drop)
    }

    /// The name, launches and seconds of each kernel of one call.
    fn kernels<T>(&self, work: &mut impl FnMut() -> Result<T>) -> Result<Value> {
        let kernels = self.runtime.profile(|| self.burst(1, work))?;
        Ok(kernels.iter().map(|kernel| json!([kernel.name, kernel.launches, kernel.time.as_secs_f64()])).collect())
    }

    fn print(&self, name: &str, case: Value, seconds: Seconds, mut figures: Value) {
        figures["device"] = self.runtime.to_string().into();
        (figures["work"], figures["case"]) = (name.into(), case);
        (figures["seconds"], figures["queued_seconds"]) = (seconds.done.into(), seconds.queued.into());
        println!("{figures}");
    }

    /// Times one op. `case` tells the peer what to imitate, and is null if it has nothing like it.
    pub fn op<T>(&self, name: &str, case: Value, amount: Amount, work: impl FnMut() -> Result<T>) -> Result<()> {
        let figures = match amount {
            Amount::Flop(flop) => json!({ "flop": flop }),
            Amount::Bytes(bytes) => json!({ "bytes": bytes }),
        };
        self.op_with(name, case, figures, work)
    }

    /// The same, with any `figures` beside its time.
    pub fn op_with<T>(
        &self,
        name: &str,
        case: Value,
        mut figures: Value,
        mut work: impl FnMut() -> Result<T>,
    ) -> Result<()> {
        self.burst(1, &mut work)?;
        let calls = ((BURST / self.median(3, 1, &mut work)?.done) as usize).clamp(1, self.size(40, 1));
        let seconds = self.median(7, calls, &mut work)?;
        figures["kernels"] = self.kernels(&mut work)?;
        self.print(name, case, seconds, figures);
        self.runtime.release_cache();
        Ok(())
    }

    /// Times an op so small that only the host's time counts.
    pub fn tiny_op<T>(&self, name: &str, case: Value, mut work: impl FnMut() -> Result<T>) -> Result<()> {
        let calls = self.size(2000, 4);
        self.warm_up(&mut || self.burst(calls, &mut work))?;
        self.print(name, case, self.median(9, calls, &mut work)?, json!({}));
        Ok(())
    }

    /// Times one call of a model, and refuses a result that is not finite.
    pub fn model(&self, name: &str, runs: usize, work: impl FnMut() -> Result<Tensor>) -> Result<()> {
        self.model_beside(name, name, runs, work)
    }

    /// The same, to be compared with the peer's model of another name.
    pub fn model_beside(
        &self,
        name: &str,
        peer: &str,
        runs: usize,
        mut work: impl FnMut() -> Result<Tensor>,
    ) -> Result<()> {
        let first = self.burst(1, &mut work)?.done;
        self.warm_up(&mut work)?;
        self.runtime.release_cache();
        self.runtime.reset_peak();
        self.burst(1, &mut work)?;
        let seconds = self.median(runs, 1, &mut work)?;
        let (memory, kernels) = (self.runtime.memory(), self.kernels(&mut work)?);
        let values = work()?.to_dtype(DType::F32)?.flatten_all()?.to_vec1::<f32>()?;
        let rms = (values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>() / values.len() as f64).sqrt();
        if !rms.is_normal() {
            candle_core::bail!("the result of {name} has a root mean square of {rms}");
        }
        let figures = json!({
            "first_seconds": first, "peak_bytes": memory.peak, "weight_bytes": memory.weights,
            "compilations": self.runtime.compilations(), "rms": rms, "kernels": kernels,
        });
        self.print(name, json!({ "op": "model", "name": peer }), seconds, figures);
        Ok(())
    }
}
