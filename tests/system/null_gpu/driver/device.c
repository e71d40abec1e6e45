/* GPUs that accept every kernel and run none: their properties, contexts, streams and launches.
 *
 * Only calls that must return a value or be counted are written out. device.py generates all the
 * others, which just report success. */
#include "null.h"

#include <cublasLt.h>
#include <dlfcn.h>
#include <elf.h>
#include <fcntl.h>
#include <limits.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <unistd.h>

const char *get_setting(const char *name) {
  const char *value = getenv(name);
  if (!value) {
    fprintf(stderr, "null GPU: %s is not set. Start this command through run.py.\n", name);
    abort();
  }
  return value;
}

/* The file is opened for each line, so that a forked process writes to a log of its own. */
void null_gpu_record(const char *format, ...) {
  char path[PATH_MAX], *line;
  va_list values;
  va_start(values, format);
  if (vasprintf(&line, format, values) < 0) abort();
  va_end(values);
  snprintf(path, sizeof path, "%s/%d.jsonl", get_setting("NULL_GPU_LOGS"), getpid());
  int file = open(path, O_WRONLY | O_CREAT | O_APPEND, 0600);
  if (file < 0 || dprintf(file, "%s\n", line) < 0) perror(path), abort();
  close(file);
  free(line);
}

void *create_handle(void) {
  static atomic_uintptr_t next = 0x1000;
  return (void *)atomic_fetch_add(&next, 16);
}

/* ---- What kind of GPU this is ---- */

typedef struct {
  int sm;
  const char *name;
  int processors, threads_per_processor, shared_kib_per_block;
} GpuModel;

static const GpuModel *get_gpu_model(void) {
  static const GpuModel models[] = {
      {75, "Tesla T4 (null)", 40, 1024, 64},
      {80, "NVIDIA A100 (null)", 108, 2048, 163},
      {86, "NVIDIA GeForce RTX 3090 (null)", 82, 1536, 99},
      {89, "NVIDIA GeForce RTX 4090 (null)", 128, 1536, 99},
      {90, "NVIDIA H100 (null)", 132, 2048, 227},
  };
  for (size_t i = 0; i < sizeof models / sizeof *models; i++)
    if (models[i].sm == atoi(get_setting("NULL_GPU_SM"))) return &models[i];
  abort();
}

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int gpu) {
  int shared = get_gpu_model()->shared_kib_per_block * 1024;
  *properties = (struct cudaDeviceProp){
      .major = get_gpu_model()->sm / 10,
      .minor = get_gpu_model()->sm % 10,
      .totalGlobalMem = get_capacity(),
      .multiProcessorCount = get_gpu_model()->processors,
      .maxThreadsPerMultiProcessor = get_gpu_model()->threads_per_processor,
      .maxBlocksPerMultiProcessor = 16,
      .maxThreadsPerBlock = 1024,
      .maxThreadsDim = {1024, 1024, 64},
      .maxGridSize = {INT_MAX, 65535, 65535},
      .warpSize = 32,
      .regsPerBlock = 65536,
      .regsPerMultiprocessor = 65536,
      .sharedMemPerBlock = 48 * 1024,
      .sharedMemPerBlockOptin = shared,
      .sharedMemPerMultiprocessor = get_gpu_model()->sm == 75 ? shared : shared + 1024,
      .l2CacheSize = 1 << 20, /* small, because Inductor allocates this much to time a kernel */
      .memoryBusWidth = 4096,
      .unifiedAddressing = 1,
      .pciBusID = gpu,
  };
  strcpy(properties->name, get_gpu_model()->name);
  return cudaSuccess;
}

