/* An NCCL that sends nothing and logs every call, so that checks.py can pair the calls up.
 *
 * Making a communicator waits for all of its ranks, as the real call does. Everything else returns
 * at once, and leaves a rank with its own values, as if all other ranks had sent the same. */
#include "null.h"

#include <fcntl.h>
#include <inttypes.h>
#include <limits.h>
#include <nccl.h>
#include <sys/random.h>
#include <sys/stat.h>
#include <unistd.h>

struct ncclComm {
  char name[NCCL_UNIQUE_ID_BYTES];
  int size, rank, gpu, splits;
};

/* ---- Communicators ---- */

typedef struct {
  int rank, color, key;
} Member;

/* Each rank appends its entry to one file, and waits until that holds all entries. */
static void rendezvous(const char *name, Member member, Member *members, int size) {
  char path[PATH_MAX];
  snprintf(path, sizeof path, "%s/%s.rendezvous", get_setting("NULL_GPU_LOGS"), name);
  int file = open(path, O_RDWR | O_CREAT | O_APPEND, 0600);
  if (file < 0 || write(file, &member, sizeof member) != sizeof member) perror(path), abort();
  ssize_t bytes = size * sizeof member;
  while (pread(file, members, bytes, 0) < bytes) usleep(10000);
  close(file);
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
  uint64_t number;
  if (getrandom(&number, sizeof number, 0) < 0) return ncclSystemError;
  *id = (ncclUniqueId){0};
  snprintf(id->internal, sizeof id->internal, "%016" PRIx64, number);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRank(ncclComm_t *result, int size, ncclUniqueId id, int rank) {
  Member members[size];
  create_context();
  rendezvous(id.internal, (Member){.rank = rank}, members, size);
  *result = malloc(sizeof **result);
  **result = (struct ncclComm){.size = size, .rank = rank, .gpu = get_current_gpu()};
  strcpy((*result)->name, id.internal);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *result, int size, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
  return ncclCommInitRank(result, size, id, rank);
}

/* Ranks of one color form a new communicator, in the order of their keys. */
ncclResult_t ncclCommSplit(ncclComm_t parent, int color, int key, ncclComm_t *result,
                           ncclConfig_t *config) {
  Member members[parent->size];
  char name[sizeof parent->name];
  snprintf(name, sizeof name, "%.90s-%d", parent->name, parent->splits++);
  rendezvous(name, (Member){parent->rank, color, key}, members, parent->size);
  *result = NULL;
  if (color == NCCL_SPLIT_NOCOLOR) return ncclSuccess;
  ncclComm_t child = *result = calloc(1, sizeof *child);
  snprintf(child->name, sizeof child->name, "%.110s-%d", name, color);
  child->gpu = parent->gpu;
  for (Member *other = members; other < members + parent->size; other++) {
    if (other->color != color) continue;
    child->size++;
    child->rank += other->key < key || (other->key == key && other->rank < parent->rank);
  }
  return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) {
  *size = comm->size;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) {
  *error = ncclSuccess;
  return ncclSuccess;
}

/* ---- Calls. Those between a group's start and its end make progress together. ---- */

static _Thread_local int depth;
static _Thread_local void *group;

ncclResult_t ncclGroupStart(void) {
  if (depth++ == 0) group = create_handle();
  return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) {
  depth--;
  return ncclSuccess;
}

/* `detail` is what else the ranks must agree on: the reduction, or the root of a broadcast. */
static ncclResult_t log_call(const char *call, const void *buffer, size_t count,
                             ncclDataType_t type, int detail, int peer, ncclComm_t comm,
                             cudaStream_t stream) {
  if (count && get_location(buffer) != comm->gpu) return ncclInvalidArgument;
  null_gpu_record("{\"kind\": \"nccl\", \"call\": \"%s\", \"comm\": \"%s\", \"size\": %d, "
                  "\"rank\": %d, \"peer\": %d, \"count\": %zu, \"type\": %d, \"detail\": %d, "
                  "\"stream\": \"%p\", \"group\": \"%p\"}",
                  call, comm->name, comm->size, comm->rank, peer, count, type, detail, stream,
                  depth ? group : create_handle());
  return ncclSuccess;
}

enum { NO_PEER = -1 };

static size_t get_item_size(ncclDataType_t type) {
  switch (type) {
    case ncclInt64: case ncclUint64: case ncclFloat64: return 8;
    case ncclInt32: case ncclUint32: case ncclFloat32: return 4;
    case ncclFloat16: case ncclBfloat16: return 2;
    default: return 1;
  }
}

ncclResult_t ncclAllGather(const void *input, void *all, size_t count, ncclDataType_t type,
                           ncclComm_t comm, cudaStream_t stream) {
  size_t bytes = count * get_item_size(type);
  for (int rank = 0; rank < comm->size; rank++)
    copy_memory((char *)all + rank * bytes, input, bytes);
  return log_call("all_gather", all, count, type, 0, NO_PEER, comm, stream);
}

ncclResult_t ncclAllReduce(const void *input, void *total, size_t count, ncclDataType_t type,
                           ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return log_call("all_reduce", total, count, type, op, NO_PEER, comm, stream);
}

ncclResult_t ncclReduceScatter(const void *input, void *shard, size_t count, ncclDataType_t type,
                               ncclRedOp_t op, ncclComm_t comm, cudaStream_t stream) {
  return log_call("reduce_scatter", shard, count, type, op, NO_PEER, comm, stream);
}

ncclResult_t ncclReduce(const void *input, void *total, size_t count, ncclDataType_t type,
                        ncclRedOp_t op, int root, ncclComm_t comm, cudaStream_t stream) {
  return log_call("reduce", input, count, type, root, NO_PEER, comm, stream);
}

ncclResult_t ncclAlltoAll(const void *input, void *output, size_t count, ncclDataType_t type,
                          ncclComm_t comm, cudaStream_t stream) {
  return log_call("all_to_all", output, count, type, 0, NO_PEER, comm, stream);
}

ncclResult_t ncclBcast(void *buffer, size_t count, ncclDataType_t type, int root, ncclComm_t comm,
                       cudaStream_t stream) {
  return log_call("broadcast", buffer, count, type, root, NO_PEER, comm, stream);
}

ncclResult_t ncclBroadcast(const void *source, void *buffer, size_t count, ncclDataType_t type,
                           int root, ncclComm_t comm, cudaStream_t stream) {
  return ncclBcast(buffer, count, type, root, comm, stream);
}

ncclResult_t ncclSend(const void *buffer, size_t count, ncclDataType_t type, int peer,
                      ncclComm_t comm, cudaStream_t stream) {
  return log_call("send", buffer, count, type, 0, peer, comm, stream);
}

ncclResult_t ncclRecv(void *buffer, size_t count, ncclDataType_t type, int peer, ncclComm_t comm,
                      cudaStream_t stream) {
  return log_call("recv", buffer, count, type, 0, peer, comm, stream);
}

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *op, void *factor, ncclDataType_t type,
                                      ncclScalarResidence_t residence, ncclComm_t comm) {
  *op = ncclNumOps; /* the first number that is free for a reduction of one's own */
  return ncclSuccess;
}
