/* GPU memory that is only a range of addresses, so that any amount of it costs the host nothing.
 *
 * The host may not touch those addresses, just as with a real GPU. Whatever is read from them is
 * zeros, with one exception: a small copy is kept until the next kernel is launched. That is
 * enough for the shapes and indices that DDP sends through the GPU while it sets itself up. */
#include "null.h"

#include <pthread.h>
#include <search.h>
#include <stdatomic.h>
#include <sys/mman.h>

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER; /* guards everything in this file */

/* ---- Which addresses belong to which device ---- */

typedef struct {
  const char *start;
  size_t bytes;
  int location;
} Region;

static void *regions; /* a search tree, in which regions that overlap count as equal */

static int compare_regions(const void *left, const void *right) {
  const Region *a = left, *b = right;
  return a->start + a->bytes <= b->start ? -1 : b->start + b->bytes <= a->start;
}

static bool add_region(const void *start, size_t bytes, int location) {
  Region *region = malloc(sizeof *region);
  *region = (Region){start, bytes, location};
  pthread_mutex_lock(&lock);
  bool added = *(Region **)tsearch(region, &regions, compare_regions) == region;
  pthread_mutex_unlock(&lock);
  if (!added) free(region);
  return added;
}

static Region find_region(const void *address, bool remove) {
  Region probe = {address, 1, HOST}, result = {NULL, 0, HOST};
  pthread_mutex_lock(&lock);
  Region **node = tfind(&probe, &regions, compare_regions), *found = node ? *node : NULL;
  if (found) result = *found;
  if (found && remove) tdelete(found, &regions, compare_regions), free(found);
  pthread_mutex_unlock(&lock);
  return result;
}

int get_location(const void *address) { return find_region(address, false).location; }

static void *map_region(size_t bytes, int location) {
  int access = location == PINNED ? PROT_READ | PROT_WRITE : PROT_NONE;
  if (!bytes) return NULL;
  void *start = mmap(NULL, bytes, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (start == MAP_FAILED) perror("null GPU: mmap"), abort();
  add_region(start, bytes, location);
  return start;
}

static Region unmap_region(const void *start) {
  Region region = find_region(start, true);
  if (region.start) munmap((void *)region.start, region.bytes);
  return region;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *result, const void *address) {
  int location = get_location(address);
  *result = (struct cudaPointerAttributes){.type = cudaMemoryTypeUnregistered};
  if (location == PINNED) result->type = cudaMemoryTypeHost;
  if (location >= 0) result->type = cudaMemoryTypeDevice, result->device = location;
  return cudaSuccess;
}

/* Triton asks this of every tensor, and so finds out when a kernel is given one of the host's. */
CUresult cuPointerGetAttribute(void *result, CUpointer_attribute attribute, CUdeviceptr address) {
  if (get_location((void *)address) == HOST) return CUDA_ERROR_INVALID_VALUE;
  if (attribute != CU_POINTER_ATTRIBUTE_DEVICE_POINTER) return CUDA_ERROR_NOT_SUPPORTED;
  *(CUdeviceptr *)result = address;
  return CUDA_SUCCESS;
}

/* ---- GPU memory. It runs out, so torch's allocator fails as it would on a real GPU. ---- */

static atomic_size_t used[MAX_GPUS];

size_t get_capacity(void) { return strtoull(get_setting("NULL_GPU_BYTES"), NULL, 10); }

static bool reserve_bytes(int gpu, size_t bytes) {
  if (atomic_fetch_add(&used[gpu], bytes) + bytes <= get_capacity()) return true;
  used[gpu] -= bytes;
  return false;
}

cudaError_t cudaMemGetInfo(size_t *available, size_t *total) {
  create_context();
  *total = get_capacity();
  *available = *total - used[get_current_gpu()];
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **start, size_t bytes) {
  create_context();
  if (!reserve_bytes(get_current_gpu(), bytes)) return cudaErrorMemoryAllocation;
  *start = map_region(bytes, get_current_gpu());
  return cudaSuccess;
}

cudaError_t cudaFree(void *start) {
  create_context();
  Region region = unmap_region(start);
  if (region.start) used[region.location] -= region.bytes;
  return cudaSuccess;
}

/* With expandable_segments, the allocator reserves addresses first and then adds memory. */
CUresult cuMemAddressReserve(CUdeviceptr *start, size_t bytes, size_t alignment, CUdeviceptr hint,
                             unsigned long long flags) {
  *start = (CUdeviceptr)map_region(bytes, get_current_gpu());
  return CUDA_SUCCESS;
}

CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) {
  unmap_region((void *)start);
  return CUDA_SUCCESS;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t bytes,
                     const CUmemAllocationProp *properties, unsigned long long flags) {
  if (!reserve_bytes(properties->location.id, bytes)) return CUDA_ERROR_OUT_OF_MEMORY;
  *handle = bytes * MAX_GPUS + properties->location.id; /* all that cuMemRelease needs to know */
  return CUDA_SUCCESS;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  used[handle % MAX_GPUS] -= handle / MAX_GPUS;
  return CUDA_SUCCESS;
}

