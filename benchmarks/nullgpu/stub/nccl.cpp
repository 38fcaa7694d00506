// NCCL for a job in which every other rank is this one's twin. Bytes are those of the whole, unsplit message.
#include "state.h"

struct Communicator {
  int size, rank;
};

struct UniqueId {
  char bytes[128];
};

// By ncclDataType_t.
constexpr size_t kWidths[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};

#define TALLY(kind, bytes) (count("nccl." kind ".calls"), count("nccl." kind ".bytes", bytes), 0)

// What a group has sent so far, which its receives get back.
static thread_local const void* last_sent = nullptr;
static thread_local size_t last_sent_bytes = 0;

EXPORT int ncclGetVersion(int* version) {
  *version = 23007;
  return 0;
}

EXPORT const char* ncclGetErrorString(int) { return "error in the null NCCL"; }
EXPORT const char* ncclGetLastError(Communicator*) { return ""; }

EXPORT int ncclCommInitRank(Communicator** created, int size, UniqueId, int rank) {
  *created = new Communicator{size, rank};
  return 0;
}

EXPORT int ncclCommInitRankConfig(Communicator** created, int size, UniqueId id, int rank, void*) {
  return ncclCommInitRank(created, size, id, rank);
}

// The other ranks' colours are unknown, so patches.py says how large the new group is.
EXPORT int ncclCommSplit(Communicator* parent, int, int, Communicator** created, void*) {
  *created = new Communicator{int(setting("NULLGPU_GROUP_SIZE", parent->size)), 0};
  return 0;
}

EXPORT int ncclCommGetAsyncError(Communicator*, int* error) { return *error = 0; }

EXPORT int ncclCommCount(Communicator* communicator, int* size) {
  *size = communicator->size;
  return 0;
}

EXPORT int ncclCommUserRank(Communicator* communicator, int* rank) {
  *rank = communicator->rank;
  return 0;
}

EXPORT int ncclAllGather(const char* source, char* target, size_t elements, int type, Communicator* communicator) {
  size_t bytes = elements * kWidths[type];
  for (int rank = 0; rank < communicator->size; rank++) write_to_card(target + rank * bytes, source, bytes);
  return TALLY("all_gather", bytes * communicator->size);
}

EXPORT int ncclAlltoAll(const char* source, char* target, size_t elements, int type, Communicator* communicator) {
  size_t bytes = elements * kWidths[type];
  for (int rank = 0; rank < communicator->size; rank++) write_to_card(target + rank * bytes, source, bytes);
  return TALLY("all_to_all", bytes * communicator->size);
}

// A reduction returns this rank's own values, which is right for a maximum or a mean, and not for a sum.
EXPORT int ncclAllReduce(const void* source, void* target, size_t elements, int type) {
  write_to_card(target, source, elements * kWidths[type]);
  return TALLY("all_reduce", elements * kWidths[type]);
}

EXPORT int ncclReduce(const void* source, void* target, size_t elements, int type) {
  if (target) write_to_card(target, source, elements * kWidths[type]);
  return TALLY("reduce", elements * kWidths[type]);
}

EXPORT int ncclReduceScatter(const void* source, void* target, size_t elements, int type, int,
                             Communicator* communicator) {
  write_to_card(target, source, elements * kWidths[type]);
  return TALLY("reduce_scatter", elements * kWidths[type] * communicator->size);
}

EXPORT int ncclBcast(void*, size_t elements, int type) { return TALLY("broadcast", elements * kWidths[type]); }
EXPORT int ncclBroadcast(void*, void* target, size_t elements, int type) { return ncclBcast(target, elements, type); }

EXPORT int ncclSend(const void* source, size_t elements, int type) {
  last_sent = source;
  last_sent_bytes = elements * kWidths[type];
  return TALLY("send", last_sent_bytes);
}

EXPORT int ncclRecv(void* target, size_t elements, int type) {
  size_t bytes = elements * kWidths[type];
  if (bytes == last_sent_bytes) write_to_card(target, last_sent, bytes);
  return TALLY("recv", bytes);
}

EXPORT int ncclGroupEnd() {
  last_sent_bytes = 0;
  return 0;
}
