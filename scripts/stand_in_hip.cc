// A HIP with one device that runs nothing, for scripts/check-rocm-libraries. STAND_IN_ARCH names its chip, and each
// launch appends its kernel's name to the file STAND_IN_LOG. The script adds the remaining entry points.
#define __HIP_PLATFORM_AMD__
#include <hip/hip_runtime_api.h>
#include <sys/mman.h>

#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>

namespace {

constexpr size_t MEMORY = size_t(24) << 30;
constexpr int UNITS = 48, LDS = 65536;

const char* arch() { return std::getenv("STAND_IN_ARCH"); }
int wave() { return arch()[3] == '9' ? 64 : 32; }

template <class T, class Value> hipError_t answer(T* place, Value value) {
  *place = T(value);
  return hipSuccess;
}

// Pages are only address space until they are written, and no kernel writes any.
std::map<void*, size_t> sizes;
std::mutex sizes_lock;

hipError_t allocate(void** start, size_t bytes) {
  *start = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*start == MAP_FAILED) return hipErrorOutOfMemory;
  const std::lock_guard<std::mutex> held(sizes_lock);
  return answer(&sizes[*start], bytes + 1);
}

hipError_t release(void* start) {
  const std::lock_guard<std::mutex> held(sizes_lock);
  if (const auto found = sizes.extract(start)) munmap(start, found.mapped());
  else if (start) return hipErrorInvalidValue;
  return hipSuccess;
}

hipError_t copy(void* to, const void* from, size_t bytes) {
  std::memmove(to, from, bytes);
  return hipSuccess;
}

hipError_t launch(const void* name) {
  static FILE* log = std::fopen(std::getenv("STAND_IN_LOG"), "a");
  std::fprintf(log, "%s\n", static_cast<const char*>(name));
  std::fflush(log);
  return hipSuccess;
}

}  // namespace

extern "C" {

hipError_t hipGetDeviceProperties(hipDeviceProp_t* properties, int) {
  hipDeviceProp_t& p = *properties = {};
  std::strcpy(p.name, "Stand-in");
  std::strcpy(p.gcnArchName, arch());
  p.major = arch()[3] == '9' ? 9 : std::atoi(arch() + 3) / 100;
  p.totalGlobalMem = MEMORY;
  p.warpSize = wave();
  p.multiProcessorCount = UNITS;
  p.sharedMemPerBlock = p.maxSharedMemoryPerMultiProcessor = LDS;
  p.maxThreadsPerBlock = 1024;
  p.clockRate = 2000000;
  for (int axis = 0; axis < 3; axis++) p.maxGridSize[axis] = 0x7fffffff, p.maxThreadsDim[axis] = 1024;
  return hipSuccess;
}

hipError_t hipDeviceGetAttribute(int* value, hipDeviceAttribute_t attribute, int) {
  switch (attribute) {
    case hipDeviceAttributeMultiprocessorCount:
    case hipDeviceAttributePhysicalMultiProcessorCount: return answer(value, UNITS);
    case hipDeviceAttributeWarpSize: return answer(value, wave());
    case hipDeviceAttributeMaxSharedMemoryPerBlock: return answer(value, LDS);
    case hipDeviceAttributeMaxGridDimX: return answer(value, 0x7fffffff);
    default: return answer(value, 0);
  }
}

hipError_t hipRuntimeGetVersion(int* version) { return answer(version, HIP_VERSION); }
hipError_t hipGetDeviceCount(int* count) { return answer(count, 1); }
hipError_t hipGetDevice(int* device) { return answer(device, 0); }
hipError_t hipDeviceTotalMem(size_t* bytes, hipDevice_t) { return answer(bytes, MEMORY); }
hipError_t hipMemGetInfo(size_t* free, size_t* total) { return answer(free, *total = MEMORY); }
const char* hipGetErrorString(hipError_t) { return "an error of the stand-in"; }
const char* hipGetErrorName(hipError_t) { return "hipErrorUnknown"; }

hipError_t hipMalloc(void** start, size_t bytes) { return allocate(start, bytes); }
hipError_t hipHostMalloc(void** start, size_t bytes, unsigned) { return allocate(start, bytes); }
hipError_t hipFree(void* start) { return release(start); }
hipError_t hipHostFree(void* start) { return release(start); }
hipError_t hipMemcpy(void* to, const void* from, size_t bytes, hipMemcpyKind) { return copy(to, from, bytes); }
hipError_t hipMemcpyAsync(void* to, const void* from, size_t bytes, hipMemcpyKind, hipStream_t) { return copy(to, from, bytes); }

hipError_t hipStreamCreateWithFlags(hipStream_t* stream, unsigned) { return answer(stream, std::malloc(1)); }
hipError_t hipStreamIsCapturing(hipStream_t, hipStreamCaptureStatus* status) { return answer(status, 0); }
hipError_t hipEventElapsedTime(float* milliseconds, hipEvent_t, hipEvent_t) { return answer(milliseconds, 1); }

// A kernel's handle is its name.
hipError_t hipModuleLoad(hipModule_t* module, const char*) { return answer(module, std::malloc(1)); }
hipError_t hipModuleLoadData(hipModule_t* module, const void*) { return answer(module, std::malloc(1)); }
hipError_t hipModuleGetFunction(hipFunction_t* kernel, hipModule_t, const char* name) { return answer(kernel, strdup(name)); }
hipError_t hipModuleOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, hipFunction_t, int, size_t) { return answer(blocks, 1); }
hipError_t hipLaunchKernel(const void*, dim3, dim3, void**, size_t, hipStream_t) { return launch("rocblas_source_kernel"); }
hipError_t hipExtModuleLaunchKernel(hipFunction_t kernel) { return launch(kernel); }
hipError_t hipModuleLaunchKernel(hipFunction_t kernel, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned,
                                 hipStream_t, void**, void**) {
  return launch(kernel);
}
}
