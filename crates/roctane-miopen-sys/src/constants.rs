//! MIOpen's and rocBLAS's constants.

#![allow(missing_docs, reason = "the names are those of the C headers")]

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