/* The same properties, one at a time. The runtime and the driver number them alike. */
cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr attribute, int gpu) {
  struct cudaDeviceProp p;
  cudaGetDeviceProperties(&p, gpu);
  switch (attribute) {
    case cudaDevAttrComputeCapabilityMajor: *value = p.major; break;
    case cudaDevAttrComputeCapabilityMinor: *value = p.minor; break;
    case cudaDevAttrMultiProcessorCount: *value = p.multiProcessorCount; break;
    case cudaDevAttrMaxThreadsPerMultiProcessor: *value = p.maxThreadsPerMultiProcessor; break;
    case cudaDevAttrMaxBlocksPerMultiprocessor: *value = p.maxBlocksPerMultiProcessor; break;
    case cudaDevAttrMaxThreadsPerBlock: *value = p.maxThreadsPerBlock; break;
    case cudaDevAttrMaxGridDimX: *value = p.maxGridSize[0]; break;
    case cudaDevAttrMaxGridDimY: *value = p.maxGridSize[1]; break;
    case cudaDevAttrMaxGridDimZ: *value = p.maxGridSize[2]; break;
    case cudaDevAttrWarpSize: *value = p.warpSize; break;
    case cudaDevAttrMaxRegistersPerBlock: *value = p.regsPerBlock; break;
    case cudaDevAttrMaxRegistersPerMultiprocessor: *value = p.regsPerMultiprocessor; break;
    case cudaDevAttrMaxSharedMemoryPerBlock: *value = p.sharedMemPerBlock; break;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: *value = p.sharedMemPerBlockOptin; break;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: *value = p.sharedMemPerMultiprocessor; break;
    case cudaDevAttrL2CacheSize: *value = p.l2CacheSize; break;
    case cudaDevAttrGlobalMemoryBusWidth: *value = p.memoryBusWidth; break;
    case cudaDevAttrClockRate:
    case cudaDevAttrMemoryClockRate: *value = 1500000; break; /* in kHz */
    default: *value = 0;
  }
  return cudaSuccess;
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute attribute, CUdevice gpu) {
  return (CUresult)cudaDeviceGetAttribute(value, (enum cudaDeviceAttr)attribute, gpu);
}

/* Most calls have one result, and cannot fail. */
#define RETURN_VALUE(result, value) { *(result) = (value); return 0; }

static int count_gpus(void) { return atoi(get_setting("NULL_GPU_COUNT")); }

/* As on a real machine, an empty CUDA_VISIBLE_DEVICES hides all GPUs, and a list of N shows N. */
static int count_visible_gpus(void) {
  const char *list = getenv("CUDA_VISIBLE_DEVICES");
  if (!list) return count_gpus();
  int listed = *list && *list != '-';
  for (; *list; list++) listed += *list == ',';
  return listed < count_gpus() ? listed : count_gpus();
}

cudaError_t cudaGetDeviceCount(int *count) RETURN_VALUE(count, count_visible_gpus())
CUresult cuDeviceGetCount(int *count) RETURN_VALUE(count, count_visible_gpus())
int nvmlDeviceGetCount_v2(unsigned *count) RETURN_VALUE(count, count_gpus())
int nvmlDeviceGetComputeRunningProcesses(void *gpu, unsigned *count, void *list)
    RETURN_VALUE(count, 0)
int nvmlSystemGetCudaDriverVersion_v2(int *version) RETURN_VALUE(version, CUDA_VERSION)
cudaError_t cudaDriverGetVersion(int *version) RETURN_VALUE(version, CUDA_VERSION)
cudaError_t cudaRuntimeGetVersion(int *version) RETURN_VALUE(version, CUDA_VERSION)
CUresult cuDriverGetVersion(int *version) RETURN_VALUE(version, CUDA_VERSION)
CUresult cuGetErrorString(CUresult error, const char **text)
    RETURN_VALUE(text, "refused by the null GPU")

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult *status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status)
    *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

/* ---- Contexts. Every new thread starts on GPU 0, which is how stray contexts are created. ---- */

static _Thread_local int current_gpu;
static atomic_bool has_context[MAX_GPUS];

int get_current_gpu(void) { return current_gpu; }

void create_context(void) {
  if (!atomic_exchange(&has_context[current_gpu], true))
    null_gpu_record("{\"kind\": \"context\", \"gpu\": %d}", current_gpu);
}

cudaError_t cudaSetDevice(int gpu) {
  if (gpu < 0 || gpu >= count_visible_gpus()) return cudaErrorInvalidDevice;
  current_gpu = gpu;
  create_context(); /* since CUDA 12, selecting a GPU is enough to make a context on it */
  return cudaSuccess;
}

cudaError_t cudaGetDevice(int *gpu) RETURN_VALUE(gpu, current_gpu)
CUresult cuCtxGetDevice(CUdevice *gpu) RETURN_VALUE(gpu, current_gpu)
CUresult cuDeviceGet(CUdevice *gpu, int number) RETURN_VALUE(gpu, number)
CUresult cuCtxGetCurrent(CUcontext *context) RETURN_VALUE(context, (CUcontext)16)
CUresult cuDevicePrimaryCtxGetState(CUdevice gpu, unsigned *flags, int *active)
    RETURN_VALUE(active, has_context[gpu])