/* ---- Pinned memory is real, and takes RAM once it is written to. ---- */

cudaError_t cudaHostAlloc(void **start, size_t bytes, unsigned flags) {
  create_context();
  *start = map_region(bytes, PINNED);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void *start) {
  unmap_region(start);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void *start, size_t bytes, unsigned flags) {
  create_context();
  if (!start || !bytes) return cudaErrorInvalidValue;
  return add_region(start, bytes, PINNED) ? cudaSuccess : cudaErrorHostMemoryAlreadyRegistered;
}

cudaError_t cudaHostUnregister(void *start) {
  return find_region(start, true).start ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

/* ---- Copies ---- */

enum { SMALL = 64 * 1024, LARGE = 1024 * 1024 };

typedef struct Copy {
  struct Copy *older;
  const char *start;
  size_t bytes;
  char content[];
} Copy;

static Copy *newest;

void clear_copies(void) {
  pthread_mutex_lock(&lock);
  for (Copy *copy; (copy = newest); free(copy)) newest = copy->older;
  pthread_mutex_unlock(&lock);
}

static void read_memory(void *to, const char *from, size_t bytes) {
  if (get_location(from) < 0) {
    memmove(to, from, bytes);
    return;
  }
  pthread_mutex_lock(&lock);
  Copy *copy = newest;
  while (copy && !(copy->start <= from && from + bytes <= copy->start + copy->bytes))
    copy = copy->older;
  if (copy) memcpy(to, copy->content + (from - copy->start), bytes);
  else memset(to, 0, bytes);
  pthread_mutex_unlock(&lock);
}

void copy_memory(void *to, const void *from, size_t bytes) {
  if (get_location(to) < 0) {
    if (bytes < LARGE || !atoi(get_setting("NULL_GPU_HOLLOW_HOST"))) read_memory(to, from, bytes);
  } else if (bytes > SMALL) {
    clear_copies();
  } else {
    Copy *copy = malloc(sizeof *copy + bytes);
    read_memory(copy->content, from, bytes);
    pthread_mutex_lock(&lock);
    copy->older = newest, copy->start = to, copy->bytes = bytes;
    newest = copy;
    pthread_mutex_unlock(&lock);
  }
}

/* Copies to a GPU from memory that is not pinned, which may block. Python reads the count. */
atomic_long null_gpu_pageable_copies;
/* If Python sets this, each copy between the host and a GPU is logged. */
atomic_long null_gpu_logs_copies;

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  create_context();
  null_gpu_pageable_copies += bytes && get_location(to) >= 0 && get_location(from) == HOST;
  bool is_upload = get_location(to) >= 0;
  if (null_gpu_logs_copies && is_upload != (get_location(from) >= 0))
    null_gpu_record("{\"kind\": \"%s\", \"source\": %zu, \"bytes\": %zu, \"stream\": %zu}",
                    is_upload ? "upload" : "download", (size_t)from, bytes, (size_t)stream);
  copy_memory(to, from, bytes);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, enum cudaMemcpyKind kind) {
  cudaMemcpyAsync(to, from, bytes, kind, NULL);
  return cudaStreamSynchronize(NULL);
}

cudaError_t cudaMemsetAsync(void *start, int value, size_t bytes, cudaStream_t stream) {
  create_context();
  clear_copies();
  return cudaSuccess;
}
