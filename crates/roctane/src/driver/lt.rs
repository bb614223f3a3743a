//! [`GemmLibrary`] over hipBLASLt and cuBLASLt, whose calls differ only in their names and their codes.

use std::ffi::{c_int, c_void};
use std::ptr::{from_ref, null_mut, with_exposed_provenance};

use roctane_miopen_sys::*;

use super::libraries::Owned;
use super::{
    Failure, Gemm, GemmAlgorithm, GemmLibrary, Handle, Library, LibraryActivation, Matrix, Operands, Status, Terms,
};
use crate::DType;

/// One vendor's codes. Those of the types and the epilogues are the same for both.
pub(super) struct Dialect {
    /// The letters to drop from the start of hipBLASLt's name of a call, in an error.
    pub foreign_letters: usize,
    /// The size of an algorithm, which the workspace and the status follow in an offer.
    pub algorithm_words: usize,
    /// Sums in f32, with no rounding to TF32.
    pub compute_f32: c_int,
    /// As it is, and transposed.
    pub operations: [c_int; 2],
    pub batch_count: c_int,
    pub batch_stride: c_int,
    pub transposes: [c_int; 2],
    pub epilogue: c_int,
    pub bias: c_int,
    pub bias_type: c_int,
    pub scales: [c_int; 2],
    pub most_workspace: c_int,
    /// Further limits on the algorithms, each with its value.
    pub limits: &'static [(c_int, u32)],
    pub not_supported: c_int,
}

pub(super) struct Lt {
    pub table: HipblasLt,
    pub handle: Handle,
    pub identity: String,
    /// Whether the handle can be destroyed now without ending the process.
    pub may_destroy: Box<dyn Fn() -> Status + Send>,
    dialect: &'static Dialect,
    stream: Handle,
}

macro_rules! lt {
    ($lt:expr, $call:ident($($argument:expr),* $(,)?)) => {
        $lt.dialect.check(stringify!($call), $lt.table.$call($($argument),*))
    };
}

impl Dialect {
    fn check(&self, call: &'static str, code: c_int) -> Status {
        let failure = || Failure { call: &call[self.foreign_letters..], code, message: "the library refused".into() };
        if code == HIPBLAS_STATUS_SUCCESS { Ok(()) } else { Err(failure()) }
    }
}

fn pointer_to<T>(value: &T) -> *const c_void {
    from_ref(value).cast()
}

/// The descriptors of a product, and of its right, left and output matrices.
type Descriptors<'a> = (Owned<'a, hipblasLtMatmulDescOpaque_t>, [Owned<'a, hipblasLtMatrixLayoutOpaque_t>; 3]);

impl Lt {
    /// # Safety
    /// The device is bound, the stream is its own, and the table speaks the dialect.
    pub unsafe fn create(table: HipblasLt, dialect: &'static Dialect, stream: Handle) -> Status<Self> {
        let mut handle = null_mut();
        // SAFETY: `handle` is a valid place for the answer.
        dialect.check("hipblasLtCreate", unsafe { table.hipblasLtCreate(&mut handle) })?;
        let (handle, may_destroy) = (Handle::new(handle), Box::new(|| Ok(())));
        Ok(Self { table, handle, identity: String::new(), may_destroy, dialect, stream })
    }

    fn describe(&self, gemm: &Gemm, Terms { bias, scale, .. }: Terms) -> Status<Descriptors<'_>> {
        let (dialect, epilogue) = (self.dialect, gemm.epilogue);
        let [dtype, factors] = [gemm.dtype, gemm.factors].map(|dtype| match dtype {
            DType::F16 => HIP_R_16F,
            DType::BF16 => HIP_R_16BF,
            DType::F8E4M3 => HIP_R_8F_E4M3,
            _ => HIP_R_32F,
        });
        let activation = epilogue.activation.map_or(0, |activation| match activation {
            LibraryActivation::Relu => HIPBLASLT_EPILOGUE_RELU,
            LibraryActivation::GeluTanh => HIPBLASLT_EPILOGUE_GELU,
        });
        let steps = if epilogue.bias { activation | HIPBLASLT_EPILOGUE_BIAS } else { activation };
        let [right, left] = [gemm.right, gemm.left].map(|matrix| dialect.operations[usize::from(matrix.transposed)]);
        let codes = [
            Some((dialect.transposes[0], right)),
            Some((dialect.transposes[1], left)),
            (steps != 0).then_some((dialect.epilogue, steps)),
            epilogue.bias.then_some((dialect.bias_type, dtype)),
        ];
        // SAFETY: each object is live from its creation to its drop, and each value has its attribute's type.
        unsafe {
            let layout = |dtype, matrix: Matrix, rows: c_int, columns: c_int| {
                let (length, lines) = if matrix.transposed { (rows, columns) } else { (columns, rows) };
                let (length, lines, pitch) = (length as u64, lines as u64, matrix.pitch.into());
                let layout = Owned::new(
                    |layout| lt!(self, hipblasLtMatrixLayoutCreate(layout, dtype, length, lines, pitch)),
                    |layout| self.table.hipblasLtMatrixLayoutDestroy(layout),
                )?;
                if gemm.batches > 1 {
                    let (count, stride) = (pointer_to(&gemm.batches), pointer_to(&matrix.batch_stride));
                    lt!(self, hipblasLtMatrixLayoutSetAttribute(layout.raw, dialect.batch_count, count, 4))?;
                    lt!(self, hipblasLtMatrixLayoutSetAttribute(layout.raw, dialect.batch_stride, stride, 8))?;
                }
                Ok(layout)
            };
            let product = Owned::new(
                |product| lt!(self, hipblasLtMatmulDescCreate(product, dialect.compute_f32, HIP_R_32F)),
                |product| self.table.hipblasLtMatmulDescDestroy(product),
            )?;
            for (attribute, code) in codes.into_iter().flatten() {
                lt!(self, hipblasLtMatmulDescSetAttribute(product.raw, attribute, pointer_to(&code), 4))?;
            }
            let scales = (factors != dtype).then_some([(dialect.scales[0], scale + 16), (dialect.scales[1], scale)]);
            for (attribute, address) in
                scales.into_iter().flatten().chain(epilogue.bias.then_some((dialect.bias, bias)))
            {
                lt!(self, hipblasLtMatmulDescSetAttribute(product.raw, attribute, pointer_to(&address), 8))?;
            }
            let &Gemm { rows, depth, columns, right, left, output, .. } = gemm;
            let [right, left] = [layout(factors, right, depth, columns)?, layout(factors, left, rows, depth)?];
            Ok((product, [right, left, layout(dtype, output, rows, columns)?]))
        }
    }
}