/* ---- Streams, events and waiting ---- */

#define CREATE_HANDLE(handle) { create_context(); RETURN_VALUE(handle, create_handle()) }

cudaError_t cudaStreamCreate(cudaStream_t *stream) CREATE_HANDLE(stream)
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) CREATE_HANDLE(stream)
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority)
    CREATE_HANDLE(stream)

cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  RETURN_VALUE(greatest, -5)
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status)
    RETURN_VALUE(status, cudaStreamCaptureStatusNone)
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status,
                                     unsigned long long *id, cudaGraph_t *graph,
                                     const cudaGraphNode_t **nodes, const cudaGraphEdgeData **edges,
                                     size_t *count)
    RETURN_VALUE(status, cudaStreamCaptureStatusNone)

/* How often the host has waited for a whole stream, and for one event. Python reads them. */
atomic_long null_gpu_syncs, null_gpu_event_waits;

static cudaError_t wait_for_gpu(void) {
  create_context();
  null_gpu_syncs++;
  return cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) { return wait_for_gpu(); }
cudaError_t cudaStreamSynchronize(cudaStream_t stream) { return wait_for_gpu(); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  null_gpu_event_waits++; /* an event knows its GPU, so this makes no context on the current one */
  return cudaSuccess;
}

/* If Python sets this, no event completes, as when a collective waits for a rank that hangs. */
atomic_long null_gpu_is_stalled;

cudaError_t cudaEventQuery(cudaEvent_t event) {
  return null_gpu_is_stalled ? cudaErrorNotReady : cudaSuccess;
}

/* An event has no time until the GPU has reached it. The host knows that only after a wait. */
struct CUevent_st {
  long waits_before;
};

static long count_waits(void) { return null_gpu_syncs + null_gpu_event_waits; }

cudaError_t cudaEventCreate(cudaEvent_t *event) {
  create_context();
  RETURN_VALUE(event, calloc(1, sizeof **event))
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  free(event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) {
  return cudaEventCreate(event);
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream)
    RETURN_VALUE(&event->waits_before, count_waits())
cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags)
    RETURN_VALUE(&event->waits_before, count_waits())

cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t start, cudaEvent_t end) {
  if (start->waits_before == count_waits() || end->waits_before == count_waits())
    return cudaErrorNotReady;
  RETURN_VALUE(milliseconds, 10)
}

/* ---- Kernels ---- */

atomic_long null_gpu_launches; /* of kernels and of cuBLAS's matmuls. Python reads it. */

static int launch_kernel(void) {
  create_context();
  null_gpu_launches++;
  clear_copies(); /* the kernel might have written to any of them */
  return 0;
}

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments,
                             size_t shared, cudaStream_t stream) { return launch_kernel(); }
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel,
                                void **arguments) { return launch_kernel(); }
CUresult cuLaunchKernel(CUfunction kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z,
                        unsigned block_x, unsigned block_y, unsigned block_z, unsigned shared,
                        CUstream stream, void **arguments, void **extra) { return launch_kernel(); }
CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **arguments,
                          void **extra) { return launch_kernel(); }
/* nvcc turns kernel<<<...>>> into these two */
int __cudaLaunchKernel(void) { return launch_kernel(); }
int __cudaGetKernel(void **kernel) RETURN_VALUE(kernel, create_handle())

/* A compiled kernel is an ELF file, whose header names the architecture that it was built for. */
CUresult cuModuleLoadData(CUmodule *module, const void *image) {
  const Elf64_Ehdr *header = image;
  if (memcmp(header->e_ident, ELFMAG, SELFMAG) == 0) { /* otherwise it is PTX, which suits any */
    int sm = header->e_flags >> (header->e_ident[EI_ABIVERSION] < 8 ? 0 : 8) & 0xff;
    if (sm / 10 != get_gpu_model()->sm / 10 || sm > get_gpu_model()->sm)
      return CUDA_ERROR_NO_BINARY_FOR_GPU;
    null_gpu_record("{\"kind\": \"kernel\", \"sm\": %d}", sm);
  }
  CREATE_HANDLE(module)
}

