// Enough of NVIDIA's driver for Triton to load kernels and launch them. No kernel runs: each launch
// is counted, and passed to `observer` if there is one. stand_in_driver.py defines Triton's other
// imports as functions that do nothing.
#include <cuda.h>

size_t launches;
void (*observer)(CUfunction function, const unsigned *grid, CUstream stream, void **parameters);

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters,
                          void **extra) {
  const unsigned grid[] = {config->gridDimX, config->gridDimY, config->gridDimZ};
  ++launches;
  if (observer) observer(function, grid, config->hStream, parameters);
  return CUDA_SUCCESS;
}

CUresult cuModuleGetFunction(CUfunction *function, CUmodule module, const char *name) {
  static size_t loaded;
  *function = (CUfunction)++loaded;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) {
  *context = (CUcontext)&observer;  // any address that is not null
  return CUDA_SUCCESS;
}

// Every limit of the device is generous.
CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice device) {
  *value = 1 << 17;
  return CUDA_SUCCESS;
}

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction function) {
  *value = attribute == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0;
  return CUDA_SUCCESS;
}

// Host memory passes for the device's.
CUresult cuPointerGetAttribute(void *data, CUpointer_attribute attribute, CUdeviceptr pointer) {
  *(CUdeviceptr *)data = pointer;
  return CUDA_SUCCESS;
}