impl Library for Lt {
    fn identity(&self) -> String {
        self.identity.clone()
    }

    unsafe fn destroy(&self) -> Status {
        // A fault lasts, so one more try tells it from a passing failure.
        (self.may_destroy)().or_else(|_| (self.may_destroy)())?;
        // SAFETY: the trait's contract.
        unsafe { lt!(self, hipblasLtDestroy(self.handle.get())) }
    }
}

impl GemmLibrary for Lt {
    #[rustfmt::skip]
    unsafe fn algorithm(&self, gemm: &Gemm) -> Status<Option<GemmAlgorithm>> {
        /// Addresses that are never read, with the least alignment that real ones have.
        const SOME_TERMS: Terms = Terms { bias: 16, residual: 16, scale: 16 };
        let (dialect, most) = (self.dialect, gemm.most_workspace());
        let (product, [right, left, output]) = self.describe(gemm, SOME_TERMS)?;
        let (mut offer, mut count) = ([0u64; 12], 0);
        // SAFETY: the trait's contract. Each value has its attribute's type, and `offer` holds either vendor's struct.
        let status = unsafe {
            let limits = Owned::new(
                |limits| lt!(self, hipblasLtMatmulPreferenceCreate(limits)),
                |limits| self.table.hipblasLtMatmulPreferenceDestroy(limits),
            )?;
            lt!(self, hipblasLtMatmulPreferenceSetAttribute(limits.raw, dialect.most_workspace, pointer_to(&most), 8))?;
            for (attribute, value) in dialect.limits {
                lt!(self, hipblasLtMatmulPreferenceSetAttribute(limits.raw, *attribute, pointer_to(value), 4))?;
            }
            lt!(self, hipblasLtMatmulAlgoGetHeuristic(
                self.handle.get(), product.raw, right.raw, left.raw, output.raw, output.raw,
                limits.raw, 1, offer.as_mut_ptr().cast(), &mut count,
            ))
        };
        if status.as_ref().is_err_and(|failure| failure.code == dialect.not_supported) {
            return Ok(None);
        }
        let (words, rest) = status.map(|()| offer.split_at(dialect.algorithm_words))?;
        let mut algorithm = GemmAlgorithm { workspace: rest[0] as usize, ..GemmAlgorithm::default() };
        algorithm.words[..words.len()].copy_from_slice(words);
        Ok((count > 0 && rest[1] as c_int == HIPBLAS_STATUS_SUCCESS && algorithm.workspace <= most).then_some(algorithm))
    }

    #[rustfmt::skip]
    unsafe fn multiply(&self, gemm: &Gemm, algorithm: &GemmAlgorithm, operands: &Operands, terms: Terms) -> Status {
        let (product, [right, left, output]) = self.describe(gemm, terms)?;
        let [input, weights, result, workspace] = operands.pointers();
        let (beta, addend) = match gemm.epilogue.residual {
            true => (1f32, with_exposed_provenance(terms.residual as usize)),
            false => (0f32, result.cast_const()),
        };
        // SAFETY: the trait's contract. The scalars and the descriptors are read before the call returns.
        unsafe {
            lt!(self, hipblasLtMatmul(
                self.handle.get(), product.raw, pointer_to(&1f32), weights, right.raw, input, left.raw,
                pointer_to(&beta), addend, output.raw, result, output.raw,
                algorithm.words.as_ptr().cast(), workspace, operands.workspace_bytes, self.stream.get(),
            ))
        }
    }
}