CUresult cuModuleLoad(CUmodule *module, const char *path) {
  Elf64_Ehdr header = {0};
  int file = open(path, O_RDONLY);
  if (file < 0) return CUDA_ERROR_FILE_NOT_FOUND;
  ssize_t bytes = read(file, &header, sizeof header);
  close(file);
  return bytes == sizeof header ? cuModuleLoadData(module, &header) : CUDA_ERROR_INVALID_IMAGE;
}

CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name)
    CREATE_HANDLE(kernel)

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute attribute, CUfunction kernel) {
  switch (attribute) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: RETURN_VALUE(value, 1024)
    case CU_FUNC_ATTRIBUTE_NUM_REGS: RETURN_VALUE(value, 32)
    default: RETURN_VALUE(value, 0)
  }
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *attributes, const void *kernel) {
  /* torch's own kernels for 8.6 serve 8.9 too */
  int sm = get_gpu_model()->sm == 89 ? 86 : get_gpu_model()->sm;
  *attributes = (struct cudaFuncAttributes){
      .maxThreadsPerBlock = 1024,
      .numRegs = 32,
      .ptxVersion = sm,
      .binaryVersion = sm,
      .maxDynamicSharedSizeBytes = get_gpu_model()->shared_kib_per_block * 1024,
  };
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(
    int *blocks, const void *kernel, int threads, size_t shared) RETURN_VALUE(blocks, 2)
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int *blocks, const void *kernel, int threads, size_t shared, unsigned flags)
    RETURN_VALUE(blocks, 2)

/* ---- cuBLAS ---- */

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) CREATE_HANDLE(handle)
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) CREATE_HANDLE(handle)

/* These matmuls are only counted. The symbol has another C name, so it needs no parameter list. */
#define COUNT_LAUNCH(name) \
  int count_##name(void) __asm__(#name); \
  int count_##name(void) { \
    null_gpu_launches++; \
    return CUBLAS_STATUS_SUCCESS; \
  }

COUNT_LAUNCH(cublasGemmEx)
COUNT_LAUNCH(cublasGemmStridedBatchedEx)
COUNT_LAUNCH(cublasSgemm_v2)
COUNT_LAUNCH(cublasSgemmStridedBatched)

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(
    cublasLtHandle_t handle, cublasLtMatmulDesc_t product, cublasLtMatrixLayout_t a,
    cublasLtMatrixLayout_t b, cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
    cublasLtMatmulPreference_t preference, int requested_count,
    cublasLtMatmulHeuristicResult_t results[],
    int *count) {
  results[0] = (cublasLtMatmulHeuristicResult_t){0};
  RETURN_VALUE(count, 1)
}

/* A matrix's layout is opaque to the caller, so ours is just the type of its entries, plus one. */
cublasStatus_t cublasLtMatrixLayoutCreate(cublasLtMatrixLayout_t *layout, cudaDataType type,
                                          uint64_t rows, uint64_t columns, int64_t stride)
    RETURN_VALUE(layout, (cublasLtMatrixLayout_t)(uintptr_t)(type + 1))

static const char *get_fp8_format(cublasLtMatrixLayout_t layout) {
  cudaDataType type = (uintptr_t)layout - 1;
  return type == CUDA_R_8F_E4M3 ? "e4m3" : type == CUDA_R_8F_E5M2 ? "e5m2" : NULL;
}

/* Products of two FP8 matrices are logged, so that a test can count them. */
cublasStatus_t cublasLtMatmul(cublasLtHandle_t handle, cublasLtMatmulDesc_t product,
                              const void *alpha, const void *a, cublasLtMatrixLayout_t a_layout,
                              const void *b, cublasLtMatrixLayout_t b_layout, const void *beta,
                              const void *c, cublasLtMatrixLayout_t c_layout, void *d,
                              cublasLtMatrixLayout_t d_layout,
                              const cublasLtMatmulAlgo_t *algorithm,
                              void *workspace, size_t workspace_bytes, cudaStream_t stream) {
  null_gpu_launches++;
  const char *first = get_fp8_format(a_layout), *second = get_fp8_format(b_layout);
  if (first && second)
    null_gpu_record("{\"kind\": \"fp8_product\", \"formats\": [\"%s\", \"%s\"]}", first, second);
  return CUBLAS_STATUS_SUCCESS;
}
