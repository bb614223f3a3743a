//! The libraries' constants.

#![allow(missing_docs, reason = "the names are those of the C headers")]

use crate::hipblaslt::*;
use crate::rccl::{ncclDataType_t, ncclRedOp_t, ncclResult_t};
use crate::types::*;

pub const miopenStatusSuccess: miopenStatus_t = 0;
pub const miopenStatusBadParm: miopenStatus_t = 3;
pub const miopenStatusUnknownError: miopenStatus_t = 7;

pub const miopenHalf: miopenDataType_t = 0;
pub const miopenFloat: miopenDataType_t = 1;
pub const miopenBFloat16: miopenDataType_t = 5;

pub const miopenConvolution: miopenConvolutionMode_t = 0;

pub const miopenConvolutionAlgoGEMM: miopenConvAlgorithm_t = 0;
pub const miopenConvolutionAlgoDirect: miopenConvAlgorithm_t = 1;
pub const miopenConvolutionAlgoWinograd: miopenConvAlgorithm_t = 3;
pub const miopenConvolutionAlgoImplicitGEMM: miopenConvAlgorithm_t = 5;

pub const rocblas_status_success: rocblas_status = 0;
pub const rocblas_status_invalid_handle: rocblas_status = 1;
pub const rocblas_status_invalid_size: rocblas_status = 4;
pub const rocblas_status_internal_error: rocblas_status = 6;
pub const rocblas_status_perf_degraded: rocblas_status = 7;
pub const rocblas_status_invalid_value: rocblas_status = 11;

pub const rocblas_operation_none: rocblas_operation = 111;
pub const rocblas_operation_transpose: rocblas_operation = 112;

pub const rocblas_datatype_f16_r: rocblas_datatype = 150;
pub const rocblas_datatype_f32_r: rocblas_datatype = 151;
pub const rocblas_datatype_bf16_r: rocblas_datatype = 168;

pub const rocblas_gemm_algo_standard: rocblas_gemm_algo = 0;

pub const HIPBLAS_STATUS_SUCCESS: hipblasStatus_t = 0;
pub const HIPBLAS_STATUS_INVALID_VALUE: hipblasStatus_t = 3;
pub const HIPBLAS_STATUS_INTERNAL_ERROR: hipblasStatus_t = 6;
pub const HIPBLAS_STATUS_NOT_SUPPORTED: hipblasStatus_t = 7;

pub const HIPBLAS_OP_N: hipblasOperation_t = 111;
pub const HIPBLAS_OP_T: hipblasOperation_t = 112;
pub const HIPBLAS_COMPUTE_32F: hipblasComputeType_t = 2;

pub const HIP_R_32F: hipDataType = 0;
pub const HIP_R_16F: hipDataType = 2;
pub const HIP_R_16BF: hipDataType = 14;
pub const HIP_R_8F_E4M3: hipDataType = 28;

pub const HIPBLASLT_EPILOGUE_DEFAULT: hipblasLtEpilogue_t = 1;
pub const HIPBLASLT_EPILOGUE_RELU: hipblasLtEpilogue_t = 2;
pub const HIPBLASLT_EPILOGUE_BIAS: hipblasLtEpilogue_t = 4;
pub const HIPBLASLT_EPILOGUE_GELU: hipblasLtEpilogue_t = 32;

pub const HIPBLASLT_MATRIX_LAYOUT_BATCH_COUNT: hipblasLtMatrixLayoutAttribute_t = 0;
pub const HIPBLASLT_MATRIX_LAYOUT_STRIDED_BATCH_OFFSET: hipblasLtMatrixLayoutAttribute_t = 1;

pub const HIPBLASLT_MATMUL_DESC_TRANSA: hipblasLtMatmulDescAttributes_t = 0;
pub const HIPBLASLT_MATMUL_DESC_TRANSB: hipblasLtMatmulDescAttributes_t = 1;
pub const HIPBLASLT_MATMUL_DESC_EPILOGUE: hipblasLtMatmulDescAttributes_t = 2;
pub const HIPBLASLT_MATMUL_DESC_BIAS_POINTER: hipblasLtMatmulDescAttributes_t = 3;
pub const HIPBLASLT_MATMUL_DESC_BIAS_DATA_TYPE: hipblasLtMatmulDescAttributes_t = 4;
pub const HIPBLASLT_MATMUL_DESC_A_SCALE_POINTER: hipblasLtMatmulDescAttributes_t = 5;
pub const HIPBLASLT_MATMUL_DESC_B_SCALE_POINTER: hipblasLtMatmulDescAttributes_t = 6;

pub const HIPBLASLT_MATMUL_PREF_MAX_WORKSPACE_BYTES: hipblasLtMatmulPreferenceAttributes_t = 1;

pub const ncclSuccess: ncclResult_t = 0;
pub const ncclSystemError: ncclResult_t = 2;
pub const ncclInvalidArgument: ncclResult_t = 4;
pub const ncclInvalidUsage: ncclResult_t = 5;
pub const ncclRemoteError: ncclResult_t = 6;
pub const ncclInProgress: ncclResult_t = 7;

pub const ncclSum: ncclRedOp_t = 0;
pub const ncclAvg: ncclRedOp_t = 4;

pub const ncclUint8: ncclDataType_t = 1;
pub const ncclInt64: ncclDataType_t = 4;
pub const ncclFloat16: ncclDataType_t = 6;
pub const ncclFloat32: ncclDataType_t = 7;
pub const ncclFloat64: ncclDataType_t = 8;
pub const ncclBfloat16: ncclDataType_t = 9;
