//! Opens hipBLASLt, around the places where it would end the process.

use std::ptr::null_mut;

use roctane_miopen_sys::*;

use super::{Instance, hip};
use crate::driver::lt::{Dialect, Lt};
use crate::driver::{Found, GemmLibrary, Handle, Status};
use crate::size::MIB;

/// Well over the 25 MiB that the handle of ROCm 7.1 takes, since its kernels need memory too.
const ROOM: usize = 128 * MIB;

const DIALECT: Dialect = Dialect {
    foreign_letters: 0,
    algorithm_words: size_of::<hipblasLtMatmulAlgo_t>() / 8,
    compute_f32: HIPBLAS_COMPUTE_32F,
    operations: [HIPBLAS_OP_N, HIPBLAS_OP_T],
    batch_count: HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT,
    batch_stride: HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET,
    transposes: [HIPBLASLT_MATMUL_DESC_TRANSA, HIPBLASLT_MATMUL_DESC_TRANSB],
    epilogue: HIPBLASLT_MATMUL_DESC_EPILOGUE,
    bias: HIPBLASLT_MATMUL_DESC_BIAS_POINTER,
    bias_type: HIPBLASLT_MATMUL_DESC_BIAS_DATA_TYPE,
    scales: [HIPBLASLT_MATMUL_DESC_A_SCALE_POINTER, HIPBLASLT_MATMUL_DESC_B_SCALE_POINTER],
    most_workspace: HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES,
    limits: &[],
    not_supported: HIPBLAS_STATUS_NOT_SUPPORTED,
};

/// # Safety
/// The device is bound, and the stream is its own.
pub(super) unsafe fn open(instance: &Instance, arch: &str, stream: Handle) -> Status<Found<dyn GemmLibrary>> {
    let table = match instance.hipblaslt(arch) {
        Ok(table) => table,
        Err(why) => return Ok(Err(why)),
    };
    let (hip, mut room, mut version) = (instance.hip.clone(), null_mut(), 0);
    // SAFETY: the caller's promise, and `room` and `version` are valid places for the answers.
    unsafe {
        // The handle exits the process if its own `hipMalloc` fails, and what HIP reports as free cannot be trusted.
        hip!(hip, hipMalloc(&mut room, ROOM))?;
        hip!(hip, hipFree(room))?;
        let mut lt = Lt::create(table, &DIALECT, stream)?;
        // It clears that memory on the null stream, for which ours does not wait.
        hip!(hip, hipDeviceSynchronize()).inspect_err(|failure| {
            if !failure.is_fault() {
                lt.table.hipblasLtDestroy(lt.handle.get());
            }
        })?;
        lt.table.hipblasLtGetVersion(lt.handle.get(), &mut version);
        lt.identity = format!("hipBLASLt {}.{}.{}", version / 100_000, version / 100 % 1000, version % 100);
        // It exits too if its `hipFree` fails, as that does after a fault. The handle is then left.
        lt.may_destroy = Box::new(move || hip!(hip, hipDeviceSynchronize()));
        Ok(Ok(Box::new(lt)))
    }
}
